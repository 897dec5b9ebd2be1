"""A model's tokenizer: its files, which token has which id, and the bytes that each token stands for.

Whatever the files say is read without torch or transformers. The tokenizer is loaded only when it is first needed.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.checkpoint.special_tokens import added_tokens, eos_token
from regraft.errors import RegraftError
from regraft.formats.byte_level import UNPRINTABLE

ROLES = ("eos", "bos", "unk", "pad", "mask", "sep", "cls")
BACKEND_FILE = "tokenizer.json"


# Decision models keep their tokenizer in a sub-folder.
_FOLDERS = ("", "tokenizer/")
# An encoder's tokenizer opens and closes a text with these, as a decoder's does with those.
_SIMILAR_ROLES = {"bos": "cls", "cls": "bos", "eos": "sep", "sep": "eos"}
_RESERVED = re.compile(r"[<\[].*(unused|reserved|extra_|placeholder|dummy|madeup|pad(ding)?[_\d|>\]]|special_\d)", re.I)
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_EXAMPLES = 5


@dataclass(frozen=True, eq=False)
class Vocabulary:
    model: Checkpoint
    """Only its label and its side files are read."""
    load: Callable[[SideFiles], Any | None]
    """`Classes.tokenizer`, or a function that imports it on being called."""

    @cached_property
    def folder(self) -> str:
        """The folder of the tokenizer's files within the model's: empty, or with a slash at its end."""
        return next((name for name in _FOLDERS if sidefiles.select(self._under(name), sidefiles.VOCABULARY)), "")

    @cached_property
    def inside(self) -> Checkpoint:
        """The side files in `folder`, as those of a checkpoint without weights."""
        return Checkpoint(self.model.label, {}, self._under(self.folder), ())

    @cached_property
    def files(self) -> SideFiles:
        """The tokenizer's files and chat templates, by their names in `folder`."""
        return sidefiles.select(self.inside.files, (*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE))

    @cached_property
    def stored(self) -> tuple[dict[str, bytes], Mapping[str, int]] | None:
        """What decides the ids, as it is on disk. It is None for a model that was saved without a tokenizer."""
        files = sidefiles.select(self.files, sidefiles.VOCABULARY)
        contents = {name: sidefiles.read_bytes(content) for name, content in files.items()}
        return (contents, self._added_in_files) if files else None

    @cached_property
    def ids(self) -> Mapping[str, int]:
        """Each token's id. Where there is a tokenizer.json, this does not load the tokenizer."""
        if BACKEND_FILE in self.files:
            from tokenizers import Tokenizer

            with suppress(Exception):  # It raises nothing more exact. transformers may still find other files to use.
                backend = Tokenizer.from_buffer(sidefiles.read_bytes(self.files[BACKEND_FILE]))
                return {**self._added_in_files, **backend.get_vocab()}
        return dict(self.tokenizer.get_vocab())

    @property
    def stops(self) -> list[int]:
        """The ids at which the model stops, and that of its tokenizer's end token."""
        ids = (*self.model.stop_ids, self.id_of(eos_token(self.files, self.model.label)))
        return [number for number in dict.fromkeys(ids) if number is not None]

    def id_of(self, token: str | None) -> int | None:
        """Special tokens are usually listed as added ones, which spares reading the whole vocabulary."""
        if token is None or not self.stored:
            return None
        return self._added_in_files[token] if token in self._added_in_files else self.ids.get(token)

    def token_at(self, number: int) -> str | None:
        if not self.stored:
            return None
        ids = self._added_in_files if number in self._added_in_files.values() else self.ids
        return next((token for token, at in ids.items() if at == number), None)

    def with_files(self, files: SideFiles) -> "Vocabulary":
        """The vocabulary of the same model with these files in place of its tokenizer's."""
        outside = {name: content for name, content in self.model.files.items() if not name.startswith(self.folder)}
        inside = sidefiles.overlay(self.inside.files, files, self.model.label)
        placed = {self.folder + name: content for name, content in inside.items()}
        return replace(self, model=replace(self.model, files=outside | placed))

    def extended(self, tokens: Iterable[str], others: Iterable["Vocabulary"] = ()) -> "Vocabulary":
        """The vocabulary with these as added tokens. One that any of `others` added keeps its properties."""
        tokenizer = self.fresh_tokenizer()
        from regraft.models.tokenizers import saved_files

        added = {token.content: token for other in others for token in other.tokenizer.added_tokens_decoder.values()}
        tokenizer.add_tokens([added.get(token, token) for token in tokens])
        return self.with_files(saved_files(tokenizer))

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer as a user would load it. Everything below is read from it."""
        return self.fresh_tokenizer()

    def fresh_tokenizer(self) -> Any:
        """A copy of the tokenizer that the caller may change."""
        if (tokenizer := self.load(self.inside.files)) is None:
            raise RegraftError(
                f"{self.model.label} has no tokenizer that transformers loads. Its files may be missing or damaged, "
                "or it may need --trust-remote-code or the sentencepiece package."
            )
        return tokenizer

    def release_tokenizer(self) -> None:
        """Keep the tokens and free the tokenizer, which can take hundreds of megabytes."""
        for name in ("tokens", "added", "special", "roles", "frame", "_readings"):
            getattr(self, name)
        del vars(self)["tokenizer"]

    @cached_property
    def tokens(self) -> list[str | None]:
        """The tokens by id, as the tokenizer spells them. An id may have no token."""
        ids = self.tokenizer.get_vocab()
        tokens: list[str | None] = [None] * (max(ids.values(), default=-1) + 1)
        for token, index in ids.items():
            tokens[index] = max(token, tokens[index] or "")  # Of two tokens with one id, the same on every run.
        return tokens

    @property
    def size(self) -> int:
        """The number of embedding rows that it needs."""
        return len(self.tokens)

    @property
    def used_ids(self) -> list[int]:
        return [index for index, token in enumerate(self.tokens) if token is not None]

    @cached_property
    def added(self) -> set[int]:
        """The ids of the tokens that are matched in a text before it is split, special or not."""
        return set(self.tokenizer.added_tokens_decoder)

    @cached_property
    def special(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {index for index, token in added.items() if token.special} | set(self.tokenizer.all_special_ids)

    @cached_property
    def roles(self) -> dict[str, int]:
        stated = {role: getattr(self.tokenizer, f"{role}_token_id", None) for role in ROLES}
        return {role: index for role, index in stated.items() if index is not None and index < self.size}

    @cached_property
    def frame(self) -> list[int]:
        """The ids that the tokenizer adds around a text."""
        return list(self.tokenizer("").input_ids)

    @property
    def meanings(self) -> list[bytes]:
        """The bytes that each id stands for."""
        return self._readings[0]

    def by_meaning(self, rows: int | None = None) -> dict[bytes, int]:
        """The token that the tokenizer would use for each run of bytes, among the first `rows`."""
        meanings, second_spellings = self._readings
        ids: dict[bytes, int] = {}
        for index in sorted(self.used_ids, key=second_spellings.__contains__):
            if rows is None or index < rows:
                ids.setdefault(meanings[index], index)
        return ids

    def id_for(self, role: str) -> int | None:
        """The token that has this role, or else the like role in another kind of model, as `cls` is to `bos`."""
        return self.roles.get(role, self.roles.get(_SIMILAR_ROLES.get(role, role)))

    def is_reserved(self, index: int) -> bool:
        """Whether no text is meant to use this row: it is padding, or its token's name says so."""
        token = self.tokens[index] if index < self.size else None
        if token is None:
            return True
        is_only_padding = [role for role, role_id in self.roles.items() if role_id == index] == ["pad"]
        return is_only_padding or is_placeholder(token)

    def name(self, index: int) -> str:
        token = self.tokens[index] if 0 <= index < self.size else None
        return f"row {index}" if token is None else repr(token)

    def examples(self, ids: Iterable[int]) -> list[str]:
        return [self.name(int(index)) for index in islice(ids, _EXAMPLES)]

    @cached_property
    def _readings(self) -> tuple[list[bytes], set[int]]:
        """Each id's bytes, and the second spellings, used only where there is no other: `<0x41>` beside `A`."""
        added, read = self.added, _reader_for(self.tokenizer, self.tokens)
        meanings, second_spellings = [], set()
        for index, token in enumerate(self.tokens):
            is_literal = index in self.special or (index in added and read is not _sentencepiece)
            meaning, is_second = _literal(token or "") if is_literal or token is None else read(token)
            meanings.append(meaning)
            if is_second:
                second_spellings.add(index)
        return meanings, second_spellings

    @cached_property
    def _added_in_files(self) -> Mapping[str, int]:
        return added_tokens(self.files, self.model.label)

    def _under(self, folder: str) -> SideFiles:
        files = self.model.files
        return {name.removeprefix(folder): content for name, content in files.items() if name.startswith(folder)}


def is_placeholder(token: str) -> bool:
    """Whether its name says that it only holds a row free, as `<|reserved_special_token_3|>` does."""
    return token.endswith((">", "]")) and bool(_RESERVED.match(token))


def _reader_for(tokenizer: Any, tokens: list[str | None]) -> Callable[[str], tuple[bytes, bool]]:
    """The function that gives a token's bytes, and whether it is a second spelling of them."""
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
