"""From the ways in which a recipe writes its models and texts to where they are."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from regraft.checkpoint.locations import split_stack
from regraft.errors import RegraftError
from regraft.merging.recipes.request import MergeRequest
from regraft.options import SELF, PathLike
from regraft.workspace import Workspace


@dataclass(frozen=True)
class ModelNames:
    """It gives each model one name: the first by which it was called."""

    work: Workspace
    request: MergeRequest
    typed: dict[str, str] = field(default_factory=dict)
    """It has each name as the user wrote it."""
    stages: set[str] = field(default_factory=set)
    """These names stand for stages, even where there is such a folder."""
    _known: dict[tuple[str, ...], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for text in self.request.texts:  # Even one that is never read has its path in the recipe.
            self.work.add_path(self.text(text))

    def resolve(self, argument: PathLike) -> str:
        parts = [self._resolve_part(part) for part in split_stack(argument)]
        places = tuple(part if part in self.stages else os.path.realpath(os.path.expanduser(part)) for part in parts)  # noqa: PTH111
        name = self._known.setdefault(places, "+".join(parts))
        self.typed.setdefault(name, os.fspath(argument))
        return name

    def existing(self, path: str) -> str | None:
        """Find a file or a folder that the recipe names."""
        places = self.request.places_for(path) if path else ()
        found = next((place for place in places if os.path.exists(os.path.expanduser(place))), None)  # noqa: PTH110, PTH111
        if found:
            self.work.add_path(found, typed=path)
        return found

    def text(self, given: str) -> str:
        """Return a `text` entry as `self`, or as a path from the working folder."""
        return given if given == SELF else self.existing(given) or given

    def _resolve_part(self, part: str) -> str:
        if part in self.stages:
            self.work.add_path(part)
            return part
        if place := self.existing(part):
            return place
        path = part.rpartition("@")[0]
        if path and (place := self.existing(path)) and not (Path(place) / "snapshots").is_dir():
            self.work.warnings.append(f"{path} is a local folder, so the revision in {part} has no effect.")
            return place
        if commit := self.request.revisions.get(part):
            repo, colon, inside = part.partition(":")
            return f"{repo.partition('@')[0]}@{commit}{colon}{inside}"
        if self.request.earlier and any(one.source == part for one in self.request.earlier.inputs):
            raise RegraftError(
                f"{self.request.label} names {part}, which is no longer where it was, or is on another machine. "
                "Put it, or a link to it, in the working folder or beside the merge's folder."
            )
        self.work.add_path(part)  # An unused stage is not opened, and may name what does not exist.
        return part
