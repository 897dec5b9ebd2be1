"""From a label as people write it to a target: each option's share of the answer."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from regraft import wording
from regraft.calibration.temperatures import Link
from regraft.data.tables import BadRow, Row, as_number, as_numbers, as_text, folded, is_blank, unpacked
from regraft.errors import RegraftError

_TRUTH = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}
SUM_TOLERANCE = 0.02  # Thirds are often written as 0.33.


class LabelForm(Enum):
    NAME = auto()
    INDEX = auto()
    EITHER = auto()


def target_of(
    label: Any, options: int, link: Link, names: Sequence[str] = (), form: LabelForm = LabelForm.EITHER
) -> list[float]:
    if is_blank(label):
        raise BadRow("has no label")
    if link == "sigmoid" and options == 1 and (share := _number(label)) is not None:
        return _checked([share], options, link)
    index = _named(label, names) if form is not LabelForm.INDEX else None
    if index is None and form is not LabelForm.NAME:
        index = _numbered(label, options)
    if index is not None:
        target = [0.0] * options
        target[index] = 1.0
        return target

    content = unpacked(label)
    if link == "sigmoid" and isinstance(content, list) and all(isinstance(item, str) for item in content):
        content = dict.fromkeys(content, 1.0) if names or not content else content
    if isinstance(content, Mapping):
        content = shares_by_name(content, options, names)
    is_list = isinstance(content, list) or as_text(content).startswith("[")
    if is_list and (shares := as_numbers(content)) is not None:
        return _checked(shares, options, link)
    raise _unknown(label, options, names, form)


def label_form(rows: Sequence[Row], column: str, names: Sequence[Sequence[str]]) -> LabelForm:
    """How one file's labels are meant. It matters where the options are numbers: is `2` the name, or the third?"""
    labels = [row.need(column) for row in rows]
    pairs = [
        (_named(label, offered), _numbered(label, len(offered))) for label, offered in zip(labels, names, strict=True)
    ]
    clash = next((at for at, pair in enumerate(pairs) if None not in pair and pair[0] != pair[1]), None)
    if clash is None:
        return LabelForm.EITHER
    only_names = any(index is None and name is not None for name, index in pairs)
    only_indexes = any(name is None and index is not None for name, index in pairs)
    if only_names != only_indexes:
        return LabelForm.NAME if only_names else LabelForm.INDEX
    if rows[clash].file.is_typed:
        return LabelForm.NAME if isinstance(labels[clash], str | bool) else LabelForm.INDEX
    raise RegraftError(
        f"{rows[clash].place} has the label {labels[clash]!r}, which is the name of one option and the index of "
        "another. Save the rows as JSON Lines, where a string is a name and a number is an index."
    )


def _number(label: Any) -> float | None:
    return _TRUTH.get(folded(label), as_number(label)) if isinstance(label, str) else as_number(label)


def _numbered(label: Any, options: int) -> int | None:
    number = _number(label) if options == 2 else None if isinstance(label, bool) else as_number(label)
    return int(number) if number is not None and number.is_integer() and 0 <= number < options else None


def _named(label: Any, names: Sequence[str]) -> int | None:
    if not names or isinstance(label, list | dict):
        return None
    if label in names:
        return names.index(label)
    text = folded(as_text(label))
    alike = [at for at, name in enumerate(names) if folded(name) == text]
    return alike[0] if len(alike) == 1 else None


def shares_by_name(shares: Mapping[Any, Any], options: int, names: Sequence[str], absent: float = 0.0) -> list[Any]:
    target: list[Any] = [absent] * options
    for name, share in shares.items():
        if share is not None:  # Parquet gives every row every key.
            if (index := _named(name, names) if names else _numbered(name, options)) is None:
                raise _unknown(name, options, names, LabelForm.NAME if names else LabelForm.INDEX)
            target[index] = share
    return target


def _checked(shares: list[float], options: int, link: Link) -> list[float]:
    if len(shares) != options:
        raise BadRow(f"is ragged: its label has {wording.count(len(shares), 'share')} for {options} options")
    if not all(0 <= share <= 1 for share in shares):
        raise BadRow(f"has a label outside 0 to 1: {wording.listing(f'{share:g}' for share in shares)}")
    if link == "sigmoid":
        return shares
    if abs((total := sum(shares)) - 1) > SUM_TOLERANCE:
        raise BadRow(f"has a label that sums to {total:g}, not 1. If each option is a yes or no, pass --link sigmoid")
    return [share / total for share in shares]


def _unknown(label: Any, options: int, names: Sequence[str], form: LabelForm) -> BadRow:
    forms = [f"one of {wording.listing(map(repr, names), 8)}"] if names and form is not LabelForm.INDEX else []
    forms += [f"an index from 0 to {options - 1}"] if form is not LabelForm.NAME else []
    known = " or ".join(forms) if options > 1 else "a number from 0 to 1"
    return BadRow(f"has the unknown label {repr(label)[:80]}; it must be {known}")
