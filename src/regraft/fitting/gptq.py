"""GPTQ (Frantar et al., arXiv:2210.17323) with any encoder: matrices in, bytes out.

A matrix's columns are rounded in turn, and those still to come move to cancel each error on the layer's usual inputs.
Only codes and scales change, so whatever reads the type reads the result.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.encoding.encoder import Coded, Encoder
from regraft.encoding.lanes import LANES
from regraft.encoding.tiles import PANEL, ROOM, Panel
from regraft.models.running.products import linear
from regraft.tensors.arrays import Singles

USUAL_GROUP = 32
"""An order that keeps this many columns together serves every type of GGUF."""


@dataclass(frozen=True)
class Ldl:
    """A damped Hessian, with its columns in the order of rounding, as (I + F)ᵀ·D·(I + F) with F strictly lower."""

    order: NDArray[np.int64]
    shares: Tensor
    """I + F. F is how much of each earlier column's error is added to a column before it is rounded."""
    importance: Singles
    """D, in the matrix's own order: what a column's rounding costs once the later ones have made up for it."""

    @classmethod
    def of(cls, lower: Tensor, backwards: Tensor) -> "Ldl":
        """From the Cholesky factor in that order."""
        lower, backwards = lower.cpu(), backwards.cpu()
        pivots = lower.diagonal().clone()
        importance = torch.empty(len(pivots)).index_put_((backwards,), (pivots.float() / pivots.max()).square())
        return cls(backwards.flip(0).numpy(), lower.flip(0, 1).div_(pivots.flip(0)).T, importance.numpy())

    def for_columns(self, columns: NDArray[np.int64]) -> "Ldl":
        """For a matrix that has these of the layer's columns, in this order."""
        return Ldl(np.argsort(columns)[self.order], self.shares, self.importance[columns])

    def in_groups(self, size: int) -> "Ldl":
        """In an order that takes each group's columns one after another. If this is not one, it is factored anew."""
        groups = self.order.reshape(-1, size)
        if np.array_equal(groups, groups[:, :1] // size * size + np.arange(size)):
            return self
        root = (self.shares.tril().double() * torch.from_numpy(self.importance[self.order]).sqrt()[:, None])[
            :, self.order.argsort()
        ]
        order = _backwards(root.square().sum(0), size)
        return Ldl.of(torch.linalg.cholesky(root[:, order].T @ root[:, order]).float(), order)


def backwards(energies: Tensor, group_size: int = USUAL_GROUP) -> Tensor:
    """The reverse of the order of rounding, which takes whole groups of columns by the falling size of their inputs.

    Taking single columns so would gain about 1%, and would lose the 9% that comes of searching each group's scale
    after the feedback has reached it.
    """
    return _backwards(energies, math.gcd(len(energies), max(group_size, USUAL_GROUP)))


def gptq_quantize(weights: Singles, encoder: Encoder, ldl: Ldl, dtype: torch.dtype) -> Coded:
    """The errors are carried from panel to panel by products in `dtype`."""
    width = weights.shape[1]
    ldl = ldl.in_groups(size := encoder.group_size(width))
    tiles = encoder.start(weights, ldl.importance)
    carried, shares = torch.empty(width, len(tiles.weights) * LANES, dtype=dtype), torch.zeros(ROOM, ROOM)
    for first in range(0, width, PANEL):
        panel, count = slice(first, first + PANEL), min(PANEL, width - first)
        errors = (
            linear(ldl.shares[panel, :first], carried[:first].T, dtype) if first else torch.zeros(carried[panel].shape)
        )
        shares[:count, :count] = ldl.shares[panel, panel].tril(-1)
        groups = ldl.order[panel][::size] // size
        encoder.round(tiles, Panel(groups, shares.numpy(), errors.numpy().reshape(count, -1, LANES)))
        carried[panel] = errors
    return encoder.finish(tiles, len(weights))


def _backwards(energies: Tensor, size: int) -> Tensor:
    groups = energies.view(-1, size).sum(1).argsort(descending=True, stable=True)
    return (groups[:, None] * size + torch.arange(size, device=groups.device)).flatten().flip(0)
