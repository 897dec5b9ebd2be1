"""What the LoRA operations return."""

from typing import Literal

from regraft.checks.results import SideChanges
from regraft.fitting.results import FitReport
from regraft.results import Record, Result


class ModuleFit(Record):
    name: str
    rank: int
    error: float
    """‖change − BA‖ / ‖change‖, with the factors as they are saved."""
    within_rounding: bool
    """Whether the error is no more than the rounding in the fine-tune's saved weights."""
    singular_values: list[float] = []
    """The change's leading ones; for a stack of experts, of the one that changed most."""
    noise_edge: float | None = None


class PatchSummary(Record):
    size: int
    elements: int
    """In the tensors that the patch covers."""
    corrected: int
    """Those that the factors alone would get wrong."""


class ExtractResult(Result):
    command: Literal["extract"] = "extract"
    base: str
    tuned: str
    output: str
    task_type: str | None
    compared: int
    """The number of tensors that the two models share."""
    sides: SideChanges
    carried: list[str]
    """The tensors that are stored whole."""
    dry_run: bool = False
    """In a dry run no weights are read, so the fields below are empty and `carried` has only what is new."""
    verdict: str | None = None
    rank: int | None = None
    """The most common rank."""
    error: float | None = None
    """Of all the modules together."""
    error_by_rank: list[float] = []
    """What a plain SVD would leave at rank 0, 1, ..., as far as the singular values are known."""
    worst_error: float | None = None
    worst_module: str | None = None
    parameters: int | None = None
    size: int | None = None
    modules: list[ModuleFit] = []
    left_out: list[str] = []
    """Changed tensors that the adapter does not hold."""
    patch: PatchSummary | None = None
    fit: FitReport | None = None
    """With `text`: base + adapter against the fine-tune, on text that was not fitted."""


class BindResult(Result):
    command: Literal["adapter bind"] = "adapter bind"
    base: str
    adapter: str
    output: str
    dry_run: bool
    fingerprint: str


class CheckResult(Result):
    command: Literal["adapter check"] = "adapter check"
    base: str
    adapter: str
    runtime: str | None
    ok: bool
    faults: list[str]
    bound: bool = False
    differing: list[str] = []
    """The tensors in which this base is not the adapter's own."""


class ConvertResult(Result):
    command: Literal["adapter convert"] = "adapter convert"
    base: str
    adapter: str
    output: str
    dry_run: bool
    source_format: str
    format: str
    files: list[str]
    """The weights files in the output."""
    modules: int
    size: int


class ModuleRank(Record):
    name: str
    rank: int
    error: float
    """‖exact change − BA‖ / ‖exact change‖, with the factors as they are saved."""


class RewriteResult(Result):
    command: Literal["adapter combine", "adapter resize"]
    adapters: list[str]
    weights: list[float]
    output: str
    file: str | None = None
    """The file in `output` that a loader is given, for a diffusion model's adapter."""
    dry_run: bool
    size: int
    error: float
    worst_error: float
    modules: list[ModuleRank]
    carried: list[str]
    left_out: list[str]
    fit: FitReport | None = None
    """It is there if the adapter was fitted to text. The errors are then distances from the adapters' mean."""


class ApplyResult(Result):
    command: Literal["apply"] = "apply"
    base: str
    adapter: str
    output: str
    dry_run: bool
    scale: float
    dtype: str
    size: int
    shards: int
    merged: list[str]
    """The tensors that got a low-rank change."""
    replaced: list[str]
    dropped: list[str]
    copied: int
    kept: list[str] = []
    """Those of the copied tensors that the model's class does not load, such as a draft head."""
    rounded: int = 0
    """The tensors that `base_as` rounded and the adapter does not change."""
    bound: bool = False
    spared: list[str]
    """The tensors that stayed wider than `dtype`."""
    lost_to_rounding: float | None = None
    """‖saved − exact‖ / ‖change‖, over the merged tensors."""
    fingerprint: str | None = None
    exact: bool = False
    """Whether a patch rebuilt the fine-tune, and the result matched its fingerprint."""
