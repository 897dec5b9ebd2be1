"""The elementwise part of a pass over the intervals, in one loop."""

import numpy as np

from regraft.jit import kernel
from regraft.tensors.arrays import Singles


@kernel("f4[:, ::1](f4[:, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1], f4, b1)")
def to_excess(
    product: Singles, change: Singles, radius: Singles, leverages: Singles, margin: float, by_rows: bool
) -> Singles:
    """Replace each product by the step into its interval, and sum both leverages where that is not 0."""
    (rows, columns), zero = product.shape, np.float32(0)
    sums = np.zeros((2, rows if by_rows else columns), np.float32)
    for row in range(rows):
        excess, wanted, radii = product[row], change[row], radius[row]
        for i in range(columns):
            error, reach = wanted[i] - excess[i], max(radii[i] - margin, zero)
            excess[i] = error - min(max(error, -reach), reach)
        for power in range(2):
            if by_rows:
                total, of_columns = zero, leverages[power]
                for i in range(columns):
                    total += of_columns[i] * np.float32(excess[i] != 0)
                sums[power, row] = total
            else:
                totals, leverage = sums[power], leverages[power, row]
                for i in range(columns):
                    totals[i] += leverage * np.float32(excess[i] != 0)
    return sums
