"""Rounding groups of weights, each weight to a level of its own, with a search for each group's step and offset.

A group is searched when its turn comes, so the search sees the targets that are really rounded. Much of its gain is in
finding a grid that happens to lie close to them, which feedback from other groups would otherwise undo.
"""

from typing import NamedTuple

import gguf
import numpy as np

from regraft.encoding.lanes import (
    Lanes,
    absolute,
    full,
    helper,
    load,
    maximum,
    minimum,
    rint,
    significant,
    stack,
    store,
    where,
)
from regraft.encoding.tiles import LARGEST_GROUP, ROOM, Panel, Tiles, aim, carried, clear, inverse, settle
from regraft.jit import kernel
from regraft.tensors.arrays import Singles

INTEGERS, IQ4, E4M3 = range(3)
_TABLE = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)
_BOUNDS = (_TABLE[:-1] + _TABLE[1:]) / 2
_PADDED_GROUP = LARGEST_GROUP + 4


class Grid(NamedTuple):
    """The values that a group can take: step·level − offset."""

    size: int
    levels: int
    """Which numbers they are, between `low` and `high`."""
    low: float
    high: float
    origin: float
    """The level whose code is zero."""
    least_scale: float
    most_scale: float
    """A step is a whole number of units between these. An offset is too, and is never negative."""
    scale_bits: int
    """How many significant bits that number keeps."""
    has_offset: bool


@helper
def _level(exact: Lanes, grid: Grid) -> Lanes:
    if grid.levels == IQ4:
        level = full(_TABLE[0])
        for code in range(1, 16):
            level = where(exact > _BOUNDS[code - 1], _TABLE[code], level)
        return level
    clipped = minimum(maximum(exact, grid.low), grid.high)
    if grid.levels == E4M3:  # Below 1/64 its numbers are evenly spaced.
        return where(absolute(clipped) < 1 / 64, rint(clipped * 512) / 512, significant(clipped, 4))
    return rint(clipped)


@helper
def _code(level: Lanes, grid: Grid) -> Lanes:
    code = level - grid.origin
    if grid.levels == IQ4:
        code = full(0)
        for bound in range(15):
            code = where(level > _BOUNDS[bound], bound + 1, code)
    elif grid.levels == E4M3:  # Each power of two has eight codes, so the code is the least of some lines.
        code = slope = absolute(level) * 512
        for exponent in range(1, 15):
            slope *= 0.5
            code = minimum(code, slope + 8 * exponent)
        code += where(1 / level < 0, 128, 0)
    return code


@helper
def _stored(exact: Lanes, unit: Lanes, per_unit: Lanes, grid: Grid) -> Lanes:
    scale = minimum(maximum(rint(exact * per_unit), grid.least_scale), grid.most_scale)
    if grid.scale_bits < 24:  # A float is not clipped, but overflows.
        scale = where(absolute(scale) < grid.most_scale, significant(scale, grid.scale_bits), np.inf)
    return unit * scale


@helper
def _refitted(targets: Lanes, costs: Lanes, step: Lanes, offset: Lanes, grid: Grid) -> tuple[Lanes, Lanes, Lanes]:
    """The step that best fits the levels that these give, by least squares; and the means of the targets and levels."""
    per_step, total, sum_t, sum_l, sum_ll, sum_lt = inverse(step), full(0), full(0), full(0), full(0), full(0)
    for place in range(grid.size):
        level, cost = _level((targets[place] + offset) * per_step, grid), costs[place]
        total, sum_t, sum_l = total + cost, sum_t + cost * targets[place], sum_l + cost * level
        sum_ll, sum_lt = sum_ll + cost * level * level, sum_lt + cost * level * targets[place]
    per_total = inverse(total) if grid.has_offset else full(0)
    mean_t, mean_l = sum_t * per_total, sum_l * per_total
    return (sum_lt - mean_l * sum_t) * inverse(sum_ll - mean_l * sum_l), mean_t, mean_l


@kernel()
def round_groups(tiles: Tiles, panel: Panel, grid: Grid, trials: Singles, heats: int) -> None:
    """A trial is a step, as a share of the group's extent, and how many steps the grid is moved off its middle.

    Trials are dealt out to `heats`. Each winner is refitted, and only then rounded with feedback inside the group.
    """
    size, groups, blocks = grid.size, tiles.steps.shape[1] // 2, tiles.units.shape[1] // 2
    errors, misses, targets, costs = stack(ROOM), stack(_PADDED_GROUP), stack(LARGEST_GROUP), stack(LARGEST_GROUP)
    levels, codes, values = stack(LARGEST_GROUP), stack(LARGEST_GROUP), stack(LARGEST_GROUP)
    clear(errors, ROOM)
    clear(misses, _PADDED_GROUP)
    for tile in range(len(tiles.weights)):
        for turn in range(len(panel.groups)):
            group = panel.groups[turn]
            aim(tiles, panel, tile, turn, size, errors, targets, costs)
            block = group * blocks // groups
            unit, offset_unit = load(tiles.units, tile, block), load(tiles.units, tile, blocks + block)
            per_unit, per_offset_unit = inverse(unit), inverse(offset_unit)
            least = most = full(0)
            for place in range(size):
                least, most = minimum(least, targets[place]), maximum(most, targets[place])
            extent = where(most + least > 0, most, least)
            if grid.least_scale >= 0:
                extent = most - least if grid.has_offset else absolute(extent)

            best_loss = best_step = best_offset = full(0)
            for heat in range(heats):
                least_loss = step = offset = full(0)
                for trial in range(heat, len(trials) + heats, heats):
                    if trial < len(trials):
                        exact, middle = extent * trials[trial, 0], (most + least) * 0.5
                        centre = full(grid.high / 2 + trials[trial, 1])
                    else:
                        exact, middle, centre = _refitted(targets, costs, step, offset, grid)
                    tried_step, tried_offset = _stored(exact, unit, per_unit, grid), full(0)
                    if grid.has_offset:
                        tried_offset = _stored(tried_step * centre - middle, offset_unit, per_offset_unit, grid)
                    per_step, loss = inverse(tried_step), full(0)
                    for place in range(size):
                        shifted = targets[place] + tried_offset
                        miss = shifted - tried_step * _level(shifted * per_step, grid)
                        loss += costs[place] * miss * miss
                    wins = loss < least_loss if trial > heat else full(0) < 1
                    least_loss = where(wins, loss, least_loss)
                    step, offset = where(wins, tried_step, step), where(wins, tried_offset, offset)

                per_step, loss = inverse(step), full(0)
                for place in range(size):
                    shifted = targets[place] + offset
                    push = (
                        carried(panel.shares, turn * size + place, turn * size, misses)
                        if len(panel.shares)
                        else full(0)
                    )
                    levels[place] = _level((shifted + push) * per_step, grid)
                    misses[place] = shifted - step * levels[place]
                    loss += costs[place] * (misses[place] + push) * (misses[place] + push)
                wins = loss < best_loss if heat else full(0) < 1
                best_loss = where(wins, loss, best_loss)
                best_step, best_offset = where(wins, step, best_step), where(wins, offset, best_offset)
                for place in range(size):
                    codes[place] = where(wins, levels[place], codes[place])

            for place in range(size):
                values[place], codes[place] = best_step * codes[place] - best_offset, _code(codes[place], grid)
            store(tiles.steps, tile, group, best_step)
            store(tiles.steps, tile, groups + group, best_offset)
            settle(tiles, panel, tile, turn, size, errors, codes, values)
