"""Building blocks for the terminal. Names and paths come from users' files, so none is ever read as markup."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console, RenderableType
from rich.text import Text

from regraft import wording

# Control characters could move the cursor or retitle the window, marks of direction could make a name read as another,
# and lone surrogates cannot be printed.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(content: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], content)


def printable_json(content: str) -> str:
    return _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", content)


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def labelled(label: str, content: str, style: str) -> Text:
    return Text.assemble((f"{label}: ", style), text(content))


@dataclass(frozen=True)
class Facts:
    rows: list[tuple[str, str]]

    def __rich__(self) -> Text:
        width = max((len(label) for label, _ in self.rows), default=0)
        return Text("\n").join(
            Text.assemble(text(f"  {label if not index else '':{width}}  ", "dim"), text(line))
            for label, value in self.rows
            for index, line in enumerate(value.split("\n"))
        )


@dataclass(frozen=True)
class Table:
    """The first column holds names; the others are set flush right. A name is never wrapped or cut."""

    headings: Sequence[str]
    rows: list[Sequence[str]]

    def __rich__(self) -> Text:
        lines = [self.headings, *self.rows]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return Text("\n").join(
            text("  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]).rstrip(), "" if index else "dim")
            for index, (name, *cells) in enumerate(lines)
        )


@dataclass(frozen=True)
class TerminalOnly:
    """Advice for whoever ran the command, or what a page shows as a picture."""

    part: RenderableType

    def __rich__(self) -> RenderableType:
        return self.part


@dataclass(frozen=True)
class Wrote:
    """The first line of a command that has an output."""

    output: str
    contents: str
    dry_run: bool

    def __str__(self) -> str:
        return f"{'Dry run: would write' if self.dry_run else 'Wrote'} {self.output}: {self.contents}"

    def __rich__(self) -> Text:
        return text(str(self), "bold")


def facts(rows: Iterable[tuple[str, str | None]]) -> Facts:
    """Labelled lines. One without a value is left out."""
    return Facts([(label, value) for label, value in rows if value])


def wrote(output: object, contents: str, *, dry_run: bool = False) -> Wrote:
    return Wrote(str(output), contents, dry_run)


def whole_size(size: int) -> str:
    """An output's size counts its side files, so it is not that of its weights, which `inspect` gives."""
    return f"{wording.size(size)} in all"


def weights_files(size: int, dtype: str, shards: int) -> str:
    return f"{whole_size(size)}, with {dtype} weights in {wording.count(shards, 'file')}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    return Table(headings, list(rows))


def next_step(*arguments: str) -> TerminalOnly:
    return TerminalOnly(labelled("next", shlex.join(["regraft", *arguments]), "dim"))


def excerpt(passage: str, letters: int) -> str:
    """A passage's start, on one line."""
    line = " ".join(passage.split())
    return line if len(line) <= letters else f"{line[:letters]}…"


def short_names(paths: Sequence[str]) -> list[str]:
    """Models or files by the last parts of their names, where those tell them apart."""
    ends = [re.split(r"[/+\\]", path.rstrip("/\\"))[-1] for path in paths]
    return [end if end and ends.count(end) == 1 else path for end, path in zip(ends, paths, strict=True)]


def names(tensors: list[str]) -> str:
    if len(tensors) <= 3:
        return wording.listing(tensors)
    kinds = list(dict.fromkeys(map(wording.without_indexes, tensors)))
    return f"{len(tensors):,} tensors{', such as' if len(kinds) > 3 else ':'} {', '.join(kinds[:3])}"


def span(values: Iterable[str]) -> str:
    """Sorted values as one value, or as a range."""
    first, *rest = values
    return f"{first} to {rest[-1]}" if rest and rest[-1] != first else first
