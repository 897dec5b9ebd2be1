"""Tiny models of each family that GGUF is written for, and the `gguf` package as the reader of what regraft writes."""

import copy

import gguf
import torch
import transformers as tf

from support import tiny, vocabs

# Large weights make attention sharp, so that a wrong RoPE, window or scale shows in the logits.
SIZES = tiny.DECODER | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "initializer_range": 0.2}
SIZES |= {"max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e3}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e3}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [3.0] * 6}
SHORTER = {"original_max_position_embeddings": 64}
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 8}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
MODELS = {
    "llama": ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("LlamaForCausalLM", {"rope_parameters": LLAMA3 | SHORTER, "tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {"sliding_window": None, "head_dim": 32}),
    "mixtral": ("MixtralForCausalLM", tiny.EXPERTS),
    "qwen2": ("Qwen2ForCausalLM", {"rope_parameters": YARN | SHORTER}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", tiny.EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gemma2": ("Gemma2ForCausalLM", GEMMA),
    "gemma3": ("Gemma3ForCausalLM", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE}),
    "phi3": (
        "Phi3ForCausalLM",
        {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75}, "max_position_embeddings": 2048}
        | {"original_max_position_embeddings": 1024},
    ),
    "gpt2": ("GPT2LMHeadModel", {"n_ctx": 256}),
    "granite": ("GraniteForCausalLM", GRANITE),
    "granite-moe": ("GraniteMoeForCausalLM", GRANITE | tiny.EXPERTS),
}
# These have no declared mapping.
OTHERS = {
    "gpt-neox": ("GPTNeoXForCausalLM", {}),
    "mamba": ("MambaForCausalLM", {"intermediate_size": 128, "time_step_rank": 32, "initializer_range": 0.1}),
    "qwen2-moe": (
        "Qwen2MoeForCausalLM",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 96,
        },
    ),
}


def build(name, vocab_size=512, seed=0, **settings):
    class_name, particular = (MODELS | OTHERS)[name]
    model_class = getattr(tf, class_name)
    torch.manual_seed(seed)
    stated = copy.deepcopy(SIZES | particular | {"vocab_size": vocab_size} | settings)
    if name in ("gpt2", "gpt-neox", "mamba"):
        del stated["num_key_value_heads"], stated["head_dim"]
    if name == "gpt2":
        del stated["intermediate_size"]
    return tiny.disturb(model_class(model_class.config_class(**stated)).eval(), size=0.05, seed=seed + 1)


def save(model, folder, tokenizer=None, **options):
    return tiny.save(tokenizer or vocabs.byte_level(), tiny.save(model, folder, **options))


def read(path):
    """A file's keys, and each tensor's type and values."""
    reader = gguf.GGUFReader(path if path.is_file() else path / "model.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(*tensor.shape[::-1].tolist())
        for tensor in reader.tensors
    }
    return fields, {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}, tensors


def write(path, fields, tensors, type_name="F32"):
    """As the `gguf` package writes and rounds them."""
    writer = gguf.GGUFWriter(path, fields["general.architecture"])
    for key, value in fields.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[type_name if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.detach().contiguous().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


ADAPTERS = {
    "llama": {"target_modules": ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"], "use_rslora": True}
    | {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"down_proj": 3}},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"]},
    "mixtral": {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}
"""LoRAs whose scales or layouts llama.cpp does not share with PEFT."""
