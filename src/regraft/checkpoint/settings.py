"""The settings that decide a model's outputs, besides its config, tokenizer, processors and generation config.

They are a sentence-transformers model's modules, pooling, prompts and length, a decision model's config, fitted
temperatures, the files of any component, and fitted parts in a format that is not read, such as SetFit's head.
"""

from pathlib import Path, PurePosixPath
from typing import Any

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.formats.jsonfiles import Json, parse_any_json
from regraft.tensors.hashing import file_digest

_SETTINGS = ("*config*.json", sidefiles.MODULES, sidefiles.CALIBRATION, "normalizer.json")
_OF_OTHER_KINDS = (
    *(sidefiles.CONFIG, sidefiles.GENERATION_CONFIG, *sidefiles.TOKENIZER, *sidefiles.PROCESSOR),
    *("adapter_config.json", "*quant*config.json", "*train*config*.json", "ds_config*.json"),
)
# A diffusion pipeline's sampler is the user's choice.
_UNBOUND_SETTINGS = ("scheduler/*",)
_VERSIONS = "__version__"


def setting_files(files: SideFiles) -> dict[str, Path | bytes]:
    """Code is never among them: an adapter that brought some could have it run under the base's name."""
    return {name: content for name, content in files.items() if _is_setting(name)}


def read_settings(files: SideFiles, label: str) -> dict[str, Json]:
    """Each file's fields, less the versions of the libraries that saved it. Any other file gives its digest."""
    return {name: _fields(name, content, f"{name} in {label}") for name, content in setting_files(files).items()}


def settings_to_bind(checkpoint: Checkpoint) -> dict[str, Json]:
    """What an adapter records of its base: the config and these settings, by their files."""
    files = {sidefiles.CONFIG: checkpoint.config} | read_settings(checkpoint.files, checkpoint.label)
    return {
        name: _without_private(content)
        for name, content in files.items()
        if content and not sidefiles.matches(name, _UNBOUND_SETTINGS)
    }


def is_opaque(name: str) -> bool:
    """Whether a file holds fitted values that can be compared and carried, but not merged."""
    return sidefiles.matches(PurePosixPath(name).name, sidefiles.OPAQUE)


def _without_private(config: Json) -> Json:
    """Fields such as `_name_or_path` say how it was saved."""
    return {
        key: _without_private(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_")
    }


def _is_setting(name: str) -> bool:
    if is_opaque(name):
        return True
    if "/" in name:
        file = PurePosixPath(name).name
        is_template = sidefiles.matches(name, sidefiles.CHAT_TEMPLATE)
        return not is_template and sidefiles.matches(file, (*_SETTINGS, *sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE))
    return sidefiles.matches(name, _SETTINGS) and not sidefiles.matches(name, _OF_OTHER_KINDS)


def _fields(name: str, content: Path | bytes, label: str) -> Json:
    if not sidefiles.matches(PurePosixPath(name).name, _SETTINGS):
        return {"digest": file_digest(content)[:16]}
    parsed = parse_any_json(content, label)
    if isinstance(parsed, dict):
        return {field: value for field, value in parsed.items() if field != _VERSIONS}
    return {"modules": [_module(one) for one in parsed] if isinstance(parsed, list) else parsed}


def _module(entry: Any) -> Any:
    """An entry of modules.json, without the path of its class, which changes between versions of the library."""
    match entry:
        case {"type": str(kind), "path": str(path)}:
            return f"{kind.rpartition('.')[2]} in {path}" if path else kind.rpartition(".")[2]
    return entry
