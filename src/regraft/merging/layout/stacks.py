"""Layers and modules, as the tensors' names show them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_NUMBERED = re.compile(r"(?P<stack>(?:[^.]+\.)*?)(?P<index>[0-9]{1,6})\.(?P<rest>.+)")
_BEFORE_LAYERS = re.compile(r"emb(?!ed_out)|wte|wpe|shared|patch|conv|pre_|cls_token|feature_|project_in")
PROJECTOR = re.compile(r"(^|\.)(multi_modal_projector|mm_projector|connector|merger|deepstack_merger_list)\.")
VISION = re.compile(r"(^|\.)(vision_\w+|visual)\.")
AUDIO = re.compile(r"(^|\.)audio_\w+\.")
_HEAD = re.compile(r"(lm_head|proj_out)\.|final_logits_bias")


class InLayer(NamedTuple):
    stack: str
    """Everything before the layer's number."""
    layer: int
    rest: str

    def at(self, layer: int) -> str:
        return f"{self.stack}{layer}.{self.rest}"


def layers_of(names: Iterable[str]) -> dict[str, InLayer]:
    """The tensors that are in layers. A layer has sub-modules, unlike the numbered steps of a small head."""
    found = {
        name: InLayer(match["stack"], int(match["index"]), match["rest"])
        for name in names
        if (match := _NUMBERED.fullmatch(name))
    }
    stacks = {place.stack for place in found.values() if "." in place.rest}
    return {name: place for name, place in found.items() if place.stack in stacks}


def depths_of(names: Iterable[str]) -> dict[str, int]:
    """The number of layers in each stack."""
    depths: dict[str, int] = {}
    for place in layers_of(names).values():
        depths[place.stack] = max(depths.get(place.stack, 0), place.layer + 1)
    return depths


def comes_before_layers(name: str) -> bool:
    return bool(_BEFORE_LAYERS.search(name))


def module_of(name: str, modules: Sequence[str | None]) -> int | None:
    """Which of a recipe's modules holds a tensor. A module is a part of its name, or has one of mergekit's names."""
    if PROJECTOR.search(name):
        roles = ["multi_modal_projector"]
    elif VISION.search(name):
        roles = ["vision_tower", "vision_model"]
    else:
        roles = [] if AUDIO.search(name) else ["decoder"] * bool(_HEAD.match(name))
    parts = name.split(".")
    paths = [".".join(parts[start:stop]) for start in range(len(parts)) for stop in range(len(parts), start, -1)]
    is_text = not any(pattern.search(name) for pattern in (PROJECTOR, VISION, AUDIO))
    for candidate in (*roles, *paths, *["text_decoder", "language_model"] * is_text, "default", None):
        if candidate in modules:
            return modules.index(candidate)
    return None


def module_names(names: Iterable[str]) -> list[str]:
    """What a recipe could call the modules of this model."""
    names = list(names)
    found = ["text_decoder", "vision_tower", "multi_modal_projector"] if any(map(VISION.search, names)) else []
    return [
        *found,
        *(stack.rstrip(".").rpartition(".")[0] or stack.rstrip(".") for stack in depths_of(names)),
        "default",
    ]
