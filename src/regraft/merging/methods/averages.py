"""Weighted sums."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from operator import add
from typing import TYPE_CHECKING, Any

import numpy as np

from regraft.merging.methods.registry import Arguments, Arithmetic, described_method, formula_method
from regraft.merging.methods.whole import Each, Whole

if TYPE_CHECKING:
    from torch import Tensor


def total(tensors: Iterable[Tensor]) -> Tensor:
    return reduce(add, tensors)


def weighted(tensors: Sequence[Tensor], weights: Iterable[Any]) -> Tensor:
    """A weight is a number, or an array that broadcasts."""
    return total(tensor * tensor.new_tensor(weight) for tensor, weight in zip(tensors, weights, strict=True))


def sums_to_zero(weights: Each) -> bool:
    return abs(sum(weights)) <= 1e-8 * sum(map(abs, weights))


@dataclass(frozen=True)
class WeightedSum(Arithmetic):
    weights: Each
    divisor: float = 1.0

    def apply(self, base: Tensor | None, models: list[Tensor], whole: Whole) -> Tensor:
        return weighted(models, self.weights) / self.divisor


def _check_sum(arguments: Arguments) -> Iterator[tuple[str, str]]:
    if arguments["normalize"] and sums_to_zero(arguments["weight"]):
        yield "The weights sum to 0, so they cannot be normalised", "Change them, or set normalize: false."


@described_method(base="none", check=_check_sum)
def linear(weight: Each, *, normalize: bool = True) -> WeightedSum:
    """The weighted mean (Wortsman et al., 2022)."""
    return WeightedSum(weight, divisor=sum(weight) if normalize else 1.0)


@described_method(base="none", most=1)
def passthrough(scale: Each = (1.0,)) -> WeightedSum:
    """One model's tensor, for stacking layers."""
    return WeightedSum(scale)


@formula_method(reach="rows", least=2)
def model_stock(base: Tensor, models: list[Tensor], *, filter_wise: bool = False, whole: Whole) -> Tensor:
    """The models' mean, drawn towards the base as far as their changes disagree (Jang et al., 2024)."""
    changes, count = [model - base for model in models], len(models)
    if filter_wise:
        gram = np.array([[(a * b).sum(-1, keepdim=True).cpu().double().numpy() for a in changes] for b in changes])
    else:
        gram = whole.gram(changes)
    pairs = combinations(range(count), 2)
    cosines = [gram[i, j] / np.maximum(np.sqrt(gram[i, i] * gram[j, j]), 1e-6) for i, j in pairs]
    cosine = np.clip(cosines, -1, 1).mean(0)
    divisor = 1 + (count - 1) * cosine
    t = count * cosine / np.where(np.abs(divisor) < 1e-6, np.inf, divisor)
    return base + weighted([total(changes) / count], [t])
