"""`quantize --text` and `--budget`: what to start from, which text to use, and which steps to take."""

from collections.abc import Sequence
from typing import NamedTuple

from regraft.data.text import Text
from regraft.exporting.gguf.export import GgufExport
from regraft.fitting.fit import Fitted, Step, cost_of, fit
from regraft.fitting.results import FitCost, FitReport
from regraft.fitting.teachers import Teacher, running
from regraft.options import DEFAULT_TOKENS
from regraft.quantizing.allocation import Allocation
from regraft.quantizing.form import Quantized
from regraft.quantizing.imatrix import InputSquares, input_squares
from regraft.quantizing.request import QuantizeRequest
from regraft.quantizing.rounding import Gptq
from regraft.quantizing.rungs import Rung
from regraft.quantizing.sensitivity import Costs
from regraft.workspace import Workspace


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
    type_costs = Costs()
    starts = [_start_and_steps(work, rung, type_costs) for rung in rungs]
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


def _start_and_steps(work: Workspace, rung: Rung, costs: Costs) -> tuple[Quantized, list[Step]]:
    start = Quantized.of(work, rung.export, rung.types, rung.made)
    if not rung.budget:
        return start, [Gptq()]
    allocation = Allocation.of(rung, costs)
    return start.with_types({**rung.types, **allocation.plain_mix}), [allocation, Gptq()]


def _together(costs: Sequence[FitCost], shared: FitCost) -> FitCost:
    """Each of the costs counts the teacher's work, which is done once."""
    repeats = len(costs) - 1
    return FitCost(
        steps=max((cost.steps for cost in costs), key=len),
        seconds=costs[0].seconds + sum(max(cost.seconds - shared.seconds, 0) for cost in costs[1:]),
        memory=max(cost.memory for cost in costs),
        scratch=sum(cost.scratch for cost in costs) - repeats * shared.scratch,
    )
