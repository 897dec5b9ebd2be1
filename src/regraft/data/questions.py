"""Typed questions about a state, as decision models take them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft.data.tables import (
    BadRow,
    DataFile,
    Row,
    as_text,
    converted,
    folded,
    is_blank,
    lowered,
    read_rows,
    unpacked,
)
from regraft.formats.jsonfiles import Json
from regraft.options import PathLike

TYPES = ("choice", "score", "noul")


@dataclass(frozen=True)
class AskedQuestion:
    state: Any
    definition: Json
    place: str

    @property
    def shown(self) -> str:
        parts = (self.definition["instructions"], self.state)
        return " | ".join(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts)


@dataclass(frozen=True)
class QuestionFile:
    label: str
    path: Path
    questions: list[AskedQuestion]


def read_questions(argument: PathLike) -> QuestionFile:
    """Rows with a `state` and its `questions`. Any `gold` answers are passed over."""
    file = DataFile.at(argument)
    rows = converted(read_rows(file, "state"), _asked)
    return QuestionFile(file.label, file.path, [question for questions in rows for question in questions])


def by_question_id(row: Row, column: str) -> Json:
    content = unpacked(row.need(column))
    if not isinstance(content, dict):
        raise BadRow(f"needs `{column}` as an object whose keys are the questions' ids")
    return {str(name): value for name, value in content.items() if not is_blank(value)}


def parse_question(definition: Any) -> Json:
    """A question with its `type` and `criteria` in the one form that the packages take."""
    question = lowered(definition)
    if not isinstance(question, dict) or not question.get("instructions"):
        raise BadRow("needs `type` and `instructions`")
    kind, criteria = folded(as_text(question.get("type"))), question.get("criteria")
    match kind, criteria:
        case "choice", list() | dict() if criteria:
            pairs = criteria.items() if isinstance(criteria, dict) else [(name, None) for name in criteria]
            criteria = {str(name): description for name, description in pairs}
            if len(criteria) < len(pairs):
                raise BadRow("offers an option twice")
        case "score", [_, *_]:
            pass
        case "noul", None | dict():
            criteria = {str(key).lower(): description for key, description in (criteria or {}).items()}
        case "choice" | "score" | "noul", _:
            raise BadRow(f"lacks the `criteria` of a {kind} question, or has them in another form")
        case _:
            raise BadRow(f"has the type {question.get('type')!r}; the types are {', '.join(TYPES)}")
    return question | {"type": kind, "criteria": criteria}


def _asked(row: Row) -> list[AskedQuestion]:
    if row.need("state") is None or not (definitions := by_question_id(row, "questions")):
        raise BadRow("has no state, or no questions")
    asked = []
    for name, definition in definitions.items():
        try:
            asked.append(AskedQuestion(row.fields["state"], parse_question(definition), row.place))
        except BadRow as error:
            raise BadRow(f"asks {name!r}, which {error}") from None
    return asked
