"""What `calibrate` and `soup` return."""

from collections.abc import Iterable
from typing import Literal

from regraft.calibration.temperatures import Calibration
from regraft.results import Estimate, Record, Result

Kind = Literal["logits", "classifier", "multiple choice", "decision"]


class Bin(Record):
    """One point of a reliability curve."""

    low: float
    high: float
    predictions: int
    confidence: float
    accuracy: float


class Figures(Record):
    log_loss: Estimate
    brier: Estimate
    calibration_error: Estimate
    accuracy: Estimate
    reliability: list[Bin]
    """The bins that are not empty."""


class TemperatureGroup(Record):
    """The questions of one type or bucket."""

    name: str
    level: Literal["type", "bucket"]
    questions: int
    temperature: float | None
    """None where it falls back: there were too few, or a value of its own was worse."""
    at_bound: bool


class Fitted(Record):
    """A fit and its figures. A dry run has only the counts."""

    kind: Kind
    rows: int
    questions: int
    """Those that were fitted. A decision model's row may ask several."""
    skipped: int = 0
    """Questions that could not be encoded."""
    truncated: int = 0
    temperature: float | None = None
    at_bound: bool = False
    """Whether any of the temperatures hit a bound."""
    groups: list[TemperatureGroup] = []
    calibration: Calibration | None = None
    folds: int | None = None
    before: Figures | None = None
    """Under the temperatures that a decision model came with; for anything else, under none."""
    after: Figures | None = None
    """Each row under temperatures that were fitted without it."""
    log_loss_change: Estimate | None = None
    head: list[str] = []
    """The tensors that the temperature was folded into."""
    head_error: float | None = None
    """How far the saved head puts the logits from the original ones over T, as a share of the largest."""


class CalibrateResult(Fitted, Result):
    command: Literal["calibrate"] = "calibrate"
    source: str
    """The model, or the file of logits."""
    output: str
    dry_run: bool


class Trial(Record):
    """One candidate, recalibrated. Its figures are cross-validated, on the rows of the search."""

    weights: list[float]
    temperature: float
    log_loss: float
    accuracy: float


class Parent(Record):
    """One of the averaged models, recalibrated as the soup is."""

    model: str
    temperature: float
    figures: Figures
    log_loss_over_soup: Estimate
    """Below 0 where the parent is better."""


class SoupResult(Fitted, Result):
    command: Literal["soup"] = "soup"
    models: list[str]
    output: str
    dry_run: bool
    search: Literal["sweep", "greedy"] | None
    weights: list[float] | None
    """They sum to 1. None in a dry run that would search."""
    trials: list[Trial] = []
    """A sweep's by the second model's share; a greedy search's in the order they were tried."""
    search_rows: int = 0
    judged_rows: int = 0
    """Those that had no part in choosing the weights. `soup` and `parents` hold figures on these alone."""
    soup: Figures | None = None
    parents: list[Parent] = []
    better_parent: str | None = None
    """The best parent, if its log loss is below the soup's."""


def as_typed(weights: Iterable[float]) -> str:
    return ",".join(f"{weight:.3g}" for weight in weights)
