"""Recovering a merged LoRA more closely than an SVD can.

A saved weight is round(W + BA), so each element of BA is known to lie in an interval, and small weights give far
tighter intervals than large ones. An SVD weighs them all alike. Here the factors descend on the squared distance of
each element from its interval. The intervals are narrowed by a margin that shrinks with the factors' error, which
leads to the middle of what they allow rather than to its edge.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.delta.difference import EXPONENT_BITS, Difference
from regraft.engine.buffers import buffer
from regraft.lora.algebra import balanced

_SHRINKING_PASSES, _FINAL_PASSES = 5, 2
_FIRST_MARGIN, _FINAL_MARGIN = 2.0, 0.6
_MOMENTUM = 0.5
_OVERSHOOT = 1.5
_SAMPLE = 1 << 16
_COMPILED_FROM = 1 << 16  # Elements. Fewer would not earn back the time to load the compiled loop.


class _Block(NamedTuple):
    rows: slice
    change: Tensor
    radius: Tensor
    """Half of each element's interval."""


def refining_bytes(rows: int, columns: int, rank: int) -> int:
    """The factors, their earlier states and their steps."""
    return 4 * 12 * (rows + columns) * rank


def refine(difference: Difference, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Better factors, and whether the merge rounded BA before adding it. They are never worse than those given."""
    start, problem = (left, right), _Problem(difference)
    noise = math.sqrt(difference.residual(left, right) / (difference.rows * difference.columns))
    # With this many unknowns for each element, an SVD's error goes as its root, and the best error as itself.
    unknowns = len(right) * (1 / difference.rows + 1 / difference.columns)
    first, final = _FIRST_MARGIN * noise * math.sqrt(unknowns), _FINAL_MARGIN * noise * unknowns
    earlier = start
    for number in range(_SHRINKING_PASSES + _FINAL_PASSES if noise else 0):
        if number == _SHRINKING_PASSES - 1 and _rounds_twice(difference, left, right):
            problem = _Problem(difference, rounds_twice=True)
        margin = first * (final / first) ** min(number / _SHRINKING_PASSES, 1)
        ahead = (torch.lerp(now, before, -_MOMENTUM) for now, before in zip((left, right), earlier, strict=True))
        earlier, (left, right) = (left, right), problem.sweep(*ahead, margin=margin)
    is_better = (
        left.isfinite().all() and right.isfinite().all() and problem.misses(left, right) < problem.misses(*start)
    )
    left, right = balanced(left, right) if is_better else start
    return left, right, _rounds_twice(difference, left, right)


def _rounds_twice(difference: Difference, left: Tensor, right: Tensor) -> bool:
    """Whether a merge that rounds BA before adding it gives more of the saved values, on a sample of rows."""
    (rows, base, tuned), dtype = next(difference.pairs()), getattr(torch, difference.precision)
    step = max(base.numel() // _SAMPLE, 1)
    product, base, saved = left[rows][::step] @ right, base[::step].to(left), tuned[::step].to(left.device, dtype)
    once, twice = ((base + change).to(dtype).ne(saved).sum() for change in (product, product.to(dtype)))
    return bool(twice < once)


class _Problem:
    """A thread's instances share their memory, so each is valid until the thread builds the next."""

    def __init__(self, difference: Difference, *, rounds_twice: bool = False) -> None:
        self.difference, self.dtype, self.rounds_twice = difference, getattr(torch, difference.precision), rounds_twice
        self._is_compiled = difference.device == "cpu" and difference.rows * difference.columns >= _COMPILED_FROM
        self._kept = list(self._blocks()) if difference.is_kept else None

    def sweep(self, left: Tensor, right: Tensor, *, margin: float) -> tuple[Tensor, Tensor]:
        """One step for each row of `left`, then for each column of `right`. Both are changed in place."""
        dual = right.T @ _inverse_gram(right.T)
        of_columns, of_rows = _leverages(right.T, dual), _leverages(left, left @ _inverse_gram(left))
        pull, column_sums = torch.zeros_like(right), torch.zeros_like(of_columns)
        for block in self._kept or self._blocks():
            rows = left[block.rows]
            excess, row_sums = self._excess(block, rows, right, margin, of_columns, by_rows=True)
            rows.addcdiv_(excess @ dual, _curvatures(row_sums, len(right))[:, None])
            excess, sums = self._excess(block, rows, right, margin, of_rows[:, block.rows].contiguous(), by_rows=False)
            pull.addmm_(rows.T, excess)
            column_sums += sums
        return left, right.addcdiv_(_inverse_gram(left) @ pull, _curvatures(column_sums, len(right)))

    def misses(self, left: Tensor, right: Tensor) -> float:
        """How many elements lie outside their intervals."""
        ones = right.new_ones(2, right.shape[1])
        return sum(
            float(self._excess(block, left[block.rows], right, 0.0, ones, by_rows=True)[1][0].sum())
            for block in self._kept or self._blocks()
        )

    def _excess(
        self, block: _Block, left: Tensor, right: Tensor, margin: float, leverages: Tensor, *, by_rows: bool
    ) -> tuple[Tensor, Tensor]:
        """How far each element is from its interval, and each row's or column's leverages where that is not 0."""
        product = buffer("scratch", block.change.numel(), self.difference.device).view_as(block.change)
        torch.mm(left, right, out=product)
        if self._is_compiled:
            from regraft.lora.extraction.intervals_kernel import to_excess

            change, radius = block.change.numpy(), block.radius.numpy()
            sums = to_excess(product.numpy(), change, radius, leverages.numpy(), margin, by_rows)
            return product, torch.from_numpy(sums)
        error, reach = product.neg_().add_(block.change), (block.radius - margin).relu_()
        excess = error.sub_(error.clamp(-reach, reach))
        is_outside = excess.ne(0).float()
        return excess, leverages @ (is_outside.T if by_rows else is_outside)

    def _blocks(self) -> Iterator[_Block]:
        difference = self.difference
        for (rows, change), (_, _, tuned) in zip(difference.blocks(), difference.pairs(), strict=True):
            start = rows.start * difference.columns if difference.is_kept else 0
            size = difference.rows * difference.columns if difference.is_kept else change.numel()
            radius = buffer("radii", size, difference.device)[start : start + change.numel()].view_as(change)
            self._to_half_spacing(radius.copy_(tuned))
            if self.rounds_twice:
                radius += self._to_half_spacing(change.abs() + radius)
            yield _Block(rows, change, radius)

    def _to_half_spacing(self, values: Tensor) -> Tensor:
        limits = torch.finfo(self.dtype)
        values.view(torch.int32).bitwise_and_(EXPONENT_BITS)
        return values.clamp_(min=max(limits.smallest_normal, 1e-20)).mul_(limits.eps / 2)


def _inverse_gram(factor: Tensor) -> Tensor:
    gram = factor.T @ factor
    gram.diagonal().mul_(1 + 1e-5).add_(1e-30)
    inverse: Tensor = torch.linalg.inv_ex(gram).inverse
    return inverse


def _leverages(factor: Tensor, dual: Tensor) -> Tensor:
    """Each row's share of the factor's span, and the square of that share."""
    shares = (factor * dual).sum(1)
    return torch.stack([shares, shares.square()])


def _curvatures(sums: Tensor, rank: int) -> Tensor:
    """What to divide a least-squares step by, when only the elements outside their intervals count.

    The largest curvature that such a sample has in any direction is estimated as the Marchenko-Pastur edge, which
    spares a system of equations for each row and column.
    """
    shares, squares = sums.clamp(min=1e-20)
    edge = torch.sqrt(shares / rank) + torch.sqrt(squares / shares)
    return edge.square().div(_OVERSHOOT).clamp(max=1)
