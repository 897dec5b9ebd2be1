"""What `soup` returns."""

from typing import Literal

from regraft.calibration.results import Figures, Fitted
from regraft.checks.results import Estimate
from regraft.results import Record, Result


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
