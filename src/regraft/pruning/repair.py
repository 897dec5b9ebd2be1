"""What a pruned model is fitted as, and the step that only one with fewer experts needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fit import Step, Student
from regraft.fitting.forms import Dense, Form
from regraft.fitting.side_by_side import counterpart
from regraft.fitting.text import first_passages
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.models.view import own_view
from regraft.pruning.surgery import Surgery
from regraft.tensors.derived import rounded, spill
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_GATE_TOKENS = 512
_LEAST_INFLATION = 1.01


@dataclass(frozen=True, eq=False)
class Pruned(Dense):
    """Quantized weights are copied, so only the others may change."""

    surgery: Surgery

    @classmethod
    def of(cls, work: Workspace, surgery: Surgery) -> Self:
        return cls(own_view(work.runner, work.classes, surgery.checkpoint), surgery)

    def may_change(self, name: str) -> bool:
        """Each expert sees too few tokens to gain by being refitted, and that would take most of the time."""
        return self.is_plain(name) and name not in self.view.architecture.expert_stacks

    def is_plain(self, name: str) -> bool:
        return name in self.view.group_of and not any(map(self.surgery.is_coded, self.view.group_of[name].stored))


class GateScaling(Step):
    """Where gates are a softmax over all experts and are not normalised again, taking some out raises all the others.

    Each layer's experts are scaled down by as much as the sum of a token's gates has grown.
    """

    name, title = "gates", "scaling the gates"

    def cost(self, forecast: Forecast) -> Cost:
        return forecast.judging(2 * _GATE_TOKENS, fast=True)

    def run(self, student: Student) -> Form:
        return student.form.with_parts(student.remembered("parts", partial(self._scaled, student)))

    def _scaled(self, student: Student) -> dict[str, Value]:
        form, model, teachers = student.form, student.model, student.fitted_to
        assert isinstance(form, Pruned)
        examples = (first_passages(one.split.training, _GATE_TOKENS // len(teachers)) for one in teachers)
        batches = teachers[0].batches([example for part in examples for example in part])
        ours, theirs, parts = _gate_sums(model, batches), _gate_sums(teachers[0].model, batches), {}
        for stack, total in ours.items():
            inflation = total / theirs[counterpart(model, teachers[0], stack)]
            matrix = model.weights.stacks[stack].matrices[1]
            if inflation >= _LEAST_INFLATION and form.is_plain(matrix):
                for name in {matrix, f"{matrix}_bias"} & model.view.tensors.keys():
                    dtype = model.view.tensors[name].spec.torch_dtype
                    experts = (rounded(one.float() / inflation, dtype, name) for one in model.weight(name))
                    parts[name] = form.stacked(name, [spill(student.work.scratch, one) for one in experts])
        return parts


def _gate_sums(model: RunningModel, batches: Sequence[Batch]) -> dict[str, float]:
    with model.fast():
        stops = model.walk(batches, before=model.weights.stacks)
        return {stop.name: float(torch.cat([call.inputs(2) for call in stop.calls]).sum()) for stop in stops}
