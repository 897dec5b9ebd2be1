"""A recipe's modules and slices, laid over the models' tensors."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from regraft import wording
from regraft.merging.alignment.align import Aligned
from regraft.merging.recipes.problems import RecipeProblems, nearest
from regraft.merging.recipes.recipe import Recipe, RecipeModule, RecipeSlice
from regraft.models.roles import AUDIO, PROJECTOR, VISION, comes_before_layers
from regraft.tensors.names import depths_of, layers_of


@dataclass(frozen=True)
class OutputTensor:
    """One tensor of the output."""

    name: str
    module: RecipeModule
    part: RecipeSlice
    names: tuple[str, ...]
    """Its name in each of the slice's sources."""
    depth: float = 0.0
    """From 0 for a slice's first layer to 1 for its last. Outside the layers it is 0."""


Origins = list[tuple[str, int]]
"""For each layer of a stack, the model and the layer whose settings it has."""


@dataclass(frozen=True)
class MergeLayout:
    cells: list[OutputTensor] = field(default_factory=list)
    stacks: dict[str, Origins] = field(default_factory=dict)
    """The stacks that slices made."""
    unclaimed: list[str] = field(default_factory=list)
    """The lead's tensors that are in none of the recipe's modules."""


def lay_out(recipe: Recipe, aligned: Aligned, findings: RecipeProblems) -> MergeLayout:
    modules, layout = [module.name for module in recipe.modules], MergeLayout()
    tensors = {name: list(model.tensors) for name, model in aligned.models.items()}
    homes = {name: module_of(name, modules) for own in tensors.values() for name in own}
    layout.unclaimed.extend(name for name in tensors[aligned.lead] if homes[name] is None)
    for number, module in enumerate(recipe.modules):
        models = [aligned.lead, *(source.model for part in module.slices for source in part.sources)]
        claimed = {model: [name for name in tensors[model] if homes[name] == number] for model in models}
        if not any(claimed.values()):
            choices = nearest(module.name, module_names(tensors[aligned.lead]))
            findings.refuse(f"{module.place}The models have no module {module.name}. {choices}")
        elif module.is_sliced:
            layout.cells.extend(_sliced(module, claimed, layout.stacks, findings))
        else:
            layout.cells.extend(_whole(module, claimed))
    findings.stop_at_problems()
    return layout


def _whole(module: RecipeModule, claimed: Mapping[str, list[str]]) -> Iterator[OutputTensor]:
    (part,) = module.slices
    names = list(dict.fromkeys(name for own in claimed.values() for name in own))
    layers, depths = layers_of(names), depths_of(names)
    for name in names:
        depth = _depth(place.layer, depths[place.stack]) if (place := layers.get(name)) else 0.0
        yield OutputTensor(name, module, part, (name,) * len(part.sources), depth)


def _sliced(
    module: RecipeModule, claimed: Mapping[str, list[str]], stacks: dict[str, Origins], findings: RecipeProblems
) -> Iterator[OutputTensor]:
    names = list(dict.fromkeys(name for own in claimed.values() for name in own))
    if len(found := depths_of(names)) != 1:
        place = module.place or module.slices[0].sources[0].place
        findings.refuse(
            f"{place}Slices need one stack of layers, and here there are {len(found)}: {wording.listing(found)}. "
            f"Put the slices under `modules`, whose names may be {wording.listing(module_names(names), 8)}."
            if found
            else f"{place}There are no numbered layers to slice. Use `models`."
        )
        return
    (stack,) = found
    contents: dict[tuple[str, int], list[str]] = {}
    for model, own in claimed.items():
        for inside in layers_of(own).values():
            contents.setdefault((model, inside.layer), []).append(inside.rest)
    origins = stacks[stack] = []
    for part in module.slices:
        for source in part.sources:
            if (layers := source.layers or range(0)).stop > (count := depths_of(claimed[source.model]).get(stack, 0)):
                shown = f"[{layers.start}, {layers.stop}]"
                findings.refuse(f"{source.place}layer_range is {shown}, and {source.model} has {count} layers.")
                return
        for offset, taken in enumerate(zip(*(source.layers or () for source in part.sources), strict=True)):
            pairs = [(source.model, layer) for source, layer in zip(part.sources, taken, strict=True)]
            depth = _depth(offset, len(part.sources[0].layers or ()))
            for rest in dict.fromkeys(rest for pair in pairs for rest in contents.get(pair, ())):
                inputs = tuple(f"{stack}{layer}.{rest}" for layer in taken)
                yield OutputTensor(f"{stack}{len(origins)}.{rest}", module, part, inputs, depth)
            origins.append(next((pair for pair in pairs if pair[0] == part.base), pairs[0]))
    in_layers = layers_of(names)
    for name in names:
        if name not in in_layers:
            part = module.slices[0 if comes_before_layers(name) else -1]
            yield OutputTensor(name, module, part, (name,) * len(part.sources))


def _depth(layer: int, count: int) -> float:
    return layer / (count - 1) if count > 1 else 1.0


_HEAD = re.compile(r"(lm_head|proj_out)\.|final_logits_bias")


def module_of(name: str, modules: Sequence[str | None]) -> int | None:
    """Which of a recipe's modules holds a tensor. A module is a part of its name, or has one of mergekit's names."""
    if PROJECTOR.search(name):
        roles = ["multi_modal_projector"]
    elif VISION.search(name):
        roles = ["vision_tower", "vision_model"]
    else:
        roles = [] if AUDIO.search(name) else ["decoder"] * bool(_HEAD.match(name))
    parts = name.split(".")
    paths = [".".join(parts[start:stop]) for start in range(len(parts)) for stop in range(len(parts), start, -1)]
    is_text = not any(pattern.search(name) for pattern in (PROJECTOR, VISION, AUDIO))
    for candidate in (*roles, *paths, *["text_decoder", "language_model"] * is_text, "default", None):
        if candidate in modules:
            return modules.index(candidate)
    return None


def module_names(names: Iterable[str]) -> list[str]:
    """What a recipe could call the modules of this model."""
    names = list(names)
    found = ["text_decoder", "vision_tower", "multi_modal_projector"] if any(map(VISION.search, names)) else []
    return [
        *found,
        *(stack.rstrip(".").rpartition(".")[0] or stack.rstrip(".") for stack in depths_of(names)),
        "default",
    ]
