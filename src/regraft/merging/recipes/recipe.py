"""A recipe, once it has been read and checked."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from regraft.merging.methods.registry import Method

Number = bool | float


@dataclass(frozen=True, eq=False)
class Rule:
    """A parameter's value for the tensors whose names hold the filter."""

    filter: str | None
    points: tuple[Number, ...]
    """They are evenly spaced from a slice's first layer to its last."""
    place: str
    """It says where the rule stands in the recipe, as the start of a sentence."""

    def at(self, depth: float) -> Number:
        position = depth * (len(self.points) - 1)
        low, share = self.points[int(position)], position % 1
        return low if isinstance(low, bool) or not share else (1 - share) * low + share * self.points[int(position) + 1]


Parameters = Mapping[str, Sequence[Rule]]


def look_up(levels: Iterable[Parameters], parameter: str, tensor: str, depth: float) -> Number | None:
    """Return the value of the first rule that matches, from the innermost level out."""
    rules = (rule for level in levels for rule in level.get(parameter, ()))
    return next((rule.at(depth) for rule in rules if rule.filter is None or rule.filter in tensor), None)


@dataclass(frozen=True)
class RecipeSource:
    model: str
    parameters: Parameters = field(default_factory=dict)
    layers: range | None = None
    """It is None for all that the model has."""
    place: str = ""
    text: str | None = None
    """It names a file of what the model is for, or is `self`."""


@dataclass(frozen=True)
class RecipeSlice:
    sources: tuple[RecipeSource, ...]
    base: str | None
    parameters: Parameters = field(default_factory=dict)


@dataclass(frozen=True)
class RecipeModule:
    """How a part of the model is made. A recipe of `models` or `slices` is one module without a name."""

    name: str | None
    slices: tuple[RecipeSlice, ...]
    parameters: Parameters = field(default_factory=dict)
    place: str = ""

    @property
    def is_sliced(self) -> bool:
        return self.slices[0].sources[0].layers is not None


@dataclass(frozen=True)
class TokenRule:
    """Where a token's row comes from, for the models that lack it or, with `force`, for all."""

    model: str | None = None
    token: str | int | None = None
    """It is another token of that model, or its id."""
    zero: bool = False
    force: bool = False


@dataclass(frozen=True)
class TokenizerRecipe:
    source: str | None = None
    """It names the model whose tokenizer it is; by default that is the one that gives the side files."""
    union: bool = False
    pad_to_multiple_of: int | None = None
    tokens: Mapping[str, TokenRule] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    method: Method
    modules: tuple[RecipeModule, ...]
    base: str | None = None
    parameters: Parameters = field(default_factory=dict)
    dtype: str | None = None
    out_dtype: str | None = None
    tokenizer: TokenizerRecipe | None = None
    chat_template: str | None = None
    architectures: Mapping[str, str] = field(default_factory=dict)
    """It has the class to take a model for, in place of the one in its config."""
    places: Mapping[str, str] = field(default_factory=dict)
    """It says where each model is first named."""

    @property
    def slices(self) -> list[RecipeSlice]:
        return [part for module in self.modules for part in module.slices]

    @property
    def merged(self) -> list[str]:
        """These models give weights."""
        sources = {source.model for part in self.slices for source in part.sources}
        return [model for model in self.models if model in sources]

    @property
    def models(self) -> list[str]:
        """These are all that it names: the base, then the others in their order."""
        named = [self.base, *(part.base for part in self.slices)]
        named += [source.model for part in self.slices for source in part.sources]
        if self.tokenizer:
            named += [self.tokenizer.source, *(rule.model for rule in self.tokenizer.tokens.values())]
        return list(dict.fromkeys(model for model in named if model is not None))

    def rules(self) -> Iterator[Rule]:
        levels = [self.parameters, *(module.parameters for module in self.modules)]
        levels += [part.parameters for part in self.slices]
        levels += [source.parameters for part in self.slices for source in part.sources]
        return (rule for level in levels for rules in level.values() for rule in rules)
