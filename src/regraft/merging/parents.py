"""From the ways in which a recipe writes its models to the opened models."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.checkpoint.locations import split_stack
from regraft.engine.runner import Runner
from regraft.formats.receipt import Input
from regraft.inputs import Model, open_models
from regraft.merging.recipes.problems import RecipeProblems
from regraft.merging.recipes.recipe import Recipe
from regraft.merging.workbench import Workbench
from regraft.options import PathLike
from regraft.provenance import describe_inputs


@dataclass(frozen=True)
class ModelNames:
    """Gives each model one name: the first by which it was called."""

    findings: RecipeProblems
    folders: Sequence[str] = ()
    """Where a path is tried if it leads nowhere from here."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """The commits to which Hub ids are held."""
    _known: dict[tuple[str, ...], str] = field(default_factory=dict)

    def resolve(self, argument: PathLike) -> str:
        parts = [self._found(part) for part in split_stack(argument)]
        places = tuple(os.path.realpath(os.path.expanduser(part)) for part in parts)  # noqa: PTH111
        return self._known.setdefault(places, "+".join(parts))

    def _found(self, part: str) -> str:
        for path in (part, part.rpartition("@")[0]):
            for place in (path, *(os.path.join(folder, path) for folder in self.folders)):  # noqa: PTH118
                if path and os.path.exists(os.path.expanduser(place)):  # noqa: PTH110, PTH111
                    if path != part and (Path(place) / "snapshots").is_dir():
                        continue
                    if path != part:
                        self.findings.warn(f"{path} is a local folder, so the revision in {part} has no effect.")
                    return place
        if part in self.revisions:
            repo, colon, inside = part.partition(":")
            return f"{repo.partition('@')[0]}@{self.revisions[part]}{colon}{inside}"
        return part


@dataclass(frozen=True)
class Parents:
    models: Mapping[str, Model]
    merged: tuple[str, ...]
    """Those that give weights. Any other gives only files or tokens."""
    base: str | None
    files_from: str | None

    @classmethod
    def open(
        cls, recipe: Recipe, files_from: str | None, summary: str, *, any_base: bool, dtype: str | None
    ) -> "Parents":
        names = list(dict.fromkeys([*recipe.models, *filter(None, [files_from])]))
        in_fp32 = (recipe.dtype or dtype or recipe.out_dtype) == "float32"
        models = dict(zip(names, open_models(summary, *names, any_base=any_base, in_fp32=in_fp32), strict=True))
        for name, class_name in recipe.architectures.items():
            base = models[name].base
            models[name] = replace(models[name], base=base.with_config(base.config | {"architectures": [class_name]}))
        return cls(models, tuple(recipe.merged), recipe.base or recipe.slices[0].base, files_from)

    @property
    def sources(self) -> list[Source]:
        return [source for model in self.models.values() for source in model.sources]

    def checkpoints(self, bench: Workbench) -> dict[str, Checkpoint]:
        return {
            name: model.checkpoint(bench.runner, bench.classes) if model.adapters else model.base
            for name, model in self.models.items()
        }

    def describe(self, runner: Runner) -> Iterator[Input]:
        for name, model in self.models.items():
            role = "base" if name == self.base else "model" if name in self.merged else "files"
            yield from describe_inputs(runner, role, replace(model.base, sources=model.sources))
