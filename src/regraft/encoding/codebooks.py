"""ggml's types in which 4 or 8 weights share an entry of a codebook: IQ2 and IQ3."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from regraft.encoding.codebook_kernel import Codebook, round_groups
from regraft.encoding.encoder import GgmlEncoder, as_half, multiples
from regraft.encoding.tiles import Panel, Tiles
from regraft.formats.gguf.block_fields import SCALES, UNIT
from regraft.tensors.arrays import Singles
from regraft.tensors.value import Bytes

_MOST_UNITS = 31
_HEADROOM = 1.15
"""So that the search can go above the likely step in a block's largest group too."""


@dataclass(frozen=True)
class FromCodebook(GgmlEncoder):
    typical: float
    peak: float
    """As in `Codebook`."""
    reach: int
    stride: int
    """Of the search for a scale. Uneven importance spreads the best ones, so without any it goes a stride less far."""

    @cached_property
    def book(self) -> Codebook:
        entries = self.type.codebook
        levels, indexes = np.unique(entries, return_inverse=True)
        slots, sums = indexes.reshape(entries.shape) + len(levels) * np.arange(entries.shape[1]), list[Any]()
        while slots.shape[1] > 2:
            pairs, indexes = np.unique(slots.reshape(-1, 2), axis=0, return_inverse=True)
            slots = indexes.reshape(len(entries), -1) + len(levels) * entries.shape[1] + len(sums)
            sums += pairs.tolist()
        by_halves = np.zeros(1 << 16, np.float32)
        by_halves[256 * slots[:, 0] + slots[:, 1]] = range(len(entries))
        lists = _lists(slots, len(levels) * entries.shape[1] + len(sums))
        return Codebook(
            size=self.type.group_size,
            vector=entries.shape[1],
            entries=entries.reshape(-1),
            levels=levels,
            sums=np.array(sums, np.uint8),
            lists=np.array(lists, np.uint16).reshape(-1, 2),
            indexes=by_halves,
            has_even_signs=self.type.has_even_signs,
            typical=self.typical,
            peak=self.peak,
        )

    def units(self, weights: Singles, importance: Singles | None) -> Singles:
        least, most, spread = self.measured(weights, importance)
        steps = np.maximum(spread / self.typical, np.maximum(most, -least) / self.peak)
        least_multiple = self.type.multiples[0]
        return as_half(steps.max(2) * (_HEADROOM / _MOST_UNITS / least_multiple)) * least_multiple

    def round(self, tiles: Tiles, panel: Panel) -> None:
        round_groups(tiles, panel, self.book, self.reach - self.stride if tiles.emphasis else self.reach, self.stride)

    def pack(self, tiles: Tiles) -> Bytes:
        scales = multiples(np.split(tiles.steps, 2, axis=1)[0], tiles.units) // 2
        return self.packed(
            tiles.codes, {UNIT: (tiles.units / self.type.multiples[0]).astype(np.float16), SCALES: scales}
        )

    def gaps(self, tiles: Tiles) -> float:
        return float(self.book.levels[1] - self.book.levels[0])


def _lists(halves: Any, free_slot: int) -> list[int]:
    """`Codebook.lists`. Shorter lists come first, and stand for their members in the longer ones."""
    seconds = {first: set(halves[halves[:, 0] == first, 1]) for first in np.unique(halves[:, 0])}
    known, lists = dict[int, set[int]](), list[int]()
    for first, wanted in sorted(seconds.items(), key=lambda item: len(item[1])):
        parts = {slot: {slot} for slot in sorted(wanted)} | {slot: one for slot, one in known.items() if one <= wanted}
        missing, listed = set(wanted), []
        while missing:
            listed.append(max(parts, key=lambda slot: len(parts[slot] & missing)))
            missing -= parts[listed[-1]]
        listed += listed[: len(listed) % 2]
        lists += [first, len(listed) // 2, *listed]
        known[free_slot + len(known)] = wanted
    return lists
