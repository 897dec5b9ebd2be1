"""What a scan remembers, in memory that does not grow with the corpus."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_SAMPLED_WINDOWS = 1 << 16


class Entries(NamedTuple):
    """Windows, each for one feature. No feature has the same window twice."""

    features: Array
    keys: Array
    """The hash of each window's tokens."""
    acts: Array
    tokens: Array
    places: Array
    """Each one's line, the index of its first token there, and its length."""


class TopWindows:
    """Each feature's distinct windows with the highest peaks.

    Equal peaks are common, since windows that start alike have the same activations there. The window's hash decides
    between them, so what is kept does not depend on the order in which windows arrive.
    """

    def __init__(self, features: int, top: int, length: int) -> None:
        self.ranks = np.zeros((features, top), np.uint64)
        """The peak's bits above half of the key; 0 for an empty slot."""
        self.keys = np.zeros((features, top), np.int64)
        self.acts = np.zeros((features, top, length), np.float32)
        self.tokens = np.zeros((features, top, length), np.int32)
        self.places = np.zeros((features, top, 3), np.int64)
        self.floor = np.zeros(features, np.float32)
        """No window with a lower peak can enter."""

    @staticmethod
    def nbytes(features: int, top: int, length: int) -> int:
        return features * top * (8 * length + 40)

    def offer(self, entries: Entries) -> None:
        """Their peaks are positive."""
        bits = entries.acts.max(1).view(np.uint32).astype(np.uint64)
        ranks = bits << 32 | entries.keys.view(np.uint64) >> 32
        order = np.lexsort((~ranks, entries.features))
        features = entries.features[order]
        turns = np.arange(len(order)) - np.searchsorted(features, features)
        # Every feature's best entry, then every feature's second best: within a turn no two can want the same slot.
        for turn in range(min(self.ranks.shape[1], turns.max(initial=-1) + 1)):
            self._place(entries, ranks, order[turns == turn])
        touched = features[turns == 0]
        self.floor[touched] = (self.ranks[touched].min(1) >> 32).astype(np.uint32).view(np.float32)

    def entries(self) -> Entries:
        filled = self.ranks.nonzero()
        return Entries(filled[0], self.keys[filled], self.acts[filled], self.tokens[filled], self.places[filled])

    def sort(self) -> None:
        """Put each feature's best window first."""
        slots = np.arange(len(self.ranks))[:, None], np.argsort(~self.ranks, axis=1, kind="stable")
        for table in (self.ranks, self.keys, self.acts, self.tokens, self.places):
            table[:] = table[slots]

    def _place(self, entries: Entries, ranks: Array, chosen: Array) -> None:
        features = entries.features[chosen]
        is_twin = self.keys[features] == entries.keys[chosen, None]
        slots = np.where(is_twin.any(1), is_twin.argmax(1), self.ranks[features].argmin(1))
        is_better = ranks[chosen] > self.ranks[features, slots]
        chosen, into = chosen[is_better], (features[is_better], slots[is_better])
        self.ranks[into], self.keys[into] = ranks[chosen], entries.keys[chosen]
        self.acts[into], self.tokens[into] = entries.acts[chosen], entries.tokens[chosen]
        self.places[into] = entries.places[chosen]


class Repeats:
    """How often windows repeat, from those with the lowest hashes: all of a small corpus, a fair sample of any."""

    def __init__(self) -> None:
        self.keys: Array = np.zeros(0, np.int64)
        self.counts: Array = np.zeros(0)

    def add(self, keys: Array, counts: Array) -> None:
        distinct, owners = np.unique(np.concatenate([self.keys, keys]), return_inverse=True)
        self.counts = np.bincount(owners, np.concatenate([self.counts, counts]))[:_SAMPLED_WINDOWS]
        self.keys = distinct[:_SAMPLED_WINDOWS]

    @property
    def share(self) -> float:
        return 1 - len(self.keys) / float(self.counts.sum()) if len(self.keys) else 0.0
