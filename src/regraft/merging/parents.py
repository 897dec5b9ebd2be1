"""From the ways in which a recipe writes its models to the opened models."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.locations import split_stack
from regraft.inputs import Model, open_adapter, open_models
from regraft.merging.merged import unrounded
from regraft.merging.recipes.recipe import Recipe
from regraft.options import SELF, PathLike
from regraft.workspace import Workspace


@dataclass(frozen=True)
class ModelNames:
    """It gives each model one name: the first by which it was called."""

    warnings: list[str]
    folders: Sequence[str] = ()
    """A path that leads nowhere from here is tried in these."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """Hub ids are held to these commits."""
    typed: dict[str, str] = field(default_factory=dict)
    """It has each name as the user wrote it."""
    stages: set[str] = field(default_factory=set)
    """These names stand for stages, even where there is such a folder."""
    _known: dict[tuple[str, ...], str] = field(default_factory=dict)

    def resolve(self, argument: PathLike) -> str:
        parts = [self._resolve_part(part) for part in split_stack(argument)]
        places = tuple(part if part in self.stages else os.path.realpath(os.path.expanduser(part)) for part in parts)  # noqa: PTH111
        name = self._known.setdefault(places, "+".join(parts))
        self.typed.setdefault(name, os.fspath(argument))
        return name

    def existing(self, path: str) -> str | None:
        """Find a file or a folder that the recipe names."""
        places = (path, *(os.path.join(folder, path) for folder in self.folders)) if path else ()  # noqa: PTH118
        return next((place for place in places if os.path.exists(os.path.expanduser(place))), None)  # noqa: PTH110, PTH111

    def text(self, given: str) -> str:
        """Return a `text` entry as `self`, or as a path from the working folder."""
        return given if given == SELF else self.existing(given) or given

    def _resolve_part(self, part: str) -> str:
        if part in self.stages:
            return part
        if place := self.existing(part):
            return place
        path = part.rpartition("@")[0]
        if (place := self.existing(path)) and not (Path(place) / "snapshots").is_dir():
            self.warnings.append(f"{path} is a local folder, so the revision in {part} has no effect.")
            return place
        if part in self.revisions:
            repo, colon, inside = part.partition(":")
            return f"{repo.partition('@')[0]}@{self.revisions[part]}{colon}{inside}"
        return part


@dataclass(frozen=True)
class Parents:
    models: Mapping[str, Model]
    merged: tuple[str, ...]
    """These give weights. Any other gives only files or tokens."""
    base: str | None
    files_from: str | None
    if_written: Mapping[str, Checkpoint]
    """It has each stage that is not rounded, in the dtypes in which it would have been written."""

    def add_to(self, work: Workspace) -> None:
        """Make them the command's inputs."""
        for name, model in self.models.items():
            role = "base" if name == self.base else "model" if name in self.merged else "files"
            work.add_model(role, model, fingerprinted=False, is_accounted=name in self.merged)


@dataclass(frozen=True)
class MergedStage:
    checkpoint: Checkpoint
    is_rounded: bool
    """A stage is rounded only if its recipe gives a dtype."""


def open_parents(
    work: Workspace,
    recipe: Recipe,
    stages: Mapping[str, MergedStage],
    *,
    files_from: str | None,
    dtype: str | None,
    summary: str,
) -> Parents:
    names = list(dict.fromkeys([*recipe.models, *filter(None, [files_from])]))
    in_fp32 = (recipe.dtype or dtype or recipe.out_dtype) == "float32"
    stored = [name for name in names if split_stack(name)[0] not in stages]
    opened = iter(open_models(summary, *stored, any_base=work.any_base, in_fp32=in_fp32, work=work))
    models, if_written = {}, {}
    for name in names:
        first, *adapters = split_stack(name)
        if (stage := stages.get(first)) is None:
            models[name] = next(opened)
            continue
        base = stage.checkpoint
        if not stage.is_rounded:
            if_written[name] = base
            base = replace(base, tensors={key: unrounded(value) for key, value in base.tensors.items()})
        models[name] = Model(name, base, tuple(map(open_adapter, adapters)), work.any_base, is_merge=True)
    for name, class_name in recipe.architectures.items():
        base = models[name].base
        models[name] = replace(models[name], base=base.with_config(base.config | {"architectures": [class_name]}))
    return Parents(models, tuple(recipe.merged), recipe.base or recipe.slices[0].base, files_from, if_written)
