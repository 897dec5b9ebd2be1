"""`regraft apply`."""

import math
from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    BASE_FORMS,
    DEFAULT_SHARD_SIZE,
    Adapter,
    AnyBase,
    Base,
    BaseAs,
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
    parse_choice,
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
    base_as: BaseAs = None,
    any_base: AnyBase = False,
    dtype: Annotated[
        str | None,
        Option("fp32|fp16|bf16", "That of the output; by default the base's, or fp32 if that loses the change."),
    ] = None,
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
    """Merge an adapter into its base, and write the full model."""
    from regraft.inputs import open_adapter, open_model
    from regraft.workspace import Workspace

    if not math.isfinite(scale):
        raise RegraftError(f"--scale must be a finite number, not {scale}.")
    dtype, shard_size = parse_dtype(dtype), parse_size(shard_size, "--shard-size")
    base_as = parse_choice(base_as, BASE_FORMS, "--base-as")
    with Workspace("apply", locals()) as work:
        model = open_model(base, any_base=any_base)
        if dtype == "float32" and model.sources[0].decoded and not open_adapter(adapter).sidecar.base:
            model = open_model(base, any_base=any_base, in_fp32=True)
        model, opened = work.add_model("base", model), work.open_adapter("adapter", adapter)
        work.set_output(output)
        with work.hashing(model.base.tensors.values()):
            work.use_torch()
            from regraft.lora.apply import ApplyOptions, plan_application, publish_application

            checkpoint, options = work.load(model), ApplyOptions(scale, dtype, base_as, shard_size)
            applied = plan_application(work, checkpoint, opened, options)
        return publish_application(work, checkpoint, opened, options, applied)
