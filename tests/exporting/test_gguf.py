"""Writing and reading GGUF, judged by transformers' own GGUF loader and by the `gguf` package."""

import json
import os
import random

import gguf
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers import Regex, pre_tokenizers

import regraft
from regraft import RegraftError
from support import ggufs, tiny, vocabs
from support.cli import run
from support.ggufs import assert_same_logits, read_back

TEXT = "bal  bar\n\n 1234 don't é😀 <s>kin"


@pytest.fixture
def model(tmp_path):
    return ggufs.save(ggufs.build("llama3"), tmp_path / "model")


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3-moe", "gemma2", "phi3", "gpt2"])
def test_transformers_finds_the_same_weights_in_it(name, tmp_path, out):
    original = ggufs.build(name, **{"attention_bias": False, "mlp_bias": False} if name == "llama" else {})
    regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to="F32")
    loaded = tf.AutoModelForCausalLM.from_pretrained(out, gguf_file="model.gguf", config=original.config)
    torch.testing.assert_close(loaded.state_dict(), original.state_dict())


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_query_scale_that_gguf_cannot_state_is_folded_in(name, tmp_path, out):
    original = ggufs.build(name, query_pre_attn_scalar=64)
    assert "multiplied by 0.5" in regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to="F32").notes[0]
    assert_same_logits(tiny.load(read_back(out, tmp_path / "back")), original)


def test_the_language_model_is_taken_from_a_multimodal_one(tmp_path, out):
    text = ggufs.build("gemma3").config
    config = tf.Gemma3Config(text_config=text, vision_config=tiny.VISION, mm_tokens_per_image=4)
    original = tiny.disturb(tf.Gemma3ForConditionalGeneration(config).eval())
    result = regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to="F32")
    assert result.mmproj
    assert all("language_model" not in name for name in result.dropped)
    assert_same_logits(tiny.load(read_back(out, tmp_path / "back")), original)


def test_a_stored_copy_of_a_tied_head_is_left_out(model, out):
    tiny.edit_tensors(model, lambda tensors: tensors | {vocabs.HEAD: tensors[vocabs.EMBEDDING].clone()})
    assert regraft.quantize(model, out, to="Q8_0").dropped == [vocabs.HEAD]
    tiny.edit_tensors(model, lambda tensors: tensors[vocabs.HEAD].add_(1))
    regraft.quantize(model, out, to="Q8_0", overwrite=True)
    assert "output.weight" in ggufs.read(out)[1]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3", {"attention_bias": True}, "no place for model.layers.0.self_attn.k_proj.bias"),
        ("qwen2", {"rope_parameters": ggufs.YARN | {"beta_fast": 8}}, "YaRN sets beta_fast"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma2", {"tie_word_embeddings": False}, "head differs"),
        ("gpt-neox", {}, "--like BASE.gguf"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name, settings, message, tmp_path, out):
    with pytest.raises(RegraftError, match=message):
        regraft.quantize(ggufs.save(ggufs.build(name, **settings), tmp_path / "model"), out, to="Q8_0")
    assert not out.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"tie_word_embeddings": False}, "lacks lm_head.weight"), ({"head_dim": 8}, "disagrees with the shape")],
)
def test_a_config_that_does_not_fit_the_weights(model, out, settings, message):
    tiny.edit_json(model / "config.json", **settings)
    with pytest.raises(RegraftError, match=message):
        regraft.quantize(model, out, to="Q8_0")


@pytest.mark.parametrize(
    ("name", "settings", "length", "cause"),
    [
        ("mistral", {"sliding_window": 12}, 12, "sliding window"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}, 12, "sliding window"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}, 256, None),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 12},
            12,
            "RoPE",
        ),
    ],
)
def test_the_context_ends_where_the_file_would_compute_another_model(name, settings, length, cause, tmp_path, out):
    original = ggufs.build(name, **settings)
    result = regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to="F32")
    assert ggufs.read(out)[0][f"{result.architecture}.context_length"] == length
    assert (result.warnings, [cause in note for note in result.notes]) == ([], [True] if cause else [])
    back = tiny.load(read_back(out, tmp_path / "back"))
    for count, is_same in ((12, True), (13, not cause)):
        logits = (one(tiny.IDS["input_ids"][:, :count]).logits for one in (original, back))
        assert torch.allclose(*logits, atol=2e-4) == is_same


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3", "gemma3"])
def test_tensors_that_change_nothing_are_dropped_and_listed(name, tmp_path, out):
    folder = ggufs.save(ggufs.build(name), tmp_path / "model")
    regraft.quantize(folder, tmp_path / "clean", to="Q8_0")
    own = tiny.tensors_in(folder)
    # GPTQ's packers give every linear layer a bias.
    idle = {key.replace("weight", "bias"): torch.zeros(len(own[key])) for key in own if key.endswith("proj.weight")}
    idle = {key: tensor for key, tensor in idle.items() if key not in own}
    idle |= {"model.layers.0.self_attn.k_scale": torch.tensor(1.0), "model.norm._extra_state": torch.empty(0)}
    tiny.edit_tensors(folder, lambda tensors: tensors | idle)
    result = regraft.quantize(folder, out, to="Q8_0")
    assert (set(result.dropped), result.warnings) == (set(idle), [])
    assert (out / "model.gguf").read_bytes() == (tmp_path / "clean/model.gguf").read_bytes()
    tiny.edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.bias"][5].add_(1))
    with pytest.raises(RegraftError, match=r"no place for model\.layers\.1\.mlp\.up_proj\.bias\."):
        regraft.quantize(folder, out, to="Q8_0", overwrite=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"hidden_act": "swish"}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh"}),
        ("qwen2", {"rope_parameters": ggufs.YARN | ggufs.SHORTER | {"attention_factor": 1.138629, "mscale": 2.0}}),
        ("qwen3-moe", {"norm_topk_prob": False, "num_experts_per_tok": 4}),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 256}),
    ],
)
def test_settings_that_change_nothing_are_taken(name, settings, tmp_path, out):
    original = ggufs.build(name, **settings)
    regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to="F32")
    assert_same_logits(tiny.load(read_back(out, tmp_path / "back")), original)


def test_components_are_named_as_they_are_dropped(model, out):
    save_file({"v.weight": torch.ones(1, 64)}, model / "value_head.safetensors")
    assert "value_head.safetensors" in regraft.quantize(model, out, to="Q8_0").warnings[0]


class TestTokenizers:
    @pytest.mark.parametrize("make", [vocabs.byte_level, vocabs.donors, vocabs.sentencepiece])
    def test_one_comes_back_with_the_same_ids(self, make, tmp_path, out):
        tokenizer = make()
        tokenizer.add_tokens(["<tool>"])
        regraft.quantize(ggufs.save(ggufs.build("llama"), tmp_path / "model", tokenizer), out, to="F16")
        back = tf.AutoTokenizer.from_pretrained(read_back(out, tmp_path / "back"))
        for text in (" ".join(vocabs.WORDS), TEXT.replace("<s>", ""), "bal <tool> " * (make != vocabs.sentencepiece)):
            assert back(text).input_ids == tokenizer(text).input_ids
        assert (back.eos_token, back.chat_template) == (tokenizer.eos_token, tokenizer.chat_template)

    @pytest.mark.parametrize("adds_space", [True, False])
    def test_add_prefix_space_overrules_the_file(self, adds_space, tmp_path, out):
        folder = ggufs.save(ggufs.build("llama"), tmp_path / "model", vocabs.sentencepiece())
        tiny.edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_prefix_space=adds_space)
        regraft.quantize(folder, out, to="F16")
        assert ggufs.read(out)[0]["tokenizer.ggml.add_space_prefix"] == adds_space
        wanted, back = (tf.AutoTokenizer.from_pretrained(one) for one in (folder, read_back(out, tmp_path / "back")))
        assert back(" ".join(vocabs.WORDS)).input_ids == wanted(" ".join(vocabs.WORDS)).input_ids

    def test_stop_tokens_and_the_template_are_the_models_own(self, tmp_path, out):
        tokenizer = vocabs.donors()
        folder = ggufs.save(ggufs.build("llama"), tmp_path / "model", tokenizer)
        turn = tokenizer.convert_tokens_to_ids("<|turn|>")
        tiny.edit_json(folder / "generation_config.json", eos_token_id=[turn], do_sample=True, temperature=0.6)
        assert "<|end|> <|turn|>" in run("quantize", folder, "--to", "q4_k", "-o", out).stdout
        fields = ggufs.read(out)[0]
        assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot")] == [tokenizer.eos_token_id, turn]
        assert (fields["tokenizer.chat_template"], fields["tokenizer.ggml.add_bos_token"]) == (vocabs.TEMPLATE, True)
        assert fields["tokenizer.ggml.tokens"][-1] == "[PAD511]"
        assert [line for line in (out / "Modelfile").read_text().splitlines() if line.startswith(("FROM", "PAR"))] == [
            "FROM ./model.gguf",
            'PARAMETER stop "<|end|>"',
            'PARAMETER stop "<|turn|>"',
            "PARAMETER temperature 0.6",
        ]

    def test_the_roles_go_to_the_stop_tokens_that_llama_cpp_would_not_know(self, tmp_path, out):
        tokenizer, stops = vocabs.byte_level(), ["<|im_end|>", "<|endoftext|>", "<|tool|>", "<|user|>"]
        tokenizer.add_tokens(stops, special_tokens=True)
        folder, ids = (
            ggufs.save(ggufs.build("llama"), tmp_path / "model", tokenizer),
            tokenizer.convert_tokens_to_ids(stops),
        )
        tiny.edit_json(folder / "generation_config.json", eos_token_id=ids)
        assert regraft.quantize(folder, out, to="F16").warnings == []
        assert [ggufs.read(out)[0][f"tokenizer.ggml.{role}_token_id"] for role in ("eot", "eom")] == ids[2:]

    @pytest.mark.parametrize(
        ("rule", "first", "ignores_merges"),
        [("smollm", None, False), ("qwen2", "", False), ("llama-bpe", "{1,3}", True), ("dbrx", "{1,3}", False)],
    )
    def test_the_splitting_rule_is_told_by_what_it_does(self, rule, first, ignores_merges, tmp_path, out):
        from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

        tokenizer = vocabs.byte_level()
        pattern = Regex(PRETOKENIZE_REGEX.replace(r"|\p{N}|", rf"|\p{{N}}{first}|"))
        split = pre_tokenizers.Digits(True) if first is None else pre_tokenizers.Split(pattern, "isolated")
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=first is None)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, last])
        tokenizer.backend_tokenizer.model.ignore_merges = ignores_merges
        regraft.quantize(ggufs.save(ggufs.build("llama"), tmp_path / "model", tokenizer), out, to="F16")
        assert ggufs.read(out)[0]["tokenizer.ggml.pre"] == rule

    def test_those_that_llama_cpp_cannot_follow_are_refused(self, model, out):
        spaced = vocabs.byte_level()
        spaced.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        for tokenizer, message in ((spaced, "none of the rules"), (vocabs.wordpiece(), "before and after every text")):
            with pytest.raises(RegraftError, match=message):
                regraft.quantize(tiny.save(tokenizer, model), out, to="F16")
        (model / "tokenizer.json").write_text("{}")
        with pytest.raises(RegraftError, match="not a whole tokenizer"):
            regraft.quantize(model, out, to="F16")
        (model / "tokenizer.json").unlink()
        with pytest.raises(RegraftError, match="no tokenizer"):
            regraft.quantize(model, out, to="F16")


class TestAsInput:
    @pytest.fixture
    def file(self, model, tmp_path):
        regraft.quantize(model, tmp_path / "coded", to="Q4_0")
        return tmp_path / "coded/model.gguf"

    def test_it_holds_what_transformers_decodes(self, file, model, out):
        config = tf.AutoConfig.from_pretrained(model)
        theirs = tf.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, config=config)
        torch.testing.assert_close(tiny.load(read_back(file, out)).state_dict(), theirs.state_dict(), atol=0, rtol=0)
        assert regraft.verify(out, [file]).ok

    def test_inspect_diff_and_compare(self, file, model, tmp_path):
        assert regraft.inspect(file).quantization == "GGUF Q4_0, Q8_0"
        regraft.quantize(model, tmp_path / "whole", to="F32")
        assert "the same weights" in run("diff", model, tmp_path / "whole").stdout
        text = tiny.write_rows(tmp_path / "text.jsonl", [" ".join(vocabs.WORDS[n : n + 20]) for n in range(8)])
        assert regraft.compare(model, tmp_path / "whole", text=text).rows[0].kl.value < 1e-8
        assert regraft.compare(model, file, text=text).rows[0].kl.value > 1e-3

    def test_an_adapter_is_applied_to_it(self, file, tmp_path, out):
        trained = tiny.with_lora(tiny.load(read_back(file, tmp_path / "back")), target_modules=["q_proj", "up_proj"])
        regraft.apply(file, tiny.save(trained, tmp_path / "adapter"), out)
        assert_same_logits(tiny.load(out), trained)

    def test_a_split_file(self, file, tmp_path, out):
        fields, _, tensors = ggufs.read(file)
        parts = [tmp_path / f"split/model-0000{number}-of-00002.gguf" for number in (1, 2)]
        parts[0].parent.mkdir()
        for part, names in zip(parts, (list(tensors)[:5], list(tensors)[5:]), strict=True):
            ggufs.write(part, fields | {"split.tensors.count": len(tensors)}, {name: tensors[name] for name in names})
        tiny.assert_same_bits(read_back(parts[0].parent, out), read_back(file, tmp_path / "back"))
        parts[1].unlink()
        with pytest.raises(RegraftError, match=r"00002-of-00002\.gguf is missing"):
            regraft.inspect(parts[0])

    def test_an_unknown_architecture_is_listed_but_not_opened(self, tmp_path, out):
        file = ggufs.write(tmp_path / "new.gguf", {"general.architecture": "new"}, {"a": torch.ones(2, 32)}, "Q8_0")
        assert [tensor.name for tensor in regraft.inspect(file).tensors] == ["a"]
        with pytest.raises(RegraftError, match="the architecture new"):
            read_back(file, out)

    @pytest.mark.parametrize(
        ("key", "value", "message"),
        [
            ("llama.attention.head_count", 4 | 1 << 30, "1,073,741,828 attention heads"),
            ("llama.attention.head_count_kv", 3, "do not go together"),
            ("llama.block_count", 2**31 - 1, "2,147,483,647 layers"),
            ("llama.expert_count", 2**20, "1,048,576 experts"),
            ("llama.rope.dimension_count", 2**30, "partial_rotary_factor"),
            ("llama.attention.causal", False, r"sets llama\.attention\.causal"),
            ("tokenizer.ggml.token_type", [5] * 512, "all its tokens are marked as unused"),
            ("tokenizer.ggml.tokens", ["a"] * 600, "600 entries, and the embedding has 512 rows"),
            ("tokenizer.ggml.merges", ["no such"], "merges 'no such'"),
            ("tokenizer.ggml.eos_token_id", "x", "wrong type"),
        ],
    )
    def test_a_header_that_cannot_be_followed_is_refused(self, file, key, value, message, out):
        fields, _, tensors = ggufs.read(file)
        with pytest.raises(RegraftError, match=message):
            read_back(ggufs.write(file, fields | {key: value}, tensors), out)

    def test_counts_past_the_limits_are_refused_however_long_the_file_is(self, file):
        whole, key = file.read_bytes(), b"tokenizer.ggml.tokens"
        count = whole.index(key) + len(key) + 8
        for place, message in ((count, "lists 1,000,000,000 tokens"), (count + 8, "longer than 100 MB")):
            file.write_bytes(whole[:place] + (10**9).to_bytes(8, "little"))
            os.truncate(file, 10**10)
            with pytest.raises(RegraftError, match=message):
                regraft.inspect(file)

    def test_a_tokenizer_that_is_not_rebuilt_still_goes_into_a_gguf(self, file, out):
        fields, _, tensors = ggufs.read(file)
        fields |= {"tokenizer.ggml.pre": "viking", "llama.expert_group_count": 1}
        regraft.quantize(ggufs.write(file, fields, tensors), out, to="Q8_0")
        assert ggufs.read(out)[0].items() >= {key: fields[key] for key in fields if "tokenizer" in key}.items()

    def test_verify_names_a_changed_tensor(self, file):
        tensor = next(tensor for tensor in gguf.GGUFReader(file, "r+").tensors if "ffn_up" in tensor.name)
        tensor.data[0, 5] ^= 1
        tensor.data.flush()
        assert regraft.verify(file.parent).faults == ["model.gguf has changed, in blk.0.ffn_up.weight."]

    def test_a_cut_or_damaged_file_is_refused(self, file, out):
        whole, chooser = file.read_bytes(), random.Random(0)
        start = gguf.GGUFReader(file).data_offset
        for content, message in (
            *((whole[:length], "is truncated") for length in (6, 30, start // 2, start, len(whole) - 100)),
            (whole + bytes(64), "after its last tensor"),
            (b"version https://git-lfs", "Git LFS pointer"),
            (b"GGML" + whole[4:], "not a GGUF file"),
            (whole[:4] + whole[4:8][::-1] + whole[8:], "big-endian"),
        ):
            file.write_bytes(content)
            with pytest.raises(RegraftError, match=message):
                regraft.inspect(file)
        from regraft.inputs import open_model

        refused = 0
        for place in [*range(0, 900, 7), *chooser.sample(range(900, start), 30), *range(start - 600, start, 13)]:
            file.write_bytes(whole[:place] + bytes([chooser.randrange(256)]) + whole[place + 1 :])
            try:
                open_model(file)
            except RegraftError:
                refused += 1
        assert 80 < refused < 200


class TestLike:
    """The templates are made by the rules that llama.cpp's converter has for these families."""

    @staticmethod
    def neox(model):
        names = {
            "input_layernorm": "attn_norm",
            "post_attention_layernorm": "ffn_norm",
            "attention.dense": "attn_output",
        }
        names |= {
            "attention.query_key_value": "attn_qkv",
            "mlp.dense_h_to_4h": "ffn_up",
            "mlp.dense_4h_to_h": "ffn_down",
        }
        names |= {"gpt_neox.layers": "blk", "gpt_neox.embed_in": "token_embd", "lm_head": "output"}
        tensors = TestLike.renamed(model, names | {"gpt_neox.final_layer_norm": "output_norm"})
        for name in [name for name in tensors if "attn_qkv" in name]:
            tensors[name] = tensors[name].unflatten(0, (4, 3, 16)).transpose(0, 1).flatten(0, 2)
        return tensors

    @staticmethod
    def mamba(model):
        names = {"backbone.layers": "blk", "backbone.embeddings": "token_embd", "backbone.norm_f": "output_norm"}
        names |= {".norm.": ".attn_norm.", "mixer.A_log": "ssm_a", "mixer.D": "ssm_d", "_proj": "", "mixer.": "ssm_"}
        tensors = TestLike.renamed(model, names)
        del tensors["lm_head.weight"]
        return {name: -tensor.exp() if name.endswith("ssm_a") else tensor.squeeze() for name, tensor in tensors.items()}

    @staticmethod
    def invented(model):
        """Stacked experts, norms plus one, reordered columns, joined matrices and a transposed one."""
        tensors = TestLike.renamed(
            model, {"model.layers": "blk", "model.embed_tokens": "token_embd", "lm_head": "output"}
        )
        for block in ("blk.0.", "blk.1."):
            tensors[f"{block}gate"], tensors[f"{block}up"] = tensors.pop(f"{block}mlp.experts.gate_up_proj").chunk(2, 1)
            tensors[f"{block}input_layernorm.weight"] = tensors[f"{block}input_layernorm.weight"] + 1
            tensors[f"{block}o"] = tensors.pop(f"{block}self_attn.o_proj.weight").roll(16, 1)
            tensors[f"{block}t"] = tensors.pop(f"{block}mlp.shared_expert.up_proj.weight").T
            for kind in ("weight", "bias"):
                tensors[f"{block}kv.{kind}"] = torch.cat(
                    [tensors.pop(f"{block}self_attn.{x}_proj.{kind}") for x in "vk"]
                )
        return tensors

    @staticmethod
    def renamed(model, names):
        tensors = model.state_dict()
        for old, new in names.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        return tensors

    @pytest.fixture
    def template(self, tmp_path):
        fields = {"general.architecture": "gptneox", "gptneox.attention.head_count": 4}
        return ggufs.write(tmp_path / "base.gguf", fields, self.neox(ggufs.build("gpt-neox")), "Q5_0")

    @pytest.mark.parametrize("has_base", [True, False])
    @pytest.mark.parametrize(
        ("name", "architecture", "rules"),
        [("gpt-neox", "gptneox", "neox"), ("mamba", "mamba", "mamba"), ("qwen2-moe", "new", "invented")],
    )
    def test_the_mapping_is_learned_from_a_quantized_file(self, name, architecture, rules, has_base, tmp_path, out):
        convert, fields = getattr(self, rules), {"general.architecture": architecture, f"{architecture}.setting": 64}
        template = ggufs.write(tmp_path / "base.gguf", fields, convert(ggufs.build(name)), "Q4_0")
        base, tuned = ggufs.save(ggufs.build(name), tmp_path / "base"), tiny.disturb(ggufs.build(name), size=0.004)
        result = regraft.quantize(
            ggufs.save(tuned, tmp_path / "tuned"), out, to="F32", like=template, base=base if has_base else None
        )
        assert (result.warnings, any("Matched" in note for note in result.notes)) == ([], not has_base)
        written, _, tensors = ggufs.read(out)
        assert written.items() >= fields.items()
        torch.testing.assert_close(tensors, convert(tuned))

    def test_dead_rows_and_near_twins_go_where_their_neighbours_show(self, tmp_path, out):
        """Granite has dead and faint rows. Rounding makes them alike, and a fine-tune may part them."""
        base = ggufs.build("gpt-neox")
        fused = base.gpt_neox.layers[0].attention.query_key_value.weight.data
        fused[[0, 20, 21, 22, 100, 191]] *= 1e-30
        fused[60:72] *= 0.02
        fused[[40, 130]] = fused[75] + 1e-4 * tiny.noise(2, 64)
        template = ggufs.write(tmp_path / "base.gguf", {"general.architecture": "gptneox"}, self.neox(base), "Q4_0")
        ggufs.save(base, tmp_path / "base")
        tuned = ggufs.save(tiny.disturb(base, size=0.01), tmp_path / "tuned")
        regraft.quantize(tuned, out, to="F32", like=template, base=tmp_path / "base")
        torch.testing.assert_close(ggufs.read(out)[2], self.neox(base))

    def test_its_types_are_taken_and_an_adapters_base_is_known(self, template, tmp_path, out):
        base = ggufs.save(ggufs.build("gpt-neox"), tmp_path / "base")
        adapter = tiny.save(tiny.with_lora(ggufs.build("gpt-neox"), target_modules=["dense"]), tmp_path / "adapter")
        assert regraft.quantize(f"{base}+{adapter}", out, like=template).warnings == []
        assert ggufs.read(out)[1] == ggufs.read(template)[1]
        assert regraft.verify(out, [base, adapter, template]).ok

    def test_what_it_does_not_reproduce_is_refused(self, template, tmp_path, out):
        base = ggufs.save(ggufs.build("gpt-neox"), tmp_path / "base")
        near = ggufs.save(tiny.disturb(ggufs.build("gpt-neox"), size=0.02), tmp_path / "near")
        extended = ggufs.save(ggufs.build("gpt-neox"), tmp_path / "extended")
        tiny.edit_tensors(extended, lambda tensors: tensors | {"gpt_neox.layers.0.gain": torch.ones(3)})
        for model, stated_base, message in (
            (ggufs.save(ggufs.build("gpt-neox", seed=5), tmp_path / "other"), None, "No mapping reproduces"),
            (base, near, "No mapping reproduces"),
            (extended, base, r"no place for all of gpt_neox\.layers\.0\.gain"),
            (ggufs.save(ggufs.build("gpt-neox", use_parallel_residual=False), tmp_path / "serial"), base, "parallel"),
            (ggufs.save(ggufs.build("gpt-neox", num_attention_heads=2), tmp_path / "heads"), None, "head_count is 4"),
        ):
            with pytest.raises(RegraftError, match=message):
                regraft.quantize(model, out, like=template, base=stated_base)

    def test_without_the_base_the_config_must_confirm_the_header(self, tmp_path, out):
        original = ggufs.build("gpt-neox")
        model = ggufs.save(original, tmp_path / "model")
        for setting, message in (
            ({"gptneox.logit_scale": 7.5}, "confirms its logit_scale"),
            ({"gptneox.use_parallel_residual": False}, "use_parallel_residual is 0"),
        ):
            file = ggufs.write(
                tmp_path / "base.gguf", {"general.architecture": "gptneox"} | setting, self.neox(original)
            )
            with pytest.raises(RegraftError, match=message):
                regraft.quantize(model, out, like=file)

    def test_a_window_that_the_header_lacks_ends_the_context(self, template, tmp_path, out):
        model = ggufs.save(ggufs.build("gpt-neox", sliding_window=24), tmp_path / "model")
        regraft.quantize(model, out, like=template)
        assert ggufs.read(out)[0]["gptneox.context_length"] == 24

    def test_a_declared_family_takes_the_types_of_its_own_base_only(self, model, tmp_path, out):
        regraft.quantize(model, tmp_path / "coded", to="Q5_0")
        regraft.quantize(model, out, like=tmp_path / "coded/model.gguf")
        assert (out / "model.gguf").read_bytes() == (tmp_path / "coded/model.gguf").read_bytes()
        with pytest.raises(RegraftError, match="No mapping reproduces"):
            other = ggufs.save(ggufs.build("llama3", seed=3), tmp_path / "other")
            regraft.quantize(other, out, like=tmp_path / "coded", overwrite=True)


class TestAdapters:
    @staticmethod
    def assert_adds_up(base, adapter, folder):
        """As llama.cpp computes it, the adapter's file on the base's gives the GGUF of the merged model."""
        regraft.adapter_convert(base, adapter, folder / "lora", to="GGUF")
        assert regraft.verify(folder / "lora", [base, adapter]).ok
        for name, model in (("before", base), ("after", f"{base}+{adapter}")):
            regraft.quantize(model, folder / name, to="F32")
        (fields, _, factors), weights = ggufs.read(folder / "lora/adapter.gguf"), ggufs.read(folder / "before")[2]
        assert (fields["general.type"], fields["adapter.lora.alpha"]) == ("adapter", 0)
        for name in {name.rpartition(".")[0] for name in factors}:
            a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
            weights[name] += a @ b.T if name == "token_embd.weight" else b @ a
        torch.testing.assert_close(weights, ggufs.read(folder / "after")[2])

    @pytest.mark.parametrize("name", ggufs.ADAPTERS)
    def test_every_scale_is_folded_in(self, name, tmp_path):
        adapter = tiny.save(tiny.with_lora(ggufs.build(name), **ggufs.ADAPTERS[name]), tmp_path / "adapter")
        self.assert_adds_up(ggufs.save(ggufs.build(name), tmp_path / "base"), adapter, tmp_path)

    def test_separate_experts_are_stacked_and_padded(self, tmp_path):
        (adapter := tmp_path / "adapter").mkdir()
        modules = {"model.layers.1.block_sparse_moe.experts.0.w1": 2, "model.layers.1.block_sparse_moe.experts.2.w1": 3}
        config = {
            "peft_type": "LORA",
            "r": 2,
            "lora_alpha": 4,
            "target_modules": list(modules),
            "rank_pattern": modules,
        }
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        factors = {
            f"base_model.model.{module}.lora_{side}.weight": tiny.noise(*shape)
            for module, rank in modules.items()
            for side, shape in (("A", (rank, 64)), ("B", (96, rank)))
        }
        save_file(factors, adapter / "adapter_model.safetensors")
        self.assert_adds_up(ggufs.save(ggufs.build("mixtral"), tmp_path / "base"), adapter, tmp_path)

    def test_all_that_llama_cpp_cannot_use_is_listed(self, model, tmp_path, out):
        settings = {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True, "modules_to_save": ["model.norm"]}
        adapter = tiny.save(tiny.with_lora(ggufs.build("llama3"), **settings), tmp_path / "adapter")
        with pytest.raises(
            RegraftError, match=r"(?s)whole tensors: model\.norm.*no DoRA.*tied embedding.*BASE\+ADAPTER"
        ):
            regraft.adapter_convert(model, adapter, out, to="gguf")

    def test_its_chat_template_is_put_beside_it(self, model, tmp_path, out):
        adapter = tiny.save(tiny.with_lora(ggufs.build("llama3"), target_modules=["q_proj"]), tmp_path / "adapter")
        (adapter / "chat_template.jinja").write_text(vocabs.TEMPLATE)
        assert "--chat-template-file" in regraft.adapter_convert(model, adapter, out, to="gguf").warnings[-1]
        assert (out / "chat_template.jinja").read_text() == vocabs.TEMPLATE
        with pytest.raises(RegraftError, match="is an adapter for llama"):
            regraft.quantize(out, tmp_path / "again", to="Q8_0")
        with pytest.raises(RegraftError, match="Give a PEFT adapter"):
            regraft.apply(model, out, tmp_path / "again")
