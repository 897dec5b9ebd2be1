"""Text to windows of ids, and windows back to text."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from blake3 import blake3

from regraft.models.tokenizers import decodes_plainly, token_bytes, token_pieces
from regraft.models.vocabulary import Vocabulary
from regraft.sae.results import Window
from regraft.sae.top_windows import Array

Ids = Sequence[int]
ABSENT = -1


@dataclass(frozen=True, eq=False)
class WindowCodec:
    vocabulary: Vocabulary

    @cached_property
    def start(self) -> list[int]:
        """What precedes each window. Its position soaks up attention, and is never counted."""
        return self._first_of("bos", "cls", "eos")

    @cached_property
    def pad(self) -> int:
        return [*self._first_of("pad", "eos"), *sorted(self.vocabulary.special), 0][0]

    @cached_property
    def digest(self) -> str:
        """The hash of the tokens without the added ones, so that a model and its chat version agree."""
        left_out, tokens = self.vocabulary.special | self.vocabulary.added, self.vocabulary.tokens
        ordinary = [(index, tokens[index]) for index in self.vocabulary.used_ids if index not in left_out]
        return blake3(json.dumps(ordinary).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.vocabulary.tokenizer(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return list(encoded.input_ids)

    def texts(self, windows: Array) -> list[str]:
        """The texts as a bank has them: without special tokens, and stripped. `ABSENT` stands for no token."""
        if self._token_bytes is not None:
            return [b"".join(row).decode(errors="replace").strip() for row in self._token_bytes[windows].tolist()]
        rows = [row[row != ABSENT].tolist() for row in windows]
        if decodes_plainly(self.vocabulary.tokenizer):
            texts = self.vocabulary.tokenizer.backend_tokenizer.decode_batch(rows, skip_special_tokens=True)
        else:
            texts = [self.vocabulary.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]
        return [text.strip() for text in texts]

    def window(self, ids: Ids, acts: Sequence[float | None]) -> Window:
        pieces, activations = [], []
        for piece, tokens in token_pieces(self.vocabulary.tokenizer, ids):
            pieces.append(piece)
            activations.append(max((act for act in acts[tokens] if act is not None), default=None))
        peak = max(act for act in acts if act is not None)
        return Window(text=self.texts(np.array([ids]))[0], peak=peak, pieces=pieces, activations=activations)

    @cached_property
    def _token_bytes(self) -> Array | None:
        """Joining bytes is ten times as quick as the tokenizer's own decoding. The last entry is for `ABSENT`."""
        if (spelled := token_bytes(self.vocabulary.tokenizer, self.vocabulary.tokens)) is None:
            return None
        table = np.empty(self.vocabulary.size + 1, object)
        table[:] = [spelled.get(index, b"") for index in range(len(table))]
        return table

    def _first_of(self, *roles: str) -> list[int]:
        return [self.vocabulary.roles[role] for role in roles if role in self.vocabulary.roles][:1]


def slices(total: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, total, size))
