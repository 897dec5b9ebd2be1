"""A kind of file that holds tensors. Every offset is fixed first, so that jobs can write in any order."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from regraft import wording
from regraft.errors import DamagedFileError, RegraftError
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes, File, Stored

_WRITE_BACK_BYTES = 1 << 21
LFS_POINTER = b"version https://git-lfs"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_OTHER_CONTENTS = {
    LFS_POINTER: "is a Git LFS pointer, not the weights. Run `git lfs pull`.",
    b"GGUF": "is a GGUF file. Give it a name that ends in .gguf.",
    b"<!doctype": "is a web page, not the weights. Download it again.",
    b"<html": "is a web page, not the weights. Download it again.",
}


@dataclass(frozen=True)
class WeightsFile:
    file: File
    header: bytes
    """The bytes that describe the tensors."""
    tensors: Mapping[str, Stored]
    """In the order in which they are stored."""
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Slot:
    path: Path
    offset: int

    def write(self, start: int, data: Bytes) -> None:
        first, last = self.offset + start, self.offset + start + len(data)
        with self.path.open("r+b") as handle:
            handle.seek(first)
            handle.write(data.data)
            if hasattr(os, "posix_fadvise") and first // _WRITE_BACK_BYTES != last // _WRITE_BACK_BYTES:
                # This starts the write-back now, which keeps the final sync short. It also frees the pages that are
                # on disk by now, and reusing those is much quicker than taking fresh ones.
                os.posix_fadvise(handle.fileno(), 0, last, os.POSIX_FADV_DONTNEED)


class FileLayout(NamedTuple):
    header: bytes
    offsets: dict[str, int]
    """From the start of the file."""
    size: int


class Container(ABC):
    @abstractmethod
    def layout(self, specs: Mapping[str, Spec]) -> FileLayout: ...

    @abstractmethod
    def read(self, file: File) -> WeightsFile:
        """A file that was written with this layout has the same names, and the same bytes in the same blocks."""

    def finish(self, path: Path) -> None:  # noqa: B027 - most containers are complete once their slots are filled.
        """Called when every tensor has been written."""

    def create(self, path: Path, specs: Mapping[str, Spec]) -> dict[str, Slot]:
        """Write the header, and return the places that are left to fill."""
        header, offsets, size = self.layout(specs)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()  # What an interrupted run wrote stays.
        with path.open("r+b") as handle:
            handle.write(header)
            handle.truncate(size)
        return {name: Slot(path, offset) for name, offset in offsets.items()}


def packed(header: bytes, specs: Mapping[str, Spec]) -> FileLayout:
    """The tensors one after another, with no padding."""
    *offsets, size = accumulate((spec.nbytes for spec in specs.values()), initial=len(header))
    return FileLayout(header, dict(zip(specs, offsets, strict=True)), size)


def refuse_other_contents(file: File, expected: bytes = b"") -> None:
    """Name the things that are commonly found where weights should be."""
    with file.open() as handle:
        start = handle.read(64)
    if not start:
        raise DamagedFileError(f"{file.label} is empty.")
    for magic, explanation in _OTHER_CONTENTS.items():
        if magic != expected and start.lower().startswith(magic.lower()):
            raise RegraftError(f"{file.label} {explanation}")


def require_size(file: File, needed: int, most: int | None = None) -> None:
    if most is not None and file.size > most:
        raise DamagedFileError(f"{file.label} has {wording.size(file.size - most)} after its last tensor.")
    if file.size < needed:
        raise DamagedFileError(
            f"{file.label} is truncated: it ends at {wording.size(file.size)}, {wording.size(needed - file.size)} "
            "short of what its header needs."
        )


def unreadable_dtype(label: str, name: str, dtype: object) -> RegraftError:
    return RegraftError(f"{label} stores {name} as {dtype}, a dtype that regraft does not read.")
