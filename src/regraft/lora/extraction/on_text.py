"""Fitting factors to text: each layer's in closed form, and then all of them together by distillation."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from regraft import wording
from regraft.adapters.adapted import Adapted
from regraft.data.text import Passage, TextFile
from regraft.delta.pairing import Pairing
from regraft.lora.extraction.eora import LayerStatistics
from regraft.lora.extraction.options import LEAST_TOKENS, ExtractOptions
from regraft.lora.extraction.rounds import Factoring, Unit, form_of
from regraft.lora.extraction.svd_jobs import SpilledFactors
from regraft.models.modules import Layer
from regraft.models.running.distillation import TeacherTarget, distil, mean_loss
from regraft.models.running.generation import sample_text
from regraft.models.running.model import RunningModel, open_running
from regraft.models.running.moments import Moment, input_moments, moment_bytes, output_sensitivities
from regraft.tensors.derived import spill
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Ref, Value
from regraft.workspace import Workspace

GROUP_BYTES = 512_000_000
"""About the most second moments that wait on disk for one round of jobs."""
_HELD_OUT_SHARE = 4  # One passage in this many is kept back, to judge the adapter on.
_CHECKING_SHARE = 10  # One in this many of the others decides whether distillation helped.
_SENSITIVITY_SHARE = 4  # The Fisher diagonal needs a backward pass, and far less text than a second moment.
# A step, relative to a factor's size, if the factors had so far achieved nothing. It shrinks with what is left to gain.
_STEP = 0.055
_TRAINED_COPIES = 6  # A factor at the start, now and at its best; its gradient; and Adam's two averages.


@dataclass(eq=False)
class FineTune:
    """The fine-tune, running, and its text."""

    model: RunningModel
    passages: list[Passage]
    held_out: list[Passage]
    targets: list[TeacherTarget] = field(default_factory=list)
    """What it predicted for each of the passages, once `fit_to_text` has run it."""


def open_fine_tune(
    work: Workspace, pairing: Pairing, text: TextFile | None, options: ExtractOptions, job_bytes: int
) -> RunningModel:
    (model,) = open_running(
        work.runner,
        work.classes,
        [pairing.tuned.checkpoint],
        tokens=options.max_tokens,
        inside_blocks=True,
        generates=text is None or text.has_prompts,
        beside=lambda models: job_bytes + moment_bytes(models[0], models[0].linear_layers),
        whole=not work.dry_run,
        lent=[pairing.base.checkpoint.files],
    )
    return model


def teacher_of(work: Workspace, model: RunningModel, text: TextFile | None, options: ExtractOptions) -> FineTune:
    sample = sample_text(model, text, least=LEAST_TOKENS, most=options.max_tokens, seed=options.seed, fewest_passages=4)
    work.notes += sample.notes
    work.warnings += model.warnings
    kept = max(len(sample.passages) // _HELD_OUT_SHARE, 2)
    return FineTune(model, sample.passages[kept:], sample.passages[:kept])


def sensitivities_of(
    work: Workspace, factoring: Factoring, units: Collection[Unit], teacher: FineTune
) -> dict[str, Ref]:
    """How much each output of each module matters, if gradients can tell."""
    model = teacher.model
    if model.kind == "embedding" or not _has_memory(work, model, model.gradient_bytes(), "weighing the layers"):
        return {}
    passages = teacher.passages[: max(len(teacher.passages) // _SENSITIVITY_SHARE, 8)]
    fisher = output_sensitivities(model, model.batches(passages), _visible(factoring.pairing, units), work.seed)
    return {module: spill(work.scratch, diagonal) for module, diagonal in fisher.items() if diagonal.isfinite().all()}


def fit_to_text(
    factoring: Factoring, ranks: Mapping[Unit, int], teacher: FineTune, sensitivities: Mapping[str, Ref]
) -> dict[Unit, list[float]]:
    """Fit the units that the text reaches, some blocks at a time, and return what each of their components gains."""
    units = _visible(factoring.pairing, ranks)
    if sensitivities:
        units = {module: unit for module, unit in units.items() if module in sensitivities}
    gains: dict[Unit, list[float]] = {}
    for moments in _moments_on_disk(factoring, teacher, units) if units else ():
        statistics = {
            units[module]: LayerStatistics(
                moment, sensitivities.get(module), form_of(factoring.pairing, f"{module}.weight").is_transposed
            )
            for module, moment in moments.items()
        }
        gains |= factoring.fit_in_order({unit: ranks[unit] for unit in statistics}, statistics)
        for moment in set(moments.values()):
            moment.file.path.unlink()
    return {unit: gains[unit] for unit in ranks if unit in gains}


def train_together(work: Workspace, factoring: Factoring, teacher: FineTune, left_out: Collection[str]) -> None:
    """Each layer's factors were fitted alone. Trained together, they learn to make up for one another's errors.

    The teacher's model becomes the student, so that only one model is ever in memory.
    """
    pairing, student, modules = factoring.pairing, teacher.model, factoring.pairing.tuned.architecture.modules
    units = {
        module: unit
        for module, unit in _visible(pairing, factoring.guided).items()
        if modules[module].standard and modules[module].layer is not Layer.EMBEDDING
    }
    restored = [name for first in left_out if first in pairing.tuned.tensors for name in pairing.names_of(first)]
    kept = max(len(teacher.targets) // _CHECKING_SHARE, 1)
    checking, training = teacher.targets[:kept], teacher.targets[kept:]
    if not (units and training and set(restored) <= set(pairing.shared)):
        return
    need = student.gradient_bytes(max(target.batch.tokens for target in training))
    need += _TRAINED_COPIES * 4 * sum(unit.elements_per_rank * factoring.rank_of(unit) for unit in units.values())
    # A table that was tied in the fine-tune becomes two in the student.
    need += sum(4 * pairing.tuned.tensors[name].spec.numel for name in pairing.tuned.ties if owner_of(name) in units)
    if not _has_memory(work, student, need, "training the factors together"):
        return

    values: dict[str, Value] = {name: pairing.base.tensors[name] for name in restored}
    start: dict[str, tuple[Tensor, Tensor]] = {}
    for name, change in factoring.changes().items():
        base, factors = pairing.base.tensors[name], change.factors()
        if owner_of(name) in units:
            reader = Reader(work.runner.device)
            values[name], start[owner_of(name)] = (
                base,
                (reader.whole(factors.a).float(), reader.whole(factors.b).float()),
            )
        else:
            values[name] = Adapted(base.spec.as_dtype("float32"), name, base, factors, change.form, 1, 1, False)
    student.replace(values)
    loss = mean_loss(student, start, checking)
    step = _STEP * math.sqrt(loss / max(mean_loss(student, {}, checking), loss)) if loss > 0 else 0
    trained = distil(
        student,
        start,
        [[target] for target in training],
        checking,
        rate=lambda factor: step * float(factor.square().mean().sqrt()),
        to_beat=loss,
        title="Training the factors together",
    )
    for module, (a, b) in (trained or {}).items():
        left, right = (a.T, b.T) if modules[module].layer is Layer.CONV1D else (b, a)
        spilled = SpilledFactors(spill(work.scratch, left), spill(work.scratch, right), math.nan)
        factoring.fits[units[module]] = {0: spilled}


def _moments_on_disk(factoring: Factoring, teacher: FineTune, modules: Collection[str]) -> Iterator[dict[str, Ref]]:
    """One pass of the teacher gives the moments, and the targets for `train_together`."""
    model, targets = teacher.model, list[TeacherTarget]()
    waiting: dict[str, Ref] = {}
    batches = model.batches(teacher.passages)
    for block in input_moments(model, batches, modules, predicted=lambda one: targets.extend(TeacherTarget.each(one))):
        files: dict[Moment, Ref] = {}
        while block:
            name, moment = block.popitem()
            shape = model.architecture.shapes[name]
            inputs = shape[0] if form_of(factoring.pairing, name).is_transposed else shape[1]
            if moment not in files and moment.total.isfinite().all():
                files[moment] = spill(factoring.request.scratch, moment.mean)
            if moment in files and len(moment.total) == inputs:
                waiting[owner_of(name)] = files[moment]
        del files, moment
        if sum(file.spec.nbytes for file in set(waiting.values())) >= GROUP_BYTES:
            yield waiting
            waiting = {}
    yield waiting
    teacher.targets = sorted(targets, key=lambda target: target.batch.examples[0].passage)


def _visible(pairing: Pairing, units: Collection[Unit]) -> dict[str, Unit]:
    """By module, the units whose inputs are the module's own. Fused experts and convolutions rearrange theirs."""
    modules = pairing.tuned.architecture.modules
    return {
        owner_of(unit.names[0]): unit
        for unit in units
        if len(unit.names) == 1
        and modules[owner_of(unit.names[0])].layer in (Layer.LINEAR, Layer.CONV1D, Layer.EMBEDDING)
    }


def _has_memory(work: Workspace, model: RunningModel, need: int, step: str) -> bool:
    """A step that needs gradients and does not fit is left out, and the run goes on."""
    if model.hold(need):
        return True
    enough = wording.size(model.enough_to_hold(need))
    work.notes.append(f"Left out {step}, which needs gradients and so {enough} of memory. The adapter is less close.")
    return False
