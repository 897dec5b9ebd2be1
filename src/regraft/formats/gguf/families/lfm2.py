"""LFM2 and its mixture of experts, in which most layers have a gated short convolution in place of attention."""

from regraft.formats.gguf.families.decoder import Decoder
from regraft.formats.gguf.families.family import SIGMOID_GATING, Mixed, NarrowExperts, Shapes, Tables
from regraft.formats.gguf.families.modules import NUMBERED, Routes, convolution, linear, mlp, whole
from regraft.formats.gguf.families.settings import FULL, Count, Header, Size, each_layer, sizes
from regraft.formats.jsonfiles import Json


class _Lfm2(Decoder, Mixed):
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    aliases = {"rms_norm_eps": "norm_eps"}
    header_keys = {"shortconv.l_cache": "conv_L_cache"}
    neutral_keys = {"attention.sliding_window": 0}
    heads_fill_width, unadaptable = True, ["shortconv.conv"]

    conv_L_cache: Size = 3

    @classmethod
    def completed(cls, stated: Json) -> Json:
        layers, attending = range(stated["num_hidden_layers"]), stated.get("full_attn_idxs")
        usual = [FULL if attending is None or layer in attending else "conv" for layer in layers]
        is_tied = stated.get("tie_embedding", stated["tie_word_embeddings"])
        return super().completed(stated) | {
            "layer_types": stated.get("layer_types") or usual,
            "tie_word_embeddings": is_tied,
        }

    @property
    def needed_types(self) -> list[str]:
        return [FULL, "conv"]

    def header(self) -> Header:
        heads = [self.num_key_value_heads * (kind == FULL) for kind in self.layer_types]
        return super().header() | {"attention.head_count_kv": heads}

    def ends(self) -> Routes:
        return self.norms(token_embd_norm="embedding_norm")

    def layer(self, index: int) -> Routes:
        return self.norms(attn_norm="operator_norm", ffn_norm="ffn_norm") | self.mixer(index) | self.feed_forward(index)

    def mixer(self, index: int) -> Routes:
        if self.layer_types[index] == FULL:
            modules = {"attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm"}
            return self.attention(output="out_proj") | self.norms(self.head_dim, **modules)
        width = self.hidden_size
        return {
            "shortconv.conv.weight": convolution("conv.conv", width, self.conv_L_cache),
            **linear("shortconv.in_proj", "conv.in_proj", 3 * width, width),
            **linear("shortconv.out_proj", "conv.out_proj", width, width),
        }

    def feed_forward(self, index: int) -> Routes:
        return mlp("feed_forward", self.hidden_size, self.intermediate_size, NUMBERED)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        heads = each_layer(settings["num_key_value_heads"], settings["num_hidden_layers"])
        return settings | {
            "num_key_value_heads": max(heads),
            "layer_types": [FULL if count else "conv" for count in heads],
        }


class Lfm2(_Lfm2):
    architecture, model_types, class_name = "lfm2", ["lfm2"], "Lfm2ForCausalLM"
    defaults = sizes(65536, 2560, 12288, 32, 32, 8, 128000)
    defaults |= {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}

    @classmethod
    def completed(cls, stated: Json) -> Json:
        """The config states the width of an ungated MLP with as many weights."""
        inner = stated.get("block_ff_dim") or stated["intermediate_size"]
        multiplier = stated["block_ffn_dim_multiplier"]
        if stated["block_auto_adjust_ff_dim"]:
            inner = int(2 * inner / 3)
            if multiplier is not None:
                inner = int(multiplier * inner)
                inner += -inner % stated["block_multiple_of"]
        return super().completed(stated) | {"intermediate_size": inner}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return super().settings_in(header, shapes, tables) | {"block_auto_adjust_ff_dim": False}


class Lfm2Moe(_Lfm2, NarrowExperts):
    architecture, model_types, class_name = "lfm2moe", ["lfm2_moe"], "Lfm2MoeForCausalLM"
    defaults = sizes(65536, 2048, 7168, 32, 32, 8, 128000)
    defaults |= {"num_local_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}
    aliases = {"num_local_experts": "num_experts"}
    fixed = {"norm_topk_prob": True, "use_expert_bias": True, "routed_scaling_factor": 1.0}
    header_keys = {"leading_dense_block_count": "num_dense_layers"}

    num_dense_layers: Count = 2

    def header(self) -> Header:
        return super().header() | {"expert_gating_func": SIGMOID_GATING}

    def feed_forward(self, index: int) -> Routes:
        if index < self.num_dense_layers:
            return super().feed_forward(index)
        bias = whole("feed_forward.expert_bias", self.num_local_experts)
        return self.experts("feed_forward", NUMBERED) | {"exp_probs_b.bias": bias}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return {"num_dense_layers": 0} | super().settings_in(header, shapes, tables)
