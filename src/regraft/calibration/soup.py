"""The planner behind `soup`."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.calibration.arguments import FitOptions
from regraft.calibration.calibrate import FOLDED, calibrated, task_for
from regraft.calibration.cross_validation import Bootstrap, ValidatedFit
from regraft.calibration.log_loss import Scored, dealt
from regraft.calibration.results import Figures, Parent, SoupResult, Trial, as_typed
from regraft.calibration.task import Task
from regraft.checkpoint import decision, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.staging import Stage, Target
from regraft.data.tables import DataFile, Row
from regraft.engine.job import seed_for
from regraft.engine.runner import Runner
from regraft.engine.writer import write
from regraft.errors import RegraftError
from regraft.merging.averaging import Averages
from regraft.models.classes import Classes
from regraft.provenance import describe_files
from regraft.tensors.derived import cast

Weights = tuple[float, ...]
Loss = Callable[[Weights], float]
_STEPS = 10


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


class WeightSearch:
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


_NO_GAP = 1e-6  # A log loss moves by this much with the order of a sum.


class Souping:
    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        averages: Averages,
        rows: list[Row],
        settings: FitOptions,
        weights: Weights | None,
        options: dict[str, Any],
    ) -> None:
        self.runner, self.averages, self.weights, self.options = runner, averages, weights, options
        self.models, self.is_thx01 = averages.models, settings.rule == "thx01"
        self._first = self.average(evenly([0], len(self.models)))
        self.task = task_for(runner, classes, self._first, rows, settings)

    def average(self, weights: Weights) -> Checkpoint:
        """As it would be saved, so that each candidate is scored with its rounding."""
        label = self._sole_parent(weights) or f"the average {as_typed(weights)}"
        checkpoint = replace(self.averages.at(weights).checkpoint, label=label)
        if not self.is_thx01:
            return checkpoint
        first, second = (self.averages.inputs.models[model].base for model in self.models[:2])
        # Averaging in fp32 has put that dtype in any config.json.
        restored = sidefiles.select(first.files, (sidefiles.CONFIG,))
        return replace(
            checkpoint,
            tensors={name: cast(value, "float16", name) for name, value in checkpoint.tensors.items()},
            files={**checkpoint.files, **restored, decision.CONFIG: second.files[decision.CONFIG]},
        )

    def preview(self, target: Target) -> SoupResult:
        return SoupResult(
            **dict(self.task.counts),
            models=self.models,
            output=target.label,
            dry_run=True,
            search=None if self.weights else "sweep" if len(self.models) == 2 else "greedy",
            weights=list(self.weights) if self.weights else None,
            notes=[*self.averages.notes, *self.task.notes],
            warnings=[*self.averages.warnings, *self.task.warnings],
        )

    def run(self, stage: Stage, files: list[DataFile]) -> SoupResult:
        task, shard_size = self.task, self.options["shard_size"]
        task.plan(self._first, shard_size).require_space(stage)
        tasting = WeightSearch(task, self.average, self.models)
        weights = self.weights or tasting.search()
        done = calibrated(task, self.average(weights))
        figures, parents = tasting.judge(done.fit)
        best = min(parents, key=lambda parent: parent.log_loss_over_soup.value)
        better = best if best.log_loss_over_soup.value < -_NO_GAP else None
        verdict = self._verdict(weights, figures, better, tasting.judged_rows)
        result = self.preview(stage.target).model_copy(
            update={
                **dict(done.fitted),
                "dry_run": False,
                "weights": list(weights),
                "trials": tasting.trials,
                "search_rows": tasting.search_rows,
                "judged_rows": tasting.judged_rows,
                "soup": figures,
                "parents": parents,
                "better_parent": better and better.model,
                "warnings": [*self.averages.warnings, *done.warnings, *verdict],
            }
        )
        written = write(self.runner, stage, task.plan(done.checkpoint, shard_size))
        account = [
            entry.model_copy(update={"action": f"{entry.action} and {FOLDED}"})
            if entry.tensor in result.head
            else entry
            for entry in self.averages.at(weights).account
        ]
        inputs = [*self.averages.inputs.describe(self.runner), *describe_files("data", *files)]
        options = asdict(task.settings) | self.options | {"weights": self.weights, "device": self.runner.device}
        options["files_from"] = self.averages.aligned.lead
        written.publish("soup", options, inputs, account, result)
        return result

    def _sole_parent(self, weights: Weights) -> str | None:
        taken = [model for model, weight in zip(self.models, weights, strict=True) if weight]
        return taken[0] if len(taken) == 1 else None

    def _verdict(self, weights: Weights, soup: Figures, better: Parent | None, rows: int) -> Iterator[str]:
        if not self.weights and (sole := self._sole_parent(weights)):
            yield f"No average beat {sole} in the search, so the output has its weights alone, recalibrated."
        if better:
            losses = f"{better.figures.log_loss.value:.3f} against {soup.log_loss.value:.3f}"
            advice = (
                "Use `regraft calibrate` on that model instead."
                if better.log_loss_over_soup.high < 0
                else "The gap is within the noise; more rows would tell."
            )
            yield f"{better.model} is better than the soup on {rows:,} rows: a log loss of {losses}. {advice}"
