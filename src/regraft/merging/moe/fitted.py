"""Fitting each router on the states that really reach it, and the layers that the experts share on their texts.

A router is the ridge regression from those states to the expert whose text each token is in. The text passes through
the layers in order, so each router and each attention layer is fitted behind those that are fitted already.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.fitting.distill import Distillation
from regraft.fitting.fit import Student, fit
from regraft.fitting.forms import Dense, Form
from regraft.fitting.hessians import Rows
from regraft.fitting.layers import Layer
from regraft.fitting.regression import Missed, Regression, regress
from regraft.fitting.results import FitReport
from regraft.fitting.teachers import Teacher
from regraft.merging.moe.assembly import Mixture
from regraft.models.running.model import RunningModel
from regraft.models.view import own_view
from regraft.tensors.value import Value
from regraft.workspace import Workspace

# The regression gives scores from about 0 to 1. One of these factors makes logits of them.
_SHARPNESS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAST_ROUTED = 0.6


@dataclass(frozen=True)
class FittedMixture:
    mixture: Mixture
    report: FitReport
    routed: Sequence[float | None]
    """On each held-out text, how often a scored token's first choice is that text's expert."""


@dataclass(frozen=True, eq=False)
class _SharedLayers(Dense):
    """Each expert stays its parent's MLP, bit for bit."""

    mlps: Sequence[str]

    def may_change(self, name: str) -> bool:
        return not name.startswith(tuple(f"{mlp}." for mlp in self.mlps))


def fit_mixture(work: Workspace, mixture: Mixture, teachers: Sequence[Teacher], *, refits: bool) -> FittedMixture:
    """Fit the routers, and then if `refits` both routers and attention, which is distilled too."""
    routing = Routing(mixture, with_attention=False)
    steps = [routing, Routing(mixture, with_attention=True), Distillation()] if refits else [routing]
    start = _SharedLayers(own_view(work.runner, work.classes, mixture.checkpoint), tuple(mixture.mlps))
    fitted = fit(work, start, teachers, steps, keeps_skills=True)
    mixture = mixture.with_parameters(fitted.form.parts)
    if work.dry_run:
        return FittedMixture(mixture, fitted.report, [None] * len(teachers))
    with RunningModel(work.runner, work.classes, mixture.checkpoint).start() as model:
        routed = _routed(model, teachers, routing.routers)
    work.warnings += [
        f"The routers too seldom choose {teacher.model.label} on its own held-out text: for {share:.0%} of the tokens. "
        "Give the experts texts that differ more."
        for teacher, share in zip(teachers, routed, strict=True)
        if share < _LEAST_ROUTED
    ]
    return FittedMixture(mixture, fitted.report, routed)


class Routing(Regression):
    def __init__(self, mixture: Mixture, *, with_attention: bool) -> None:
        self.mixture, self.runs_teachers = mixture, with_attention
        self.routers = [f"{mlp}.gate" for mlp in mixture.mlps]
        self.name = "layers" if with_attention else "routers"
        self.title = "fitting attention and routers" if with_attention else "fitting the routers"

    def modules(self, form: Form, model: RunningModel, teachers: Sequence[Teacher]) -> list[str]:
        """The dense teachers have counterparts only for attention."""
        return [*self.routers, *(super().modules(form, model, teachers) if self.runs_teachers else ())]

    def solve(self, student: Student, layers: Sequence[Layer]) -> Mapping[str, Value]:
        name, form = layers[0].names[0], student.form
        assert isinstance(form, Dense)
        if name.removesuffix(".weight") not in self.routers:
            return super().solve(student, layers)
        router = self.mixture.decisive(name.removesuffix(".gate.weight"), fit_router(layers[0]))
        return {name: form.stored(name, router, student.work.scratch)}


def fit_router(layer: Layer) -> Tensor:
    """The router that sends each text's rows to the expert with that text's number."""
    (name,), weight = layer.names, layer.own(layer.names[0]).weight
    labels = torch.eye(len(weight), dtype=torch.float32, device=weight.device) - 1 / len(weight)

    def missed_by(_: str, sketch: Tensor | None) -> Missed:
        def missed(rows: Rows) -> tuple[Tensor, Tensor]:
            wanted = rows.scales * (labels if sketch is None else labels @ sketch.T)[rows.teacher]
            return wanted, torch.zeros_like(wanted)

        return missed

    if (router := regress(layer, missed_by)[0].get(name)) is None:
        return torch.zeros_like(weight)
    likelihoods = torch.zeros(len(_SHARPNESS))
    for tokens in layer.tokens(True):
        scores = tokens.inputs @ router.T
        for index, sharpness in enumerate(_SHARPNESS):
            likelihoods[index] += float((sharpness * scores).log_softmax(1)[:, tokens.teacher] @ tokens.weights)
    return _SHARPNESS[int(likelihoods.argmax())] * router


def _routed(model: RunningModel, teachers: Sequence[Teacher], routers: Sequence[str]) -> list[float]:
    experts = {saved.batch: expert for expert, teacher in enumerate(teachers) for saved in teacher.held_out}
    right, total = [0] * len(teachers), [0] * len(teachers)
    for stop in model.walk(list(experts), before=routers):
        for call in stop.calls:
            choices = (call.arguments[0] @ model.weight(f"{stop.name}.weight").float().T).argmax(-1).cpu()
            scored, expert = choices.view_as(call.batch.masks["input_ids"])[call.batch.scored], experts[call.batch]
            right[expert] += int((scored == expert).sum())
            total[expert] += len(scored)
    return [hits / count for hits, count in zip(right, total, strict=True)]
