"""A checkpoint as a model class sees it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.models.architecture import Architecture
from regraft.models.classes import Classes
from regraft.models.conversions import Group
from regraft.tensors.names import InLayer, layer_of, names_tied_to
from regraft.tensors.value import Value


@dataclass(frozen=True, eq=False)
class ModelView:
    checkpoint: Checkpoint
    architecture: Architecture
    groups: list[Group]
    tensors: Mapping[str, Value]
    """By their names in memory, tied aliases included."""
    ties: Mapping[str, str]
    """The ties that hold. An alias that is stored with other values than its source stays apart, as on loading."""
    unknown: Mapping[str, Value]
    """What the class does not load, by its names on disk."""

    @cached_property
    def group_of(self) -> dict[str, Group]:
        return {name: group for group in self.groups for name in group.loaded}

    @cached_property
    def layers_on_disk(self) -> dict[str, InLayer]:
        """For each numbered layer's module, the layer that it is stored as."""
        pairs = ((layer_of(name), layer_of(next(iter(group.stored)))) for name, group in self.group_of.items())
        return {loaded.module: stored._replace(rest="") for loaded, stored in pairs if loaded and stored}

    @property
    def extra(self) -> dict[str, Value]:
        """Those of `unknown` that are worth keeping, such as a draft head."""
        return {key: value for key, value in self.unknown.items() if not self.architecture.is_stale(key)}

    @property
    def missing(self) -> list[str]:
        """The parameters that loading would fill with random values."""
        architecture = self.architecture
        return [name for name in architecture.shapes if name not in self.tensors and not architecture.may_lack(name)]

    @property
    def misshapen(self) -> list[str]:
        """The parameters whose shapes disagree with the config, which loading refuses."""
        return [name for name, value in self.tensors.items() if value.spec.shape != self.architecture.shapes[name]]

    def tied_to(self, name: str) -> list[str]:
        return names_tied_to(name, self.ties)

    def on_disk(self, parameters: Mapping[str, Value], beside: Mapping[str, Value] | None = None) -> dict[str, Value]:
        """These parameters under the checkpoint's names. A tensor that holds several needs the others from `beside`,
        and is left out without them."""
        known = {**(beside or {}), **parameters}
        groups = dict.fromkeys(self.group_of[name] for name in parameters if name in self.group_of)
        whole = (group for group in groups if known.keys() >= group.loaded.keys())
        return {key: value for group in whole for key, value in group.store(known).items()}

    def as_saved(self) -> dict[str, Value]:
        """The model's own tensors under the names, and in the shapes, that `save_pretrained` writes by default."""
        specs = {name: value.spec for name, value in self.tensors.items() if name not in self.ties}
        saved: dict[str, Value] = {}
        for group in self.architecture.saved_groups(specs):
            present = self.group_of.get(next(iter(group.loaded)))
            if present is not None and _same_layout(present, group):
                saved |= {
                    key: self.checkpoint.tensors[stored]
                    for key, stored in zip(group.stored, present.stored, strict=True)
                }
            else:
                saved |= group.store(self.tensors)
        return wording.in_natural_order(saved)


def view_of(runner: Runner, checkpoint: Checkpoint, architecture: Architecture) -> ModelView:
    groups = architecture.groups({key: value.spec for key, value in checkpoint.tensors.items()}, checkpoint.label)
    tensors = {name: value for group in groups for name, value in group.load(checkpoint.tensors).items()}
    used = {key for group in groups for key in group.stored}
    for alias, source in architecture.ties.items():
        if alias in tensors:
            tensors.setdefault(source, tensors[alias])
    for alias, source in architecture.ties.items():
        if source in tensors:
            tensors.setdefault(alias, tensors[source])
    ties = holding_ties(runner, tensors, architecture.ties.items())
    tensors |= {alias: tensors[source] for alias, source in ties.items()}
    return ModelView(
        checkpoint,
        architecture,
        groups,
        tensors={name: tensors[name] for name in architecture.shapes if name in tensors},
        ties=ties,
        unknown={key: value for key, value in checkpoint.tensors.items() if key not in used},
    )


def own_view(runner: Runner, classes: Classes, checkpoint: Checkpoint) -> ModelView:
    """The checkpoint as its own class loads it."""
    return view_of(runner, checkpoint, classes.own(checkpoint))


def holding_ties(runner: Runner, tensors: Mapping[str, Value], ties: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Those ties whose two sides hold the same values."""
    present = {alias: source for alias, source in ties if alias in tensors and source in tensors}
    unsure = [alias for alias, source in present.items() if tensors[alias] != tensors[source]]
    jobs = [Job(same_values, (tensors[alias], tensors[present[alias]]), tensors[alias].spec.nbytes) for alias in unsure]
    apart = {alias for alias, same in zip(unsure, runner.run("Comparing ties", jobs), strict=True) if not same}
    return {alias: source for alias, source in present.items() if alias not in apart}


def _same_layout(first: Group, second: Group) -> bool:
    shapes = [[spec.shape for spec in group.stored.values()] for group in (first, second)]
    return type(first) is type(second) and shapes[0] == shapes[1]


def unchecked_warning(view: ModelView) -> Iterator[str]:
    if view.architecture.networks:
        return
    if reason := view.architecture.unchecked:
        yield (
            f"transformers has no class for {view.checkpoint.label} ({reason}). "
            "regraft went by the names on disk, so loading is unchecked."
        )
    elif missing := view.missing:
        yield f"{view.checkpoint.label} lacks {wording.listing(missing, 3)}, which its class expects."
    elif misshapen := view.misshapen:
        yield f"The config of {view.checkpoint.label} disagrees with the shape of {wording.listing(misshapen, 3)}."
