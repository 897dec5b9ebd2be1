"""Rounding a computed model for saving, and choosing a dtype in which its update survives. Choosing needs no torch."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint, Unrounded
from regraft.checkpoint.config import with_dtype
from regraft.engine.job import Job, seed_for
from regraft.engine.runner import Runner
from regraft.tensors.arrays import as_singles, read_singles, rounded_bytes
from regraft.tensors.names import is_inner
from regraft.tensors.reader import Reader
from regraft.tensors.spec import DTypeRule
from regraft.tensors.value import Value

MOST_LOST = 0.25
"""A dtype keeps an update if its rounding error is no more than this share of the update, by their norms."""
FP32_NOISE = 1e-6
"""A change of this relative size may be only the order of a sum."""
_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 8, 1 << 14


class _Squares(NamedTuple):
    update: float
    error: float


def for_saving(runner: Runner, checkpoint: Checkpoint, dtype: str | None = None) -> Checkpoint:
    """The model rounded once: to `dtype`, else to its own dtypes, or to fp32 where those would lose its update."""
    if dtype is None and (note := why_widened(runner, checkpoint)):
        checkpoint, dtype = replace(checkpoint, notes=(*checkpoint.notes, note)), "float32"
    return rounded_to(checkpoint, dtype)


def rounded_to(checkpoint: Checkpoint, dtype: str | None = None) -> Checkpoint:
    """The model in `dtype`, or in its own dtypes."""
    from regraft.tensors.derived import cast

    rule = DTypeRule(checkpoint.dtype, dtype)
    tensors = {key: cast(value, rule.of(checkpoint.saved_spec(key)), key) for key, value in checkpoint.tensors.items()}
    rounded = replace(checkpoint, tensors=tensors, unrounded={})
    return rounded.with_config(with_dtype(rounded.config, dtype)) if dtype else rounded


def why_widened(runner: Runner, checkpoint: Checkpoint) -> str | None:
    """A note for the user, if the model must be saved in fp32 to keep its update."""
    lost = estimated_loss(runner, checkpoint)
    if lost is None or lost <= MOST_LOST:
        return None
    return (
        f"Rounding to {checkpoint.dtype} would put the change off by about {wording.percent(lost)}, so the output is "
        "float32. --dtype sets another."
    )


def loss_warning(lost: float | None, dtype: str | None) -> list[str]:
    """For a `dtype` that the user asked for, and that has lost this share of the update."""
    if dtype is None or lost is None or lost <= MOST_LOST:
        return []
    return [
        f"The change is small for {dtype}: rounding puts it off by about {wording.percent(lost)}. "
        "Use --dtype float32 to keep it."
    ]


def estimated_loss(runner: Runner, checkpoint: Checkpoint) -> float | None:
    """The error that saving would make as a share of the update, from some of the tensors that have one."""
    tensors, unrounded = checkpoint.tensors, checkpoint.unrounded

    def order(name: str) -> tuple[bool, int]:
        """The layers' matrices hold most of a model, and are quicker to compute than its embedding."""
        return len(tensors[name].spec.shape) < 2 or not is_inner(name), seed_for(0, name)

    names = sorted((name for name in unrounded if unrounded[name].origins and tensors[name].spec.numel), key=order)
    samples: list[_Squares] = []
    for first in range(0, len(names), _SAMPLED_TENSORS):
        jobs = [Job(_sample, (tensors[name], unrounded[name]), 1) for name in names[first : first + _SAMPLED_TENSORS]]
        samples += filter(None, runner.run(None, jobs))
        if len(samples) >= _SAMPLED_TENSORS:
            break
    update = sum(sample.update for sample in samples)
    return math.sqrt(sum(sample.error for sample in samples) / update) if update else None


def _sample(reader: Reader, value: Value, unrounded: Unrounded) -> _Squares | None:
    """The squared norms in the whole tensor, as its middle shows them. None if it is one of its origins there."""
    start = max(value.spec.numel - _SAMPLED_ELEMENTS, 0) // 2
    span = range(start, min(start + _SAMPLED_ELEMENTS, value.spec.numel))
    exact = read_singles(reader, value, span)

    def squared_distance(other: object) -> float:
        return float(np.square(exact.astype(np.float64) - np.asarray(other)).sum()) * value.spec.numel / len(span)

    update = min(squared_distance(read_singles(reader, origin, span)) for origin in unrounded.origins)
    if update <= FP32_NOISE**2 * squared_distance(0):
        return None
    return _Squares(update, squared_distance(as_singles(rounded_bytes(exact, unrounded.dtype), unrounded.dtype)))
