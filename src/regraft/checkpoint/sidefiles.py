"""The files beside the weights: what each is for, and reading and writing them."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from regraft.errors import DamagedFileError, RegraftError
from regraft.formats.container import LFS_POINTER
from regraft.formats.jsonfiles import Json, dump_json, parse_json, require_json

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
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.index.json", "*.index.*.json"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel"),
)
# These hold the traces of training, and may be far too large to list.
_OTHER_FOLDERS = (
    *(".*", "__pycache__", "runs", "wandb", "logs", "tensorboard", "checkpoint-*", "checkpoints", "global_step*"),
    *("data", "dataset*", "train", "training", "eval", "evals", "eval_*", "evaluation*", "results", "reports"),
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
_TEMPLATES = "additional_chat_templates"
CHAT_TEMPLATE = ("chat_template.jinja", "chat_template.json", f"{_TEMPLATES}/*")
PROCESSOR = ("*processor_config.json",)
CODE = ("*.py",)
OPAQUE = ("*.pkl", "*.pickle", "*.joblib", "*.skops", "*.npy", "*.npz", "*.pt", "*.pth", "*.bin")
"""Fitted values that are not read as tensors. A pickle is a side file only if it holds something else."""
_LOADED = (*TOKENIZER, *CHAT_TEMPLATE, *CODE, "*config*.json", MODULES, CALIBRATION, "normalizer.json")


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
    """Every file in and below a folder, outside those sub-folders that are no part of a model. Links are followed."""
    names = []
    for parent, children, files in os.walk(folder, followlinks=True):
        inside = Path(parent).relative_to(folder)
        around = [(folder / above).resolve() for above in (inside, *inside.parents)]
        children[:] = [
            child
            for child in children
            # A link to a folder that holds this one would never end.
            if not matches(child, _OTHER_FOLDERS)
            and not any(above.is_relative_to(Path(parent, child).resolve()) for above in around)
        ]
        names += [(inside / file).as_posix() for file in files]
    return sorted(names)


def is_in_model_folder(name: str) -> bool:
    return not any(matches(part, _OTHER_FOLDERS) for part in PurePosixPath(name).parts[:-1])


def require_whole(file: Path, label: str) -> None:
    """Refuse a file that loading reads, if a download or a clone left it incomplete."""
    if not file.exists():
        raise DamagedFileError(f"{label} is a link to a file that is gone.")
    if not (matches(file.name, _LOADED) or file.parent.name == _TEMPLATES):
        return
    with file.open("rb") as handle:
        start = handle.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise RegraftError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not start and not matches(file.name, CODE):
        raise DamagedFileError(f"{label} is empty.")
    if file.suffix == ".json":
        require_json(file, label)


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
    with ExitStack() as cleanup:
        try:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="regraft-")))
            for name, content in files.items():
                write_file(folder / name, content)
        except OSError as error:
            raise RegraftError(
                f"A model's config and tokenizer are loaded from a copy in the temporary folder "
                f"({tempfile.tempdir or 'none is usable'}), which failed: {error.strerror or error}. "
                "Free some space there, or set TMPDIR."
            ) from error
        yield folder
