"""Methods that take each change as a matrix, and work on its singular vectors.

Each is a function from the changes to one change. None depends on the bases in which those are written, so the changes
of LoRAs can be given in their small core space, where they have the same result (Panariello et al., 2025).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from regraft.merging.methods.averages import total
from regraft.merging.methods.registry import Arguments, Arithmetic, Reach, described_method
from regraft.merging.methods.task_vectors import TaskVectorSum
from regraft.merging.methods.whole import Each, Whole

if TYPE_CHECKING:
    from torch import Tensor

# A singular value below this share of the largest is rounding. Its direction is arbitrary, and must not be amplified.
_NULL = 1e-5


@dataclass(frozen=True)
class Spectral(Arithmetic):
    combine: Callable[..., Tensor]
    """It takes the changes as [out, in], the smaller of the layer's two sizes, and the settings."""
    weights: Each
    scale: float
    settings: tuple[float, ...] = ()
    is_stack: bool = False
    is_transposed: bool = False
    """These two say how the tensor holds its matrices."""

    @property
    def for_other_tensors(self) -> TaskVectorSum:
        """What is not a matrix gets the mean change."""
        return TaskVectorSum(self.weights, self.scale, normalize=True)

    @property
    def reach(self) -> Reach:
        return "rows" if self.is_stack else "tensor"

    def apply(self, base: Tensor | None, models: list[Tensor], whole: Whole) -> Tensor:
        assert base is not None
        result = base.clone().view(-1, *base.shape[-2:])
        for place, matrix in enumerate(result):
            matrix += self.change([model.view(result.shape)[place] - matrix for model in models], min(matrix.shape))
        return result.view(base.shape)

    def change(self, changes: list[Tensor], full_rank: int) -> Tensor:
        """Merge one matrix's changes. Only the ratios of the weights count: equal ones give the published method."""
        factor = sum(map(bool, self.weights)) / sum(self.weights)
        scaled = [change * (weight * factor) for change, weight in zip(changes, self.weights, strict=True) if weight]
        if not any(change.any() for change in scaled):
            return scaled[0]
        if self.is_transposed:
            return self.scale * self.combine([change.T for change in scaled], full_rank, *self.settings).T
        return self.scale * self.combine(scaled, full_rank, *self.settings)


def _check(arguments: Arguments) -> Iterator[tuple[str, str]]:
    if sum(arguments["weight"]) <= 0:
        yield "The weights must have a sum above 0", "Only their ratios count; lambda scales the result."
    if not 0 <= arguments.get("common", 0) <= 1:
        yield f"common must be a share from 0 to 1, and is {arguments['common']:g}", ""
    if arguments.get("time", 0) < 0:
        yield f"time must not be negative, and is {arguments['time']:g}", ""


_spectral = described_method(base="required", check=_check)


@_spectral
def tsv(weight: Each = (1.0,), *, lambda_: float = 1.0) -> Spectral:
    """Keep each change's top singular vectors, and make those of all the models orthogonal (Gargiulo et al., 2025)."""
    return Spectral(_orthogonalised_tops, weight, lambda_)


@_spectral
def iso_c(weight: Each = (1.0,), *, lambda_: float = 1.0) -> Spectral:
    """Give the sum of the changes a flat spectrum (Marczak et al., 2025)."""
    return Spectral(_isotropic, weight, lambda_, (1.0,))


@_spectral
def iso_cts(weight: Each = (1.0,), *, lambda_: float = 1.0, common: float = 0.8) -> Spectral:
    """Do as iso_c does, with the sum's weakest directions replaced by each model's own (Marczak et al., 2025)."""
    return Spectral(_isotropic, weight, lambda_, (common,))


@_spectral
def wudi(weight: Each = (1.0,), *, lambda_: float = 1.0, time: float = 300.0) -> Spectral:
    """Make the merged change act as each model's does, on the inputs that it responds to (Cheng et al., 2025)."""
    return Spectral(_least_interference, weight, lambda_, (time,))


def _orthogonalised_tops(changes: list[Tensor], full_rank: int) -> Tensor:
    left, values, right = _side_by_side([_svd(change, max(full_rank // len(changes), 1)) for change in changes])
    return _polar(left) * values @ _polar(right)


def _isotropic(changes: list[Tensor], full_rank: int, common: float) -> Tensor:
    left, values, right = _svd(total(changes))
    if not len(values):
        return total(changes)
    each = min(round((len(values) - int(common * len(values))) / len(changes)), len(values) // len(changes))
    if each:
        shared = len(values) - each * len(changes)
        left, largest = left[:, :shared], float(values[0])
        rests = [_svd(change - left @ (left.T @ change), each, largest) for change in changes]
        left, values, right = _side_by_side([(left, values[:shared], right[:shared]), *rests])
        left, right = _polar(left), _polar(right)
    return values.mean() * left @ right


def _least_interference(changes: list[Tensor], full_rank: int, time: float) -> Tensor:
    """Descend Σ‖(δ − δᵢ)δᵢᵀ‖² / ‖δᵢ‖² from the sum of the changes, for this long.

    The gradient flow has a closed form. Stopping early does better than the minimum, which a long time gives.
    """
    import torch

    start, descent, gram = total(changes), 0 * changes[0], changes[0].new_zeros([changes[0].shape[1]] * 2)
    for change in (change for change in changes if change.any()):
        inputs = change.T @ change / change.square().sum()
        descent += (change - start) @ inputs
        gram += inputs
    rates, basis = torch.linalg.eigh(gram)
    steps = (-torch.expm1(-time * rates) / rates).where(rates > _NULL / 10 * rates[-1], 0)
    moved: Tensor = descent @ basis * steps @ basis.T
    return start + moved


def _svd(matrix: Tensor, most: int | None = None, largest: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """Return the largest singular triplets, without those that are null beside the first or beside `largest`."""
    import torch

    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    kept = int((values[:most] > _NULL * max(float(values[0]), largest)).sum())
    return left[:, :kept], values[:kept], right[:kept]


def _polar(matrix: Tensor) -> Tensor:
    left, _, right = _svd(matrix)
    return left @ right


def _side_by_side(triplets: list[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    import torch

    left, values, right = zip(*triplets, strict=True)
    return torch.cat(left, dim=1), torch.cat(values), torch.cat(right)
