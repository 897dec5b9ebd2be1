"""Refitting a model's linear layers one after another, in a single pass of the model beside its teachers.

Each layer is solved when all the text has reached it, and runs with its new weight, rounded as it will be saved. So
each layer also corrects the errors of those before it, and only one block of each model is in memory.
"""

import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regraft.engine import progress
from regraft.merging.fit.corrections import is_transposed, with_factors
from regraft.merging.fit.ridge import LayerRows, Regression, TeacherLayer, regression_bytes
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Call, Stop, Walk
from regraft.tensors.derived import rounded, spill
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

_VALIDATION_EVERY = 5
# The tokens that reach such an expert cannot be matched with those that reach the teacher's.
_SEPARATE_EXPERT = re.compile(r"\.experts\.(expert_)?\d+\.")


RouterFit = Callable[[str, list[LayerRows]], Mapping[str, Tensor]]
"""From a module's name and each text's inputs there, to new parameters."""


@dataclass(frozen=True, eq=False)
class TeacherPass:
    """A teacher, and the batches that it takes through the blocks beside the student."""

    model: RunningModel
    batches: list[Batch]
    importance: float

    @cached_property
    def repeats(self) -> Tensor | None:
        """How often each token's row occurs, counted at its first place and 0 at the others.

        In a causal model, examples that begin alike have equal rows there, as they do under one system prompt.
        """
        if self.model.kind != "causal":
            return None
        first_places: dict[tuple[int, int], int] = {}
        places: list[int] = []
        for example in (example for batch in self.batches for example in batch.examples):
            previous = -1
            for token in example.ids["input_ids"]:
                previous = first_places.setdefault((previous, token), len(places))
                places.append(previous)
        return torch.tensor(places).bincount(minlength=len(places))

    def gathered(self, calls: Sequence[Call], argument: int = 0) -> Tensor:
        """One argument's distinct rows."""
        rows = torch.cat([call.inputs(argument) for call in calls])
        if self.repeats is None or len(self.repeats) != len(rows):
            return rows
        return rows[(self.repeats > 0).to(rows.device)]

    def rows(self, calls: Sequence[Call]) -> LayerRows:
        passages, inputs = torch.cat([call.passages() for call in calls]), self.gathered(calls)
        counts = torch.ones(len(passages)) if self.repeats is None or len(inputs) == len(passages) else self.repeats
        is_validation = ((passages - passages.min()) % _VALIDATION_EVERY == 1) & (counts == 1)
        importance = counts.float() * (self.importance / len(passages))
        return LayerRows(inputs, is_validation[counts > 0].to(inputs.device), importance[counts > 0].to(inputs.device))


@dataclass(frozen=True)
class RankLimit:
    """Keeps each weight within this rank of the base's, so that the result is an adapter."""

    base: dict[str, Value]
    rank: int
    dtype: str
    """That of the factors."""
    whole: Collection[str]
    """The adapter stores these weights whole, as it does a classifier's head, so they may change freely."""


def linear_layers(model: RunningModel) -> list[str]:
    """Those that can be changed alone. The head is as large as many blocks, and is often the embedding too."""
    tied = {*model.view.ties, *model.view.ties.values()}
    return [
        name
        for name in model.linear_layers
        if name != model.head
        and model.architecture.modules[name].called
        and f"{name}.weight" in model.view.tensors.keys() - tied
    ]


def refittable(student: RunningModel, teachers: Sequence[RunningModel]) -> list[str]:
    """The linear layers, routers and stacks of experts that every teacher has too."""
    if any(teacher.blocks != student.blocks for teacher in teachers):
        return []
    modules, shapes = student.architecture.modules, student.architecture.shapes
    routers = [
        name
        for experts in student.fused_experts
        for name in modules
        if owner_of(name) == owner_of(experts)
        and shapes.get(f"{name}.weight") == (shapes[f"{experts}.down_proj"][0], student.widths[0])
    ]
    linear = [name for name in linear_layers(student) if not _SEPARATE_EXPERT.search(name)]
    return [
        name
        for name in dict.fromkeys([*linear, *routers, *student.fused_experts])
        for weight in [f"{name}.down_proj" if name in student.fused_experts else f"{name}.weight"]
        if all(
            weight in model.view.tensors and model.architecture.shapes[weight] == shapes[weight] for model in teachers
        )
    ]


def layers_bytes(student: RunningModel, modules: Sequence[str], tokens: int) -> int:
    """The memory that refitting takes beside the models' weights."""
    shapes, need = student.architecture.shapes, 0
    for name in modules:
        if name in student.fused_experts:
            stack = shapes[f"{name}.down_proj"]
            inputs = outputs = 2 * max(stack[1:])
            copies = 4 * 5 * stack[0] * stack[1] * stack[2]
        else:
            (outputs, inputs), copies = shapes[f"{name}.weight"][:: -1 if is_transposed(student, name) else 1], 0
        need = max(need, 4 * 2 * tokens * inputs + regression_bytes(tokens, inputs, outputs) + copies)
    return need + 2 * student.state_bytes(tokens, inside_blocks=True)


def refit_layers(
    student: RunningModel,
    teachers: Sequence[TeacherPass],
    modules: Sequence[str],
    scratch: Path,
    *,
    title: str,
    key: Hashable,
    limit: RankLimit | None = None,
    routers: Mapping[str, RouterFit] | None = None,
) -> tuple[dict[str, Value], list[Walk]]:
    """Give the student its new weights, and return them with the teachers' walks, which still have their predictions.

    `routers` are further modules, each with a function that fits it without the teachers' weights.
    """
    stops, batches = [*modules, *(routers or ())], [batch for teacher in teachers for batch in teacher.batches]
    walks = [teacher.model.walk(teacher.batches, before=stops) for teacher in teachers if modules]
    solver, fitted, seen = _Solver(student, teachers, scratch, limit, routers or {}), dict[str, Value](), set[str]()
    with progress.steps(title, len(stops)) as advance:
        for stop, *teacher_stops in zip(student.walk(batches, before=stops), *walks, strict=True):
            assert all(other.name == stop.name for other in teacher_stops), "the models run their layers in one order"
            solver.arrive(stop)
            if stop.name not in seen:  # A model such as ALBERT calls one layer many times.
                seen.add(stop.name)
                values = student.runner.remembered((key, stop.name), partial(solver.solve, stop, teacher_stops))
                student.replace(values)
                fitted |= values
                advance(1)
    return fitted, walks


@dataclass
class _Solver:
    student: RunningModel
    teachers: Sequence[TeacherPass]
    scratch: Path
    limit: RankLimit | None
    routers: Mapping[str, RouterFit]
    _shared: Regression | None = None
    """That of the previous stop, for as long as the stops have the same inputs."""

    def arrive(self, stop: Stop) -> None:
        if not stop.repeats_inputs:
            self._shared = None

    def solve(self, stop: Stop, teacher_stops: Sequence[Stop]) -> dict[str, Value]:
        calls = [[call for call in stop.calls if call.batch in teacher.batches] for teacher in self.teachers]
        if self._shared:
            texts = list(self._shared.texts)
        else:
            texts = [teacher.rows(part) for teacher, part in zip(self.teachers, calls, strict=True)]
        if fit_router := self.routers.get(stop.name):
            return {name: self._stored(name, weight) for name, weight in fit_router(stop.name, texts).items()}
        inputs = [teacher.gathered(other.calls) for teacher, other in zip(self.teachers, teacher_stops, strict=True)]
        if any(text.inputs.shape != other.shape for text, other in zip(texts, inputs, strict=True)):
            return {}
        if stop.name in self.student.fused_experts:
            return dict(self._experts(stop, calls, texts, inputs))
        regression = self._shared or Regression(texts)
        # Only the hidden states feed several layers. Wider inputs would take memory that the next stop needs.
        self._shared = regression if inputs[0].shape[1] <= self.student.widths[0] else None
        return self._linear(stop.name, regression, inputs)

    def _linear(self, module: str, regression: Regression, inputs: Sequence[Tensor]) -> dict[str, Value]:
        name, transposed = f"{module}.weight", is_transposed(self.student, module)

        def layer_of(model: RunningModel) -> tuple[Tensor, Tensor | None]:
            return model.weight(name).T if transposed else model.weight(name), _optional(model, f"{module}.bias")

        layers = [TeacherLayer(rows, *layer_of(one.model)) for one, rows in zip(self.teachers, inputs, strict=True)]
        if (refit := regression.refit(*layer_of(self.student), layers)) is None:
            return {}
        if self.limit is None or name in self.limit.whole:
            return {name: self._stored(name, refit.weight.T if transposed else refit.weight)}
        base = Reader(self.student.device).whole(self.limit.base[name]).float()
        a, b = regression.low_rank(refit.weight - (base.T if transposed else base), self.limit.rank)
        factors = a.to(getattr(torch, self.limit.dtype)), b.to(getattr(torch, self.limit.dtype))
        return {name: with_factors(self.student, module, self.limit.base[name], factors, self.scratch, "float32")}

    def _experts(
        self, stop: Stop, calls: Sequence[Sequence[Call]], rows: Sequence[LayerRows], inputs: Sequence[Tensor]
    ) -> Iterator[tuple[str, Value]]:
        """Each expert is refitted on the tokens that the student sends it, towards the teacher's expert there."""
        module: Any = stop.module
        choices = [
            (teacher.gathered(part, 1), teacher.gathered(part, 2))
            for teacher, part in zip(self.teachers, calls, strict=True)
        ]
        names = [f"{stop.name}.{'gate_up_proj' if module.has_gate else 'up_proj'}", f"{stop.name}.down_proj"]
        activate: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
        stacks = {name: self.student.weight(name).clone() for name in names}

        def layer_of(model: RunningModel, name: str, expert: int) -> tuple[Tensor, Tensor | None]:
            weight = (stacks[name] if model is self.student else model.weight(name))[expert]
            bias = _optional(model, f"{name}_bias")
            return weight.T if module.is_transposed else weight, None if bias is None else bias[expert]

        for expert in range(len(stacks[names[0]])):
            texts, theirs = [], []
            for text, other, (chosen, gates) in zip(rows, inputs, choices, strict=True):
                gate = (gates * (chosen == expert)).sum(1)
                sent = gate != 0
                texts.append(LayerRows(text.inputs[sent], text.is_validation[sent], (text.importance * gate**2)[sent]))
                theirs.append(other[sent])
            for name in names if any(map(len, theirs)) else ():
                weight, bias = layer_of(self.student, name, expert)
                layers = [
                    TeacherLayer(part, *layer_of(teacher.model, name, expert))
                    for teacher, part in zip(self.teachers, theirs, strict=True)
                ]
                if refit := Regression(texts).refit(weight, bias, layers):
                    weight.copy_(refit.weight)
                if name == names[0]:
                    project = torch.nn.functional.linear
                    theirs = [activate(project(layer.inputs, layer.weight, layer.bias)) for layer in layers]
                    texts = [
                        LayerRows(activate(project(text.inputs, weight, bias)), text.is_validation, text.importance)
                        for text in texts
                    ]
        return ((name, self._stored(name, stack)) for name, stack in stacks.items())

    def _stored(self, name: str, weight: Tensor) -> Value:
        return spill(self.scratch, rounded(weight.contiguous(), self.student.view.tensors[name].spec.torch_dtype, name))


def _optional(model: RunningModel, name: str) -> Tensor | None:
    return model.weight(name) if name in model.view.tensors else None
