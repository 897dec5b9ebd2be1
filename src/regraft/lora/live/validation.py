"""A live model as a sidecar, and every reason why a record does not belong in one."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from regraft import wording
from regraft.adapters.binding import Identity, Usage, changed_settings, check_binding
from regraft.errors import refuse_if
from regraft.formats.sidecar import Binding, Schema, Sidecar
from regraft.lora.live.base import LiveBase
from regraft.lora.live.inventory import Inventory


def describe(inventory: Inventory, base: LiveBase, base_id: str | None, include: bool | Collection[str]) -> Sidecar:
    """The sidecar for a live model, refusing if a record of it would lose something."""
    moved = base.moved_buffers()
    asked = [include] if isinstance(include, str) else [] if isinstance(include, bool) else list(include)
    matches = {wanted: [name for name in inventory.base if f"{name}.".startswith(f"{wanted}.")] for wanted in asked}
    everything = [*inventory.other_trainables(), *moved] if include is True else []
    inventory.take_over([*base.resized(), *everything, *(name for names in matches.values() for name in names)])
    problems = [*label_problems(base_id, base_id), *trainable_problems(inventory)]
    problems += [f"include names {wanted!r}, which the model lacks." for wanted, names in matches.items() if not names]
    problems += buffer_problems(inventory, moved)
    for target in inventory.targets:
        if not (math.isfinite(target.scale) and 0 <= target.dropout < 1):
            problems.append(f"{target.name} has scale {target.scale} and dropout {target.dropout}.")
    refuse_if(problems, "The adapter cannot be captured")
    return Sidecar(
        model_class=base.view.architecture.class_name,
        overwrites=inventory.overwrites,
        base=base.binding(base_id, inventory.replaced),
        live=inventory.schema(),
    )


def compare(sidecar: Sidecar, inventory: Inventory, base: LiveBase, base_id: str | None) -> tuple[list[str], list[str]]:
    """The problems with restoring a record here, and notes on how its base matched."""
    assert sidecar.base is not None and sidecar.live is not None
    inventory.take_over(sidecar.overwrites)
    identity = identify_base(sidecar.base, base, inventory)
    problems = [
        *([] if identity.matches else [identity.problem(sidecar.base)]),
        *label_problems(sidecar.base.label, base_id),
        *trainable_problems(inventory),
        *schema_problems(sidecar.live, inventory.schema()),
    ]
    return problems, identity.notes


def label_problems(recorded: str | None, given: str | None) -> Iterator[str]:
    if any(label is not None and not label.strip() for label in (recorded, given)):
        yield "base_id is empty. Give a label, or None."
    elif given is not None and given != recorded:
        yield f"base_id is {given!r}, and the record has {'none' if recorded is None else repr(recorded)}."


def trainable_problems(inventory: Inventory) -> Iterator[str]:
    if others := inventory.other_trainables():
        yield (
            f"These are trainable, and no part of the adapter: {', '.join(others)}. "
            "Freeze them, list them in modules_to_save, or capture them with include=."
        )


def buffer_problems(inventory: Inventory, moved: list[str]) -> Iterator[str]:
    if lost := [name for name in moved if name not in inventory.replaced]:
        yield (
            f"These buffers have moved, and are no part of the adapter: {', '.join(lost)}. "
            "List their modules in modules_to_save, or capture them with include=."
        )


def tensor_problems(schema: Schema, tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Where a record's tensors are not what its own schema says."""
    yield from _set_problems(
        tensors, schema.tensors, "The record holds {}, which its schema does not list.", "The record lacks {}."
    )
    for key, tensor in tensors.items():
        if key in schema.tensors and tuple(tensor.shape) != schema.tensors[key].shape:
            yield f"{key} has shape {list(tensor.shape)}, where its schema says {list(schema.tensors[key].shape)}."
    if damaged := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
        yield f"NaN or infinite values in {wording.listing(damaged)}."


def schema_problems(recorded: Schema, live: Schema) -> Iterator[str]:
    if recorded.layers not in (None, live.layers):
        yield f"The record is for {recorded.layers} layers, and the model has {live.layers}."
    if twice := [name for name, times in Counter(target.name for target in recorded.targets).items() if times > 1]:
        yield f"The record lists {wording.listing(twice)} more than once."
    ours, theirs = ({target.name: target for target in schema.targets} for schema in (recorded, live))
    yield from _set_problems(ours, theirs, "The model has no adapter on {}.", "The record has nothing for {}.")
    for field in ("rank", "scale", "dropout", "base_shape"):
        pairs = {name: (getattr(ours[name], field), getattr(theirs[name], field)) for name in ours if name in theirs}
        yield from _field_problems(field, pairs)
    if ours.keys() == theirs.keys():
        yield from _set_problems(
            recorded.tensors, live.tensors, "The model has no place for {}.", "The record lacks {}."
        )
    # transformers' `load_adapter` freezes only the factors, and leaves modules_to_save trainable.
    is_for_inference = not any(tensor.trainable for key, tensor in live.tensors.items() if ".lora_" in key)
    for field in ("shape",) if is_for_inference else ("shape", "trainable"):
        shared = recorded.tensors.keys() & live.tensors.keys()
        pairs = {
            key: (getattr(recorded.tensors[key], field), getattr(live.tensors[key], field)) for key in sorted(shared)
        }
        yield from _field_problems(field, pairs)


def identify_base(binding: Binding, base: LiveBase, inventory: Inventory) -> Identity:
    """The base's dtype is no criterion: its values are, and a lossless upcast keeps them."""
    usage = Usage(base.view.architecture, inventory.replaced, [f"{one.name}.weight" for one in inventory.targets])
    identity = check_binding(binding, base.fingerprint, usage)
    if not identity.matches and (origin := base.origin_fingerprint(inventory.replaced)):
        through_origin = check_binding(binding, origin, usage)
        if through_origin.matches:
            note = f"The model is the adapter's base, loaded as {base.loaded_as}."
            identity = Identity([], [note, *through_origin.notes])
    return replace(identity, settings=list(changed_settings(base.work.classes, binding, base.configured)))


def _set_problems(ours: Mapping[str, object], theirs: Mapping[str, object], extra: str, lacking: str) -> Iterator[str]:
    for message, first, second in ((extra, ours, theirs), (lacking, theirs, ours)):
        if names := [name for name in first if name not in second]:
            yield message.format(wording.listing(names))


def _field_problems(field: str, pairs: Mapping[str, tuple[object, object]]) -> Iterator[str]:
    if differing := [name for name, (recorded, live) in pairs.items() if recorded is not None and recorded != live]:
        recorded, live = pairs[differing[0]]
        yield f"{field} differs for {wording.listing(differing, 2)}: {recorded} in the record, {live} in the model."
