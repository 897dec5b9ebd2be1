"""The token ids that a config and a generation config store, and rewriting them for another vocabulary."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import vocab_size
from regraft.formats.jsonfiles import Json, dump_json

_FILES = (sidefiles.CONFIG, sidefiles.GENERATION_CONFIG)
_IDS = re.compile(r"_token_(id|ids|index)$|suppress_tokens$|^(lang|task)_to_id$|^(bos|eos|pad|unk|mask)_index$")
_PHRASES = ("bad_words_ids", "force_words_ids")
# In these each entry is a pair, and this half of it holds the ids.
_PAIRS = {"forced_decoder_ids": 1, "sequence_bias": 0}


@dataclass(frozen=True)
class StoredId:
    file: str
    field: str
    """Its sections and its name, with dots between."""
    id: int

    @property
    def role(self) -> str:
        """`eos` for `text_config.eos_token_id`."""
        return re.sub(r"_(token_)?(id|ids|index)$", "", self.field.rpartition(".")[2])


Translate = Callable[[StoredId], int | None]


def stored_ids(checkpoint: Checkpoint) -> list[StoredId]:
    ids = []

    def keep(stored: StoredId) -> int:
        ids.append(stored)
        return stored.id

    with_token_ids(checkpoint, keep)
    return ids


def with_token_ids(checkpoint: Checkpoint, translate: Translate) -> Checkpoint:
    """The checkpoint with each stored id translated. A file in which nothing changes keeps its bytes.

    An id that translates to None leaves its list, takes its phrase or pair with it, or leaves its field null.
    Call this before the config's `vocab_size` changes: a section with another size has a vocabulary of its own.
    """
    files = dict(checkpoint.files)
    for name in _FILES:
        old = checkpoint.json(name)
        if (new := _Rewriter(name, translate, vocab_size(checkpoint.config)).section(old, "")) != old:
            files[name] = dump_json(new)
    return replace(checkpoint, files=files)


@dataclass(frozen=True)
class _Rewriter:
    file: str
    translate: Translate
    rows: int | None

    def section(self, content: Json, prefix: str) -> Json:
        return {key: self._field(key, value, prefix + key) for key, value in content.items()}

    def _field(self, key: str, value: Any, field: str) -> Any:
        if key in _PHRASES and isinstance(value, list):
            return [new for phrase in value if (new := self._whole(phrase, field)) is not None] or None
        if key in _PAIRS and isinstance(value, list):
            return [new for pair in value if (new := self._pair(pair, _PAIRS[key], field)) is not None] or None
        if _IDS.search(key):
            return self._each(value, field)
        if isinstance(value, dict) and value.get("vocab_size", self.rows) == self.rows:
            return self.section(value, f"{field}.")
        return value

    def _each(self, value: Any, field: str) -> Any:
        if isinstance(value, dict):
            return {key: new for key, entry in value.items() if (new := self._each(entry, field)) is not None}
        if isinstance(value, list) and value:
            kept = [new for entry in value if (new := self._each(entry, field)) is not None]
            return [new for place, new in enumerate(kept) if new not in kept[:place]] or None
        # A negative id is a placeholder, and no token.
        return self.translate(StoredId(self.file, field, value)) if type(value) is int and value >= 0 else value

    def _whole(self, value: Any, field: str) -> Any:
        if not isinstance(value, list):
            return self._each(value, field)
        parts = [self._whole(part, field) for part in value]
        return None if None in parts else parts

    def _pair(self, pair: Any, half: int, field: str) -> Any:
        if not (isinstance(pair, list) and len(pair) == 2) or pair[half] is None:
            return pair
        ids = self._whole(pair[half], field)
        return None if ids is None else [*pair[:half], ids, *pair[half + 1 :]]
