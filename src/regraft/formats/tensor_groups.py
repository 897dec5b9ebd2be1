"""Many tensors under one pattern, such as `layers.{0..60}.experts.{0..255}.weight`. docs/formats.md defines it."""

import json
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise, product
from typing import Any, TypeVar

from regraft.results import Record
from regraft.wording import natural_order

_Key = TypeVar("_Key", bound=Hashable)
Names = tuple[str, ...]
Digests = dict[str, str]

SHORT_DIGEST = 8
"""A receipt keeps so many digits of a tensor's digest. They only name the tensor, once its file's digest differs."""
_LEAST_GROUPED = 64
_MOST_EXPANDED = 2_000_000
_NAME_KEYS = ("name", "tensor")

_LAST_INDEX = re.compile(r"(.*\.|)(0|[1-9][0-9]{0,8})(\..*|)", re.DOTALL)
_RANGE_OR_BRACE = re.compile(r"\{\{|\{([0-9]{1,9})\.\.([0-9]{1,9})\}")


def fold(rows: Iterable[tuple[_Key, Names]]) -> list[tuple[_Key, Names]]:
    """Join the rows that have one key, and whose names differ only by indexes that rise in step."""
    folded = []
    rows = ((key, _escaped(names)) for key, names in rows)
    while True:  # Each turn makes a range of every name's last plain index.
        indexes: dict[tuple[_Key, tuple[tuple[str, int, str], ...]], list[int]] = {}
        for key, names in rows:
            matches = [match for name in names if (match := _LAST_INDEX.fullmatch(name))]
            if not names or len(matches) < len(names):
                folded.append((key, tuple(_RANGE_OR_BRACE.sub(_plain_if_single, name) for name in names)))
                continue
            first = int(matches[0][2])
            places = tuple((match[1], int(match[2]) - first, match[3]) for match in matches)
            indexes.setdefault((key, places), []).append(first)
        if not indexes:
            return folded
        rows = [
            (key, tuple(f"{head}{{{low + shift}..{high + shift}}}{tail}" for head, shift, tail in places))
            for (key, places), numbers in indexes.items()
            for low, high in _runs(numbers)
        ]


def fold_long_runs(rows: Iterable[tuple[_Key, Names]]) -> list[tuple[_Key, Names]]:
    """As `fold`, in order of name. A short run stays as its names, so that they can be read and searched for."""
    folded = []
    for key, patterns in fold(rows):
        if count(patterns[0]) >= _LEAST_GROUPED:
            folded.append((key, patterns))
        else:
            folded += [(key, _escaped(names)) for names in zip(*map(expand, patterns), strict=True)]
    return sorted(folded, key=lambda row: natural_order(row[1][0]))


def _escaped(names: Names) -> Names:
    return tuple(name.replace("{", "{{") for name in names)


def patterns_for(names: Iterable[str]) -> list[str]:
    return [pattern for _, (pattern,) in fold_long_runs((None, (name,)) for name in names)]


def expand(pattern: str) -> Iterator[str]:
    """The names, with the last range running fastest."""
    return map("".join, product(*([str(choice) for choice in part] for part in _parts(pattern))))


def count(pattern: str) -> int:
    return math.prod(map(len, _parts(pattern)))


def _parts(pattern: str) -> Iterator[range | tuple[str]]:
    start = 0
    for match in _RANGE_OR_BRACE.finditer(pattern):
        yield (pattern[start : match.start()],)
        yield range(int(match[1]), max(int(match[1]), int(match[2])) + 1) if match[1] else ("{",)
        start = match.end()
    yield (pattern[start:],)


def _runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        consecutive = [number for _, number in run]
        yield consecutive[0], consecutive[-1]


def _plain_if_single(match: re.Match[str]) -> str:
    return match[1] if match[1] and match[1] == match[2] else match[0]


def grouped_digests(digests: Digests) -> Digests:
    return {pattern: "".join(digests[name] for name in expand(pattern)) for pattern in patterns_for(digests)}


def expanded_digests(groups: Digests) -> Digests:
    digests = {}
    for pattern, joined in groups.items():
        if len(joined) != SHORT_DIGEST * count(pattern):
            raise ValueError(f"{pattern} does not have one digest for each tensor")
        for place, name in enumerate(expand(pattern)):
            digests[name] = joined[SHORT_DIGEST * place : SHORT_DIGEST * (place + 1)]
    return digests


def expanded_names(patterns: Sequence[str]) -> list[str]:
    require_plausible(patterns)
    return sorted((name for pattern in patterns for name in expand(pattern)), key=natural_order)


def can_be_grouped(items: object) -> bool:
    """Whether this is a long list of names or of named records, in the order that expanding it would give."""
    if not isinstance(items, list) or len(items) < _LEAST_GROUPED:
        return False
    names = [item if isinstance(item, str) else getattr(item, "name", None) for item in items]
    return all(isinstance(name, str) for name in names) and all(
        first < second for first, second in pairwise(natural_order(str(name)) for name in names)
    )


def grouped_items(items: Sequence[str | Record]) -> list[Any]:
    def row(item: str | Record) -> tuple[str, Names]:
        content = item if isinstance(item, str) else item.public_json()
        names = list(_names_in(content))
        distinct = tuple(dict.fromkeys(names))
        return json.dumps(_renamed(content, {name: str(place) for place, name in enumerate(distinct)})), distinct

    return [
        _renamed(json.loads(shared), {str(place): pattern for place, pattern in enumerate(patterns)})
        for shared, patterns in fold_long_runs(map(row, items))
    ]


def expanded_items(groups: object) -> list[Any]:
    if not isinstance(groups, list) or not all(isinstance(_name_of(group), str) for group in groups):
        raise ValueError("`grouped` names a field that is no list of tensors")
    require_plausible(map(_name_of, groups))
    items = []
    for group in groups:
        patterns = list(dict.fromkeys(_names_in(group)))
        if len(set(map(count, patterns))) > 1:
            raise ValueError(f"the names that go with {_name_of(group)} are not as many")
        for names in zip(*map(expand, patterns), strict=True):
            items.append(_renamed(group, dict(zip(patterns, names, strict=True))))
    return sorted(items, key=lambda item: natural_order(_name_of(item)))


def _name_of(item: Any) -> Any:
    return item.get("name") if isinstance(item, dict) else item


def _names_in(content: Any, is_name: bool = True) -> Iterator[str]:
    """The tensor names in an item of a result: the item itself, or its `name` and `tensor` fields however deep."""
    if isinstance(content, dict):
        for key, part in content.items():
            yield from _names_in(part, key in _NAME_KEYS)
    elif isinstance(content, list):
        for part in content:
            yield from _names_in(part, False)
    elif is_name and isinstance(content, str):
        yield content


def _renamed(content: Any, names: Mapping[str, str], is_name: bool = True) -> Any:
    if isinstance(content, dict):
        return {key: _renamed(part, names, key in _NAME_KEYS) for key, part in content.items()}
    if isinstance(content, list):
        return [_renamed(part, names, False) for part in content]
    return names[content] if is_name and isinstance(content, str) else content


def require_plausible(patterns: Iterable[str]) -> None:
    if sum(map(count, patterns)) > _MOST_EXPANDED:
        raise ValueError(f"its patterns stand for more than {_MOST_EXPANDED:,} tensors")
