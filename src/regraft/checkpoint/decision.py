"""The folder of a decision model: an encoder with a head that answers typed questions, as laya and thx01 load it."""

import math
import sys
from dataclasses import replace
from pathlib import Path

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.questions import TYPES
from regraft.data.tables import as_number
from regraft.formats.jsonfiles import Json, dump_json

CONFIG = "rl_agent_config.json"
SIZES = {"2": 2, "3-5": 5, "6-10": 10, "11+": math.inf}
"""The buckets by the number of options, each with its largest."""
LOADER_BOUNDS = (0.5, 5.0)
"""The packages clamp each temperature to these. They are also the ends of thx01's grid."""
TOKEN_ROLES = ("cls", "sep", "mask")
"""The special tokens that each question is built with."""
_ENCODER, _ENCODER_CONFIG = "encoder.", f"encoder/{sidefiles.CONFIG}"
_TOKENIZER_CONFIG = f"tokenizer/{sidefiles.TOKENIZER_CONFIG}"


def is_decision_model(checkpoint: Checkpoint) -> bool:
    return CONFIG in checkpoint.files


def shipped_temperatures(config: Json) -> tuple[dict[str, float], dict[str, float]]:
    """The temperatures of the types and those of the buckets, as the packages apply them."""

    def applied(value: object) -> float:
        number = None if isinstance(value, bool) else as_number(value)
        if number is None or not math.isfinite(number):
            return 1.0
        return min(max(number, LOADER_BOUNDS[0]), LOADER_BOUNDS[1])

    types, buckets = config.get("temperature"), config.get("temperature_by_options")
    return (
        dict(zip(TYPES, map(applied, types), strict=False)) if isinstance(types, list) else {},
        {name: applied(value) for name, value in buckets.items()} if isinstance(buckets, dict) else {},
    )


def size_bucket(kind: str | None, options: int) -> str:
    size = next(name for name, largest in SIZES.items() if options <= largest)
    return f"{kind}:{size}" if kind else size


def answers_as_thx01(config: Json) -> bool:
    return not {"auto_head_budget", "tournament_above"}.isdisjoint(config)


def as_encoder(checkpoint: Checkpoint) -> Checkpoint:
    """A decision model as a transformers encoder that has further tensors. Any other model stays as it is."""
    if not is_decision_model(checkpoint):
        return checkpoint
    # The encoder is built bare, whichever head its config names.
    config = {key: value for key, value in checkpoint.json(_ENCODER_CONFIG).items() if key != "architectures"}
    tensors = {name.removeprefix(_ENCODER): value for name, value in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors).with_config(config)


def from_encoder(encoder: Checkpoint, original: Checkpoint) -> Checkpoint:
    """The inverse of `as_encoder(original)`, after the encoder's tensors, config or tokenizer have changed."""
    if not is_decision_model(original):
        return encoder
    files = {name: content for name, content in with_settled_tokenizer(encoder).items() if name != sidefiles.CONFIG}
    files |= sidefiles.select(original.files, (sidefiles.CONFIG,))
    if config := original.json(_ENCODER_CONFIG):
        files[_ENCODER_CONFIG] = dump_json(config | encoder.config)
    tensors = {name: encoder.tensors[name.removeprefix(_ENCODER)] for name in original.tensors}
    return replace(encoder, tensors=tensors, files=files)


def shard_size_for(checkpoint: Checkpoint, asked: int) -> int:
    """Neither laya nor thx01 reads shards."""
    return sys.maxsize if is_decision_model(checkpoint) else asked


def with_settled_tokenizer(checkpoint: Checkpoint) -> dict[str, Path | bytes]:
    """The side files, with the tokenizer's config in the form that both packages rewrite it to on loading."""
    stored = checkpoint.json(_TOKENIZER_CONFIG)
    settled = dict(stored)
    if stored and stored.get("tokenizer_class") in (None, "TokenizersBackend"):
        settled = {key: value for key, value in stored.items() if key not in ("backend", "is_local")}
        settled["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(extra := stored.get("extra_special_tokens"), list):
        settled["extra_special_tokens"] = {f"extra_{at}": token for at, token in enumerate(extra)}
    return {**checkpoint.files, **({_TOKENIZER_CONFIG: dump_json(settled)} if settled != stored else {})}
