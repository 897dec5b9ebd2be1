"""GPTQ (Frantar et al., arXiv:2210.17323) on any encoder's grid: matrices in, codes out.

A matrix's columns are rounded in turn, and those still to come move to cancel each error on the layer's usual inputs.
Only codes and scales change, so whatever reads the type reads the result.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.encoding import kernels
from regraft.encoding.encoders import Encoder, Grid
from regraft.fitting.hessians import Cholesky, Hessian
from regraft.models.running.products import linear
from regraft.tensors.arrays import Singles

_PANEL, _WIDE_PANEL = 32, 256


@dataclass(frozen=True)
class Ldl:
    """A damped Hessian, with its columns in the order of rounding, as (I + F)ᵀ·D·(I + F) with F strictly lower."""

    order: NDArray[np.int64]
    shares: Tensor
    """F: how much of each earlier column's error is added to a column before it is rounded."""
    importance: Singles
    """D, in the matrix's own order: what a column's rounding costs once the later ones have made up for it."""

    @classmethod
    def of(cls, factor: Cholesky) -> "Ldl":
        """From the factor in `backwards` order."""
        assert factor.order is not None
        lower, backwards = factor.lower.cpu(), factor.order.cpu()
        pivots = lower.diagonal().clone()
        importance = torch.empty_like(pivots).index_put_((backwards,), (pivots / pivots.max()).square())
        return cls(backwards.flip(0).numpy(), lower.flip(0, 1).div_(pivots.flip(0)).T, importance.numpy())

    def for_columns(self, columns: NDArray[np.int64]) -> "Ldl":
        """For a matrix that has these of the layer's columns, in this order."""
        return Ldl(np.argsort(columns)[self.order], self.shares, self.importance[columns])


def backwards(hessian: Hessian) -> Tensor:
    """The reverse of the order of rounding, which takes the columns by falling size."""
    return hessian.total.diagonal().argsort(descending=True, stable=True).flip(0)


def gptq_quantize(weights: Singles, encoder: Encoder, ldl: Ldl, dtype: torch.dtype) -> tuple[Grid, Singles]:
    """The grid and the codes of some rows. The errors are carried on by products in `dtype`."""
    grid = encoder.fit(weights, ldl.importance)
    steps, offsets = (np.ascontiguousarray(part.reshape(len(weights), -1).T) for part in (grid.steps, grid.offsets))
    group_of = ldl.order // (weights.shape[1] // len(steps))
    errors = np.ascontiguousarray(weights.T[ldl.order])
    columns, codes = torch.from_numpy(errors), np.empty_like(errors)
    carried = columns.new_empty(columns.shape, dtype=dtype)
    for first in range(0, len(errors), _WIDE_PANEL):
        wide = slice(first, first + _WIDE_PANEL)
        aims = columns[wide] + linear(ldl.shares[wide, :first], carried[:first].T, dtype) if first else columns[wide]
        for start in range(first, min(wide.stop, len(errors)), _PANEL):
            panel = slice(start, start + _PANEL)
            targets = torch.addmm(aims[start - first :][:_PANEL], ldl.shares[panel, first:start], columns[first:start])
            kernels.round_in_turn(
                errors[panel],
                targets.numpy(),
                ldl.shares[panel, panel].contiguous().numpy(),
                group_of[panel],
                steps,
                offsets,
                grid.low,
                grid.high,
                grid.is_float8,
                codes[panel],
            )
        carried[wide] = columns[wide]
    return grid, np.ascontiguousarray(codes[np.argsort(ldl.order)].T)
