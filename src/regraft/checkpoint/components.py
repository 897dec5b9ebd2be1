"""The weights in a model's folder besides its root weights: its components, and the copies that are no part of it."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from regraft.checkpoint import sidefiles
from regraft.tensors.value import Stored

INDEX_SUFFIX = ".index.json"
_READABLE = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt")
_SHARD = re.compile(r".*-\d+-of-\d+(\.\w+)+")
_TRAINING_STATE = ("optim*", "scheduler.*", "scaler.*", "rng_state*", "random_states*", "*_args.*", "*_states.pt")
# Tokenized text and a model's outputs on it are tensors too, and are the user's data.
_DATA = (*(f"{split}[-_.]*" for split in ("train", "val", "valid", "eval", "test")), "dataset*", "predictions*")
_OWN_FILES = ("regraft_*",)
# These names stand for the whole model, so a second one is the same weights in another format or precision.
_WHOLE_MODEL = ("model.*", "pytorch_model*", "consolidated*", "adapter_model.*", "openvino_*", "ggml-*")
_EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "metal", "original", "*.mlpackage")
_NAMED_AS_COPY = re.compile(
    r"best|final|last|latest|merged|epoch|step|iter|backup|copy|export|(fp|bf)\d\d", re.IGNORECASE
)
_CLOSE_IN_SIZE = 0.1


def listed_folders(folder: Path) -> set[str]:
    """The sub-folders that sentence-transformers' modules.json makes a part of the model."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        return {module["path"] for module in json.loads((folder / sidefiles.MODULES).read_bytes())} - {""}
    return set()


def is_index(name: str) -> bool:
    """A variant's index is `model.safetensors.index.fp16.json`."""
    return bool(re.search(r"\.index(\.\w+)?\.json$", name))


def is_shard(name: str) -> bool:
    return bool(_SHARD.fullmatch(name))


def is_weights(name: str) -> bool:
    file = PurePosixPath(name).name
    return sidefiles.matches(file, sidefiles.WEIGHTS) and not sidefiles.matches(file, _TRAINING_STATE + _OWN_FILES)


def candidates(names: Collection[str], root_files: Collection[str]) -> dict[str, str]:
    """As far as names show, each component's name and the file or the index of shards that holds it.

    The name is that of the file which an output holds it in.
    """
    components: dict[str, str] = {}
    for name in sorted((name for name in names if is_weights(name) and name not in root_files), key=_preference):
        path = PurePosixPath(name.removesuffix(INDEX_SUFFIX))
        is_export = any(sidefiles.matches(part, _EXPORT_FOLDERS) for part in path.parts[:-1])
        is_copy = sidefiles.matches(path.name, ("adapter_model.*",)) or sidefiles.matches(str(path), _WHOLE_MODEL)
        is_other = is_export or is_copy or sidefiles.matches(path.name, _DATA)
        if sidefiles.matches(path.name, _READABLE) and not (is_other or _SHARD.fullmatch(path.name)):
            file = re.sub(r"^pytorch_model(\.\w+)?\.bin$", r"model\1.safetensors", path.name)
            component = str(path.with_name(file))
            if all(_stem(other) != _stem(component) for other in components):
                components[component] = name
    return components


def repeats_root(tensors: Mapping[str, Stored], root: Mapping[str, Stored]) -> bool:
    """Whether these are the model again: an earlier state of it, or an export under other names."""
    shared = sum(name in root and root[name].spec.shape == value.spec.shape for name, value in tensors.items())
    size, root_size = (sum(value.spec.numel for value in side.values()) for side in (tensors, root))
    return 2 * shared > len(tensors) or abs(size - root_size) <= _CLOSE_IN_SIZE * root_size


def is_named_as_copy(file: str) -> bool:
    """Without such a name, what looks like a copy may be a second model of the same shape, such as a query encoder."""
    return bool(_NAMED_AS_COPY.search(file))


def is_whole_model(file: Path) -> bool:
    """Whether weights near an adapter are a model, such as a merge that a training script saved there."""
    with suppress(OSError, ValueError, TypeError):
        return file.name.startswith(("model", "pytorch_model")) and "model_type" in json.loads(
            (file.parent / sidefiles.CONFIG).read_bytes()
        )
    return False


def _stem(name: str) -> str:
    path = PurePosixPath(name)
    return str(path.with_name(path.name.partition(".")[0] or path.name))


def _preference(name: str) -> tuple[bool, int, bool, str]:
    """safetensors before a pickle, the plain weights before a variant such as `.fp16`, and an index before one file."""
    entry = name.removesuffix(INDEX_SUFFIX)
    return not entry.endswith(".safetensors"), PurePosixPath(entry).name.count("."), entry == name, name
