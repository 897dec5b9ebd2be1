"""Choosing a soup's weights."""

from collections.abc import Callable, Collection, Iterable

Weights = tuple[float, ...]
Loss = Callable[[Weights], float]
_STEPS = 10


def as_typed(weights: Iterable[float]) -> str:
    return ",".join(f"{weight:.3g}" for weight in weights)


def evenly(members: Collection[int], count: int) -> Weights:
    return tuple((model in members) / len(members) for model in range(count))


def sweep(loss: Loss) -> Weights:
    """The best mixture of two models. Of equally good ones, the most even."""
    steps = sorted(range(_STEPS + 1), key=lambda step: abs(2 * step - _STEPS))
    return min((((_STEPS - step) / _STEPS, step / _STEPS) for step in steps), key=loss)


def greedy(loss: Loss, count: int) -> Weights:
    """From the best model down, add each one that helps (Wortsman et al., 2022)."""
    best, *others = sorted(range(count), key=lambda model: loss(evenly([model], count)))
    members = [best]
    for model in others:
        if loss(evenly([*members, model], count)) < loss(evenly(members, count)):
            members.append(model)
    return evenly(members, count)
