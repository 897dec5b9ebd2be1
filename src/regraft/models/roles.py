"""What a tensor is for, from headers and the config alone: the embedding, a head, an expert, a router, a tower.

Where transformers has a class for a model, `Architecture` asks that instead.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG, is_vocab_size, text_field, text_section, vocab_size
from regraft.formats.jsonfiles import Json
from regraft.tensors.names import ancestors, depths_of, is_inner, layers_of, owner_of

Role = Literal["embedding", "head", "other"]

_EMBEDDING = re.compile(r"(^|\.)(wte|shared|emb|embed|embed_in|embed_tokens|((word|tok|token)_)?embeddings?)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|output|output_layer|decoder|proj_out|vocab_projector)\.weight$")
_BY_TOKEN = re.compile(r"embed_tokens|lm_head|vocab_projector|logits_bias|predictions\.(decoder\.)?bias")
_ANY_EMBEDDING = re.compile(r"(^|\.)(\w*emb\w*|wte|wpe|shared)$")
_WITH_TOKEN_HEAD = ("LMHeadModel", "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining")
USUAL_HEAD = "lm_head"
"""What transformers calls a head that is tied, and so not stored."""
# Fused layers are a few times as wide as a size in the config.
_MULTIPLES = (1, 2, 3, 4)


@dataclass(frozen=True)
class TokenTable:
    """A tensor with an entry for each token."""

    name: str
    """On disk."""
    axis: int
    rows: int
    role: Role
    """A model has at most one `embedding` and one `head`. A stored copy of either, or a bias, is `other`."""


def token_tables(checkpoint: Checkpoint) -> list[TokenTable]:
    """The embedding, then the head if it is stored, then the rest.

    A tensor counts if it is as long as the vocabulary. Where that could be chance, because the config has the same
    number for something else, its name must say so too.
    """
    shapes = {name: value.spec.shape for name, value in checkpoint.tensors.items()}
    stated = vocab_size(checkpoint.config)

    def best(pattern: re.Pattern[str]) -> str | None:
        named = [name for name in checkpoint.root_tensors if len(shapes[name]) == 2 and pattern.search(name)]
        fitting = [name for name in named if shapes[name][0] == stated] or [n for n in named if not is_inner(n)]
        return min(fitting, key=lambda name: (is_inner(name), -shapes[name][0], name.count(".")), default=None)

    main: dict[str | None, Role] = {best(_EMBEDDING): "embedding", best(_HEAD): "head"}
    tables = [TokenTable(name, 0, shapes[name][0], role) for name, role in main.items() if name]
    sizes = {size for key, size in text_section(checkpoint.config).items() if is_vocab_size(key) and type(size) is int}
    sizes |= {table.rows for table in tables if table.role == "embedding" or _BY_TOKEN.search(table.name)}
    tables = [table for table in tables if table.rows in sizes]
    by_chance = {size * multiple for size in _other_sizes(checkpoint.config) for multiple in _MULTIPLES}
    for name, shape in shapes.items():
        is_named = any(pattern.search(name) for pattern in (_BY_TOKEN, _EMBEDDING, _HEAD))
        axes = [axis for axis, size in enumerate(shape) if size in sizes and (is_named or size not in by_chance)]
        if axes and name not in main:
            tables.append(TokenTable(name, axes[0], shape[axes[0]], "other"))
    if "embedding" not in (table.role for table in tables):  # Under a name that we do not know, it is the one matrix.
        matrices = [table for table in tables if table.role == "other" and len(shapes[table.name]) == 2]
        if len(matrices) == 1 and matrices[0].axis == 0:
            tables = [replace(matrices[0], role="embedding"), *(table for table in tables if table not in matrices)]
    return tables


def embedding_of(checkpoint: Checkpoint) -> str | None:
    return next((table.name for table in token_tables(checkpoint) if table.role == "embedding"), None)


def tied_embedding(checkpoint: Checkpoint) -> str | None:
    """The embedding, if it is the head too. Where the config leaves that to the class, no stored head says so."""
    is_tied = text_field(checkpoint.config, TIE_FLAG)
    if is_tied is False or not (checkpoint.declared_class or "").endswith(_WITH_TOKEN_HEAD):
        return None
    matrices = [table for table in token_tables(checkpoint) if checkpoint.tensors[table.name].spec.numel > table.rows]
    return embedding_of(checkpoint) if is_tied or len(matrices) == 1 else None


def is_named_as_embedding(module: str) -> bool:
    """Of tokens, positions or anything else."""
    return bool(_ANY_EMBEDDING.search(module))


def is_named_as_token_head(name: str) -> bool:
    """For a module or a tensor outside the layers."""
    return not is_inner(name) and any(
        _HEAD.search(f"{module}.weight") and module.rpartition(".")[2] != "decoder" for module in (name, owner_of(name))
    )


def may_be_main_table(name: str) -> bool:
    """Whether a tensor of this name could be the embedding or the head, for choosing shards before they are read."""
    return bool(_EMBEDDING.search(name) or _HEAD.search(name)) and not is_inner(name)


def _other_sizes(section: Json) -> Iterator[int]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _other_sizes(value)
        elif type(value) is int and not is_vocab_size(key) and "token_i" not in key:
            yield value


_BEFORE_LAYERS = re.compile(r"emb(?!ed_out)|wte|wpe|shared|patch|conv|pre_|cls_token|feature_|project_in")
PROJECTOR = re.compile(
    r"(^|\.)(multi_modal_projector|mm_projector|connector|merger|deepstack_merger_list|embed_(vision|audio))\."
)
VISION = re.compile(r"(^|\.)(vision_\w+|visual)\.")
AUDIO = re.compile(r"(^|\.)audio_\w+\.")
DRAFT = re.compile(r"(^|\.)(mtp|nextn|draft|medusa)(_\w+)?\.")
# Buffers that older versions of transformers saved, and that every class now recomputes.
STALE_BUFFERS = re.compile(r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.masked_bias$")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers")


def draft_depth(config: Json) -> int:
    """The number of layers that a config gives its draft head."""
    counts = (text_field(config, field) for field in _DRAFT_COUNTS)
    return next((count for count in counts if type(count) is int and count > 0), 0)


def draft_tensors(checkpoint: Checkpoint) -> set[str]:
    """Find a draft head for speculative decoding: by its name, or as the layers after those that the config counts."""
    count, depths = text_field(checkpoint.config, "num_hidden_layers"), depths_of(checkpoint.tensors)
    extra = draft_depth(checkpoint.config)
    drafts = set(filter(DRAFT.search, checkpoint.root_tensors))
    if type(count) is int:
        places = layers_of(checkpoint.tensors).items()
        drafts |= {name for name, place in places if count <= place.layer < depths[place.stack] == count + extra}
    return drafts


def comes_before_layers(name: str) -> bool:
    return bool(_BEFORE_LAYERS.search(name))


def is_in_tower(name: str) -> bool:
    """Whether a tensor serves images or audio, on their way into a language model."""
    return any(part.search(name) for part in (VISION, AUDIO, PROJECTOR))


_BRANCH_OUTPUT = re.compile(r"\.(o_proj|out_proj|down_proj|c_proj|dense|dense_4h_to_h|fc2|wo|w2)(\.weight)?$")


def is_branch_output(name: str) -> bool:
    """Whether a weight is the last of a layer's attention or MLP, whose result is added to the residual stream."""
    return bool(_BRANCH_OUTPUT.search(name))


_QUERIES_OR_KEYS = re.compile(
    r"\.((q|k|qkv|q_b|kv_b)_proj|[qk](_lin)?|query|key|(W|linear_)?qkv|query_key_value|c_attn)\.weight$"
)


def makes_queries_or_keys(name: str) -> bool:
    """Whether a weight does, alone or fused with the values."""
    return bool(_QUERIES_OR_KEYS.search(name))


_SEPARATE_EXPERT = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?:expert_)?(?P<number>[0-9]+)(?:\.(?P<rest>.+))?")
# Granite and JetMoE name their stacks as if they were linear layers, and Step keeps them straight under `moe`.
_STACK = re.compile(
    r"(?P<block>(?:.*?\.)?)(?:experts\.(?:\w+|fc\d\.weight)|(?:in|out)put_linear\.weight|(?<=moe\.)\w+_proj\.weight)"
)
_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")
_ROUTERS = ("gate", "router", "shared_expert_gate")


class InExpert(NamedTuple):
    experts: str
    """The module that lists the layer's experts."""
    number: int
    rest: str
    """Empty for the expert's own module."""


def expert_of(name: str) -> InExpert | None:
    """The expert that a module or tensor is, or is in, where each expert has weights of its own."""
    match = _SEPARATE_EXPERT.fullmatch(name)
    return InExpert(match["experts"], int(match["number"]), match["rest"] or "") if match else None


def is_in_shared_expert(name: str) -> bool:
    return bool(_SHARED_EXPERT.search(name))


def is_expert_stack(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor holds a matrix for each expert of a layer, as fused experts do."""
    return len(shape) == 3 and bool(_STACK.fullmatch(name))


def moe_block_of(name: str, shape: tuple[int, ...]) -> str | None:
    """The module around the experts that a weight belongs to, separate or fused. Their router is in it too."""
    if expert := expert_of(name):
        return owner_of(expert.experts)
    match = len(shape) == 3 and _STACK.fullmatch(name)
    return match["block"].removesuffix(".") if match else None


def router_tensors(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """All that chooses among experts or weighs a shared one, however deep: `gate.weight`, `gate.wg`, `router.proj`.

    A `gate` with no experts beside it is an ordinary layer.
    """
    blocks = {moe_block_of(name, shape) for name, shape in shapes.items()} - {None}
    routers = {f"{block}.{router}".lstrip(".") for block in blocks for router in _ROUTERS}
    return [name for name in shapes if not routers.isdisjoint(ancestors(name))] if routers else []


_CONV1D_TYPES = {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"}
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc2?)$")


def conv1d_modules(checkpoint: Checkpoint) -> set[str]:
    """The linear layers that hold their weights as [in, out], like GPT-2's. Other families use the same names."""
    code = sidefiles.select(checkpoint.files, sidefiles.CODE).values()
    is_stock = not _CONV1D_TYPES.isdisjoint(_model_types(checkpoint.config))
    if is_stock or any(b"= Conv1D(" in sidefiles.read_bytes(content) for content in code):
        return set(filter(_CONV1D.search, map(owner_of, checkpoint.tensors)))
    return set()


def _model_types(config: Json) -> Iterator[str]:
    yield str(config.get("model_type"))
    for section in config.values():
        if isinstance(section, dict):
            yield from _model_types(section)
