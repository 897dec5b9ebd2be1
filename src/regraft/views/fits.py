"""What every fit ends with: its verdict, and its tables on the held-out text."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeGuard

from rich.console import RenderableType

from regraft import wording
from regraft.fitting.results import FitReport, FitStep, FitText, TextScore
from regraft.options import FEWEST_PASSAGES, SELF
from regraft.views.text import short_names, table

DETAILS = ("95% interval", "99th percentile", "top-1")
_STEP_NAMES = {
    "recipe": "best recipe",
    "layers": "layers refitted",
    "full": "distilled",
    "routers": "routers fitted",
    "types": "types chosen",
    "gptq": "GPTQ",
    "scales": "scales distilled",
    "eora": "EoRA",
    "gates": "gates scaled",
    "vocabulary": "tokens cut",
}


def step_name(step: FitStep) -> str:
    return _STEP_NAMES.get(step.name, step.name)


def text_names(fit: FitReport) -> list[str]:
    """A name for each text: its teacher's where there are several, with as little of its path as tells it apart."""
    if not has_several_teachers(fit):
        return short_names(["its own text" if text.source == SELF else text.source for text in fit.texts])
    return short_names(["base" if text.is_base else text.teacher for text in fit.texts])


def is_measured(fit: FitReport | None) -> TypeGuard[FitReport]:
    """Whether there are figures on text. A dry run has none, and nor has a search for a score."""
    return bool(fit and fit.steps and fit.texts)


def is_judged_by_answers(fit: FitReport) -> bool:
    """Long answers are never exact. A result tells only in its evidence whether a verdict rests on them."""
    parents = [text for text in fit.texts if not text.is_base]
    return bool(parents) and all("exact answers" in (text.evidence or "") for text in parents)


def has_several_teachers(fit: FitReport) -> bool:
    return any(text.scores for text in fit.texts)


def fit_facts(fit: FitReport | None) -> Iterator[tuple[str, str]]:
    if fit and fit.cost:
        yield "fit", f"{', then '.join(fit.cost.steps)}: about {wording.duration(fit.cost.seconds)}"
        yield "memory", f"{wording.size(fit.cost.memory)}, and {wording.size(fit.cost.scratch)} of scratch disk"
    elif fit and has_several_teachers(fit):
        yield "skills", verdict(fit)
        for name, text in zip(text_names(fit), fit.texts, strict=True):
            yield name, "\n".join(filter(None, (text.evidence, _about(text))))
    elif fit and fit.texts:
        yield "held out", verdict(fit)


def verdict(fit: FitReport) -> str:
    if not has_several_teachers(fit):
        plain, final = fit.steps[0].divergence or 0, fit.final.divergence or 0
        without = f", against {plain:.3g} without the fit" if fit.final is not fit.steps[0] else ""
        return f"{measure_of(fit)} {final:.3g}{without}"
    by_verdict: dict[str | None, list[str]] = {}
    for name, text in zip(text_names(fit), fit.texts, strict=True):
        by_verdict.setdefault(text.verdict, []).append(name)
    phrases = {"lost": "{} lost", "kept": "{} kept", "unclear": "too little text to tell for {}"}
    return "; ".join(phrases[kind].format(wording.series(by_verdict[kind])) for kind in phrases if kind in by_verdict)


def measure_of(fit: FitReport) -> str:
    return "1 − cosine" if fit.measure == "cosine" else "KL divergence"


def fit_tables(fit: FitReport | None) -> Iterator[RenderableType]:
    """Each column is the held-out part of one text, and each row a model."""
    if not (fit and fit.steps):
        return
    if has_several_teachers(fit) and any(score.exact is not None for score in fit.final.scores):
        yield from _table(fit, "Exact answers", lambda score: _share(score.exact))
    if fit.texts:
        yield from _table(
            fit, measure_of(fit), lambda score: divergence_in_words(score.divergence), with_means=len(fit.texts) > 1
        )
    if fit.texts and not has_several_teachers(fit):
        yield ""
        yield table(["The output, held out", "passages", measure_of(fit), *DETAILS], details_of(fit))
    if fit.final.score is not None:
        yield ""
        yield table(["", "score", ""], ([step_name(s), f"{s.score:.4g}", _fate(fit, s)] for s in fit.steps))


def details_of(fit: FitReport) -> list[list[str]]:
    """The output's figures on each text, and on each kind of its own."""
    rows = []
    for name, text, score in zip(text_names(fit), fit.texts, fit.final.scores, strict=True):
        rows.append(_details(name, text.held_out, score))
        rows += [_details(f"{name}: {kind}", text.held_out_kinds[kind], one) for kind, one in score.kinds.items()]
    return rows


def fit_summary(fit: FitReport) -> str:
    done = [f"tried {wording.count(fit.trials, 'candidate')}"] if fit.trials else []
    return ", ".join([*done, f"fitted {wording.count(fit.changed, 'tensor')}"] if fit.changed else done)


def _about(text: FitText) -> str:
    source = "its own text" if text.source == SELF else text.source
    counts = f", counting {text.importance:.2g}" if text.importance != 1 else ""
    return f"{text.teacher} on {source}{counts}: {text.held_out} of {text.passages} passages held out"


def _details(name: str, passages: int, score: TextScore) -> list[str]:
    # A bootstrap of a few passages spans little more than their range, and that of one is a point.
    interval = "" if passages < FEWEST_PASSAGES else " to ".join(map(divergence_in_words, score.interval or ()))
    p99 = "" if score.p99 is None else divergence_in_words(score.p99)
    agreement = "" if score.top1_agreement is None else f"{score.top1_agreement:.1%}"
    return [name, str(passages or ""), divergence_in_words(score.divergence), interval, p99, agreement]


def _table(
    fit: FitReport, title: str, shown: Callable[[TextScore], str], *, with_means: bool = False
) -> Iterator[RenderableType]:
    names = text_names(fit)
    columns = [at for at, score in enumerate(fit.final.scores) if shown(score)]

    def cells(scores: Sequence[TextScore], mean: str) -> list[str]:
        return [*(shown(scores[at]) for at in columns), *([mean] if with_means else [])]

    rows = [[name, *cells(text.scores, ""), ""] for name, text in zip(names, fit.texts, strict=True) if text.scores]
    rows += [
        [step_name(step), *cells(step.scores, divergence_in_words(step.divergence or 0)), _fate(fit, step)]
        for step in fit.steps
    ]
    yield ""
    yield table([f"{title}, held out", *(names[at] for at in columns), *(["mean"] if with_means else []), ""], rows)


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def divergence_in_words(value: float) -> str:
    for least, form in ((0.1, ".3f"), (0.000095, ".4f"), (1e-7, ".0e")):
        if value >= least:
            return format(value, form)
    return "0"


def _fate(fit: FitReport, step: FitStep) -> str:
    return "written" if step is fit.final else "" if step.kept else "no better"
