"""Cholesky factors, and solving with them, panel by panel.

Nearly all the work is then in large products, which run twice as fast as LAPACK's, and four times as fast in bf16.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.models.running.products import linear

_PANEL = 256


@dataclass(frozen=True, eq=False)
class Cholesky:
    lower: Tensor
    """L, where LLᵀ is the matrix. Products are in its type."""
    inverses: list[Tensor]
    """Of the blocks on its diagonal. These stay in fp32, since a product with an inverse cancels digits."""

    @classmethod
    def of(cls, matrix: Tensor, diagonal: Tensor, dtype: torch.dtype = torch.float32) -> "Cholesky | None":
        """Of the lower triangle of a matrix, as far as this diagonal for it goes. None if that is not positive."""
        width = len(diagonal)
        lower, inverses = matrix.new_zeros(width, width, dtype=dtype), []
        for first in range(0, width, _PANEL):
            last = min(first + _PANEL, width)
            panel = matrix[first:width, first:last].clone(memory_format=torch.contiguous_format)
            panel.diagonal().copy_(diagonal[first:last])
            if first:
                panel -= linear(lower[first:, :first], lower[first:last, :first], dtype)
            # Not by SciPy, whose threads spin after each call and would take the cores from torch's.
            root, failed = torch.linalg.cholesky_ex(panel[: last - first].cpu())
            if failed or not root.isfinite().all():
                return None
            identity = torch.eye(len(root), dtype=root.dtype)
            inverses.append(torch.linalg.solve_triangular(root, identity, upper=False).to(matrix.device))
            lower[first:last, first:last] = root.to(matrix.device)
            lower[last:, first:last] = linear(panel[last - first :], inverses[-1])
        return cls(lower, inverses)

    def whiten(self, rows: Tensor) -> Tensor:
        """rows·L⁻ᵀ, in the factor's type."""
        result = torch.empty(rows.shape, dtype=self.lower.dtype, device=rows.device)
        for first, inverse in zip(range(0, len(self.lower), _PANEL), self.inverses, strict=True):
            panel = slice(first, first + _PANEL)
            known = linear(result[:, :first], self.lower[panel, :first], result.dtype) if first else 0
            result[:, panel] = linear(rows[:, panel] - known, inverse)
        return result

    def solve(self, rows: Tensor) -> Tensor:
        """rows·(LLᵀ)⁻¹."""
        result, width = self.whiten(rows), len(self.lower)
        for first, inverse in reversed(list(zip(range(0, width, _PANEL), self.inverses, strict=True))):
            panel, later = slice(first, first + _PANEL), slice(first + _PANEL, width)
            known = linear(result[:, later], self.lower[later, panel].T, result.dtype) if later.start < width else 0
            result[:, panel] = linear(result[:, panel].float() - known, inverse.T)
        return result.float()
