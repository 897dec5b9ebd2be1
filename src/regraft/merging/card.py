"""The model card of a merge. It names each model as the user wrote it, and publishing shortens any local path."""

import re
from collections.abc import Iterator, Mapping

import yaml

from regraft import wording
from regraft.fitting.results import FitReport
from regraft.formats.jsonfiles import Json
from regraft.merging.parents import Parents

_RECEIPT = "`regraft.json` is its receipt: `regraft verify` checks the files against it"


def model_card(
    method: str, parents: Parents, typed: Mapping[str, str], recipe: str, config: Json, fit: FitReport | None
) -> bytes:
    closing = [
        *(_fit_section(fit, _shown_names(parents, typed)) if fit and fit.steps else ()),
        f"{_RECEIPT}, and `regraft merge` repeats the merge from it.\n",
    ]
    return _card(f"A merge by {_code(method)}", ["merge"], parents, typed, recipe, config, closing)


def mixture_card(parents: Parents, typed: Mapping[str, str], recipe: str, config: Json) -> bytes:
    return _card("A mixture of experts", ["merge", "moe"], parents, typed, recipe, config, [f"{_RECEIPT}.\n"])


def _card(
    title: str,
    tags: list[str],
    parents: Parents,
    typed: Mapping[str, str],
    recipe: str,
    config: Json,
    closing: list[str],
) -> bytes:
    hub_ids = [source.location.hub_id for name in parents.merged for source in parents.models[name].sources]
    about: Json = {"tags": [*tags, "regraft"]}
    if any(hub_ids):
        about["base_model"] = list(dict.fromkeys(filter(None, hub_ids)))
    if "model_type" in config:
        about["library_name"] = "transformers"
    shown, fence = _shown_names(parents, typed), _fence(recipe, 3)
    lines = [
        f"---\n{yaml.safe_dump(about)}---\n",
        f"# {title}\n",
        "regraft made this model from:\n",
        *(f"- {label} (the base)" if name == parents.base else f"- {label}" for name, label in shown.items()),
        f"\n## Recipe\n\n{fence}yaml\n{recipe.rstrip()}\n{fence}\n",
        *closing,
    ]
    return "\n".join(lines).encode(errors="replace")


def _fit_section(fit: FitReport, shown: Mapping[str, str]) -> Iterator[str]:
    yield "## Fit\n"
    if fit.changed:
        yield f"The recipe is only the start: {fit.changed:,} weights were then fitted to each model on its own text.\n"
    else:
        yield f"A search of {wording.count(fit.trials, 'recipe')} chose this one.\n"
    measure = "1 − cosine" if fit.measure == "cosine" else "KL divergence"
    for text, plain, final in zip(fit.texts, fit.steps[0].scores, fit.final.scores, strict=True):
        figures = f"{final.divergence:.3g}, and {plain.divergence:.3g} before the fit"
        yield f"- The {measure} from {shown[text.teacher]} on its held-out text is {figures}."
    yield ""


def _shown_names(parents: Parents, typed: Mapping[str, str]) -> dict[str, str]:
    return {name: _code(typed[name]) for name in parents.merged}


def _fence(content: str, least: int) -> str:
    """Return more backticks than the content has in a row, so that it stays text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(content: str) -> str:
    fence, line = _fence(content, 1), " ".join(content.splitlines())
    return f"{fence} {line} {fence}" if "`" in content else f"`{line}`"
