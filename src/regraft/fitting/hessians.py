"""XᵀX over a layer's inputs, with the one rule for outlying positions and the one for damping."""

from typing import NamedTuple

import torch
from torch import Tensor

from regraft.fitting.cholesky import Cholesky
from regraft.fitting.kl import NotFiniteError
from regraft.models.running.products import linear

MOST_ENERGY = 30.0
"""A few positions, the first above all, have thousands of times a typical row's energy. They count as this many."""
_PANEL = 512


class Rows(NamedTuple):
    """Some tokens of one teacher's text at a layer. Each row is already scaled by the root of how much it counts."""

    inputs: Tensor
    """Z: what reaches the layer in the student."""
    errors: Tensor | None
    """X − Z, where X reaches it in the teacher."""
    drift: Tensor | None
    """If the layer writes to the residual stream, what its output would have to add to make that the teacher's."""
    scales: Tensor
    teacher: int


class Hessian:
    """Σ zzᵀ, with its columns in this order. Products may be in bf16, and their sum is in fp32."""

    def __init__(self, width: int, device: str, dtype: torch.dtype, order: Tensor | None = None) -> None:
        self.dtype, self.order = dtype, order
        self.lower = torch.zeros(width, width, device=device)
        """Only the lower triangle is whole, for little over half the work."""

    def add(self, inputs: Tensor) -> None:
        columns, panel = inputs.to(self.dtype).T.contiguous(), max(_PANEL, len(self.lower) // 8)
        columns = columns if self.order is None else columns[self.order]
        for first in range(0, len(columns), panel):
            last = first + panel
            self.lower[first:last, :last] += linear(columns[first:last], columns[:last], self.dtype)

    def factor(self, damping: float, dtype: torch.dtype = torch.float32, width: int | None = None) -> Cholesky | None:
        """Of the damped Hessian, or of its first columns. None if the damping is too weak for its rounding."""
        return Cholesky.of(self.lower, damped(self.lower.diagonal(), damping)[:width], dtype)

    def sure_factor(self, damping: float, dtype: torch.dtype = torch.float32) -> Cholesky:
        """With this damping, or as much more as it takes."""
        if not self.lower.diagonal().isfinite().all():
            raise NotFiniteError("The model's activations overflow on this text, so it cannot be fitted.")
        while (factor := self.factor(damping, dtype)) is None:
            damping *= 4
        return factor


def damped(diagonal: Tensor, damping: float) -> Tensor:
    """Each input gains a share of its own energy, as few tokens show correlations that other text would not have; and
    of the median one's, as the inputs that one text leaves idle serve other text."""
    return diagonal + damping * (diagonal + diagonal.median()) / 2 + 1e-6 * diagonal.mean() + 1e-30


def row_scales(inputs: Tensor, weights: Tensor, typical_energy: float) -> Tensor:
    """The root of how much each row counts."""
    energies: Tensor = torch.linalg.vector_norm(inputs, dim=1).square()
    return (weights * (MOST_ENERGY * typical_energy / energies).nan_to_num(1).clamp(max=1)).sqrt()[:, None]


def typical_energy(inputs: Tensor) -> float:
    energies = torch.linalg.vector_norm(inputs, dim=1).square()
    return float(energies[energies > 0].median().nan_to_num(1))
