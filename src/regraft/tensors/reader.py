"""A job's window on its inputs. It hashes and checks stored bytes as they stream past."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from blake3 import blake3

from regraft.errors import RegraftError
from regraft.tensors.hashing import BlockHash, hash_block, is_finite, is_lone_infinity
from regraft.tensors.value import Bytes, Ref, Stored, Value

if TYPE_CHECKING:
    from torch import Tensor

Ledger = dict[tuple[Stored, int], BlockHash]
"""The blocks hashed so far, by tensor and first element."""

_T = TypeVar("_T")


class Extent(NamedTuple):
    """Bytes that a job put in a file."""

    path: Path
    offset: int
    size: int
    hash: bytes

    def is_on_disk(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return blake3(file.read(self.size)).digest() == self.hash


class Cancelled(Exception):
    """The run is over, so the job's result is no longer wanted."""


class Reader:
    def __init__(
        self,
        device: str = "cpu",
        known: Mapping[tuple[Stored, int], BlockHash] | None = None,
        stop: threading.Event | None = None,
        frugal: bool = False,
    ) -> None:
        self.device, self.frugal = device, frugal
        self.hashed: Ledger = {}
        self.wrote: list[Extent] = []
        self.tallies: dict[tuple[str, str], float] = {}
        self._known = {} if known is None else known
        self._stop = stop
        self._memo: dict[Hashable, Any] = {}

    def stored(self, value: Stored, span: range, into: Bytes | None = None) -> Bytes:
        """Elements of a stored tensor. NaN and infinity are refused."""
        data = self._bytes(value, span, into)
        whole = value.spec.is_block(span)
        if not (self._hash(value, span, data).finite if whole else is_finite(data, value.spec.dtype)):
            refuse_non_finite(value)
        return data

    def fill(self, buffer: Bytes, value: Value, span: range) -> None:
        """Put elements at the start of a buffer, with no copy between where they are in a file."""
        into = buffer[: len(span) * value.spec.itemsize]
        if isinstance(value, Ref):
            self.stored(value, span, into)
        else:
            into[:] = value.read_raw(self, span)

    def whole(self, value: Value) -> Tensor:
        """A tensor in its own shape, on the job's device. It is kept until the job ends."""
        return self.once(value, lambda: self._assemble(value))

    def once(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        if key not in self._memo:
            self._memo[key] = compute()
        result: _T = self._memo[key]
        return result

    def block_hash(self, value: Value, block: range) -> BlockHash:
        if isinstance(value, Stored):
            return self._hash(value, block)
        return hash_block(value.read_raw(self, block), value.spec.dtype)

    def tally(self, tensor: str, measure: str, amount: float) -> None:
        """Add to a sum that the writing round returns."""
        self.tallies[tensor, measure] = self.tallies.get((tensor, measure), 0.0) + amount

    def stop_if_cancelled(self) -> None:
        """For a job that computes for long without reading."""
        if self._stop is not None and self._stop.is_set():
            raise Cancelled

    def _assemble(self, value: Value) -> Tensor:
        import torch

        flat = torch.empty(value.spec.numel, dtype=value.spec.torch_dtype, device=self.device)
        for block in value.spec.blocks():
            flat[block.start : block.stop] = value.read(self, block)
        return flat.view(value.spec.shape)

    def _bytes(self, value: Stored, span: range, into: Bytes | None = None) -> Bytes:
        self.stop_if_cancelled()
        return value.read_bytes(span, into) if isinstance(value, Ref) else value.read_bytes(span)

    def _hash(self, value: Stored, block: range, data: Bytes | None = None) -> BlockHash:
        key = (value, block.start)
        hashed = self.hashed.get(key) or self._known.get(key)
        if hashed is None:
            hashed = self.hashed[key] = hash_block(
                self._bytes(value, block) if data is None else data, value.spec.dtype
            )
        return hashed


def refuse_non_finite(value: Stored) -> None:
    if value.spec.numel == 1 and is_lone_infinity(value.read_bytes(range(1)), value.spec.dtype):
        return
    raise RegraftError(f"{value.name} in {value.file.label} holds NaN or infinite values, so the file is damaged.")
