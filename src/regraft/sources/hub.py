"""Downloading a model from the Hugging Face Hub: one set of weights and its side files."""

from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors

from regraft.errors import RegraftError
from regraft.sources.locations import cached
from regraft.sources.sidecar import EXTRA_TENSORS, PATCH
from regraft.store import folders, sidefiles


def fetch(label: str, repo: str, revision: str | None, inside: str, *, prefer_adapter: bool) -> Path:
    """The snapshot's folder, with what is needed of `inside` in it. Without a connection, the cached one."""
    if inside:
        folders.require_inside(inside, label)
    try:
        info = hub.model_info(repo, revision=revision)
        names = [sibling.rfilename for sibling in info.siblings or []]
        return _download(label, repo, info.sha or revision, names, inside, prefer_adapter=prefer_adapter)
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
        if (location := cached(repo, revision)) and (location.path / inside).exists():
            return location.path
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise RegraftError(f"{label} is not a local path, and could not be fetched from the Hub: {cause}") from error


def _download(
    label: str, repo: str, commit: str | None, names: list[str], inside: str, *, prefer_adapter: bool
) -> Path:
    folder = PurePosixPath(inside).parent if inside in names else PurePosixPath(inside)
    local = [str(path.relative_to(folder)) for path in map(PurePosixPath, names) if path.is_relative_to(folder)]
    if not local:
        raise RegraftError(f"{repo} has no file or folder {inside!r} on the Hub.")

    def get(name: str) -> Path:
        return Path(hub.hf_hub_download(repo, str(folder / name), revision=commit))

    if inside in names:
        entry = PurePosixPath(inside).name
    else:
        entry = folders.choose_entry(local, label, prefer_adapter=prefer_adapter)
    if entry.endswith(".gguf"):
        raise RegraftError(f"{label} holds GGUF files, which regraft does not read. Use the safetensors release.")
    path = get(entry)
    shards = set(folders.read_index(path, label).values()) if entry.endswith(folders.INDEX_SUFFIX) else set()
    if sidefiles.MODULES in local:
        get(sidefiles.MODULES)
    shards |= {EXTRA_TENSORS, PATCH}
    for name in sorted(shards.intersection(local)) + sidefiles.choose(local, path.parent):
        get(name)
    return path.parents[len(folder.parts)]
