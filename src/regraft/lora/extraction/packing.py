"""An adapter in the form that stock PEFT loads, strictly and with the intended effect."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from regraft.adapters.adapter import PREFIX
from regraft.delta.pairing import Pairing
from regraft.formats.jsonfiles import Json
from regraft.formats.peft_config import NO_TARGETS, PEFT_VERSION, TASK_HEADS, has_suffix, rank_pattern
from regraft.lora.lowrank import LowRank
from regraft.models.architecture import Architecture
from regraft.models.classes import task_type
from regraft.models.modules import Layer
from regraft.tensors.names import ancestors, owner_of
from regraft.tensors.value import Value


def can_factor(architecture: Architecture, name: str) -> bool:
    """Whether a LoRA on this parameter takes effect in stock PEFT."""
    module = architecture.modules[owner_of(name)]
    if not module.called or any(has_suffix(above, _task_heads(architecture)) for above in ancestors(name)):
        return False
    if module.layer in (None, Layer.LINEAR):
        return True
    return module.standard and not module.grouped and module.layer is not Layer.ATTENTION


def is_portable(architecture: Architecture, name: str) -> bool:
    """Whether this is a plain linear layer's weight, the one thing that every runtime can adapt."""
    module = architecture.modules[owner_of(name)]
    return module.layer in (Layer.LINEAR, Layer.CONV1D) and module.standard and can_factor(architecture, name)


class Packer:
    """Gives each tensor the key under which PEFT loads it, and writes the config that makes PEFT expect it."""

    def __init__(
        self, pairing: Pairing, factors: Mapping[str, LowRank], whole: Iterable[str], *, portable: bool = False
    ) -> None:
        self.pairing, self.architecture = pairing, pairing.tuned.architecture
        self.task = task_type(self.architecture)
        if portable:
            highest = max((change.rank for change in factors.values()), default=0)
            factors = {name: replace(change, least_rank=highest) for name, change in factors.items()}
            # With such a task PEFT would insist on the head.
            self.task = None if self.task in TASK_HEADS else self.task
        self.factors, self.whole = factors, list(whole)
        self.parameters = [name for name in self.architecture.shapes if name in factors and not self._on_module(name)]
        self.modules = [
            owner_of(name) for name in self.architecture.shapes if name in factors and self._on_module(name)
        ]
        self._wrappers = Counter([*self.modules, *map(owner_of, self.parameters)])

    @cached_property
    def saved_modules(self) -> list[str]:
        """Modules that PEFT copies and replaces whole. It wants all of such a module's tensors, changed or not."""
        architecture, base, tuned = self.architecture, self.pairing.base, self.pairing.tuned
        heads = [name for name in architecture.modules if has_suffix(name, TASK_HEADS.get(self.task or "", ()))]
        wanted = [name for name in self.whole if not self._is_listed_bias(name)]
        # Overwriting a parameter would also reach one that is tied to it in the base alone.
        wanted += [other for name in self.whole if name in base.tensors for other in base.tied_to(name)
                   if other not in tuned.tied_to(name) and not self._can_save(owner_of(name))]  # fmt: skip
        own = [owner_of(name) for name in wanted if self._can_save(owner_of(name))]
        under_head = tuple(f"{head}." for head in heads)
        return list(dict.fromkeys([*heads, *(module for module in own if not module.startswith(under_head))]))

    @cached_property
    def companions(self) -> list[str]:
        """Tensors that are stored only because their module is."""
        whole = set(self.whole)
        return [name for name in self.architecture.shapes if self._is_saved(name) and name not in whole]

    @cached_property
    def overwrites(self) -> list[str]:
        """Tensors that no PEFT setting can list without taking in their neighbours. PEFT loads them over the base's."""
        return [name for name in self.whole if not self._is_saved(name) and not self._is_listed_bias(name)]

    def tensors(self) -> dict[str, Value]:
        base, tuned = self.pairing.base.tensors, self.pairing.tuned.tensors
        tensors: dict[str, Value] = {}
        for name in self.architecture.shapes:
            if name in self.factors:
                tensors |= self._factor_tensors(name)
        for name in self.whole:
            owner, _, parameter = name.rpartition(".")
            tensors[".".join(filter(None, [owner, *["base_layer"] * self._wrappers[owner], parameter]))] = tuned[name]
        tensors |= {name: base.get(name) or tuned[name] for name in self.companions}
        return {PREFIX + key: value for key, value in tensors.items()}

    def config(self) -> Json:
        architecture = self.architecture
        ranks = {owner_of(name) if self._on_module(name) else name: own.rank for name, own in self.factors.items()}
        usual = Counter(ranks.values()).most_common(1)[0][0] if ranks else 1
        pattern = rank_pattern(ranks, usual)
        biases = [name for name in self.whole if self._is_listed_bias(name) and not self._is_saved(name)]
        layers = {architecture.modules[module].layer for module in self.modules} - {Layer.EMBEDDING}
        location = self.pairing.base.checkpoint.sources[0].location
        is_plain = len(self.pairing.base.checkpoint.sources) == 1
        config: Json = {
            "peft_type": "LORA",
            "peft_version": PEFT_VERSION,
            "task_type": self.task,
            "base_model_name_or_path": (location.hub_id or str(location.folder.resolve())) if is_plain else None,
            "revision": location.revision if is_plain and location.hub_id and "@" in location.label else None,
            "inference_mode": True,
            "r": usual,
            "lora_alpha": usual,
            "lora_dropout": 0.0,
            "rank_pattern": pattern,
            "alpha_pattern": pattern,
            "target_modules": self._targets(),
            "target_parameters": self.parameters or None,
            "modules_to_save": self.saved_modules or None,
            "bias": "none" if not biases else "lora_only" if all(map(self._is_wrapped, biases)) else "all",
            "fan_in_fan_out": layers == {Layer.CONV1D} and not self.parameters,
        }
        if self.task is None and architecture.model is not None and not architecture.model.is_custom_code():
            config["auto_mapping"] = {
                "base_model_class": architecture.class_name,
                "parent_library": type(architecture.model).__module__,
            }
        return config

    def _on_module(self, name: str) -> bool:
        """Whether PEFT can wrap the layer. Otherwise it adapts the parameter, which works under any forward pass."""
        module = self.architecture.modules[owner_of(name)]
        return module.layer is not None and module.standard

    def _is_wrapped(self, name: str) -> bool:
        return owner_of(name) in self._wrappers

    def _is_saved(self, name: str) -> bool:
        return not set(self.saved_modules).isdisjoint(ancestors(name))

    def _is_listed_bias(self, name: str) -> bool:
        """Whether the `bias` setting covers it. A new layer's bias has nothing in the base to replace."""
        old, new = self.pairing.base.tensors.get(name), self.pairing.tuned.tensors[name]
        return name.endswith(".bias") and old is not None and old.spec.shape == new.spec.shape

    def _can_save(self, module: str) -> bool:
        """modules_to_save takes in all that is under a name, and every other module whose name ends with it."""
        architecture = self.architecture
        return (
            bool(module)
            and not architecture.modules[module].container
            and module not in self._wrappers
            and all(owner_of(name) == module for name in architecture.tensors_under(module))
            and sum(has_suffix(other, [module]) for other in architecture.modules) == 1
        )

    def _factor_tensors(self, name: str) -> dict[str, Value]:
        owner, change = owner_of(name), self.factors[name]
        if not self._on_module(name):
            later = self.parameters[self.parameters.index(name) + 1 :]
            path = owner + ".base_layer" * sum(owner_of(other) == owner for other in later)
            return dict(zip((f"{path}.lora_A.weight", f"{path}.lora_B.weight"), change.packed(), strict=True))
        layer = self.architecture.modules[owner].layer
        a, b = change.packed()
        if layer is Layer.EMBEDDING:
            return {f"{owner}.lora_embedding_A": a, f"{owner}.lora_embedding_B": b}
        return {f"{owner}.lora_A.weight": a, f"{owner}.lora_B.weight": b}

    def _targets(self) -> list[str] | str:
        if not self.modules:
            return [] if self.parameters else NO_TARGETS
        everything, wanted = self.architecture.modules, set(self.modules)
        short = sorted({module.rpartition(".")[2] for module in self.modules})
        # PEFT takes some short names for those of experts, and would target every expert as well.
        has_experts = any(len(shape) == 3 and everything[owner_of(name)].holds_experts
                          for name, shape in self.architecture.shapes.items())  # fmt: skip
        for names in [self.modules] if has_experts else [short, self.modules]:
            suffixes = tuple(f".{name}" for name in names)
            if {module for module in everything if f".{module}".endswith(suffixes)} == wanted:
                return names
        return "|".join(map(re.escape, self.modules))


def _task_heads(architecture: Architecture) -> Sequence[str]:
    return TASK_HEADS.get(task_type(architecture) or "", ())
