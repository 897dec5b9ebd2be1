"""A cut: which numbered modules stay, which entries of a tensor, and the side files that then describe the model."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.models.roles import expert_of
from regraft.tensors.derived import axis_moved, concatenated, narrowed
from regraft.tensors.names import layer_of
from regraft.tensors.rows import gather_rows
from regraft.tensors.value import Value

_MOST_RUNS = 128


@dataclass(frozen=True, eq=False)
class Pick:
    """The entries that a tensor keeps along one axis."""

    axis: int
    indexes: NDArray[np.int64]

    @classmethod
    def of_parts(cls, axis: int, kept: Iterable[int], width: int = 1, tail: Iterable[int] = ()) -> Self:
        """Where each layer, expert or token has `width` entries side by side, and those in `tail` belong to none."""
        return cls(axis, np.array([*(part * width + offset for part in kept for offset in range(width)), *tail]))

    def taken_from(self, value: Value) -> Value:
        runs = np.split(self.indexes, np.flatnonzero(np.diff(self.indexes) != 1) + 1)
        if math.prod(value.spec.shape[: self.axis]) > 1 and len(runs) <= _MOST_RUNS:  # So it streams.
            parts = [narrowed(value, self.axis, int(run[0]), len(run)) for run in runs]
            return concatenated(parts, self.axis, value.spec.dtype)
        return axis_moved(gather_rows([axis_moved(value, self.axis, 0)], self.indexes), 0, self.axis)


@dataclass(frozen=True, eq=False)
class Cut:
    """All names are those on disk, before the cut."""

    part: str
    """What it takes out: layers, experts or tokens."""
    files: SideFiles
    picks: Mapping[str, Pick]
    numbers: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """For each list of layers or of experts that changes, the new number of each that stays."""

    def renamed(self, name: str) -> str | None:
        """The new name of a tensor or a module, or None if it goes."""
        place, expert = layer_of(name), expert_of(name)
        if place and place.stack in self.numbers:
            prefix, number = place.stack, self.numbers[place.stack].get(place.layer)
        elif expert and expert.experts in self.numbers:
            prefix, number = expert.experts, self.numbers[expert.experts].get(expert.number)
        else:
            return name
        return None if number is None else prefix + re.sub("[0-9]+", str(number), name.removeprefix(prefix), count=1)

    def applied_to(self, checkpoint: Checkpoint) -> Checkpoint:
        tensors = {
            renamed: self.picks[name].taken_from(value) if name in self.picks else value
            for name, value in checkpoint.tensors.items()
            if (renamed := self.renamed(name))
        }
        return replace(checkpoint, tensors=tensors, files=self.files)


def renumbering(kept: Iterable[int]) -> dict[int, int]:
    return {old: new for new, old in enumerate(kept)}
