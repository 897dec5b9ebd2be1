"""`extract --text`: each layer's factors by EoRA, and then all of them together by distillation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from regraft import wording
from regraft.adapters.adapted import Adapted
from regraft.data.text import Text
from regraft.delta.pairing import Pairing
from regraft.engine import progress
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.distill import Distillation
from regraft.fitting.eora import root_of
from regraft.fitting.fisher import fisher_of, swept_batches
from regraft.fitting.fit import Step, Student, cost_of, fit
from regraft.fitting.forms import Form, LowRank
from regraft.fitting.layers import Layer
from regraft.fitting.results import FitCost, FitReport
from regraft.fitting.sequential import LayerByLayer
from regraft.fitting.side_by_side import SideBySide
from regraft.fitting.teachers import Teacher, running
from regraft.lora.extraction import budget
from regraft.lora.extraction.options import ExtractOptions
from regraft.lora.extraction.rounds import Factoring, Fits, Unit, form_of
from regraft.lora.extraction.svd_jobs import LayerStatistics, SpilledFactors
from regraft.models.running.examples import BATCH_TOKENS
from regraft.models.running.memory import Footprint
from regraft.models.running.model import RunningModel
from regraft.tensors.derived import axis_moved, spill
from regraft.tensors.value import Ref, Value
from regraft.workspace import Workspace

_SWEPT_TOKENS = 2000  # The Fisher diagonal needs a backward pass, and far less text than a Hessian.
_Gains = dict[Unit, list[float]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Extracted(LowRank):
    """The fine-tune as an adapter gives it."""

    factoring: Factoring

    @classmethod
    def of(cls, factoring: Factoring, lossy: Sequence[Unit], left_out: Sequence[str] = ()) -> "Extracted":
        pairing = factoring.pairing
        old, shared = pairing.base.tensors, set(pairing.shared)
        parts: dict[str, Value] = {
            name: old[name]
            for first in left_out
            if first in shared
            for name in pairing.names_of(first)
            if name in shared
        }
        for name, change in factoring.changes().items():
            parts[name] = Adapted(
                old[name].spec.as_dtype("float32"), name, old[name], change.factors(), change.form, 1, 1, False
            )
        bases = {unit.names[0]: old[unit.names[0]] for unit in lossy if len(unit.names) == 1}
        view = replace(pairing.tuned, tensors={**pairing.tuned.tensors, **parts})
        return cls(view, bases, factoring.request.dtype, factoring=factoring)


def teachers_of(
    work: Workspace, pairing: Pairing, texts: Sequence[Text | None], options: ExtractOptions
) -> list[Teacher]:
    model = running(work, pairing.tuned.checkpoint, pairing.base.checkpoint, context=options.context)
    return [Teacher(work, model, text, options.max_tokens) for text in texts]


def cost_beforehand(
    work: Workspace, pairing: Pairing, teachers: Sequence[Teacher], options: ExtractOptions, job_bytes: int
) -> FitCost:
    """Before any change has been measured, as if every linear layer were to be fitted."""
    start = LowRank(pairing.tuned, {}, options.dtype)
    return cost_of(work, start, teachers, _steps(Eora([], {}, options.budget, job_bytes))).total


def fit_to_text(
    work: Workspace,
    plain: Factoring,
    teachers: Sequence[Teacher],
    ranks: Mapping[Unit, int],
    nbytes: int | None,
    left_out: Sequence[str],
) -> tuple[Factoring, FitReport]:
    """`ranks` has the units that text could improve, each with its rank; or with a budget, with the most it may get."""
    eora = Eora(left_out, ranks, nbytes)
    fitted = fit(work, Extracted.of(plain, list(ranks), left_out), teachers, _steps(eora), is_announced=True)
    factoring, units = fitted.form.factoring, {unit.names[0]: unit for unit in ranks}
    for name, part in fitted.form.parts.items():
        assert isinstance(part, Adapted)
        a, b = part.factors.a, part.factors.b
        left, right = (axis_moved(a, 0, 1), axis_moved(b, 0, 1)) if part.form.is_transposed else (b, a)
        factoring.fits[units[name]] = {0: SpilledFactors(left, right, math.nan)}
    factoring.cut({units[name]: factoring.rank_of(units[name]) for name in fitted.form.parts})
    if unreached := [unit.names[0] for unit in ranks if eora.reached is not None and unit not in eora.reached]:
        work.notes.append(f"The text does not show the inputs of {wording.kinds(unreached, 2)}: they got a plain SVD.")
    changed = len(fitted.form.parts) if factoring is plain else len(eora.reached or ())
    return factoring, fitted.report.model_copy(update={"changed": changed})


def _steps(eora: "Eora") -> list[Step]:
    return [eora, Distillation()]


class Eora(LayerByLayer):
    """The Hessians are the fine-tune's own, since under a budget no rank is known until all layers have been seen."""

    name, title = "eora", "fitting each layer by EoRA"
    runs_teachers = False

    def __init__(
        self, left_out: Sequence[str], ranks: Mapping[Unit, int], nbytes: int | None, job_bytes: int = 0
    ) -> None:
        self.left_out, self.ranks, self.nbytes, self.job_bytes = left_out, ranks, nbytes, job_bytes
        self.units = {unit.names[0]: unit for unit in ranks if len(unit.names) == 1}
        self.reached: set[Unit] | None = None

    def modules(self, form: Form, model: RunningModel, teachers: Sequence[Teacher]) -> list[str]:
        return [
            name for name in model.linear_layers if not isinstance(form, Extracted) or f"{name}.weight" in self.units
        ]

    def cost_of_layer(self, forecast: Forecast, width: int, outputs: int, tokens: int) -> Cost:
        seconds = forecast.products(tokens * width**2, fast=True) + forecast.products(width**3, fast=False)
        return Cost(seconds + forecast.writing(16 * width * outputs), 8 * width**2 + self.job_bytes, 4 * width**2)

    def cost(self, forecast: Forecast) -> Cost:
        cost, model = super().cost(forecast), forecast.model
        if self.nbytes is None:
            return cost
        sweep = model.weights.block_bytes + Footprint(model).backward(BATCH_TOKENS, recomputes=True)
        return cost._replace(memory=max(cost.memory, sweep)).after(forecast.passes(3.5 * _SWEPT_TOKENS, fast=True))

    def run(self, student: Student) -> Form:
        form = student.form
        assert isinstance(form, Extracted)
        factoring, gains = form.factoring.copy(), _Gains()
        for name, (fits, values) in student.remembered("fits", partial(self._fits, student, factoring)).items():
            factoring.fits[self.units[name]], gains[self.units[name]] = fits, values
        self.reached = set(gains)
        if self.nbytes is None:
            factoring.cut({unit: self.ranks[unit] for unit in gains})
        elif gains:  # Gains with and without text are not in the same units, so what the text missed keeps its rank.
            costs = budget.costs_of(list(self.ranks), factoring.request.dtype)
            spent = sum(costs[unit] * factoring.rank_of(unit) for unit in self.ranks if unit not in gains)
            factoring.cut(budget.allocate(gains, costs, self.nbytes - spent))
        return Extracted.of(factoring, list(self.ranks), self.left_out) if gains else form

    def _fits(self, student: Student, factoring: Factoring) -> dict[str, tuple[Fits, list[float]]]:
        work, teachers = student.work, student.fitted_to
        model, fits = teachers[0].model, dict[str, tuple[Fits, list[float]]]()
        sensitivities = student.remembered("fisher", partial(_sensitivities, work, teachers)) if self.nbytes else {}

        def fitted(names: Sequence[str], root: Ref) -> dict[str, tuple[Fits, list[float]]]:
            statistics = {
                self.units[name]: LayerStatistics(
                    root, sensitivities.get(name), form_of(factoring.pairing, name).is_transposed
                )
                for name in names
                if not sensitivities or name in sensitivities
            }
            gains = factoring.fit_in_order({unit: self.ranks[unit] for unit in statistics}, statistics)
            root.file.path.unlink()
            return {unit.names[0]: (factoring.fits[unit], gains[unit]) for unit in statistics}

        def solved(layer: Layer) -> dict[str, tuple[Fits, list[float]]]:
            hessian = layer.empty_hessian()
            for rows in (rows for part in (False, True) for rows in layer.rows(validation=part)):
                hessian.add(rows.inputs)
            return fitted(layer.names, spill(work.scratch, root_of(hessian)))

        with model.fast():
            walk = SideBySide(
                model, teachers, self.modules(student.form, model, teachers), work.scratch, runs_teachers=False
            )
            for (layer,) in walk:
                fits |= student.remembered(layer.names[0], partial(solved, layer))
            walk.give_targets()
        for name, frequencies in _token_frequencies(model, teachers):
            fits |= fitted([name], spill(work.scratch, root_of(frequencies))) if name in self.units else {}
        return fits


def _sensitivities(work: Workspace, teachers: Sequence[Teacher]) -> dict[str, Ref]:
    """How much each output of each weight matters."""
    with progress.hidden():
        fisher = fisher_of(work, teachers[0].model, swept_batches(teachers, _SWEPT_TOKENS))
    diagonals = {name: one.outputs for name, one in fisher.items()}
    return {name: spill(work.scratch, diagonal) for name, diagonal in diagonals.items() if diagonal.isfinite().all()}


def _token_frequencies(model: RunningModel, teachers: Sequence[Teacher]) -> Iterator[tuple[str, torch.Tensor]]:
    """An embedding's Hessian is diagonal."""
    if (name := f"{model.architecture.embedding}.weight") in model.architecture.shapes:
        total = torch.zeros(model.architecture.shapes[name][0])
        for teacher in teachers:
            ids = torch.tensor([token for one in teacher.split.fitting for part in one.ids.values() for token in part])
            total += ids.bincount(minlength=len(total)) * (teacher.importance / len(ids))
        yield name, total
