"""A model's inputs, and batches of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor

ModelKind = Literal["causal", "encoder-decoder", "masked", "classifier", "encoder", "embedding"]
"""An `encoder` predicts something for each token or frame, as a token classifier does."""

DEFAULT_CONTEXT = 512
BATCH_TOKENS = 512
"""Batches depend on the examples alone and never on memory, so that no figure does."""
WAVE_TOKENS = 16_384
"""The most tokens that go through the blocks of a streamed model together."""
_MEDIA_ELEMENTS = 160  # Of a processor's output, for each position of the hidden states, at the fewest.
ENCODER, DECODER = "input_ids", "decoder_input_ids"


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
    is_generated: bool = False
    """Whether the reference model wrote them."""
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
        if DECODER in widths and widths[DECODER] == widths.get(ENCODER) and len(self.examples) > 1:
            widths[DECODER] += 1
        return {name: torch.arange(widths[name]) < torch.tensor(lengths[name])[:, None] for name in lengths}

    @cached_property
    def scored(self) -> Tensor | None:
        """True at the positions whose outputs count. A batch of images or sounds alone has none."""
        mask = self.masks.get(DECODER, self.masks.get(ENCODER))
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
        if ENCODER in self.masks and not self.masks[ENCODER].all():
            inputs["attention_mask"] = self.masks[ENCODER].long()
        return {name: tensor.to(device) for name, tensor in inputs.items()}

    def unpadded(self, activations: Tensor, chosen: Tensor | None = None) -> Tensor:
        """A copy, with a row for each real token or for those of them that have these indexes."""
        for mask in self.masks.values():
            if activations.ndim == 2 and len(activations) == mask.numel():
                activations = activations.reshape(*mask.shape, -1)
            elif activations.ndim == 3 and mask.shape != activations.shape[:2] == mask.T.shape:
                activations = activations.transpose(0, 1)
            if activations.shape[:2] == mask.shape and (activations.ndim > 2 or not activations.is_floating_point()):
                places = mask.flatten().nonzero()[:, 0]
                places = places if chosen is None else places[chosen.cpu()]
                return activations.flatten(0, 1).index_select(0, places.to(activations.device))
        # Pooled states, patches and frames have no padding. A convolution has its channels second.
        is_map = activations.ndim == 4 and not self.masks
        rows = activations.movedim(1, -1).flatten(0, -2) if is_map else activations.reshape(-1, activations.shape[-1])
        return rows.clone() if chosen is None else rows[chosen]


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


def tokens_in(items: Iterable[Example | Batch]) -> int:
    return sum(item.tokens for item in items)
