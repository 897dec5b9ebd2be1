"""Layers and modules, as the tensors' names show them."""

import re
from collections.abc import Iterable, Sequence

from regraft.models.roles import AUDIO, PROJECTOR, VISION
from regraft.tensors.names import depths_of

_HEAD = re.compile(r"(lm_head|proj_out)\.|final_logits_bias")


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
