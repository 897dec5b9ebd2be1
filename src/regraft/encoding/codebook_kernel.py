"""Rounding groups of weights to entries of a codebook, eight weights at a time, with a search for each group's scale.

Every entry is tried. An entry's two halves are each one of few, so its error is the sum of two that are looked up.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.encoding.lanes import (
    Lanes,
    absolute,
    full,
    helper,
    load,
    maximum,
    minimum,
    rint,
    sqrt,
    stack,
    store,
    tag_of,
    tagged,
    take,
    where,
)
from regraft.encoding.tiles import ROOM, TINY, Panel, Tiles, aim, carried, clear, inverse, settle
from regraft.jit import kernel
from regraft.tensors.arrays import Singles

_SLOTS = 304


class Codebook(NamedTuple):
    size: int
    """The weights that share a scale."""
    vector: int
    """The weights of an entry."""
    entries: Singles
    """Their magnitudes, one entry after another."""
    levels: Singles
    """The magnitudes that occur."""
    sums: NDArray[np.uint8]
    """The slots begin with the loss of each weight at each level. Each of these pairs of slots is added to make the
    next one, until every half of an entry has a slot."""
    lists: NDArray[np.uint16]
    """For each first half: its slot, a count, and that many slots, of which the least is the best second half for it.
    Each least is also put into the next slot, for the lists that include this one."""
    indexes: Singles
    """Of the entries, by 256 times the slot of the first half plus that of the second."""
    has_even_signs: bool
    typical: float
    """The root mean square of the weights that a step of one suits best."""
    peak: float
    """The largest weight that it suits."""


@helper
def _nearest_entry(book: Codebook, magnitudes: Lanes, costs: Lanes, at: int, first: int, step: Lanes) -> Lanes:
    """For the `magnitudes` from `at` on, whose `costs` are those from `first` on."""
    slots, count = stack(_SLOTS), 0
    for place in range(book.vector):
        for level in range(len(book.levels)):
            miss = magnitudes[at + place] - step * book.levels[level]
            slots[count] = costs[first + place] * miss * miss
            count += 1
    for pair in range(len(book.sums)):
        loss = slots[book.sums[pair, 0]] + slots[book.sums[pair, 1]]
        slots[count] = tagged(loss, count)
        count += 1
    least = best_first = best_second = full(np.inf)
    lists, cursor = book.lists, 0
    while cursor < len(lists):
        head, end = slots[lists[cursor, 0]], cursor + 1 + lists[cursor, 1]
        one, other = slots[lists[cursor + 1, 0]], slots[lists[cursor + 1, 1]]
        for pair in range(np.uintp(cursor + 2), np.uintp(end)):
            one, other = minimum(one, slots[lists[pair, 0]]), minimum(other, slots[lists[pair, 1]])
        second = slots[count] = minimum(one, other)
        loses = head + second > least if cursor else full(1) < 0
        least = where(loses, least, head + second)
        best_first, best_second = where(loses, best_first, head), where(loses, best_second, second)
        cursor, count = end, count + 1
    return take(book.indexes, 256 * tag_of(best_first) + tag_of(best_second))


@helper
def _likely_step(book: Codebook, targets: Lanes, importance: Singles, first: int) -> Lanes:
    """That which suits the group's spread, unless it would cut off an outlier that matters."""
    squares, peak, mean = full(0), full(0), TINY
    for place in range(book.size):
        mean += importance[first + place] / book.size
    for place in range(book.size):
        square, share = targets[place] * targets[place], importance[first + place] / mean
        squares, peak = squares + share * square, maximum(peak, min(share, 1) * square)
    return maximum(sqrt(squares / book.size) / book.typical, sqrt(peak) / book.peak)


@helper
def _make_signs_even(magnitudes: Lanes, signs: Lanes, costs: Lanes, first: int) -> None:
    """By giving the wrong sign to the weight for which that costs least."""
    product, least, cheapest = full(1), full(np.inf), full(0)
    for place in range(8):
        cost = costs[first + place] * magnitudes[place]
        product, cheapest, least = product * signs[place], where(cost < least, place, cheapest), minimum(cost, least)
    for place in range(8):
        flip = where(absolute(cheapest - place) < 0.5, product, 1)
        magnitudes[place], signs[place] = magnitudes[place] * flip, signs[place] * flip


@kernel()
def round_groups(tiles: Tiles, panel: Panel, book: Codebook, reach: int, stride: int) -> None:
    """A step is 2·scale + 1 units. Scales are tried `stride` apart, up to `reach` from the one that the group's size
    suggests, and then on either side of the best."""
    size, vector, has_feedback = book.size, book.vector, len(panel.shares) > 0
    errors, misses, targets, costs, magnitudes, signs = stack(ROOM), stack(36), stack(32), stack(32), stack(8), stack(8)
    tried_codes, tried_values, codes, values = stack(32), stack(32), stack(32), stack(32)
    coarse = 2 * reach // stride + 1
    clear(errors, ROOM)
    clear(misses, 36)
    for tile in range(len(tiles.weights)):
        for turn in range(len(panel.groups)):
            group, start = panel.groups[turn], turn * size
            aim(tiles, panel, tile, turn, size, errors, targets, costs)
            unit = load(tiles.units, tile, group * size // 256)
            best_scale = rint((_likely_step(book, targets, tiles.importance, group * size) * inverse(unit) - 1) * 0.5)
            suggested = minimum(maximum(best_scale, reach), 15 - reach)

            best_loss = middle = full(0)
            for trial in range(coarse + 2):
                middle = best_scale if trial == coarse else middle
                scale = suggested + (stride * trial - reach) if trial < coarse else middle + (2 * (trial - coarse) - 1)
                scale = minimum(maximum(scale, 0), 15)
                step, loss = unit * (2 * scale + 1), full(0)
                for first in range(0, size, 8):
                    for place in range(8):
                        push = carried(panel.shares, start + first + place, start, misses) if has_feedback else full(0)
                        target, misses[first + place] = targets[first + place] + push, 0 - push
                        magnitudes[place], signs[place] = absolute(target), where(target < 0, -1, 1)
                    if book.has_even_signs:
                        _make_signs_even(magnitudes, signs, costs, first)
                    for at in range(0, 8, vector):
                        entry = _nearest_entry(book, magnitudes, costs, at, first + at, step)
                        for place in range(first + at, first + at + vector):
                            sign, magnitude = signs[place - first], take(book.entries, entry * vector + place % vector)
                            tried_codes[place] = 2 * entry + (1 - sign) * 0.5
                            tried_values[place] = sign * step * magnitude
                            misses[place] = targets[place] - tried_values[place]
                            push = carried(panel.shares, start + place, start, misses) if has_feedback else full(0)
                            loss += costs[place] * (misses[place] + push) * (misses[place] + push)
                wins = loss < best_loss if trial else full(0) < 1
                best_loss, best_scale = where(wins, loss, best_loss), where(wins, scale, best_scale)
                for place in range(size):
                    codes[place] = where(wins, tried_codes[place], codes[place])
                    values[place] = where(wins, tried_values[place], values[place])
            store(tiles.steps, tile, group, unit * (2 * best_scale + 1))
            settle(tiles, panel, tile, turn, size, errors, codes, values)
