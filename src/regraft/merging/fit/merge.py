"""`merge --text` and `merge --score`: search the recipes, refit the layers, and distil."""

import math
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature

import torch

from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.distill import Distillation
from regraft.fitting.fit import Step, Student, fit
from regraft.fitting.forms import Dense, Form
from regraft.fitting.regression import Regression
from regraft.fitting.teachers import Alignment, Teacher
from regraft.formats.jsonfiles import Json
from regraft.merging.blend import MergedModel
from regraft.merging.fit.search import search_recipe
from regraft.merging.fit.teachers import teachers_for
from regraft.merging.merge import plan_merge, publish_merge, require_unchanged
from regraft.merging.merger import Merger
from regraft.merging.recipes.fitting import LEVELS, FitOptions, MergeFit, ScoreFunction
from regraft.merging.results import MergeResult
from regraft.models.running.model import RunningModel
from regraft.models.view import own_view
from regraft.tensors.names import layer_of
from regraft.workspace import Workspace

_PROBE_TOKENS = {"recipe": 600, "layers": 150, "full": 150}
"""So much of each text scores a recipe. One that is refitted afterwards need only be roughly right."""


@dataclass(frozen=True, eq=False)
class Merge(Dense):
    """What a recipe gives, and then the weights that have been fitted."""

    model: MergedModel
    recipe: str

    @classmethod
    def of(cls, merger: Merger, data: Json | None = None) -> "Merge":
        work, request = merger.work, merger.request
        model = merger.merge(merger.parse(data) if data else None)
        tensors = model.checkpoint.tensors if work.dry_run else merger.measured(model.checkpoint.tensors)
        view = own_view(work.runner, work.classes, replace(model.checkpoint, label="the merge", tensors=tensors))
        return cls(view, model, request.text_with(data or request.plain_data))

    @property
    def merged(self) -> MergedModel:
        before = self.view.checkpoint.tensors
        measured = replace(self.model, checkpoint=replace(self.model.checkpoint, tensors=before))
        return measured.with_fitted({name: one for name, one in self.checkpoint.tensors.items() if one != before[name]})


def fit_merge(work: Workspace, merger: Merger, asked: MergeFit) -> MergeResult:
    options = asked.options
    work.use_torch()
    merger = replace(merger, options=merger.options.model_copy(update={"fit": options}))
    start, aligned = Merge.of(merger), merger.aligned
    work.warnings += start.model.checkpoint.warnings
    if not work.dry_run:
        plan_merge(work, merger, start.model, {}, before_fit=True).require_space(work.stage)
        require_unchanged(work, merger)
    parents = {text.model: aligned.runnable(text.model) for text in asked.texts}
    teachers = teachers_for(work, start.view.checkpoint, asked.texts, parents, options)
    for teacher in teachers:
        teacher.alignment = _alignment(start.model, teacher)
    steps = [RecipeSearch(merger, options), Regression(), Distillation()][: LEVELS.index(options.level) + 1]
    rating = partial(_rating, asked.score, options.score) if asked.score else None
    fitted = fit(work, start, teachers, steps, rating=rating, keeps_skills=True)
    return publish_merge(work, merger, fitted.form.merged, fitted.form.recipe, fitted.report)


class RecipeSearch(Step):
    name, title = "recipe", "searching recipes"
    # Held-out text may not tell a good recipe from the plain one until each has been repaired.
    is_provisional = True

    def __init__(self, merger: Merger, options: FitOptions) -> None:
        self.merger, self.options, self.tokens = merger, options, _PROBE_TOKENS[options.level]
        count = len([name for name in merger.parents.merged if name != merger.parents.base])
        self.trials = options.trials or (16 + 8 * count if options.level == "recipe" else 4 + 2 * count)

    def cost(self, forecast: Forecast) -> Cost:
        tokens = sum(self.tokens + teacher.amount.longest // 2 for teacher in forecast.teachers)
        seconds = self.trials * forecast.passes(tokens, fast=True, reads=len(self.merger.parents.merged))
        return forecast.judging(tokens).after(seconds)

    def run(self, student: Student) -> Form:
        merger = self.merger
        with progress.steps(self.title, self.trials) as advance:

            def loss(data: Json) -> float:
                advance(1)
                try:
                    return student.trial(merger.request.text_with(data), partial(Merge.of, merger, data), self.tokens)
                except _ScoreError:
                    raise
                except RegraftError:  # The start has been merged and run, so this recipe is at fault: it overflows.
                    return math.inf

            best, _ = search_recipe(
                merger.request.plain_data,
                loss,
                name_of=merger.names.resolve,
                trials=self.trials,
                any_method=self.options.any_method,
                is_smooth=not student.rating,
            )
        return Merge.of(merger, best)


def _alignment(model: MergedModel, teacher: Teacher) -> Alignment:
    """Where slices only leave layers out, they are repaired as `prune` repairs its own cuts."""
    origins: dict[str, dict[int, int]] = {}
    for plan in model.plans:
        if (place := layer_of(plan.name)) and plan.sources and (origin := layer_of(plan.sources[0].tensor)):
            origins.setdefault(origin.stack, {})[place.layer] = origin.layer
    taken = {stack: [origin for _, origin in sorted(layers.items())] for stack, layers in origins.items()}
    if any(layers != sorted(set(layers)) for layers in taken.values()):
        return Alignment()
    places = teacher.model.view.layers_on_disk.items()
    gone = [block for block, place in places if place.layer not in taken.get(place.stack, [place.layer])]
    return Alignment.without(teacher.model.blocks, gone)


class _ScoreError(RegraftError):
    """The user's function is at fault, and not the recipe that it was given."""


def _rating(function: ScoreFunction, name: str | None, model: RunningModel) -> float:
    """What the user's function makes of the live model. One with a parameter `tokenizer` is given that too."""
    extra = {"tokenizer": model.tokenizer} if "tokenizer" in signature(function).parameters else {}
    try:
        with torch.no_grad():
            rating = function(model.module, **extra)
    except Exception as error:  # The user's function can raise whatever it likes.
        raise _ScoreError(f"--score {name} failed: {type(error).__name__}: {error}") from error
    try:
        number = float(rating)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise _ScoreError(f"--score {name} must return one finite number, higher for better, not {rating!r:.80}.")
    return number
