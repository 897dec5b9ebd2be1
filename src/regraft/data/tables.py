"""The one reader of people's tables: JSON Lines, a JSON array, CSV as spreadsheets save it, Parquet and Arrow."""

import ast
import csv
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from regraft import wording
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import loads

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
ROW_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *_WORKBOOK_SUFFIXES, ".pq", ".arrow")
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES, _MOST_PROBLEMS = 50, 10_000
LONGEST_LINE = 64_000_000
_CHUNK, _ROWS_AT_ONCE = 1 << 16, 256
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_T = TypeVar("_T")


class BadRow(ValueError):
    """What is wrong with a row, worded to follow "Line 3 of data.csv"."""


@dataclass(frozen=True)
class DataFile:
    label: str
    path: Path
    counts_in: str = "Line"
    is_typed: bool = True
    """Whether it tells a number from a string. In CSV every cell is a string."""

    @classmethod
    def at(cls, argument: str | os.PathLike[str]) -> "DataFile":
        label, path = os.fspath(argument), Path(argument).expanduser()
        if not path.is_file():
            raise RegraftError(f"{label} is not a file.")
        return cls(label, path)


class Row(NamedTuple):
    file: DataFile
    number: int
    fields: dict[str, Any]
    """The cells, by `column_name`."""

    @property
    def place(self) -> str:
        return f"{self.file.counts_in} {self.number} of {self.file.label}"

    def need(self, column: str) -> Any:
        if column not in self.fields:
            has = wording.listing(self.fields, 12) or "nothing"
            raise RegraftError(f"{self.place} has no `{column}`; it has {has}.")
        return self.fields[column]

    def listed(self, column: str) -> Any:
        """A list: the column `logits`, or else the columns `logit_0`, `logit_1`... up to the last that is filled."""
        if column in self.fields or not (names := _numbered_columns(column, tuple(self.fields))):
            return self.need(column)
        cells = [self.fields[name] for name in names]
        while cells and is_blank(cells[-1]):
            cells.pop()
        if any(map(is_blank, cells)):
            raise BadRow(f"is ragged: it has an empty cell among its {column}")
        return cells


def read_rows(file: DataFile, *anchors: str, needs_anchor: bool = True) -> Iterator[Row]:
    """The rows that are not empty. A table's header is the first line that names one of the columns `anchors`.

    Without `needs_anchor`, a table may have a single column, and one that names none of them starts with its header.
    """
    suffix = file.path.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        raise RegraftError(f"{file.label} is a workbook. Save the sheet as CSV UTF-8.")
    rows = _arrow_rows(file) if suffix in (".parquet", ".pq", ".arrow") else _text_rows(file, anchors, needs_anchor)
    if (first := next(rows, None)) is None:
        raise RegraftError(f"{file.label} holds no rows.")
    return chain([first], rows)


def given_rows(rows: Iterable[Any], label: str) -> Iterator[Row]:
    """Rows from a program: a list of mappings, or a `datasets.Dataset`."""
    file = DataFile(label, Path(), "Row")
    for number, content in enumerate(rows, 1):
        if not isinstance(content, Mapping):
            raise RegraftError(f"Row {number} of {label} is a {type(content).__name__}. Give a mapping for each row.")
        cells = {str(name): _without_nulls(cell) for name, cell in content.items()}
        yield _object_row(file, number, loads(json.dumps(cells, default=_plain)))


def dataset_files(folder: Path, label: str) -> list[Path]:
    """The Arrow files of a folder that `datasets` saved: all of a Dataset's, or those of a DatasetDict's `train`."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(state.parent.name for state in folder.glob("*/state.json"))
        if "train" not in splits and len(splits) != 1:
            raise RegraftError(f"{label} has the splits {wording.listing(splits)}. Name the folder of one of them.")
        folder /= "train" if "train" in splits else splits[0]
    return sorted(folder.glob("data-*.arrow")) if (folder / "state.json").is_file() else []


def starts_as_json(file: DataFile) -> bool:
    with file.path.open("rb") as data:
        return bool(re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', data.read(_CHUNK)))


def converted(rows: Iterable[Row], convert: Callable[[Row], _T]) -> Iterator[_T]:
    """Each row converted. After the last, all the bad ones are refused together."""
    problems = []
    for row in rows:
        try:
            yield convert(row)
        except BadRow as error:
            problems.append(f"{row.place} {error}.")
            if len(problems) == _MOST_PROBLEMS:
                break
    if len(problems) == 1:
        raise RegraftError(problems[0])
    refuse_if(problems, "The data cannot be used")


@contextmanager
def opened_text(path: Path, label: str, remedy: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError:
        raise RegraftError(f"{label} is binary, or not saved as UTF-8. {remedy}") from None


def lines_of(text: TextIO, label: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            raise RegraftError(
                f"Line {number} of {label} has over {LONGEST_LINE:,} characters. Put each row on a line."
            )
        yield line


def json_lines(file: DataFile, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.isspace():
            yield _object_row(file, number, _parsed(line, file, number))


def folded(name: str) -> str:
    """One form for the ways of typing a name: in either case, with spaces around it, with accents composed or not."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


@lru_cache(maxsize=4096)
def column_name(typed: str) -> str:
    """`Text pair` as `text_pair`."""
    return re.sub(r"[\s-]+", "_", folded(typed))


def lowered(content: Any) -> Any:
    return {column_name(key): value for key, value in content.items()} if isinstance(content, dict) else content


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def as_text(cell: Any) -> str:
    """A scalar as a name, which is the same whether it was saved as 3, 3.0 or "3"."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def as_number(cell: Any) -> float | None:
    """A cell's number, with a decimal point or a decimal comma."""
    try:
        return float(cell.replace(",", ".").replace("−", "-") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError):
        return None


def as_numbers(cell: Any) -> list[float] | None:
    """A list of numbers, also as text: `[1.5, 2]`, `1.5 2` or `1,5; 2`."""
    if isinstance(cell, list) and set(map(type, cell)) == {float}:
        return cell
    if isinstance(cell, str):
        inside = cell.strip().strip("[]")
        cell = inside.split(";") if ";" in inside else inside.split(",") if "," in inside else inside.split()
    numbers: list[Any] = [as_number(item) for item in cell] if isinstance(cell, list) else [as_number(cell)]
    return None if None in numbers else numbers


def unpacked(cell: Any) -> Any:
    """The list or object that a cell holds as JSON, or as Python prints it. Anything else stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (loads, lambda text: loads(json.dumps(ast.literal_eval(text)))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def _text_rows(file: DataFile, anchors: tuple[str, ...], needs_anchor: bool) -> Iterator[Row]:
    with opened_text(file.path, file.label, "In a spreadsheet, choose CSV UTF-8.") as text:
        start = text.read(_CHUNK).lstrip()
        text.seek(0)
        if re.match(r"\[\s*\{", start):
            yield from _array_rows(DataFile(file.label, file.path, "Item"), text)
        elif start.startswith("{") or file.path.suffix.lower() in JSON_SUFFIXES:
            yield from json_lines(file, lines_of(text, file.label))
        elif start:
            head = list(islice(rest := lines_of(text, file.label), _MOST_TITLE_LINES))
            file = DataFile(file.label, file.path, is_typed=False)
            yield from _table_rows(file, chain(head, rest), *_header(file, head, anchors, needs_anchor))


def _array_rows(file: DataFile, text: TextIO) -> Iterator[Row]:
    """One item at a time, so that an array of any size takes little memory."""
    decoder, held, number = json.JSONDecoder(), text.read(_CHUNK).lstrip()[1:], 1
    while not (held := _BETWEEN_ITEMS.sub("", held, 1)).startswith("]"):
        try:
            end = decoder.raw_decode(held)[1]
        except (ValueError, RecursionError) as error:
            if len(held) > LONGEST_LINE or not (more := text.read(max(len(held), _CHUNK))):
                raise RegraftError(f"Item {number} of {file.label} is not JSON ({_cause(error)}).") from None
            held += more
        else:
            yield _object_row(file, number, loads(held[:end]))
            held, number = held[end:], number + 1
    if (held[1:] + text.read(_CHUNK)).strip():
        raise RegraftError(f"{file.label} goes on after its array. Save one array, or one object on each line.")


def _parsed(line: str, file: DataFile, number: int) -> Any:
    try:
        return loads(line)
    except (ValueError, RecursionError) as error:
        raise RegraftError(
            f"Line {number} of {file.label} is not JSON ({_cause(error)}). Put one object on each line."
        ) from None


def _cause(error: Exception) -> str:
    return getattr(error, "msg", "it is too deep or too long")


def _plain(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


def _without_nulls(cell: Any) -> Any:
    """Arrow gives every object in a column all the keys that any of them has."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return list(map(_without_nulls, cell)) if isinstance(cell, list) and dict in map(type, cell[:1]) else cell


def _object_row(file: DataFile, number: int, content: Any) -> Row:
    row = Row(file, number, lowered(content))
    if not isinstance(content, dict):
        raise RegraftError(f"{row.place} is not an object. Put one object, in braces, on each line.")
    return row


def _table_rows(file: DataFile, lines: Iterator[str], above: int, separator: str, header: list[str]) -> Iterator[Row]:
    width = max(place for place, name in enumerate(header, 1) if name)
    # Strict, because an unclosed quote would otherwise swallow the rows that follow it.
    reader = csv.reader(islice(lines, above + 1, None), delimiter=separator, skipinitialspace=True, strict=True)
    number = above + 2
    try:
        for cells in reader:
            if "".join(cells).strip() and not _repeats(header, cells):
                if len(cells) < width or "".join(cells[len(header) :]).strip():
                    raise RegraftError(
                        f"Line {number} of {file.label} is ragged: it has {wording.count(len(cells), 'cell')}, and the "
                        f"header has {width}. Fill the row, and put quotes around a cell that holds {separator!r}."
                    )
                yield Row(file, number, {name: cell for name, cell in zip(header, cells, strict=False) if name})
            number = above + 2 + reader.line_num
    except csv.Error as error:
        raise RegraftError(f"Line {number} of {file.label} is not CSV ({error}). Check its quotes.") from None


def _header(
    file: DataFile, head: list[str], anchors: tuple[str, ...], needs_anchor: bool
) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its separator, and its names."""
    csv.field_size_limit(LONGEST_LINE)
    readings = [
        (above, separator, [column_name(cell) for cell in cells])
        for above, line in enumerate(head)
        for separator in _SEPARATORS
        if any(cells := next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        and line.strip(_SEPARATORS + " \n")
    ]
    found = [one for one in readings if set(anchors).intersection(one[2]) and sum(map(bool, one[2])) > needs_anchor]
    if not (found or needs_anchor):
        found = sorted((one for one in readings if one[0] == readings[0][0]), key=lambda one: -len(one[2]))
    if not found:
        first = next((line.strip() for line in head if line.strip()), "")
        wanted = " or ".join(f"`{name}`" for name in anchors)
        raise RegraftError(
            f"{file.label} has no header with {wanted} and other columns. It starts with {first[:80]!r}."
        )
    above, _, header = found[0]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise RegraftError(f"Line {above + 1} of {file.label} names the column `{twice[0]}` twice.")
    return found[0]


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as where two exports were joined."""
    return len(cells) == len(header) and all(
        len(cell) <= 2 * len(name) + 8 and column_name(cell) == name for cell, name in zip(cells, header, strict=True)
    )


def _arrow_rows(file: DataFile) -> Iterator[Row]:
    from pyarrow import ArrowException, OSFile, ipc, parquet  # type: ignore[import-untyped]

    file, is_parquet = DataFile(file.label, file.path, "Row"), file.path.suffix.lower() != ".arrow"
    try:
        with OSFile(str(file.path)) as data:
            if is_parquet:
                batches = parquet.ParquetFile(data, buffer_size=_CHUNK, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
            else:
                batches = ipc.open_stream(data)
            contents = (content for batch in batches for content in batch.to_pylist())
            for number, content in enumerate(contents, 1):
                yield _object_row(file, number, {name: _without_nulls(cell) for name, cell in content.items()})
    except ArrowException as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise RegraftError(f"{file.label} is not a readable {kind} file: {error}") from None


@lru_cache(maxsize=64)
def _numbered_columns(column: str, names: tuple[str, ...]) -> list[str]:
    pattern = re.compile(rf"(?:{re.escape(column)}|{re.escape(column.removesuffix('s'))})[_.]?\d*")
    return sorted(filter(pattern.fullmatch, names), key=wording.natural_order)
