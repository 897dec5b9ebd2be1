"""The `regraft` command."""

import gc
import io
import signal
import sys
from typing import Annotated

import typer

from regraft.cli import adapter, calibration, checks, lora, merging, sae, vocab
from regraft.version import __version__

app = typer.Typer(
    help="Checkpoint surgery that proves its work.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.add_typer(lora.commands)
app.add_typer(merging.commands)
app.add_typer(calibration.commands)
app.add_typer(vocab.commands)
app.add_typer(checks.commands)
app.add_typer(adapter.commands, name="adapter")
app.add_typer(sae.commands, name="sae")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"regraft {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    # torch and transformers create a million long-lived objects. By default the collector walks them again and again
    # while they are imported, and once more on exit.
    gc.set_threshold(200_000, 50, 50)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show an arrow, or a token.
    try:
        app(prog_name="regraft")
    finally:
        gc.freeze()
