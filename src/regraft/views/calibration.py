"""Fitted temperatures and their figures, for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.calibration.results import CalibrateResult, Figures, Fitted, Group
from regraft.checks.results import Estimate
from regraft.views.text import facts, names, next_step, table, text

_FIGURES = ("log loss", "Brier score", "calibration error", "accuracy")
_GROUPS_SHOWN = 20
_HOMES = {
    "logits": "in calibration.json, for regraft.Calibration",
    "multiple choice": "in calibration.json, for regraft.Calibration; the weights do not hold it",
    "decision": "in rl_agent_config.json",
}


def show_calibrate(result: CalibrateResult) -> Iterator[RenderableType]:
    if result.dry_run:
        yield text(f"Dry run: {result.source} can be calibrated on {_counts(result)} into {result.output}", "bold")
        return
    yield text(f"Wrote {result.output}: {result.source}, calibrated on {_counts(result)}", "bold")
    yield from _fit(result)
    yield next_step("verify", result.output)


def _counts(fitted: Fitted) -> str:
    rows = wording.count(fitted.rows, "row")
    if fitted.kind == "decision":
        return f"{wording.count(fitted.questions, 'question')} from {rows}"
    return f"{fitted.questions:,} of {rows}" if fitted.skipped else rows


def _fit(fitted: Fitted) -> Iterator[RenderableType]:
    if not (fitted.calibration and fitted.before and fitted.after and fitted.log_loss_change):
        return
    change = fitted.log_loss_change
    verdict = "a clear gain" if change.high < 0 else "a clear loss" if change.low > 0 else "within the noise"
    yield facts(
        [
            ("temperature", f"{fitted.calibration.temperature:.4g} ({fitted.calibration.link})"),
            ("saved", _HOMES.get(fitted.kind) or f"folded into {names(fitted.head)}"),
            ("log loss change", f"{_interval(change, '+.3f')}: {verdict}"),
        ]
    )
    if fitted.groups:
        rows = [(group.name, f"{group.questions:,}", _temperature(group)) for group in fitted.groups[:_GROUPS_SHOWN]]
        more = len(fitted.groups) - len(rows)
        yield text("")
        yield table(
            ["type or bucket", "questions", "temperature"], rows + [(f"and {more:,} more", "", "")] * bool(more)
        )
    yield text("")
    headings = ["95% intervals", "before", f"after, {fitted.folds}-fold cross-validated"]
    yield table(headings, zip(_FIGURES, _cells(fitted.before), _cells(fitted.after), strict=True))


def _temperature(group: Group) -> str:
    if group.temperature is None:
        return "too few; falls back"
    return f"{'at its bound, ' * group.at_bound}{group.temperature:.4g}"


def _cells(figures: Figures) -> list[str]:
    scores = (figures.log_loss, figures.brier, figures.calibration_error)
    return [*(_interval(score, ".3f") for score in scores), _interval(figures.accuracy, ".1%")]


def _interval(estimate: Estimate, form: str) -> str:
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"
