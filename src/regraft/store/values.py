"""A tensor that is read piece by piece: stored in a file, or computed from others on reading."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from regraft.errors import RegraftError
from regraft.store.spec import Spec

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.engine.reader import Reader

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Value(ABC):
    """A recipe for a tensor. It holds no data and no open file, so it is cheap to keep, hash and pickle."""

    spec: Spec

    @abstractmethod
    def read(self, reader: Reader, span: range) -> Tensor:
        """These elements in row-major order, flat and in the spec's dtype. The caller must not change them."""


@dataclass(frozen=True)
class File:
    """A file as it was when first seen."""

    path: Path
    label: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path, label: str) -> File:
        status = path.stat()
        return cls(path.absolute(), label, status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self) -> Iterator[FileIO]:
        """Open the file, and confirm after reading that it is still the one that was seen."""
        with self.path.open("rb", buffering=0) as handle:
            yield handle
            status = os.fstat(handle.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise RegraftError(f"{self.label} changed while it was being read. Run again when it is complete.")


@dataclass(frozen=True)
class Stored(Value):
    """A tensor whose bytes are in a file."""

    file: File
    name: str

    @abstractmethod
    def read_bytes(self, span: range) -> Bytes: ...

    def read(self, reader: Reader, span: range) -> Tensor:
        return reader.stored(self, span)


@dataclass(frozen=True)
class Ref(Stored):
    """A byte range of a file. It is read and not mapped, because mapped pages count as resident memory."""

    offset: int

    def read_bytes(self, span: range) -> Bytes:
        data = np.empty(len(span) * self.spec.itemsize, np.uint8)
        with self.file.open() as handle:
            handle.seek(self.offset + span.start * self.spec.itemsize)
            done = 0
            while done < len(data) and (received := handle.readinto(data[done:].data)):
                done += received
        return data
