"""Converting and rearranging tensors with NumPy alone, for the commands that never import torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes, Raw, Tiled, Value

Singles = NDArray[np.float32]


def read_singles(reader: Reader, value: Value, span: range | None = None) -> Singles:
    """Some or all elements in fp32, flat. The caller must not change them."""
    return as_singles(value.read_raw(reader, range(value.spec.numel) if span is None else span), value.spec.dtype)


def as_singles(data: Bytes, dtype: str) -> Singles:
    if dtype == "bfloat16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return data.view(dtype).astype(np.float32, copy=False)


def rounded_bytes(values: Singles, dtype: str) -> Bytes:
    """Finite values as a float dtype stores them. One that is too large for it becomes infinite."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False).reshape(-1).view(np.uint8)
    bits = values.reshape(-1).view(np.uint32)
    nudged = (bits >> 16) & 1  # A tie goes to the even neighbour.
    nudged += bits
    nudged += 0x7FFF
    nudged >>= 16
    return nudged.astype(np.uint16).view(np.uint8)


@dataclass(frozen=True)
class Widened(Raw):
    """A value in fp32, as it is. That includes a lone infinity, which rounding would refuse."""

    narrow: Value

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        return read_singles(reader, self.narrow, span).view(np.uint8)


@dataclass(frozen=True)
class Transposed(Tiled, Raw):
    """A matrix, or each matrix of a stack, transposed."""

    stack: Value

    @property
    def tile(self) -> int:
        return math.prod(self.spec.shape[-2:])

    @property
    def held_bytes(self) -> int:
        return 2 * self.tile * self.spec.itemsize

    def compute(self, reader: Reader, span: range) -> NDArray[Any]:
        matrices = np.empty((len(span) // self.tile, *self.spec.shape[-2:]), f"u{self.spec.itemsize}")
        height = self.spec.shape[-2]
        for matrix, start in zip(matrices, span[:: self.tile], strict=True):
            step = max(self.stack.spec.block_size // height, 1)
            for first in range(0, matrix.shape[1], step):
                columns = matrix[:, first : first + step]
                data = self.stack.read_raw(reader, range(start + first * height, start + first * height + columns.size))
                columns[:] = data.view(matrix.dtype).reshape(-1, height).T
        return matrices


def transposed(value: Value) -> Value:
    """The value with its last two axes swapped."""
    if isinstance(value, Transposed):
        return value.stack
    *leading, rows, columns = value.spec.shape
    return Transposed(value.spec.as_shape(*leading, columns, rows), value)


@dataclass(frozen=True)
class OuterProducts(Tiled, Raw):
    """leftᵀ·right in fp32, repeated to fill a stack. Both have only a few rows."""

    left: Value
    right: Value

    @property
    def tile(self) -> int:
        return self.spec.shape[-1]

    def compute(self, reader: Reader, span: range) -> Singles:
        left, right = (read_singles(reader, factor).reshape(factor.spec.shape) for factor in (self.left, self.right))
        rows = np.arange(span.start // self.tile, span.stop // self.tile) % left.shape[1]
        products: Singles = np.einsum("ki,kj->ij", left[:, rows], right)
        return products.view(np.uint8)


@dataclass(frozen=True)
class Spliced(Raw):
    """Runs of other values' elements, one after another, in any shape. All have one dtype."""

    runs: tuple[tuple[Value, range], ...]

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        parts, start = [], 0
        for value, run in self.runs:
            if inside := run[max(span.start - start, 0) : max(span.stop - start, 0)]:
                parts.append(value.read_raw(reader, inside))
            start += len(run)
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])


def reshaped(value: Value, shape: tuple[int, ...], start: int = 0) -> Value:
    """As many of the elements from `start` on as fill this shape."""
    spec = value.spec.as_shape(*shape)
    if isinstance(value, Spliced) and len(value.runs) == 1:
        value, run = value.runs[0]
        start += run.start
    return value if spec == value.spec else Spliced(spec, ((value, range(start, start + spec.numel)),))


@dataclass(frozen=True)
class Constant(Raw):
    """A small tensor that is computed while planning."""

    data: bytes

    @classmethod
    def of(cls, array: NDArray[Any]) -> Constant:
        return cls(Spec(array.dtype.name, array.shape), array.tobytes())

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        size = self.spec.itemsize
        return np.frombuffer(self.data, np.uint8)[span.start * size : span.stop * size].copy()
