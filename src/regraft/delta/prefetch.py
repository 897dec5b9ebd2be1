"""Work on a pair of models that can start before their class is known.

Importing torch and a model class takes seconds, on one core. Meanwhile the other cores hash the inputs, and then
measure the weights that have one name and shape on both sides.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from regraft.engine.digests import hash_jobs
from regraft.engine.job import seed_for
from regraft.engine.runner import Runner
from regraft.inputs import Model
from regraft.tensors.names import is_inner
from regraft.tensors.value import Value

if TYPE_CHECKING:
    from regraft.delta.difference import Matrix


def start_torch(runner: Runner, device: str, base: Model, tuned: Model) -> None:
    values = (value for _, *pair in _namesakes(base, tuned) for value in pair)
    with runner.ahead(hash_jobs(values)):
        runner.use_torch(device)
        from regraft.delta.difference import is_fused

        # Here rather than in a job, where it would be imported at the same time as transformers.
        if any(is_fused(matrix, runner.device) for _, matrix in likely_layers(base, tuned, seed=0)):
            import regraft.delta.difference_kernel  # noqa: F401


def likely_layers(base: Model, tuned: Model, seed: int) -> list[tuple[str, Matrix]]:
    """A guess at the weights of inner layers. A wrong one costs a little time and nothing else."""
    from regraft.delta.difference import KEPT_ELEMENTS, Matrix

    if base.adapters or tuned.adapters:
        return []
    return [
        (key, Matrix(old, new, new.spec.shape[0], seed_for(seed, key)))
        for key, old, new in _namesakes(base, tuned)
        if len(new.spec.shape) == 2 and 0 < new.spec.numel <= KEPT_ELEMENTS and is_inner(key)
    ]


def _namesakes(base: Model, tuned: Model) -> Iterator[tuple[str, Value, Value]]:
    for key, new in tuned.base.tensors.items():
        if (old := base.base.tensors.get(key)) and old.spec.shape == new.spec.shape:
            yield key, old, new
