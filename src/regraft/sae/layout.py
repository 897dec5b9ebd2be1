"""One description for an SAE, whichever library wrote it. It refers to tensors and holds none."""

from dataclasses import dataclass
from typing import Literal

from regraft.models.running.sites import Site
from regraft.tensors.value import Stored

Architecture = Literal["relu", "topk", "abstopk", "groupmax", "batchtopk", "jumprelu", "gated"]
Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]


@dataclass(frozen=True)
class Matrix:
    """A direction for each feature, stored as [features, width] or, if `transposed`, as [width, features]."""

    stored: Stored
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.spec.shape[::-1] if self.transposed else self.stored.spec.shape


@dataclass(frozen=True, kw_only=True)
class Layout:
    """With u the prepared input, a feature's pre-activation is gain·(u · encoder) + bias."""

    architecture: Architecture
    encoder: Matrix
    bias: Stored
    decoder: Matrix
    decoder_bias: Stored
    subtracts_bias: bool = True
    k: int | None = None
    threshold: Stored | None = None
    is_log_threshold: bool = False
    gate_bias: Stored | None = None
    log_gain: Stored | None = None
    scales_by_decoder_norm: bool = False
    normalisation: Normalisation = "none"
    center: bool = False
    input_scale: float | None = 1.0
    """None where the files say that there is one, but not what it is."""
    head: int | None = None
    """The one attention head that it reads."""
    site: Site | None = None
    trained_on: str | None = None
    obstacle: str | None = None
    """Why it cannot encode. Its directions serve for a bank all the same."""
    doubt: str | None = None
    """What had to be assumed about which features are active."""

    @property
    def features(self) -> int:
        return self.encoder.shape[0]

    @property
    def width(self) -> int:
        return self.encoder.shape[1]

    @property
    def ignores_mean(self) -> bool:
        """Whether a token's mean over the width is taken off before it is encoded."""
        return self.center or self.normalisation == "layer_norm"

    @property
    def stored(self) -> list[Stored]:
        vectors = (self.bias, self.decoder_bias, self.threshold, self.gate_bias, self.log_gain)
        return [self.encoder.stored, self.decoder.stored, *filter(None, vectors)]
