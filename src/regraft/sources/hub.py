"""Downloading a model from the Hugging Face Hub: one set of weights and its side files."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from regraft.errors import RegraftError
from regraft.sources.locations import cached
from regraft.sources.sidecar import EXTRA_TENSORS, PATCH
from regraft.store import folders, sidefiles
from regraft.store.datafiles import Wanted


def fetch(
    label: str, repo: str, revision: str | None, inside: str, *, prefer_adapter: bool, wanted: Wanted | None = None
) -> Path:
    """The snapshot's folder, with what is needed of `inside` in it. Without a connection, the cached one."""
    if inside:
        folders.require_inside(inside, label)
    try:
        names, download = _repository(repo, revision, may_be_dataset=wanted is not None)
        folder = PurePosixPath(inside).parent if inside in names else PurePosixPath(inside)
        local = [str(path.relative_to(folder)) for path in map(PurePosixPath, names) if path.is_relative_to(folder)]
        if not local:
            raise RegraftError(f"{repo} has no file or folder {inside!r} on the Hub.")

        def get(name: str) -> Path:
            return Path(download(str(folder / name)))

        named = PurePosixPath(inside).name if inside in names else None
        if wanted:
            paths = list(map(get, wanted.among(local, label, named)))
            return paths[0].parents[len(folder.parts)]
        entry = named or folders.choose_entry(local, label, prefer_adapter=prefer_adapter)
        return _download_model(label, entry, local, get).parents[len(folder.parts)]
    except RegraftError:
        raise
    except errors.GatedRepoError:
        raise RegraftError(f"{label} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise RegraftError(f"{repo} has no revision {revision!r} on the Hub.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise RegraftError(
            f"{label} is neither a local path nor a model on the Hub. If it is private, run `hf auth login`."
        ) from None
    except Exception as error:  # Offline mode, and whatever the HTTP client of the day raises.
        for kind in ("model", "dataset") if wanted else ("model",):
            if (location := cached(repo, revision, kind)) and (location.path / inside).exists():
                return location.path
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise RegraftError(f"{label} is not a local path, and could not be fetched from the Hub: {cause}") from error


def _repository(repo: str, revision: str | None, *, may_be_dataset: bool) -> tuple[list[str], Callable[[str], Any]]:
    """The names of its files, and a function that downloads one."""

    def contents(info: Any, **kind: Any) -> tuple[list[str], Callable[[str], Any]]:
        names = [sibling.rfilename for sibling in info.siblings or []]
        return names, partial(hub.hf_hub_download, repo, revision=info.sha or revision, **kind)

    try:
        return contents(hub.model_info(repo, revision=revision))
    except errors.RepositoryNotFoundError:
        if may_be_dataset:
            with suppress(errors.RepositoryNotFoundError):
                return contents(hub.dataset_info(repo, revision=revision), repo_type="dataset")
        raise


def _download_model(label: str, entry: str, local: list[str], get: Callable[[str], Path]) -> Path:
    if entry.endswith(".gguf"):
        raise RegraftError(f"{label} holds GGUF files, which regraft does not read. Use the safetensors release.")
    path = get(entry)
    shards = set(folders.read_index(path, label).values()) if entry.endswith(folders.INDEX_SUFFIX) else set()
    if sidefiles.MODULES in local:
        get(sidefiles.MODULES)
    shards |= {EXTRA_TENSORS, PATCH}
    for name in sorted(shards.intersection(local)) + sidefiles.choose(local, path.parent):
        get(name)
    return path
