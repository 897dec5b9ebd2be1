"""Distillation: gradient steps on whatever a form lays open, towards what the teachers predicted."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft.engine import progress
from regraft.fitting.cost import KEPT_BY_ALLOCATOR, Cost, Forecast
from regraft.fitting.fit import Step, Student
from regraft.fitting.forms import RANK, Continuous, Form, Trainable
from regraft.fitting.kl import cosines
from regraft.fitting.teachers import Target, Teacher
from regraft.models.running.examples import Batch, tokens_in
from regraft.models.running.memory import Footprint, held
from regraft.models.running.model import RunningModel
from regraft.tensors.value import Value

_FEWEST_STEPS, _MOST_EPOCHS, _ENOUGH_TOKENS = 16, 2, 12_000
_WARM_UP_STEPS = 4
_USUAL_DIVERGENCE = 0.09
_MOST_KEPT_ACTIVATIONS = 1_200_000_000
_COPIES = 4  # A trained tensor, its gradient, and Adam's two averages.

_Piece = tuple[Sequence[Target], float]
"""Some examples of one text, and how much their mean loss counts."""


class Distillation(Step):
    name, title = "full", "distilling"
    needs_targets = True
    piece_tokens = 128
    """Of each text in a step."""

    def cost(self, forecast: Forecast) -> Cost:
        model, footprint = forecast.model, Footprint(forecast.model)
        tokens, longest = self.budget(forecast.fitting_tokens), max(one.amount.longest for one in forecast.teachers)
        sides = sum(
            sum(model.architecture.shapes[f"{name}.weight"]) for name in model.linear_layers if name != model.head
        )
        least, most = (footprint.backward(max(longest, self.piece_tokens), recomputes=one) for one in (True, False))
        memory = model.weights.block_bytes + least + 4 * _COPIES * RANK * sides + _unreturned(model)
        prefers = footprint.further_weights + max(min(most, _MOST_KEPT_ACTIVATIONS) - least, 0)
        seconds = forecast.passes(3.5 * tokens, fast=True, reads=2)
        return Cost(seconds, memory, forecast.model_bytes, prefers)

    def run(self, student: Student) -> Form:
        return student.form.with_parts(student.remembered("parts", partial(self._trained, student)))

    def opened(self, student: Student) -> Trainable:
        assert isinstance(student.form, Continuous)
        return student.form.trainable(student.model, student.work.seed, student.work.scratch)

    def _trained(self, student: Student) -> dict[str, Value]:
        model, work = student.model, student.work
        if not (trainable := self.opened(student)).rates:
            return {}
        with progress.hidden():
            steps = self._steps(student.fitted_to, work.seed, pads=model.pads)
        model.replace(trainable.frozen)
        longest = max(len(targets) * targets[0].example.tokens for step in steps for targets, _ in step)
        # What is left to gain sets the pace, as the noise of large steps would undo a close fit.
        pace = min(math.sqrt(student.divergence / _USUAL_DIVERGENCE), 3)
        least, most = (Footprint(model).backward(longest, recomputes=one) for one in (True, False))
        spare = _unreturned(model)
        with held(model, least + spare, work.scratch) as is_whole, model.fast(student.tolerates_bf16):
            keeps_all = is_whole and most <= _MOST_KEPT_ACTIVATIONS and work.runner.has_memory(most + spare)
            with model.with_gradients(recomputes=not keeps_all):
                is_sound = train(model, trainable, steps, pace)
        return trainable.parts() if is_sound else {}

    def budget(self, tokens: int) -> int:
        """Much text is seen once, and little text more often."""
        return max(tokens, min(_MOST_EPOCHS * tokens, _ENOUGH_TOKENS))

    def _steps(self, teachers: Sequence[Teacher], seed: int, *, pads: bool) -> list[tuple[_Piece, ...]]:
        """Each step has a piece of every text."""
        texts = [list(_pieces(teacher.targets(), self.piece_tokens, pads=pads)) for teacher in teachers]
        totals = [tokens_in(teacher.split.fitting) for teacher in teachers]
        step_tokens = sum(total / len(pieces) for total, pieces in zip(totals, texts, strict=True))
        count, rng = max(round(self.budget(sum(totals)) / step_tokens), _FEWEST_STEPS), random.Random(seed)
        endless = (_endless(pieces, teacher.importance, rng) for pieces, teacher in zip(texts, teachers, strict=True))
        return list(islice(zip(*endless, strict=True), count))


def _unreturned(model: RunningModel) -> int:
    """Even under a cap, the allocator cannot hand back the gaps between the tensors that a backward pass keeps."""
    return KEPT_BY_ALLOCATOR * model.runner.budget.is_given


def train(model: RunningModel, trainable: Trainable, steps: Sequence[Sequence[_Piece]], pace: float) -> bool:
    """Adam, at a rate that falls to zero over the steps. Returns whether all stayed finite."""
    tensors = [tensor.requires_grad_() for tensor, _ in trainable.rates]
    optimizer = torch.optim.Adam([{"params": [tensor]} for tensor in tensors], betas=(0.8, 0.99), fused=True)
    terms = {module: partial(_corrected, *pair) for module, pair in trainable.factors.items()}
    model.weights.pin(trainable.vectors)
    model.weights.gains = trainable.gains
    try:
        with model.hooked(terms), progress.steps("Distilling", len(steps)) as advance:
            for done, pieces in enumerate(steps):
                for targets, weight in pieces:
                    # The logits get no name, so that they are freed before their gradients come.
                    missed = loss(model.forward(Batch(tuple(target.example for target in targets))).rows, targets)
                    if missed.requires_grad:
                        (weight * missed).backward()
                # Every step gets an equal say, however badly its passages are predicted.
                if not nn.utils.clip_grad_norm_(tensors, max_norm=1e-2).isfinite():
                    return False
                for group, (_, rate) in zip(optimizer.param_groups, trainable.rates, strict=True):
                    group["lr"] = pace * rate * min((done + 1) / _WARM_UP_STEPS, 1 - done / len(steps))
                optimizer.step()
                optimizer.zero_grad()
                advance(1)
    finally:
        model.weights.pin({})
        model.weights.gains = {}
        for tensor in tensors:
            tensor.requires_grad_(False)
    return True


def loss(predicted: Tensor, targets: Sequence[Target]) -> Tensor:
    """The mean KL divergence over the teacher's likeliest tokens and the rest as one, or the mean of 1 − cosine."""
    values, kept = zip(*(target.read() for target in targets), strict=True)
    if kept[0] is None:
        return (1 - cosines(torch.cat(values).to(predicted.device), predicted)).mean()
    # The outcomes of question answering are positions, of which the teacher's batches may have had more or fewer.
    width = max(part.shape[1] for part in values)
    wanted = torch.cat([functional.pad(part, (0, width - part.shape[1]), value=-100) for part in values]).clamp(
        min=-100
    )
    tokens = torch.cat([functional.pad(part, (0, width - part.shape[1])) for part in kept])
    wanted, tokens = wanted.to(predicted.device), tokens.to(predicted.device).clamp(max=predicted.shape[1] - 1)
    given = predicted.log_softmax(-1).gather(1, tokens).clamp(min=-100)
    losses = (wanted.exp() * (wanted - given)).sum(-1)
    if width < predicted.shape[1]:
        wanted_rest, given_rest = ((1 - side.exp().sum(-1)).clamp(min=1e-6) for side in (wanted, given))
        losses = losses + wanted_rest * (wanted_rest / given_rest).log()
    return losses.mean()


def _pieces(targets: Sequence[Target], tokens: int, *, pads: bool) -> Iterator[Sequence[Target]]:
    waiting = sorted(targets, key=lambda target: -target.example.tokens)
    while waiting:
        count = max(round(tokens / waiting[0].example.tokens), 1) if pads else 1
        yield waiting[:count]
        del waiting[:count]


def _endless(pieces: Sequence[Sequence[Target]], importance: float, rng: random.Random) -> Iterator[_Piece]:
    """Each piece is weighted so that all of a text's predictions count alike."""
    usual = sum(target.rows for piece in pieces for target in piece) / len(pieces)
    while True:
        for piece in rng.sample(pieces, len(pieces)):
            yield piece, importance * sum(target.rows for target in piece) / usual


def _corrected(a: Tensor, b: Tensor, inputs: Tensor, output: Tensor) -> Tensor:
    return torch.addmm(output.flatten(0, -2), inputs.flatten(0, -2) @ a.T, b.T).view_as(output)
