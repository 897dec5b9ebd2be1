"""Pictures of a fit's figures on held-out text."""

from collections.abc import Callable, Iterator

from regraft import wording
from regraft.fitting.results import FitReport, TextScore
from regraft.pruning.results import PruneResult
from regraft.quantizing.results import QuantizeResult
from regraft.views.fits import (
    divergence_in_words,
    has_several_teachers,
    is_judged_by_answers,
    is_measured,
    measure_of,
    step_name,
    text_names,
)
from regraft.views.pages.charts import SHARE, Axis, Bar, Picture, Series, bars, plot


def before_and_after(fit: FitReport, output: str) -> list[Picture]:
    """On each text, the output beside what it would be without the fit."""
    models = [("without the fit", fit.steps[0])] * (fit.final is not fit.steps[0]) + [(output, fit.final)]
    by_answers, groups = is_judged_by_answers(fit), []
    for at, (name, text) in enumerate(zip(text_names(fit), fit.texts, strict=True)):
        scores = [(label, step.scores[at], step is fit.final) for label, step in models]
        if not by_answers:
            groups.append((name, [Bar(label, score.divergence, is_ours) for label, score, is_ours in scores]))
        elif not text.is_base:
            own = Bar("on its own", text.scores[at].exact or 0, is_ours=False)
            groups.append((name, [own, *(Bar(label, score.exact or 0, is_ours) for label, score, is_ours in scores)]))
    if by_answers:
        caption = "The share of each model's held-out answers that come out token for token. Longer is better."
        return bars("Exact answers", caption, groups, SHARE.form, full=1)
    against = "each model, on its held-out text" if has_several_teachers(fit) else "the original, on held-out text"
    return bars(measure_of(fit), f"The distance from {against}. Shorter is closer.", groups, divergence_in_words)


def step_by_step(fit: FitReport) -> Iterator[Picture]:
    steps = [step for step in fit.steps if step.kept]
    if len(steps) < 3:  # `before_and_after` shows as much.
        return
    x, names = Axis("", names=[step_name(step) for step in steps]), text_names(fit)

    def curves(measure: Callable[[TextScore], float | None]) -> Iterator[Series]:
        for name, *scores in zip(names, *(step.scores for step in steps), strict=True):
            values = enumerate(map(measure, scores))
            yield Series(name, [(at, value) for at, value in values if value is not None], "joined")

    caption = "On the held-out text, after each step that was kept."
    if is_judged_by_answers(fit):
        yield from plot("Exact answers, step by step", caption, x, SHARE, curves(lambda score: score.exact))
    distances = curves(lambda score: score.divergence)
    yield from plot(f"{measure_of(fit)}, step by step", caption, x, _divergence_axis(fit), distances)


def divergence_against_size(result: QuantizeResult) -> list[Picture]:
    files = sorted(result.files, key=lambda file: file.size)
    fits = [(file.size, file.fit) for file in files if is_measured(file.fit)]
    if not fits:
        return []
    labels = [file.label for file in files]
    return plot(
        f"{measure_of(fits[0][1])} against size",
        "From the unquantized model, on held-out text. Lower is closer.",
        Axis("size", wording.size),
        _divergence_axis(fits[0][1]),
        [
            Series("fitted", [(size, fit.final.divergence or 0) for size, fit in fits], "joined", labels),
            Series("without the fit", [(size, fit.steps[0].divergence or 0) for size, fit in fits], "joined"),
        ],
    )


def pruned_and_quantized(result: PruneResult) -> list[Picture]:
    quantized = result.quantized
    whole, pruned = f"whole as {quantized.type}\n{wording.size(quantized.size)}", f"pruned\n{wording.size(result.size)}"
    groups = [
        (name, [Bar(pruned, ours.divergence), Bar(whole, theirs.divergence, is_ours=False)])
        for name, ours, theirs in zip(text_names(result.fit), result.fit.final.scores, quantized.scores, strict=True)
    ]
    caption = f"The {measure_of(result.fit)} from {result.model} on each held-out text. Shorter is closer."
    return bars("Pruning against quantizing", caption, groups, divergence_in_words)


def _divergence_axis(fit: FitReport) -> Axis:
    return Axis(measure_of(fit), lambda value: f"{value:.2g}", is_log=True)
