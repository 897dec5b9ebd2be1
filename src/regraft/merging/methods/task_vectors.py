"""The task-vector family: thin out each model's change, add the changes up, and add that to the base."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from regraft.merging.methods.averages import sums_to_zero, total, weighted
from regraft.merging.methods.registry import Arguments, Formula, Reach, method
from regraft.merging.methods.whole import Each, Whole

if TYPE_CHECKING:
    from torch import Tensor

NEGLIGIBLE_NORM = 1e-7


def largest_ranks(size: int, density: float) -> tuple[int, int]:
    """Which elements to keep, as ranks from the largest down."""
    return 0, min(max(1, int(density * size)), size)


def middle_ranks(size: int, density: float, gamma: float) -> tuple[int, int]:
    kept = min(int(density * size), size)
    dropped = min(int(gamma * size), size - kept)
    return dropped, dropped + kept


def by_rank(changes: list[Tensor], ranks: list[tuple[int, int]], whole: Whole) -> list[Tensor]:
    sizes = [change.abs() for change in changes]
    return [
        change * (whole.within(size, last) & ~whole.within(size, first))
        for change, size, (first, last) in zip(changes, sizes, whole.cuts(sizes, ranks), strict=True)
    ]


def at_random(changes: list[Tensor], chances: Each | list[Tensor], whole: Whole) -> list[Tensor]:
    return [change * (whole.uniform(model, change) < chances[model]) for model, change in enumerate(changes)]


def rising_chances(change: Tensor, density: float, epsilon: float) -> Tensor:
    """From density − epsilon for a row's smallest element to density + epsilon for its largest."""
    axis = min(change.ndim - 1, 1)
    if density >= 1 or change.shape[axis] == 1:
        return change.new_full((), density)
    ranks = change.abs().argsort(dim=axis, stable=True).argsort(dim=axis).float()
    return ranks * (2 * epsilon / (change.shape[axis] - 1)) + (density - epsilon)


def gain(before: float, after: float) -> float:
    return before / after if min(before, after) >= NEGLIGIBLE_NORM else 1.0


def rescaled(kept: list[Tensor], changes: list[Tensor], whole: Whole) -> list[Tensor]:
    """What is kept of each change, at the L1 norm that all of it had."""
    norms = whole.total(lambda: [own.abs().sum() for own in changes + kept]).reshape(2, -1)
    return [own * gain(before, after) for own, before, after in zip(kept, *norms, strict=True)]


def divisor_of(weights: Each, normalize: bool) -> float:
    return sum(weights) if normalize and not sums_to_zero(weights) else 1.0


def summed(changes: list[Tensor], weights: Each, normalize: bool) -> Tensor:
    return weighted(changes, weights) / divisor_of(weights, normalize)


def elected(changes: list[Tensor], weights: Each, normalize: bool) -> Tensor:
    """The sum of those weighted changes that have the sign of their total."""
    votes = [change * weight for change, weight in zip(changes, weights, strict=True)]
    agreeing = agreement(votes)
    merged = total(vote * agrees for vote, agrees in zip(votes, agreeing, strict=True))
    if not normalize:
        return merged
    divisor = weighted(agreeing, weights)
    return merged / divisor.where(divisor != 0, 1)


def agreement(votes: list[Tensor]) -> list[Tensor]:
    """1 where a vote has the sign of the total, which counts as positive if it is zero, and 0 elsewhere."""
    is_positive = total(votes) >= 0
    return [(vote > 0).where(is_positive, vote < 0).to(vote.dtype) for vote in votes]


def _check(arguments: Arguments) -> Iterator[str]:
    for name in ("density", "gamma", "epsilon"):
        if (least := min(arguments.get(name, [0]))) < 0:
            yield f"{name} must not be negative, and is {least:g}."
    for density, epsilon in zip(arguments.get("density", ()), arguments.get("epsilon", ()), strict=False):
        if density < 1 and not epsilon < density < 1 - epsilon:
            yield f"density ± epsilon must lie between 0 and 1, and is {density:g} ± {epsilon:g}. Lower epsilon."


def _family(reach: Reach = "elements") -> Callable[[Formula], Formula]:
    return method(reach=reach, unused=("int8_mask", "rescale"), check=_check)


@_family()
def task_arithmetic(
    base: Tensor, models: list[Tensor], weight: Each, *, lambda_: float = 1.0, normalize: bool = False
) -> Tensor:
    """Add the weighted changes to the base (Ilharco et al., 2022)."""
    return base + lambda_ * summed([model - base for model in models], weight, normalize)


@_family()
def ties(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    density: Each = (1.0,),
    *,
    lambda_: float = 1.0,
    normalize: bool = True,
    rescale: bool = False,
    whole: Whole,
) -> Tensor:
    """Keep each change's largest elements, and elect signs (Yadav et al., 2023)."""
    changes = [model - base for model in models]
    kept = by_rank(changes, [largest_ranks(whole.size, share) for share in density], whole)
    return base + lambda_ * elected(rescaled(kept, changes, whole) if rescale else kept, weight, normalize)


@_family()
def dare_linear(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    density: Each = (1.0,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = True,
    whole: Whole,
) -> Tensor:
    """Keep elements of each change at random (Yu et al., 2023)."""
    changes = [model - base for model in models]
    kept = at_random(changes, density, whole)
    return base + lambda_ * summed(rescaled(kept, changes, whole) if rescale else kept, weight, normalize)


@_family()
def dare_ties(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    density: Each = (1.0,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = True,
    whole: Whole,
) -> Tensor:
    """dare_linear, with signs elected."""
    changes = [model - base for model in models]
    kept = at_random(changes, density, whole)
    return base + lambda_ * elected(rescaled(kept, changes, whole) if rescale else kept, weight, normalize)


@_family()
def breadcrumbs(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    density: Each = (1.0,),
    gamma: Each = (0.01,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = False,
    whole: Whole,
) -> Tensor:
    """Drop each change's largest and smallest elements (Davari and Belilovsky, 2023)."""
    changes = [model - base for model in models]
    kept = by_rank(changes, [middle_ranks(whole.size, *own) for own in zip(density, gamma, strict=True)], whole)
    return base + lambda_ * summed(rescaled(kept, changes, whole) if rescale else kept, weight, normalize)


@_family()
def breadcrumbs_ties(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    density: Each = (1.0,),
    gamma: Each = (0.01,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = False,
    whole: Whole,
) -> Tensor:
    """breadcrumbs, with signs elected."""
    changes = [model - base for model in models]
    kept = by_rank(changes, [middle_ranks(whole.size, *own) for own in zip(density, gamma, strict=True)], whole)
    return base + lambda_ * elected(rescaled(kept, changes, whole) if rescale else kept, weight, normalize)


@_family("rows")
def della_linear(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    density: Each = (1.0,),
    epsilon: Each = (0.15,),
    *,
    lambda_: float = 1.0,
    normalize: bool = False,
    rescale: bool = True,
    whole: Whole,
) -> Tensor:
    """Keep elements at random, the larger ones more often (Deep et al., 2024)."""
    changes = [model - base for model in models]
    kept = at_random(changes, list(map(rising_chances, changes, density, epsilon)), whole)
    return base + lambda_ * summed(rescaled(kept, changes, whole) if rescale else kept, weight, normalize)


@_family("rows")
def della(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    density: Each = (1.0,),
    epsilon: Each = (0.15,),
    *,
    lambda_: float = 1.0,
    normalize: bool = True,
    rescale: bool = True,
    whole: Whole,
) -> Tensor:
    """della_linear, with signs elected."""
    changes = [model - base for model in models]
    kept = at_random(changes, list(map(rising_chances, changes, density, epsilon)), whole)
    return base + lambda_ * elected(rescaled(kept, changes, whole) if rescale else kept, weight, normalize)
