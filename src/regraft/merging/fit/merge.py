"""The planner behind `merge --text` and `merge --score`."""

import math
from dataclasses import replace
from functools import partial
from inspect import signature

import torch

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.merging.alignment.tokens import with_tokens_of
from regraft.merging.blend import MergedModel
from regraft.merging.fit.request import FitOptions, MergeFit, ScoreFunction, step_titles
from regraft.merging.fit.search import search_recipe
from regraft.merging.fit.student import Student
from regraft.merging.fit.teachers import prepare_teachers
from regraft.merging.merge import plan_merge, publish_merge, require_unchanged
from regraft.merging.merger import Merger
from regraft.merging.results import MergeResult
from regraft.models.running.model import RunningModel
from regraft.workspace import Workspace

_PROBE_TOKENS = {"recipe": 600, "layers": 200, "full": 200}
"""So much of each text scores a recipe. One that is refitted afterwards need only be roughly right."""


def fit_merge(work: Workspace, merger: Merger, fit: MergeFit) -> MergeResult:
    options, texts, score = fit.options, fit.texts, fit.score
    work.use_torch()
    merger = replace(merger, options=merger.options.model_copy(update={"fit": options}))
    model, recipe = merger.merge(), merger.request.text_with(merger.request.plain_data)
    if work.dry_run:
        work.notes.append("A dry run checks the texts and runs no model, so this is the plan of the plain merge.")
        return publish_merge(work, merger, model)
    plan_merge(work, merger, model, {}).require_space(work.stage)
    require_unchanged(work, merger)

    key = merger.options.model_dump_json(), work.input_files
    start, aligned = _ready(merger, model), merger.aligned
    checkpoints = {
        text.model: with_tokens_of(work, aligned.models[aligned.lead], aligned.models[text.model]) for text in texts
    }
    teachers = prepare_teachers(
        work,
        start,
        texts,
        checkpoints,
        max_tokens=options.max_tokens,
        probe_tokens=0 if score else _PROBE_TOKENS[options.level],
        key=key,
    )
    titles = step_titles("recipe", options.level)
    rating = partial(_rating, score, options.score) if score else None
    with Student(work, start, teachers, key=key, rating=rating) as student:
        student.begin(refits="layers" in titles, must_distil=options.must_distil)
        data, trials = _search(work, merger, student, options, key, titles["recipe"])
        searched, text = merger.merge(merger.parse(data)), merger.request.text_with(data)
        if student.try_recipe(text, _ready(merger, searched), otherwise=start):
            model, recipe = searched, text
        if "layers" in titles:
            student.refit_layers(titles["layers"], distils_next="full" in titles)
        if "full" in titles:
            student.distil(titles["full"])
        report = student.report().model_copy(update={"trials": trials})
        model = _with_tensors_of(student.checkpoint, student.model.view.checkpoint, model)
    return publish_merge(work, merger, model, recipe, report)


def _search(
    work: Workspace, merger: Merger, student: Student, options: FitOptions, key: object, title: str
) -> tuple[Json, int]:
    """The recipe that did best, and how many were tried."""
    count = len([name for name in merger.parents.merged if name != merger.parents.base])
    trials = options.trials or (16 + 8 * count if options.level == "recipe" else 4 + 2 * count)

    def measure(data: Json) -> float:
        try:
            with progress.hidden():
                return student.probe_loss(_ready(merger, merger.merge(merger.parse(data))))
        except _ScoreError:
            raise
        except RegraftError:  # The start has been merged and run, so it is this recipe that is at fault: it overflows.
            return math.inf

    with progress.steps(title, trials) as advance:

        def loss(data: Json) -> float:
            value = work.runner.remembered((key, merger.request.text_with(data)), partial(measure, data))
            advance(1)
            return value

        return search_recipe(
            merger.request.plain_data,
            loss,
            name_of=merger.names.resolve,
            trials=trials,
            any_method=options.any_method,
            is_smooth=not student.rating,
        )


def _ready(merger: Merger, model: MergedModel) -> Checkpoint:
    return replace(model.checkpoint, label="the merge", tensors=merger.measured(model.checkpoint.tensors))


def _with_tensors_of(fitted: Checkpoint, start: Checkpoint, model: MergedModel) -> MergedModel:
    """The merge with the fit's tensors, and with an account that says which those are."""
    changed = {name for name, value in fitted.tensors.items() if value != start.tensors[name]}
    account = [
        entry.model_copy(update={"action": "fitted"}) if entry.tensor in changed else entry for entry in model.account
    ]
    checkpoint = replace(model.checkpoint, tensors=fitted.tensors)
    return replace(model, checkpoint=checkpoint, account=account, named=[*model.named, start.tensors])


class _ScoreError(RegraftError):
    """The user's function is at fault, and not the recipe that it was given."""


def _rating(function: ScoreFunction, name: str | None, model: RunningModel) -> float:
    """What the user's function makes of the live model. One with a parameter `tokenizer` is given that too."""
    extra = {"tokenizer": model.encoder.tokenizer} if "tokenizer" in signature(function).parameters else {}
    try:
        with torch.no_grad():
            rating = function(model.whole(), **extra)
    except Exception as error:  # The user's function can raise whatever it likes.
        raise _ScoreError(f"--score {name} failed: {type(error).__name__}: {error}") from error
    try:
        number = float(rating)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise _ScoreError(f"--score {name} must return one finite number, higher for better, not {rating!r:.80}.")
    return number
