"""Tiny checkpoints in the forms in which their families are published, and which transformers does not save."""

import json

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import ggufs, tiny

DRAFTED = ["qwen3.5", "qwen3.5-moe", "glm4-moe"]


def add_draft(folder):
    """Give a two-layer model a draft head, whose layer is like its last. It returns the new tensors."""
    is_glm = tiny.read_json(folder / "config.json")["model_type"] == "glm4_moe"
    own, generator = tiny.tensors_in(folder), torch.Generator().manual_seed(7)
    layer = "model.layers.2." if is_glm else "mtp.layers.0."
    shapes = {layer + key.partition(".layers.1.")[2]: own[key].shape for key in own if "model.layers.1." in key}
    if is_glm:
        shapes |= {f"{layer}{name}.weight": (64,) for name in ("enorm", "hnorm", "shared_head.norm")}
        shapes[f"{layer}eh_proj.weight"] = (64, 128)
    else:
        shapes |= {f"mtp.{name}.weight": (64,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        shapes["mtp.fc.weight"] = (64, 128)
        tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    draft = {key: 0.1 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    tiny.edit_tensors(folder, lambda tensors: tensors | draft)
    return draft


def transpose_experts(folder):
    """Store Qwen3-VL's fused experts with their inputs before their outputs."""
    model = tiny.load(folder)
    turned = {key: weight.mT.contiguous() for key, weight in model.state_dict().items() if ".experts." in key}
    tiny.edit_tensors(folder, lambda own: own | turned)


def gpt_oss_in_mxfp4(folder, **settings):
    """Save one whose experts are random codes, and return the model that transformers decodes them to."""
    model, generator = ggufs.build("gpt-oss", **settings), torch.Generator().manual_seed(5)
    coded = {}
    for key, weight in model.named_parameters():
        if key.endswith("_proj"):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales).float()
            coded |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    ggufs.save(model, folder)
    tiny.edit_tensors(folder, lambda own: {key: own[key] for key in own if not key.endswith("_proj")} | coded)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return model


def with_older_config(name, folder):
    """Rewrite a saved model's config with the fields that the family's release has."""
    config = tiny.read_json(folder / "config.json")
    if name == "qwen2.5-vl":
        text, outer = config.pop("text_config"), config
        config = text | outer
        config["rope_parameters"]["rope_type"] = "mrope"
    if name.startswith("gemma4"):
        last = config.pop("per_layer_config").popitem()[1]
        config |= {"global_head_dim": last["head_dim"], "num_global_key_value_heads": last.get("num_key_value_heads")}
    elif "rope_parameters" in config:
        rope = config.pop("rope_parameters")
        rope = rope.get("full_attention", rope)
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        rope["type"] = rope.pop("rope_type")
        config["rope_scaling"] = None if rope == {"type": "default"} else rope
    if name.startswith("nemotron"):
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        config["hybrid_override_pattern"] = "".join(map(letters.get, config.pop("layers_block_type")))
        config |= {"num_hidden_layers": 4, "time_step_limit": [0.0, float("inf")]}
    if name.startswith("granite"):
        config["layer_types"] = [{"linear_attention": "mamba"}.get(kind, "attention") for kind in config["layer_types"]]
    if name == "lfm2":
        del config["layer_types"]
        config["block_ff_dim"] = config.pop("intermediate_size")
    if name == "qwen3-next":
        del config["layer_types"]
        config["full_attention_interval"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    return folder
