"""`fit`: runs steps towards teachers. It gives the cost beforehand, journals the work, and keeps a step only if it
does better on the held-out text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from regraft.engine import progress
from regraft.engine.memory import return_freed_memory
from regraft.fitting.cost import Cost, Forecast, Stages
from regraft.fitting.forms import Form
from regraft.fitting.kl import SavedPrediction, scores_on
from regraft.fitting.results import FitReport, FitStep, FitText, TextScore
from regraft.fitting.teachers import Teacher
from regraft.fitting.verdicts import losses, with_verdicts
from regraft.models.running.examples import DEFAULT_CONTEXT, tokens_in
from regraft.models.running.memory import MODELLING_CODE, Footprint
from regraft.models.running.model import RunningModel
from regraft.workspace import Workspace

_Form = TypeVar("_Form", bound=Form)
_T = TypeVar("_T")
Rating = Callable[[RunningModel], float]
_START = "Measuring the start"
_NEGLIGIBLE = 1e-7
_LEAST_FOR_BF16 = 0.003
"""Rounding to bf16 moves predictions by about a tenth of this KL, so a student that is closer is fitted in fp32."""


class Stage(ABC):
    """Work whose cost is given beforehand."""

    title: str
    """What it does, as in "refitting the layers"."""

    @abstractmethod
    def cost(self, forecast: Forecast) -> Cost: ...

    def applies_to(self, form: Form) -> bool:
        """Of several that are fitted together."""
        return True


class Step(Stage):
    name: str
    """Its row in the result."""
    needs_targets = False
    """Whether it reads the teachers' `targets`, which an earlier step may then save on its way."""
    is_provisional = False
    """Whether the next step starts from its form even if that is not kept."""

    @abstractmethod
    def run(self, student: "Student") -> Form:
        """A form that may be better than the student's. It may leave the student's model with any weights."""

    def run_together(self, students: Sequence["Student"]) -> list[Form]:
        """For a step whose work several students can share."""
        return list(map(self.run, students))


@dataclass(frozen=True)
class Fitted(Generic[_Form]):
    form: _Form
    report: FitReport


class Student:
    """What a step works with: the form to start from, a model that runs it, and the teachers."""

    def __init__(
        self, work: Workspace, start: Form, teachers: Sequence[Teacher], rating: Rating | None = None, number: int = 0
    ) -> None:
        self.work, self.form, self.teachers, self.rating = work, start, teachers, rating
        lent = [teacher.model.files[0] for teacher in teachers]
        context = max((teacher.model.context for teacher in teachers), default=DEFAULT_CONTEXT)
        self.model = RunningModel(work.runner, work.classes, start.view.checkpoint, lent, context=context)
        self.best = start
        self.steps: list[FitStep] = []
        self.trials = 0
        self.needs_targets = False
        """Whether a step that is still to come does."""
        self._key: Hashable = (number, *(teacher.key for teacher in teachers))

    @property
    def fitted_to(self) -> list[Teacher]:
        return [teacher for teacher in self.teachers if teacher.importance]

    @property
    def divergence(self) -> float:
        """The held-out divergence of the best form so far."""
        return self._best.divergence or 0

    @property
    def tolerates_bf16(self) -> bool:
        return self.divergence >= _LEAST_FOR_BF16

    def remembered(self, name: Hashable, compute: Callable[[], _T]) -> _T:
        """Through the journal, so that `--resume` does not compute it again. `name` tells it apart within a step."""
        return self.work.remembered((self._key, name), compute)

    def become(self, form: Form) -> None:
        if form.view.checkpoint is not self.model.view.checkpoint:
            self.model.load(form.view.checkpoint, form.weights)
        self.model.replace(form.weights)

    def trial(self, name: Hashable, candidate: Callable[[], Form], tokens: int) -> float:
        """For a search: a candidate's loss on about this much of each validation text."""

        def loss() -> float:
            with progress.hidden():
                self.become(candidate())
                if self.rating:
                    return -self.rating(self.model)
                probes = [teacher.probe(tokens) for teacher in self.fitted_to]
                with self.model.fast(self.tolerates_bf16):
                    return _mean(self.fitted_to, [one.mean_divergence for one in scores_on(self.model, probes)])

        self.trials += 1
        return self.remembered(("trial", name), loss)

    def begin(self, step: Step, later: Sequence[Step]) -> None:
        self._key, self.needs_targets = (self._key, step.name), any(one.needs_targets for one in later)
        self.become(self.form)

    def judge(self, name: str, form: Form, *, is_provisional: bool = False) -> None:
        def measure() -> FitStep:
            self.become(form)
            self.model.weights.write_out(self.work.scratch, only_head=True)  # Each batch reads it.
            scores = scores_of(self.model, self.teachers)
            divergence = _mean(self.teachers, [score.divergence for score in scores]) if scores else None
            rating = self.rating(self.model) if self.rating else None
            return FitStep(name=name, scores=scores, divergence=divergence, score=rating)

        is_same = self.steps and form.weights == self.best.weights
        step = self._best.model_copy(update={"name": name}) if is_same else self.remembered("judged", measure)
        self.steps.append(step.model_copy(update={"kept": not self.steps or _loss(step) < _loss(self._best)}))
        if self.steps[-1].kept:
            self.best = form
        self.form = form if is_provisional else self.best

    @property
    def is_done(self) -> bool:
        return self._best.divergence is not None and self.divergence < _NEGLIGIBLE and not self.rating

    @property
    def _best(self) -> FitStep:
        return [step for step in self.steps if step.kept][-1]


def fit(
    work: Workspace,
    start: _Form,
    teachers: Sequence[Teacher],
    steps: Sequence[Step],
    *,
    rating: Rating | None = None,
    keeps_skills: bool = False,
    is_announced: bool = False,
) -> Fitted[_Form]:
    """The best that `start` becomes. In a dry run only the cost is worked out.

    Args:
        rating: A function of the live model whose rise decides on each step, in place of the held-out text.
        keeps_skills: Each teacher has a skill of its own, and the result says which of them were kept.
        is_announced: `cost_of` has told the user already.
    """
    return _fit([Student(work, start, teachers, rating)], steps, keeps_skills, is_announced)[0]


def fit_together(
    work: Workspace, starts: Sequence[_Form], teachers: Sequence[Teacher], steps: Sequence[Step]
) -> list[Fitted[_Form]]:
    """What `fit` gives for each start, for less work. The cost in a dry run's reports is that of them all."""
    return _fit([Student(work, start, teachers, number=number) for number, start in enumerate(starts)], steps)


def cost_of(work: Workspace, start: Form, teachers: Sequence[Teacher], steps: Sequence[Stage]) -> Stages:
    """For an operation whose start is itself costly: refuse now what would not fit, and say what it will take."""
    with _started([Student(work, start, teachers)], steps, keeps_skills=False) as stages:
        progress.display.get().announce(stages.in_words)
        return stages


def run_teachers(teachers: Sequence[Teacher]) -> None:
    """The first stages of a fit: each writes its text, and predicts the part that is held out."""
    for teacher in teachers:
        with progress.stage(teacher):
            assert teacher.held_out


def _fit(
    students: Sequence[Student], steps: Sequence[Step], keeps_skills: bool = False, is_announced: bool = False
) -> list[Fitted[Any]]:
    first = students[0]
    with _started(students, steps, keeps_skills) as stages:
        if not is_announced:
            progress.display.get().announce(stages.in_words)
        if first.work.dry_run:
            return [Fitted(student.form, FitReport(cost=stages.total)) for student in students]
        with progress.in_stages(stages.planned):
            run_teachers(first.teachers)
            with progress.stage(_START):
                for student in students:
                    student.judge("plain", student.form)
                across = [_scores_of_teacher(first, one) for one in first.teachers] if keeps_skills else []
            for number, step in enumerate(steps):
                with progress.stage(step.title):
                    _take(step, steps[number + 1 :], students)
    return [Fitted(student.best, _report(student, across)) for student in students]


def _take(step: Step, later: Sequence[Step], students: Sequence[Student]) -> None:
    if not (takers := [one for one in students if not one.is_done and step.applies_to(one.form)]):
        return
    for student in takers:
        student.begin(step, later)
    for student, proposed in zip(takers, step.run_together(takers), strict=True):
        return_freed_memory()
        student.judge(step.name, proposed, is_provisional=step.is_provisional)


def _report(student: Student, across: Sequence[list[TextScore]]) -> FitReport:
    report = FitReport(
        measure="cosine" if student.model.kind == "embedding" else "kl",
        texts=list(map(_text_of, student.teachers)),
        steps=student.steps,
        trials=student.trials,
        changed=len(student.best.parts),
    )
    if across:
        report = with_verdicts(report, student.teachers, across)
        student.work.warnings += losses(report)
    return report


def scores_of(model: RunningModel, teachers: Sequence[Teacher]) -> list[TextScore]:
    """On each teacher's held-out text, in fp32."""
    references: list[Sequence[SavedPrediction]] = [teacher.held_out for teacher in teachers]
    with model.fast(False):
        return [teacher.summary(one) for teacher, one in zip(teachers, scores_on(model, references), strict=True)]


@contextmanager
def _started(students: Sequence[Student], steps: Sequence[Stage], keeps_skills: bool) -> Iterator[Stages]:
    """Refuse a fit that the memory is too small for, and otherwise start its models and say what it will take."""
    student = students[0]
    runner, forecast = student.work.runner, Forecast([one.form for one in students], student.model, student.teachers)
    models = [*(one.model for one in students), *forecast.models]
    kept = MODELLING_CODE + sum(model.weights.resident_bytes for model in models)
    if student.rating:
        student.model.weights.expand()
        kept += Footprint(student.model).further_weights
    need = max(cost.memory for *_, cost in _stages(replace(forecast, is_timed=False), steps, keeps_skills))
    runner.require_memory("The fit", kept + need, here=True)
    with ExitStack() as undo:
        runner.budget.keep(kept)
        undo.callback(runner.budget.release, kept)
        for model in models:
            undo.callback(model.start().weights.close)
        if student.rating and not student.work.dry_run:
            student.model.weights.hold(whole=True)
        yield Stages([step.title for step in steps], _stages(forecast, steps, keeps_skills), runner.budget)


def _stages(forecast: Forecast, steps: Sequence[Stage], keeps_skills: bool) -> list[tuple[object, str, Cost]]:
    judging, teachers = forecast.judging(), forecast.teachers
    stages: list[tuple[object, str, Cost]] = [
        (one, f"Running {one.model.label} on {one.text.label if one.text else 'its own text'}", forecast.preparing(one))
        for one in teachers
    ]
    judged = len(forecast.starts) + (len(teachers) - 1) * keeps_skills
    stages.append((_START, _START, judging._replace(seconds=judged * judging.seconds)))
    for number, step in enumerate(steps, 1):
        cost = step.cost(forecast).after(sum(map(step.applies_to, forecast.starts)) * judging.seconds)
        stages.append((step.title, f"Step {number} of {len(steps)}: {step.title}", cost))
    return stages


def _scores_of_teacher(student: Student, teacher: Teacher) -> list[TextScore]:
    """How each teacher does on the others' texts shows how much there is to lose."""
    others = [other for other in student.teachers if other is not teacher]
    scores = iter(student.remembered(("teacher", teacher.key), partial(scores_of, teacher.model, others)))
    return [teacher.own_score if other is teacher else next(scores) for other in student.teachers]


def _text_of(teacher: Teacher) -> FitText:
    parts = teacher.split.training, teacher.split.validation, teacher.split.held_out
    return FitText(
        teacher=teacher.model.label,
        source=teacher.source,
        is_base=teacher.is_base,
        importance=teacher.importance,
        passages=sum(part[-1].passage + 1 for part in parts if part),
        held_out=teacher.held_out_passages,
        tokens=sum(map(tokens_in, parts)),
        held_out_kinds={kind: len(passages) for kind, passages in teacher.kinds.items()},
    )


def _mean(teachers: Sequence[Teacher], divergences: Sequence[float]) -> float:
    total = sum(teacher.importance * one for teacher, one in zip(teachers, divergences, strict=True))
    return total / sum(teacher.importance for teacher in teachers)


def _loss(step: FitStep) -> float:
    return step.divergence or 0 if step.score is None else -step.score
