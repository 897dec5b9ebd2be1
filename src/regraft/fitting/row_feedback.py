"""Feeding rounding errors from row to row, as GPTQ does from column to column (YAQA, arXiv:2505.22988).

The loss of a change Δ to a matrix is about tr(Δᵀ·G·Δ·H), where G is the covariance of the gradients at its outputs.
Queries and keys only matter through their products, so G is far from diagonal within a head, and one row can make up
for much of another's error. In other matrices there is next to nothing to gain.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from regraft.encoding.encoder import Coded
from regraft.fitting.hessians import damped
from regraft.tensors.arrays import Singles

BLOCK = 256
"""Errors are fed among this many rows, which are a whole number of heads."""
_TURNS = 16
_DAMPINGS = (0.3, 1.0, 3.0)
_MOST_LEFT = 0.85
"""Of the validation gradients. A smaller gain does not hold on other text."""


def in_turns(weights: Singles, gradients: Singles, quantize: Callable[[Singles], Coded]) -> Coded:
    """Quantize a few rows of each block at a time. `gradients` has a row for each row, and a column for each token."""
    size = math.gcd(len(weights), BLOCK)
    if size < _TURNS:
        return quantize(weights)
    blocks = torch.from_numpy(weights).view(-1, size, weights.shape[1])
    scales = blocks.square().mean(2, keepdim=True).sqrt().clamp(min=1e-20)  # A row's errors are in proportion to it.
    scaled = torch.from_numpy(gradients[:, gradients.any(0)]).unflatten(0, (-1, size)) * scales
    order = scaled.square().sum(2).argsort(stable=True)
    each = torch.arange(len(blocks))[:, None]
    shares = torch.stack([_shares(block) for block in scaled[each, order]])
    if not shares.any():
        return quantize(weights)

    rows, scales, step = blocks[each, order], scales[each, order], size // _TURNS
    errors, turns = torch.zeros_like(rows), list[Coded]()
    for first in range(size - step, -1, -step):  # The rows that matter most go first, so that all others can help.
        turn, done = slice(first, first + step), slice(first + step, size)
        aims = rows[:, turn] + scales[:, turn] * (shares[:, turn, done] @ errors[:, done])
        turns.append(quantize(aims.flatten(0, 1).numpy()))
        errors[:, turn] = (rows[:, turn] - torch.from_numpy(turns[-1].values).view_as(aims)) / scales[:, turn]
    places = torch.cat((order + size * each).split(step, 1)[::-1]).flatten().argsort().numpy()
    return Coded(*(np.concatenate(parts)[places] for parts in zip(*turns, strict=True)))


def _shares(gradients: Tensor) -> Tensor:
    """How much of each later row's error is added to a row. The last quarter of the tokens choose the damping."""
    gradients = gradients / gradients.abs().sum().clamp(min=1e-30) * gradients.numel()
    training, validation = gradients.tensor_split([3 * gradients.shape[1] // 4], dim=1)
    moment, least, best = training @ training.T, _MOST_LEFT * validation.square().sum(), None
    for damping in _DAMPINGS:
        unpredicted = torch.linalg.solve_triangular(_unit_lower(moment, damping), validation, upper=False)
        if (left := unpredicted.square().sum()) < least:
            least, best = left, damping
    if best is None:
        return torch.zeros_like(moment)
    return _unit_lower(moment + validation @ validation.T, best).T


def _unit_lower(moment: Tensor, damping: float) -> Tensor:
    """L of the damped L·D·Lᵀ in which D has a block for each turn."""
    moment = moment.diagonal_scatter(damped(moment.diagonal(), damping))
    lower, turns = torch.linalg.cholesky_ex(moment).L, torch.arange(len(moment)) // (len(moment) // _TURNS)
    unit: Tensor = torch.linalg.solve_triangular(lower * (turns == turns[:, None]), lower, upper=False, left=False)
    return unit
