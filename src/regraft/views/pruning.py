"""The result of `prune`, for the terminal."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.console import RenderableType

from regraft import wording
from regraft.fitting.results import TextScore
from regraft.pruning.results import KeptExperts, PruneResult
from regraft.views.fits import fit_facts, fit_tables, measure_of, text_names
from regraft.views.text import facts, next_step, table, wrote


def show_prune(result: PruneResult) -> Iterator[RenderableType]:
    size = f"{wording.size(result.size)}, {result.share:.0%} of {result.model}"
    if result.dry_run:
        yield wrote(result.output, size, dry_run=True)
        instead = f"{result.quantized.type} of the whole model takes {wording.size(result.quantized.size)}"
        yield facts([("keeps", ", ".join(result.kept)), ("quantized", instead), *fit_facts(result.fit)])
        return
    yield wrote(result.output, f"{size}, at a {measure_of(result.fit)} of {on_each_text(result.fit.final.scores)}")
    yield facts(
        [
            ("quantized", _against_quantizing(result)),
            ("kept", ", ".join(result.kept)),
            ("layers gone", ", ".join(map(str, result.layers.dropped)) if result.layers else None),
            ("experts", _how_chosen(result.experts) if result.experts else None),
        ]
    )
    yield from fit_tables(result.fit)
    yield from _beside_quantized(result)
    yield from _lengthening(result)
    yield next_step("quantize", result.output, "--to", "Q4_K_M", "-o", f"{result.output.rstrip('/')}-gguf")


def on_each_text(scores: Sequence[TextScore]) -> str:
    *own, general = (score.divergence for score in scores)
    return f"{fmean(own):.2g} on its text and {general:.2g} on general text"


def _against_quantizing(result: PruneResult) -> str:
    quantized, ours = result.quantized, result.fit.final.divergence or 0
    if quantized.size > result.size:
        verdict = "Pruning has saved more than that."
    elif fmean(score.divergence for score in quantized.scores[:-1]) >= ours:
        verdict = "Pruning is the closer of the two."
    else:
        verdict = f"That is the better deal, unless you quantize this too{', or need speed' * bool(result.layers)}."
    size = wording.size(quantized.size)
    return f"{quantized.type} of the whole model takes {size}, at {on_each_text(quantized.scores)}.\n{verdict}"


def _how_chosen(experts: KeptExperts) -> str | None:
    ways = sorted(experts.tried, key=experts.tried.__getitem__)
    figures = ", ".join(f"{way} {experts.tried[way]:.2g}" for way in ways)
    return f"by the first of these scores, on validation text: {figures}" if ways else None


def _beside_quantized(result: PruneResult) -> Iterator[RenderableType]:
    def cell(score: TextScore) -> str:
        return f"{score.divergence:.2g}" + ("" if score.top1_agreement is None else f", {score.top1_agreement:.1%}")

    quantized, final = result.quantized, result.fit.final.scores
    title = measure_of(result.fit) + ("" if final[0].top1_agreement is None else ", top-1")
    rows = ("pruned", result.size, final), (f"whole, as {quantized.type}", quantized.size, quantized.scores)
    yield ""
    yield table(
        [title, "size", *text_names(result.fit)],
        ([name, wording.size(size), *map(cell, scores)] for name, size, scores in rows),
    )


def _lengthening(result: PruneResult) -> Iterator[RenderableType]:
    if result.vocabulary and (each := result.vocabulary.lengthening):
        rows = [["tokens", *(f"{one.tokens:+.1%}" for one in each)]]
        if all(one.bits is not None for one in each):
            rows.append(["bits to predict it", *(f"{one.bits:+.1%}" for one in each)])
        yield ""
        yield table(["What a text now takes", *text_names(result.fit)], rows)
