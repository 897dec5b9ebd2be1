"""What most families share: RMS norms, RoPE, and in some a sliding window."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from regraft.formats.gguf.families.family import Family, Mixed, Shapes, Tables
from regraft.formats.gguf.families.modules import Routes
from regraft.formats.gguf.families.settings import (
    FREQUENCIES,
    FULL,
    LONGROPE_TABLES,
    SLIDING,
    Header,
    Rope,
    Size,
    period_of,
    periodic,
    rope_section,
)
from regraft.formats.jsonfiles import Json
from regraft.tensors.arrays import Singles

_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
}
_YARN_SETTINGS = ("beta_fast", "beta_slow", "truncate")


class Decoder(Family):
    header_keys = {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
    neutral_keys = dict.fromkeys(
        (
            *_ROPE_KEYS,
            "rope.scale_linear",
            # Converters write these for every family, and llama.cpp reads them only for those that say so here.
            *(f"rope.scaling.yarn_{key}" for key in (*_YARN_SETTINGS, "attn_factor", "ext_factor")),
            "attention.rope_pattern",
        )
    )
    rope_types: ClassVar[tuple[str, ...]] = ("linear", "yarn")
    """The scalings that llama.cpp has for it."""
    yarn_settings: ClassVar[tuple[str, ...]] = ()
    """Those that need not have their defaults."""
    rotates_part: ClassVar[bool] = False
    """Whether it follows `partial_rotary_factor`."""
    post_attention_norm: ClassVar[str] = "ffn_norm"

    rope: Rope

    @classmethod
    def completed(cls, stated: Json) -> Json:
        usual = {"rope_parameters": stated.get("rope_parameters") or cls.table("defaults").get("rope_parameters")}
        return super().completed(stated) | usual | {"rope": rope_section(stated | usual)}

    @property
    def rope_dimensions(self) -> int:
        return int(self.head_dim * self.rope.partial_rotary_factor) if self.rotates_part else self.head_dim

    @property
    def original_context(self) -> int:
        return self.rope.original_max_position_embeddings or self.max_position_embeddings

    @property
    def yarn_attention_factor(self) -> float | None:
        """What llama.cpp multiplies rotated queries and keys by; None if no header makes it follow this config."""
        return self.rope.yarn_gain()

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        rope = self.rope
        lengths = {len(rope.long_factor or ()), len(rope.short_factor or ())}
        if self.rope_dimensions % 2:
            yield f"It rotates {self.rope_dimensions} dimensions of each head, and llama.cpp only pairs."
        if rope.rope_type not in ("default", "dynamic", *self.rope_types):
            yield f"llama.cpp has no {rope.rope_type} RoPE for this family."
        elif rope.rope_type in ("linear", "yarn", "llama3") and rope.factor is None:
            yield f"Its {rope.rope_type} RoPE has no factor."
        elif rope.rope_type == "longrope" and lengths != {self.rope_dimensions // 2}:
            yield "Its long_factor and short_factor do not have one number for each pair of rotated dimensions."
        elif rope.rope_type == "yarn":
            settings = (key for key in _YARN_SETTINGS if key not in self.yarn_settings)
            unusual = [key for key in settings if getattr(rope, key) != getattr(Rope(), key)]
            if not math.isclose(rope.yarn_attention_factor, self.yarn_attention_factor or 0, rel_tol=1e-5):
                unusual.append("mscale" if rope.attention_factor is None else "attention_factor")
            yield from (f"Its YaRN sets {key} in a way that llama.cpp lacks for this family." for key in unusual)

    def header(self) -> Header:
        rope = self.rope
        header = super().header() | {"rope.freq_base": rope.rope_theta, "rope.dimension_count": self.rope_dimensions}
        if rope.rope_type in ("linear", "yarn"):
            header |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
        if rope.rope_type == "yarn":
            header["rope.scaling.original_context_length"] = self.original_context
        if rope.rope_type == "longrope":
            stretch = max(rope.factor or self.max_position_embeddings / self.original_context, 1)
            usual = math.sqrt(1 + math.log(stretch, self.original_context))
            header["rope.scaling.attn_factor"] = rope.attention_factor or usual
        return header

    def tables(self) -> dict[str, Singles]:
        if self.rope.rope_type == "longrope":
            return {name: np.array(getattr(self.rope, key), np.float32) for name, key in LONGROPE_TABLES.items()}
        if self.rope.rope_type == "llama3":
            return {FREQUENCIES: self.rope.llama3_table(self.rope_dimensions, self.max_position_embeddings)}
        return {}

    def layer(self, index: int) -> Routes:
        modules = {"attn_norm": "input_layernorm", self.post_attention_norm: "post_attention_layernorm"}
        return self.norms(**modules) | self.mixer(index) | self.feed_forward(index)

    def mixer(self, index: int) -> Routes:
        """The layer's attention, or what stands in for it."""
        return self.attention()

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        rope: Json = {"rope_theta": Rope().rope_theta}
        rope |= {name: header[key] for key, name in _ROPE_KEYS.items() if header.get(key)}
        factor = rope.pop("factor", header.get("rope.scale_linear"))  # Early files state it so.
        if (kind := rope.pop("rope_type", "linear")) != "none" and factor not in (None, 0, 1):
            rope |= {"rope_type": kind, "factor": factor}
        rope.setdefault("rope_type", "default")
        if rope["rope_type"] == "yarn" and "attention_factor" in rope:  # llama.cpp multiplies YaRN's own by it.
            rope["attention_factor"] *= Rope(factor=factor).yarn_gain()
        if (rotated := header.get("rope.dimension_count", settings["head_dim"])) != settings["head_dim"]:
            rope["partial_rotary_factor"] = rotated / settings["head_dim"]
        if FREQUENCIES in tables and "llama3" in cls.rope_types:
            rope |= _llama3_rope(rope["rope_theta"], tables[FREQUENCIES])
        if tables.keys() >= LONGROPE_TABLES.keys():
            rope |= {"rope_type": "longrope"} | {key: tables[name].tolist() for name, key in LONGROPE_TABLES.items()}
        return settings | {"rope_parameters": rope}

    def unfollowed(self, header: Header) -> list[str]:
        is_same = header.get("rope.dimension_count", self.rope_dimensions) == self.rope_dimensions
        return super().unfollowed(header) + ["rope.dimension_count"] * (not is_same)


class Windowed(Decoder, Mixed):
    """A family whose sliding window llama.cpp has."""

    header_keys = {"attention.sliding_window": "sliding_window"}
    window_period: ClassVar[int]
    """By default every layer slides, but for the last of each period."""
    always_slides: ClassVar[bool] = True
    """Whether llama.cpp has sliding layers even where a header states no window."""

    sliding_window: Size | None
    local_rope: Rope

    @classmethod
    def completed(cls, stated: Json) -> Json:
        stated = super().completed(stated)
        kinds = stated.get("layer_types") or periodic(stated["num_hidden_layers"], cls.usual_period(stated), SLIDING)
        return stated | {"layer_types": kinds, "local_rope": cls.local_rope_in(stated)}

    @classmethod
    def usual_period(cls, stated: Json) -> int:
        return cls.window_period

    @classmethod
    def local_rope_in(cls, stated: Json) -> Json:
        """The rotary settings of the sliding layers, which by default are those of the others."""
        rope: Json = stated["rope"]
        return rope

    @property
    def window(self) -> int:
        """Where no layer slides but llama.cpp wants some to, theirs holds any text."""
        return (SLIDING in self.layer_types and self.sliding_window) or self.max_position_embeddings

    @property
    def is_uniform(self) -> bool:
        """Whether sliding and global layers would compute alike, so that any pattern will do."""
        return self.window >= self.max_position_embeddings and self.local_rope == self.rope

    @property
    def needed_types(self) -> list[str]:
        if self.is_uniform and self.num_hidden_layers > 1:
            return []
        return [FULL, SLIDING] if self.always_slides else [FULL]

    @property
    def window_pattern(self) -> int | list[bool] | None:
        """A period, or whether each layer slides; None if llama.cpp cannot be told."""
        if self.is_uniform:
            return min(self.window_period, self.num_hidden_layers)
        return period_of(self.layer_types, SLIDING, self.window_period)

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        if self.window_pattern is None:
            yield "Its layer_types do not repeat with one period, which is all that llama.cpp can state."
        if self.local_rope != self.rope and self.local_rope.rope_type != "default":
            yield "Its sliding layers have scaled RoPE, which llama.cpp applies only to the others."

    def header(self) -> Header:
        pattern, window = self.window_pattern, None if self.window_pattern == 1 else self.window
        pattern = None if pattern in (1, self.window_period) else pattern
        return super().header() | {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        pattern = header.get("attention.sliding_window_pattern", cls.window_period)
        if not (cls.always_slides or header.get("attention.sliding_window")):
            pattern = 1
        if isinstance(pattern, list):
            return settings | {"layer_types": [SLIDING if slides else FULL for slides in pattern]}
        return settings | {"layer_types": periodic(settings["num_hidden_layers"], pattern, SLIDING)}


def _llama3_rope(theta: float, table: Singles) -> Json:
    """GGUF keeps only the table that Llama 3's settings give, so they are searched for among the usual ones."""
    for length in (8192, *(1 << power for power in range(4, 21))):
        rope: Json = {"rope_type": "llama3", "factor": round(float(table.max()), 4), "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": length}
        if np.allclose(Rope(rope_theta=theta, **rope).llama3_table(2 * len(table), length), table, rtol=1e-4):
            return rope
    return {}
