"""XᵀX over a layer's inputs, with the one rule for outlying positions and the one for damping."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.linalg import lapack
from torch import Tensor

from regraft.fitting.kl import NotFiniteError
from regraft.models.running.products import linear

MOST_ENERGY = 30.0
"""A few positions, the first above all, have thousands of times a typical row's energy. They count as this many."""
_PANEL, _GATHERED_ROWS = 512, 64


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
    """Σ zzᵀ. Products may be in bf16, and their sum is in fp32."""

    def __init__(self, width: int, device: str, dtype: torch.dtype) -> None:
        self._lower, self._dtype = torch.zeros(width, width, device=device), dtype
        self._is_mirrored = True
        self.rows = 0

    def add(self, inputs: Tensor) -> None:
        """Only the lower triangle is summed, for little over half the work."""
        columns, panel = inputs.to(self._dtype).T.contiguous(), max(_PANEL, len(self._lower) // 8)
        for first in range(0, len(columns), panel):
            last = first + panel
            self._lower[first:last, :last] += linear(columns[first:last], columns[:last], self._dtype)
        self.rows, self._is_mirrored = self.rows + len(inputs), False

    @property
    def total(self) -> Tensor:
        panel = max(_PANEL, len(self._lower) // 8)
        for first in range(panel, len(self._lower), panel) if not self._is_mirrored else ():
            self._lower[:first, first : first + panel] = self._lower[first : first + panel, :first].T
        self._is_mirrored = True
        return self._lower

    def factor(self, damping: float, order: Tensor | None = None) -> "Cholesky | None":
        """Of the damped Hessian, with these columns in this order. None if the damping is too weak for its rounding."""
        total, diagonal = self.total, damped(self.total.diagonal(), damping)
        matrix = total.clone() if order is None else _submatrix(total, order)
        matrix.diagonal().copy_(diagonal if order is None else diagonal[order])
        if matrix.is_cpu:  # In place, and twice as fast as torch's. LAPACK sees the transpose.
            failed = lapack.spotrf(matrix.numpy().T, lower=False, overwrite_a=True)[1]
        else:
            matrix, failed = torch.linalg.cholesky_ex(matrix)
        return None if failed or not matrix.diagonal().isfinite().all() else Cholesky(matrix, order)

    def sure_factor(self, damping: float, order: Tensor | None = None) -> "Cholesky":
        """With this damping, or as much more as it takes."""
        if not self.total.diagonal().isfinite().all():
            raise NotFiniteError("The model's activations overflow on this text, so it cannot be fitted.")
        while (factor := self.factor(damping, order)) is None:
            damping *= 4
        return factor


@dataclass(frozen=True, eq=False)
class Cholesky:
    lower: Tensor
    order: Tensor | None

    def solve(self, right: Tensor) -> Tensor:
        """right·H⁻¹, in the Hessian's own order."""
        rows = right.contiguous() if self.order is None else right[:, self.order]
        if rows.is_cpu:
            rows = torch.from_numpy(lapack.spotrs(self.lower.numpy().T, rows.numpy().T, lower=False)[0].T)
        else:
            rows = torch.cholesky_solve(rows.T, self.lower).T
        return rows if self.order is None else rows[:, self.order.argsort()]


def _submatrix(matrix: Tensor, order: Tensor) -> Tensor:
    """A few rows at a time, which stay in the cache while their columns are gathered."""
    result = matrix.new_empty(len(order), len(order))
    for rows, chosen in zip(result.split(_GATHERED_ROWS), order.split(_GATHERED_ROWS), strict=True):
        torch.gather(matrix[chosen], 1, order.expand(len(chosen), -1), out=rows)
    return result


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
