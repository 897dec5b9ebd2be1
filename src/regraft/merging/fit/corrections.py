"""Distilling the teachers into low-rank corrections of the student's linear layers."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from regraft.adapters.adapted import Adapted, Form
from regraft.adapters.adapter import Factors
from regraft.models.modules import Layer
from regraft.models.running.distillation import TeacherTarget, distil
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction
from regraft.tensors.derived import spill
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

Pair = tuple[Tensor, Tensor]
"""A layer's A and B."""

PIECE_TOKENS = 128
_RANK = 8
_FEWEST_STEPS, _MOST_EPOCHS, _ENOUGH_TOKENS = 16, 2, 12_000
# At this divergence, a step moves a layer's output by about this share, and a factor that is not zero by that one.
_USUAL_DIVERGENCE, _OUTPUT_STEP, _FACTOR_STEP = 0.09, 1e-3, 0.04


def distilled_weights(
    student: RunningModel,
    weights: Mapping[str, Value],
    texts: Sequence[tuple[Sequence[TeacherTarget], float]],
    scratch: Path,
    *,
    divergence: float,
    trains_own_factors: bool,
    seed: int,
    title: str,
) -> dict[str, Value]:
    """Train on each text's targets, by its importance. The caller judges the result, as it will be saved.

    Args:
        weights: The present weight of each module that is to be trained.
        divergence: What is left of it. The learning rate shrinks with it.
        trains_own_factors: The weights are `Adapted`, and their factors are trained in place of new ones.
    """
    if trains_own_factors:
        adapted = {module: weight for module, weight in weights.items() if isinstance(weight, Adapted)}
        start = {module: _factors_of(weight, student.device) for module, weight in adapted.items()}
        frozen = {module: weight.base for module, weight in adapted.items()}
        student.replace({f"{module}.weight": weight for module, weight in frozen.items()})
    else:
        start, frozen = _zero_corrections(student, list(weights), seed), dict(weights)
    pace = min(math.sqrt(divergence / _USUAL_DIVERGENCE), 3)

    def rate(factor: Tensor) -> float:
        size = float(factor.square().mean().sqrt())
        return pace * (_FACTOR_STEP * size if size else _OUTPUT_STEP / _RANK)

    steps = _steps(texts, seed)
    # The check here only turns away a run that has diverged.
    trained = distil(student, start, steps, steps[0][:1], rate, to_beat=math.inf, title=title) or {}
    if trains_own_factors:
        dtype = next(iter(adapted.values())).factors.a.spec.torch_dtype
        trained = {module: (a.to(dtype), b.to(dtype)) for module, (a, b) in trained.items()}
    return {
        f"{module}.weight": with_factors(student, module, frozen[module], pair, scratch, weights[module].spec.dtype)
        for module, pair in trained.items()
    }


def with_factors(model: RunningModel, module: str, weight: Value, factors: Pair, scratch: Path, dtype: str) -> Adapted:
    """A module's weight plus B·A, added in fp32 and rounded once."""
    a, b = (spill(scratch, factor) for factor in factors)
    form = Form.TRANSPOSED if is_transposed(model, module) else Form.PLAIN
    return Adapted(weight.spec.as_dtype(dtype), f"{module}.weight", weight, Factors(a, b), form, 1.0, 1.0, False)


def is_transposed(model: RunningModel, module: str) -> bool:
    return model.architecture.modules[module].layer is Layer.CONV1D


def pieces_of(predictions: Iterable[Prediction]) -> Iterator[TeacherTarget]:
    """A teacher's predictions as small targets, so that each step of training can have some of every text."""
    for prediction in predictions:
        whole, examples = TeacherTarget.of(prediction), prediction.batch.examples
        size = max(round(PIECE_TOKENS / examples[0].tokens), 1)
        for first in range(0, len(examples), size):
            rows = ((first <= prediction.owners) & (prediction.owners < first + size)).to(whole.values.device)
            tokens = None if whole.tokens is None else whole.tokens[rows]
            yield TeacherTarget(Batch(examples[first : first + size]), whole.values[rows], tokens)


def _factors_of(weight: Adapted, device: str) -> Pair:
    reader = Reader(device)
    return reader.whole(weight.factors.a).float(), weight.scale * reader.whole(weight.factors.b).float()


def _zero_corrections(student: RunningModel, modules: Sequence[str], seed: int) -> dict[str, Pair]:
    """A is as large as the weight, so that one learning rate for B suits layers of any size and scale."""
    generator, corrections = torch.Generator().manual_seed(seed), {}
    for module in modules:
        weight = student.weight(f"{module}.weight")
        outputs, inputs = weight.T.shape if is_transposed(student, module) else weight.shape
        a = torch.randn(_RANK, inputs, dtype=torch.float32, generator=generator).to(weight.device)
        corrections[module] = a * weight.square().mean().sqrt(), weight.new_zeros(outputs, _RANK)
    return corrections


def _steps(texts: Sequence[tuple[Sequence[TeacherTarget], float]], seed: int) -> list[tuple[TeacherTarget, ...]]:
    """Each step has a piece of every text. Much text is seen once, and little text twice."""
    totals = [sum(target.batch.tokens for target in targets) for targets, _ in texts]
    step_tokens = sum(total / len(targets) for total, (targets, _) in zip(totals, texts, strict=True))
    budget = max(sum(totals), min(_MOST_EPOCHS * sum(totals), _ENOUGH_TOKENS))
    count, rng = max(round(budget / step_tokens), _FEWEST_STEPS), random.Random(seed)
    return list(islice(zip(*(_endless(*text, rng) for text in texts), strict=True), count))


def _endless(targets: Sequence[TeacherTarget], importance: float, rng: random.Random) -> Iterator[TeacherTarget]:
    """Each target is weighted so that all of a text's predictions count alike."""
    usual = sum(len(target.values) for target in targets) / len(targets)
    while True:
        for target in rng.sample(targets, len(targets)):
            yield TeacherTarget(target.batch, target.values, target.tokens, importance * len(target.values) / usual)
