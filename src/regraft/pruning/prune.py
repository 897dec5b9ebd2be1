"""`regraft prune`: choose what stays, cut, repair, and say what it cost."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine import progress
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.fitting.distill import Distillation
from regraft.fitting.fit import Step, cost_of, fit, run_teachers
from regraft.fitting.regression import Regression
from regraft.fitting.results import FitReport
from regraft.fitting.teachers import Alignment, Teacher, running
from regraft.inputs import Model
from regraft.models.running.model import RunningModel
from regraft.pruning.card import pruned_card
from regraft.pruning.expert_search import ExpertSearch
from regraft.pruning.experts import layer_around
from regraft.pruning.general import GeneralTeacher
from regraft.pruning.layer_search import LayerSearch
from regraft.pruning.layers import Layers, gguf_refusal
from regraft.pruning.quantized import Rounding
from regraft.pruning.repair import GateScaling, Pruned
from regraft.pruning.request import Amount, PruneRequest
from regraft.pruning.results import PlainQuantization, PruneResult
from regraft.pruning.search import Search, Trials
from regraft.pruning.surgery import Surgery
from regraft.pruning.token_search import TokenSearch
from regraft.pruning.tokens import Tokens
from regraft.workspace import Workspace


@dataclass(frozen=True)
class _Searches:
    layers: LayerSearch | None
    experts: ExpertSearch | None
    vocabulary: TokenSearch | None

    @classmethod
    def of(cls, work: Workspace, model: RunningModel, request: PruneRequest) -> Self:
        checkpoint = model.view.checkpoint
        return cls(
            _layer_search(work, checkpoint, request.layers) if request.layers else None,
            ExpertSearch(work, checkpoint, request.experts) if request.experts else None,
            TokenSearch(Tokens.of(work, model), request.vocabulary) if request.vocabulary else None,
        )

    @property
    def repaired(self) -> list[Search]:
        """Layers go first, since experts are scored by what reaches them."""
        return [search for search in (self.layers, self.experts) if search and search.cuts]

    @property
    def repairs(self) -> list[Step]:
        gates: list[Step] = [GateScaling()] if self.experts in self.repaired else []
        return [*gates, Regression(), Distillation()] if self.repaired else []

    @property
    def last(self) -> TokenSearch | None:
        """Tokens go after the repair, which needs the teacher's ids."""
        return self.vocabulary if self.vocabulary and self.vocabulary.cuts else None


def prune_model(work: Workspace, model: Model, request: PruneRequest, options: Mapping[str, Any]) -> PruneResult:
    outline = whole = Surgery.of(work, model)
    teacher = running(work, whole.checkpoint, context=request.context)
    searches = _Searches.of(work, teacher, request)
    for search in searches.repaired:
        outline = outline.after(search.outline(outline.checkpoint))
    start = Pruned.of(work, outline)
    if searches.last:
        outline = outline.after(searches.last.outline(outline.checkpoint))
    if not gguf_refusal(work, whole.checkpoint) and (refusal := gguf_refusal(work, outline.checkpoint)):
        work.warnings.append(f"llama.cpp will not run the output, so keep another number if it has to. {refusal}")

    trials = Trials(work, [Teacher(work, teacher, text, request.max_tokens, is_broad=True) for text in request.texts])
    teachers = [*trials.teachers, GeneralTeacher.of(work, teacher)]
    rounding = Rounding.within(teacher.view, _weights_bytes(outline.stored))
    _align(teachers, searches, start)
    steps = [*searches.repaired, *searches.repairs, *filter(None, [searches.last]), rounding]
    stages = cost_of(work, start, teachers, steps)
    output, report, scores = outline, FitReport(cost=stages.total), []
    if not work.dry_run:
        Plan.for_model(outline.stored.tensors, outline.stored.files, request.shard_size).require_space(work.stage)
        with progress.in_stages(stages.planned):
            output, report = _pruned(whole, searches, trials, teachers)
            with progress.stage(rounding.title):
                scores = trials.remembered("quantized", lambda: rounding.scores(trials, teachers))

    result = PruneResult(
        model=model.label,
        output=work.target.label,
        dry_run=work.dry_run,
        architecture=output.stored.declared_class,
        size=0,
        share=_weights_bytes(output.stored) / _weights_bytes(whole.stored),
        **{part: search and search.kept for part, search in vars(searches).items()},
        fit=report,
        quantized=PlainQuantization(type=rounding.type, size=rounding.size, scores=scores),
    )
    files = dict(output.stored.files)
    if not work.keeps_users_card():
        files[sidefiles.CARD] = pruned_card(model, result)
    if output is not whole and sidefiles.CALIBRATION in files:
        del files[sidefiles.CALIBRATION]
        work.notes.append(f"Left out {sidefiles.CALIBRATION}: `regraft calibrate` fits the new model's temperatures.")
    plan = Plan.for_model(output.stored.tensors, files, request.shard_size)
    work.require_memory_to_write("Writing the model", plan)
    return work.publish(plan, output.account, result.model_copy(update={"size": plan.nbytes}), options)


def _pruned(
    whole: Surgery, searches: _Searches, trials: Trials, teachers: Sequence[Teacher]
) -> tuple[Surgery, FitReport]:
    work, surgery = trials.work, whole
    teachers[0].model.start()
    if searches.last:
        searches.last.require_same_outputs(trials)
    run_teachers(teachers)
    for search in searches.repaired:
        with progress.stage(search.title):
            surgery = surgery.after(search.chosen(surgery.checkpoint, trials))
    start = Pruned.of(work, surgery)
    _align(teachers, searches, start)
    fitted = fit(work, start, teachers, searches.repairs, is_announced=True)
    steps = [step for step in fitted.report.steps if step.kept or step.name != GateScaling.name]  # Few routers need it.
    if fitted.form.parts:
        surgery = surgery.with_fitted(fitted.form.checkpoint)
    if searches.last:
        with progress.stage(searches.last.title):
            cut = searches.last.chosen(surgery.checkpoint, trials)
            steps.append(searches.last.judged(surgery.checkpoint, trials, teachers[-1]))
        surgery = surgery.after(cut)
    return surgery, fitted.report.model_copy(update={"steps": steps})


def _align(teachers: Sequence[Teacher], searches: _Searches, start: Pruned) -> None:
    gone = searches.layers.dropped_blocks if searches.layers else []
    kept = searches.experts.kept.by_layer if searches.experts else {}
    stacks = {name: kept[layer] for name in start.view.architecture.modules if (layer := layer_around(name)) in kept}
    for teacher in teachers:
        teacher.alignment = replace(Alignment.without(teacher.model.blocks, gone), experts=stacks)


def _layer_search(work: Workspace, checkpoint: Checkpoint, amount: Amount) -> LayerSearch:
    """Among the cuts that llama.cpp runs, if it runs the model and any of this depth."""
    if not gguf_refusal(work, checkpoint):
        with suppress(RegraftError):
            return LayerSearch(Layers.of(work, checkpoint, for_gguf=True), amount)
    return LayerSearch(Layers.of(work, checkpoint), amount)


def _weights_bytes(checkpoint: Checkpoint) -> int:
    return sum(value.spec.nbytes for value in checkpoint.tensors.values())
