"""Interpolation on the sphere. Each result is a weighted sum, whose weights follow from the inner products."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from regraft.merging.methods.averages import sums_to_zero, weighted
from regraft.merging.methods.registry import Arguments, Arithmetic, described_method, formula_method
from regraft.merging.methods.whole import Each, Floats, Whole

if TYPE_CHECKING:
    from torch import Tensor

_COLLINEAR = 1 - 1e-6


def arc_weights(aa: Any, ab: Any, bb: Any, t: float, straight: float) -> tuple[Floats, Floats]:
    """The weights of a and b at the share t of the arc between them; of the line, where |cos θ| exceeds `straight`."""
    cosine = ab / np.maximum(np.sqrt(aa * bb), 1e-30)
    on_line = np.abs(cosine) > straight
    angle = np.arccos(np.where(on_line, 0, cosine))
    first, second = (np.where(on_line, share, np.sin(share * angle) / np.sin(angle)) for share in (1 - t, t))
    return first, second


@dataclass(frozen=True)
class Arc(Arithmetic):
    """The point at `t` between the base and one model, as `arc_weights` places it."""

    t: float
    straight: float

    def weights(self, aa: float, ab: float, bb: float) -> tuple[Floats, Floats]:
        """Return the weights of the base (a) and of the model (b)."""
        return arc_weights(aa, ab, bb, self.t, self.straight)

    def apply(self, base: Tensor | None, models: list[Tensor], whole: Whole) -> Tensor:
        assert base is not None
        (aa, ab), (_, bb) = whole.gram([base, *models])
        return weighted([base, *models], self.weights(aa, ab, bb))

    @property
    def measured_by(self) -> Hashable:
        return ()


@described_method(base="required", most=1)
def slerp(*, t: float) -> Arc:
    """The point at t on the arc from the base to the model (Shoemake, 1985)."""
    return Arc(t, straight=0.9995)


@formula_method(reach="rows", least=2, most=2, base_optional=True)
def nuslerp(
    base: Tensor,
    models: list[Tensor],
    weight: Each,
    *,
    nuslerp_flatten: bool = True,
    nuslerp_row_wise: bool = False,
    whole: Whole,
) -> Tensor:
    """slerp between two models' changes, for the whole tensor or vector by vector."""
    a, b = (model - base for model in models)
    pairs = ((a, a), (a, b), (b, b))
    if nuslerp_flatten:
        aa, ab, bb = whole.total(lambda: [(x * y).sum() for x, y in pairs])
    elif nuslerp_row_wise:
        aa, ab, bb = whole.total(lambda: [(x * y).sum(0) for x, y in pairs])
    else:
        aa, ab, bb = ((x * y).sum(-1, keepdim=True).cpu().double().numpy() for x, y in pairs)
    t = 0.5 if abs(sum(weight)) < 1e-6 else weight[1] / sum(weight)
    return base + weighted([a, b], arc_weights(aa, ab, bb, t, _COLLINEAR))


def _check_sum(arguments: Arguments) -> Iterator[tuple[str, str]]:
    if arguments["normalize_weights"] and sums_to_zero(arguments["weight"]):
        yield "The weights sum to 0, so they cannot be normalised", "Change them, or set normalize_weights: false."


@formula_method(reach="elements", base_optional=True, check=_check_sum)
def multislerp(
    base: Tensor, models: list[Tensor], weight: Each, *, normalize_weights: bool = True, eps: float = 1e-8, whole: Whole
) -> Tensor:
    """The changes' mean direction, at their mean length."""
    changes = [model - base for model in models]
    weights = np.array(weight) / (sum(weight) if normalize_weights else 1)
    gram = whole.gram(changes)
    norms = np.sqrt(gram.diagonal())
    direction = weights / np.maximum(norms + eps, 1e-30)
    length = _norm(direction, gram)
    if length < max(eps, 1e-6):  # The directions cancel, and there is no mean of them.
        return base + weighted(changes, weights)
    return base + weighted(changes, direction / length * (weights @ norms))


@formula_method(reach="elements")
def karcher(models: list[Tensor], *, max_iter: int = 10, tol: float = 1e-5, whole: Whole) -> Tensor:
    """The direction with the least squared angle to the models, at their mean length (Karcher, 1977)."""
    gram = whole.gram(models)
    norms = np.sqrt(gram.diagonal())
    # A vector is held as its weights on the models. One of length zero has no direction, and no vote.
    units = np.diag(1 / np.where(norms > 0, norms, np.inf))[norms > 0]
    if not len(units):
        return models[0]
    mean = units.mean(0) if _norm(units.mean(0), gram) > max(tol, 1e-6) else units[0]
    mean = mean / _norm(mean, gram)
    for _ in range(int(max_iter)):
        cosines = np.clip(units @ gram @ mean, -1, 1)
        stretch = np.where(cosines > -_COLLINEAR, 1 / np.sinc(np.arccos(cosines) / np.pi), 0)  # θ / sin θ
        step = (stretch[:, None] * (units - np.outer(cosines, mean))).mean(0)
        if (length := _norm(step, gram)) <= tol:
            break
        mean = mean * np.cos(length) + step / length * np.sin(length)
    return weighted(models, mean * norms.mean())


def _norm(weights: Floats, gram: Floats) -> float:
    return float(np.sqrt(max(float(weights @ gram @ weights), 0.0)))
