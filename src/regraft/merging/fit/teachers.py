"""Each parent as the teacher on its own text, and how far a model is from the teachers on the held-out parts."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checks.skills import SkillScore
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.merging.fit.request import FEWEST_PASSAGES, LEAST_TOKENS, TeacherText
from regraft.models.running.examples import Example, ModelKind, batched
from regraft.models.running.generation import TextSample, sample_text
from regraft.models.running.kl import SavedPrediction, Scores, save_predictions, score
from regraft.models.running.model import RunningModel, model_kind, open_running
from regraft.workspace import Workspace

_HELD_OUT_EVERY, _MOST_HELD_OUT_TOKENS = 4, 1500
_LEAST_BASE_TOKENS = 2400
_LONGEST_EXACT_ANSWER = 32


@dataclass(frozen=True, eq=False)
class Teacher:
    text: TeacherText
    checkpoint: Checkpoint
    fitting: list[Example]
    """They are in a random order of their passages, so that any first part of them is a fair sample."""
    probe: list[SavedPrediction]
    """The search tries its recipes on this small part of `fitting`."""
    held_out: list[SavedPrediction]
    own: SkillScore
    """Its own score. The answers in a file need not be the ones that it would give."""

    @property
    def held_out_examples(self) -> list[Example]:
        return [example for saved in self.held_out for example in saved.batch.examples]

    @property
    def tokens(self) -> int:
        return tokens_in(self.fitting) + tokens_in(self.held_out_examples)

    @property
    def has_short_answers(self) -> bool:
        """A long answer can be put in many ways, so that even a close model seldom reproduces it."""
        lengths = [len(example.targets or ()) for example in self.held_out_examples]
        return sum(lengths) <= _LONGEST_EXACT_ANSWER * len(lengths)


def prepare_teachers(
    work: Workspace,
    student: Checkpoint,
    texts: Sequence[TeacherText],
    checkpoints: Mapping[str, Checkpoint],
    *,
    max_tokens: int,
    probe_tokens: int,
    key: Hashable,
) -> list[Teacher]:
    """Run one teacher at a time: it answers its prompts, and predicts the parts that models will be judged on."""
    kind = model_kind(work.classes, student)
    teachers: list[Teacher] = []
    for number, text in enumerate(texts):
        checkpoint, most = checkpoints[text.model], max_tokens
        if not _can_teach(work, text, model_kind(work.classes, checkpoint), kind):
            continue
        if text.is_base and text.file is None:  # It need not say more than a parent does.
            usual = sum(teacher.tokens for teacher in teachers) // len(teachers)
            most = min(max_tokens, max(usual, _LEAST_BASE_TOKENS))
        generates = text.has_prompts
        (model,) = open_running(
            work.runner, work.classes, [checkpoint], tokens=most, generates=generates, whole=False, lent=[student.files]
        )
        with model, progress.steps(f"Teacher {number + 1} of {len(texts)}: {text.model}", 1):
            sample = work.runner.remembered((key, "text", number), partial(_sample, work, model, text, most))
            work.notes += sample.notes
            work.warnings += model.warnings
            teachers.append(_split(work, model, text, checkpoint, model.examples(sample.passages), probe_tokens))
    return teachers


def skill_scores(model: RunningModel, references: Sequence[Sequence[SavedPrediction]]) -> list[SkillScore]:
    """Score a model on several texts in one pass, so that a streamed one is read once."""
    predictions = model.predict([saved.batch for reference in references for saved in reference])
    scores = [score(model, reference, islice(predictions, len(reference))) for reference in references]
    for _ in predictions:  # The pass frees its block when it ends.
        pass
    return [_summed_up(model, one) for one in scores]


def mean_divergence(teachers: Sequence[Teacher], scores: Sequence[SkillScore]) -> float:
    total = sum(teacher.text.importance * one.divergence for teacher, one in zip(teachers, scores, strict=True))
    return total / sum(teacher.text.importance for teacher in teachers)


def tokens_in(examples: Sequence[Example]) -> int:
    return sum(example.tokens for example in examples)


def first_passages(examples: Sequence[Example], tokens: int, fewest: int = 2) -> list[Example]:
    """The examples of as many whole passages as it takes to reach this many tokens."""
    totals = accumulate(example.tokens for example in examples)
    last = next((example for example, total in zip(examples, totals, strict=True) if total >= tokens), examples[-1])
    return [example for example in examples if example.passage <= max(last.passage, examples[0].passage + fewest - 1)]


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


def _sample(work: Workspace, model: RunningModel, text: TeacherText, most: int) -> TextSample:
    if model.writes and text.has_prompts:
        with progress.hidden():
            model.hold()
    return sample_text(model, text.file, least=LEAST_TOKENS, most=most, seed=work.seed, fewest_passages=FEWEST_PASSAGES)


def _split(
    work: Workspace,
    model: RunningModel,
    text: TeacherText,
    checkpoint: Checkpoint,
    examples: list[Example],
    probe_tokens: int,
) -> Teacher:
    count = (examples[-1].passage + 1) // _HELD_OUT_EVERY
    held_out = first_passages([example for example in examples if example.passage < count], _MOST_HELD_OUT_TOKENS)
    fitting = examples[len(held_out) :]
    held_out_batches = batched(held_out, pads=model.pads)
    probe_batches = batched(first_passages(fitting, probe_tokens), pads=model.pads) if probe_tokens else []
    saved = save_predictions(model.predict([*held_out_batches, *probe_batches]), work.scratch)
    reference, probe = saved[: len(held_out_batches)], saved[len(held_out_batches) :]
    own = _summed_up(model, score(model, reference, (one.read(model.device) for one in reference)))
    return Teacher(text, checkpoint, fitting, probe, reference, own.model_copy(update={"divergence": 0.0}))


def _summed_up(model: RunningModel, scores: Scores) -> SkillScore:
    exact = scores.exact_share
    if model.kind in ("classifier", "encoder"):
        exact = float((scores.agreed == scores.predictions)[scores.predictions > 0].mean())
    return SkillScore(divergence=scores.mean_divergence, exact=exact)
