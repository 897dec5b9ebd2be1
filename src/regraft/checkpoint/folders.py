"""Opening a folder or a weights file as a checkpoint."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Location, Source
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import parse_json
from regraft.formats.safetensors import WeightsFile, read_safetensors
from regraft.tensors.value import File, Stored

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
INDEX_SUFFIX = ".index.json"
_MODEL_ENTRIES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_ADAPTER_ENTRIES = (ADAPTER_WEIGHTS, "adapter_model.bin")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# What torch.compile, FSDP and activation checkpointing insert into a name.
WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def open_checkpoint(location: Location, *, prefer_adapter: bool = False) -> Checkpoint:
    """Read and check every header. No tensor data is read."""
    path, label = location.path, location.label
    if path.is_dir():
        folder, names = path, [*sidefiles.list_folder(path), *location.headers]
        entry = choose_entry(names, label, prefer_adapter=prefer_adapter)
    else:
        folder, entry = path.parent, path.name
        names = _files_beside(location)
    prefix = label if path.is_dir() else os.path.split(label)[0]
    index = read_index(folder / entry, _typed(prefix, entry)) if entry.endswith(INDEX_SUFFIX) else {}
    shards = sorted(set(index.values())) or [entry]
    files = {name: folder / name for name in sidefiles.choose(names, folder)}

    weights, problems = {}, []
    for shard in shards:
        try:
            weights[shard] = location.headers.get(shard) or read_weights(folder / shard, _typed(prefix, shard))
        except RegraftError as error:
            problems.append(str(error))
    for name, file in files.items():
        try:
            if not file.exists():
                problems.append(f"{_typed(prefix, name)} is a link to a file that is gone. Download it again.")
            elif name in (sidefiles.CONFIG, ADAPTER_CONFIG):
                parse_json(file, _typed(prefix, name))
        except RegraftError as error:
            problems.append(str(error))
    for shard, content in weights.items():
        if absent := [name for name, place in index.items() if place == shard and name not in content.tensors]:
            problems.append(f"{content.file.label} lacks {wording.listing(absent)}, which the index places there.")
    tensors = _gather(weights, index, problems)
    refuse_if(problems, f"{label} cannot be read")
    if not tensors:
        raise RegraftError(f"{label} holds no tensors.")

    notes, warnings = [], []
    if stripped := sorted({part for value in tensors.values() for part in value.name.split(".") if part in WRAPPERS}):
        notes.append(f"Stripped {', '.join(stripped)} from the tensor names of {label}.")
    if index and (unused := [name for name in names if _is_beside(entry, name) and name not in weights]):
        warnings.append(f"Ignored {wording.listing(unused)} in {label}: the index does not name them.")
    return Checkpoint(label, tensors, files, (Source(location, weights, files),), tuple(notes), tuple(warnings))


def choose_entry(names: Collection[str], label: str, *, prefer_adapter: bool = False) -> str:
    """The weights file, or the index of shards, that stands for a folder."""
    known = _ADAPTER_ENTRIES + _MODEL_ENTRIES if prefer_adapter else _MODEL_ENTRIES + _ADAPTER_ENTRIES
    if entry := next((name for name in known if name in names), None):
        return entry
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.gguf"):
        found = [name for name in names if sidefiles.matches(name, (pattern,))]
        if shards := [name for name in found if sidefiles.matches(name, ("*-[0-9]*-of-[0-9]*.safetensors",))]:
            raise RegraftError(f"{label} has shards ({wording.listing(shards)}) but no index. Download the index too.")
        if len(found) == 1 or (found and pattern == "*.gguf"):
            return found[0]
        if found:
            raise RegraftError(f"{label} has several weights files ({wording.listing(found)}). Name the one to use.")
    below = sorted({str(PurePosixPath(name).parent) for name in names if PurePosixPath(name).name in known})
    hint = f" These sub-folders do: {wording.listing(below)}." if below else ""
    raise RegraftError(f"{label} holds no weights: neither a safetensors file nor pytorch_model.bin.{hint}")


def read_index(path: Path, label: str) -> dict[str, str]:
    """Each tensor's shard."""
    places = parse_json(path, label).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(shard, str) for shard in places.values())):
        raise RegraftError(f"{label} has no weight_map from tensor names to files. Download it again.")
    for shard in set(places.values()):
        require_inside(shard, label)
    return places


def shards_holding(places: Mapping[str, str], is_wanted: Callable[[str], bool] | None) -> list[str]:
    """The shards with a wanted tensor, or all if none has one."""
    return sorted({shard for name, shard in places.items() if is_wanted and is_wanted(name)} or set(places.values()))


def require_inside(name: str, label: str) -> None:
    """Refuse a file name, read from `label`, that leaves the folder."""
    path = PureWindowsPath(name)  # It knows both separators, and drives.
    if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
        raise RegraftError(f"{label} names {name!r}, which is not inside its folder.")


def read_weights(path: Path, label: str) -> WeightsFile:
    if not path.is_file():
        raise RegraftError(f"{label} is missing. Download it again.")
    file = File.at(path, label)
    if path.suffix not in _PICKLE_SUFFIXES:
        return read_safetensors(file)
    from regraft.formats.pickles import read_pickle

    return read_pickle(file)


def _typed(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name


def _is_beside(index: str, name: str) -> bool:
    return "/" not in name and Path(name).suffix == Path(index.removesuffix(INDEX_SUFFIX)).suffix == ".safetensors"


def _files_beside(location: Location) -> list[str]:
    """A lone weights file has side files only if a config shows that its folder is a model's."""
    folder = location.path.parent
    for index in folder.glob(f"*{INDEX_SUFFIX}"):
        shards = set(read_index(index, index.name).values())
        if location.path.name in shards and len(shards) > 1:
            raise RegraftError(f"{location.label} is one shard of {len(shards)}. Give its folder.")
    has_config = (folder / sidefiles.CONFIG).exists() or (folder / ADAPTER_CONFIG).exists()
    return sidefiles.list_folder(folder) if has_config else []


def _gather(weights: dict[str, WeightsFile], index: dict[str, str], problems: list[str]) -> dict[str, Stored]:
    found: Iterable[Stored] = (
        value
        for shard, content in weights.items()
        for name, value in content.tensors.items()
        if index.get(name, shard) == shard
    )
    tensors: dict[str, Stored] = {}
    for value in sorted(found, key=lambda value: wording.natural_order(value.name)):
        name = ".".join(part for part in value.name.split(".") if part not in WRAPPERS)
        if (other := tensors.setdefault(name, value)) is not value:
            problems.append(
                f"{name} is stored twice: as {other.name} in {other.file.label} and {value.name} in {value.file.label}."
            )
    return tensors
