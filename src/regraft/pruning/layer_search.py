"""Which layers go: one at a time, each the cheapest that is left, or else all in one run, if that costs less."""

import math
from collections.abc import Callable
from functools import cache, partial

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine import progress
from regraft.fitting.cost import Cost, Forecast
from regraft.pruning.cuts import Cut
from regraft.pruning.layers import Layers, Numbers, without_runs
from regraft.pruning.request import Amount
from regraft.pruning.results import KeptLayers
from regraft.pruning.search import DECIDING_TOKENS, ROUGH_TOKENS, Search, Trials

_RETRIALS, _RUNS = 3, 4


class LayerSearch(Search):
    title = "choosing the layers"
    kept: KeptLayers

    def __init__(self, layers: Layers, amount: Amount) -> None:
        self.layers, self._best = layers, layers.outline(amount)
        self.kept = KeptLayers(kept=len(self._best), of=layers.count)
        self._rounds = (layers.count - self.kept.kept) // layers.period
        self._trials = layers.count + (self._rounds - 1) * _RETRIALS + _RUNS

    @property
    def dropped_blocks(self) -> list[str]:
        """By their names in memory. Until the choice, they are those of the outline."""
        return [block for block, layer in self.layers.in_memory.items() if layer not in self._best]

    def cost(self, forecast: Forecast) -> Cost:
        seconds = self._trials * forecast.judging(ROUGH_TOKENS, fast=True).seconds
        return forecast.judging(2 * DECIDING_TOKENS).after(seconds)

    def outline(self, checkpoint: Checkpoint) -> Cut:
        return self.layers.cut(self._best)

    def chosen(self, checkpoint: Checkpoint, trials: Trials) -> Cut:
        layers, every = self.layers, tuple(range(self.layers.count))

        def candidate(kept: Numbers) -> Checkpoint | None:
            return layers.cut(kept).applied_to(checkpoint) if layers.loads(kept) else None

        def loss(kept: Numbers, tokens: int = DECIDING_TOKENS) -> float:
            return trials.divergence(kept, partial(candidate, kept), tokens)

        with progress.steps("Trying layers", self._trials) as advance:

            @cache
            def rough(kept: Numbers) -> float:
                advance(1)
                return loss(kept, ROUGH_TOKENS)

            alone = {first: rough(kept) for first, kept in without_runs(every, layers.period).items()}
            apart = self._greedily(dict(alone), rough)
            runs = without_runs(every, layers.count - self.kept.kept)
            sums = {first: sum(alone[first + n * layers.period] for n in range(self._rounds)) for first in runs}
            run = min((runs[first] for first in sorted(sums, key=sums.__getitem__)[:_RUNS]), key=rough)
        finalists = (kept for kept in dict.fromkeys((run, apart)) if len(kept) == self.kept.kept and layers.loads(kept))
        self._best = best = min(finalists, key=loss, default=self._best)
        self.kept = self.kept.model_copy(update={"dropped": [layer for layer in every if layer not in best]})
        return layers.cut(best)

    def _greedily(self, rises: dict[int, float], loss: Callable[[Numbers], float]) -> Numbers:
        """A layer mostly costs more as others go, so only those that were cheapest when last tried are tried again."""
        kept, reached = tuple(range(self.layers.count)), 0.0
        for _ in range(self._rounds):
            candidates, tried = without_runs(kept, self.layers.period), dict[int, float]()
            for first in sorted(candidates, key=rises.__getitem__):
                if len(tried) == _RETRIALS or rises[first] > min(tried.values(), default=math.inf):
                    break
                rises[first] = loss(candidates[first]) - reached
                tried |= {first: rises[first]} if math.isfinite(rises[first]) else {}
            if not tried:
                break
            first = min(tried, key=tried.__getitem__)
            kept, reached = candidates[first], reached + tried[first]
        return kept
