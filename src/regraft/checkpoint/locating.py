"""From what the user typed to a folder or a file, which is downloaded if it is on the Hub."""

import os
import re
from pathlib import Path, PureWindowsPath

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Location
from regraft.checkpoint.locations import Wanted, Weights, exists, local
from regraft.errors import RegraftError
from regraft.options import PathLike

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[^:]+))?(?::(?P<path>.+))?")


def locate(argument: PathLike, *, prefer_adapter: bool = False, wanted: Wanted | Weights = "all") -> Location:
    """An existing local path wins, and never touches the network. `wanted` says what to download."""
    label = os.fspath(argument)
    if exists(label):
        return local(label)
    hub_id = _HUB_ID.fullmatch(label) if isinstance(argument, str) and not _is_windows_path(label) else None
    if hub_id is None or sidefiles.matches(Path(hub_id["repo"]).name, sidefiles.WEIGHTS):
        raise RegraftError(f"{label} does not exist.")
    from regraft.checkpoint import hub

    repo, revision, inside = hub_id["repo"], hub_id["revision"], (hub_id["path"] or "").strip("/")
    return hub.fetch(label, repo, revision, inside, prefer_adapter, wanted)


def _is_windows_path(label: str) -> bool:
    """`C:` is a drive, and not a repository with a path after it."""
    return bool(PureWindowsPath(label).drive) or "\\" in label
