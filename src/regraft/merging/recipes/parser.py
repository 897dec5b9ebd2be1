"""From a recipe's data to a `Recipe`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

from regraft import wording
from regraft.errors import RegraftError
from regraft.merging.methods.registry import Method, find_method, methods
from regraft.merging.recipes.document import line_of
from regraft.merging.recipes.fields import Data, checked_keys, dtype_at, entries_at, parse_number, shown, text_of
from regraft.merging.recipes.problems import RecipeProblems, nearest
from regraft.merging.recipes.recipe import (
    Parameters,
    Recipe,
    RecipeModule,
    RecipeSlice,
    RecipeSource,
    Rule,
    TokenizerRecipe,
    TokenRule,
)
from regraft.merging.templates import BUILT_IN

_LAYOUTS = ("models", "slices", "modules")
_OF_A_MODEL = ("model", "parameters", "text")
_TOP = (
    *("merge_method", *_LAYOUTS, "base_model", "parameters", "dtype", "out_dtype"),
    *("tokenizer", "tokenizer_source", "chat_template", "name"),
)


def parse_recipe(
    data: object, problems: RecipeProblems, resolve: Callable[[str], str] = str, *, repeats: bool
) -> Recipe:
    """`resolve` gives one name to all the ways of writing a model. `repeats` lets a model be merged with itself."""
    if not isinstance(data, Mapping):
        raise RegraftError(problems.summary, ["A recipe holds keys and values, such as merge_method: linear."])
    if "experts" in data and "merge_method" not in data:
        raise RegraftError(problems.summary, ["It is the recipe of a mixture of experts. Run it with `regraft moe`."])
    name = data.get("merge_method")
    method = find_method(str(name))
    parser = _Parser(problems, method or methods()["linear"], resolve, repeats)
    top = parser.keys(data, _TOP, "a key of a recipe")
    if method is None:
        fault = "merge_method is missing." if name is None else f"{name!r} is not a merge method."
        problems.refuse(f"{line_of(top, 'merge_method')}{fault} {nearest(name or '', methods())}")
        raise RegraftError(problems.summary, problems.refusals)
    recipe = parser.recipe(top)
    problems.raise_if_any()
    return recipe


class _Parser:
    def __init__(self, problems: RecipeProblems, method: Method, resolve: Callable[[str], str], repeats: bool) -> None:
        self.problems, self.method, self.resolve, self.repeats = problems, method, resolve, repeats
        self.architectures: dict[str, str] = {}
        self.places: dict[str, str] = {}
        self.base: str | None = None

    def recipe(self, top: Data) -> Recipe:
        self.base = self.model(top, "base_model")
        modules = []
        if self.one_of(top, _LAYOUTS) == "modules":
            for name, content in self.keys(top["modules"], None, "modules", line_of(top, "modules")).items():
                place = line_of(top["modules"], name)
                fields = self.keys(content, ("models", "slices", "parameters"), "a key of a module", place)
                if self.one_of(fields, _LAYOUTS[:2]):
                    modules.append(RecipeModule(str(name), self.slices(fields), self.parameters(fields), place))
            if not top["modules"]:
                self.problems.refuse(f"{line_of(top, 'modules')}modules is empty.")
        elif any(top.get(key) is not None for key in _LAYOUTS[:2]):
            modules.append(RecipeModule(None, self.slices(top)))
        return Recipe(
            method=self.method,
            modules=tuple(modules),
            base=self.base,
            parameters=self.parameters(top),
            dtype=dtype_at(self.problems, top, "dtype"),
            out_dtype=dtype_at(self.problems, top, "out_dtype"),
            tokenizer=self.tokenizer(top),
            chat_template=self.chat_template(top),
            architectures=self.architectures,
            places=self.places,
        )

    def slices(self, parent: Data) -> tuple[RecipeSlice, ...]:
        if parent.get("models") is not None:
            sources = [
                self.source(entry, sliced=False) for entry in entries_at(self.problems, parent, "models", "model: PATH")
            ]
            if self.base and self.base not in (source.model for source in sources):
                sources.append(RecipeSource(self.base))
            return (self.checked(RecipeSlice(tuple(sources), self.base), line_of(parent, "models")),)
        parts = []
        for entry in entries_at(self.problems, parent, "slices", "sources: ..."):
            fields = self.keys(entry, ("sources", "base_model", "parameters", "residual_weight"), "a key of a slice")
            if fields.get("residual_weight") is not None:
                self.problems.warn(
                    f"{line_of(fields, 'residual_weight')}residual_weight has no effect, as in mergekit."
                )
            sources = [
                self.source(source, sliced=True)
                for source in entries_at(self.problems, fields, "sources", "model: PATH")
            ]
            part = RecipeSlice(tuple(sources), self.model(fields, "base_model") or self.base, self.parameters(fields))
            parts.append(self.checked(part, line_of(fields, "sources")))
        if parts and not any(source.layers for part in parts for source in part.sources):
            self.problems.refuse(
                f"{line_of(parent, 'slices')}At least one layer_range must hold a layer, as [0, 8] does."
            )
        return tuple(parts)

    def checked(self, part: RecipeSlice, place: str) -> RecipeSlice:
        method, models, refuse = self.method, [source.model for source in part.sources], self.problems.refuse
        if not models or "" in models:
            return part  # That has been reported.
        if not self.repeats and (twice := next((model for model in models if models.count(model) > 1), None)):
            refuse(f"{place}{twice} is listed twice. List it once, with the sum of its weights.")
        if len({len(source.layers or ()) for source in part.sources}) > 1:
            refuse(f"{place}The sources of a slice must have equally many layers.")
        has_base = method.base != "none" and part.base in models
        others = len(models) - has_base
        # With nothing to blend, as in a slice of one source, a method for two models copies.
        is_sliced = part.sources[0].layers is not None
        if len(models) == 1 and (has_base or method.most == 1 or (method.most == 2 and is_sliced)):
            return part
        if has_base and (unused := part.sources[models.index(str(part.base))].parameters):
            self.problems.warn(
                f"{place}{part.base} is the base of {method.name}, so its {' and '.join(unused)} cannot have an effect."
            )
        if method.base == "required" and part.base is None:
            refuse(f"{place}{method.name} needs a base. Set base_model, or pass --base.")
        elif method.base != "none" and part.base is not None and not has_base:
            refuse(f"{place}The base, {part.base}, must be among the sources of each slice.")
        elif not method.least <= others <= (method.most or others):
            wanted = f"{'exactly' if method.most else 'at least'} {wording.count(method.least, 'model')}"
            if has_base:
                refuse(f"{place}{method.name} takes {wanted} besides the base, and is given {others}.")
            else:
                refuse(f"{place}{method.name} takes {wanted}, and is given {others}.")
        return part

    def source(self, entry: Data, *, sliced: bool) -> RecipeSource:
        valid = (*_OF_A_MODEL, "layer_range") if sliced else _OF_A_MODEL
        fields = self.keys(entry, valid, "a key of a model's entry")
        if fields.get("model") is None:
            self.problems.refuse(f"{line_of(fields)}This entry needs a model.")
        source = RecipeSource(
            self.model(fields, "model") or "", self.parameters(fields, of_model=True), place=line_of(fields, "model")
        )
        source = replace(source, text=text_of(self.problems, fields))
        if not sliced:
            return source
        match fields.get("layer_range"):
            case [int(start), int(stop)] if 0 <= start <= stop < 100_000:
                return replace(source, layers=range(start, stop), place=line_of(fields, "layer_range"))
        self.problems.refuse(
            f"{line_of(fields, 'layer_range')}layer_range must be [first, last + 1], such as [0, 8], "
            f"not {shown(fields.get('layer_range'))}."
        )
        return replace(source, model="", layers=range(1))

    def model(self, parent: Data, key: str) -> str | None:
        """Read a model's reference, in any of its forms, as the argument that a command would take."""
        value, architecture = parent.get(key), None
        if isinstance(value, Mapping) and "path" not in value:
            fields = self.keys(value, ("model", "lora", "override_architecture"), "a key of a model")
            parts = [self.path(fields, "model"), *([self.path(fields, "lora")] if fields.get("lora") else [])]
            architecture = fields.get("override_architecture")
        elif value is not None:
            parts = [self.path(parent, key)]
        else:
            return None
        name = self.resolve("+".join(parts)) if all(parts) else ""
        self.places.setdefault(name, line_of(parent, key))
        if architecture:
            self.architectures[name] = str(architecture)
        return name

    def path(self, parent: Data, key: str) -> str:
        value, revision = parent.get(key), None
        if isinstance(value, Mapping):
            fields = self.keys(value, ("path", "revision"), "a key of a path")
            value, revision = fields.get("path"), fields.get("revision")
        if isinstance(value, str | PathLike) and fspath(value):
            return fspath(value) + (f"@{revision}" if revision else "")
        self.problems.refuse(f"{line_of(parent, key)}{key} must be a path or a Hub id, as text, not {shown(value)}.")
        return ""

    def parameters(self, parent: Data, *, of_model: bool = False) -> Parameters:
        method, rules = self.method, {}
        given = self.keys(parent.get("parameters") or {}, None, "parameters", line_of(parent, "parameters"))
        for name, value in list(given.items()):
            place = line_of(given, name)
            if name in method.parameters and (method.parameters[name].per_model or not of_model):
                rules[name] = list(self.rules(name, value, place))
            elif name in method.parameters:
                self.problems.warn(f"{place}{name} is shared by all models, so under one of them it has no effect.")
            elif name in method.unused:
                continue
            elif any(name in other.parameters or name in other.unused for other in methods().values()):
                self.problems.warn(f"{place}{name} belongs to other methods, and has no effect on {method.name}.")
            else:
                self.problems.refuse_unless_lenient(
                    f"{place}{name!r} is not a parameter. {nearest(name, method.parameters)}"
                )
                del given[name]
        return rules

    def rules(self, name: str, value: object, place: str) -> Iterator[Rule]:
        entries = value if isinstance(value, list | tuple) else [value]
        if not any(isinstance(entry, Mapping) for entry in entries):
            entries = [] if value is None else [{"value": value}]
        for entry in entries:
            fields = self.keys(
                entry if isinstance(entry, Mapping) else {"value": entry}, ("filter", "value"), "a key here"
            )
            given, here = fields.get("value"), line_of(fields, "filter") or place
            points = [parse_number(point) for point in (given if isinstance(given, list | tuple) else [given])]
            if not points or None in points:
                hint = " Write decimals with a point." if "," in str(given) and isinstance(given, str) else ""
                self.problems.refuse(f"{here}{name} must be a number, true, false or a list, not {shown(given)}.{hint}")
                continue
            pattern = None if fields.get("filter") in (None, "*") else str(fields["filter"])
            yield Rule(pattern, tuple(point for point in points if point is not None), here)

    def tokenizer(self, top: Data) -> TokenizerRecipe | None:
        if top.get("tokenizer_source") is not None:
            if top.get("tokenizer") is not None:
                self.problems.refuse(f"{line_of(top, 'tokenizer_source')}Give tokenizer or tokenizer_source, not both.")
            return self.tokenizer_from(top, "tokenizer_source")
        if top.get("tokenizer") is None:
            return None
        valid = ("source", "tokens", "pad_to_multiple_of")
        fields = self.keys(top["tokenizer"], valid, "a key of tokenizer", line_of(top, "tokenizer"))
        multiple = fields.get("pad_to_multiple_of")
        if multiple is not None and not (type(multiple) is int and 0 < multiple <= 1 << 20):
            place = line_of(fields, "pad_to_multiple_of")
            self.problems.refuse(f"{place}pad_to_multiple_of must be a whole number from 1 up, not {shown(multiple)}.")
        tokens = self.keys(fields.get("tokens") or {}, None, "tokens", line_of(fields, "tokens"))
        rules = {token: self.token_rule(tokens, token) for token in tokens}
        return replace(self.tokenizer_from(fields, "source"), pad_to_multiple_of=multiple, tokens=rules)

    def tokenizer_from(self, parent: Data, key: str) -> TokenizerRecipe:
        source = parent.get(key)
        if source is None or source in ("union", "base"):
            return TokenizerRecipe(self.base if source == "base" else None, union=source != "base")
        if isinstance(source, str) and source.startswith("model:"):
            return TokenizerRecipe(self.resolve(source.removeprefix("model:")))
        return TokenizerRecipe(self.model(parent, key))

    def token_rule(self, tokens: Data, token: object) -> TokenRule:
        place = line_of(tokens, token)
        if not isinstance(token, str):
            self.problems.refuse(f"{place}YAML reads this token as {shown(token)}. Put it in quotes.")
        fields = self.keys(tokens[token] or {}, ("source", "force"), "a key of a token", place)
        source, force = fields.get("source"), bool(parse_number(fields.get("force")))
        if not (isinstance(source, Mapping) and "kind" in source):
            return TokenRule(self.model(fields, "source"), force=force)
        source = self.keys(source, ("kind", "model", "token", "token_id"), "a key of a token's source")
        other = source.get(self.one_of(source, ("token", "token_id"))) if source["kind"] == "model_token" else None
        if source["kind"] != "zero" and not (isinstance(other, str | int) and source.get("model")):
            self.problems.refuse(f"{place}kind must be zero, or model_token with a model and a token or token_id.")
        return TokenRule(self.model(source, "model"), other, source["kind"] == "zero", force)

    def chat_template(self, top: Data) -> str | None:
        template, names = top.get("chat_template"), ["auto", *BUILT_IN]
        if template is None or (isinstance(template, str) and "{" in template):
            return template
        if str(template).lower() not in names:
            place = line_of(top, "chat_template")
            self.problems.refuse(
                f"{place}{shown(template)} is neither Jinja nor a template's name. {nearest(template, names)}"
            )
        return str(template).lower()

    def one_of(self, parent: Data, keys: tuple[str, ...]) -> str | None:
        given = [key for key in keys if parent.get(key) is not None]
        if len(given) != 1:
            self.problems.refuse(f"{line_of(parent, *given[-1:])}Give exactly one of {', '.join(keys)}.")
        return given[0] if given else None

    def keys(self, data: object, valid: tuple[str, ...] | None, what: str, place: str = "") -> dict[Any, Any]:
        return checked_keys(self.problems, data, valid, what, place, self.method.parameters)
