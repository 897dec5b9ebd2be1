"""What a merge method is, and the decorators that make one of a function."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from regraft.errors import RegraftError

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.merging.methods.whole import Whole

Definition = TypeVar("Definition", bound=Callable[..., Any])
Arguments = Mapping[str, Any]
ArgumentCheck = Callable[[Arguments], Iterable[tuple[str, str]]]
"""It gives the cause and the remedy of each problem."""
Reach = Literal["elements", "rows", "tensor"]
"""What a formula must be given at once: any run of elements, whole slices along the first axis, or everything."""
BaseUse = Literal["required", "optional", "none"]
"""An optional base is zero when there is none. To a method that takes none, the recipe's base is one more model."""

ENTRY_POINTS = "regraft.merge_methods"
_BUILT_IN = ("averages", "spherical", "task_vectors", "selective", "spectral")
_SUPPLIED = ("base", "models", "whole")


@dataclass(frozen=True)
class Arithmetic(ABC):
    """A method with its parameters filled in: all that is done to one tensor.

    `apply` does it in torch, on any device. The CPU's kernels read the fields of the same object.
    """

    @abstractmethod
    def apply(self, base: Tensor | None, models: list[Tensor], whole: Whole) -> Tensor: ...

    @property
    def reach(self) -> Reach:
        return "elements"

    @property
    def measured_by(self) -> Hashable:
        """The parameters on which its statistics of the whole tensor depend, or None if it needs no statistics."""
        return None


@dataclass(frozen=True)
class Formula(Arithmetic):
    """A function of tensors, and the arguments that a recipe gives it."""

    function: Callable[..., Tensor]
    arguments: tuple[tuple[str, Hashable], ...]
    supplied: tuple[str, ...]
    """Which of `base`, `models` and `whole` the function takes."""
    needs: Reach

    def apply(self, base: Tensor | None, models: list[Tensor], whole: Whole) -> Tensor:
        if base is None and "base" in self.supplied:
            base = models[0].new_zeros(models[0].shape)
        available = {"base": base, "models": models, "whole": whole}
        return self.function(**{name: available[name] for name in self.supplied}, **dict(self.arguments))

    @property
    def reach(self) -> Reach:
        return self.needs

    @property
    def measured_by(self) -> Hashable:
        return self if "whole" in self.supplied else None


@dataclass(frozen=True)
class Parameter:
    argument: str
    per_model: bool
    default: bool | int | float | None
    """It is None if a recipe must give the parameter."""


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    arithmetic: Callable[..., Arithmetic]
    """It takes the parameters by their arguments' names."""
    parameters: Mapping[str, Parameter]
    """They are keyed by their names in a recipe."""
    is_built_in: bool
    base: BaseUse
    least: int = 1
    most: int | None = None
    """`least` and `most` count the models apart from the base."""
    unused: tuple[str, ...] = ()
    """Recipes rightly give it these parameters, which cannot change its result."""
    check: ArgumentCheck | None = None


_METHODS: dict[str, Method] = {}


@overload
def merge_method(formula: Definition, /) -> Definition: ...
@overload
def merge_method(*, elementwise: bool = False) -> Callable[[Definition], Definition]: ...
def merge_method(formula: Definition | None = None, /, *, elementwise: bool = False) -> Any:
    """Add a merge method under the function's name.

    The function gets `base` (if it has such an argument) and `models` as fp32 tensors that it must not change, and
    returns the merged tensor. Each further positional argument is a recipe parameter with one value for each model, and
    arrives as a sequence. Keyword-only arguments are shared parameters.

    Args:
        elementwise: Each element of the result depends only on that element of the inputs. The function is then given
            flat pieces, so that memory does not grow with the tensor.
    """
    add = formula_method(reach="elements" if elementwise else "tensor")
    return add if formula is None else add(formula)


def formula_method(*, reach: Reach, base_optional: bool = False, **limits: Any) -> Callable[[Definition], Definition]:
    """Add a method that is a function of tensors, as `merge_method` does. An argument `whole` is given a `Whole`.

    `limits` are the last fields of `Method`.
    """

    def add(function: Definition) -> Definition:
        supplied = tuple(name for name in _SUPPLIED if name in inspect.signature(function).parameters)
        if "models" not in supplied:
            raise RegraftError(f"The merge method {function.__name__.lower()} needs an argument called models.")

        def arithmetic(**arguments: Hashable) -> Formula:
            return Formula(function, tuple(arguments.items()), supplied, reach)

        base: BaseUse = "none" if "base" not in supplied else "optional" if base_optional else "required"
        _register(function, arithmetic, base, limits)
        return function

    return add


def described_method(*, base: BaseUse, **limits: Any) -> Callable[[Definition], Definition]:
    """Add a method that is a function from its parameters to an `Arithmetic`."""

    def add(function: Definition) -> Definition:
        _register(function, function, base, limits)
        return function

    return add


def methods() -> Mapping[str, Method]:
    for module in _BUILT_IN:
        import_module(f"{__package__}.{module}")
    return _METHODS


def find_method(name: str) -> Method | None:
    """Find a method by its name. An installed package can offer one, through an entry point of the same name."""
    name = name.lower().replace("-", "_")
    if name not in methods():
        for entry in metadata.entry_points(group=ENTRY_POINTS, name=name):
            entry.load()
    return _METHODS.get(name)


def _register(
    function: Callable[..., Any], arithmetic: Callable[..., Arithmetic], base: BaseUse, limits: Mapping[str, Any]
) -> None:
    name, is_built_in = function.__name__.lower(), function.__module__.startswith(f"{__package__}.")
    if not is_built_in and name in methods() and _METHODS[name].is_built_in:
        raise RegraftError(f"{name} is a built-in merge method. Give yours another name.")
    arguments = inspect.signature(function).parameters
    parameters = {_in_recipes(key): _parameter(argument) for key, argument in arguments.items() if key not in _SUPPLIED}
    _METHODS[name] = Method(name, arithmetic, parameters, is_built_in, base, **limits)


def _in_recipes(argument: str) -> str:
    return "weight" if argument == "weights" else argument.removesuffix("_")


def _parameter(argument: inspect.Parameter) -> Parameter:
    default = None if argument.default is argument.empty else argument.default
    per_model = argument.kind is not argument.KEYWORD_ONLY
    return Parameter(argument.name, per_model, default[0] if isinstance(default, tuple | list) else default)
