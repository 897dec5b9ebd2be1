"""What `regraft quantize` returns."""

from collections.abc import Sequence
from typing import Literal

from regraft.fitting.results import FitReport
from regraft.results import Record, Result

COMPRESSED_TENSORS = ("fp8", "w4a16")
MIXED = "mixed"
IMATRIX = "imatrix.gguf"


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


class QuantizedFile(Record):
    """One GGUF of the model."""

    label: str
    """As in its name, and after the colon of `llama-cli -hf`: `Q4_K_M`, `3.5bpw` or `4GB`."""
    parts: list[str]
    """The names of its files. There are several if it is split."""
    size: int
    error: float | None
    tensors: list[QuantizedTensor]
    fit: FitReport | None = None

    @property
    def file(self) -> str:
        """The one to give to llama.cpp."""
        return self.parts[0]

    @property
    def bits_per_weight(self) -> float:
        return _bits_per_weight(self.tensors)


class QuantizeResult(Result):
    """In a ladder, `to`, `error`, `tensors` and `fit` are those of the first file."""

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
    """With `text`: the output against the unquantized model, on text that nothing was fitted to.

    In a dry run it has the cost of the whole ladder.
    """
    files: list[QuantizedFile] = []
    """The GGUFs: one for each of `to`, and then one for each `budget`."""
    mmproj: str | None = None
    """The file that holds the towers for images and audio."""
    imatrix: str | None = None
    architecture: str | None = None
    """GGUF's name for it."""
    stop_tokens: list[str] = []
    has_chat_template: bool = False

    @property
    def bits_per_weight(self) -> float:
        """Over all the weights of the model, the unquantized ones too."""
        return _bits_per_weight([*self.tensors, *self.unquantized])


def top1_agreement(fit: FitReport) -> float | None:
    """The output's, over the texts as they count in its mean divergence."""
    pairs = [(text.importance, score.top1_agreement) for text, score in zip(fit.texts, fit.final.scores, strict=True)]
    known = [(importance, share) for importance, share in pairs if importance and share is not None]
    return sum(weight * share for weight, share in known) / sum(weight for weight, _ in known) if known else None


def _bits_per_weight(tensors: Sequence[QuantizedTensor]) -> float:
    return 8 * sum(tensor.size for tensor in tensors) / sum(tensor.elements for tensor in tensors)
