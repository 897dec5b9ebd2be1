"""Each family's tiny model in llama.cpp, against stock transformers."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import transformers as tf
from tokenizers import Regex, pre_tokenizers

import regraft
from regraft.formats.gguf import vocabulary
from regraft.formats.gguf.file import read_gguf
from regraft.tensors.value import File
from support import ggufs, releases, tiny, towers, vocabs
from support.llama_cpp import ALIKE, AWKWARD, convert, distance_in_llama_cpp, ids_in_llama_cpp, llama, peer

WITHIN = 1e-3
SLIDING, FULL = ggufs.ALTERNATING
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VARIANTS = [
    ("llama", {"partial_rotary_factor": 0.5}),
    ("gemma2", {"layer_types": [FULL] * 2}),
    ("gemma3", {"layer_types": [FULL] * 7}),
    ("gemma3", {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}),
    ("olmo3", {"layer_types": [SLIDING, FULL] * 2}),
    ("olmo3", {"layer_types": [FULL] * 4}),
    ("gpt-oss", {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "tie_word_embeddings": True}),
    ("granite", {"head_dim": 32, "attention_bias": True, "mlp_bias": True}),
    ("granite4", {"num_local_experts": 4, "position_embedding_type": "rope"}),
    ("qwen2-moe", {"qkv_bias": False, "tie_word_embeddings": True}),
    ("qwen3.5", {"linear_num_value_heads": 2}),
    ("nemotron-h", {"mlp_bias": True}),
    ("nemotron-h-moe", {"moe_latent_size": 32}),
    ("glm4-moe", {"head_dim": 32, "first_k_dense_replace": 0, "n_shared_experts": 2, "norm_topk_prob": False}),
    ("deepseek-v3", {"q_lora_rank": None, "rope_parameters": None, "topk_group": 4}),
    ("deepseek-v3", {"rope_parameters": ggufs.YARN | ggufs.SHORTER | {"mscale": 0.7, "mscale_all_dim": 0.7}}),
    ("ministral3", {"rope_parameters": ggufs.YARN | ggufs.SHORTER | {"beta_fast": 4.0, "llama_4_scaling_beta": 0.1}}),
]


@pytest.fixture
def gelu_in_fp16(monkeypatch):
    """llama.cpp's GELU is a table in fp16. That alone takes some Gemmas to the limit, and could hide a small fault."""
    exact = tf.activations.GELUTanh.forward
    monkeypatch.setattr(
        tf.activations.GELUTanh, "forward", lambda self, x: exact(self, x.half().float()).half().float()
    )


def assert_computes(model, folder, tmp_path, within=WITHIN):
    regraft.quantize(folder, tmp_path / "out", to="F32")
    assert distance_in_llama_cpp(model, tmp_path / "out/model.gguf", tmp_path) < within


@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in ggufs.MODELS), *VARIANTS])
def test_llama_cpp_computes_what_transformers_does(name, settings, tmp_path):
    model = ggufs.build(name, **settings)
    assert_computes(model, ggufs.save(model, tmp_path / "model"), tmp_path)


@pytest.mark.parametrize("name", towers.MODELS)
def test_so_it_does_from_a_multimodal_class(name, gelu_in_fp16, tmp_path):
    model = towers.build(name)
    assert_computes(model, towers.save(name, model, tmp_path / "model"), tmp_path)


@pytest.mark.parametrize("name", releases.DRAFTED)
def test_a_draft_head_changes_nothing(name, tmp_path):
    releases.add_draft(folder := ggufs.save(model := ggufs.build(name), tmp_path / "model"))
    assert_computes(model, folder, tmp_path)


def test_mxfp4_experts_run(tmp_path):
    """llama.cpp rounds what it multiplies them by to 8 bits. Codes in the wrong order would be off by about 1."""
    assert_computes(releases.gpt_oss_in_mxfp4(tmp_path / "model"), tmp_path / "model", tmp_path, within=0.03)


@pytest.mark.parametrize("name", ggufs.MODELS)
def test_a_file_in_16_bits_runs_too(name, tmp_path):
    """llama.cpp aborts on a convolution that is not F32."""
    folder = ggufs.save(model := ggufs.build(name), tmp_path / "model")
    regraft.quantize(folder, tmp_path / "out", to="F16")
    assert distance_in_llama_cpp(model, tmp_path / "out/model.gguf", tmp_path) < 0.02


# The converter takes for granted some settings that the published models have.
AS_PUBLISHED = {
    "granite4": {"shared_intermediate_size": 96, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    "granite-hybrid": {"shared_intermediate_size": 96, "num_experts_per_tok": 0},
    "granite-hybrid-moe": {"position_embedding_type": "nope"},
    "gemma4-moe": {"final_logit_softcapping": 30.0},
    "qwen3-vl-moe": {"moe_intermediate_size": 24},
    "qwen3-next": {"mtp_num_hidden_layers": 1},
    "nemotron-h-moe": {"mamba_head_dim": 64},
    "deepseek-v3": {"scoring_func": "sigmoid"},
}
# It takes a dense Nemotron-H for the MoE, and writes a file that llama.cpp does not load.
CONVERTED = [name for name in ggufs.MODELS if name not in (*ALIKE, "nemotron-h")]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name in CONVERTED:
        markers = ["[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"]
        tokenizer = vocabs.gemma4() if "gemma4" in name else vocabs.byte_level(last=markers)
        rows = len(tokenizer) if "gemma4" in name else 512
        folder = ggufs.save(ggufs.build(name, rows, **AS_PUBLISHED.get(name, {})), root / name, tokenizer)
        if name in (*releases.DRAFTED, "qwen3-next"):
            releases.add_draft(folder)
        if name.startswith(("granite4", "granite-hybrid", "nemotron")):
            releases.with_older_config(name, folder)
        if name == "qwen3-vl-moe":
            releases.transpose_experts(folder)
    convert(*root.iterdir())
    return root


@pytest.mark.parametrize("name", CONVERTED)
def test_the_converters_file_is_read_as_the_model_and_serves_for_like(name, converted, tmp_path, out):
    theirs = converted / f"{name}.gguf"
    ggufs.assert_same_logits(tiny.load(ggufs.read_back(theirs, tmp_path / "back")), tiny.load(converted / name))
    regraft.quantize(converted / name, out, like=theirs)


@pytest.mark.parametrize("name", ggufs.MODELS)
def test_a_lora_on_every_layer_that_llama_cpp_adapts(name, gelu_in_fp16, tmp_path, out):
    model = ggufs.build(name)
    modules = [key for key, module in model.named_modules() if type(module).__name__ in ("Linear", "Conv1D")]
    ignored = ("visual", "lm_head", "per_layer_model_projection", "q_a_proj", "q_b_proj", "kv_a_proj", "kv_b_proj")
    if "mamba" in str(model).lower():  # PEFT refuses it, since fused kernels would not call it.
        ignored += ("out_proj",)
    if name == "glm4-moe":
        ignored += ("o_proj", "down_proj")
    trained = tiny.with_lora(model, target_modules=[key for key in modules if not any(map(key.count, ignored))])
    regraft.quantize(base := ggufs.save(model, tmp_path / "model"), tmp_path / "base", to="F32")
    regraft.adapter_convert(base, tiny.save(trained, tmp_path / "adapter"), out, to="gguf")
    assert (
        distance_in_llama_cpp(trained, tmp_path / "base/model.gguf", tmp_path, "--lora", out / "adapter.gguf") < WITHIN
    )


@pytest.mark.parametrize(
    ("name", "vocab"),
    [
        ("gemma4", "gemma-4"),
        ("qwen3.5", "qwen35"),
        ("qwen3-next", "qwen2"),
        ("smollm3", "llama-bpe"),
        ("granite", "refact"),
    ],
)
def test_a_real_vocabulary_gives_its_published_ids_in_under_500_mb(name, vocab, tmp_path, out):
    """llama.cpp's sources have these vocabularies, with the ids that the models' own tokenizers give some texts."""
    file, between = peer("CONVERTER") / f"models/ggml-vocab-{vocab}.gguf", "\n__ggml_vocab_test__\n"
    texts = file.with_suffix(".gguf.inp").read_text().removesuffix(between).split(between)
    wanted = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    fields = read_gguf(File.at(file, vocab)).fields | {"tokenizer.ggml.add_bos_token": False}
    ends = {key: int(fields[f"tokenizer.ggml.{key}"]) for key in ("bos_token_id", "eos_token_id")}
    folder = tiny.save(ggufs.build(name, len(fields["tokenizer.ggml.tokens"]), **ends).bfloat16(), tmp_path / "model")
    for stem, content in zip(("tokenizer", "tokenizer_config"), vocabulary.tokenizer_of(fields), strict=True):
        if stem == "tokenizer":  # As the tokenizers library saves them, which takes far more memory to read.
            content["model"]["merges"] = [merge.split(" ") for merge in content["model"]["merges"]]
        (folder / f"{stem}.json").write_text(json.dumps(content, indent=2, ensure_ascii=False))
    assert peak_of_quantize(folder, "--to", "Q8_0", "-o", out) < 500e6

    back = tf.AutoTokenizer.from_pretrained(ggufs.read_back(out, tmp_path / "back"))
    assert back(texts).input_ids == wanted
    start = [ends["bos_token_id"]] * (name == "gemma4")  # llama.cpp gives it one, whatever the file says.
    assert ids_in_llama_cpp(out / "model.gguf", texts[-1], tmp_path) == start + wanted[-1]


def peak_of_quantize(*arguments):
    """In bytes. A child of this process would start with its memory, so a small one comes between."""
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
    measure += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", measure, sys.executable, "-m", "regraft", "quantize", *arguments, "--workers", "2"]
    return int(subprocess.check_output(command)) * (1 if sys.platform == "darwin" else 1024)


_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_CL100K = _SUFFIX + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITTING = {
    "gpt-oss": ([_CASED.replace("SUFFIX", f"{_SUFFIX}?").replace("DIGITS", r"\p{N}{1,3}")], True),
    "ministral3": ([_CASED.replace("SUFFIX", "").replace("DIGITS", r"\p{N}")], True),
    "glm4-moe": ([_CL100K], True),
    "olmo3": ([_CL100K], False),
    "deepseek-v3": ([r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK], False),
}


@pytest.mark.hub
@pytest.mark.parametrize("name", SPLITTING)
def test_a_familys_splitting_rule_on_a_borrowed_vocabulary(name, published, tmp_path, out):
    tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(published("gpt2"))
    patterns, tokenizer.backend_tokenizer.model.ignore_merges = SPLITTING[name]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    regraft.quantize(ggufs.save(ggufs.build(name, len(tokenizer)), tmp_path / "model", tokenizer), out, to="F16")
    text = AWKWARD + " iPhone camelCaseURL 1234567 a/b//\n"
    assert ids_in_llama_cpp(out / "model.gguf", text, tmp_path) == tokenizer(text).input_ids


@pytest.mark.parametrize(("name", "folder", "strips"), [("phi3", "merged", True), ("llama", "from-phi3", False)])
def test_a_folders_name_changes_no_token(name, folder, strips, tmp_path, out):
    tokenizer = vocabs.sentencepiece()
    tokenizer.add_tokens(["<|endoftext|>", tf.AddedToken("<|user|>", rstrip=strips)], special_tokens=True)
    tokenizer.chat_template = "<|user|>"
    regraft.quantize(ggufs.save(ggufs.build(name), tmp_path / folder, tokenizer), out, to="F16")
    ids = ids_in_llama_cpp(out / "model.gguf", "<|user|>\n\n", tmp_path)
    assert (ids == [len(tokenizer) - 1]) == strips


def test_the_stops_that_are_read_back_are_llama_cpps(tmp_path, out):
    for left_out in (["<|end|>", "</s>"], ["<|tool_response>"]):
        known = [token for token in vocabulary.KNOWN_STOPS if token not in left_out]
        tokenizer = vocabs.byte_level(first=["<pad>", "<s>", "<stop>"], last=known, bos_token="<s>", eos_token="<stop>")
        regraft.quantize(ggufs.save(ggufs.build("llama"), tmp_path / "model", tokenizer), out, to="F16", overwrite=True)
        command = [peer("LLAMA") / "bin/llama-tokenize", "-m", out / "model.gguf", "-p", "a"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        theirs = set(map(int, re.findall(r"EOG token += (\d+)", log)))
        back = tf.GenerationConfig.from_pretrained(ggufs.read_back(out, tmp_path / "back"))
        assert set(np.atleast_1d(back.eos_token_id)) == theirs


@pytest.mark.hub
def test_granite_tokenizes_alike_answers_and_stops_in_under_500_mb(published, tmp_path, out):
    assert peak_of_quantize(published(GRANITE), "--to", "Q8_0", "-o", out) < 500e6
    tokenizer, file = tf.AutoTokenizer.from_pretrained(published(GRANITE)), out / "model.gguf"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": AWKWARD}], tokenize=False)
    assert ids_in_llama_cpp(file, chat, tmp_path) == tokenizer(chat).input_ids
    chatting = ["--jinja", "-cnv", "-st", "-n", 100, "-c", 512, "--temp", 0, "-t", 1]
    answer = llama("completion", "-m", file, "-p", "What is the capital of France? Answer in one word.", *chatting)
    assert "Paris" in answer
    assert "[end of text]" in answer
