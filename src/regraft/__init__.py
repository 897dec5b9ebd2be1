"""regraft: checkpoint surgery that proves its work.

Each command is a function of the same name, which takes the same options and returns the result that the command
prints. Only the names in `__all__` are public. They are imported on first use, because torch costs seconds.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from regraft.version import __version__

if TYPE_CHECKING:
    from regraft.calibration.calibrate import calibrate
    from regraft.calibration.results import CalibrateResult
    from regraft.calibration.temperatures import Calibration
    from regraft.checks.compare import compare
    from regraft.checks.diff import diff
    from regraft.checks.inspect import inspect
    from regraft.checks.results import CompareResult, DiffResult, InspectResult, VerifyResult
    from regraft.checks.verify import verify
    from regraft.errors import RegraftError
    from regraft.lora.apply import apply
    from regraft.lora.editing.bind import adapter_bind
    from regraft.lora.editing.check import adapter_check
    from regraft.lora.editing.commands import adapter_combine, adapter_resize
    from regraft.lora.extract import extract
    from regraft.lora.live.callback import BindingCallback
    from regraft.lora.live.fingerprints import fingerprint
    from regraft.lora.live.record import AdapterRecord
    from regraft.lora.live.training import TrainingState
    from regraft.lora.results import ApplyResult, BindResult, CheckResult, ExtractResult, RewriteResult
    from regraft.merging.merge import merge
    from regraft.merging.methods.registry import merge_method
    from regraft.merging.results import MergeResult
    from regraft.sae.bank import sae_bank
    from regraft.sae.dataset import Bank
    from regraft.sae.results import BankResult, ScanResult, ScoreResult, ShowResult
    from regraft.sae.scan import sae_scan
    from regraft.sae.score import sae_score
    from regraft.sae.show import sae_show
    from regraft.views.report import ReportResult, report
    from regraft.vocab.audit import audit
    from regraft.vocab.results import AuditResult, TransplantResult
    from regraft.vocab.transplant import transplant
    from regraft.workflows.results import SoupResult
    from regraft.workflows.soup import soup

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
    "DiffResult",
    "ExtractResult",
    "InspectResult",
    "MergeResult",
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
    "checks.compare": ["compare"],
    "checks.diff": ["diff"],
    "checks.inspect": ["inspect"],
    "checks.results": ["CompareResult", "DiffResult", "InspectResult", "VerifyResult"],
    "checks.verify": ["verify"],
    "errors": ["RegraftError"],
    "lora.apply": ["apply"],
    "lora.editing.bind": ["adapter_bind"],
    "lora.editing.check": ["adapter_check"],
    "lora.editing.commands": ["adapter_combine", "adapter_resize"],
    "lora.extract": ["extract"],
    "lora.live.callback": ["BindingCallback"],
    "lora.live.fingerprints": ["fingerprint"],
    "lora.live.record": ["AdapterRecord"],
    "lora.live.training": ["TrainingState"],
    "lora.results": ["ApplyResult", "BindResult", "CheckResult", "ExtractResult", "RewriteResult"],
    "vocab.transplant": ["transplant"],
    "vocab.audit": ["audit"],
    "vocab.results": ["AuditResult", "TransplantResult"],
    "merging.merge": ["merge"],
    "merging.methods.registry": ["merge_method"],
    "merging.results": ["MergeResult"],
    "views.report": ["ReportResult", "report"],
    "calibration.calibrate": ["calibrate"],
    "calibration.temperatures": ["Calibration"],
    "calibration.results": ["CalibrateResult"],
    "workflows.soup": ["soup"],
    "workflows.results": ["SoupResult"],
    "sae.scan": ["sae_scan"],
    "sae.bank": ["sae_bank"],
    "sae.score": ["sae_score"],
    "sae.show": ["sae_show"],
    "sae.dataset": ["Bank"],
    "sae.results": ["BankResult", "ScanResult", "ScoreResult", "ShowResult"],
}

if not TYPE_CHECKING:  # Seen by a type checker, this would make every misspelt name valid.

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
