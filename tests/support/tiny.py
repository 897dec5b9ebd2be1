"""Tiny random models of many families, and stock transformers and PEFT as the judges of what regraft writes."""

import copy
import json
import random
import re
from dataclasses import dataclass

import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION |= {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ |= {"decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SEQ2SEQ |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


IDS = {"input_ids": torch.arange(3, 63).view(3, 20)}
DECODER_IDS = {"decoder_input_ids": torch.arange(3, 33).view(3, 10)}
PIXELS = {"pixel_values": noise(3, 3, 16, 16)}


@dataclass(frozen=True)
class Family:
    class_name: str
    settings: dict
    inputs: dict
    task: str | None = None


FAMILIES = {
    "llama": Family("LlamaForCausalLM", DECODER, IDS, "CAUSAL_LM"),
    "qwen2-tied": Family("Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": True}, IDS, "CAUSAL_LM"),
    "gemma3": Family("Gemma3ForCausalLM", DECODER, IDS, "CAUSAL_LM"),
    "gpt2": Family("GPT2LMHeadModel", TEXT | {"bos_token_id": 1, "eos_token_id": 2}, IDS, "CAUSAL_LM"),
    "gpt-neox": Family("GPTNeoXForCausalLM", TEXT, IDS, "CAUSAL_LM"),
    "opt": Family("OPTForCausalLM", TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}, IDS, "CAUSAL_LM"),
    "falcon": Family("FalconForCausalLM", TEXT, IDS, "CAUSAL_LM"),
    "mamba": Family("MambaForCausalLM", TEXT, IDS, "CAUSAL_LM"),
    "bert": Family("BertForMaskedLM", TEXT, IDS),
    "bert-classifier": Family("BertForSequenceClassification", TEXT, IDS, "SEQ_CLS"),
    "nomic-bert": Family("NomicBertModel", TEXT, IDS, "FEATURE_EXTRACTION"),
    "t5": Family(
        "T5ForConditionalGeneration",
        {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
        IDS | DECODER_IDS,
        "SEQ_2_SEQ_LM",
    ),
    "bart": Family("BartForConditionalGeneration", SEQ2SEQ, IDS | DECODER_IDS, "SEQ_2_SEQ_LM"),
    "vit": Family("ViTForImageClassification", VISION, PIXELS),
    "resnet": Family(
        "ResNetForImageClassification", {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}, PIXELS
    ),
    "siglip-vision": Family("SiglipVisionModel", VISION, PIXELS),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        SEQ2SEQ | {"num_mel_bins": 16, "max_source_positions": 10, "max_target_positions": 32},
        {"input_features": noise(3, 16, 20)} | DECODER_IDS,
    ),
    "wav2vec2": Family(
        "Wav2Vec2ForCTC",
        TEXT
        | {"conv_dim": [16, 16], "conv_stride": [4, 2], "conv_kernel": [8, 3]}
        | {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
        {"input_values": noise(3, 200)},
    ),
    "mixtral": Family("MixtralForCausalLM", DECODER | EXPERTS, IDS, "CAUSAL_LM"),
    "qwen2-moe": Family(
        "Qwen2MoeForCausalLM",
        DECODER | {"num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 48},
        IDS,
        "CAUSAL_LM",
    ),
    "gpt-oss": Family("GptOssForCausalLM", DECODER | EXPERTS, IDS, "CAUSAL_LM"),
    "llava": Family(
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model", "hidden_size": 24},
            "image_token_index": 63,
            "vision_feature_layer": -1,
        },
        {"input_ids": torch.cat([torch.full((3, 4), 63), IDS["input_ids"]], dim=1)} | PIXELS,
    ),
    "clip": Family(
        "CLIPModel",
        {"text_config": TEXT | {"bos_token_id": 1, "eos_token_id": 2}, "vision_config": VISION, "projection_dim": 16},
        IDS | PIXELS,
    ),
}  # fmt: skip


def build(family="llama", *, seed=0, class_name=None, **settings):
    model_class = getattr(tf, class_name or FAMILIES[family].class_name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**copy.deepcopy(FAMILIES[family].settings) | settings)).eval()
    # Biases start at zero and norms at one, which would hide a tensor that is lost or mixed up.
    return disturb(model, size=0.02, seed=seed + 100)


def disturb(model, *parts, size=0.01, seed=2):
    """Change, at full rank, the tensors whose names hold one of the parts; all of them by default."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        statistics = [(name, buffer) for name, buffer in model.named_buffers() if "running_" in name]
        for name, tensor in [*model.named_parameters(), *statistics]:
            if not parts or any(part in name for part in parts):
                tensor += size * torch.randn(tensor.shape, generator=generator)
    return model


def plant(model, *parts, rank=2, size=0.02, seed=3):
    """Add a change of this rank to the matrices whose names hold one of the parts."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim > 1 and any(part in name for part in parts):
                for matrix in tensor if tensor.ndim == 3 and "experts" in name else [tensor]:
                    left = torch.randn(len(matrix), rank, generator=generator)
                    right = torch.randn(rank, matrix[0].numel(), generator=generator)
                    matrix += (size / rank**0.5 * left @ right).view(matrix.shape)
    return model


def with_lora(model, *, seed=4, **settings):
    """A PEFT model as if trained: every trainable tensor has moved, so a loader that does nothing cannot pass."""
    torch.manual_seed(seed)
    wrapped = get_peft_model(copy.deepcopy(model), LoraConfig(**{"r": 4, "lora_alpha": 8} | settings)).eval()
    with torch.no_grad():
        for tensor in wrapped.parameters():
            if tensor.requires_grad:
                tensor += 0.05 * torch.randn_like(tensor)
    return wrapped


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def load(folder, model_class=None, **options):
    """As stock transformers loads it, which must find every tensor that it needs and in the right shape."""
    model_class = model_class or getattr(tf, read_json(folder / "config.json")["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **{"dtype": torch.float32} | options)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model.eval()


def in_peft(model, adapter):
    return PeftModel.from_pretrained(model, adapter, strict_adapter_check="error").eval()


def outputs(model, family="llama"):
    with torch.no_grad():
        result = model(**FAMILIES[family].inputs)
    names = ("logits", "logits_per_image", "pooler_output", "last_hidden_state")
    return next(result[name] for name in names if result.get(name) is not None)


def assert_same_outputs(first, second, family="llama"):
    torch.testing.assert_close(outputs(first, family), outputs(second, family), atol=2e-5, rtol=1e-4)


def tensors_in(folder):
    return {
        name: tensor for file in sorted(folder.glob("*model*.safetensors")) for name, tensor in load_file(file).items()
    }


def edit_tensors(folder, change):
    """Rewrite a folder's one weights file. `change` edits its tensors in place, or returns new ones."""
    (file,) = folder.glob("*model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    changed = change(tensors)
    save_file(changed if isinstance(changed, dict) else tensors, file, metadata={"format": "pt"})


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def tokenizer(size=64, **options):
    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(4, size))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **roles | options)


def ctrl_c(*_):
    raise KeyboardInterrupt


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bits_in(folder):
    """Every tensor in and below a folder, by its file and name. The shards of one set count as one file."""
    bits = {}
    for file in sorted(folder.rglob("*")):
        if file.suffix == ".safetensors" or (file.suffix in (".bin", ".pt") and "model" in file.name):
            tensors = load_file(file) if file.suffix == ".safetensors" else torch.load(file, weights_only=True)
            stem = re.sub(r"-\d+-of-\d+", "", file.stem).replace("pytorch_model", "model")
            for name, tensor in tensors.items():
                content = tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
                bits[f"{file.parent.relative_to(folder) / stem}:{name}"] = tensor.dtype, tensor.shape, content
    assert bits, f"{folder} holds no weights"
    return bits


def assert_same_bits(first, second):
    """Two folders hold the same tensors: names, dtypes, shapes and every bit, the sign of a zero included."""
    a, b = bits_in(first), bits_in(second)
    assert a.keys() == b.keys()
    assert [name for name in a if a[name] != b[name]] == []


def sentences(count, *, words=range(4, 64), length=20, seed=0):
    chooser = random.Random(seed)
    return [" ".join(f"w{word}" for word in chooser.choices(words, k=length)) for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows))
    return path
