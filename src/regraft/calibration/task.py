"""What every kind of model shares: questions from rows, their logits, and an output that holds the temperatures."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from regraft import wording
from regraft.calibration import temperatures
from regraft.calibration.arguments import TemperatureOptions
from regraft.calibration.labels import label_form, target_of
from regraft.calibration.log_loss import Scored
from regraft.calibration.logits import group_name
from regraft.calibration.results import Fitted, Kind
from regraft.calibration.temperatures import Calibration, Link
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.tables import BadRow, Row, as_text, converted
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json
from regraft.models.running.decision import DecisionModel
from regraft.models.running.examples import WAVE_TOKENS
from regraft.models.running.memory import open_running
from regraft.models.running.model import RunningModel
from regraft.workspace import Workspace

_Model = TypeVar("_Model", RunningModel, DecisionModel)


class Unencodable(Exception):
    """Why a question cannot be put to the model."""


class Question(NamedTuple):
    row: int
    """Its row's place among all the rows."""
    content: Any
    target: list[float]
    type: str | None = None


@dataclass(frozen=True)
class Saved:
    """A model with its new temperatures."""

    checkpoint: Checkpoint
    calibration: Calibration
    head: list[str] = field(default_factory=list)
    head_error: float | None = None


class Task(ABC, Generic[_Model]):
    """The rows as questions for one model, or for several that share its tokenizer and labels."""

    kind: ClassVar[Kind]
    link: Link = "softmax"
    earlier: Calibration | None = None
    """The temperatures that the model came with."""
    model: _Model

    def __init__(self, work: Workspace, checkpoint: Checkpoint, rows: list[Row], options: TemperatureOptions) -> None:
        self.work, self.rows, self.options = work, rows, options
        self.questions = self.read(checkpoint)
        self._values = [group_name(row.need(options.by)) for row in rows] if options.by else None
        self._encoded: list[tuple[Question, Any]] = []
        self._skipped = self._truncated = 0

    @abstractmethod
    def read(self, checkpoint: Checkpoint) -> list[Question]:
        """Check the options and the rows. No weight has been read yet."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint) -> _Model: ...

    @abstractmethod
    def encode(self, content: Any) -> tuple[Any, bool]:
        """A question as the model's input, and whether it had to be cut."""

    @abstractmethod
    def logits(self, inputs: list[Any], title: str) -> list[list[float]]: ...

    def save(self, checkpoint: Checkpoint, calibration: Calibration) -> Saved:
        """`checkpoint` is the one that was scored last."""
        files = {**checkpoint.files, temperatures.FILE: dump_json(calibration.model_dump())}
        return Saved(replace(checkpoint, files=files), calibration)

    @property
    def counts(self) -> Fitted:
        asked = len(self.questions) - self._skipped
        return Fitted(
            kind=self.kind, rows=len(self.rows), questions=asked, skipped=self._skipped, truncated=self._truncated
        )

    def score(
        self, checkpoint: Checkpoint, chosen_rows: NDArray[np.bool_] | None = None, title: str = "Scoring"
    ) -> Scored:
        if hasattr(self, "model"):  # Two models need not fit in memory together.
            self.model.close()
        self.model = self.load(checkpoint)
        self._encoded = self._encoded or self._encode_all(checkpoint.label)
        asked = [pair for pair in self._encoded if chosen_rows is None or chosen_rows[pair[0].row]]
        questions, logits = [question for question, _ in asked], self.logits([inputs for _, inputs in asked], title)
        for question, values in zip(questions, logits, strict=True):
            if not np.isfinite(values).all():
                raise RegraftError(
                    f"{self.rows[question.row].place} gets NaN or infinite logits from {checkpoint.label}."
                )
        return Scored.of(
            self.link,
            np.concatenate(logits),
            np.concatenate([question.target for question in questions]),
            np.array([len(values) for values in logits]),
            np.array([question.row for question in questions]),
            [question.type for question in questions],
            self._values and [self._values[question.row] for question in questions],
        )

    def targets(self, names: Sequence[Sequence[str]]) -> list[list[float]]:
        """Each row's target, given the names of its options."""
        column, forms = self.options.label_column, {}
        for file, pairs in groupby(zip(self.rows, names, strict=True), lambda pair: pair[0].file):
            rows, offered = zip(*pairs, strict=True)
            forms[file] = label_form(rows, column, offered)
        remaining = iter(names)

        def target(row: Row) -> list[float]:
            offered = next(remaining)
            return target_of(row.need(column), len(offered), self.link, offered, forms[row.file])

        return list(converted(self.rows, target))

    def _encode_all(self, label: str) -> list[tuple[Question, Any]]:
        encoded, skipped = [], defaultdict(list)
        for question in self.questions:
            try:
                inputs, is_cut = self.encode(question.content)
            except Unencodable as reason:
                skipped[str(reason)].append(self.rows[question.row].place)
                continue
            encoded.append((question, inputs))
            self._truncated += is_cut
        self._skipped = len(self.questions) - len(encoded)
        causes = [
            f"Left out {wording.count(len(places), 'question')} with {reason} "
            f"({wording.listing(dict.fromkeys(places), 2)})."
            for reason, places in skipped.items()
        ]
        if not encoded:
            raise RegraftError(f"No row can be encoded for {label}", causes)
        self.work.warnings += causes
        if self._truncated:
            self.work.notes.append(
                f"Cut {wording.count(self._truncated, 'question')} to the length that the model reads."
            )
        return encoded


class TextTask(Task[RunningModel]):
    """A task for a transformers model."""

    def load(self, checkpoint: Checkpoint) -> RunningModel:
        return open_running(self.work.runner, self.work.classes, [checkpoint], tokens=WAVE_TOKENS, whole=True)[0]


def text_in(row: Row, column: str) -> str:
    cell = row.need(column)
    if isinstance(cell, list | dict | bytes):
        raise BadRow(f"has a `{column}` that is not text")
    return cell if isinstance(cell, str) else "" if cell is None else as_text(cell)


def require_known(ids: Sequence[int], model: RunningModel | DecisionModel) -> None:
    if not ids:
        raise Unencodable("no text")
    if not model.embeds(max(ids)):
        raise Unencodable("a token that the model has no row for")
