"""The planner behind `soup`."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from regraft.calibration.calibrate import FOLDED, calibrated, task_for
from regraft.calibration.results import Figures, Parent, SoupResult
from regraft.calibration.settings import Settings
from regraft.calibration.soup_search import Tasting, Weights, as_typed, evenly
from regraft.checkpoint import decision, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.staging import Stage, Target
from regraft.data.tables import DataFile, Row
from regraft.engine.runner import Runner
from regraft.engine.writer import write
from regraft.merging.averaging import Averages
from regraft.models.classes import Classes
from regraft.provenance import describe_files
from regraft.tensors.derived import cast

_NO_GAP = 1e-6  # A log loss moves by this much with the order of a sum.


class Souping:
    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        averages: Averages,
        rows: list[Row],
        settings: Settings,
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
        tasting = Tasting(task, self.average, self.models)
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
