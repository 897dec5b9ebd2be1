"""`regraft apply`."""

import math
from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SHARD_SIZE,
    Adapter,
    AnyBase,
    Base,
    Device,
    DryRun,
    Memory,
    Option,
    Output,
    Overwrite,
    Ray,
    Resume,
    ShardSize,
    TrustRemoteCode,
    Workers,
    command,
    parse_dtype,
    parse_size,
)


@command("regraft apply base/ adapter/ -o merged/")
def apply(
    base: Base,
    adapter: Adapter,
    output: Output,
    *,
    scale: Annotated[float, Option("X", "Multiplies the low-rank change, but not whole tensors.")] = 1.0,
    any_base: AnyBase = False,
    dtype: Annotated[str | None, Option("fp32|fp16|bf16", "That of the output; by default the base's.")] = None,
    shard_size: ShardSize = DEFAULT_SHARD_SIZE,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    ray: Ray = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.ApplyResult":
    """Merge a PEFT LoRA into its base, and write the full model."""
    from regraft.checkpoint.staging import Target
    from regraft.engine.digests import hash_jobs
    from regraft.engine.runner import Runner
    from regraft.inputs import open_adapter, open_model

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
