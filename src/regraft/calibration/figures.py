"""Log loss, Brier score, calibration error and accuracy, with intervals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from regraft.calibration.results import Bin, Figures
from regraft.calibration.scored import Block, Integers, dealt
from regraft.calibration.temperatures import Calibration, Floats
from regraft.checks.results import Estimate

_RESAMPLES = 1000
_MOST_LOTS = 1000


class Outcomes(NamedTuple):
    """One entry for each prediction. Models that answered the same questions have them in the same order."""

    rows: Integers
    loss: Floats
    brier: Floats
    confidence: Floats
    correct: Floats
    """The label's share for the likeliest option."""

    @classmethod
    def of(cls, blocks: Sequence[Block], calibration_for: Callable[[Block], Calibration]) -> "Outcomes":
        parts = [_outcomes(block, calibration_for(block)) for block in blocks]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def among(self, chosen_rows: NDArray[np.bool_]) -> "Outcomes":
        return Outcomes(*(column[chosen_rows[self.rows]] for column in cast(Sequence[Any], self)))


class Bootstrap:
    """Resamples whole rows. Many rows are first dealt into lots, whose sums vary just as the rows' would."""

    def __init__(self, rows: Integers, seed: int) -> None:
        self.lot_of = dealt(rows, _MOST_LOTS, seed + 1)
        sizes = np.bincount(self.lot_of)
        self.lots = len(sizes)
        draws = np.random.default_rng(abs(seed)).multinomial(self.lots, [1 / self.lots] * self.lots, _RESAMPLES)
        self.weights = draws / (draws @ sizes)[:, None]

    def mean(self, values: Floats) -> Estimate:
        low, high = np.quantile(self.weights @ np.bincount(self.lot_of, values), [0.025, 0.975])
        return Estimate(value=values.mean(), low=low, high=high)

    def figures(self, outcomes: Outcomes, bins: int) -> Figures:
        bin_of = (np.ceil(outcomes.confidence * bins).astype(np.int64) - 1).clip(0, bins - 1)
        counts, confidence, correct = (
            np.bincount(self.lot_of * bins + bin_of, values, self.lots * bins).reshape(self.lots, bins)
            for values in (None, outcomes.confidence, outcomes.correct)
        )
        gaps = (correct - confidence).sum(0) / len(bin_of)
        error = np.abs(gaps).sum()
        # Noise only ever adds to a sum of absolute gaps, so its own percentiles would be too high. The triangle
        # inequality gives an interval that holds.
        reach = np.quantile(np.abs(self.weights @ (correct - confidence) - gaps).sum(1), 0.95)
        totals = zip(counts.sum(0), confidence.sum(0), correct.sum(0), strict=True)
        return Figures(
            log_loss=self.mean(outcomes.loss),
            brier=self.mean(outcomes.brier),
            calibration_error=Estimate(value=error, low=max(error - reach, 0), high=min(error + reach, 1)),
            accuracy=self.mean(outcomes.correct),
            reliability=[
                Bin(
                    low=at / bins,
                    high=(at + 1) / bins,
                    predictions=count,
                    confidence=sure / count,
                    accuracy=right / count,
                )
                for at, (count, sure, right) in enumerate(totals)
                if count
            ],
        )


def _outcomes(block: Block, calibration: Calibration) -> Outcomes:
    scaled = block.logits / calibration.temperature_for(type=block.cell.type, bucket=block.cell.bucket)
    weights = np.exp(scaled)
    total = weights.sum(0)
    squared = np.square(weights / total - block.targets).sum(0)
    return Outcomes(
        block.rows,
        loss=np.log(total) - (block.targets * scaled).sum(0),
        brier=squared / 2 if calibration.link == "sigmoid" else squared,
        confidence=1 / total,
        correct=np.take_along_axis(block.targets, block.logits.argmax(0)[None], 0)[0],
    )
