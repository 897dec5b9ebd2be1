"""The model card of a merge. It names each model as the user wrote it, and publishing shortens any local path."""

from collections.abc import Iterator, Mapping

from regraft import wording
from regraft.checkpoint import cards
from regraft.checkpoint.lineage import lineage_of, name_of
from regraft.fitting.results import FitReport
from regraft.formats.jsonfiles import Json
from regraft.merging.parents import Parents

_MOST_IN_TITLE = 3


def model_card(
    method: str, parents: Parents, typed: Mapping[str, str], recipe: str, config: Json, fit: FitReport | None
) -> bytes:
    closing = [
        *(_fit_section(fit, _shown_names(parents, typed)) if fit and fit.steps else ()),
        f"{cards.RECEIPT_LINE}, and `regraft merge` repeats the merge from it.",
    ]
    opening = f"regraft merged these by {cards.code(method)}:"
    return _card(_title("merge", parents), opening, ["merge"], parents, typed, recipe, config, closing)


def mixture_card(parents: Parents, typed: Mapping[str, str], recipe: str, config: Json) -> bytes:
    title, opening = _title("mixture", parents), "regraft made this mixture of experts from:"
    return _card(title, opening, ["merge", "moe"], parents, typed, recipe, config, [f"{cards.RECEIPT_LINE}."])


def _title(kind: str, parents: Parents) -> str:
    """As in "Qwen3-8B: a merge of sql and chat". An adapter names the model that it makes."""

    def called(name: str) -> str | None:
        return name_of(parents.models[name].sources[-1])

    others = [name for name in parents.merged if name != parents.base] or list(parents.merged)
    names = list(dict.fromkeys(filter(None, map(called, others))))
    parts = cards.joined(names) if len(names) == len(others) <= _MOST_IN_TITLE else wording.count(len(others), "model")
    base = next((called(name) for name in parents.merged if name not in others), None)
    return f"{base}: a {kind} of {parts}" if base else f"A {kind} of {parts}"


def _card(
    title: str,
    opening: str,
    tags: list[str],
    parents: Parents,
    typed: Mapping[str, str],
    recipe: str,
    config: Json,
    closing: list[str],
) -> bytes:
    lineage = lineage_of((source for name in parents.merged for source in parents.models[name].sources), "merge")
    shown = _shown_names(parents, typed).items()
    listed = "\n".join(f"- {label} (the base)" if name == parents.base else f"- {label}" for name, label in shown)
    sections = [opening, listed, "## Recipe", cards.code_block(recipe, "yaml"), *closing]
    return cards.card(title, lineage, tags, "transformers" if "model_type" in config else None, sections)


def _fit_section(fit: FitReport, shown: Mapping[str, str]) -> Iterator[str]:
    yield "## Fit"
    if fit.changed:
        yield f"The recipe is only the start: {fit.changed:,} tensors were then fitted to each model on its own text."
    else:
        yield f"A search of {wording.count(fit.trials, 'recipe')} chose this one."
    measure, lines = "1 − cosine" if fit.measure == "cosine" else "KL divergence", []
    for text, plain, final in zip(fit.texts, fit.steps[0].scores, fit.final.scores, strict=True):
        figures = f"{final.divergence:.3g}, and {plain.divergence:.3g} before the fit"
        lines.append(f"- The {measure} from {shown[text.teacher]} on its held-out text is {figures}.")
    yield from ["\n".join(lines)] if lines else ()


def _shown_names(parents: Parents, typed: Mapping[str, str]) -> dict[str, str]:
    return {name: cards.code(typed[name]) for name in parents.merged}
