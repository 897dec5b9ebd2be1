"""ggml's block types: what the fields of a block mean, and where each of their bits is stored.

A weight is unit·multiples[scale]·level − minimum_unit·minimum. Each group of a block has its own scale and minimum.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from regraft.formats.gguf.block_fields import CODES, MINIMUM_UNIT, MINIMUMS, SCALES, UNIT
from regraft.tensors.arrays import Singles
from regraft.tensors.value import Bytes

_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


class Piece(NamedTuple):
    """Some bits of a field. A block is a run of pieces, from the lowest bit of its first byte on."""

    field: int
    shift: int
    bits: int


@dataclass(frozen=True, eq=False)
class BlockType:
    name: str
    group_size: int
    levels: Sequence[int] | None
    """What each code stands for. A codebook type has none: its code is twice the index of an entry, plus a sign."""
    multiples: Sequence[float]
    pieces: Sequence[Piece]
    has_even_signs: bool = False
    """Whether every eighth sign is left out, and is such that an even number of the eight are negative."""

    @property
    def size(self) -> int:
        """The weights in a block."""
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]][0]

    @property
    def nbytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.name]][1]

    @cached_property
    def codebook(self) -> Singles:
        """The magnitudes of 4 or 8 consecutive weights, for each entry."""
        decoder = getattr(gguf.quants, self.name)
        decoder.init_grid()
        return np.array(decoder.grid.reshape(decoder.grid_shape), np.float32)

    def pack(self, fields: NDArray[np.int16]) -> Bytes:
        """[field, block] to [block, byte]."""
        from regraft.formats.gguf import block_kernels

        blocks = np.empty((fields.shape[1], self.nbytes), np.uint8)
        block_kernels.pack(fields.view(np.uint16), self._places, blocks)
        return blocks

    def decode(self, data: Bytes) -> Singles:
        """The weights of whole blocks, a block in each row."""
        from regraft.formats.gguf import block_kernels

        blocks = np.ascontiguousarray(data).reshape(-1, self.nbytes)
        blocks.flags.writeable = False  # So one compiled kernel serves mapped files and buffers alike.
        weights, vector = np.empty((len(blocks), self.size), np.float32), 1 if self.levels else self.codebook.shape[1]
        block_kernels.decode(blocks, self._places, *self._tables, self.group_size, vector, self.has_even_signs, weights)
        return weights

    def scaled(self, data: Bytes, gains: Singles) -> Bytes:
        """Some rows, with the units of each multiplied by its gain."""
        blocks = data.reshape(len(gains), -1, self.nbytes).copy()
        for field, shift, _, byte, _ in self._places.tolist():
            if field in (UNIT, MINIMUM_UNIT) and not shift:
                units = blocks[..., byte : byte + 2].view(np.float16)
                units[:] = units * gains[:, None, None]
        return blocks.reshape(data.shape)

    @cached_property
    def _places(self) -> NDArray[np.uint16]:
        """Each piece's field, shift and mask, and its byte and shift there."""
        field, shift, bits = np.array(self.pieces).T
        assert bits.sum() == 8 * self.nbytes
        return np.stack([field, shift, (1 << bits) - 1, *np.divmod(bits.cumsum() - bits, 8)], 1).astype(np.uint16)

    @cached_property
    def _tables(self) -> tuple[Singles, Singles, Singles]:
        levels: Any = self.levels or np.stack([self.codebook, -self.codebook], -1).reshape(-1)
        return _HALVES.astype(np.float32), np.array(self.multiples, np.float32), np.array(levels, np.float32)


def _plane(fields: Sequence[int], bits: int, *, run: int = 1, shift: int = 0) -> list[Piece]:
    """Some bits of each field. `run` fields go in as many bytes, and the next ones in the bits above those."""
    return [Piece(int(field), shift, bits) for field in np.reshape(fields, (-1, 8 // bits, run)).swapaxes(1, 2).flat]


def _half(field: int) -> list[Piece]:
    return [Piece(field, 0, 8), Piece(field, 8, 8)]


def _joined(parts: Iterable[list[Piece]]) -> list[Piece]:
    return [piece for part in parts for piece in part]


def _signs(codes: range) -> list[Piece]:
    """Seven of every eight."""
    return [Piece(field, 0, 1) for place, field in enumerate(codes) if place % 8 < 7]


def _indexes(codes: range, vector: int) -> list[Piece]:
    """The low byte of each."""
    return _plane(codes[::vector], 8, shift=1)


def _block_types() -> Iterable[BlockType]:
    unit, units, short, codes = (
        _half(UNIT),
        _half(UNIT) + _half(MINIMUM_UNIT),
        *(range(CODES, CODES + n) for n in (32, 256)),
    )
    eight, sixteen, groups = (
        range(SCALES, SCALES + 8),
        range(SCALES, SCALES + 16),
        [codes[at:][:32] for at in range(0, 256, 32)],
    )
    nibbles, fifth, table = _plane(short, 4, run=16), _plane(short, 1, shift=4), gguf.quants.IQ4_NL.kvalues
    yield BlockType("Q4_0", 32, range(-8, 8), [1], unit + nibbles)
    yield BlockType("Q4_1", 32, range(16), [1], units + nibbles)
    yield BlockType("Q5_0", 32, range(-16, 16), [1], unit + fifth + nibbles)
    yield BlockType("Q5_1", 32, range(32), [1], units + fifth + nibbles)
    yield BlockType("Q8_0", 32, [*range(128), *range(-128, 0)], [1], unit + _plane(short, 8))
    yield BlockType("IQ4_NL", 32, table, [1], unit + nibbles)

    pairs = _plane(codes, 2, run=32)
    both = _joined([Piece(SCALES + at, 0, 4), Piece(MINIMUMS + at, 0, 4)] for at in range(16))
    yield BlockType("Q2_K", 16, range(4), range(16), both + pairs + units)
    scales = _plane(sixteen, 4, run=8) + _plane(sixteen, 2, run=4, shift=4)
    yield BlockType("Q3_K", 16, range(-4, 4), range(-32, 32), _plane(codes, 1, run=32, shift=2) + pairs + scales + unit)
    both = _joined(
        [Piece(kind + at, 0, 6), Piece(kind + at + 4, 4, 2)] for kind in (SCALES, MINIMUMS) for at in range(4)
    )
    both += _joined([Piece(SCALES + at, 0, 4), Piece(MINIMUMS + at, 0, 4)] for at in range(4, 8))
    nibbles = _plane(codes, 4, run=32)
    yield BlockType("Q4_K", 32, range(16), range(64), units + both + nibbles)
    yield BlockType("Q5_K", 32, range(32), range(64), units + both + _plane(codes, 1, run=32, shift=4) + nibbles)
    pieces = _plane(codes, 4, run=64) + _plane(codes, 2, run=32, shift=4) + _plane(sixteen, 8) + unit
    yield BlockType("Q6_K", 16, range(-32, 32), [*range(128), *range(-128, 0)], pieces)
    pieces = unit + _plane(eight, 2, shift=4) + _plane(eight, 4) + _plane(codes, 4, run=16)
    yield BlockType("IQ4_XS", 32, table, range(-32, 32), pieces)

    odd, words = (
        range(1, 32, 2),
        [[*_signs(group), Piece(scale, 0, 4)] for group, scale in zip(groups, eight, strict=True)],
    )
    quarters, eighths = ([number / divisor for number in odd] for divisor in (4, 8))
    pieces = _indexes(codes, 4) + _plane(codes[::4], 1, shift=9) + _plane(codes, 1) + _plane(eight, 4)
    yield BlockType("IQ3_S", 32, None, odd, unit + pieces)
    yield BlockType("IQ3_XXS", 32, None, quarters, unit + _indexes(codes, 4) + _joined(words), has_even_signs=True)
    pieces = _indexes(codes, 8) + _plane(codes, 1) + _plane(codes[::8], 2, shift=9) + _plane(sixteen, 4)
    yield BlockType("IQ2_S", 16, None, eighths, unit + pieces)
    pieces = _joined([Piece(first, 1, 8), Piece(first, 9, 1), *_signs(range(first, first + 8))] for first in codes[::8])
    yield BlockType("IQ2_XS", 16, None, eighths, unit + pieces + _plane(sixteen, 4), has_even_signs=True)
    pieces = _joined(_indexes(group, 8) + word for group, word in zip(groups, words, strict=True))
    yield BlockType("IQ2_XXS", 32, None, eighths, unit + pieces, has_even_signs=True)


BLOCK_TYPES = {kind.name: kind for kind in _block_types()}
