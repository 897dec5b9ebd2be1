"""How far one model's predictions are from another's, passage by passage."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from regraft.errors import RegraftError
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction
from regraft.tensors.derived import spill
from regraft.tensors.value import Ref, as_tensor

_CHUNK_ELEMENTS = 1 << 20


class NotFiniteError(RegraftError):
    """A model predicts NaN or infinity."""


class Scores:
    """One model's sums for each passage."""

    def __init__(self, label: str, passages: int, *, with_stops: bool = True) -> None:
        """Without `with_stops`, the token that ends an answer counts only towards reproducing the answer."""
        self.label, self.with_stops = label, with_stops
        self.predictions, self.agreed, self.bits, self.misses = np.zeros((4, passages))
        self.divergence = np.zeros(passages)
        """KL(reference ‖ model) in nats, or for embeddings 1 − cosine."""
        self.has_answer = np.zeros(passages, bool)

    @property
    def mean_divergence(self) -> float:
        return float(self.divergence.sum() / max(self.predictions.sum(), 1))

    @property
    def is_exact(self) -> NDArray[np.bool_]:
        """For each passage that has an answer, whether greedy decoding gives its tokens and then stops."""
        exact: NDArray[np.bool_] = self.misses[self.has_answer] == 0
        return exact

    @property
    def exact_share(self) -> float | None:
        return float(self.is_exact.mean()) if self.has_answer.any() else None

    def add(self, prediction: Prediction, reference: Prediction | None = None) -> None:
        """Score a batch against its own tokens, and against the reference's prediction for it if there is one."""
        batch = prediction.batch
        passages = np.array([example.passage for example in batch.examples])[prediction.owners.numpy()]
        targets = batch.targets
        counts = np.ones(len(passages)) if self.with_stops or targets is None else 1.0 - batch.is_stop.numpy()
        np.add.at(self.predictions, passages, counts)
        self.has_answer[[example.passage for example in batch.examples if example.is_answer]] = True
        step = max(_CHUNK_ELEMENTS // prediction.rows.shape[1], 1)
        for first in range(0, len(passages), step):
            part = slice(first, first + step)
            rows, wanted = prediction.rows[part], reference.rows[part] if reference else None
            if not rows.amax(1).isfinite().all():
                raise NotFiniteError(f"{self.label} predicts NaN on this text, so it is broken.")
            if not prediction.is_embedding:
                rows = rows.log_softmax(-1)
            best = rows.max(-1).indices
            if targets is not None:
                tokens = targets[part].to(rows.device)
                bits = rows.gather(1, tokens[:, None])[:, 0] / -math.log(2)
                np.add.at(self.bits, passages[part], _array(bits) * counts[part])
                np.add.at(self.misses, passages[part], _array(best != tokens))
            if wanted is not None:
                distances = 1 - cosines(wanted, rows) if prediction.is_embedding else _kl(wanted, rows)
                np.add.at(self.divergence, passages[part], _array(distances.clamp(min=0)) * counts[part])
                np.add.at(self.agreed, passages[part], _array(wanted.max(-1).indices == best) * counts[part])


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
        rows = as_tensor(self.rows.read_bytes(range(self.rows.spec.numel)), self.rows).view(self.rows.spec.shape)
        return Prediction(self.batch, rows.to(device), self.owners, self.is_embedding)


def save_predictions(predictions: Iterable[Prediction], scratch: Path) -> list[SavedPrediction]:
    """They take 4 bytes for each prediction and token of the vocabulary, so they suit held-out text."""
    return [SavedPrediction.of(prediction, scratch) for prediction in predictions]


def score(
    model: RunningModel,
    reference: Sequence[SavedPrediction],
    predictions: Iterator[Prediction] | None = None,
    title: str | None = None,
) -> Scores:
    """A model against saved predictions, on their batches. `predictions` are the model's, if a walk has made them."""
    batches = [saved.batch for saved in reference]
    scores = Scores(model.label, 1 + max(example.passage for batch in batches for example in batch.examples))
    for saved, prediction in zip(reference, predictions or model.predict(batches, title), strict=True):
        scores.add(prediction, saved.read(model.device))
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
