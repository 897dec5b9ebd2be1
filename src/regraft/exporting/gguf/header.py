"""Whether the header of a `--like` file states a model's own settings, in a family that regraft has no mapping for."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import affects_outputs, changed_fields
from regraft.checkpoint.gguf import GgufModel
from regraft.exporting.gguf.mapping import text_config
from regraft.formats.gguf import families
from regraft.formats.jsonfiles import Json
from regraft.workspace import Workspace

_NAMED_KEYS = (
    "attention.head_count",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "expert_used_count",
)
_SIZES = ("_length", "_count", "_size")


def unlike_header(work: Workspace, model: Checkpoint, base: Checkpoint | None, template: GgufModel) -> Iterator[str]:
    """Each setting of the model that the header would undo. Without the `base`, so is any that cannot be confirmed."""
    prefix = f"{template.architecture}."
    theirs = {
        key.removeprefix(prefix): value.item() if isinstance(value, np.generic) else value
        for key, value in template.fields.items()
        if key.startswith(prefix) and isinstance(value, int | float | np.generic)
    }
    config = families.with_usual_names(text_config(model))
    rope = families.rope_section(config)
    ours: Json = config | {key: config.get(families.KEYS[key]) for key in _NAMED_KEYS}
    ours["rope.freq_base"] = rope.get("rope_theta")
    if rope.get("rope_type") in ("linear", "yarn"):
        ours["rope.scaling.factor"] = rope.get("factor")
        theirs.setdefault("rope.scaling.factor", 1.0)
    named = {key: ours[key] for key in theirs if isinstance(ours.get(key), int | float)}
    for key, value in named.items():
        # Converters write 0 for a number that the family does not use.
        if not _is_close(value, theirs[key]) and (theirs[key] or isinstance(value, bool)):
            yield f"Its {key} is {theirs[key]:g}, and the config of {model.label} says {value:g}."

    if base is None:
        # A size shows in the tensors' shapes. Any other number must be somewhere in the config, under whichever name.
        others = {
            key: value for key, value in theirs.items() if value and key not in named and not key.endswith(_SIZES)
        }
        numbers = list(_numbers_in(work.classes.normalised(model))) if others else []
        if unseen := [key for key, value in others.items() if not any(_is_close(value, one) for one in numbers)]:
            yield (
                f"Nothing in the config of {model.label} confirms its {wording.listing(unseen)}. "
                "Name the model that it was made from with --base."
            )
    elif base.config != model.config:
        changes = changed_fields(work.classes.normalised(base), work.classes.normalised(model))
        if fields := [field for field, old, new in changes if affects_outputs(field, old, new)]:
            yield f"{model.label} changes {wording.listing(fields)} in its config, which that header would undo."


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5)


def _numbers_in(item: Json | list[Any]) -> Iterator[float]:
    for value in item.values() if isinstance(item, dict) else item:
        if isinstance(value, dict | list):
            yield from _numbers_in(value)
        elif isinstance(value, int | float):
            yield value
