"""Paths that tell of this machine or its user, and the names that stand for them in an output."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

import yaml

from regraft.formats.jsonfiles import Json

_IN_HUB_CACHE = re.compile(r"(.*/)?models--(?P<repo>[^/]+)(/snapshots/(?P<commit>[^/]+)(/(?P<inside>.+))?)?")
_STARTS, _ENDS = r"(?<![\w./\\<>~-])", r"(?![\w-]|\.\w)"
_PART = r"""[^\s/\\'"`,;:+<>|()\[\]{}]*[^\s/\\'"`,;:+<>|()\[\]{}.]"""
_START_OF_PATH = r"(~\w*)?/+|[A-Za-z]:[/\\]+|\\\\(?=[\w.-]{2,}\\)"
# A folder's name may have a space, as a user's often does. Links and routes such as /v1/models are no files.
_NOT_A_FILE = r"""(?<!\]\()(?<!href=")(?<!:(?=//))(?!/(v\d+|api)/)"""
_IN_PROSE = re.compile(rf"{_STARTS}{_NOT_A_FILE}({_START_OF_PATH})({_PART}( {_PART})?[/\\]+)+{_PART}")
# A label such as /m/09x0r or a token such as /no_think only looks like a path.
_HOLDS_WORDS = re.compile(r"label|classes|token(?!izer)|prompt|template")
_LOCAL_CODE = re.compile(r".*--(?P<class>\w+\.[A-Z]\w*)")
_ACCESS_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
_TOKEN_FIELDS = ("use_auth_token", "auth_token", "hf_token", "hub_token", "api_key")
_MESSAGES = ("notes", "warnings", "faults")
_KEYWORDS = ("self", "none", "union")


def is_local(path: str) -> bool:
    """Whether a path is absolute, or goes through the user's home folder by name."""
    home = PureWindowsPath(os.path.expanduser("~")).parts[1:]  # noqa: PTH111 - pathlib raises if there is no home.
    return bool(re.match(_START_OF_PATH, path)) or (len(home) > 1 and f"/{'/'.join(home)}/" in f"/{path}")


def short_name(path: str) -> str:
    """The Hub id of a path in the Hub's cache, or else a relative path as it is, or else the last part."""
    return "+".join(next(_names_for(part)) for part in re.split(r"\+(?=[/~])", path))


def public_config(config: Any) -> Any:
    """A config in which each local path is its short name, and which holds no access token."""
    if isinstance(config, dict):
        return {
            key: part if _HOLDS_WORDS.search(str(key)) else public_config(part)
            for key, part in config.items()
            if not (isinstance(part, str) and _is_dropped(str(key), part))
        }
    if isinstance(config, list):
        return list(map(public_config, config))
    if not (isinstance(config, str) and _is_local_field(config)):
        return config
    return code["class"] if (code := _LOCAL_CODE.fullmatch(config)) else short_name(config)


class PublicNames:
    """What one output calls the paths that its command was given. No two files get the same name."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        """`paths` has each path by which a file was found, with the way that the user wrote it."""
        self._names: dict[str, str] = {}
        self.places: dict[str, str] = {}
        """Where the files are whose names do not lead to them."""
        holders: dict[str, str] = {}
        # A name that was typed is kept, so those come first.
        for found, typed in sorted(paths.items(), key=lambda pair: short_name(pair[1]) != pair[1]):
            found, typed = (path.rstrip("/\\") or path for path in (found, typed))
            place = os.path.abspath(os.path.expanduser(found))  # noqa: PTH100, PTH111
            real = os.path.realpath(place)
            name = next(name for name in _names_for(typed) if holders.setdefault(name, real) == real)
            for path in (path for path in (found, typed) if short_name(path) != path):
                self.places.setdefault(self._names.setdefault(path, name), place)
        longest_first = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        self._known = re.compile(f"{_STARTS}({longest_first or '(?!)'}){_ENDS}")

    def in_text(self, text: str) -> str:
        """Only the command's own paths are replaced, since a recipe's chat template may speak of others."""
        return self._known.sub(lambda match: self._names[match[0]], text)

    def in_prose(self, text: str) -> str:
        """Any other local path is cut to its last part."""
        return _IN_PROSE.sub(lambda path: short_name(path[0]), self.in_text(text))

    def in_json(self, data: Any, *, is_prose: bool = False) -> Any:
        if isinstance(data, dict):
            return {self.in_json(key): self.in_json(part, is_prose=key in _MESSAGES) for key, part in data.items()}
        if isinstance(data, list):
            return [self.in_json(part, is_prose=is_prose) for part in data]
        if not (isinstance(data, str) and ("/" in data or "\\" in data)):
            return data
        return self.in_prose(data) if is_prose or _IN_PROSE.match(data) else self.in_text(data)

    @classmethod
    def found_in(cls, result: Json) -> "PublicNames":
        """The names for a result whose command is over. Its own fields say which files it was given."""
        values = (one for value in result.values() for one in (value if isinstance(value, list) else [value]))
        parts = (part for value in values if isinstance(value, str) for part in value.split("+"))
        return cls({part: part for part in parts if is_local(part) and os.path.exists(part)})  # noqa: PTH110


def _is_local_field(text: str) -> bool:
    return is_local(text) and "\n" not in text and bool(re.search(r"[\w~][/\\]+[\w.]", text))


def _is_dropped(key: str, text: str) -> bool:
    """A tokenizer finds its files in its own folder, unless such a field points elsewhere."""
    return bool(_ACCESS_TOKEN.fullmatch(text)) or key in _TOKEN_FIELDS or (key.endswith("_file") and is_local(text))


def _names_for(path: str) -> Iterator[str]:
    """Names for a path, the best first."""
    if cached := _IN_HUB_CACHE.fullmatch(path.replace("\\", "/").rstrip("/")):
        repo, inside = cached["repo"].replace("--", "/"), f":{cached['inside']}" if cached["inside"] else ""
        yield repo + inside
        yield f"{repo}@{cached['commit'] or 'main'}{inside}"
    elif not is_local(path):
        yield path
    last = PureWindowsPath(os.path.normpath(path)).name or "folder"
    yield _as_text_in_recipe(last)
    stem, dot, suffix = last.rpartition(".") if re.search(r".\.[a-z]+$", last) else (last, "", "")
    yield from (_as_text_in_recipe(f"{stem}-{number}{dot}{suffix}") for number in itertools.count(2))


def _as_text_in_recipe(name: str) -> str:
    """A folder called 500 or self would be something else there."""
    try:
        return name if name not in _KEYWORDS and yaml.safe_load(name) == name else f"./{name}"
    except (yaml.YAMLError, ValueError):
        return f"./{name}"
