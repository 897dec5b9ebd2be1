"""Two models' scores on some passages, as figures with intervals."""

from collections.abc import Sequence

import numpy as np

from regraft.checks.results import Comparison, Estimate, WorstPassage
from regraft.data.text import Passage
from regraft.errors import RegraftError
from regraft.models.running import divergence
from regraft.models.running.live import LiveModel

_RESAMPLES = 2000
_WORST_SHOWN = 5


def compare_live(a: LiveModel, b: LiveModel, passages: list[Passage], seed: int) -> tuple[Comparison, list[str]]:
    """The figures, and notes on how they were taken."""
    if a.kind != b.kind:
        raise RegraftError(f"{a.label} ({a.kind}) and {b.label} ({b.kind}) make different kinds of prediction.")
    same_ids = divergence.share_token_ids(a, b, passages)
    if a.kind == "encoder" and not same_ids:
        raise RegraftError(f"{a.label} and {b.label} predict for each token, and their tokenizers differ.")
    order = None if a.writes else divergence.label_order(a, b)
    scores = divergence.score(a, b, passages, same_ids=same_ids, order=order)
    has_kl = same_ids or not a.writes

    def per_prediction(sums: Sequence[float]) -> Estimate | None:
        return ratio(sums, [score.predictions for score in scores], seed) if has_kl else None

    def per_byte(sums: Sequence[float]) -> Estimate | None:
        return ratio(sums, [score.nbytes for score in scores], seed) if a.writes else None

    passages_seen = [
        WorstPassage(
            text=score.passage.scored,
            kl=score.kl / max(score.predictions, 1) if has_kl else None,
            extra_bits_per_byte=(score.bits_b - score.bits_a) / max(score.nbytes, 1) if a.writes else None,
        )
        for score in scores
    ]
    passages_seen.sort(key=lambda one: -((one.kl if has_kl else one.extra_bits_per_byte) or 0))
    comparison = Comparison(
        kind=a.kind,
        passages=len(scores),
        predictions=sum(score.predictions for score in scores) if has_kl else None,
        kl=per_prediction([score.kl for score in scores]),
        top1_agreement=per_prediction([score.agreed for score in scores]),
        bits_per_byte_a=per_byte([score.bits_a for score in scores]),
        bits_per_byte_b=per_byte([score.bits_b for score in scores]),
        bits_per_byte_difference=per_byte([score.bits_b - score.bits_a for score in scores]),
        worst=passages_seen[:_WORST_SHOWN],
    )
    notes = ["The tokenizers differ, so only bits per byte compare."] * (not has_kl)
    return comparison, notes + ["The labels are in another order, and were matched by name."] * bool(order)


def ratio(sums: Sequence[float], counts: Sequence[int], seed: int) -> Estimate:
    """Σ sums / Σ counts, with a 95% bootstrap interval. It resamples whole passages, whose tokens go together."""
    top, bottom = np.array(sums, float), np.array(counts, float)
    draws = np.random.default_rng(abs(seed)).integers(len(top), size=(_RESAMPLES, len(top)))
    low, high = np.quantile(top[draws].sum(1) / np.maximum(bottom[draws].sum(1), 1), [0.025, 0.975])
    return Estimate(value=top.sum() / max(bottom.sum(), 1), low=low, high=high)
