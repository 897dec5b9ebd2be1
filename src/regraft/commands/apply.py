"""`regraft apply`."""

import math

from regraft.checkpoint.staging import Target
from regraft.engine.digests import hash_jobs
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.inputs import open_adapter, open_model
from regraft.lora.results import ApplyResult
from regraft.options import DEFAULT_SHARD_SIZE, PathLike, parse_dtype, parse_size


def apply(
    base: PathLike,
    adapter: PathLike,
    output: PathLike,
    *,
    scale: float = 1.0,
    any_base: bool = False,
    dtype: str | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    ray: str | None = None,
    trust_remote_code: bool = False,
) -> ApplyResult:
    """Merge a PEFT LoRA into its base, and write the full model.

    Args:
        base: The model that the adapter belongs to.
        adapter: A PEFT LoRA.
        output: The folder to write.
        scale: Multiplies the low-rank change. Tensors that the adapter stores whole are not scaled.
        any_base: Apply a bound adapter to a base other than its own.
        dtype: That of the output. By default each tensor keeps the base's.
        shard_size: The most tensor data in one file, in bytes or as in `"2GB"`.
        dry_run: Check that the adapter fits and say what would be written.
        overwrite: Replace an earlier output.
        resume: Continue an interrupted run from its finished jobs.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads. The result does not depend on it.
        memory: The most to use, in bytes or as in `"2GB"`. The result does not depend on it.
        ray: The address of a Ray cluster on which to run the jobs, or `local`.
        trust_remote_code: Run the model's own code to learn its module names.
    """
    if not math.isfinite(scale):
        raise RegraftError(f"--scale must be a finite number, not {scale}.")
    dtype, shard_size = parse_dtype(dtype), parse_size(shard_size, "--shard-size")
    model, lora = open_model(base, any_base=any_base), open_adapter(adapter)
    if dtype == "float32" and model.sources[0].decoded and not lora.sidecar.base:
        model = open_model(base, any_base=any_base, in_fp32=True)
    target = Target.checked(output, model.sources + lora.checkpoint.sources, overwrite=overwrite, resume=resume)
    with Runner(workers, memory, ray) as runner:
        with runner.ahead(hash_jobs(() if dry_run else model.base.tensors.values())):
            runner.use_torch(device)
            from regraft.lora.apply import Application

            application = Application(runner, model, lora, scale, dtype, shard_size, trust_remote_code)
        if dry_run:
            return application.preview(target)
        with runner.staged(target) as stage:
            return application.run(stage)
