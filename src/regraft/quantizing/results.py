"""What `regraft quantize` returns."""

from typing import Literal

from regraft.fitting.results import FitReport
from regraft.results import Record, Result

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
    fit: FitReport | None = None
    """With `text`: the output against the unquantized model, on text that nothing was fitted to."""
    architecture: str | None = None
    """GGUF's name for it."""
    stop_tokens: list[str] = []
    has_chat_template: bool = False

    @property
    def bits_per_weight(self) -> float:
        """Over all the weights in the output, the unquantized ones too."""
        tensors = [*self.tensors, *self.unquantized]
        return 8 * sum(tensor.size for tensor in tensors) / sum(tensor.elements for tensor in tensors)
