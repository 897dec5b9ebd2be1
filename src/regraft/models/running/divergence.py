"""How far two models' predictions are apart, passage by passage."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.data.text import Passage
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.models.running.live import Example, LiveModel


@dataclass
class Score:
    """Sums over one passage."""

    passage: Passage
    nbytes: int
    predictions: int = 0
    kl: float = 0.0
    agreed: int = 0
    bits_a: float = 0.0
    bits_b: float = 0.0


@dataclass(frozen=True)
class Losses:
    """One model on some passages."""

    bits: list[float]
    expected: Tensor
    """For each token, its probability summed over all predictions."""
    seen: Tensor
    """How often it came."""


@torch.no_grad()
def losses(live: LiveModel, passages: list[Passage], title: str) -> Losses:
    bits: list[float] = []
    targets: list[int] = []
    expected = torch.zeros(1, dtype=torch.float32, device=live.model.device)
    with progress.steps(title, len(passages)) as advance:
        for passage in passages:
            bits.append(0.0)
            for example in live.examples(passage):
                log_probabilities = live.logits(example).log_softmax(-1)
                bits[-1] += _bits(log_probabilities, example)
                expected = expected + log_probabilities.exp_().sum(0)
                targets += example.targets or []
            advance(1)
    return Losses(bits, expected.cpu(), torch.tensor(targets, dtype=torch.int64).bincount(minlength=len(expected)))


def share_token_ids(a: LiveModel, b: LiveModel, passages: list[Passage]) -> bool:
    """Whether B can read A's ids. Tokens that only one of them has do no harm while the text has none."""
    first, second = a.tokenizer.get_vocab(), b.tokenizer.get_vocab()
    if not (first.items() <= second.items() or second.items() <= first.items()):
        return False
    known = set(second.values())
    examples = (example for passage in passages for example in a.examples(passage))
    return all(
        known.issuperset(ids) for example in examples for ids in (*example.inputs.values(), example.targets or [])
    )


def label_order(a: LiveModel, b: LiveModel) -> list[int] | None:
    """Where each of A's labels is in B, if B has them in another order."""
    first, second = ([name for _, name in sorted(live.model.config.id2label.items())] for live in (a, b))
    if len(first) != len(second):
        raise RegraftError(
            f"{a.label} has {len(first)} labels and {b.label} has {len(second)}, so they do not compare."
        )
    folded = [[name.casefold() for name in names] for names in (first, second)]
    if folded[0] != folded[1] and sorted(folded[0]) == sorted(folded[1]):
        return [folded[1].index(name) for name in folded[0]]
    return None


@torch.no_grad()
def score(
    a: LiveModel, b: LiveModel, passages: list[Passage], *, same_ids: bool, order: list[int] | None
) -> list[Score]:
    scores = []
    with progress.steps("Comparing predictions", len(passages)) as advance:
        for passage in passages:
            found, examples = Score(passage, a.scored_bytes(passage)), a.examples(passage)
            for example, other in zip(examples, examples if same_ids or a.writes else b.examples(passage), strict=True):
                first = _log_probabilities(a, example)
                found.bits_a += _bits(first, example)
                if same_ids or not a.writes:
                    second = _log_probabilities(b, other, order)
                    found.bits_b += _bits(second, other)
                    _add_divergence(found, first, second)
            if a.writes and not same_ids:
                found.bits_b = sum(_bits(_log_probabilities(b, own), own) for own in b.examples(passage))
            scores.append(found)
            advance(1)
    return scores


def _log_probabilities(live: LiveModel, example: Example, order: list[int] | None = None) -> Tensor:
    logits = live.logits(example)
    if logits.isnan().any() or logits.isposinf().any():
        raise RegraftError(f"{live.label} predicts NaN on this text, so it is broken.")
    if order:
        # A multi-label classifier has a row for each label.
        logits = logits[order] if live.kind == "classifier" and len(logits) > 1 else logits[:, order]
    return logits.log_softmax(-1)


def _bits(log_probabilities: Tensor, example: Example) -> float:
    if example.targets is None:
        return 0.0
    return -float(log_probabilities[range(len(example.targets)), example.targets].sum()) / math.log(2)


def _add_divergence(found: Score, first: Tensor, second: Tensor) -> None:
    if first.shape != second.shape:  # One has extra tokens or padding rows; compare them on what both can say.
        width = min(first.shape[1], second.shape[1])
        first, second = (side[:, :width].log_softmax(-1) for side in (first, second))
    found.predictions += len(first)
    found.kl += float((first.exp() * (first - second)).nan_to_num(0).sum(-1).clamp(min=0).sum())
    found.agreed += int(first.argmax(-1).eq(second.argmax(-1)).sum())
