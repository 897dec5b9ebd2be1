"""What `moe` returns."""

from typing import Literal

from regraft.results import Record, Result


class ExpertFit(Record):
    """The mixture on the held-out part of one expert's text."""

    text: str
    held_out: int
    """So many passages were never fitted to."""
    routed: float
    """It is the share of the scored tokens, over all layers, for which the router puts this expert first."""
    kl: float
    """It is the mean KL divergence from the expert's own model, in nats."""
    exact: float | None
    dense_exact: float | None
    """These are the shares of the answers that the mixture and the expert's own model reproduce."""


class ExpertReport(Record):
    model: str
    is_shared: bool = False
    outside_mlps: float | None = None
    """It is the share of the model's squared change from the base that lies outside its MLPs, if it has a change."""
    fit: ExpertFit | None = None


class MoeResult(Result):
    command: Literal["moe"] = "moe"
    output: str
    dry_run: bool
    architecture: str
    base: str
    experts: list[ExpertReport]
    experts_per_token: int
    gate_mode: str
    shared_layers: Literal["base", "mean", "fitted"]
    """It says where attention comes from. Unless that is the base, the norms and embeddings are the experts' mean."""
    recipe: str
    dtype: str
    size: int
    shards: int
