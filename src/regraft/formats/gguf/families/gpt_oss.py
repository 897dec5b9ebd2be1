"""gpt-oss: attention sinks, biases everywhere, and transposed experts whose gate and up rows alternate."""

from collections.abc import Iterator

import numpy as np

from regraft.formats.gguf.families.decoder import Windowed
from regraft.formats.gguf.families.family import ATTENTION, HEAD, Experts, Shapes, Tables
from regraft.formats.gguf.families.modules import Routes, whole
from regraft.formats.gguf.families.settings import Header, sizes
from regraft.formats.gguf.routes import Route, order
from regraft.formats.jsonfiles import Json

_TRUNCATE = "rope.scaling.yarn_truncate"


class GptOss(Windowed, Experts):
    architecture, model_types, class_name = "gpt-oss", ["gpt_oss"], "GptOssForCausalLM"
    defaults = sizes(201088, 2880, 2880, 36, 64, 8, 131072) | {
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 1.5e5,
        "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
        | {"original_max_position_embeddings": 4096},
    }
    fixed = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True}
    header_keys = {"expert_feed_forward_length": "intermediate_size"}
    window_period, post_attention_norm, needs_head = 2, "post_attention_norm", True
    # The published models do not truncate, so refusing that would refuse them all.
    yarn_settings = ("truncate",)

    def notes(self) -> Iterator[str]:
        if self.rope.rope_type == "yarn" and not self.rope.truncate:
            yield "llama.cpp rounds the ends of YaRN's ramp, as for every gpt-oss, so some frequencies differ a bit."

    def header(self) -> Header:
        return super().header() | {_TRUNCATE: self.rope.truncate if self.rope.rope_type == "yarn" else None}

    def is_optional(self, name: str) -> bool:
        return name == HEAD

    def mixer(self, index: int) -> Routes:
        sinks = whole("self_attn.sinks", self.num_attention_heads)
        return self.attention(biases=ATTENTION) | {"attn_sinks.weight": sinks}

    def feed_forward(self, index: int) -> Routes:
        (count, width, inner), routes = self.expert_sizes, self.router("mlp.router", bias=True)
        for first, name in enumerate(("ffn_gate_exps", "ffn_up_exps")):
            rows = order(np.arange(first, 2 * count * inner, 2))
            weights = {"mlp.experts.gate_up_proj": (count, width, 2 * inner)}
            routes[f"{name}.weight"] = Route(weights, (count, inner, width), is_transposed=True, rows=rows)
            biases = {"mlp.experts.gate_up_proj_bias": (count, 2 * inner)}
            routes[f"{name}.bias"] = Route(biases, (count, inner), rows=rows, row_length=1)
        down = Route({"mlp.experts.down_proj": (count, inner, width)}, (count, width, inner), is_transposed=True)
        return routes | {
            "ffn_down_exps.weight": down,
            "ffn_down_exps.bias": whole("mlp.experts.down_proj_bias", count, width),
        }

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        """`truncate` is read as the model had it, though llama.cpp ignores it. Most files are silent on it."""
        settings = super().settings_in(header, shapes, tables)
        if settings["rope_parameters"]["rope_type"] == "yarn":
            settings["rope_parameters"]["truncate"] = header.get(_TRUNCATE, False)
        return settings
