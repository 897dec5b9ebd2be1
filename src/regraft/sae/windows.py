"""A tokenizer as the `sae` commands use it: text to windows of ids, and windows back to text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from blake3 import blake3

from regraft.errors import RegraftError
from regraft.models.configs import quietly
from regraft.models.tokenizers import decodes_plainly, load_tokenizer, token_bytes
from regraft.sae.arguments import TokenizerFiles
from regraft.sae.results import Window
from regraft.sae.top_windows import Array

Ids = Sequence[int]
ABSENT = -1


@dataclass(frozen=True, eq=False)
class WindowCodec:
    label: str
    tokenizer: Any

    @classmethod
    def load(cls, files: TokenizerFiles, trust_remote_code: bool) -> "WindowCodec":
        if (tokenizer := load_tokenizer(files.files, trust_remote_code=trust_remote_code)) is None:
            raise RegraftError(f"{files.label} has no tokenizer that loads.")
        return cls(files.label, tokenizer)

    @cached_property
    def size(self) -> int:
        return int(max(self._ids.values())) + 1

    @cached_property
    def special(self) -> list[int]:
        added = (index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special)
        return sorted({*added, *self.tokenizer.all_special_ids})

    @cached_property
    def start(self) -> list[int]:
        """What precedes each window. Its position soaks up attention, and is never counted."""
        return self._first_of("bos", "cls", "eos")

    @cached_property
    def pad(self) -> int:
        return [*self._first_of("pad", "eos"), *self.special, 0][0]

    @cached_property
    def digest(self) -> str:
        """Without the added tokens, so that a model and its chat version agree."""
        left_out = {*self.special, *self.tokenizer.added_tokens_decoder}
        ordinary = sorted((index, token) for token, index in self._ids.items() if index not in left_out)
        return blake3(json.dumps(ordinary).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        whole = [text.encode(errors="replace").decode() for text in texts]
        found = self.tokenizer(whole, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(found.input_ids)

    def texts(self, windows: Array) -> list[str]:
        """As a bank has them: without special tokens, and stripped. `ABSENT` stands for no token."""
        if self._token_bytes is not None:
            return [b"".join(row).decode(errors="replace").strip() for row in self._token_bytes[windows].tolist()]
        rows = [row[row != ABSENT].tolist() for row in windows]
        if decodes_plainly(self.tokenizer):
            found = self.tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=True)
        else:
            with quietly():
                found = [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]
        return [text.strip() for text in found]

    def window(self, ids: Ids, acts: Sequence[float | None]) -> Window:
        """A token has no text of its own, so its piece is what it adds to the text of those before it."""
        with quietly():
            starts = [self.tokenizer.decode(ids[:count]) for count in range(1, len(ids) + 1)]
        pieces, activations, done, first = [], [], 0, 0
        for count, start in enumerate(starts, 1):
            if count == len(ids) or (len(start) > done and starts[-1].startswith(start)):
                pieces.append(start[done:])
                activations.append(max((act for act in acts[first:count] if act is not None), default=None))
                done, first = len(start), count
        peak = max(act for act in acts if act is not None)
        return Window(text=self.texts(np.array([ids]))[0], peak=peak, pieces=pieces, activations=activations)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    @cached_property
    def _token_bytes(self) -> Array | None:
        """Joining bytes is ten times as quick as the tokenizer's own decoding. The last entry is for `ABSENT`."""
        if (spelled := token_bytes(self.tokenizer, self._ids)) is None:
            return None
        table = np.empty(self.size + 1, object)
        table[:] = [spelled.get(index, b"") for index in range(len(table))]
        return table

    def _first_of(self, *roles: str) -> list[int]:
        return [index for role in roles if (index := getattr(self.tokenizer, f"{role}_token_id")) is not None][:1]


def slices(total: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, total, size))
