"""A model that is fitted to its teachers step by step. A step is kept only if it does better on the held-out text."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checks.skills import FitReport, FitStep, SkillScore, StepName
from regraft.engine import progress
from regraft.engine.memory import return_freed_memory
from regraft.merging.fit import corrections, layers
from regraft.merging.fit.layers import RankLimit, TeacherPass
from regraft.merging.fit.report import fit_report
from regraft.merging.fit.teachers import Teacher, first_passages, mean_divergence, skill_scores, tokens_in
from regraft.models.running.distillation import TeacherTarget
from regraft.models.running.examples import BATCH_TOKENS, Example, batched
from regraft.models.running.model import RunningModel, open_running
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_NEGLIGIBLE = 1e-7
_FEWEST_REFIT_TOKENS = 256
_SHARES = [step / 20 for step in range(20, -1, -1)]


class Student:
    """It starts as `start`. `checkpoint` is the best that it has been, and `report` says how it got there.

    Args:
        key: It stands for all that decides the fit, so that `--resume` finds the finished work.
        limit: It keeps the result an adapter. Only the weights that it names are changed.
        rating: A function of the model whose rise decides on each step, in place of the held-out text.
    """

    def __init__(
        self,
        work: Workspace,
        start: Checkpoint,
        teachers: Sequence[Teacher],
        *,
        key: Hashable,
        limit: RankLimit | None = None,
        rating: Callable[[RunningModel], float] | None = None,
    ) -> None:
        self.work, self.teachers, self.limit, self.rating = work, teachers, limit, rating
        self.steps: list[FitStep] = []
        self.fitted: dict[str, Value] = {}
        """It has the weights that the kept steps changed, by their names in memory."""
        self._key = key
        self._teacher_scores: list[list[SkillScore]] = []
        self._targets: list[list[TeacherTarget]] = []
        held_out_tokens = sum(tokens_in(teacher.held_out_examples) for teacher in teachers)
        self.model, *self._teacher_models = open_running(
            work.runner,
            work.classes,
            [start, *(teacher.checkpoint for teacher in teachers)],
            tokens=BATCH_TOKENS,
            inside_blocks=True,
            whole=False,
        )
        self._scoring_bytes = self.model.state_bytes(held_out_tokens)
        self._refittable = [
            name
            for name in layers.refittable(self.model, self._teacher_models)
            if not limit or f"{name}.weight" in limit.base or f"{name}.weight" in limit.whole
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for model in (self.model, *self._teacher_models):
            model.close()

    @property
    def checkpoint(self) -> Checkpoint:
        view = self.model.view
        groups = dict.fromkeys(view.group_of[name] for name in self.fitted)
        stored = {key: value for group in groups for key, value in group.store(self._weights).items()}
        return replace(view.checkpoint, tensors={**view.checkpoint.tensors, **stored})

    def begin(self, *, refits: bool, must_distil: bool) -> None:
        """Check the memory for what is to come, and score the teachers and the start."""
        model, runner = self.model, self.work.runner
        least = most = self._scoring_bytes
        if refits:
            least, most = (max(least, self._layers_bytes(self._examples_within(share))) for share in (0, 1))
        if must_distil:
            model.whole(beside=max(least, self._gradient_bytes))
        elif self.rating:
            model.whole(beside=least)
        elif not model.hold(most):
            runner.require_memory("The fit", model.working_bytes + least, here=True)
        with progress.steps("Scoring the parents and the plain merge", len(self.teachers) + 1) as advance:
            for number in range(len(self.teachers)):
                scoring = partial(self._score_teacher, number)
                self._teacher_scores.append(runner.remembered((self._key, "teacher", number), scoring))
                advance(1)
            self.steps.append(self._judged("plain"))

    def probe_loss(self, checkpoint: Checkpoint) -> float:
        """Become another merge of the same models, and score it on a small part of the text that is fitted to."""
        self.model.load(checkpoint)
        if self.rating:
            return -self.rating(self.model)
        return mean_divergence(self.teachers, skill_scores(self.model, [teacher.probe for teacher in self.teachers]))

    def try_recipe(self, recipe: str, merged: Checkpoint, otherwise: Checkpoint) -> bool:
        """Become this recipe's merge if that is better than the start, which `otherwise` is."""
        self.model.load(merged)
        self._key = self._key, recipe
        if not self._keeps("recipe"):
            self.model.load(otherwise)
        return self.steps[-1].kept

    def refit_layers(self, title: str, *, distils_next: bool) -> None:
        if not self._refittable:
            self.work.notes.append("The layers were not refitted, because the merge's are not those of its parents.")
        elif not self._is_done:
            examples = self._affordable_examples()
            self._key = self._key, "layers", tuple(map(len, examples))
            refitting = partial(self._refitted, examples, title, distils_next)
            values = self.work.runner.remembered(self._key, refitting)
            return_freed_memory()
            self._try_values("layers", values)

    def distil(self, title: str) -> None:
        limit = self.limit
        modules = [name for name in layers.linear_layers(self.model) if not limit or f"{name}.weight" in limit.base]
        if self._is_done or not modules:
            return
        if not self.model.hold(self._gradient_bytes):
            enough = wording.size(self.model.enough_to_hold(self._gradient_bytes))
            self.work.notes.append(f"Distillation was left out, because it needs {enough} of memory.")
            return
        self._key = self._key, "full"
        self._try_values("full", self.work.runner.remembered(self._key, partial(self._distilled, modules, title)))

    def report(self) -> FitReport:
        """Give the table of skills, and warn of each skill that the result lacks."""
        is_embedding = self.model.kind == "embedding"
        report, warnings = fit_report(self.teachers, self._teacher_scores, self.steps, is_embedding=is_embedding)
        self.work.warnings += warnings
        return report.model_copy(update={"changed": len(self.fitted)})

    @property
    def _weights(self) -> dict[str, Value]:
        return {**self.model.view.tensors, **self.fitted}

    @property
    def _best(self) -> FitStep:
        return [step for step in self.steps if step.kept][-1]

    @property
    def _is_done(self) -> bool:
        return (self._best.divergence or 0) < _NEGLIGIBLE

    @property
    def _gradient_bytes(self) -> int:
        lengths = [example.tokens for teacher in self.teachers for example in teacher.fitting]
        return self.model.gradient_bytes(max([2 * corrections.PIECE_TOKENS, *lengths]))

    def _score_teacher(self, number: int) -> list[SkillScore]:
        others = [teacher.held_out for teacher in self.teachers if teacher is not self.teachers[number]]
        scores = skill_scores(self._teacher_models[number], others)
        return [*scores[:number], self.teachers[number].own, *scores[number:]]

    def _judged(self, name: StepName) -> FitStep:
        def judge() -> FitStep:
            scores = skill_scores(self.model, [teacher.held_out for teacher in self.teachers])
            divergence = mean_divergence(self.teachers, scores) if scores else None
            rating = self.rating(self.model) if self.rating else None
            return FitStep(name=name, scores=scores, divergence=divergence, score=rating)

        return self.work.runner.remembered((self._key, "judged"), judge)

    def _keeps(self, name: StepName) -> bool:
        step = self._judged(name)
        is_better = _loss(step) < _loss(self._best)
        self.steps.append(step.model_copy(update={"kept": is_better}))
        return is_better

    def _try_values(self, name: StepName, values: Mapping[str, Value]) -> None:
        self.model.replace(self._weights | dict(values))
        if self._keeps(name):
            self.fitted |= values
        self.model.replace(self._weights)

    def _examples_within(self, share: float) -> list[list[Example]]:
        return [
            first_passages(teacher.fitting, max(int(share * tokens_in(teacher.fitting)), _FEWEST_REFIT_TOKENS))
            for teacher in self.teachers
        ]

    def _layers_bytes(self, examples: Sequence[Sequence[Example]]) -> int:
        batches = [batch for part in examples for batch in batched(part, pads=self.model.pads)]
        padded = sum(mask.numel() for batch in batches for mask in batch.masks.values())
        return layers.layers_bytes(self.model, self._refittable, padded)

    def _affordable_examples(self) -> list[list[Example]]:
        """As much of each text as the memory can take through a block."""
        runner, working = self.work.runner, self.model.working_bytes
        choices = [self._examples_within(share) for share in _SHARES]
        examples = next((one for one in choices if runner.has_memory(working + self._layers_bytes(one))), choices[-1])
        if examples != choices[0]:
            used, offered = (sum(map(tokens_in, parts)) for parts in (examples, choices[0]))
            enough = wording.size(runner.budget.enough_for(working + self._layers_bytes(choices[0])))
            self.work.notes.append(
                f"The layers were refitted on {used:,} of {offered:,} tokens. All would need {enough} of memory."
            )
        return examples

    def _refitted(self, examples: Sequence[Sequence[Example]], title: str, distils_next: bool) -> dict[str, Value]:
        model = self.model
        passes = [
            TeacherPass(running, batched(part, pads=model.pads), teacher.text.importance)
            for running, teacher, part in zip(self._teacher_models, self.teachers, examples, strict=True)
        ]
        values, walks = layers.refit_layers(
            model, passes, self._refittable, self.work.scratch, title=title, key=self._key, limit=self.limit
        )
        # The teachers have come as far as their heads, so distillation's targets now cost little.
        if distils_next and model.is_whole and examples == [teacher.fitting for teacher in self.teachers]:
            self._targets = [list(corrections.pieces_of(walk.predictions())) for walk in walks]
        return values

    def _distilled(self, modules: Sequence[str], title: str) -> dict[str, Value]:
        targets = self._targets or [
            list(corrections.pieces_of(running.predict(batched(teacher.fitting, pads=self.model.pads))))
            for running, teacher in zip(self._teacher_models, self.teachers, strict=True)
        ]
        texts = [(pieces, teacher.text.importance) for pieces, teacher in zip(targets, self.teachers, strict=True)]
        return corrections.distilled_weights(
            self.model,
            {module: self._weights[f"{module}.weight"] for module in modules},
            texts,
            self.work.scratch,
            divergence=self._best.divergence or 0,
            trains_own_factors=self.limit is not None,
            seed=self.work.seed,
            title=title,
        )


def _loss(step: FitStep) -> float:
    return step.divergence or 0 if step.score is None else -step.score
