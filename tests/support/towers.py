"""Tiny models with a vision tower, and what stock transformers makes of an image with them."""

import copy
from typing import NamedTuple

import numpy as np
import torch
import transformers as tf

from support import ggufs, tiny, vocabs

TEXT = ggufs.SIZES | {"vocab_size": 512, "initializer_range": 0.1}
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN = {"hidden_size": 32, "intermediate_size": 48, "depth": 4, "num_heads": 2, "out_hidden_size": 64}
QWEN3 = QWEN | {"patch_size": 4, "num_position_embeddings": 64}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
QWEN_TEXT = TEXT | {"rope_parameters": MROPE}
QWEN3_TEXT = TEXT | {"num_hidden_layers": 3}
QWEN3_TEXT |= {"rope_parameters": MROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}}
QWEN35_TEXT = QWEN3_TEXT | {"num_hidden_layers": 4, "head_dim": 64, "linear_num_key_heads": 2}
QWEN35_TEXT |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
GEMMA4 = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 64}
GEMMA4_TEXT = TEXT | {"num_hidden_layers": 6, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
# They differ by colour and from every family's own, so that a processor's settings that were not read would show.
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
MARKERS = ("<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>", "[IMG_BREAK]", "[IMG_END]")
IMAGE = 511
ROW_BREAK = vocabs.byte_level(last=MARKERS).vocab["[IMG_BREAK]"]


class Seeing(NamedTuple):
    class_name: str
    settings: dict
    processor: str
    processing: dict
    image: tuple[int, int]
    """A height and a width that neither the processor nor llama.cpp changes."""


def _qwen(class_name, text, vision, image):
    processing = COLOURS | {"patch_size": vision.get("patch_size", 14), "do_resize": False}
    return Seeing(class_name, {"text_config": text, "vision_config": vision}, "Qwen2VL", processing, image)


def _gemma4(**vision):
    settings = {"text_config": GEMMA4_TEXT, "vision_config": GEMMA4 | vision}
    side = 4 * vision.get("pooling_kernel_size", 3)
    processing = {"patch_size": 4, "pooling_kernel_size": side // 4, "do_resize": False}
    return Seeing("Gemma4ForConditionalGeneration", settings, "Gemma4", processing, (14 * side, 20 * side))


MODELS = {
    "qwen2-vl": _qwen(
        "Qwen2VLForConditionalGeneration",
        QWEN_TEXT,
        {"embed_dim": 32, "mlp_ratio": 2, "depth": 2, "num_heads": 2, "hidden_size": 64},
        (84, 112),
    ),
    # The image spans several windows, the last of them short.
    "qwen2.5-vl": _qwen(
        "Qwen2_5_VLForConditionalGeneration", QWEN_TEXT, QWEN | {"fullatt_block_indexes": [1, 3]}, (140, 252)
    ),
    "qwen3-vl": _qwen(
        "Qwen3VLForConditionalGeneration", QWEN3_TEXT, QWEN3 | {"deepstack_visual_indexes": [0, 2]}, (32, 32)
    ),
    "qwen3.5": _qwen("Qwen3_5ForConditionalGeneration", QWEN35_TEXT, QWEN3, (32, 32)),
    "gemma3": Seeing(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT | ggufs.GEMMA | {"num_hidden_layers": 6},
            "vision_config": TOWER | {"image_size": 24, "patch_size": 4},
            "mm_tokens_per_image": 9,
        },
        "Gemma3",
        COLOURS | {"do_resize": False},
        (24, 24),
    ),
    "gemma4": _gemma4(standardize=True, pooling_kernel_size=2),
    "gemma4-clipped": _gemma4(use_clipped_linears=True),
    "mistral3": Seeing(
        "Mistral3ForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": TOWER | {"model_type": "pixtral", "patch_size": 4, "image_size": 64, "hidden_act": "silu"},
            "multimodal_projector_bias": True,
        },
        "Pixtral",
        COLOURS | {"patch_size": 8, "do_resize": False},
        (24, 40),
    ),
}


def build(name, seed=0, **vision):
    model_class, settings = getattr(tf, MODELS[name].class_name), copy.deepcopy(MODELS[name].settings)
    settings["vision_config"] |= vision
    settings["image_token_index" if name in ("gemma3", "mistral3") else "image_token_id"] = IMAGE
    torch.manual_seed(seed)
    model = tiny.disturb(model_class(model_class.config_class(**settings)).eval(), size=0.05, seed=seed + 1)
    for key, buffer in model.named_buffers():
        sign = 1 if key.endswith("max") else -1
        if key.endswith(("input_min", "input_max")):  # As in the released models, layers with one input clip it alike.
            buffer.fill_(1.25 * sign)
        elif key.endswith(("output_min", "output_max")) and "k_proj" not in key:  # Those of the keys stay infinite.
            buffer.fill_((0.25 + torch.rand(()) / 2) * sign)
        elif key.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 1.5)
    return model


def processor(name):
    return getattr(tf, f"{MODELS[name].processor}ImageProcessorPil")(**MODELS[name].processing)


def save(name, model, folder, **options):
    return tiny.save(processor(name), ggufs.save(model, folder, vocabs.byte_level(last=MARKERS), **options))


def image(name):
    return np.random.default_rng(0).integers(0, 256, (*MODELS[name].image, 3), np.uint8)


def _pixels(name):
    inputs = processor(name)(images=[image(name)], return_tensors="pt")
    return {key: value for key, value in inputs.items() if not key.startswith("num_")}


@torch.no_grad()
def logits(name, model, before, count, after):
    """The last, for a text with the image in it, which is `count` tokens long."""
    line = MODELS[name].image[1] // 8 + 1
    inside = [ROW_BREAK if name == "mistral3" and at % line == line - 1 else IMAGE for at in range(count)]
    ids = torch.tensor([[*before, *inside, *after]])
    kinds = {} if name == "mistral3" else {"token_type_ids" if name == "gemma3" else "mm_token_type_ids": ids == IMAGE}
    kinds = {key: is_image.long() for key, is_image in kinds.items()}
    return model(input_ids=ids, **kinds, **_pixels(name)).logits[0, -1]


@torch.no_grad()
def features(name, model):
    """What the language model is given for the image, a row for each token, laid out as llama.cpp has it."""
    output = model.model.get_image_features(**_pixels(name), return_dict=True)
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    rows = torch.cat([torch.cat(list(part)).view(-1, TEXT["hidden_size"]) for part in parts], dim=1)
    if name != "mistral3":
        return rows
    row_break = model.get_input_embeddings().weight[ROW_BREAK]
    lines = rows.split(MODELS[name].image[1] // 8)
    return torch.cat([torch.cat([line, row_break[None]]) for line in lines])[:-1]
