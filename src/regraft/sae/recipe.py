"""Which features and windows go into a bank. For a seed, they are those of maemm's own recipe."""

import math
import random
from dataclasses import dataclass
from typing import Literal

import numpy as np

from regraft.errors import RegraftError
from regraft.sae.arguments import require_at_least
from regraft.sae.top_windows import Array

SHORTEST_TEXT = 3


@dataclass(frozen=True)
class BankRecipe:
    n_features: int
    targets: int
    min_act: float
    eval_frac: float
    seed: int
    direction: Literal["encoder", "decoder"]

    def __post_init__(self) -> None:
        require_at_least(0, n_features=self.n_features)
        require_at_least(1, targets=self.targets)
        if not (math.isfinite(self.min_act) and self.min_act >= 0):
            raise RegraftError(f"--min-act must be 0 or more, not {self.min_act}.")
        if not 0 <= self.eval_frac <= 1:
            raise RegraftError(f"--eval-frac must be from 0 to 1, not {self.eval_frac}.")
        if self.direction not in ("encoder", "decoder"):
            raise RegraftError(f"--direction must be encoder or decoder, not {self.direction!r}.")

    def split(self, alive: list[int]) -> tuple[list[int], list[int]]:
        """The training features and the held-out ones."""
        chooser = random.Random(self.seed)
        chosen = chooser.sample(alive, self.n_features) if 0 < self.n_features < len(alive) else list(alive)
        chooser.shuffle(chosen)
        held_out = int(len(chosen) * self.eval_frac)
        return sorted(chosen[held_out:]), sorted(chosen[:held_out])

    def slots(self, peaks: Array, features: Array) -> Array:
        """These features' best windows, feature by feature, as indexes into the flattened peaks."""
        best = np.argsort(-peaks[features], axis=1, kind="stable")[:, : self.targets]
        slots: Array = (features[:, None] * peaks.shape[1] + best).reshape(-1)
        return slots[np.flatnonzero(peaks.take(slots) > 0)]
