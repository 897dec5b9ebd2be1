"""Weights that are stored as codes and scales, and what those stand for. Decoding needs no torch."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache

import numpy as np

from regraft.errors import RegraftError
from regraft.tensors.arrays import Singles, read_singles, rounded_bytes
from regraft.tensors.hashing import is_finite
from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Raw, Tiled, Value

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
class Decoded(Tiled, Raw):
    """A weight that is decoded in fp32, by default in whole rows, and then rounded to its dtype."""

    name: str

    @abstractmethod
    def decode(self, reader: Reader, span: range) -> Singles:
        """The values of some whole tiles, in any shape."""

    @property
    def tile(self) -> int:
        return self.spec.shape[-1]

    def compute(self, reader: Reader, span: range) -> Bytes:
        with np.errstate(all="ignore"):
            exact = self.decode(reader, span).reshape(-1)
        if is_finite(exact.view(np.uint8), "float32"):
            data = rounded_bytes(exact, self.spec.dtype)
            if is_finite(data, self.spec.dtype):
                return data
        raise RegraftError(f"{self.name} decodes to NaN or to more than {self.spec.dtype} holds, so it is damaged.")


@dataclass(frozen=True)
class BlockScaled(Decoded):
    """Small floats or signed bytes, times a scale for each block: FP8, MXFP4 and symmetric int8."""

    codes: Value
    kind: str
    scales: Value
    block: tuple[int, ...]
    """How far one scale reaches along each axis."""
    factor: float = 1.0

    def decode(self, reader: Reader, span: range) -> Singles:
        *leading, width = self.spec.shape
        per_byte = 2 if self.kind == FP4 else 1
        codes = self.codes.read_raw(reader, range(span.start // per_byte, span.stop // per_byte))
        values = code_book(self.kind).take(codes, axis=0).reshape(-1, width)

        *grid, across = (-(-size // reach) for size, reach in zip(self.spec.shape, self.block, strict=True))
        places = np.unravel_index(np.arange(span.start // width, span.stop // width), leading)
        rows = np.ravel_multi_index([at // reach for at, reach in zip(places, self.block, strict=False)], grid)
        low, high = int(np.min(rows)), int(np.max(rows)) + 1
        scales = _read_scales(reader, self.scales, range(low * across, high * across)).reshape(-1, across)[rows - low]
        values *= scales if across == 1 else scales.repeat(self.block[-1], axis=1)[:, :width]
        if self.factor != 1:
            values *= np.float32(self.factor)
        return values


@dataclass(frozen=True)
class TableScaled(Decoded):
    """Indexes into a stored table, times a scale for each run of them: bitsandbytes' 4-bit weights and their scales."""

    codes: Value
    per_byte: int
    table: Value
    scales: Value
    run: int
    offset: float = 0.0

    @property
    def tile(self) -> int:
        return math.lcm(self.run, self.per_byte)

    def decode(self, reader: Reader, span: range) -> Singles:
        book = _read_scales(reader, self.table, range(self.table.spec.numel))
        if self.per_byte == 2:  # The first of two is in the upper half of the byte.
            book = np.stack([book.repeat(16), np.tile(book, 16)], axis=1)
        codes = self.codes.read_raw(reader, range(span.start // self.per_byte, -(-span.stop // self.per_byte)))
        values = book.take(codes, axis=0).reshape(-1)[: len(span)]
        scales = _read_scales(reader, self.scales, range(span.start // self.run, -(-span.stop // self.run)))
        values *= scales.repeat(min(self.run, len(span)))[: len(span)]
        return values + np.float32(self.offset) if self.offset else values


@dataclass(frozen=True)
class GroupScaled(Decoded):
    """Integers less a zero point, times a scale, for each group of a row: GPTQ, AWQ and compressed-tensors."""

    codes: Value
    scales: Value
    """One row for each row of codes, or one for all of them."""
    zeros: Value | int
    groups: Value | int
    """Each column's group, or the number of columns in a group."""
    zeros_modulus: int = 0
    """If given, each zero point is stored less one, modulo this, as GPTQ's first format does."""

    def decode(self, reader: Reader, span: range) -> Singles:
        width, across = self.tile, self.scales.spec.shape[-1] if self.scales.spec.shape else 1
        if isinstance(self.groups, int):
            groups = np.arange(width) // self.groups
        else:
            groups = read_singles(reader, self.groups).astype(np.int64)
            if groups.min() < 0 or groups.max() >= across:
                raise RegraftError(f"{self.name} puts a column in a group that has no scale, so it is damaged.")
        is_shared = self.scales.spec.numel == across
        rows = range(across) if is_shared else range(span.start // width * across, span.stop // width * across)
        values = read_singles(reader, self.codes, span).reshape(-1, width)
        if isinstance(self.zeros, int):
            values -= self.zeros
        else:
            zeros = read_singles(reader, self.zeros, rows).reshape(-1, across)
            values -= ((zeros + 1) % self.zeros_modulus if self.zeros_modulus else zeros)[:, groups]
        values *= read_singles(reader, self.scales, rows).reshape(-1, across)[:, groups]
        return values


@dataclass(frozen=True)
class Unpacked(Tiled, Raw):
    """A matrix of unsigned integers, whose rows are stored in 32-bit words with the lowest bits first."""

    words: Value
    bits: int
    order: tuple[int, ...] = ()
    """Where each of a word's integers is in it, if they are not in order."""

    @property
    def tile(self) -> int:
        return self.spec.shape[1]

    def compute(self, reader: Reader, span: range) -> Bytes:
        width, words = self.tile, self.words.spec.shape[1]
        data = self.words.read_raw(reader, range(span.start // width * words, span.stop // width * words))
        data = data.reshape(len(span) // width, -1)
        if 8 % self.bits:
            bits = np.unpackbits(data, axis=1, count=width * self.bits, bitorder="little")
            return np.packbits(bits.reshape(-1, self.bits), axis=1, bitorder="little")
        codes = np.stack([data >> shift & (1 << self.bits) - 1 for shift in range(0, 8, self.bits)], axis=2)
        if self.order:
            codes = codes.reshape(-1, len(self.order))[:, self.order]
        return np.ascontiguousarray(codes.reshape(len(data), -1)[:, :width])


@cache
def code_book(kind: str) -> Singles:
    """What each byte stands for. For FP4 that is two values, the first in the lower half."""
    if kind == "int8":
        return np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)
    mantissa_bits, bias, undefined = _SMALL_FLOATS[kind]
    exponent, mantissa = np.divmod(np.arange(8 if kind == FP4 else 128), 1 << mantissa_bits)
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    book = np.concatenate([sizes, -sizes]).astype(np.float32)
    book[list(undefined)] = np.nan
    return np.stack([np.tile(book, 16), book.repeat(16)], axis=1) if kind == FP4 else book


def _read_scales(reader: Reader, scales: Value, span: range) -> Singles:
    if scales.spec.is_float:
        return read_singles(reader, scales, span)
    # A scale of one byte is a power of two.
    return np.ldexp(np.float32(1), scales.read_raw(reader, span).astype(np.int32) - 127)
