"""Which experts stay: the best by whichever way of scoring them does best on validation text."""

import math
from functools import partial

import torch

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.fitting.cost import Cost, Forecast
from regraft.models.running.examples import WAVE_TOKENS
from regraft.pruning.cuts import Cut
from regraft.pruning.experts import Experts
from regraft.pruning.request import Amount
from regraft.pruning.results import KeptExperts
from regraft.pruning.saliency import SCORES, saliencies
from regraft.pruning.search import DECIDING_TOKENS, Search, Trials
from regraft.workspace import Workspace


class ExpertSearch(Search):
    title = "choosing the experts"
    kept: KeptExperts

    def __init__(self, work: Workspace, checkpoint: Checkpoint, amount: Amount) -> None:
        self.work, experts = work, Experts.of(work, checkpoint)
        self.kept = KeptExperts(kept=experts.kept(amount), of=experts.count)

    def cost(self, forecast: Forecast) -> Cost:
        trials = len(SCORES) * forecast.judging(DECIDING_TOKENS, fast=True).seconds
        seconds = forecast.passes(forecast.fitting_tokens, fast=True) + forecast.judging(DECIDING_TOKENS).seconds
        return Cost(seconds + trials, forecast.judging(min(forecast.fitting_tokens, WAVE_TOKENS)).memory)

    def outline(self, checkpoint: Checkpoint) -> Cut:
        experts = Experts.of(self.work, checkpoint)
        if experts.drafts:
            self.work.notes.append(
                "The draft head is not run, so its experts were not scored. It may guess worse, which only costs speed."
            )
        return experts.cut(dict.fromkeys(experts.layers, experts.best(torch.zeros(experts.count), self.kept.kept)))

    def chosen(self, checkpoint: Checkpoint, trials: Trials) -> Cut:
        experts = Experts.of(self.work, checkpoint)

        def choices() -> dict[str, dict[str, list[int]]]:
            with trials.started(checkpoint) as model:
                scores = saliencies(experts, model, trials.teachers)
            return {way: {at: experts.best(one, self.kept.kept) for at, one in scores[way].items()} for way in scores}

        by_way = trials.remembered("experts", choices)
        tried = {
            way: trials.divergence(str(choice), partial(experts.cut(choice).applied_to, checkpoint), DECIDING_TOKENS)
            for way, choice in by_way.items()
        }
        best = by_way[min(tried, key=tried.__getitem__)]
        finite = {way: divergence for way, divergence in tried.items() if math.isfinite(divergence)}
        self.kept = self.kept.model_copy(update={"by_layer": best, "tried": finite})
        return experts.cut(best)
