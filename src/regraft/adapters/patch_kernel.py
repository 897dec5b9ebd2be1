"""The patch format's product as one loop."""

import numpy as np
from numpy.typing import NDArray

from regraft.jit import kernel


@kernel("void(f8[:, ::1], f8[:, ::1], f8[:, ::1])", reorder_sums=False)
def add_in_order(left: NDArray[np.float64], right: NDArray[np.float64], total: NDArray[np.float64]) -> None:
    """See `patch.ordered_product`, which has the same in torch."""
    for row in range(left.shape[0]):
        for term in range(left.shape[1]):
            factor = left[row, term]
            for column in range(right.shape[1]):
                total[row, column] += factor * right[term, column]
