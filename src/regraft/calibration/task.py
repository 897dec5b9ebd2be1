"""What every kind of model shares: questions from rows, their logits, and an output that holds the temperatures."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from regraft import wording
from regraft.calibration import temperatures
from regraft.calibration.arguments import FitOptions
from regraft.calibration.labels import label_form, target_of
from regraft.calibration.log_loss import Scored
from regraft.calibration.logits import group_name
from regraft.calibration.results import Fitted, Kind
from regraft.calibration.temperatures import Calibration, Link
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.tables import BadRow, Row, as_text, converted
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json
from regraft.models.configs import quietly
from regraft.models.running.footprint import require_room
from regraft.models.running.live import LiveModel, load_live
from regraft.workspace import Workspace

_BATCH_TOKENS = 2048
_Live = TypeVar("_Live")
_Input = TypeVar("_Input")
_Output = TypeVar("_Output")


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


class Task(ABC, Generic[_Live]):
    """The rows as questions for one model, or for several that share its tokenizer and labels."""

    kind: ClassVar[Kind]
    link: Link = "softmax"
    earlier: Calibration | None = None
    """The temperatures that the model came with."""
    live: _Live

    def __init__(self, work: Workspace, checkpoint: Checkpoint, rows: list[Row], options: FitOptions) -> None:
        self.work, self.rows, self.options = work, rows, options
        self.questions = self.read(checkpoint)
        self._values = [group_name(row.need(options.by)) for row in rows] if options.by else None
        self._encoded: list[tuple[Question, Any]] = []
        self._skipped = self._truncated = 0

    @abstractmethod
    def read(self, checkpoint: Checkpoint) -> list[Question]:
        """Check the options and the rows. No weight has been read yet."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint) -> _Live: ...

    @abstractmethod
    def encode(self, content: Any) -> tuple[Any, bool]:
        """A question as the model's input, and whether it had to be cut."""

    @abstractmethod
    def logits(self, inputs: list[Any]) -> list[list[float]]: ...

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
        vars(self).pop("live", None)  # Two models need not fit in memory together.
        self.live, self._title = self.load(checkpoint), title
        with torch.no_grad(), quietly():
            self._encoded = self._encoded or self._encode_all(checkpoint.label)
            asked = [pair for pair in self._encoded if chosen_rows is None or chosen_rows[pair[0].row]]
            questions, logits = [question for question, _ in asked], self.logits([inputs for _, inputs in asked])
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

    def in_batches(
        self,
        inputs: Sequence[_Input],
        length: Callable[[_Input], int],
        run: Callable[[list[_Input]], Sequence[_Output]],
        tokens: int = _BATCH_TOKENS,
    ) -> list[_Output]:
        """Run inputs of equal length together. Nothing is padded, so no model's way with padding can reach a logit."""

        def batches() -> Iterator[list[int]]:
            lengths = [length(one) for one in inputs]
            # Longest first, so that a lack of memory shows at once.
            for size, group in groupby(sorted(range(len(inputs)), key=lambda at: -lengths[at]), lengths.__getitem__):
                alike, step = list(group), max(tokens // size, 1)
                yield from (alike[first : first + step] for first in range(0, len(alike), step))

        outputs: dict[int, _Output] = {}
        with progress.steps(self._title, len(inputs)) as advance:
            for batch in batches():
                outputs.update(zip(batch, run([inputs[at] for at in batch]), strict=True))
                advance(len(batch))
        return [outputs[at] for at in range(len(inputs))]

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


class TextTask(Task[LiveModel]):
    """A task for a transformers model."""

    def load(self, checkpoint: Checkpoint) -> LiveModel:
        require_room(self.work.runner, checkpoint)
        return load_live(self.work.runner, self.work.classes, checkpoint, {})


def text_in(row: Row, column: str) -> str:
    cell = row.need(column)
    if isinstance(cell, list | dict | bytes):
        raise BadRow(f"has a `{column}` that is not text")
    return cell if isinstance(cell, str) else "" if cell is None else as_text(cell)


def require_unicode(*texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise Unencodable("half of a surrogate pair") from None


def require_known(ids: Sequence[int], embedding: Any) -> None:
    if not ids:
        raise Unencodable("no text")
    if max(ids) >= len(embedding.weight):
        raise Unencodable("a token that the model has no row for")


def longest_input(model: Any, tokenizer: Any) -> int | None:
    """The most tokens that the model reads, if it or its tokenizer says."""
    limits = [tokenizer.model_max_length, getattr(model.config.get_text_config(), "max_position_embeddings", None)]
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None and table is not None:
        limits.append(len(table.weight) - table.padding_idx - 1)  # RoBERTa counts positions from after its padding.
    return min((limit for limit in limits if isinstance(limit, int) and 0 < limit < 10**9), default=None)
