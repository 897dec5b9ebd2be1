"""The results of the `sae` commands, for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from regraft import wording
from regraft.sae.results import BankResult, Metrics, ScanResult, ScoreResult, ShowResult, Window
from regraft.views.text import facts, next_step, table, text, whole_size, wrote

_SHADES = ("black on color(230)", "black on color(222)", "black on color(214)", "bold black on color(208)")
_METRICS = {
    "norm_act": ("activation ÷ corpus peak", ".3f"),
    "fired": ("activation above 1", ".1%"),
    "beat_corpus": ("above the corpus peak", ".1%"),
    "unverbalized_frac": ("activation at most 1", ".1%"),
    "unverbalized_p10": ("under 10% of the peak", ".1%"),
    "rank1_frac": ("first among all features", ".1%"),
    "mean_rank": ("its place among them", ",.1f"),
    "mrr": ("1 ÷ that place", ".3f"),
    "cosine": ("with the direction", ".3f"),
}


def show_scan(result: ScanResult) -> Iterator[RenderableType]:
    quality = result.reconstruction
    yield wrote(result.output, wording.listing(result.files), dry_run=result.dry_run)
    corpus = wording.count(result.documents, "document")
    rows = [
        ("SAE", f"{result.architecture}, {wording.count(result.features, 'feature')} of width {result.width:,}"),
        ("reads", f"{result.module} in {result.model}"),
        ("reconstruction", f"{max(quality.explained_variance, 0):.1%} of the variance, cosine {quality.cosine:.3f}"),
        ("max-acts", wording.size(result.size)),
    ]
    if result.dry_run:
        yield facts([*rows, ("text", corpus)])
        return
    windows = f"{wording.count(result.windows, 'window')} ({wording.count(result.duplicates, 'repeat')})"
    skipped = (
        f"{wording.count(result.special_tokens, 'special token')}, {wording.count(result.outliers, 'norm outlier')}"
    )
    yield facts(
        [
            *rows,
            ("text", f"{corpus}, {windows}, {wording.count(result.tokens, 'token')}"),
            ("skipped", skipped),
            ("active", f"{result.active_per_token:,.1f} features a token"),
            ("dead", f"{wording.count(len(result.dead), 'feature')} ({len(result.dead) / result.features:.1%})"),
        ]
    )
    yield next_step("sae", "bank", result.sae, result.output, "--tokenizer", result.model, "-o", "bank")


def show_bank(result: BankResult) -> Iterator[RenderableType]:
    contents = f"{wording.count(result.rows, 'row')} of width {result.width:,}, {whole_size(result.size)}"
    yield wrote(result.output, contents, dry_run=result.dry_run)
    repeats = f"{wording.count(result.repeated_targets, 'row')} with a text that its feature has already"
    yield facts(
        [
            ("alive", f"{result.alive:,} of {wording.count(result.features, 'feature')}"),
            ("split", f"{result.train_features:,} for training, {result.eval_features:,} held out"),
            ("vectors", f"from the {result.direction}"),
            ("texts", f"{result.distinct_texts:,} distinct; {result.skipped_short:,} skipped as too short"),
            ("repeats", repeats if result.repeated_targets else None),
            ("near-duplicates", _near_duplicates(result)),
        ]
    )
    if not result.dry_run:
        yield next_step("verify", result.output)


def show_score(result: ScoreResult) -> Iterator[RenderableType]:
    scored = f"{len(result.features):,} of {wording.count(result.held_out, 'held-out feature')}"
    yield text(f"{wording.count(result.texts, 'text')} for {scored}, read at {result.module}", "bold")
    columns: list[Metrics] = [result, *filter(None, [result.control])]
    yield table(
        ["", "texts", "control"][: len(columns) + 1],
        (
            [f"{name:19}{meaning}", *(format(getattr(column, name), form) for column in columns)]
            for name, (meaning, form) in _METRICS.items()
        ),
    )
    worst = min(result.features, key=lambda score: score.activation / score.corpus_peak)
    yield facts(
        [
            ("control", "the same texts, scored for other features" if result.control else None),
            ("random", f"a random direction gets a cosine of {result.random_cosine:.3f}"),
            ("skipped", wording.count(result.outliers, "norm outlier") if result.outliers else None),
            ("worst", f"feature {worst.feature}, at {worst.activation:.3g} against a peak of {worst.corpus_peak:.3g}"),
        ]
    )
    yield next_step("sae", "show", result.sae, "MAXACTS", "--tokenizer", result.model, "--feature", str(worst.feature))


def show_features(result: ShowResult) -> Iterator[RenderableType]:
    for shown in result.features:
        if not shown.windows:
            yield text(f"Feature {shown.feature} never fired.", "bold")
            continue
        rate = "" if shown.firing_rate is None else f", active on {wording.percent(shown.firing_rate)} of tokens"
        yield text(f"Feature {shown.feature}: peak {shown.peak:.4g}{rate}", "bold")
        for window in shown.windows:
            yield Text.assemble((f"  {window.peak:>8.4g}  ", "dim"), *_highlighted(window, shown.peak))
    yield next_step("sae", "bank", result.sae, result.max_acts, "--tokenizer", "MODEL", "-o", "bank")


def _highlighted(window: Window, peak: float) -> Iterator[Text]:
    """The peak is also bracketed, for where there is no colour."""
    top = window.activations.index(window.peak)
    for place, (piece, activation) in enumerate(zip(window.pieces, window.activations, strict=True)):
        share = (activation or 0) / peak
        style = _SHADES[min(int(share * len(_SHADES)), len(_SHADES) - 1)] if share > 0 else ""
        yield text((f"[[{piece}]]" if place == top else piece).replace("\n", "\\n"), style)


def _near_duplicates(result: BankResult) -> str:
    if not result.near_duplicates:
        return "none" if result.all_pairs_compared else "none found"
    count, closest = len(result.near_duplicates), result.near_duplicates[0]
    return (
        f"{wording.count(count, 'held-out feature')} with a training feature at a cosine of 0.9 or more\n"
        f"the closest are {closest.held_out} and {closest.train}, at {closest.cosine:.3f}"
    )
