"""Methods that decide element by element whose change to take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from regraft.merging.methods.averages import total, weighted
from regraft.merging.methods.registry import formula_method
from regraft.merging.methods.task_vectors import agreement
from regraft.merging.methods.whole import Whole

if TYPE_CHECKING:
    from torch import Tensor


@formula_method(reach="elements", most=1)
def nearswap(base: Tensor, models: list[Tensor], *, t: float) -> Tensor:
    """Move each element towards the model's, by t at most."""
    change = models[0] - base
    return base + (t / change.abs().clamp(min=1e-6)).clamp(0, 1) * change


@formula_method(reach="elements", unused=("int8_mask",))
def sce(base: Tensor, models: list[Tensor], *, select_topk: float = 1.0, whole: Whole) -> Tensor:
    """Select where the models differ most, weigh each by its energy there, and elect signs (Wan et al., 2024)."""
    changes = [model - base for model in models]
    if select_topk < 1:
        offsets = [change - changes[0] for change in changes]  # So that equal changes have a variance of exactly 0.
        mean = total(offsets) / len(models)
        variance = total((offset - mean).square() for offset in offsets)
        (varying,) = whole.total(lambda: [variance.count_nonzero()])
        ((threshold,),) = whole.thresholds([variance], [[int(varying * max(select_topk, 0))]])
        changes = [change * whole.within(variance, threshold) for change in changes]
    energies = whole.total(lambda: [change.square().sum() for change in changes]) / whole.size
    shares = energies / energies.sum() if energies.sum() >= 1e-6 else np.full(len(models), 1 / len(models))
    agreeing = agreement(changes)
    kept = [change * agrees for change, agrees in zip(changes, agreeing, strict=True)]
    return base + weighted(kept, shares) / weighted(agreeing, shares).clamp(min=1e-6)


@formula_method(reach="rows", most=1)
def arcee_fusion(base: Tensor, models: list[Tensor], *, whole: Whole) -> Tensor:
    """Take the model's elements where their change is an outlier in importance."""
    (model,) = models
    p, q = model.softmax(-1) + 1e-8, base.softmax(-1) + 1e-8
    importance = (model - base).abs() * (p * (p / q).log()).sum(-1, keepdim=True)
    counts = [whole.size - int(quantile * (whole.size - 1)) for quantile in (0.25, 0.5, 0.75)]
    ((low, median, high),) = whole.thresholds([importance], [counts])
    return model.where(importance >= median.score + 1.5 * (high.score - low.score), base)


@formula_method(reach="elements")
def ram(base: Tensor, models: list[Tensor], *, epsilon: float = 1e-5) -> Tensor:
    """Average each element over the models that changed it."""
    changes, changers = _changes_above(epsilon, base, models)
    return base + total(changes) / changers.clamp(min=1)


@formula_method(reach="elements")
def ramplus_tl(
    base: Tensor, models: list[Tensor], *, r: float = 0.1, alpha: float = 0.2, epsilon: float = 1e-5, whole: Whole
) -> Tensor:
    """ram, with what only one model changed made larger, the more so the more of its change is shared."""
    changes, changers = _changes_above(epsilon, base, models)
    places = (changers > 1, changers == 1)
    counts = whole.total(lambda: [(change * place).count_nonzero() for place in places for change in changes])
    shared, unique = counts.reshape(2, -1)
    alone = weighted(changes, 1 + r * np.minimum(shared / np.maximum(unique, 1), alpha))
    return base + alone.where(changers == 1, total(changes) / changers.clamp(min=1))


def _changes_above(epsilon: float, base: Tensor, models: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Return the changes with their small elements at zero, and how many models changed each element."""
    changes = [change * (change.abs() > epsilon) for change in (model - base for model in models)]
    return changes, total((change != 0).to(base.dtype) for change in changes)
