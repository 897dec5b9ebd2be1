"""The rungs of a ladder: one model at several sizes, each with the types that it starts from."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import is_gguf
from regraft.checkpoint.gguf import GgufModel
from regraft.engine.rounding import MOST_LOST, estimated_loss
from regraft.engine.writer import Plan
from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.about import about_fields
from regraft.exporting.gguf.export import FILE_TYPE, GgufExport, file_type_of, gguf_export, mix_named_by
from regraft.exporting.gguf.mapping import declared_mapping, with_draft_of
from regraft.exporting.gguf.mxfp4 import MXFP4, unchanged_mxfp4
from regraft.exporting.gguf.pooling import pooled_mapping
from regraft.formats.gguf.file import FLOAT_TYPES
from regraft.inputs import Model
from regraft.options import DEFAULT_SHARD_SIZE, parse_size
from regraft.quantizing.request import UNNAMED, USUAL_MIX, QuantizeRequest, RungRequest, SizeBudget
from regraft.quantizing.results import COMPRESSED_TENSORS, MIXED
from regraft.quantizing.survival import quantized_base, widened
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_MOST_IN_ONE_FILE = 48 * 10**9
"""With its header, a file then stays under 50 GB, as the Hub advises."""


@dataclass(frozen=True)
class Rung:
    label: str
    """As in its file's name: `Q4_K_M`, `3.5bpw` or `4GB`."""
    to: str | None
    export: Export
    """Those of one ladder differ only in their headers and file names."""
    types: Types
    made: Mapping[str, Value] = field(default_factory=dict)
    """The tensors that are in their types already: copied from a GGUF, or at last fitted."""
    surviving: Mapping[str, float] = field(default_factory=dict)
    """The tensors that hold a change to dequantized weights, and the share that survives. They keep their types."""
    budget: int | None = None
    """The most bytes that `plan` may take."""

    @cached_property
    def stored(self) -> dict[str, Value]:
        return {name: self.made.get(name) or self.export.encode(name, self.types[name]) for name in self.export.routes}

    @cached_property
    def plan(self) -> Plan:
        return self.export.plan(self.types, self.stored)

    @property
    def is_rounded(self) -> bool:
        return any(map(self.export.encoder_of, self.types.values()))

    @property
    def needs_text(self) -> bool:
        return bool(self.budget) or is_narrow(self.export, self.types)

    def for_fitting(self) -> "Rung":
        if self.budget and isinstance(self.export, GgufExport):
            return replace(self, export=self.export.with_room_for_any_name())
        return self

    def fitted(self, types: Types, stored: Mapping[str, Value]) -> "Rung":
        """Programs show a file's type. Under a budget it is the one that most weights have."""
        export, counts = self.export, Counter[str]()
        if self.budget and isinstance(export, GgufExport):
            for name, route in export.routes.items():
                counts[types[name]] += math.prod(route.shape)
            export = replace(export, fields=export.fields | {FILE_TYPE: file_type_of(counts.most_common(1)[0][0])})
        return replace(self, export=export, types=types, made=stored)


def is_narrow(export: Export, types: Types) -> bool:
    """Under 4 bits, rounding to nearest loses much of the model."""
    return isinstance(export, GgufExport) and any(mixes.bits_of(kind) < 4 for kind in types.values())


def rungs_of(work: Workspace, model: Model, checkpoint: Checkpoint, request: QuantizeRequest) -> list[Rung]:
    to = request.rungs[0].to
    if to and to in COMPRESSED_TENSORS:
        rungs = [_compressed(work, checkpoint, to, request.shard_size)]
    else:
        rungs = list(_ggufs(work, model, checkpoint, request))
    base = quantized_base(work, model, request.base) if any(rung.is_rounded for rung in rungs) else None
    return [_keeping_changes(work, model, rung, base) for rung in rungs]


def _compressed(work: Workspace, checkpoint: Checkpoint, to: str, shard_size: int | None) -> Rung:
    work.use_torch()
    from regraft.exporting.compressed_tensors import compressed_export

    stated = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    dtype = stated if stated in ("float16", "bfloat16") else checkpoint.dtype
    export = compressed_export(work, checkpoint, to, dtype, shard_size or parse_size(DEFAULT_SHARD_SIZE, ""))
    return Rung(to, to, export, dict.fromkeys(export.routes, to))


def _ggufs(work: Workspace, model: Model, checkpoint: Checkpoint, request: QuantizeRequest) -> Iterator[Rung]:
    base = work.load(request.base) if request.base else model.base if model.adapters else None
    checkpoint = with_draft_of(work, checkpoint, base) if base else checkpoint
    if template := request.template:
        from regraft.exporting.gguf.like import mapping_like

        mapping = pooled_mapping(work, checkpoint, lambda trunk: mapping_like(work, trunk, base, template))
    else:
        mapping = pooled_mapping(work, checkpoint, lambda trunk: declared_mapping(work, trunk))
    shared = gguf_export(work, checkpoint, mapping, template.fields if template else {})
    shared = replace(shared, about=about_fields(shared, request.name, model.sources))
    shared = replace(shared, mxfp4=unchanged_mxfp4(checkpoint, model.base, shared.routes))
    is_lone = len(request.rungs) == 1 and not request.name
    for wanted in request.rungs:
        label, types, file_type = _starting_types(work, shared, wanted, template, bool(request.texts))
        # A type with as many bits would take more room, and could only be less exact.
        types = {
            **types,
            **{name: MXFP4 for name in shared.mxfp4 if mixes.bits_of(types[name]) >= mixes.bits_of(MXFP4)},
        }
        export = replace(
            shared,
            fields=shared.fields | {FILE_TYPE: file_type},
            stem=UNNAMED if is_lone else f"{request.name or UNNAMED}-{label}",
            part_size=request.shard_size or (None if is_lone else _MOST_IN_ONE_FILE),
        )
        yield Rung(label, wanted.to, export, types, budget=wanted.budget and _in_bytes(wanted.budget, export, types))


def _starting_types(
    work: Workspace, export: GgufExport, wanted: RungRequest, template: GgufModel | None, has_text: bool
) -> tuple[str, Types, int]:
    """A rung's label, its types, and the number by which GGUF calls them."""
    if template and not (wanted.to or wanted.budget):
        from regraft.exporting.gguf.like import types_like

        file_type = template.fields.get(FILE_TYPE, file_type_of(USUAL_MIX))
        return mix_named_by(file_type) or MIXED, types_like(work, template, export.routes, export.mxfp4), file_type
    mix = wanted.to or USUAL_MIX
    shapes = {name: route.shape for name, route in export.routes.items()}
    types = mixes.types_in_mix(mix, shapes, export.fields, has_text=has_text)
    if template and {stored.name for stored in template.types.values()} != {"F32"}:
        # llama.cpp computes with some matrices of some families only in fp32, and the template shows which.
        types |= {name: "F32" for name, stored in template.types.items() if name in types and stored.name == "F32"}
    return wanted.budget.label if wanted.budget else mix, types, file_type_of(mix)


def _in_bytes(budget: SizeBudget, export: GgufExport, types: Types) -> int:
    """Bits a weight leave the header out, as llama.cpp counts them."""
    headers = (part.header_size for part in export.with_room_for_any_name().files(types).values())
    return budget.size or int(budget.bits * export.elements / 8) + sum(headers)


def _keeping_changes(work: Workspace, model: Model, rung: Rung, base: Checkpoint | None) -> Rung:
    """With types in which an adapter's or a merge's change survives, and with what needs no rounding."""
    export, types, surviving = rung.export, rung.types, dict[str, float]()
    if rung.is_rounded:
        types, surviving = widened(work, export, base, types)
    elif rung.to in ("F16", "BF16"):
        work.warnings += _lost_update(work, export.checkpoint, rung.to)
    return replace(rung, types=types, made=_copied(model, export, types), surviving=surviving)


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
    original, tensors = GgufModel.of(model.base).in_layout(export.routes), export.checkpoint.tensors
    return {
        name: original.stored[name]
        for name, route in export.routes.items()
        if original.types.get(name) == (types[name], route.shape)
        and all(tensors[source] == model.base.tensors.get(source) for source in route.sources)
    }
