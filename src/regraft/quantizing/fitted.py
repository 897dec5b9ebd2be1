"""`quantize --text` and `--budget`: what to start from, which text to use, and which steps to take."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from regraft.exporting.gguf.export import GgufExport
from regraft.fitting.fit import Fitted, Step, fit_together
from regraft.fitting.teachers import Teacher, running
from regraft.models.running.model import RunningModel
from regraft.options import DEFAULT_TOKENS
from regraft.quantizing.allocation import Allocation
from regraft.quantizing.form import Quantized
from regraft.quantizing.imatrix import InputSquares
from regraft.quantizing.request import QuantizeRequest
from regraft.quantizing.rounding import Gptq
from regraft.quantizing.rungs import Rung, is_narrow
from regraft.quantizing.scales import ScaleDistillation
from regraft.quantizing.sensitivity import Costs
from regraft.workspace import Workspace

_TOKENS_PER_INPUT, _MOST_TOKENS = 4, 1 << 17
_ADDED_EVERY, _LEAST_ADDED = 4, 1500


class FittedLadder(NamedTuple):
    rungs: list[Fitted[Quantized]]
    """In a dry run each is its start, and each report has the cost of them all."""
    squares: InputSquares | None
    """For a GGUF's importance matrix. A dry run has none."""


def fit_ladder(work: Workspace, rungs: Sequence[Rung], request: QuantizeRequest) -> FittedLadder:
    """The text, the teacher's predictions and the Hessians are made once for all the rungs."""
    starts, allocations, costs, gptq = list[Quantized](), list[Step](), Costs(), Gptq()
    for rung in rungs:
        start = Quantized.of(work, rung.export, rung.types, rung.made)
        if rung.budget:
            allocations.append(allocation := Allocation.of(rung, start.view, costs))
            start = start.with_types({**rung.types, **allocation.plain_mix})
        starts.append(start)
    teachers = _teachers(work, running(work, rungs[0].export.checkpoint, context=request.context), request)
    steps = [*allocations, gptq]
    if narrow := [start.view for start in starts if is_narrow(start.export, start.types)]:
        steps.append(ScaleDistillation(narrow))
    fitted = fit_together(work, starts, teachers, steps)
    has_imatrix = gptq.squares.sums and isinstance(rungs[0].export, GgufExport)
    return FittedLadder(fitted, gptq.squares if has_imatrix else None)


def _teachers(work: Workspace, model: RunningModel, request: QuantizeRequest) -> list[Teacher]:
    """The model's own text is added so that a narrow file does not damage all else. Then every token counts alike."""
    enough = request.max_tokens or _tokens_for(model)
    given = request.max_tokens or max(enough // 2, DEFAULT_TOKENS)
    texts = request.texts or [None]
    teachers = [Teacher(work, model, text, given if text else enough, is_broad=True) for text in texts]
    if request.adds_self and model.can_generate and None not in texts:
        total = sum(teacher.amount.tokens for teacher in teachers)
        own = max(total // _ADDED_EVERY, min(enough, DEFAULT_TOKENS) - total, min(enough, _LEAST_ADDED))
        teachers.append(Teacher(work, model, None, own, own * len(teachers) / max(total, 1), is_broad=True))
    return teachers


def _tokens_for(model: RunningModel) -> int:
    """Enough for the largest Hessian. An expert's sees only the tokens that are sent to it."""
    shapes, width_of = model.architecture.shapes, model.architecture.input_width
    routed = model.text_field("num_experts_per_tok") or 2
    inputs = (width_of(name) * max(prod(shapes[name][:-2]) / routed, 1) for name in model.matrices)
    return int(min(max(_TOKENS_PER_INPUT * max(inputs, default=0), DEFAULT_TOKENS), _MOST_TOKENS))
