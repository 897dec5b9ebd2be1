"""Pruned models in llama.cpp, against stock transformers."""

import pytest
import transformers as tf

import regraft
from support import ggufs, tiny, vocabs
from support.llama_cpp import distance_in_llama_cpp, ids_in_llama_cpp

EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
MIXTURES = [name for name, (_, settings) in ggufs.MODELS.items() if any(map(settings.get, EXPERTS))]
HYBRIDS = {
    "gemma3": ({"num_hidden_layers": 13}, 7),
    "gpt-oss": ({"num_hidden_layers": 4}, 2),
    "qwen3-next": ({"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}, 2),
    "smollm3": ({"num_hidden_layers": 8}, 4),
    "gemma4": ({"num_hidden_layers": 6, "layer_types": ggufs.ALTERNATING * 3}, 4),
    "nemotron-h-moe": ({}, 3),
    "deepseek-v3": ({"num_hidden_layers": 3}, 2),
}


def pruned_gguf(model, folder, **kept):
    whole = ggufs.save(model, folder / "whole", vocabs.byte_level(vocabs.WORDS))
    result = regraft.prune(whole, folder / "pruned", text=vocabs.prose(folder / "prose.jsonl"), **kept)
    assert result.share < 1 and not result.warnings
    regraft.quantize(folder / "pruned", folder / "gguf", to="F32")
    (file,) = (file for file in (folder / "gguf").glob("*.gguf") if "mmproj" not in file.name)
    assert distance_in_llama_cpp(tiny.load(folder / "pruned"), file, folder) < 5e-3
    return file


@pytest.mark.parametrize("name", MIXTURES)
def test_fewer_experts(name, tmp_path):
    has_groups = "n_group" in ggufs.MODELS[name][1]
    pruned_gguf(ggufs.build(name, **{"n_routed_experts": 16} if has_groups else {}), tmp_path, experts="75%")


@pytest.mark.parametrize("name", HYBRIDS)
def test_fewer_layers_of_a_hybrid(name, tmp_path):
    settings, layers = HYBRIDS[name]
    pruned_gguf(ggufs.build(name, **settings), tmp_path, layers=layers)


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_fewer_tokens(name, tmp_path):
    file, text = pruned_gguf(ggufs.build(name), tmp_path, vocabulary=320), " ".join(vocabs.WORDS)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "pruned/tokenizer.json"))
    assert ids_in_llama_cpp(file, text, tmp_path) == tokenizer(text).input_ids
