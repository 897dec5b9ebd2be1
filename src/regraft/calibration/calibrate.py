"""The planner behind `calibrate MODEL`, which `soup` ends with too."""

from dataclasses import dataclass
from typing import Any

from regraft.calibration.arguments import FitOptions
from regraft.calibration.choices import MultipleChoice
from regraft.calibration.classifiers import Classifier
from regraft.calibration.cross_validation import ValidatedFit
from regraft.calibration.decisions import Decisions
from regraft.calibration.results import Fitted
from regraft.calibration.task import Task
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import is_decision_model
from regraft.data.tables import Row
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.models.classes import Classes, task_type

FOLDED = "divided by the temperature"


@dataclass(frozen=True)
class Calibrated:
    checkpoint: Checkpoint
    """With its new temperatures."""
    fit: ValidatedFit
    fitted: Fitted
    notes: list[str]
    warnings: list[str]


def task_for(
    runner: Runner, classes: Classes, checkpoint: Checkpoint, rows: list[Row], settings: FitOptions
) -> Task[Any]:
    if is_decision_model(checkpoint):
        return Decisions(runner, classes, checkpoint, rows, settings)
    architecture = classes.own(checkpoint)
    if architecture.unchecked:
        cause = f"cannot be run: transformers has no class for it ({architecture.unchecked})"
    elif task_type(architecture) == "SEQ_CLS":
        return Classifier(runner, classes, checkpoint, rows, settings)
    elif architecture.model.can_generate() and not architecture.model.config.is_encoder_decoder:
        return MultipleChoice(runner, classes, checkpoint, rows, settings)
    else:
        cause = f"is a {architecture.class_name}: not a text classifier, a causal language model or a decision model"
    raise RegraftError(f"{checkpoint.label} {cause}. Save its logits, and use calibrate --logits.")


def calibrated(task: Task[Any], checkpoint: Checkpoint) -> Calibrated:
    fit = ValidatedFit(task.score(checkpoint), task.settings)
    fitted, warnings = fit.report(task.counts, task.earlier)
    saved = task.save(checkpoint, fit.calibration)
    update = {"calibration": saved.calibration, "head": saved.head, "head_error": saved.head_error}
    return Calibrated(saved.checkpoint, fit, fitted.model_copy(update=update), task.notes, task.warnings + warnings)
