"""Text of any size, cut into shards that can be read on their own: one document to a line, plain or JSON.

Text in any other form is first written out so.
"""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import IO

from regraft.data.conversations import Passage, passage_of
from regraft.data.tables import ROW_SUFFIXES, BadRow, DataFile, Row, converted, json_lines, starts_as_json
from regraft.data.text import Text
from regraft.errors import RegraftError
from regraft.tensors.value import File

_SMALL_SHARD, _LARGE_SHARD, _SHARDS_WANTED = 1 << 15, 1 << 20, 64
_LOOKAHEAD = 1 << 16
_LINE_END = re.compile(rb"\r\n?|\n")
_CUTS_IN_A_LINE = (re.compile(rb"(?= )"), re.compile(rb"(?=[^\x80-\xbf])"))


@dataclass(frozen=True)
class Shard:
    file: File
    span: range
    is_prose: bool
    first_line: int = 1
    """Known once the shards before it have been counted."""

    def documents(self) -> list[tuple[int, Passage]]:
        """Those that hold text, with their line numbers."""
        lines = self._lines()
        if self.is_prose:
            numbered = list(enumerate((Passage.of(line.rstrip()) for line in lines), 1))
        else:
            try:
                numbered = self._rows(lines)
            except RegraftError:  # Again, for a message that counts lines from the start of the file.
                numbered = self._rows(chain(repeat("\n", self.first_line - 1), lines))
        return [(self.first_line + number - 1, passage) for number, passage in numbered if passage.scored.strip()]

    def _rows(self, lines: Iterable[str]) -> list[tuple[int, Passage]]:
        rows = json_lines(DataFile(self.file.label, self.file.path), lines)
        return list(converted(rows, lambda row: (row.number, _document(row))))

    def line_ends(self) -> int:
        return len(_LINE_END.findall(self._bytes()))

    def _lines(self) -> list[str]:
        lines = []
        for number, raw in enumerate(self._bytes().splitlines(), self.first_line):
            try:
                lines.append(raw.decode("utf-8-sig") + "\n")
            except UnicodeDecodeError:
                lines.append("\0")
            if "\0" in lines[-1]:
                raise RegraftError(f"{self.file.label} is binary, compressed or not saved as UTF-8 (line {number}).")
        return lines

    def _bytes(self) -> bytes:
        with self.file.open() as handle:
            handle.seek(self.span.start)
            return handle.read(len(self.span))


def _document(row: Row) -> Passage:
    if (passage := passage_of(row)[0]).is_prompt:
        raise BadRow("has no assistant message, and only what is already written can be scanned")
    return passage


def shards_of(text: Text, scratch: Path) -> list[Shard]:
    """They depend on the text alone, so that no result depends on how many workers there are."""
    file, is_prose = _in_lines(text) if _has_lines(text) else (_written_out(text, scratch), False)
    if not file.size:
        raise RegraftError(f"{file.label} holds no text.")
    # A power of two divides evenly among the usual numbers of workers.
    count = max(min(1 << (file.size // _SMALL_SHARD).bit_length(), _SHARDS_WANTED), -(-file.size // _LARGE_SHARD))
    with file.open() as handle:
        cuts = {_cut_after(handle, file.size * index // count, is_prose) for index in range(1, count)}
    return [Shard(file, range(start, stop), is_prose) for start, stop in pairwise(sorted({0, *cuts, file.size}))]


def _has_lines(text: Text) -> bool:
    if text.path is None or not text.path.is_file() or text.path.suffix.lower() in {*ROW_SUFFIXES} - {".jsonl"}:
        return False
    with text.path.open("rb") as data:
        return not (starts_as_json(text.files[0]) and data.read(_LOOKAHEAD).partition(b"{")[0].count(b"["))


def _in_lines(text: Text) -> tuple[File, bool]:
    (file,) = text.files
    return File.at(file.path, file.label), not starts_as_json(file) and file.path.suffix.lower() != ".jsonl"


def _written_out(text: Text, scratch: Path) -> File:
    """The documents as JSON Lines. The file's name and time follow from them, so that `--resume` knows its shards."""
    path = scratch / text.digest
    with path.open("w", encoding="utf-8") as lines:
        for passage in text.documents():
            chat = json.loads(passage.variables or "{}") | {"messages": [turn.message for turn in passage.turns]}
            print(json.dumps(chat if passage.is_chat else {"text": passage.scored}), file=lines)
    os.utime(path, ns=(0, 0))
    return File.at(path, text.label)


def _cut_after(handle: IO[bytes], offset: int, is_prose: bool) -> int:
    """The start of the next line. Prose with no line end in sight is cut before a word, or else a character."""
    handle.seek(offset)
    while chunk := handle.read(_LOOKAHEAD):
        chunk += handle.read(chunk.endswith(b"\r"))
        may_cut_line = is_prose and len(chunk) >= _LOOKAHEAD
        for pattern in (_LINE_END, *_CUTS_IN_A_LINE * may_cut_line):
            if match := pattern.search(chunk):
                return offset + match.end()
        offset += len(chunk)
    return offset
