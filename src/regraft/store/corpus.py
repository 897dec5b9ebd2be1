"""Text of any size, cut into shards that can be read on their own: one document to a line, plain or JSON."""

import codecs
import os
import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO

from regraft.errors import RegraftError
from regraft.store.passages import Passage, _json_rows
from regraft.store.values import File

_FORMS = "plain UTF-8 text with a document on each line, or JSON Lines with `text` or `messages`"
_SMALL_SHARD, _LARGE_SHARD, _SHARDS_WANTED = 1 << 15, 1 << 20, 64
_LOOKAHEAD = 1 << 16
_LINE_END = re.compile(rb"\r\n?|\n")
_CUTS_IN_A_LINE = (re.compile(rb"(?= )"), re.compile(rb"(?=[^\x80-\xbf])"))


@dataclass(frozen=True)
class Shard:
    file: File
    span: range
    is_prose: bool

    def documents(self) -> list[Passage]:
        with self.file.open() as handle:
            handle.seek(self.span.start)
            data = handle.read(len(self.span))
        try:
            return self._parse(data, 1)
        except RegraftError:
            # Only the message needs to know how many lines come before.
            return self._parse(data, 1 + self._lines_before())

    def _parse(self, data: bytes, first_line: int) -> list[Passage]:
        lines = filled_lines(data, self.file.label, first_line)
        if self.is_prose:
            return [Passage.of(line) for _, line in lines]
        return list(_json_rows(lines, self.file.label))

    def _lines_before(self) -> int:
        with self.file.open() as handle:
            sizes = (min(_LARGE_SHARD, self.span.start - done) for done in range(0, self.span.start, _LARGE_SHARD))
            return sum(handle.read(size).count(b"\n") for size in sizes)


def filled_lines(data: bytes, label: str, first_line: int = 1) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = []
    for number, raw in enumerate(data.splitlines(), first_line):
        try:
            line = raw.decode("utf-8-sig").rstrip()
        except UnicodeDecodeError:
            line = "\0"
        if "\0" in line:
            raise RegraftError(f"{label} is binary, compressed or not saved as UTF-8 (line {number}).")
        if line:
            lines.append((number, line))
    return lines


def shards_of(argument: str | os.PathLike[str]) -> list[Shard]:
    """They depend on the file alone, so that no result depends on how many workers there are."""
    label, path = os.fspath(argument), Path(argument).expanduser()
    if not path.is_file():
        raise RegraftError(f"{label} is not a file. --text needs {_FORMS}.")
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise RegraftError(f"{label} is a table; export the column that holds the text. --text needs {_FORMS}.")
    file = File.at(path, label)
    # A power of two divides evenly among the usual numbers of workers.
    count = max(min(1 << (file.size // _SMALL_SHARD).bit_length(), _SHARDS_WANTED), -(-file.size // _LARGE_SHARD))
    with file.open() as handle:
        starts_as_json = re.match(rb'\s*\{\s*"', handle.read(_LOOKAHEAD).removeprefix(codecs.BOM_UTF8))
        is_prose = not starts_as_json and path.suffix.lower() not in (".jsonl", ".ndjson", ".json")
        cuts = {_cut_after(handle, file.size * index // count, is_prose) for index in range(1, count)}
    return [Shard(file, range(start, stop), is_prose) for start, stop in pairwise(sorted({0, *cuts, file.size}))]


def _cut_after(handle: IO[bytes], offset: int, is_prose: bool) -> int:
    """The start of the next line. Prose with no line end in sight is cut before a word, or else a character."""
    handle.seek(offset)
    while chunk := handle.read(_LOOKAHEAD):
        may_cut_line = is_prose and len(chunk) == _LOOKAHEAD
        for pattern in (_LINE_END, *_CUTS_IN_A_LINE * may_cut_line):
            if found := pattern.search(chunk):
                return offset + found.end()
        offset += len(chunk)
    return offset
