"""Several recipes in one file, as for mergekit-multi. A stage's `name` stands for its result wherever a model can."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from regraft import wording
from regraft.checkpoint.locations import split_stack
from regraft.merging.recipes.document import line_of
from regraft.merging.recipes.names import ModelNames
from regraft.merging.recipes.parser import parse_recipe
from regraft.merging.recipes.problems import RecipeProblems, nearest
from regraft.merging.recipes.recipe import Recipe


@dataclass(frozen=True)
class StagedRecipe:
    final: Recipe
    stages: dict[str, Recipe]
    """The final recipe needs these. Each comes after those that it names."""


def parse_stages(
    documents: Sequence[object], problems: RecipeProblems, names: ModelNames, *, repeats: bool
) -> StagedRecipe:
    """The stage without a name is the output. If all have names, it is the one that no other uses."""
    named = _by_name(documents, problems)
    if len(named) > 1:
        names.stages.update(name for name in named if name is not None)
    recipes = {name: parse_recipe(data, problems, names.resolve, repeats=repeats) for name, data in named.items()}
    needs = {name: _stages_in(recipe, problems, names) for name, recipe in recipes.items()}
    problems.raise_if_any()
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        steps = ", and ".join(f"{user} needs {used}" for user, used in pairwise(cycle))
        problems.refuse(f"{needs[cycle[0]][cycle[1]]}The stages form a cycle: {steps}.")
        problems.raise_if_any()
    unused = [name for name in named if not any(name in used for used in needs.values())]
    if None not in unused and len(unused) > 1:
        problems.refuse(
            f"{line_of(named[unused[-1]], 'name')}Any of {wording.listing(map(str, unused))} could be the output. "
            "Take the name off the stage that is."
        )
        problems.raise_if_any()
    final = None if None in unused else unused[0]
    needed = {final}
    for name in reversed(order):
        if name in needed:
            needed |= needs[name].keys()
        else:
            problems.warn(f"{line_of(named[name], 'name')}The output does not use the stage {name}, so it is not made.")
    stages = {name: recipes[name] for name in order if name in needed - {final} and name is not None}
    return StagedRecipe(recipes[final], stages)


def _by_name(documents: Sequence[object], problems: RecipeProblems) -> dict[str | None, object]:
    named: dict[str | None, object] = {}
    for data in documents or [None]:
        given = data.get("name") if isinstance(data, Mapping) else None
        name = None if given is None else str(given)
        if name in named and name is None:
            problems.refuse(
                f"{line_of(data)}Only the output's stage may be without a name. Give this or the other one."
            )
        elif name in named:
            problems.refuse(f"{line_of(data, 'name')}Another stage is called {name} too. Give each its own name.")
        elif given is not None and not (isinstance(given, str) and given and "+" not in given):
            problems.refuse(
                f"{line_of(data, 'name')}A stage's name must be text without a plus sign, not {given!r:.80}."
            )
        named[name] = data
    problems.raise_if_any()
    return named


def _stages_in(recipe: Recipe, problems: RecipeProblems, names: ModelNames) -> dict[str | None, str]:
    """Return the stages that a recipe names, each with its place there."""
    stages: dict[str | None, str] = {}
    for model in recipe.models if names.stages else ():
        first, place = split_stack(model)[0], recipe.places.get(model, "")
        if first in names.stages:
            stages[first] = place
        elif "/" not in first and not names.existing(first):
            problems.refuse(
                f"{place}{first} is neither a stage nor a folder. {nearest(first, sorted(names.stages))} "
                "Among stages, a Hub id needs its owner, as in org/name."
            )
    return stages
