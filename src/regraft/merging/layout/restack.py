"""What follows the layers when slices put them in a new order: the config, and tables with a part for each layer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import is_layer_count, stated_depths, text_section_key
from regraft.formats.jsonfiles import Json
from regraft.merging.alignment.align import Aligned
from regraft.merging.recipes.problems import RecipeProblems
from regraft.models.roles import AUDIO, VISION
from regraft.tensors.names import layer_of, layers_of
from regraft.tensors.value import Value

Origins = list[tuple[str, int]]
"""It has, for each layer of a stack, the model and the layer whose settings that layer takes."""

_NOT_BY_LAYER = re.compile(r"architectures|token|mrope|_factor$|^out_|stage_names|^conv_|_sizes$|^depths$|^mtp_")
_INDEXES = re.compile(r"layers$|(layer|block|visual)_(ids|indices|indexes)$|idxs?$")
# These count the layers of one kind at the start or at the end of a stack.
_FIRST_FEW = ("first_k_dense_replace", "num_dense_layers", "max_window_layers", "moe_layer_start_index")
_LAST_FEW = ("num_kv_shared_layers",)
_PER_LAYER = "per_layer"


@dataclass(frozen=True)
class LayerTable:
    """A tensor outside the layers that has a part for each, such as Gemma's `embed_tokens_per_layer`."""

    axis: int
    width: int

    def part(self, table: Value, layer: int) -> Value:
        from regraft.tensors.derived import narrowed

        return narrowed(table, self.axis, layer * self.width, self.width)


def layer_tables(
    aligned: Aligned,
    stack: str,
    origins: Origins,
    outside: Sequence[str],
    problems: RecipeProblems,
    *,
    is_one_slice: bool,
) -> dict[str, LayerTable]:
    """Find the tensors that grow when the class is given one more layer. They must be among the module's `outside`."""
    lead, count = aligned.models[aligned.lead], aligned.depth(aligned.lead, stack)
    named = [name for name in outside if _PER_LAYER in name]
    if not _is_moved(origins, count) and (is_one_slice or not named):
        return {}
    classes = aligned.work.classes
    architecture = classes.own(lead)
    longer = [(aligned.lead, min(layer, count - 1)) for layer in range(count + 1)]
    deeper = classes.like(lead.with_config(_restacked_config(aligned, stack, longer, lead.config)), architecture)
    if named and (architecture.unchecked or deeper.unchecked):
        problems.refuse(
            f"{wording.listing(named, 3)} may have a part for each layer, and without a class for {lead.label} those "
            "cannot be told apart. Use `models`, or pass --trust-remote-code if it has code of its own."
        )
    tables = {}
    for name in sorted(lead.root_tensors.keys() - layers_of(lead.tensors).keys()):
        parameter = architecture.renamed(name) or ""
        before, after = architecture.shapes.get(parameter, ()), deeper.shapes.get(parameter, ())
        if not (grown := [axis for axis, sizes in enumerate(zip(before, after, strict=False)) if len({*sizes}) > 1]):
            continue
        axis, width = grown[0], after[grown[0]] - before[grown[0]]
        # Only the name says that a layer's entries lie side by side.
        if name in outside and len(grown) == 1 and before[axis] == count * width and (width == 1 or name in named):
            tables[name] = LayerTable(axis, width)
        else:
            problems.refuse(
                f"{name} grows with the number of layers, and its entries cannot be matched with them. "
                "Keep the layers in their order, with `models`."
            )
    return tables


def restacked(
    aligned: Aligned, stacks: Mapping[str, Origins], output: Checkpoint, problems: RecipeProblems
) -> Checkpoint:
    """Make all that the config says of the layers follow them, and check the result against the class."""
    moved = {
        stack: origins for stack, origins in stacks.items() if _is_moved(origins, aligned.depth(aligned.lead, stack))
    }
    if not moved or not output.config:
        return output
    for stack, origins in moved.items():
        config = _restacked_config(aligned, stack, origins, output.config)
        if len(origins) != aligned.depth(aligned.lead, stack) and len(origins) not in stated_depths(config):
            problems.warn(f"The config states no number of layers for {stack}*. It now has {len(origins)}.")
        output = output.with_config(config)
    _check_against_class(aligned, moved, output, problems)
    return output


def _is_moved(origins: Origins, count: int) -> bool:
    return [layer for _, layer in origins] != list(range(count))


def _restacked_config(aligned: Aligned, stack: str, origins: Origins, config: Json) -> Json:
    # A list that the file leaves out is made by the layers' numbers, and these have changed.
    full = {name: aligned.work.classes.normalised(aligned.models[name]) for name in (aligned.lead, *dict(origins))}
    key = _section_for(stack, full[aligned.lead])
    sections = {name: content.get(key, {}) if key else content for name, content in full.items()}
    depths = {name: aligned.depth(name, stack) for name in full}
    # An older file may have at its top what the class now keeps in a section, or have it in both places.
    is_nested = key is not None and isinstance(config.get(key), dict)
    stated = config[key] if key and is_nested else config
    changes = _counts(stack, stated | sections[aligned.lead], depths[aligned.lead], len(origins))
    for field, value in sections[aligned.lead].items():
        values = {name: section.get(field, value) for name, section in sections.items()}
        if (field in stated or not isinstance(value, dict)) and not _NOT_BY_LAYER.search(field):
            new = _following(field, values, depths, origins, aligned.lead)
            if new is not None and new != stated.get(field):
                changes[field] = new
    if not (key and is_nested):
        return config | changes
    repeated = {field: new for field, new in changes.items() if field in stated and config.get(field) == stated[field]}
    return config | {key: stated | changes} | (repeated if key == text_section_key(config) else {})


def _section_for(stack: str, config: Json) -> str | None:
    if VISION.search(stack) or AUDIO.search(stack):
        keys = ["vision_config" if VISION.search(stack) else "audio_config"]
    else:
        sides = ("encoder", "decoder")
        keys = [key for key in [text_section_key(config)] if key and key not in sides]
        keys += [side for side in sides if side in stack.split(".")]
    return next((key for key in keys if isinstance(config.get(key), dict)), None)


def _counts(stack: str, section: Json, old: int, new: int) -> Json:
    """One count of layers may default to another, so all are written out."""
    counts = {field: value for field, value in section.items() if is_layer_count(field) and type(value) is int}
    is_decoder = "decoder" in stack.split(".") and any("decoder" in field for field in counts)
    return counts | {field: new for field in counts if counts[field] == old and is_decoder == ("decoder" in field)}


def _following(field: str, values: Mapping[str, Any], depths: Mapping[str, int], origins: Origins, lead: str) -> Any:
    """Return a field's value for the new order of layers, or None if it says nothing of single layers."""
    value = values[lead]
    if field in _FIRST_FEW + _LAST_FEW and all(type(count) is int for count in values.values()):
        if field in _FIRST_FEW:
            among = [layer < values[name] for name, layer in origins]
        else:
            among = [layer >= depths[name] - values[name] for name, layer in reversed(origins)]
        if among != sorted(among, reverse=True):
            return None
        return max(value, len(among)) if value > depths[lead] and all(among) else sum(among)
    values = {name: theirs or type(value)() for name, theirs in values.items()} if value else {}
    if isinstance(value, dict) and value and "layer" in field and all(str(key).isdecimal() for key in value):
        by_layer = {(name, int(key)): entry for name, entries in values.items() for key, entry in entries.items()}
        return {str(place): by_layer[origin] for place, origin in enumerate(origins) if origin in by_layer}
    if not value or not (isinstance(value, list) or (isinstance(value, str) and "pattern" in field)):
        return None
    if _INDEXES.search(field) and _are_indexes(value, depths[lead]):
        return [place for place, (name, layer) in enumerate(origins) if layer in values[name]]
    # A list that is named for the layers may end with the entries of a draft head.
    tail = value[depths[lead] :] if "layer" in field else value[:0]
    if all(len(entries) == depths[name] + len(tail) for name, entries in values.items()):
        entries = [*(values[name][layer] for name, layer in origins), *tail]
        return "".join(entries) if isinstance(value, str) else entries
    return None


def _are_indexes(value: Any, count: int) -> bool:
    are_layers = all(type(entry) is int and 0 <= entry < count for entry in value)
    return are_layers and value == sorted(set(value)) and (len(value) != count or count > 2)


def _check_against_class(
    aligned: Aligned, stacks: Mapping[str, Origins], output: Checkpoint, problems: RecipeProblems
) -> None:
    from regraft.models.configs import NoClass
    from regraft.models.view import view_of

    runner, classes, lead = aligned.work.runner, aligned.work.classes, aligned.models[aligned.lead]
    before = view_of(runner, lead, classes.own(lead))
    if before.architecture.unchecked:
        problems.warn(f"transformers has no class for {lead.label}, so the new order of layers is unchecked.")
        return
    try:
        architecture = classes.build(output, before.architecture.class_name)
    except NoClass as reason:
        problems.refuse(f"The class does not take these layers: {reason}")
        return
    after = view_of(runner, output, replace(architecture, ties={}))
    known = {wording.without_indexes(name) for name in (*before.missing, *before.misshapen)}
    faulty = [name for name in (*after.missing, *after.misshapen) if name not in architecture.ties]
    if faulty := [name for name in faulty if wording.without_indexes(name) not in known]:
        problems.refuse(
            f"The layers of a {architecture.class_name} are not all alike, and in this order it would not find "
            f"{wording.listing(faulty, 3)} as it needs them. Keep such a layer in its place."
        )
        return
    for stack, origins in stacks.items():
        names = (
            architecture.renamed(name) for name, place in layers_of(output.tensors).items() if place.stack == stack
        )
        if (in_memory := layer_of(next(filter(None, names), ""))) is None:
            continue
        models = {name: classes.like(aligned.models[name], architecture).model for name in dict(origins)}
        if changed := list(_changed_switches(architecture.model, models, in_memory.stack, origins)):
            problems.warn(
                f"A {architecture.class_name} sets these by a layer's place, so a layer that moved now runs otherwise "
                f"than it was trained: {wording.listing(changed, 3)}."
            )


def _changed_switches(output: Any, models: Mapping[str, Any], stack: str, origins: Origins) -> Iterator[str]:
    """Name the flags and modes of each layer's modules that are not those which the layer had in its own model."""
    modules = {name: dict(model.named_modules()) for name, model in models.items() if model is not None}
    for place, (name, layer) in enumerate(origins):
        for path, module in output.get_submodule(f"{stack}{place}").named_modules():
            original = modules.get(name, {}).get(f"{stack}{layer}.{path}".rstrip("."))
            for attribute, value in vars(module).items() if original is not None else ():
                old = getattr(original, attribute, value)
                is_switch = isinstance(value, bool | str) or "window" in attribute
                # Whether a layer stores its keys and values for later ones does not change what it computes.
                if is_switch and old != value and "store" not in f"{attribute} {old} {value}":
                    yield ".".join(filter(None, [f"{stack}{place}", path, attribute]))
