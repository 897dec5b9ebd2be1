"""`quantize --text` and `--budget`: what to start from, which text to use, and which steps to take."""

from collections.abc import Collection, Mapping

from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.export import GgufExport
from regraft.fitting.fit import Step, fit
from regraft.fitting.results import FitReport
from regraft.fitting.teachers import Teacher, running
from regraft.options import DEFAULT_TOKENS
from regraft.quantizing.allocation import Allocation, choices_for, size_of, spare_bytes
from regraft.quantizing.form import Quantized
from regraft.quantizing.request import USUAL_MIX, QuantizeRequest
from regraft.quantizing.rounding import Gptq
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_PLAIN_MIXES = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q4_0")


def fit_rounding(
    work: Workspace,
    export: Export,
    types: Types,
    copied: Mapping[str, Value],
    request: QuantizeRequest,
    fixed: Collection[str],
) -> tuple[Quantized, FitReport]:
    """The tensors in `fixed` keep their types under a budget."""
    start, steps = Quantized.of(work, export, types, copied), list[Step]([Gptq()])
    if request.budget:
        choices = {
            name: kinds
            for name, kinds in choices_for(export, types, request.to or USUAL_MIX).items()
            if name not in fixed
        }
        steps.insert(0, Allocation(choices, spare_bytes(export, types, choices, request.budget)))
        start = start.with_types(_plain_mix(export, types, choices, request.budget))
    model = running(work, export.checkpoint, context=request.context)
    teachers = [
        Teacher(work, model, text, request.max_tokens or DEFAULT_TOKENS, is_broad=True) for text in request.texts
    ]
    fitted = fit(work, start, teachers, steps)
    return fitted.form, fitted.report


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
