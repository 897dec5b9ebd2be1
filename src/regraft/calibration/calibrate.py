"""`calibrate MODEL`: score the rows, fit, and store the temperatures in the model. `soup` ends in the same way."""

from dataclasses import asdict, dataclass
from typing import Any

from regraft.calibration.arguments import TemperatureOptions
from regraft.calibration.choices import MultipleChoice
from regraft.calibration.classifiers import Classifier
from regraft.calibration.cross_validation import ValidatedFit
from regraft.calibration.decisions import Decisions
from regraft.calibration.log_loss import Scored
from regraft.calibration.results import CalibrateResult, Fitted
from regraft.calibration.task import Task
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import is_decision_model, shard_size_for
from regraft.data.tables import Row
from regraft.engine.rounding import for_saving
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.models.classes import task_type
from regraft.workspace import Workspace

FOLDED = "divided by the temperature"


@dataclass(frozen=True)
class Calibrated:
    checkpoint: Checkpoint
    """The model with its new temperatures."""
    fitted: Fitted


def calibrate_model(
    work: Workspace, model: Model, rows: list[Row], options: TemperatureOptions, shard_size: int
) -> CalibrateResult:
    checkpoint = for_saving(work.runner, work.load(model))
    work.notes += checkpoint.notes
    task = task_for(work, checkpoint, rows, options)
    output, fitted = checkpoint, task.counts
    if not work.dry_run:
        plan_for(checkpoint, shard_size).require_space(work.stage)
        done = calibrated(task, checkpoint, fit_for(task, task.score(checkpoint)))
        output, fitted = done.checkpoint, done.fitted
    account = [
        Entry(tensor=name, action=FOLDED)
        if name in fitted.head
        else Entry(tensor=name, action="copied" if value == model.base.tensors.get(name) else "merged")
        for name, value in checkpoint.tensors.items()
    ]
    result = CalibrateResult(**dict(fitted), source=checkpoint.label, output=work.target.label, dry_run=work.dry_run)
    return work.publish(plan_for(output, shard_size), account, result, options_used(task, shard_size))


def task_for(work: Workspace, checkpoint: Checkpoint, rows: list[Row], options: TemperatureOptions) -> Task[Any]:
    if is_decision_model(checkpoint):
        return Decisions(work, checkpoint, rows, options)
    architecture = work.classes.own(checkpoint)
    if architecture.unchecked:
        cause = f"cannot be run: transformers has no class for it ({architecture.unchecked})"
    elif task_type(architecture) == "SEQ_CLS":
        return Classifier(work, checkpoint, rows, options)
    elif architecture.model.can_generate() and not architecture.model.config.is_encoder_decoder:
        return MultipleChoice(work, checkpoint, rows, options)
    else:
        cause = f"is a {architecture.class_name}: not a text classifier, a causal language model or a decision model"
    raise RegraftError(f"{checkpoint.label} {cause}. Save its logits, and use calibrate --logits.")


def fit_for(task: Task[Any], scored: Scored) -> ValidatedFit:
    return ValidatedFit(scored, task.options, task.earlier)


def calibrated(task: Task[Any], checkpoint: Checkpoint, fit: ValidatedFit) -> Calibrated:
    """`checkpoint` is the one that was scored last, and `fit` is on those scores."""
    fitted, warnings = fit.report(task.counts)
    saved = task.save(checkpoint, fit.calibration)
    task.work.notes += fit.notes
    task.work.warnings += warnings
    update = {"calibration": saved.calibration, "head": saved.head, "head_error": saved.head_error}
    return Calibrated(saved.checkpoint, fitted.model_copy(update=update))


def plan_for(checkpoint: Checkpoint, shard_size: int) -> Plan:
    return Plan.for_model(checkpoint.tensors, checkpoint.files, shard_size_for(checkpoint, shard_size))


def options_used(task: Task[Any], shard_size: int) -> dict[str, Any]:
    """The options as the receipt lists them."""
    work = task.work
    return asdict(task.options) | {"shard_size": shard_size, "any_base": work.any_base, "device": work.runner.device}
