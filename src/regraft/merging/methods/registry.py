"""What a merge method is, and the decorator that makes one of a function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module, metadata
from typing import Any, Literal, TypeVar, overload

from regraft.errors import RegraftError

Formula = TypeVar("Formula", bound=Callable[..., Any])
Arguments = Mapping[str, Any]
Check = Callable[[Arguments], Iterable[str]]
Reach = Literal["elements", "rows", "tensor"]
"""What a formula must be given at once: any run of elements, whole slices along the first axis, or everything."""

ENTRY_POINTS = "regraft.merge_methods"
_BUILT_IN = ("averages", "spherical", "taskvectors", "selective")
_SUPPLIED = ("base", "models", "whole")


@dataclass(frozen=True)
class Parameter:
    argument: str
    per_model: bool
    default: bool | int | float | None
    """None if a recipe must give it."""


@dataclass(frozen=True)
class Method:
    name: str
    formula: Callable[..., Any]
    reach: Reach
    base: Literal["required", "optional", "none"] = field(compare=False)
    """To a method with none, the recipe's base is one more model."""
    least: int = field(compare=False)
    most: int | None = field(compare=False)
    """How many models it takes, apart from the base."""
    parameters: Mapping[str, Parameter] = field(compare=False)
    """By their names in a recipe."""
    unused: tuple[str, ...] = field(compare=False)
    """Parameters that recipes rightly give it, and that cannot change its result."""
    check: Check | None = field(compare=False)
    asks_whole: bool = field(compare=False)


_METHODS: dict[str, Method] = {}


@overload
def merge_method(formula: Formula, /) -> Formula: ...
@overload
def merge_method(*, elementwise: bool = False) -> Callable[[Formula], Formula]: ...
def merge_method(formula: Formula | None = None, /, *, elementwise: bool = False) -> Any:
    """Add a merge method under the function's name.

    The function gets `base` (if it has such an argument) and `models` as fp32 tensors that it must not change, and
    returns the merged tensor. Each further positional argument is a recipe parameter with one value for each model, and
    arrives as a sequence. Keyword-only arguments are shared parameters.

    Args:
        elementwise: Each element of the result depends only on that element of the inputs. The function is then given
            flat pieces, so that memory does not grow with the tensor.
    """
    add = method(reach="elements" if elementwise else "tensor")
    return add if formula is None else add(formula)


def method(
    *,
    reach: Reach,
    least: int = 1,
    most: int | None = None,
    base_optional: bool = False,
    unused: tuple[str, ...] = (),
    check: Check | None = None,
) -> Callable[[Formula], Formula]:
    """As `merge_method`. An optional base is zero when there is none, and an argument `whole` is given a `Whole`."""

    def add(formula: Formula) -> Formula:
        name, arguments = formula.__name__.lower(), inspect.signature(formula).parameters
        if "models" not in arguments:
            raise RegraftError(f"The merge method {name} needs an argument called models.")
        if not _is_built_in(formula) and name in methods() and _is_built_in(_METHODS[name].formula):
            raise RegraftError(f"{name} is a built-in merge method. Give yours another name.")
        _METHODS[name] = Method(
            name,
            formula,
            reach,
            "none" if "base" not in arguments else "optional" if base_optional else "required",
            least,
            most,
            {_in_recipes(key): _parameter(own) for key, own in arguments.items() if key not in _SUPPLIED},
            unused,
            check,
            "whole" in arguments,
        )
        return formula

    return add


def methods() -> Mapping[str, Method]:
    for module in _BUILT_IN:
        import_module(f"{__package__}.{module}")
    return _METHODS


def find_method(name: str) -> Method | None:
    """An installed package can offer one, through an entry point of the same name."""
    name = name.lower().replace("-", "_")
    if name not in methods():
        for entry in metadata.entry_points(group=ENTRY_POINTS, name=name):
            entry.load()
    return _METHODS.get(name)


def _is_built_in(formula: Callable[..., Any]) -> bool:
    return formula.__module__.startswith(f"{__package__}.")


def _in_recipes(argument: str) -> str:
    return "weight" if argument == "weights" else argument.removesuffix("_")


def _parameter(argument: inspect.Parameter) -> Parameter:
    default = None if argument.default is argument.empty else argument.default
    per_model = argument.kind is not argument.KEYWORD_ONLY
    return Parameter(argument.name, per_model, default[0] if isinstance(default, tuple | list) else default)
