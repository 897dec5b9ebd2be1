"""What `--to` can be, and the type that each of GGUF's mixes gives a tensor. They are `llama-quantize`'s own."""

from collections.abc import Mapping

from regraft.formats.gguf.families import EMBEDDING, HEAD
from regraft.formats.gguf.file import ARCHITECTURE, FLOAT_TYPES, Metadata, block_of
from regraft.tensors.names import layer_of

Shapes = Mapping[str, tuple[int, ...]]

_NEVER_ROUNDED = ("_norm.weight", "ffn_gate_inp.weight", "position_embd.weight", "token_types.weight")
_FOR_OTHER_WIDTHS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_WIDER = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16")


def stays_single(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor is F32 in every mix."""
    return len(shape) < 2 or not name.endswith(".weight") or name.endswith(_NEVER_ROUNDED)


def types_in_mix(mix: str, shapes: Shapes, fields: Metadata) -> dict[str, str]:
    depth = max((place.layer + 1 for name in shapes if (place := layer_of(name))), default=0)
    experts = fields.get(f"{fields[ARCHITECTURE]}.expert_count")
    head = HEAD if HEAD in shapes else EMBEDDING
    is_70b = fields[ARCHITECTURE] in ("llama", "qwen2") and depth == 80

    def type_of(name: str, shape: tuple[int, ...]) -> str:
        if stays_single(name, shape):
            return "F32"
        if mix in FLOAT_TYPES or mix == "Q8_0":
            return mix
        if name == head:
            return "Q6_K"
        place = layer_of(name)
        return (
            _in_layer(mix, place.rest.removesuffix(".weight"), place.layer, depth, experts, is_70b)
            if place
            else mix[:4]
        )

    return {name: fitting(type_of(name, shape), shape[-1]) for name, shape in shapes.items()}


def fitting(type_name: str, width: int) -> str:
    """The type, or where rows of this width are not whole blocks of it, the one that stands in for it."""
    choices = (type_name, _FOR_OTHER_WIDTHS.get(type_name, "F16"), "F16")
    return next(choice for choice in choices if width % block_of(choice)[0] == 0)


def bits_of(type_name: str) -> float:
    weights, nbytes = block_of(type_name)
    return 8 * nbytes / weights


def wider_types(type_name: str, width: int) -> list[str]:
    """The types with more bits that fit rows of this width, the narrowest first."""
    fitted = dict.fromkeys(fitting(wider, width) for wider in _WIDER)
    return [wider for wider in fitted if bits_of(wider) > bits_of(type_name)]


def _in_layer(mix: str, kind: str, layer: int, depth: int, experts: int | None, is_70b: bool) -> str:
    eighth = depth // 8
    is_favoured = mix.endswith("_M") and (layer < eighth or layer >= 7 * depth // 8 or (layer - eighth) % 3 == 2)
    is_values = kind in ("attn_v", "attn_qkv", "attn_kv_b")
    if experts == 8 and (is_values or kind == "attn_k"):
        return "Q8_0"
    if is_favoured and (is_values or kind.startswith("ffn_down")):
        return "Q6_K"
    if mix.startswith("Q4_K") and ((experts == 8 and kind == "attn_output") or (is_70b and is_values)):
        return "Q5_K"
    if mix == "Q4_K_S" and ((is_values and layer < 4) or (kind.startswith("ffn_down") and layer < eighth)):
        return "Q5_K"
    return mix[:4]
