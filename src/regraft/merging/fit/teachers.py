"""A merge's parents as the teachers of a fit."""

from collections.abc import Mapping, Sequence

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.fitting.teachers import Teacher, running
from regraft.merging.recipes.fitting import FitOptions, TeacherText
from regraft.models.running.examples import ModelKind
from regraft.models.running.model import model_kind
from regraft.workspace import Workspace

_LEAST_BASE_TOKENS = 2400


def teachers_for(
    work: Workspace,
    student: Checkpoint,
    texts: Sequence[TeacherText],
    checkpoints: Mapping[str, Checkpoint],
    options: FitOptions,
) -> list[Teacher]:
    kind, teachers = model_kind(work.classes, student), list[Teacher]()
    for text in texts:
        checkpoint, most = checkpoints[text.model], options.max_tokens
        if not _can_teach(work, text, model_kind(work.classes, checkpoint), kind):
            continue
        if text.is_base and text.text is None:  # It need not say more than a parent does.
            most = min(most, max(sum(one.amount.tokens for one in teachers) // len(teachers), _LEAST_BASE_TOKENS))
        model = running(work, checkpoint, student, context=options.context)
        model.label = text.model
        teachers.append(Teacher(work, model, text.text, most, text.importance, is_base=text.is_base))
    return teachers


def _can_teach(work: Workspace, text: TeacherText, kind: ModelKind, wanted: ModelKind) -> bool:
    """The base of classifiers or of embedding models is often of another kind, and then has nothing to teach them."""
    if kind == wanted:
        return True
    problem = f"{text.model} cannot be a teacher, because its kind is `{kind}` and that of the merge is `{wanted}`."
    if not text.is_implied:
        remedy = "Leave out --base-text." if text.is_base else "Use --files-from to choose the merge's class."
        raise RegraftError(f"{problem} {remedy}")
    work.notes.append(problem)
    return False
