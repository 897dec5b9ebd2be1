"""regraft: checkpoint surgery that proves its work.

Each command is a function of the same name, which takes the same options and returns the result that the command
prints. Only the names in `__all__` are public. They are imported on first use, because torch costs seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from regraft.version import __version__

if TYPE_CHECKING:
    from regraft.calibration.results import CalibrateResult, SoupResult
    from regraft.calibration.temperatures import Calibration
    from regraft.checks.results import CompareResult, DiffResult, InspectResult, VerifyResult
    from regraft.commands.adapter import adapter_bind, adapter_check, adapter_combine, adapter_convert, adapter_resize
    from regraft.commands.apply import apply
    from regraft.commands.audit import audit
    from regraft.commands.calibrate import calibrate
    from regraft.commands.compare import compare
    from regraft.commands.diff import diff
    from regraft.commands.extract import extract
    from regraft.commands.inspect import inspect
    from regraft.commands.merge import merge
    from regraft.commands.moe import moe
    from regraft.commands.prune import prune
    from regraft.commands.quantize import quantize
    from regraft.commands.report import report
    from regraft.commands.sae import sae_bank, sae_scan, sae_score, sae_show
    from regraft.commands.soup import soup
    from regraft.commands.transplant import transplant
    from regraft.commands.verify import verify
    from regraft.errors import RegraftError
    from regraft.lora.live.base import fingerprint
    from regraft.lora.live.callback import BindingCallback
    from regraft.lora.live.record import AdapterRecord
    from regraft.lora.live.training import TrainingState
    from regraft.lora.results import ApplyResult, BindResult, CheckResult, ConvertResult, ExtractResult, RewriteResult
    from regraft.merging.methods.registry import merge_method
    from regraft.merging.moe.results import MoeResult
    from regraft.merging.results import MergeResult
    from regraft.pruning.results import PruneResult
    from regraft.quantizing.results import QuantizeResult
    from regraft.sae.dataset import Bank
    from regraft.sae.results import BankResult, ScanResult, ScoreResult, ShowResult
    from regraft.views.report import ReportResult
    from regraft.vocab.results import AuditResult, TransplantResult

__all__ = [
    "AdapterRecord",
    "ApplyResult",
    "AuditResult",
    "Bank",
    "BankResult",
    "BindResult",
    "BindingCallback",
    "CalibrateResult",
    "Calibration",
    "CheckResult",
    "CompareResult",
    "ConvertResult",
    "DiffResult",
    "ExtractResult",
    "InspectResult",
    "MergeResult",
    "MoeResult",
    "PruneResult",
    "QuantizeResult",
    "RegraftError",
    "ReportResult",
    "RewriteResult",
    "ScanResult",
    "ScoreResult",
    "ShowResult",
    "SoupResult",
    "TrainingState",
    "TransplantResult",
    "VerifyResult",
    "__version__",
    "adapter_bind",
    "adapter_check",
    "adapter_combine",
    "adapter_convert",
    "adapter_resize",
    "apply",
    "audit",
    "calibrate",
    "compare",
    "diff",
    "extract",
    "fingerprint",
    "inspect",
    "merge",
    "merge_method",
    "moe",
    "prune",
    "quantize",
    "report",
    "sae_bank",
    "sae_scan",
    "sae_score",
    "sae_show",
    "soup",
    "transplant",
    "verify",
]

_HOMES = {
    "calibration.results": ["CalibrateResult", "SoupResult"],
    "calibration.temperatures": ["Calibration"],
    "checks.results": ["CompareResult", "DiffResult", "InspectResult", "VerifyResult"],
    "commands.adapter": ["adapter_bind", "adapter_check", "adapter_combine", "adapter_convert", "adapter_resize"],
    "commands.apply": ["apply"],
    "commands.audit": ["audit"],
    "commands.calibrate": ["calibrate"],
    "commands.compare": ["compare"],
    "commands.diff": ["diff"],
    "commands.extract": ["extract"],
    "commands.inspect": ["inspect"],
    "commands.merge": ["merge"],
    "commands.moe": ["moe"],
    "commands.prune": ["prune"],
    "commands.quantize": ["quantize"],
    "commands.report": ["report"],
    "commands.sae": ["sae_bank", "sae_scan", "sae_score", "sae_show"],
    "commands.soup": ["soup"],
    "commands.transplant": ["transplant"],
    "commands.verify": ["verify"],
    "errors": ["RegraftError"],
    "lora.live.callback": ["BindingCallback"],
    "lora.live.base": ["fingerprint"],
    "lora.live.record": ["AdapterRecord"],
    "lora.live.training": ["TrainingState"],
    "lora.results": ["ApplyResult", "BindResult", "CheckResult", "ConvertResult", "ExtractResult", "RewriteResult"],
    "merging.methods.registry": ["merge_method"],
    "merging.moe.results": ["MoeResult"],
    "merging.results": ["MergeResult"],
    "pruning.results": ["PruneResult"],
    "quantizing.results": ["QuantizeResult"],
    "sae.dataset": ["Bank"],
    "sae.results": ["BankResult", "ScanResult", "ScoreResult", "ShowResult"],
    "views.report": ["ReportResult"],
    "vocab.results": ["AuditResult", "TransplantResult"],
}

if not TYPE_CHECKING:  # Seen by a type checker, this would make every misspelt name valid.

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
