"""The files beside the weights: which ones belong to a model, and what each is for."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from regraft.formats.jsonfiles import Json, dump_json, parse_json
from regraft.formats.receipt import RECEIPT

SideFiles = Mapping[str, Path | bytes]
"""Contents by their POSIX path inside the model's folder."""

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CARD = "README.md"
REPORT = "report.html"
CALIBRATION = "calibration.json"
MODULES = "modules.json"

WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.index.json"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel"),
)
# These describe one particular set of weights or its training, so they would be untrue of an output.
_NOT_THE_MODEL = (
    *(".*", CARD, REPORT, RECEIPT, "__pycache__", "runs", "wandb", "checkpoint-*"),
    *("trainer_state.json", "*_results.json", "events.out.tfevents.*"),
)

VOCABULARY = (
    "tokenizer.json",
    "vocab*.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
)
TOKENIZER = (*VOCABULARY, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
CHAT_TEMPLATE = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*")
PROCESSOR = ("*processor_config.json",)
CODE = ("*.py",)


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def select(files: SideFiles, patterns: tuple[str, ...]) -> dict[str, Path | bytes]:
    return {name: content for name, content in files.items() if matches(name, patterns)}


def read_bytes(content: Path | bytes) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


def size_of(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def read_json(files: SideFiles, name: str, label: str) -> Json:
    """A JSON side file's contents; empty if there is no such file."""
    return parse_json(files[name], f"{name} in {label}") if name in files else {}


def list_folder(folder: Path) -> list[str]:
    """Every file in and below a folder, outside those sub-folders that are no part of a model."""
    names = []
    for parent, children, files in os.walk(folder):
        children[:] = [child for child in children if not matches(child, _NOT_THE_MODEL)]
        names += [(Path(parent) / file).relative_to(folder).as_posix() for file in files]
    return sorted(names)


def choose(names: list[str], folder: Path) -> list[str]:
    """The side files among a folder's files.

    A sub-folder with weights of its own is an export or an earlier state of the model, and is left out, unless
    sentence-transformers' modules.json makes it a part of the model.
    """
    parts: set[str] = set()
    with suppress(OSError, ValueError, TypeError, KeyError):
        parts = {module["path"] for module in json.loads((folder / MODULES).read_bytes())} - {""}
    paths = [PurePosixPath(name) for name in names]
    left_out = {path.parts[0] for path in paths if matches(path.name, WEIGHTS)} - parts
    return [
        str(path)
        for path in paths
        if path.parts[0] not in left_out and not any(matches(part, _NOT_THE_MODEL) for part in path.parts)
    ]


def overlay(old: SideFiles, new: SideFiles, label: str) -> dict[str, Path | bytes]:
    """`old` with `new` laid over it, leaving no old file that would override or contradict a new one."""
    stale: tuple[str, ...] = TOKENIZER if select(new, VOCABULARY) else ()
    has_template = bool(select(new, CHAT_TEMPLATE) or read_json(new, TOKENIZER_CONFIG, label).get("chat_template"))
    if has_template:
        stale += CHAT_TEMPLATE
    files = {name: content for name, content in old.items() if not matches(name, stale)} | dict(new)
    old_template = read_json(old, TOKENIZER_CONFIG, label).get("chat_template")
    if old_template and not has_template and TOKENIZER_CONFIG in new:
        files[TOKENIZER_CONFIG] = dump_json(read_json(new, TOKENIZER_CONFIG, label) | {"chat_template": old_template})
    return files


def write_file(path: Path, content: Path | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".json":
        # transformers cannot read JSON that starts with a byte order mark.
        content = read_bytes(content).removeprefix(b"\xef\xbb\xbf")
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        shutil.copyfile(content, path)


@contextmanager
def as_folder(files: SideFiles) -> Iterator[Path]:
    """The files in a temporary folder, for loaders that take nothing else."""
    with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
        for name, content in files.items():
            write_file(Path(folder) / name, content)
        yield Path(folder)
