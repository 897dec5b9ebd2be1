"""The step behind `quantize --text`: GPTQ, aimed at the unquantized model's outputs from the quantized model's inputs.

So each layer also repairs what rounding did to those before it. The Hessians are the unquantized model's, so that all
the files of a ladder share them, and none depends on which others are made.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import prod
from pathlib import Path
from uuid import uuid4

import torch

from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import ENERGY, ERROR, tallied
from regraft.engine.job import Job
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fit import Student
from regraft.fitting.forms import Form
from regraft.fitting.gptq import gptq_quantize
from regraft.fitting.layers import Layer
from regraft.fitting.sequential import LayerByLayer
from regraft.fitting.side_by_side import SideBySide
from regraft.fitting.solver_jobs import solved
from regraft.fitting.teachers import Teacher
from regraft.formats.gguf.routes import Route, indexes_of
from regraft.models.running.model import RunningModel
from regraft.quantizing.aims import Aims, SpilledLdl, prepare
from regraft.quantizing.form import Quantized
from regraft.quantizing.imatrix import InputSquares
from regraft.tensors.arrays import Spliced, read_singles
from regraft.tensors.derived import Joined, cast
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes, File, Raw, Ref, Value

_JOB_ELEMENTS = 1 << 21
_SECONDS_PER_WEIGHT = 6e-8
_WIDE_BITS = 6


@dataclass(frozen=True)
class Rounded(Raw):
    """A tensor's stored bytes, which wait on disk. Reading them tallies their error, as `Encoded` does."""

    stored: Value
    name: str
    error: float
    energy: float

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        for measure, total in ((ERROR, self.error), (ENERGY, self.energy)):
            reader.tally(self.name, measure, total * len(span) / self.spec.numel)
        return self.stored.read_raw(reader, span)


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

    def cost_of_layer(self, forecast: Forecast, width: int, outputs: int, tokens: int) -> Cost:
        narrower, files, repaired = min(width, outputs), len(forecast.starts), self.streams(forecast) - 1
        sums = tokens * width * (width + 4 * narrower * repaired) + files * width**2 * outputs
        solving = forecast.products(width**3 / 2 + 3 * width**2 * narrower * repaired, fast=True)
        rounding = files * width * outputs * _SECONDS_PER_WEIGHT / forecast.teachers[0].work.runner.workers
        memory = 4 * width * (2 * width + 2 * min(outputs, max(width, 1 << 13)))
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
        with ExitStack() as undo:
            for model in (original, *(student.model for student in repairing)):
                undo.enter_context(model.fast())
            for student in repairing:  # Until its turn comes, a matrix is as it was before rounding.
                student.model.replace(_unrounded(_form_of(student), student.model))
            walk = SideBySide(
                original,
                teachers,
                self.modules(first.form, original, teachers),
                first.work.scratch,
                runs_teachers=True,
                others=[student.model for student in repairing],
                watch=partial(squares.add, original),
            )
            for layers in walk.together():
                rounded = first.remembered(layers[original][0].names[0], partial(self.solve, students, layers))
                for student, own, new in zip(students, parts, rounded, strict=True):
                    own |= new
                    if student in repairing:
                        student.model.replace(_for_running(student.model, student.form.weights_of(new)))
                del layers
        return parts, squares

    def solve(self, students: Sequence[Student], layers: Mapping[RunningModel, Sequence[Layer]]) -> list[_Parts]:
        """Each student's stored tensors for one layer, or for the same matrix of each expert of a stack."""
        work, forms = students[0].work, list(map(_form_of, students))
        originals = layers[students[0].fitted_to[0].model]
        if not any(_rounded_outputs(form, originals[0]) for form in forms):
            return [{} for _ in forms]
        aimed = [one for one in students if one.model in layers and _rounded_outputs(_form_of(one), originals[0])]
        view, group_size = forms[0].view, max(form.group_size for form in forms)
        movable = {one: view.architecture.is_transposed(one) for one in originals[0].names if not view.tied_to(one)[1:]}
        groups = zip(originals, *(layers[student.model] for student in aimed), strict=True)
        ldls, *each = zip(*solved(work, partial(prepare, group_size, movable, work.scratch), groups), strict=True)
        aims = [each[aimed.index(student)] if student in aimed else [{}] for student in students]
        jobs = [_jobs(form, originals, ldls, own, work.scratch) for form, own in zip(forms, aims, strict=True)]
        results = iter(work.runner.run(None, [job for own in jobs for listed in own.values() for job in listed]))
        for spilled in (*map(vars, ldls), *chain(*aims)):
            for ref in spilled.values():
                ref.file.path.unlink()
        return [
            {output: _joined(form, output, [next(results) for _ in listed]) for output, listed in own.items()}
            for form, own in zip(forms, jobs, strict=True)
        ]


def _form_of(student: Student) -> Quantized:
    assert isinstance(student.form, Quantized)
    return student.form


def _is_worth_repairing(form: Form) -> bool:
    """Repairing doubles the work, and in wide types the errors are little more than those of computing in bf16."""
    assert isinstance(form, Quantized)
    routes = form.export.routes
    bits = (8 * form.stored[name].spec.nbytes / prod(routes[name].shape) for name in routes if form.is_rounded(name))
    return min(bits, default=_WIDE_BITS) < _WIDE_BITS


def _unrounded(form: Quantized, model: RunningModel) -> dict[str, Value]:
    names = [f"{module}.weight" for module in model.linear_layers]
    names += [name for stack in model.weights.stacks.values() for name in stack.matrices]
    rounded = (name for name in names if any(map(form.is_rounded, form.outputs_of(name))))
    return {tied: form.view.tensors[tied] for name in rounded for tied in form.view.tied_to(name)}


def _for_running(model: RunningModel, weights: Mapping[str, Value]) -> dict[str, Value]:
    """Rounded once to the type of the products, and not again for every batch."""
    dtype = str(model.fast_dtype).removeprefix("torch.")
    return {name: cast(value, dtype, name) for name, value in weights.items()}


def _rounded_outputs(form: Quantized, layer: Layer) -> dict[str, str]:
    """The output's tensors that read the layer's input, each with a parameter that it holds."""
    routes, holders = form.export.routes, {output: name for name in layer.names for output in form.outputs_of(name)}
    return {one: name for one, name in holders.items() if form.is_rounded(one) and routes[one].width == layer.width}


def _jobs(
    form: Quantized, layers: Sequence[Layer], ldls: Sequence[SpilledLdl], aims: Sequence[Aims], scratch: Path
) -> dict[str, list[Job[tuple[Ref, float, float]]]]:
    weights, export = dict(form.view.tensors), form.export
    for name in aims[0]:
        weights[name] = Joined(weights[name].spec.as_dtype("float32"), tuple(aim[name] for aim in aims))
    groups = dict.fromkeys(form.view.group_of[name] for name in aims[0])
    tensors = {**export.checkpoint.tensors, **{k: v for one in groups for k, v in one.store(weights).items()}}
    jobs = {}
    for output, name in _rounded_outputs(form, layers[0]).items():
        route, encoder = export.routes[output], export.encoder_of(form.types[output])
        shared = output, route.convert(tensors), export.weights[output], encoder, route.columns, str(layers[0].dtype)
        jobs[output] = [
            Job(_round_rows, (*shared, ldls[expert], rows, scratch), 0, 40 * len(rows) * route.width)
            for expert, rows in _row_runs(form, name, route, len(layers))
        ]
    return jobs


def _joined(form: Quantized, output: str, results: Sequence[tuple[Ref, float, float]]) -> Rounded:
    (pieces, errors, energies), spec = zip(*results, strict=True), form.stored[output].spec
    stored = Spliced(spec, tuple((piece, range(piece.spec.numel)) for piece in pieces))
    return Rounded(spec, stored, output, sum(errors), sum(energies))


def _row_runs(form: Quantized, name: str, route: Route, experts: int) -> Iterator[tuple[int, range]]:
    """A tensor's rows in runs that suit a job, each with the expert that it belongs to."""
    *stack, height, width = route.shape
    keys, step = list(form.view.group_of[name].stored) if experts > 1 else [], max(_JOB_ELEMENTS // width, 512)
    for matrix in range(prod(stack)):
        expert = (
            0 if experts == 1 else matrix if stack else keys.index(next(iter(route.sources))) * experts // len(keys)
        )
        for first in range(matrix * height, (matrix + 1) * height, step):
            yield expert, range(first, min(first + step, (matrix + 1) * height))


def _round_rows(
    reader: Reader,
    name: str,
    aim: Value,
    original: Value,
    encoder: Encoder,
    columns: bytes | None,
    dtype: str,
    spilled: SpilledLdl,
    rows: range,
    scratch: Path,
) -> tuple[Ref, float, float]:
    """Their bytes, and the squares of their error and of the weights themselves."""
    width, ldl, path = aim.spec.shape[-1], spilled.read(), scratch / uuid4().hex
    aimed, before = (
        read_singles(reader, one, range(rows.start * width, rows.stop * width)).reshape(-1, width)
        for one in (aim, original)
    )
    ldl = ldl if columns is None else ldl.for_columns(indexes_of(columns))
    coded = gptq_quantize(aimed, encoder, ldl, getattr(torch, dtype.removeprefix("torch.")))
    path.write_bytes((data := tallied(reader, name, encoder, before, coded)).data)
    stored = Ref(Spec("uint8", data.shape), File.at(path, "the staging folder"), name, 0)
    return stored, reader.tallies[name, ERROR], reader.tallies[name, ENERGY]
