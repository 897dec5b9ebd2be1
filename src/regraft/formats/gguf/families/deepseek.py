"""DeepSeek-V3, and GLM-4 MoE, which has its experts: chosen by a sigmoid and a bias, within the best groups."""

from collections.abc import Iterator

import numpy as np

from regraft.formats.gguf.families.decoder import Decoder
from regraft.formats.gguf.families.family import SIGMOID_GATING, NarrowExperts, Shapes, Tables, has_bias
from regraft.formats.gguf.families.modules import Routes, linear, mlp, whole
from regraft.formats.gguf.families.settings import Count, Header, PositiveFloat, Size, sizes
from regraft.formats.gguf.routes import Route, order
from regraft.formats.jsonfiles import Json

_GROUPS = ("expert_group_count", "expert_group_used_count")


class SigmoidExperts(NarrowExperts):
    aliases = {"num_local_experts": "n_routed_experts"}
    header_keys = {
        "expert_shared_count": "n_shared_experts",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
    }

    n_shared_experts: Size = 1
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: bool = True
    n_group: Size = 1
    topk_group: Size = 1

    def is_consistent(self) -> bool:
        return super().is_consistent() and self.num_local_experts % self.n_group == 0

    def header(self) -> Header:
        """llama.cpp refuses groups of which all are chosen."""
        groups = (self.n_group, self.topk_group) if self.topk_group < self.n_group else (1, 1)
        return super().header() | {"expert_gating_func": SIGMOID_GATING} | dict(zip(_GROUPS, groups, strict=True))

    def router_bias(self, source: str) -> Routes:
        return {"exp_probs_b.bias": whole(source, self.num_local_experts)}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        groups = {field: header.get(key) or 1 for field, key in zip(("n_group", "topk_group"), _GROUPS, strict=True)}
        unstated = {"routed_scaling_factor": 1.0, "norm_topk_prob": False}
        return unstated | groups | super().settings_in(header, shapes, tables)

    def unfollowed(self, header: Header) -> list[str]:
        is_same = header.get("expert_gating_func", SIGMOID_GATING) == SIGMOID_GATING
        return super().unfollowed(header) + ["expert_gating_func"] * (not is_same)


class _DenseFirst(SigmoidExperts, Decoder):
    header_keys = {"leading_dense_block_count": "first_k_dense_replace"}

    first_k_dense_replace: Count

    def feed_forward(self, index: int) -> Routes:
        if index < self.first_k_dense_replace:
            return super().feed_forward(index)
        inner = self.n_shared_experts * self.moe_intermediate_size
        shared = mlp("mlp.shared_experts", self.hidden_size, inner, suffix="_shexp")
        return self.experts() | self.router_bias("mlp.gate.e_score_correction_bias") | shared

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return {"first_k_dense_replace": 0} | super().settings_in(header, shapes, tables)


class Glm4Moe(_DenseFirst):
    architecture, model_types, class_name = "glm4moe", ["glm4_moe"], "Glm4MoeForCausalLM"
    defaults = sizes(151552, 4096, 10944, 46, 96, 8, 131072) | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
    defaults |= {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    defaults |= {"first_k_dense_replace": 1}
    post_attention_norm, rotates_part = "post_attention_norm", True
    unadaptable = ["attn_output", "ffn_down", "ffn_down_shexp"]

    attention_bias: bool = False
    use_qk_norm: bool = False

    def mixer(self, index: int) -> Routes:
        routes = self.attention(biases=("attn_q", "attn_k", "attn_v") if self.attention_bias else ())
        return routes | self.head_norms() if self.use_qk_norm else routes

    def draft(self, prefix: str) -> dict[str, Routes]:
        width, modules = self.hidden_size, {"enorm": "enorm", "hnorm": "hnorm", "shared_head_norm": "shared_head.norm"}
        return {
            f"{prefix}{self.stack}.{self.num_hidden_layers}.": self.layer(self.num_hidden_layers)
            | linear("nextn.eh_proj", "eh_proj", width, 2 * width)
            | self.norms(**{f"nextn.{name}": module for name, module in modules.items()})
            | linear("nextn.embed_tokens", "embed_tokens", self.vocab_size, width)
            | linear("nextn.shared_head_head", "shared_head.head", self.vocab_size, width)
        }

    def is_optional(self, name: str) -> bool:
        """A draft head may share the model's embedding and head."""
        return name.endswith((".embed_tokens.weight", ".shared_head_head.weight")) or super().is_optional(name)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return settings | {
            "attention_bias": has_bias(shapes, "attn_q"),
            "use_qk_norm": "blk.0.attn_q_norm.weight" in shapes,
            "num_nextn_predict_layers": header.get("nextn_predict_layers", 0),
        }


class DeepseekV3(_DenseFirst):
    """llama.cpp attends in the latent space, as one wide head of keys, and so needs `kv_b_proj` head by head."""

    architecture, model_types, class_name = "deepseek2", ["deepseek_v3"], "DeepseekV3ForCausalLM"
    defaults = sizes(129280, 7168, 18432, 61, 128, 128, 4096) | {"qk_rope_head_dim": 64}
    defaults |= {"num_local_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    defaults |= {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    fixed = {"rope_interleave": True, "scoring_func": "sigmoid"}
    header_keys = {"attention.kv_lora_rank": "kv_lora_rank", "attention.value_length_mla": "v_head_dim"}
    rope_types = ("yarn",)
    unadaptable = ["attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_k_b", "attn_v_b", "output"]

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    v_head_dim: Size = 128

    @classmethod
    def completed(cls, stated: Json) -> Json:
        return super().completed(stated | {"head_dim": stated["qk_rope_head_dim"], "num_key_value_heads": None})

    @property
    def yarn_attention_factor(self) -> float | None:
        """llama.cpp scales the scores by `mscale_all_dim`, as transformers does, only if that is set."""
        return 1.0 if self.rope.mscale_all_dim else None

    def row_counts(self) -> dict[str, int]:
        rows = self.num_attention_heads * (self.qk_nope_head_dim + self.v_head_dim)
        return super().row_counts() | {f"keys and values of width {rows:,}": rows}

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        depth = self.num_hidden_layers
        if self.q_lora_rank and (depth in (26, 27) or (depth, self.vocab_size) == (48, 128256)):
            yield f"llama.cpp takes a model of {depth} layers for DeepSeek-V2-Lite, which has no q_lora_rank."

    def header(self) -> Header:
        return super().header() | {
            "attention.head_count_kv": 1,
            "attention.key_length": self.kv_lora_rank + self.head_dim,
            "attention.value_length": self.kv_lora_rank,
            "attention.key_length_mla": self.qk_nope_head_dim + self.head_dim,
            "attention.q_lora_rank": self.q_lora_rank or 0,
            "rope.scaling.yarn_log_multiplier": 0.1 * self.rope.mscale_all_dim
            if self.rope.rope_type == "yarn"
            else None,
        }

    def mixer(self, index: int) -> Routes:
        width, heads, rank = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        keys, values = self.qk_nope_head_dim, self.v_head_dim
        queries = heads * (keys + self.head_dim)
        routes = linear("attn_q", "self_attn.q_proj", queries, width)
        if self.q_lora_rank:
            routes = linear("attn_q_a", "self_attn.q_a_proj", self.q_lora_rank, width)
            routes |= self.norms(self.q_lora_rank, attn_q_a_norm="self_attn.q_a_layernorm")
            routes |= linear("attn_q_b", "self_attn.q_b_proj", queries, self.q_lora_rank)
        source = {"self_attn.kv_b_proj.weight": (heads * (keys + values), rank)}
        of_keys, of_values = np.split(np.arange(heads * (keys + values)).reshape(heads, -1), [keys], axis=1)
        return routes | {
            **linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", rank + self.head_dim, width),
            **self.norms(rank, attn_kv_a_norm="self_attn.kv_a_layernorm"),
            "attn_k_b.weight": Route(source, (heads, rank, keys), rows=order(of_keys.ravel()), ends_transposed=True),
            "attn_v_b.weight": Route(source, (heads, values, rank), rows=order(of_values.ravel())),
            **linear("attn_output", "self_attn.o_proj", width, heads * values),
        }

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        rotated = header["rope.dimension_count"]
        plain = dict.fromkeys(("attention.key_length", "attention.value_length"), rotated)
        settings = super().settings_in(header | plain, shapes, tables)
        if multiplier := round(10 * header.get("rope.scaling.yarn_log_multiplier", 0), 6):
            settings["rope_parameters"] |= {"mscale": multiplier, "mscale_all_dim": multiplier}
        return settings | {
            "num_key_value_heads": settings["num_attention_heads"],
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": header["attention.key_length_mla"] - rotated,
            "q_lora_rank": header.get("attention.q_lora_rank") or None,
            "num_nextn_predict_layers": 0,
        }

    def unfollowed(self, header: Header) -> list[str]:
        """Without the key, llama.cpp takes DeepSeek-V2's softmax."""
        return super().unfollowed({"expert_gating_func": 1} | header)
