"""The LoRA commands."""

from typing import Annotated

from typer import Context, Option, Typer

import regraft
from regraft.cli import options
from regraft.cli.running import run

commands = Typer()


@commands.command(epilog="Example: regraft extract base/ tuned/ -o adapter/")
def extract(
    context: Context,
    base: options.Base,
    tuned: options.Tuned,
    output: options.Output,
    rank: Annotated[
        str, Option(metavar="N|auto", help="auto finds a merged LoRA's rank, and gives any other change 64.")
    ] = "auto",
    exact: Annotated[bool, Option("--exact", help="Add a patch, with which apply rebuilds TUNED bit for bit.")] = False,
    text: Annotated[
        str | None,
        Option(metavar="FILE|self", help="Keep the layers' outputs on this text, or on text that TUNED writes."),
    ] = None,
    max_tokens: options.MaxTokens = 8000,
    budget: Annotated[str | None, Option(metavar="SIZE", help="Choose the ranks to fit a file of this size.")] = None,
    portable: options.Portable = False,
    include: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Extract only tensors whose names hold this. May repeat.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Leave out tensors whose names hold this. May repeat.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Refuse anything but a pure LoRA merge.")] = False,
    dtype: options.FactorDType = None,
    any_base: options.AnyBase = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Write the PEFT adapter that turns BASE into TUNED."""
    from regraft.views.lora import show_extract

    run(regraft.extract, context.params, show_extract)


@commands.command(epilog="Example: regraft apply base/ adapter/ -o merged/")
def apply(
    context: Context,
    base: options.Base,
    adapter: options.Adapter,
    output: options.Output,
    scale: Annotated[float, Option(metavar="X", help="Multiplies the low-rank change, but not whole tensors.")] = 1.0,
    dtype: Annotated[
        str | None, Option(metavar="fp32|fp16|bf16", help="That of the output; by default the base's.")
    ] = None,
    shard_size: options.ShardSize = "5GB",
    any_base: options.AnyBase = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    ray: options.Ray = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Merge a PEFT LoRA into its base, and write the full model."""
    from regraft.views.lora import show_apply

    run(regraft.apply, context.params, show_apply)
