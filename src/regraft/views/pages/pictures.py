"""The pictures that suit each result. The first is the one that its page leads with."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import singledispatch
from itertools import pairwise

from regraft import wording
from regraft.calibration.results import CalibrateResult, Fitted, SoupResult
from regraft.checks.results import CompareResult, DiffResult
from regraft.fitting.results import FitReport
from regraft.lora.results import ExtractResult, RewriteResult
from regraft.merging.moe.results import MoeResult
from regraft.merging.results import MergeResult
from regraft.pruning.results import PruneResult
from regraft.quantizing.results import QuantizeResult
from regraft.results import Result
from regraft.sae.results import BankResult, FeatureWindows, ScanResult, ShowResult
from regraft.views.fits import is_measured
from regraft.views.pages import compare_pictures, fit_pictures, weight_pictures
from regraft.views.pages.charts import SHARE, Axis, Bar, Highlights, Picture, Series, bars, plot
from regraft.views.text import short_names
from regraft.vocab.results import AuditResult, TransplantResult


@singledispatch
def pictures_of(result: Result) -> Iterator[Picture]:
    yield from ()


@pictures_of.register
def _diff(result: DiffResult) -> Iterator[Picture]:
    changes = {tensor.name: tensor.relative for tensor in result.tensors if tensor.relative is not None}
    yield from weight_pictures.by_layer("Change by layer and module, relative to the base", changes)
    yield from weight_pictures.spectra(result.tensors)


@pictures_of.register
def _extract(result: ExtractResult) -> Iterator[Picture]:
    if is_measured(result.fit):
        yield from _fit(result.fit, result.output)
    chosen = [(result.rank, result.error)] if result.rank and result.error is not None else []
    yield from plot(
        "Error against rank",
        "What a plain SVD of each rank leaves of the change. The dot is this adapter, at its most common rank.",
        Axis("rank", is_whole=True),
        Axis("error in the weights", SHARE.form, covers=(0, 1)),
        [Series("a plain SVD", list(enumerate(result.error_by_rank))), Series("this adapter", chosen, "dots")],
    )
    yield from weight_pictures.spectra(result.modules)
    yield from _module_errors(result)


@pictures_of.register
def _rewrite(result: RewriteResult) -> Iterator[Picture]:
    if is_measured(result.fit):
        yield from _fit(result.fit, result.output)
    else:
        yield from _module_errors(result)


@pictures_of.register
def _prune(result: PruneResult) -> Iterator[Picture]:
    if is_measured(result.fit):
        yield from fit_pictures.pruned_and_quantized(result)


@pictures_of.register
def _compare(result: CompareResult) -> Iterator[Picture]:
    row, *others = result.rows
    if others:
        yield from compare_pictures.distances(result)
    yield from compare_pictures.hidden_states(result)
    if not others:
        reference, model = short_names([result.a, row.model])
        yield from compare_pictures.bits_per_byte({reference: row.bits_per_byte_a, model: row.bits_per_byte_b}, model)
        yield from compare_pictures.worst_passages(row)
    yield from compare_pictures.answers(result)


@pictures_of.register
def _merge(result: MergeResult) -> Iterator[Picture]:
    if is_measured(result.fit):
        yield from _fit(result.fit, result.output)
    else:
        yield from weight_pictures.varying_parameters(result)
        yield from weight_pictures.constant_weights(result)


@pictures_of.register
def _moe(result: MoeResult) -> Iterator[Picture]:
    if is_measured(result.fit):
        yield from _fit(result.fit, result.output)
    rows = [Bar(expert.model, expert.outside_mlps) for expert in result.experts if expert.outside_mlps is not None]
    caption = "The share of each model's change that lies outside its MLPs, in layers that all experts have in common."
    yield from bars("What an expert cannot hold", caption, [("", rows)], SHARE.form, full=1)


@pictures_of.register
def _quantize(result: QuantizeResult) -> Iterator[Picture]:
    files = sorted(result.files, key=lambda file: file.size)
    if is_measured(result.fit):
        yield from fit_pictures.divergence_against_size(result) if files[1:] else _fit(result.fit, result.output)
    elif files[1:]:
        rows = [Bar(f"{file.label}, {wording.size(file.size)}", file.error) for file in files if file.error is not None]
        caption = "What rounding changed, relative to the weights. Shorter is closer."
        yield from bars("Error in the weights", caption, [("", rows)], wording.percent)
    errors = {tensor.name: tensor.error for tensor in result.tensors if tensor.error}
    which = f", in {result.files[0].label}" if files[1:] else ""
    yield from weight_pictures.by_layer(f"Error by layer and module{which}", errors)


@pictures_of.register
def _calibrate(result: CalibrateResult) -> Iterator[Picture]:
    yield from _reliability(result)


@pictures_of.register
def _soup(result: SoupResult) -> Iterator[Picture]:
    is_sweep = result.search == "sweep"
    points = [(trial.weights[-1] if is_sweep else at, trial.log_loss) for at, trial in enumerate(result.trials, 1)]
    chosen = [point for point, trial in zip(points, result.trials, strict=True) if trial.weights == result.weights]
    yield from plot(
        "The sweep" if is_sweep else "The greedy search",
        f"Each candidate is recalibrated, on {wording.count(result.search_rows, 'row')}. Lower is better.",
        Axis(f"the share of {short_names(result.models)[-1]}") if is_sweep else Axis("candidate", is_whole=True),
        Axis("log loss"),
        [Series("candidates", points, "joined"), Series("chosen", chosen, "dots")],
    )
    yield from _reliability(result)


@pictures_of.register
def _vocabulary(result: TransplantResult | AuditResult) -> Iterator[Picture]:
    if scores := result.scores:
        base, output = short_names([result.base, result.output])
        estimates = {base: scores.before, output: scores.after, "with mean rows": scores.mean_rows}
        yield from compare_pictures.bits_per_byte(estimates, output)
    for norms in result.norms:
        counts = {f"{sum(norms.shared):,} shared": norms.shared, f"{sum(norms.new):,} new": norms.new}
        yield from plot(
            "Norms of the new and the shared rows",
            f"In {norms.tensor}. New rows should lie among the shared ones; the base's median is {norms.usual:.3g}.",
            Axis("norm", lambda value: f"{value:.3g}", is_log=True),
            Axis("share of the rows", SHARE.form, covers=(0,)),
            [
                _histogram(name, norms.edges, (count / sum(bins) for count in bins))
                for name, bins in counts.items()
                if any(bins)
            ],
        )


@pictures_of.register
def _scan(result: ScanResult) -> Iterator[Picture]:
    counts: Counter[int] = Counter()
    for power, count in result.firing_rates.items():
        counts[min(round(2 * float(power)), -1)] += count  # The last bin includes 100%.
    halves = range(min(counts, default=0), max(counts, default=-1) + 2)
    yield from plot(
        "How often the features fire",
        f"{len(result.dead):,} of {wording.count(result.features, 'feature')} never fired, and are not shown.",
        Axis("share of the tokens", lambda share: f"{100 * share:.3g}%", is_log=True),
        Axis("features", is_whole=True),
        [_histogram("features", (10 ** (half / 2) for half in halves), (counts.get(half, 0) for half in halves))],
    )
    yield from _windows(result.samples)


@pictures_of.register
def _bank(result: BankResult) -> Iterator[Picture]:
    yield from _windows(result.samples)


@pictures_of.register
def _features(result: ShowResult) -> Iterator[Picture]:
    yield from _windows(result.features)


def _fit(fit: FitReport, output: str) -> Iterator[Picture]:
    yield from fit_pictures.before_and_after(fit, short_names([output])[0])
    yield from fit_pictures.step_by_step(fit)


def _module_errors(result: ExtractResult | RewriteResult) -> list[Picture]:
    errors = {f"{module.name}.": module.error for module in result.modules}
    return weight_pictures.by_layer("Error by layer and module", errors)


def _windows(features: Iterable[FeatureWindows]) -> Iterator[Picture]:
    for feature in (feature for feature in features if feature.windows and feature.peak > 0):
        lines = []
        for window in feature.windows:
            shares = ((activation or 0) / feature.peak for activation in window.activations)
            pieces = (piece.replace("\n", "\\n") for piece in window.pieces)
            lines.append((f"{window.peak:.3g}", list(zip(pieces, shares, strict=True))))
        rate = (
            "" if feature.firing_rate is None else f" It is active on {wording.percent(feature.firing_rate)} of tokens."
        )
        yield Highlights(f"Feature {feature.feature}", f"Its top windows, each with its peak.{rate}", lines)


def _reliability(fitted: Fitted) -> list[Picture]:
    sides = {"before": fitted.before, "after": fitted.after}
    curves = {name: [(at.confidence, at.accuracy) for at in side.reliability] for name, side in sides.items() if side}
    return plot(
        "Reliability",
        "On the dashed line, answers are right as often as the model says. A dot is a bin of answers.",
        Axis("confidence", SHARE.form, covers=(0, 1)),
        Axis("accuracy", SHARE.form, covers=(0, 1)),
        [Series("", [(0, 0), (1, 1)], "rule"), *(Series(name, curve, "joined") for name, curve in curves.items())],
    )


def _histogram(name: str, edges: Iterable[float], heights: Iterable[float]) -> Series:
    bins = list(zip(pairwise(edges), heights, strict=False))
    outline = [(edge, height) for pair, height in bins for edge in pair]
    return Series(name, [(outline[0][0], 0), *outline, (outline[-1][0], 0)] if outline else [], "steps")
