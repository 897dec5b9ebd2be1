"""The step behind `quantize --text`: GPTQ, aimed at the unquantized model's outputs from the quantized model's inputs.

So each layer also repairs what rounding did to those before it. The Hessians are the unquantized model's, so that all
the files of a ladder share them, and none depends on which others are made.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod

from regraft.engine import progress
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.first_tokens import first_tokens
from regraft.fitting.fisher import Gradients, cost_of_sweep, output_gradients, swept_batches
from regraft.fitting.fit import Student
from regraft.fitting.forms import Form
from regraft.fitting.layers import Layer
from regraft.fitting.sequential import LayerByLayer
from regraft.fitting.side_by_side import SideBySide
from regraft.fitting.teachers import Teacher
from regraft.models import roles
from regraft.models.running.examples import tokens_in
from regraft.models.running.model import RunningModel
from regraft.quantizing.aims import prepare
from regraft.quantizing.form import Quantized, for_running, form_of
from regraft.quantizing.imatrix import InputSquares
from regraft.quantizing.row_jobs import in_slabs, joined, rounded_outputs, row_jobs
from regraft.tensors.value import Value

_SECONDS_PER_WEIGHT = 6e-8
_WIDE_BITS = 6
_SWEPT_EVERY, _MOST_SWEPT = 6, 4096
_SHARE_OF_SWEEP = 0.08


_Parts = dict[str, Value]


class Gptq(LayerByLayer):
    name, title = "gptq", "rounding by GPTQ"

    def __init__(self) -> None:
        self.squares = InputSquares()
        """What an importance matrix needs, gathered on the way."""

    def modules(self, form: Form, model: RunningModel, teachers: Sequence[Teacher]) -> list[str]:
        return [*model.linear_layers, *model.weights.stacks]

    def streams(self, forecast: Forecast) -> int:
        return 1 + sum(map(_is_worth_repairing, forecast.starts))

    def cost(self, forecast: Forecast) -> Cost:
        cost = super().cost(forecast)
        if self.streams(forecast) == 1:
            return cost
        sweep = cost_of_sweep(forecast, _swept_tokens(forecast.fitting_tokens))
        return Cost(cost.seconds + sweep.seconds, max(cost.memory, sweep.memory), cost.scratch)

    def cost_of_layer(self, forecast: Forecast, width: int, outputs: int, tokens: int) -> Cost:
        narrower, files, repaired = min(width, outputs), len(forecast.starts), self.streams(forecast) - 1
        sums = tokens * width * (width + 4 * narrower * repaired) + files * width**2 * outputs
        solving = forecast.products(width**3 / 2 + 3 * width**2 * narrower * repaired, fast=True)
        rounding = files * width * outputs * _SECONDS_PER_WEIGHT / forecast.teachers[0].work.runner.workers
        memory = width * (8 * width + max(8 * min(outputs, max(width, 1 << 13)), 2 * outputs))  # The last is a head.
        return Cost(forecast.products(sums, fast=True) + solving + rounding, memory, files * width * outputs * 5 // 8)

    def run(self, student: Student) -> Form:
        return self.run_together([student])[0]

    def run_together(self, students: Sequence[Student]) -> list[Form]:
        parts, self.squares = students[0].remembered("parts", partial(self._round_all, students))
        return [student.form.with_parts(own) for student, own in zip(students, parts, strict=True)]

    def _round_all(self, students: Sequence[Student]) -> tuple[list[_Parts], InputSquares]:
        first, parts, squares = students[0], [_Parts() for _ in students], InputSquares()
        teachers, original = first.fitted_to, first.fitted_to[0].model
        repairing = [student for student in students if _is_worth_repairing(student.form)]
        gradients = first.remembered("gradients", partial(_gradients, first)) if repairing else {}
        with ExitStack() as undo:
            for model in (original, *(student.model for student in repairing)):
                undo.enter_context(model.fast())
            for student in repairing:  # Until its turn comes, a matrix is as it was before rounding.
                student.model.replace(_unrounded(form_of(student), student.model))
            walk = SideBySide(
                original,
                teachers,
                self.modules(first.form, original, teachers),
                first.work.scratch,
                runs_teachers=True,
                others=[student.model for student in repairing],
                starts=first_tokens(teachers),
                watch=partial(squares.add, original),
            )
            for layers in walk.together():
                solve = partial(self.solve, students, layers, gradients)
                rounded = first.remembered(layers[original][0].names[0], solve)
                for student, own, new in zip(students, parts, rounded, strict=True):
                    own |= new
                    if student in repairing:
                        student.model.replace(for_running(student.model, student.form.weights_of(new)))
                del layers, solve
            if first.needs_targets:
                walk.give_targets()
        return parts, squares

    def solve(
        self, students: Sequence[Student], layers: Mapping[RunningModel, Sequence[Layer]], gradients: Gradients
    ) -> list[_Parts]:
        """Each student's stored tensors for one layer, or for the same matrix of each expert of a stack."""
        work, forms = students[0].work, list(map(form_of, students))
        originals, view = layers[students[0].fitted_to[0].model], forms[0].view
        if not any(rounded_outputs(form, originals[0]) for form in forms):
            return [{} for _ in forms]
        aimed = [one for one in students if one.model in layers and rounded_outputs(form_of(one), originals[0])]
        group_size = max(form.group_size for form in forms)
        prepared = prepare(work, view, group_size, originals, [layers[student.model] for student in aimed])
        slabs = in_slabs(gradients, originals[0], view, work.scratch)
        jobs = [
            row_jobs(form, originals, prepared.ldls, prepared.aims[aimed.index(student)], slabs, work.scratch)
            if student in aimed
            else row_jobs(form, originals, prepared.ldls, [{}], [], work.scratch)
            for student, form in zip(students, forms, strict=True)
        ]
        results = iter(work.runner.run(None, [job for own in jobs for listed in own.values() for job in listed]))
        prepared.remove()
        for ref in (ref for slab in slabs for ref in slab.values()):
            ref.file.path.unlink()
        return [
            {output: joined(form, output, [next(results) for _ in listed]) for output, listed in own.items()}
            for form, own in zip(forms, jobs, strict=True)
        ]


def _swept_tokens(fitting_tokens: int) -> int:
    return min(fitting_tokens // _SWEPT_EVERY, _MOST_SWEPT)


def _gradients(student: Student) -> Gradients:
    teachers, model = student.fitted_to, student.fitted_to[0].model
    if not (names := set(filter(roles.makes_queries_or_keys, model.architecture.shapes))):
        return {}
    tokens = _swept_tokens(sum(tokens_in(teacher.split.fitting) for teacher in teachers))
    with progress.prelude(_SHARE_OF_SWEEP):
        return output_gradients(student.work, model, swept_batches(teachers, tokens), names)


def _is_worth_repairing(form: Form) -> bool:
    """Repairing doubles the work, and in wide types the errors are little more than those of computing in bf16."""
    assert isinstance(form, Quantized)
    routes = form.export.routes
    bits = (8 * form.stored[name].spec.nbytes / prod(routes[name].shape) for name in routes if form.is_rounded(name))
    return min(bits, default=_WIDE_BITS) < _WIDE_BITS


def _unrounded(form: Quantized, model: RunningModel) -> dict[str, Value]:
    rounded = (name for name in model.matrices if any(map(form.is_rounded, form.outputs_of(name))))
    return {tied: form.view.tensors[tied] for name in rounded for tied in form.view.tied_to(name)}
