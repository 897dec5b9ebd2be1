"""What `moe` returns."""

from typing import Literal

from regraft.fitting.results import FitReport
from regraft.results import Record, Result


class ExpertReport(Record):
    model: str
    is_shared: bool = False
    outside_mlps: float | None = None
    """It is the share of the model's squared change from the base that lies outside its MLPs, if it has a change."""
    routed: float | None = None
    """On its held-out text, the share of the scored tokens, over all layers, for which the router puts it first."""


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
    """Where attention comes from. Only the receipts of earlier mixtures have `base`."""
    recipe: str
    dtype: str
    size: int
    shards: int
    fit: FitReport | None = None
