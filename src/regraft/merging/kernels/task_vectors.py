"""One loop for the whole task-vector family. It does what `TaskVectorSum.apply` does in torch.

`inputs` has a row of stored bytes for each model, and the base's last. `scores` and `positions` hold each model's two
thresholds, `streams` its stream of random numbers, and `chances` its chance to keep an element: one for all, or one for
each.
"""

import numpy as np
from numpy.typing import NDArray

from regraft.engine.jit import kernel
from regraft.merging.kernels.floats import CHUNK, Integers, Singles, narrow, widen
from regraft.merging.kernels.masks import uniform
from regraft.tensors.value import Bytes

_PIECE = "u1[:, ::1], i8[::1], i8"
_THINNING = "i8, f4[:, ::1], i8[:, ::1], i8[::1], f4[:, ::1]"
_ZERO, _ONE = np.float32(0), np.float32(1)


@kernel("void(u1[::1], i8, i8, f4[::1], f4[::1])", reorder_sums=False)
def _subtract(stored: Bytes, kind: int, start: int, base: Singles, change: Singles) -> None:
    widen(stored, kind, start, change)
    for i in range(len(change)):
        change[i] -= base[i]


@kernel("void(f4[::1], f4[::1], i8, i8, f4[::1], i8[::1], i8, f4[::1])", reorder_sums=False)
def _thin(
    change: Singles,
    draws: Singles,
    offset: int,
    start: int,
    scores: Singles,
    positions: Integers,
    stream: int,
    chances: Singles,
) -> None:
    high, low = scores[0], scores[1]
    if np.isfinite(high) or low != -np.inf:
        high_end = np.int32(min(max(positions[0] - offset - start, 0), CHUNK))
        low_end = np.int32(min(max(positions[1] - offset - start, 0), CHUNK))
        for i in range(len(change)):
            size = abs(change[i])
            above_high = (size > high) | ((size == high) & (np.int32(i) < high_end))
            above_low = (size > low) | ((size == low) & (np.int32(i) < low_end))
            change[i] = change[i] if above_low & ~above_high else _ZERO
    if len(chances) > 1:
        uniform(draws, offset + start, stream)
        rising = chances[start:]
        for i in range(len(change)):
            change[i] = change[i] if draws[i] < rising[i] else _ZERO
    elif chances[0] < 1:
        uniform(draws, offset + start, stream)
        chance = chances[0]
        for i in range(len(change)):
            change[i] = change[i] if draws[i] < chance else _ZERO


@kernel("f4(f4[::1])")
def _l1_norm(chunk: Singles) -> float:
    total = _ZERO
    for i in range(len(chunk)):
        total += abs(chunk[i])
    return float(total)


@kernel(f"void({_PIECE}, f4[:, ::1])", reorder_sums=False)
def magnitudes(inputs: Bytes, kinds: Integers, size: int, output: Singles) -> None:
    scratch = np.empty(CHUNK, np.float32)
    for start in range(0, size, CHUNK):
        base = scratch[: min(CHUNK, size - start)]
        widen(inputs[-1], kinds[-1], start, base)
        for model in range(len(kinds) - 1):
            change = output[model, start : start + len(base)]
            widen(inputs[model], kinds[model], start, change)
            for i in range(len(base)):
                change[i] = abs(change[i] - base[i])


@kernel(f"void({_PIECE}, {_THINNING}, f8[:, ::1])", reorder_sums=False)
def add_norms(
    inputs: Bytes,
    kinds: Integers,
    size: int,
    offset: int,
    scores: Singles,
    positions: Integers,
    streams: Integers,
    chances: Singles,
    norms: NDArray[np.float64],
) -> None:
    """Add each change's L1 norm, before thinning and after."""
    scratch = np.empty((3, CHUNK), np.float32)
    for start in range(0, size, CHUNK):
        length = min(CHUNK, size - start)
        base, change, draws = scratch[0, :length], scratch[1, :length], scratch[2, :length]
        widen(inputs[-1], kinds[-1], start, base)
        for model in range(len(kinds) - 1):
            _subtract(inputs[model], kinds[model], start, base, change)
            norms[model, 0] += _l1_norm(change)
            _thin(change, draws, offset, start, scores[model], positions[model], streams[model], chances[model])
            norms[model, 1] += _l1_norm(change)


@kernel(f"void({_PIECE}, {_THINNING}, f4[::1], f4[::1], b1, b1, f4, f4, u1[::1], i8)", reorder_sums=False)
def merge_changes(
    inputs: Bytes,
    kinds: Integers,
    size: int,
    offset: int,
    scores: Singles,
    positions: Integers,
    streams: Integers,
    chances: Singles,
    gains: Singles,
    weights: Singles,
    elect: bool,
    normalize: bool,
    divisor: float,
    scale: float,
    output: Bytes,
    kind: int,
) -> None:
    """With `elect`, `normalize` divides by the agreeing weights. Without, the sum is divided by `divisor`."""
    scratch = np.empty((8, CHUNK), np.float32)
    total, up, down, up_weight, down_weight = scratch[3], scratch[4], scratch[5], scratch[6], scratch[7]
    for start in range(0, size, CHUNK):
        length = min(CHUNK, size - start)
        base, change, draws = scratch[0, :length], scratch[1, :length], scratch[2, :length]
        scratch[3:] = 0
        widen(inputs[-1], kinds[-1], start, base)
        for model in range(len(kinds) - 1):
            _subtract(inputs[model], kinds[model], start, base, change)
            _thin(change, draws, offset, start, scores[model], positions[model], streams[model], chances[model])
            gain, weight = gains[model], weights[model]
            for i in range(length):
                change[i] = change[i] * gain * weight
                total[i] += change[i]
            if elect:
                for i in range(length):
                    up[i] += change[i] if change[i] > 0 else _ZERO
                    up_weight[i] += weight if change[i] > 0 else _ZERO
                for i in range(length):
                    down[i] += change[i] if change[i] < 0 else _ZERO
                    down_weight[i] += weight if change[i] < 0 else _ZERO
        if elect:
            for i in range(length):
                rise, fall, rise_weight, fall_weight = up[i], down[i], up_weight[i], down_weight[i]
                agreeing = rise_weight if total[i] >= 0 else fall_weight
                merged = rise if total[i] >= 0 else fall
                base[i] += scale * (merged / (agreeing if normalize & (agreeing != 0) else _ONE))
        else:
            for i in range(length):
                base[i] += scale * (total[i] / divisor)
        narrow(base, output, kind, start)
