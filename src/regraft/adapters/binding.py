"""Taking a model's fingerprint, and deciding whether a model is the base that an adapter is bound to."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from regraft import wording
from regraft.checkpoint.folders import open_checkpoint
from regraft.engine.digests import table_of
from regraft.engine.runner import Runner
from regraft.formats.fingerprint import Fingerprint
from regraft.formats.sidecar import Binding
from regraft.models.architecture import Architecture
from regraft.models.identity import fingerprint
from regraft.models.view import ModelView, view_of
from regraft.tensors.names import absent_submodel, ancestors


@dataclass(frozen=True)
class Usage:
    """What an adapter does to a model, by the names of its parameters."""

    architecture: Architecture
    replaced: Collection[str]
    adapted: Collection[str]
    moved: Callable[[str], str] = str
    """From a name in the adapter's own base to the same part of this model."""


@dataclass(frozen=True)
class Identity:
    differing: list[str]
    notes: list[str]

    @property
    def matches(self) -> bool:
        return not self.differing

    def problem(self, binding: Binding) -> str:
        base = binding.label or binding.source
        count = wording.count(len(self.differing), "tensor")
        return (
            f"It is bound to another base{f' ({base})' if base else ''}. "
            f"This one differs in {count}: {wording.listing(self.differing, 3)}."
        )


def check_binding(binding: Binding, actual: Fingerprint, usage: Usage) -> Identity:
    identity = compare_fingerprints(binding.fingerprint, actual, usage)
    if not identity.matches and binding.origin:
        origin = compare_fingerprints(binding.origin, actual, usage)
        if origin.matches:
            note = f"The adapter was trained on this checkpoint loaded as {binding.loaded_as}, not on its exact values."
            return Identity([], [note, *origin.notes])
    return identity


def check_stored(runner: Runner, binding: Binding, view: ModelView, usage: Usage) -> Identity:
    """An adapter that was trained on a quantised checkpoint is bound to its codes, and not to what they decode to."""
    identity, (source, *adapters) = check_binding(binding, fingerprint(runner, view), usage), view.checkpoint.sources
    if identity.matches or adapters or not source.decoded:
        return identity
    coded = view_of(runner, open_checkpoint(source.location), view.architecture)
    as_codes = compare_fingerprints(
        binding.fingerprint, table_of(runner, coded.as_saved() | dict(coded.unknown)), usage
    )
    return as_codes if as_codes.matches else identity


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
    listed = wording.listing(f"{name} ({reason})" for name, reason in excused.items())
    return Identity(differing, [f"The base differs from the adapter's own only in {listed}."] if excused else [])
