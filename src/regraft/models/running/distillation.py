"""Training low-rank corrections to a model's linear layers, towards what one or several teachers predicted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from regraft.engine import progress
from regraft.models.configs import quietly
from regraft.models.running.examples import Batch
from regraft.models.running.kl import cosines
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction

Corrections = Mapping[str, tuple[Tensor, Tensor]]
"""For each module, A [rank, inputs] and B [outputs, rank]. The module then adds x·Aᵀ·Bᵀ to its output."""

_KEPT_TOKENS = 256
_WARM_UP_STEPS = 4


@dataclass(frozen=True, eq=False)
class TeacherTarget:
    """What a teacher predicted for a batch, small enough to keep: the likeliest tokens, and the rest as one."""

    batch: Batch
    values: Tensor
    """Log-probabilities, or embeddings."""
    tokens: Tensor | None
    weight: float = 1.0
    """How much it counts beside the other targets of its step."""

    @classmethod
    def of(cls, prediction: Prediction, weight: float = 1.0) -> "TeacherTarget":
        rows = prediction.rows
        if prediction.is_embedding:
            return cls(prediction.batch, rows, None, weight)
        best, tokens = rows.topk(min(_KEPT_TOKENS, rows.shape[1]), sorted=False)
        return cls(prediction.batch, best - rows.logsumexp(-1, keepdim=True), tokens, weight)

    @classmethod
    def each(cls, prediction: Prediction) -> Iterator["TeacherTarget"]:
        """One target for each example, for steps that are smaller than the teacher's batches."""
        whole = cls.of(prediction)
        for index, example in enumerate(prediction.batch.examples):
            rows = prediction.owners == index
            yield cls(Batch((example,)), whole.values[rows], None if whole.tokens is None else whole.tokens[rows])

    def loss(self, prediction: Prediction) -> Tensor:
        """The mean KL divergence from the teacher over those outcomes, or for embeddings the mean of 1 − cosine."""
        if self.tokens is None:
            return (1 - cosines(self.values, prediction.rows)).mean()
        wanted = self.values.clamp(min=-100)
        # The outcomes of question answering are positions, and the teacher's batch may have had more, as padding.
        tokens = self.tokens.clamp(max=prediction.rows.shape[1] - 1)
        given = prediction.rows.log_softmax(-1).gather(1, tokens).clamp(min=-100)
        losses = (wanted.exp() * (wanted - given)).sum(-1)
        if self.tokens.shape[1] < prediction.rows.shape[1]:
            wanted_rest, given_rest = ((1 - side.exp().sum(-1)).clamp(min=1e-6) for side in (wanted, given))
            losses = losses + wanted_rest * (wanted_rest / given_rest).log()
        return losses.mean()


@torch.no_grad()
def mean_loss(student: RunningModel, corrections: Corrections, targets: Sequence[TeacherTarget]) -> float:
    """The weighted mean over the targets' predictions."""
    with student.hooked(_terms(corrections)):
        predictions = student.predict([target.batch for target in targets])
        losses = [float(target.loss(prediction)) for target, prediction in zip(targets, predictions, strict=True)]
    weights = [target.weight * len(target.values) for target in targets]
    return sum(loss * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights)


def distil(
    student: RunningModel,
    start: Corrections,
    steps: Sequence[Sequence[TeacherTarget]],
    held_out: Sequence[TeacherTarget],
    rate: Callable[[Tensor], float],
    *,
    checks: int = 1,
    to_beat: float | None = None,
    title: str = "Distilling",
) -> Corrections | None:
    """The corrections that did best on the held-out targets, or None if training never improved on `start`.

    The student must be whole, with `gradient_bytes` beside it, and is left as it was.

    Args:
        steps: The targets of each step of Adam, in order. For several epochs, list them several times.
        rate: Gives a starting factor's peak learning rate, which falls to zero over the steps.
        checks: How many times the held-out targets are scored, at even intervals and last at the end.
        to_beat: The `mean_loss` of `start`, if the caller has it.
    """
    trained = {name: (a.clone().requires_grad_(), b.clone().requires_grad_()) for name, (a, b) in sorted(start.items())}
    factors = [factor for pair in trained.values() for factor in pair]
    rates = [rate(factor.detach()) for factor in factors]
    optimizer = torch.optim.Adam([{"params": [factor]} for factor in factors], betas=(0.8, 0.99), fused=True)
    best, lowest = None, mean_loss(student, start, held_out) if to_beat is None else to_beat
    checked = {len(steps) * (check + 1) // checks for check in range(checks)}
    with progress.steps(title, len(steps)) as advance:
        for done, targets in enumerate(steps if lowest > 0 else ()):
            with student.hooked(_terms(trained)), torch.enable_grad(), quietly():
                for target in targets:
                    (target.weight * target.loss(student.forward(target.batch))).backward()
            # Every step gets an equal say, however badly its passages are predicted.
            nn.utils.clip_grad_norm_(factors, max_norm=1e-2)
            for group, peak in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = peak * min((done + 1) / _WARM_UP_STEPS, 1 - done / len(steps))
            optimizer.step()
            optimizer.zero_grad()
            if done + 1 in checked and (loss := mean_loss(student, trained, held_out)) < lowest:
                best = {name: (a.detach().clone(), b.detach().clone()) for name, (a, b) in trained.items()}
                lowest = loss
            advance(1)
    return best


def _terms(corrections: Corrections) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    return {name: partial(_corrected, *pair) for name, pair in corrections.items()}


def _corrected(a: Tensor, b: Tensor, inputs: Tensor, output: Tensor) -> Tensor:
    return output.add((inputs.float() @ a.T @ b.T).to(output.dtype))
