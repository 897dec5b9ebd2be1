"""Phi-3, whose fused projections llama.cpp takes as they are."""

from regraft.formats.gguf.families.decoder import Decoder
from regraft.formats.gguf.families.family import Shapes, Tables
from regraft.formats.gguf.families.modules import Routes, linear
from regraft.formats.gguf.families.settings import Header, Size, sizes
from regraft.formats.jsonfiles import Json


class Phi3(Decoder):
    architecture, model_types, class_name = "phi3", ["phi3"], "Phi3ForCausalLM"
    defaults = sizes(32064, 3072, 8192, 32, 32, None, 4096)
    defaults |= {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    header_keys = {"attention.sliding_window": "sliding_window"}
    rope_types, rotates_part, heads_fill_width = ("longrope",), True, True

    sliding_window: Size | None = None

    @property
    def lacking_window(self) -> int | None:
        """llama.cpp reads the key, and then switches the window off."""
        return self.sliding_window

    def header(self) -> Header:
        return super().header() | {
            "attention.sliding_window": self.sliding_window or 0,
            "rope.scaling.original_context_length": self.original_context,
        }

    def mixer(self, index: int) -> Routes:
        width, queries = self.hidden_size, self.num_attention_heads * self.head_dim
        fused = queries + 2 * self.num_key_value_heads * self.head_dim
        return linear("attn_qkv", "self_attn.qkv_proj", fused, width) | linear(
            "attn_output", "self_attn.o_proj", width, queries
        )

    def feed_forward(self, index: int) -> Routes:
        width, inner = self.hidden_size, self.intermediate_size
        return linear("ffn_up", "mlp.gate_up_proj", 2 * inner, width) | linear(
            "ffn_down", "mlp.down_proj", width, inner
        )

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        length = header.get("rope.scaling.original_context_length") or header["context_length"]
        return super().settings_in(header, shapes, tables) | {"original_max_position_embeddings": length}
