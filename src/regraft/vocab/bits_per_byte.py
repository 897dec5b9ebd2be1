"""Bits per byte before a transplant, after it, and with mean rows in place of the new ones.

This is the only part of `transplant` and `audit` that runs a model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checks.compare import ratio
from regraft.data.text import Passage, TextFile
from regraft.errors import RegraftError
from regraft.models.running.divergence import Losses, losses
from regraft.models.running.footprint import require_room, room_for
from regraft.models.running.live import LiveModel, load_live
from regraft.models.running.probes import gather
from regraft.models.vocabulary import Vocabulary
from regraft.options import SELF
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
    passages: list[Passage]
    nbytes: list[int]
    bits: list[float]
    notes: list[str]


def measuring_need(*checkpoints: Checkpoint) -> int:
    """The memory that measuring these models takes, one after another."""
    return max(map(room_for, checkpoints))


def measure_base(work: Workspace, base: Checkpoint, text: TextFile | None, max_tokens: int) -> BaseLoss | str:
    """The text and the base's loss on it, or why there can be none. The model is let go before the next is loaded."""
    live = _load(work, base)
    if isinstance(live, str):
        return live
    try:
        probe = gather(live, text, least=LEAST_TOKENS, most=max_tokens, seed=work.seed)
        bits = losses(live, probe.passages, "Measuring the base").bits
    except Exception as error:  # A model's own code can raise whatever it likes.
        if text and isinstance(error, RegraftError):
            raise
        return f"{base.label} cannot be run: {error}"
    if not all(map(math.isfinite, bits)):
        return f"{base.label} predicts NaN on this text"
    nbytes = [live.scored_bytes(passage) for passage in probe.passages]
    return BaseLoss(text.label if text else SELF, probe.passages, nbytes, bits, probe.notes)


def measure_output(
    work: Workspace,
    output: Checkpoint,
    vocabulary: Vocabulary,
    new: Ids,
    means: Mapping[str, tuple[int, Ids, Tensor]],
    before: BaseLoss,
) -> tuple[TextScores | None, list[Check], list[str]]:
    """`means` has, for each table, its token axis, its new rows and the base's mean row."""
    live = _load(work, output)
    if isinstance(live, str):
        return None, [not_measured(live)], []
    try:
        after = losses(live, before.passages, "Measuring the output")
        plain = losses(live, before.passages, "Measuring mean rows") if _put_means(live, means) else after
    except RegraftError as error:  # Its chat template refuses the text.
        return None, [not_measured(str(error))], []
    except Exception as error:
        return None, [Check(name=BITS, status="fail", message=f"the output cannot be run: {error}")], []
    if not all(map(math.isfinite, after.bits)):
        return None, [Check(name=BITS, status="fail", message="the output predicts NaN or infinity")], []

    total = max(float(after.seen.sum()), 1)
    new = new[new < len(after.seen)]
    scores = TextScores(
        text=before.text,
        passages=len(before.passages),
        before=ratio(before.bits, before.nbytes, work.seed),
        after=ratio(after.bits, before.nbytes, work.seed),
        mean_rows=ratio(plain.bits, before.nbytes, work.seed),
        rise=ratio(np.subtract(after.bits, before.bits).tolist(), before.nbytes, work.seed),
        over_mean_rows=ratio(np.subtract(after.bits, plain.bits).tolist(), before.nbytes, work.seed),
        new_token_share=float(after.seen[new].sum()) / total,
        new_token_probability=float(after.expected[new].sum()) / total,
    )
    notes = [*before.notes]
    if _is_lossy(live, before.passages):
        notes.append("The new tokenizer drops case or characters, so its bits per byte flatter it beside the base's.")
    return scores, [_bits_check(scores), _new_token_check(scores, after, new, vocabulary)], notes


def not_measured(reason: str) -> Check:
    return Check(name=BITS, status="warn", message=f"bits per byte were not measured: {reason.rstrip('.')}")


def _load(work: Workspace, checkpoint: Checkpoint) -> LiveModel | str:
    try:
        require_room(work.runner, checkpoint)
        live = load_live(work.runner, work.classes, checkpoint, {})
    except RegraftError as error:
        return " ".join(str(error).split())
    except Exception as error:  # Out of memory on the device, or code that needs a missing library.
        return f"{checkpoint.label} cannot be loaded: {error}"
    return live if live.writes else f"{checkpoint.label} does not predict text from left to right"


@torch.no_grad()
def _put_means(live: LiveModel, means: Mapping[str, tuple[int, Ids, Tensor]]) -> bool:
    """Put the mean row in place of each new one, and say whether that changed anything."""
    tensors, changed = live.model.state_dict(), False
    for name, (axis, ids, mean) in means.items():
        if name in tensors and len(ids):
            table = tensors[name].movedim(axis, 0)
            row = mean.view(table.shape[1:]).to(table)
            changed |= not bool(table[ids].eq(row).all())
            table[ids] = row
    return changed


def _bits_check(scores: TextScores) -> Check:
    figures = (
        f"{scores.before.value:.3f} before, {scores.after.value:.3f} after, {scores.mean_rows.value:.3f} with mean rows"
    )
    if scores.over_mean_rows.low > _NEGLIGIBLE:
        return Check(name=BITS, status="fail", message=f"the new rows are worse than mean rows: {figures}")
    return Check(name=BITS, status="pass", message=figures)


def _new_token_check(scores: TextScores, after: Losses, new: Ids, vocabulary: Vocabulary) -> Check:
    given, due = scores.new_token_probability, scores.new_token_share
    message = f"new tokens take {wording.percent(given)} of the probability, and are {wording.percent(due)} of the text"
    if given <= _MOST_TIMES_DUE * due + _LEAST_EXCESS:
        return Check(name=NEW_TOKENS, status="pass", message=message)
    likeliest = new[np.argsort((after.seen - after.expected)[new].numpy(), kind="stable")]
    return Check(
        name=NEW_TOKENS, status="warn", message=message, count=len(new), examples=vocabulary.examples(likeliest)
    )


def _is_lossy(live: LiveModel, passages: list[Passage]) -> bool:
    texts = [passage.scored for passage in passages]
    back = live.tokenizer.batch_decode(live.tokenizer(texts, add_special_tokens=False).input_ids)
    return any("".join(old.split()) != "".join(new.split()) for old, new in zip(texts, back, strict=True))
