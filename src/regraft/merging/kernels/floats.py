"""Loops over tensors as they are stored. They work in chunks of fp32 that stay in the processor's first cache."""

import numpy as np
from numpy.typing import NDArray

from regraft.jit import kernel
from regraft.tensors.value import Bytes

Singles = NDArray[np.float32]
Integers = NDArray[np.int64]

_BFLOAT16, _FLOAT16, _FLOAT32 = range(3)
KINDS = {"bfloat16": _BFLOAT16, "float16": _FLOAT16, "float32": _FLOAT32}
CHUNK = 1024

u32 = np.uint32
_REBIAS = u32(112 << 23)  # The exponent of fp32 has a bias of 127, and that of fp16 one of 15.
_LEAST_NORMAL_HALF, _HALF_OVERFLOW, _ONE_HALF = u32(0x3880_0000), u32(0x477F_F000), u32(0x3F00_0000)


@kernel("void(u1[::1], i8, i8, f4[::1])", reorder_sums=False)
def widen(stored: Bytes, kind: int, start: int, chunk: Singles) -> None:
    """Fill the chunk with finite elements from `start` on."""
    bits, size = chunk.view(np.uint32), len(chunk)
    if kind == _FLOAT32:
        singles = stored[4 * start : 4 * (start + size)].view(np.uint32)
        for i in range(size):
            bits[i] = singles[i]
        return
    halves = stored[2 * start : 2 * (start + size)].view(np.uint16)
    if kind == _BFLOAT16:
        for i in range(size):
            bits[i] = u32(halves[i]) << u32(16)
        return
    for i in range(size):
        magnitude = u32(halves[i] & u32(0x7FFF))
        subnormal = np.float32(np.float32(np.int32(magnitude)) * np.float32(2.0**-24)).view(np.uint32)
        normal = u32((magnitude << u32(13)) + _REBIAS)
        bits[i] = (subnormal if magnitude < u32(0x400) else normal) | u32((halves[i] & u32(0x8000)) << u32(16))


@kernel("void(f4[::1], u1[::1], i8, i8)", reorder_sums=False)
def narrow(chunk: Singles, stored: Bytes, kind: int, start: int) -> None:
    """Store the chunk from `start` on, rounded to nearest and ties to even."""
    bits, size = chunk.view(np.uint32), len(chunk)
    if kind == _FLOAT32:
        singles = stored[4 * start : 4 * (start + size)].view(np.uint32)
        for i in range(size):
            singles[i] = bits[i]
        return
    halves = stored[2 * start : 2 * (start + size)].view(np.uint16)
    if kind == _BFLOAT16:
        for i in range(size):
            halves[i] = u32(bits[i] + u32(0x7FFF) + ((bits[i] >> u32(16)) & u32(1))) >> u32(16)
        return
    for i in range(size):
        magnitude = min(u32(bits[i] & u32(0x7FFF_FFFF)), _HALF_OVERFLOW)
        # Next to 0.5, fp32 has the spacing of fp16's subnormals, so the addition does the rounding.
        subnormal = u32(np.float32(abs(chunk[i]) + np.float32(0.5)).view(np.uint32) - _ONE_HALF)
        normal = u32(u32(magnitude - _REBIAS + u32(0xFFF) + ((magnitude >> u32(13)) & u32(1))) >> u32(13))
        halves[i] = (subnormal if magnitude < _LEAST_NORMAL_HALF else normal) | u32((bits[i] >> u32(16)) & u32(0x8000))


@kernel("void(u1[:, ::1], i8[::1], i8, f4[::1], f4, u1[::1], i8)", reorder_sums=False)
def weighted_sum(
    inputs: Bytes, kinds: Integers, size: int, weights: Singles, divisor: float, output: Bytes, kind: int
) -> None:
    scratch = np.empty((2, CHUNK), np.float32)
    for start in range(0, size, CHUNK):
        length = min(CHUNK, size - start)
        chunk, total = scratch[0, :length], scratch[1, :length]
        total[:] = -0.0  # The zero that leaves the sign of any other as it is.
        for model in range(len(kinds)):
            widen(inputs[model], kinds[model], start, chunk)
            weight = weights[model]
            for i in range(length):
                total[i] += weight * chunk[i]
        if divisor != 1:
            for i in range(length):
                total[i] /= divisor
        narrow(total, output, kind, start)


@kernel("void(u1[:, ::1], i8[::1], f4[::1], u1[::1], i8, f8[::1])")
def squared_distances(
    inputs: Bytes, kinds: Integers, exact: Singles, output: Bytes, kind: int, distances: NDArray[np.float64]
) -> None:
    """Find how far the first elements of a result are from each input, then from the rounded output, then from zero."""
    other = np.empty(len(exact), np.float32)
    for place in range(len(distances)):
        if place < len(kinds):
            widen(inputs[place], kinds[place], 0, other)
        elif place == len(kinds):
            widen(output, kind, 0, other)
        else:
            other[:] = 0
        total = 0.0
        for i in range(len(exact)):
            total += np.float64(exact[i] - other[i]) ** 2
        distances[place] = total


@kernel("UniTuple(f8, 3)(u1[:, ::1], i8[::1], i8)")
def inner_products(inputs: Bytes, kinds: Integers, size: int) -> tuple[float, float, float]:
    """Return a·a, a·b and b·b."""
    scratch = np.empty((2, CHUNK), np.float32)
    all_aa = all_ab = all_bb = 0.0
    for start in range(0, size, CHUNK):
        length = min(CHUNK, size - start)
        a, b = scratch[0, :length], scratch[1, :length]
        widen(inputs[0], kinds[0], start, a)
        widen(inputs[1], kinds[1], start, b)
        aa = ab = bb = np.float32(0)
        for i in range(length):
            aa += a[i] * a[i]
            ab += a[i] * b[i]
            bb += b[i] * b[i]
        all_aa, all_ab, all_bb = all_aa + float(aa), all_ab + float(ab), all_bb + float(bb)
    return all_aa, all_ab, all_bb
