"""The task-vector family: sparsify each model's change from the base, add the changes up, and add that to the base."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from regraft.merging.methods.averages import sums_to_zero, total, weighted
from regraft.merging.methods.registry import Arguments, Arithmetic, Reach, described_method
from regraft.merging.methods.whole import Each, Whole

if TYPE_CHECKING:
    from torch import Tensor

_NEGLIGIBLE_NORM = 1e-7


@dataclass(frozen=True)
class ByRank(ABC):
    """It keeps the elements whose magnitudes lie between two ranks, counted from the largest down."""

    density: Each

    @abstractmethod
    def ranks(self, size: int) -> list[tuple[int, int]]:
        """Return the two ranks for each model."""

    def kept(self, changes: list[Tensor], whole: Whole) -> list[Tensor]:
        sizes = [change.abs() for change in changes]
        thresholds = whole.thresholds(sizes, self.ranks(whole.size))
        return [
            change * (whole.within(size, last) & ~whole.within(size, first))
            for change, size, (first, last) in zip(changes, sizes, thresholds, strict=True)
        ]


@dataclass(frozen=True)
class Largest(ByRank):
    def ranks(self, size: int) -> list[tuple[int, int]]:
        return [(0, min(max(1, int(density * size)), size)) for density in self.density]


@dataclass(frozen=True)
class WithoutOutliers(ByRank):
    gamma: Each
    """The share of the largest elements that is dropped first."""

    def ranks(self, size: int) -> list[tuple[int, int]]:
        kept = [min(int(density * size), size) for density in self.density]
        dropped = [min(int(gamma * size), size - count) for gamma, count in zip(self.gamma, kept, strict=True)]
        return [(first, first + count) for first, count in zip(dropped, kept, strict=True)]


@dataclass(frozen=True)
class AtRandom:
    density: Each
    epsilon: Each | None = None
    """With it, the chance rises from density − epsilon for a row's smallest element to density + epsilon."""

    def kept(self, changes: list[Tensor], whole: Whole) -> list[Tensor]:
        chances = list(map(_rising_chances, changes, self.density, self.epsilon)) if self.epsilon else self.density
        return [change * (whole.uniform(model, change) < chances[model]) for model, change in enumerate(changes)]


@dataclass(frozen=True)
class TaskVectorSum(Arithmetic):
    """base + scale · Σ weight · change, over what is kept of each change."""

    weights: Each
    scale: float
    normalize: bool
    keep: ByRank | AtRandom | None = None
    rescale: bool = False
    """Whether what is kept of each change gets the L1 norm that all of it had."""
    elect_signs: bool = False
    """Whether only those weighted changes count that have the sign of their total."""

    def apply(self, base: Tensor | None, models: list[Tensor], whole: Whole) -> Tensor:
        assert base is not None
        kept = changes = [model - base for model in models]
        if self.sparsifier:
            kept = self.sparsifier.kept(changes, whole)
            kept = _rescaled(kept, changes, whole) if self.rescale else kept
        if self.elect_signs:
            return base + self.scale * _elected(kept, self.weights, self.normalize)
        return base + self.scale * (weighted(kept, self.weights) / self.divisor)

    @property
    def sparsifier(self) -> ByRank | AtRandom | None:
        """It is None where every element is kept."""
        return self.keep if self.keep and min(self.keep.density) < 1 else None

    @property
    def divisor(self) -> float:
        """The sum is divided by this where no signs are elected."""
        return sum(self.weights) if self.normalize and not sums_to_zero(self.weights) else 1.0

    @property
    def reach(self) -> Reach:
        return "rows" if isinstance(self.keep, AtRandom) and self.keep.epsilon else "elements"

    @property
    def measured_by(self) -> Hashable:
        is_measured = isinstance(self.sparsifier, ByRank) or (self.sparsifier and self.rescale)
        return (self.sparsifier, self.rescale) if is_measured else None


def _check(arguments: Arguments) -> Iterator[tuple[str, str]]:
    for name in ("density", "gamma", "epsilon"):
        if (least := min(arguments.get(name, [0]))) < 0:
            yield f"{name} must not be negative, and is {least:g}", "Use a share from 0 to 1."
    for density, epsilon in zip(arguments.get("density", ()), arguments.get("epsilon", ()), strict=False):
        if density < 1 and not epsilon < density < 1 - epsilon:
            yield f"density ± epsilon must lie between 0 and 1, and is {density:g} ± {epsilon:g}", "Lower epsilon."


_family = described_method(base="required", unused=("int8_mask", "rescale"), check=_check)


@_family
def task_arithmetic(weight: Each, *, lambda_: float = 1.0, normalize: bool = False) -> TaskVectorSum:
    """Add the weighted changes to the base (Ilharco et al., 2022)."""
    return TaskVectorSum(weight, lambda_, normalize)


@_family
def ties(
    weight: Each, density: Each = (1.0,), *, lambda_: float = 1.0, normalize: bool = True, rescale: bool = False
) -> TaskVectorSum:
    """Keep each change's largest elements, and elect signs (Yadav et al., 2023)."""
    return TaskVectorSum(weight, lambda_, normalize, Largest(density), rescale, elect_signs=True)


@_family
def dare_linear(
    weight: Each, density: Each = (1.0,), *, lambda_: float = 1.0, normalize: bool = False, rescale: bool = True
) -> TaskVectorSum:
    """Keep elements of each change at random (Yu et al., 2023)."""
    return TaskVectorSum(weight, lambda_, normalize, AtRandom(density), rescale)


@_family
def dare_ties(
    weight: Each, density: Each = (1.0,), *, lambda_: float = 1.0, normalize: bool = False, rescale: bool = True
) -> TaskVectorSum:
    """Do as dare_linear does, and elect signs."""
    return TaskVectorSum(weight, lambda_, normalize, AtRandom(density), rescale, elect_signs=True)


@_family
def breadcrumbs(
    weight: Each,
    density: Each = (1.0,),
    gamma: Each = (0.01,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = False,
) -> TaskVectorSum:
    """Drop each change's largest and smallest elements (Davari and Belilovsky, 2023)."""
    return TaskVectorSum(weight, lambda_, normalize, WithoutOutliers(density, gamma), rescale)


@_family
def breadcrumbs_ties(
    weight: Each,
    density: Each = (1.0,),
    gamma: Each = (0.01,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = False,
) -> TaskVectorSum:
    """Do as breadcrumbs does, and elect signs."""
    return TaskVectorSum(weight, lambda_, normalize, WithoutOutliers(density, gamma), rescale, elect_signs=True)


@_family
def della_linear(
    weight: Each,
    density: Each = (1.0,),
    epsilon: Each = (0.15,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = True,
) -> TaskVectorSum:
    """Keep elements at random, the larger ones more often (Deep et al., 2024)."""
    return TaskVectorSum(weight, lambda_, normalize, AtRandom(density, epsilon), rescale)


@_family
def della(
    weight: Each,
    density: Each = (1.0,),
    epsilon: Each = (0.15,),
    *,
    lambda_: float = 1.0,
    normalize: bool = True,
    rescale: bool = True,
) -> TaskVectorSum:
    """Do as della_linear does, and elect signs."""
    return TaskVectorSum(weight, lambda_, normalize, AtRandom(density, epsilon), rescale, elect_signs=True)


def agreement(votes: list[Tensor]) -> list[Tensor]:
    """Return 1 where a vote has the sign of the total, which counts as positive if it is zero, and 0 elsewhere."""
    is_positive = total(votes) >= 0
    return [(vote > 0).where(is_positive, vote < 0).to(vote.dtype) for vote in votes]


def gain(before: float, after: float) -> float:
    """Return the factor that restores a norm."""
    return before / after if min(before, after) >= _NEGLIGIBLE_NORM else 1.0


def _rising_chances(change: Tensor, density: float, epsilon: float) -> Tensor:
    axis = min(change.ndim - 1, 1)
    if density >= 1 or change.shape[axis] == 1:
        return change.new_full((), density)
    ranks = change.abs().argsort(dim=axis, stable=True).argsort(dim=axis).float()
    return ranks * (2 * epsilon / (change.shape[axis] - 1)) + (density - epsilon)


def _rescaled(kept: list[Tensor], changes: list[Tensor], whole: Whole) -> list[Tensor]:
    norms = whole.total(lambda: [change.abs().sum() for change in changes + kept]).reshape(2, -1)
    return [change * gain(before, after) for change, before, after in zip(kept, *norms, strict=True)]


def _elected(changes: list[Tensor], weights: Each, normalize: bool) -> Tensor:
    votes = [change * weight for change, weight in zip(changes, weights, strict=True)]
    agreeing = agreement(votes)
    merged = total(vote * agrees for vote, agrees in zip(votes, agreeing, strict=True))
    if not normalize:
        return merged
    divisor = weighted(agreeing, weights)
    return merged / divisor.where(divisor != 0, 1)
