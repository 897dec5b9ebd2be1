"""Sizes, counts and lists of names, as people write and read them."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

_UNITS = ("B", "KB", "MB", "GB", "TB")
_T = TypeVar("_T")


def size(nbytes: float) -> str:
    power = 0
    while nbytes >= 999.5 and power < len(_UNITS) - 1:
        nbytes /= 1000
        power += 1
    return f"{nbytes:.3g} {_UNITS[power]}" if nbytes < 1000 else f"{nbytes:,.0f} {_UNITS[power]}"


def size_as_typed(nbytes: float) -> str:
    """As the value of an option."""
    return size(nbytes).replace(" ", "")


def duration(seconds: float) -> str:
    """Roughly, as suits an estimate."""
    for unit, length in (("hour", 3600), ("minute", 60)):
        if seconds >= 1.5 * length:
            return count(round(seconds / length), unit)
    return count(max(round(seconds / 5) * 5, 1), "second")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def listing(names: Iterable[str], most: int = 4) -> str:
    """The first few names, and how many were left out."""
    items = list(names)
    if len(items) <= most + 1:
        return ", ".join(items)
    return f"{', '.join(items[:most])} and {len(items) - most:,} more"


def series(names: Iterable[str]) -> str:
    """Names in a sentence, with "and" before the last."""
    items = list(names)
    return f"{', '.join(items[:-1])} and {items[-1]}" if 1 < len(items) <= 6 else listing(items, 5)


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layer 2 before layer 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def in_natural_order(by_name: Mapping[str, _T]) -> dict[str, _T]:
    return {name: by_name[name] for name in sorted(by_name, key=natural_order)}


def kinds(names: Iterable[str], most: int = 4) -> str:
    """A listing in which one name stands for every layer's."""
    return listing(dict.fromkeys(map(without_indexes, names)), most)


def without_indexes(name: str) -> str:
    """`layers.3.mlp` as `layers.*.mlp`, so that one line can stand for every layer."""
    if name.startswith(("lora_", "lycoris_")):  # kohya's names have underscores for dots.
        name = re.sub(r"(?<=_)[0-9]+(?=_)", "*", name)
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))
