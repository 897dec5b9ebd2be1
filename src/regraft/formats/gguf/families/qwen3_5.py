"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net in place of attention."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from regraft.formats.gguf.families.decoder import Decoder
from regraft.formats.gguf.families.family import Mixed, Shapes, Tables
from regraft.formats.gguf.families.modules import Routes, convolution, linear, norms, whole
from regraft.formats.gguf.families.qwen import Multimodal, SharedExpert
from regraft.formats.gguf.families.settings import FULL, LINEAR, Header, Size, period_of, periodic, sizes
from regraft.formats.gguf.routes import Function, Route, order
from regraft.formats.jsonfiles import Json

_INTERVAL = 4


class _DeltaNet(Decoder, Mixed):
    defaults = {"head_dim": 256, "partial_rotary_factor": 0.25}
    header_keys = {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    neutral_keys = {"attention.recurrent_layers": None}
    norm_function, post_attention_norm, rotates_part = Function.PLUS_ONE, "post_attention_norm", True
    unadaptable = ["ssm_conv1d"]

    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    @classmethod
    def completed(cls, stated: Json) -> Json:
        usual = periodic(stated["num_hidden_layers"], stated.get("full_attention_interval", _INTERVAL), LINEAR)
        return super().completed(stated) | {"layer_types": stated.get("layer_types") or usual}

    @property
    def key_width(self) -> int:
        return self.linear_num_key_heads * self.linear_key_head_dim

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    def row_counts(self) -> dict[str, int]:
        width = 2 * self.key_width + self.value_width
        return super().row_counts() | {f"linear attention of width {width:,}": width}

    def is_consistent(self) -> bool:
        return super().is_consistent() and self.linear_num_value_heads % self.linear_num_key_heads == 0

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        if self.linear_key_head_dim != self.linear_value_head_dim:
            yield "Its linear_key_head_dim and linear_value_head_dim differ, and llama.cpp has one size for both."
        if period_of(self.layer_types, LINEAR, _INTERVAL) is None:
            yield "Its layer_types do not repeat with one period, which is all that llama.cpp can state."

    def header(self) -> Header:
        interval = period_of(self.layer_types, LINEAR, _INTERVAL)
        return super().header() | {"ssm.inner_size": self.value_width, "full_attention_interval": interval}

    def mixer(self, index: int) -> Routes:
        if index < self.num_hidden_layers and self.layer_types[index] == LINEAR:
            return self.delta_net() | norms(self.linear_value_head_dim, ssm_norm="linear_attn.norm")
        # Each head's queries are followed by as many gates for its output.
        gated = linear("attn_q", "self_attn.q_proj", 2 * self.num_attention_heads * self.head_dim, self.hidden_size)
        return self.attention() | gated | self.head_norms()

    def delta_net(self) -> Routes:
        raise NotImplementedError

    def recurrence(self, heads: bytes | None = None, values: bytes | None = None, mixed: bytes | None = None) -> Routes:
        """All but the input projections, with any new order of the value heads, their rows, and those of Q, K and V."""
        count, channels = self.linear_num_value_heads, 2 * self.key_width + self.value_width
        return {
            "ssm_conv1d.weight": convolution("linear_attn.conv1d", channels, self.linear_conv_kernel_dim, mixed),
            "ssm_dt.bias": whole("linear_attn.dt_bias", count, rows=heads),
            "ssm_a": whole("linear_attn.A_log", count, rows=heads, function=Function.MINUS_EXP),
        } | linear("ssm_out", "linear_attn.out_proj", self.hidden_size, self.value_width, columns=values)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        depth = settings["num_hidden_layers"]
        kinds = periodic(depth, header.get("full_attention_interval", _INTERVAL), LINEAR)
        if "attention.recurrent_layers" in header:
            kinds = [LINEAR if is_linear else FULL for is_linear in header["attention.recurrent_layers"][:depth]]
        settings["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return settings | {"layer_types": kinds, "linear_value_head_dim": header["ssm.state_size"]}


class Qwen3Next(SharedExpert, _DeltaNet):
    architecture, model_types, class_name = "qwen3next", ["qwen3_next"], "Qwen3NextForCausalLM"
    defaults = sizes(151936, 2048, 5632, 48, 16, 2, 32768) | {"num_local_experts": 512, "num_experts_per_tok": 10}
    defaults |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    fixed = {"norm_topk_prob": True}

    def delta_net(self) -> Routes:
        """One projection has Q, K, V and the gate for each key head in turn."""
        width, keys, values = self.hidden_size, self.key_width, self.value_width
        source = {"linear_attn.in_proj_qkvz.weight": (2 * keys + 2 * values, width)}
        by_head = np.arange(2 * keys + 2 * values).reshape(self.linear_num_key_heads, -1)
        *mixed, gate = np.split(by_head, np.cumsum([keys, keys, values]) // self.linear_num_key_heads, axis=1)
        rows = order(np.concatenate([part.ravel() for part in mixed]))
        return {
            "attn_qkv.weight": Route(source, (2 * keys + values, width), rows=rows),
            "attn_gate.weight": Route(source, (values, width), rows=order(gate.ravel())),
            **linear("ssm_ba", "linear_attn.in_proj_ba", 2 * self.linear_num_value_heads, width),
            **self.recurrence(),
        }


class Qwen35(Multimodal, _DeltaNet):
    architecture, model_types, class_name = "qwen35", ["qwen3_5_text", "qwen3_5"], "Qwen3_5ForCausalLM"
    defaults = sizes(248320, 4096, 12288, 32, 16, 4, 32768)

    def delta_net(self) -> Routes:
        width, count = self.hidden_size, self.linear_num_value_heads
        heads, values = order(self._tiled(1)), order(self._tiled(self.linear_value_head_dim))
        both = 2 * self.key_width
        mixed = order(np.concatenate([np.arange(both), both + self._tiled(self.linear_value_head_dim)]))
        is_moved = count != self.linear_num_key_heads
        return (
            linear("attn_qkv", "linear_attn.in_proj_qkv", both + self.value_width, width, rows=mixed)
            | linear("attn_gate", "linear_attn.in_proj_z", self.value_width, width, rows=values)
            | linear("ssm_alpha", "linear_attn.in_proj_a", count, width, rows=heads)
            | linear("ssm_beta", "linear_attn.in_proj_b", count, width, rows=heads)
            | self.recurrence(heads, values if is_moved else None, mixed)
        )

    def _tiled(self, size: int) -> NDArray[np.int64]:
        """transformers has the value heads of each key head together, and llama.cpp cycles through the key heads."""
        rows = np.arange(self.linear_num_value_heads * size, dtype=np.int64)
        return rows.reshape(self.linear_num_key_heads, -1, size).swapaxes(0, 1).ravel()

    def draft(self, prefix: str) -> dict[str, Routes]:
        joining = linear("nextn.eh_proj", "fc", self.hidden_size, 2 * self.hidden_size)
        modules = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
        around = self.norms(**{f"nextn.{name}": module for name, module in modules.items()})
        return {"mtp.layers.0.": self.layer(self.num_hidden_layers), "mtp.": joining | around}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        drafts = {"mtp_num_hidden_layers": 1} if header.get("nextn_predict_layers") else {}
        return super().settings_in(header, shapes, tables) | drafts


class Qwen35Moe(SharedExpert, Qwen35):
    architecture, model_types, class_name = "qwen35moe", ["qwen3_5_moe_text", "qwen3_5_moe"], "Qwen3_5MoeForCausalLM"
    defaults = sizes(248320, 2048, 512, 40, 16, 2, 32768) | {"num_local_experts": 256, "num_experts_per_tok": 8}
    defaults |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

    def header(self) -> Header:
        """It has no dense MLP."""
        return super().header() | {"feed_forward_length": None}
