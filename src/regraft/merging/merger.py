"""A recipe's models, opened and aligned once, and merged lazily by that recipe or by any other that names them."""

from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from regraft.checkpoint.checkpoint import Checkpoint, Location, Source
from regraft.engine.job import stored_in
from regraft.engine.measuring import measured
from regraft.engine.rounding import why_widened
from regraft.errors import RegraftError
from regraft.formats.receipt import Entry
from regraft.merging.alignment.align import Aligned, align
from regraft.merging.blend import MergedModel, blend
from regraft.merging.merged import Merged
from regraft.merging.parents import Parents, open_parents
from regraft.merging.recipes.names import ModelNames
from regraft.merging.recipes.parser import parse_recipe
from regraft.merging.recipes.problems import RecipeProblems
from regraft.merging.recipes.recipe import Recipe
from regraft.merging.recipes.request import MergeOptions, MergeRequest
from regraft.merging.recipes.stages import parse_stages
from regraft.options import PathLike, parse_dtype
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_being_read: ContextVar[tuple[Path, ...]] = ContextVar("recipes being read", default=())


@dataclass(frozen=True)
class Merger:
    work: Workspace
    request: MergeRequest
    options: MergeOptions
    recipe: Recipe
    parents: Parents
    names: ModelNames
    _statistics: dict[Hashable, Hashable] = field(default_factory=dict)

    @cached_property
    def aligned(self) -> Aligned:
        """Aligning may import torch, so it waits until the command has checked its output's place."""
        return align(self.work, self.parents, self.recipe, self._problems(self.work.warnings))

    @property
    def texts(self) -> dict[str, str]:
        """It has each model's `text:`, as `self` or as a path from the working folder."""
        texts = {source.model: source.text for part in self.recipe.slices for source in part.sources if source.text}
        return {model: self.names.text(text) for model, text in texts.items()}

    @property
    def dtype(self) -> str | None:
        """The output's dtype, if the user has asked for one."""
        return self.options.dtype or self.recipe.out_dtype or self.recipe.dtype

    def parse(self, data: object) -> Recipe:
        """Read another recipe for some or all of the same models, given as plain data."""
        return parse_recipe(data, self._problems([]), self.names.resolve, repeats=True)

    def merge(self, recipe: Recipe | None = None) -> MergedModel:
        """Plan the merge. Its checkpoint is computed as it is read, and holds this recipe's notes and warnings."""
        model, note = self._asked
        return model if recipe is None else self._blend(recipe, note)

    @cached_property
    def _asked(self) -> tuple[MergedModel, str | None]:
        """The merge by its own recipe, and the reason if that needs fp32. Other recipes then get the same dtype."""
        model = self._blend(self.recipe, None)
        note = None if self.dtype else why_widened(self.work.runner, model.unrounded)
        return self._blend(self.recipe, note) if note else model, note

    def _blend(self, recipe: Recipe, why_fp32: str | None) -> MergedModel:
        dtype = "float32" if why_fp32 else self.options.dtype
        model = blend(self.work, recipe, self.aligned, dtype, self.options.seed, self._problems([]))
        notes = (*model.checkpoint.notes, *filter(None, [why_fp32]))
        return replace(model, checkpoint=replace(model.checkpoint, notes=notes))

    def unrounded(self) -> MergedModel:
        """Plan the merge for another step to read, which rounds the result itself."""
        model = self._blend(self.recipe, None)
        return replace(model, checkpoint=model.unrounded)

    def measured(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        """Give merged tensors their statistics, so that reading them is quick.

        Those of earlier calls are used again wherever they still hold, as they do when only the weights have changed.
        """
        keys = {name: value.statistics_key for name, value in tensors.items() if isinstance(value, Merged)}
        known = {
            name: replace(value, statistics=self._statistics[keys[name]])
            for name, value in tensors.items()
            if isinstance(value, Merged) and keys[name] in self._statistics
        }
        ready = measured(self.work.runner, {**tensors, **known})
        for name, value in ready.items():
            if isinstance(value, Merged) and value.statistics is not None:
                self._statistics[keys[name]] = value.statistics
        return ready

    def _problems(self, warnings: list[str]) -> RecipeProblems:
        return RecipeProblems(self.request.refusal, self.options.lenient, warnings)


def open_merger(work: Workspace, request: MergeRequest, options: MergeOptions) -> Merger:
    """Check a recipe, and open its models as the command's inputs."""
    merger = _merger(work, request, options)
    merger.parents.add_to(work)
    return merger


def read_recipe(work: Workspace, argument: str) -> Checkpoint:
    """Return the model that `regraft merge` would write from a recipe's file, to be merged as it is read."""
    request, path = MergeRequest.of_file(argument), Path(argument).expanduser().resolve()
    if path in _being_read.get():
        raise RegraftError(f"{argument} names itself as a model, directly or through another recipe.")
    entered = _being_read.set((*_being_read.get(), path))
    try:
        checkpoint = _as_input(_merger(work, request, MergeOptions()), argument, is_rounded=True)
    finally:
        _being_read.reset(entered)
    recipe, *parents = checkpoint.sources
    return replace(checkpoint, sources=(replace(recipe, files={path.name: path}), *parents))


def _merger(work: Workspace, request: MergeRequest, options: MergeOptions) -> Merger:
    names = ModelNames(work, request)
    problems = RecipeProblems(request.refusal, options.lenient, work.warnings)
    recipes = parse_stages(request.documents, problems, names, repeats=request.allows_repeats)
    stages: dict[str, Checkpoint] = {}

    def opened(recipe: Recipe, options: MergeOptions) -> Merger:
        parents = open_parents(
            work, recipe, stages, files_from=options.files_from, dtype=options.dtype, summary=request.refusal
        )
        return Merger(work, request, options, recipe, parents, names)

    for name, recipe in recipes.stages.items():
        stage = opened(recipe, MergeOptions(lenient=options.lenient, seed=options.seed))
        stages[name] = _as_input(stage, name, is_rounded=stage.dtype is not None)
    files_from = None if options.files_from is None else names.resolve(options.files_from)
    return opened(recipes.final, options.model_copy(update={"files_from": files_from}))


def _as_input(merger: Merger, label: str, *, is_rounded: bool) -> Checkpoint:
    """Merge for another step to read. What the merge does not take from its parents is left out of them."""
    if merger.texts:
        raise RegraftError(
            f"{label} has `text`, so it is fitted and cannot be merged as it is read. "
            "Write it with `regraft merge` first, or take the text out."
        )
    assert merger.request.file
    model = merger.merge() if is_rounded else merger.unrounded()
    read = {(part.file, part.name) for part in stored_in(tuple(model.checkpoint.tensors.values()))}
    reasons = {entry.tensor: entry.reason for entry in model.account if entry.action == "dropped"}
    sources = [Source(Location(label, merger.request.file.path), {}, {})]
    for source in (source for parent in merger.parents.models.values() for source in parent.sources):
        unread = [
            Entry(
                tensor=name, action="dropped", reason=reasons.get(name) or f"{label} does not take it from its model."
            )
            for name, value in source.named
            if (value.file, value.name) not in read and name not in source.decoded
        ]
        sources.append(replace(source, left_out=(*source.left_out, *unread)))
    return replace(model.checkpoint, label=label, sources=tuple(sources))


class Averages:
    """Weighted averages of the same models, for a caller that tries several and writes one."""

    def __init__(
        self,
        work: Workspace,
        models: Sequence[PathLike],
        *,
        files_from: PathLike | None = None,
        dtype: str | None = None,
    ) -> None:
        request = replace(MergeRequest.of_models(models), refusal="The models cannot be averaged")
        options = MergeOptions(files_from=None if files_from is None else str(files_from), dtype=parse_dtype(dtype))
        self.merger = open_merger(work, request, options)
        self.models = [self.merger.names.resolve(model) for model in models]

    def at(self, weights: Sequence[float]) -> MergedModel:
        """Average them with these weights, which are divided by their sum.

        One weight of 1 among zeros gives that parent, in the output's order of tokens and labels.
        """
        return self.merger.merge(self.merger.parse(MergeRequest.of_models(self.models, weights).data))
