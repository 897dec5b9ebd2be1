"""Choosing what stays. Each candidate is the real cut model, and is judged by its divergence on validation text."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine import progress
from regraft.fitting.fit import Stage
from regraft.fitting.kl import NotFiniteError, scores_on
from regraft.fitting.teachers import Teacher, running
from regraft.models.running.model import RunningModel
from regraft.pruning.cuts import Cut
from regraft.pruning.results import Kept
from regraft.workspace import Workspace

_T = TypeVar("_T")
# Of all the texts together: for each of a search's many trials, and for the few that decide.
ROUGH_TOKENS, DECIDING_TOKENS = 512, 2048


@dataclass(frozen=True, eq=False)
class Trials:
    work: Workspace
    teachers: Sequence[Teacher]
    """Those of the user's texts."""

    def started(self, checkpoint: Checkpoint) -> RunningModel:
        return running(self.work, checkpoint, context=self.teachers[0].model.context).start()

    def remembered(self, name: Hashable, compute: Callable[[], _T]) -> _T:
        return self.work.remembered((tuple(teacher.key for teacher in self.teachers), name), compute)

    def divergence(self, name: Hashable, candidate: Callable[[], Checkpoint | None], tokens: int) -> float:
        """It is infinite for a candidate that does not load, or that breaks."""

        def measure() -> float:
            if (checkpoint := candidate()) is None:
                return math.inf
            probes = [teacher.probe(tokens // len(self.teachers)) for teacher in self.teachers]
            with self.started(checkpoint) as model, model.fast(), progress.hidden():
                try:
                    return sum(one.mean_divergence for one in scores_on(model, probes)) / len(probes)
                except NotFiniteError:
                    return math.inf

        return self.remembered((name, tokens), measure)


class Search(Stage):
    """The choice of layers, of experts or of tokens. Making one refuses an amount that cannot be kept."""

    kept: Kept
    """What was asked for, and after `chosen` what was found."""

    @property
    def cuts(self) -> bool:
        return self.kept.kept < self.kept.of

    @abstractmethod
    def outline(self, checkpoint: Checkpoint) -> Cut:
        """A cut of the right size, which no text has chosen."""

    @abstractmethod
    def chosen(self, checkpoint: Checkpoint, trials: Trials) -> Cut: ...
