"""Gemma 2, 3 and 4: four norms a layer, and sliding layers between the global ones."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from regraft.formats.gguf.families.decoder import Windowed
from regraft.formats.gguf.families.family import NarrowExperts, Shapes, Tables
from regraft.formats.gguf.families.modules import Routes, fused_experts, linear, mlp, options, whole
from regraft.formats.gguf.families.settings import (
    FREQUENCIES,
    FULL,
    SLIDING,
    Count,
    Header,
    PositiveFloat,
    Size,
    each_layer,
    rope_section,
    sizes,
)
from regraft.formats.gguf.routes import Function
from regraft.formats.jsonfiles import Json
from regraft.tensors.arrays import Singles

_UNROTATED = 1e30
_USUAL_CAP = 30.0
"""llama.cpp caps Gemma 4's logits at this unless the header says otherwise, where transformers would not cap them."""


class _Gemma(Windowed):
    defaults = {"head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096}
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    header_keys = {"final_logit_softcapping": "final_logit_softcapping"}
    post_attention_norm = "post_attention_norm"

    final_logit_softcapping: PositiveFloat | None = None

    def layer(self, index: int) -> Routes:
        around = self.norms(ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm")
        return super().layer(index) | around


class _ScaledQueries(_Gemma):
    """GGUF cannot state `query_pre_attn_scalar`, so the queries make up for any that llama.cpp does not take."""

    defaults = {"query_pre_attn_scalar": 256}
    fixed = {"use_bidirectional_attention": False}
    norm_function = Function.PLUS_ONE
    wide_depth: ClassVar[int]
    """llama.cpp takes the head size for the scalar, but at this depth width / heads."""

    query_pre_attn_scalar: PositiveFloat

    @classmethod
    def assumed_scalar(cls, settings: Json) -> int:
        is_wide = settings["num_hidden_layers"] == cls.wide_depth
        return int(settings["hidden_size"] // settings["num_attention_heads"] if is_wide else settings["head_dim"])

    @property
    def query_factor(self) -> float:
        return math.sqrt(self.assumed_scalar(self.stated) / self.query_pre_attn_scalar)

    def notes(self) -> Iterator[str]:
        if self.query_factor != 1:
            yield f"GGUF cannot state query_pre_attn_scalar, so the queries were multiplied by {self.query_factor:.4g}."

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        return settings | {"query_pre_attn_scalar": cls.assumed_scalar(settings)}


class _LocalRope(_Gemma):
    """The sliding layers have a RoPE of their own."""

    defaults = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
    window_period = 6

    @classmethod
    def local_rope_in(cls, stated: Json) -> Json:
        return rope_section(stated, SLIDING)

    def header(self) -> Header:
        return super().header() | {"rope.freq_base_swa": self.local_rope.rope_theta}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        local = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 1e4)}
        return settings | {"rope_parameters": {FULL: settings["rope_parameters"], SLIDING: local}}


class Gemma2(_ScaledQueries):
    architecture, model_types, class_name = "gemma2", ["gemma2"], "Gemma2ForCausalLM"
    defaults = sizes(256000, 2304, 9216, 26, 8, 4, 8192)
    defaults |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    header_keys = {"attn_logit_softcapping": "attn_logit_softcapping"}
    window_period, wide_depth, has_one_table = 2, 46, True

    attn_logit_softcapping: PositiveFloat | None

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            if getattr(self, key) is None:
                yield f"It has no {key}, which llama.cpp always applies."

    def mixer(self, index: int) -> Routes:
        return self.attention(factor=self.query_factor)


class Gemma3(_ScaledQueries, _LocalRope):
    architecture, model_types, class_name = "gemma3", ["gemma3_text", "gemma3"], "Gemma3ForCausalLM"
    defaults = sizes(262208, 2304, 9216, 26, 8, 4, 131072)
    fixed = {"attn_logit_softcapping": None}
    wide_depth, always_slides = 62, False

    @classmethod
    def usual_period(cls, stated: Json) -> int:
        return int(stated.get("sliding_window_pattern") or cls.window_period)

    def mixer(self, index: int) -> Routes:
        routes = self.attention() | self.head_norms()
        (norm,) = options(routes["attn_q_norm.weight"])
        return routes | {"attn_q_norm.weight": replace(norm, factor=self.query_factor)}


class Gemma4(_LocalRope):
    """Global layers have wider heads, the last layers reuse keys and values, and each layer may have an embedding."""

    architecture, model_types, class_name = "gemma4", ["gemma4_text", "gemma4"], "Gemma4ForCausalLM"
    defaults = sizes(262144, 2304, 9216, 30, 8, 4, 131072) | {
        "sliding_window": 512,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }
    header_keys = {
        "attention.key_length": "global_head_dim",
        "attention.value_length": "global_head_dim",
        "attention.key_length_swa": "head_dim",
        "attention.value_length_swa": "head_dim",
        "rope.dimension_count_swa": "head_dim",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    }
    rope_types = ("proportional",)
    unadaptable = ["per_layer_token_embd", "per_layer_model_proj"]

    global_head_dim: Size = 512
    num_global_key_value_heads: Size
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Size = 262144
    use_bidirectional_attention: str | None = None
    has_two_sizes: bool
    """Whether the global layers are all alike, and so are the sliding ones."""

    @classmethod
    def claims(cls, config: Json) -> bool:
        return super().claims(config) and issubclass(cls, NarrowExperts) == bool(config.get("enable_moe_block"))

    @classmethod
    def completed(cls, stated: Json) -> Json:
        """Published configs state the sizes of the global layers once, and transformers saves them for each layer."""
        stated = super().completed(stated)
        kinds, heads = [*stated["layer_types"][:-1], FULL], stated["num_key_value_heads"]
        stated |= {
            "layer_types": kinds,
            "hidden_size_per_layer_input": stated.get("hidden_size_per_layer_input", 256) or 0,
        }
        if "per_layer_config" not in stated:
            own = stated.get("attention_k_eq_v") and stated.get("num_global_key_value_heads")
            return stated | {"num_global_key_value_heads": own or heads, "has_two_sizes": True}
        changes = {int(layer): one for layer, one in (stated["per_layer_config"] or {}).items()}
        last = changes.get(len(kinds) - 1, {})
        return stated | {
            "global_head_dim": last.get("head_dim", stated["head_dim"]),
            "num_global_key_value_heads": last.get("num_key_value_heads", heads),
            "has_two_sizes": last.keys() <= {"head_dim", "num_key_value_heads"}
            and all(changes.get(layer, {}) == (last if kind == FULL else {}) for layer, kind in enumerate(kinds)),
        }

    @property
    def rope_dimensions(self) -> int:
        return self.global_head_dim

    @property
    def needed_types(self) -> list[str]:
        return [FULL, SLIDING]

    @property
    def window_pattern(self) -> list[bool]:
        return [kind == SLIDING for kind in self.layer_types]

    @property
    def first_shared(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def row_counts(self) -> dict[str, int]:
        return super().row_counts() | {f"global heads of size {self.global_head_dim:,}": self.global_head_dim}

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        if not self.has_two_sizes:
            yield "Its per_layer_config has more than one size of head for the global layers, or changes the others."
        if self.use_bidirectional_attention == "all":
            yield "Its use_bidirectional_attention is 'all', and llama.cpp's gemma4 is causal."
        if self.num_kv_shared_layers and self.layer_types[: self.first_shared][-2:] != [SLIDING, FULL]:
            yield "llama.cpp shares keys and values only from a sliding and then a global layer, just before the rest."
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            yield "Its vocab_size_per_layer_input is not its vocab_size, which is what llama.cpp always takes."

    def header(self) -> Header:
        widths = list(map(self._mlp_width, range(self.num_hidden_layers)))
        heads = [self._attending(index).num_key_value_heads for index in range(self.num_hidden_layers)]
        return super().header() | {
            "final_logit_softcapping": self.final_logit_softcapping or 0.0,
            "feed_forward_length": widths if len(set(widths)) > 1 else widths[0],
            "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
        }

    def tables(self) -> dict[str, Singles]:
        """llama.cpp leaves a pair of dimensions unrotated only if its frequency is divided down to nothing."""
        is_partial = self.rope.rope_type == "proportional"
        pairs = int((self.rope.partial_rotary_factor if is_partial else 1) * self.global_head_dim // 2)
        table = np.full(self.global_head_dim // 2, _UNROTATED, np.float32)
        table[:pairs] = (is_partial and self.rope.factor) or 1
        return {FREQUENCIES: table}

    def is_optional(self, name: str) -> bool:
        """Published models store keys and values even for the layers that take another's."""
        _, layer, module, *_ = *name.split("."), ""
        is_unused = module in ("attn_k", "attn_v", "attn_k_norm") and int(layer) >= self.first_shared
        return is_unused or super().is_optional(name)

    def ends(self) -> Routes:
        if not (size := self.hidden_size_per_layer_input):
            return super().ends()
        return (
            super().ends()
            | linear("per_layer_token_embd", "embed_tokens_per_layer", self.vocab_size, size * self.num_hidden_layers)
            | linear(
                "per_layer_model_proj", "per_layer_model_projection", size * self.num_hidden_layers, self.hidden_size
            )
            | self.norms(size, per_layer_proj_norm="per_layer_projection_norm")
        )

    def layer(self, index: int) -> Routes:
        routes = super().layer(index) | {"layer_output_scale.weight": whole("layer_scalar", 1)}
        if size := self.hidden_size_per_layer_input:
            routes |= linear("inp_gate", "per_layer_input_gate", size, self.hidden_size)
            routes |= linear("proj", "per_layer_projection", self.hidden_size, size)
            routes |= self.norms(post_norm="post_per_layer_input_norm")
        return routes

    def mixer(self, index: int) -> Routes:
        routes = self._attending(index).attention() | self._attending(index).head_norms()
        if self.attention_k_eq_v and self.layer_types[index] == FULL:
            del routes["attn_v.weight"]
        return routes

    def feed_forward(self, index: int) -> Routes:
        return mlp("mlp", self.hidden_size, self._mlp_width(index))

    def _attending(self, index: int) -> "Gemma4":
        """The settings as one layer's attention sees them."""
        wider = {"head_dim": self.global_head_dim, "num_key_value_heads": self.num_global_key_value_heads}
        return self.model_copy(update=wider) if self.layer_types[index] == FULL else self

    def _mlp_width(self, index: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and index >= self.first_shared else 1)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        whole_heads = {"rope.dimension_count": header["attention.key_length_swa"]}
        settings = super().settings_in(header | whole_heads, shapes, tables)
        kinds, table = settings["layer_types"], tables[FREQUENCIES]
        widths = each_layer(settings["intermediate_size"], len(kinds))
        heads = dict(zip(kinds, each_layer(settings["num_key_value_heads"], len(kinds)), strict=True))
        rope = {"rope_type": "proportional", "partial_rotary_factor": float(np.mean(table < _UNROTATED / 2))}
        settings["rope_parameters"][FULL] |= rope | ({} if table[0] == 1 else {"factor": float(table[0])})
        wider = {"head_dim": settings.pop("global_head_dim"), "num_key_value_heads": heads[FULL]}
        return settings | {
            "final_logit_softcapping": header.get("final_logit_softcapping", _USUAL_CAP) or None,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_key_value_heads": heads.get(SLIDING, heads[FULL]),
            "per_layer_config": {str(layer): wider for layer, kind in enumerate(kinds) if kind == FULL},
            "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in shapes,
            "hidden_size_per_layer_input": settings.get("hidden_size_per_layer_input", 0),
            "vocab_size_per_layer_input": settings["vocab_size"],
            "enable_moe_block": issubclass(cls, NarrowExperts),
        }


class Gemma4Moe(Gemma4, NarrowExperts):
    """Each layer has experts beside its dense MLP."""

    aliases = {"num_local_experts": "num_experts", "num_experts_per_tok": "top_k_experts"}

    def feed_forward(self, index: int) -> Routes:
        return (
            super().feed_forward(index)
            | self.router("router.proj")
            | fused_experts("experts", *self.expert_sizes)
            | {"ffn_gate_inp.scale": whole("router.scale", self.hidden_size)}
            | {"ffn_down_exps.scale": whole("router.per_expert_scale", self.num_local_experts)}
            | self.norms(pre_ffw_norm_2="pre_feedforward_layernorm_2")
            | self.norms(post_ffw_norm_1="post_feedforward_layernorm_1", post_ffw_norm_2="post_feedforward_layernorm_2")
        )
