"""Tiny diffusion models, their adapters as trainers save them, and stock diffusers as the judge."""

import re

import diffusers
import tiny
import torch
import transformers as tf
from safetensors.torch import save_file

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


def pipeline():
    torch.manual_seed(0)
    return diffusers.StableDiffusionPipeline(
        unet=unet(),
        text_encoder=tf.CLIPTextModel(tf.CLIPTextConfig(**tiny.TEXT, bos_token_id=1, eos_token_id=2)).eval(),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        **dict.fromkeys(("tokenizer", "safety_checker", "feature_extractor")),
        requires_safety_checker=False,
    )


def load(folder, adapter=None, **options):
    loaded = diffusers.StableDiffusionPipeline.from_pretrained(folder, tokenizer=None, **options)
    if adapter:
        loaded.load_lora_weights(adapter.parent, weight_name=adapter.name)
    return loaded


@torch.no_grad()
def denoised(model, states=None):
    """What a UNet predicts, or a pipeline's UNet from its text encoder's states."""
    if isinstance(model, diffusers.DiffusionPipeline):
        return denoised(model.unet, model.text_encoder(**tiny.IDS).last_hidden_state)
    return model(tiny.noise(3, 4, 8, 8), 7, tiny.noise(3, 5, 32) if states is None else states).sample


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


_IN_RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
_IN_RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
_ORIGINAL = {
    r"time_embedding\.linear_(\d)": lambda found: f"time_embed.{2 * int(found[1]) - 2}",
    r"conv_in": "input_blocks.0.0",
    r"conv_norm_out": "out.0",
    r"conv_out": "out.2",
    r"down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.2.0.op",
    r"up_blocks\.0\.upsamplers\.0": "output_blocks.1.1",
    r"down_blocks\.(\d)\.(resnets|attentions)\.0": lambda at: (
        f"input_blocks.{2 * int(at[1]) + 1}.{int(at[2] != 'resnets')}"
    ),
    r"up_blocks\.(\d)\.(\w+)\.(\d)": lambda at: (
        f"output_blocks.{2 * int(at[1]) + int(at[3])}.{int(at[2] != 'resnets')}"
    ),
    r"mid_block\.resnets\.(\d)": lambda at: f"middle_block.{2 * int(at[1])}",
    r"mid_block\.attentions\.0": "middle_block.1",
}


def original_name(name):
    """What Stable Diffusion's authors call a module or tensor of this UNet."""
    if ".resnets." in name:
        name = ".".join(_IN_RESNET.get(part, part) for part in name.split("."))
    for pattern, replacement in _ORIGINAL.items():
        name = re.sub(f"^{pattern}", replacement, name)
    return name


def single_file(model, file):
    """A pipeline as one checkpoint, with a marker tensor and a header as such files have."""
    tensors = {f"model.diffusion_model.{original_name(name)}": value for name, value in model.unet.state_dict().items()}
    for name, value in model.text_encoder.state_dict().items():
        tensors[f"cond_stage_model.transformer.text_model.{name}"] = value
    tensors |= {f"first_stage_model.{name}": value for name, value in model.vae.state_dict().items()}
    header = {"modelspec.title": "Tiny", "modelspec.hash_sha256": "0x0"}
    return saved(tensors | {"v_pred": torch.tensor([])}, file, **header)


def from_single_file(file, folder):
    """The pipeline in `folder`, with the UNet and text encoder of this file."""
    model, start = load(folder), "cond_stage_model.transformer.text_model."
    model.unet = diffusers.UNet2DConditionModel.from_single_file(str(file), config=str(folder), subfolder="unet")
    tensors = {name.removeprefix(start): value for name, value in tiny.load_file(file).items() if start in name}
    model.text_encoder.load_state_dict(tensors)
    return model
