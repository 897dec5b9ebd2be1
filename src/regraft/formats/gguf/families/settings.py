"""What the families' settings are made of: sizes, and RoPE as configs and headers state it."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from regraft.formats.jsonfiles import Json
from regraft.results import Record
from regraft.tensors.arrays import Singles

Size = Annotated[int, Field(gt=0, lt=1 << 31)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Header = dict[str, Any]
"""A GGUF's keys under its architecture's name, without that name. Arrays are lists."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
FREQUENCIES = "rope_freqs.weight"
LONGROPE_TABLES = {"rope_factors_long.weight": "long_factor", "rope_factors_short.weight": "short_factor"}
ROPE_TABLES = (FREQUENCIES, *LONGROPE_TABLES)
"""The tensors in which GGUF holds what each rotary frequency is divided by."""
_ROPE_TYPE_SYNONYMS = {"su": "longrope", "mrope": "default"}


def sizes(vocab: int, width: int, inner: int, layers: int, heads: int, kv_heads: int | None, context: int) -> Json:
    return {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }


def periodic(depth: int, period: int, others: str) -> list[str]:
    """Layer types in which each period ends with full attention."""
    return [others if (layer + 1) % period else FULL for layer in range(depth)]


def period_of(layer_types: list[str], others: str, usual: int) -> int | None:
    periods = (usual, *range(1, len(layer_types) + 2))
    return next((period for period in periods if periodic(len(layer_types), period, others) == layer_types), None)


def each_layer(value: Any, depth: int) -> list[Any]:
    """A header gives some settings either once or for each layer."""
    return value[:depth] if isinstance(value, list) else [value] * depth


class Rope(Record):
    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    long_factor: list[float] | None = None
    short_factor: list[float] | None = None
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    llama_4_scaling_beta: float = 0.0
    mrope_section: list[Count] | None = None

    def yarn_gain(self, mscale: float = 1.0) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor or 1, 1))

    @property
    def yarn_attention_factor(self) -> float:
        """What transformers multiplies rotated queries and keys by."""
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain()

    def llama3_table(self, dimensions: int, context: int) -> Singles:
        wavelengths = 2 * math.pi * self.rope_theta ** (np.arange(0, dimensions, 2) / dimensions)
        turns = (self.original_max_position_embeddings or context) / wavelengths
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        table: Singles = (1 / (kept + (1 - kept) / (self.factor or 1))).astype(np.float32)
        return table


def rope_section(config: Json, layer_type: str = FULL) -> Json:
    """The rotary settings of one kind of layer, wherever this version of transformers put them."""
    newer, older = (
        part if isinstance(part := config.get(key), dict) else {} for key in ("rope_parameters", "rope_scaling")
    )
    if layer_type != FULL:
        stated = {"rope_theta": config.get("rope_local_base_freq")} | (newer.get(layer_type) or {})
    else:
        own = (newer[FULL] or {}) | older if FULL in newer else older or newer
        stated = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")} | own
        if length := config.get("original_max_position_embeddings"):
            stated["original_max_position_embeddings"] = length
    kind = stated.get("rope_type") or stated.get("type")
    stated["rope_type"] = _ROPE_TYPE_SYNONYMS.get(str(kind), kind)
    return {key: value for key, value in stated.items() if value is not None}


def window_of(config: Json) -> int | None:
    """How far back a model's sliding layers look, if it has any."""
    window, depth, kinds = (config.get(key) for key in ("sliding_window", "num_hidden_layers", "layer_types"))
    if type(window) is not int or window < 1 or config.get("use_sliding_window") is False:
        return None
    if isinstance(kinds, list):
        return window if SLIDING in kinds else None
    # In Qwen's dense models, this many layers come before the first that slides.
    first = config.get("max_window_layers") if config.get("model_type") in ("qwen2", "qwen3") else None
    return None if type(first) is int and type(depth) is int and first >= depth else window
