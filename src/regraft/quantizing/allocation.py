"""`--budget`: giving each tensor the type in which its bytes lower the KL most.

One sweep of gradients says what noise in each tensor costs, and a sample of its rows how much noise each type makes.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from regraft import wording
from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import ENCODERS, sample_rows
from regraft.engine.job import Job
from regraft.errors import RegraftError
from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fisher import fisher_of
from regraft.fitting.fit import Step, Student
from regraft.fitting.forms import Form
from regraft.fitting.text import first_passages
from regraft.formats.gguf.file import TensorType
from regraft.models.running.examples import BATCH_TOKENS
from regraft.models.running.memory import Footprint
from regraft.quantizing.form import Quantized
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

_SWEPT_TOKENS = 4096
_MOST_PADDING = 31


class Allocation(Step):
    name, title = "types", "choosing the types"

    def __init__(self, choices: Mapping[str, Sequence[str]], spare: int) -> None:
        """`spare` is what the budget leaves when every tensor has the first of its choices."""
        self.choices, self.spare = choices, spare

    def cost(self, forecast: Forecast) -> Cost:
        footprint, tokens = Footprint(forecast.model), min(forecast.fitting_tokens, _SWEPT_TOKENS)
        memory = forecast.model.weights.block_bytes + footprint.backward(BATCH_TOKENS, recomputes=True)
        return Cost(forecast.passes(3.5 * tokens, fast=True), memory, prefers=footprint.further_weights)

    def run(self, student: Student) -> Form:
        form = student.form
        assert isinstance(form, Quantized)
        return form.with_types({**form.types, **student.remembered("types", partial(self._types, student, form))})

    def _types(self, student: Student, form: Quantized) -> dict[str, str]:
        export, teachers, costs = form.export, student.fitted_to, dict.fromkeys(self.choices, 0.0)
        examples = [
            one
            for teacher in teachers
            for one in first_passages(teacher.split.training, _SWEPT_TOKENS // len(teachers))
        ]
        for name, fisher in fisher_of(student.work, teachers[0].model, teachers[0].batches(examples)).items():
            outputs = [output for output in form.outputs_of(name) if output in costs]
            for output in outputs:
                costs[output] += fisher.weights / len(outputs) / 2
        jobs = {
            name: Job(_variances, (export.weights[name], tuple(ENCODERS[kind] for kind in kinds)), 1)
            for name, kinds in self.choices.items()
        }
        options = {
            name: [
                (TensorType(kind, export.routes[name].shape).spec.nbytes, costs[name] * variance)
                for kind, variance in zip(self.choices[name], variances, strict=True)
            ]
            for name, variances in student.work.runner.run_keyed("Trying the types", jobs).items()
        }
        return {name: self.choices[name][index] for name, index in allocate(options, self.spare).items()}


def choices_for(export: Export, types: Types, mix: str) -> dict[str, list[str]]:
    """Each rounded tensor's possible types, from the mix's main type up."""
    least = math.floor(mixes.bits_of(mix[:4]))
    choices = {}
    for name, route in export.routes.items():
        fitting: list[str] = [
            kind for kind in ("Q4_K", "Q5_K", "Q6_K", "Q8_0") if mixes.fitting(kind, route.width) == kind
        ]
        if fitting and types[name] in ENCODERS:
            fitting = fitting if len(fitting) > 1 else ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
            choices[name] = [kind for kind in fitting if mixes.bits_of(kind) >= least]
    return choices


def size_of(export: Export, types: Types) -> int:
    return export.plan(types, {name: export.encode(name, kind) for name, kind in types.items()}).nbytes


def spare_bytes(export: Export, types: Types, choices: Mapping[str, Sequence[str]], budget: int) -> int:
    """What the budget leaves when every tensor has its narrowest type."""
    narrowest = {**types, **{name: kinds[0] for name, kinds in choices.items()}}
    size = size_of(export, narrowest) + _MOST_PADDING * len(choices)
    if size > budget:
        enough = wording.size_as_typed(size * 1.005)
        raise RegraftError(f"--budget is {wording.size(budget)}, and this model needs --budget {enough} at the least.")
    return budget - size


def allocate(options: Mapping[str, Sequence[tuple[int, float]]], spare: int) -> dict[str, int]:
    """Which of its (bytes, cost) each tensor gets. The step that saves most for each byte is taken until none fits."""
    chosen = dict.fromkeys(options, 0)
    while True:
        steps = [
            ((listed[chosen[name]][1] - cost) / extra, name, index, extra)
            for name, listed in options.items()
            for index, (size, cost) in enumerate(listed)
            if 0 < (extra := size - listed[chosen[name]][0]) <= spare
        ]
        if not steps or max(steps)[0] <= 0:
            return chosen
        _, name, chosen[name], extra = max(steps)
        spare -= extra


def _variances(reader: Reader, weights: Value, encoders: tuple[Encoder, ...]) -> list[float]:
    """Each encoder's mean squared error on some rows."""
    rows = sample_rows(reader, weights)
    return [float(np.square(encoder.rounded(rows) - rows).mean()) for encoder in encoders]
