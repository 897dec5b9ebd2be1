"""A recipe's parameters, resolved for one tensor."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from regraft.merging.layout.picks import Pick
from regraft.merging.layout.slices import OutputTensor
from regraft.merging.methods.registry import Parameter
from regraft.merging.recipes.problems import RecipeProblems, nearest
from regraft.merging.recipes.recipe import Number, Recipe, look_up
from regraft.merging.results import Values

_TIED_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Resolved:
    shared: Values
    each: list[Values]
    arguments: dict[str, Hashable]
    """Both, as the formula takes them."""
    problems: list[str]


def resolve(recipe: Recipe, cell: OutputTensor, picks: Sequence[Pick]) -> Resolved:
    """A model's own filters are matched against the tensor's name in that model, and the shared ones in the output."""
    levels = (cell.part.parameters, cell.module.parameters, recipe.parameters)
    resolved = Resolved({}, [{} for _ in picks], {}, [])
    for name, parameter in recipe.method.parameters.items():
        if parameter.per_model:
            for (source, _, tensor, _), values in zip(picks, resolved.each, strict=True):
                value = _typed(look_up((source.parameters, *levels), name, tensor, cell.depth), parameter)
                if value is None:
                    resolved.problems.append(f"{source.place}{source.model} has no {name}. Give it under parameters.")
                values[name] = value if value is not None else 0
            resolved.arguments[parameter.argument] = tuple(values[name] for values in resolved.each)
        elif (value := _typed(look_up(levels, name, cell.name, cell.depth), parameter)) is None:
            resolved.problems.append(f"{recipe.method.name} needs {name}. Give it under parameters, or with --set.")
        else:
            resolved.shared[name] = resolved.arguments[parameter.argument] = value
    if recipe.method.check and not resolved.problems:
        resolved.problems.extend(recipe.method.check(resolved.arguments))
    return resolved


def check_filters(recipe: Recipe, tensors: Iterable[str], findings: RecipeProblems) -> None:
    names = set(tensors)
    for rule in recipe.rules():
        if rule.filter is None or any(rule.filter in name for name in names):
            continue
        if rule.filter in _TIED_HEAD and "head" in rule.filter:
            findings.warn(
                f"{rule.place}The filter {rule.filter!r} has no effect: the models store no head of their own."
            )
            continue
        parts = dict.fromkeys(part for name in sorted(names) for part in name.split(".") if not part.isdecimal())
        hint = "A filter is a plain part of a name, with no wildcards." if {*"*?^$|\\"} & {*rule.filter} else ""
        findings.doubt(
            f"{rule.place}The filter {rule.filter!r} matches no tensor. {hint or nearest(rule.filter, parts)}"
        )


def _typed(value: Number | None, parameter: Parameter) -> Number | None:
    if value is None:
        return parameter.default
    if isinstance(parameter.default, bool):
        return bool(value)
    return int(value) if isinstance(parameter.default, int) and value == int(value) else float(value)
