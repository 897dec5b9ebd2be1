"""The files in which a user names tokens: `--map` and `--add-tokens`."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import yaml

from regraft.data.tables import TABLE_SUFFIXES, opened_text
from regraft.errors import RegraftError
from regraft.options import PathLike

_T = TypeVar("_T")
_MAP_FORM = 'It needs JSON or YAML that gives each token its text, as in {"<|im_end|>": "\\n"}.'
_LIST_FORM = "It needs one token on each line, or a JSON list of tokens."


@dataclass(frozen=True)
class Listed(Generic[_T]):
    label: str
    path: Path
    content: _T


def read_map(argument: PathLike) -> Listed[dict[str, str]]:
    label, path, text = _read(argument, _MAP_FORM)
    pairs = _from_json(text, label, _MAP_FORM) if path.suffix.lower() == ".json" else _from_yaml(text, label)
    if not (isinstance(pairs, tuple) and pairs):
        raise RegraftError(f"{label} maps no tokens. {_MAP_FORM}")
    texts: dict[str, str] = {}
    for token, source in pairs:
        if not (_is_text(token) and _is_text(source)):
            raise RegraftError(f"{label} gives {token!r} no text. Put the token and its text in quotes. {_MAP_FORM}")
        if texts.setdefault(token, source) != source:
            raise RegraftError(f"{label} gives {token!r} two texts, {texts[token]!r} and {source!r}. Keep one.")
    return Listed(label, path, texts)


def read_tokens(argument: PathLike) -> Listed[list[str]]:
    """Space around a line is dropped, so a token that starts or ends with some needs JSON."""
    label, path, text = _read(argument, _LIST_FORM)
    tokens: Any = [line.strip() for line in text.split("\n") if line.strip()]
    if path.suffix.lower() == ".json" or text.lstrip().startswith(('["', '{"', "[\n", "{\n")):
        tokens = _from_json(text, label, _LIST_FORM)
        if isinstance(tokens, tuple) and all(type(place) is int for _, place in tokens):  # An added_tokens.json.
            tokens = [token for token, _ in sorted(tokens, key=lambda pair: pair[1])]
    if not (isinstance(tokens, list) and tokens and all(map(_is_text, tokens))):
        raise RegraftError(f"{label} is no list of tokens. {_LIST_FORM}")
    return Listed(label, path, list(dict.fromkeys(tokens)))


def _read(argument: PathLike, form: str) -> tuple[str, Path, str]:
    label, path = os.fspath(argument), Path(argument).expanduser()
    if not path.is_file():
        raise RegraftError(f"{label} is not a file. {form}")
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise RegraftError(f"{label} is a table. {form}")
    with opened_text(path, label, form) as file:
        text = file.read()
    if "\0" in text:
        raise RegraftError(f"{label} is binary, or not saved as UTF-8. {form}")
    return label, path, text


def _from_json(text: str, label: str, form: str) -> Any:
    """An object comes back as a tuple of pairs, so that a repeated key is seen."""
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{label} is not valid JSON: {error}. {form}") from None


def _from_yaml(text: str, label: str) -> Any:
    """Scalars stay as they were typed: `no` and `1` are tokens."""
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise RegraftError(f"{label} is not valid YAML: {' '.join(str(error).split())}. {_MAP_FORM}") from None
    if not isinstance(root, yaml.MappingNode):
        return None
    for key, value in root.value:
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise RegraftError(f"Line {key.start_mark.line + 1} of {label} needs its token and its text in quotes.")
        if value.style != '"' and re.search(r"\\[nrt]", value.value):
            raise RegraftError(
                f"Line {key.start_mark.line + 1} of {label} has {value.value}, which YAML takes for a backslash and a "
                "letter. Put the text in double quotes."
            )
    return tuple((key.value, value.value) for key, value in root.value)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value) and not any("\ud800" <= char <= "\udfff" for char in value)
