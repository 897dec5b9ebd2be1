"""The model card of a pruned model. It says what that cost on the user's texts, and nothing of what they were."""

from collections.abc import Iterator

from regraft.checkpoint import cards
from regraft.checkpoint.lineage import lineage_of, name_of
from regraft.fitting.results import FitReport
from regraft.inputs import Model
from regraft.pruning.results import GENERAL, PruneResult


def pruned_card(model: Model, result: PruneResult) -> bytes:
    lineage, fit = lineage_of(model.sources, "finetune"), result.fit
    opening = f"regraft made this from {cards.code(model.label)}, and kept {', '.join(result.kept)}."
    if fit.changed:
        opening += f" It then fitted {fit.changed:,} weights, to come closer to the whole model."
    if result.vocabulary and result.vocabulary.kept < result.vocabulary.of:
        opening += " Its tokens have new ids, so use its own tokenizer."
    sections = [opening, *(_cost(fit) if fit.steps else ()), f"{cards.RECEIPT_LINE}."]
    return cards.card(
        f"{name_of(model.sources[0]) or 'A model'}, pruned", lineage, ["pruned"], "transformers", sections
    )


def _cost(fit: FitReport) -> Iterator[str]:
    yield "## What it cost"
    yield "Against the whole model, on text that nothing was chosen on or fitted to:"
    names = [*(f"text {number} of those that it was pruned for" for number in range(1, len(fit.texts))), GENERAL]
    columns = [names, [f"{score.divergence:.3g}" for score in fit.final.scores]]
    if fit.measure == "kl":
        columns.append([f"{score.top1_agreement:.1%}" for score in fit.final.scores])
    headings = ["KL divergence", "Same top-1"] if fit.measure == "kl" else ["1 − cosine"]
    yield cards.table(["Held out", *headings], zip(*columns, strict=True))
