"""Searching for a better recipe: first among a few methods and scales, and then over each model's parameters."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize

from regraft.formats.jsonfiles import Json
from regraft.merging.methods.registry import Method, find_method

# In the order in which they are tried. The last four decompose every matrix, so only a long search reaches them.
_OTHER_METHODS: tuple[tuple[str, Json], ...] = (
    ("ties", {"density": 0.5, "normalize": False}),
    ("dare_ties", {"density": 0.5}),
    ("ties", {"density": 0.2, "normalize": False}),
    ("tsv", {}),
    ("iso_c", {}),
    ("iso_cts", {}),
    ("wudi", {}),
)
_SCALES = (0.5, 2.0)
_SHARES = ("density", "t")
"""These parameters cannot exceed 1."""
_LOWEST, _HIGHEST, _FIRST_STEP, _LAST_STEP = -3.0, 2.5, 0.6, 0.03
"""They are logarithms of the factor on a parameter."""


@dataclass(frozen=True)
class Variable:
    """A parameter of one model, or with None of the method. A gradient or a list of filters is scaled as one."""

    model: str | None
    name: str


@dataclass(frozen=True)
class RecipeSpace:
    """The recipes that differ from one by a factor on each of its parameters. Recipes are plain data here."""

    centre: Json
    name_of: Callable[[str], str]
    """It gives one name to all the ways of writing a model."""

    @property
    def method(self) -> Method:
        method = find_method(self.centre["merge_method"])
        assert method, "the recipe has been parsed"
        return method

    @property
    def is_normalised(self) -> bool:
        """Whether only the weights' ratios matter."""
        return "slerp" in self.method.name or bool(self._setting([self.centre], "normalize"))

    @property
    def weights(self) -> list[Variable]:
        return self._in_use(Variable(model, "weight") for model in self._models)

    @property
    def variables(self) -> list[Variable]:
        sizes = [Variable(None, "lambda"), *self.weights[1:]] if self.is_normalised else self.weights
        return self._in_use([Variable(None, "t"), *sizes, *(Variable(model, "density") for model in self._models)])

    def bounds(self, variable: Variable) -> tuple[float, float]:
        return _LOWEST, max(-math.log(self._largest(variable)), 0.0) if variable.name in _SHARES else _HIGHEST

    def moved(self, variables: Sequence[Variable], factors: Sequence[float]) -> Json:
        recipe = copy.deepcopy(self.centre)
        for variable, factor in zip(variables, factors, strict=True):
            places = [(levels[0], self._setting(levels, variable.name)) for levels in self._places(recipe, variable)]
            for level, setting in places if factor != 1 else ():
                level["parameters"] = (level.get("parameters") or {}) | {variable.name: _scaled(setting, factor)}
        return recipe

    def alternatives(self, any_method: bool) -> Iterator[Json]:
        """Large moves, which a local search is slow to make."""
        weights = self.weights
        if weights and not self.is_normalised:
            yield from (self.moved(weights, [scale] * len(weights)) for scale in _SCALES)
        for name, parameters in _OTHER_METHODS if any_method and self.centre.get("base_model") else ():
            # The start is a mean. The methods without a density set their own scale, from weights of 1.
            scale = 1 if "density" in parameters else len(weights)
            yield self.moved(weights, [scale] * len(weights)) | {"merge_method": name, "parameters": dict(parameters)}

    @property
    def _models(self) -> list[str]:
        base = self.centre.get("base_model") if self.method.base != "none" else None
        models = dict.fromkeys(
            self._name(levels[0]["model"]) for levels in _levels(self.centre) if "model" in levels[0]
        )
        return [model for model in models if not base or model != self._name(base)]

    def _name(self, model: object) -> str:
        return self.name_of(model) if isinstance(model, str) else repr(model)

    def _in_use(self, variables: Iterator[Variable] | Sequence[Variable]) -> list[Variable]:
        return [one for one in variables if one.name in self.method.parameters and self._largest(one)]

    def _places(self, recipe: Json, variable: Variable) -> Iterator[list[Json]]:
        """Where a variable is set: in each of its model's entries, or wherever the method's parameter is."""
        for levels in _levels(recipe):
            level = levels[0]
            if variable.model is None:
                is_place = level is recipe or variable.name in (level.get("parameters") or {})
            else:
                is_place = "model" in level and self._name(level["model"]) == variable.model
            if is_place and self._setting(levels, variable.name) is not None:
                yield levels

    def _setting(self, levels: Sequence[Json], name: str) -> Any:
        given = (level["parameters"][name] for level in levels if name in (level.get("parameters") or {}))
        parameter = self.method.parameters.get(name)
        return next(given, parameter and parameter.default)

    def _largest(self, variable: Variable) -> float:
        return _largest([self._setting(levels, variable.name) for levels in self._places(self.centre, variable)])


class _OutOfTrials(Exception):
    pass


def search_recipe(
    start: Json,
    loss: Callable[[Json], float],
    *,
    trials: int,
    name_of: Callable[[str], str] = str,
    any_method: bool = False,
    is_smooth: bool = True,
) -> tuple[Json, int]:
    """The recipe with the lowest loss, and how many were tried.

    Args:
        start: It is tried first, and wins unless another is strictly better.
        is_smooth: False for a loss that moves in steps, as an accuracy does, where a local search stops early.
    """
    tried: dict[str, tuple[float, Json]] = {}

    def attempt(recipe: Json) -> float:
        if (key := repr(recipe)) not in tried:
            if len(tried) == trials:
                raise _OutOfTrials
            tried[key] = loss(recipe), recipe
        return tried[key][0]

    def best() -> Json:
        return min(tried.values(), key=lambda trial: trial[0])[1]

    with suppress(_OutOfTrials):
        attempt(start)
        for recipe in list(RecipeSpace(start, name_of).alternatives(any_method))[: trials // 3]:
            attempt(recipe)
        space = RecipeSpace(best(), name_of)
        if variables := space.variables:

            def objective(point: Any) -> float:
                return attempt(space.moved(variables, np.exp(point).tolist()))

            bounds = list(map(space.bounds, variables))
            radii = {"initial_tr_radius": _FIRST_STEP, "final_tr_radius": _LAST_STEP}
            optimize.minimize(objective, np.zeros(len(bounds)), method="COBYQA", bounds=bounds, options=radii)
            if not is_smooth:
                optimize.direct(objective, bounds, maxfun=2 * trials, locally_biased=False)
    return best(), len(tried)


def _levels(level: Json, *around: Json) -> Iterator[list[Json]]:
    """Each part of a recipe that can have parameters, followed by the parts around it."""
    yield [level, *around]
    inner = [part for key in ("models", "slices", "sources") for part in level.get(key) or ()]
    for part in (*inner, *(level.get("modules") or {}).values()):
        yield from _levels(part, level, *around)


def _scaled(setting: Any, factor: float) -> Any:
    if isinstance(setting, list):
        return [_scaled(item, factor) for item in setting]
    if isinstance(setting, dict):
        return setting | {"value": _scaled(setting["value"], factor)}
    return float(f"{float(setting) * factor:.3g}")


def _largest(setting: Any) -> float:
    if isinstance(setting, list):
        return max(map(_largest, setting), default=0.0)
    return _largest(setting["value"]) if isinstance(setting, dict) else abs(float(setting or 0))
