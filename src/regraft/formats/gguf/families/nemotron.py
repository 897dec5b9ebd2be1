"""Nemotron-H, in which a layer is just one of Mamba-2, attention without positions, and an MLP or experts."""

from collections.abc import Iterator
from typing import ClassVar

from regraft.formats.gguf.families.deepseek import SigmoidExperts
from regraft.formats.gguf.families.family import Experts, Shapes, Tables, has_bias
from regraft.formats.gguf.families.mamba2 import Mamba2
from regraft.formats.gguf.families.modules import UNGATED, Routes, either, linear, mlp, separate_experts, whole
from regraft.formats.gguf.families.settings import FULL, LINEAR, Header, Size, each_layer, sizes
from regraft.formats.jsonfiles import Json

_KINDS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe", "mamba": LINEAR, "attention": FULL}
_OLDER_NAMES = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "use_conv_bias": "mamba_conv_bias"}
_OLDER_NAMES |= {"time_step_limit": "mamba_dt_limit"}


def _layer_types(config: Json) -> list[str]:
    stated = (config.get(key) for key in ("layers_block_type", "layer_types", "hybrid_override_pattern"))
    return [
        _KINDS.get(str(kind), kind) for kind in next((one for one in stated if isinstance(one, list | str)), "ME*-")
    ]


class NemotronH(Mamba2):
    architecture, model_types, class_name = "nemotron_h", ["nemotron_h"], "NemotronHForCausalLM"
    defaults = sizes(131072, 4096, 21504, 4, 32, 8, 4096) | {"head_dim": 128, "rms_norm_eps": 1e-5}
    defaults |= {"ssm_state_size": 128, "n_groups": 8, "mamba_head_dim": 64}
    aliases = {"rms_norm_eps": "layer_norm_epsilon", "layer_types": "layers_block_type"}
    activation, fixed = ("mlp_hidden_act", "relu2"), {"mamba_hidden_act": "silu"}
    header_keys = dict.fromkeys(("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"), "rms_norm_eps")
    neutral_keys = dict.fromkeys(("rope.dimension_count", "rope.freq_base"))
    prefix, embedding = "backbone.", "embeddings"
    # Without RoPE the order changes nothing that it computes, but the converter's files have it.
    interleaves_rope = True
    feed_forward_type: ClassVar[str] = "mlp"

    mlp_bias: bool = False

    @classmethod
    def claims(cls, config: Json) -> bool:
        return super().claims(config) and issubclass(cls, Experts) == ("moe" in _layer_types(config))

    @classmethod
    def completed(cls, stated: Json) -> Json:
        kinds = _layer_types(stated)
        older = {field: stated[name] for field, name in _OLDER_NAMES.items() if name in stated}
        return super().completed(stated | older | {"layer_types": kinds, "num_hidden_layers": len(kinds)})

    @property
    def feed_forward_width(self) -> int:
        return self.intermediate_size

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        for kind in sorted(set(self.layer_types) - {LINEAR, FULL, self.feed_forward_type}):
            yield f"It has {kind} layers, and llama.cpp's {self.architecture} has none."

    def header(self) -> Header:
        kinds = self.layer_types
        return super().header() | {
            "attention.head_count_kv": [self.num_key_value_heads * (kind == FULL) for kind in kinds],
            "feed_forward_length": [self.feed_forward_width * (kind == self.feed_forward_type) for kind in kinds],
        }

    def ends(self) -> Routes:
        return self.norms(output_norm="norm_f")

    def layer(self, index: int) -> Routes:
        kind = self.layer_types[index]
        mixer = self.mamba("mixer") if kind == LINEAR else self.attention("mixer") if kind == FULL else None
        return self.norms(attn_norm="norm") | (mixer or self.feed_forward(index))

    def feed_forward(self, index: int) -> Routes:
        return mlp("mixer", self.hidden_size, self.intermediate_size, UNGATED, bias=self.mlp_bias)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        depth = settings["num_hidden_layers"]
        heads, widths = (each_layer(header[key], depth) for key in ("attention.head_count_kv", "feed_forward_length"))
        return settings | {
            "layer_types": [
                cls.feed_forward_type if width else FULL if count else LINEAR
                for count, width in zip(heads, widths, strict=True)
            ],
            "intermediate_size": max(widths) or settings["hidden_size"],
            "mlp_bias": has_bias(shapes, "ffn_up"),
        }


class NemotronHMoe(NemotronH, SigmoidExperts):
    """Its experts may work in a narrower latent space."""

    architecture, feed_forward_type = "nemotron_h_moe", "moe"
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688}
    header_keys = {
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
    }
    unadaptable = ["ssm_conv1d", "ffn_latent_down", "ffn_latent_up"]

    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None

    @property
    def feed_forward_width(self) -> int:
        return self.moe_intermediate_size

    def feed_forward(self, index: int) -> Routes:
        (count, width, inner), latent = self.expert_sizes, self.moe_latent_size
        fused: Routes = {
            "ffn_up_exps.weight": whole("mixer.experts.up_proj", count, inner, latent or width),
            "ffn_down_exps.weight": whole("mixer.experts.down_proj", count, latent or width, inner),
        }
        routes = self.router("mixer.gate") | self.router_bias("mixer.gate.e_score_correction_bias")
        routes |= either(separate_experts("mixer.experts", count, latent or width, inner, UNGATED), fused)
        if latent:
            routes |= linear("ffn_latent_down", "mixer.fc1_latent_proj", latent, width)
            routes |= linear("ffn_latent_up", "mixer.fc2_latent_proj", width, latent)
        shared = self.moe_shared_expert_intermediate_size
        return routes | mlp("mixer.shared_experts", width, shared, UNGATED, suffix="_shexp")
