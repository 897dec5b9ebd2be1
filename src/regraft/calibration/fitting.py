"""The temperatures that minimise the log loss."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from regraft.calibration.scored import Block, Scored
from regraft.calibration.settings import Settings
from regraft.calibration.temperatures import Calibration

_GRID_STEP = 0.05
_SETTLED = 1e-7  # Newton's method squares the error, so a step this small leaves none in fp64.
_MOST_STEPS = 200


def fit(scored: Scored, blocks: Sequence[Block], settings: Settings, near: Calibration | None = None) -> Calibration:
    """Fit on these blocks, starting from `near`.

    All the questions decide which groups are large enough, so that a fold is fitted in the form that will be saved.
    """
    near = near or Calibration(temperature=1.0)
    solve = _best_on_grid if settings.rule == "thx01" else best_temperature
    of_type: dict[str, list[Block]] = defaultdict(list)
    in_bucket: dict[str, list[Block]] = defaultdict(list)
    for block in blocks:
        for name, sizes, groups in zip(block.cell, scored.sizes, (of_type, in_bucket), strict=True):
            if name and sizes[name] >= settings.min_count:
                groups[name].append(block)

    overall = solve(blocks, settings.bounds, near.temperature)
    buckets = {name: solve(own, settings.bounds, near.buckets.get(name, overall)) for name, own in in_bucket.items()}
    if settings.rule == "thx01":
        types = {name: _median(name, blocks, buckets) for name in scored.sizes[0]}
    else:
        types = {name: solve(own, settings.bounds, near.types.get(name, overall)) for name, own in of_type.items()}
    return Calibration(link=scored.link, temperature=overall, types=types, buckets=buckets, by=settings.by)


def best_temperature(blocks: Sequence[Block], bounds: tuple[float, float], start: float = 1.0) -> float:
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


def _moments(blocks: Sequence[Block], beta: float) -> tuple[float, float]:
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


def _best_on_grid(blocks: Sequence[Block], bounds: tuple[float, float], start: float) -> float:
    """The loss has one minimum, so the best point of the grid is one of the two around it."""

    def loss(temperature: float) -> float:
        totals = sum(float(np.log(np.exp(block.logits / temperature).sum(0)).sum()) for block in blocks)
        return totals - sum(block.observed for block in blocks) / temperature

    steps = round(best_temperature(blocks, bounds, start) / _GRID_STEP, 9)
    return min((round(whole * _GRID_STEP, 3) for whole in (math.floor(steps), math.ceil(steps))), key=loss)


def _median(kind: str, blocks: Sequence[Block], buckets: dict[str, float]) -> float:
    own = {block.cell.bucket for block in blocks if block.cell.type == kind}
    return round(statistics.median([value for name, value in buckets.items() if name in own] or [1.0]), 3)
