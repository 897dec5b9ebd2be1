"""Reading and editing a model's config as plain JSON, which needs no transformers."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from regraft import wording
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.formats.local_paths import public_config

TIE_FLAG = "tie_word_embeddings"
_INERT_FIELD = re.compile(
    r"(_token_id|label|label2id|labels|vocab_size|architectures|use_cache|problem_type|finetuning_task|output_past"
    r"|initializer_range|gradient_checkpointing|tie_word_embeddings|dropout|drop|dropout_prob|dropout_rate)$"
    r"|^(transformers\.js_config|task_specific_params|unsloth_)"
)
_DEPTH = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|\w+coder_layers|(\w+_)?depths?")
_LAYER_COUNT = re.compile(r"(num|n)_((hidden|encoder|decoder)_)?(layers?|blocks)|(en|de)coder_layers|depth")
_ANY_DEPTH = 1024  # Layers may share their weights, so a shallow model is not held to its number of tensors.
# How and when a file was saved, rather than what the model is.
_BOOKKEEPING = {"transformers_version", "_name_or_path", "_from_model_config", "_commit_hash", "dtype", "torch_dtype"}


def affects_outputs(field: str, old: object, new: object) -> bool:
    """Whether a change to a config field may change what a model computes at inference, given its tensors."""
    # Many BERT-like configs state this default, which their classes no longer fill in.
    if field.endswith("position_embedding_type") and all(value in (None, "absolute") for value in (old, new)):
        return False
    return not _INERT_FIELD.search(field) and _without_infinity(_plain(old)) != _without_infinity(_plain(new))


def changed_fields(old: Json, new: Json, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each field that differs, by its dotted path, with its two values. None stands for an absent one.

    They are compared as an output would hold them, so a local path is the same as its short name.
    """
    return _changed_fields(public_config(old), public_config(new), path)


def _changed_fields(old: Json, new: Json, path: str) -> Iterator[tuple[str, Any, Any]]:
    for key in sorted((old.keys() | new.keys()) - _BOOKKEEPING, key=str):
        before, after = old.get(key), new.get(key)
        if (
            isinstance(before, dict)
            and isinstance(after, dict)
            and key not in ("id2label", "label2id")
            and "__float__" not in before | after
        ):
            yield from _changed_fields(before, after, f"{path}{key}.")
        elif _plain(before) != _plain(after):
            yield f"{path}{key}", _plain(before), _plain(after)


def require_plausible_depth(config: Json, tensors: int, label: str) -> None:
    """Building a class takes time and memory for each layer that its config states, whatever the weights hold."""
    for field, value in config.items():
        if isinstance(value, dict):
            require_plausible_depth(value, tensors, label)
        elif _DEPTH.fullmatch(str(field)):
            for depth in value if isinstance(value, list) else [value]:
                if isinstance(depth, int) and depth > max(tensors, _ANY_DEPTH):
                    raise RegraftError(
                        f"The config of {label} has {field} {depth:,}, and its weights have only "
                        f"{wording.count(tensors, 'tensor')}. Correct the config."
                    )


def is_layer_count(field: str) -> bool:
    """Whether a field gives the number of layers in a main stack, and not that of one kind of layer."""
    return bool(_LAYER_COUNT.fullmatch(field))


def stated_depths(config: Json) -> set[int]:
    """Return the numbers of layers that a config gives its stacks, in any section."""
    depths = {value for field, value in config.items() if type(value) is int and is_layer_count(str(field))}
    return depths.union(*(stated_depths(value) for value in config.values() if isinstance(value, dict)))


def section_for(content: Json, model_type: object) -> str | None:
    """The section of a composite config that describes a sub-model of this type, if the whole is of another."""
    if content.get("model_type") == model_type:
        return None
    return next((key for key, part in content.items() if isinstance(part, dict) and _is_a(part, model_type)), None)


def with_field(content: Json, field: str, value: object) -> Json:
    """The config with a field set wherever the text model would look for it."""
    if (key := text_section_key(content)) is None:
        return content | {field: value}
    return content | {key: content[key] | {field: value}} | ({field: value} if field in content else {})


def with_dtype(content: Json, dtype: str) -> Json:
    """The config with every dtype that it states replaced."""
    return {
        key: with_dtype(value, dtype)
        if isinstance(value, dict)
        else dtype
        if key in ("dtype", "torch_dtype") and value is not None
        else value
        for key, value in content.items()
    }


def unnamed_labels(count: int) -> list[str]:
    return [f"LABEL_{place}" for place in range(count)]


def with_labels(content: Json, labels: list[str]) -> Json:
    kept = {key: value for key, value in content.items() if key not in ("num_labels", "_num_labels")}
    return kept | {
        "id2label": {str(place): label for place, label in enumerate(labels)},
        "label2id": {label: place for place, label in enumerate(labels)},
    }


def _is_a(section: Json, model_type: object) -> bool:
    return model_type is not None and section.get("model_type") == model_type


def _plain(value: Any) -> Any:
    """One form for the ways in which a value is saved. JSON has no infinity, so it may be written as an object."""
    if isinstance(value, dict) and value.keys() == {"__float__"}:
        return str(value["__float__"])
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _without_infinity(plain: Any) -> Any:
    """An infinite limit is no limit, and strict JSON has null for it."""
    if isinstance(plain, list):
        return list(map(_without_infinity, plain))
    return None if plain in ("Infinity", "-Infinity") else plain


_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder")


def text_section_key(config: Json) -> str | None:
    """The section of a composite config that describes the text model."""
    keys = [key for key in _TEXT_SECTIONS if isinstance(config.get(key), dict)]
    # A section may leave out what has its default, but `decoder` is also the name of parts that read no text.
    return next(
        (key for key in keys if "vocab_size" in config[key]), next((key for key in keys if key != "decoder"), None)
    )


def text_section(config: Json) -> Json:
    key = text_section_key(config)
    section: Json = config[key] if key else config
    return section


def text_field(config: Json, field: str) -> Any:
    """A field as the text model has it: from its own section, or else from the top."""
    return text_section(config).get(field, config.get(field))


def vocab_size(config: Json) -> int | None:
    size = text_field(config, "vocab_size")
    return size if type(size) is int else None


def with_vocab_size(config: Json, rows: int) -> Json:
    """The config with every field that stated the old number of rows stating the new one."""
    old = vocab_size(config)

    def changed(section: Json) -> Json:
        return {
            key: changed(value) if isinstance(value, dict) else rows if is_vocab_size(key) and value == old else value
            for key, value in section.items()
        }

    return config if old is None else changed(config)


def is_vocab_size(field: str) -> bool:
    return "vocab_size" in field and not re.match("type_|audio_|image_|vision_", field)
