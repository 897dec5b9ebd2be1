"""JSON files, read and written one way."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from regraft import wording
from regraft.errors import RegraftError
from regraft.results import Record

Json = dict[str, Any]
_MOST_BYTES = 1_000_000_000
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_Model = TypeVar("_Model", bound=BaseModel)


def loads(text: str) -> Any:
    """JSON can spell half of a surrogate pair, which is no character. It becomes U+FFFD, as a bad byte would."""
    content = json.loads(text)
    if not _SURROGATE.search(text):
        return content
    return json.loads(
        json.dumps(content, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def parse_json(data: Path | bytes, label: str) -> Json:
    parsed = parse_any_json(data, label)
    if not isinstance(parsed, dict):
        raise RegraftError(f"{label} must hold a JSON object, in braces.")
    return parsed


def require_json(path: Path, label: str) -> None:
    """A large tokenizer takes far less time and memory to check than to turn into Python's objects."""
    with suppress(ValidationError):
        if path.stat().st_size <= _MOST_BYTES and Record.model_validate_json(path.read_bytes()):
            return
    parse_any_json(path, label)


def parse_any_json(data: Path | bytes, label: str) -> Any:
    if isinstance(data, Path) and (size := data.stat().st_size) > _MOST_BYTES:
        raise RegraftError(f"{label} is {wording.size(size)}; a JSON file may be {wording.size(_MOST_BYTES)} at most.")
    try:
        content = data if isinstance(data, bytes) else data.read_bytes()
        return loads(content.decode(json.detect_encoding(content)))
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{label} is not valid JSON: {error}. Repair it or download it again.") from None


def dump_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def validated(model: type[_Model], content: Json, label: str) -> _Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        raise RegraftError(f"{label} is not valid", problems) from None


def parse_versioned(model: type[_Model], data: Path | bytes, label: str) -> _Model:
    """Read one of regraft's own formats, whose `version` field defaults to the newest that it knows."""
    content = parse_json(data, label)
    version, newest = content.get("version"), model.model_fields["version"].default
    if type(version) is not int or version < 1:
        raise RegraftError(f"{label} has no valid format version, so it is damaged or was not written by regraft.")
    if version > newest:
        raise RegraftError(f"{label} has format version {version}; this regraft reads up to {newest}. Upgrade regraft.")
    return validated(model, content, label)
