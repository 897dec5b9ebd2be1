"""Choosing a soup's weights."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.calibration.figures import Bootstrap
from regraft.calibration.results import Figures, Parent, Trial
from regraft.calibration.scored import Scored, dealt
from regraft.calibration.task import Task
from regraft.calibration.validation import ValidatedFit
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.job import seed_for
from regraft.errors import RegraftError

Weights = tuple[float, ...]
Loss = Callable[[Weights], float]
_STEPS = 10


def as_typed(weights: Iterable[float]) -> str:
    return ",".join(f"{weight:.3g}" for weight in weights)


def evenly(members: Collection[int], count: int) -> Weights:
    return tuple((model in members) / len(members) for model in range(count))


def sweep(loss: Loss) -> Weights:
    """The best mixture of two models. Of equally good ones, the most even."""
    steps = sorted(range(_STEPS + 1), key=lambda step: abs(2 * step - _STEPS))
    return min((((_STEPS - step) / _STEPS, step / _STEPS) for step in steps), key=loss)


def greedy(loss: Loss, count: int) -> Weights:
    """From the best model down, add each one that helps (Wortsman et al., 2022)."""
    best, *others = sorted(range(count), key=lambda model: loss(evenly([model], count)))
    members = [best]
    for model in others:
        if loss(evenly([*members, model], count)) < loss(evenly(members, count)):
            members.append(model)
    return evenly(members, count)


_FEWEST_ROWS = 4  # Each half needs a row to fit and a row to check.


class Tasting:
    """Scores the parents at once. A parent is the average that gives it all the weight, so its labels line up."""

    def __init__(self, task: Task[Any], average: Callable[[Weights], Checkpoint], labels: list[str]) -> None:
        self.task, self.average, self.labels = task, average, labels
        alone = [evenly([at], len(labels)) for at in range(len(labels))]
        self._parents = {weights: self._score(weights) for weights in alone}
        self._rows = np.unique(self._parents[alone[0]].rows)
        self._searched = np.zeros(len(task.rows), np.bool_)
        self._trials: dict[Weights, Trial] = {}

    @property
    def trials(self) -> list[Trial]:
        tried = list(self._trials.values())
        return sorted(tried, key=lambda trial: trial.weights[1]) if len(self.labels) == 2 else tried

    @property
    def search_rows(self) -> int:
        return int(self._searched.sum())

    @property
    def judged_rows(self) -> int:
        return len(self._rows) - self.search_rows

    def search(self) -> Weights:
        if len(self._rows) < _FEWEST_ROWS:
            raise RegraftError(
                "There are too few rows to choose the weights on some and judge them on the others. Give more (some "
                "hundreds, if you can), or pass --weights."
            )
        self._searched[self._rows] = dealt(self._rows, 2, seed_for(self.task.settings.seed, "search")) == 0
        return sweep(self._loss) if len(self.labels) == 2 else greedy(self._loss, len(self.labels))

    def judge(self, soup: ValidatedFit) -> tuple[Figures, list[Parent]]:
        """The soup's figures and its parents', on the rows that the search did not see."""
        settings, own = self.task.settings, soup.held_out.among(~self._searched)
        bootstrap, parents = Bootstrap(own.rows, settings.seed), []
        for label, scored in zip(self.labels, self._parents.values(), strict=True):
            fit = ValidatedFit(scored, settings)
            outcomes = fit.held_out.among(~self._searched)
            parents.append(
                Parent(
                    model=label,
                    temperature=fit.calibration.temperature,
                    figures=bootstrap.figures(outcomes, settings.bins),
                    log_loss_over_soup=bootstrap.mean(outcomes.loss - own.loss),
                )
            )
        return bootstrap.figures(own, settings.bins), parents

    def _loss(self, weights: Weights) -> float:
        if weights not in self._trials:
            parent = self._parents.get(weights)
            scored = parent.among(self._searched) if parent else self._score(weights, self._searched)
            fit = ValidatedFit(scored, self.task.settings)
            self._trials[weights] = Trial(
                weights=list(weights),
                temperature=fit.calibration.temperature,
                log_loss=fit.held_out.loss.mean(),
                accuracy=fit.held_out.correct.mean(),
            )
        return self._trials[weights].log_loss

    def _score(self, weights: Weights, rows: NDArray[np.bool_] | None = None) -> Scored:
        return self.task.score(self.average(weights), rows, f"Scoring {as_typed(weights)}")
