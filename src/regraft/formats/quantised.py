"""Weights that are stored as codes and scales. Decoding needs no torch."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from regraft.errors import RegraftError
from regraft.tensors.hashing import is_finite
from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Raw, Value

Singles = NDArray[np.float32]
FP4 = "float4_e2m1"
# The bits of the mantissa, the exponent's bias, and the codes that stand for no number.
_SMALL_FLOATS = {
    "float8_e4m3fn": (3, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (3, 8, (0x80,)),
    "float8_e5m2": (2, 15, (*range(0x7C, 0x80), *range(0xFC, 0x100))),
    "float8_e5m2fnuz": (2, 16, (0x80,)),
    FP4: (1, 1, ()),
}
FP8 = _SMALL_FLOATS.keys() - {FP4}


@dataclass(frozen=True)
class Decoded(Raw):
    name: str

    @abstractmethod
    def singles(self, reader: Reader, span: range) -> Singles: ...

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        with np.errstate(all="ignore"):
            exact = self.singles(reader, span)
            if is_finite(exact.view(np.uint8), "float32"):
                data = _rounded(exact, self.spec.dtype)
                if is_finite(data, self.spec.dtype):
                    return data
        raise RegraftError(f"{self.name} decodes to NaN or to more than {self.spec.dtype} holds, so it is damaged.")


@dataclass(frozen=True)
class Scaled(Decoded):
    """Small floats or integers, times a scale for each block: FP8, MXFP4 and bitsandbytes' int8."""

    codes: Value
    kind: str
    scales: Value
    block: tuple[int, ...]
    """How far one scale reaches along each axis."""
    factor: float = 1.0

    def singles(self, reader: Reader, span: range) -> Singles:
        *leading, width = self.spec.shape
        first, last = span.start // width, -(-span.stop // width)
        per_byte = 2 if self.kind == FP4 else 1
        codes = self.codes.read_raw(reader, range(first * width // per_byte, last * width // per_byte))
        values = _code_book(self.kind).take(codes, axis=0).reshape(last - first, width)

        *grid, across = (-(-size // reach) for size, reach in zip(self.spec.shape, self.block, strict=True))
        places = np.unravel_index(np.arange(first, last), leading)
        rows = np.ravel_multi_index([at // reach for at, reach in zip(places, self.block, strict=False)], grid)
        low, high = int(np.min(rows)), int(np.max(rows)) + 1
        scales = _floats(reader, self.scales, range(low * across, high * across)).reshape(-1, across)[rows - low]
        values *= scales if across == 1 else scales.repeat(self.block[-1], axis=1)[:, :width]
        if self.factor != 1:
            values *= np.float32(self.factor)
        return values.reshape(-1)[span.start - first * width : span.stop - first * width]


@dataclass(frozen=True)
class Mapped(Decoded):
    """Indexes into a stored table, times a scale for each run of them: bitsandbytes' 4-bit weights and their scales."""

    codes: Value
    per_byte: int
    table: Value
    scales: Value
    run: int
    offset: float = 0.0

    def singles(self, reader: Reader, span: range) -> Singles:
        book = _floats(reader, self.table, range(self.table.spec.numel))
        if self.per_byte == 2:  # The first of two is in the upper half of the byte.
            book = np.stack([book.repeat(16), np.tile(book, 16)], axis=1)
        codes = self.codes.read_raw(reader, range(span.start // self.per_byte, -(-span.stop // self.per_byte)))
        values = book.take(codes, axis=0).reshape(-1)[span.start % self.per_byte :][: len(span)]
        scales = _floats(reader, self.scales, range(span.start // self.run, -(-span.stop // self.run)))
        values *= scales.repeat(self.run)[span.start % self.run :][: len(span)]
        return values + np.float32(self.offset) if self.offset else values


@dataclass(frozen=True)
class Transposed(Raw):
    """A stack of matrices, each transposed."""

    stack: Value

    @property
    def grain(self) -> int:
        return math.prod(self.spec.shape[-2:])

    @property
    def working_bytes(self) -> int:
        return super().working_bytes + self.grain * self.spec.itemsize

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        parts = [
            self._matrix(reader, start)[max(span.start - start, 0) : span.stop - start]
            for start in range(span.start // self.grain * self.grain, span.stop, self.grain)
        ]
        return np.concatenate(parts).view(np.uint8)

    @property
    def held_bytes(self) -> int:
        return self.grain * self.spec.itemsize

    def _matrix(self, reader: Reader, start: int) -> NDArray[np.generic]:
        latest: dict[int, NDArray[np.generic]] = reader.once(self, dict)
        if start not in latest:
            latest.clear()
            matrix = np.empty(self.spec.shape[-2:], f"u{self.spec.itemsize}")
            for block in self.stack.spec.as_shape(*self.stack.spec.shape[-2:]).blocks():
                data = self.stack.read_raw(reader, range(start + block.start, start + block.stop))
                matrix.T.flat[block.start : block.stop] = data.view(matrix.dtype)
            latest[start] = matrix.reshape(-1)
        return latest[start]


@cache
def _code_book(kind: str) -> Singles:
    """What each byte stands for. For FP4 that is two values, the first in the lower half."""
    if kind == "int8":
        return np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)
    mantissa_bits, bias, undefined = _SMALL_FLOATS[kind]
    exponent, mantissa = np.divmod(np.arange(8 if kind == FP4 else 128), 1 << mantissa_bits)
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    book = np.concatenate([sizes, -sizes]).astype(np.float32)
    book[list(undefined)] = np.nan
    return np.stack([np.tile(book, 16), book.repeat(16)], axis=1) if kind == FP4 else book


def _floats(reader: Reader, value: Value, span: range) -> Singles:
    data, dtype = value.read_raw(reader, span), value.spec.dtype
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if value.spec.is_float:
        return data.view(dtype).astype(np.float32, copy=False)
    return np.ldexp(np.float32(1), data.astype(np.int32) - 127)  # A scale of one byte is a power of two.


def _rounded(values: Singles, dtype: str) -> Bytes:
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False).view(np.uint8)
    bits = values.view(np.uint32)
    nudged = (bits >> 16) & 1  # A tie goes to the even neighbour.
    nudged += bits
    nudged += 0x7FFF
    nudged >>= 16
    return nudged.astype(np.uint16).view(np.uint8)
