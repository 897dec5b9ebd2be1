"""Results for people: the terminal and the HTML pages."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

from rich.console import RenderableType

View = Callable[[Any], Iterable[RenderableType]]

VIEWS = {
    "inspect": "checks.show_inspect",
    "diff": "checks.show_diff",
    "compare": "compare.show_compare",
    "verify": "checks.show_verify",
    "report": "report.show_report",
    "extract": "lora.show_extract",
    "apply": "lora.show_apply",
    "adapter bind": "adapters.show_bind",
    "adapter check": "adapters.show_check",
    "adapter convert": "adapters.show_convert",
    "adapter combine": "adapters.show_rewrite",
    "adapter resize": "adapters.show_rewrite",
    "merge": "merging.show_merge",
    "moe": "moe.show_moe",
    "calibrate": "calibration.show_calibrate",
    "soup": "calibration.show_soup",
    "transplant": "vocab.show_transplant",
    "audit": "vocab.show_audit",
    "prune": "pruning.show_prune",
    "quantize": "quantizing.show_quantize",
    "sae scan": "sae.show_scan",
    "sae bank": "sae.show_bank",
    "sae score": "sae.show_score",
    "sae show": "sae.show_features",
}
"""Each command's view, by name, so that a command imports no other's result types."""


def view_of_command(command: str) -> View:
    module, _, function = VIEWS[command].partition(".")
    view: View = getattr(import_module(f"{__name__}.{module}"), function)
    return view
