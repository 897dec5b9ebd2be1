"""Downloading from the Hugging Face Hub: one set of weights and its side files, or less where less will do."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, cast

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from regraft.checkpoint import allowlist, components, diffusion, folders, sidefiles
from regraft.checkpoint.checkpoint import Location
from regraft.checkpoint.locations import Wanted, Weights, cache_folder, cached
from regraft.errors import RegraftError
from regraft.formats.container import WeightsFile
from regraft.formats.jsonfiles import parse_json
from regraft.formats.safetensors import of_listing
from regraft.formats.sidecar import EXTRA_TENSORS, PATCH

_FEWEST_BYTES_SHOWN = 20_000_000


@dataclass(frozen=True)
class _RepoFolder:
    """A folder of a repository, at one commit."""

    repo: str
    kind: str
    commit: str
    inside: PurePosixPath
    names: list[str]

    @property
    def snapshot(self) -> Path:
        return cache_folder(self.repo, self.kind) / "snapshots" / self.commit

    def get(self, name: str) -> Path:
        file, bar = str(self.inside / name), cast(Any, _bar_if_large)
        return Path(hub.hf_hub_download(self.repo, file, repo_type=self.kind, revision=self.commit, tqdm_class=bar))

    def header(self, name: str, label: str) -> WeightsFile:
        listed = hub.parse_safetensors_file_metadata(self.repo, str(self.inside / name), revision=self.commit).tensors
        return of_listing(
            self.snapshot / self.inside / name,
            label,
            {key: (tensor.dtype, tensor.shape) for key, tensor in listed.items()},
        )


def fetch(
    label: str, repo: str, revision: str | None, inside: str, prefer_adapter: bool, wanted: Wanted | Weights
) -> Location:
    """Where `inside` is in the cache, with what is wanted of it. Without a connection, with what is there."""
    if inside:
        folders.require_inside(inside, label)
    kinds, hub_id = ("model", "dataset") if isinstance(wanted, Wanted) else ("model",), None if inside else repo
    try:
        with _refusals(label, repo, revision):
            kind, commit, names = _listing(repo, revision, kinds)
    except RegraftError:
        raise
    except Exception as error:  # Offline mode, and whatever the HTTP client of the day raises.
        for location in (cached(repo, revision, kind) for kind in kinds):
            if location and (location.path / inside).exists():
                return Location(label, location.path / inside, hub_id, location.revision)
        raise RegraftError(
            f"{label} is not a local path, and could not be fetched from the Hub: {_cause(error)}"
        ) from error

    place, named = (
        (PurePosixPath(inside).parent, PurePosixPath(inside).name) if inside in names else (PurePosixPath(inside), None)
    )
    local = [str(path.relative_to(place)) for path in map(PurePosixPath, names) if path.is_relative_to(place)]
    if not local:
        raise RegraftError(f"{repo} has no file or folder {inside!r} on the Hub.")
    folder, headers = _RepoFolder(repo, kind, commit, place, local), {}
    try:
        with _refusals(label, repo, revision):
            if isinstance(wanted, Wanted):
                for name in reversed(wanted.among(local, label, named)):
                    folder.get(name)
            else:
                headers = _download_model(label, folder, named, prefer_adapter, wanted)
    except RegraftError:
        raise
    except Exception as error:  # What is in the cache by now is only a part, and must not pass for the whole.
        raise RegraftError(f"The download of {label} broke off: {_cause(error)} Run again to continue it.") from error
    _remember(folder, revision or "main")
    return Location(label, folder.snapshot / inside, hub_id, commit, headers)


def _bar_if_large(**settings: Any) -> tqdm:
    """Nobody waits for a side file. Any other's bar shows in a terminal, and goes when the file is there."""
    is_small = (settings.get("total") or 0) < _FEWEST_BYTES_SHOWN
    return tqdm(**settings | {"disable": is_small or None, "leave": False})  # type: ignore[no-untyped-call]


def _listing(repo: str, revision: str | None, kinds: tuple[str, ...]) -> tuple[str, str, list[str]]:
    try:
        info = hub.repo_info(repo, revision=revision, repo_type=kinds[0])
    except errors.RepositoryNotFoundError as error:
        if len(kinds) == 1 or isinstance(error, errors.GatedRepoError):
            raise
        return _listing(repo, revision, kinds[1:])
    return kinds[0], str(info.sha), [sibling.rfilename for sibling in getattr(info, "siblings", None) or []]


def _download_model(
    label: str, folder: _RepoFolder, named: str | None, prefer_adapter: bool, wanted: Weights
) -> dict[str, WeightsFile]:
    """The weights come last, so that a cache which has them has the side files too."""
    names, here = folder.names, folder.snapshot / folder.inside
    needs_none = wanted == "none" or (
        callable(wanted) and not any(sidefiles.matches(file, sidefiles.WEIGHTS) for file in names)
    )
    is_pipeline = not named and folders.is_pipeline(names, prefer_adapter=prefer_adapter)
    entry = named or (
        "" if needs_none or is_pipeline else folders.choose_entry(names, label, prefer_adapter=prefer_adapter)
    )
    if sidefiles.CARD in names:  # It states the licence.
        folder.get(sidefiles.CARD)
    if entry.endswith(folders.GGUF_SUFFIX):
        for part in folders.parts_of_gguf(entry):
            folder.get(part)
        return {}
    if sidefiles.MODULES in names:
        folder.get(sidefiles.MODULES)
    parts = {} if needs_none else components.candidates(list(filter(sidefiles.is_in_model_folder, names)), [entry])
    if is_pipeline and not needs_none:
        parts = diffusion.pipeline_entries(names, parse_json(folder.get(diffusion.MODEL_INDEX), label))
    elif named:  # The other files of a repository of single files are other models.
        parts = {
            part: file for part, file in parts.items() if file.partition("/")[0] in components.listed_folders(here)
        }
    allowlist.choose(names, components.listed_folders(here) | {part.split("/")[0] for part in parts}, folder.get)
    here.mkdir(parents=True, exist_ok=True)
    shards = [entry] if entry and not needs_none else []
    if shards and components.is_index(entry):
        places = folders.read_index(folder.get(entry), label)
        shards = [
            shard for shard in folders.shards_holding(places, wanted if callable(wanted) else None) if shard in names
        ]
    for file in () if callable(wanted) else parts.values():
        places = folders.read_index(folder.get(file), label) if components.is_index(file) else {}
        shards[:0] = sorted({str(PurePosixPath(file).parent / shard) for shard in places.values()}) or [file]
    if (
        wanted == "headers"
        and folders.ADAPTER_CONFIG not in names
        and all(shard.endswith(".safetensors") for shard in shards)
    ):
        return {shard: folder.header(shard, f"{shard} in {label}") for shard in shards if not (here / shard).exists()}
    for name in [file for file in (EXTRA_TENSORS, PATCH) if file in names and shards] + shards:
        folder.get(name)
    return {}


def _remember(folder: _RepoFolder, revision: str) -> None:
    """The library notes which commit a branch or tag is only when it is asked for one by that name."""
    if revision != folder.commit:
        folders.require_inside(revision, "The revision")
        reference = cache_folder(folder.repo, folder.kind) / "refs" / revision
        with suppress(OSError):  # The cache may be read-only.
            if not reference.is_file() or reference.read_text() != folder.commit:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(folder.commit)


@contextmanager
def _refusals(label: str, repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise RegraftError(f"{label} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise RegraftError(f"{repo} has no revision {revision!r} on the Hub.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise RegraftError(
            f"{label} is neither a local path nor a model on the Hub. If it is private, run `hf auth login`."
        ) from None


def _cause(error: Exception) -> str:
    return (str(error).strip().partition("\n")[0] or type(error).__name__).rstrip(".") + "."
