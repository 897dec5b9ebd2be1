"""`regraft quantize`: fitting the rungs, writing them and what goes beside them, and publishing the folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.encoding.encoders import ENERGY, ERROR
from regraft.engine.writer import Plan, Tallies, Written
from regraft.exporting.export import TIED, Export
from regraft.exporting.gguf.about import SAMPLING
from regraft.exporting.gguf.export import FILE_TYPE, GgufExport, mix_named_by
from regraft.exporting.gguf.mapping import IDLE, STALE, UNUSED
from regraft.exporting.gguf.mmproj import mmproj_beside, mmproj_of
from regraft.exporting.ollama.modelfile import MODELFILE, modelfile
from regraft.fitting.results import FitReport
from regraft.formats.gguf.families import EMBEDDING
from regraft.formats.gguf.file import FLOAT_TYPES, Gguf
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.quantizing.card import CHART, quantized_card
from regraft.quantizing.request import UNNAMED, QuantizeRequest
from regraft.quantizing.results import IMATRIX, MIXED, QuantizedFile, QuantizedTensor, QuantizeResult
from regraft.quantizing.rungs import Rung, rungs_of
from regraft.workspace import Workspace

Chart = Callable[[QuantizeResult], bytes | None]


def quantize_model(
    work: Workspace, model: Model, request: QuantizeRequest, options: Mapping[str, Any], chart: Chart
) -> QuantizeResult:
    """`chart` draws a result for its card."""
    checkpoint = work.load(model)
    work.use_torch_for(checkpoint.tensors.values())
    rungs = rungs_of(work, model, checkpoint, request)
    beside, taken = _mmproj(work, rungs, request)
    dropped = {entry.tensor: entry.reason for entry in _account(rungs, taken) if entry.action == "dropped"}
    _warn_of_dropped(work, dropped)
    reports: Sequence[FitReport | None] = [None] * len(rungs)
    if request.texts or (request.adds_self and any(rung.needs_text for rung in rungs)):
        _require_room(work, [*(rung.plan for rung in rungs if not rung.budget), beside], before_fit=True)
        rungs, reports, imatrix = _fitted(work, rungs, request)
        beside = _joined([beside, imatrix])
        fitting = {"max_tokens": request.max_tokens, "context": request.context, "seed": work.seed}
        options = {"text": ["self"], **options, **fitting}

    _require_room(work, plans := [*(rung.plan for rung in rungs), beside])
    # Errors are tallied by a tensor's name, which each rung has, so the rungs are written one by one.
    written = [] if work.dry_run else [work.write(rung.plan) for rung in rungs]
    tallies: Sequence[Tallies | None] = [one.tallies for one in written] or [None] * len(rungs)
    result = _result(work, model, rungs, list(map(_file, rungs, reports, tallies)), beside, list(dropped))

    papers, account = _papers(work, model, rungs[0].export, result, request.name, chart), _account(rungs, taken)
    whole = _joined([*plans, papers])
    if work.dry_run:
        return work.publish(whole, account, result.model_copy(update={"size": whole.nbytes}), options)
    written.append(work.write(_joined([beside, papers])))
    digests = {name: digest for one in written for name, digest in one.digests.items()}
    result = result.model_copy(update={"size": sum(digest.size for digest in digests.values())})
    return work.publish(Written(whole, {}, digests, {}), account, result, options)


def _papers(
    work: Workspace, model: Model, export: Export, result: QuantizeResult, name: str | None, chart: Chart
) -> Plan:
    """The Modelfile, which takes the first GGUF that is not split, and the card with its chart."""
    files, limits = dict[str, bytes](), list[str]()
    if isinstance(export, GgufExport):
        parts = min((file.parts for file in result.files), key=lambda parts: len(parts) > 1)
        files[MODELFILE], limits = modelfile(export, parts, result.mmproj)
        work.notes += limits
    if not work.keeps_users_card():
        files |= {CHART: drawn} if (drawn := chart(result)) else {}
        files[sidefiles.CARD] = quantized_card(result, model.sources, export, name, limits, has_chart=bool(drawn))
    return Plan({}, files)


def _mmproj(work: Workspace, rungs: Sequence[Rung], request: QuantizeRequest) -> tuple[Plan, Mapping[str, list[str]]]:
    """The file for the vision tower, which all rungs share, and where the model's tensors are in it."""
    if not isinstance(export := rungs[0].export, GgufExport):
        return Plan({}, {}), {}
    stem, base = f"mmproj-{request.name or UNNAMED}", work.load(request.base) if request.base else None
    if kept := mmproj_beside(export.checkpoint, export.routes[EMBEDDING].width):
        file = f"{stem}-{mix_named_by(kept.fields.get(FILE_TYPE)) or 'F16'}.gguf"
        work.notes.append(f"Copied the vision tower, {kept.file.label}.")
        return Plan({file: kept.tensors}, {}, {file: Gguf(kept.fields, kept.types)}), {}
    if (mmproj := mmproj_of(work, export.checkpoint, base)) is None:
        return Plan({}, {}), {}
    type_name = next((name for name in FLOAT_TYPES if all(rung.to == name for rung in rungs)), "F16")
    about = {key: value for key, value in export.about.items() if not key.startswith((SAMPLING, "general.size_label"))}
    return mmproj.plan(f"{stem}-{type_name}.gguf", type_name, about), mmproj.taken


def _warn_of_dropped(work: Workspace, dropped: Mapping[str, str | None]) -> None:
    for reason in dict.fromkeys(dropped.values()):
        if reason not in (IDLE, STALE, TIED, UNUSED):
            lost = wording.kinds((name for name in dropped if dropped[name] == reason), 3)
            work.warnings.append(f"Left out {lost}. {reason}")


def _fitted(
    work: Workspace, rungs: Sequence[Rung], request: QuantizeRequest
) -> tuple[list[Rung], list[FitReport], Plan]:
    work.use_torch()
    from regraft.quantizing.fitted import fit_ladder
    from regraft.quantizing.imatrix import imatrix_plan

    fits, squares = fit_ladder(work, [rung.for_fitting() for rung in rungs], request)
    fitted = [rung.fitted(one.form.types, one.form.stored) for rung, one in zip(rungs, fits, strict=True)]
    return fitted, [one.report for one in fits], imatrix_plan(fits[0].form, squares) if squares else Plan({}, {})


def _require_room(work: Workspace, plans: Sequence[Plan], *, before_fit: bool = False) -> None:
    whole = _joined(plans)
    work.require_memory_to_write("Quantizing", whole, before_fit=before_fit)
    if not work.dry_run:
        whole.require_space(work.stage)


def _joined(plans: Sequence[Plan]) -> Plan:
    return Plan(
        {name: tensors for plan in plans for name, tensors in plan.weights.items()},
        {name: content for plan in plans for name, content in plan.files.items()},
        {name: container for plan in plans for name, container in plan.containers.items()},
        {name: component for plan in plans for name, component in plan.components.items()},
    )


def _file(rung: Rung, fit: FitReport | None, tallies: Tallies | None) -> QuantizedFile:
    def error(names: Sequence[str]) -> float | None:
        if tallies is None:
            return None
        missed, energy = (sum(tallies.get((name, measure), 0) for name in names) for measure in (ERROR, ENERGY))
        return math.sqrt(missed / energy) if energy else 0.0

    tensors = [
        QuantizedTensor(
            name=name,
            type=rung.types[name],
            elements=math.prod(rung.export.routes[name].shape),
            size=value.spec.nbytes,
            error=error([name]),
            surviving=rung.surviving.get(name),
        )
        for name, value in rung.stored.items()
    ]
    parts, size = list(rung.plan.weights), rung.plan.nbytes
    return QuantizedFile(
        label=rung.label, parts=parts, size=size, error=error([*rung.stored]), tensors=tensors, fit=fit
    )


def _result(
    work: Workspace, model: Model, rungs: Sequence[Rung], files: list[QuantizedFile], beside: Plan, dropped: list[str]
) -> QuantizeResult:
    """Without the size of the folder, since the card is made from it."""
    first, export = rungs[0], rungs[0].export
    return QuantizeResult(
        model=model.label,
        output=work.target.label,
        to=first.to if first.to and not first.budget else MIXED,
        dry_run=work.dry_run,
        size=0,
        error=files[0].error,
        tensors=files[0].tensors,
        unquantized=[
            QuantizedTensor(name=name, type=value.spec.dtype, elements=value.spec.numel, size=value.spec.nbytes)
            for name, value in export.copied.items()
        ],
        dropped=dropped,
        fit=files[0].fit,
        files=files if isinstance(export, GgufExport) else [],
        mmproj=next((name for name in beside.weights if name != IMATRIX), None),
        imatrix=IMATRIX if IMATRIX in beside.weights else None,
        has_chat_template=bool(export.checkpoint.chat_templates),
        **export.summary,
    )


def _account(rungs: Sequence[Rung], in_mmproj: Mapping[str, list[str]]) -> list[Entry]:
    export = rungs[0].export
    dropped = {**export.dropped, **dict.fromkeys(in_mmproj, UNUSED)}
    reasons = {source: [f"the mmproj's {name}" for name in names] for source, names in in_mmproj.items() if names}
    for name, route in export.routes.items():
        types = ", ".join(dict.fromkeys(rung.types[name] for rung in rungs))
        for source in route.sources:
            reasons.setdefault(source, []).append(f"{name} as {types}")
    return [
        Entry(tensor=name, action="converted", reason=f"It is in {' and '.join(reasons[name])}.")
        if name in reasons
        else Entry(tensor=name, action="dropped", reason=dropped[name])
        if name in dropped
        else Entry(tensor=name, action="copied")
        for name in export.checkpoint.tensors
    ]
