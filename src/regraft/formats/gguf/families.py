"""The families of models that regraft maps to GGUF and back: their tensors' names and layouts, and their settings."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from regraft.errors import RegraftError
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.gguf.routes import Function, Route, Shape, order
from regraft.formats.jsonfiles import Json, validated
from regraft.results import Record
from regraft.tensors.arrays import Singles

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_ENDS = {"token_embd": "embed_tokens", "output_norm": "norm"}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_ATTENTION = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"} | {"attn_output": "self_attn.o_proj"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_MLP = {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_GEMMA_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
_GEMMA_NORMS |= {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_FUSED_EXPERTS = {"ffn_gate_exps": "gate_up_proj", "ffn_up_exps": "gate_up_proj", "ffn_down_exps": "down_proj"}


def _experts(module: str, *names: str) -> dict[str, str]:
    stacks = {stack: f"{module}.experts.*.{name}" for stack, name in zip(_FUSED_EXPERTS, names, strict=True)}
    return {"ffn_gate_inp": f"{module}.gate", **stacks}


@dataclass(frozen=True)
class Family:
    architecture: str
    """GGUF's name for it."""
    class_name: str
    layer: Mapping[str, str]
    """Each module of a layer, by its GGUF name."""
    defaults: Json = field(default_factory=dict)
    """What its config class takes for a field that is left out, where `Hyperparameters` takes something else."""
    fixed: Json = field(default_factory=lambda: {"hidden_act": "silu"})
    """Config fields for which llama.cpp has only this value."""
    biases: Container[str] = ()
    """The modules that always have a bias."""
    bias_flags: Mapping[str, Container[str]] = field(default_factory=dict)
    """Config fields that give further modules a bias, which llama.cpp reads."""
    ends: Mapping[str, str] = field(default_factory=lambda: _ENDS)
    """The modules outside the layers, apart from the head."""
    prefix: str = "model."
    stack: str = "layers"
    interleaves_rope: bool = False
    norms: Function = Function.NONE
    is_transposed: bool = False
    window_period: int | None = None
    """Where llama.cpp has sliding windows for it: every layer has one, but for each layer of this period."""
    wide_depth: int | None = None
    """Gemma's attention is scaled by its head size, but at this depth llama.cpp takes width / heads for that."""


_LLAMA = Family("llama", "LlamaForCausalLM", _NORMS | _ATTENTION | _MLP, interleaves_rope=True)
_GEMMA_DEFAULTS = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
_GEMMA_DEFAULTS |= {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
_GPT2_LAYER = {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
_GPT2_LAYER |= {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
_GRANITE_SCALES = {"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"}
_GRANITE_SCALES |= {"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"}
_GRANITE_EXPERTS = {"ffn_gate_inp": "block_sparse_moe.router.layer", "ffn_down_exps": "block_sparse_moe.output_linear"}
_GRANITE_EXPERTS |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "block_sparse_moe.input_linear")
FAMILIES = {
    "granite": replace(
        _LLAMA,
        architecture="granite",
        class_name="GraniteForCausalLM",
        defaults=dict.fromkeys(_GRANITE_SCALES.values(), 1.0),
        bias_flags={"attention_bias": _ATTENTION, "mlp_bias": _MLP},
    ),
    "granitemoe": replace(
        _LLAMA,
        architecture="granitemoe",
        class_name="GraniteMoeForCausalLM",
        layer=_NORMS | _ATTENTION | _GRANITE_EXPERTS,
        defaults=dict.fromkeys(_GRANITE_SCALES.values(), 1.0) | {"num_local_experts": 8, "num_experts_per_tok": 2},
        bias_flags={"attention_bias": _ATTENTION},
    ),
    "llama": replace(_LLAMA, bias_flags={"attention_bias": _ATTENTION, "mlp_bias": _MLP}),
    "mistral": replace(
        _LLAMA, class_name="MistralForCausalLM", defaults={"num_key_value_heads": 8, "sliding_window": 4096}
    ),
    "mixtral": replace(
        _LLAMA,
        class_name="MixtralForCausalLM",
        layer=_NORMS | _ATTENTION | _experts("block_sparse_moe", "w1", "w3", "w2"),
        defaults={"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM", _NORMS | _ATTENTION | _MLP, biases=("attn_q", "attn_k", "attn_v")),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", _NORMS | _ATTENTION | _HEAD_NORMS | _MLP, {"head_dim": 128}),
    "qwen3_moe": Family(
        "qwen3moe",
        "Qwen3MoeForCausalLM",
        _NORMS | _ATTENTION | _HEAD_NORMS | _experts("mlp", "gate_proj", "up_proj", "down_proj"),
        {"norm_topk_prob": False, "num_key_value_heads": 4, "num_local_experts": 128, "num_experts_per_tok": 8},
        {"hidden_act": "silu", "norm_topk_prob": True},
    ),
    "gemma2": Family(
        "gemma2",
        "Gemma2ForCausalLM",
        _GEMMA_NORMS | _ATTENTION | _MLP,
        _GEMMA_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _GEMMA_FIXED,
        norms=Function.PLUS_ONE,
        window_period=2,
        wide_depth=46,
    ),
    "gemma3_text": Family(
        "gemma3",
        "Gemma3ForCausalLM",
        _GEMMA_NORMS | _ATTENTION | _HEAD_NORMS | _MLP,
        _GEMMA_DEFAULTS
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        _GEMMA_FIXED | {"attn_logit_softcapping": None},
        norms=Function.PLUS_ONE,
        window_period=6,
        wide_depth=62,
    ),
    "phi3": Family(
        "phi3",
        "Phi3ForCausalLM",
        _NORMS
        | {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"}
        | {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"},
        {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    ),
    "gpt2": Family(
        "gpt2",
        "GPT2LMHeadModel",
        _GPT2_LAYER,
        {"rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        biases={*_GPT2_LAYER, "output_norm"},
        ends={"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
        prefix="transformer.",
        stack="h",
        is_transposed=True,
    ),
}
"""By `model_type`."""

Size = Annotated[int, Field(gt=0, lt=1 << 31)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Rope(Record):
    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    long_factor: list[float] | None = None
    short_factor: list[float] | None = None
    attention_factor: float | None = None


class Hyperparameters(Record):
    """What a config and a GGUF header both state, under transformers' usual names."""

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
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    num_local_experts: Size | None = None
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    sliding_window: Size | None = None
    sliding_window_pattern: Size | None = None
    layer_types: list[str] | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    rope_local_base_freq: PositiveFloat | None = None
    attention_multiplier: PositiveFloat | None = None
    embedding_multiplier: PositiveFloat | None = None
    residual_multiplier: PositiveFloat | None = None
    logits_scaling: PositiveFloat | None = None
    rope: Rope

    @property
    def rope_dimensions(self) -> int:
        return int(self.head_dim * self.rope.partial_rotary_factor)


KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
    **_GRANITE_SCALES,
}
"""Each key under the architecture's name, and the field of a config that it stands for."""
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
}
_LAYER_NORM_KEY = "attention.layer_norm_epsilon"
_GPT2_FIELDS = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
_GPT2_FIELDS |= {"max_position_embeddings": "n_positions", "intermediate_size": "n_inner"}
_GPT2_FIELDS |= {"rms_norm_eps": "layer_norm_epsilon"}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_SYNONYMS = {"swish": "silu"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "gelu_pytorch_tanh")
# A header may state these, as long as it is with the value that changes nothing.
_NEUTRAL_KEYS = {
    "attention.causal": True,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_gating_func": 1,
}
_NEUTRAL_KEYS |= {f"rope.scaling.yarn_{key}": value for key, value in _YARN_DEFAULTS.items()}
_NEUTRAL_KEYS |= {"rope.scaling.yarn_attn_factor": 1, "expert_shared_count": 0, "nextn_predict_layers": 0}
_IDLE_KEYS = ("rope.scaling.finetuned", "tensor_data_layout", "expert_shared_feed_forward_length", "pooling_type")
_LONGROPE_TABLES = {"rope_factors_long.weight": "long_factor", "rope_factors_short.weight": "short_factor"}
_LLAMA3_TABLE = "rope_freqs.weight"
ROPE_TABLES = (_LLAMA3_TABLE, *_LONGROPE_TABLES)


def with_usual_names(config: Json) -> Json:
    """A config with the fields that go by several names also under the one that `Hyperparameters` has."""
    others = _GPT2_FIELDS | {"num_local_experts": "num_experts"}
    return {usual: config[other] for usual, other in others.items() if other in config} | config


def rope_section(config: Json, layer_type: str = "full_attention") -> Json:
    """The rotary settings of one kind of layer, wherever this version of transformers put them."""
    stated = config.get("rope_parameters") or config.get("rope_scaling")
    stated = stated if isinstance(stated, dict) else {}
    if layer_type != "full_attention":
        return {"rope_theta": config.get("rope_local_base_freq")} | (stated.get(layer_type) or {})
    stated = stated.get(layer_type, stated)
    beside = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    section = {key: config.get(key) for key in beside} | {"rope_type": stated.get("type")} | stated
    if section["rope_type"] == "su":
        section["rope_type"] = "longrope"
    return {key: value for key, value in section.items() if value is not None}


def hyperparameters_of(family: Family, config: Json, label: str) -> Hyperparameters:
    stated = family.defaults | with_usual_names(config)
    width, heads = stated.get("hidden_size"), stated.get("num_attention_heads")
    stated["num_key_value_heads"] = stated.get("num_key_value_heads") or heads
    if type(width) is int and type(heads) is int and heads > 0:
        stated["head_dim"] = stated.get("head_dim") or width // heads
        stated["intermediate_size"] = stated.get("intermediate_size") or 4 * width
    if family.architecture.startswith("qwen"):
        stated["sliding_window"] = stated.get("sliding_window", 4096) if stated.get("use_sliding_window") else None
    elif family.class_name in ("LlamaForCausalLM", "GPT2LMHeadModel"):  # They ignore one that a config has kept.
        stated["sliding_window"] = None
    if "rope_local_base_freq" in family.defaults:
        stated["rope_local_base_freq"] = rope_section(stated, "sliding_attention")["rope_theta"]
    if "ffn_gate_inp" not in family.layer:
        stated |= dict.fromkeys(("num_local_experts", "num_experts_per_tok", "moe_intermediate_size"))
    return validated(Hyperparameters, stated | {"rope": rope_section(stated)}, f"The config of {label}")


def plausible_sizes(family: Family, config: Json, shapes: Mapping[str, Shape], label: str) -> Hyperparameters:
    """Routes list every layer, expert and reordered row, so no count is believed that these tensors could not hold."""
    sizes = hyperparameters_of(family, config, label)
    rows = sum(math.prod(shape[:-1]) for shape in shapes.values())
    longest = max((size for shape in shapes.values() for size in shape), default=0)
    layers, heads = sizes.num_hidden_layers, max(sizes.num_attention_heads, sizes.num_key_value_heads)
    experts, width = sizes.num_local_experts or 0, sizes.moe_intermediate_size or sizes.intermediate_size
    counts = {
        f"{layers:,} layers": (layers, len(shapes)),
        f"{heads:,} attention heads of size {sizes.head_dim:,}": (heads * sizes.head_dim, longest),
        f"{experts:,} experts of width {width:,} in each layer": (layers * experts * width, rows),
    }
    for stated, (count, most) in counts.items():
        if count > most:
            raise RegraftError(f"{label} states {stated}, more than it has weights for, so it is damaged.")
    if sizes.num_attention_heads % sizes.num_key_value_heads or (sizes.num_experts_per_tok or 0) > experts:
        raise RegraftError(f"{label} states numbers of heads or experts that do not go together, so it is damaged.")
    return sizes


def inexpressible(family: Family, config: Json, sizes: Hyperparameters) -> Iterator[str]:
    """Each setting of a config with which llama.cpp would compute something else."""
    stated = family.defaults | config
    for key, value in family.fixed.items():
        given = stated.get(key, value)
        # Where every expert is chosen, their weights sum to one already.
        is_moot = key == "norm_topk_prob" and sizes.num_experts_per_tok == sizes.num_local_experts
        if (_SYNONYMS.get(str(given), given) or None) != _SYNONYMS.get(value, value or None) and not is_moot:
            yield f"Its {key} is {stated[key]!r}, and llama.cpp always takes {value!r}."
    rope, is_phi = sizes.rope, family.architecture == "phi3"
    kinds = ["longrope"] if is_phi else ["linear", "yarn", "llama3"] if family.interleaves_rope else ["linear", "yarn"]
    lengths = {len(rope.long_factor or ()), len(rope.short_factor or ())}
    if rope.rope_type not in ("default", "dynamic", *kinds):
        yield f"llama.cpp has no {rope.rope_type} RoPE for this family."
    elif rope.rope_type in ("linear", "yarn", "llama3") and rope.factor is None:
        yield f"Its {rope.rope_type} RoPE has no factor."
    elif rope.rope_type == "longrope" and lengths != {sizes.rope_dimensions // 2}:
        yield "Its long_factor and short_factor do not have one number for each pair of rotated dimensions."
    if rope.rope_type == "yarn" and rope.factor:
        yield from (
            f"Its YaRN sets {key}, which llama.cpp does not read for this family." for key in _unusual_yarn(stated)
        )
    if rope_section(stated, "sliding_attention").get("rope_type", "default") != "default":
        yield "Its sliding layers have scaled RoPE, which llama.cpp applies only to the others."
    if family.window_period and _window_period(family, sizes) is None:
        yield "Its layer_types do not repeat with one period, which is all that llama.cpp can state."
    for key in ("attn_logit_softcapping", "final_logit_softcapping") if family.architecture == "gemma2" else ():
        if getattr(sizes, key) is None:
            yield f"It has no {key}, which llama.cpp always applies."


def window_of(config: Json) -> int | None:
    """How far back a model's sliding layers look, if it has any."""
    window, depth, kinds = (config.get(key) for key in ("sliding_window", "num_hidden_layers", "layer_types"))
    if type(window) is not int or window < 1 or config.get("use_sliding_window") is False:
        return None
    if isinstance(kinds, list):
        return window if "sliding_attention" in kinds else None
    # In Qwen's dense models, this many layers come before the first that slides.
    first = config.get("max_window_layers") if config.get("model_type") in ("qwen2", "qwen3") else None
    return None if type(first) is int and type(depth) is int and first >= depth else window


def routes_of(
    family: Family, sizes: Hyperparameters, prefix: str, head: str, stored: Container[str] = ()
) -> dict[str, Route]:
    """A route for every tensor that the family can have. `stored` shows which of two layouts its experts have."""
    shapes = _shapes(family, sizes)
    modules = {name: (name, prefix + module) for name, module in family.ends.items()} | {"output": ("output", head)}
    for layer in range(sizes.num_hidden_layers):
        inside = f"{prefix}{family.stack}.{layer}."
        modules |= {f"blk.{layer}.{kind}": (kind, inside + module) for kind, module in family.layer.items()}
    orders = {
        kind: order(np.arange(shapes[kind][0]).reshape(-1, 2, sizes.head_dim // 2).swapaxes(1, 2).reshape(-1))
        for kind in ("attn_q", "attn_k")
        if family.interleaves_rope and sizes.head_dim % 2 == 0
    }
    factors = {"attn_q_norm" if "attn_q_norm" in family.layer else "attn_q": query_factor(family, sizes)}
    routes = {}
    for name, (kind, module) in modules.items():
        shape, rows, factor = shapes[kind], orders.get(kind), factors.get(kind, 1.0)
        if kind in _FUSED_EXPERTS:
            routes[f"{name}.weight"] = _experts_route(kind, module, shape, stored)
            continue
        if kind == "ffn_gate_inp" and (renamed := module.replace("block_sparse_moe", "mlp")) + ".weight" in stored:
            module = renamed
        if kind == "ffn_gate_inp" and module.removesuffix(".layer") + ".weight" in stored:
            module = module.removesuffix(".layer")
        is_transposed = family.is_transposed and kind in family.layer and len(shape) == 2
        function = family.norms if kind.endswith("_norm") else Function.NONE
        sources = {f"{module}.weight": shape[::-1] if is_transposed else shape}
        routes[f"{name}.weight"] = Route(sources, shape, is_transposed, rows, function=function, factor=factor)
        if kind in family.biases or any(
            getattr(sizes, flag) and kind in has for flag, has in family.bias_flags.items()
        ):
            routes[f"{name}.bias"] = Route({f"{module}.bias": shape[:1]}, shape[:1], rows=rows)
    return routes


def is_optional(family: Family, name: str) -> bool:
    return name == HEAD or (name.endswith(".bias") and family.architecture != "gpt2")


def query_factor(family: Family, sizes: Hyperparameters) -> float:
    """What the queries must be multiplied by, because GGUF cannot state `query_pre_attn_scalar`."""
    if not (family.wide_depth and sizes.query_pre_attn_scalar):
        return 1.0
    return math.sqrt(_assumed_scalar(family, sizes) / sizes.query_pre_attn_scalar)


def metadata_of(family: Family, sizes: Hyperparameters) -> Metadata:
    values = {key: getattr(sizes, name) for key, name in KEYS.items()}
    period, rope = _window_period(family, sizes), sizes.rope
    values["attention.sliding_window_pattern"] = None if period == family.window_period else period
    if family.architecture == "gpt2":
        values[_LAYER_NORM_KEY] = values.pop("attention.layer_norm_rms_epsilon")
    else:
        values |= {"rope.freq_base": rope.rope_theta, "rope.dimension_count": sizes.rope_dimensions}
    if family.architecture == "phi3":
        values["attention.sliding_window"] = sizes.sliding_window or 0
        values["rope.scaling.original_context_length"] = rope.original_max_position_embeddings
    elif not family.window_period:
        values["attention.sliding_window"] = None
    if rope.rope_type in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
    original = rope.original_max_position_embeddings or sizes.max_position_embeddings
    if rope.rope_type == "yarn":
        values["rope.scaling.original_context_length"] = original
    if rope.rope_type == "longrope":
        stretch = max(rope.factor or sizes.max_position_embeddings / original, 1)
        values["rope.scaling.attn_factor"] = rope.attention_factor or math.sqrt(1 + math.log(stretch, original))
    stated = {f"{family.architecture}.{key}": value for key, value in values.items() if value is not None}
    return {ARCHITECTURE: family.architecture, **stated}


def rope_tables(sizes: Hyperparameters) -> dict[str, Singles]:
    """The tensors in which GGUF holds what each rotary frequency is divided by."""
    rope = sizes.rope
    if rope.rope_type == "longrope":
        return {name: np.array(getattr(rope, key), np.float32) for name, key in _LONGROPE_TABLES.items()}
    if rope.rope_type != "llama3":
        return {}
    wavelengths = 2 * math.pi * rope.rope_theta ** (np.arange(0, sizes.rope_dimensions, 2) / sizes.rope_dimensions)
    turns = (rope.original_max_position_embeddings or sizes.max_position_embeddings) / wavelengths
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return {_LLAMA3_TABLE: (1 / (kept + (1 - kept) / (rope.factor or 1))).astype(np.float32)}


def model_type_of(fields: Metadata) -> str | None:
    architecture = fields.get(ARCHITECTURE)
    if not isinstance(architecture, str):
        return None
    if architecture == "llama" and np.any(fields.get("llama.expert_count")):
        return "mixtral"
    return next((name for name, family in FAMILIES.items() if family.architecture == architecture), None)


def config_of(
    model_type: str, fields: Metadata, shapes: Mapping[str, Shape], tables: Mapping[str, Singles], label: str
) -> Json:
    """The config with which transformers computes what llama.cpp does. `tables` are the file's `ROPE_TABLES`."""
    family = FAMILIES[model_type]
    stated = _under(family, fields)
    config = {name: stated[key] for key, name in KEYS.items() if stated.get(key)}
    config |= {"vocab_size": shapes.get(EMBEDDING, (0,))[0], "tie_word_embeddings": HEAD not in shapes}
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    whole = {"model_type": model_type, "architectures": [family.class_name], **family.fixed}
    if family.architecture == "gpt2":
        config["rms_norm_eps"] = stated.get(_LAYER_NORM_KEY)
        kept = {key: config[key] for key in ("vocab_size", "tie_word_embeddings")}
        return whole | kept | {name: config.get(usual) for usual, name in _GPT2_FIELDS.items()}

    rope = {name: stated[key] for key, name in _ROPE_KEYS.items() if stated.get(key) not in (None, "none")}
    if (linear := stated.get("rope.scale_linear")) not in (None, 0, 1):  # Early files state it so.
        rope = {"rope_type": "linear", "factor": linear} | rope
    config["rope_parameters"] = rope = {"rope_type": "default", "rope_theta": Rope().rope_theta} | rope
    sizes = plausible_sizes(family, config, shapes, label)
    if type(rotated := stated.get("rope.dimension_count")) is int and rotated != sizes.head_dim:
        rope["partial_rotary_factor"] = rotated / sizes.head_dim
    if _LLAMA3_TABLE in tables:
        rope |= _llama3_rope(sizes, tables[_LLAMA3_TABLE], label)
    if tables.keys() >= _LONGROPE_TABLES.keys():
        rope |= {"rope_type": "longrope"} | {key: tables[name].tolist() for name, key in _LONGROPE_TABLES.items()}
    if family.architecture == "phi3" and sizes.rope.original_max_position_embeddings:
        config["original_max_position_embeddings"] = sizes.rope.original_max_position_embeddings
    biased = [name.split(".")[-2] for name in shapes if name.endswith(".bias")]
    config |= {flag: any(kind in has for kind in biased) for flag, has in family.bias_flags.items()}
    if family.window_period:
        period = config.pop("sliding_window_pattern", family.window_period)
        has_window = "sliding_window" in config or model_type == "gemma2"
        config["layer_types"] = _layer_types(sizes, period if has_window else 1)
        config["query_pre_attn_scalar"] = _assumed_scalar(family, sizes)
    if sizes.rope_local_base_freq and model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": sizes.rope_local_base_freq}
        config["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
    config.pop("rope_local_base_freq", None)
    return whole | config


def unread_keys(family: Family, fields: Metadata) -> list[str]:
    """The architecture's settings that may change what it computes, and that `config_of` does not carry over."""
    known = {*KEYS, *_ROPE_KEYS, *_IDLE_KEYS, _LAYER_NORM_KEY, "rope.dimension_count", "rope.scale_linear"}
    stated = _under(family, fields).items()
    return [
        f"{family.architecture}.{key}" for key, value in stated if key not in known and _NEUTRAL_KEYS.get(key) != value
    ]


def _unusual_yarn(config: Json) -> Iterator[str]:
    """The settings that make YaRN differ from its defaults. Stating a default, in any of its ways, changes nothing."""
    rope = rope_section(config)
    yield from (key for key, value in _YARN_DEFAULTS.items() if rope.get(key, value) != value)
    usual = 1 + 0.1 * math.log(max(float(rope["factor"]), 1))
    if not math.isclose(float(rope.get("attention_factor", usual)), usual, rel_tol=1e-5):
        yield "attention_factor"
    elif "attention_factor" not in rope and rope.get("mscale") and rope.get("mscale_all_dim") and usual != 1:
        yield "mscale"


def _under(family: Family, fields: Metadata) -> dict[str, Any]:
    prefix = f"{family.architecture}."
    return {
        key.removeprefix(prefix): value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for key, value in fields.items()
        if key.startswith(prefix)
    }


def _llama3_rope(sizes: Hyperparameters, table: Singles, label: str) -> Json:
    """GGUF keeps only the table that Llama 3's settings give, so they are searched for among the usual ones."""
    for length in (8192, *(1 << power for power in range(4, 21))):
        rope = {"rope_type": "llama3", "factor": round(float(table.max()), 4), "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": length}
        expected = rope_tables(sizes.model_copy(update={"rope": sizes.rope.model_copy(update=rope)}))[_LLAMA3_TABLE]
        if expected.shape == table.shape and np.allclose(expected, table, rtol=1e-4):
            return rope
    raise RegraftError(f"{label} scales its RoPE by a table that no config can state. Use its safetensors release.")


def _shapes(family: Family, sizes: Hyperparameters) -> dict[str, Shape]:
    width, inner, experts = sizes.hidden_size, sizes.intermediate_size, sizes.num_local_experts or 0
    queries, keys = sizes.num_attention_heads * sizes.head_dim, sizes.num_key_value_heads * sizes.head_dim
    inner = sizes.moe_intermediate_size or inner
    is_fused = family.layer.get("ffn_up", "").endswith("gate_up_proj")
    return {
        **dict.fromkeys((*_GEMMA_NORMS, "output_norm"), (width,)),
        **dict.fromkeys(_HEAD_NORMS, (sizes.head_dim,)),
        **dict.fromkeys(("token_embd", "output"), (sizes.vocab_size, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, width)),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, inner, width)),
        "position_embd": (sizes.max_position_embeddings, width),
        "attn_q": (queries, width),
        "attn_qkv": (queries + 2 * keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (inner, width),
        "ffn_up": (2 * inner if is_fused else inner, width),
        "ffn_down": (width, inner),
        "ffn_gate_inp": (experts, width),
        "ffn_down_exps": (experts, width, inner),
    }


def _experts_route(kind: str, module: str, shape: Shape, stored: Container[str]) -> Route:
    experts, rows, columns = shape
    fused = module.partition("*")[0].replace("block_sparse_moe", "mlp") + _FUSED_EXPERTS[kind]
    if "*" not in module:
        fused = f"{module.rpartition('.')[0]}.experts.{_FUSED_EXPERTS[kind]}"
        fused = fused if fused in stored else f"{module}.weight"
    elif fused not in stored:
        return Route({f"{module.replace('*', str(index))}.weight": (rows, columns) for index in range(experts)}, shape)
    if kind == "ffn_down_exps":
        return Route({fused: shape}, shape)
    half = np.arange(2 * experts * rows).reshape(experts, 2, rows)[:, int(kind == "ffn_up_exps")]
    return Route({fused: (experts, 2 * rows, columns)}, shape, rows=order(half.reshape(-1)))


def _assumed_scalar(family: Family, sizes: Hyperparameters) -> int:
    is_wide = sizes.num_hidden_layers == family.wide_depth
    return sizes.hidden_size // sizes.num_attention_heads if is_wide else sizes.head_dim


def _layer_types(sizes: Hyperparameters, period: int) -> list[str]:
    return ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(sizes.num_hidden_layers)]


def _window_period(family: Family, sizes: Hyperparameters) -> int | None:
    if family.window_period is None:
        return None
    if (sizes.sliding_window or math.inf) >= sizes.max_position_embeddings and sizes.rope_local_base_freq is None:
        return family.window_period  # The window holds any text, so all layers compute alike.
    stated = sizes.layer_types or _layer_types(sizes, sizes.sliding_window_pattern or family.window_period)
    periods = (family.window_period, *range(1, sizes.num_hidden_layers + 2))
    return next((period for period in periods if _layer_types(sizes, period) == stated), None)
