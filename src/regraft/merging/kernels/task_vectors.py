"""One loop for the whole task-vector family. It does what `TaskVectorSum.apply` does in torch.

`inputs` has a row of stored bytes for each model, and the base's last. `scores` and `positions` hold each model's two
thresholds, `streams` its stream of random numbers, and `chances` its chance to keep an element: one for all, or one for
each.
"""

import numpy as np
from numpy.typing import NDArray

from regraft.jit import kernel
from regraft.merging.kernels.floats import CHUNK, Integers, Singles, narrow, widen
from regraft.merging.kernels.masks import uniform
from regraft.merging.kernels.top_k import COARSE, count_scores
from regraft.tensors.value import Bytes

_PIECE = "u1[:, ::1], i8[::1], i8"
_THINNING = "i8, f4[:, ::1], i8[:, ::1], i8[::1], f4[:, ::1]"
i32 = np.int32
_ZERO, _ONE = np.float32(0), np.float32(1)


@kernel("void(f4[::1], f4[::1], f4[::1], i8, i8, f4[::1], i8[::1], i8, f4[::1])", reorder_sums=False)
def _thin(
    values: Singles,
    base: Singles,
    kept: Singles,
    offset: int,
    start: int,
    scores: Singles,
    positions: Integers,
    stream: int,
    chances: Singles,
) -> None:
    """Fill `kept` with the changes, and with zero for each that is dropped.

    No loop may leave an element as it was: that compiles to masked stores, which are slow on AMD's cores.
    """
    if len(chances) > 1:
        uniform(kept, offset + start, stream)
        rising = chances[start:]
        for i in range(len(kept)):
            change = values[i] - base[i]
            kept[i] = change if kept[i] < rising[i] else _ZERO
    elif chances[0] < 1:
        uniform(kept, offset + start, stream)
        chance = chances[0]
        for i in range(len(kept)):
            change = values[i] - base[i]
            kept[i] = change if kept[i] < chance else _ZERO
    else:
        high, low = np.float32(scores[0]).view(np.int32), np.float32(scores[1]).view(np.int32)
        high_end = i32(min(max(positions[0] - offset - start, 0), CHUNK))
        low_end = i32(min(max(positions[1] - offset - start, 0), CHUNK))
        for i in range(len(kept)):
            change = values[i] - base[i]
            size = np.float32(abs(change)).view(np.int32)  # Sizes sort as their bits do, so adding 1 wins a tie.
            above_high = i32(size + i32(i32(i) < high_end)) > high
            above_low = i32(size + i32(i32(i) < low_end)) > low
            kept[i] = change if above_low & ~above_high else _ZERO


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


@kernel(f"void({_PIECE}, i4[:, ::1])", reorder_sums=False)
def count_magnitudes(inputs: Bytes, kinds: Integers, size: int, counts: NDArray[np.int32]) -> None:
    """Add to each model's coarse histogram. The magnitudes never leave the processor's first cache."""
    scratch = np.empty((2, CHUNK), np.float32)
    for start in range(0, size, CHUNK):
        length = min(CHUNK, size - start)
        base, change = scratch[0, :length], scratch[1, :length]
        widen(inputs[-1], kinds[-1], start, base)
        for model in range(len(kinds) - 1):
            widen(inputs[model], kinds[model], start, change)
            for i in range(length):
                change[i] = abs(change[i] - base[i])
            count_scores(change, COARSE, counts[model])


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
        base, values, kept = scratch[0, :length], scratch[1, :length], scratch[2, :length]
        widen(inputs[-1], kinds[-1], start, base)
        for model in range(len(kinds) - 1):
            widen(inputs[model], kinds[model], start, values)
            _thin(values, base, kept, offset, start, scores[model], positions[model], streams[model], chances[model])
            for i in range(length):
                values[i] -= base[i]
            norms[model, 0] += _l1_norm(values)
            norms[model, 1] += _l1_norm(kept)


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
    scratch = np.empty((8, CHUNK + 16), np.float32)  # Rows that lay 4 KB apart would compete for the same cache lines.
    total, up, down, up_weight, down_weight = scratch[3], scratch[4], scratch[5], scratch[6], scratch[7]
    for start in range(0, size, CHUNK):
        length = min(CHUNK, size - start)
        base, values, kept = scratch[0, :length], scratch[1, :length], scratch[2, :length]
        widen(inputs[-1], kinds[-1], start, base)
        for model in range(len(kinds) - 1):
            widen(inputs[model], kinds[model], start, values)
            _thin(values, base, kept, offset, start, scores[model], positions[model], streams[model], chances[model])
            gain, weight = gains[model], weights[model]
            for i in range(length):  # Indexing `scratch` itself lets the compiler see that the rows do not overlap.
                vote = scratch[2, i] * gain * weight
                scratch[3, i] = (scratch[3, i] if model else _ZERO) + vote
                if elect:
                    scratch[4, i] = (scratch[4, i] if model else _ZERO) + (vote if vote > 0 else _ZERO)
                    scratch[5, i] = (scratch[5, i] if model else _ZERO) + (vote if vote < 0 else _ZERO)
                    scratch[6, i] = (scratch[6, i] if model else _ZERO) + (weight if vote > 0 else _ZERO)
                    scratch[7, i] = (scratch[7, i] if model else _ZERO) + (weight if vote < 0 else _ZERO)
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
