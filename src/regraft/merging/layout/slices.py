"""A recipe's modules and slices, laid over the models' tensors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from regraft import wording
from regraft.merging.alignment.align import Aligned
from regraft.merging.layout.layer_fields import Origins
from regraft.merging.layout.restack import LayerTable, layer_tables
from regraft.merging.recipes.problems import RecipeProblems, nearest
from regraft.merging.recipes.recipe import Recipe, RecipeModule, RecipeSlice
from regraft.models.roles import AUDIO, DRAFT, PROJECTOR, VISION, comes_before_layers, is_named_as_token_head
from regraft.tensors.names import ancestors, depths_of, is_in_component, layers_of

_NamesByModel = Mapping[str, list[str]]


@dataclass(frozen=True)
class OutputTensor:
    """One tensor of the output or, if it has a `table`, one layer's part of that."""

    name: str
    module: RecipeModule
    part: RecipeSlice
    names: tuple[str, ...]
    """It has the tensor's name in each of the slice's sources."""
    depth: float = 0.0
    """It runs from 0 for a slice's first layer to 1 for its last. Outside the layers it is 0."""
    table: LayerTable | None = None
    layers: tuple[int, ...] = ()
    """With a `table`, it has the layer in each of the slice's sources."""


@dataclass(frozen=True)
class MergeLayout:
    outputs: list[OutputTensor] = field(default_factory=list)
    stacks: dict[str, Origins] = field(default_factory=dict)
    """These stacks of layers were made by slices."""
    unclaimed: list[str] = field(default_factory=list)
    """These tensors of the lead are in none of the recipe's modules."""


def lay_out(recipe: Recipe, aligned: Aligned, problems: RecipeProblems) -> MergeLayout:
    modules, layout = [module.name for module in recipe.modules], MergeLayout()
    tensors = {name: list(model.tensors) for name, model in aligned.models.items()}
    homes = {name: _module_of(name, modules) for name in _union(tensors)}
    layout.unclaimed.extend(name for name in tensors[aligned.lead] if homes[name] is None)
    has_gradient = any(len(rule.points) > 1 for rule in recipe.rules())
    for number, module in enumerate(recipe.modules):
        models = [aligned.lead, *(source.model for part in module.slices for source in part.sources)]
        claimed = {model: [name for name in tensors[model] if homes[name] == number] for model in models}
        if not any(claimed.values()):
            choices = nearest(module.name, _module_names(tensors[aligned.lead]))
            problems.refuse(f"{module.place}The models have no module {module.name}. {choices}")
        elif module.is_sliced:
            layout.outputs.extend(_sliced(module, claimed, aligned, layout.stacks, problems))
        else:
            layout.outputs.extend(_whole(module, claimed, _without_drafts(claimed, aligned) if has_gradient else {}))
    problems.raise_if_any()
    return layout


def _whole(module: RecipeModule, claimed: _NamesByModel, graded: _NamesByModel) -> Iterator[OutputTensor]:
    """A gradient runs over the layers among `graded`."""
    (part,) = module.slices
    layers, depths = layers_of(_union(graded)), depths_of(_union(graded))
    for name in _union(claimed):
        depth = _depth(place.layer, depths[place.stack]) if (place := layers.get(name)) else 0.0
        yield OutputTensor(name, module, part, (name,) * len(part.sources), depth)


def _sliced(
    module: RecipeModule, claimed: _NamesByModel, aligned: Aligned, stacks: dict[str, Origins], problems: RecipeProblems
) -> Iterator[OutputTensor]:
    proper = _without_drafts(claimed, aligned)
    if (stack := _stack_to_slice(module, proper, problems)) is None:
        return
    # Each layer of the output has its slice, its depth in that, and its number in each of the slice's sources.
    layers = [
        (part, _depth(offset, len(part.sources[0].layers or ())), taken)
        for part in module.slices
        for offset, taken in enumerate(zip(*(source.layers or () for source in part.sources), strict=True))
    ]
    origins = stacks[stack] = [_origin(part, taken) for part, _, taken in layers]
    counts = {model: depths_of(names).get(stack, 0) for model, names in proper.items()}
    contents: dict[tuple[str, int], list[str]] = {}
    for model, names in claimed.items():
        for place in layers_of(names).values():
            if place.stack == stack:
                contents.setdefault((model, place.layer), []).append(place.rest)

    for number, (part, depth, taken) in enumerate([*layers, *_draft_layers(module, counts, contents)]):
        pairs = zip((source.model for source in part.sources), taken, strict=True)
        for rest in dict.fromkeys(rest for pair in pairs for rest in contents.get(pair, ())):
            inputs = tuple(f"{stack}{layer}.{rest}" for layer in taken)
            yield OutputTensor(f"{stack}{number}.{rest}", module, part, inputs, depth)
    in_stack = {name for name, place in layers_of(_union(claimed)).items() if place.stack == stack}
    outside = [name for name in _union(claimed) if name not in in_stack]
    tables = layer_tables(aligned, stack, origins, outside, problems, is_one_slice=len(module.slices) == 1)
    draft_heads = _heads_around(depths_of(outside).keys() - {stack}, stack)
    for name in outside:
        if name in tables:
            for part, depth, taken in layers:
                yield OutputTensor(name, module, part, (name,) * len(taken), depth, tables[name], taken)
        else:
            is_draft = DRAFT.search(name) or name.startswith(draft_heads)
            is_before = comes_before_layers(name) and not (is_in_component(name) or is_draft)
            part = module.slices[0 if is_before else -1]
            yield OutputTensor(name, module, part, (name,) * len(part.sources))


def _stack_to_slice(module: RecipeModule, claimed: _NamesByModel, problems: RecipeProblems) -> str | None:
    """Find the one stack of layers in a module, which must hold every slice."""
    names, place = _union(claimed), module.place or module.slices[0].sources[0].place
    if not (stacks := list(depths_of(names))):
        problems.refuse(f"{place}There are no numbered layers to slice. Use `models`.")
        return None
    if len(stacks) > 1:
        problems.refuse(
            f"{place}Slices need one stack of layers, and here there are {len(stacks)}: {wording.listing(stacks)}. "
            f"Put the slices under `modules`, whose names may be {wording.listing(_module_names(names), 8)}."
        )
        return None
    for source in (source for part in module.slices for source in part.sources):
        count = depths_of(claimed[source.model]).get(stacks[0], 0)
        if source.layers is not None and source.layers.stop > count:
            shown = f"[{source.layers.start}, {source.layers.stop}]"
            problems.refuse(f"{source.place}layer_range is {shown}, and {source.model} has {count} layers.")
            return None
    return stacks[0]


def _draft_layers(
    module: RecipeModule, counts: Mapping[str, int], contents: Mapping[tuple[str, int], list[str]]
) -> Iterator[tuple[RecipeSlice, float, tuple[int, ...]]]:
    """A draft head that is stored as further layers comes after the output's, from the last slice that has one."""
    for part in reversed(module.slices):
        models = {source.model for source in part.sources}
        if extra := {layer - counts[model] for model, layer in contents if model in models and layer >= counts[model]}:
            for offset in range(max(extra) + 1):
                yield part, 0.0, tuple(counts[source.model] + offset for source in part.sources)
            return


def _heads_around(drafts: Iterable[str], stack: str) -> tuple[str, ...]:
    """Return, as a prefix, the outermost module around each draft stack that does not hold the model's own layers."""
    modules = ([f"{module}." for module in ancestors(draft)] for draft in drafts)
    return tuple(next((module for module in around if not stack.startswith(module)), around[-1]) for around in modules)


def _origin(part: RecipeSlice, layers: tuple[int, ...]) -> tuple[str, int]:
    pairs = [(source.model, layer) for source, layer in zip(part.sources, layers, strict=True)]
    return next((pair for pair in pairs if pair[0] == part.base), pairs[0])


def _without_drafts(claimed: _NamesByModel, aligned: Aligned) -> _NamesByModel:
    drafts = {model: aligned.draft_layers(model) for model in claimed}
    return {model: [name for name in names if name not in drafts[model]] for model, names in claimed.items()}


def _union(names: _NamesByModel) -> list[str]:
    return list(dict.fromkeys(name for of_model in names.values() for name in of_model))


def _depth(layer: int, count: int) -> float:
    return layer / (count - 1) if count > 1 else 1.0


def _module_of(name: str, modules: Sequence[str | None]) -> int | None:
    """Find which of a recipe's modules holds a tensor. A module is a part of its name, or has a name of mergekit's."""
    parts = name.split(".")
    paths = [".".join(parts[start:stop]) for start in range(len(parts)) for stop in range(len(parts), start, -1)]
    if PROJECTOR.search(name):
        candidates = ["multi_modal_projector", *paths]
    elif VISION.search(name):
        candidates = ["vision_tower", "vision_model", *paths]
    elif AUDIO.search(name):
        candidates = paths
    else:
        is_head = name == "final_logits_bias" or is_named_as_token_head(parts[0])
        candidates = [*(["decoder"] if is_head else []), *paths, "text_decoder", "language_model"]
    return next((modules.index(module) for module in (*candidates, "default", None) if module in modules), None)


def _module_names(names: Iterable[str]) -> list[str]:
    """List what a recipe could call the modules of this model."""
    names = list(names)
    towers = ["text_decoder", "vision_tower", "multi_modal_projector"] if any(map(VISION.search, names)) else []
    stacks = [stack.rstrip(".") for stack in depths_of(names)]
    return [*towers, *(stack.rpartition(".")[0] or stack for stack in stacks), "default"]
