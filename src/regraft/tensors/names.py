"""What tensor names spell out: components, the tree of modules, and stacks of layers."""

import re
import sys
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

_IN_COMPONENT = re.compile(r"(?P<file>[^:]+\.(?:safetensors|bin|pt|pth|ckpt)):(?P<name>.+)", re.DOTALL)
_NUMBERED = re.compile(r"(?P<stack>(?:[^.]+\.)*?)(?P<index>[0-9]{1,6})\.(?P<rest>.+)")
# What torch.compile, FSDP and activation checkpointing insert into a name.
WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def without_wrappers(name: str) -> str:
    return sys.intern(".".join(part for part in name.split(".") if part not in WRAPPERS))


def in_component(file: str, name: str) -> str:
    """The name that a checkpoint gives a tensor of one of its components: `2_Dense/model.safetensors:linear.weight`."""
    return f"{file}:{name}"


def split_component(name: str) -> tuple[str | None, str]:
    """A tensor's component, or None for the root weights, and its name inside."""
    match = ":" in name and _IN_COMPONENT.fullmatch(name)
    return (match["file"], match["name"]) if match else (None, name)


def is_in_component(name: str) -> bool:
    return split_component(name)[0] is not None


def owner_of(name: str) -> str:
    """The module that holds a parameter."""
    return name.rpartition(".")[0]


def ancestors(name: str) -> list[str]:
    """The modules around a parameter, outermost first."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def short_name(name: str) -> str:
    """What people call a kind of layer: `q_proj` for `model.layers.3.self_attn.q_proj.weight`."""
    parts = name.removesuffix(".weight").split(".")
    return next((part for part in reversed(parts) if not part.isdecimal()), "model")


def names_tied_to(name: str, ties: Mapping[str, str]) -> list[str]:
    """Every name of a parameter, its source first. `ties` has each alias's source."""
    source = ties.get(name, name)
    return [source, *(alias for alias, other in ties.items() if other == source)]


def absent_submodel(name: str, modules: Container[str]) -> str | None:
    """The whole sub-model around a parameter that is not among these modules, as opposed to a layer or part of one."""
    absent = next((module for module in ancestors(name) if module not in modules), name)
    return absent if name.count(".") > absent.count(".") + 1 and not is_inner(absent) else None


class InLayer(NamedTuple):
    stack: str
    """Everything before the layer's number."""
    layer: int
    rest: str
    """Empty for the layer's own module."""

    @property
    def module(self) -> str:
        return f"{self.stack}{self.layer}"

    def at(self, layer: int) -> str:
        return f"{self.stack}{layer}.{self.rest}"


def layer_of(name: str) -> InLayer | None:
    """The outermost numbered layer that a module or parameter is, or is in."""
    match = _NUMBERED.fullmatch(f"{name}..")
    return InLayer(match["stack"], int(match["index"]), match["rest"][:-2]) if match else None


def is_inner(name: str) -> bool:
    return layer_of(name) is not None


def layers_of(names: Iterable[str]) -> dict[str, InLayer]:
    """The root's tensors that are in layers. A layer has sub-modules, unlike the numbered steps of a small head."""
    places = {name: place for name in names if not is_in_component(name) and (place := layer_of(name)) and place.rest}
    stacks = {place.stack for place in places.values() if "." in place.rest}
    return {name: place for name, place in places.items() if place.stack in stacks}


def depths_of(names: Iterable[str]) -> dict[str, int]:
    """The number of layers in each stack."""
    depths: dict[str, int] = {}
    for place in layers_of(names).values():
        depths[place.stack] = max(depths.get(place.stack, 0), place.layer + 1)
    return depths
