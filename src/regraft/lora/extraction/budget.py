"""Sharing out a file size among the modules."""

import heapq
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from regraft import wording
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.lora.extraction.rounds import Unit, form_of
from regraft.lora.extraction.selection import TensorSelection
from regraft.lora.lowrank import LowRank
from regraft.lora.packing import pack
from regraft.tensors.derived import Joined
from regraft.tensors.spec import Spec

HEADROOM = 6
"""A module may get this many times the rank that all could have alike."""
_TRUST = 0.25
_Key = TypeVar("_Key", bound=Hashable)


def costs_of(units: Sequence[Unit], dtype: str) -> dict[Unit, int]:
    """Bytes for each unit of rank."""
    return {unit: unit.elements_per_rank * Spec(dtype, ()).itemsize for unit in units}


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


def bytes_for_factors(selection: TensorSelection, budget: int) -> tuple[TensorSelection, int]:
    """The selection, with embeddings and heads factored if they would not fit whole, and the bytes for factors."""
    dtype = selection.options.dtype
    costs = costs_of(selection.units, dtype)
    needed = sum(cost * (unit.finding.rank or unit.side) for unit, cost in costs.items())
    choices = [selection, selection.with_tables_factored()]
    overheads = [_overhead(choice) for choice in choices]
    least = [
        overhead + sum(costs_of(choice.units, dtype).values())
        for choice, overhead in zip(choices, overheads, strict=True)
    ]
    if budget < min(least):
        raise RegraftError(
            f"--budget {wording.size(budget)} is too small. The minimum, with every module at rank 1, is "
            f"{wording.size(min(least))} ({min(least)} bytes)."
        )
    # Whole tables fit if they leave the layers all that those need, or as much as the tables take themselves.
    fits_whole = budget >= max(least[0], overheads[0] + min(needed, overheads[0] - overheads[1]))
    chosen = 0 if fits_whole or least[0] <= least[1] else 1
    return choices[chosen], budget - overheads[chosen]


def _overhead(selection: TensorSelection) -> int:
    """The header and the whole tensors. The header is sized for full ranks, which have the most digits."""
    pairing, dtype, changes = selection.pairing, selection.options.dtype, {}
    for unit in selection.units:
        blank = Joined(Spec(dtype, (unit.side, 0)), ())
        for name in unit.names:
            changes[name] = LowRank(form_of(pairing, name), pairing.tuned.tensors[name].spec.shape, {0: (blank, blank)})
    files = {"adapter": pack(pairing, changes, selection.whole, dialect=selection.options.format).tensors}
    factors = sum(cost * unit.side for unit, cost in costs_of(selection.units, dtype).items())
    return Plan(files | ({"extra": selection.extra} if selection.extra else {}), {}).nbytes - factors
