"""The merge command."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

import regraft
from regraft.cli import options
from regraft.cli.running import run

commands = Typer()


@commands.command(epilog="Example: regraft merge a/ b/ --weights 0.3,0.7 -o merged/")
def merge(
    context: Context,
    models: Annotated[
        list[str],
        Argument(
            metavar="RECIPE.yaml | MODEL MODEL...",
            help=f"A mergekit recipe, an earlier merge's regraft.json, or the models. {options.MODEL_FORMS}",
        ),
    ],
    output: options.Output,
    weights: Annotated[str | None, Option(metavar="W,W...", help="One for each model; equal by default.")] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="linear by default; slerp, ties, dare_ties or any other of mergekit's.")
    ] = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="The model that the others were tuned from.")] = None,
    parameters: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="A parameter of the method. May repeat.")
    ] = None,
    files_from: Annotated[
        str | None,
        Option(
            metavar="MODEL", help="Gives the config, tokenizer and other files; by default the base, else the first."
        ),
    ] = None,
    lenient: Annotated[
        bool, Option("--lenient", help="Only warn of unknown keys and of filters that match nothing.")
    ] = False,
    dtype: Annotated[
        str | None, Option(metavar="fp32|fp16|bf16", help="That of the output; by default the recipe's or the models'.")
    ] = None,
    shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="The most tensor data in one file; 5GB by default.")
    ] = None,
    any_base: options.AnyBase = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything and print each tensor's plan.")] = False,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    ray: options.Ray = None,
    seed: Annotated[int | None, Option(metavar="N", help="Seeds the random masks; 0 by default.")] = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Merge models: their average, or any mergekit recipe."""
    from regraft.views.merging import show_merge

    run(regraft.merge, context.params, show_merge)
