"""`regraft quantize`: choosing each tensor's type, rounding it, and publishing the output."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gguf

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import is_gguf
from regraft.checkpoint.gguf import GgufModel
from regraft.encoding.encoders import ENERGY, ERROR
from regraft.engine.rounding import MOST_LOST, estimated_loss
from regraft.engine.writer import Tallies
from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.export import GgufExport, gguf_export
from regraft.exporting.gguf.mapping import declared_mapping
from regraft.formats.gguf.file import FLOAT_TYPES
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.quantizing.request import USUAL_MIX, QuantizeRequest
from regraft.quantizing.results import COMPRESSED_TENSORS, QuantizedTensor, QuantizeResult
from regraft.quantizing.survival import quantized_base, widened
from regraft.tensors.value import Value
from regraft.workspace import Workspace


def quantize_model(
    work: Workspace, model: Model, request: QuantizeRequest, options: Mapping[str, Any]
) -> QuantizeResult:
    checkpoint = work.load(model)
    work.use_torch_for(checkpoint.tensors.values())
    export, types = _export_of(work, model, checkpoint, request)
    surviving: dict[str, float] = {}
    if any(map(export.encoder_of, types.values())):
        types, surviving = widened(work, export, quantized_base(work, model, request.base), types)
    elif request.to in ("F16", "BF16"):
        work.warnings += _lost_update(work, checkpoint, request.to)
    copied, report = _copied(model, export, types), None
    if request.texts:
        work.use_torch()
        from regraft.quantizing.fitted import fit_rounding

        form, report = fit_rounding(work, export, types, copied, request, surviving)
        types, stored = form.types, form.stored
    else:
        stored = {name: export.encode(name, types[name]) for name in export.routes} | copied

    plan = export.plan(types, stored)
    work.require_memory("Quantizing", plan.need)
    written = None if work.dry_run else work.write(plan)
    tallies = written.tallies if written else {}
    tensors = [
        QuantizedTensor(
            name=name,
            type=types[name],
            elements=math.prod(export.routes[name].shape),
            size=value.spec.nbytes,
            error=_error(tallies, [name]) if written else None,
            surviving=surviving.get(name),
        )
        for name, value in stored.items()
    ]
    result = QuantizeResult(
        model=model.label,
        output=work.target.label,
        to=request.to if request.to and not request.budget else "mixed",
        dry_run=work.dry_run,
        size=plan.nbytes,
        error=_error(tallies, list(stored)) if written else None,
        tensors=tensors,
        unquantized=[
            QuantizedTensor(name=name, type=value.spec.dtype, elements=value.spec.numel, size=value.spec.nbytes)
            for name, value in export.copied.items()
        ],
        dropped=list(export.dropped),
        fit=report,
        has_chat_template=bool(checkpoint.chat_templates),
        **export.summary,
    )
    return work.publish(written or plan, _account(export, types), result, options)


def _export_of(work: Workspace, model: Model, checkpoint: Checkpoint, request: QuantizeRequest) -> tuple[Export, Types]:
    if request.to and request.to in COMPRESSED_TENSORS:
        work.use_torch()
        from regraft.exporting.compressed_tensors import compressed_export

        stated = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
        dtype = stated if stated in ("float16", "bfloat16") else checkpoint.dtype
        compressed = compressed_export(work, checkpoint, request.to, dtype, request.shard_size)
        return compressed, dict.fromkeys(compressed.routes, request.to)

    template, mix = request.template, request.to or USUAL_MIX
    file_type: int = gguf.LlamaFileType["ALL_F32" if mix == "F32" else f"MOSTLY_{mix}"].value
    if template is None:
        mapping = declared_mapping(work, checkpoint)
    else:
        from regraft.exporting.gguf.like import mapping_like, types_like

        base = work.load(request.base) if request.base else model.base if model.adapters else None
        mapping = mapping_like(work, checkpoint, base, template)
    types = mixes.types_in_mix(mix, {name: route.shape for name, route in mapping.routes.items()}, mapping.fields)
    if template and not (request.to or request.budget):
        types, file_type = (
            types_like(work, template, mapping.routes),
            template.fields.get("general.file_type", file_type),
        )
    elif template and {stored.name for stored in template.types.values()} != {"F32"}:
        # llama.cpp computes with some matrices of some families only in fp32, and the template shows which.
        types |= {name: "F32" for name, stored in template.types.items() if name in types and stored.name == "F32"}
    return gguf_export(work, checkpoint, mapping, file_type, template.fields if template else {}), types


def _lost_update(work: Workspace, checkpoint: Checkpoint, to: str) -> list[str]:
    """A warning if the 16 bits that were asked for lose much of an adapter's or a merge's change."""
    unrounded = {name: one._replace(dtype=FLOAT_TYPES[to]) for name, one in checkpoint.unrounded.items()}
    lost = estimated_loss(work.runner, replace(checkpoint, unrounded=unrounded))
    if lost is None or lost <= MOST_LOST:
        return []
    return [f"The change is small for {to}: rounding puts it off by about {wording.percent(lost)}. --to F32 keeps it."]


def _copied(model: Model, export: Export, types: Types) -> dict[str, Value]:
    """The unchanged tensors of a GGUF that keep their types. Rounding them again would move them."""
    if not (isinstance(export, GgufExport) and is_gguf(model.base)):
        return {}
    original, tensors = GgufModel.of(model.base), export.checkpoint.tensors
    return {
        name: original.stored[name]
        for name, route in export.routes.items()
        if original.types.get(name) == (types[name], route.shape)
        and all(tensors[source] == model.base.tensors.get(source) for source in route.sources)
    }


def _error(tallies: Tallies, names: list[str]) -> float:
    error, energy = (sum(tallies.get((name, measure), 0) for name in names) for measure in (ERROR, ENERGY))
    return math.sqrt(error / energy) if energy else 0.0


def _account(export: Export, types: Types) -> list[Entry]:
    reasons: dict[str, list[str]] = {}
    for name, route in export.routes.items():
        for source in route.sources:
            reasons.setdefault(source, []).append(f"{name} as {types[name]}")
    return [
        Entry(tensor=name, action="dropped", reason=export.dropped[name])
        if name in export.dropped
        else Entry(tensor=name, action="converted", reason=f"It is in {' and '.join(reasons[name])}.")
        if name in reasons
        else Entry(tensor=name, action="copied")
        for name in export.checkpoint.tensors
    ]
