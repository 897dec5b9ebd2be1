"""How far one model's predictions are from another's, passage by passage."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from regraft.errors import RegraftError
from regraft.fitting.results import TextScore
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction
from regraft.results import Estimate
from regraft.tensors.derived import spill
from regraft.tensors.loading import read_back
from regraft.tensors.value import Ref

_CHUNK_ELEMENTS = 1 << 18
_RESAMPLES = 2000
_NORMAL_95 = 1.96


class NotFiniteError(RegraftError):
    """A model predicts NaN or infinity."""


class Scores:
    """One model's sums for each passage."""

    def __init__(self, label: str, passages: int) -> None:
        self.label = label
        self.predictions, self.agreed, self.misses = np.zeros((3, passages))
        self.bits = np.zeros(passages)
        """Without the token that ends an answer, which has no bytes."""
        self.divergence = np.zeros(passages)
        """KL(reference ‖ model) in nats, or for embeddings 1 − cosine."""
        self.has_answer = np.zeros(passages, bool)
        self._distances: list[NDArray[np.float64]] = []
        self._owners: list[NDArray[np.int64]] = []

    def only(self, passages: Sequence[int]) -> "Scores":
        part = Scores(self.label, len(passages))
        for name in ("predictions", "agreed", "misses", "bits", "divergence", "has_answer"):
            setattr(part, name, getattr(self, name)[passages])
        part._distances = [np.concatenate(self._distances)[np.isin(np.concatenate(self._owners), passages)]]
        return part

    @property
    def p99(self) -> float:
        return float(np.quantile(np.concatenate(self._distances), 0.99))

    @property
    def mean_divergence(self) -> float:
        return float(self.divergence.sum() / max(self.predictions.sum(), 1))

    @property
    def is_exact(self) -> NDArray[np.bool_]:
        """For each passage that has an answer, whether greedy decoding gives its tokens and then stops."""
        exact: NDArray[np.bool_] = self.misses[self.has_answer] == 0
        return exact

    def add(self, prediction: Prediction, reference: Prediction | None = None) -> None:
        """Score a batch against its own tokens, and against the reference's prediction for it if there is one."""
        batch = prediction.batch
        passages = np.array([example.passage for example in batch.examples])[prediction.owners.numpy()]
        np.add.at(self.predictions, passages, 1)
        self.has_answer[[example.passage for example in batch.examples if example.is_answer]] = True
        is_generated = torch.tensor([example.is_generated for example in batch.examples])[prediction.owners]
        step = max(_CHUNK_ELEMENTS // prediction.rows.shape[1], 1)
        for first in range(0, len(passages), step):
            part = slice(first, first + step)
            rows, wanted = prediction.rows[part], reference.rows[part] if reference else None
            if not rows.amax(1).isfinite().all():
                raise NotFiniteError(f"{self.label} predicts NaN on this text, so it is broken.")
            if not prediction.is_embedding:
                rows = rows.log_softmax(-1)
            best, theirs = rows.max(-1).indices.cpu(), None if wanted is None else wanted.max(-1).indices.cpu()
            if batch.targets is not None:
                tokens = batch.targets[part]
                bits = rows.gather(1, tokens[:, None].to(rows.device))[:, 0].cpu() / -math.log(2)
                np.add.at(self.bits, passages[part], _array(bits.masked_fill(batch.is_stop[part], 0)))
                # An answer may have been generated in bf16. What its author would say in fp32 is what counts.
                right = tokens if theirs is None else torch.where(is_generated[part], theirs, tokens)
                np.add.at(self.misses, passages[part], _array(best != right))
            if wanted is not None and theirs is not None:
                distances = 1 - cosines(wanted, rows) if prediction.is_embedding else _kl(wanted, rows)
                self._distances.append(_array(distances.clamp(min=0)))
                self._owners.append(passages[part])
                np.add.at(self.divergence, passages[part], self._distances[-1])
                np.add.at(self.agreed, passages[part], _array(theirs == best))

    def summary(self, seed: int, *, is_embedding: bool, is_by_label: bool) -> TextScore:
        """With `is_by_label`, a passage is exact if all its labels are the reference's."""
        divergence = ratio(self.divergence, self.predictions, seed)
        hits = (self.agreed == self.predictions)[self.predictions > 0] if is_by_label else self.is_exact
        exact = share(hits) if len(hits) else None
        return TextScore(
            divergence=divergence.value,
            interval=(divergence.low, divergence.high),
            p99=self.p99,
            top1_agreement=None if is_embedding else self.agreed.sum() / max(self.predictions.sum(), 1),
            exact=exact.value if exact else None,
            exact_interval=(exact.low, exact.high) if exact else None,
        )


def ratio(sums: ArrayLike, counts: ArrayLike, seed: int) -> Estimate:
    """Σ sums / Σ counts, with a bootstrap interval. It resamples whole passages, whose tokens go together."""
    top, bottom, rng = np.array(sums, float), np.array(counts, float), np.random.default_rng(abs(seed))
    draws = (rng.integers(len(top), size=(_RESAMPLES // 20, len(top))) for _ in range(20))
    ratios = [top[draw].sum(1) / bottom[draw].sum(1).clip(min=1) for draw in draws]
    low, high = np.quantile(ratios, [0.025, 0.975])
    return Estimate(value=top.sum() / max(bottom.sum(), 1), low=low, high=high)


def share(hits: NDArray[np.bool_]) -> Estimate:
    """With Wilson's interval, which unlike a bootstrap's is not a point when all of a few passages are hits."""
    value, spread = float(hits.mean()), _NORMAL_95**2 / len(hits)
    middle, reach = value + spread / 2, math.sqrt(spread * (value * (1 - value) + spread / 4))
    return Estimate(
        value=value, low=max((middle - reach) / (1 + spread), 0), high=min((middle + reach) / (1 + spread), 1)
    )


@dataclass(frozen=True, eq=False)
class SavedPrediction:
    """A prediction that waits on disk, whole and exact, so that the model which made it can be closed."""

    batch: Batch
    rows: Ref
    owners: Tensor
    is_embedding: bool

    @classmethod
    def of(cls, prediction: Prediction, scratch: Path) -> "SavedPrediction":
        return cls(prediction.batch, spill(scratch, prediction.rows), prediction.owners, prediction.is_embedding)

    def read(self, device: str) -> Prediction:
        return Prediction(self.batch, read_back(self.rows).to(device), self.owners, self.is_embedding)


def save_predictions(predictions: Iterable[Prediction], scratch: Path) -> list[SavedPrediction]:
    """They take 4 bytes for each prediction and token of the vocabulary, so they suit held-out text."""
    return [SavedPrediction.of(prediction, scratch) for prediction in predictions]


def scores_on(model: RunningModel, references: Sequence[Sequence[SavedPrediction]]) -> list[Scores]:
    """A model against the saved predictions of several texts, in one pass, so that a streamed one is read once."""
    scores = [
        Scores(model.label, 1 + max(example.passage for saved in reference for example in saved.batch.examples))
        for reference in references
    ]
    wanted = [(sums, saved) for sums, reference in zip(scores, references, strict=True) for saved in reference]
    predictions = model.predict([saved.batch for _, saved in wanted], "Measuring")
    for (sums, saved), prediction in zip(wanted, predictions, strict=True):
        sums.add(prediction, saved.read(model.device))
    return scores


def cosines(first: Tensor, second: Tensor) -> Tensor:
    return functional.cosine_similarity(first, second, dim=-1, eps=1e-20)


def _kl(logits: Tensor, log_probabilities: Tensor) -> Tensor:
    # Where one model has extra tokens or padding rows, they are compared on what both can say.
    width = min(logits.shape[1], log_probabilities.shape[1])
    if width < log_probabilities.shape[1]:
        log_probabilities = log_probabilities[:, :width].log_softmax(-1)
    wanted = logits[:, :width].log_softmax(-1)
    return (wanted - log_probabilities).mul_(wanted.exp_()).nan_to_num_(0).sum(-1)


def _array(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.cpu().double().numpy()
