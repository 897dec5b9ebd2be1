"""Fitted temperatures and their figures, for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.calibration.results import CalibrateResult, Figures, Fitted, SoupResult, TemperatureGroup, Trial, as_typed
from regraft.results import Estimate
from regraft.views.text import facts, names, next_step, table, text, wrote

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
    yield wrote(result.output, f"{result.source}, calibrated on {_counts(result)}")
    yield from _fit(result)
    yield next_step("report", result.output)


def show_soup(result: SoupResult) -> Iterator[RenderableType]:
    if result.weights is None:
        mixture = f"an average of {wording.listing(result.models)}, with weights from a {result.search} search"
    else:
        shares = zip(result.weights, result.models, strict=True)
        mixture = " + ".join(f"{weight:.3g} × {model}" for weight, model in shares if weight)
    yield wrote(result.output, f"{mixture}, calibrated on {_counts(result)}", dry_run=result.dry_run)
    if result.soup is None:
        return
    yield from _fit(result)
    if result.trials:
        yield text(f"\nThe search, on {wording.count(result.search_rows, 'row')}", "bold")
        yield table(["weights", "log loss", "accuracy", ""], (_trial(trial, result) for trial in result.trials))
    rows = f"the other {result.judged_rows:,} rows" if result.trials else "the same rows"
    yield text(f"\nThe soup and its parents, each recalibrated, on {rows}", "bold")
    lines = [("the soup", *_values(result.soup), "")] + [
        (parent.model, *_values(parent.figures), _interval(parent.log_loss_over_soup, "+z.3f"))
        for parent in result.parents
    ]
    yield table(["model", *_FIGURES, "log loss over the soup's"], lines)
    yield next_step("report", result.output)


def _trial(trial: Trial, result: SoupResult) -> list[str]:
    mark = "chosen" if trial.weights == result.weights else ""
    return [as_typed(trial.weights), f"{trial.log_loss:.4f}", f"{trial.accuracy:.1%}", mark]


def _values(figures: Figures) -> list[str]:
    scores = (figures.log_loss, figures.brier, figures.calibration_error)
    return [*(f"{score.value:.3f}" for score in scores), f"{figures.accuracy.value:.1%}"]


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
            ("log loss change", f"{_interval(change, '+z.3f')}: {verdict}"),
        ]
    )
    if fitted.groups:
        rows = [(group.name, f"{group.questions:,}", _temperature(group)) for group in fitted.groups[:_GROUPS_SHOWN]]
        more = len(fitted.groups) - len(rows)
        yield text("")
        yield table(
            ["type or bucket", "questions", "temperature"], [*rows, (f"and {more:,} more", "", "")] if more else rows
        )
    yield text("")
    headings = ["95% intervals", "before", f"after, {fitted.folds}-fold cross-validated"]
    yield table(headings, zip(_FIGURES, _cells(fitted.before), _cells(fitted.after), strict=True))


def _temperature(group: TemperatureGroup) -> str:
    if group.temperature is None:
        return "falls back"
    return f"at its bound, {group.temperature:.4g}" if group.at_bound else f"{group.temperature:.4g}"


def _cells(figures: Figures) -> list[str]:
    scores = (figures.log_loss, figures.brier, figures.calibration_error)
    return [*(_interval(score, ".3f") for score in scores), _interval(figures.accuracy, ".1%")]


def _interval(estimate: Estimate, form: str) -> str:
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"
