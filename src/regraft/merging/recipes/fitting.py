"""What a fit is asked to do, read and checked before any model runs."""

from __future__ import annotations

import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from regraft import wording
from regraft.data.text import Text, listed_texts, name_of, read_text
from regraft.errors import RegraftError
from regraft.options import (
    DEFAULT_TOKENS,
    SELF,
    TextArgument,
    Texts,
    parse_choice,
    parse_weights,
    require_context,
    require_tokens,
)
from regraft.results import Record

if TYPE_CHECKING:
    from regraft.merging.merger import Merger

Level = Literal["recipe", "layers", "full"]
ScoreFunction = Callable[..., Any]

NONE = "none"
"""In place of the base's text: the base is no teacher."""
LEVELS: tuple[Level, ...] = get_args(Level)


class FitOptions(Record):
    """What a receipt keeps of a fit, and so what repeats it."""

    level: Level = "full"
    texts: list[str] = []
    base_text: str | None = None
    importances: list[float] = []
    max_tokens: int = DEFAULT_TOKENS
    context: int | None = None
    trials: int | None = None
    score: str | None = None
    any_method: bool = False
    """Whether the search may choose the method."""


@dataclass(frozen=True)
class TeacherText:
    """A model's name, and what it is for."""

    model: str
    text: Text | None
    """None stands for text that the model generates."""
    importance: float = 1.0
    is_base: bool = False
    is_implied: bool = False
    """Whether nobody asked for it, so that it can be left out with a note."""


@dataclass(frozen=True)
class MergeFit:
    options: FitOptions
    texts: list[TeacherText]
    score: ScoreFunction | None


@dataclass(frozen=True)
class FitArguments:
    """A command's own, checked. Of the options, only those that were given are set."""

    options: FitOptions
    texts: Sequence[TextArgument] = ()
    base_text: TextArgument | None = None


def fit_arguments(
    texts: Texts | None,
    base_text: TextArgument | None,
    level: str | None,
    max_tokens: int | None,
    context: int | None,
    *,
    trials: int | None = None,
    score: str | ScoreFunction | None = None,
) -> FitArguments | None:
    """None means that none of them was given."""
    if trials is not None and trials < 1:
        raise RegraftError(f"--trials must be at least 1, not {trials}.")
    require_tokens(DEFAULT_TOKENS if max_tokens is None else max_tokens)
    require_context(context)
    if callable(score):
        score = f"{score.__module__}:{getattr(score, '__qualname__', type(score).__name__)}"
    listed = listed_texts(texts)
    options = {
        "level": parse_choice(level, LEVELS, "--fit"),
        "texts": list(map(name_of, listed)) or None,
        "base_text": None if base_text is None else name_of(base_text),
        "max_tokens": max_tokens,
        "context": context,
        "trials": trials,
        "score": score,
    }
    given = {name: value for name, value in options.items() if value is not None}
    return FitArguments(FitOptions.model_validate(given), listed, base_text) if given else None


def requested_fit(
    merger: Merger, asked: FitArguments | None, weights: str | Sequence[float] | None, score: str | ScoreFunction | None
) -> MergeFit | None:
    """Gather a merge's fit from the command, from the recipe, or from the receipt that is repeated."""
    earlier, in_recipe, base = merger.request.options.fit, merger.texts, merger.parents.base
    if asked is None and earlier is None and not in_recipe:
        return None
    asked = asked or FitArguments(FitOptions())
    usual = earlier if earlier and not asked.texts else FitOptions(level="recipe" if asked.options.score else "full")
    options = usual.model_copy(update=asked.options.model_dump(exclude_unset=True))
    if options.score and score is None:  # A receipt may come from anyone, so it does not get to name code to run.
        raise RegraftError(f"{merger.request.label} was fitted to a function. Pass --score {options.score} to run it.")
    if options.texts and in_recipe:
        raise RegraftError("The recipe has `text` entries, so --text has no use. Leave out one or the other.")
    function = load_score(score) if isinstance(score, str) else score
    if not (options.texts or in_recipe):
        if function is None or options.level != "recipe" or options.base_text or weights is not None:
            raise RegraftError(
                "A fit needs one --text for each model: a file of what the model is for, or `self`. "
                "--score alone can only search recipes."
            )
        return MergeFit(options, [], function)

    models = _listed_models(merger)
    if in_recipe or len(options.texts) == len(models) - 1:
        models = [model for model in models if model != base]
    if lacking := [model for model in models if in_recipe and model not in in_recipe]:
        raise RegraftError(f"A fit needs a `text` beside each model, and there is none for {wording.listing(lacking)}.")
    if weights is not None:
        options = options.model_copy(update={"importances": parse_importances(weights, len(models))})

    def located(text: str) -> str:
        return text if text in (SELF, NONE) else merger.names.existing(text) or text

    base_text = asked.base_text
    if base_text is None:
        base_text = located(options.base_text) if options.base_text else in_recipe.get(base or "")
    texts = [in_recipe[model] for model in models] if in_recipe else asked.texts or list(map(located, options.texts))
    return MergeFit(options, teacher_texts(models, base, FitArguments(options, texts, base_text)), function)


def parse_importances(weights: str | Sequence[float] | None, count: int) -> list[float]:
    """How much each parent counts, with a mean of 1, which is what the base counts."""
    numbers = parse_weights(weights, count)
    if min(numbers) <= 0:
        raise RegraftError("In a fit, --weights says how much each model counts, so each must be above 0.")
    return [number * count / sum(numbers) for number in numbers]


def teacher_texts(models: Sequence[str], base: str | None, asked: FitArguments) -> list[TeacherText]:
    """Pair the models with their texts. The base comes last, unless it is one of the models."""
    if len(asked.texts) != len(models):
        raise RegraftError(
            f"A fit needs one --text for each model, and got {len(asked.texts)} for {len(models)}. Give them in "
            f"this order: {', '.join(models)}. With `--text self` a model writes its own."
        )
    importances, base_text = asked.options.importances or [1.0] * len(models), asked.base_text
    texts = list(map(TeacherText, models, map(read_text, asked.texts), importances))
    if isinstance(base_text, str) and base_text == NONE:
        return texts
    if base is not None and base not in models:
        text = read_text(SELF if base_text is None else base_text)
        return [*texts, TeacherText(base, text, is_base=True, is_implied=base_text is None)]
    if base_text is not None:
        cause = "there is no --base" if base is None else f"{base} already has a text as one of the models"
        raise RegraftError(f"--base-text has no use, because {cause}. Leave it out.")
    return texts


def load_score(name: str) -> ScoreFunction:
    """Import `module:function`, where the module may be in the working folder, or run `file.py:function`."""
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise RegraftError(f"--score takes MODULE:FUNCTION or FILE.py:FUNCTION, not {name!r}.")
    sys.path.insert(0, folder := str(Path.cwd()))
    try:
        is_file = place.endswith(".py")
        function = runpy.run_path(place)[attribute] if is_file else pkgutil.resolve_name(name)
    except Exception as error:  # The user's module can raise whatever it likes.
        raise RegraftError(f"--score {name} does not load: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise RegraftError(f"--score {name} is no function. Name one that takes a model and returns a number.")
    return cast(ScoreFunction, function)


def _listed_models(merger: Merger) -> list[str]:
    """The models in the order in which they were given. The base is among them only if it was listed too."""
    sources = [source.model for part in merger.recipe.slices for source in part.sources]
    listed = merger.request.plain_data.get("models")
    return sources[: len(listed)] if listed else list(dict.fromkeys(sources))
