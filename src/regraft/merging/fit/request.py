"""What a fit is asked to do, read and checked before any model runs."""

from __future__ import annotations

import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from regraft import wording
from regraft.data.text import TextFile, read_text
from regraft.errors import RegraftError
from regraft.options import DEFAULT_TOKENS, SELF, PathLike, parse_choice, parse_weights, require_tokens
from regraft.results import Record

if TYPE_CHECKING:
    from regraft.merging.merger import Merger

Level = Literal["recipe", "layers", "full"]
ScoreFunction = Callable[..., Any]

NONE = "none"
"""In place of the base's text: the base is no teacher."""
LEAST_TOKENS, FEWEST_PASSAGES = 100, 8
_ACTIVITIES: dict[Level, str] = {"recipe": "searching recipes", "layers": "refitting the layers", "full": "distilling"}


class FitOptions(Record):
    """What a receipt keeps of a fit, and so what repeats it."""

    level: Level = "full"
    must_distil: bool = False
    """Whether `full` was asked for by name. As the default, it is left out where the memory is too small."""
    texts: list[str] = []
    base_text: str | None = None
    importances: list[float] = []
    max_tokens: int = DEFAULT_TOKENS
    trials: int | None = None
    score: str | None = None
    any_method: bool = False
    """Whether the search may choose the method."""


@dataclass(frozen=True)
class TeacherText:
    """A model's name, and what it is for."""

    model: str
    file: TextFile | None
    """None stands for text that the model generates."""
    importance: float = 1.0
    is_base: bool = False
    is_implied: bool = False
    """Whether nobody asked for it, so that it can be left out with a note."""

    @property
    def source(self) -> str:
        return self.file.label if self.file else SELF

    @property
    def has_prompts(self) -> bool:
        """Whether the model must generate some of it."""
        return self.file is None or self.file.has_prompts


@dataclass(frozen=True)
class MergeFit:
    options: FitOptions
    texts: list[TeacherText]
    score: ScoreFunction | None


def fit_options(
    texts: PathLike | Sequence[PathLike] | None,
    base_text: PathLike | None,
    level: str | None,
    max_tokens: int | None,
    *,
    trials: int | None = None,
    score: str | ScoreFunction | None = None,
) -> FitOptions | None:
    """Check a command's arguments. None means that none of them was given."""
    listed = [os.fspath(text) for text in ([texts] if isinstance(texts, str | os.PathLike) else texts or ())]
    if not listed and all(option is None for option in (base_text, level, max_tokens, trials, score)):
        return None
    chosen = cast(Level | None, parse_choice(level, get_args(Level), "--fit"))
    if trials is not None and trials < 1:
        raise RegraftError(f"--trials must be at least 1, not {trials}.")
    if max_tokens is not None:
        require_tokens(max_tokens, LEAST_TOKENS)
    if callable(score):
        score = f"{score.__module__}:{getattr(score, '__qualname__', type(score).__name__)}"
    return FitOptions(
        level=chosen or ("recipe" if score else "full"),
        must_distil=chosen == "full",
        texts=listed,
        base_text=None if base_text is None else os.fspath(base_text),
        max_tokens=max_tokens or DEFAULT_TOKENS,
        trials=trials,
        score=score,
    )


def requested_fit(
    merger: Merger, asked: FitOptions | None, weights: str | Sequence[float] | None, score: str | ScoreFunction | None
) -> MergeFit | None:
    """Gather a merge's fit from the command, from the recipe, or from the receipt that is repeated."""
    earlier, in_recipe, base = merger.request.options.fit, merger.texts, merger.parents.base
    if (options := asked or earlier or (FitOptions() if in_recipe else None)) is None:
        return None
    if options.score and score is None:  # A receipt may come from anyone, so it does not get to name code to run.
        raise RegraftError(f"{merger.request.label} was fitted to a function. Pass --score {options.score} to run it.")
    if earlier and asked and not asked.texts:
        options = earlier.model_copy(update=asked.model_dump(exclude_defaults=True))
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

    base_text = options.base_text or in_recipe.get(base or "")
    files = [in_recipe[model] for model in models] if in_recipe else list(map(located, options.texts))
    where = {"texts": files, "base_text": base_text and located(base_text)}
    return MergeFit(options, read_texts(models, base, options.model_copy(update=where)), function)


def parse_importances(weights: str | Sequence[float] | None, count: int) -> list[float]:
    """How much each parent counts, with a mean of 1, which is what the base counts."""
    numbers = parse_weights(weights, count)
    if min(numbers) <= 0:
        raise RegraftError("In a fit, --weights says how much each model counts, so each must be above 0.")
    return [number * count / sum(numbers) for number in numbers]


def read_texts(models: Sequence[str], base: str | None, options: FitOptions) -> list[TeacherText]:
    """Pair the models with their texts. The base comes last, unless it is one of the models."""
    if len(options.texts) != len(models):
        raise RegraftError(
            f"A fit needs one --text for each model, and got {len(options.texts)} for {len(models)}. Give them in "
            f"this order: {', '.join(models)}. With `--text self` a model writes its own."
        )
    importances = options.importances or [1.0] * len(models)
    texts = list(map(TeacherText, models, map(_read, options.texts), importances))
    if base is None or base in models:
        if options.base_text not in (None, NONE):
            cause = "there is no --base" if base is None else f"{base} already has a text as one of the models"
            raise RegraftError(f"--base-text has no use, because {cause}. Leave it out.")
    elif options.base_text != NONE:
        file = _read(options.base_text or SELF)
        texts.append(TeacherText(base, file, is_base=True, is_implied=options.base_text is None))
    return texts


def step_titles(first: Level, last: Level) -> dict[Level, str]:
    """The steps that a fit takes, each with its title for the progress display."""
    levels = list(_ACTIVITIES)
    taken = levels[levels.index(first) : levels.index(last) + 1]
    return {level: f"Step {at} of {len(taken)}: {_ACTIVITIES[level]}" for at, level in enumerate(taken, 1)}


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


def _read(argument: str) -> TextFile | None:
    if (file := read_text(argument, LEAST_TOKENS)) is None:
        return None
    # A row that came twice could be both fitted to and held out.
    file = replace(file, rows=list(dict.fromkeys(file.rows)))
    if (count := max(len(file.passages()), len(file.rows))) < FEWEST_PASSAGES:
        raise RegraftError(
            f"{file.label} has {wording.count(count, 'different example')}. At least {FEWEST_PASSAGES} are needed, "
            "because a part is held out, and about 50 is a good number."
        )
    return file
