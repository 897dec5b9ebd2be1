"""The options of a fit and its files of labelled rows, checked and read without torch."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from regraft.calibration.temperatures import Link
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import LOADER_BOUNDS, is_decision_model
from regraft.data.tables import DataFile, Row, column_name, read_rows
from regraft.errors import RegraftError, refuse_if
from regraft.options import PathLike, parse_weights

ANSWER_COLUMNS = ("gold", "expected")
"""Where the rows for a decision model have their answers. The first that answers a question counts."""
_NAMES = ("link", "rule", "by", "text_column", "text_pair_column", "label_column", "prompt_column", "choices_column")


@dataclass(frozen=True)
class TemperatureOptions:
    """Their defaults and help are those of the `calibrate` command."""

    by: str | None
    min_count: int
    min_temperature: float
    max_temperature: float
    link: Link | None
    rule: str
    shuffle_options: tuple[int, int] | None
    folds: int
    bins: int
    seed: int
    text_column: str
    text_pair_column: str | None
    label_column: str
    prompt_column: str
    choices_column: str

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "TemperatureOptions":
        """The options among a function's arguments, which have the same names."""
        given = {field.name: arguments[field.name] for field in fields(cls)}
        given |= {name: column_name(given[name]) for name in _NAMES if given[name] is not None}
        given["shuffle_options"] = _sizes(given["shuffle_options"])
        options = cls(**given)
        low, high = options.min_temperature, options.max_temperature
        rules = {
            f"--link must be softmax or sigmoid, not {options.link!r}.": options.link in (None, "softmax", "sigmoid"),
            f"--rule must be exact or thx01, not {options.rule!r}.": options.rule in ("exact", "thx01"),
            f"--min-count must be at least 1, not {options.min_count}.": options.min_count >= 1,
            f"--folds must be from 2 to 100, not {options.folds}.": 2 <= options.folds <= 100,
            f"--bins must be from 1 to 1000, not {options.bins}.": 1 <= options.bins <= 1000,
            f"--min-temperature ({low:g}) must be above 0 and below --max-temperature ({high:g}), which must be "
            "finite.": 0 < low < high < math.inf,
            "--rule thx01 has its own grid, from 0.5 to 5. Leave out --min-temperature and --max-temperature.": (
                options.rule != "thx01" or (low <= LOADER_BOUNDS[0] and high >= LOADER_BOUNDS[1])
            ),
        }
        refuse_if([problem for problem, holds in rules.items() if not holds], "The options cannot be used")
        return options

    @property
    def bounds(self) -> tuple[float, float]:
        return LOADER_BOUNDS if self.rule == "thx01" else (self.min_temperature, self.max_temperature)

    def refuse_shuffling(self) -> None:
        if self.shuffle_options:
            raise RegraftError("--shuffle-options is for laya and thx01 decision models, which read all the options.")


def _sizes(typed: str | None) -> tuple[int, int] | None:
    if typed is None:
        return None
    sizes = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", str(typed).strip())
    if not sizes or not 2 <= int(sizes[1]) <= int(sizes[2] or sizes[1]):
        raise RegraftError(f"--shuffle-options takes the fewest and most options, from 2 up, as 5:24; not {typed!r}.")
    return int(sizes[1]), int(sizes[2] or sizes[1])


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


def rows_for(checkpoint: Checkpoint, files: Sequence[DataFile], options: TemperatureOptions) -> list[Row]:
    anchors = (*ANSWER_COLUMNS, options.label_column) if is_decision_model(checkpoint) else (options.label_column,)
    return [row for file in files for row in read_rows(file, *anchors)]
