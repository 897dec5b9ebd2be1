"""Whether a fit has kept each teacher's skill, as far as the held-out text can tell."""

from collections.abc import Iterator, Sequence

from regraft import wording
from regraft.fitting.results import FitReport, TextScore, Verdict
from regraft.fitting.teachers import Teacher
from regraft.options import FEWEST_PASSAGES

# A skill is lost if so few of its exact answers are left, or if so much is left of the other models' distance from it.
_LOST_EXACT_SHARE, _LOST_DISTANCE_SHARE = 0.75, 0.5
_NOTICEABLE = {"kl": 0.05, "cosine": 0.02}


def with_verdicts(report: FitReport, teachers: Sequence[Teacher], scores: Sequence[list[TextScore]]) -> FitReport:
    """`scores` has each teacher's on all the texts."""
    texts = []
    for number, (text, teacher, final) in enumerate(zip(report.texts, teachers, report.final.scores, strict=True)):
        others = [row[number].divergence for other, row in enumerate(scores) if other != number]
        most = max(_LOST_DISTANCE_SHARE * sum(others) / max(len(others), 1), _NOTICEABLE[report.measure])
        own = teacher.own_score.exact if teacher.has_short_answers else None
        verdict, evidence = verdict_on(
            final, text.held_out, own, most, "KL" if report.measure == "kl" else "1 − cosine"
        )
        texts.append(text.model_copy(update={"scores": scores[number], "verdict": verdict, "evidence": evidence}))
    return report.model_copy(update={"texts": texts})


def verdict_on(
    final: TextScore, passages: int, own_exact: float | None, most_divergence: float, measure: str
) -> tuple[Verdict, str]:
    """Only what a 95% interval rules out is called lost, and only what it bears out is called kept."""
    low, high = final.interval or (final.divergence, final.divergence)
    evidence = f"{measure} {final.divergence:.2g} ({low:.2g} to {high:.2g})"
    has_answers = True
    if own_exact and final.exact is not None and final.exact_interval:
        least, (fewest, most) = _LOST_EXACT_SHARE * own_exact, final.exact_interval
        answers = f"{final.exact:.0%} exact answers ({fewest:.0%} to {most:.0%}), against that model's {own_exact:.0%}"
        if most < least:
            return "lost", answers
        evidence, has_answers = f"{answers}; {evidence}", final.exact >= least
    if passages < FEWEST_PASSAGES:
        return "unclear", f"{evidence}, from only {wording.count(passages, 'held-out passage')}"
    if low > most_divergence:
        return "lost", evidence
    return "kept" if has_answers and high <= most_divergence else "unclear", evidence


def losses(report: FitReport) -> Iterator[str]:
    for text in (text for text in report.texts if text.verdict == "lost"):
        remedy = "Give it more text with --base-text." if text.is_base else "Give it more text, or a higher weight."
        yield f"The output has lost the skill of {text.teacher}: {text.evidence}. {remedy}"
