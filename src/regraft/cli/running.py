"""Calling an operation from the command line: its progress, its result or error, and the exit status."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from regraft.errors import RegraftError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from regraft.results import Result

_Result = TypeVar("_Result", bound="Result")
_VIEWS = ("as_json", "html")
FAULT_FOUND, REFUSED, INTERRUPTED = 1, 2, 130


def run(
    operation: Callable[..., _Result], given: Mapping[str, Any], view: Callable[[_Result], Iterable[RenderableType]]
) -> None:
    """A command's options have the names of its function's arguments, so they are passed on as they are."""
    arguments = {name: value for name, value in given.items() if name not in _VIEWS and value is not None}
    from regraft.engine import progress
    from regraft.views.progress import TerminalDisplay
    from regraft.views.text import console, labelled

    stdout, stderr = console(), console(stderr=True)
    display = TerminalDisplay()
    shown = progress.display.set(display)
    try:
        result = (
            operation(**arguments) if given.get("html") is None else _with_page(operation, arguments, given["html"])
        )
    except (RegraftError, OSError) as error:
        stderr.print(labelled("error", str(error), "bold red"))
        raise typer.Exit(REFUSED) from None
    except KeyboardInterrupt:
        stderr.print("Interrupted." + " Add --resume to continue from here." * ("resume" in given))
        raise typer.Exit(INTERRUPTED) from None
    finally:
        progress.display.reset(shown)

    for note in result.notes:
        stderr.print(labelled("note", note, "cyan"))
    for warning in result.warnings:
        display.warn(warning)
    if given["as_json"]:
        typer.echo(result.model_dump_json(indent=2))
    else:
        for part in view(result):
            stdout.print(part)
    if not getattr(result, "ok", True):
        raise typer.Exit(FAULT_FOUND)


def _with_page(operation: Callable[..., _Result], arguments: Mapping[str, Any], file: str) -> _Result:
    from regraft.views.report import report, writable_page

    writable_page(file)  # Before the work, which may take long.
    result = operation(**arguments)
    report(result, file)
    return result
