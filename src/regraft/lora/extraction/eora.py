"""Factors that keep a layer's outputs on real text, rather than its weights.

With C = LLᵀ the second moment of the layer's inputs, the error in its outputs is ‖(Δ − BA)L‖. That is least when B
holds the top left singular vectors of ΔL and A = BᵀΔ (EoRA, arXiv 2410.21271). Where it is known how much each output
matters, the rows of Δ are scaled by that first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from regraft.adapters.adapted import squared_norm
from regraft.delta.difference import Difference, Matrix
from regraft.delta.svd import Operator, Sketch
from regraft.engine.job import Job
from regraft.lora.extraction.svd_jobs import SpilledFactors
from regraft.tensors.derived import spill
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

# Directions that the text never used still get this share of the mean weight.
_INPUT_DAMPING = 0.02
_OUTPUT_DAMPING = 0.1
_ENERGY_PROBES = 32
_GRAM_COLUMNS = 2048
_DENSE_FROM = 3  # Once the rank is a third of the side, iterating costs more than one eigendecomposition.
MOMENT_COPIES = 3
"""The moment, its damped copy and their root."""


@dataclass(frozen=True)
class LayerStatistics:
    moment: Value
    """Of the inputs: a matrix, or its diagonal."""
    sensitivity: Value | None
    inputs_are_rows: bool


def ordered_job(
    matrix: Matrix, rank: int, weights: LayerStatistics | None, scratch: Path
) -> Job[tuple[SpilledFactors, list[float]]]:
    holds = MOMENT_COPIES * weights.moment.spec.nbytes if weights else 0
    return matrix.job(fit_in_order, rank, weights, scratch, rank=rank, holds=holds)


def fit_in_order(
    reader: Reader, matrix: Matrix, rank: int, weights: LayerStatistics | None, scratch: Path
) -> tuple[SpilledFactors, list[float]]:
    """Factors whose first k components are the best of rank k, and what each component gains.

    A gain is in squared error of the outputs with `weights`, and of the weight itself without.
    """
    difference = Difference(reader, matrix)
    operator = _Weighted(difference, weights) if weights else None
    if _DENSE_FROM * rank >= min(difference.rows, difference.columns):
        vectors, gains = _by_gram_matrix(operator or difference, rank)
        left, right = (
            operator.factors(vectors) if operator else _balanced(vectors, difference.transposed_times(vectors))
        )
    else:
        sketch = Sketch(operator or difference, rank)
        sketch.converge(rank)
        left, right = operator.factors(sketch.left_vectors(rank)) if operator else sketch.factors(rank)
        gains = [value**2 for value in sketch.values[:rank]]
    fit = SpilledFactors(spill(scratch, left), spill(scratch, right), difference.residual(left, right))
    return fit, gains


class _Weighted:
    """D·Δ·L, with Δ taken as outputs by inputs."""

    def __init__(self, difference: Difference, weights: LayerStatistics) -> None:
        self.seed, self.device, self._flipped = difference.seed, difference.device, weights.inputs_are_rows
        step = -1 if self._flipped else 1
        products: list[Callable[[Tensor], Tensor]] = [difference.times, difference.transposed_times]
        self.rows, self.columns = (difference.rows, difference.columns)[::step]
        self._forward, self._backward = products[::step]

        whole = difference.reader.whole
        self._root = _root(whole(weights.moment))
        self._scale = self._root.new_ones(self.rows)
        if weights.sensitivity is not None:
            self._scale = _damped(whole(weights.sensitivity), _OUTPUT_DAMPING).sqrt()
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


def _damped(diagonal: Tensor, share: float) -> Tensor:
    return diagonal + share * diagonal.mean() + 1e-20


def _root(moment: Tensor) -> Tensor:
    if moment.ndim == 1:
        return _damped(moment, _INPUT_DAMPING).sqrt()
    damped = moment.cpu().clone()
    damped.diagonal().copy_(_damped(damped.diagonal(), _INPUT_DAMPING))
    root: Tensor = torch.linalg.cholesky(damped)
    return root.to(moment.device)
