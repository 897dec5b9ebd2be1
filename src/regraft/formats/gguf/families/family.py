"""What declares a family: a class whose fields are a model's settings, and whose methods give its header and routes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import ConfigDict

from regraft.errors import RegraftError
from regraft.formats.gguf.families.modules import (
    GATED,
    Routes,
    either,
    fused_experts,
    interleaved,
    linear,
    mlp,
    norms,
    options,
    separate_experts,
    whole,
)
from regraft.formats.gguf.families.settings import FULL, LINEAR, Header, PositiveFloat, Size
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.gguf.routes import Function, Route, Shape
from regraft.formats.jsonfiles import Json, validated
from regraft.results import Record
from regraft.tensors.arrays import Singles

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
SIGMOID_GATING = 2
Shapes = Mapping[str, Shape]
Tables = Mapping[str, Singles]

_MOST_LAYERS, _MOST_EXPERTS = 512, 512
_SYNONYMS = {"swish": "silu"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_pytorch_tanh")
_MISTYPED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_OPTIONAL_BIASES = tuple(f".{name}.bias" for name in (*ATTENTION, "ffn_gate", "ffn_up", "ffn_down"))


class Family(Record):
    """The settings of one model, under transformers' usual names. A subclass adds to the tables of its parents."""

    model_config = ConfigDict(defer_build=True)

    architecture: ClassVar[str]
    """GGUF's name for it."""
    model_types: ClassVar[list[str]]
    """A GGUF is read back as the first."""
    class_name: ClassVar[str]
    defaults: ClassVar[Json] = {}
    """What its config class takes for a field that is left out."""
    aliases: ClassVar[dict[str, str]] = {}
    """Its config's own name for each field here that it calls otherwise."""
    fixed: ClassVar[Json] = {}
    """Config fields for which llama.cpp has only this value."""
    activation: ClassVar[tuple[str, str]] = ("hidden_act", "silu")
    header_keys: ClassVar[dict[str, str]] = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "vocab_size": "vocab_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
    }
    """Each key under the architecture's name that states a field as it is."""
    neutral_keys: ClassVar[Header] = {
        "attention.causal": True,
        "expert_gating_func": 1,
        **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_count"), 0),
        **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1),
        **dict.fromkeys(("rope.scaling.finetuned", "tensor_data_layout", "pooling_type", "nextn_predict_layers")),
        **dict.fromkeys(("expert_shared_feed_forward_length", "attention.sliding_window")),
        **dict.fromkeys(("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")),
    }
    """Further keys that a header may have, each with the value that changes nothing, or None if any will do."""
    prefix: ClassVar[str] = "model."
    stack: ClassVar[str] = "layers"
    embedding: ClassVar[str] = "embed_tokens"
    norm_function: ClassVar[Function] = Function.NONE
    interleaves_rope: ClassVar[bool] = False
    heads_fill_width: ClassVar[bool] = False
    """Whether llama.cpp takes the heads together to be as wide as the model, whatever the header says."""
    needs_head: ClassVar[bool] = False
    """Whether llama.cpp lacks tying for it, so that a tied embedding is stored twice."""
    has_one_table: ClassVar[bool] = False
    """Whether llama.cpp always ties it."""
    unadaptable: ClassVar[list[str]] = []
    """The modules on which llama.cpp ignores a LoRA, or aborts."""
    spare: ClassVar[re.Pattern[str] | None] = None
    """It finds the names of tensors that only pretraining used."""

    stated: Json
    """The whole config, with its defaults."""
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    has_draft: bool = False
    """Whether the GGUF holds a draft head, as one more block."""

    # From a config.

    @classmethod
    def claims(cls, config: Json) -> bool:
        return config.get("model_type") in cls.model_types

    @classmethod
    def of(cls, config: Json, shapes: Shapes, label: str) -> Self:
        """Routes list every layer, expert and reordered row, so no count is believed that `shapes` could not hold."""
        own = {usual: config[name] for usual, name in cls.table("aliases").items() if name in config}
        stated = cls.table("defaults") | config | own
        _require_depth(stated.get("num_hidden_layers"), shapes, label)
        try:
            stated = cls.completed(stated)
        except _MISTYPED as error:
            raise RegraftError(f"The config of {label} is not valid for a {cls.class_name} ({error!r}).") from None
        family = validated(cls, stated | {"stated": stated, "has_draft": False}, f"The config of {label}")
        rows = sum(math.prod(shape[:-1]) for shape in shapes.values())
        for what, count in family.row_counts().items():
            if count > rows:
                raise _damage(label, what)
        if not family.is_consistent():
            raise RegraftError(f"{label} states numbers of layers, heads or experts that do not go together.")
        return family

    @classmethod
    def completed(cls, stated: Json) -> Json:
        """With the fields that follow from others."""
        heads = stated["num_attention_heads"]
        return stated | {
            "num_key_value_heads": stated.get("num_key_value_heads") or heads,
            "head_dim": stated.get("head_dim") or stated["hidden_size"] // heads,
        }

    def row_counts(self) -> dict[str, int]:
        """The sizes for which routes list rows, each by its description."""
        heads = max(self.num_attention_heads, self.num_key_value_heads)
        return {f"{heads:,} attention heads of size {self.head_dim:,}": heads * self.head_dim}

    def is_consistent(self) -> bool:
        return self.num_attention_heads % self.num_key_value_heads == 0

    def inexpressible(self) -> Iterator[str]:
        """Each setting with which llama.cpp would compute something else, or would not load the file."""
        for key, value in self.always().items():
            given = self.stated.get(key, value)
            if (_SYNONYMS.get(str(given), given) or None) != (_SYNONYMS.get(str(value), value) or None):
                yield f"Its {key} is {given!r}, and llama.cpp always takes {value!r}."
        if self.heads_fill_width and self.num_attention_heads * self.head_dim != self.hidden_size:
            yield (
                f"Its {self.num_attention_heads} heads have a head_dim of {self.head_dim}, and llama.cpp loads a "
                f"{self.architecture} only if together they are as wide as the model, {self.hidden_size}."
            )
        if self.num_hidden_layers > _MOST_LAYERS:
            yield f"llama.cpp takes at most {_MOST_LAYERS} layers."

    def always(self) -> Json:
        return dict([self.activation]) | self.table("fixed")

    def notes(self) -> Iterator[str]:
        return iter(())

    @property
    def lacking_window(self) -> int | None:
        """The config's `sliding_window`, if transformers follows it and llama.cpp does not."""
        return None

    # To a GGUF.

    def header(self) -> Header:
        """A value of None is left out."""
        plain = {key: getattr(self, field) for key, field in self.table("header_keys").items()}
        return plain | (
            {"block_count": self.num_hidden_layers + 1, "nextn_predict_layers": 1} if self.has_draft else {}
        )

    def metadata(self) -> Metadata:
        stated = {
            f"{self.architecture}.{key}": np.array(value, bool if type(value[0]) is bool else np.int32)
            if isinstance(value, list)
            else value
            for key, value in self.header().items()
            if value is not None
        }
        return {ARCHITECTURE: self.architecture, **stated}

    def tables(self) -> dict[str, Singles]:
        """The tensors that come from the config."""
        return {}

    def ends(self) -> Routes:
        """The tensors outside the layers, apart from the embedding and the head."""
        return self.norms(output_norm="norm")

    def layer(self, index: int) -> Routes:
        raise NotImplementedError

    def draft(self, prefix: str) -> dict[str, Routes]:
        """The draft head, if llama.cpp has one for this family, by what precedes the names of its sources."""
        return {}

    def is_optional(self, name: str) -> bool:
        return name == HEAD or name.endswith(_OPTIONAL_BIASES)

    def routes(self, stored: Shapes, prefix: str | None = None, head: str = "lm_head") -> dict[str, Route]:
        """A route for every tensor that the model can have. `stored` shows which layout a checkpoint has."""
        prefix = self.prefix if prefix is None else prefix
        table = self.vocab_size, self.hidden_size
        parts: list[tuple[str, str, Routes]] = [
            ("", prefix, {EMBEDDING: whole(f"{self.embedding}.weight", *table)} | self.ends()),
            ("", "", {HEAD: whole(f"{head}.weight", *table)}),
        ]
        for index in range(self.num_hidden_layers):
            parts.append((f"blk.{index}.", f"{prefix}{self.stack}.{index}.", self.layer(index)))
        return _placed(parts, stored) | (self.draft_routes(stored, prefix) if self.has_draft else {})

    def draft_routes(self, stored: Shapes, prefix: str) -> dict[str, Route]:
        block = f"blk.{self.num_hidden_layers}."
        return _placed([(block, inside, routes) for inside, routes in self.draft(prefix).items()], stored)

    def with_draft(self) -> Self:
        return self.model_copy(update={"has_draft": bool(self.draft(self.prefix))})

    def norms(self, size: int | None = None, /, **modules: str) -> Routes:
        return norms(size or self.hidden_size, self.norm_function, **modules)

    def attention(
        self, module: str = "self_attn", *, biases: tuple[str, ...] = (), output: str = "o_proj", factor: float = 1.0
    ) -> Routes:
        """`factor` is for the queries."""
        width, size, routes = self.hidden_size, self.head_dim, Routes()
        for part in "qkv":
            name, heads = f"attn_{part}", self.num_attention_heads if part == "q" else self.num_key_value_heads
            rows = interleaved(heads, size) if self.interleaves_rope and part != "v" else None
            how: dict[str, Any] = {"bias": name in biases, "rows": rows, "factor": factor if part == "q" else 1.0}
            routes |= linear(name, f"{module}.{part}_proj", heads * size, width, **how)
        inputs = self.num_attention_heads * size
        return routes | linear("attn_output", f"{module}.{output}", width, inputs, bias="attn_output" in biases)

    def head_norms(self) -> Routes:
        return self.norms(self.head_dim, attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")

    def feed_forward(self, index: int) -> Routes:
        return mlp("mlp", self.hidden_size, self.intermediate_size)

    # From a GGUF.

    @classmethod
    def reads(cls, header: Header) -> bool:
        """Of the families that share an architecture, whether this is the header's."""
        return issubclass(cls, Experts) == bool(header.get("expert_count"))

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        """Those with which transformers computes what llama.cpp does, under the names of the fields here."""
        settings = {field: header[key] for key, field in cls.table("header_keys").items() if header.get(key)}
        # A converter may list a size for each layer though all have the same.
        settings |= {field: one[0] for field, one in settings.items() if isinstance(one, list) and len(set(one)) == 1}
        settings["num_hidden_layers"] = header["block_count"] - max(header.get("nextn_predict_layers", 0), 0)
        settings |= {"vocab_size": shapes.get(EMBEDDING, (0,))[0], "tie_word_embeddings": HEAD not in shapes}
        settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
        settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
        return settings

    @classmethod
    def config_in(cls, header: Header, shapes: Shapes, tables: Tables, label: str) -> Json:
        _require_depth(header.get("block_count"), shapes, label)
        try:
            settings = dict([cls.activation]) | cls.table("fixed") | cls.settings_in(header, shapes, tables)
        except _MISTYPED as error:
            cause = f"lacks {error}" if isinstance(error, KeyError) else f"has a value that makes no sense ({error})"
            raise RegraftError(f"{label} cannot be read as a {cls.class_name}: its header {cause}.") from None
        named = {"model_type": cls.model_types[0], "architectures": [cls.class_name]}
        return named | {cls.table("aliases").get(field, field): value for field, value in settings.items()}

    def unfollowed(self, header: Header) -> list[str]:
        """The keys that may change what llama.cpp computes, and that this model's config does not carry over."""
        own, neutral = self.header(), self.table("neutral_keys")
        return [
            key
            for key, value in header.items()
            if key not in own and not (key in neutral and neutral[key] in (None, value))
        ]

    @classmethod
    def table(cls, name: str) -> dict[str, Any]:
        """One of the class's tables, with the entries of its parents."""
        parts = (vars(parent).get(name, {}) for parent in reversed(cls.__mro__))
        return {key: value for part in parts for key, value in part.items()}


class Mixed(Family):
    """Its layers are of several kinds."""

    layer_types: list[str]

    @property
    def needed_types(self) -> list[str]:
        """llama.cpp keeps a cache for each of these, and aborts if no layer uses one."""
        return [FULL, LINEAR]

    def is_consistent(self) -> bool:
        return super().is_consistent() and len(self.layer_types) == self.num_hidden_layers

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        for kind in self.needed_types:
            if kind not in self.layer_types:
                yield f"It has no {kind} layer, and llama.cpp aborts on a {self.architecture} without one."


class Experts(Family):
    header_keys = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}

    num_local_experts: Size
    num_experts_per_tok: Size

    @property
    def expert_width(self) -> int:
        return self.intermediate_size

    def row_counts(self) -> dict[str, int]:
        count, width = self.num_local_experts, self.expert_width
        return super().row_counts() | {f"{count:,} experts of width {width:,} in each layer": count * width}

    def is_consistent(self) -> bool:
        return super().is_consistent() and self.num_experts_per_tok <= self.num_local_experts

    def always(self) -> Json:
        # Where every expert is chosen, their softmax sums to one already.
        is_moot = self.num_experts_per_tok == self.num_local_experts and "expert_gating_func" not in self.header()
        return {key: value for key, value in super().always().items() if not (is_moot and key == "norm_topk_prob")}

    def inexpressible(self) -> Iterator[str]:
        yield from super().inexpressible()
        if self.num_local_experts > _MOST_EXPERTS:
            yield f"llama.cpp takes at most {_MOST_EXPERTS} experts."

    @property
    def expert_sizes(self) -> tuple[int, int, int]:
        return self.num_local_experts, self.hidden_size, self.expert_width

    def router(self, module: str, *, bias: bool = False) -> Routes:
        return linear("ffn_gate_inp", module, self.num_local_experts, self.hidden_size, bias=bias)

    def experts(self, module: str = "mlp", names: Mapping[str, str] = GATED) -> Routes:
        """The router, and experts that are stored one by one, or fused as transformers holds them."""
        inside, sizes = f"{module}.experts", self.expert_sizes
        return self.router(f"{module}.gate") | either(
            separate_experts(inside, *sizes, names), fused_experts(inside, *sizes)
        )


class NarrowExperts(Experts):
    """Their width is not that of a dense MLP."""

    header_keys = {"expert_feed_forward_length": "moe_intermediate_size"}

    moe_intermediate_size: Size

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size

    @classmethod
    def settings_in(cls, header: Header, shapes: Shapes, tables: Tables) -> Json:
        """Early files leave the width to the tensors."""
        widths = (shape[-1] for name, shape in shapes.items() if name.endswith(".ffn_down_exps.weight"))
        return {"moe_intermediate_size": next(widths, None)} | super().settings_in(header, shapes, tables)


def has_bias(shapes: Shapes, *modules: str) -> bool:
    return any(name.endswith(tuple(f".{module}.bias" for module in modules)) for name in shapes)


def _placed(parts: list[tuple[str, str, Routes]], stored: Shapes) -> dict[str, Route]:
    """Each part has what precedes its names in the GGUF, and what precedes those of its sources."""
    return {
        block + name: _chosen(options(layouts), inside, stored)
        for block, inside, routes in parts
        for name, layouts in routes.items()
    }


def _chosen(layouts: tuple[Route, ...], inside: str, stored: Shapes) -> Route:
    """The first layout that the checkpoint has; failing that, one that it has in another shape."""

    def likeness(route: Route) -> tuple[bool, bool]:
        source, shape = next(iter(route.sources.items()))
        return stored.get(inside + source) == shape, inside + source in stored

    route = max(layouts, key=likeness)
    return replace(route, sources={inside + source: shape for source, shape in route.sources.items()})


def _require_depth(depth: object, shapes: Shapes, label: str) -> None:
    if type(depth) is int and depth > len(shapes):
        raise _damage(label, f"{depth:,} layers")


def _damage(label: str, stated: str) -> RegraftError:
    return RegraftError(f"{label} states {stated}, more than it has weights for, so it is damaged.")
