"""Binding an adapter to its base, and deciding whether a model is that base."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from regraft import wording
from regraft.adapters.adapter import Adapter
from regraft.adapters.bitsandbytes import is_from_bitsandbytes, recorded_codes, recorded_roundings, witnesses
from regraft.adapters.peft import hub_name
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.folders import open_checkpoint
from regraft.checkpoint.settings import settings_to_bind
from regraft.engine import progress
from regraft.engine.digests import table_of
from regraft.engine.rounding import rounded_to
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats.fingerprint import Fingerprint, TensorPrint
from regraft.formats.sidecar import SCALING, Binding, bound_fields
from regraft.models.architecture import Architecture
from regraft.models.classes import Classes
from regraft.models.config_changes import inference_changes
from regraft.models.identity import fingerprint
from regraft.models.view import ModelView, view_of
from regraft.tensors.derived import cast
from regraft.tensors.names import absent_submodel, ancestors, is_in_component, owner_of, split_component
from regraft.tensors.value import Value


@dataclass(frozen=True)
class Usage:
    """What an adapter does to a model, by the names of its parameters and files."""

    architecture: Architecture
    replaced: Collection[str]
    adapted: Collection[str]
    moved: Callable[[str], str] = str
    """From a name in the adapter's base to the same part of this model."""


@dataclass(frozen=True)
class Identity:
    differing: list[str]
    """The tensors in which a model is not the adapter's base."""
    notes: list[str]
    settings: list[str] = field(default_factory=list)
    """The settings in which it is not, each with both values."""
    found: Literal["itself", "once rounded", "its origin"] = "itself"
    """Whether the model is the base itself, is that once it is rounded for saving, or is what that was made from."""

    @property
    def matches(self) -> bool:
        return not (self.differing or self.settings)

    def problem(self, binding: Binding) -> str:
        base = binding.label or binding.source
        parts = []
        if self.differing:
            parts.append(f"{wording.count(len(self.differing), 'tensor')}: {wording.listing(self.differing, 3)}")
        if self.settings:
            parts.append(f"its settings: {wording.listing(self.settings, 3)}")
        return (
            f"It is bound to another base{f' ({base})' if base else ''}. This one differs in {'; and in '.join(parts)}."
        )


def bind_to(runner: Runner, view: ModelView) -> Binding:
    checkpoint = view.checkpoint
    return Binding(
        fingerprint=fingerprint(runner, view),
        codes=_stored_fingerprint(runner, view) if is_from_bitsandbytes(checkpoint) else None,
        # An adapter for BASE+ADAPTER also fits the model that `apply` writes of those.
        origin=_rounded_fingerprint(runner, view) if checkpoint.unrounded else None,
        loaded_as="float32" if checkpoint.unrounded else None,
        components=_components(runner, view),
        settings=settings_to_bind(checkpoint),
        source=hub_name(checkpoint) or checkpoint.label,
    )


def check_stored(runner: Runner, classes: Classes, adapter: Adapter, view: ModelView, usage: Usage) -> Identity:
    """Compare a stored model with the base of a bound adapter: its weights, its components and its settings."""
    binding = adapter.sidecar.base
    assert binding is not None
    identity = _check_weights(runner, binding, view, usage)
    if binding.components:
        replaced = {*adapter.extra, *adapter.components}
        beside = _compare_components(binding.components, _components(runner, view), replaced)
        identity = replace(
            identity, differing=identity.differing + beside.differing, notes=identity.notes + beside.notes
        )
    settings = list(changed_settings(classes, binding, view.checkpoint, adapter.files))
    return replace(identity, settings=settings)


def check_binding(binding: Binding, actual: Fingerprint, usage: Usage) -> Identity:
    identity = compare_fingerprints(binding.fingerprint, actual, usage)
    if not identity.matches and binding.origin:
        origin = compare_fingerprints(binding.origin, actual, usage)
        if origin.matches:
            note = f"The adapter was trained on this checkpoint loaded as {binding.loaded_as}, not on its exact values."
            return Identity([], [note, *origin.notes], found="its origin")
    return identity


def compare_fingerprints(recorded: Fingerprint, actual: Fingerprint, usage: Usage) -> Identity:
    architecture = usage.architecture
    old = {architecture.renamed(usage.moved(key)) or key: row for key, row in recorded.tensors.items()}
    new = {architecture.renamed(key) or key: row for key, row in actual.tensors.items()}
    modules = [{module for name in side for module in ancestors(name)} for side in (old, new)]
    touched = {module for name in (*usage.adapted, *usage.replaced) for module in ancestors(name)}
    differing, excused = [], {}
    for name in sorted(old.keys() | new.keys(), key=wording.natural_order):
        if old.get(name) == new.get(name):
            continue
        absent = absent_submodel(name, modules[name in old])
        is_alias = name == f"{architecture.head}.weight" and (name not in old or name not in new)
        if name in usage.replaced:
            excused[name] = "the adapter replaces it"
        elif absent and absent not in touched:
            excused[absent] = "the adapter does not touch it"
        elif is_alias and (old | new)[name] == new.get(f"{architecture.embedding}.weight"):
            excused[name] = "it is a copy of the embedding"
        else:
            differing.append(name)
    return Identity(differing, _excuses(excused))


def changed_settings(
    classes: Classes, binding: Binding, model: Checkpoint, replaced: Collection[str] = ()
) -> Iterator[str]:
    """The settings that change what the model computes. `replaced` are the files that the adapter brings itself."""
    actual = settings_to_bind(model)
    for file, old in (binding.settings or {}).items():
        if file in replaced or actual.get(file, old) == old:
            continue
        new, place = actual[file], f" in {file}"
        if file == sidefiles.CONFIG:
            old, new = (classes.normalised(model.with_config(config)) for config in (old, new))
            place = ""
        for name, before, after in inference_changes(old, new):
            yield f"{name}{place} ({after!r:.60}, not {before!r:.60})"


def config_edits(adapter: Adapter) -> Iterator[str]:
    """Edits to the adapter's config, since it was bound, that change its effect."""
    recorded = (adapter.sidecar.base and adapter.sidecar.base.adapter_settings) or {}
    for name, now in bound_fields(adapter.config_file).items():
        if recorded.get(name, now) != now:
            edit = f"{name} is {now!r:.60}, and was {recorded[name]!r:.60} when it was bound"
            if name in SCALING:
                yield f"Its alpha was edited: {edit}. Restore it, and use --scale."
            else:
                yield f"Its config was edited: {edit}. Restore it, or bind it again if the edit is right."


def _check_weights(runner: Runner, binding: Binding, view: ModelView, usage: Usage) -> Identity:
    identity = check_binding(binding, fingerprint(runner, view), usage)
    if identity.matches:
        return identity
    return next((other for other in _in_other_forms(runner, binding, view, usage) if other.matches), identity)


def _in_other_forms(runner: Runner, binding: Binding, view: ModelView, usage: Usage) -> Iterator[Identity]:
    """Compare the adapter's base with what this model is stored as, would be saved as, or would be quantized to."""
    source, *others = view.checkpoint.sources
    if view.checkpoint.unrounded:
        yield replace(check_binding(binding, _rounded_fingerprint(runner, view), usage), found="once rounded")
    if source.decoded and not others:  # A record of a live model is of its codes, and not of what they decode to.
        yield compare_fingerprints(binding.fingerprint, _stored_fingerprint(runner, view), usage)
    if recorded_roundings(binding) and not source.decoded:
        actual = fingerprint(runner, view)
        identity = compare_fingerprints(_unquantized(runner, binding, view, actual, usage), actual, usage)
        note = f"The adapter is bound to a copy of this model that bitsandbytes quantized ({binding.source})."
        yield replace(identity, notes=[note, *identity.notes], found="its origin")


def _rounded_fingerprint(runner: Runner, view: ModelView) -> Fingerprint:
    return fingerprint(runner, view_of(runner, rounded_to(view.checkpoint), view.architecture))


def _stored_fingerprint(runner: Runner, view: ModelView) -> Fingerprint:
    """The fingerprint of a quantized checkpoint's codes and scales."""
    coded = view_of(runner, open_checkpoint(view.checkpoint.sources[0].location), view.architecture)
    unknown = {name: value for name, value in coded.unknown.items() if not is_in_component(name)}
    return table_of(runner, coded.as_saved() | unknown)


def _unquantized(runner: Runner, binding: Binding, view: ModelView, actual: Fingerprint, usage: Usage) -> Fingerprint:
    """The table of a quantized base, with this model's row for each tensor that was made from this model's."""
    recorded, roundings = recorded_codes(binding).tensors, recorded_roundings(binding)
    renamed = view.architecture.renamed
    own = {renamed(key) or key: row for key, row in actual.tensors.items()}
    of_codes = tuple(start for key in roundings for start in (f"{key}.", f"{key}_format", f"{owner_of(key)}.SCB"))
    table = {key: row for key, row in recorded.items() if not key.startswith(of_codes)}
    for key in table:
        if (name := renamed(usage.moved(key))) is None or name not in own or name not in view.tensors:
            continue
        if key in roundings:
            made = [(f"{owner_of(key)}.{end}", value) for end, value in witnesses(view, name, roundings[key])]
        else:  # What is not quantized is loaded in half precision.
            made = [(key, cast(view.tensors[name], dtype, name)) for dtype in ("bfloat16", "float16")]
        if table[key] == own[name] or any(_is_recorded(runner, value, recorded.get(at)) for at, value in made):
            table[key] = own[name]
    return Fingerprint(tensors=table)


def _is_recorded(runner: Runner, value: Value, row: TensorPrint | None) -> bool:
    with suppress(RegraftError), progress.hidden():  # An overflow only means that this was not the dtype.
        return table_of(runner, {"": value}).tensors[""] == row
    return False


def _components(runner: Runner, view: ModelView) -> Fingerprint:
    return table_of(runner, {name: value for name, value in view.unknown.items() if is_in_component(name)})


def _compare_components(recorded: Fingerprint, actual: Fingerprint, replaced: Collection[str]) -> Identity:
    old, new = recorded.tensors, actual.tensors
    in_both = {split_component(name)[0] for name in old} & {split_component(name)[0] for name in new}
    differing, excused = [], {}
    for name in sorted(old.keys() | new.keys(), key=wording.natural_order):
        if old.get(name) == new.get(name):
            continue
        if name in replaced:
            excused[name] = "the adapter replaces it"
        elif (file := split_component(name)[0]) not in in_both:
            excused[str(file)] = "only one of them has it"
        else:
            differing.append(name)
    return Identity(differing, _excuses(excused))


def _excuses(excused: Mapping[str, str]) -> list[str]:
    listed = wording.listing(f"{name} ({reason})" for name, reason in excused.items())
    return [f"The base differs from the adapter's own only in {listed}."] if excused else []
