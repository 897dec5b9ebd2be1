"""A difference's leading singular vectors, and how many of them stand above rounding noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from regraft.delta.difference import Difference, Noise

MAX_RANK = 256
"""The highest rank that is searched for."""
FIRST_RANK = 16
SPARE = 8

_EDGE_MARGIN = 1.1
# Our own fp32 products, and those of the merge, are not exact either.
_ARITHMETIC_NOISE = 1e-6
# Iterating stops when what is left to gain is this share of the squared error: 0.15% of the error itself.
_TOLERANCE = 0.003
_MOST_ITERATIONS = 12
_RELIABLE_SHARE = 1e-3


@dataclass(frozen=True)
class Spectrum:
    values: tuple[float, ...]
    edge: float
    rank: int | None
    """How many singular values stand above the noise; None if that is more than MAX_RANK."""
    is_low: bool
    """Whether a LoRA of that rank explains the change."""
    is_sharp: bool
    """Whether the values drop to the noise at once. If they fade into it, the true rank may be higher."""


class Operator(Protocol):
    """A matrix that is known by its products."""

    rows: int
    columns: int
    energy: float
    seed: int
    device: str

    def times(self, right: Tensor) -> Tensor: ...

    def transposed_times(self, left: Tensor) -> Tensor: ...


class Sketch:
    """Randomised subspace iteration (Halko, Martinsson and Tropp, 2011), for up to `rank` singular triples."""

    def __init__(self, difference: Operator, rank: int) -> None:
        self.difference = difference
        self.side = min(difference.rows, difference.columns)
        self.width = min(rank + SPARE, self.side)
        # Drawn on the CPU, so that every device starts from the same numbers.
        generator = torch.Generator().manual_seed(difference.seed)
        start = torch.randn(self.width, difference.columns, generator=generator, dtype=torch.float32)
        self._left, _ = _orthonormal(difference.times(start.to(difference.device)))
        self._iterations = 0
        self._iterate()

    def covers(self, rank: int) -> bool:
        return self.width == self.side or rank + SPARE <= self.width

    def converge(self, rank: int) -> None:
        """Iterate until the first `rank` triples are as good as a full SVD's."""
        while 0 < rank < self.width < self.side and self._iterations < _MOST_ITERATIONS:
            captured = float(self._values[:rank].square().sum())
            gain = captured - float(torch.linalg.svdvals(self._earlier)[:rank].square().sum())
            error = max(self.difference.energy - captured, _ARITHMETIC_NOISE * self.difference.energy)
            # Each step shrinks what is left by about the squared gap, so the last gain predicts all later ones.
            gap = (self.values[rank] / self.values[rank - 1]) ** 2 if self.values[rank - 1] else 0
            if gain * min(gap / max(1 - gap, 1e-9), 4) <= _TOLERANCE * error:
                return
            self._iterate()

    def factors(self, rank: int) -> tuple[Tensor, Tensor]:
        """`left @ right` is the best approximation of this rank. Each side takes the root of the singular values."""
        root = self._values[:rank].sqrt()
        to_left = (self._u[:, :rank] * root).float().to(self._left.device)
        to_right = (root.unsqueeze(1) * self._vh[:rank]).float().to(self._left.device)
        return self._left.T @ to_left, to_right @ self._right

    def left_vectors(self, rank: int) -> Tensor:
        """As rows."""
        return torch.mm(self._u[:, :rank].T.float().to(self._left.device), self._left)

    def residual(self, difference: Difference, left: Tensor, right: Tensor) -> float:
        """The squared norm of what these factors, from `factors` and perhaps rounded since, leave of the change."""
        energy = difference.energy
        # Unrounded factors are a projection, so Pythagoras gives it, unless the subtraction would lose its digits.
        left_over = energy - sum(value**2 for value in self.values[: len(right)])
        if left.dtype == torch.float32 and left_over > _RELIABLE_SHARE * energy:
            return left_over
        return difference.residual(left.float(), right.float())

    def _iterate(self) -> None:
        self._right, self._earlier = _orthonormal(self.difference.transposed_times(self._left))
        self._left, core = _orthonormal(self.difference.times(self._right))
        self._u, self._values, self._vh = torch.linalg.svd(core)
        self.values: list[float] = self._values.tolist()
        self._iterations += 1


def analyse(difference: Difference, first_rank: int = FIRST_RANK) -> tuple[Spectrum, Sketch]:
    """Find the rank, widening the sketch only while the change could still turn out to be of low rank."""
    energy, noise = difference.energy, difference.noise
    sketch = Sketch(difference, first_rank)
    rank = _settled_rank(difference, sketch)
    while rank is None and sketch.width < MAX_RANK + SPARE and (least := _least_rank(difference, sketch)) <= MAX_RANK:
        sketch = Sketch(difference, min(max(least, 2 * sketch.width), MAX_RANK))
        rank = _settled_rank(difference, sketch)
    values = [*sketch.values, 0.0]
    is_low = bool(rank and 2 * rank <= sketch.side and 3 * sum(value**2 for value in values[:rank]) >= energy)
    is_sharp = bool(rank and values[rank - 1] >= 2 * values[rank])
    return Spectrum(tuple(sketch.values), _edge(energy, noise), rank, is_low, is_sharp), sketch


def count_above_noise(values: Sequence[float], energy: float, noise: Noise) -> int:
    count = sum(value > _edge(energy, noise) for value in values)
    tail = energy
    for rank in range(1, count):
        last, following = values[rank - 1], values[rank]
        tail -= last**2
        # Rounding a change of very low rank leaves echoes of it, with up to 3% of the noise's energy at rank 1.
        is_echo = following**2 <= 0.04 * noise.energy / rank**1.5 and tail <= 1.2 * noise.energy + 1e-5 * energy
        # A merge in lower precision than it was saved in leaves a flat floor above the edge, and far below the change.
        is_floor = count == len(values) > rank + 3 and tail <= 1e-4 * energy and following <= 2 * values[rank + 3]
        if (is_echo and last >= 3 * following) or (is_floor and last >= 20 * following):
            return rank
    return count


def _edge(energy: float, noise: Noise) -> float:
    return max(_EDGE_MARGIN * noise.edge, _ARITHMETIC_NOISE * math.sqrt(energy))


def _settled_rank(difference: Difference, sketch: Sketch) -> int | None:
    """The rank, if the sketch reaches far enough beyond it to be sure."""
    rank = count_above_noise(sketch.values, difference.energy, difference.noise)
    if sketch.covers(rank):
        # The estimates rise as they converge, which can lift more of them over the edge.
        sketch.converge(max(rank, 1))
        rank = count_above_noise(sketch.values, difference.energy, difference.noise)
    return rank if sketch.covers(rank) and rank <= MAX_RANK else None


def _least_rank(difference: Difference, sketch: Sketch) -> int:
    """A cheap lower bound on the rank of a change that fills the sketch."""
    values = sketch.values
    unseen = difference.energy - sum(value**2 for value in values) - 1.5 * difference.noise.energy
    # No direction that is still unseen holds more than the weakest one seen.
    by_energy = sketch.width + int(max(unseen - 1e-4 * difference.energy, 0) / max(values[-1] ** 2, 1e-300))
    if by_energy > MAX_RANK:
        return by_energy
    # No submatrix has a higher rank than the whole.
    sample = difference.sample(MAX_RANK + 4 * SPARE, 2 * MAX_RANK).cpu()
    share = sample.numel() / (difference.rows * difference.columns)
    reach = sum(map(math.sqrt, sample.shape)) / (math.sqrt(difference.rows) + math.sqrt(difference.columns))
    noise = Noise(difference.noise.energy * share, difference.noise.edge * reach)
    sampled = torch.linalg.svdvals(sample).tolist()
    return max(by_energy, count_above_noise(sampled, sum(value**2 for value in sampled), noise))


def _orthonormal(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows with the same span, and the small triangle (in fp64, on the CPU) that rebuilds the old ones."""
    q, r = torch.linalg.qr(rows.T.cpu() if rows.is_mps else rows.T)
    return q.T.contiguous().to(rows.device), r.cpu().double()
