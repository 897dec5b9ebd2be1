"""Tiny models of each family that GGUF is written for, and the `gguf` package as the reader of what regraft writes."""

import copy
import math

import gguf
import torch
import transformers as tf

import regraft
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
ALTERNATING = ["sliding_attention", "full_attention"]
GEMMA4 = {"sliding_window": 8, "global_head_dim": 32, "initializer_range": 0.1}
GRANITE_HYBRID = GRANITE | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 32}
GRANITE_HYBRID |= {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 8}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
ROUTED |= {"n_group": 4, "topk_group": 2}
MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 2, 2]}
PARTIAL_MROPE = MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
NEMOTRON = {"num_hidden_layers": 4, "mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
NEMOTRON |= {"chunk_size": 8}
# llama.cpp rounds the ends of YaRN's ramp, and gpt-oss does not. With these settings they are whole: 0 and 4.
WHOLE_RAMP = YARN | SHORTER | {"rope_theta": (64 / (2 * math.pi)) ** 2 * (1 + 1e-6), "truncate": False}
OLMO3_ROPE = {"full_attention": YARN | SHORTER, "sliding_attention": {"rope_type": "default", "rope_theta": 1e3}}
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
    "granite-shared": ("GraniteMoeSharedForCausalLM", GRANITE | tiny.EXPERTS | {"shared_intermediate_size": 32}),
    "granite4": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_HYBRID | {"num_local_experts": 0, "layer_types": ["full_attention"] * 2},
    ),
    "granite-hybrid": ("GraniteMoeHybridForCausalLM", GRANITE_HYBRID | {"num_local_experts": 0}),
    "granite-hybrid-moe": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_HYBRID | tiny.EXPERTS | {"position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "qwen2-moe": ("Qwen2MoeForCausalLM", QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen2.5-vl": ("Qwen2_5_VLForConditionalGeneration", {"rope_parameters": MROPE}),
    "qwen3-vl": ("Qwen3VLForConditionalGeneration", {"rope_parameters": MROPE}),
    "qwen3-vl-moe": ("Qwen3VLMoeForConditionalGeneration", QWEN_EXPERTS | {"rope_parameters": MROPE}),
    "qwen3-next": ("Qwen3NextForCausalLM", DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen3.5": ("Qwen3_5ForCausalLM", DELTA_NET | {"rope_parameters": PARTIAL_MROPE}),
    "qwen3.5-moe": (
        "Qwen3_5MoeForCausalLM",
        DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 96, "rope_parameters": PARTIAL_MROPE},
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": ALTERNATING * 2, "final_logit_softcapping": 30.0}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32},
    ),
    "gemma4-moe": (
        "Gemma4ForCausalLM",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gpt-oss": ("GptOssForCausalLM", tiny.EXPERTS | {"sliding_window": 8, "rope_parameters": WHOLE_RAMP}),
    "lfm2": ("Lfm2ForCausalLM", {"full_attn_idxs": [1], "intermediate_size": 130, "block_multiple_of": 32}),
    "lfm2-moe": (
        "Lfm2MoeForCausalLM",
        QWEN_EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    ),
    "nemotron-h": ("NemotronHForCausalLM", NEMOTRON | {"hybrid_override_pattern": "M-*-"}),
    "nemotron-h-moe": (
        "NemotronHForCausalLM",
        NEMOTRON | ROUTED | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 96},
    ),
    "ministral3": (
        "Ministral3ForCausalLM",
        {
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 8, "factor": 32.0, "llama_4_scaling_beta": 0.3}
            | {"mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
    "smollm3": ("SmolLM3ForCausalLM", {"num_hidden_layers": 4}),
    "olmo2": ("Olmo2ForCausalLM", {"tie_word_embeddings": True}),
    "olmo3": ("Olmo3ForCausalLM", {"num_hidden_layers": 4, "sliding_window": 8, "rope_parameters": OLMO3_ROPE}),
    "glm4-moe": ("Glm4MoeForCausalLM", ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek-v3": (
        "DeepseekV3ForCausalLM",
        ROUTED
        | {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
        | {"rope_parameters": YARN | SHORTER | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
}
# These have no declared mapping.
OTHERS = {
    "gpt-neox": ("GPTNeoXForCausalLM", {}),
    "mamba": ("MambaForCausalLM", {"intermediate_size": 128, "time_step_rank": 32, "initializer_range": 0.1}),
}
_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
}


def build(name, vocab_size=512, seed=0, **settings):
    """Qwen-VL has no class without a tower, so it gets the smallest."""
    class_name, particular = (MODELS | OTHERS)[name]
    model_class = getattr(tf, class_name)
    torch.manual_seed(seed)
    stated = copy.deepcopy(SIZES | particular | {"vocab_size": vocab_size} | settings)
    if name in ("gpt2", "gpt-neox", "mamba"):
        del stated["num_key_value_heads"], stated["head_dim"]
    if name == "gpt2":
        del stated["intermediate_size"]
    if name.startswith("gemma4"):
        stated["vocab_size_per_layer_input"] = vocab_size
    if "-vl" in name:
        tower = _TOWER | ({"deepstack_visual_indexes": [0], "num_position_embeddings": 4} if "qwen3" in name else {})
        stated = {"text_config": stated, "vision_config": tower}
    model = tiny.disturb(model_class(model_class.config_class(**stated)).eval(), size=0.05, seed=seed + 1)
    for key, buffer in model.named_buffers():
        if key.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            buffer += 0.1 * torch.randn(buffer.shape)
    return model


def save(model, folder, tokenizer=None, **options):
    return tiny.save(tokenizer or vocabs.byte_level(), tiny.save(model, folder, **options))


def read_back(file, folder):
    regraft.merge([file], folder, method="passthrough", overwrite=True)
    return folder


def assert_same_logits(first, second):
    torch.testing.assert_close(tiny.outputs(first), tiny.outputs(second), atol=2e-4, rtol=1e-4)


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
