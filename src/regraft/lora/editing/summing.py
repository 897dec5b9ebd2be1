"""The job that adds one module's terms and, if asked, cuts the sum down."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from regraft.adapters.adapted import Form
from regraft.lora.algebra import balanced, decompose, squared_distance, with_doubles
from regraft.lora.editing.terms import Term
from regraft.tensors.derived import rounded, spill
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value


@dataclass(frozen=True)
class Cut:
    rank: int | None
    energy: float | None
    dtype: str


@dataclass(frozen=True)
class Sum:
    parts: dict[int, tuple[Value, Value]]
    energy: float
    residual: float


def add_terms(reader: Reader, name: str, terms: tuple[Term, ...], cut: Cut, scratch: Path) -> Sum:
    """The sum of products is the product of the factors set side by side, so it is exact."""

    def wide(value: Value) -> Tensor:
        return with_doubles(reader.whole(value))

    parts: dict[int, tuple[Value, Value]] = {}
    energy = residual = 0.0
    for expert in range(terms[0].experts):
        pairs = [Form.PLAIN.unpack(wide(term.factors.a), wide(term.factors.b), term.experts, expert) for term in terms]
        left = torch.cat([b.double() * term.scale for (b, _), term in zip(pairs, terms, strict=True)], dim=1)
        exact = left, torch.cat([a.double() for _, a in pairs])
        energies = decompose(*exact)[1].square()
        rank = cut.rank or (_rank_keeping(energies, cut.energy) if cut.energy else None)
        kept = exact if rank is None or rank >= left.shape[1] else balanced(*exact, rank)
        b, a = (rounded(factor, getattr(torch, cut.dtype), name) for factor in kept)
        parts[expert] = spill(scratch, b), spill(scratch, a)
        energy += float(energies.sum())
        residual += squared_distance(exact, (b, a))
    return Sum(parts, energy, residual)


def weighted_sum(tensors: list[Tensor], weights: tuple[float, ...], dtype: str, name: str) -> Tensor:
    total = torch.stack(
        [weight * with_doubles(tensor).double() for weight, tensor in zip(weights, tensors, strict=True)]
    ).sum(0)
    return rounded(total, getattr(torch, dtype), name)


def _rank_keeping(energies: Tensor, share: float) -> int:
    return min(int((energies.cumsum(0) < share * energies.sum() * (1 - 1e-12)).sum()) + 1, len(energies))
