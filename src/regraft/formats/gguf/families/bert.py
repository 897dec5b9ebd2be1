"""BERT and its kin, which llama.cpp runs as embedders and as classifiers."""

import re
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from regraft.formats.gguf.families.family import HEAD, Family, Shapes, Tables
from regraft.formats.gguf.families.modules import Routes, linear, mlp, options, whole
from regraft.formats.gguf.families.settings import (
    FULL,
    SLIDING,
    Count,
    Header,
    PositiveFloat,
    Size,
    rope_section,
    sizes,
)
from regraft.formats.gguf.file import Metadata
from regraft.formats.gguf.routes import Route, order
from regraft.formats.jsonfiles import Json
from regraft.tensors.arrays import Singles

CLASSIFIER, LABELS = "cls.output.weight", "classifier.output_labels"
_POSITIONS, _TYPES = "position_embd.weight", "token_types.weight"
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


def labels_in(config: Json) -> list[str]:
    """Those of a sequence classifier, in order. Any other model has none."""
    if "ForSequenceClassification" not in str(config.get("architectures")):
        return []
    named = config.get("id2label")
    named = {str(place): label for place, label in named.items()} if isinstance(named, dict) else {}
    return [str(named.get(str(place), f"LABEL_{place}")) for place in range(len(named) or 2)]


class Bidirectional(Family):
    activation = ("hidden_act", "gelu")
    defaults = {"tie_word_embeddings": True}
    aliases = {"rms_norm_eps": "layer_norm_eps"}
    header_keys = {"attention.layer_norm_epsilon": "rms_norm_eps"}
    heads_fill_width = True
    unadaptable = ["position_embd", "token_types", "cls", "cls.output"]
    has_classifier: ClassVar[bool] = True
    """Whether llama.cpp computes its classifier."""

    labels: list[str]
    type_vocab_size: Size = 1

    @classmethod
    def completed(cls, stated: Json) -> Json:
        key, usual = cls.activation
        if usual == "gelu" and stated.get(key) in _TANH_GELUS:  # llama.cpp computes both forms as this one.
            stated |= {key: usual}
        return super().completed(stated | {"num_key_value_heads": None, "labels": labels_in(stated)})

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        if self.labels and not self.has_classifier:
            yield "llama.cpp does not compute this family's classifier."

    def header(self) -> Header:
        return super().header() | {"attention.causal": False}

    def metadata(self) -> Metadata:
        labels = {f"{self.architecture}.{LABELS}": self.labels} if self.labels else {}
        return super().metadata() | labels | {"tokenizer.ggml.token_type_count": self.type_vocab_size}

    def is_optional(self, name: str) -> bool:
        return False

    def routes(self, stored: Shapes, prefix: str | None = None, head: str = "lm_head") -> dict[str, Route]:
        prefix = prefix if prefix is not None else self.prefix if self.labels else ""
        routes = {name: route for name, route in super().routes(stored, prefix, head).items() if name != HEAD}
        if not self.labels:
            return routes
        return routes | {name: options(route)[0] for name, route in self.classifier(prefix).items()}

    def classifier(self, prefix: str) -> Routes:
        """`prefix` precedes the names inside the model that it is on."""
        raise NotImplementedError

    def _layer_norm(self, name: str, module: str) -> Routes:
        """The first checkpoints have TensorFlow's names."""
        return {
            f"{name}.{part}": tuple(whole(f"{module}.{source}", self.hidden_size) for source in (part, early))
            for part, early in (("weight", "gamma"), ("bias", "beta"))
        }

    def _square(self, name: str, module: str, *, bias: bool = True) -> Routes:
        return linear(name, module, self.hidden_size, self.hidden_size, bias=bias)

    def _scores(self, module: str) -> Routes:
        return linear("cls.output", module, len(self.labels), self.hidden_size, bias=True)

    def _types(self) -> Routes:
        return {_TYPES: whole("embeddings.token_type_embeddings.weight", self.type_vocab_size, self.hidden_size)}

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        settings = super().settings_in(header, shapes, tables)
        settings = {field: settings[field] for field in settings if field not in ("num_key_value_heads", "head_dim")}
        if _TYPES in shapes:
            settings["type_vocab_size"] = shapes[_TYPES][0]
        if CLASSIFIER in shapes:
            settings["architectures"] = [cls.class_name.replace("Model", "ForSequenceClassification")]
            settings["id2label"] = {str(place): label for place, label in enumerate(header.get(LABELS, ["LABEL_0"]))}
        return settings

    def unfollowed(self, header: Header) -> list[str]:
        return [key for key in super().unfollowed(header) if key != LABELS]


class Bert(Bidirectional):
    architecture, model_types, class_name = "bert", ["bert"], "BertModel"
    defaults = sizes(30522, 768, 3072, 12, 12, None, 512) | {"rms_norm_eps": 1e-12, "type_vocab_size": 2}
    fixed = {"position_embedding_type": "absolute", "is_decoder": False}
    prefix, stack, embedding = "bert.", "encoder.layer", "embeddings.word_embeddings"
    spare = re.compile(r"(^|\.)pooler\.|^(cls|lm_head)\.")

    def ends(self) -> Routes:
        return self._positions() | self._types() | self._layer_norm("token_embd_norm", "embeddings.LayerNorm")

    def layer(self, index: int) -> Routes:
        return (
            self._square("attn_q", "attention.self.query")
            | self._square("attn_k", "attention.self.key")
            | self._square("attn_v", "attention.self.value")
            | self._square("attn_output", "attention.output.dense")
            | self._layer_norm("attn_output_norm", "attention.output.LayerNorm")
            | linear("ffn_up", "intermediate.dense", self.intermediate_size, self.hidden_size, bias=True)
            | linear("ffn_down", "output.dense", self.hidden_size, self.intermediate_size, bias=True)
            | self._layer_norm("layer_output_norm", "output.LayerNorm")
        )

    def classifier(self, prefix: str) -> Routes:
        return self._square("cls", f"{prefix}pooler.dense") | self._scores("classifier")

    def _positions(self) -> Routes:
        table = "embeddings.position_embeddings.weight"
        return {_POSITIONS: whole(table, self.max_position_embeddings, self.hidden_size)}


class Roberta(Bert):
    """Its positions count from past its padding id. Without the rows before those, it is a BERT."""

    model_types, class_name = ["roberta", "xlm-roberta", "camembert"], "RobertaModel"
    defaults = {"vocab_size": 50265, "pad_token_id": 1}
    prefix = "roberta."

    pad_token_id: Count

    def row_counts(self) -> dict[str, int]:
        return super().row_counts() | {f"{self.max_position_embeddings:,} positions": self.max_position_embeddings}

    def is_consistent(self) -> bool:
        return super().is_consistent() and len(self._used_positions) > 0

    def metadata(self) -> Metadata:
        return super().metadata() | {f"{self.architecture}.context_length": len(self._used_positions)}

    def classifier(self, prefix: str) -> Routes:
        return self._square("cls", "classifier.dense") | self._scores("classifier.out_proj")

    @property
    def _used_positions(self) -> range:
        return range(self.pad_token_id + 1, self.max_position_embeddings)

    def _positions(self) -> Routes:
        (table,), rows = options(super()._positions()[_POSITIONS]), self._used_positions
        return {_POSITIONS: Route(table.sources, (len(rows), self.hidden_size), rows=order(rows))}


class DistilBert(Bert):
    """With a token type of zeros, it is a BERT."""

    model_types, class_name = ["distilbert"], "DistilBertModel"
    defaults = {"num_hidden_layers": 6}
    aliases = {
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
    }
    activation = ("activation", "gelu")
    prefix, stack = "distilbert.", "transformer.layer"
    spare = re.compile(r"^vocab_")
    has_classifier = False  # It has a ReLU where llama.cpp has tanh.

    @classmethod
    def completed(cls, stated: Json) -> Json:
        return super().completed(stated | {"type_vocab_size": 1, "rms_norm_eps": 1e-12})

    def tables(self) -> dict[str, Singles]:
        return {_TYPES: np.zeros((1, self.hidden_size), np.float32)}

    def ends(self) -> Routes:
        return {name: route for name, route in super().ends().items() if name != _TYPES}

    def layer(self, index: int) -> Routes:
        routes = mlp("ffn", self.hidden_size, self.intermediate_size, {"up": "lin1", "down": "lin2"}, bias=True)
        for name, module in {"q": "q", "k": "k", "v": "v", "output": "out"}.items():
            routes |= self._square(f"attn_{name}", f"attention.{module}_lin")
        routes |= self._layer_norm("attn_output_norm", "sa_layer_norm")
        return routes | self._layer_norm("layer_output_norm", "output_layer_norm")


class _Rotary(Bidirectional):
    header_keys = {"rope.freq_base": "rope_theta"}
    neutral_keys = {"rope.scaling.type": "none"}

    rope_theta: PositiveFloat

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        # Dynamic RoPE begins to scale only past the context length.
        kinds = {rope_section(self.stated, layers).get("rope_type", "default") for layers in (FULL, SLIDING)}
        if scaled := kinds - {"default", "dynamic"}:
            yield f"It has {min(scaled)} RoPE, which regraft does not write for this family."


class NomicBert(_Rotary):
    """Its published configs have the names that its makers' own code reads, beside or in place of transformers'."""

    architecture, model_types, class_name = "nomic-bert", ["nomic_bert"], "NomicBertModel"
    defaults = sizes(30528, 768, 3072, 12, 12, None, 2048) | {"rms_norm_eps": 1e-12, "type_vocab_size": 2}
    activation = ("hidden_act", "silu")
    fixed = {"activation_function": "swiglu", "rotary_emb_fraction": 1.0}
    fixed |= dict.fromkeys(("rotary_emb_interleaved", "prenorm", "causal"), False)
    prefix, stack, embedding = "nomic_bert.", "encoder.layers", "embeddings.word_embeddings"
    spare = Bert.spare
    has_classifier = False

    @classmethod
    def completed(cls, stated: Json) -> Json:
        own = {"hidden_size": "n_embd", "intermediate_size": "n_inner", "num_hidden_layers": "n_layer"}
        own |= {"num_attention_heads": "n_head"}
        theta = rope_section(stated).get("rope_theta") or stated.get("rotary_emb_base") or 1000.0
        named = {usual: stated[name] for usual, name in own.items() if stated.get(name)}
        return super().completed(stated | named | {"rope_theta": theta})

    def ends(self) -> Routes:
        return self._types() | self._layer_norm("token_embd_norm", "emb_ln")

    def layer(self, index: int) -> Routes:
        return (
            linear("attn_qkv", "attn.Wqkv", 3 * self.hidden_size, self.hidden_size)
            | self._square("attn_output", "attn.out_proj", bias=False)
            | self._layer_norm("attn_output_norm", "norm1")
            | mlp("mlp", self.hidden_size, self.intermediate_size, {"up": "fc11", "gate": "fc12", "down": "fc2"})
            | self._layer_norm("layer_output_norm", "norm2")
        )


class ModernBert(_Rotary):
    architecture, model_types, class_name = "modern-bert", ["modernbert"], "ModernBertModel"
    defaults = sizes(50368, 768, 1152, 22, 12, None, 8192) | {"rms_norm_eps": 1e-5, "local_attention": 128}
    defaults |= {"rope_theta": 160_000.0, "local_rope_theta": 10_000.0, "global_attn_every_n_layers": 3}
    aliases = {"rms_norm_eps": "norm_eps", "rope_theta": "global_rope_theta"}
    activation = ("hidden_activation", "gelu")
    header_keys = {
        "rope.freq_base_swa": "local_rope_theta",
        "attention.sliding_window": "local_attention",
        "attention.sliding_window_pattern": "global_attn_every_n_layers",
    }
    neutral_keys = {"hidden_activation": "gelu", "classifier.pooling_type": 1, "classifier.activation": "gelu"}
    embedding = "embeddings.tok_embeddings"
    spare = re.compile(r"^(head|decoder)\.")

    local_rope_theta: PositiveFloat
    local_attention: Size
    global_attn_every_n_layers: Size

    @classmethod
    def completed(cls, stated: Json) -> Json:
        stated |= {"rope_theta": rope_section(stated)["rope_theta"]}
        stated |= {"local_rope_theta": rope_section(stated, SLIDING).get("rope_theta", stated["local_rope_theta"])}
        if kinds := stated.get("layer_types"):
            stated["global_attn_every_n_layers"] = [*kinds[1:], FULL].index(FULL) + 1
        return super().completed(stated)

    def always(self) -> Json:
        return super().always() | ({"classifier_activation": "gelu"} if self.labels else {})

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        kinds, period = self.stated.get("layer_types") or (), self.global_attn_every_n_layers
        if any((kind == FULL) != (layer % period == 0) for layer, kind in enumerate(kinds)):
            yield "Its layer_types do not repeat with one period, which is all that llama.cpp can state."
        if self.labels and self.stated.get("classifier_pooling") != "mean":
            yield "Its classifier reads the first token, and llama.cpp's reads the mean of all."

    def ends(self) -> Routes:
        return self.norms(token_embd_norm="embeddings.norm", output_norm="final_norm")

    def layer(self, index: int) -> Routes:
        width, inner = self.hidden_size, self.intermediate_size
        return (
            (self.norms(attn_norm="attn_norm") if index else {})
            | linear("attn_qkv", "attn.Wqkv", 3 * width, width)
            | self._square("attn_output", "attn.Wo", bias=False)
            | self.norms(ffn_norm="mlp_norm")
            | linear("ffn_up", "mlp.Wi", 2 * inner, width)
            | linear("ffn_down", "mlp.Wo", width, inner)
        )

    def classifier(self, prefix: str) -> Routes:
        norm = self.norms(**{"cls.norm": "head.norm"})
        return self._square("cls", "head.dense", bias=False) | norm | self._scores("classifier")

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        return super().settings_in(header, shapes, tables) | {"classifier_pooling": "mean"}
