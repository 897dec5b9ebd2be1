"""A teacher: a model on its text. It runs once, and what it predicts waits on disk."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.text import Text
from regraft.engine import progress
from regraft.fitting.kl import SavedPrediction, Scores, save_predictions
from regraft.fitting.results import TextScore
from regraft.fitting.self_text import USUAL_PROMPT, answer_length
from regraft.fitting.text import Split, first_passages, offered, sample_text, split
from regraft.models.running.examples import DEFAULT_CONTEXT, Batch, Example, batched
from regraft.models.running.generation import LONGEST_ANSWER
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction
from regraft.options import FEWEST_PASSAGES, LEAST_TOKENS, SELF
from regraft.tensors.derived import spill
from regraft.tensors.loading import read_back
from regraft.tensors.names import owner_of
from regraft.tensors.value import Ref
from regraft.workspace import Workspace

KEPT_LOGITS = 256
_LONGEST_EXACT_ANSWER = 32
_LIKELY_ANSWER = 45
"""An answer may have 8 tokens or 256, and an estimate is least wrong at their geometric mean."""


class Target(NamedTuple):
    """What a teacher predicted for one example, on disk: the likeliest tokens' log-probabilities, or an embedding."""

    example: Example
    values: Ref
    tokens: Ref | None
    first: int
    rows: int
    """The example's rows in those, which hold a whole batch."""

    def read(self) -> tuple[Tensor, Tensor | None]:
        own = slice(self.first, self.first + self.rows)
        return read_back(self.values)[own], read_back(self.tokens)[own].long() if self.tokens else None


class Amount(NamedTuple):
    """How much text a teacher is expected to have, before it has written any."""

    tokens: int
    scored: int
    """Those that reach the head."""
    generated: int
    sequences: int
    """The number of answers that those are in."""
    longest: int
    """The tokens in the longest example."""


@dataclass(frozen=True)
class Alignment:
    """Which of a teacher's parts a student's answer to, where it has fewer. By default, their namesakes."""

    blocks: Sequence[range] = ()
    """For each of the student's blocks, the teacher's: it was made from the first, and stands in for them all."""
    experts: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By the student's stack, the teacher's number for each of its experts."""

    @classmethod
    def without(cls, blocks: Sequence[str], gone: Collection[str]) -> "Alignment":
        """For a student that lacks some of these blocks. The one before each gap stands in for those in it."""
        runs: list[range] = []
        for number, block in enumerate(blocks):
            if block not in gone:
                runs.append(range(number, number + 1))
            elif runs and runs[-1].stop == number and owner_of(blocks[runs[-1].start]) == owner_of(block):
                runs[-1] = range(runs[-1].start, number + 1)
        return cls(runs if gone else ())


@dataclass(eq=False)
class Teacher:
    """Nothing runs until a fit asks, and nothing twice, so that one teacher can serve several fits."""

    work: Workspace
    model: RunningModel
    text: Text | None
    """None stands for text that the model writes."""
    max_tokens: int
    importance: float = 1.0
    """With 0 a fit only reports on this text, and is neither fitted to it nor decided by it."""
    is_base: bool = False
    is_broad: bool = False
    """Whether the text that it writes should cover all that it knows, and not only what it is for."""
    alignment: Alignment = field(default_factory=Alignment)
    _targets: list[Target] | None = field(default=None, init=False)
    _probes: dict[int, list[SavedPrediction]] = field(default_factory=dict, init=False)

    @property
    def source(self) -> str:
        return self.text.label if self.text else SELF

    @property
    def key(self) -> Hashable:
        """With the command's inputs and options, it stands for all that decides this teacher."""
        text = self.text and self.text.digest
        return self.model.label, text, self.max_tokens, self.is_broad, self.model.context

    @cached_property
    def amount(self) -> Amount:
        model, most = self.model, self.max_tokens
        if self.text is None:
            length = answer_length(most) + USUAL_PROMPT
            return Amount(most, most, most * model.can_generate, most // length, length + USUAL_PROMPT)
        tokens = scored = prompts = longest = 0
        for passage in offered(model, self.text, most, self.work.seed)[0]:
            if tokens >= most:
                break
            if passage.is_prompt and model.can_generate:
                length, prompts = len(model.encoder.prompt_ids(passage)), prompts + 1
                tokens, longest = tokens + length + _LIKELY_ANSWER, max(longest, length + LONGEST_ANSWER)
                continue
            for example in model.examples([passage]):
                tokens, longest = tokens + example.tokens, max(longest, example.tokens)
                scored += example.tokens if example.positions is None else len(example.positions)
        generated = prompts * _LIKELY_ANSWER
        return Amount(tokens, scored + generated, generated, prompts, min(longest, model.encoder.window))

    @property
    def is_ready(self) -> bool:
        return "held_out" in vars(self)

    @cached_property
    def split(self) -> Split:
        sample = self.work.remembered(
            (self.key, "text"),
            lambda: sample_text(
                self.work,
                self.model,
                self.text,
                least=LEAST_TOKENS,
                most=self.max_tokens,
                fewest_passages=FEWEST_PASSAGES,
                is_broad=self.is_broad,
            ),
        )
        self.work.notes += sample.notes
        return split(self.model, sample.passages, self.text.label if self.text else f"What {self.model.label} wrote")

    @cached_property
    def held_out(self) -> list[SavedPrediction]:
        """Its exact predictions, against which every model is judged."""
        return self._predicted("held out", self.split.held_out)

    def probe(self, tokens: int) -> list[SavedPrediction]:
        """Its exact predictions for about this much of the validation text, on which a search tries its candidates."""
        if tokens not in self._probes:
            self._probes[tokens] = self._predicted(tokens, first_passages(self.split.validation, tokens))
        return self._probes[tokens]

    @cached_property
    def own_score(self) -> TextScore:
        """The answers in a file need not be the ones that it would give."""
        scores = Scores(self.model.label, self.held_out_passages)
        for saved in self.held_out:
            scores.add(prediction := saved.read(self.model.device), prediction)
        return self.summary(scores).model_copy(update={"divergence": 0.0, "interval": (0.0, 0.0), "p99": 0.0})

    @property
    def held_out_passages(self) -> int:
        return 1 + max(example.passage for saved in self.held_out for example in saved.batch.examples)

    @cached_property
    def kinds(self) -> dict[str, list[int]]:
        """The held-out passages of each kind, where its text should cover them all."""
        kinds: dict[str, list[int]] = {}
        for passage in sorted({one.passage for one in self.split.held_out}) if self.is_broad and not self.text else ():
            kinds.setdefault(self.split.kinds[passage], []).append(passage)
        return dict(sorted(kinds.items())) if len(kinds) > 1 else {}

    @property
    def has_short_answers(self) -> bool:
        """A long answer can be put in many ways, so that even a close model seldom reproduces it."""
        lengths = [len(example.targets or ()) for example in self.split.held_out]
        return sum(lengths) <= _LONGEST_EXACT_ANSWER * len(lengths)

    def summary(self, scores: Scores) -> TextScore:
        def of(part: Scores) -> TextScore:
            is_by_label = self.model.kind in ("classifier", "encoder")
            return part.summary(self.work.seed, is_embedding=self.model.kind == "embedding", is_by_label=is_by_label)

        kinds = {kind: of(scores.only(passages)) for kind, passages in self.kinds.items()}
        return of(scores).model_copy(update={"kinds": kinds})

    def batches(self, examples: Sequence[Example]) -> list[Batch]:
        return batched(examples, pads=self.model.pads)

    @cached_property
    def fitting_batches(self) -> tuple[list[Batch], list[Batch]]:
        """Those for training, and those for validation."""
        return self.batches(self.split.training), self.batches(self.split.validation)

    def targets(self, predictions: Iterable[Prediction] | None = None) -> list[Target]:
        """What to distil from. A pass that has taken `fitting_batches` as far as the head can give its predictions."""
        if self._targets is None:
            training, validation = self.fitting_batches
            with self.model.fast():
                predicted = self.model.predict([*training, *validation]) if predictions is None else predictions
                self._targets = [target for prediction in predicted for target in self._spilled(prediction)]
        return self._targets

    def _spilled(self, prediction: Prediction) -> list[Target]:
        rows, tokens, scratch = prediction.rows, None, self.work.scratch
        if not prediction.is_embedding:
            best, chosen = rows.topk(min(KEPT_LOGITS, rows.shape[1]), sorted=False)
            rows, tokens = best - rows.logsumexp(-1, keepdim=True), spill(scratch, chosen.to(torch.int32))
        values, counts = spill(scratch, rows), prediction.owners.bincount(minlength=len(prediction.batch.examples))
        places = zip(prediction.batch.examples, (counts.cumsum(0) - counts).tolist(), counts.tolist(), strict=True)
        return [Target(example, values, tokens, first, count) for example, first, count in places]

    def _predicted(self, name: Hashable, examples: Sequence[Example]) -> list[SavedPrediction]:
        def predict() -> list[SavedPrediction]:
            with self.model.fast(False), progress.hidden():
                return save_predictions(self.model.predict(self.batches(examples)), self.work.scratch)

        return self.work.remembered((self.key, name), predict)


def running(work: Workspace, checkpoint: Checkpoint, *lenders: Checkpoint, context: int | None = None) -> RunningModel:
    """A teacher's model. One that was saved without a tokenizer borrows a lender's."""
    lent = [lender.files for lender in lenders]
    return RunningModel(work.runner, work.classes, checkpoint, lent, context=context or DEFAULT_CONTEXT)
