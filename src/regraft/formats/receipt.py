"""`regraft.json`: what went into an output, what was done, and what came out."""

from pathlib import Path
from typing import Any, Literal

from regraft.errors import RegraftError
from regraft.formats.jsonfiles import parse_versioned
from regraft.results import Record
from regraft.version import __version__

RECEIPT = "regraft.json"


class FileDigest(Record):
    size: int
    digest: str
    tensors: dict[str, str] | None = None
    """Each tensor's hash, for a weights file."""


class Input(Record):
    role: str
    source: str
    revision: str | None = None
    fingerprint: str | None = None
    files: dict[str, FileDigest]
    decoded: list[str] | None = None
    """The codes and scales that dequantising used up."""


class Entry(Record):
    """What became of one tensor."""

    tensor: str
    action: str
    reason: str | None = None
    sources: list[str] | None = None
    """The input tensors that it stands for, where they have other names."""


class Execution(Record):
    """Where the jobs ran."""

    device: str
    nodes: dict[str, int] | None = None
    """How many jobs each Ray node ran."""
    retried_on_cpu: int | None = None
    """Jobs for which the device lacked memory, a dtype or an operator. The CPU may round them otherwise."""
    resumed: int | None = None
    """Jobs that an interrupted run had finished."""


class Receipt(Record):
    format: Literal["regraft-receipt"] = "regraft-receipt"
    version: int = 1
    regraft: str = __version__
    command: str
    options: dict[str, Any]
    execution: Execution | None = None
    inputs: list[Input]
    account: list[Entry]
    result: dict[str, Any]
    files: dict[str, FileDigest]


def read_receipt(folder: Path, label: str, remedy: str = "") -> Receipt:
    if not (folder / RECEIPT).is_file():
        cause = f"has no {RECEIPT}, so regraft did not write it" if folder.is_dir() else "is not a folder"
        raise RegraftError(f"{label} {cause}. {remedy}".rstrip())
    return parse_versioned(Receipt, folder / RECEIPT, f"{RECEIPT} in {label}")
