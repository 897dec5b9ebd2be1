"""What is particular to each family in GGUF. tests/parity has llama.cpp judge the same models."""

import json
import subprocess
import sys

import gguf
import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
from regraft.formats.gguf import families
from support import ggufs, releases, tiny, towers, vocabs
from support.ggufs import assert_same_logits, read_back

SLIDING, FULL = ggufs.ALTERNATING
CONVERT_ALL = """
import pathlib, sys, regraft
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    regraft.quantize(folder, folder.with_name(f"{folder.name}-out"), to="Q8_0", workers=1)
    assert not {"torch", "transformers"} & sys.modules.keys(), folder.name
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for name in ggufs.MODELS:
        ggufs.save(ggufs.build(name), root / name)
    return root


@pytest.mark.parametrize("name", ggufs.MODELS)
def test_a_family_comes_back_as_the_same_model(name, saved, tmp_path, out):
    result = regraft.quantize(saved / name, out, to="f32")
    assert (result.error, [warning for warning in result.warnings if "vision tower" not in warning]) == (0, [])
    assert regraft.verify(out, [saved / name]).ok
    assert_same_logits(tiny.load(read_back(out / "model.gguf", tmp_path / "back")), ggufs.build(name))
    again = regraft.quantize(tmp_path / "back", tmp_path / "again", to="F32", dry_run=True)
    assert again.architecture == result.architecture


def test_no_family_needs_torch(saved, tmp_path):
    for folder in saved.iterdir():
        (tmp_path / folder.name).symlink_to(folder)
    releases.gpt_oss_in_mxfp4(tmp_path / "mxfp4")
    releases.add_draft(ggufs.save(ggufs.build("qwen3.5"), tmp_path / "drafted"))
    towers.save("mistral3", towers.build("mistral3"), tmp_path / "seeing")
    subprocess.run([sys.executable, "-c", CONVERT_ALL, tmp_path], check=True)
    assert len(list(tmp_path.glob("*-out/model.gguf"))) == len(ggufs.MODELS) + 3


@pytest.mark.parametrize("family", families.FAMILIES, ids=lambda family: family.__name__)
def test_a_config_that_leaves_fields_out_gets_the_defaults_of_its_class(family):
    stated = {
        "Gemma4Moe": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
        "Granite4": {"num_local_experts": 0, "layer_types": [FULL] * 32},
        "Granite4Moe": {"layer_types": [FULL] * 32},
        "GraniteHybrid": {"num_local_experts": 0},
        "NemotronH": {"hybrid_override_pattern": "M*-"},
        "Lfm2Moe": {"layer_types": ["conv", FULL] * 16},
    }.get(family.__name__, {})
    model_type = family.model_types["Vl" in family.__name__]
    filled = json.loads(tf.AutoConfig.for_model(model_type, **stated).to_json_string(use_diff=False))
    assert families.family_for(filled) is families.family_for(stated | {"model_type": model_type}) is family
    short, whole = (family.of(config, dict.fromkeys(range(100), (10**6, 1)), "it") for config in (stated, filled))
    assert (short.header(), short.lacking_window) == (whole.header(), whole.lacking_window)
    assert (short.layer(0), short.tie_word_embeddings) == (whole.layer(0), whole.tie_word_embeddings)
    assert list(short.inexpressible()) == list(whole.inexpressible())


def assert_same_file(first, second, folder):
    for name, model in (("first", first), ("second", second)):
        regraft.quantize(model, folder / name, to="F32")
    assert (folder / "first/model.gguf").read_bytes() == (folder / "second/model.gguf").read_bytes()


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "granite-moe", "nemotron-h-moe", "lfm2-moe", "qwen3-vl-moe"])
def test_experts_as_transformers_holds_them_give_the_same_file(name, saved, tmp_path):
    fused = ggufs.save(ggufs.build(name), tmp_path / "model", save_original_format=False)
    assert_same_file(fused, saved / name, tmp_path)


def test_qwen3_vls_transposed_experts_give_the_same_file(tmp_path):
    model = ggufs.build("qwen3-vl-moe", moe_intermediate_size=24)
    plain, turned = (ggufs.save(model, tmp_path / name, save_original_format=False) for name in ("plain", "turned"))
    releases.transpose_experts(turned)
    assert_same_logits(tiny.load(turned), model)
    assert_same_file(plain, turned, tmp_path)


@pytest.mark.parametrize(
    "name",
    ["qwen2.5-vl", "qwen3-next", "gemma4-moe", "gpt-oss", "lfm2", "nemotron-h-moe", "granite-hybrid", "glm4-moe"],
)
def test_a_config_as_it_was_published_gives_the_same_file(name, saved, tmp_path):
    older = releases.with_older_config(name, ggufs.save(ggufs.build(name), tmp_path / "model"))
    assert_same_logits(tiny.load(older), ggufs.build(name))
    assert_same_file(older, saved / name, tmp_path)


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3.5", "gemma4", "mistral3"])
def test_the_language_model_is_found_inside_a_multimodal_class(name, tmp_path, out):
    original = towers.build(name)
    regraft.quantize(towers.save(name, original, tmp_path / "model"), out, to="F32")
    assert_same_logits(tiny.load(read_back(out / "model.gguf", tmp_path / "back")), original)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen2", {"head_dim": 32}, "4 heads have a head_dim of 32"),
        ("olmo2", {"head_dim": 8}, "4 heads have a head_dim of 8"),
        ("qwen2-moe", {"norm_topk_prob": True}, "norm_topk_prob is True"),
        ("qwen2-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma3", {"num_hidden_layers": 2}, "no full_attention layer"),
        ("gemma4-moe", {"layer_types": [FULL] * 2}, "no sliding_attention layer"),
        ("gemma4", {"layer_types": [FULL, SLIDING, SLIDING, FULL]}, "shares keys and values only"),
        ("qwen3.5", {"layer_types": [FULL, "linear_attention"]}, "one period"),
        ("qwen3.5", {"linear_value_head_dim": 32}, "one size for both"),
        ("lfm2", {"full_attn_idxs": [0, 1]}, "no conv layer"),
        ("nemotron-h", {"use_conv_bias": False}, "use_conv_bias"),
        ("nemotron-h", {"time_step_limit": (0.0, 0.1)}, "time_step_limit"),
        ("nemotron-h-moe", {"hybrid_override_pattern": "ME*-"}, "has mlp layers"),
        ("smollm3", {"no_rope_layer_interval": 2}, "every fourth layer"),
        ("olmo3", {"rope_parameters": {FULL: ggufs.YARN, SLIDING: ggufs.YARN}}, "sliding layers have scaled RoPE"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("deepseek-v3", {"rope_parameters": ggufs.YARN}, "YaRN sets mscale"),
    ],
)
def test_what_llama_cpp_would_not_load_or_follow_is_refused(name, settings, message, tmp_path, out):
    with pytest.raises(RegraftError, match=message):
        regraft.quantize(ggufs.save(ggufs.build(name, **settings), tmp_path / "model"), out, to="F32")


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("qwen3.5-moe", "blk.0.attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen3.5-moe", "blk.0.ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("gemma4-moe", "blk.1.ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ("granite", "blk.0.attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ],
)
def test_tensors_that_a_converter_fused_are_read_apart(name, fused, parts, saved, tmp_path, out):
    regraft.quantize(saved / name, out, to="F32")
    fields, _, tensors = ggufs.read(out)
    apart = ggufs.write(tmp_path / "apart.gguf", fields, tensors, "Q8_0")
    tensors[f"{fused}.weight"] = torch.cat([tensors.pop(f"{fused[:6]}{part}.weight") for part in parts], dim=-2)
    together = ggufs.write(tmp_path / "together.gguf", fields, tensors, "Q8_0")
    tiny.assert_same_bits(read_back(apart, tmp_path / "first"), read_back(together, tmp_path / "second"))
    result = regraft.quantize(saved / name, out, like=together, overwrite=True)
    assert {tensor.name: tensor.type for tensor in result.tensors}.items() <= ggufs.read(apart)[1].items()


class TestDraftHeads:
    @pytest.mark.parametrize("name", releases.DRAFTED)
    def test_one_is_kept_and_a_fine_tune_without_it_gets_its_bases(self, name, saved, tmp_path, out):
        draft = releases.add_draft(base := ggufs.save(ggufs.build(name), tmp_path / "base"))
        result = regraft.quantize(base, out, to="F32")
        fields = ggufs.read(out)[0]
        assert [fields[f"{result.architecture}.{key}"] for key in ("block_count", "nextn_predict_layers")] == [3, 1]
        back = tiny.tensors_in(read_back(out, tmp_path / "back"))
        torch.testing.assert_close({key: back[key] for key in draft}, draft)

        assert "draft head" in regraft.quantize(saved / name, tmp_path / "tuned", to="F32", base=base).notes[0]
        assert (tmp_path / "tuned/model.gguf").read_bytes() == (out / "model.gguf").read_bytes()
        assert regraft.quantize(saved / name, tmp_path / "alike", like=out).warnings == []

    def test_one_that_no_longer_suits_the_model_is_left_out(self, tmp_path, out):
        draft = releases.add_draft(model := ggufs.save(ggufs.build("qwen3.5"), tmp_path / "model"))
        tiny.edit_tensors(model, lambda tensors: tensors | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(32, 64)})
        result = regraft.quantize(model, out, to="F32")
        assert (set(result.dropped), ggufs.read(out)[0]["qwen35.block_count"]) == (set(draft), 2)

    def test_one_without_a_mapping_is_left_out_on_reading(self, saved, tmp_path, out):
        regraft.quantize(saved / "deepseek-v3", out, to="F32")
        fields, _, tensors = ggufs.read(out)
        fields |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
        file = ggufs.write(tmp_path / "drafted.gguf", fields, tensors | {"blk.2.nextn.enorm.weight": torch.ones(64)})
        assert "draft head" in regraft.merge([file], tmp_path / "back", method="passthrough").warnings[0]
        assert_same_logits(tiny.load(tmp_path / "back"), ggufs.build("deepseek-v3"))


class TestMxfp4:
    def test_the_experts_keep_their_codes_through_any_number_of_files(self, tmp_path):
        original = releases.gpt_oss_in_mxfp4(source := tmp_path / "model")
        for to in ("F32", "Q4_K_M"):
            regraft.quantize(source, source := tmp_path / to, to=to)
            _, types, tensors = ggufs.read(source)
            assert {types[name] for name in types if name.endswith("_exps.weight")} == {"MXFP4"}
            experts = original.model.layers[1].mlp.experts
            assert torch.equal(tensors["blk.1.ffn_up_exps.weight"], experts.gate_up_proj[..., 1::2].mT)
            assert torch.equal(tensors["blk.1.ffn_down_exps.weight"], experts.down_proj.mT)
        assert_same_logits(tiny.load(read_back(tmp_path / "F32", tmp_path / "back")), original)

    def test_only_experts_that_an_adapter_leaves_alone_stay(self, tmp_path, out):
        original = releases.gpt_oss_in_mxfp4(tmp_path / "model")
        settings = {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.down_proj"]}
        adapter = tiny.save(tiny.with_lora(original, **settings), tmp_path / "adapter")
        types = {one.name: one.type for one in regraft.quantize(f"{tmp_path}/model+{adapter}", out, to="Q8_0").tensors}
        assert [types[f"blk.{layer}.ffn_down_exps.weight"] for layer in (0, 1)] == ["MXFP4", "Q8_0"]


class TestTokenizers:
    def test_gemma_4s_has_its_merges_and_shows_its_markers(self, tmp_path, out):
        tokenizer = vocabs.gemma4()
        regraft.quantize(ggufs.save(ggufs.build("gemma4"), tmp_path / "model", tokenizer), out, to="F16")
        fields = ggufs.read(out)[0]
        types = dict(zip(fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"], strict=True))
        assert fields["tokenizer.ggml.model"] == "gemma4"
        assert (types["<|channel>"], types["<turn|>"]) == (gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL)
        text = " ".join(vocabs.WORDS) + "<|channel> é😀<turn|>"
        back = tf.AutoTokenizer.from_pretrained(read_back(out, tmp_path / "back"))
        assert back(text).input_ids == tokenizer(text).input_ids

    @pytest.mark.parametrize(
        ("added", "stops"),
        [
            (["<|im_end|>", "<|im_start|>"], ["<|im_end|>"]),
            (["<|end|>", "<|return|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        ],
    )
    def test_a_stop_that_llama_cpp_knows_by_its_text_is_kept(self, added, stops, tmp_path, out):
        tokenizer = vocabs.byte_level(last=added)
        regraft.quantize(ggufs.save(ggufs.build("llama"), tmp_path / "model", tokenizer), out, to="F16")
        assert "tokenizer.ggml.eot_token_id" not in ggufs.read(out)[0]
        generation = tf.GenerationConfig.from_pretrained(read_back(out, tmp_path / "back"))
        assert tokenizer.convert_ids_to_tokens(generation.eos_token_id) == ["</s>", *stops]

    def test_a_phi_3_still_strips_after_its_special_tokens(self, tmp_path, out):
        tokenizer = vocabs.sentencepiece()
        tokenizer.add_tokens(["<|endoftext|>", tf.AddedToken("<|user|>", rstrip=True)], special_tokens=True)
        tokenizer.chat_template = "<|user|>"
        regraft.quantize(ggufs.save(ggufs.build("phi3"), tmp_path / "merged", tokenizer), out, to="F16")
        back = tf.AutoTokenizer.from_pretrained(read_back(out, tmp_path / "back"))
        assert back("<|user|>\n\n").input_ids == tokenizer("<|user|>\n\n").input_ids == [len(tokenizer) - 1]


def test_a_lora_that_llama_cpp_would_ignore_is_refused(saved, tmp_path, out):
    trained = tiny.with_lora(ggufs.build("deepseek-v3"), target_modules=["kv_b_proj", "o_proj"])
    with pytest.raises(RegraftError, match=r"these layers of this family: \S+kv_b_proj"):
        regraft.adapter_convert(saved / "deepseek-v3", tiny.save(trained, tmp_path / "adapter"), out, to="gguf")
