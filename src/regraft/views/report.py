"""`regraft report`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_type_hints
from uuid import uuid4

from rich.console import RenderableType

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.folders import require_inside
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import validated
from regraft.formats.local_paths import PublicNames
from regraft.formats.receipt import RECEIPT, Receipt, read_receipt
from regraft.options import PathLike
from regraft.results import Result
from regraft.views import VIEWS, view_of_command
from regraft.views.pages.rendering import MARK, render
from regraft.views.text import wrote


class ReportResult(Result):
    command: Literal["report"] = "report"
    output: str
    size: int
    made_by: str
    """The command whose result the page shows."""


def write_report(source: PathLike | Result, output: PathLike | None) -> ReportResult:
    receipt, faults = None, []
    if isinstance(source, Result):
        if output is None:
            raise RegraftError("The page of a result needs a file's name.")
        result, command = source, str(getattr(source, "command", ""))
    else:
        label, folder = os.fspath(source), Path(source).expanduser()
        receipt = read_receipt(folder, label, "For any two models, there is `regraft diff --html FILE`.")
        called = f"{RECEIPT} in {label}"
        command, output = receipt.command, output or Path(label) / sidefiles.REPORT
        result = validated(_result_type(command), receipt.result, called)
        faults = list(_evident_faults(folder, receipt))
    path = writable_page(output)
    view = view_of_command(command) if command in VIEWS else lambda _: [f"Written by regraft's {command}"]
    is_in_output = any((above / RECEIPT).is_file() for above in path.resolve().parents)
    content = result.public_json() if is_in_output else result.model_dump(mode="json")
    names = PublicNames.found_in(content)
    try:
        page = render(type(result).model_validate(names.in_json(content)), view, command, receipt, faults).encode()
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        if receipt is None:
            raise
        # Each field is valid by now, but an edited receipt's fields may contradict each other.
        raise RegraftError(f"The receipt in {source} does not hold a consistent result: {error}") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}")
    try:
        partial.write_bytes(page)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return ReportResult(output=os.fspath(output), size=len(page), made_by=command, warnings=faults)


def writable_page(output: PathLike) -> Path:
    """A page may replace another page, and nothing else."""
    path = Path(output).expanduser()
    if path.is_dir():
        raise RegraftError(f"{output} is a folder. Name the page's file, such as report.html.")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        with path.open("rb") as file:
            if (start := file.read(300)) and MARK.encode() not in start:
                raise RegraftError(f"{output} exists and is not a page. Choose another name.")
    return path


def show_report(result: ReportResult) -> Iterator[RenderableType]:
    yield wrote(result.output, f"{wording.size(result.size)}. Open it in a browser.")


def _result_type(command: str) -> type[Result]:
    return get_type_hints(view_of_command(command))["result"] if command in VIEWS else Result


def _evident_faults(folder: Path, receipt: Receipt) -> Iterator[str]:
    """Sizes cost nothing to check. The bytes are for `verify`."""
    changed = []
    for name, recorded in receipt.files.items():
        require_inside(name, RECEIPT)
        if not (folder / name).is_file() or (folder / name).stat().st_size != recorded.size:
            changed.append(name)
    if changed:
        files = f"{wording.series(changed)} {'have' if changed[1:] else 'has'}"
        yield f"{files} changed or gone since the receipt was written, so this page may not describe the folder."
