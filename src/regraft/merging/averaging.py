"""Weighted averages of the same models, for a caller that tries several and writes one."""

from collections.abc import Sequence
from dataclasses import replace

from regraft.engine.devices import parse_device
from regraft.engine.runner import Runner
from regraft.merging.alignment.align import align
from regraft.merging.blend import MergedModel
from regraft.merging.parents import ModelNames, Parents
from regraft.merging.recipes.parser import parse_recipe
from regraft.merging.recipes.problems import RecipeProblems
from regraft.merging.recipes.recipe import Recipe
from regraft.merging.recipes.request import MergeRequest
from regraft.merging.workbench import Workbench
from regraft.options import PathLike, parse_dtype


class Averages:
    """The models are opened and aligned once. `inputs` has their sources, and describes them for a receipt."""

    def __init__(
        self,
        runner: Runner,
        models: Sequence[PathLike],
        *,
        files_from: PathLike | None = None,
        dtype: str | None = None,
        any_base: bool = False,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        self._findings = RecipeProblems("The models cannot be averaged")
        self._names, self._dtype = ModelNames(self._findings), parse_dtype(dtype)
        self._bench = Workbench(runner, self._findings, parse_device(device), trust_remote_code)
        self.models = [self._names.resolve(model) for model in models]
        recipe = self._recipe([1.0] * len(models))
        lead = None if files_from is None else self._names.resolve(files_from)
        self.inputs = Parents.open(recipe, lead, self._findings.summary, any_base=any_base, dtype=self._dtype)
        self.aligned = align(self._bench, self.inputs, recipe)
        self._equal = MergedModel(self._bench, recipe, self.aligned, self._dtype, 0)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self._bench.notes, *self._equal.notes()]))

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._findings.warnings))

    def at(self, weights: Sequence[float]) -> MergedModel:
        """Its `checkpoint` is computed as it is read, and its `account` is the receipt's.

        The weights are divided by their sum. One weight of 1 among zeros gives that parent, in the output's order of
        tokens and labels.
        """
        bench = replace(self._bench, findings=RecipeProblems(self._findings.summary))
        return MergedModel(bench, self._recipe(weights), self.aligned, self._dtype, 0)

    def _recipe(self, weights: Sequence[float]) -> Recipe:
        request = MergeRequest.of_models(self.models, weights)
        return parse_recipe(request.data, self._findings, self._names.resolve, repeats=True)
