"""Distilling the scales of a GGUF: the codes stay, and each row of each matrix gets the gain that lowers the KL.

GPTQ sees one layer at a time, and this the whole model. A gain for each block of a row does no better, and would need
the gradient of every weight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from regraft.encoding.encoder import Coded
from regraft.encoding.encoders import ENCODERS
from regraft.engine.job import Job
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.distill import Distillation
from regraft.fitting.fit import Student
from regraft.fitting.forms import Form, Trainable
from regraft.formats.gguf.blocks import BLOCK_TYPES
from regraft.formats.gguf.routes import Route
from regraft.models.view import ModelView
from regraft.quantizing.form import Quantized, for_running, form_of
from regraft.quantizing.row_jobs import Rounded, joined, row_runs, rows_of, saved
from regraft.tensors.arrays import Constant, OuterProducts, transposed
from regraft.tensors.derived import spill
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Ref, Value

_STEP = 2e-3
"""How far a step of Adam moves a gain, at the usual divergence."""
_MOST_TOKENS = 12_000


@dataclass(frozen=True)
class ScaleDistillation(Distillation):
    views: Sequence[ModelView]
    """Those of the forms that it is for."""

    name, title = "scales", "distilling the scales"
    piece_tokens = 512

    def applies_to(self, form: Form) -> bool:
        return any(form.view is view for view in self.views)

    def cost(self, forecast: Forecast) -> Cost:
        cost = super().cost(forecast)
        return cost._replace(seconds=len(self.views) * cost.seconds)

    def budget(self, tokens: int) -> int:
        return min(tokens, _MOST_TOKENS)

    def opened(self, student: Student) -> Trainable:
        form, model, gains = form_of(student), student.model, dict[str, Tensor]()
        for name in filter(model.block_of, model.matrices):
            if (outputs := form.outputs_of(name)) and form.parts.keys() >= set(outputs):
                *experts, rows, columns = form.view.architecture.shapes[name]
                height = columns if form.view.architecture.is_transposed(name) else rows
                gains[name] = torch.ones(*experts, height, device=model.device)
        frozen = for_running(model, {name: one for name, one in form.weights.items() if name in gains})
        rates = [(gain, _STEP) for gain in gains.values()]
        return Trainable(frozen, {}, {}, rates, partial(_rescaled, student, gains), gains)


def _rescaled(student: Student, gains: Mapping[str, Tensor]) -> dict[str, Value]:
    """The gains take the shapes of their weights, so that they reach the output's rows by the same routes."""
    form, work, architecture, shaped = form_of(student), student.work, student.model.architecture, dict[str, Value]()
    for name, gain in gains.items():
        ones = Constant.of(np.ones((1, width := architecture.input_width(name)), np.float32))
        value = OuterProducts(Spec("float32", (*gain.shape, width)), spill(work.scratch, gain.view(1, -1)), ones)
        shaped[name] = transposed(value) if architecture.is_transposed(name) else value
    stored = form.view.on_disk(shaped)
    jobs = {
        name: _jobs(form, name, route, stored, work.scratch)
        for name, route in form.export.routes.items()
        if name in form.parts and route.fits(stored)
    }
    results = iter(work.runner.run(None, [job for listed in jobs.values() for job in listed]))
    return {name: joined(form, name, [next(results) for _ in listed]) for name, listed in jobs.items()}


def _jobs(
    form: Quantized, name: str, route: Route, gains: Mapping[str, Value], scratch: Path
) -> list[Job[tuple[Ref, float, float]]]:
    rounded = form.parts[name]
    assert isinstance(rounded, Rounded)
    shared = name, form.types[name], rounded.stored, replace(route, factor=1).convert(gains), form.export.weights[name]
    runs = row_runs(range(prod(route.shape[:-1])), route.width)
    return [Job(_rescale_rows, (*shared, rows, scratch), 0, 20 * len(rows) * route.width) for rows in runs]


def _rescale_rows(
    reader: Reader, name: str, type_name: str, stored: Value, gains: Value, original: Value, rows: range, scratch: Path
) -> tuple[Ref, float, float]:
    kind, size, before = BLOCK_TYPES[type_name], stored.spec.shape[-1], rows_of(reader, original, rows)
    data = stored.read_raw(reader, range(rows.start * size, rows.stop * size)).reshape(-1, size)
    data = kind.scaled(data, rows_of(reader, gains, rows)[:, 0])
    coded = Coded(data, kind.decode(data).reshape(before.shape))
    return saved(reader, name, ENCODERS[type_name], before, coded, scratch)
