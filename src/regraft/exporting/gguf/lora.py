"""A LoRA as a GGUF, for llama.cpp's `--lora`. Its factors take the routes of the weights that they adapt."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from regraft import wording
from regraft.adapters.adapter import Adapter, Factors
from regraft.adapters.placement import Placement
from regraft.engine.writer import Plan
from regraft.errors import refuse_if
from regraft.exporting.gguf.mapping import declared_mapping, family_of
from regraft.formats.gguf.families import EMBEDDING, HEAD, MODEL_TYPES, Family
from regraft.formats.gguf.file import ARCHITECTURE, FLOAT_TYPES, Gguf, TensorType
from regraft.formats.gguf.routes import Route
from regraft.models.view import holding_ties
from regraft.tensors.arrays import reshaped, transposed
from regraft.tensors.derived import Computed, axis_moved, cast
from regraft.tensors.names import layer_of
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value
from regraft.workspace import Workspace

ADAPTER_FILE, TEMPLATE_FILE = "adapter.gguf", "chat_template.jinja"
_REMEDY = "`regraft quantize BASE+ADAPTER` writes a model that has all of it."
_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


def plan_gguf_lora(
    work: Workspace, adapter: Adapter, placement: Placement, factors: Mapping[str, Factors], summary: str
) -> Plan:
    """`factors` are those of the placement's changes, with their scales folded in."""
    view, base = placement.view, placement.view.checkpoint
    if (family := family_of(base)) is None:
        refuse_if([f"regraft knows llama.cpp's names for {', '.join(MODEL_TYPES)}, and {base.label} is none."], summary)
    assert family is not None
    # The same GGUF tensor may be reached by the names in memory, or by those of its separate experts on disk.
    in_memory = declared_mapping(work, replace(base, tensors=view.tensors)).routes
    on_disk = declared_mapping(work, base).routes if placement.on_disk else {}
    routes = {
        name: route
        for listed, changes in ((in_memory, placement.changes), (on_disk, placement.on_disk))
        for name, route in listed.items()
        if not _is_ignored(name, listed, family)
        if not changes.keys().isdisjoint(route.sources)
    }
    if problems := list(_unusable(work, adapter, placement, routes)):
        refuse_if([*problems, _REMEDY], summary)

    tensors: dict[str, Value] = {}
    for name, route in routes.items():
        a, b = _factors_of(route, placement, factors)
        rank = b.spec.shape[-1]
        outputs = route.shape[:-1] or (1,)
        b = Route({name: b.spec.shape}, (*outputs, rank), rows=route.rows, factor=route.factor).convert({name: b})
        a = Route({name: a.spec.shape}, a.spec.shape, columns=route.columns).convert({name: a})
        if name == EMBEDDING:  # llama.cpp looks tokens up in A's rows, and takes B as a linear layer.
            a, b = b, transposed(a)
        tensors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    tensors = {
        name: value if value.spec.dtype in _TYPE_NAMES else cast(value, "float32", name)
        for name, value in tensors.items()
    }
    # With an alpha of 0, llama.cpp's scale is 1 at every rank.
    fields = {
        ARCHITECTURE: family.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 0.0,
    }
    types = {name: TensorType(_TYPE_NAMES[value.spec.dtype], value.spec.shape) for name, value in tensors.items()}
    files = {}
    if (template := adapter.checkpoint.chat_templates.get("default")) not in (None, base.chat_templates.get("default")):
        files[TEMPLATE_FILE] = str(template).encode()
        work.warnings.append(
            f"llama.cpp takes the chat template from the base, and {adapter.label} brings another. "
            f"Give it with --chat-template-file {TEMPLATE_FILE}."
        )
    return Plan({ADAPTER_FILE: tensors}, files, {ADAPTER_FILE: Gguf(fields, types)})


def _is_ignored(name: str, routes: Mapping[str, Route], family: type[Family]) -> bool:
    """Whether llama.cpp would not add a LoRA to this tensor as PEFT does."""
    if name == HEAD and routes[HEAD] is routes[EMBEDDING]:
        return True  # It is the embedding, stored again.
    if name == EMBEDDING and HEAD not in routes:
        return True  # A tied head would get the embedding's factors, which do not fit.
    return (place.rest if (place := layer_of(name)) else name).removesuffix(".weight") in family.unadaptable


def _unusable(work: Workspace, adapter: Adapter, placement: Placement, routes: Mapping[str, Route]) -> Iterator[str]:
    """All that llama.cpp would refuse or ignore. A stored copy of a base's tensor changes nothing, and is left out."""
    tensors = {**placement.view.tensors, **{f"new {name}": value for name, value in placement.replacements.items()}}
    same = set(holding_ties(work.runner, tensors, ((f"new {name}", name) for name in placement.replacements)).values())
    copies = {placement.replacements[name] for name in same}
    placement.unused |= {key: "it is the base's own" for key, value in adapter.whole.items() if value in copies}
    changes = placement.changes | placement.on_disk
    reached = {source for route in routes.values() for source in route.sources}
    whole = [name for name in placement.replacements if name not in same]
    whole += [*placement.differences, *placement.additions, *adapter.extra, *adapter.components]
    unusable = {
        "whole tensors": whole,
        "trained token rows": list(placement.token_rows),
        "DoRA": [name for name, change in changes.items() if change.factors.magnitude],
        "LoRA bias": [name for name, change in changes.items() if change.factors.bias],
        "LoRA on a tied embedding, outside the language model, or on these layers of this family": [
            name for name in changes if name not in reached
        ],
    }
    yield from (f"llama.cpp takes no {kind}: {wording.listing(names, 3)}." for kind, names in unusable.items() if names)


def _factors_of(route: Route, placement: Placement, factors: Mapping[str, Factors]) -> tuple[Value, Value]:
    """A and B, such that B·A changes the route's sources in the orientation that GGUF has. A stack has one for each."""
    first, shape = next(iter(route.sources.items()))
    if first not in placement.changes:
        experts = [factors.get(source) for source in route.sources]
        rank = max(expert.a.spec.shape[0] for expert in experts if expert)
        return (
            _stack([expert.a if expert else None for expert in experts], (rank, shape[1])),
            _stack([expert.b if expert else None for expert in experts], (shape[0], rank)),
        )
    a, b, form = factors[first].a, factors[first].b, placement.changes[first].form
    if form.is_stack:
        count, rank = shape[0], a.spec.shape[0] // shape[0]
        a = reshaped(a, (count, rank, a.spec.shape[1]))
        b = axis_moved(reshaped(b, (b.spec.shape[0], rank, count)), 2, 0)
    return (a, b) if form.is_transposed == route.is_transposed else (transposed(b), transposed(a))


def _stack(matrices: list[Value | None], shape: tuple[int, int]) -> Value:
    """Experts with a lower rank than the others, or with no factors, are padded with zeros."""
    present = {index: matrix for index, matrix in enumerate(matrices) if matrix}
    spec = Spec(
        max((matrix.spec for matrix in present.values()), key=lambda spec: spec.itemsize).dtype, (len(matrices), *shape)
    )
    return Computed(spec, _padded, tuple(present.values()), (tuple(present), spec.shape))


def _padded(matrices: list[Tensor], places: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    stack = torch.zeros(shape, device=matrices[0].device)
    for place, matrix in zip(places, matrices, strict=True):
        stack[place, : matrix.shape[0], : matrix.shape[1]] = matrix
    return stack
