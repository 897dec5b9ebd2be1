"""A user's probe text: plain text, or JSON Lines with `text` or `messages`."""

import json
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft.data.tables import (
    JSON_SUFFIXES,
    LONGEST_LINE,
    TABLE_SUFFIXES,
    BadRow,
    DataFile,
    Row,
    converted,
    is_blank,
    json_lines,
    lowered,
    opened_text,
)
from regraft.errors import RegraftError
from regraft.options import SELF

_MOST_BYTES = 16_000_000
_FORMS = "plain UTF-8 text, or JSON Lines with `text` or `messages`"
_ANSWERS = ("completion", "answer", "response")
_LONGEST, _SHORTEST, _PASSAGES_WANTED = 1200, 60, 32


@dataclass(frozen=True)
class Turn:
    role: str
    content: str


@dataclass(frozen=True)
class Passage:
    """A text or a conversation. A model is scored on what the assistant says, and reads the rest as context."""

    turns: tuple[Turn, ...]
    is_chat: bool = False
    """Whether it goes through the chat template of a model that has one."""
    separator: str = ""
    """What stands between the turns otherwise."""
    generated: tuple[int, ...] = ()
    """The ids of the last turn, if a model generated it."""
    is_sampled: bool = False
    """Whether that turn was drawn at random, so that no model can be expected to reproduce it."""

    @classmethod
    def of(cls, text: str, context: str = "") -> "Passage":
        return cls((Turn("user", context),) * bool(context) + (Turn("assistant", text),))

    @property
    def scored(self) -> str:
        return " ".join(turn.content for turn in self.turns if turn.role == "assistant")

    @property
    def context(self) -> str:
        return "\n".join(turn.content for turn in self.turns if turn.role != "assistant")

    @property
    def shown(self) -> str:
        """What stands for it in a result."""
        return self.context if self.is_prompt else self.scored

    @property
    def is_prompt(self) -> bool:
        """Whether it still waits for its answer."""
        return all(turn.role != "assistant" for turn in self.turns)

    @property
    def has_answer(self) -> bool:
        return bool(self.context) and not self.is_sampled

    @property
    def prompt(self) -> "Passage":
        """All but the last turn."""
        return Passage(self.turns[:-1], self.is_chat, self.separator)


@dataclass(frozen=True)
class TextFile:
    label: str
    path: Path
    rows: list[Passage]
    """One for each line."""
    is_prose: bool
    is_cut: bool
    """Whether the file goes on beyond what was read."""

    @property
    def has_prompts(self) -> bool:
        return any(row.is_prompt for row in self.rows)

    def passages(self) -> list[Passage]:
        """Pieces of a length that suits a language model. Lines of prose run on; rows of JSON Lines stay apart."""
        size = min(max(sum(len(row.scored) for row in self.rows) // _PASSAGES_WANTED, _SHORTEST), _LONGEST)
        passages: list[Passage] = []
        for row in self.rows:
            if row.is_chat or not (self.is_prose or len(row.scored) > _LONGEST):
                passages.append(row)
                continue
            width = size if self.is_prose else _LONGEST
            pieces = textwrap.wrap(row.scored, width, expand_tabs=False, replace_whitespace=False)
            if self.is_prose and passages and len(passages[-1].scored) + len(pieces[0]) < size:
                pieces[0] = f"{passages.pop().scored}\n{pieces[0]}"
            passages += map(Passage.of, pieces)
        return passages


def read_text(argument: str | os.PathLike[str], least_tokens: int) -> TextFile | None:
    """The file's passages, or None for `self`."""
    if argument == SELF:
        return None
    label, path = os.fspath(argument), Path(argument).expanduser()
    needed = f"--text needs {_FORMS}, of at least {least_tokens} tokens (about {least_tokens * 3 // 4} words)."
    if not path.is_file():
        raise RegraftError(f"{label} is not a file. --text takes a file, or `self`.")
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise RegraftError(f"{label} is a table; export the column that holds the text. {needed}")
    with opened_text(path, label, needed) as file:
        lines, is_cut = (file.read(_MOST_BYTES) + file.readline(LONGEST_LINE)).split("\n"), bool(file.read(1))
    lines = [f"{line}\n" for line in lines]
    if any("\0" in line for line in lines):
        raise RegraftError(f"{label} is binary, or not saved as UTF-8. {needed}")
    filled = [line.rstrip() for line in lines if line.strip()]
    starts_as_json = bool(filled) and filled[0].lstrip().startswith('{"')
    is_prose = not starts_as_json and path.suffix.lower() not in JSON_SUFFIXES
    objects = json_lines(DataFile(label, path), lines, "with `text` or `messages`")
    passages = map(Passage.of, filled) if is_prose else converted(objects, passage_of)
    rows = [row for row in passages if row.shown.strip()]
    if not rows:
        raise RegraftError(f"{label} holds no text. {needed}")
    return TextFile(label, path, rows, is_prose, is_cut)


def passage_of(row: Row) -> Passage:
    match row.fields:
        case {"messages": [_, *_] as messages}:
            return Passage(tuple(map(_turn, messages)), is_chat=True, separator="\n\n")
        case {"text": str() | None as text}:
            return Passage.of(text or "")
        case {"prompt": str() | [_, *_] as prompt}:
            return _prompted(
                prompt, next((row.fields[key] for key in _ANSWERS if not is_blank(row.fields.get(key))), None)
            )
    raise BadRow(
        f"needs a string `text` or `prompt`, or a list of `messages`; it has {', '.join(row.fields) or 'nothing'}"
    )


def _prompted(prompt: Any, answer: Any) -> Passage:
    """A prompt and its answer, if it has one. Each is text or, as TRL also takes them, a list of messages."""
    turns: list[Turn] = []
    for role, part in (("user", prompt), ("assistant", answer)):
        if isinstance(part, list):
            turns += map(_turn, part)
        elif part is not None:
            turns.append(Turn(role, part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)))
    return Passage(tuple(turns), is_chat=True, separator="" if isinstance(prompt, str) else "\n\n")


def _turn(message: Any) -> Turn:
    match lowered(message):
        case {"role": str(role), "content": str(content)}:
            return Turn(role.strip().lower(), content)
        case {"role": str(role), "content": list(parts)} if all(isinstance(part, dict) for part in parts):
            return Turn(role.strip().lower(), "".join(str(part.get("text", "")) for part in parts))
    raise BadRow("has a message without a `role` and a `content` that is text")
