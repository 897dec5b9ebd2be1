"""Each storage type's grid of values, how it is fitted to some rows of weights, and how codes are packed on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.encoding import kernels
from regraft.errors import RegraftError
from regraft.formats.gguf.file import FLOAT_TYPES, TensorType
from regraft.tensors.arrays import Singles, as_singles, read_singles, rounded_bytes
from regraft.tensors.hashing import is_finite
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec
from regraft.tensors.value import Bytes, Raw, Tiled, Value

ERROR, ENERGY = "squared error", "squared weights"
_SUPER_BLOCK = 256
_FLOAT8_MAX = 448
_CACHED_ELEMENTS = 1 << 17
_SAMPLES, _SAMPLE_ELEMENTS = 8, 1 << 14
_UNIFORM = np.ones((1, 1), np.float32)


@dataclass(frozen=True)
class Grid:
    """The values that each group of consecutive weights can take: step·code − offset."""

    steps: Singles
    offsets: Singles
    low: int
    high: int
    stored: tuple[NDArray[Any], ...] = ()
    """The scales as the type stores them."""
    is_float8: bool = False
    """Whether the codes are E4M3 numbers and not integers."""
    unrounded_steps: Singles | None = field(default=None, kw_only=True)
    """Where the reference encoder chooses the codes before it rounds the steps."""

    def nearest(self, weights: Singles) -> Singles:
        groups = weights.reshape(len(self.steps), -1)
        codes, steps = np.empty_like(groups), self.steps if self.unrounded_steps is None else self.unrounded_steps
        kernels.round_to_nearest(
            groups, _divided(np.float32(1), steps), self.offsets, self.low, self.high, self.is_float8, codes
        )
        return codes.reshape(weights.shape)

    def values(self, codes: Singles) -> Singles:
        values = codes.reshape(len(self.steps), -1) * self.steps[:, None] - self.offsets[:, None]
        return values.reshape(codes.shape)

    def spacing(self, codes: Singles) -> Singles:
        """How far each code's value is from the next."""
        steps: Singles = np.abs(self.steps).repeat(codes.size // len(self.steps)).reshape(codes.shape)
        if self.is_float8:  # E4M3 has eight numbers from each power of two to the next, down to 2^-6.
            steps *= np.exp2(np.floor(np.log2(np.maximum(np.abs(codes), 2.0**-6))) - 3)
        return steps


@dataclass(frozen=True)
class Encoder(ABC):
    name: str

    @abstractmethod
    def fit(self, weights: Singles, importance: Singles | None = None) -> Grid:
        """A grid for some rows. `importance` is the mean square of each column's inputs."""

    @abstractmethod
    def pack(self, codes: Singles, grid: Grid) -> Bytes:
        """The bytes of the rows, in any shape."""

    def spec_for(self, shape: tuple[int, ...]) -> Spec:
        return TensorType(self.name, shape).spec

    def rounded(self, weights: Singles) -> Singles:
        """The values that some rows would be stored as."""
        grid = self.fit(weights)
        return grid.values(grid.nearest(weights))


@dataclass(frozen=True)
class Blocks32(Encoder):
    """Q4_0, Q4_1, Q5_0 and Q5_1: one step for 32 weights, and in the `_1` types an offset."""

    bits: int
    has_offset: bool

    def fit(self, weights: Singles, importance: Singles | None = None) -> Grid:
        low = 0 if self.has_offset else -(1 << self.bits - 1)
        high = low + (1 << self.bits) - 1
        steps, offsets = _search(weights, importance, 32, low, high)
        stored = _halves(steps), _halves(-offsets)
        return Grid(
            stored[0].astype(np.float32), -stored[1].astype(np.float32), low, high, stored[: 1 + self.has_offset]
        )

    def pack(self, codes: Singles, grid: Grid) -> Bytes:
        blocks = _unsigned(codes, grid).reshape(-1, 32)
        fifth_bits = [np.packbits(blocks.reshape(-1) >> 4, bitorder="little")] if self.bits == 5 else []
        return _side_by_side(len(blocks), *grid.stored, *fifth_bits, _nibbles(blocks, 16))


@dataclass(frozen=True)
class Bytes32(Encoder):
    """Q8_0. At 8 bits a search gains nothing, so this gives ggml's own bytes."""

    def fit(self, weights: Singles, importance: Singles | None = None) -> Grid:
        exact = np.abs(weights.reshape(-1, 32)).max(axis=1) / np.float32(127)
        stored = _halves(exact)
        return Grid(stored.astype(np.float32), np.zeros_like(exact), -127, 127, (stored,), unrounded_steps=exact)

    def pack(self, codes: Singles, grid: Grid) -> Bytes:
        return _side_by_side(len(grid.steps), *grid.stored, codes.astype(np.int8))


@dataclass(frozen=True)
class OffsetK(Encoder):
    """Q4_K and Q5_K: eight groups of 32, whose steps and offsets are 6-bit multiples of two units."""

    bits: int

    def fit(self, weights: Singles, importance: Singles | None = None) -> Grid:
        high = (1 << self.bits) - 1
        steps, offsets = (fitted.reshape(-1, 8) for fitted in _search(weights, importance, 32, 0, high))
        units = _halves(_largest(steps) / 63), _halves(_largest(offsets) / 63)
        scales, minimums = _around(steps, units[0], 0, 63), _around(offsets, units[1], 0, 63)
        scales, minimums = scales[[0, 0, 1, 1]], minimums[[0, 1, 0, 1]]
        steps, offsets = scales * units[0].astype(np.float32), minimums * units[1].astype(np.float32)
        steps, offsets, scales, minimums = _best_of(weights, importance, 0, high, steps, offsets, scales, minimums)
        return Grid(steps, offsets, 0, high, (*units, scales.astype(np.uint8), minimums.astype(np.uint8)))

    def pack(self, codes: Singles, grid: Grid) -> Bytes:
        blocks = _unsigned(codes, grid).reshape(-1, 8, 32)
        # Four scales or minimums make one word, and each byte of it is masked alike.
        scales, minimums = (part.view(np.uint32).reshape(-1, 2).T for part in grid.stored[2:])
        fields = [part[0] | (part[1] & 0x30303030) << 2 for part in (scales, minimums)]
        fields.append(scales[1] & 0x0F0F0F0F | (minimums[1] & 0x0F0F0F0F) << 4)
        if self.bits == 5:
            fields.append(_interleaved(blocks >> 4, 1))
        return _side_by_side(len(blocks), *grid.stored[:2], *fields, _nibbles(blocks, 32))


@dataclass(frozen=True)
class SignedK(Encoder):
    """Q6_K: sixteen groups of 16, whose steps are signed 8-bit multiples of one unit."""

    def fit(self, weights: Singles, importance: Singles | None = None) -> Grid:
        steps = _search(weights, importance, 16, -32, 31)[0].reshape(-1, 16)
        unit = _halves(np.take_along_axis(steps, np.abs(steps).argmax(axis=1)[:, None], axis=1) / -128)
        scales = _around(steps, unit, -128, 127)
        steps = scales * unit.astype(np.float32)
        steps, offsets, scales = _best_of(weights, importance, -32, 31, steps, np.zeros_like(steps), scales)
        return Grid(steps, offsets, -32, 31, (scales.astype(np.int8), unit))

    def pack(self, codes: Singles, grid: Grid) -> Bytes:
        halves = _unsigned(codes, grid).reshape(-1, 4, 32)
        return _side_by_side(
            codes.size // _SUPER_BLOCK, _nibbles(halves, 64), _interleaved(halves >> 4, 2), *grid.stored
        )


@dataclass(frozen=True)
class ScaledRows(Encoder):
    """A type of compressed-tensors. A row's bytes are its codes and then its scales, which are stored apart."""

    dtype: str
    """That of the scales. Loading casts them to the model's dtype, so they are rounded to it here."""

    @abstractmethod
    def parts_for(self, shape: tuple[int, ...]) -> tuple[Spec, Spec]:
        """The codes and the scales."""

    def spec_for(self, shape: tuple[int, ...]) -> Spec:
        return Spec("uint8", (*shape[:-1], sum(part.shape[-1] * part.itemsize for part in self.parts_for(shape))))

    def _grid(self, steps: Singles, low: int, high: int, *, is_float8: bool = False) -> Grid:
        stored = rounded_bytes(steps, self.dtype)
        steps = as_singles(stored, self.dtype)
        return Grid(steps, np.zeros_like(steps), low, high, (stored,), is_float8)


@dataclass(frozen=True)
class Int4Groups(ScaledRows):
    group_size: int

    def parts_for(self, shape: tuple[int, ...]) -> tuple[Spec, Spec]:
        *rows, width = shape
        return Spec("int32", (*rows, width // 8)), Spec(self.dtype, (*rows, width // self.group_size))

    def fit(self, weights: Singles, importance: Singles | None = None) -> Grid:
        return self._grid(_search(weights, importance, self.group_size, -8, 7, is_signed=False)[0], -8, 7)

    def pack(self, codes: Singles, grid: Grid) -> Bytes:
        unsigned = _unsigned(codes, grid)
        return _side_by_side(len(codes), unsigned[:, ::2] | unsigned[:, 1::2] << 4, *grid.stored)


@dataclass(frozen=True)
class Float8Rows(ScaledRows):
    def parts_for(self, shape: tuple[int, ...]) -> tuple[Spec, Spec]:
        return Spec("float8_e4m3fn", shape), Spec(self.dtype, (*shape[:-1], 1))

    def fit(self, weights: Singles, importance: Singles | None = None) -> Grid:
        return self._grid(np.abs(weights).max(axis=1) / _FLOAT8_MAX, -_FLOAT8_MAX, _FLOAT8_MAX, is_float8=True)

    def pack(self, codes: Singles, grid: Grid) -> Bytes:
        # Scaled by 2^-120, an E4M3 number has its own exponent and mantissa in an fp32's bits, subnormal or not.
        bits = (codes.astype(np.float64) * 2.0**-120).astype(np.float32).view(np.uint32)
        return _side_by_side(len(codes), (bits >> 24 & 0x80 | bits >> 20 & 0x7F).astype(np.uint8), *grid.stored)


ENCODERS = {
    encoder.name: encoder
    for encoder in (
        *(Blocks32(f"Q{bits}_{int(has_offset)}", bits, has_offset) for bits in (4, 5) for has_offset in (False, True)),
        *(OffsetK("Q4_K", 4), OffsetK("Q5_K", 5), SignedK("Q6_K"), Bytes32("Q8_0")),
    )
}
"""ggml's block types that regraft writes."""


@dataclass(frozen=True)
class Encoded(Tiled, Raw):
    """A tensor's rows as bytes, with each weight at its nearest code. It tallies its error under its name."""

    weights: Value
    encoder: Encoder
    name: str

    @property
    def tile(self) -> int:
        return self.spec.shape[-1]

    @property
    def working_bytes(self) -> int:
        return 16 * min(self.weights.spec.numel, 2 * BLOCK_ELEMENTS)

    def compute(self, reader: Reader, span: range) -> Bytes:
        width = self.weights.spec.shape[-1]
        elements = range(span.start // self.tile * width, span.stop // self.tile * width)
        weights = read_singles(reader, self.weights, elements).reshape(-1, width)
        parts = []
        for rows in np.array_split(weights, min(-(-weights.size // _CACHED_ELEMENTS), len(weights))):
            grid = self.encoder.fit(rows)
            parts.append(packed(reader, self.name, self.encoder, rows, grid, grid.nearest(rows)))
        return np.concatenate(parts)


@dataclass(frozen=True)
class Narrowed(Raw):
    """A tensor in another float dtype. It tallies its error under its name."""

    weights: Value
    name: str

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        weights = read_singles(reader, self.weights, span)
        data = rounded_bytes(weights, self.spec.dtype)
        if not is_finite(data, self.spec.dtype):
            raise _overflow(self.name, weights, self.spec.dtype)
        misses = as_singles(data, self.spec.dtype) - weights
        reader.tally(self.name, ERROR, float(np.einsum("i,i", misses, misses)))
        reader.tally(self.name, ENERGY, float(np.einsum("i,i", weights, weights)))
        return data


def encoded(weights: Value, encoder: Encoder, name: str) -> Value:
    return Encoded(encoder.spec_for(weights.spec.shape), weights, encoder, name)


def as_ggml_type(weights: Value, type_name: str, name: str) -> Value:
    if type_name not in FLOAT_TYPES:
        return encoded(weights, ENCODERS[type_name], name)
    spec = weights.spec.as_dtype(FLOAT_TYPES[type_name])
    return weights if spec == weights.spec else Narrowed(spec, weights, name)


def packed(reader: Reader, name: str, encoder: Encoder, weights: Singles, grid: Grid, codes: Singles) -> Bytes:
    """The bytes of some rows, flat. Their error is tallied."""
    shape = len(grid.steps), -1
    error, energy = kernels.squared_error(weights.reshape(shape), codes.reshape(shape), grid.steps, grid.offsets)
    if not np.isfinite(error):
        raise _overflow(name, weights, encoder.name)
    reader.tally(name, ERROR, error)
    reader.tally(name, ENERGY, energy)
    return encoder.pack(codes, grid).reshape(-1)


def sample_rows(reader: Reader, weights: Value, elements: int = _SAMPLE_ELEMENTS) -> Singles:
    """Runs of rows from all over a tensor, each of about this many elements."""
    width, total = weights.spec.shape[-1], weights.spec.numel
    size = max(elements // width, 1) * width
    stride = max(total // _SAMPLES // width * width, size)
    spans = (range(start, min(start + size, total)) for start in range(0, total, stride))
    return np.concatenate([read_singles(reader, weights, span) for span in spans]).reshape(-1, width)


def _overflow(name: str, weights: Singles, type_name: str) -> RegraftError:
    return RegraftError(f"{name} reaches {np.abs(weights).max():.3g}, which overflows {type_name}. Use --to BF16.")


def _search(
    weights: Singles, importance: Singles | None, size: int, low: int, high: int, *, is_signed: bool = True
) -> tuple[Singles, Singles]:
    groups = weights.reshape(-1, size)
    reach = (-low if is_signed else high + 0.5) if low else high
    trials = _TRIALS if importance is None else _TRIALS_WITH_TEXT
    steps, offsets = np.empty((2, len(groups)), np.float32)
    kernels.search(groups, _by_group(importance, size), reach + trials, low, high, is_signed, steps, offsets)
    return steps, offsets


# How far beyond the last code, or short of it, a search tries to put a group's extreme. Of equals, the first wins.
_TRIALS = np.array(sorted(np.arange(-7, 8) / 7, key=abs), np.float32)
_TRIALS_WITH_TEXT = np.array(sorted(np.arange(-20, 21) / 16, key=abs), np.float32)


def _by_group(importance: Singles | None, size: int) -> Singles:
    if importance is None or len(importance) == size:
        return _UNIFORM
    groups = importance.reshape(-1, size)
    relative: Singles = groups / groups.mean(axis=1, keepdims=True)
    return relative


def _best_of(weights: Singles, importance: Singles | None, low: int, high: int, *choices: Singles) -> list[Singles]:
    """For each group, the best of several grids. `choices` are their steps, their offsets, and what goes with those."""
    steps, offsets, *_ = tables = [choice.reshape(len(choice), -1) for choice in choices]
    groups, errors = weights.reshape(steps.shape[1], -1), np.empty_like(steps)
    kernels.errors_of(groups, _by_group(importance, groups.shape[1]), steps, offsets, low, high, errors)
    places = errors.argmin(axis=0) * len(groups) + np.arange(len(groups))
    return [table.take(places) for table in tables]


def _around(values: Singles, unit: NDArray[np.float16], low: int, high: int) -> Singles:
    """The whole multiples of a unit below and above each value."""
    below = np.floor(_divided(values, unit.astype(np.float32)))
    return np.stack([below, below + 1]).clip(low, high)


def _largest(values: Singles) -> Singles:
    largest: Singles = np.ascontiguousarray(values.T).max(axis=0)[:, None]  # NumPy is slow along a short last axis.
    return largest


def _divided(values: Any, divisors: Singles) -> Singles:
    with np.errstate(all="ignore"):
        return np.where(np.abs(divisors) > 1e-30, values / divisors, np.float32(0))


def _halves(values: NDArray[np.floating[Any]]) -> NDArray[np.float16]:
    with np.errstate(over="ignore"):
        return values.astype(np.float16)


def _unsigned(codes: Singles, grid: Grid) -> Bytes:
    return (codes.astype(np.int8) - np.int8(grid.low)).view(np.uint8)


def _nibbles(codes: Bytes, apart: int) -> Bytes:
    """The low four bits of each code, in one byte with those of the code that comes `apart` places later."""
    flat: Bytes = codes.reshape(-1) & np.uint8(15)
    flat[:-apart] |= flat[apart:] << 4
    return flat.reshape(-1, 2, apart)[:, 0]


def _interleaved(fields: NDArray[np.integer[Any]], bits: int) -> Bytes:
    """The fields along the middle axis in one byte, the first lowest."""
    words = np.ascontiguousarray(fields.view(np.uint64).swapaxes(0, 1))
    joined: Bytes = np.bitwise_or.reduce([word << bits * place for place, word in enumerate(words)]).view(np.uint8)
    return joined


def _side_by_side(count: int, *fields: NDArray[Any]) -> Bytes:
    return np.concatenate([np.ascontiguousarray(part).view(np.uint8).reshape(count, -1) for part in fields], axis=1)
