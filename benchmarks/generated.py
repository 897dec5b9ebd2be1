"""Generated bf16 Llamas: a base, and that base with a LoRA merged into its linear layers."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS = 22
"""With this many, the model has 1.2B parameters."""
RANK = 16
CHANGE = 0.01
"""The LoRA's size, relative to the weight's."""


def llama_pair(folder: Path, layers: int = LAYERS) -> tuple[Path, Path]:
    """The two models' folders. They are generated once and then reused."""
    base, tuned = folder / f"base-{layers}", folder / f"tuned-{layers}"
    if (tuned / "config.json").exists():
        return base, tuned
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=49152,
        tie_word_embeddings=False,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    tensors = {
        name: (0.02 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape)).bfloat16()
        for name, shape in shapes.items()
    }
    _save(tensors, config, base)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            change = torch.randn(weight.shape[0], RANK) @ torch.randn(RANK, weight.shape[1])
            tensors[name] = (weight.float() + change * (CHANGE * 0.02 / RANK**0.5)).bfloat16()
    _save(tensors, config, tuned)
    return base, tuned


def _save(tensors: dict[str, torch.Tensor], config: LlamaConfig, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config.save_pretrained(folder)
