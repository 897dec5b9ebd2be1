"""A tensor that is read piece by piece: stored in a file, or computed from others on reading."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from regraft.errors import RegraftError
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.tensors.reader import Reader

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Value(ABC):
    """A recipe for a tensor. It holds no data and no open file, so it is cheap to keep, hash and pickle."""

    spec: Spec

    @abstractmethod
    def read(self, reader: Reader, span: range) -> Tensor:
        """These elements in row-major order, flat and in the spec's dtype. The caller must not change them."""

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        """The same as bytes."""
        return as_bytes(self.read(reader, span))

    @property
    def grain(self) -> int:
        """How many elements are computed together, so that a job which takes one of them had best take all."""
        return 1

    @property
    def working_bytes(self) -> int:
        """The memory that reading a block takes for a moment: some copies of it in fp32."""
        return 32 * min(self.spec.numel, BLOCK_ELEMENTS)

    @property
    def held_bytes(self) -> int:
        """The memory that stays taken from the first read to the end of the job, apart from what its parts hold."""
        return 0


@dataclass(frozen=True, slots=True)
class Raw(Value):
    """A value that makes its own bytes, and so can be written without torch."""

    @abstractmethod
    def read_raw(self, reader: Reader, span: range) -> Bytes: ...

    def read(self, reader: Reader, span: range) -> Tensor:
        return as_tensor(self.read_raw(reader, span), self)


@dataclass(frozen=True)
class Tiled(Value):
    """A value that is computed in whole tiles, such as rows. Reading widens a span to them, and trims the result."""

    @property
    @abstractmethod
    def tile(self) -> int:
        """The elements in a tile. The last one may be short."""

    @abstractmethod
    def compute(self, reader: Reader, span: range) -> Tensor | NDArray[Any]:
        """Some whole tiles, in any shape: a tensor of the spec's dtype, or an array that holds its bytes."""

    @property
    def segment(self) -> int:
        """`compute` is never asked across a multiple of this, such as from one matrix of a stack into the next."""
        return self.spec.numel

    @property
    def grain(self) -> int:
        return self.tile

    def read(self, reader: Reader, span: range) -> Tensor:
        import torch

        parts = [as_tensor(part, self) if isinstance(part, np.ndarray) else part for part in self._parts(reader, span)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        parts = [part if isinstance(part, np.ndarray) else as_bytes(part) for part in self._parts(reader, span)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _parts(self, reader: Reader, span: range) -> Iterator[Tensor | Bytes]:
        if not span:
            yield np.empty(0, np.uint8)
            return
        tile, is_large = self.tile, self.tile > BLOCK_ELEMENTS
        start, stop = span.start // tile * tile, min(-(-span.stop // tile) * tile, self.spec.numel)
        step = tile if is_large else self.segment
        for first, last in pairwise([start, *range((start // step + 1) * step, stop, step), stop]):
            if is_large:
                whole = self._kept(reader, range(first, last), until_the_end=span.stop >= last)
            else:
                whole = self.compute(reader, range(first, last))
            low, high = max(span.start, first) - first, min(span.stop, last) - first
            if isinstance(whole, np.ndarray):
                yield whole.reshape(-1).view(np.uint8)[low * self.spec.itemsize : high * self.spec.itemsize]
            else:
                yield whole.reshape(-1)[low:high]

    def _kept(self, reader: Reader, tile: range, *, until_the_end: bool) -> Tensor | NDArray[Any]:
        """A large tile serves many blocks in a row, so the job keeps it until its end has been read."""
        latest: dict[int, Tensor | NDArray[Any]] = reader.once((Tiled, self), dict)
        if tile.start not in latest:
            latest.clear()
            latest[tile.start] = self.compute(reader, tile)
        return latest.pop(tile.start) if until_the_end else latest[tile.start]


@dataclass(frozen=True)
class Measured(Value):
    """A value whose every block depends on statistics of the whole tensor, such as the threshold of TIES.

    The engine's measuring round finds them once, for all jobs. A job that reads a value which has not been through that
    round finds them itself, with the same result.
    """

    statistics: Hashable = field(default=None, kw_only=True)

    @abstractmethod
    def measure(self, reader: Reader) -> Hashable:
        """The statistics; never None."""

    @property
    def needs_statistics(self) -> bool:
        return True

    @property
    def is_unmeasured(self) -> bool:
        return self.statistics is None and self.needs_statistics

    def statistics_for(self, reader: Reader) -> Any:
        if self.is_unmeasured:
            return reader.once((Measured, self), lambda: self.measure(reader))
        return self.statistics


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
        self._require_same(status)

    def require_unchanged(self) -> None:
        self._require_same(self.path.stat() if self.path.exists() else None)

    def _require_same(self, status: os.stat_result | None) -> None:
        if status is None or (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise RegraftError(f"{self.label} changed while it was being read. Run again when it is complete.")


@dataclass(frozen=True, slots=True)
class Stored(Raw):
    """A tensor whose bytes are in a file."""

    file: File
    name: str

    @abstractmethod
    def read_bytes(self, span: range) -> Bytes: ...

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        return reader.stored(self, span)


@dataclass(frozen=True, slots=True)
class Ref(Stored):
    """A byte range of a file. It is read and not mapped, because mapped pages count as resident memory.

    It and its base classes have slots, because a large model has 100,000 of them.
    """

    offset: int

    def __hash__(self) -> int:
        return hash((self.name, self.file.path))  # The ledger is asked for every block, so this leaves out the rest.

    def read_bytes(self, span: range, into: Bytes | None = None) -> Bytes:
        data = np.empty(len(span) * self.spec.itemsize, np.uint8) if into is None else into
        with self.file.open() as handle:
            handle.seek(self.offset + span.start * self.spec.itemsize)
            done = 0
            while done < len(data) and (received := handle.readinto(data[done:].data)):
                done += received
        return data


def as_tensor(data: Bytes, like: Value) -> Tensor:
    import torch

    dtype = like.spec.torch_dtype
    return torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)


def as_bytes(tensor: Tensor) -> Bytes:
    import torch

    flat = tensor.detach().cpu().reshape(-1)
    return flat.contiguous().view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
