"""A merge that is repeated from its receipt must have the same inputs."""

from pathlib import Path

from regraft.checkpoint import allowlist
from regraft.engine.digests import digest_of
from regraft.formats.receipt import Input, Receipt


def changed_files(receipt: Receipt, before: Input, now: Input, folder: Path) -> list[str]:
    """Name the files in which an input is no longer the one that the receipt lists."""
    changed = set() if receipt.omits_components else now.files.keys() - before.files.keys()
    for name, recorded in before.files.items():
        if name in now.files:
            is_same = recorded.matches(digest_of(folder / name) if recorded.tensors is None else now.files[name])
        else:  # A file that no loader reads has no bearing on the merge.
            is_same = recorded.tensors is None and not (allowlist.is_loaded(name) or name.endswith(".py"))
        if not is_same:
            changed.add(name)
    return sorted(changed)
