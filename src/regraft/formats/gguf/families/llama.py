"""Llama and its near kin: Mistral, Mixtral, Ministral 3 and SmolLM3."""

from collections.abc import Iterator

from regraft.formats.gguf.families.decoder import Decoder
from regraft.formats.gguf.families.family import ATTENTION, Experts, Shapes, Tables, has_bias
from regraft.formats.gguf.families.modules import NUMBERED, Routes, either, fused_experts, mlp, separate_experts
from regraft.formats.gguf.families.settings import Header, Size, sizes
from regraft.formats.jsonfiles import Json


class Llama(Decoder):
    architecture, model_types, class_name = "llama", ["llama"], "LlamaForCausalLM"
    defaults = sizes(32000, 4096, 11008, 32, 32, None, 2048)
    interleaves_rope, rope_types = True, ("linear", "yarn", "llama3")

    attention_bias: bool | None = False
    mlp_bias: bool | None = False

    def mixer(self, index: int) -> Routes:
        return self.attention(biases=ATTENTION if self.attention_bias else ())

    def feed_forward(self, index: int) -> Routes:
        return mlp("mlp", self.hidden_size, self.intermediate_size, bias=bool(self.mlp_bias))

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return super().settings_in(header, shapes, tables) | {
            "attention_bias": has_bias(shapes, *ATTENTION),
            "mlp_bias": has_bias(shapes, "ffn_gate", "ffn_up", "ffn_down"),
        }


class Mistral(Decoder):
    architecture, model_types, class_name = "llama", ["mistral", "mistral3"], "MistralForCausalLM"
    defaults = sizes(32000, 4096, 14336, 32, 32, 8, 131072) | {"sliding_window": 4096}
    interleaves_rope, rope_types = True, Llama.rope_types

    sliding_window: Size | None

    @property
    def lacking_window(self) -> int | None:
        return self.sliding_window


class Mixtral(Mistral, Experts):
    model_types, class_name = ["mixtral"], "MixtralForCausalLM"
    defaults = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    defaults |= {"num_local_experts": 8, "num_experts_per_tok": 2}

    def feed_forward(self, index: int) -> Routes:
        return either(
            self.router("block_sparse_moe.gate")
            | separate_experts("block_sparse_moe.experts", *self.expert_sizes, NUMBERED),
            self.router("mlp.gate") | fused_experts("mlp.experts", *self.expert_sizes),
        )


class Ministral3(Mistral):
    """Its queries grow with the logarithm of their position, past the original context."""

    architecture, model_types, class_name = "mistral3", ["ministral3"], "Ministral3ForCausalLM"
    defaults = sizes(131072, 4096, 14336, 34, 32, 8, 262144) | {
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
        | {"original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0},
    }
    yarn_settings = ("beta_fast", "beta_slow")

    @property
    def log_multiplier(self) -> float:
        return self.rope.mscale_all_dim if self.rope.mscale and self.rope.attention_factor is None else 0.0

    @property
    def yarn_attention_factor(self) -> float:
        return self.rope.yarn_gain() / self.rope.yarn_gain(self.log_multiplier)

    def header(self) -> Header:
        return super().header() | {
            "rope.scaling.original_context_length": self.original_context,
            "rope.scaling.yarn_beta_fast": self.rope.beta_fast,
            "rope.scaling.yarn_beta_slow": self.rope.beta_slow,
            "rope.scaling.yarn_log_multiplier": self.log_multiplier,
            "attention.temperature_scale": self.rope.llama_4_scaling_beta,
            # Ollama's own engine reads the same settings from these.
            "rope.scaling.beta_fast": self.rope.beta_fast,
            "rope.scaling.beta_slow": self.rope.beta_slow,
            "rope.scaling.mscale": 1.0 if self.log_multiplier else None,
            "rope.scaling.mscale_all_dim": self.log_multiplier or None,
            "rope.scaling_beta": self.rope.llama_4_scaling_beta,
        }

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        rope = settings["rope_parameters"]
        rope.setdefault("original_max_position_embeddings", settings["max_position_embeddings"])
        rope["llama_4_scaling_beta"] = header.get("attention.temperature_scale", 0.0)
        if rope["rope_type"] == "yarn":
            rope |= {key: header[name] for key in cls.yarn_settings if (name := f"rope.scaling.yarn_{key}") in header}
            if multiplier := header.get("rope.scaling.yarn_log_multiplier"):
                rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        return settings


class SmolLm3(Decoder):
    architecture, model_types, class_name = "smollm3", ["smollm3"], "SmolLM3ForCausalLM"
    defaults = sizes(128256, 2048, 11008, 36, 16, 4, 32768) | {"rope_theta": 2e6, "tie_word_embeddings": True}
    interleaves_rope = True

    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None

    @property
    def lacking_window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        layers = range(1, self.num_hidden_layers + 1)
        rotates = self.no_rope_layers or [layer % self.no_rope_layer_interval for layer in layers]
        if any(bool(stated) != bool(layer % 4) for layer, stated in zip(layers, rotates, strict=False)):
            yield "Its no_rope_layers are not every fourth layer, which is what llama.cpp always takes."
