"""Fitting each router on the states that really reach it, and the layers that the experts share on their texts.

A router is the ridge regression from those states to the expert whose text each token is in. The text passes through
the layers in order, so each router and each attention layer is fitted behind those that are fitted already.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.checks.skills import SkillScore
from regraft.merging.fit.layers import TeacherPass, layers_bytes, linear_layers, refit_layers
from regraft.merging.fit.report import evidence_of_loss
from regraft.merging.fit.ridge import LayerRows, Regression, TeacherLayer
from regraft.merging.fit.teachers import Teacher, mean_divergence, skill_scores, tokens_in
from regraft.merging.moe.assembly import IN_MLP, Mixture
from regraft.merging.moe.results import ExpertFit
from regraft.models.running.examples import batched
from regraft.models.running.model import RunningModel, open_running
from regraft.workspace import Workspace

# The regression gives scores from about 0 to 1. One of these factors makes logits of them.
_SHARPNESS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAST_ROUTED = 0.6


@dataclass(frozen=True)
class FittedMixture:
    mixture: Mixture
    fits: list[ExpertFit]
    has_refitted_attention: bool


def fit_mixture(
    work: Workspace, mixture: Mixture, teachers: Sequence[Teacher], *, refits: bool, key: Hashable
) -> FittedMixture:
    """Fit the routers, and then if `refits` both routers and attention. The second is kept if it is better."""
    tokens = sum(tokens_in(teacher.fitting) for teacher in teachers)
    student, *models = open_running(
        work.runner,
        work.classes,
        [mixture.checkpoint, *(teacher.checkpoint for teacher in teachers)],
        tokens=sum(tokens_in(teacher.held_out_examples) for teacher in teachers),
        beside=lambda models: layers_bytes(models[0], _attention(models[0]), tokens),
        whole=False,
    )
    passes = [
        TeacherPass(model, batched(teacher.fitting, pads=student.pads), 1.0)
        for model, teacher in zip(models, teachers, strict=True)
    ]
    routers = dict.fromkeys(mixture.mlps, lambda mlp, texts: {f"{mlp}.gate.weight": fit_router(texts)})
    steps: dict[str, list[str]] = {"Fitting the routers": []}
    if refits:
        steps["Fitting attention and routers"] = _attention(student)
    attempts = []
    for title, modules in steps.items():
        values, _ = refit_layers(student, passes, modules, work.scratch, title=title, key=(key, title), routers=routers)
        scores = skill_scores(student, [teacher.held_out for teacher in teachers])
        attempts.append((mean_divergence(teachers, scores), bool(modules), values, scores))
    _, is_refitted, values, scores = min(attempts, key=lambda attempt: attempt[:2])
    student.replace({**student.view.tensors, **values})
    fits = [
        ExpertFit(
            text=teacher.text.source,
            held_out=teacher.fitting[0].passage,
            routed=routed,
            kl=score.divergence,
            exact=score.exact,
            dense_exact=teacher.own.exact,
        )
        for teacher, score, routed in zip(teachers, scores, _routed(student, teachers, mixture.mlps), strict=True)
    ]
    for teacher, fit, score in zip(teachers, fits, scores, strict=True):
        work.warnings += _shortfalls(teacher, fit, score)
    for model in (student, *models):
        model.close()
    return FittedMixture(mixture.with_parameters(values), fits, is_refitted)


def fit_router(texts: Sequence[LayerRows]) -> Tensor:
    """Return the router that sends each text's rows to the expert with that text's number."""
    inputs = texts[0].inputs
    zeros = inputs.new_zeros(len(texts), inputs.shape[1])
    labels = torch.eye(len(texts), dtype=inputs.dtype, device=inputs.device) - 1 / len(texts)
    # Each text's target is a constant, which is what a layer with only a bias gives.
    targets = [TeacherLayer(text.inputs, zeros, label) for text, label in zip(texts, labels, strict=True)]
    if (refit := Regression(texts).refit(zeros, zeros[:, 0], targets)) is None:
        return zeros
    scores = [text.inputs @ refit.weight.T for text in texts]

    def log_likelihood(sharpness: float) -> float:
        rows = ((sharpness * part).log_softmax(1)[:, expert] for expert, part in enumerate(scores))
        return sum(float((row * text.importance).sum()) for row, text in zip(rows, texts, strict=True))

    return max(_SHARPNESS, key=log_likelihood) * refit.weight


def _shortfalls(teacher: Teacher, fit: ExpertFit, score: SkillScore) -> Iterator[str]:
    if fit.routed < _LEAST_ROUTED:
        yield (
            f"The routers too seldom choose {teacher.text.model} on its own held-out text: for {fit.routed:.0%} of "
            "the tokens. Give the experts texts that differ more."
        )
    if evidence := evidence_of_loss(teacher, score, others=(), is_embedding=False):
        yield f"The mixture has lost the skill of {teacher.text.model}: {evidence}. Give it more text."


def _attention(model: RunningModel) -> list[str]:
    return [name for name in linear_layers(model) if not IN_MLP.fullmatch(name)]


def _routed(student: RunningModel, teachers: Sequence[Teacher], mlps: Sequence[str]) -> list[float]:
    """Measure, on each held-out text, how often a scored token's first choice is that text's expert."""
    experts = {saved.batch: expert for expert, teacher in enumerate(teachers) for saved in teacher.held_out}
    right, total = [0] * len(teachers), [0] * len(teachers)
    for stop in student.walk(list(experts), before=mlps):
        for call in stop.calls:
            choices = (call.arguments[0] @ student.weight(f"{stop.name}.gate.weight").T).argmax(-1).cpu()
            scored, expert = choices[call.batch.scored], experts[call.batch]
            right[expert] += int((scored == expert).sum())
            total[expert] += len(scored)
    return [hits / count for hits, count in zip(right, total, strict=True)]
