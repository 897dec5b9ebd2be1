"""A recipe in mergekit-moe's YAML."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.merging.recipes.document import line_of
from regraft.merging.recipes.fields import Data, checked_keys, dtype_at, entries_at, parse_number, shown, text_of
from regraft.merging.recipes.problems import RecipeProblems, nearest
from regraft.merging.recipes.recipe import Recipe

TO_TRAIN = "uniform_random"
RANDOM_MODES = ("random", TO_TRAIN)
PROMPT_MODES = ("hidden", "hidden_last", "hidden_avg", "cheap_embed")
FITTED = "fitted"
_TOP = ("base_model", "experts", "shared_experts", "gate_mode", "experts_per_token", "dtype", "architecture")
_OF_AN_EXPERT = ("source_model", "positive_prompts", "negative_prompts", "noise_scale", "residual_scale", "text")


@dataclass(frozen=True)
class Expert:
    source: Any
    """It is the model as the recipe writes it."""
    positive: tuple[str, ...]
    negative: tuple[str, ...]
    noise_scale: float
    residual_scale: float
    text: str | None
    place: str


@dataclass(frozen=True)
class MoeRecipe:
    base: Any
    routed: tuple[Expert, ...]
    shared: Expert | None
    gate_mode: str
    experts_per_token: int
    dtype: str | None
    architecture: str | None

    @property
    def experts(self) -> tuple[Expert, ...]:
        return (*self.routed, self.shared) if self.shared else self.routed

    @property
    def gated(self) -> tuple[Expert, ...]:
        """A shared expert without the prompts that its gate would need is always on, as DeepSeek's is."""
        is_always_on = self.shared and not self.shared.positive and self.gate_mode in PROMPT_MODES
        return self.routed if is_always_on else self.experts

    @property
    def mean(self) -> Json:
        """It is the recipe of a merge that names all the models, and averages the routed experts."""
        entries = [{"model": expert.source, "parameters": {"weight": 1}} for expert in self.routed]
        entries += [{"model": self.shared.source}] if self.shared else []
        return {"merge_method": "linear", "base_model": self.base, "models": entries, "parameters": {"weight": 0}}

    def model_names(self, mean: Recipe) -> list[str]:
        """Return the name that each expert's model got when `mean` was read."""
        return [source.model for source in mean.slices[0].sources][: len(self.experts)]


def parse_moe_recipe(data: object, problems: RecipeProblems) -> MoeRecipe:
    if not isinstance(data, Mapping) or "merge_method" in data:
        cause = "A mixture's recipe holds base_model and experts. One with a merge_method is for `regraft merge`."
        raise RegraftError(problems.summary, [cause])
    top = checked_keys(problems, data, _TOP, "a key of a mixture's recipe")
    _require_model(top, "base_model", "It is the model that the experts were tuned from.", problems)
    routed = _experts(top, "experts", problems)
    shared = _experts(top, "shared_experts", problems) if top.get("shared_experts") else ()
    if len(shared) > 1:
        problems.refuse(f"{shared[1].place}There can be one shared expert at most.")
    count = 2 if top.get("experts_per_token") is None else parse_number(top["experts_per_token"])
    if routed and count not in range(1, len(routed) + 1):
        problems.refuse(
            f"{line_of(top, 'experts_per_token')}experts_per_token must be from 1 to the number of experts, "
            f"{len(routed)}, and is {shown(top.get('experts_per_token', 2))}."
        )
    usual_mode = FITTED if any(expert.text for expert in routed) else "hidden"
    recipe = MoeRecipe(
        base=top.get("base_model"),
        routed=routed,
        shared=next(iter(shared), None),
        gate_mode=str(top.get("gate_mode") or usual_mode).lower(),
        experts_per_token=int(count or 0),
        dtype=dtype_at(problems, top, "dtype"),
        architecture=None if top.get("architecture") is None else str(top["architecture"]),
    )
    _check_gate_mode(recipe, line_of(top, "gate_mode"), problems)
    problems.raise_if_any()
    return recipe


def _check_gate_mode(recipe: MoeRecipe, place: str, problems: RecipeProblems) -> None:
    mode, modes = recipe.gate_mode, (FITTED, *PROMPT_MODES, *RANDOM_MODES)
    if mode not in modes:
        problems.refuse(f"{place}{mode!r} is not a gate_mode. {nearest(mode, modes)}")
    elif mode == FITTED:
        for expert in (expert for expert in recipe.routed if not expert.text):
            problems.refuse(f"{expert.place}A fitted router needs each expert's `text`: a file of prompts, or self.")
        if recipe.shared:
            problems.refuse(
                f"{recipe.shared.place}A shared expert is added to each token's routed ones, so a fitted mixture with "
                "one could not follow its experts. Leave it out, or choose another gate_mode."
            )
    elif mode in PROMPT_MODES:
        for expert in (expert for expert in recipe.routed if not expert.positive):
            problems.refuse(f"{expert.place}gate_mode {mode} needs each expert's positive_prompts.")
        prompts = {(expert.positive, expert.negative) for expert in recipe.routed}
        if len(prompts) == 1 < len(recipe.routed) and recipe.routed[0].positive:
            problems.refuse(f"{recipe.routed[1].place}All experts have the same prompts, so none would be preferred.")
    if mode != FITTED and any(expert.text for expert in recipe.experts):
        problems.warn(f"{place}gate_mode {mode} does not use the experts' `text`. Only gate_mode fitted does.")
    if mode == FITTED and any(expert.positive or expert.negative for expert in recipe.experts):
        problems.warn(f"{place}gate_mode fitted uses the experts' `text`, and not their prompts.")


def _experts(top: Data, key: str, problems: RecipeProblems) -> tuple[Expert, ...]:
    entries = entries_at(problems, top, key, "source_model: PATH")
    return tuple(
        _expert(checked_keys(problems, entry, _OF_AN_EXPERT, "a key of an expert"), problems) for entry in entries
    )


def _expert(entry: Data, problems: RecipeProblems) -> Expert:
    def prompts(key: str) -> tuple[str, ...]:
        given = entry.get(key) or []
        listed = given if isinstance(given, list) else [given]
        if wrong := [prompt for prompt in listed if not isinstance(prompt, str)]:
            problems.refuse(f"{line_of(entry, key)}YAML reads one of {key} as {shown(wrong[0])}. Put it in quotes.")
        return tuple(map(str, listed))

    def number(key: str, default: float) -> float:
        if (value := default if entry.get(key) is None else parse_number(entry[key])) is None:
            problems.refuse(f"{line_of(entry, key)}{key} must be a number, such as 0.1, not {shown(entry[key])}.")
        return float(value or 0)

    _require_model(entry, "source_model", "It names the model whose MLPs the expert has.", problems)
    return Expert(
        source=entry.get("source_model"),
        positive=prompts("positive_prompts"),
        negative=prompts("negative_prompts"),
        noise_scale=number("noise_scale", 0),
        residual_scale=number("residual_scale", 1),
        text=text_of(problems, entry),
        place=line_of(entry),
    )


def _require_model(parent: Data, key: str, purpose: str, problems: RecipeProblems) -> None:
    if (model := parent.get(key)) is None:
        problems.refuse(f"{line_of(parent, key)}{key} is missing. {purpose}")
    elif not (model and isinstance(model, str | PathLike | Mapping)):
        problems.refuse(f"{line_of(parent, key)}{key} must be a path or a Hub id, as text, not {shown(model)}.")
