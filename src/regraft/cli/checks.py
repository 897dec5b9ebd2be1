"""The commands that only look."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

import regraft
from regraft.cli.options import (
    MODEL_FORMS,
    AnyBase,
    AsJson,
    Base,
    Device,
    Html,
    MaxTokens,
    Memory,
    Seed,
    TrustRemoteCode,
    Tuned,
    Workers,
)
from regraft.cli.running import run

commands = Typer()


@commands.command(epilog="Example: regraft inspect HuggingFaceTB/SmolLM2-135M")
def inspect(
    context: Context,
    model: Annotated[str, Argument(metavar="MODEL", help=f"A model or an adapter. {MODEL_FORMS}")],
    as_json: AsJson = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Say what a model or an adapter holds, from its headers alone."""
    from regraft.views.checks import show_inspect

    run(regraft.inspect, context.params, show_inspect)


@commands.command(epilog="Example: regraft diff base/ tuned/")
def diff(
    context: Context,
    base: Base,
    tuned: Tuned,
    any_base: AnyBase = False,
    as_json: AsJson = False,
    html: Html = None,
    device: Device = "auto",
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = 0,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Say what changed between two models, by how much, and at what rank."""
    from regraft.views.checks import show_diff

    run(regraft.diff, context.params, show_diff)


@commands.command(epilog="Example: regraft compare tuned/ base/+adapter/ --max-kl 0.01")
def compare(
    context: Context,
    a: Annotated[str, Argument(metavar="A", help=f"The reference. {MODEL_FORMS}")],
    b: Annotated[str, Argument(metavar="B", help="The model to judge, in any of the same forms.")],
    text: Annotated[
        str, Option(metavar="FILE|self", help="Plain text or JSON Lines; self has A write the text.")
    ] = "self",
    max_kl: Annotated[float | None, Option(metavar="X", help="Exit with 1 if the KL divergence is above this.")] = None,
    max_tokens: MaxTokens = 8000,
    any_base: AnyBase = False,
    as_json: AsJson = False,
    html: Html = None,
    device: Device = "auto",
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = 0,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Run two models on the same text, and say how far B's predictions are from A's."""
    from regraft.views.checks import show_compare

    run(regraft.compare, context.params, show_compare)


@commands.command(epilog="Example: regraft verify adapter/ base/ tuned/")
def verify(
    context: Context,
    folder: Annotated[str, Argument(metavar="DIR", help="A folder that regraft wrote.")],
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="Any of its inputs, to check them as well.")
    ] = None,
    as_json: AsJson = False,
    workers: Workers = None,
) -> None:
    """Check an output against its receipt. Exits with 1 if they differ."""
    from regraft.views.checks import show_verify

    run(regraft.verify, context.params, show_verify)


@commands.command(epilog="Example: regraft report adapter/")
def report(
    context: Context,
    source: Annotated[str, Argument(metavar="DIR", help="A folder that regraft wrote.")],
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The page; DIR/report.html by default.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write an output's verdict and pictures as one HTML page."""
    from regraft.views.report import show_report

    run(regraft.report, context.params, show_report)
