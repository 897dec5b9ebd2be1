"""The names that a denoiser's authors gave its tensors, from those of diffusers, whose converters only go one way."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from regraft.formats.jsonfiles import Json
from regraft.models.diffusers_names import UNET_CLASS, RowsOf

_FLUX_CLASSES = ("FluxTransformer2DModel", "Flux2Transformer2DModel", "ChromaTransformer2DModel")
_UNRENAMED_CLASSES = ("QwenImageTransformer2DModel", "HiDreamImageTransformer2DModel")

# Each original module, and those of FLUX.1 or FLUX.2 in diffusers whose rows it holds, in order.
_FLUX_ROOT = {
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "final_layer.linear": ["proj_out"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    **{
        f"{source}_in.{end}_layer": [f"{owner}.{part}_embedder.linear_{n}" for owner in owners]
        for owners in [("time_text_embed", "time_guidance_embed")]
        for source, part in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for n, end in enumerate(("in", "out"), 1)
    },
    **{
        f"{name}.lin": [f"{name}.linear"]
        for name in ("single_stream_modulation", "double_stream_modulation_img", "double_stream_modulation_txt")
    },
}
_FLUX_DOUBLE = {
    "img_mod.lin": ["norm1.linear"],
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "img_attn.proj": ["attn.to_out.0"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "img_mlp.0": ["ff.net.0.proj", "ff.linear_in"],
    "img_mlp.2": ["ff.net.2", "ff.linear_out"],
    "txt_mod.lin": ["norm1_context.linear"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "txt_attn.proj": ["attn.to_add_out"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
    "txt_mlp.0": ["ff_context.net.0.proj", "ff_context.linear_in"],
    "txt_mlp.2": ["ff_context.net.2", "ff_context.linear_out"],
}
_FLUX_SINGLE = {
    "modulation.lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp", "attn.to_qkv_mlp_proj"],
    "linear2": ["proj_out", "attn.to_out"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
}
_FLUX_BLOCKS = {
    "transformer_blocks": ("double_blocks", _FLUX_DOUBLE),
    "single_transformer_blocks": ("single_blocks", _FLUX_SINGLE),
}

_UNET_ROOT = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_IN_UNET_BLOCK = re.compile(r"(down|mid|up)_block(?:s\.(\d+))?\.(resnets|attentions|\w+samplers)\.(\d+)\.(.+)")


def original_tensors(shapes: Mapping[str, tuple[int, ...]], config: Json) -> dict[str, list[RowsOf]]:
    """Each original tensor, as the rows of diffusers' tensors that make it up. Empty for an unknown family."""
    whole = {name: RowsOf(name, np.arange(shape[0])) for name, shape in shapes.items() if shape}
    kind = config.get("_class_name") or _class_by_names(shapes)
    if kind in _FLUX_CLASSES:
        return _flux(whole)
    if kind == UNET_CLASS:
        layers = sum(bool(re.fullmatch(r"down_blocks\.0\.resnets\.\d+\.conv1\.weight", name)) for name in whole)
        modules = ((_unet_module(name.rpartition(".")[0], layers, whole), name) for name in whole)
        return {f"{module}.{name.rpartition('.')[2]}": [whole[name]] for module, name in modules if module}
    return {name: [rows] for name, rows in whole.items()} if kind in (None, *_UNRENAMED_CLASSES) else {}


def _class_by_names(names: Collection[str]) -> str | None:
    """A lone file has no config. Unless its names are those of diffusers for these two, they are taken as original."""
    if "down_blocks.0.resnets.0.conv1.weight" in names:
        return UNET_CLASS
    is_flux = "x_embedder.weight" in names and "single_transformer_blocks.0.attn.norm_q.weight" in names
    return _FLUX_CLASSES[0] if is_flux else None


def _flux(whole: Mapping[str, RowsOf]) -> dict[str, list[RowsOf]]:
    modules = dict(_FLUX_ROOT)
    for stack, index in dict.fromkeys(tuple(name.split(".")[:2]) for name in whole if "_blocks." in name):
        original, layers = _FLUX_BLOCKS.get(stack, ("", {}))
        for layer, parts in layers.items():
            modules[f"{original}.{index}.{layer}"] = [f"{stack}.{index}.{part}" for part in parts]
    tensors = {}
    for module, parts in modules.items():
        for parameter in ("weight", "bias"):
            rows = [whole[name] for part in parts if (name := f"{part}.{parameter}") in whole]
            if module == "final_layer.adaLN_modulation.1":  # diffusers has the scale before the shift.
                rows = [RowsOf(part.name, np.roll(part.rows, len(part.rows) // 2)) for part in rows]
            if rows:
                tensors[f"{module}.{'scale' if module.endswith('_norm') else parameter}"] = rows
    return tensors


def _unet_module(module: str, layers: int, whole: Mapping[str, RowsOf]) -> str | None:
    """The original UNet counts its blocks straight through, and each level has one more of them than it has layers."""
    if not (match := _IN_UNET_BLOCK.fullmatch(module)):
        return _UNET_ROOT.get(module)
    side, level, kind, index, inner = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    first, is_attention = (layers + 1) * level, kind == "attentions"
    if kind == "downsamplers":
        return f"input_blocks.{first + layers + 1}.0.op"
    if kind == "upsamplers":
        has_attention = f"up_blocks.{level}.attentions.0.norm.weight" in whole
        return f"output_blocks.{first + layers}.{1 + has_attention}.{inner}"
    inner = inner if is_attention else _UNET_RESNET.get(inner, inner)
    if side == "mid":
        return f"middle_block.{2 * index + is_attention}.{inner}"
    block = f"input_blocks.{first + index + 1}" if side == "down" else f"output_blocks.{first + index}"
    return f"{block}.{int(is_attention)}.{inner}"
