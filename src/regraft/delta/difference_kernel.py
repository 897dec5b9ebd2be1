"""The first pass over a bf16 pair as one loop. It is bound by memory traffic, and torch takes eight passes for it."""

import numpy as np
from numpy.typing import NDArray

from regraft.jit import kernel

_HIGH_HALF = np.uint32(16)
_EXPONENT_BITS = np.uint32(0x7F80_0000)


@kernel("void(u2[:, ::1], u2[:, ::1], f4[:, ::1], f4[::1], f4[::1], f4[::1])")
def subtract_bfloat16(
    base: NDArray[np.uint16],
    tuned: NDArray[np.uint16],
    difference: NDArray[np.float32],
    energy_by_row: NDArray[np.float32],
    floors_by_row: NDArray[np.float32],
    floors_by_column: NDArray[np.float32],
) -> None:
    """See `Difference._sums`, which has the same in torch."""
    for row in range(base.shape[0]):
        energy = floors = np.float32(0)
        for column in range(base.shape[1]):
            old = np.uint32(np.uint32(base[row, column]) << _HIGH_HALF)
            new = np.uint32(np.uint32(tuned[row, column]) << _HIGH_HALF)
            change = new.view(np.float32) - old.view(np.float32)
            floor = np.uint32(new & _EXPONENT_BITS).view(np.float32)
            difference[row, column] = change
            energy += change * change
            floors += floor * floor
            floors_by_column[column] += floor * floor
        energy_by_row[row] = energy
        floors_by_row[row] = floors
