"""What `merge` returns."""

from typing import Literal

from regraft.fitting.results import FitReport
from regraft.results import Record, Result

Values = dict[str, bool | int | float]


class TensorSource(Record):
    model: str
    tensor: str
    parameters: Values = {}


class TensorPlan(Record):
    name: str
    action: Literal["merged", "copied", "fitted"]
    """A fitted tensor started from its sources, and was then changed on text."""
    dtype: str
    shape: tuple[int, ...]
    sources: list[TensorSource]
    base: TensorSource | None = None
    parameters: Values = {}
    """Those that all the sources share."""
    reason: str | None = None
    """Why the method was not used."""


class MergeResult(Result):
    command: Literal["merge"] = "merge"
    output: str
    dry_run: bool
    method: str
    models: list[str]
    """Those that give weights, the base among them."""
    base: str | None
    files_from: str
    """The model that gave the tokenizer, the chat template and the generation config."""
    architecture: str | None = None
    """The class that the output's config names."""
    recipe: str
    dtype: str
    size: int
    shards: int
    memory: int
    """A `--memory` that the merge runs in."""
    tensors: list[TensorPlan]
    dropped: list[str]
    spared: list[str]
    """These tensors stayed wider than `dtype`."""
    lost_to_rounding: float | None = None
    """The rounding error as a share of the change from the base, or from the nearest model. A sample estimates it."""
    fit: FitReport | None = None
    """It is there if the merge was fitted to text or to a score. `recipe` is then the one that the search chose."""
