"""How tensors on disk become a model's parameters, and back, without loading any.

The rules are transformers' own. Three of the functions used here are not exported by it; tests hold
them to what `from_pretrained` and `save_pretrained` do.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from regraft import wording
from regraft.errors import RegraftError
from regraft.tensors.derived import Computed, Joined, part_of
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value

Tensors = Mapping[str, Value]


@dataclass(frozen=True, eq=False)
class Group(ABC):
    """Tensors on disk, and the parameters that they load as."""

    stored: Mapping[str, Spec]
    loaded: Mapping[str, Spec]

    @abstractmethod
    def load(self, on_disk: Tensors) -> dict[str, Value]: ...

    @abstractmethod
    def store(self, parameters: Tensors) -> dict[str, Value]: ...


class Renamed(Group):
    def load(self, on_disk: Tensors) -> dict[str, Value]:
        return {name: on_disk[key] for key, name in zip(self.stored, self.loaded, strict=True)}

    def store(self, parameters: Tensors) -> dict[str, Value]:
        return {key: parameters[name] for key, name in zip(self.stored, self.loaded, strict=True)}


class Stacked(Group):
    """Experts that are separate on disk and one after another in memory. They stream, however many there are."""

    def load(self, on_disk: Tensors) -> dict[str, Value]:
        return {name: Joined(spec, tuple(on_disk[key] for key in self.stored)) for name, spec in self.loaded.items()}

    def store(self, parameters: Tensors) -> dict[str, Value]:
        (name,) = self.loaded
        parts, start = {}, 0
        for key, spec in self.stored.items():
            parts[key] = part_of(parameters[name], start, spec.shape)
            start += spec.numel
        return parts


@dataclass(frozen=True, eq=False)
class Converted(Group):
    """Any other conversion: a split, a transpose, a permutation. transformers runs it, on whole tensors."""

    rules: "Rules"

    def load(self, on_disk: Tensors) -> dict[str, Value]:
        inputs = tuple(on_disk[key] for key in self.stored)
        return {name: Computed(spec, self._load_one, inputs, (name,)) for name, spec in self.loaded.items()}

    def store(self, parameters: Tensors) -> dict[str, Value]:
        inputs = tuple(parameters[name] for name in self.loaded)
        saved = self.rules.saved_specs({name: parameters[name].spec for name in self.loaded})
        return {key: Computed(spec, self._store_one, inputs, (key,)) for key, spec in saved.items()}

    def _load_one(self, tensors: list[Tensor], name: str) -> Tensor:
        return self.rules.convert(dict(zip(self.stored, tensors, strict=True)))[name]

    def _store_one(self, tensors: list[Tensor], key: str) -> Tensor:
        return self.rules.revert(dict(zip(self.loaded, tensors, strict=True)))[key]


class Rules:
    """One model class's conversions."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._by_pattern = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}

    def rename(self, key: str) -> tuple[str, str | None]:
        """The parameter that a key on disk feeds, and the converter's pattern if it takes more than a new name."""
        prefix = self._model.base_model_prefix
        name, pattern = loading.rename_source_key(key, self._renamings, self._converters, prefix, self._parameters)
        return (key, None) if name not in self._parameters and key in self._parameters else (name, pattern)

    def groups(self, specs: Mapping[str, Spec], label: str) -> list[Group]:
        """The groups that these tensors form. A tensor that the class does not know is in none."""
        feeding: defaultdict[str, dict[str, str | None]] = defaultdict(dict)
        for key in sorted(specs, key=wording.natural_order):
            name, pattern = self.rename(key)
            if name in self._parameters:
                feeding[name][key] = pattern
        return [self._group(name, patterns, specs, label) for name, patterns in feeding.items()]

    def saved_specs(self, parameters: Mapping[str, Spec]) -> dict[str, Spec]:
        """What `save_pretrained` would write for these parameters."""
        return {key: Spec.of(tensor) for key, tensor in self.revert(_on_meta(parameters)).items()}

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        targets = {key: self.rename(key) for key in tensors}
        name, pattern = next(iter(targets.values()))
        converter = copy.deepcopy(self._by_pattern[pattern])
        for key, tensor in tensors.items():
            converter.add_tensor(name, key, targets[key][1], tensor)
        converted = converter.convert(name, model=self._model, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in converted.items()}

    def revert(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        reverted: dict[str, Tensor] = loading.revert_weight_conversion(self._model, dict(parameters))
        return reverted

    def _group(self, name: str, patterns: Mapping[str, str | None], specs: Mapping[str, Spec], label: str) -> Group:
        stored = {key: specs[key] for key in patterns}
        if None in patterns.values():
            if len(stored) > 1:
                raise RegraftError(f"{label} stores {name} more than once: {wording.listing(stored)}. Keep one.")
            return Renamed(stored, {name: next(iter(stored.values()))})

        converter = self._by_pattern[next(iter(patterns.values()))]
        if _only_stacks(converter):
            lists = [[key for key in stored if patterns[key] == pattern] for pattern in converter.source_patterns]
            lists = [keys for keys in lists if keys]
            shape = tuple(self._parameters[name].shape)
            if all(len(keys) == shape[0] for keys in lists) and math.prod(shape) == sum(
                spec.numel for spec in stored.values()
            ):
                stored = {key: specs[key] for expert in zip(*lists, strict=True) for key in expert}
                widest = max(stored.values(), key=lambda spec: spec.itemsize)
                return Stacked(stored, {name: widest.as_shape(*shape)})
        try:
            loaded = self.convert(_on_meta(stored))
        except Exception as error:  # Each conversion fails in its own way on shapes that it does not expect.
            raise RegraftError(
                f"{wording.listing(stored, 2)} in {label} do not add up to {name}: some are missing or misshapen."
            ) from error
        return Converted(stored, {name: Spec.of(tensor) for name, tensor in loaded.items()}, self)


def _only_stacks(converter: Any) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])


def _on_meta(specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    return {name: torch.empty(spec.shape, dtype=spec.torch_dtype, device="meta") for name, spec in specs.items()}
