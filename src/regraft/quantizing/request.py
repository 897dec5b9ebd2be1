"""What `quantize` is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from regraft.checkpoint.gguf import GgufModel
from regraft.data.text import Text
from regraft.inputs import Model

USUAL_MIX = "Q4_K_M"


@dataclass(frozen=True)
class QuantizeRequest:
    to: str | None
    """None leaves the types to the template or the budget."""
    texts: Sequence[Text | None]
    """None stands for text that the model writes."""
    max_tokens: int | None
    context: int | None
    budget: int | None
    shard_size: int
    template: GgufModel | None
    base: Model | None
    """What the model was made from: the template's source, or weights that were quantized already."""
