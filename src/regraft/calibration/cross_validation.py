"""A fit on all the rows, and its figures under fits that each leave some of them out, with intervals."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from regraft import wording
from regraft.calibration.arguments import TemperatureOptions
from regraft.calibration.log_loss import Integers, PredictionBlock, Scored, fit, random_parts
from regraft.calibration.results import Bin, Figures, Fitted, TemperatureGroup
from regraft.calibration.temperatures import Calibration, Floats
from regraft.errors import RegraftError
from regraft.results import Estimate

_RESAMPLES = 1000
_MOST_LOTS = 1000
_NEGLIGIBLE = 0.01
"""In nats. Cross-validation charges a fit about 1/n even where it is right, and resampling takes that for clear."""


class Outcomes(NamedTuple):
    """One entry for each prediction. Models that answered the same questions have them in the same order."""

    rows: Integers
    loss: Floats
    brier: Floats
    confidence: Floats
    correct: Floats
    """The label's share for the likeliest option."""

    @classmethod
    def of(
        cls, blocks: Sequence[PredictionBlock], calibration_for: Callable[[PredictionBlock], Calibration]
    ) -> "Outcomes":
        parts = [_outcomes(block, calibration_for(block)) for block in blocks]
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def among(self, chosen_rows: NDArray[np.bool_]) -> "Outcomes":
        return Outcomes(*(column[chosen_rows[self.rows]] for column in cast(Sequence[Any], self)))


class Bootstrap:
    """Resamples whole rows. Many rows are first grouped into lots, whose sums vary just as the rows' would."""

    def __init__(self, rows: Integers, seed: int) -> None:
        self.lot_of = random_parts(rows, _MOST_LOTS, seed + 1)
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


def _ungrouped(calibration: Calibration) -> Calibration:
    return calibration.model_copy(update={"types": {}, "buckets": {}})


def _outcomes(block: PredictionBlock, calibration: Calibration) -> Outcomes:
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


class ValidatedFit:
    """A fit is not kept if, on rows that it was not fitted on, it is clearly worse than the `earlier` temperatures.

    Its types and buckets go first, and then its global value.
    """

    def __init__(self, scored: Scored, options: TemperatureOptions, earlier: Calibration | None = None) -> None:
        self.scored, self.options = scored, options
        self.rows = int(np.count_nonzero(np.bincount(scored.rows)))
        if self.rows < 2:
            raise RegraftError("One row cannot be both fitted and checked. Give more: some hundreds, if you can.")
        self.folds = min(options.folds, self.rows)
        self.blocks = blocks = scored.blocks(self.folds, options.seed)
        self.calibration = fit(scored, blocks, options)
        self.notes: list[str] = []
        fits = [
            fit(scored, [block for block in blocks if block.fold != fold], options, self.calibration)
            for fold in range(self.folds)
        ]
        self.held_out = Outcomes.of(blocks, lambda block: fits[block.fold])
        self._bootstrap = Bootstrap(self.held_out.rows, options.seed)
        kept = "the model's own temperatures" if earlier else "a temperature of 1"
        earlier = earlier or Calibration(link=scored.link, temperature=1.0)
        self._before = Outcomes.of(blocks, lambda _: earlier)
        if self._is_worse() and (self.calibration.types or self.calibration.buckets):
            self.calibration = _ungrouped(self.calibration)
            self.held_out = Outcomes.of(blocks, lambda block: _ungrouped(fits[block.fold]))
            self.notes = ["Kept one temperature for all types and buckets: their own raise the loss on unseen rows."]
        if self._is_worse() and options.bounds[0] <= earlier.temperature <= options.bounds[1]:
            self.calibration, self.held_out = earlier, self._before
            self.notes = [f"Kept {kept}: a fit raises the loss on unseen rows. More rows may do better."]

    def _is_worse(self) -> bool:
        return self._bootstrap.mean(self.held_out.loss - self._before.loss).low > _NEGLIGIBLE

    def report(self, counts: Fitted) -> tuple[Fitted, list[str]]:
        """The counts with the figures filled in, and warnings."""
        before, after, bootstrap, groups = self._before, self.held_out, self._bootstrap, list(self._groups())
        bounded = list(self._bound_warnings(groups))
        warnings = bounded.copy()
        if self.rows < self.options.min_count:
            warnings.append(f"The fit rests on only {self.rows} rows. Some hundreds give a steadier temperature.")
        figures = {
            "temperature": self.calibration.temperature,
            "at_bound": bool(bounded),
            "groups": groups,
            "calibration": self.calibration,
            "folds": self.folds,
            "before": bootstrap.figures(before, self.options.bins),
            "after": bootstrap.figures(after, self.options.bins),
            "log_loss_change": bootstrap.mean(after.loss - before.loss),
        }
        return counts.model_copy(update=figures), warnings

    def _groups(self) -> Iterator[TemperatureGroup]:
        fitted = (self.calibration.types, self.calibration.buckets)
        for is_bucket, (sizes, values) in enumerate(zip(self.scored.sizes, fitted, strict=True)):
            for name in sorted(sizes, key=wording.natural_order):
                yield TemperatureGroup(
                    name=name,
                    level="bucket" if is_bucket else "type",
                    questions=sizes[name],
                    temperature=values.get(name),
                    at_bound=values.get(name) in self.options.bounds,
                )

    def _bound_warnings(self, groups: list[TemperatureGroup]) -> Iterator[str]:
        causes = (
            ("lower", "The logits are small, or almost no answer is wrong; harder rows would tell."),
            ("upper", "The logits are large, or say little about the labels; check that the labels mean the same."),
        )
        for bound, (side, cause) in zip(self.options.bounds, causes, strict=True):
            names = ["all rows"] if self.calibration.temperature == bound else []
            if names := names + [group.name for group in groups if group.temperature == bound]:
                yield f"The temperature hit its {side} bound, {bound:g}, for {wording.listing(names)}. {cause}"
