"""Drawing up the table of skills, and finding in it the skills that a fit has lost."""

from collections.abc import Sequence

from regraft.checks.skills import FitReport, FitStep, FitText, SkillScore
from regraft.merging.fit.teachers import Teacher

# A skill is lost if so few of its exact answers are left, or if so much is left of the other models' distance from it.
_LOST_EXACT_SHARE, _LOST_DISTANCE_SHARE = 0.75, 0.5
_NOTICEABLE_KL, _NOTICEABLE_COSINE = 0.05, 0.02


def fit_report(
    teachers: Sequence[Teacher], scores: Sequence[list[SkillScore]], steps: list[FitStep], *, is_embedding: bool
) -> tuple[FitReport, list[str]]:
    """The table, and a warning for each skill that is lost. `scores` has each teacher's on all the texts."""
    report = FitReport(measure="cosine" if is_embedding else "kl", texts=[], steps=steps)
    texts, warnings = [], []
    for number, (teacher, final) in enumerate(zip(teachers, report.final.scores, strict=True)):
        others = [row[number].divergence for other, row in enumerate(scores) if other != number]
        text = teacher.text
        if evidence := evidence_of_loss(teacher, final, others, is_embedding):
            remedy = "Give it more text with --base-text." if text.is_base else "Give it more text, or more --weights."
            warnings.append(f"The merge has lost the skill of {text.model}: {evidence}. {remedy}")
        texts.append(
            FitText(
                teacher=text.model,
                source=text.source,
                is_base=text.is_base,
                importance=text.importance,
                passages=teacher.fitting[-1].passage + 1,
                held_out=teacher.fitting[0].passage,
                tokens=teacher.tokens,
                scores=scores[number],
                is_lost=evidence is not None,
            )
        )
    return report.model_copy(update={"texts": texts}), warnings


def evidence_of_loss(teacher: Teacher, final: SkillScore, others: Sequence[float], is_embedding: bool) -> str | None:
    """`others` are the divergences on this text of the teachers that lack the skill."""
    own = teacher.own.exact if teacher.has_short_answers else None
    if own and final.exact is not None and final.exact < _LOST_EXACT_SHARE * own:
        return f"it gives {final.exact:.0%} of the held-out answers, and that model gives {own:.0%}"
    measure, noticeable = ("1 − cosine", _NOTICEABLE_COSINE) if is_embedding else ("KL", _NOTICEABLE_KL)
    if others and final.divergence > max(_LOST_DISTANCE_SHARE * sum(others) / len(others), noticeable):
        return f"its {measure} from that model on the held-out text is still {final.divergence:.2g}"
    return None
