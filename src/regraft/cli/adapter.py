"""The `adapter` commands."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

import regraft
from regraft.cli import options
from regraft.cli.running import run

commands = Typer(help="Bind, check, combine and resize PEFT LoRAs.", no_args_is_help=True, rich_markup_mode=None)


@commands.command(epilog="Example: regraft adapter bind base/ adapter/ -o bound/")
def bind(
    context: Context,
    base: options.Base,
    adapter: options.Adapter,
    output: options.Output,
    any_base: Annotated[bool, Option("--any-base", help="Bind it even if it is bound to another base.")] = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    workers: options.Workers = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Copy an adapter, adding the fingerprint of its base."""
    from regraft.views.adapters import show_bind

    run(regraft.adapter_bind, context.params, show_bind)


@commands.command(epilog="Example: regraft adapter check base/ adapter/ --for vllm")
def check(
    context: Context,
    base: options.Base,
    adapter: options.Adapter,
    runtime: Annotated[
        str | None, Option("--for", metavar="vllm|llama.cpp", help="Also say what this would refuse or ignore.")
    ] = None,
    as_json: options.AsJson = False,
    workers: options.Workers = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Check an adapter's structure, its values, and that BASE is its base. Exits with 1 on a fault."""
    from regraft.views.adapters import show_check

    run(regraft.adapter_check, context.params, show_check)


@commands.command(epilog="Example: regraft adapter combine style/ toxic/ --weights 1,-0.5 -o combined/")
def combine(
    context: Context,
    adapters: Annotated[list[str], Argument(metavar="ADAPTER...", help="PEFT LoRAs for one base.")],
    output: options.Output,
    weights: Annotated[str | None, Option(metavar="W,W...", help="One for each adapter; 1 by default.")] = None,
    rank: Annotated[int | None, Option(metavar="N", help="Cut the sum down to this rank.")] = None,
    dtype: options.FactorDType = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
) -> None:
    """Write the exact weighted sum of adapters, as an adapter."""
    from regraft.views.adapters import show_rewrite

    run(regraft.adapter_combine, context.params, show_rewrite)


@commands.command(epilog="Example: regraft adapter resize adapter/ --energy 0.95 -o smaller/")
def resize(
    context: Context,
    adapter: options.Adapter,
    output: options.Output,
    rank: Annotated[int | None, Option(metavar="N", help="The most that any module keeps.")] = None,
    energy: Annotated[float | None, Option(metavar="X", help="Or: the share of its energy that each keeps.")] = None,
    portable: options.Portable = False,
    dtype: options.FactorDType = None,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
) -> None:
    """Write an adapter at a lower rank, or in the form that every runtime reads."""
    from regraft.views.adapters import show_rewrite

    run(regraft.adapter_resize, context.params, show_rewrite)
