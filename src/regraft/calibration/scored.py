"""Questions with their logits and answers, laid out for arithmetic."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.calibration.temperatures import Floats, Link, size_bucket
from regraft.data.tables import folded
from regraft.errors import RegraftError

Integers = NDArray[np.int64]
_BLOCK_ELEMENTS = 1 << 15  # A block and its temporaries stay in the processor's cache.
_MOST_BUCKETS = 1000
_MASKED = -1e30  # Stands for minus infinity, whose product with a zero would be NaN.


class Cell(NamedTuple):
    """The type and the bucket that a question is in, where it has them."""

    type: str | None
    bucket: str | None


@dataclass(frozen=True, eq=False)
class Block:
    """Predictions of one cell, fold and option count, as columns. A sigmoid's logit z is the two options 0 and z."""

    cell: Cell
    fold: int
    rows: Integers
    logits: Floats
    """Less each prediction's largest."""
    targets: Floats

    @cached_property
    def observed(self) -> float:
        """The sum of the answers' logits."""
        return float(np.vdot(self.logits, self.targets))


@dataclass(frozen=True, eq=False)
class Scored:
    link: Link
    logits: Floats
    """Every question's, end to end. The targets are laid out alike."""
    targets: Floats
    widths: Integers
    rows: Integers
    """Each question's row in the data. The questions of one row are never parted, since they are not independent."""
    cells: list[Cell]
    cell_of: Integers

    @classmethod
    def of(
        cls,
        link: Link,
        logits: Floats,
        targets: Floats,
        widths: Integers,
        rows: Integers,
        types: Sequence[str | None] | None,
        values: Sequence[str | None] | None,
    ) -> "Scored":
        """The buckets are the `values`, or without them the types and option counts."""
        types_seen, type_of = _coded(types, len(rows))
        if values is None:
            options = np.add.reduceat(np.isfinite(logits), np.cumsum(widths) - widths, dtype=np.int64)
            counts, part_of = np.unique(options, return_inverse=True)
            has_sizes = link == "softmax" and (any(types_seen) or len({size_bucket(None, n) for n in counts}) > 1)
            cells = [Cell(kind, size_bucket(kind, n) if has_sizes else None) for kind in types_seen for n in counts]
        else:
            values_seen, part_of = _coded(values, len(rows))
            cells = [Cell(kind, value) for kind in types_seen for value in values_seen]
        return cls(link, logits, targets, widths, rows, cells, type_of * (len(cells) // len(types_seen)) + part_of)

    @cached_property
    def sizes(self) -> tuple[Counter[str], Counter[str]]:
        """The number of questions of each type, and in each bucket."""
        types: Counter[str] = Counter()
        buckets: Counter[str] = Counter()
        for cell, count in zip(self.cells, np.bincount(self.cell_of).tolist(), strict=False):
            types.update({cell.type: count} if cell.type and count else {})
            buckets.update({cell.bucket: count} if cell.bucket and count else {})
        return types, buckets

    def among(self, chosen_rows: NDArray[np.bool_]) -> "Scored":
        kept = chosen_rows[self.rows]
        places = np.repeat(kept, self.widths)
        questions = {name: getattr(self, name)[kept] for name in ("widths", "rows", "cell_of")}
        return replace(self, logits=self.logits[places], targets=self.targets[places], **questions)

    def blocks(self, folds: int, seed: int) -> list[Block]:
        fold_of, starts = dealt(self.rows, folds, seed), np.cumsum(self.widths) - self.widths
        key = (self.cell_of * folds + fold_of) * (self.widths.max() + 1) + self.widths
        order = np.argsort(key, kind="stable")
        alike = np.split(order, np.flatnonzero(np.diff(key[order])) + 1)
        return [block for own in alike for block in self._blocks(own, int(fold_of[own[0]]), starts)]

    def _blocks(self, questions: Integers, fold: int, starts: Integers) -> Iterator[Block]:
        cell, width = self.cells[self.cell_of[questions[0]]], self.widths[questions[0]]
        step = max(_BLOCK_ELEMENTS // width, 1)
        for own in (questions[first : first + step] for first in range(0, len(questions), step)):
            places = starts[own] + np.arange(width)[:, None]
            logits, targets, rows = self.logits[places].clip(_MASKED, -_MASKED), self.targets[places], self.rows[own]
            if self.link == "sigmoid":
                logits = np.stack([np.zeros(logits.size), logits.ravel()])
                targets, rows = np.stack([1 - targets.ravel(), targets.ravel()]), np.tile(rows, width)
            yield Block(cell, fold, rows, logits - logits.max(0), targets)


def dealt(rows: Integers, hands: int, seed: int) -> Integers:
    """Shuffle the distinct rows and deal them out evenly. This gives the hand of each entry."""
    present = np.flatnonzero(np.bincount(rows))
    hand_of = np.zeros(present[-1] + 1, np.int64)
    hand_of[present] = np.random.default_rng(abs(seed)).permutation(len(present)) % hands
    return hand_of[rows]


def _coded(names: Sequence[str | None] | None, count: int) -> tuple[list[str | None], Integers]:
    """The distinct names, however they are typed and in their first spelling, and each entry's place in them."""
    if names is None:
        return [None], np.zeros(count, np.int64)
    spelling: dict[str | None, str | None] = {}
    first = {name: spelling.setdefault(name and folded(name), name) for name in dict.fromkeys(names)}
    if len(spelling) > _MOST_BUCKETS:
        raise RegraftError(
            f"The column for --by, or `type`, has {len(spelling):,} different values, such as {names[0]!r}. "
            f"It must sort the rows into at most {_MOST_BUCKETS:,} groups."
        )
    place = {name: index for index, name in enumerate(spelling.values())}
    return list(place), np.fromiter((place[first[name]] for name in names), np.int64, count)
