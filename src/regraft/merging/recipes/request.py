"""The three ways to ask for a merge: a list of models, a recipe, and the receipt of an earlier merge."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from regraft.checkpoint import sidefiles
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, parse_versioned, validated
from regraft.formats.receipt import RECEIPT, Receipt
from regraft.merging.methods.registry import find_method
from regraft.merging.recipes.document import parse_yaml, read_yaml_text
from regraft.options import DEFAULT_SHARD_SIZE, PathLike, parse_size, parse_weights
from regraft.results import Record

Settings = Mapping[str, Any] | Sequence[str]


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


@dataclass(frozen=True)
class MergeRequest:
    text: str
    """The recipe as YAML."""
    data: object
    label: str = "The recipe"
    folders: tuple[str, ...] = ()
    """Where a model is looked for if its path leads nowhere from here: beside the recipe, or beside the merge."""
    file: Path | None = None
    allows_repeats: bool = False
    earlier: Receipt | None = None
    options: MergeOptions = field(default_factory=MergeOptions)
    """Those of the earlier merge."""

    @property
    def revisions(self) -> dict[str, str]:
        """The commit that each Hub id stood for in the earlier merge."""
        inputs = self.earlier.inputs if self.earlier else []
        found = {own.source: own.revision for own in inputs if own.revision}
        # If that merge was a repeat itself, it names a model by its commit where the recipe does not.
        return {source.replace(f"@{commit}", ""): commit for source, commit in found.items()} | found

    @classmethod
    def of(
        cls,
        given: PathLike | Sequence[PathLike] | Mapping[str, Any],
        weights: str | Sequence[float] | None,
        method: str | None,
        base: PathLike | None,
        parameters: Settings | None,
    ) -> "MergeRequest":
        has_options = any(own is not None for own in (weights, method, base)) or bool(parameters)
        models = [] if isinstance(given, Mapping) else [given] if isinstance(given, str | os.PathLike) else list(given)
        recipes = [own for own in models if Path(own).suffix.lower() in (".yaml", ".yml") or Path(own).name == RECEIPT]
        if (isinstance(given, Mapping) or recipes) and (has_options or len(models) > 1):
            raise RegraftError("A recipe names its own models, method and parameters. Give it alone, or give models.")
        if isinstance(given, Mapping):
            return cls.of_data(given)
        if not models:
            raise RegraftError("Give a recipe's file, or two or more models.")
        if len(models) == 1 and not has_options:
            return cls.of_file(models[0])
        return cls.of_models(models, weights, method, base, parameters)

    @classmethod
    def of_data(cls, data: Mapping[str, Any]) -> "MergeRequest":
        plain = _plain(data)
        return cls(yaml.safe_dump(plain, sort_keys=False, allow_unicode=True), plain)

    @classmethod
    def of_file(cls, argument: PathLike) -> "MergeRequest":
        label, path = os.fspath(argument), Path(argument).expanduser()
        if not path.is_file() or sidefiles.matches(path.name, sidefiles.WEIGHTS):
            cause = "is one model" if path.exists() else "is not a file"
            raise RegraftError(f"{label} {cause}. Give a recipe's file, or two or more models.")
        if path.name == RECEIPT:
            receipt = parse_versioned(Receipt, path, label)
            if receipt.command != "merge":
                raise RegraftError(f"{label} is the receipt of `regraft {receipt.command}`, and holds no recipe.")
            options, beside = validated(MergeOptions, receipt.options, label), os.path.normpath(path.parent / "..")
            folder = options.recipe_folder
            folders = (folder, beside, str(Path(beside) / folder)) if folder else (beside,)
            return cls(options.recipe, parse_yaml(options.recipe, label), label, folders, path, True, receipt, options)
        text = read_yaml_text(path, label)
        return cls(text, parse_yaml(text, label), label, tuple(filter(None, [os.path.dirname(label)])), path)  # noqa: PTH120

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
        found = find_method(method or "linear")
        numbers = parse_weights(weights, len(names))
        entries: list[Json] = [{"model": name} for name in names]
        if found and "weight" in found.parameters:
            if found.base == "none" and base is not None and not any(_same(base, name) for name in names):
                raise RegraftError(
                    f"{found.name} takes no base. List {base_name} among the models, or choose a --method."
                )
            # Where the method does not divide by the weights' sum itself, equal weights still make an average.
            share = 1 / len(names) if weights is None and found.name != "linear" else 1
            for entry, number in zip(entries, numbers, strict=True):
                entry |= {} if "weight" in shared and weights is None else {"parameters": {"weight": number * share}}
        elif found and found.name == "slerp" and base is None and len(names) == 2 and sum(numbers):
            base_name, shared = names[0], {"t": numbers[1] / sum(numbers)} | shared
        elif found and weights is not None:
            raise RegraftError(f"{found.name} takes no --weights. Give its parameters with --set.")
        data = {"merge_method": method or "linear", "base_model": base_name, "models": entries, "parameters": shared}
        request = cls.of_data({key: value for key, value in data.items() if value})
        return replace(request, label="This merge", allows_repeats=True)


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
        settings[name.strip()] = parse_yaml(value, f"--set {name}")
    return settings


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(own) for own in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)
