"""Recovering a merged LoRA more closely than an SVD can.

A saved weight is round(W + BA), so each element of BA is known to lie in an interval, and small weights give far
tighter intervals than large ones. An SVD weighs them all alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.delta.difference import KEPT_ELEMENTS, Difference
from regraft.lora.algebra import balanced

_WEIGHTED_PASSES = 5
_FLOOR_STEP = 8
_INTERVAL_PASSES = 16
_MOMENTUM = 0.8
_INNER_SHARE = 0.98
# Solving for more components at once would cost their number squared for every element.
_GROUP = 16


@dataclass(frozen=True)
class _Block:
    rows: slice
    change: Tensor
    radius: Tensor
    """Half of each element's interval."""
    weights: Tensor


def refining_bytes(rows: int, columns: int, rank: int) -> int:
    """The small inverses for every row and column, and the sums that they are made from."""
    return 4 * (rows + columns) * _GROUP * (rank + 3 * _GROUP)


def refine(difference: Difference, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Better factors, and whether the merge rounded BA before adding it. They are never worse than those given."""
    start, problem = (left, right), _Problem(difference)
    floor = difference.residual(left, right) / (difference.rows * difference.columns)
    for _ in range(_WEIGHTED_PASSES if floor else 0):
        # The floor stands for the factors' own error, which at first is as large as the rounding.
        floor /= _FLOOR_STEP
        problem.weigh(floor)
        left, right = balanced(*problem.sweep(left, right, outliers_only=False))
    once, twice = problem.misses(left, right)
    if floor and min(once, twice):
        problem.weigh(floor, rounds_twice=twice < once)
        earlier = left, right
        for _ in range(_INTERVAL_PASSES):
            ahead = (now + _MOMENTUM * (now - before) for now, before in zip((left, right), earlier, strict=True))
            earlier, (left, right) = (left, right), problem.sweep(*ahead, outliers_only=True)
    misses = [(problem.misses(*factors), factors) for factors in ((left, right), start) if _is_finite(*factors)]
    (once, twice), (left, right) = min(misses, key=lambda candidate: min(candidate[0]))
    return left, right, twice < once


class _Problem:
    def __init__(self, difference: Difference) -> None:
        self.difference, self.dtype = difference, getattr(torch, difference.precision)
        self.floor, self.rounds_twice = 0.0, False
        self._kept: list[_Block] | None = None
        self._inverses: dict[tuple[int, int | None], Tensor] = {}

    def weigh(self, floor: float, *, rounds_twice: bool = False) -> None:
        self.floor, self.rounds_twice, self._kept, self._inverses = floor, rounds_twice, None, {}
        if 2 * self.difference.rows * self.difference.columns <= KEPT_ELEMENTS and not self.difference.reader.frugal:
            self._kept = list(self._blocks())

    def sweep(self, left: Tensor, right: Tensor, *, outliers_only: bool) -> tuple[Tensor, Tensor]:
        """One step of weighted least squares for each row of `left`, then for each column of `right`."""
        left, right = left.clone(), right.clone()
        for first in range(0, len(right), _GROUP):
            group = slice(first, first + _GROUP)
            is_new = (first, None) not in self._inverses
            pull, gram = torch.zeros_like(right[group]), right.new_zeros(())
            for block in self._kept or self._blocks():
                rows = left[block.rows]
                if is_new:
                    self._inverses[first, block.rows.start] = _inverted(block.weights @ _pairs(right[group].T))
                row_pull = _pull(block, rows, right, outliers_only) @ right[group].T
                rows[:, group] += _solved(self._inverses[first, block.rows.start], row_pull)
                pull.addmm_(rows[:, group].T, _pull(block, rows, right, outliers_only))
                if is_new:
                    gram = gram + _pairs(rows[:, group]).T @ block.weights
            if is_new:
                self._inverses[first, None] = _inverted(gram.T)
            right[group] += _solved(self._inverses[first, None], pull.T).T
        return left, right

    def misses(self, left: Tensor, right: Tensor) -> tuple[int, int]:
        """How many elements a merge would get wrong if it rounded once, and if twice."""
        once = twice = 0
        for rows, base, tuned in self.difference.pairs():
            product, saved = left[rows] @ right, tuned.to(self.dtype)
            once += int((base + product).to(self.dtype).ne(saved).count_nonzero())
            twice += int((base + product.to(self.dtype)).to(self.dtype).ne(saved).count_nonzero())
        return once, twice

    def _blocks(self) -> Iterator[_Block]:
        for rows, base, tuned in self.difference.pairs():
            change, radius = tuned - base, self._half_spacing(tuned)
            if self.rounds_twice:
                radius += self._half_spacing(change.abs() + radius)
            weights = radius.square().div_(3 * self.floor).add_(1).reciprocal_()
            yield _Block(rows, change, radius.mul_(_INNER_SHARE), weights)

    def _half_spacing(self, values: Tensor) -> Tensor:
        limits = torch.finfo(self.dtype)
        powers = (values.view(torch.int32) & 0x7F80_0000).view(torch.float32)
        return powers.clamp_(min=max(limits.smallest_normal, 1e-20)).mul_(limits.eps / 2)


def _pull(block: _Block, left: Tensor, right: Tensor, outliers_only: bool) -> Tensor:
    """The weighted error; with `outliers_only`, just how far each element lies outside its interval."""
    error = torch.addmm(block.change, left, right, alpha=-1)
    if outliers_only:
        error = error.abs().sub_(block.radius).relu_().copysign_(error)
    return error.mul_(block.weights)


def _pairs(factor: Tensor) -> Tensor:
    """For each row, the products of every pair of its entries: the upper triangle of its outer product."""
    first, second = torch.triu_indices(factor.shape[1], factor.shape[1], device=factor.device)
    return factor[:, first] * factor[:, second]


def _inverted(triangles: Tensor) -> Tensor:
    size = int((2 * triangles.shape[1]) ** 0.5)
    first, second = torch.triu_indices(size, size, device=triangles.device)
    grams = triangles.new_empty(len(triangles), size, size)
    grams[:, first, second] = grams[:, second, first] = triangles
    grams.diagonal(dim1=1, dim2=2).mul_(1 + 1e-5).add_(1e-30)
    inverses: Tensor = torch.linalg.inv_ex(grams).inverse
    return inverses


def _solved(inverses: Tensor, pull: Tensor) -> Tensor:
    return (inverses * pull.unsqueeze(1)).sum(2).nan_to_num_(0, 0, 0)


def _is_finite(*tensors: Tensor) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
