"""Folders and files on this machine, the Hub's cache among them."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Location
from regraft.errors import RegraftError
from regraft.options import PathLike

_CACHE_PREFIX = "models--"

Weights = Literal["all", "headers", "none"] | Callable[[str], bool]
"""How much of a model's weights to download. A function picks the tensors whose files are needed."""


@dataclass(frozen=True)
class Wanted:
    """Which of a folder's files an argument stands for."""

    what: str
    entries: tuple[str, ...] = ()
    """Patterns for the one file that holds it, likeliest first."""
    beside: tuple[str, ...] = ()
    """Patterns for the files that go with it."""

    def among(self, names: Collection[str], label: str, named: str | None = None) -> list[str]:
        """The entry first, which is `named` if the argument is a file."""
        chosen = [named] if named else [self._entry(names, label)] if self.entries else []
        chosen += [name for name in sorted(names) if sidefiles.matches(name, self.beside) and name not in chosen]
        if not chosen:
            raise RegraftError(f"{label} holds no {self.what}.")
        return chosen

    def _entry(self, names: Collection[str], label: str) -> str:
        for pattern in self.entries:
            matching = sorted(name for name in names if sidefiles.matches(name, (pattern,)))
            if len(matching) > 1:
                raise RegraftError(
                    f"{label} has several files ({wording.listing(matching)}). Name the {self.what} file."
                )
            if matching:
                return matching[0]
        below = {name.rpartition("/")[0] for name in names if sidefiles.matches(Path(name).name, self.entries)}
        hint = f" These sub-folders do: {wording.listing(sorted(below, key=wording.natural_order))}." if below else ""
        raise RegraftError(f"{label} holds no {self.what} file.{hint}")


def split_stack(argument: PathLike) -> list[str]:
    """`BASE+ADAPTER+...` as its parts. A plus sign in the name of an existing path does not split it."""
    pieces = os.fspath(argument).split("+")
    parts = []
    while pieces:
        length = next((n for n in range(len(pieces), 1, -1) if exists("+".join(pieces[:n]))), 1)
        parts.append("+".join(pieces[:length]))
        del pieces[:length]
    if not all(parts):
        raise RegraftError(f"{os.fspath(argument)!r} names no model. Give a folder, a weights file or a Hub id.")
    return parts


def cached(name: str, revision: str | None, kind: str = "model") -> Location | None:
    """A model that is on this machine already, as a folder or in the Hub's cache."""
    if not name or exists(name):
        return local(name) if name else None
    snapshot = snapshot_in(cache_folder(name, kind), revision)
    return Location(name, snapshot, name, snapshot.name) if snapshot else None


def cache_folder(repo: str, kind: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"{kind}s--{repo.replace('/', '--')}"


def snapshot_in(folder: Path, revision: str | None) -> Path | None:
    """A revision's folder in one model's part of the Hub cache."""
    reference = folder / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshots = list((folder / "snapshots").glob("*"))
    if commit is None:
        # With other references but none for main, what is there is some other revision.
        return snapshots[0] if len(snapshots) == 1 and not any(folder.glob("refs/*")) else None
    return next((snapshot for snapshot in snapshots if snapshot.name == commit), None)


def exists(label: str) -> bool:
    return os.path.exists(os.path.expanduser(label))  # noqa: PTH110, PTH111 - pathlib raises on some mistyped names.


def local(label: str) -> Location:
    path = Path(label).expanduser().absolute()
    if (path / "snapshots").is_dir() and not (path / sidefiles.CONFIG).exists():
        if (snapshot := snapshot_in(path, None)) is None:
            revisions = wording.listing(sorted(child.name for child in (path / "snapshots").iterdir())) or "none"
            raise RegraftError(f"{label} has no main revision. Name one of the folders in its snapshots: {revisions}.")
        path = snapshot
    cache_name = path.parent.parent.name
    if path.parent.name == "snapshots" and cache_name.startswith(_CACHE_PREFIX):
        return Location(label, path, cache_name.removeprefix(_CACHE_PREFIX).replace("--", "/"), path.name)
    return Location(label, path)
