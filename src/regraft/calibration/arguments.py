"""The options of a fit, checked."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from regraft.calibration.temperatures import Link
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import is_decision_model
from regraft.data.tables import DataFile, Row, column_name, read_rows
from regraft.errors import RegraftError, refuse_if
from regraft.options import PathLike, parse_weights

LOADER_BOUNDS = (0.5, 5.0)
"""laya and thx01 clamp each temperature to these. They are also the ends of thx01's grid."""
_NAMES = ("link", "rule", "by", "text_column", "text_pair_column", "label_column", "prompt_column", "choices_column")


@dataclass(frozen=True)
class FitOptions:
    by: str | None = None
    min_count: int = 40
    min_temperature: float = 0.05
    max_temperature: float = 20.0
    link: Link | None = None
    rule: str = "exact"
    shuffle_options: tuple[int, int] | None = None
    folds: int = 5
    bins: int = 10
    seed: int = 0
    text_column: str = "text"
    text_pair_column: str | None = None
    label_column: str = "label"
    prompt_column: str = "prompt"
    choices_column: str = "choices"

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "FitOptions":
        """The settings among a function's arguments, which have the same names."""
        given = {field.name: arguments[field.name] for field in fields(cls)}
        given |= {name: column_name(given[name]) for name in _NAMES if given[name] is not None}
        given["shuffle_options"] = _sizes(given["shuffle_options"])
        own = cls(**given)
        low, high = own.min_temperature, own.max_temperature
        rules = {
            f"--link must be softmax or sigmoid, not {own.link!r}.": own.link in (None, "softmax", "sigmoid"),
            f"--rule must be exact or thx01, not {own.rule!r}.": own.rule in ("exact", "thx01"),
            f"--min-count must be at least 1, not {own.min_count}.": own.min_count >= 1,
            f"--folds must be from 2 to 100, not {own.folds}.": 2 <= own.folds <= 100,
            f"--bins must be from 1 to 1000, not {own.bins}.": 1 <= own.bins <= 1000,
            f"--min-temperature ({low:g}) must be above 0 and below --max-temperature ({high:g}), which must be "
            "finite.": 0 < low < high < math.inf,
            "--rule thx01 has its own grid, from 0.5 to 5. Leave out --min-temperature and --max-temperature.": (
                own.rule != "thx01" or (low <= LOADER_BOUNDS[0] and high >= LOADER_BOUNDS[1])
            ),
        }
        refuse_if([problem for problem, holds in rules.items() if not holds], "The options cannot be used")
        return own

    @property
    def bounds(self) -> tuple[float, float]:
        return LOADER_BOUNDS if self.rule == "thx01" else (self.min_temperature, self.max_temperature)

    def refuse_shuffling(self) -> None:
        if self.shuffle_options:
            raise RegraftError("--shuffle-options is for laya and thx01 decision models, which read all the options.")


def _sizes(typed: str | None) -> tuple[int, int] | None:
    if typed is None:
        return None
    found = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", str(typed).strip())
    if not found or not 2 <= int(found[1]) <= int(found[2] or found[1]):
        raise RegraftError(f"--shuffle-options takes the fewest and most options, from 2 up, as 5:24; not {typed!r}.")
    return int(found[1]), int(found[2] or found[1])


def parse_shares(typed: str | Sequence[float], count: int) -> tuple[float, ...]:
    weights = parse_weights(typed, count)
    if (total := math.fsum(weights)) <= 1e-8 * max(map(abs, weights)):
        raise RegraftError(f"--weights must sum to more than 0, and {typed!r} does not.")
    return tuple(weight / total for weight in weights)


def data_files(data: PathLike | Sequence[PathLike]) -> list[DataFile]:
    files = [DataFile.at(argument) for argument in ([data] if isinstance(data, str | os.PathLike) else data)]
    if not files:
        raise RegraftError("--data is needed: labelled rows that the model was not trained on.")
    for place, file in enumerate(files):
        if any(file.path.samefile(other.path) for other in files[:place]):
            raise RegraftError(f"--data names {file.label} twice, so its rows would be judged by their own fit.")
    return files


def rows_for(checkpoint: Checkpoint, files: Sequence[DataFile], settings: FitOptions) -> list[Row]:
    anchor = "gold" if is_decision_model(checkpoint) else settings.label_column
    return [row for file in files for row in read_rows(file, anchor)]
