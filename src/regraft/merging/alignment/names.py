"""The same parameter under the same name in every model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG
from regraft.formats.receipt import Entry
from regraft.merging.workbench import Workbench
from regraft.models.roles import token_tables
from regraft.tensors.value import Stored

_PROBE_ELEMENTS = 1024


@dataclass(frozen=True)
class Named:
    models: dict[str, Checkpoint]
    dropped: list[Entry] = field(default_factory=list)
    new_head: frozenset[str] = frozenset()
    """The tensors of a task's head, where the base is of another task."""


def align_names(
    bench: Workbench, models: Mapping[str, Checkpoint], lead: str, merged: Collection[str], base: str | None
) -> Named:
    """Models that were saved alike stay as they are. Otherwise each is seen through the lead's class."""
    taking_part = [model for name, model in models.items() if name in (lead, *merged)]
    if len(set(map(_layout, taking_part))) == 1 and not any(map(_may_store_a_tie_twice, taking_part)):
        return Named(dict(models))
    classes = bench.classes
    from regraft.models.view import unchecked_warning, view_of

    wanted = classes.own(models[lead])
    views = {name: view_of(bench.runner, model, classes.like(model, wanted)) for name, model in models.items()}
    for warning in unchecked_warning(views[lead]) if wanted.unchecked else ():
        bench.findings.warn(warning)
    ties = {
        alias: source
        for alias, source in wanted.ties.items()
        if all(alias in views[name].ties or alias not in views[name].tensors for name in (lead, *merged))
    }
    aligned, dropped = {}, {}
    for name, view in views.items():
        model, own = models[name], classes.own(models[name])
        tensors = replace(view, ties=ties).as_saved()
        foreign = []
        for key, value in view.unknown.items():
            if view.architecture.is_stale(key):
                dropped[key] = "Loading recomputes it."
            elif own.class_name not in (None, view.architecture.class_name) and own.renamed(key):
                dropped[key] = f"It belongs to {own.class_name}, and the output is a {wanted.class_name}."
                foreign.append(key)
            else:
                tensors[key] = value
        if foreign and name in merged and name != base:
            bench.findings.warn(
                f"{model.label} is a {own.class_name}, and the output a {wanted.class_name}, which has no place for "
                f"{wording.listing(foreign)}. --files-from chooses the output's class."
            )
        for key in model.tensors:
            if (alias := view.architecture.renamed(key)) in ties and key not in tensors:
                dropped[key] = f"It is tied to {ties[str(alias)]}."
        aligned[name] = replace(model, tensors=tensors)
    if ties != wanted.ties:
        config = classes.untied(models[lead].config, models[lead].files)
        aligned[lead] = aligned[lead].with_config(config)
    if any(views[name].ties.keys() - ties.keys() for name in merged):
        bench.notes.append("Only some models tie the head to the embedding, so the output stores both.")
    new_head: frozenset[str] = frozenset()
    if base in merged and base and classes.own(models[base]).class_name != wanted.class_name:
        new_head = frozenset(aligned[lead].tensors.keys() - aligned[base].tensors.keys())
    return Named(aligned, [Entry(tensor=key, action="dropped", reason=why) for key, why in dropped.items()], new_head)


def _layout(model: Checkpoint) -> tuple[frozenset[str], str]:
    return frozenset(map(wording.without_indexes, model.tensors)), str(model.config.get(TIE_FLAG))


def _may_store_a_tie_twice(model: Checkpoint) -> bool:
    """Merged apart, two copies could come out different, as they do under a random mask."""
    if model.config.get(TIE_FLAG) is False:
        return False
    for first, second in combinations((model.tensors[table.name] for table in token_tables(model)), 2):
        if first.spec == second.spec:
            probe = range(min(first.spec.numel, _PROBE_ELEMENTS))
            if model.config.get(TIE_FLAG) or not (isinstance(first, Stored) and isinstance(second, Stored)):
                return True
            if first.read_bytes(probe).tobytes() == second.read_bytes(probe).tobytes():
                return True
    return False
