"""A fit on all the rows, judged by fits that each leave some of them out."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from regraft import wording
from regraft.calibration.figures import Bootstrap, Outcomes
from regraft.calibration.fitting import fit
from regraft.calibration.results import Fitted, Group
from regraft.calibration.scored import Scored
from regraft.calibration.settings import Settings
from regraft.calibration.temperatures import Calibration
from regraft.errors import RegraftError


class ValidatedFit:
    def __init__(self, scored: Scored, settings: Settings) -> None:
        self.scored, self.settings = scored, settings
        self.rows = int(np.count_nonzero(np.bincount(scored.rows)))
        if self.rows < 2:
            raise RegraftError("One row cannot be both fitted and checked. Give more: some hundreds, if you can.")
        self.folds = min(settings.folds, self.rows)
        self.blocks = scored.blocks(self.folds, settings.seed)
        self.calibration = fit(scored, self.blocks, settings)

    @cached_property
    def held_out(self) -> Outcomes:
        fits = [
            fit(self.scored, [block for block in self.blocks if block.fold != fold], self.settings, self.calibration)
            for fold in range(self.folds)
        ]
        return Outcomes.of(self.blocks, lambda block: fits[block.fold])

    def report(self, counts: Fitted, earlier: Calibration | None = None) -> tuple[Fitted, list[str]]:
        """The counts with the figures filled in, and warnings. `earlier` holds the temperatures in use until now."""
        earlier = earlier or Calibration(link=self.scored.link, temperature=1.0)
        before, after = Outcomes.of(self.blocks, lambda _: earlier), self.held_out
        bootstrap, groups = Bootstrap(after.rows, self.settings.seed), list(self._groups())
        change = bootstrap.mean(after.loss - before.loss)
        bounded = list(self._bound_warnings(groups))
        warnings = bounded.copy()
        if self.rows < self.settings.min_count:
            warnings.append(f"The fit rests on only {self.rows} rows. Some hundreds give a steadier temperature.")
        if change.low > 0:
            warnings.append(
                f"On rows that it was not fitted on, the fit raises the log loss by {change.value:.2g}. Keep the "
                "earlier probabilities, or fit again with more rows or a higher --min-count."
            )
        figures = {
            "temperature": self.calibration.temperature,
            "at_bound": bool(bounded),
            "groups": groups,
            "calibration": self.calibration,
            "folds": self.folds,
            "before": bootstrap.figures(before, self.settings.bins),
            "after": bootstrap.figures(after, self.settings.bins),
            "log_loss_change": change,
        }
        return counts.model_copy(update=figures), warnings

    def _groups(self) -> Iterator[Group]:
        fitted = (self.calibration.types, self.calibration.buckets)
        for is_bucket, (sizes, values) in enumerate(zip(self.scored.sizes, fitted, strict=True)):
            for name in sorted(sizes, key=wording.natural_order):
                yield Group(
                    name=name,
                    level="bucket" if is_bucket else "type",
                    questions=sizes[name],
                    temperature=values.get(name),
                    at_bound=values.get(name) in self.settings.bounds,
                )

    def _bound_warnings(self, groups: list[Group]) -> Iterator[str]:
        causes = (
            ("lower", "The logits are small, or almost no answer is wrong; harder rows would tell."),
            ("upper", "The logits are large, or say little about the labels; check that the labels mean the same."),
        )
        for bound, (side, cause) in zip(self.settings.bounds, causes, strict=True):
            names = ["all rows"] * (self.calibration.temperature == bound)
            if names := names + [group.name for group in groups if group.temperature == bound]:
                yield f"The temperature hit its {side} bound, {bound:g}, for {wording.listing(names)}. {cause}"
