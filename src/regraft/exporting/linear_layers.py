"""Which of a model's weights compressed-tensors holds as codes, and under which names its loaders look for them."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from regraft import wording
from regraft.errors import RegraftError
from regraft.formats.gguf.routes import Route, Shape
from regraft.models import llama4, roles
from regraft.models.conversions import Group, Renamed, Stacked
from regraft.models.modules import Layer
from regraft.models.view import ModelView
from regraft.tensors.names import is_in_component, is_inner, owner_of

EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
"""What vLLM calls an expert's layers when it looks up their scheme, unless the family has names of its own."""
_REMEDY = "Write a GGUF instead: --to Q4_K_M, with --like BASE.gguf if regraft has no mapping for the family."


@dataclass(frozen=True)
class LinearLayers:
    routes: dict[str, Route]
    """The weights to quantize, by their names on disk, with outputs along the rows. Fused experts are one stack."""
    written_as: dict[str, Mapping[str, Shape]]
    """For a tensor that the output has under another name or in pieces, those, in the order of its rows."""
    left: list[str]
    """The layers' other matrices, apart from routers."""


def linear_layers(view: ModelView, to: str, multiple: int) -> LinearLayers:
    """The linear layers and experts inside the model's layers, whose rows are a `multiple` long.

    Routers and towers stay as they are. A model is refused if its experts, or most of its weights, would stay too.
    """
    summary, shapes = f"{view.checkpoint.label} cannot be written as {to}", view.architecture.shapes
    routers = set(roles.router_tensors(shapes))
    written_as = _with_separate_experts(view)
    routes, others = dict[str, Route](), dict[str, int]()
    for group in view.groups:
        name = next(iter(group.loaded))
        is_expert = roles.moe_block_of(name, shapes[name]) is not None
        if name in routers or not _is_matrix(view, name) or (roles.is_in_tower(name) and not is_expert):
            continue
        found, key = dict(_routes_of(view, group, written_as)), next(iter(group.stored))
        if found and all(route.width % multiple == 0 for route in found.values()):
            routes |= found
        elif not is_expert:
            others |= {key: spec.numel for key, spec in group.stored.items()}
        elif found:
            raise RegraftError(f"{summary}: the rows of {key} are not whole groups of {multiple}. Use --to fp8.")
        else:
            raise RegraftError(
                f"{summary}: transformers loads the experts of this family, such as {key}, only unquantized. {_REMEDY}"
            )
    if sum(others.values()) >= sum(math.prod(route.shape) for route in routes.values()):
        kinds = f", such as {wording.kinds(others, 2)}" if others else ""
        raise RegraftError(f"{summary}: most of its weights are in no linear layers that it can hold{kinds}. {_REMEDY}")
    return LinearLayers(routes, written_as, list(others))


def ignored_modules(view: ModelView, layers: LinearLayers) -> list[str]:
    """Each module with a matrix that stays as it is, by its names in memory for transformers and on disk for vLLM.

    vLLM also builds what the class does not load, such as a draft head, and asks for a fused expert by its number.
    """
    modules = view.architecture.modules
    ignored = [view.architecture.head] if view.architecture.head else []
    for group in view.groups:
        for name, spec in group.loaded.items():
            is_matrix = len(spec.shape) > 1 and modules[owner_of(name)].layer is not Layer.EMBEDDING
            if is_matrix and layers.routes.keys().isdisjoint(group.stored):
                written = (new for key in group.stored for new in layers.written_as.get(key, [key]))
                ignored += map(owner_of, (name, *written))
    ignored += [owner_of(name) for name in view.ties if modules[owner_of(name)].layer is Layer.LINEAR]
    for key, value in view.unknown.items():
        shape = value.spec.shape
        if roles.is_expert_stack(key, shape):
            experts = f"{roles.moe_block_of(key, shape)}.experts"
            ignored += [f"{experts}.{number}.{kind}" for number in range(shape[0]) for kind in EXPERT_PROJECTIONS]
        if len(shape) > 1 and not (is_in_component(key) or view.architecture.is_stale(key)):
            ignored.append(owner_of(key))
    quantized = set(map(owner_of, layers.routes))
    return [module for module in dict.fromkeys(ignored) if module and module not in quantized]


def _is_matrix(view: ModelView, name: str) -> bool:
    """Whether a parameter is one that a layer multiplies by, as opposed to a table, a vector or a bias."""
    is_table = view.architecture.modules[owner_of(name)].layer is Layer.EMBEDDING
    is_wide = sum(size > 1 for size in view.architecture.shapes[name]) > 1
    return is_inner(name) and is_wide and not is_table and not name.endswith("bias")


def _routes_of(view: ModelView, group: Group, written_as: Collection[str]) -> Iterator[tuple[str, Route]]:
    """Nothing for a weight that loading converts or ties, or whose layer reads it without being called."""
    name = next(iter(group.loaded))
    module = view.architecture.modules[owner_of(name)]
    is_linear = isinstance(group, Renamed) and module.layer is Layer.LINEAR and module.called and module.standard
    for key, spec in group.stored.items():
        if len(spec.shape) == 3 and key in written_as and roles.is_expert_stack(name, spec.shape):
            count, rows, columns = spec.shape
            is_transposed = llama4.is_llama4(view.checkpoint)
            yield key, Route({key: spec.shape}, (count, columns, rows) if is_transposed else spec.shape, is_transposed)
        elif (is_linear or isinstance(group, Stacked)) and key.endswith(".weight") and len(view.tied_to(name)) == 1:
            yield key, Route({key: spec.shape}, spec.shape)


def _with_separate_experts(view: ModelView) -> dict[str, Mapping[str, Shape]]:
    """Loaders take quantized experts only one by one, so fused ones get the names that the class has for that."""
    keys = {
        name: key
        for group in view.groups
        if isinstance(group, Renamed)
        for name in group.loaded
        for key in group.stored
    }
    shapes = view.architecture.shapes
    stacks = {name for name in keys if roles.is_expert_stack(name, shapes[name])}
    written_as: dict[str, Mapping[str, Shape]] = {}
    if llama4.is_llama4(view.checkpoint):
        for name in stacks:
            count, inputs, outputs = shapes[name]
            names = llama4.separate_names(keys[name], count)
            written_as[keys[name]] = dict.fromkeys(names, (outputs * count // len(names), inputs))
    elif stacks:  # Their neighbours are renamed with them, as `save_pretrained` would do.
        for group in view.architecture.saved_groups({name: view.tensors[name].spec for name in keys}):
            name = next(iter(group.loaded))
            if isinstance(group, Stacked if name in stacks else Renamed):
                written_as[keys[name]] = {key: spec.shape for key, spec in group.stored.items()}
    return written_as
