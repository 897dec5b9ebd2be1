"""What follows the layers when slices put them in a new order: the config, and tables with a part for each layer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import is_layer_count, stated_depths, text_section_key
from regraft.formats.jsonfiles import Json
from regraft.merging.alignment.align import Aligned
from regraft.merging.layout.layer_fields import Origins, Reordering
from regraft.merging.recipes.problems import RecipeProblems
from regraft.models.roles import AUDIO, VISION, draft_depth
from regraft.tensors.names import depths_of, layer_of, layers_of
from regraft.tensors.value import Value

if TYPE_CHECKING:
    from regraft.models.classes import Classes

_PER_LAYER = "per_layer"
# Whether a layer stores its keys and values for later ones, or is dropped in training, does not change its output.
_INERT = re.compile(r"store|drop")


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
    deeper = classes.like(lead.with_config(_restacked_config(aligned, stack, longer, lead.config)[0]), architecture)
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
        config, periods = _restacked_config(aligned, stack, origins, output.config)
        if periods:
            problems.warn(
                f"The layers no longer alternate as {wording.listing(periods)} says. transformers reads the config's "
                "lists, which are right, but another runtime may not. Slices of whole periods keep both true."
            )
        output = output.with_config(config)
    _check_against_class(aligned, moved, output, problems)
    return output


def _is_moved(origins: Origins, count: int) -> bool:
    return [layer for _, layer in origins] != list(range(count))


def _restacked_config(aligned: Aligned, stack: str, origins: Origins, config: Json) -> tuple[Json, list[str]]:
    """Return the new config, and those of its fields that give a period which the layers no longer have."""
    classes, lead = aligned.work.classes, aligned.models[aligned.lead]
    models = {name: aligned.models[name] for name in (aligned.lead, *dict(origins))}
    full = {name: classes.normalised(model) for name, model in models.items()}
    key = _section_for(stack, full[aligned.lead])
    # The class makes the lists that a file leaves out, and a file may have spellings that the class does not keep.
    sections = {
        name: _section(full[name], key)
        | {field: value for field, value in _section(model.config, key).items() if value}
        for name, model in models.items()
    }
    stated, depths = _section(config, key), {name: aligned.depth(name, stack) for name in models}
    reordering = Reordering(origins, depths, aligned.lead, draft_depth(lead.config))
    changes = reordering.changes(sections, _fixed_lists(classes, lead, sections[aligned.lead]))
    written = _counts(stack, stated | sections[aligned.lead], depths[aligned.lead], len(origins))
    written |= {field: value for field, value in changes.items() if field in stated}
    # Other runtimes may not take a field that the file did not have, so one is added only where the class needs it.
    derived = _section(classes.normalised(lead.with_config(_with_fields(config, key, written))), key)
    written |= {
        field: value for field, value in changes.items() if value != derived.get(field) and not isinstance(value, dict)
    }
    periods = [field for field in reordering.broken_periods(sections[aligned.lead], changes) if field in stated]
    return _with_fields(config, key, written), periods


def _section(config: Json, key: str | None) -> Json:
    """An older file may have at its top what the class now keeps in a section."""
    return config[key] if key and isinstance(config.get(key), dict) else config


def _with_fields(config: Json, key: str | None, fields: Json) -> Json:
    """A text model's field that the file repeats at its top changes in both places."""
    if (section := _section(config, key)) is config:
        return config | fields
    repeated = {field: new for field, new in fields.items() if field in section and config.get(field) == section[field]}
    return config | {str(key): section | fields} | (repeated if key == text_section_key(config) else {})


def _fixed_lists(classes: "Classes", model: Checkpoint, section: Json) -> frozenset[str]:
    """Name the lists that do not have an entry for each layer in the class's default config."""
    defaults = classes.normalised(model.with_config({"model_type": section.get("model_type")}))
    depths = stated_depths(defaults)
    lists = {field: value for field, value in defaults.items() if isinstance(value, list | tuple) and value}
    return frozenset(
        field for field, value in lists.items() if depths and len(value) not in depths and "layer" not in field
    )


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


def _check_against_class(
    aligned: Aligned, stacks: Mapping[str, Origins], output: Checkpoint, problems: RecipeProblems
) -> None:
    from regraft.models.configs import NoClass
    from regraft.models.view import own_view, view_of

    runner, classes, lead = aligned.work.runner, aligned.work.classes, aligned.models[aligned.lead]
    before = own_view(runner, classes, lead)
    if before.architecture.unchecked:
        problems.warn(f"transformers has no class for {lead.label}, so the new order of layers is unchecked.")
        for stack, origins in stacks.items():
            if len(origins) != aligned.depth(aligned.lead, stack) and len(origins) not in stated_depths(output.config):
                problems.refuse_unless_lenient(
                    f"regraft finds no field in the config that counts the layers of {stack}*, so a loader would not "
                    f"know that there are now {len(origins)}. Keep their number."
                )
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
    loaded = depths_of(output.tensors.keys() - after.unknown.keys())
    for stack, origins in stacks.items():
        if loaded.get(stack, 0) != len(origins):
            problems.refuse(
                f"A {architecture.class_name} would load {loaded.get(stack, 0)} of the {len(origins)} layers of "
                f"{stack}*, because regraft finds no field in the config that counts them. Keep their number."
            )
            continue
        names = (
            architecture.renamed(name) for name, place in layers_of(output.tensors).items() if place.stack == stack
        )
        if (in_memory := layer_of(next(filter(None, names), ""))) is None:
            continue
        models = {name: classes.like(aligned.models[name], architecture).model for name in dict(origins)}
        if changed := list(_changed_switches(architecture.model, models, in_memory.stack, origins)):
            problems.refuse_unless_lenient(
                f"A {architecture.class_name} sets these by a layer's place, so a layer that moves runs otherwise "
                f"than it was trained: {wording.listing(changed, 3)}. Keep such a layer in its place."
            )


def _changed_switches(output: Any, models: Mapping[str, Any], stack: str, origins: Origins) -> Iterator[str]:
    """Name the flags, modes and scales in each layer that are not those which it had in its own model."""
    modules = {name: dict(model.named_modules()) for name, model in models.items() if model is not None}
    for place, (name, layer) in enumerate(origins):
        for path, module in output.get_submodule(f"{stack}{place}").named_modules():
            original = modules.get(name, {}).get(f"{stack}{layer}.{path}".rstrip("."))
            for attribute, value in vars(module).items() if original is not None else ():
                old = getattr(original, attribute, value)
                is_setting = any(isinstance(one, int | float | str) for one in (old, value))
                is_number = type(value) is int and ("layer" in attribute or (old, value) == (layer, place))
                if is_setting and not is_number and old != value and not _INERT.search(f"{attribute} {old} {value}"):
                    yield ".".join(filter(None, [f"{stack}{place}", path, attribute]))
