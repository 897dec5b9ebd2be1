"""Factors that keep a layer's outputs on real text, rather than its weights.

With H = LLᵀ the Hessian of the layer's inputs, the error in its outputs is ‖(Δ − BA)L‖. That is least when B
holds the top left singular vectors of ΔL and A = BᵀΔ (EoRA, arXiv 2410.21271). Where it is known how much each output
matters, the rows of Δ are scaled by that first.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.adapters.adapted import squared_norm
from regraft.delta.svd import Operator, Sketch
from regraft.fitting.hessians import Hessian, damped

_INPUT_DAMPING, _OUTPUT_DAMPING = 0.05, 0.1
_ENERGY_PROBES = 32
_GRAM_COLUMNS = 2048
_DENSE_FROM = 3  # Once the rank is a third of the side, iterating costs more than one eigendecomposition.


def best_factors(change: Tensor, hessian: Hessian, rank: int) -> tuple[Tensor, Tensor]:
    """A and B for a change that is in memory, as [out, in]."""
    operator = _InMemory(change, len(change), change.shape[1], squared_norm(change), 0, str(change.device))
    b, a, _ = ordered_factors(operator, min(rank, *change.shape), root_of(hessian))
    return a, b


def root_of(hessian: Hessian | Tensor) -> Tensor:
    """L, from a Hessian or from the diagonal that an embedding has for one."""
    if isinstance(hessian, Hessian):
        return hessian.sure_factor(_INPUT_DAMPING).lower
    return (damped(hessian, _INPUT_DAMPING) + _INPUT_DAMPING * hessian.mean()).sqrt()


def ordered_factors(
    change: Operator,
    rank: int,
    root: Tensor | None,
    sensitivity: Tensor | None = None,
    *,
    inputs_are_rows: bool = False,
) -> tuple[Tensor, Tensor, list[float]]:
    """`left @ right`, whose first k components are the best of rank k, and what each component gains.

    A gain is in squared error of the outputs with the `root_of` a Hessian, and of the weight itself without.
    """
    weighted = None if root is None else _Weighted(change, root, sensitivity, inputs_are_rows)
    if _DENSE_FROM * rank >= min(change.rows, change.columns):
        vectors, gains = _by_gram_matrix(weighted or change, rank)
        return *(weighted.factors(vectors) if weighted else _balanced(vectors, change.transposed_times(vectors))), gains
    sketch = Sketch(weighted or change, rank)
    sketch.converge(rank)
    left, right = weighted.factors(sketch.left_vectors(rank)) if weighted else sketch.factors(rank)
    return left, right, [value**2 for value in sketch.values[:rank]]


@dataclass
class _InMemory:
    matrix: Tensor
    rows: int
    columns: int
    energy: float
    seed: int
    device: str

    def times(self, right: Tensor) -> Tensor:
        return right @ self.matrix.T

    def transposed_times(self, left: Tensor) -> Tensor:
        return left @ self.matrix


class _Weighted:
    """D·Δ·L, with Δ taken as outputs by inputs."""

    def __init__(self, difference: Operator, root: Tensor, sensitivity: Tensor | None, is_flipped: bool) -> None:
        self.seed, self.device, self._flipped = difference.seed, difference.device, is_flipped
        step = -1 if self._flipped else 1
        products: list[Callable[[Tensor], Tensor]] = [difference.times, difference.transposed_times]
        self.rows, self.columns = (difference.rows, difference.columns)[::step]
        self._forward, self._backward = products[::step]

        self._root = root
        self._scale = self._root.new_ones(self.rows)
        if sensitivity is not None:
            self._scale = (sensitivity + _OUTPUT_DAMPING * sensitivity.mean() + 1e-20).sqrt()
        # An estimate is enough to decide when to stop iterating.
        generator = torch.Generator().manual_seed(self.seed + 1)
        probes = torch.randn(_ENERGY_PROBES, self.rows, generator=generator, dtype=torch.float32)
        self.energy = squared_norm(self.transposed_times(probes.sign().to(self.device))) / _ENERGY_PROBES

    def times(self, right: Tensor) -> Tensor:
        return self._forward(right * self._root if self._root.ndim == 1 else right @ self._root.T) * self._scale

    def transposed_times(self, left: Tensor) -> Tensor:
        product = self._backward(left * self._scale)
        return product * self._root if self._root.ndim == 1 else product @ self._root

    def factors(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Δ projected onto these output directions, in the stored weight's own orientation."""
        left, right = _balanced(vectors / self._scale, self._backward(vectors * self._scale))
        return (right.T, left.T) if self._flipped else (left, right)


def _balanced(b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Factors of bᵀ·a in which each component has the same norm on both sides."""
    balance = (a.norm(dim=1, keepdim=True) / b.norm(dim=1, keepdim=True).clamp(min=1e-20)).sqrt().clamp(min=1e-20)
    return (b * balance).T, a / balance


def _by_gram_matrix(operator: Operator, rank: int) -> tuple[Tensor, list[float]]:
    """The leading left singular vectors as rows, and their squared values, from the smaller Gram matrix."""
    is_tall = operator.rows > operator.columns
    identity = torch.eye(min(operator.rows, operator.columns), dtype=torch.float32, device=operator.device)
    wide = (operator.times if is_tall else operator.transposed_times)(identity)
    # Squaring halves the digits, and a few huge activations make the spectrum steep, so this is in fp64.
    gram = torch.zeros(len(wide), len(wide), dtype=torch.float64)
    for part in wide.split(_GRAM_COLUMNS, dim=1):
        doubles = part.cpu().double()
        gram.addmm_(doubles, doubles.T)
    values, vectors = torch.linalg.eigh(gram)
    values, vectors = values.flip(0)[:rank].clamp(min=0), vectors.flip(1)[:, :rank].T.float().to(wide.device)
    return torch.nn.functional.normalize(vectors @ wide, dim=1, eps=1e-30) if is_tall else vectors, values.tolist()
