"""Bits per byte before a transplant, after it, and with mean rows in place of the new ones.

This is the only part of `transplant` and `audit` that runs a model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import vocab_size
from regraft.data.conversations import Passage
from regraft.data.text import Text
from regraft.errors import RegraftError
from regraft.fitting.kl import NotFiniteError, Scores, ratio
from regraft.fitting.text import sample_text
from regraft.models.running.examples import Batch
from regraft.models.running.memory import logit_bytes, open_running, streaming_bytes
from regraft.models.running.model import RunningModel
from regraft.models.vocabulary import Vocabulary
from regraft.options import SELF
from regraft.tensors.derived import Resident, axis_moved, cast
from regraft.tensors.rows import gather_rows
from regraft.tensors.value import Value
from regraft.vocab.arguments import LEAST_TOKENS
from regraft.vocab.matching import Ids
from regraft.vocab.results import Check, TextScores
from regraft.workspace import Workspace

BITS, NEW_TOKENS = "bits per byte", "new tokens"
_NEGLIGIBLE = 0.002
"""Bits per byte. Tokens that are not in the text cost the same trifle in every passage, so the interval is a point."""
_MOST_TIMES_DUE, _LEAST_EXCESS = 3, 0.02


@dataclass(frozen=True)
class BaseLoss:
    text: str
    max_tokens: int
    passages: list[Passage]
    nbytes: list[int]
    bits: NDArray[np.float64]
    notes: list[str]


@dataclass(frozen=True)
class _Losses:
    bits: NDArray[np.float64]
    """For each passage."""
    expected: Tensor
    """For each token, its probability summed over all predictions."""
    seen: Tensor
    """How often it came."""


def measuring_need(work: Workspace, base: Checkpoint, rows: int, text: Text | None, max_tokens: int) -> int:
    """The memory that measuring the base takes, and then an output with this many token rows."""
    try:
        need = streaming_bytes(work.runner, work.classes, base, tokens=max_tokens, generates=_generates(text))
    except Exception:  # `measure_base` will say why it cannot be run.
        return 0
    return need + logit_bytes(max(rows - (vocab_size(base.config) or 0), 0))


def measure_base(work: Workspace, base: Checkpoint, text: Text | None, max_tokens: int) -> BaseLoss | str:
    """The text and the base's loss on it, or why there can be none."""
    model = _open(work, base, max_tokens, generates=_generates(text))
    if isinstance(model, str):
        return model
    with model:
        try:
            sample = sample_text(work, model, text, least=LEAST_TOKENS, most=max_tokens)
            # The output has to tokenise generated text afresh, so in fairness the base does too.
            passages = [replace(passage, generated=()) for passage in sample.passages]
            bits = _losses(model, model.batches(passages), len(passages), "Measuring the base").bits
        except NotFiniteError:
            return f"{base.label} predicts NaN on this text"
        except Exception as error:  # A model's own code can raise whatever it likes.
            if text and isinstance(error, RegraftError):
                raise
            return f"{base.label} cannot be run: {error}"
    nbytes = [model.encoder.scored_bytes(passage) for passage in passages]
    return BaseLoss(text.label if text else SELF, max_tokens, passages, nbytes, bits, sample.notes)


def measure_output(
    work: Workspace,
    output: Checkpoint,
    vocabulary: Vocabulary,
    new: Ids,
    means: Mapping[str, tuple[int, Ids, Tensor]],
    before: BaseLoss,
) -> tuple[TextScores | None, list[Check], list[str]]:
    """`means` has, for each table, its token axis, its new rows and the base's mean row."""
    model = _open(work, output, before.max_tokens, generates=False)
    if isinstance(model, str):
        return None, [not_measured(model)], []
    with model:
        try:
            batches = model.batches(before.passages)
            after = plain = _losses(model, batches, len(before.passages), "Measuring the output")
            if tables := _with_mean_rows(model, means):
                model.replace(tables)
                plain = _losses(model, batches, len(before.passages), "Measuring mean rows")
        except NotFiniteError:
            return None, [Check(name=BITS, status="fail", message="the output predicts NaN or infinity")], []
        except RegraftError as error:  # Its chat template refuses the text.
            return None, [not_measured(str(error))], []
        except Exception as error:
            return None, [Check(name=BITS, status="fail", message=f"the output cannot be run: {error}")], []

    total = max(float(after.seen.sum()), 1)
    new = new[new < len(after.seen)]
    scores = TextScores(
        text=before.text,
        passages=len(before.passages),
        before=ratio(before.bits, before.nbytes, work.seed),
        after=ratio(after.bits, before.nbytes, work.seed),
        mean_rows=ratio(plain.bits, before.nbytes, work.seed),
        rise=ratio(after.bits - before.bits, before.nbytes, work.seed),
        over_mean_rows=ratio(after.bits - plain.bits, before.nbytes, work.seed),
        new_token_share=float(after.seen[new].sum()) / total,
        new_token_probability=float(after.expected[new].sum()) / total,
    )
    notes = [*before.notes]
    if _is_lossy(model.tokenizer, before.passages):
        notes.append("The new tokenizer drops case or characters, so its bits per byte flatter it beside the base's.")
    return scores, [_bits_check(scores), _new_token_check(scores, after, new, vocabulary)], notes


def not_measured(reason: str) -> Check:
    return Check(name=BITS, status="warn", message=f"bits per byte were not measured: {reason.rstrip('.')}")


def _generates(text: Text | None) -> bool:
    return text is None or text.has_prompts


def _open(work: Workspace, checkpoint: Checkpoint, tokens: int, *, generates: bool) -> RunningModel | str:
    try:
        (model,) = open_running(work.runner, work.classes, [checkpoint], tokens=tokens, generates=generates)
        if model.can_generate and model.tokenizer is not None:
            return model
    except RegraftError as error:
        return " ".join(str(error).split())
    except Exception as error:  # Out of memory on the device, or code that needs a missing library.
        return f"{checkpoint.label} cannot be loaded: {error}"
    model.close()
    return f"{checkpoint.label} does not predict text from left to right"


def _losses(model: RunningModel, batches: list[Batch], passages: int, title: str) -> _Losses:
    scores, expected, targets = Scores(model.label, passages), torch.zeros(1), []
    for prediction in model.predict(batches, title):
        scores.add(prediction)
        counts, tokens = ~prediction.batch.is_stop, prediction.batch.targets
        assert tokens is not None
        expected = expected + counts.float() @ prediction.rows.softmax(-1).cpu()
        targets.append(tokens[counts])
    if not np.isfinite(scores.bits).all():
        raise NotFiniteError(f"{model.label} rules out a token of the text.")
    return _Losses(scores.bits, expected, torch.cat(targets).bincount(minlength=len(expected)))


def _with_mean_rows(model: RunningModel, means: Mapping[str, tuple[int, Ids, Tensor]]) -> dict[str, Value]:
    """The tables, with the mean row in place of each new one."""
    tables: dict[str, Value] = {}
    for name, (axis, ids, mean) in means.items():
        if name in model.view.tensors and len(ids):
            table = axis_moved(cast(model.view.tensors[name], "float32", name), axis, 0)
            row = Resident.of(mean.float().cpu().view(1, *table.spec.shape[1:]))
            is_new = np.isin(rows := np.arange(table.spec.shape[0]), ids)
            mixed = gather_rows([table, row], np.where(is_new, 0, rows), is_new)
            tables |= dict.fromkeys(model.view.tied_to(name), axis_moved(mixed, 0, axis))
    return tables


def _bits_check(scores: TextScores) -> Check:
    figures = (
        f"{scores.before.value:.3f} before, {scores.after.value:.3f} after, {scores.mean_rows.value:.3f} with mean rows"
    )
    if scores.over_mean_rows.low > _NEGLIGIBLE:
        return Check(name=BITS, status="fail", message=f"the new rows are worse than mean rows: {figures}")
    return Check(name=BITS, status="pass", message=figures)


def _new_token_check(scores: TextScores, after: _Losses, new: Ids, vocabulary: Vocabulary) -> Check:
    given, due = scores.new_token_probability, scores.new_token_share
    message = f"new tokens take {wording.percent(given)} of the probability, and are {wording.percent(due)} of the text"
    if given <= _MOST_TIMES_DUE * due + _LEAST_EXCESS:
        return Check(name=NEW_TOKENS, status="pass", message=message)
    likeliest = new[np.argsort((after.seen - after.expected)[new].numpy(), kind="stable")]
    return Check(
        name=NEW_TOKENS, status="warn", message=message, count=len(new), examples=vocabulary.examples(likeliest)
    )


def _is_lossy(tokenizer: Any, passages: list[Passage]) -> bool:
    texts = [passage.scored for passage in passages]
    back = tokenizer.batch_decode(tokenizer(texts, add_special_tokens=False).input_ids)
    return any("".join(old.split()) != "".join(new.split()) for old, new in zip(texts, back, strict=True))
