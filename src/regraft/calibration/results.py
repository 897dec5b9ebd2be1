"""What `calibrate` returns."""

from typing import Literal

from regraft.calibration.temperatures import Calibration
from regraft.checks.results import Estimate
from regraft.results import Record, Result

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


class Group(Record):
    """The questions of one type or bucket."""

    name: str
    level: Literal["type", "bucket"]
    questions: int
    temperature: float | None
    """None where there were too few, so that it falls back."""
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
    groups: list[Group] = []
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
