"""Passages as a model's inputs, and batches of them."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor

from regraft.data.text import Passage
from regraft.errors import RegraftError
from regraft.models.configs import quietly
from regraft.models.running.pooling import Pooling

ModelKind = Literal["causal", "encoder-decoder", "masked", "classifier", "encoder", "embedding"]
"""An `encoder` predicts something for each token or frame, as a token classifier does."""

LONGEST_WINDOW = 512
BATCH_TOKENS = 512
"""Batches depend on the examples alone and never on memory, so that no figure does."""
WAVE_TOKENS = 16_384
"""The most tokens that go through the blocks of a streamed model together."""
_MEDIA_ELEMENTS = 160  # Of a processor's output, for each position of the hidden states, at the fewest.
_MASK_EVERY = 7  # About the 15% that masked language models are trained on.
_ENCODER, _DECODER = "input_ids", "decoder_input_ids"


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence."""

    ids: dict[str, list[int]]
    """By the name under which the model takes them."""
    positions: list[int] | None = None
    """The positions whose outputs count, in order. None stands for all."""
    targets: list[int] | None = None
    """The token that each of them should predict."""
    stops: frozenset[int] = frozenset()
    """Those of the positions that should predict the end of an answer."""
    is_answer: bool = False
    """Whether the targets answer a prompt, so that a model can be asked to reproduce them."""
    media: dict[str, Tensor] = field(default_factory=dict)
    """Further inputs, which are never padded: what a processor made of an image or a sound, or a pair's segments."""
    passage: int = 0
    """The index of the passage that it is, or is a window of."""

    @property
    def tokens(self) -> int:
        elements = sum(tensor.numel() for tensor in self.media.values() if tensor.is_floating_point())
        return sum(map(len, self.ids.values())) + elements // _MEDIA_ELEMENTS


@dataclass(frozen=True, eq=False)
class Batch:
    """Examples that run together, padded on the right. Any model with the same token ids can take it."""

    examples: tuple[Example, ...]

    @cached_property
    def masks(self) -> dict[str, Tensor]:
        """True at the real tokens of each input."""
        lengths = {name: [len(example.ids[name]) for example in self.examples] for name in self.examples[0].ids}
        widths = {name: max(sizes) for name, sizes in lengths.items()}
        # With unequal widths, the shape of an activation tells whether it is the encoder's or the decoder's.
        if _DECODER in widths and widths[_DECODER] == widths.get(_ENCODER) and len(self.examples) > 1:
            widths[_DECODER] += 1
        return {name: torch.arange(widths[name]) < torch.tensor(lengths[name])[:, None] for name in lengths}

    @cached_property
    def scored(self) -> Tensor | None:
        """True at the positions whose outputs count. A batch of images or sounds alone has none."""
        mask = self.masks.get(_DECODER, self.masks.get(_ENCODER))
        if mask is None or self.examples[0].positions is None:
            return mask
        scored = torch.zeros_like(mask)
        for row, example in zip(scored, self.examples, strict=True):
            row[example.positions] = True
        return scored

    @cached_property
    def targets(self) -> Tensor | None:
        """One for each scored position."""
        tokens = [token for example in self.examples for token in example.targets or ()]
        return torch.tensor(tokens) if tokens else None

    @cached_property
    def is_stop(self) -> Tensor:
        """Whether each of the targets ends an answer."""
        return torch.tensor([at in example.stops for example in self.examples for at in example.positions or ()])

    @property
    def tokens(self) -> int:
        return sum(example.tokens for example in self.examples)

    def inputs(self, pad: int, device: str) -> dict[str, Tensor]:
        """The arguments of a forward pass."""
        inputs = {name: torch.cat([one.media[name] for one in self.examples]) for name in self.examples[0].media}
        for name, mask in self.masks.items():
            tokens = torch.tensor([token for example in self.examples for token in example.ids[name]])
            inputs[name] = torch.full(mask.shape, pad).masked_scatter_(mask, tokens)
        if _ENCODER in self.masks and not self.masks[_ENCODER].all():
            inputs["attention_mask"] = self.masks[_ENCODER].long()
        return {name: tensor.to(device) for name, tensor in inputs.items()}

    def unpadded(self, activations: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each real token, and the index of the example that each row belongs to."""
        for mask in self.masks.values():
            if activations.ndim == 2 and len(activations) == mask.numel():
                activations = activations.reshape(*mask.shape, -1)
            elif activations.ndim == 3 and mask.shape != activations.shape[:2] == mask.T.shape:
                activations = activations.transpose(0, 1)
            if activations.shape[:2] == mask.shape and (activations.ndim > 2 or not activations.is_floating_point()):
                rows = activations.flatten(0, 1) if mask.all() else activations[mask.to(activations.device)]
                return rows, mask.nonzero()[:, 0]
        # Pooled states, patches and frames have no padding. A convolution has its channels second.
        is_map = activations.ndim == 4 and not self.masks
        rows = activations.movedim(1, -1).flatten(0, -2) if is_map else activations.reshape(-1, activations.shape[-1])
        return rows, torch.arange(len(rows)) * len(self.examples) // max(len(rows), 1)


def batched(examples: Sequence[Example], *, pads: bool = True, tokens: int = BATCH_TOKENS) -> list[Batch]:
    """Batches of about this many tokens, of examples that are alike in length. Without `pads` each runs alone."""
    waiting, batches = sorted(examples, key=lambda example: -example.tokens), []
    while waiting:
        count = max(tokens // max(waiting[0].tokens, 1), 1) if pads else 1
        batches.append(Batch(tuple(waiting[:count])))
        del waiting[:count]
    return batches


def batched_by_length(examples: Sequence[Example], tokens: int = BATCH_TOKENS) -> list[Batch]:
    """Batches of examples of equal length, which need no padding. The longest come first."""
    ordered = sorted(examples, key=lambda example: -example.tokens)
    groups = (list(group) for _, group in groupby(ordered, lambda example: [*map(len, example.ids.values())]))
    return [batch for group in groups for batch in batched(group, tokens=tokens)]


def waves(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    """As many batches at a time as go through the blocks together."""
    wave: list[Batch] = []
    tokens = 0
    for batch in batches:
        if wave and tokens + batch.tokens > WAVE_TOKENS:
            yield wave
            wave, tokens = [], 0
        wave.append(batch)
        tokens += batch.tokens
    if wave:
        yield wave


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """Turns passages into the examples that one kind of model is measured on."""

    label: str
    tokenizer: Any
    kind: ModelKind
    window: int
    stop_ids: tuple[int, ...]
    decoder_start: int
    pooling: Pooling | None

    def examples(self, passage: Passage) -> list[Example]:
        """A passage that is longer than the window gives several."""
        with quietly():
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
        text = self.rendered(passage, to_be_answered=True)
        ids = [*self.start_for(passage), *self.tokenizer(text, add_special_tokens=False).input_ids]
        return ids[self.window // 4 - self.window :]

    def scored_bytes(self, passage: Passage) -> int:
        is_split = self.kind == "encoder-decoder" and len(passage.turns) == 1
        return len((_halves(passage.scored)[1] if is_split else passage.scored).encode(errors="replace"))

    def rendered(self, passage: Passage, *, to_be_answered: bool = False) -> str:
        if not self._takes_template(passage):
            text = passage.separator.join(turn.content for turn in passage.turns)
            return text + passage.separator if to_be_answered else text
        messages = [{"role": turn.role, "content": turn.content} for turn in passage.turns]
        try:
            return str(
                self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=to_be_answered)
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise RegraftError(f"The chat template of {self.label} refuses a conversation: {error}") from error

    def start_for(self, passage: Passage) -> list[int]:
        """What precedes the text. A template writes its own start; plain text needs one to score its first token."""
        if self._takes_template(passage):
            return []
        starts = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.cls_token_id)
        return [token for token in starts if token is not None][:1]

    def decoded(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode([id_ for id_ in ids if id_ not in self.stop_ids], skip_special_tokens=True))

    def _takes_template(self, passage: Passage) -> bool:
        return passage.is_chat and bool(self.tokenizer.chat_template)

    def _generated_ids(self, passage: Passage) -> list[int]:
        """The very tokens that a model generated, if they mean the same here. Their text may tokenise otherwise."""
        ids = list(passage.generated)
        is_same = ids and max(ids) < len(self.tokenizer) and self.decoded(ids) == passage.turns[-1].content
        return ids if is_same else []

    def _causal(self, passage: Passage) -> Iterator[Example]:
        if answer := self._generated_ids(passage):
            ids = self.prompt_ids(passage.prompt) + answer
            scored = set(range(len(ids) - len(answer), len(ids)))
            stops = {len(ids) - 1} if answer[-1] in self.stop_ids else set()
        else:
            ids, scored = self._assistant_tokens(passage)
            ends = (at + 1 for at in scored if at + 1 < len(ids) and at + 1 not in scored)
            stops = {at for at in ends if ids[at] in self.stop_ids}
        # An answer that fits in one window gets as much of its prompt as there is room for.
        latest = max(max(scored | stops, default=0) - self.window, 0)
        start = latest if passage.context and latest < min(scored, default=0) else 0
        for first in range(start, len(ids) - 1, self.window):
            targets = sorted(at for at in scored | stops if first < at <= first + self.window)
            if targets:
                yield Example(
                    {_ENCODER: ids[first : targets[-1]]},
                    positions=[at - first - 1 for at in targets],
                    targets=[ids[at] for at in targets],
                    stops=frozenset(at - first - 1 for at in stops),
                    is_answer=passage.has_answer,
                )

    def _assistant_tokens(self, passage: Passage) -> tuple[list[int], set[int]]:
        """The whole passage's ids, and the indexes of those that the assistant says."""
        text, start = self.rendered(passage), self.start_for(passage)
        spans, cursor = [], 0
        for index, turn in enumerate(passage.turns):
            if turn.role == "assistant" and index and self._takes_template(passage):
                # A short answer, such as "a", would otherwise be found in the template's own words.
                before = self.rendered(Passage(passage.turns[:index], is_chat=True), to_be_answered=True)
                cursor = len(before) if text.startswith(before) else cursor
            if (begin := text.find(turn.content.strip(), cursor)) >= 0:
                cursor = begin + len(turn.content.strip())
                if turn.role == "assistant":
                    spans.append((begin, cursor))
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=self.tokenizer.is_fast)
        offsets = encoded.get("offset_mapping") or [(0, len(text))] * len(encoded.input_ids)
        scored = {
            index
            for index, (left, right) in enumerate(offsets, len(start))
            if any(left < end and right > begin for begin, end in spans)
        }
        return start + encoded.input_ids, scored

    def _sequence_to_sequence(self, passage: Passage) -> Iterator[Example]:
        source, target = (passage.context, passage.scored) if passage.context else _halves(passage.scored)
        if not (ids := self._generated_ids(passage)):
            ids = self.tokenizer(text_target=target, add_special_tokens=False).input_ids
            if ids and passage.context:
                ids += self.stop_ids[:1]
        for first in range(0, len(ids), self.window):
            part = ids[first : first + self.window]
            yield Example(
                {_ENCODER: self._truncated(source), _DECODER: [self.decoder_start, *part[:-1]]},
                positions=list(range(len(part))),
                targets=part,
                stops=frozenset([len(ids) - first - 1] if passage.context and ids[-1] in self.stop_ids else []),
                is_answer=passage.has_answer,
            )

    def _bidirectional(self, passage: Passage) -> Example:
        text = f"{passage.context}\n{passage.scored}".strip()
        if self.pooling:
            prompt = self.pooling.prompt_for(is_query=passage.is_prompt)
            ids = self._truncated((prompt + text).lower() if self.pooling.lowers_case else prompt + text)
            if not prompt or self.pooling.includes_prompt:
                return Example({_ENCODER: ids})
            opening = self._truncated(prompt)
            skipped = len(opening) - (opening[-1] in self.tokenizer.all_special_ids)
            return Example({_ENCODER: ids}, positions=list(range(skipped, len(ids))))
        ids = self._truncated(text)
        if self.kind != "masked" or self.tokenizer.mask_token_id is None:
            return Example({_ENCODER: ids})
        special = set(self.tokenizer.all_special_ids)
        ordinary = [at for at, token in enumerate(ids) if token not in special]
        first = zlib.crc32(text.encode(errors="replace")) % max(min(_MASK_EVERY, len(ordinary)), 1)
        hidden = ordinary[first::_MASK_EVERY]
        masked = [self.tokenizer.mask_token_id if at in hidden else token for at, token in enumerate(ids)]
        return Example({_ENCODER: masked}, positions=hidden, targets=[ids[at] for at in hidden])

    def _truncated(self, text: str) -> list[int]:
        return list(self.tokenizer(text, truncation=True, max_length=self.window).input_ids)


def _halves(text: str) -> tuple[str, str]:
    """An encoder-decoder reads the first half of a plain text, and is scored on the second."""
    middle = text.find(" ", len(text) // 2)
    middle = middle if middle > 0 else len(text) // 2
    return text[:middle], text[middle:].strip()
