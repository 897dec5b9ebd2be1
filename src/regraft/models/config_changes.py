"""The differences between two configs that change what a model computes."""

import re
from collections.abc import Iterator
from typing import Any

from regraft.checkpoint.config import affects_outputs, changed_fields, section_for
from regraft.formats.jsonfiles import Json

# Training scripts set these on a live model's config. They steer training, generation or what a call returns.
_SET_FOR_TRAINING = re.compile(
    r"(^|\.)(_|output_(attentions|hidden|router)|return_dict|quantization|pretraining_tp|ctc_|forced_|max_length"
    r"|(begin_)?suppress_tokens|apply_spec_augment|mask_(time|feature)_)|_loss_"
)


def inference_changes(old: Json, new: Json) -> Iterator[tuple[str, Any, Any]]:
    """Each such field with its two values, from configs as `Classes.normalised` gives them."""
    # A text model may be found inside a multimodal wrapper, on either side.
    old, new = section_like(old, new), section_like(new, old)
    for name, before, after in changed_fields(_shared(old, new), _shared(new, old)):
        if affects_inference(name, before, after):
            yield name, before, after


def affects_inference(field: str, old: object, new: object) -> bool:
    return affects_outputs(field, old, new) and not _SET_FOR_TRAINING.search(field)


def section_like(config: Json, other: Json) -> Json:
    key = section_for(config, other.get("model_type"))
    section: Json = config[key] if key else config
    return section


def _shared(config: Json, other: Json) -> Json:
    """The fields that both have. A class fills in all that it reads, so the others are remarks or newer defaults."""
    return {
        key: _shared(value, other[key]) if isinstance(value, dict) and isinstance(other[key], dict) else value
        for key, value in config.items()
        if key in other
    }
