"""The three ways to ask for a merge: a list of models, a recipe, and the receipt of an earlier merge."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.locations import split_stack
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, validated
from regraft.formats.local_paths import short_name
from regraft.formats.receipt import RECEIPT, Receipt, parse_receipt, read_receipt
from regraft.formats.whereabouts import Whereabouts, recall
from regraft.merging.methods.registry import Method, find_method, methods
from regraft.merging.recipes.document import dump_documents, parse_documents, read_yaml_text
from regraft.merging.recipes.fitting import FitOptions
from regraft.options import DEFAULT_SHARD_SIZE, RECIPE_SUFFIXES, PathLike, parse_size, parse_weights
from regraft.results import Record
from regraft.tensors.value import File

Settings = Mapping[str, Any] | Sequence[str]
_PROMPTS = {"source_model": ("positive_prompts", "negative_prompts")}


class MergeOptions(Record):
    """What a receipt keeps of a merge, and so what repeats it."""

    recipe: str = ""
    recipe_folder: str | None = None
    files_from: str | None = None
    lenient: bool = False
    dtype: str | None = None
    shard_size: int = parse_size(DEFAULT_SHARD_SIZE, "")
    any_base: bool = False
    seed: int = 0
    device: str = "auto"
    fit: FitOptions | None = None


@dataclass(frozen=True)
class MergeRequest:
    written: Sequence[object]
    """It is the recipe as the user gave it."""
    documents: Sequence[object]
    """It has the data of each stage to merge. Most recipes have one."""
    label: str = "The recipe"
    refusal: str = "The recipe cannot be run"
    folders: tuple[str, ...] = ()
    """A model whose path leads nowhere from here is looked for in these: beside the recipe, or beside the merge."""
    file: File | None = None
    allows_repeats: bool = False
    earlier: Receipt | None = None
    options: MergeOptions = field(default_factory=MergeOptions)
    """They are those of the earlier merge."""
    whereabouts: Whereabouts = field(default_factory=Whereabouts)

    @property
    def text(self) -> str:
        """It is the recipe as an output shows it, without the user's comments and prompts."""
        return _as_yaml(_without(_plain(self.written), _PROMPTS))

    @property
    def texts(self) -> list[str]:
        """These are all its `text` entries."""
        return list(_texts_in(_plain(self.written)))

    def places_for(self, path: str) -> list[str]:
        """List where a path in the recipe may lead, the likeliest first."""
        near = [path, *(os.path.join(folder, path) for folder in self.folders)]  # noqa: PTH118
        earlier = list(filter(None, map(self.whereabouts.find, near[:2])))
        # A name that is only the last part of a path may lead to some other folder from here.
        return earlier + near if path.rstrip("/") in self.whereabouts.places else near + earlier

    @property
    def data(self) -> object:
        """It is the data of the stage without a name, or else of the last."""
        unnamed = (data for data in self.documents if not (isinstance(data, Mapping) and "name" in data))
        return next(unnamed, self.documents[-1] if self.documents else None)

    @property
    def plain_data(self) -> Json:
        """It is `data` in plain dicts and lists, and without the `text` entries, which only regraft reads."""
        data: Json = _without(_plain(self.data), {"model": ("text",)})
        return data

    def text_with(self, data: Json) -> str:
        """Write the recipe as YAML, with this in place of `data`."""
        documents = [data if document is self.data else _plain(document) for document in self.documents]
        return _as_yaml(_plain(documents))

    @property
    def revisions(self) -> dict[str, str]:
        """It has the commit that each Hub id stood for in the earlier merge."""
        inputs = self.earlier.inputs if self.earlier else []
        commits = {entry.source: entry.revision for entry in inputs if entry.revision}
        # If that merge was a repeat itself, it names a model by its commit where the recipe does not.
        return {source.replace(f"@{commit}", ""): commit for source, commit in commits.items()} | commits

    @classmethod
    def of(
        cls,
        given: PathLike | Sequence[PathLike] | Mapping[str, Any],
        weights: str | Sequence[float] | None,
        method: str | None,
        base: PathLike | None,
        parameters: Settings | None,
    ) -> "MergeRequest":
        has_options = any(option is not None for option in (weights, method, base)) or bool(parameters)
        models = [] if isinstance(given, Mapping) else [given] if isinstance(given, str | os.PathLike) else list(given)
        has_receipt = any(Path(model).name == RECEIPT for model in models)
        is_one_recipe = len(models) == 1 and Path(models[0]).suffix.lower() in RECIPE_SUFFIXES
        if ((isinstance(given, Mapping) or is_one_recipe or has_receipt) and has_options) or (
            has_receipt and models[1:]
        ):
            raise RegraftError("A recipe names its own models, method and parameters. Give it alone, or give models.")
        if isinstance(given, Mapping):
            return cls.of_data(given)
        if not models:
            raise RegraftError("Give a recipe's file, or two or more models.")
        if len(models) == 1 and not has_options and len(split_stack(models[0])) == 1:
            return cls.of_file(models[0])
        return cls.of_models(models, weights, method, base, parameters)

    @classmethod
    def of_data(cls, data: Mapping[str, Any]) -> "MergeRequest":
        documents = [_plain(data)]
        return cls(documents, documents)

    @classmethod
    def of_file(cls, argument: PathLike) -> "MergeRequest":
        label, path = os.fspath(argument), Path(argument).expanduser()
        if not path.is_file() or sidefiles.matches(path.name, sidefiles.WEIGHTS):
            cause = "is one model" if path.exists() else "is not a file"
            raise RegraftError(f"{label} {cause}. Give a recipe's file, or two or more models.")
        if path.name == RECEIPT:
            receipt = parse_receipt(path, label)
            if receipt.command != "merge":
                raise RegraftError(f"{label} is the receipt of `regraft {receipt.command}`, and holds no recipe.")
            options, beside = validated(MergeOptions, receipt.options, label), os.path.normpath(path.parent / "..")
            folder = options.recipe_folder
            folders = (folder, beside, str(Path(beside) / folder)) if folder else (beside,)
            request = cls._of_text(options.recipe, label, folders, path)
            return replace(request, allows_repeats=True, earlier=receipt, options=options, whereabouts=recall(receipt))
        return cls.of_yaml(argument)

    @classmethod
    def of_yaml(cls, argument: PathLike) -> "MergeRequest":
        label, path = os.fspath(argument), Path(argument).expanduser()
        if not path.is_file():
            raise RegraftError(f"{label} is not a file. Give a recipe's file, in YAML.")
        folders = tuple(filter(None, [os.path.dirname(label)]))  # noqa: PTH120
        request = cls._of_text(read_yaml_text(path, label), label, folders, path)
        with suppress(RegraftError):  # The recipe in an output names its models as the receipt does.
            if path.name in (receipt := read_receipt(path.parent, label)).files:
                return replace(request, whereabouts=recall(receipt))
        return request

    @classmethod
    def _of_text(cls, text: str, label: str, folders: tuple[str, ...], file: Path) -> "MergeRequest":
        documents = parse_documents(text, label)
        return cls(documents, documents, label, f"{label} cannot be run", folders, File.at(file, label))

    @classmethod
    def of_models(
        cls,
        models: Sequence[PathLike],
        weights: str | Sequence[float] | None = None,
        method: str | None = None,
        base: PathLike | None = None,
        parameters: Settings | None = None,
    ) -> "MergeRequest":
        names, shared = [os.fspath(model) for model in models], _settings(parameters)
        base_name = None if base is None else os.fspath(base)
        entries: list[Json] = [{"model": name} for name in names]
        numbers = parse_weights(weights, len(names))
        if known := find_method(method or "linear"):  # Parsing reports one that is not.
            is_base = [base is not None and _same(base, name) for name in names]
            if known.base == "none" and base is not None and not any(is_base):
                raise RegraftError(
                    f"{known.name} takes no base. List {base_name} among the models, or choose a --method."
                )
            _require_use_for_settings(known, shared)
            is_arc = known.name == "slerp" and base is None and len(names) == 2
            if weights is not None:
                _require_use_for_weights(known, shared, numbers, is_arc)
            if is_arc:
                base_name, shared = names[0], {"t": numbers[1] / sum(numbers)} | shared
            elif "weight" in known.parameters and "weight" not in shared:
                # Where the method does not divide by the weights' sum itself, equal weights still make an average.
                share = 1 / len(names) if weights is None and known.name != "linear" else 1
                for entry, number, is_the_base in zip(entries, numbers, is_base, strict=True):
                    if weights is not None or known.base == "none" or not is_the_base:
                        entry["parameters"] = {"weight": number * share}
        data = {"merge_method": method or "linear", "base_model": base_name, "models": entries, "parameters": shared}
        request = cls.of_data({key: value for key, value in data.items() if value})
        return replace(request, label="This merge", refusal="This merge cannot be run", allows_repeats=True)


def _require_use_for_settings(method: Method, shared: Json) -> None:
    """A recipe may carry another method's parameters, as for mergekit. After --set, one shows a forgotten --method."""
    for name in shared.keys() - {*method.parameters, *method.unused}:
        if takers := [other.name for other in methods().values() if name in other.parameters]:
            raise RegraftError(
                f"{method.name} has no {name}. Leave it out, or choose a --method that has: {wording.listing(takers)}."
            )


def _require_use_for_weights(method: Method, shared: Json, weights: Sequence[float], is_arc: bool) -> None:
    """`is_arc` says that slerp takes its `t` from the weights."""
    parameter = "t" if is_arc else "weight"
    if parameter not in method.parameters:
        raise RegraftError(f"{method.name} takes no --weights. Give its parameters with --set.")
    if parameter in shared:
        raise RegraftError(f"--weights and --set both give {method.name} its {parameter}. Use one of them.")
    if is_arc and not sum(weights):
        raise RegraftError("The weights sum to 0, so they give slerp no t. Change them, or use --set t=0.5.")


def _same(first: PathLike, second: PathLike) -> bool:
    return Path(first).resolve() == Path(second).resolve()


def _settings(parameters: Settings | None) -> Json:
    if parameters is None or isinstance(parameters, Mapping):
        return dict(parameters or {})
    settings = {}
    for setting in [parameters] if isinstance(parameters, str) else parameters:
        name, is_assignment, value = setting.partition("=")
        if not is_assignment:
            raise RegraftError(f"--set takes NAME=VALUE, such as density=0.5, not {setting!r}.")
        if name.strip() in settings:
            raise RegraftError(f"--set gives {name.strip()} twice. Give it once.")
        settings[name.strip()] = next(iter(parse_documents(value, f"--set {name}")), None)
    return settings


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)


def _as_yaml(documents: list[Any]) -> str:
    """As a tokenizer's source, a path that gets shortened to `base` would turn into the word for the base model."""
    for top in (data for data in documents if isinstance(data, dict)):
        for parent, key in ((top, "tokenizer_source"), (top.get("tokenizer"), "source")):
            if isinstance(parent, dict) and parent.get(key) != "base" and short_name(str(parent.get(key))) == "base":
                parent[key] = {"model": parent[key]}
    return dump_documents(documents)


def _without(value: Any, keys: Mapping[str, tuple[str, ...]]) -> Any:
    """`keys` says which keys to leave out of an entry, by another that it has."""
    if isinstance(value, dict):
        left_out = [key for sign in keys.keys() & value.keys() for key in keys[sign]]
        return {key: _without(item, keys) for key, item in value.items() if key not in left_out}
    return [_without(item, keys) for item in value] if isinstance(value, list) else value


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("text"), str):
        yield value["text"]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts_in(item)
