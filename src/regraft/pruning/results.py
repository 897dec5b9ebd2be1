"""What `regraft prune` returns."""

from typing import Literal

from regraft.fitting.results import FitReport, TextScore
from regraft.results import Record, Result

GENERAL = "general text"
"""The source of the last text in a result's `fit`. It is built in, and nothing is chosen or fitted on it."""


class Kept(Record):
    kept: int
    of: int


class KeptLayers(Kept):
    dropped: list[int] = []
    """By their old numbers. A dry run has chosen none."""


class KeptExperts(Kept):
    by_layer: dict[str, list[int]] = {}
    """The old numbers of those that each layer keeps."""
    tried: dict[str, float] = {}
    """For each way of scoring them, the divergence of its choice on validation text. The least was taken."""


class Lengthening(Record):
    """How much more one text takes with the smaller vocabulary, as shares of what it took."""

    tokens: float
    bits: float | None
    """To predict it. Only a model that generates has this."""


class KeptTokens(Kept):
    lengthening: list[Lengthening] = []
    """There is one for each text."""


class PlainQuantization(Record):
    """The whole model with every matrix rounded to nearest, in the widest type that is no larger than the output."""

    type: str
    size: int
    scores: list[TextScore] = []
    """There is one for each text. A dry run has none."""


class PruneResult(Result):
    command: Literal["prune"] = "prune"
    model: str
    output: str
    dry_run: bool
    architecture: str | None
    size: int
    """Of the output, without its receipt."""
    share: float
    """The bytes of its weights, as a share of the model's."""
    layers: KeptLayers | None
    experts: KeptExperts | None
    vocabulary: KeptTokens | None
    fit: FitReport
    """Against the whole model, on held-out text: the cut, each repair, and last the smaller vocabulary."""
    quantized: PlainQuantization

    @property
    def kept(self) -> list[str]:
        parts = {"layers": self.layers, "experts": self.experts, "tokens": self.vocabulary}
        return [f"{part.kept:,} of {part.of:,} {name}" for name, part in parts.items() if part]
