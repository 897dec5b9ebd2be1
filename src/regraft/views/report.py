"""`regraft report`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from uuid import uuid4

from rich.console import RenderableType

from regraft import wording
from regraft.calibration.results import CalibrateResult, SoupResult
from regraft.checkpoint import sidefiles
from regraft.checkpoint.folders import require_inside
from regraft.checks.results import CompareResult, DiffResult, InspectResult, VerifyResult
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import validated
from regraft.formats.receipt import RECEIPT, Receipt, read_receipt
from regraft.lora.results import ApplyResult, BindResult, CheckResult, ExtractResult, RewriteResult
from regraft.merging.results import MergeResult
from regraft.options import PathLike
from regraft.results import Result
from regraft.sae.results import BankResult, ScanResult, ScoreResult, ShowResult
from regraft.views import adapters, calibration, checks, lora, merging, sae, vocab
from regraft.views.pages.rendering import MARK, View, render
from regraft.views.text import text
from regraft.vocab.results import AuditResult, TransplantResult

_VIEWS: dict[str, tuple[type[Result], View]] = {
    "inspect": (InspectResult, checks.show_inspect),
    "diff": (DiffResult, checks.show_diff),
    "compare": (CompareResult, checks.show_compare),
    "verify": (VerifyResult, checks.show_verify),
    "extract": (ExtractResult, lora.show_extract),
    "apply": (ApplyResult, lora.show_apply),
    "adapter bind": (BindResult, adapters.show_bind),
    "adapter check": (CheckResult, adapters.show_check),
    "adapter combine": (RewriteResult, adapters.show_rewrite),
    "adapter resize": (RewriteResult, adapters.show_rewrite),
    "merge": (MergeResult, merging.show_merge),
    "calibrate": (CalibrateResult, calibration.show_calibrate),
    "soup": (SoupResult, calibration.show_soup),
    "transplant": (TransplantResult, vocab.show_transplant),
    "audit": (AuditResult, vocab.show_audit),
    "sae scan": (ScanResult, sae.show_scan),
    "sae bank": (BankResult, sae.show_bank),
    "sae score": (ScoreResult, sae.show_score),
    "sae show": (ShowResult, sae.show_features),
}


class ReportResult(Result):
    command: Literal["report"] = "report"
    output: str
    size: int
    made_by: str
    """The command whose result the page shows."""


def report(source: PathLike | Result, output: PathLike | None = None) -> ReportResult:
    """Write one self-contained HTML page.

    Args:
        source: A folder that regraft wrote, or the result of any function. `--html FILE` does this with the result.
        output: The file to write; for a folder, by default `report.html` in it.
    """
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
        result = validated(_VIEWS[command][0] if command in _VIEWS else Result, receipt.result, called)
        faults = list(_evident_faults(folder, receipt))
    path = writable_page(output)
    view = _VIEWS[command][1] if command in _VIEWS else lambda _: [f"{source} was written by regraft's {command}"]
    try:
        page = render(result, view, command, receipt, faults).encode()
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
    yield text(f"Wrote {result.output}: {wording.size(result.size)}. Open it in a browser.", "bold")


def _evident_faults(folder: Path, receipt: Receipt) -> Iterator[str]:
    """Sizes cost nothing to check. The bytes are for `verify`."""
    for name, recorded in receipt.files.items():
        require_inside(name, RECEIPT)
        if not (folder / name).is_file() or (folder / name).stat().st_size != recorded.size:
            yield f"{name} has changed or gone since the receipt was written, so this page may not describe the folder."
