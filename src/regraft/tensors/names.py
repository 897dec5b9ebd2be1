"""The tree of modules that dotted tensor names spell out."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple


def owner_of(name: str) -> str:
    """The module that holds a parameter."""
    return name.rpartition(".")[0]


def ancestors(name: str) -> list[str]:
    """The modules around a parameter, outermost first."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def names_tied_to(name: str, ties: Mapping[str, str]) -> list[str]:
    """Every name of a parameter, its source first. `ties` has each alias's source."""
    source = ties.get(name, name)
    return [source, *(alias for alias, other in ties.items() if other == source)]


def is_inner(name: str) -> bool:
    """Whether a module or parameter is in a numbered layer."""
    return any(part.isdecimal() for part in name.split("."))


def absent_submodel(name: str, modules: Container[str]) -> str | None:
    """The whole sub-model around a parameter that is not among these modules, as opposed to a layer or part of one."""
    absent = next((module for module in ancestors(name) if module not in modules), name)
    return absent if name.count(".") > absent.count(".") + 1 and not is_inner(absent) else None


_NUMBERED = re.compile(r"(?P<stack>(?:[^.]+\.)*?)(?P<index>[0-9]{1,6})\.(?P<rest>.+)")


class InLayer(NamedTuple):
    stack: str
    """Everything before the layer's number."""
    layer: int
    rest: str

    def at(self, layer: int) -> str:
        return f"{self.stack}{layer}.{self.rest}"


def layers_of(names: Iterable[str]) -> dict[str, InLayer]:
    """The tensors that are in layers. A layer has sub-modules, unlike the numbered steps of a small head."""
    found = {
        name: InLayer(match["stack"], int(match["index"]), match["rest"])
        for name in names
        if (match := _NUMBERED.fullmatch(name))
    }
    stacks = {place.stack for place in found.values() if "." in place.rest}
    return {name: place for name, place in found.items() if place.stack in stacks}


def depths_of(names: Iterable[str]) -> dict[str, int]:
    """The number of layers in each stack."""
    depths: dict[str, int] = {}
    for place in layers_of(names).values():
        depths[place.stack] = max(depths.get(place.stack, 0), place.layer + 1)
    return depths
