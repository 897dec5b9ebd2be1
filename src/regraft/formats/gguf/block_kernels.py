"""Packing and decoding any of ggml's block types, from a table of its bits. Each lane holds a block."""

import numpy as np
from numpy.typing import NDArray

from regraft.formats.gguf.block_fields import CODES, MINIMUM_UNIT, MINIMUMS, SCALES, UNIT
from regraft.jit import kernel
from regraft.tensors.arrays import Singles
from regraft.tensors.value import Bytes

_Words = NDArray[np.uint16]
_LANES = 128


@kernel()
def pack(fields: _Words, places: _Words, blocks: Bytes) -> None:
    nbytes = blocks.shape[1]
    turned = np.empty((nbytes, _LANES), np.uint8)
    for first in range(np.uintp(0), np.uintp(len(blocks)), np.uintp(_LANES)):
        count = min(np.uintp(_LANES), np.uintp(len(blocks)) - first)
        turned.fill(0)
        for piece in range(len(places)):
            field, shift, mask = places[piece, 0], places[piece, 1] & 15, places[piece, 2]
            byte, place = places[piece, 3], places[piece, 4] & 7
            for lane in range(count):
                turned[byte, lane] |= (fields[field, first + lane] >> shift & mask) << place
        for lane in range(count):
            for byte in range(nbytes):
                blocks[first + lane, byte] = turned[byte, lane]


@kernel()
def decode(
    blocks: Bytes,
    places: _Words,
    halves: Singles,
    multiples: Singles,
    levels: Singles,
    group_size: int,
    vector: int,
    has_even_signs: bool,
    weights: Singles,
) -> None:
    """An entry of a codebook is `vector` weights, and `levels` has each of its magnitudes with either sign."""
    nbytes, size = blocks.shape[1], weights.shape[1]
    turned, fields = np.zeros((nbytes, _LANES), np.uint8), np.empty((CODES + size, _LANES), np.uint16)
    adds_unit = False  # Q4_1 and Q5_1 have one group, and no minimum but their second unit.
    for piece in range(len(places)):
        adds_unit |= size == group_size and places[piece, 0] == MINIMUM_UNIT
    for first in range(0, len(blocks), _LANES):
        count = min(_LANES, len(blocks) - first)
        for lane in range(count):
            for byte in range(nbytes):
                turned[byte, lane] = blocks[first + lane, byte]
        fields.fill(0)
        for piece in range(len(places)):
            field, shift, mask = places[piece, 0], places[piece, 1] & 15, places[piece, 2]
            byte, place = places[piece, 3], places[piece, 4] & 7
            for lane in range(count):
                fields[field, lane] |= (turned[byte, lane] >> place & mask) << shift
        for code in range(CODES, CODES + size if vector > 1 else 0):
            head, last = code - (code - CODES) % vector, code + 7 - (code - CODES) % 8
            if has_even_signs and code != last:
                for lane in range(count):
                    fields[last, lane] ^= fields[code, lane] & 1
            for lane in range(count):
                entry = fields[head, lane] >> 1
                fields[code, lane] = (entry * vector if code == head else entry + code - head) << 1 | fields[
                    code, lane
                ] & 1
        for lane in range(count):
            unit, minimum_unit = halves[fields[UNIT, lane]], halves[fields[MINIMUM_UNIT, lane]]
            for group in range(size // group_size):
                step = unit * multiples[fields[SCALES + group, lane]]
                offset = -minimum_unit if adds_unit else minimum_unit * np.float32(fields[MINIMUMS + group, lane])
                for eighth in range(group * group_size, (group + 1) * group_size, 8):
                    for further in range(8):
                        at = np.uintp(eighth + further)
                        weights[np.uintp(first + lane), at] = step * levels[fields[at + np.uintp(CODES), lane]] - offset
