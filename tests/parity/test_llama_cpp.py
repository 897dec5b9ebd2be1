"""GGUF against llama.cpp. REGRAFT_PEER_LLAMA names an environment with its programs, and REGRAFT_PEER_CONVERTER the
folder of its converter."""

import inspect
import json
import shutil
import textwrap

import gguf
import pytest
import sentencepiece
import torch
import transformers as tf

import regraft
from support import ggufs, tiny
from support.llama_cpp import ALIKE, AWKWARD, PROMPT, convert, distance_in_llama_cpp, ids_in_llama_cpp, llama

pytestmark = pytest.mark.hub
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCEPIECE = {"mistral": tf.LlamaTokenizer, "mixtral": tf.LlamaTokenizer, "phi3": tf.LlamaTokenizer}
SENTENCEPIECE |= {"gemma2": tf.GemmaTokenizer, "gemma3": tf.GemmaTokenizer}
# These label a file, and change nothing that it computes.
LABELS = ("general.", "tokenizer.ggml.padding_token_id", "tokenizer.ggml.add_sep_token")


def assert_llama_cpp_computes(model, file, folder, *options):
    assert distance_in_llama_cpp(model, file, folder, *options) < 1e-3


@pytest.fixture(scope="module")
def models(tmp_path_factory, published):
    """A tiny model of each family with a real kind of tokenizer, and beside it the converter's GGUF."""
    root = tmp_path_factory.mktemp("models")
    for name in [*ALIKE, *ggufs.OTHERS]:
        folder = root / name
        if name not in SENTENCEPIECE:
            tiny.save(ggufs.build(name, 49152), folder)
            for path in published(INSTRUCT).glob("tokenizer*.json"):
                shutil.copy(path, folder)
            if name == "qwen2":  # transformers gives this family its own splitting rule, whatever the file says.
                tiny.save(tf.AutoTokenizer.from_pretrained(folder), folder)
            continue
        tiny.save(ggufs.build(name, 608), folder)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(inspect.getsource(textwrap).splitlines()),
            model_prefix=folder / "tokenizer",
            vocab_size=600,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=not name.startswith("gemma"),
            control_symbols=["<|endoftext|>"] if name == "phi3" else [],  # llama.cpp looks it up in any Phi-3.
            minloglevel=2,
        )
        roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": None, "mask_token": None}
        tiny.save(SENTENCEPIECE[name].from_pretrained(folder, add_bos_token=True, **roles), folder)
    # A published Phi-3 lists its special tokens in the tokenizer's config too.
    config, added = root / "phi3/tokenizer_config.json", json.loads((root / "phi3/tokenizer.json").read_text())
    listed = {token.pop("id"): token for token in added["added_tokens"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"added_tokens_decoder": listed}))
    convert(*root.iterdir())
    return root


@pytest.mark.parametrize("name", ALIKE)
def test_a_family_has_the_converters_tensors_and_settings(name, models, out):
    regraft.quantize(models / name, out, to="F32")
    (ours, _, tensors), (theirs, _, wanted) = ggufs.read(out), ggufs.read(models / f"{name}.gguf")
    torch.testing.assert_close(tensors, wanted, atol=0, rtol=1e-6)
    for fields in (ours, theirs):
        if scores := fields.get("tokenizer.ggml.scores"):
            # No merge makes a control token, and the converter scores those differently from family to family.
            pairs = zip(scores, fields["tokenizer.ggml.token_type"], strict=True)
            fields["tokenizer.ggml.scores"] = [score for score, kind in pairs if kind != gguf.TokenType.CONTROL]
    differing = {
        key: (str(ours.get(key))[:60], str(value)[:60])
        for key, value in theirs.items()
        if not key.startswith(LABELS) and ours.get(key) != value
    }
    assert not differing


@pytest.mark.parametrize("name", ALIKE)
def test_llama_cpp_computes_what_transformers_does(name, models, tmp_path, out):
    regraft.quantize(models / name, out, to="F32")
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_file=str(models / name / "tokenizer.json"))
    assert ids_in_llama_cpp(out / "model.gguf", AWKWARD, tmp_path) == tokenizer(AWKWARD).input_ids
    assert_llama_cpp_computes(tiny.load(models / name), out / "model.gguf", tmp_path)


@pytest.mark.parametrize("name", ALIKE)
def test_the_converters_file_is_read_as_the_model(name, models, out):
    regraft.merge([models / f"{name}.gguf"], out, method="passthrough")
    torch.testing.assert_close(*(tiny.outputs(tiny.load(one)) for one in (out, models / name)), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ggufs.OTHERS)
def test_another_family_is_learned_from_a_quantized_file(name, models, tmp_path, out):
    template, tuned = tmp_path / "base.gguf", shutil.copytree(models / name, tmp_path / "tuned")
    llama("quantize", models / f"{name}.gguf", template, "Q4_0", 1)
    model = tiny.disturb(ggufs.build(name, 49152), size=0.004)
    regraft.quantize(tiny.save(model, tuned), out, to="F32", like=template, base=models / name)
    assert_llama_cpp_computes(model, out / "model.gguf", tmp_path)
    regraft.quantize(tuned, out, like=template, base=models / name, overwrite=True)
    assert ggufs.read(out)[1] == ggufs.read(template)[1]


@pytest.mark.parametrize("name", ggufs.ADAPTERS)
def test_llama_cpp_applies_an_adapter_as_peft_does(name, models, tmp_path, out):
    trained = tiny.with_lora(tiny.load(models / name), **ggufs.ADAPTERS[name])
    regraft.adapter_convert(models / name, tiny.save(trained, tmp_path / "adapter"), out, to="gguf")
    assert_llama_cpp_computes(trained, models / f"{name}.gguf", tmp_path, "--lora", out / "adapter.gguf")


def test_a_real_model_tokenises_alike_answers_and_stops(published, tmp_path, out):
    regraft.quantize(published(INSTRUCT), out, to="Q4_K_M")
    tokenizer, file = tf.AutoTokenizer.from_pretrained(published(INSTRUCT)), out / "model.gguf"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": AWKWARD}], tokenize=False)
    for text in (chat, inspect.getsource(textwrap)):
        assert ids_in_llama_cpp(file, text, tmp_path) == tokenizer(text).input_ids
    chatting = ["--jinja", "-cnv", "-st", "-n", 200, "--temp", 0, "-t", 1]
    answer = llama("completion", "-m", file, "-p", "What is the capital of France?", *chatting)
    assert "Paris" in answer
    assert "[end of text]" in answer


@pytest.mark.parametrize(
    ("dense", "experts", "settings"),
    [
        ("qwen2", 2, {}),
        ("qwen2", 3, {"experts_per_token": 1}),
        ("qwen2", 4, {"gate_mode": "random"}),
        ("qwen2", 4, {"gate_mode": "uniform_random"}),
        ("qwen2", 3, {"shared_experts": [{"residual_scale": 0.3}]}),
        ("qwen3", 3, {}),
        ("llama3", 3, {}),
    ],
)
def test_a_mixture_computes_the_same_there(dense, experts, settings, published, tmp_path, out):
    folders = []
    for seed in range(experts + 1):
        model = tiny.disturb(ggufs.build(dense, 49152, tie_word_embeddings=True), "mlp", size=0.1, seed=seed)
        folders.append(tiny.save(model, tmp_path / str(seed)))
    for path in published(INSTRUCT).glob("tokenizer*.json"):
        shutil.copy(path, folders[0])
    entries = [
        {"source_model": one, "positive_prompts": [word]}
        for one, word in zip(folders[1:], PROMPT.split(), strict=False)
    ]
    shared = [entry | {"source_model": folders[0]} for entry in settings.get("shared_experts", ())]
    regraft.moe({"base_model": folders[0], "experts": entries, **settings, "shared_experts": shared}, out)
    regraft.quantize(out, tmp_path / "gguf", to="F32")
    assert_llama_cpp_computes(tiny.load(out), tmp_path / "gguf/model.gguf", tmp_path)
