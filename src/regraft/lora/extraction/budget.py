"""Sharing out a file size among the modules."""

import heapq
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

_TRUST = 0.25
_Key = TypeVar("_Key", bound=Hashable)


def uniform_rank(costs: Mapping[_Key, int], limits: Mapping[_Key, int], budget: int) -> int:
    """The highest rank that all can have, each up to its limit. A cost is in bytes for each unit of rank."""
    rank, highest = 1, max(limits.values(), default=1)
    while rank < highest and sum(cost * min(rank + 1, limits[key]) for key, cost in costs.items()) <= budget:
        rank += 1
    return rank


def tempered(gains: Sequence[float], cost: int) -> list[float]:
    """Gains in the weights, blended with those under which one rank for all would be best.

    How much a weight changed says little about how much that matters. Followed to the letter, it starves half the
    modules and does worse than one rank for all.
    """
    return [cost * (gain / cost) ** _TRUST * rank ** (_TRUST - 1) for rank, gain in enumerate(gains, 1)]


def allocate(gains: Mapping[_Key, Sequence[float]], costs: Mapping[_Key, int], budget: int) -> dict[_Key, int]:
    """Rank 1 for each, then one more at a time wherever a byte gains the most. Each module's gains fall."""
    keys = list(gains)
    ranks = dict.fromkeys(keys, 1)
    budget -= sum(costs[key] for key in keys)
    offers = [(-gains[key][1] / costs[key], index) for index, key in enumerate(keys) if len(gains[key]) > 1]
    heapq.heapify(offers)
    while offers:
        _, index = heapq.heappop(offers)
        key = keys[index]
        if costs[key] <= budget:
            budget -= costs[key]
            ranks[key] += 1
            if ranks[key] < len(gains[key]):
                heapq.heappush(offers, (-gains[key][ranks[key]] / costs[key], index))
    return ranks
