"""Passages as the examples that one kind of model is run and scored on."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from regraft.data.conversations import Passage
from regraft.models.running.chat_format import ChatFormat, ScoredText
from regraft.models.running.examples import BATCH_TOKENS, DECODER, ENCODER, Example, ModelKind
from regraft.models.running.pooling import Pooling

_MASK_EVERY = 7  # About the 15% that masked language models are trained on.


@dataclass(frozen=True, eq=False)
class TextEncoder:
    label: str
    tokenizer: Any
    kind: ModelKind
    window: int
    """The most tokens in an example."""
    stop_ids: tuple[int, ...]
    decoder_start: int
    pooling: Pooling | None

    @cached_property
    def format(self) -> ChatFormat:
        return ChatFormat(self.label, self.tokenizer)

    @property
    def adds_start(self) -> bool:
        """Whether the tokenizer itself puts a token before plain text."""
        plain, whole = (self.tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
        return bool(whole[:1] != plain[:1])

    def examples(self, passage: Passage) -> list[Example]:
        """A passage that is longer than the window gives several."""
        if self.kind == "causal":
            examples = list(self._causal(passage))
        elif self.kind == "encoder-decoder":
            examples = list(self._sequence_to_sequence(passage))
        else:
            examples = [self._bidirectional(passage)]
        return [example for example in examples if all(example.ids.values()) and example.positions != []]

    def prompt_ids(self, passage: Passage) -> list[int]:
        """What a model reads before it answers. A long prompt loses its start, to leave room for the answer."""
        if self.kind != "causal":
            return self._truncated(passage.context)
        ids = self.tokenizer(self.format.rendered(passage, to_be_answered=True), add_special_tokens=False).input_ids
        return [*self.start_for(passage), *ids][min(self.window, BATCH_TOKENS) // 4 - self.window :]

    def scored_bytes(self, passage: Passage) -> int:
        if self.kind == "causal" and not self._generated_ids(passage):
            texts = self.format.scored_texts(passage)
            return sum(len(text[span.start : span.stop].encode()) for text, spans in texts for span in spans)
        is_split = self.kind == "encoder-decoder" and len(passage.turns) == 1
        return len((_halves(passage.scored)[1] if is_split else passage.scored).encode())

    def start_for(self, passage: Passage) -> list[int]:
        """What precedes the text. A template writes its own start; plain text needs one to score its first token."""
        if self.format.applies_to(passage):
            return []
        starts = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.cls_token_id)
        return [token for token in starts if token is not None][:1]

    def decoded(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode([id_ for id_ in ids if id_ not in self.stop_ids], skip_special_tokens=True))

    def _generated_ids(self, passage: Passage) -> list[int]:
        """The very tokens that a model generated, if they mean the same here. Their text may tokenize otherwise."""
        ids = list(passage.generated)
        is_same = ids and max(ids) < len(self.tokenizer) and self.decoded(ids) == passage.turns[-1].content
        return ids if is_same else []

    def _causal(self, passage: Passage) -> Iterator[Example]:
        if answer := self._generated_ids(passage):
            ids = self.prompt_ids(passage.up_to(-1)) + answer
            stops = {len(ids) - 1} if answer[-1] in self.stop_ids else set()
            yield from self._windows(passage, ids, list(range(len(ids) - len(answer), len(ids))), stops)
            return
        for scored in self.format.scored_texts(passage):
            yield from self._windows(passage, *self._assistant_tokens(passage, scored))

    def _windows(self, passage: Passage, ids: list[int], targets: list[int], stops: set[int]) -> Iterator[Example]:
        """Each scores no more tokens than a batch has logits for, and reads all before them that there is room for."""
        targets = [at for at in targets if at]
        while targets:
            scored = [at for at in targets[:BATCH_TOKENS] if at < targets[0] + self.window]
            first = max(scored[-1] - self.window, 0)
            yield Example(
                {ENCODER: ids[first : scored[-1]]},
                positions=[at - first - 1 for at in scored],
                targets=[ids[at] for at in scored],
                stops=frozenset(at - first - 1 for at in stops),
                is_answer=passage.has_answer,
                is_generated=bool(passage.generated),
            )
            targets = targets[len(scored) :]

    def _assistant_tokens(self, passage: Passage, scored: ScoredText) -> tuple[list[int], list[int], set[int]]:
        """The text's ids; the indexes of those that the assistant says; and among them, those that end an answer."""
        ids, targets, stops = self.start_for(passage), list[int](), set[int]()
        encoded = self.tokenizer(scored.text, add_special_tokens=False, return_offsets_mapping=self.tokenizer.is_fast)
        offsets = encoded.get("offset_mapping") or [(0, len(scored.text))] * len(encoded.input_ids)
        numbered, ids = list(enumerate(offsets, len(ids))), ids + encoded.input_ids
        for span in filter(None, scored.spans):
            inside = [at for at, (left, right) in numbered if max(left + 1, right) > span.start and left < span.stop]
            targets += inside
            if inside and passage.is_chat and not (passage.is_cut and span is scored.spans[-1]):
                ends = (at for at in (inside[-1], inside[-1] + 1) if at < len(ids) and ids[at] in self.stop_ids)
                stops |= {next(ends, 0)} - {0}
        return ids, sorted({*targets, *stops}), stops

    def _sequence_to_sequence(self, passage: Passage) -> Iterator[Example]:
        source, target = (passage.context, passage.scored) if passage.context else _halves(passage.scored)
        if not (ids := self._generated_ids(passage)):
            ids = self.tokenizer(text_target=target, add_special_tokens=False).input_ids
            if ids and passage.has_answer:
                ids += self.stop_ids[:1]
        # A batch may pad the decoder's side by one, and that too needs a position.
        for first in range(0, len(ids), size := min(self.window - 1, BATCH_TOKENS)):
            part = ids[first : first + size]
            yield Example(
                {ENCODER: self._truncated(source), DECODER: [self.decoder_start, *part[:-1]]},
                positions=list(range(len(part))),
                targets=part,
                stops=frozenset([len(ids) - first - 1] if passage.context and ids[-1] in self.stop_ids else []),
                is_answer=passage.has_answer,
                is_generated=bool(passage.generated),
            )

    def _bidirectional(self, passage: Passage) -> Example:
        text = self.format.rendered(Passage.of(f"{passage.context}\n{passage.scored}".strip())).lstrip()
        if self.pooling:
            prompt = self.pooling.prompt_for(is_query=passage.is_prompt)
            ids = self._truncated((prompt + text).lower() if self.pooling.lowers_case else prompt + text)
            if not prompt or self.pooling.includes_prompt:
                return Example({ENCODER: ids})
            opening = self._truncated(prompt)
            skipped = len(opening) - (opening[-1] in self.tokenizer.all_special_ids)
            return Example({ENCODER: ids}, positions=list(range(skipped, len(ids))))
        ids = self._truncated(text)
        if self.kind != "masked" or self.tokenizer.mask_token_id is None:
            return Example({ENCODER: ids})
        special = set(self.tokenizer.all_special_ids)
        ordinary = [at for at, token in enumerate(ids) if token not in special]
        first = zlib.crc32(text.encode()) % max(min(_MASK_EVERY, len(ordinary)), 1)
        hidden = ordinary[first::_MASK_EVERY]
        masked = [self.tokenizer.mask_token_id if at in hidden else token for at, token in enumerate(ids)]
        return Example({ENCODER: masked}, positions=hidden, targets=[ids[at] for at in hidden])

    def _truncated(self, text: str) -> list[int]:
        return list(self.tokenizer(text, truncation=True, max_length=self.window).input_ids)


def _halves(text: str) -> tuple[str, str]:
    """An encoder-decoder reads the first half of a plain text, and is scored on the second."""
    middle = text.find(" ", len(text) // 2)
    middle = middle if middle > 0 else len(text) // 2
    return text[:middle], text[middle:].strip()
