"""The special and added tokens that a tokenizer's files list, read without loading it."""

from regraft.checkpoint import sidefiles
from regraft.checkpoint.sidefiles import SideFiles
from regraft.formats.jsonfiles import validated
from regraft.results import Record


class _Token(Record):
    content: str
    id: int | None = None


class _TokenFields(Record):
    """The fields that any of the files may have."""

    eos_token: _Token | str | None = None
    added_tokens_decoder: dict[int, _Token] | None = None
    added_tokens: list[_Token] | None = None


class _Added(Record):
    ids: dict[str, int]


def eos_token(files: SideFiles, label: str) -> str | None:
    token = _listed(files, sidefiles.TOKENIZER_CONFIG, label).eos_token
    token = token or _listed(files, "special_tokens_map.json", label).eos_token
    return token.content if isinstance(token, _Token) else token


def added_tokens(files: SideFiles, label: str) -> dict[str, int]:
    if listed := _listed(files, sidefiles.TOKENIZER_CONFIG, label).added_tokens_decoder:
        return {token.content: number for number, token in listed.items()}
    inside = _listed(files, "tokenizer.json", label).added_tokens or []
    beside = {"ids": sidefiles.read_json(files, "added_tokens.json", label)}
    ids = validated(_Added, beside, f"added_tokens.json in {label}").ids
    return ids | {token.content: token.id for token in inside if token.id is not None}


def _listed(files: SideFiles, name: str, label: str) -> _TokenFields:
    return validated(_TokenFields, sidefiles.read_json(files, name, label), f"{name} in {label}")
