"""GPT-2: learned positions, layer norms, and Conv1D layers that hold their weights transposed."""

from regraft.formats.gguf.families.family import HEAD, Family, Shapes, Tables
from regraft.formats.gguf.families.modules import Routes, whole
from regraft.formats.gguf.families.settings import Header, sizes
from regraft.formats.gguf.routes import Route
from regraft.formats.jsonfiles import Json


class Gpt2(Family):
    architecture, model_types, class_name = "gpt2", ["gpt2"], "GPT2LMHeadModel"
    defaults = sizes(50257, 768, 0, 12, 12, None, 1024) | {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    aliases = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "intermediate_size": "n_inner",
        "rms_norm_eps": "layer_norm_epsilon",
    }
    activation = ("activation_function", "gelu_new")
    fixed = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    header_keys = {"attention.layer_norm_epsilon": "rms_norm_eps"}
    prefix, stack, embedding = "transformer.", "h", "wte"
    unadaptable = ["position_embd"]

    @classmethod
    def completed(cls, stated: Json) -> Json:
        stated |= {"intermediate_size": stated["intermediate_size"] or 4 * stated["hidden_size"]}
        return super().completed(stated | {"num_key_value_heads": None, "head_dim": None})

    def is_optional(self, name: str) -> bool:
        return name == HEAD

    def ends(self) -> Routes:
        positions = whole("wpe.weight", self.max_position_embeddings, self.hidden_size)
        return {"position_embd.weight": positions} | self._layer_norm("output_norm", "ln_f")

    def layer(self, index: int) -> Routes:
        width, inner = self.hidden_size, self.intermediate_size
        return (
            self._layer_norm("attn_norm", "ln_1")
            | _conv1d("attn_qkv", "attn.c_attn", 3 * width, width)
            | _conv1d("attn_output", "attn.c_proj", width, width)
            | self._layer_norm("ffn_norm", "ln_2")
            | _conv1d("ffn_up", "mlp.c_fc", inner, width)
            | _conv1d("ffn_down", "mlp.c_proj", width, inner)
        )

    def _layer_norm(self, name: str, module: str) -> Routes:
        return {f"{name}.{part}": whole(f"{module}.{part}", self.hidden_size) for part in ("weight", "bias")}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        return {field: value for field, value in settings.items() if field not in ("num_key_value_heads", "head_dim")}


def _conv1d(name: str, module: str, outputs: int, inputs: int) -> Routes:
    return {
        f"{name}.weight": Route({f"{module}.weight": (inputs, outputs)}, (outputs, inputs), is_transposed=True),
        f"{name}.bias": whole(f"{module}.bias", outputs),
    }
