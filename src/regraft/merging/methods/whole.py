"""How a formula that sees one piece of a tensor learns about all of it.

The formula asks, as in `whole.total(x.sum())`. While the answer is unknown, asking stops the formula; it is then run on
every piece up to that question, and the pieces' parts are put together. With all its answers known, it runs to the end
on any piece alone. So it is written as if it had the whole tensor, and never holds more than a piece.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.merging.kernels.top_k import Threshold

Floats = NDArray[np.float64]
Each = Sequence[float]
"""A parameter with one value for each model. A default of one value stands for all."""
Solver = Callable[[Callable[[range], Any], list[range]], Hashable]


@dataclass
class _Unanswered(Exception):
    part: Any
    solve: Solver


class Whole:
    def __init__(self, size: int, piece: range, seed: int, answers: Sequence[Hashable]) -> None:
        self.size = size
        self._piece, self._seed, self._answers = piece, seed, iter(answers)

    def total(self, parts: Callable[[], Sequence[Tensor]]) -> Floats:
        """Sum each part over the pieces. The parts have one shape."""

        def add_up(part_of: Callable[[range], Floats], pieces: list[range]) -> Hashable:
            total = np.asarray(sum(map(part_of, pieces)))
            return total.shape, total.tobytes()

        shape, data = self._ask(lambda: np.array([part.cpu().double().numpy() for part in parts()]), add_up)
        return np.frombuffer(data).reshape(shape)

    def gram(self, tensors: Sequence[Tensor]) -> Floats:
        """Return every inner product."""
        return self.total(lambda: [(a * b).sum() for a in tensors for b in tensors]).reshape(len(tensors), -1)

    def thresholds(self, scores: Sequence[Tensor], counts: Sequence[Sequence[int]]) -> Sequence[Sequence[Threshold]]:
        """For each tensor of scores and each of its counts, find where that many of the largest end."""
        from regraft.merging.kernels.top_k import find_thresholds

        thresholds: Sequence[Sequence[Threshold]] = self._ask(
            lambda: [series.float().cpu().reshape(-1).contiguous().numpy() for series in scores],
            lambda part_of, pieces: find_thresholds(part_of, pieces, counts),
        )
        return thresholds

    def within(self, scores: Tensor, threshold: Threshold) -> Tensor:
        """Say which scores are among the largest, down to the threshold."""
        scores = scores.float()
        tied = (scores == threshold.score).reshape(-1)
        tied[max(threshold.position - self._piece.start, 0) :] = False
        return (scores > threshold.score) | tied.view(scores.shape)

    def uniform(self, model: int, like: Tensor) -> Tensor:
        """Draw numbers from 0 to 1 that depend only on the seed, the tensor, the model and the position."""
        from regraft.merging.kernels.masks import stream_of, uniform

        numbers = np.empty(len(self._piece), np.float32)
        uniform(numbers, self._piece.start, stream_of(self._seed, model))
        return like.new_tensor(numbers).view(like.shape)

    def _ask(self, part: Callable[[], Any], solve: Solver) -> Any:
        for answer in self._answers:
            return answer
        raise _Unanswered(part(), solve)


def answers_for(run: Callable[[range, Sequence[Hashable]], object], pieces: list[range]) -> tuple[Hashable, ...]:
    """Answer everything that a formula asks. `run` runs it on a piece, with the answers so far."""
    answers: list[Hashable] = []

    def question(piece: range) -> tuple[Any, Solver] | None:
        try:
            run(piece, answers)
        except _Unanswered as asked:
            return asked.part, asked.solve
        return None

    def part_of(piece: range) -> Any:
        asked = first if piece == pieces[0] else question(piece)
        if asked is None:
            raise RuntimeError("A formula must ask the same questions of every piece")
        return asked[0]

    while first := question(pieces[0]):
        answers.append(first[1](part_of, pieces))
    return tuple(answers)
