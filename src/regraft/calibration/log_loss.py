"""Questions' logits and answers, laid out for arithmetic, and the temperatures that minimise their log loss."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.calibration.arguments import TemperatureOptions
from regraft.calibration.temperatures import Calibration, Floats, Link
from regraft.checkpoint.decision import size_bucket
from regraft.data.tables import folded
from regraft.errors import RegraftError

Integers = NDArray[np.int64]
_BLOCK_ELEMENTS = 1 << 15  # A block and its temporaries stay in the processor's cache.
_MOST_BUCKETS = 1000
_MASKED = -1e30  # It stands for minus infinity, whose product with a zero would be NaN.


class TypeAndBucket(NamedTuple):
    """The type and the bucket that a question is in, where it has them."""

    type: str | None
    bucket: str | None


@dataclass(frozen=True, eq=False)
class PredictionBlock:
    """Predictions of one cell, fold and option count, as columns. A sigmoid's logit z is the two options 0 and z."""

    cell: TypeAndBucket
    fold: int
    rows: Integers
    logits: Floats
    """Each prediction's largest logit has been taken off."""
    targets: Floats

    @cached_property
    def observed(self) -> float:
        """The sum of the answers' logits."""
        return float(np.vdot(self.logits, self.targets))


@dataclass(frozen=True, eq=False)
class Scored:
    link: Link
    logits: Floats
    """Every question's logits, end to end. The targets are laid out alike."""
    targets: Floats
    widths: Integers
    rows: Integers
    """Each question's row in the data. The questions of one row are never parted, since they are not independent."""
    cells: list[TypeAndBucket]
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
            cells = [
                TypeAndBucket(kind, size_bucket(kind, n) if has_sizes else None) for kind in types_seen for n in counts
            ]
        else:
            values_seen, part_of = _coded(values, len(rows))
            cells = [TypeAndBucket(kind, value) for kind in types_seen for value in values_seen]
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

    def blocks(self, folds: int, seed: int) -> list[PredictionBlock]:
        fold_of, starts = random_parts(self.rows, folds, seed), np.cumsum(self.widths) - self.widths
        key = (self.cell_of * folds + fold_of) * (self.widths.max() + 1) + self.widths
        order = np.argsort(key, kind="stable")
        alike = np.split(order, np.flatnonzero(np.diff(key[order])) + 1)
        return [block for questions in alike for block in self._blocks(questions, int(fold_of[questions[0]]), starts)]

    def _blocks(self, questions: Integers, fold: int, starts: Integers) -> Iterator[PredictionBlock]:
        cell, width = self.cells[self.cell_of[questions[0]]], self.widths[questions[0]]
        step = max(_BLOCK_ELEMENTS // width, 1)
        for part in (questions[first : first + step] for first in range(0, len(questions), step)):
            places = starts[part] + np.arange(width)[:, None]
            logits, targets, rows = self.logits[places].clip(_MASKED, -_MASKED), self.targets[places], self.rows[part]
            if self.link == "sigmoid":
                logits = np.stack([np.zeros(logits.size), logits.ravel()])
                targets, rows = np.stack([1 - targets.ravel(), targets.ravel()]), np.tile(rows, width)
            yield PredictionBlock(cell, fold, rows, logits - logits.max(0), targets)


def random_parts(rows: Integers, parts: int, seed: int) -> Integers:
    """Shuffle the distinct rows and split them evenly into parts. This gives the part of each entry."""
    present = np.flatnonzero(np.bincount(rows))
    part_of = np.zeros(present[-1] + 1, np.int64)
    part_of[present] = np.random.default_rng(abs(seed)).permutation(len(present)) % parts
    return part_of[rows]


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


_GRID_STEP = 0.05
_SETTLED = 1e-7  # Newton's method squares the error, so a step this small leaves none in fp64.
_MOST_STEPS = 200


def fit(
    scored: Scored, blocks: Sequence[PredictionBlock], options: TemperatureOptions, near: Calibration | None = None
) -> Calibration:
    """Fit on these blocks, starting from `near`.

    All the questions decide which groups are large enough, so that a fold is fitted in the form that will be saved.
    """
    near = near or Calibration(temperature=1.0)
    solve = _best_on_grid if options.rule == "thx01" else best_temperature
    of_type: dict[str, list[PredictionBlock]] = defaultdict(list)
    in_bucket: dict[str, list[PredictionBlock]] = defaultdict(list)
    for block in blocks:
        for name, sizes, groups in zip(block.cell, scored.sizes, (of_type, in_bucket), strict=True):
            if name and sizes[name] >= options.min_count:
                groups[name].append(block)

    overall = solve(blocks, options.bounds, near.temperature)
    buckets = {
        name: solve(members, options.bounds, near.buckets.get(name, overall)) for name, members in in_bucket.items()
    }
    if options.rule == "thx01":
        types = {name: _median(name, blocks, buckets) for name in scored.sizes[0]}
    else:
        types = {
            name: solve(members, options.bounds, near.types.get(name, overall)) for name, members in of_type.items()
        }
    return Calibration(link=scored.link, temperature=overall, types=types, buckets=buckets, by=options.by)


def best_temperature(blocks: Sequence[PredictionBlock], bounds: tuple[float, float], start: float = 1.0) -> float:
    """The loss is convex in β = 1/T, so Newton's method finds its minimum, with bisection where a step overshoots."""
    coldest, hottest = bounds
    observed = sum(block.observed for block in blocks)
    if observed == 0:
        # No answer is wrong, so sharper is always better, unless the logits say nothing at all.
        return coldest if any(block.logits.any() for block in blocks) else min(max(1.0, coldest), hottest)
    least, most = 1 / hottest, 1 / coldest
    beta, below, above = min(max(1 / start, least), most), 0.0, math.inf
    for _ in range(_MOST_STEPS):
        expected, variance = _moments(blocks, beta)
        slope = expected - observed
        below, above = (below, beta) if slope > 0 else (beta, above)
        step = slope / variance if variance > 0 else math.copysign(math.inf, slope)
        last, beta = beta, min(max(beta - step, least), most)
        if abs(beta - last) <= _SETTLED * last:
            break
        if not below < beta < above:
            beta = math.sqrt(below * above)
    return {least: hottest, most: coldest}.get(beta, 1 / beta)


def _moments(blocks: Sequence[PredictionBlock], beta: float) -> tuple[float, float]:
    """The sums of each prediction's mean logit and of its variance, under its own probabilities."""
    means = variances = 0.0
    for block in blocks:
        weights = np.exp(beta * block.logits)
        total = weights.sum(0)
        weights *= block.logits
        mean = weights.sum(0) / total
        weights *= block.logits
        means += float(mean.sum())
        variances += float((weights.sum(0) / total - mean * mean).sum())
    return means, variances


def _best_on_grid(blocks: Sequence[PredictionBlock], bounds: tuple[float, float], start: float) -> float:
    """The loss has one minimum, so the best point of the grid is one of the two around it."""

    def loss(temperature: float) -> float:
        totals = sum(float(np.log(np.exp(block.logits / temperature).sum(0)).sum()) for block in blocks)
        return totals - sum(block.observed for block in blocks) / temperature

    steps = round(best_temperature(blocks, bounds, start) / _GRID_STEP, 9)
    return min((round(whole * _GRID_STEP, 3) for whole in (math.floor(steps), math.ceil(steps))), key=loss)


def _median(kind: str, blocks: Sequence[PredictionBlock], buckets: dict[str, float]) -> float:
    names = {block.cell.bucket for block in blocks if block.cell.type == kind}
    return round(statistics.median([value for name, value in buckets.items() if name in names] or [1.0]), 3)
