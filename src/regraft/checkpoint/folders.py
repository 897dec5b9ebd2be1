"""Opening a folder or a weights file as a checkpoint."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

from regraft import wording
from regraft.checkpoint import allowlist, components, diffusion, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Location, Source
from regraft.checkpoint.components import INDEX_SUFFIX
from regraft.checkpoint.config import require_plausible_depth
from regraft.errors import DamagedFileError, RegraftError, refuse_if
from regraft.formats import banks
from regraft.formats.container import PICKLE_SUFFIXES, Container, WeightsFile
from regraft.formats.jsonfiles import parse_json
from regraft.formats.receipt import Entry
from regraft.formats.safetensors import Safetensors
from regraft.formats.sidecar import SIDECAR
from regraft.tensors.names import WRAPPERS, in_component, without_wrappers
from regraft.tensors.value import File, Stored

GGUF_SUFFIX = ".gguf"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_MODEL_ENTRIES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
DIFFUSERS_ADAPTER = "pytorch_lora_weights.safetensors"
_GGUF_PART = re.compile(r"(?P<stem>.+)-[0-9]{5}-of-(?P<count>[0-9]{5})\.gguf")
_IMATRIX = re.compile(r"imatrix[^-]*\.gguf$")
_ADAPTER_ENTRIES = (ADAPTER_WEIGHTS, "adapter_model.bin", DIFFUSERS_ADAPTER, "pytorch_lora_weights.bin")


def open_checkpoint(location: Location, *, prefer_adapter: bool = False) -> Checkpoint:
    """Read and check every header. No tensor data is read."""
    path, label = location.path, location.label
    if path.is_dir():
        names = [*sidefiles.list_folder(path), *location.headers]
        if is_pipeline(names, prefer_adapter=prefer_adapter):
            return _open_pipeline(location, names)
        entry = choose_entry(names, label, prefer_adapter=prefer_adapter)
    else:
        names, entry = _files_beside(location), path.name

    if entry.endswith(GGUF_SUFFIX):  # It holds its own config and tokenizer.
        names = list(filter(allowlist.is_licence, names))

    folder = _FolderReader(location)
    weights, tensors = folder.read(entry)
    root_files, parts, lookalikes = {entry, *weights}, {}, []
    listed = components.listed_folders(location.folder)
    candidates, place = components.candidates(names, root_files), location.folder.joinpath
    named = allowlist.named_by(allowlist.choose(names, listed, place), place) if candidates else set()
    for component, file in candidates.items():
        is_listed = file.partition("/")[0] in listed
        if is_listed or (path.is_dir() and tensors):
            content, inside = folder.read(file, may_be_other_data=not is_listed)
            if entry in _ADAPTER_ENTRIES:
                is_copy = components.is_whole_model(location.folder / file) or not inside.keys().isdisjoint(tensors)
            else:
                is_copy = components.repeats_root(inside, tensors)
            is_named = file in named or (file.rpartition("/")[0] in named and not components.is_named_as_copy(file))
            if inside and (is_listed or is_named or not is_copy):
                parts[component] = file, content, inside
            elif inside and entry not in _ADAPTER_ENTRIES and not components.is_named_as_copy(file):
                lookalikes.append(file)
    in_components = {file: component for component, (_, content, _) in parts.items() for file in content}
    used = root_files | in_components.keys() | {file for file, _, _ in parts.values()}
    others = [name for name in names if components.is_weights(name) and name not in used]
    files = folder.side_files(names, listed | _folders_of(in_components))
    refuse_if(folder.problems, f"{label} cannot be read")
    if not tensors:
        raise RegraftError(f"{label} holds no tensors.")

    left_out = folder.account_for([name for name in others if path.is_dir() and name not in files], tensors)
    for component, (_, content, inside) in parts.items():
        weights |= content
        tensors |= {in_component(component, name): value for name, value in inside.items()}
    notes, warnings = [], []
    if stripped := sorted({part for value in tensors.values() for part in value.name.split(".") if part in WRAPPERS}):
        notes.append(f"Stripped {', '.join(stripped)} from the tensor names of {label}.")
    if entry.endswith(INDEX_SUFFIX) and (unused := [name for name in others if _is_beside(entry, name)]):
        warnings.append(f"Ignored {wording.listing(unused)} in {label}: the index does not name them.")
    if lookalikes:
        warnings.append(
            f"Left out {wording.listing(lookalikes)} of {label} as another copy of the model, by its tensors or its "
            "size. None of the model's own files names it."
        )
    if unreadable := [name for name in folder.other_data if name not in files]:
        warnings.append(f"Left out {wording.listing(unreadable)} of {label}, which regraft cannot read as weights.")
    source = Source(location, weights, files, components=in_components, left_out=left_out)
    checkpoint = Checkpoint(label, tensors, files, (source,), tuple(notes), tuple(warnings))
    require_plausible_depth(checkpoint.config, len(tensors), label)
    _ = checkpoint.chat_templates  # A malformed one is refused now, and not by whichever step first reads it.
    return checkpoint


def is_pipeline(names: Collection[str], *, prefer_adapter: bool = False) -> bool:
    """A trainer may have saved its adapter in the pipeline's folder."""
    return diffusion.MODEL_INDEX in names and not (prefer_adapter and any(name in names for name in _ADAPTER_ENTRIES))


def _open_pipeline(location: Location, names: list[str]) -> Checkpoint:
    """A diffusers pipeline has only components. Weights at its root are the same model as a single file."""
    folder, label = _FolderReader(location), location.label
    listed = parse_json(location.folder / diffusion.MODEL_INDEX, f"{diffusion.MODEL_INDEX} in {label}")
    entries = diffusion.pipeline_entries(names, listed)
    weights: dict[str, WeightsFile] = {}
    tensors: dict[str, Stored] = {}
    in_components: dict[str, str] = {}
    for component, entry in entries.items():
        content, inside = folder.read(entry)
        weights |= content
        in_components |= dict.fromkeys(content, component)
        tensors |= {in_component(component, name): value for name, value in inside.items()}
    for part in sorted(listed.keys() - _folders_of(entries)):
        if f"{part}/{sidefiles.CONFIG}" in names:
            folder.problems.append(f"{part} has a config and no weights, or shards and no index. Download it again.")
    # No loader reads a config at a pipeline's root.
    files = folder.side_files([name for name in names if name != sidefiles.CONFIG], _folders_of(entries))
    refuse_if(folder.problems, f"{label} cannot be read")
    if not tensors:
        raise RegraftError(f"{label} is a diffusers pipeline, and none of its components has weights.")
    others = [name for name in names if components.is_weights(name) and name not in weights]
    left_out = folder.account_for(others, {value.name: value for value in tensors.values()})
    return Checkpoint(
        label, tensors, files, (Source(location, weights, files, components=in_components, left_out=left_out),)
    )


@dataclass(frozen=True)
class _FolderReader:
    """Gathers all that is wrong with a folder's files, so that one message lists it."""

    location: Location
    problems: list[str] = field(default_factory=list)
    other_data: list[str] = field(default_factory=list)
    """Pickles that hold something other than tensors."""

    def read(self, entry: str, *, may_be_other_data: bool = False) -> tuple[dict[str, WeightsFile], dict[str, Stored]]:
        """The files and the tensors of one set of weights."""
        index = {}
        if components.is_index(entry):
            places = read_index(self.location.folder / entry, self._typed(entry))
            index = {name: str(PurePosixPath(entry).parent / shard) for name, shard in places.items()}
        weights = {}
        for shard in sorted(set(index.values())) or parts_of_gguf(entry):
            try:
                weights[shard] = self._read(shard)
            except RegraftError as error:
                if may_be_other_data and shard.endswith(PICKLE_SUFFIXES):
                    self.other_data.append(shard)
                    return {}, {}
                self.problems.append(str(error))
        for shard, content in weights.items():
            if absent := [name for name, place in index.items() if place == shard and name not in content.tensors]:
                self.problems.append(
                    f"{content.file.label} lacks {wording.listing(absent)}, which the index places there."
                )
        return weights, _gather(weights, index, self.problems)

    def side_files(self, names: Collection[str], parts: Collection[str]) -> dict[str, Path]:
        place = self.location.folder.joinpath
        files = {name: place(name) for name in allowlist.choose(names, parts, place, self.other_data)}
        for name, file in files.items():
            try:
                if name in (sidefiles.CONFIG, ADAPTER_CONFIG) and file.exists():
                    parse_json(file, self._typed(name))
                else:
                    sidefiles.require_whole(file, self._typed(name))
            except RegraftError as error:
                self.problems.append(str(error))
        return files

    def account_for(self, others: list[str], root: Mapping[str, Stored]) -> tuple[Entry, ...]:
        """Each file, and those of its tensors that the root's do not stand for, where its header is quick to read."""
        entries, reason = [], "Its file is another copy of the model, or cannot be read as weights."
        for file in (file for file in others if not components.is_index(file)):
            names: list[str] = []
            with suppress(RegraftError):
                names += self._read(file).tensors if file.endswith(".safetensors") else ()
            entries.append(
                Entry(
                    tensor=file,
                    action="dropped",
                    reason=reason,
                    sources=[name for name in names if name not in root] or None,
                )
            )
        return tuple(entries)

    def _read(self, file: str) -> WeightsFile:
        return self.location.headers.get(file) or read_weights(self.location.folder / file, self._typed(file))

    def _typed(self, name: str) -> str:
        """A file's path as the user would type it."""
        label = self.location.label
        folder = label if self.location.path.is_dir() else os.path.split(label)[0]
        return f"{folder.rstrip('/')}/{name}" if folder else name


def choose_entry(names: Collection[str], label: str, *, prefer_adapter: bool = False) -> str:
    """The weights file, or the index of shards, that stands for a folder."""
    known = _ADAPTER_ENTRIES + _MODEL_ENTRIES if prefer_adapter else _MODEL_ENTRIES + _ADAPTER_ENTRIES
    if entry := next((name for name in known if name in names), None):
        return entry
    if entry := diffusion.best_variant([name for name in names if name.startswith(diffusion.COMPONENT_WEIGHTS)]):
        return entry
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.gguf"):
        candidates = [name for name in names if sidefiles.matches(name, (pattern,)) and components.is_weights(name)]
        if shards := [name for name in candidates if sidefiles.matches(name, ("*-[0-9]*-of-[0-9]*.safetensors",))]:
            raise RegraftError(f"{label} has shards ({wording.listing(shards)}) but no index. Download the index too.")
        if pattern == "*.gguf":  # A model's towers and its importance matrix are in files of their own.
            models = [name for name in candidates if "mmproj" not in name and not _IMATRIX.search(name)]
            candidates = sorted({parts_of_gguf(name)[0] for name in models or candidates})
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            raise RegraftError(
                f"{label} has several weights files ({wording.listing(candidates)}). Name the one to use."
            )
    below = sorted({str(PurePosixPath(name).parent) for name in names if PurePosixPath(name).name in known})
    hint = f" These sub-folders do: {wording.listing(below)}." if below else ""
    raise RegraftError(f"{label} holds no weights: neither a safetensors file nor pytorch_model.bin.{hint}")


def parts_of_gguf(name: str) -> list[str]:
    """All the files of a split GGUF, from the name of any one. Any other file stands alone."""
    if (part := _GGUF_PART.fullmatch(name)) is None or not int(part["count"]):
        return [name]
    return [f"{part['stem']}-{number:05}-of-{part['count']}.gguf" for number in range(1, int(part["count"]) + 1)]


def read_index(path: Path, label: str) -> dict[str, str]:
    """Each tensor's shard."""
    places = parse_json(path, label).get("weight_map")
    if not (isinstance(places, dict) and places and all(isinstance(shard, str) for shard in places.values())):
        raise DamagedFileError(f"{label} has no weight_map from tensor names to files.")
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
        raise DamagedFileError(f"{label} is missing.")
    return container_for(path.name).read(File.at(path, label))


def container_for(name: str) -> Container:
    if name == banks.VECTORS:
        return banks.Vectors()
    if name.endswith(GGUF_SUFFIX):
        from regraft.formats.gguf.file import Gguf

        return Gguf()
    if not name.endswith(PICKLE_SUFFIXES):
        return Safetensors()
    from regraft.formats.pickles import Pickle

    return Pickle()


def _folders_of(files: Iterable[str]) -> set[str]:
    return {file.partition("/")[0] for file in files if "/" in file}


def _is_beside(index: str, name: str) -> bool:
    return "/" not in name and Path(name).suffix == Path(index.removesuffix(INDEX_SUFFIX)).suffix == ".safetensors"


def _files_beside(location: Location) -> list[str]:
    """A lone weights file has side files only if a config shows that its folder is a model's."""
    folder = location.path.parent
    for index in (file for file in folder.glob("*.index*.json") if components.is_index(file.name)):
        shards = set(read_index(index, index.name).values())
        if location.path.name in shards and len(shards) > 1:
            raise RegraftError(f"{location.label} is one shard of {len(shards)}. Give its folder.")
    has_config = any((folder / name).exists() for name in (sidefiles.CONFIG, ADAPTER_CONFIG, SIDECAR))
    return sidefiles.list_folder(folder) if has_config else []


def _gather(weights: dict[str, WeightsFile], index: dict[str, str], problems: list[str]) -> dict[str, Stored]:
    placed: Iterable[Stored] = (
        value
        for shard, content in weights.items()
        for name, value in content.tensors.items()
        if index.get(name, shard) == shard
    )
    tensors: dict[str, Stored] = {}
    for value in sorted(placed, key=lambda value: wording.natural_order(value.name)):
        name = without_wrappers(value.name)
        if (other := tensors.setdefault(name, value)) is not value:
            problems.append(
                f"{name} is stored twice: as {other.name} in {other.file.label} and {value.name} in {value.file.label}."
            )
    return tensors
