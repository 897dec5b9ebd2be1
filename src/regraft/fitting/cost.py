"""What a fit will take, worked out before it starts from one timed block."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from regraft import wording
from regraft.engine.memory import Budget
from regraft.engine.progress import Planned
from regraft.fitting.forms import Form
from regraft.fitting.results import FitCost
from regraft.fitting.teachers import KEPT_LOGITS, Teacher
from regraft.fitting.text import held_out_tokens
from regraft.models.running.examples import BATCH_TOKENS, DECODER, ENCODER, Batch, Example
from regraft.models.running.memory import Footprint
from regraft.models.running.model import RunningModel

_SECONDS_PER_LOGIT = 4e-9  # To save one, read it back and take the divergence.
_MOST_TIMINGS, _TIMING_SECONDS = 5, 0.25
_BYTES_PER_SECOND = 1.5e9  # Of weights that have to be computed or written.
KEPT_BY_ALLOCATOR = 300_000_000  # Freed memory is only handed back after each block if there is a cap to keep.


class Cost(NamedTuple):
    seconds: float
    memory: int
    """The least that it needs."""
    scratch: int = 0
    prefers: int = 0
    """Further memory that it takes if there is room, to be faster."""

    def after(self, seconds: float) -> "Cost":
        return self._replace(seconds=self.seconds + seconds)


class Stages:
    """The parts of a fit, each with its key for `progress.stage`, its title and its cost."""

    def __init__(self, steps: list[str], each: list[tuple[object, str, Cost]], budget: Budget) -> None:
        self.planned = [Planned(key, title, cost.seconds) for key, title, cost in each]
        costs = [cost for *_, cost in each]
        peaks = (cost.memory + cost.prefers * budget.fits(cost.memory + cost.prefers) for cost in costs)
        seconds, scratch = sum(cost.seconds for cost in costs), sum(cost.scratch for cost in costs)
        memory = budget.taken + max(peaks) + KEPT_BY_ALLOCATOR * (not budget.is_given)
        self.total = FitCost(steps=steps, seconds=seconds, memory=memory, scratch=scratch)

    @property
    def in_words(self) -> str:
        total = self.total
        return (
            f"The fit ({', then '.join(total.steps)}) takes about {wording.duration(total.seconds)}, "
            f"{wording.size(total.memory)} of memory and {wording.size(total.scratch)} of scratch disk."
        )


@dataclass(frozen=True, eq=False)
class Forecast:
    starts: Sequence[Form]
    model: RunningModel
    """The first student's."""
    teachers: Sequence[Teacher]
    is_timed: bool = True
    """Without a timed block, which takes memory itself, only the sizes mean anything."""

    @property
    def models(self) -> list[RunningModel]:
        """The teachers'."""
        return list(dict.fromkeys(teacher.model for teacher in self.teachers))

    @property
    def held_out_tokens(self) -> int:
        return sum(held_out_tokens(teacher.amount.tokens) for teacher in self.teachers)

    @property
    def fitting_tokens(self) -> int:
        totals = [teacher.amount.tokens for teacher in self.teachers if teacher.importance]
        return sum(total - held_out_tokens(total) for total in totals)

    def passes(self, tokens: float, *, fast: bool, reads: float = 1) -> float:
        """The seconds for this many tokens to go through a model, whose weights are read so many times."""
        return self.products(2 * tokens * self._active_weights, fast=fast) + reads * self.writing(self.model_bytes)

    def products(self, flops: float, *, fast: bool) -> float:
        return flops / self._flops_per_second[fast]

    def writing(self, nbytes: float) -> float:
        return nbytes / _BYTES_PER_SECOND

    @property
    def model_bytes(self) -> int:
        return self.model.weights.whole_bytes

    def judging(self, tokens: int | None = None, *, fast: bool = False) -> Cost:
        """Scoring one model."""
        tokens, footprint = self.held_out_tokens if tokens is None else tokens, Footprint(self.model)
        seconds = self.passes(tokens, fast=fast) + tokens * self.model.vocabulary * _SECONDS_PER_LOGIT
        return Cost(seconds, footprint.states(tokens) + footprint.one_pass)

    def preparing(self, teacher: Teacher) -> Cost:
        """Having a teacher write its text, and predict the part that is held out."""
        if teacher.is_ready:
            return Cost(0, 0)
        amount, footprint = teacher.amount, Footprint(teacher.model)
        seconds, memory, *_ = self.judging(held_out := held_out_tokens(amount.tokens))
        scratch = 4 * held_out * self.model.vocabulary + 8 * KEPT_LOGITS * amount.tokens
        if not amount.generated:
            return Cost(seconds, memory, scratch)
        length = amount.longest
        sequences = min(footprint.sequences(length), max(amount.sequences, 1))
        # A step takes as long as some fifty tokens more would, since it reads every weight.
        seconds += self.passes(1.3 * amount.tokens + 50 * amount.generated / sequences, fast=True)
        prefers = footprint.further_weights + sequences * length * footprint.cache_per_token // 2
        return Cost(seconds, max(memory, footprint.generating(length)), scratch, prefers)

    @cached_property
    def _active_weights(self) -> float:
        model, amounts = self.model, [teacher.amount for teacher in self.teachers]
        scored = sum(one.scored for one in amounts) / max(sum(one.tokens for one in amounts), 1)
        return self._multiplied(model, model.blocks) + scored * self._multiplied(model, [model.head])

    @cached_property
    def _flops_per_second(self) -> dict[bool, float]:
        model = next(iter(self.models), self.model)
        if not (self.is_timed and model.blocks):
            return {False: 1e11, True: 1e11}
        ids = [token % (model.text_field("vocab_size") or 2) for token in range(min(model.encoder.window, 128))]
        example = Example(dict.fromkeys([ENCODER, *[DECODER] * (model.kind == "encoder-decoder")], ids))
        batch = Batch((example,) * (BATCH_TOKENS // len(ids)))

        def timed(fast: bool) -> float:
            """The first block that text reaches."""
            with model.fast(fast):
                stops = iter(model.walk([batch], before=model.blocks, after=model.blocks))
                block, began = next(stops).name, time.perf_counter()
                next(stops).calls[0].outputs().cpu()
                return 2 * batch.tokens * max(self._multiplied(model, [block]), 1) / (time.perf_counter() - began)

        def best(fast: bool) -> float:
            """The first run also reads the block. A small one is timed often, as one hiccup would be most of it."""
            rates, began = [timed(fast)], time.perf_counter()
            while len(rates) < _MOST_TIMINGS and time.perf_counter() - began < _TIMING_SECONDS:
                rates.append(timed(fast))
            return max(rates)

        exact = best(False)
        fast = exact if model.fast_dtype == torch.float32 else best(True)
        model.weights.leave()
        return {False: exact, True: fast}

    @staticmethod
    def _multiplied(model: RunningModel, modules: Sequence[str | None]) -> int:
        """The weights in these modules that each token meets."""
        routed, wanted = model.text_field("num_experts_per_tok") or 2, set(modules)
        return sum(
            shape[-1] * shape[-2] * (min(routed, shape[0]) if len(shape) == 3 else 1)
            for name, shape in model.architecture.shapes.items()
            if len(shape) > 1 and (model.block_of(name) or name.removesuffix(".weight")) in wanted
        )
