"""A recipe's parameters, resolved for one tensor."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from regraft.merging.layout.picks import Pick
from regraft.merging.layout.slices import OutputTensor
from regraft.merging.methods.registry import Arithmetic, Parameter
from regraft.merging.recipes.problems import RecipeProblems, TensorMessages, nearest
from regraft.merging.recipes.recipe import Number, Recipe, look_up
from regraft.merging.results import Values
from regraft.models.roles import USUAL_HEAD


class TensorParameters(NamedTuple):
    shared: Values
    each: list[Values]
    arithmetic: Arithmetic


def resolve(
    recipe: Recipe, output: OutputTensor, picks: Sequence[Pick], refusals: TensorMessages
) -> TensorParameters | None:
    """A model's own filters are matched against the tensor's name in that model, and the shared ones in the output."""
    method, levels = recipe.method, (output.part.parameters, output.module.parameters, recipe.parameters)
    shared: Values = {}
    each: list[Values] = [{} for _ in picks]
    arguments: dict[str, Hashable] = {}
    problems = []
    for name, parameter in method.parameters.items():
        if parameter.per_model:
            for (source, _, tensor, _), values in zip(picks, each, strict=True):
                value = _typed(look_up((source.parameters, *levels), name, tensor, output.depth), parameter)
                if value is None:
                    problems.append((f"{source.place}{source.model} has no {name}", "Give it under parameters."))
                values[name] = value if value is not None else 0
            arguments[parameter.argument] = tuple(values[name] for values in each)
        elif (value := _typed(look_up(levels, name, output.name, output.depth), parameter)) is None:
            problems.append((f"{method.name} needs {name}", "Give it under parameters, or with --set."))
        else:
            shared[name] = arguments[parameter.argument] = value
    if method.check and not problems:
        problems += method.check(arguments)
    for cause, remedy in problems:
        refusals.add(cause, output.name, remedy)
    return None if problems else TensorParameters(shared, each, method.arithmetic(**arguments))


def check_filters(recipe: Recipe, tensors: Iterable[str], problems: RecipeProblems) -> None:
    names = set(tensors)
    for rule in recipe.rules():
        if rule.filter is None or any(rule.filter in name for name in names):
            continue
        if rule.filter in f"{USUAL_HEAD}.weight" and "head" in rule.filter:
            problems.warn(
                f"{rule.place}The filter {rule.filter!r} has no effect: the models store no head of their own."
            )
            continue
        parts = dict.fromkeys(part for name in sorted(names) for part in name.split(".") if not part.isdecimal())
        hint = "A filter is a plain part of a name, with no wildcards." if {*"*?^$|\\"} & {*rule.filter} else ""
        problems.refuse_unless_lenient(
            f"{rule.place}The filter {rule.filter!r} matches no tensor. {hint or nearest(rule.filter, parts)}"
        )


def _typed(value: Number | None, parameter: Parameter) -> Number | None:
    if value is None:
        return parameter.default
    if isinstance(parameter.default, bool):
        return bool(value)
    return int(value) if isinstance(parameter.default, int) and value == int(value) else float(value)
