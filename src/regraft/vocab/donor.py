"""Opening a donor: its tokenizer, and of its weights only the files that hold the embedding and the head."""

import os
from contextlib import suppress
from pathlib import Path

from regraft.engine.options import PathLike
from regraft.errors import RegraftError
from regraft.sources.locations import locate, split_stack
from regraft.sources.opening import Model, open_model
from regraft.sources.token_tables import may_be_main_table
from regraft.store import folders, sidefiles
from regraft.store.checkpoint import Checkpoint, Location, Source
from regraft.store.headers import WeightsFile

_INDEX = "model.safetensors.index.json"
_TOKENIZER = "tokenizer.json"
_SIDE_FILES = (
    *(sidefiles.CONFIG, sidefiles.GENERATION_CONFIG),
    *(*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE, *sidefiles.CODE),
)


def open_donor(argument: PathLike, *, wants_weights: bool) -> Model:
    """Without `wants_weights` none are downloaded, and any that are there and readable serve only for their shapes."""
    label = os.fspath(argument)
    if len(split_stack(argument)) > 1:
        return open_model(argument)
    location = _locate(argument, wants_weights)
    files, names = _contents(location)
    weights: dict[str, WeightsFile] = {}
    try:
        weights = _weights(location, names)
    except RegraftError:
        if wants_weights:
            raise
    tensors = {name: value for content in weights.values() for name, value in content.tensors.items()}
    return Model(label, Checkpoint(label, tensors, files, (Source(location, weights, files),)), (), any_base=False)


def _contents(location: Location) -> tuple[dict[str, Path], list[str]]:
    """The side files that bear on a tokenizer, and the names among which weights may be."""
    path, folder = location.path, location.folder
    names = sidefiles.list_folder(folder) if path.is_dir() else [file.name for file in folder.iterdir()]
    files = {
        name: folder / name for name in names if sidefiles.matches(name, _SIDE_FILES) and (folder / name).is_file()
    }
    if path.is_dir():
        return files, names
    if sidefiles.matches(path.name, sidefiles.WEIGHTS):
        return files, [path.name]
    if sidefiles.matches(path.name, (sidefiles.CONFIG, *sidefiles.TOKENIZER)):
        return files, []
    if path.suffix != ".json":
        raise RegraftError(f"{location.label} is neither a model nor a tokenizer. A list of tokens needs --add-tokens.")
    return {_TOKENIZER: path}, []


def _weights(location: Location, names: list[str]) -> dict[str, WeightsFile]:
    folder, label = location.folder, location.label
    if not any(
        sidefiles.matches(name, ("*.safetensors", "*.safetensors.index.json", "pytorch_model*")) for name in names
    ):
        return {}
    entry = folders.choose_entry(names, label)
    if entry.startswith("adapter_"):
        return {}
    shards = _needed_shards(folder / entry, label) if entry.endswith(folders.INDEX_SUFFIX) else [entry]
    return {shard: folders.read_weights(folder / shard, f"{shard} in {label}") for shard in shards}


def _needed_shards(index: Path, label: str) -> list[str]:
    places = folders.read_index(index, label)
    return sorted({shard for name, shard in places.items() if may_be_main_table(name)} or set(places.values()))


def _locate(argument: PathLike, wants_weights: bool) -> Location:
    """From the Hub, a donor of many shards costs one or two of them."""
    label = os.fspath(argument)
    if not isinstance(argument, str) or ":" in label or os.path.exists(os.path.expanduser(label)):  # noqa: PTH110, PTH111
        return locate(argument)
    for name in (_TOKENIZER, sidefiles.TOKENIZER_CONFIG, sidefiles.CONFIG):
        with suppress(RegraftError):
            found = locate(f"{label}:{name}")  # Any one file comes with all the side files.
            break
    else:
        return locate(label)
    if wants_weights:
        _fetch_weights(label, found)
    return Location(label, found.folder, label.partition("@")[0], found.revision)


def _fetch_weights(label: str, found: Location) -> None:
    from huggingface_hub import hf_hub_download

    repo = label.partition("@")[0]
    try:
        index = Path(hf_hub_download(repo, _INDEX, revision=found.revision))
    except Exception:  # It has one file of weights, or none. Whatever else went wrong will go wrong again below.
        try:
            locate(label)
        except RegraftError as error:
            if "holds no weights" not in error.summary:
                raise
    else:
        for shard in _needed_shards(index, label):
            locate(f"{repo}@{found.revision}:{shard}")
