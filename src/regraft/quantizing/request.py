"""What `quantize` is asked to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # `--help` imports this module.
    from regraft.checkpoint.gguf import GgufModel
    from regraft.data.text import Text
    from regraft.inputs import Model

USUAL_MIX = "Q4_K_M"
UNNAMED = "model"


class SizeBudget(NamedTuple):
    label: str
    size: int = 0
    bits: float = 0
    """For each weight, in place of a size."""


class RungRequest(NamedTuple):
    """One file. With neither field, it has the template's types."""

    to: str | None = None
    """Beside a budget, the mix whose main type is the narrowest to use."""
    budget: SizeBudget | None = None


@dataclass(frozen=True)
class QuantizeRequest:
    rungs: Sequence[RungRequest]
    name: str | None
    texts: Sequence[Text | None]
    """As they were given. None stands for text that the model writes."""
    adds_self: bool
    """Whether a fit uses the model's own text too, or alone where it needs text and was given none."""
    max_tokens: int | None
    context: int | None
    shard_size: int | None
    template: GgufModel | None
    base: Model | None
    """What the model was made from: the template's source, or weights that were quantized already."""
