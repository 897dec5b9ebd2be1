"""The same parameter under the same name in every model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG
from regraft.formats.receipt import Entry
from regraft.models.roles import token_tables
from regraft.tensors.value import Stored
from regraft.workspace import Workspace

_PROBE_ELEMENTS = 1024


@dataclass(frozen=True)
class AlignedNames:
    models: dict[str, Checkpoint]
    dropped: list[Entry] = field(default_factory=list)
    new_head: frozenset[str] = frozenset()
    """These are the tensors of a task's head, where the base is of another task."""


def align_names(
    work: Workspace, models: Mapping[str, Checkpoint], lead: str, merged: Collection[str], base: str | None
) -> AlignedNames:
    """Models that were saved alike stay as they are. Otherwise each is seen through the lead's class."""
    taking_part = [model for name, model in models.items() if name in (lead, *merged)]
    if len(set(map(_layout, taking_part))) == 1 and not any(map(_may_store_a_tie_twice, taking_part)):
        return AlignedNames(dict(models))
    classes = work.classes
    from regraft.models.view import unchecked_warning, view_of

    wanted = classes.own(models[lead])
    views = {name: view_of(work.runner, model, classes.like(model, wanted)) for name, model in models.items()}
    if wanted.unchecked:
        work.warnings += unchecked_warning(views[lead])
    ties = {
        alias: source
        for alias, source in wanted.ties.items()
        if all(alias in views[name].ties or alias not in views[name].tensors for name in (lead, *merged))
    }
    aligned, dropped = {}, {}
    for name, view in views.items():
        model, declared = models[name], classes.own(models[name])
        tensors = replace(view, ties=ties).as_saved()
        foreign = []
        for key, value in view.unknown.items():
            if view.architecture.is_stale(key):
                dropped[key] = "Loading recomputes it."
            elif declared.class_name not in (None, view.architecture.class_name) and declared.renamed(key):
                dropped[key] = f"It belongs to {declared.class_name}, and the output is a {wanted.class_name}."
                foreign.append(key)
            else:
                tensors[key] = value
        if foreign and name in merged and name != base:
            work.warnings.append(
                f"{model.label} is a {declared.class_name}, and the output a {wanted.class_name}, which has no place "
                f"for {wording.listing(foreign)}. --files-from chooses the output's class."
            )
        for key in model.tensors:
            if (alias := view.architecture.renamed(key)) in ties and key not in tensors:
                dropped[key] = f"It is tied to {ties[str(alias)]}."
        aligned[name] = replace(model, tensors=tensors)
    if ties != wanted.ties:
        config = classes.untied(models[lead].config, models[lead].files)
        aligned[lead] = aligned[lead].with_config(config)
    if tied := [name for name in merged if views[name].ties.keys() - ties.keys()]:
        work.notes.append(
            f"Only some models tie the head to the embedding ({wording.listing(tied)}), so the output stores both."
        )
    new_head: frozenset[str] = frozenset()
    if base in merged and base and classes.own(models[base]).class_name != wanted.class_name:
        new_head = frozenset(aligned[lead].root_tensors.keys() - aligned[base].tensors.keys())
    return AlignedNames(
        aligned, [Entry(tensor=key, action="dropped", reason=why) for key, why in dropped.items()], new_head
    )


def _layout(model: Checkpoint) -> tuple[frozenset[str], str]:
    return frozenset(map(wording.without_indexes, model.root_tensors)), str(model.config.get(TIE_FLAG))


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
