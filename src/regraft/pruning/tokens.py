"""A model's tokens: those that must stay, the order in which the others are wanted, and taking the rest out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.token_ids import stored_ids, with_token_ids
from regraft.data.conversations import Passage, Turn
from regraft.errors import RegraftError
from regraft.formats.gguf.vocabulary import BYTE_TOKEN
from regraft.formats.jsonfiles import Json
from regraft.models.running.model import RunningModel
from regraft.models.vocabulary import Vocabulary
from regraft.pruning.cuts import Cut, Pick, renumbering
from regraft.pruning.request import Amount
from regraft.pruning.tokenizer_files import backend_of, halves_of, with_tokens
from regraft.vocab.tables import TokenModel, resized, with_components_resized
from regraft.workspace import Workspace

Counts = NDArray[np.int64]
"""How often a text uses each id."""
_LIKENESS_WEIGHT = 3.0
_LONGEST_GRAM = 3
_CHAT = (Turn("system", "a"), Turn("user", "a"), Turn("assistant", "a"), Turn("user", "a"))


@dataclass(frozen=True, eq=False)
class Tokens:
    work: Workspace
    model: RunningModel
    vocabulary: Vocabulary
    backend: Json
    """Its tokenizer.json."""

    @classmethod
    def of(cls, work: Workspace, model: RunningModel) -> Self:
        vocabulary = Vocabulary(model.view.checkpoint, lambda _: model.tokenizer)
        return cls(work, model, vocabulary, backend_of(vocabulary))

    @cached_property
    def ids(self) -> list[int]:
        """Those that have a token, or that a config names."""
        named = {one.id for one in stored_ids(self.vocabulary.model) if self.model.embeds(one.id)}
        return sorted({*self.vocabulary.used_ids, *named})

    def kept(self, amount: Amount) -> int:
        reason = (
            f"{self.model.label} has {len(self.ids):,} tokens, and needs {len(self._required):,} of them as special "
            "tokens or to spell any text"
        )
        return amount.among(range(len(self._required), len(self.ids) + 1), reason)

    def best(self, counts: Counts, count: int) -> list[int]:
        """The text's tokens, the most used first, and then the likeliest of the rest. Each brings its halves."""
        kept, counts = set(self._required), counts[: self.vocabulary.size].copy()
        counts[list(self._encoded(self.vocabulary.inside.chat_templates.values()))] += 1  # Such as its words for tools.
        order = np.lexsort((-self._prior - _LIKENESS_WEIGHT * self._likeness(counts), -counts)).tolist()
        waiting = [token for token in order if self.vocabulary.tokens[token] is not None]
        while len(kept) < count:  # Near the end, a token may have to wait until its halves are in.
            for token in waiting:
                if len(kept) < count and len(kept) + len(more := self._closed([token], kept)) <= count:
                    kept |= more
        return sorted(kept)

    def cut(self, checkpoint: Checkpoint, kept: list[int]) -> Cut:
        """`checkpoint` has this model's tokens, and may have lost other parts."""
        model, numbers = TokenModel.of(self.work.runner, self.work.classes, checkpoint), renumbering(kept)
        rows = [token for token in kept if token < model.embedding.rows]  # An added token may never have had one.
        if short := [name for name, table in model.tables.items() if table.rows <= rows[-1]]:
            raise RegraftError(f"Only some tokens have a row in {wording.listing(short)}, so their ids must stay.")
        tables = ((key, model.tables.get(model.name_in_memory(key))) for key in checkpoint.tensors)
        picks = {key: Pick.of_parts(table.axis, rows) for key, table in tables if table}
        output = with_token_ids(checkpoint, lambda stored: numbers.get(stored.id, stored.id))
        output = with_components_resized(output.with_config(resized(output.config, len(rows))), model, len(rows))
        return Cut("tokens", with_tokens(replace(self.vocabulary, model=output), self.backend, numbers), picks)

    @cached_property
    def _halves(self) -> dict[int, list[int]]:
        """For each token, those of every merge that makes it. Without them the tokenizer would never reach it."""
        ids, halves = self.model.tokenizer.get_vocab(), dict[int, list[int]]()
        for left, right, whole in halves_of(self.backend["model"]):
            halves.setdefault(ids[whole], []).extend((ids[left], ids[right]))
        return halves

    def _closed(self, tokens: Iterable[int], kept: set[int]) -> set[int]:
        """What these tokens add to a set that is closed under merges."""
        added, waiting = set[int](), list(tokens)
        while waiting:
            if (token := waiting.pop()) not in kept and token not in added:
                added.add(token)
                waiting += self._halves.get(token, ())
        return added

    @cached_property
    def _required(self) -> set[int]:
        vocabulary, pooling = self.vocabulary, self.model.pooling
        named = {one.id for one in stored_ids(vocabulary.model)}.intersection(self.ids)
        framing = self._encoded([*self._chats(), *(pooling.prompts.values() if pooling else ())])
        return self._closed(
            [*vocabulary.added, *vocabulary.special, *vocabulary.frame, *named, *framing, *self._atoms()], set()
        )

    def _atoms(self) -> Iterator[int]:
        """The tokens that no others can spell, so that text which needs one would be lost without it."""
        rules, tokens = self.backend["model"], self.vocabulary.tokens
        prefix, has_bytes = rules.get("continuing_subword_prefix") or "", rules.get("byte_fallback")
        known, is_by_word = set(tokens), rules.get("type") == "WordLevel"

        def is_atom(token: str) -> bool:
            if is_by_word or token == rules.get("unk_token") or BYTE_TOKEN.fullmatch(token):
                return True
            first = len(prefix) + 1 if token.startswith(prefix) else 1
            if len(token) <= first:
                return not has_bytes or token.isascii() or token == "▁"
            if "merges" in rules:
                return True
            return not (has_bytes or known.issuperset([token[:first], *(prefix + one for one in token[first:])]))

        return (at for at, token in enumerate(tokens) if token and at not in self._halves and is_atom(token))

    def _chats(self) -> Iterator[str]:
        """A template spells its roles and its usual system prompt in ordinary tokens, which every chat reads."""
        for turns in (_CHAT, _CHAT[1:]):
            with suppress(RegraftError):  # Some take no system prompt.
                yield self.model.encoder.format.rendered(Passage(turns, is_chat=True), to_be_answered=True)

    def _encoded(self, texts: Iterable[str]) -> set[int]:
        return {token for text in texts for token in self.model.tokenizer(text, verbose=False).input_ids}

    @cached_property
    def _prior(self) -> NDArray[np.float64]:
        """The logarithm of how common each token is: a unigram model's own figure, or else Zipf's law on the ids."""
        prior, pieces = -np.log1p(np.arange(self.vocabulary.size)), self.backend["model"]["vocab"]
        if isinstance(pieces, list):
            prior[: len(pieces)] = [score for _, score in pieces]
        return prior

    def _likeness(self, counts: Counts) -> NDArray[np.float64]:
        """How much more usual each token's runs of letters are among the text's tokens than among all.

        A text shows only some of the tokens that its language needs, and these are spelled like the rest of them.
        """
        tokens = [token or "" for token in self.vocabulary.tokens]
        used = Counter(gram for token in counts.nonzero()[0] for gram in _grams(tokens[token]))
        every = Counter(gram for token in tokens for gram in _grams(token))
        rate = used.total() / every.total()
        odds = {gram: math.log((used[gram] + 0.5) / (rate * number + 0.5)) for gram, number in every.items()}
        return np.array([sum(map(odds.__getitem__, grams)) / max(len(grams), 1) for grams in map(_grams, tokens)])


def _grams(token: str) -> list[str]:
    return [token[at : at + size] for size in range(1, _LONGEST_GRAM + 1) for at in range(len(token) - size + 1)]
