"""Generated bf16 Llamas: a base, and that base with a LoRA merged into its linear layers."""

import shutil
from pathlib import Path

import torch
from hub import downloaded
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.core_model_loading import revert_weight_conversion

LAYERS = 22
"""With this many, the model has 1.2B parameters."""
SMALL = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 49152,
}
LARGE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
"""With 32 layers, these widths make 7.2B parameters."""
MANY_EXPERTS = {
    "num_hidden_layers": 52,
    "num_experts": 384,
    "hidden_size": 32,
    "moe_intermediate_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
RANK = 16
CHANGE = 0.01
"""The LoRA's size, relative to the weight's."""


def llama_pair(folder: Path, layers: int = LAYERS) -> tuple[Path, Path]:
    return llama(folder, layers, None), llama(folder, layers, 1)


def llama(folder: Path, layers: int, lora: int | None, widths: dict[str, int] = SMALL) -> Path:
    """A model's folder, generated once and then reused. `lora` seeds the change; the base has none."""
    folder = folder / f"{'base' if lora is None else f'tuned{lora}'}-{widths['hidden_size']}x{layers}"
    if (folder / "config.json").exists():
        return folder
    config = LlamaConfig(
        **widths,
        num_hidden_layers=layers,
        tie_word_embeddings=False,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    base = None if lora is None else safe_open(llama(folder.parent, layers, None, widths) / "model.safetensors", "pt")
    torch.manual_seed(lora or 0)
    tensors = {}
    for name, shape in shapes.items():
        if base is None:
            tensors[name] = (torch.empty(shape).normal_(std=0.02) if len(shape) == 2 else torch.ones(shape)).bfloat16()
        elif name.endswith("_proj.weight"):
            factors = torch.randn(shape[0], RANK), torch.randn(RANK, shape[1])
            tensors[name] = base.get_tensor(name).float().addmm_(*factors, alpha=CHANGE * 0.02 / RANK**0.5).bfloat16()
        else:
            tensors[name] = base.get_tensor(name)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config.save_pretrained(folder)
    return folder


def with_tokenizer(model: Path) -> Path:
    """A folder of links to a generated model and to SmolLM2's tokenizer, which has as many tokens."""
    folder = model.with_name(f"{model.name}-with-tokenizer")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for path in (*model.iterdir(), *downloaded("HuggingFaceTB/SmolLM2-135M-Instruct").glob("tokenizer*.json")):
        (folder / path.name).symlink_to(path.resolve())
    return folder


def mixture(folder: Path, seed: int) -> Path:
    """A Qwen3-MoE with as many tensors as the largest open models, 60,375, in 39 MB. Seed 0 is the base."""
    folder = folder / f"experts{seed}"
    if (folder / "config.json").exists():
        return folder
    config = Qwen3MoeConfig(**MANY_EXPERTS, architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16")
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(config)
    base, change = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)
    tensors = {}
    for name, tensor in revert_weight_conversion(model, model.state_dict()).items():
        weight = 0.02 * torch.randn(tensor.shape, generator=base)
        if seed and name.endswith("_proj.weight"):
            left, right = (torch.randn(size, 1, generator=change) for size in tensor.shape)
            weight += 0.002 * left @ right.T
        tensors[name] = weight.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config.save_pretrained(folder)
    return folder
