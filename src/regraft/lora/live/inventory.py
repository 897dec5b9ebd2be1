"""Sorting a live PEFT model's tensors into the adapter's and the base's.

Keys are built from the modules' structure and never by replacing text, so a module or an adapter may have any name.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from regraft import wording
from regraft.adapters.adapter import unwrapped
from regraft.errors import RegraftError
from regraft.formats.sidecar import AdapterTarget, Schema, TensorSchema
from regraft.tensors.names import ancestors, layer_of, without_wrappers
from regraft.tensors.spec import Spec

_SAVED = "modules_to_save"


@dataclass
class Inventory:
    model: Any
    """The model inside the PEFT wrapper."""
    name: str
    config: Any
    adapter: dict[str, Tensor] = field(default_factory=dict)
    """Live tensors by their keys in PEFT's file, less the prefix."""
    base: dict[str, Tensor] = field(default_factory=dict)
    """Live tensors by the names that they would have without an adapter."""
    replaced: list[str] = field(default_factory=list)
    """The base's tensors that the adapter stands in for, or has taken over."""
    overwrites: list[str] = field(default_factory=list)
    """Those among them that no PEFT setting lists."""
    targets: list[AdapterTarget] = field(default_factory=list)
    _keys: dict[str, str] = field(default_factory=dict)

    def take_over(self, names: Collection[str]) -> None:
        """Count some of the base's own tensors as the adapter's."""
        for name in names:
            if name in self.base and name not in self.replaced:
                self.adapter[self._keys[name]] = self.base[name]
                self.replaced.append(name)
                self.overwrites.append(name)

    def other_trainables(self) -> list[str]:
        recorded = set(map(id, self.adapter.values()))
        names = {id(tensor): name for name, tensor in reversed(self.base.items())}
        return [
            names.get(id(tensor), name)
            for name, tensor in self.model.named_parameters()
            if tensor.requires_grad and id(tensor) not in recorded
        ]

    def schema(self) -> Schema:
        tensors = {
            key: TensorSchema(shape=tuple(tensor.shape), dtype=Spec.of(tensor).dtype, trainable=tensor.requires_grad)
            for key, tensor in self.adapter.items()
        }
        return Schema(layers=layer_count(self.base), targets=self.targets, tensors=tensors)


def take_inventory(wrapper: nn.Module, adapter_name: str | None) -> Inventory:
    model, configs = unwrap(wrapper)
    if not configs:
        raise RegraftError("The model has no adapter. Give it one with peft.get_peft_model.")
    name = adapter_name or _active_name(model, configs)
    if name not in configs:
        raise RegraftError(f"The model has no adapter called {name!r}; it has {wording.listing(configs)}.")
    if configs[name].peft_type != "LORA":
        raise RegraftError(f"The adapter is a {configs[name].peft_type.value}, and regraft records only LoRA.")
    inventory = Inventory(model, name, configs[name], targets=list(_targets(model, name)))
    containers = _containers(model)
    adapted = {target.name for target in inventory.targets}
    for key, tensor in _state(model).items():
        if container := next((module for module in ancestors(key) if module in containers), None):
            path, _, attribute = container.rpartition(".")
            owner, _, rest = key.removeprefix(f"{container}.").partition(".")
            if owner == name and containers[container]:
                inventory.adapter[_file_key(path, attribute, rest)] = tensor
                if attribute == _SAVED:
                    inventory.replaced.append(f"{path}.{rest}")
            continue
        plain = unwrapped(key.replace(".original_module.", "."))
        inventory.base[plain], inventory._keys[plain] = tensor, key
        is_own_bias = key.endswith(".base_layer.bias") and plain.removesuffix(".bias") in adapted
        is_any_bias = key.endswith("bias") and isinstance(tensor, nn.Parameter) and ".original_module." not in key
        if {"lora_only": is_own_bias, "all": is_any_bias}.get(inventory.config.bias):
            inventory.adapter[key] = tensor
            inventory.replaced.append(plain)
    if not inventory.adapter:
        raise RegraftError(f"The adapter {name!r} has no tensors in this model.")
    return inventory


def base_tensors(wrapper: nn.Module) -> tuple[Any, dict[str, Tensor]]:
    """A model, with or without adapters, and its own tensors."""
    model, configs = unwrap(wrapper)
    return (model, take_inventory(wrapper, next(iter(configs))).base) if configs else (model, _state(model))


def unwrap(model: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(model, nn.Module):
        raise RegraftError(f"A live model is needed here, not a {type(model).__name__}.")
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in model._modules:
        model = model._modules.get("_orig_mod") or model.module
    configs = getattr(model, "peft_config", None) or {}
    return model.get_base_model() if configs and hasattr(model, "get_base_model") else model, configs


def layer_count(names: Collection[str]) -> int:
    """The numbered blocks at the top of the model, in its encoder and decoder together."""
    return len({place.module for place in map(layer_of, names) if place and place.rest})


def is_quantized(weight: Tensor) -> bool:
    return hasattr(weight, "quant_state") or not Spec.of(weight).is_float


def _state(model: nn.Module) -> dict[str, Tensor]:
    state = {
        without_wrappers(key): value
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }
    if absent := [key for key, tensor in state.items() if tensor.is_meta]:
        raise RegraftError(f"The model's values are not all in memory: {wording.listing(absent, 2)} is offloaded.")
    return state


def _active_name(model: nn.Module, configs: dict[str, Any]) -> str:
    layer = next((module for module in model.modules() if isinstance(module, LoraLayer)), None)
    active = list(layer.active_adapters) if layer and len(configs) > 1 else list(configs)
    if len(active) != 1:
        raise RegraftError(f"Name one of the model's adapters with adapter_name: {wording.listing(configs)}.")
    return str(active[0])


def _containers(model: nn.Module) -> dict[str, bool]:
    """The places where PEFT keeps tensors by adapter name, and whether those belong in the adapter's file."""
    containers: dict[str, bool] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        path = without_wrappers(name)
        if isinstance(module, LoraLayer):
            containers |= {f"{path}.{child}": True for child in module._modules if child != "base_layer"}
        elif isinstance(module, ModulesToSaveWrapper):
            containers[f"{path}.{_SAVED}"] = True
        elif isinstance(module, TrainableTokensLayer):
            containers[f"{path}.trainable_tokens_delta"] = not module.tied_adapter
            containers[f"{path}.trainable_tokens_original"] = False
    return containers


def _file_key(path: str, attribute: str, rest: str) -> str:
    if attribute == _SAVED:
        return f"{path}.{rest}"
    return f"{path}.{attribute}" if not rest or attribute == "lora_magnitude_vector" else f"{path}.{attribute}.{rest}"


def _targets(model: nn.Module, adapter: str) -> Iterator[AdapterTarget]:
    for name, module in model.named_modules():
        if not isinstance(module, LoraLayer):
            continue
        if module.merged:
            raise RegraftError("An adapter is merged into the model's weights. Call unmerge_adapter() first.")
        if adapter in module.r:
            parameter = getattr(module, "parameter_name", None)
            layer = module.get_base_layer()
            usual = "in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else "weight"
            weight = getattr(layer, parameter or usual)
            quantized = is_quantized(weight)
            dropout = dict(module.lora_dropout.items()).get(adapter)
            yield AdapterTarget(
                name=".".join(filter(None, [unwrapped(without_wrappers(name)), parameter])),
                rank=module.r[adapter],
                scale=float(module.scaling[adapter]),
                dropout=dropout.p if isinstance(dropout, torch.nn.Dropout) else 0.0,
                base_shape=(module.out_features, module.in_features) if quantized else tuple(weight.shape),
                base_dtype=type(weight).__name__ if quantized else Spec.of(weight).dtype,
            )
