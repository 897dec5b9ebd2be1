"""Reading the keys and values that every kind of recipe has."""

import math
from collections.abc import Container, Mapping
from contextlib import suppress
from os import PathLike, fspath
from typing import Any

from regraft.errors import RegraftError
from regraft.merging.recipes.document import Located, line_of
from regraft.merging.recipes.problems import RecipeProblems, nearest
from regraft.merging.recipes.recipe import Number
from regraft.options import parse_dtype

Data = Mapping[Any, Any]


def checked_keys(
    problems: RecipeProblems,
    data: object,
    valid: tuple[str, ...] | None,
    what: str,
    place: str = "",
    parameters: Container[str] = (),
) -> dict[Any, Any]:
    """Require a mapping, and check its keys if some are `valid`. `parameters` are names that belong one level down.

    Any other key is taken out, so that the recipe in an output does not hold the user's remarks.
    """
    if not isinstance(data, dict):
        problems.refuse(f"{place}Keys and values belong here, not {shown(data)}.")
        return {}
    for key in list(data):
        if valid and key not in valid:
            is_misplaced = "parameters" in valid and key in parameters
            hint = "It is a parameter, so move it under `parameters`." if is_misplaced else nearest(key, valid)
            problems.refuse_unless_lenient(f"{line_of(data, key)}{key!r} is not {what}. {hint}")
            del data[key]
    for key, line in data.repeated if isinstance(data, Located) else ():
        problems.refuse_unless_lenient(f"line {line}: {key} is given again, and only this one would count.")
    return data


def entries_at(problems: RecipeProblems, parent: Data, key: str, example: str) -> list[Data]:
    value = parent.get(key)
    if isinstance(value, list | tuple) and value and all(isinstance(entry, Mapping) for entry in value):
        return list(value)
    problems.refuse(f"{line_of(parent, key)}{key} must be a list of entries such as `- {example}`.")
    return []


def dtype_at(problems: RecipeProblems, parent: Data, key: str) -> str | None:
    try:
        return parse_dtype({"half": "float16", "float": "float32"}.get(str(parent.get(key)), parent.get(key)))
    except RegraftError as error:
        problems.refuse(line_of(parent, key) + error.summary.replace("--dtype", key))
        return None


def text_of(problems: RecipeProblems, entry: Data) -> str | None:
    """Read what a model's entry gives as its text."""
    if isinstance(text := entry.get("text"), str | PathLike) and fspath(text):
        return str(fspath(text))
    if text is not None:
        problems.refuse(f"{line_of(entry, 'text')}text must be a file's path or self, not {shown(text)}.")
    return None


def parse_number(value: object) -> Number | None:
    """YAML 1.1 takes 1e-5 for text, and people put numbers in quotes."""
    if str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    with suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str) and math.isfinite(float(value)):
            return float(value)
    return None


def shown(value: object) -> str:
    return "nothing" if value is None else f"{value!r:.80}"
