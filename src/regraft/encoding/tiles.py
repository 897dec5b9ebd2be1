"""What the rounding kernels share: a matrix in tiles of rows, and how errors are fed on to the columns still to come.

With the Hessian as (I + F)ᵀ·D·(I + F), a column's target is its weight plus F times the earlier columns' errors, and
the loss is the sum of D·(target − value)².
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.encoding.lanes import LANES, Lanes, absolute, full, helper, load, maximum, minimum, sqrt, store, where
from regraft.jit import kernel
from regraft.tensors.arrays import Singles

PANEL = 256
"""The most columns that a kernel feeds errors among. Between panels, that is a matrix product."""
ROOM = PANEL + 4
LARGEST_GROUP = 128
TINY = 1e-30
_STRIP = np.uintp(128)


class Tiles(NamedTuple):
    """A matrix that is being rounded. Arrays are [tile, column, lane], with a row of the matrix in each lane."""

    weights: Singles
    """Each is replaced by its value once it is rounded."""
    importance: Singles
    """D, for each column."""
    emphasis: float
    """How much more an error counts in a weight of its group's typical size than in a zero."""
    units: Singles
    """For each block, what its steps are multiples of; then what its offsets are."""
    steps: Singles
    """For each group, its step; then its offset."""
    codes: NDArray[np.int16]


class Panel(NamedTuple):
    """Some groups of columns, in the order in which they are rounded."""

    groups: NDArray[np.int64]
    shares: Singles
    """F among these columns, padded with zeros to `ROOM`. Without feedback it is empty."""
    errors: Singles
    """[column, tile, lane]. It comes with what earlier panels add to each target, and is left with the errors."""


@helper
def carried(shares: Singles, column: int, first: int, errors: Lanes) -> Lanes:
    """What a column's target gains from the errors of the columns from `first` on."""
    one = two = three = four = full(0)
    row, start = np.uintp(column), np.uintp(first)
    for at in range(0, column - first, 4):  # Four sums hide the latency of each. F is zero from the diagonal on.
        place = start + np.uintp(at)
        one += shares[row, place] * errors[at]
        two += shares[row, place + np.uintp(1)] * errors[at + 1]
        three += shares[row, place + np.uintp(2)] * errors[at + 2]
        four += shares[row, place + np.uintp(3)] * errors[at + 3]
    return (one + two) + (three + four)


@helper
def aim(
    tiles: Tiles, panel: Panel, tile: int, turn: int, size: int, errors: Lanes, targets: Lanes, costs: Lanes
) -> None:
    """The values that would be best for a group, given the errors so far, and what missing each of them costs."""
    first, squares = panel.groups[turn] * size, full(0)
    for place in range(size):
        target, column = load(tiles.weights, tile, first + place), turn * size + place
        if len(panel.shares):
            push = load(panel.errors, column, tile) + carried(panel.shares, column, 0, errors)
            target, errors[column] = target + push, 0 - push
        targets[place] = target
        squares += target * target
    emphasis = tiles.emphasis * inverse(sqrt(squares / size))
    for place in range(size):
        costs[place] = tiles.importance[first + place] * (1 + emphasis * absolute(targets[place]))


@helper
def settle(
    tiles: Tiles, panel: Panel, tile: int, turn: int, size: int, errors: Lanes, codes: Lanes, values: Lanes
) -> None:
    first = panel.groups[turn] * size
    for place in range(size):
        store(tiles.codes, tile, first + place, codes[place])
        if len(panel.shares):
            errors[turn * size + place] = load(tiles.weights, tile, first + place) - values[place]
            store(panel.errors, turn * size + place, tile, errors[turn * size + place])
        store(tiles.weights, tile, first + place, values[place])


@helper
def clear(vectors: Lanes, count: int) -> None:
    """`carried` reads a little past the errors that it needs, so those must be numbers."""
    for at in range(count):
        vectors[at] = full(0)


@helper
def inverse(value: Lanes) -> Lanes:
    """That of a zero is zero."""
    return where(absolute(value) > TINY, 1 / value, 0)


@kernel()
def measure_groups(weights: Singles, importance: Singles, least: Singles, most: Singles, typical: Singles) -> None:
    """Each group's extremes, with zero between them, and its root mean square by importance."""
    size = weights.shape[1] // least.shape[1]
    for tile in range(len(weights)):
        for group in range(least.shape[1]):
            low, high, squares, total = full(0), full(0), full(0), full(TINY)
            for column in range(group * size, (group + 1) * size):
                weight = load(weights, tile, column)
                low, high = minimum(low, weight), maximum(high, weight)
                squares, total = squares + importance[column] * weight * weight, total + importance[column]
            store(least, tile, group, low)
            store(most, tile, group, high)
            store(typical, tile, group, sqrt(squares / total))


@kernel()
def copy_rows(rows: Singles, tiled: Singles, into_tiles: bool) -> None:
    """Between [row, column] and tiles. Rows are far apart in memory, so each is taken a strip at a time."""
    width = np.uintp(rows.shape[1])
    for tile in range(len(tiled)):
        for first in range(np.uintp(0), width, _STRIP):
            for lane in range(min(LANES, len(rows) - tile * LANES)):
                for column in range(first, min(first + _STRIP, width)):
                    if into_tiles:
                        tiled[tile, column, lane] = rows[tile * LANES + lane, column]
                    else:
                        rows[tile * LANES + lane, column] = tiled[tile, column, lane]
