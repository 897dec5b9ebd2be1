"""The type that each of GGUF's named mixes gives a tensor. They are `llama-quantize`'s own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from regraft.formats.gguf.families import EMBEDDING, HEAD
from regraft.formats.gguf.file import ARCHITECTURE, FLOAT_TYPES, Metadata, block_of
from regraft.tensors.names import layer_of

Shapes = Mapping[str, tuple[int, ...]]

MAIN_TYPES = {
    **{mix: mix for mix in ("IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ4_XS", "IQ4_NL", "Q4_0", "Q5_0", "Q6_K", "Q8_0")},
    "IQ2_S": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "Q2_K_S": "Q2_K",
    "Q2_K": "Q2_K",
    **dict.fromkeys(("IQ3_XS", "IQ3_S", "IQ3_M"), "IQ3_S"),
    **{mix: mix[:4] for mix in ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")},
}
"""By the names of the mixes."""
_NEVER_ROUNDED = (
    "_norm.weight",
    "ffn_gate_inp.weight",
    "position_embd.weight",
    "token_types.weight",
    "ssm_conv1d.weight",
    "shortconv.conv.weight",
    "per_layer_model_proj.weight",
)
_EMBEDDINGS = (EMBEDDING, "per_layer_token_embd.weight")
_FOR_OTHER_WIDTHS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_WIDER = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16")
_DEPTHS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
_KINDS = {"attn_v": "v", "attn_qkv": "v", "attn_kv_b": "v", "attn_k": "k", "attn_q": "q", "attn_output": "output"}


def stays_single(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is F32 in every mix. A reranker's head is small, and its few outputs are the scores."""
    return len(shape) < 2 or not name.endswith(".weight") or name.endswith(_NEVER_ROUNDED) or name.startswith("cls.")


def types_in_mix(mix: str, shapes: Shapes, fields: Metadata, *, has_text: bool = False) -> dict[str, str]:
    """`has_text` stands for an imatrix, without which the IQ4 mixes widen some tensors."""
    types = {name: "F32" if stays_single(name, shape) else mix for name, shape in shapes.items()}
    if mix in FLOAT_TYPES:
        return types
    layers = {name: place.layer if (place := layer_of(name)) else -1 for name in shapes}
    kinds = {
        name: _kind_of(name) for name in sorted(shapes, key=lambda name: (layers[name], name)) if types[name] != "F32"
    }
    totals, seen = Counter(kinds.values()), Counter[str]()
    rules = _Rules.of(mix, fields, max(layers.values()) + 1, has_text)
    for name, kind in kinds.items():
        if name == HEAD or (name in _EMBEDDINGS and HEAD not in shapes):
            chosen = rules.head(shapes[name][-1])
        elif name in _EMBEDDINGS:
            chosen = rules.embedding()
        elif kind == "v":  # Only some of a hybrid's layers have attention, and only those are counted.
            chosen = rules.values(seen[kind], totals[kind])
        else:  # The IQ2 mixes count a layer's routed and shared experts apart.
            chosen = rules.other(kind, layers[name] if rules.experts > 1 and not rules.is_iq2 else seen[kind])
        types[name] = fitting(chosen or MAIN_TYPES[mix], shapes[name][-1])
        seen[kind] += 1
    return types


def fitting(type_name: str, width: int) -> str:
    """The type, or where rows of this width are not whole blocks of it, the one that stands in for it."""
    choices = (type_name, "IQ4_NL" if type_name.startswith("IQ") else _FOR_OTHER_WIDTHS.get(type_name, "F16"), "F16")
    return next(choice for choice in choices if width % block_of(choice)[0] == 0)


def bits_of(type_name: str) -> float:
    weights, nbytes = block_of(type_name)
    return 8 * nbytes / weights


def wider_types(type_name: str, width: int) -> list[str]:
    """The types with more bits that fit rows of this width, the narrowest first."""
    fitted = dict.fromkeys(fitting(wider, width) for wider in _WIDER)
    return [wider for wider in fitted if bits_of(wider) > bits_of(type_name)]


@dataclass(frozen=True)
class _Rules:
    """A mix's exceptions in one model. None stands for the mix's main type."""

    mix: str
    depth: int
    experts: int
    shares_values: bool
    """Whether four or more query heads share each head of values, which makes those cheap to widen."""
    is_70b: bool
    is_falcon: bool
    has_text: bool

    @classmethod
    def of(cls, mix: str, fields: Metadata, depth: int, has_text: bool) -> "_Rules":
        family = fields[ARCHITECTURE]
        heads = int(np.ravel(fields.get(f"{family}.attention.head_count", 0))[0])
        shared = int(np.ravel(fields.get(f"{family}.attention.head_count_kv", heads))[0])
        is_70b = _DEPTHS_OF_70B.get(family) == depth and not (family == "llama" and heads == shared)
        experts = fields.get(f"{family}.expert_count", 0)
        return cls(mix, depth, experts, heads >= 4 * shared > 0, is_70b, family == "falcon", has_text)

    @property
    def is_iq2(self) -> bool:
        return self.mix.startswith("IQ2")

    def head(self, width: int) -> str | None:
        if self.is_falcon or self.mix == "Q8_0" or width % 256:
            return "Q8_0"
        return "Q5_K" if self.is_iq2 or self.mix == "IQ3_XXS" else "Q6_K"

    def embedding(self) -> str | None:
        if self.mix in ("IQ2_XXS", "IQ2_XS"):
            return "Q2_K"
        return "IQ3_S" if self.is_iq2 or self.mix == "IQ3_XXS" else None

    def values(self, turn: int, count: int) -> str | None:
        if self.is_iq2:
            return "Q4_K" if self.shares_values or self.experts >= 4 else self.embedding()
        if self.experts == 8:
            return "Q8_0"
        if self.mix in ("Q4_K_M", "Q5_K_M") and _is_favoured(turn, count):
            return "Q6_K"
        types = {"Q2_K": "Q3_K", "IQ3_M": "Q4_K", "Q3_K_M": "Q5_K" if turn < 2 else "Q4_K", "Q3_K_L": "Q5_K"}
        types["Q4_K_S"] = "Q5_K" if turn < 4 else "Q4_K"
        if self.shares_values:
            types |= dict.fromkeys(("Q2_K", "Q2_K_S", "IQ3_XXS", "IQ3_XS", "IQ3_S"), "Q4_K")
            types |= dict.fromkeys(("IQ4_XS", "IQ4_NL"), "Q5_K")
        chosen = types.get(self.mix, MAIN_TYPES[self.mix])
        return "Q5_K" if self.is_70b and chosen in ("Q3_K", "Q4_K") else chosen

    def other(self, kind: str, layer: int) -> str | None:
        if kind == "k" and self.experts == 8:
            return "Q4_K" if self.is_iq2 else "Q8_0"
        if kind in ("q", "k"):
            return {"IQ3_XXS": "IQ2_S", "IQ3_XS": "IQ3_XXS"}.get(self.mix)
        if kind in ("gate", "up") and self.mix == "IQ3_XS" and self.depth // 8 <= layer < 7 * self.depth // 8:
            return "IQ3_XXS"
        return self._output() if kind == "output" else self._down(layer) if kind == "down" else None

    def _output(self) -> str | None:
        if self.is_falcon and not self.is_iq2:
            return "Q4_K" if self.mix == "Q3_K_L" else None
        if self.experts == 8:
            return None if self.mix in ("Q2_K_S", "Q3_K_L", "Q4_0", "Q5_0", "Q6_K", "Q8_0") else "Q5_K"
        if self.mix in ("IQ2_S", "IQ2_M", "IQ3_XXS"):
            return "IQ3_S"
        return {"Q2_K": "Q3_K", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(self.mix)

    def _down(self, layer: int) -> str | None:
        is_early, is_favoured = layer < self.depth // 8, _is_favoured(layer, self.depth)
        if self.is_iq2:
            return self.embedding() if is_early else None
        types = {"Q2_K": "Q3_K", "Q3_K_L": "Q4_K" if self.is_falcon else "Q5_K"}
        if is_favoured or not self.is_falcon:
            types["Q3_K_M"] = "Q4_K"
        if is_favoured:
            types |= {"Q4_K_M": "Q5_K" if self.is_falcon else "Q6_K", "Q5_K_M": "Q6_K"}
        if is_early or (is_favoured and self.experts == 8):
            types["IQ3_M"] = "Q4_K"
        if is_early:
            types |= {"Q2_K_S": "Q4_K", "Q4_K_S": "Q4_K" if self.is_falcon else "Q5_K"}
            types |= {} if self.has_text else dict.fromkeys(("IQ4_XS", "IQ4_NL"), "Q5_K")
        if layer < self.depth // 16:
            types |= {"Q3_K_M": "Q5_K", "Q4_K_M": "Q6_K"}
        return types.get(self.mix)


def _kind_of(name: str) -> str:
    rest = name.removesuffix(".weight").rpartition(".")[2]
    return _KINDS.get(rest) or next((kind for kind in ("up", "gate", "down") if f"ffn_{kind}" in rest), "")


def _is_favoured(turn: int, count: int) -> bool:
    """The first and last eighths, and every third between them."""
    return turn < count // 8 or turn >= 7 * count // 8 or (turn - count // 8) % 3 == 2
