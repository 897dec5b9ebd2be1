"""Granite: Llama with four scales, its mixtures of experts, and the hybrids with Mamba-2 layers."""

from regraft.formats.gguf.families.decoder import Decoder
from regraft.formats.gguf.families.family import ATTENTION, Experts, Shapes, Tables, has_bias
from regraft.formats.gguf.families.llama import Llama
from regraft.formats.gguf.families.mamba2 import Mamba2
from regraft.formats.gguf.families.modules import Routes, either, fused_experts, fused_mlp
from regraft.formats.gguf.families.settings import FULL, LINEAR, Count, Header, PositiveFloat, Size, each_layer
from regraft.formats.jsonfiles import Json

_HAS_ROPE = "rope.scaling.finetuned"
"""For Granite, llama.cpp takes this key to say whether there is RoPE at all."""
_SHARED = "expert_shared_feed_forward_length"


class _Granite(Decoder):
    defaults = Llama.defaults
    header_keys = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    # The converter writes Mamba-2's sizes for any Granite 4.
    neutral_keys = {_HAS_ROPE: True} | dict.fromkeys((*Mamba2.header_keys, "ssm.inner_size"))
    interleaves_rope = True

    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    attention_bias: bool | None = False

    def mixer(self, index: int) -> Routes:
        return self.attention(biases=ATTENTION if self.attention_bias else ())

    def shared_mlp(self, inner: int, suffix: str) -> Routes:
        names = "shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"
        return fused_mlp(*names, [], self.hidden_size, inner, suffix)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        usual = {"attention_multiplier": settings["head_dim"] ** -0.5}
        return usual | settings | {"attention_bias": has_bias(shapes, *ATTENTION)}


class Granite(_Granite, Llama):
    architecture, model_types, class_name = "granite", ["granite"], "GraniteForCausalLM"

    @classmethod
    def reads(cls, header: Header) -> bool:
        return super().reads(header) and bool(header.get(_HAS_ROPE, True))


class GraniteMoe(_Granite, Experts):
    architecture, model_types, class_name = "granitemoe", ["granitemoe"], "GraniteMoeForCausalLM"
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}

    def feed_forward(self, index: int) -> Routes:
        (count, width, inner), module = self.expert_sizes, "block_sparse_moe"
        names = f"{module}.input_linear.weight", f"{module}.output_linear.weight"
        return either(
            self.router(f"{module}.router.layer") | fused_mlp(*names, [count], width, inner, "_exps"),
            self.router(f"{module}.router") | fused_experts(f"{module}.experts", count, width, inner),
        )

    @classmethod
    def reads(cls, header: Header) -> bool:
        can_say = issubclass(cls, _Granite4) or header.get(_HAS_ROPE, True)
        return super().reads(header) and can_say and issubclass(cls, GraniteMoeShared) == bool(header.get(_SHARED))


class GraniteMoeShared(GraniteMoe):
    model_types, class_name = ["granitemoeshared"], "GraniteMoeSharedForCausalLM"
    header_keys = {_SHARED: "shared_intermediate_size"}

    shared_intermediate_size: Count = 0

    def row_counts(self) -> dict[str, int]:
        inner = self.shared_intermediate_size
        return super().row_counts() | {f"a shared MLP of width {inner:,}": inner}

    def feed_forward(self, index: int) -> Routes:
        inner = self.shared_intermediate_size
        return super().feed_forward(index) | (self.shared_mlp(inner, "_shexp") if inner else {})


class _Granite4(_Granite):
    """One class has all of Granite 4, and GGUF has an architecture for it only where some layers are Mamba-2."""

    model_types, class_name = ["granitemoehybrid"], "GraniteMoeHybridForCausalLM"
    defaults = {"shared_intermediate_size": 1024}

    position_embedding_type: str | None = None

    @classmethod
    def claims(cls, config: Json) -> bool:
        has_mamba = set(_layer_types(config)) != {FULL}
        kind = issubclass(cls, Experts), issubclass(cls, Mamba2)
        return super().claims(config) and kind == (bool(config.get("num_local_experts", 8)), has_mamba)

    def header(self) -> Header:
        return super().header() | {_HAS_ROPE: self.position_embedding_type == "rope"}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        heads = each_layer(header["attention.head_count_kv"], settings["num_hidden_layers"])
        return settings | {
            "layer_types": [FULL if count else LINEAR for count in heads],
            "position_embedding_type": "rope" if header.get(_HAS_ROPE, True) else "nope",
        }


class Granite4(_Granite4):
    """Without experts, the shared MLP is the layer's MLP."""

    architecture = "granite"
    header_keys = {"feed_forward_length": "shared_intermediate_size"}

    shared_intermediate_size: Size

    def row_counts(self) -> dict[str, int]:
        inner = self.shared_intermediate_size
        return super().row_counts() | {f"an MLP of width {inner:,}": inner}

    def feed_forward(self, index: int) -> Routes:
        return self.shared_mlp(self.shared_intermediate_size, "")

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return super().settings_in(header, shapes, tables) | {"num_local_experts": 0, "num_experts_per_tok": 0}


class Granite4Moe(_Granite4, GraniteMoeShared):
    pass


class _Hybrid(Mamba2, _Granite4):
    architecture = "granitehybrid"
    defaults = {"ssm_state_size": 256, "n_groups": 1, "mamba_expand": 2}
    aliases = {
        "conv_kernel": "mamba_d_conv",
        "ssm_state_size": "mamba_d_state",
        "n_groups": "mamba_n_groups",
        "mamba_num_heads": "mamba_n_heads",
        "mamba_head_dim": "mamba_d_head",
        "use_conv_bias": "mamba_conv_bias",
    }
    fixed = {"mamba_expand": 2}

    @classmethod
    def completed(cls, stated: Json) -> Json:
        size = stated["mamba_expand"] * stated["hidden_size"] // stated.get("mamba_num_heads", 128)
        kinds = _layer_types(stated) or [LINEAR] * stated["num_hidden_layers"]
        return super().completed(stated) | {"layer_types": kinds, "mamba_head_dim": size}

    def header(self) -> Header:
        heads = [self.num_key_value_heads * (kind == FULL) for kind in self.layer_types]
        return super().header() | {"attention.head_count_kv": heads}

    def mixer(self, index: int) -> Routes:
        return super().mixer(index) if self.layer_types[index] == FULL else self.mamba("mamba")


class GraniteHybrid(_Hybrid, Granite4):
    pass


class GraniteHybridMoe(_Hybrid, Granite4Moe):
    pass


def _layer_types(config: Json) -> list[str]:
    stated = config.get("layer_types")
    return [FULL if kind in ("attention", FULL) else LINEAR for kind in stated] if isinstance(stated, list) else []
