"""The step behind `quantize --text`: GPTQ, aimed at the unquantized model's outputs from the quantized model's inputs.

So each layer also repairs what rounding did to those before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import ENERGY, ERROR, tallied
from regraft.engine.job import Job
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fit import Student
from regraft.fitting.forms import Form
from regraft.fitting.gptq import Ldl, backwards, gptq_quantize
from regraft.fitting.hessians import Rows
from regraft.fitting.layers import Layer
from regraft.fitting.regression import cross_products
from regraft.fitting.sequential import Sequential
from regraft.fitting.teachers import Teacher
from regraft.formats.gguf.routes import Route, indexes_of
from regraft.models.running.model import RunningModel
from regraft.models.running.products import linear
from regraft.quantizing.form import Quantized
from regraft.tensors.arrays import Spliced, read_singles
from regraft.tensors.derived import Joined, spill
from regraft.tensors.loading import read_back
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes, File, Raw, Ref, Value

_JOB_ELEMENTS = 1 << 21
_SECONDS_PER_WEIGHT = 6e-8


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


@dataclass(frozen=True)
class _SpilledLdl:
    order: Ref
    shares: Ref
    """Transposed."""
    importance: Ref

    def read(self) -> Ldl:
        return Ldl(read_back(self.order).numpy(), read_back(self.shares).T, read_back(self.importance).numpy())


class Gptq(Sequential):
    name, title = "gptq", "rounding by GPTQ"

    def modules(self, form: Form, model: RunningModel, teachers: Sequence[Teacher]) -> list[str]:
        return list(dict.fromkeys(map(owner_of, self._weights(form, model))))

    def run(self, student: Student) -> Form:
        """Until its turn comes, a matrix is as it was before rounding."""
        view = student.form.view
        names = (tied for name in self._weights(student.form, student.model) for tied in view.tied_to(name))
        student.model.replace({name: view.tensors[name] for name in names})
        return super().run(student)

    def cost_of_layer(self, forecast: Forecast, width: int, outputs: int, tokens: int) -> Cost:
        narrower = min(width, outputs)
        sums = forecast.products(tokens * width * (width + 4 * narrower) + width**2 * outputs, fast=True)
        solving = forecast.products(width**3 / 3 + 2 * width**2 * narrower, fast=False)
        rounding = width * outputs * _SECONDS_PER_WEIGHT / forecast.teachers[0].work.runner.workers
        memory = 4 * width * (2 * width + 2 * min(outputs, max(width, 1 << 13)))
        return Cost(sums + solving + rounding, memory, width * outputs * 5 // 8)

    def solve(self, student: Student, layers: Sequence[Layer]) -> Mapping[str, Value]:
        form, work, names = student.form, student.work, layers[0].names
        assert isinstance(form, Quantized)
        ldls, aims = zip(*(_aimed(form, layer, work.scratch) for layer in layers), strict=True)
        weights = dict(form.view.tensors)
        for name in aims[0]:
            weights[name] = Joined(weights[name].spec.as_dtype("float32"), tuple(aim[name] for aim in aims))
        groups = dict.fromkeys(form.view.group_of[name] for name in aims[0])
        tensors = {**form.export.checkpoint.tensors, **{k: v for one in groups for k, v in one.store(weights).items()}}

        jobs: dict[str, list[Job[tuple[Ref, float, float]]]] = {}
        for output, name in {output: one for one in names for output in form.outputs_of(one)}.items():
            route, encoder = form.export.routes[output], form.export.encoder_of(form.types[output])
            if encoder and form.is_rounded(output) and route.width == layers[0].width:
                shared = output, route.convert(tensors), form.export.weights[output], encoder, route.columns
                jobs[output] = [
                    Job(
                        _round_rows,
                        (*shared, ldls[expert], rows, str(layers[0].dtype), work.scratch),
                        0,
                        40 * len(rows) * route.width,
                    )
                    for expert, rows in _row_runs(form, name, route, len(layers))
                ]
        results = iter(work.runner.run(None, [job for listed in jobs.values() for job in listed]))
        parts: dict[str, Value] = {}
        for output, listed in jobs.items():
            pieces, errors, energies = zip(*(next(results) for _ in listed), strict=True)
            spec = form.stored[output].spec
            stored = Spliced(spec, tuple((piece, range(piece.spec.numel)) for piece in pieces))
            parts[output] = Rounded(spec, stored, output, sum(errors), sum(energies))
        for spilled in (
            *(ref for ldl in ldls for ref in vars(ldl).values()),
            *(ref for aim in aims for ref in aim.values()),
        ):
            spilled.file.path.unlink()
        return parts

    @staticmethod
    def _weights(form: Form, model: RunningModel) -> list[str]:
        assert isinstance(form, Quantized)
        names = [f"{module}.weight" for module in model.linear_layers]
        names += [name for stack in model.weights.stacks.values() for name in stack.matrices]
        return [name for name in names if any(map(form.is_rounded, form.outputs_of(name)))]


def _aimed(form: Quantized, layer: Layer, scratch: Path) -> tuple[_SpilledLdl, dict[str, Ref]]:
    """The layer's factored Hessian, and the weights that would best give the teacher's outputs, as they are stored.

    For a tall weight it is cheaper to regress the teacher's inputs on the student's, and to multiply afterwards.
    """
    movable = [name for name in layer.names if len(form.view.tied_to(name)) == 1]
    first = layer.own(layer.names[0]).weight
    is_by_output = len(layer.names) == 1 and len(first) <= layer.width

    def missed(rows: Rows) -> Tensor:
        errors = torch.zeros_like(rows.inputs) if rows.errors is None else rows.errors
        return (
            linear(errors, first, layer.dtype) + (0 if rows.drift is None else rows.drift) if is_by_output else errors
        )

    hessian = layer.empty_hessian()
    cross = cross_products(layer, layer.rows(), missed if movable else lambda rows: rows.scales, hessian)
    factor = hessian.sure_factor(damping_for(layer.width, hessian.rows), backwards(hessian, form.group_size))
    del hessian
    shift = None if cross is None or not movable else factor.solve(cross)
    del cross
    if shift is not None:
        shift *= _best_share(shift, ((rows.inputs, missed(rows)) for rows in layer.rows(validation=True)), layer.dtype)
    ldl = Ldl.of(factor)
    del factor
    aims = {}
    for name in movable:
        weight = layer.own(name).weight
        aim = (
            weight.float()
            if shift is None
            else (shift if is_by_output else linear(weight, shift.T, layer.dtype)).add_(weight)
        )
        aims[name] = spill(scratch, aim.T if form.view.architecture.is_transposed(name) else aim)
    parts = torch.from_numpy(ldl.order), ldl.shares.T, torch.from_numpy(ldl.importance)
    return _SpilledLdl(*(spill(scratch, part) for part in parts)), aims


def damping_for(width: int, rows: int) -> float:
    return 0.5 + width / max(rows, 1)


def _best_share(shift: Tensor, validation: Iterator[tuple[Tensor, Tensor]], dtype: torch.dtype) -> float:
    """How much of the shift gives the least error on the validation text."""
    along = size = 0.0
    for inputs, missed in validation:
        given = linear(inputs, shift, dtype)
        along, size = along + float((given * missed).sum()), size + float(given.square().sum())
    return min(max(along / size, 0), 1) if size else 0


def _row_runs(form: Quantized, name: str, route: Route, experts: int) -> Iterator[tuple[int, range]]:
    """A tensor's rows in runs that suit a job, each with the expert that it belongs to."""
    *stack, height, width = route.shape
    keys, step = list(form.view.group_of[name].stored) if experts > 1 else [], max(_JOB_ELEMENTS // width, 512)
    for matrix in range(int(np.prod(stack))):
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
    spilled: _SpilledLdl,
    rows: range,
    dtype: str,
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
