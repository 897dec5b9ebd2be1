"""Which of a folder's files are a model's side files: what a loader reads, what those name, and the licences.

An output takes no others, since a model's folder may also hold its owner's keys, data and scripts.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from regraft.checkpoint import sidefiles
from regraft.checkpoint.diffusion import MODEL_INDEX
from regraft.formats.receipt import RECEIPT
from regraft.formats.sidecar import SIDECAR

_CONFIGS = (
    *(sidefiles.CONFIG, sidefiles.GENERATION_CONFIG, sidefiles.TOKENIZER_CONFIG, *sidefiles.PROCESSOR),
    *("audio_tokenizer_config.json", "speaker_embeddings_path.json", "decision_config.json", "judge_config.json"),
    *("adapter_config.json", "quant_config.json", "quantize_config.json", "quantization_config.json"),
    *("hf_quant_config.json", MODEL_INDEX, "scheduler_config.json", "open_clip_config.json", "gliner_config.json"),
    *(sidefiles.MODULES, "sentence_*_config.json", "config_sentence_transformers.json", "router_config.json"),
    *("config_setfit.json", "rl_agent_config.json"),
)
_LOADED = (
    *(*_CONFIGS, *sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE, sidefiles.CALIBRATION, SIDECAR),
    *("model_head.pkl", "spk_dict.pt"),
    # These are the vocabularies of transformers' rarer tokenizers, and of Mistral's.
    *("bpe.codes", "byte_maps.json", "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json"),
    *("prophetnet.tokenizer", "target_vocab.json", "word_pronunciation.json", "word_shape.json", "alphabet.json"),
    "tokenizer.model.v*",
)
_LOADED_IN_FOLDERS = (
    *sidefiles.CHAT_TEMPLATE,
    *("custom_generate/generate.py", "custom_generate/requirements.txt"),
    *("language_model/attrs.json", "language_model/unigrams.txt", "language_model/*.arpa", "language_model/*.bin"),
)
_LOADED_FOLDER = re.compile(r"(\w+_)?(tokenizer(_\d)?|processor|\d\d?_[A-Z]\w+)|encoder|scheduler|feature_extractor")
_LICENCE = re.compile(
    r"([\w. -]+[-_ .])?(licen[cs]es?|copying|notices?|use[-_ ]policy|terms[-_ ]of[-_ ]use)([-_ .][\w. -]+)?",
    re.IGNORECASE,
)
_DOCUMENT = re.compile(r"[^.]*|.*\.(txt|md|rst|pdf|html|mit|apache|bsd|model|code|\d+)", re.IGNORECASE)
_NOT_OF_THE_MODEL = re.compile(
    r"(^|[-_./ ])(token|keys?|secrets?|credentials?|passwords?|account"
    r"|train(ing)?|valid(ation)?|val|eval|test|dev|data(sets?)?|logs?|output|wandb|run|args)([-_./ ]|$)",
    re.IGNORECASE,
)
_NAMES_A_CLASS = ("auto_map", "custom_pipelines", "type")
_IMPORT = re.compile(r"^\s*(?:from\s+(\.*)([\w.]*)\s+)?import\s+(\([^)]*\)|[^\n#]*)", re.MULTILINE)
_QUOTED_FILE = re.compile(r"""["']\.?/?([\w./-]+\.\w+)["']""")
_MOST_READ = 20_000_000


def choose(
    names: Collection[str], parts: Collection[str], get: Callable[[str], Path], opaque: Collection[str] = ()
) -> list[str]:
    """The side files among a folder's files. `get` gives a file, and is called for each that is chosen.

    `parts` are the sub-folders that hold a part of the model. Another with weights is an export or an earlier state.
    `opaque` are files that are named like weights and hold something else.
    """
    paths = [PurePosixPath(name) for name in names if sidefiles.is_in_model_folder(name)]
    weights = {path for path in paths if sidefiles.matches(path.name, sidefiles.WEIGHTS) and str(path) not in opaque}
    copies = {path.parts[0] for path in weights} - set(parts)
    candidates = {str(path) for path in set(paths) - weights if path.parts[0] not in copies and path.name[0] != "."}
    if MODEL_INDEX in candidates:
        parts = {*parts, *(key for key, _ in _fields(_json_in(get(MODEL_INDEX))))}
    chosen = {name for name in candidates if is_loaded(name, parts) or is_licence(name)}
    if any(str(path).startswith("consolidated") for path in weights):
        chosen |= candidates & {"params.json"}  # It is the config in Mistral's own layout, and elsewhere a trainer's.
    if SIDECAR in chosen and RECEIPT in candidates:  # What named an adapter's settings has stayed with the fine-tune.
        carried = (key for key, _ in _fields(_json_in(get(RECEIPT)), "files"))
        chosen |= {name for name in carried if _is_setting(name)} & candidates
    unread = sorted(chosen)
    while unread:
        more = (named_by([unread.pop()], get) & candidates) - chosen
        chosen |= more
        unread += sorted(more)
    return sorted(chosen)


def named_by(names: Iterable[str], get: Callable[[str], Path]) -> set[str]:
    """The paths that these side files may mean. Most are of no file."""
    return {path for name in names for path in _paths_in(name, get(name))}


def is_loaded(name: str, parts: Collection[str] = ()) -> bool:
    """Whether a loader looks for a file of this name."""
    folder, _, file = name.rpartition("/")
    top = folder.partition("/")[0]
    is_module = bool(re.match(r"\d", top)) and top in parts  # A sentence-transformers module saves what it likes.
    if is_module and sidefiles.matches(file, sidefiles.OPAQUE):
        return True
    is_in_model = not folder or top in parts or bool(_LOADED_FOLDER.fullmatch(folder))
    last_two = "/".join(name.split("/")[-2:]) if is_in_model else name
    return (is_in_model and sidefiles.matches(file, _LOADED)) or sidefiles.matches(last_two, _LOADED_IN_FOLDERS)


def is_licence(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    is_named_so = _LICENCE.fullmatch(folder) if folder else _LICENCE.fullmatch(file)
    return bool(is_named_so and _DOCUMENT.fullmatch(file) and not _NOT_OF_THE_MODEL.search(name))


def _is_setting(name: str) -> bool:
    is_named_so = sidefiles.matches(PurePosixPath(name).name, ("*config*.json", *sidefiles.OPAQUE))
    return is_named_so and not _NOT_OF_THE_MODEL.search(name)


def _paths_in(name: str, file: Path) -> Iterator[str]:
    folder, _, own_name = name.rpartition("/")
    modules: list[str] = []
    files: list[str] = []
    if sidefiles.matches(own_name, _CONFIGS):
        for keys, text in _strings(_json_in(file)):
            if own_name == MODEL_INDEX:  # A component is a module and a class, and the module lies in its folder.
                modules += [text, f"{keys[0]}.{text}"] if keys else []
            elif not set(keys).isdisjoint(_NAMES_A_CLASS):
                modules.append(text.rpartition("--")[2].rpartition(".")[0])
            elif not any(_NOT_OF_THE_MODEL.search(key) or key.endswith("name_or_path") for key in keys):
                files.append(text)
    elif sidefiles.matches(own_name, sidefiles.CODE):
        code = _content(file).decode(errors="replace")
        modules, files = list(_imports(code)), _QUOTED_FILE.findall(code)
    files = [path for path in files if not _NOT_OF_THE_MODEL.search(path) and path not in (sidefiles.CARD, RECEIPT)]
    for module in modules:
        above = "../" * (len(module) - len(module.lstrip(".")) - 1)
        packages = module.lstrip(".").split(".")
        files += [f"{above}{'/'.join(packages[:depth])}/__init__.py" for depth in range(1, len(packages) + 1)]
        files.append(f"{above}{'/'.join(packages)}.py")
    return (posixpath.normpath(posixpath.join(start, path)) for path in files for start in {folder, ""})


def _imports(code: str) -> Iterator[str]:
    for dots, module, imported in _IMPORT.findall(code):
        yield dots + module
        yield from (dots + ".".join(filter(None, [module, one])) for one in re.findall(r"[\w.]+", imported))


def _strings(data: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string, with the keys that lead to it."""
    if isinstance(data, str):
        yield keys, data
    for key, part in _fields(data):
        yield from _strings(part, (*keys, key))
    for part in data if isinstance(data, list) else ():
        yield from _strings(part, keys)


def _fields(data: Any, section: str | None = None) -> list[tuple[str, Any]]:
    if not isinstance(data, dict):
        return []
    return _fields(data.get(section)) if section else list(data.items())


def _json_in(file: Path) -> Any:
    """A damaged file names nothing. It is refused when the folder's files are checked."""
    with suppress(ValueError, RecursionError):
        return json.loads(_content(file))
    return None


def _content(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as handle:
        return handle.read(_MOST_READ)
    return b""
