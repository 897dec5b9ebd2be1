"""A tokenizer's tokens, and the bytes that each stands for."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.models.tokenizers import UNPRINTABLE, load_tokenizer

ROLES = ("eos", "bos", "unk", "pad", "mask", "sep", "cls")
# An encoder's tokenizer opens and closes a text with these, as a decoder's does with those.
_COUSINS = {"bos": "cls", "cls": "bos", "eos": "sep", "sep": "eos"}
_RESERVED = re.compile(r"[<\[].*(unused|reserved|extra_|placeholder|dummy|madeup|pad(ding)?[_\d|>\]]|special_\d)", re.I)
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_EXAMPLES = 5


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokens: list[str | None]
    """By id, as the tokenizer spells them. An id may have no token."""
    meanings: list[bytes]
    """The bytes that each stands for."""
    spare: set[int]
    """Second spellings, which the tokenizer uses only where it has no other: `<0x41>` beside `A`."""
    special: set[int]
    roles: dict[str, int]
    frame: list[int]
    """What it adds around a text."""

    @classmethod
    def of(cls, tokenizer: Any) -> "Vocabulary":
        tokens = tokens_of(tokenizer)
        added = tokenizer.added_tokens_decoder
        special = {index for index, token in added.items() if token.special} | set(tokenizer.all_special_ids)
        read = _reader_for(tokenizer, tokens)
        meanings, spare = [], set()
        for index, token in enumerate(tokens):
            is_literal = index in special or (index in added and read is not _sentencepiece)
            meaning, is_spare = _literal(token or "") if is_literal or token is None else read(token)
            meanings.append(meaning)
            if is_spare:
                spare.add(index)
        stated = {role: getattr(tokenizer, f"{role}_token_id", None) for role in ROLES}
        roles = {role: index for role, index in stated.items() if index is not None and index < len(tokens)}
        return cls(tokens, meanings, spare, special, roles, list(tokenizer("").input_ids))

    def __len__(self) -> int:
        """The number of rows that it needs."""
        return len(self.tokens)

    @property
    def ids(self) -> list[int]:
        return [index for index, token in enumerate(self.tokens) if token is not None]

    def by_meaning(self, rows: int | None = None) -> dict[bytes, int]:
        """The token that the tokenizer would use for each run of bytes, among the first `rows`."""
        found: dict[bytes, int] = {}
        for index in sorted(self.ids, key=self.spare.__contains__):
            if rows is None or index < rows:
                found.setdefault(self.meanings[index], index)
        return found

    def playing(self, role: str) -> int | None:
        return self.roles.get(role, self.roles.get(_COUSINS.get(role, role)))

    def is_reserved(self, index: int) -> bool:
        """Whether no text is meant to use this row: it is padding, or its token's name says so."""
        token = self.tokens[index] if index < len(self) else None
        if token is None:
            return True
        is_only_padding = [role for role, own in self.roles.items() if own == index] == ["pad"]
        return is_only_padding or (token.endswith((">", "]")) and bool(_RESERVED.match(token)))

    def name(self, index: int) -> str:
        token = self.tokens[index] if 0 <= index < len(self) else None
        return f"row {index}" if token is None else repr(token)

    def examples(self, ids: Iterable[int]) -> list[str]:
        return [self.name(int(index)) for index, _ in zip(ids, range(_EXAMPLES), strict=False)]


def tokenizer_of(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    tokenizer = load_tokenizer(checkpoint.files, trust_remote_code=trust_remote_code)
    if tokenizer is None:
        raise RegraftError(
            f"{checkpoint.label} has no tokenizer that transformers loads. Its files may be missing or damaged, "
            "or it may need --trust-remote-code or the sentencepiece package."
        )
    return tokenizer


def tokens_of(tokenizer: Any) -> list[str | None]:
    ids = tokenizer.get_vocab()
    tokens: list[str | None] = [None] * (max(ids.values(), default=-1) + 1)
    for token, index in ids.items():
        tokens[index] = max(token, tokens[index] or "")  # Of two tokens with one id, the same on every run.
    return tokens


def _reader_for(tokenizer: Any, tokens: list[str | None]) -> Callable[[str], tuple[bytes, bool]]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    steps = [step for step in (backend.pre_tokenizer, backend.decoder) if step is not None] if backend else []
    if any(b'"ByteLevel"' in step.__getstate__() for step in steps):
        return _byte_level
    if backend and type(backend.model).__name__ == "WordPiece":
        return lambda token: _wordpiece(token, backend.model.continuing_subword_prefix)
    marks = [token[0] for token in tokens if token and token[0] in "▁Ġ"]
    if backend is None and 2 * marks.count("Ġ") > len(marks):
        return _byte_level
    return _sentencepiece if "▁" in marks else _literal


def _literal(token: str) -> tuple[bytes, bool]:
    return token.encode(), False


def _byte_level(token: str) -> tuple[bytes, bool]:
    try:
        return token.translate(UNPRINTABLE).encode("latin-1"), False
    except UnicodeEncodeError:
        return token.encode(), True


def _sentencepiece(token: str) -> tuple[bytes, bool]:
    if byte := _FALLBACK_BYTE.fullmatch(token):
        return bytes.fromhex(byte[1]), True
    return token.replace("▁", " ").encode(), " " in token


def _wordpiece(token: str, prefix: str) -> tuple[bytes, bool]:
    """A piece without the prefix follows a space, but for punctuation and CJK, which are always split off."""
    piece = token.removeprefix(prefix) or token
    stands_alone = len(piece) == 1 and (not piece.isalnum() or "\u4e00" <= piece <= "\u9fff")
    if piece != token or stands_alone:
        return piece.encode(), piece != token and stands_alone
    return f" {token}".encode(), False
