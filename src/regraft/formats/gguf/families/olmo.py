"""OLMo 2 and 3, which normalise what each branch gives, and their queries and keys across all heads."""

from collections.abc import Iterator

from regraft.formats.gguf.families.decoder import Decoder, Windowed
from regraft.formats.gguf.families.family import Shapes, Tables
from regraft.formats.gguf.families.modules import Routes
from regraft.formats.gguf.families.settings import FULL, SLIDING, Header, rope_section, sizes
from regraft.formats.jsonfiles import Json

_THETA = 5e5


class Olmo2(Decoder):
    architecture, model_types, class_name = "olmo2", ["olmo2"], "Olmo2ForCausalLM"
    defaults = sizes(50304, 4096, 11008, 32, 32, None, 2048) | {"rms_norm_eps": 1e-5}
    heads_fill_width = needs_head = True

    def layer(self, index: int) -> Routes:
        return (
            self.attention()
            | self.norms(self.num_attention_heads * self.head_dim, attn_q_norm="self_attn.q_norm")
            | self.norms(self.num_key_value_heads * self.head_dim, attn_k_norm="self_attn.k_norm")
            | self.norms(post_attention_norm="post_attention_layernorm", post_ffw_norm="post_feedforward_layernorm")
            | self.feed_forward(index)
        )

    @classmethod
    def reads(cls, header: Header) -> bool:
        return issubclass(cls, Windowed) == bool(header.get("attention.sliding_window"))


class Olmo3(Olmo2, Windowed):
    model_types, class_name = ["olmo3"], "Olmo3ForCausalLM"
    defaults = {"sliding_window": 4096, "rope_theta": _THETA}
    neutral_keys = {"rope.freq_base_swa": None}
    window_period, always_slides = 4, False

    @classmethod
    def local_rope_in(cls, stated: Json) -> Json:
        return {"rope_theta": _THETA} | rope_section(stated, SLIDING)

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        if self.local_rope.rope_theta != self.rope.rope_theta:
            yield "Its sliding layers have a rope_theta of their own, and llama.cpp takes one for all layers."
        elif self.local_rope == self.rope and self.rope.rope_type != "default":
            yield "Its sliding layers have scaled RoPE, which llama.cpp applies only to the others."

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        rope = settings["rope_parameters"]
        local = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        return settings | {"rope_parameters": {FULL: rope, SLIDING: local}}
