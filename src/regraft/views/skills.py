"""The table of skills that a fit ends with."""

import re
from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType

from regraft import wording
from regraft.checks.skills import FitReport, FitStep, SkillScore
from regraft.views.text import table

STEP_NAMES = {"plain": "plain merge", "recipe": "best recipe", "layers": "layers refitted", "full": "distilled"}
_LONGEST_NAME = 16


def skill_names(fit: FitReport) -> list[str]:
    """A short name for each teacher: the end of its path, or its number where that is long or says too little."""
    ends = ["base" if text.is_base else re.split(r"[/+\\]", text.teacher.rstrip("/\\"))[-1] for text in fit.texts]
    return [
        end if ends.count(end) == 1 and 0 < len(end) <= _LONGEST_NAME else f"#{number}"
        for number, end in enumerate(ends, 1)
    ]


def skill_facts(fit: FitReport) -> Iterator[tuple[str, str]]:
    names = skill_names(fit)
    lost = [name for name, text in zip(names, fit.texts, strict=True) if text.is_lost]
    yield "skills", f"{wording.listing(lost) or 'none'} lost, on held-out text"
    yield "exact answers", ", ".join(_exact_answers(fit))
    for name, text in zip(names, fit.texts, strict=True):
        source = "its own text" if text.source == "self" else text.source
        counts = f", counting {text.importance:.2g}" if text.importance != 1 else ""
        yield name, f"{text.teacher} on {source}{counts}: {text.held_out} of {text.passages} passages held out"


def skill_tables(fit: FitReport) -> Iterator[RenderableType]:
    """Each column is the held-out part of one teacher's text, and each row a model."""
    if any(score.exact is not None for score in fit.final.scores):
        yield from _table(fit, "Exact answers", lambda score: "" if score.exact is None else f"{score.exact:.0%}")
    if fit.texts:
        title = "1 − cosine" if fit.measure == "cosine" else "KL divergence"
        yield from _table(fit, title, lambda score: _divergence(score.divergence), with_means=True)
    if fit.final.score is not None:
        yield ""
        yield table(["", "score", ""], ([STEP_NAMES[s.name], f"{s.score:.4g}", _fate(fit, s)] for s in fit.steps))


def fit_summary(fit: FitReport) -> str:
    done = [f"searched {wording.count(fit.trials, 'recipe')}"] if fit.trials else []
    return ", ".join([*done, f"fitted {wording.count(fit.changed, 'weight tensor')}"] if fit.changed else done)


def _exact_answers(fit: FitReport) -> Iterator[str]:
    """Each teacher's share on its own text, and then the output's."""
    for at, name in enumerate(skill_names(fit)):
        own, final = fit.texts[at].scores[at].exact, fit.final.scores[at].exact
        if own is not None and final is not None:
            yield f"{name} {own:.0%} → {final:.0%}"


def _table(
    fit: FitReport, title: str, shown: Callable[[SkillScore], str], *, with_means: bool = False
) -> Iterator[RenderableType]:
    names = skill_names(fit)
    columns = [at for at, score in enumerate(fit.final.scores) if shown(score)]

    def cells(scores: Sequence[SkillScore], mean: str) -> list[str]:
        return [*(shown(scores[at]) for at in columns), *([mean] if with_means else [])]

    rows = [[name, *cells(text.scores, ""), ""] for name, text in zip(names, fit.texts, strict=True)]
    for step in fit.steps:
        rows.append([STEP_NAMES[step.name], *cells(step.scores, _divergence(step.divergence or 0)), _fate(fit, step)])
    yield ""
    yield table([f"{title}, held out", *(names[at] for at in columns), *(["mean"] if with_means else []), ""], rows)


def _divergence(value: float) -> str:
    return f"{value:.3f}" if value >= 0.001 else f"{value:.0e}" if value >= 1e-7 else "0"


def _fate(fit: FitReport, step: FitStep) -> str:
    return "written" if step is fit.final else "" if step.kept else "no better"
