"""`quantize --text` and `--budget`: what to start from, which text to use, and which steps to take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from regraft.data.text import Text
from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.export import GgufExport
from regraft.fitting.fit import Fitted, Step, cost_of, fit
from regraft.fitting.results import FitCost, FitReport
from regraft.fitting.teachers import Teacher, running
from regraft.options import DEFAULT_TOKENS
from regraft.quantizing.allocation import Allocation, choices_for, size_of, spare_bytes
from regraft.quantizing.form import Quantized
from regraft.quantizing.imatrix import InputSquares, input_squares
from regraft.quantizing.request import USUAL_MIX, QuantizeRequest
from regraft.quantizing.rounding import Gptq
from regraft.quantizing.rungs import Rung
from regraft.workspace import Workspace

_PLAIN_MIXES = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q4_0")


class FittedLadder(NamedTuple):
    rungs: list[Fitted[Quantized]]
    """In a dry run each is its start, and each report has the cost of them all."""
    squares: InputSquares | None
    """For a GGUF's importance matrix. A dry run has none."""


def fit_ladder(work: Workspace, rungs: Sequence[Rung], request: QuantizeRequest) -> FittedLadder:
    """The text is written, and the teacher's predictions are made, once for all the rungs."""
    model = running(work, rungs[0].export.checkpoint, context=request.context)
    texts: list[Text | None] = list(request.texts)
    if not texts or (request.adds_self and model.can_generate and None not in texts):
        texts.append(None)
    teachers = [Teacher(work, model, text, request.max_tokens or DEFAULT_TOKENS, is_broad=True) for text in texts]
    starts = [_start_and_steps(work, rung) for rung in rungs]
    if work.dry_run:
        costs = [cost_of(work, start, teachers, steps) for start, steps in starts]
        report = FitReport(cost=_together(costs, shared=cost_of(work, starts[0][0], teachers, [])))
        return FittedLadder([Fitted(start, report) for start, _ in starts], None)
    fitted = []
    for rung, (start, steps) in zip(rungs, starts, strict=True):
        with work.journalled_as(rung.label):
            fitted.append(fit(work, start, teachers, steps))
    is_gguf = isinstance(rungs[0].export, GgufExport)
    return FittedLadder(fitted, work.remembered("imatrix", lambda: input_squares(teachers)) if is_gguf else None)


def _start_and_steps(work: Workspace, rung: Rung) -> tuple[Quantized, list[Step]]:
    export, types = rung.export, rung.types
    start, steps = Quantized.of(work, export, types, rung.made), list[Step]([Gptq()])
    if rung.budget:
        choices = {
            name: kinds
            for name, kinds in choices_for(export, types, rung.to or USUAL_MIX).items()
            if name not in rung.surviving
        }
        steps.insert(0, Allocation(choices, spare_bytes(export, types, choices, rung.budget)))
        start = start.with_types(_plain_mix(export, types, choices, rung.budget))
    return start, steps


def _together(costs: Sequence[FitCost], shared: FitCost) -> FitCost:
    """Each of the costs counts the teacher's work, which is done once."""
    repeats = len(costs) - 1
    return FitCost(
        steps=max((cost.steps for cost in costs), key=len),
        seconds=costs[0].seconds + sum(max(cost.seconds - shared.seconds, 0) for cost in costs[1:]),
        memory=max(cost.memory for cost in costs),
        scratch=sum(cost.scratch for cost in costs) - repeats * shared.scratch,
    )


def _plain_mix(export: Export, types: Types, choices: Mapping[str, list[str]], budget: int) -> Types:
    """The widest of llama.cpp's own mixes that the budget holds, or else the narrowest types."""
    assert isinstance(export, GgufExport)
    narrowest = {**types, **{name: kinds[0] for name, kinds in choices.items()}}
    shapes = {name: route.shape for name, route in export.routes.items()}
    for mix in _PLAIN_MIXES:
        named = mixes.types_in_mix(mix, shapes, export.fields)
        plain = {
            name: max(kind, named[name], key=mixes.bits_of) if name in choices else kind
            for name, kind in narrowest.items()
        }
        if size_of(export, plain) <= budget:
            return plain
    return narrowest
