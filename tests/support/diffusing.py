"""Tiny diffusion models, their adapters as trainers save them, and stock diffusers as the judge."""

import re

import diffusers
import torch
import transformers as tf
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from support import tiny

diffusers.utils.logging.set_verbosity_error()
diffusers.utils.logging.disable_progress_bar()

UNET = {
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 32,
    "attention_head_dim": 4,
    "norm_num_groups": 4,
}
# SDXL's arrangement of blocks, with its linear projections and its embedding of the image's size.
XL_UNET = UNET | {
    "block_out_channels": (8, 16, 16),
    "layers_per_block": 2,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 64,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 6 * 4 + 32,
}
FLUX = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
FLUX |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)}
ATTENTION = "down_blocks.0.attentions.0"
UNET_RANKS = {
    f"{ATTENTION}.transformer_blocks.0.attn1.to_q": 4,
    f"{ATTENTION}.transformer_blocks.0.attn2.to_out.0": 2,
    f"{ATTENTION}.proj_in": 4,
    "down_blocks.1.resnets.0.conv1": 3,
    "mid_block.attentions.0.transformer_blocks.0.ff.net.2": 4,
    "up_blocks.1.attentions.1.transformer_blocks.0.attn2.to_k": 4,
}
ENCODER_RANKS = {"encoder.layers.0.self_attn.q_proj": 2, "encoder.layers.1.self_attn.out_proj": 4}


def unet(seed=0):
    torch.manual_seed(seed)
    return tiny.disturb(diffusers.UNet2DConditionModel(**UNET).eval(), size=0.02)


def pipeline(xl=False):
    torch.manual_seed(0)
    config = tf.CLIPTextConfig(**tiny.TEXT, bos_token_id=1, eos_token_id=2, projection_dim=32)
    parts = {
        "unet": diffusers.UNet2DConditionModel(**XL_UNET).eval() if xl else unet(),
        "text_encoder": tf.CLIPTextModel(config).eval(),
        "vae": diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        "tokenizer": None,
    }
    if xl:
        second = tf.CLIPTextModelWithProjection(config).eval()
        return diffusers.StableDiffusionXLPipeline(**parts, text_encoder_2=second, tokenizer_2=None)
    return diffusers.StableDiffusionPipeline(
        **parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )


def load(folder, adapter=None, **options):
    loaded = diffusers.DiffusionPipeline.from_pretrained(folder, tokenizer=None, **options)
    if adapter:
        loaded.load_lora_weights(adapter.parent, weight_name=adapter.name)
    return loaded


@torch.no_grad()
def denoised(model):
    """What a UNet predicts, or a pipeline's UNet from its text encoders' states."""
    latents = tiny.noise(3, 4, 8, 8)
    if not isinstance(model, diffusers.DiffusionPipeline):
        return model(latents, 7, tiny.noise(3, 5, 32)).sample
    states, added = model.text_encoder(**tiny.IDS).last_hidden_state, None
    if isinstance(model, diffusers.StableDiffusionXLPipeline):
        second = model.text_encoder_2(**tiny.IDS)
        states = torch.cat([states, second.last_hidden_state], dim=-1)
        added = {"text_embeds": second.text_embeds, "time_ids": tiny.noise(3, 6)}
    return model.unet(latents, 7, states, added_cond_kwargs=added).sample


def flux():
    torch.manual_seed(0)
    return diffusers.FluxTransformer2DModel(**FLUX).eval()


def flux_with(adapter):
    model = flux()
    tensors, alphas, metadata = diffusers.FluxPipeline.lora_state_dict(
        adapter.parent, weight_name=adapter.name, return_alphas=True, return_lora_metadata=True
    )
    model.load_lora_adapter(tensors, network_alphas=alphas, metadata=metadata)
    return model


@torch.no_grad()
def flux_output(model):
    positions = {"img_ids": tiny.noise(6, 3), "txt_ids": tiny.noise(5, 3)}
    return model(tiny.noise(2, 6, 4), tiny.noise(2, 5, 32), tiny.noise(2, 32), torch.ones(2), **positions).sample


def assert_close(first, second):
    torch.testing.assert_close(first, second, atol=5e-5, rtol=1e-4)


def lora(stem, shape, rank, seed=0):
    """One module's tensors as kohya saves them, with a B that is not zero and an alpha that is not the rank."""
    generator = torch.Generator().manual_seed(seed + sum(shape) + rank)
    return {
        f"{stem}.lora_down.weight": 0.1 * torch.randn(rank, *shape[1:], generator=generator),
        f"{stem}.lora_up.weight": 0.1 * torch.randn(shape[0], rank, *[1] * (len(shape) - 2), generator=generator),
        f"{stem}.alpha": torch.tensor(5.0 if len(shape) == 2 else 1.5),
    }


def kohya(file, model, *, rename=str, seed=0):
    """A LoRA for a pipeline, or for a UNet alone."""
    parts = [("lora_unet_", getattr(model, "unet", model), UNET_RANKS, rename)]
    if hasattr(model, "text_encoder"):
        parts.append(("lora_te_text_model_", model.text_encoder, ENCODER_RANKS, str))
    tensors = {}
    for start, network, ranks, name_of in parts:
        for module, rank in ranks.items():
            stem = start + name_of(module).replace(".", "_")
            tensors |= lora(stem, network.get_submodule(module).weight.shape, rank, seed)
    return saved(tensors, file, ss_output_name="style", sshs_model_hash="0")


def saved(tensors, file, **metadata):
    file.parent.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, metadata=metadata or None)
    return file


def kohya_xl(file, model):
    """As kohya's SDXL trainer saves a LoCon: original names, every layer of every block, and fp16."""
    layers = (torch.nn.Linear, torch.nn.Conv2d)
    stems = {
        "lora_unet_" + original_name(name, model.unet): module
        for name, module in model.unet.named_modules()
        if isinstance(module, layers) and "block" in name
    }
    for start, encoder in (("lora_te1_", model.text_encoder), ("lora_te2_", model.text_encoder_2)):
        for name, module in encoder.named_modules():
            if isinstance(module, layers) and "layers" in name:
                stems[f"{start}text_model.{name.removeprefix('text_model.')}"] = module
    tensors = {}
    for seed, (stem, module) in enumerate(stems.items()):
        parts = lora(stem.replace(".", "_"), module.weight.shape, 4 if module.weight.ndim == 2 else 2, seed)
        tensors |= {name: tensor.half() for name, tensor in parts.items()}
    return saved(tensors, file, ss_base_model_version="sdxl_base_v1-0", ss_network_module="networks.lora")


_IN_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_IN_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
_IN_OPENCLIP = {
    "text_model.embeddings.position_embedding.weight": "positional_embedding",
    "text_model.embeddings.": "",
    "text_model.final_layer_norm": "ln_final",
    "text_model.encoder.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def original_name(name, model=None):
    """What Stable Diffusion's authors call a module or tensor of a UNet."""
    config = model.config if model else UNET
    step = config["layers_per_block"] + 1
    if ".resnets." in name:
        name = ".".join(_IN_RESNET.get(part, part) for part in name.split("."))
    replacements = {
        r"time_embedding\.linear_(\d)": lambda at: f"time_embed.{2 * int(at[1]) - 2}",
        r"add_embedding\.linear_(\d)": lambda at: f"label_emb.0.{2 * int(at[1]) - 2}",
        r"conv_in": "input_blocks.0.0",
        r"conv_norm_out": "out.0",
        r"conv_out": "out.2",
        r"down_blocks\.(\d)\.downsamplers\.0\.conv": lambda at: f"input_blocks.{step * (int(at[1]) + 1)}.0.op",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda at: (
            f"output_blocks.{step * (int(at[1]) + 1) - 1}.{1 + ('Attn' in config['up_block_types'][int(at[1])])}"
        ),
        r"down_blocks\.(\d)\.(\w+)\.(\d)": lambda at: (
            f"input_blocks.{step * int(at[1]) + int(at[3]) + 1}.{int(at[2] != 'resnets')}"
        ),
        r"up_blocks\.(\d)\.(\w+)\.(\d)": lambda at: (
            f"output_blocks.{step * int(at[1]) + int(at[3])}.{int(at[2] != 'resnets')}"
        ),
        r"mid_block\.resnets\.(\d)": lambda at: f"middle_block.{2 * int(at[1])}",
        r"mid_block\.attentions\.0": "middle_block.1",
    }
    for pattern, replacement in replacements.items():
        name = re.sub(f"^{pattern}", replacement, name)
    return name


def as_openclip(encoder):
    """With q, k and v in one tensor, and the projection transposed."""
    state = encoder.state_dict()
    tensors = {"text_projection": state.pop("text_projection.weight").T, "logit_scale": torch.tensor(4.6)}
    for name, value in state.items():
        if "q_proj" in name:
            value = torch.cat([state[name.replace("q_proj", f"{letter}_proj")] for letter in "qkv"])
        for old, new in (_IN_OPENCLIP | {"q_proj.": "in_proj_"}).items():
            name = name.replace(old, new)
        if not re.search("[kv]_proj", name):
            tensors[name] = value
    return tensors


def single_file(model, file):
    """A pipeline as one checkpoint, with the buffers, markers and header that such files have."""
    is_xl = isinstance(model, diffusers.StableDiffusionXLPipeline)
    clip = model.text_encoder.state_dict() | {"embeddings.position_ids": torch.arange(64).unsqueeze(0)}
    parts = {
        "model.diffusion_model.": {
            original_name(name, model.unet): value for name, value in model.unet.state_dict().items()
        },
        f"{'conditioner.embedders.0' if is_xl else 'cond_stage_model'}.transformer.text_model.": clip,
        "conditioner.embedders.1.model.": as_openclip(model.text_encoder_2) if is_xl else {},
        "first_stage_model.": model.vae.state_dict(),
        "": {"v_pred": torch.tensor([]), "betas": torch.linspace(0, 1, 9), "model_ema.num_updates": torch.tensor(7)},
    }
    tensors = {start + name: value for start, part in parts.items() for name, value in part.items()}
    return saved(tensors, file, **{"modelspec.title": "Tiny", "modelspec.hash_sha256": "0x0"})


def from_single_file(file, folder):
    """The pipeline in `folder`, with the UNet and text encoders that diffusers reads from this file."""
    model, tensors = load(folder), tiny.load_file(file)
    model.unet = diffusers.UNet2DConditionModel.from_single_file(str(file), config=str(folder), subfolder="unet")
    clip = {name.partition(".text_model.")[2]: value for name, value in tensors.items() if ".text_model." in name}
    del clip["embeddings.position_ids"]
    model.text_encoder.load_state_dict(clip)
    if second := getattr(model, "text_encoder_2", None):
        second.load_state_dict(
            converters.convert_open_clip_checkpoint(second, tensors, "conditioner.embedders.1.model.")
        )
    return model


def narrow_flux():
    """One block of each kind under the original names. diffusers' converters need the real heights, but no widths."""
    heights = {"img_in": 1, "txt_in": 1, "final_layer.linear": 1, "final_layer.adaLN_modulation.1": 2}
    heights |= {f"{name}_in.{end}_layer": 1 for name in ("time", "vector", "guidance") for end in ("in", "out")}
    heights |= {"single_blocks.0.linear1": 7, "single_blocks.0.linear2": 1, "single_blocks.0.modulation.lin": 3}
    for stream in ("img", "txt"):
        layers = {"attn.qkv": 3, "attn.proj": 1, "mlp.0": 4, "mlp.2": 1, "mod.lin": 6}
        heights |= {f"double_blocks.0.{stream}_{name}": height for name, height in layers.items()}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(3072 * height, 6) for name, height in heights.items()}
    tensors |= {f"{name}.bias": torch.randn(3072 * height) for name, height in heights.items()}
    for owner in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        tensors |= {f"{owner}.norm.{name}_norm.scale": torch.randn(128) for name in ("query", "key")}
    return tensors


def flux_in_diffusers(tensors):
    return converters.convert_flux_transformer_checkpoint_to_diffusers(dict(tensors))
