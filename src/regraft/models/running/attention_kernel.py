"""Attention for tokens of many sequences in one row, each over its own sequence's keys and values."""

import math

import numba
import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from regraft.jit import kernel
from regraft.tensors.arrays import Singles

_SIGNATURE = "void(f4[:,:,::1], {0}[:,:,:,::1], {0}[:,:,:,::1], i8[::1], i8[::1], f4, f4, i8, f4[::1], f4[:,:,::1])"
_Stored = NDArray[np.float32] | NDArray[np.uint16]


@intrinsic
def _from_bits(_, bits):  # type: ignore[no-untyped-def]
    return types.float32(types.uint32), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(types.float32)
    )


def _widened(stored: float) -> float:
    """An fp32 number, or the bits of a bf16 one."""
    raise NotImplementedError


@overload(_widened, inline="always")
def _widened_by_type(stored):  # type: ignore[no-untyped-def]
    if stored == numba.float32:
        return lambda stored: stored
    return lambda stored: _from_bits(np.uint32(np.uint32(stored) << np.uint32(16)))  # type: ignore[call-arg]


@kernel([_SIGNATURE.format("f4"), _SIGNATURE.format("u2")])
def attend(
    queries: Singles,
    keys: _Stored,
    values: _Stored,
    slots: NDArray[np.int64],
    positions: NDArray[np.int64],
    scale: float,
    softcap: float,
    window: int,
    sinks: Singles,
    output: Singles,
) -> None:
    """Queries are [tokens, heads, size], and keys and values [slots, positions, heads, size]."""
    heads, group = queries.shape[1], queries.shape[1] // keys.shape[2]
    scores = np.empty((heads, keys.shape[1]), np.float32)
    for token in range(len(queries)):
        slot, stop = slots[token], positions[token] + 1
        start = max(stop - window, 0)
        for position in range(start, stop):
            for head in range(heads):
                query, key, total = queries[token, head], keys[slot, position, head // group], np.float32(0)
                for at in range(len(query)):
                    total += query[at] * _widened(key[at])
                scores[head, position] = total * scale
        for head in range(heads):
            row = scores[head, start:stop]
            if softcap:
                row[:] = np.tanh(row / softcap) * softcap
            largest = max(row.max(), sinks[head])
            total = np.float32(math.exp(sinks[head] - largest))
            for at in range(len(row)):
                row[at] = math.exp(row[at] - largest)
                total += row[at]
            row /= total
        output[token] = 0
        for position in range(start, stop):
            for head in range(heads):
                share, value, sums = scores[head, position], values[slot, position, head // group], output[token, head]
                for at in range(len(sums)):
                    sums[at] += share * _widened(value[at])
