"""What `--text` names, in any form that people have it, and a fair sample of it in bounded memory."""

import heapq
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

from regraft import wording
from regraft.data import passages
from regraft.data.conversations import COLUMNS, Passage, passage_of
from regraft.data.passages import CHARACTERS_PER_TOKEN, LONGEST, MOST_CHARACTERS_PER_TOKEN, SHORTEST
from regraft.data.tables import (
    ROW_SUFFIXES,
    DataFile,
    Row,
    converted,
    dataset_files,
    given_rows,
    opened_text,
    read_rows,
    starts_as_json,
)
from regraft.errors import RegraftError
from regraft.options import SELF, TextArgument, Texts

_CHUNK = 1 << 16
_PASSAGES_WANTED = 48
_SCORED_TOKENS = 512
_ROWS = "rows"


class _Survey(NamedTuple):
    characters: int
    has_prompts: bool
    unused: list[str]
    digest: str


@dataclass(frozen=True, eq=False)
class Text:
    """A file, a folder, or rows that a program gave. It is read anew for each sample, and never held."""

    label: str
    path: Path | None
    files: tuple[DataFile, ...] = ()
    rows: Iterable[Any] = ()
    skipped: tuple[str, ...] = ()
    """The files of a folder that hold no text."""

    @property
    def has_prompts(self) -> bool:
        """Whether some rows wait for a model to answer them."""
        return self._survey.has_prompts

    @property
    def digest(self) -> str:
        """Of all that is read from it."""
        return self._survey.digest

    @property
    def notes(self) -> Iterator[str]:
        if unused := self._survey.unused:
            yield f"Only the text of {self.label} is used, and not its {wording.listing(map('`{}`'.format, unused))}."
        if self.skipped:
            yield f"Left out of {self.label}, as they are not UTF-8 text: {wording.listing(self.skipped, 3)}."

    def sample(self, tokens: int, seed: int, *, context: int = 0, by_line: bool = False) -> tuple[list[Passage], bool]:
        """Passages from all over the text, in random order, and whether they are all that it has.

        Args:
            tokens: There are enough for this many, with any usual tokenizer.
            context: The tokens that a model reads at once, if those are more than it is scored on.
            by_line: Each line of prose is a passage, as suits a classifier or an embedding model.
        """
        size = min(self._survey.characters, CHARACTERS_PER_TOKEN * tokens) // _PASSAGES_WANTED
        size = LONGEST if context > _SCORED_TOKENS else min(max(size, SHORTEST), LONGEST)
        return _drawn(self._passages(size, context, by_line), MOST_CHARACTERS_PER_TOKEN * tokens, seed)

    def long_passages(self, count: int, context: int, seed: int) -> list[Passage]:
        """Up to so many passages that can be expected to fill this many tokens."""
        least = CHARACTERS_PER_TOKEN * context
        long = (passage for passage in self._passages(LONGEST, context, False) if passage.characters >= least)
        return _drawn(long, 2 * count * MOST_CHARACTERS_PER_TOKEN * context, seed)[0][:count]

    def documents(self) -> Iterator[Passage]:
        """Each row, and each line of prose."""
        for part in self._parts():
            if isinstance(part, DataFile):
                yield from _lines(part)
            else:
                yield part[0]

    def _passages(self, size: int, context: int, by_line: bool) -> Iterator[Passage]:
        # A generous count of characters, since the model's window cuts off what is too much.
        before = (CHARACTERS_PER_TOKEN + 2) * context if context > _SCORED_TOKENS else 0
        for part in self._parts():
            if isinstance(part, DataFile):
                yield from _lines(part) if by_line else passages.prose(_chunks(part), size, before)
            elif part[0].is_chat:
                yield from passages.bounded(part[0], MOST_CHARACTERS_PER_TOKEN * max(context, 2 * _SCORED_TOKENS))
            elif by_line:
                yield Passage.of(part[0].scored[:_CHUNK])
            else:
                yield from passages.prose([part[0].scored], LONGEST, before)

    def _parts(self) -> Iterator[DataFile | tuple[Passage, list[str]]]:
        """Each file of prose, and each row's passage with the columns that it leaves unused."""
        if self.path is None:
            yield from _filled(given_rows(self.rows, self.label))
        for file in self.files:
            if _holds_rows(file, is_alone=file.path == self.path):
                yield from _filled(read_rows(file, *COLUMNS, needs_anchor=False))
            else:
                yield file

    @cached_property
    def _survey(self) -> _Survey:
        """One pass over all of it, so that a bad row is refused before any work."""
        characters, has_prompts, unused, digest = 0, False, dict[str, None](), blake3()
        for part in self._parts():
            if isinstance(part, DataFile):
                for chunk in _chunks(part):
                    characters += len(chunk.strip())
                    digest.update(chunk.encode())
            else:
                passage, columns = part
                characters += passage.characters
                has_prompts |= passage.is_prompt
                unused |= dict.fromkeys(columns)
                digest.update(repr(passage).encode())
        if not characters:
            raise RegraftError(f"{self.label} holds no text.")
        return _Survey(characters, has_prompts, list(unused), digest.hexdigest())


@dataclass(frozen=True, eq=False, kw_only=True)
class _Pooled(Text):
    texts: Sequence[Text]

    def _parts(self) -> Iterator[DataFile | tuple[Passage, list[str]]]:
        return (part for text in self.texts for part in text._parts())


def pooled(texts: Sequence[Text | None]) -> Text | None:
    """Several texts as one, for a command that gives one figure for all."""
    given = [text for text in texts if text]
    if given and len(given) < len(texts):
        raise RegraftError(
            f"--text {SELF} cannot be pooled with other text here. Give either, and run again for the other."
        )
    return (
        _Pooled(" and ".join(text.label for text in given), None, texts=given) if given[1:] else next(iter(given), None)
    )


def read_text(argument: TextArgument) -> Text | None:
    """Open and check one text. None stands for `self`: the model is to write it."""
    if isinstance(argument, str) and argument == SELF:
        return None
    text = open_text(argument)
    assert text.digest
    return text


def read_texts(arguments: Texts | None) -> list[Text | None]:
    """What a command's `text` holds: nothing, one text, or a list of them."""
    return list(map(read_text, listed_texts(arguments)))


def listed_texts(arguments: Texts | None) -> list[TextArgument]:
    """A list of mappings is one text's rows, and any other list has several texts."""
    if arguments is None:
        return []
    given: Any = arguments
    is_several = isinstance(given, list | tuple) and not any(isinstance(one, Mapping) for one in given[:1])
    return list(given) if is_several else [given]


def name_of(argument: TextArgument) -> str:
    """What stands for a text in a receipt."""
    return os.fspath(argument) if isinstance(argument, str | os.PathLike) else _ROWS


def open_text(argument: TextArgument) -> Text:
    """Find its files, and read none of its rows."""
    if isinstance(argument, Mapping):  # A DatasetDict.
        if "train" not in argument:
            raise RegraftError(f"Give `text` one split or a list of rows, and not all of {wording.listing(argument)}.")
        argument = argument["train"]
    if not isinstance(argument, str | os.PathLike):
        if not isinstance(argument, Iterable):
            raise RegraftError(f"`text` takes a path, `self`, a list of rows or a Dataset, not {argument!r:.60}.")
        return Text(_ROWS, None, rows=list(argument) if isinstance(argument, Iterator) else argument)
    label, path = os.fspath(argument), Path(argument).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it takes a whole sentence for no file.
        return Text(label, path, (DataFile(label, path),))
    if not os.path.isdir(path):  # noqa: PTH112
        raise RegraftError(f"{label:.200} is not a file or a folder. --text takes one of those, or `self`.")
    found = dataset_files(path, label) or [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    files = [DataFile(os.path.join(label, file.relative_to(path)), file) for file in found]  # noqa: PTH118
    skipped = {file: file.path.name for file in files if not _is_readable(file)}
    return Text(label, path, tuple(file for file in files if file not in skipped), skipped=tuple(skipped.values()))


def _holds_rows(file: DataFile, *, is_alone: bool) -> bool:
    """A folder of source code has JSON and tables too. There, only those whose rows have a known shape are rows."""
    suffix = file.path.suffix.lower()
    if is_alone or suffix in (".jsonl", ".ndjson", ".parquet", ".arrow"):
        return suffix in ROW_SUFFIXES or starts_as_json(file)
    try:
        return suffix in ROW_SUFFIXES and not next(read_rows(file, *COLUMNS)).fields.keys().isdisjoint(COLUMNS)
    except RegraftError:
        return False


def _is_readable(file: DataFile) -> bool:
    try:
        return file.path.suffix.lower() in (".parquet", ".arrow") or sum(1 for _ in _chunks(file)) >= 0
    except RegraftError:
        return False


def _chunks(file: DataFile) -> Iterator[str]:
    with opened_text(file.path, file.label, "Save it as UTF-8 text.") as text:
        for chunk in iter(partial(text.read, _CHUNK), ""):
            if "\0" in chunk:
                raise RegraftError(f"{file.label} is binary, or not saved as UTF-8. Save it as UTF-8 text.")
            yield chunk


def _lines(file: DataFile) -> Iterator[Passage]:
    with opened_text(file.path, file.label, "Save it as UTF-8 text.") as text:
        lines = iter(partial(text.readline, _CHUNK), "")
        yield from (Passage.of(line.rstrip()) for line in lines if line.strip())


def _filled(rows: Iterable[Row]) -> Iterator[tuple[Passage, list[str]]]:
    return (read for read in converted(rows, passage_of) if read[0].shown.strip())


def _drawn(offered: Iterable[Passage], characters: int, seed: int) -> tuple[list[Passage], bool]:
    """Each passage gets a random number, and those with the highest stay, until they make this many characters."""
    rng, kept, total, is_whole = random.Random(seed), list[tuple[float, int, Passage]](), 0, True
    for passage in offered:
        if (number := rng.random()) < (0 if is_whole else kept[0][0]):
            continue
        size = max(passage.characters, MOST_CHARACTERS_PER_TOKEN)
        heapq.heappush(kept, (number, size, passage))
        total += size
        while total - kept[0][1] >= characters and len(kept) > _PASSAGES_WANTED:
            total -= heapq.heappop(kept)[1]
            is_whole = False
    return [passage for *_, passage in sorted(kept, key=lambda entry: -entry[0])], is_whole
