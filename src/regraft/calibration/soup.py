"""`soup`: choose the weights of an average, calibrate it, and compare it with each parent."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.calibration.arguments import TemperatureOptions
from regraft.calibration.calibrate import FOLDED, calibrated, fit_for, options_used, plan_for, task_for
from regraft.calibration.cross_validation import Bootstrap, ValidatedFit
from regraft.calibration.log_loss import Scored, random_parts
from regraft.calibration.results import Figures, Parent, SoupResult, Trial, as_typed
from regraft.calibration.task import Task
from regraft.checkpoint import decision, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.tables import Row
from regraft.engine.job import seed_for
from regraft.errors import RegraftError
from regraft.merging.merger import Averages
from regraft.tensors.derived import cast
from regraft.workspace import Workspace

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
        self._searched[self._rows] = random_parts(self._rows, 2, seed_for(self.task.options.seed, "search")) == 0
        return sweep(self._loss) if len(self.labels) == 2 else greedy(self._loss, len(self.labels))

    def judge(self, soup: ValidatedFit) -> tuple[Figures, list[Parent]]:
        """The soup's figures and its parents', on the rows that the search did not see."""
        options, of_soup = self.task.options, soup.held_out.among(~self._searched)
        bootstrap, parents = Bootstrap(of_soup.rows, options.seed), []
        for label, scored in zip(self.labels, self._parents.values(), strict=True):
            fit = fit_for(self.task, scored)
            outcomes = fit.held_out.among(~self._searched)
            parents.append(
                Parent(
                    model=label,
                    temperature=fit.calibration.temperature,
                    figures=bootstrap.figures(outcomes, options.bins),
                    log_loss_over_soup=bootstrap.mean(outcomes.loss - of_soup.loss),
                )
            )
        return bootstrap.figures(of_soup, options.bins), parents

    def _loss(self, weights: Weights) -> float:
        if weights not in self._trials:
            parent = self._parents.get(weights)
            scored = parent.among(self._searched) if parent else self._score(weights, self._searched)
            fit = fit_for(self.task, scored)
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


def make_soup(
    work: Workspace,
    averages: Averages,
    rows: list[Row],
    options: TemperatureOptions,
    weights: Weights | None,
    dtype: str | None,
    shard_size: int,
) -> SoupResult:
    """Without `weights`, they are searched for."""
    models, average = averages.models, partial(_average, averages, as_thx01=options.rule == "thx01")
    # What aligning the models has to report is the same at any weights.
    even = averages.at(evenly(range(len(models)), len(models)))
    work.notes += even.checkpoint.notes
    work.warnings += even.checkpoint.warnings
    first = average(evenly([0], len(models)))
    task = task_for(work, first, rows, options)
    result = SoupResult(
        **dict(task.counts),
        models=models,
        output=work.target.label,
        dry_run=work.dry_run,
        search=None if weights else "sweep" if len(models) == 2 else "greedy",
        weights=list(weights) if weights else None,
    )
    if work.dry_run:
        return work.publish(plan_for(even.checkpoint, shard_size), even.account, result, {}, even.named)

    plan_for(first, shard_size).require_space(work.stage)
    search = WeightSearch(task, average, models)

    def judged(chosen: Weights) -> tuple[ValidatedFit, Figures, list[Parent], Parent]:
        fit = fit_for(task, task.score(average(chosen)))
        figures, parents = search.judge(fit)
        return fit, figures, parents, min(parents, key=lambda parent: parent.log_loss_over_soup.value)

    chosen = weights or search.search()
    fit, figures, parents, best = judged(chosen)
    if not weights and best.log_loss_over_soup.high < -_NO_GAP:
        chosen = evenly([parents.index(best)], len(models))
        fit, figures, parents, best = judged(chosen)
    done = calibrated(task, average(chosen), fit)
    better = best if best.log_loss_over_soup.value < -_NO_GAP else None
    if not weights and (sole := _sole_parent(models, chosen)):
        work.warnings.append(f"No average beat {sole}, so the output has its weights alone, recalibrated.")
    if better:
        work.warnings.append(_parent_is_better(better, figures, search.judged_rows))
    outcome = {
        "weights": list(chosen),
        "trials": search.trials,
        "search_rows": search.search_rows,
        "judged_rows": search.judged_rows,
        "soup": figures,
        "parents": parents,
        "better_parent": better and better.model,
    }
    result = result.model_copy(update=dict(done.fitted) | outcome)
    merged = averages.at(chosen)
    account = [
        entry.model_copy(update={"action": f"{entry.action} and {FOLDED}"}) if entry.tensor in result.head else entry
        for entry in merged.account
    ]
    used = options_used(task, shard_size)
    used |= {"dtype": dtype, "weights": weights, "files_from": averages.merger.aligned.lead}
    return work.publish(plan_for(done.checkpoint, shard_size), account, result, used, merged.named)


def _average(averages: Averages, weights: Weights, *, as_thx01: bool) -> Checkpoint:
    """The average as it would be saved, so that each candidate is scored with its rounding."""
    label = _sole_parent(averages.models, weights) or f"the average {as_typed(weights)}"
    checkpoint = replace(averages.at(weights).checkpoint, label=label)
    if not as_thx01:
        return checkpoint
    first, second = (averages.merger.parents.models[model].base for model in averages.models[:2])
    # Averaging in fp32 has put that dtype in any config.json.
    restored = sidefiles.select(first.files, (sidefiles.CONFIG,))
    return replace(
        checkpoint,
        tensors={name: cast(value, "float16", name) for name, value in checkpoint.tensors.items()},
        files={**checkpoint.files, **restored, decision.CONFIG: second.files[decision.CONFIG]},
    )


def _sole_parent(models: list[str], weights: Weights) -> str | None:
    taken = [model for model, weight in zip(models, weights, strict=True) if weight]
    return taken[0] if len(taken) == 1 else None


def _parent_is_better(parent: Parent, soup: Figures, rows: int) -> str:
    losses = f"{parent.figures.log_loss.value:.3f} against {soup.log_loss.value:.3f}"
    verdict = f"{parent.model} is better than the soup on {rows:,} rows: a log loss of {losses}."
    if parent.log_loss_over_soup.high < 0:
        return f"{verdict} Use `regraft calibrate` on that model instead."
    return f"{verdict} The gap is within the noise; more rows would tell."
