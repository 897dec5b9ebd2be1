"""The tree of modules that dotted tensor names spell out."""

from collections.abc import Container, Mapping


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
