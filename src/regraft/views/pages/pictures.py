"""The pictures that suit each result."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import singledispatch
from itertools import pairwise

from regraft import wording
from regraft.calibration.results import CalibrateResult, Fitted, SoupResult
from regraft.checks.results import CompareResult, ComparisonRow, DiffResult, TensorChange
from regraft.fitting.results import FitReport, TextScore
from regraft.lora.results import ExtractResult, ModuleFit, RewriteResult
from regraft.merging.results import MergeResult
from regraft.pruning.results import PruneResult
from regraft.quantizing.results import QuantizeResult
from regraft.results import Estimate, Result
from regraft.sae.results import BankResult, FeatureWindows, ScanResult, ShowResult
from regraft.tensors.names import layers_of
from regraft.views.fits import measure_of, step_name, text_names
from regraft.views.pages.charts import Axis, Highlights, Picture, Series, heatmap, plot
from regraft.vocab.results import AuditResult, TransplantResult

_MOST_CURVES, _MOST_STRIPS = 200, 40
_PERCENT = Axis("", lambda share: f"{share:.0%}", covers=(0, 1))


@singledispatch
def pictures_of(result: Result) -> Iterator[Picture]:
    yield from ()


@pictures_of.register
def _diff(result: DiffResult) -> Iterator[Picture]:
    changes = {tensor.name: tensor.relative for tensor in result.tensors if tensor.relative is not None}
    yield from _by_layer("Change by layer and module, relative to the base", changes)
    yield from _spectra(result.tensors)


@pictures_of.register
def _extract(result: ExtractResult) -> Iterator[Picture]:
    chosen = [(result.rank, result.error)] if result.rank and result.error is not None else []
    yield from plot(
        "Error against rank",
        "What a plain SVD of each rank leaves of the change. The dot is this adapter, at its most common rank.",
        Axis("rank", is_whole=True),
        Axis("error in the weights", _PERCENT.form, covers=(0, 1)),
        [Series("a plain SVD", list(enumerate(result.error_by_rank))), Series("this adapter", chosen, "dots")],
    )
    yield from _spectra(result.modules)
    yield from _by_layer("Error by layer and module", {f"{module.name}.": module.error for module in result.modules})


@pictures_of.register
def _rewrite(result: RewriteResult) -> Iterator[Picture]:
    if result.fit:
        yield from _skills(result.fit)
        return
    yield from _by_layer("Error by layer and module", {f"{module.name}.": module.error for module in result.modules})


@pictures_of.register
def _prune(result: PruneResult) -> Iterator[Picture]:
    if not result.fit.steps:
        return
    models = {
        f"pruned, {wording.size(result.size)}": result.fit.final.scores,
        f"whole as {result.quantized.type}, {wording.size(result.quantized.size)}": result.quantized.scores,
    }
    yield from plot(
        "What it cost",
        f"The distance from {result.model} on each held-out text. Lower is closer.",
        Axis("", names=text_names(result.fit)),
        Axis(measure_of(result.fit), lambda value: f"{value:.2g}", covers=(0,)),
        [Series(name, list(enumerate(one.divergence for one in scores)), "dots") for name, scores in models.items()],
    )


@pictures_of.register
def _compare(result: CompareResult) -> Iterator[Picture]:
    several_texts = len({row.text for row in result.rows}) > 1
    yield from plot(
        "Where the hidden states part",
        f"How far a token's state is from that of {result.a} after each block, relative to its size.",
        Axis("block", is_whole=True),
        Axis("distance", wording.percent, covers=(0,)),
        [
            Series(
                f"{row.model} on {row.text}" if several_texts else row.model,
                list(enumerate(layer.error for layer in row.layers)),
                "joined",
            )
            for row in result.rows
        ],
    )
    if len(result.rows) == 1:
        (row,) = result.rows
        yield from _bits_per_byte({"A": row.bits_per_byte_a, "B": row.bits_per_byte_b}, f"A is {result.a}. ")
        yield from _worst(row)


@pictures_of.register
def _merge(result: MergeResult) -> Iterator[Picture]:
    if result.fit:
        yield from _skills(result.fit)
        return
    layers = layers_of([tensor.name for tensor in result.tensors])
    origins = layers_of([source.tensor for tensor in result.tensors for source in tensor.sources])
    curves: dict[str, dict[tuple[str, str], list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for plan in (tensor for tensor in result.tensors if tensor.name in layers):
        layer, kind = layers[plan.name].layer, wording.without_indexes(plan.name)
        for source in plan.sources:
            origin = {"source layer": origins[source.tensor].layer} if source.tensor in origins else {}
            for name, value in (source.parameters | origin).items():
                curves[name][source.model, kind].append((layer, value))
        for name, value in plan.parameters.items():
            curves[name][kind.partition("*.")[2].partition(".")[0], kind].append((layer, value))
    for name, by_label in curves.items():
        points = [point for curve in by_label.values() for point in curve]
        is_restacked = name == "source layer"
        if name != "weight" and (all(a == b for a, b in points) if is_restacked else len({b for _, b in points}) == 1):
            continue
        distinct = dict.fromkeys((label, tuple(curve)) for (label, _), curve in by_label.items())
        series = [Series(label, curve, "dots" if is_restacked else "joined") for label, curve in distinct]
        y = Axis(name, is_whole=is_restacked, covers=(0,))
        yield from plot(f"The {name} of each layer", "", Axis("layer", is_whole=True), y, series[:_MOST_CURVES])


@pictures_of.register
def _quantize(result: QuantizeResult) -> Iterator[Picture]:
    files = sorted(result.files, key=lambda file: file.size)
    fits = [(file.size, file.fit) for file in files if file.fit and file.fit.steps]
    if fits:
        labels, measure = [file.label for file in files], measure_of(fits[0][1])
        yield from plot(
            f"{measure} against size",
            "From the unquantized model, on held-out text. Lower is closer.",
            Axis("size", wording.size),
            Axis(measure, lambda value: f"{value:.2g}", is_log=True),
            [
                Series("fitted", [(size, fit.final.divergence or 0) for size, fit in fits], "joined", labels),
                Series("without the fit", [(size, fit.steps[0].divergence or 0) for size, fit in fits], "joined"),
            ],
        )
    errors = {tensor.name: tensor.error for tensor in result.tensors if tensor.error}
    yield from _by_layer(f"Error by layer and module{f', in {result.files[0].label}' if files[1:] else ''}", errors)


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
        Axis("the second model's share") if is_sweep else Axis("candidate", is_whole=True),
        Axis("log loss"),
        [Series("candidates", points, "joined"), Series("chosen", chosen, "dots")],
    )
    yield from _reliability(result)


@pictures_of.register
def _vocabulary(result: TransplantResult | AuditResult) -> Iterator[Picture]:
    for norms in result.norms:
        counts = {f"{sum(norms.shared):,} shared": norms.shared, f"{sum(norms.new):,} new": norms.new}
        yield from plot(
            "Norms of the new and the shared rows",
            f"In {norms.tensor}. New rows should lie among the shared ones; the base's median is {norms.usual:.3g}.",
            Axis("norm", lambda value: f"{value:.3g}", is_log=True),
            Axis("share of the rows", _PERCENT.form, covers=(0,)),
            [
                _histogram(name, norms.edges, (count / sum(bins) for count in bins))
                for name, bins in counts.items()
                if any(bins)
            ],
        )
    if scores := result.scores:
        yield from _bits_per_byte({"before": scores.before, "after": scores.after, "mean rows": scores.mean_rows})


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


def _skills(fit: FitReport) -> Iterator[Picture]:
    steps = [step for step in fit.steps if step.kept]
    x, names = Axis("", names=[step_name(step) for step in steps]), text_names(fit)

    def curves(measure: Callable[[TextScore], float | None]) -> Iterator[Series]:
        for name, *scores in zip(names, *(step.scores for step in steps), strict=True):
            values = enumerate(map(measure, scores))
            yield Series(name, [(at, value) for at, value in values if value is not None], "joined")

    caption = "On each model's held-out text, after each step that was kept."
    yield from plot("Exact answers", caption, x, _PERCENT, curves(lambda score: score.exact))
    y = Axis("1 − cosine" if fit.measure == "cosine" else "KL divergence", lambda value: f"{value:.2g}", is_log=True)
    yield from plot("Distance from each model", caption, x, y, curves(lambda score: score.divergence))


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


def _by_layer(title: str, values: Mapping[str, float]) -> list[Picture]:
    rows: dict[str, dict[int, float]] = defaultdict(dict)
    for name, place in layers_of(values).items():
        row = rows[wording.without_indexes(name).removesuffix(".weight").rstrip(".")]
        row[place.layer] = max(row.get(place.layer, 0), values[name])  # Of several experts, the largest.
    changed = {name: row for name, row in rows.items() if any(row.values())}
    return heatmap(title, dict(list(changed.items())[:_MOST_STRIPS]), wording.percent)


def _spectra(matrices: Sequence[TensorChange | ModuleFit]) -> list[Picture]:
    curves = [
        [(place, value / matrix.noise_edge) for place, value in enumerate(matrix.singular_values, 1)]
        for matrix in matrices
        if matrix.noise_edge and matrix.singular_values
    ]
    shown = curves[:: len(curves) // _MOST_CURVES + 1]
    return plot(
        "Singular values against the noise floor",
        f"One line for each of {len(shown):,} changed matrices. A LoRA drops to the dashed floor at its rank.",
        Axis("singular value", is_whole=True),
        Axis(
            "times the rounding noise", lambda value: f"{value:,.3g}" if value < 1000 else f"{value:,.0f}", is_log=True
        ),
        [
            *(Series("a matrix", curve, "faint" if len(shown) > 8 else "line") for curve in shown),
            Series("", [(0, 1), (max(map(len, shown), default=1), 1)], "rule"),
        ],
    )


def _bits_per_byte(estimates: Mapping[str, Estimate | None], about: str = "") -> list[Picture]:
    known = {name: estimate for name, estimate in estimates.items() if estimate}
    return plot(
        "Bits per byte",
        f"{about}Lower is better. The bars are 95% intervals; a difference on the same text has a narrower one.",
        Axis("", names=list(known)),
        Axis("bits per byte"),
        [
            Series("", [(at, estimate.low), (at, estimate.value), (at, estimate.high)], "interval")
            for at, estimate in enumerate(known.values())
        ],
    )


def _worst(comparison: ComparisonRow) -> Iterator[Picture]:
    worst = comparison.worst
    figures = (1 - one.cosine if one.cosine is not None else one.kl or one.extra_bits_per_byte or 0 for one in worst)
    lines = [(f"{size:.3g}", [(one.text, 0.0)]) for size, one in zip(figures, worst, strict=True) if size > 0]
    if lines:
        unit = "KL divergence" if comparison.kl else "1 − cosine" if comparison.cosine else "extra bits per byte"
        yield Highlights("Where they differ most", f"Each passage with its {unit}.", lines)


def _reliability(fitted: Fitted) -> list[Picture]:
    sides = {"before": fitted.before, "after": fitted.after}
    curves = {name: [(at.confidence, at.accuracy) for at in side.reliability] for name, side in sides.items() if side}
    return plot(
        "Reliability",
        "On the dashed line, answers are right as often as the model says. A dot is a bin of answers.",
        Axis("confidence", _PERCENT.form, covers=(0, 1)),
        Axis("accuracy", _PERCENT.form, covers=(0, 1)),
        [Series("", [(0, 0), (1, 1)], "rule"), *(Series(name, curve, "joined") for name, curve in curves.items())],
    )


def _histogram(name: str, edges: Iterable[float], heights: Iterable[float]) -> Series:
    bins = list(zip(pairwise(edges), heights, strict=False))
    outline = [(edge, height) for pair, height in bins for edge in pair]
    return Series(name, [(outline[0][0], 0), *outline, (outline[-1][0], 0)] if outline else [], "steps")
