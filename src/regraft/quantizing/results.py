"""What `regraft quantize` returns."""

from typing import Literal

from regraft.results import Record, Result

LEAST_TOKENS = 256
COMPRESSED_TENSORS = ("fp8", "w4a16")


class QuantizedTensor(Record):
    name: str
    """As the output has it."""
    type: str
    elements: int
    size: int
    error: float | None = None
    """The norm of what rounding changed, over that of the weights. A dry run has none."""
    surviving: float | None = None
    """Where dequantized weights were changed: the share of that change that rounding keeps."""


class HeldOut(Record):
    """The mean KL divergence from the unquantized model, on text that nothing was fitted to."""

    kl: float
    nearest_kl: float
    """With the same types, and every weight rounded to the nearest code as without text."""
    tokens: int
    fitted_tokens: int


class QuantizeResult(Result):
    command: Literal["quantize"] = "quantize"
    model: str
    output: str
    to: str
    dry_run: bool
    size: int
    """Of the output, without its receipt."""
    error: float | None
    tensors: list[QuantizedTensor]
    unquantized: list[QuantizedTensor] = []
    """Those that compressed-tensors keeps as they were. A GGUF has all of its own in `tensors`."""
    dropped: list[str]
    held_out: HeldOut | None = None
    architecture: str | None = None
    """GGUF's name for it."""
    stop_tokens: list[str] = []
    has_chat_template: bool = False

    @property
    def bits_per_weight(self) -> float:
        """Over all the weights in the output, the unquantized ones too."""
        tensors = [*self.tensors, *self.unquantized]
        return 8 * sum(tensor.size for tensor in tensors) / sum(tensor.elements for tensor in tensors)
