"""ggml's types in which each weight has a code of its own, and the trials that their searches make."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from regraft.encoding.encoder import Coded, GgmlEncoder, as_half, multiples
from regraft.encoding.lanes import LANES
from regraft.encoding.scalar_kernel import INTEGERS, IQ4, Grid, round_groups
from regraft.encoding.tiles import Panel, Tiles
from regraft.formats.gguf.block_fields import MINIMUM_UNIT, MINIMUMS, SCALES, UNIT
from regraft.tensors.arrays import Singles
from regraft.tensors.value import Bytes

_HEATS = 4


class FloatScale(NamedTuple):
    """A step that is stored as a float is a whole number of a tiny unit."""

    unit: float
    bits: int
    """How many of that number's bits are significant."""
    overflow: float = np.inf


HALF = FloatScale(2.0**-24, 11, 65520 * 2.0**24)
FLOAT_SCALES = {"float16": HALF, "bfloat16": FloatScale(2.0**-60, 8), "float32": FloatScale(2.0**-60, 24)}


class Search(NamedTuple):
    """The steps that are tried, relative to the one that puts a group's extreme on the last level."""

    least: float
    most: float
    steps: int
    shifts: int = 1
    """For each step, how many offsets are tried."""
    headroom: float = 1.0
    """How much larger a block's unit is than its weights need. Feedback moves them after it is chosen."""


@cache
def trials_of(search: Search, ends: tuple[float, ...]) -> Singles:
    """For an extreme on any of these levels. Of equals the first wins, so the plainest come first."""
    spacing = (search.most - search.least) / search.steps
    factors = 1 + spacing * (np.arange(search.steps) + round((search.least - 1) / spacing))
    shifts = (np.arange(search.shifts) - search.shifts // 2) / search.shifts
    tried = [(factor, shift, end) for factor in factors for shift in shifts for end in ends]
    tried.sort(key=lambda one: (abs(one[0] - 1), abs(one[1])))
    return np.array([(factor / end, shift) for factor, shift, end in tried], np.float32)


def search_groups(tiles: Tiles, panel: Panel, grid: Grid, search: Search, ends: tuple[float, ...]) -> None:
    trials = trials_of(search, ends)
    round_groups(tiles, panel, grid, trials, 1 if tiles.emphasis else min(_HEATS, len(trials)))


@dataclass(frozen=True)
class Scalar(GgmlEncoder):
    plain: Search
    with_text: Search
    has_offset: bool = False

    @cached_property
    def grid(self) -> Grid:
        levels, scales = self.type.levels or (), self.type.multiples
        least, most, bits = min(scales), max(scales), 24
        if self._has_float_steps:
            least, most, bits = 0 if self.has_offset else -HALF.overflow, HALF.overflow, HALF.bits
        kind = INTEGERS if max(levels) - min(levels) < len(levels) else IQ4
        low, high, origin, least, most = map(float, (min(levels), max(levels), levels[0], least, most))
        return Grid(self.type.group_size, kind, low, high, origin, least, most, bits, self.has_offset)

    def units(self, weights: Singles, importance: Singles | None) -> Singles:
        if self._has_float_steps:
            return np.full((len(weights), 2, LANES), HALF.unit, np.float32)
        grid, (least, most, _) = self.grid, self.measured(weights, importance)
        if self.has_offset:
            units = (most - least).max(2) / (grid.high * grid.most_scale), -least.min(2) / grid.most_scale
        else:  # The extreme takes the longer side of both the levels and the scales.
            least, most = least.min(2), most.max(2)
            units = np.where(most > -least, most, least) / (grid.low * grid.least_scale), np.zeros_like(most)
        return as_half(np.concatenate(units, axis=1) * (1 if importance is None else self.with_text.headroom))

    def round(self, tiles: Tiles, panel: Panel) -> None:
        ends = (self.grid.high,) if self.has_offset else (self.grid.low, self.grid.high)
        search_groups(tiles, panel, self.grid, self.plain if tiles.emphasis else self.with_text, ends)

    def pack(self, tiles: Tiles) -> Bytes:
        (steps, offsets), (units, offset_units) = (np.split(both, 2, axis=1) for both in (tiles.steps, tiles.units))
        if self._has_float_steps:
            return self.packed(
                tiles.codes, {UNIT: steps.astype(np.float16), MINIMUM_UNIT: (-offsets).astype(np.float16)}
            )
        fields = {UNIT: units.astype(np.float16), MINIMUM_UNIT: offset_units.astype(np.float16)}
        scales = multiples(steps, units) - self.type.multiples[0]
        return self.packed(tiles.codes, {**fields, SCALES: scales, MINIMUMS: multiples(offsets, offset_units)})

    def gaps(self, tiles: Tiles) -> Singles | float:
        if self.grid.levels == INTEGERS:
            return 1.0
        gaps: Singles = np.gradient(self.type.levels or ()).astype(np.float32)[tiles.codes.astype(np.intp)]
        return gaps

    @property
    def _has_float_steps(self) -> bool:
        return self.type.size == self.type.group_size


@dataclass(frozen=True)
class Q8(Scalar):
    """Without feedback it gives ggml's own bytes, as a search would gain too little to be worth its time."""

    @cached_property
    def grid(self) -> Grid:
        """Some of ggml's products negate a code, so none may be −128."""
        return super().grid._replace(low=-127.0)

    def encode(self, weights: Singles, importance: Singles | None = None) -> Coded:
        blocks = weights.reshape(-1, 32)
        with np.errstate(all="ignore"):
            steps = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(127)
            exact = blocks * np.where(steps > 1e-30, 1 / steps, np.float32(0))
            codes = np.trunc(exact + np.copysign(np.float32(0.5), exact))  # A tie goes away from zero.
            data = np.hstack([steps.astype(np.float16).view(np.uint8), codes.astype(np.int8).view(np.uint8)])
            return Coded(data.reshape(len(weights), -1), (codes * as_half(steps)).reshape(weights.shape))
