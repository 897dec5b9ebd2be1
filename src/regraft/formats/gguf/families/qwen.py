"""Qwen2 and Qwen3, their mixtures of experts, and the language models of Qwen-VL."""

from collections.abc import Iterator

from regraft.formats.gguf.families.decoder import Decoder
from regraft.formats.gguf.families.family import NarrowExperts, Shapes, Tables, has_bias
from regraft.formats.gguf.families.modules import Routes, either, fused_experts, mlp
from regraft.formats.gguf.families.settings import Count, Header, Size, sizes
from regraft.formats.gguf.routes import Route
from regraft.formats.jsonfiles import Json

_SECTIONS = "rope.dimension_sections"


class _Qwen(Decoder):
    defaults = sizes(151936, 4096, 22016, 32, 32, 32, 32768)

    use_sliding_window: bool | None = False
    sliding_window: Count | None = 4096

    @property
    def lacking_window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class QwenExperts(NarrowExperts):
    aliases = {"num_local_experts": "num_experts"}
    fixed = {"decoder_sparse_step": 1, "mlp_only_layers": []}

    def feed_forward(self, index: int) -> Routes:
        return self.experts()


class SharedExpert(QwenExperts):
    """Every token also goes through one more expert, which has a gate of its own."""

    header_keys = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}

    shared_expert_intermediate_size: Size

    def feed_forward(self, index: int) -> Routes:
        width = self.hidden_size
        shared = mlp("mlp.shared_expert", width, self.shared_expert_intermediate_size, suffix="_shexp")
        gate = Route({"mlp.shared_expert_gate.weight": (1, width)}, (width,))
        return self.experts() | shared | {"ffn_gate_inp_shexp.weight": gate}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        usual = {"shared_expert_intermediate_size": header.get("feed_forward_length")}
        return usual | super().settings_in(header, shapes, tables)


class Multimodal(Decoder):
    """Its RoPE shares out the pairs of dimensions among time, height and width. On text, that is plain RoPE."""

    @property
    def sections(self) -> list[int]:
        """Since Qwen3-VL the three take turns. transformers gives time any pairs that height and width leave over.

        llama.cpp would not rotate those at all, so here the turns go on to the last pair.
        """
        return [len(range(first, self.rope_dimensions // 2, 3)) for first in range(3)]

    def header(self) -> Header:
        return super().header() | {_SECTIONS: [*self.sections, 0]}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        settings["rope_parameters"]["mrope_section"] = header[_SECTIONS][:3]
        return settings


class _Vl(Multimodal):
    """transformers has no class for its language model alone, so a GGUF is read back as the text model that it equals.

    That config keeps `mrope_section`, by which it becomes the same architecture again, and still fits its mmproj.
    """

    @classmethod
    def claims(cls, config: Json) -> bool:
        kind = config.get("model_type")
        return kind in cls.model_types[1:] or (kind == cls.model_types[0] and "mrope_section" in config)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        return settings | {"mrope_section": settings["rope_parameters"].pop("mrope_section")}


class _Deepstack(_Vl):
    """Features from inside the vision tower are added to the first layers."""

    defaults = {"rope_theta": 5e5, "max_position_embeddings": 128000, "head_dim": 128}
    header_keys = {"n_deepstack_layers": "num_deepstack_layers"}

    num_deepstack_layers: Count

    @classmethod
    def completed(cls, stated: Json) -> Json:
        taken = (stated.get("vision_config") or {}).get("deepstack_visual_indexes", (8, 16, 24))
        return {"num_deepstack_layers": len(taken)} | super().completed(stated)

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return {"num_deepstack_layers": 0} | super().settings_in(header, shapes, tables)


class Qwen2(_Qwen):
    architecture, model_types, class_name = "qwen2", ["qwen2"], "Qwen2ForCausalLM"
    heads_fill_width = True

    def mixer(self, index: int) -> Routes:
        return self.attention(biases=("attn_q", "attn_k", "attn_v"))


class Qwen2Moe(SharedExpert, Qwen2):
    architecture, model_types, class_name = "qwen2moe", ["qwen2_moe"], "Qwen2MoeForCausalLM"
    defaults = sizes(151936, 2048, 5632, 24, 16, 16, 32768) | {"num_local_experts": 60, "num_experts_per_tok": 4}
    defaults |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
    fixed = {"norm_topk_prob": False}
    needs_head = True

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return super().settings_in(header, shapes, tables) | {"qkv_bias": has_bias(shapes, "attn_q")}


class Qwen2Vl(_Vl, Qwen2):
    architecture, model_types = "qwen2vl", ["qwen2", "qwen2_5_vl_text", "qwen2_5_vl", "qwen2_vl_text", "qwen2_vl"]
    defaults = sizes(152064, 8192, 29568, 80, 64, 8, 32768) | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}

    mrope_section: list[Count] = [16, 24, 24]

    @property
    def sections(self) -> list[int]:
        return self.rope.mrope_section or self.mrope_section

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        if len(self.sections) != 3 or 2 * sum(self.sections) != self.rope_dimensions:
            yield f"Its mrope_section, {self.sections}, is not three numbers that add up to half of its head_dim."


class _HeadNorms(_Qwen):
    def mixer(self, index: int) -> Routes:
        return self.attention() | self.head_norms()


class Qwen3(_HeadNorms):
    architecture, model_types, class_name = "qwen3", ["qwen3"], "Qwen3ForCausalLM"
    defaults = {"head_dim": 128}


class Qwen3Moe(QwenExperts, _HeadNorms):
    architecture, model_types, class_name = "qwen3moe", ["qwen3_moe"], "Qwen3MoeForCausalLM"
    defaults = sizes(151936, 2048, 6144, 24, 32, 4, 32768) | {"norm_topk_prob": False}
    defaults |= {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    fixed = {"norm_topk_prob": True}


class Qwen3Vl(_Deepstack, Qwen3):
    architecture, model_types = "qwen3vl", ["qwen3", "qwen3_vl_text", "qwen3_vl"]


class Qwen3VlMoe(_Deepstack, Qwen3Moe):
    architecture, model_types = "qwen3vlmoe", ["qwen3_moe", "qwen3_vl_moe_text", "qwen3_vl_moe"]
    defaults = sizes(151936, 2048, 5632, 24, 16, 16, 128000) | {"head_dim": None, "tie_word_embeddings": True}
    defaults |= {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}

    @classmethod
    def completed(cls, stated: Json) -> Json:
        """Its class always normalises, whatever the config says."""
        return super().completed(stated) | {"norm_topk_prob": True}

    def feed_forward(self, index: int) -> Routes:
        """The published experts are transposed. As in transformers, only their shapes tell."""
        turned = fused_experts("mlp.experts", *self.expert_sizes, is_transposed=True)
        return self.experts() | either({name: self.experts()[name] for name in turned}, turned)
