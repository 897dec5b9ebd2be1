import copy
import shutil

import pytest
import torch
import transformers as tf
from peft import AutoPeftModel, AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

import regraft
from regraft import RegraftError
from support import tiny


@pytest.fixture
def extracted(tmp_path, out):
    """Extracts from two live models, and checks the adapter in stock PEFT and through `apply`."""

    def run(base_model, tuned_model, family="llama", **options):
        base, tuned = tiny.save(base_model, tmp_path / "base"), tiny.save(tuned_model, tmp_path / "tuned")
        result = regraft.extract(base, tuned, out, **options)
        tiny.assert_same_outputs(tiny.in_peft(tiny.load(base), out), tuned_model, family)
        regraft.apply(base, out, tmp_path / "merged")
        tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), tuned_model, family)
        return result

    return run


def stored(adapter):
    return {name.removeprefix("base_model.model.") for name in tiny.tensors_in(adapter)}


def true_errors(base, tuned, adapter):
    old, new, saved = map(tiny.tensors_in, (base, tuned, adapter))
    errors = {}
    for key, a in saved.items():
        if key.endswith(".lora_A.weight"):
            module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            change = new[f"{module}.weight"].double() - old[f"{module}.weight"].double()
            product = saved[key.replace("lora_A", "lora_B")].double() @ a.double()
            errors[module] = float((change - product).norm() / change.norm())
    return errors


class TestWhatIsStored:
    def test_only_the_layers_that_changed(self, base, tuned, out):
        result = regraft.extract(base, tuned, out, strict=True)
        assert stored(out) == {
            f"model.layers.{layer}.self_attn.{module}.lora_{side}.weight"
            for layer in (0, 1)
            for module in ("q_proj", "v_proj")
            for side in "AB"
        }
        assert {tensor.dtype for tensor in tiny.tensors_in(out).values()} == {torch.float32}
        assert result.parameters == 2 * 2 * (32 + 32 + 16 + 32)
        assert result.verdict == "a merged LoRA of rank 2 on q_proj, v_proj"
        config = tiny.read_json(out / "adapter_config.json")
        assert (config["r"], config["lora_alpha"], config["target_modules"]) == (2, 2, ["q_proj", "v_proj"])
        assert config["base_model_name_or_path"] == str(base)
        tiny.assert_same_outputs(AutoPeftModelForCausalLM.from_pretrained(out), tiny.load(tuned))

    def test_a_norm_a_bias_and_the_head(self, extracted, out):
        model = tiny.build(attention_bias=True)
        tuned = tiny.plant(copy.deepcopy(model), "q_proj")
        tiny.disturb(tuned, "model.norm", "0.self_attn.q_proj.bias", "1.self_attn.o_proj.bias", "lm_head")
        result = extracted(model, tuned)
        assert {name for name in stored(out) if "lora_" not in name} == {
            "model.norm.weight",
            "model.layers.0.self_attn.q_proj.base_layer.bias",
            "model.layers.1.self_attn.o_proj.bias",
            "lm_head.weight",
        }
        assert len(result.carried) == 4

    def test_each_module_at_its_own_rank(self, extracted):
        tuned = tiny.plant(tiny.build(), "q_proj", "up_proj", rank=4)
        tiny.plant(tiny.plant(tuned, "v_proj", rank=2), "1.mlp.up_proj", rank=3, seed=9)
        ranks = {
            module.name.removeprefix("model.layers."): module.rank for module in extracted(tiny.build(), tuned).modules
        }
        assert ranks == {
            **{f"{layer}.self_attn.q_proj": 4 for layer in (0, 1)},
            **{f"{layer}.self_attn.v_proj": 2 for layer in (0, 1)},
            "0.mlp.up_proj": 4,
            "1.mlp.up_proj": 7,
        }

    def test_one_layer_of_several(self, extracted):
        assert len(extracted(tiny.build(), tiny.plant(tiny.build(), "1.self_attn.q_proj")).modules) == 1

    def test_no_layer_at_all(self, extracted, out):
        result = extracted(tiny.build(), tiny.disturb(tiny.build(), "model.norm"))
        assert stored(out) == {"model.norm.weight"}
        assert result.verdict == "a change to model.norm.weight"

    @pytest.mark.parametrize("family", ["llama", "qwen2-tied", "gemma3", "t5"])
    def test_a_low_rank_change_of_the_embedding_as_factors(self, family, extracted, out):
        result = extracted(tiny.build(family), tiny.plant(tiny.build(family), "embed_tokens", "shared"), family)
        assert not result.carried
        assert any(name.endswith("lora_embedding_A") for name in stored(out))
        assert any("merge_and_unload" in note for note in result.notes) == (family != "llama")

    def test_square_conv1d_weights_the_right_way_round(self, extracted):
        result = extracted(tiny.build("gpt2"), tiny.plant(tiny.build("gpt2"), "attn.c_proj"), "gpt2")
        assert result.task_type == "CAUSAL_LM"

    def test_a_model_without_a_peft_task_loads_by_its_class(self, extracted, out):
        tuned = tiny.plant(tiny.build("vit"), "q_proj", "query")
        extracted(tiny.build("vit"), tuned, "vit")
        tiny.assert_same_outputs(AutoPeftModel.from_pretrained(out).eval(), tuned, "vit")

    @pytest.mark.parametrize("original_format", [True, False])
    def test_every_experts_change(self, original_format, tmp_path, out):
        model, changed = tiny.build("mixtral"), tiny.build("mixtral")
        with torch.no_grad():
            changed.model.layers[0].mlp.experts.gate_up_proj[1, :48] += 0.05 * tiny.noise(48, 1) @ tiny.noise(1, 32)
            changed.model.layers[0].mlp.experts.gate_up_proj[3] += 0.05 * tiny.noise(96, 3) @ tiny.noise(3, 32)
        tiny.plant(changed, "1.mlp.experts.down_proj")
        base = tiny.save(model, tmp_path / "base")
        tuned = tiny.save(changed, tmp_path / "tuned", save_original_format=original_format)
        assert [module.rank for module in regraft.extract(base, tuned, out).modules] == [3, 2]
        tiny.assert_same_outputs(tiny.in_peft(model, out), changed)
        regraft.apply(base, out, tmp_path / "merged")
        torch.testing.assert_close(tiny.load(tmp_path / "merged").state_dict(), changed.state_dict())


class TestTies:
    @pytest.mark.parametrize("side", ["base", "tuned"])
    def test_a_head_that_one_side_stores(self, side, tmp_path, out):
        base = tiny.save(tiny.build("qwen2-tied"), tmp_path / "base")
        tuned = tiny.save(tiny.plant(tiny.build("qwen2-tied"), "q_proj"), tmp_path / "tuned")
        tiny.edit_tensors(
            tmp_path / side, lambda own: own | {"lm_head.weight": own["model.embed_tokens.weight"].clone()}
        )
        assert not regraft.extract(base, tuned, out, strict=True).carried

    def test_a_changed_tied_embedding_stays_tied(self, extracted, tmp_path):
        extracted(tiny.build("qwen2-tied"), tiny.disturb(tiny.build("qwen2-tied"), "embed_tokens"))
        assert "lm_head.weight" not in tiny.tensors_in(tmp_path / "merged")
        assert tiny.read_json(tmp_path / "merged" / "config.json")["tie_word_embeddings"]

    @pytest.mark.parametrize("moved", ["lm_head", "embed_tokens", "q_proj"])
    def test_a_fine_tune_that_was_untied(self, moved, extracted):
        model, tuned = tiny.build("qwen2-tied"), tiny.build("qwen2-tied", tie_word_embeddings=False)
        tuned.load_state_dict(model.state_dict())
        extracted(model, tiny.disturb(tuned, moved))


class TestWhatTravels:
    def test_a_new_head_and_its_labels(self, tmp_path, out):
        model = tiny.build("bert")
        base = tiny.save(model, tmp_path / "base")
        labels = {0: "bad", 1: "fair", 2: "good"}
        classifier = tf.BertForSequenceClassification.from_pretrained(base, id2label=labels).eval()
        tuned = tiny.save(tiny.plant(classifier, "query"), tmp_path / "tuned")
        result = regraft.extract(base, tuned, out)
        assert result.task_type == "SEQ_CLS"
        fresh = tf.BertForSequenceClassification.from_pretrained(base, num_labels=3)
        tiny.assert_same_outputs(tiny.in_peft(fresh, out), classifier, "bert")

        applied = regraft.apply(base, out, tmp_path / "merged")
        assert tiny.tensors_in(tmp_path / "merged").keys() == tiny.tensors_in(tuned).keys()
        assert "cls.predictions.bias" in applied.dropped
        assert tiny.load(tmp_path / "merged").config.id2label == labels
        tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), classifier, "bert")

    @pytest.mark.parametrize("family", ["llama", "qwen2-tied"])
    def test_added_tokens(self, family, tmp_path, out):
        base = tiny.save(tiny.tokenizer(), tiny.save(tiny.build(family), tmp_path / "base"))
        model, tokenizer = tiny.plant(tiny.build(family), "q_proj"), tiny.tokenizer()
        tokenizer.add_tokens(["<tool>", "</tool>"])
        model.resize_token_embeddings(66)
        tuned = tiny.save(tokenizer, tiny.save(model, tmp_path / "tuned"))
        result = regraft.extract(base, tuned, out)
        assert result.sides.tokenizer == ["2 tokens added ('<tool>', '</tool>')"]
        resized = tiny.load(base)
        resized.resize_token_embeddings(66)
        tiny.assert_same_outputs(tiny.in_peft(resized, out), model)

        regraft.apply(base, out, tmp_path / "merged")
        tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), model)
        assert tf.AutoTokenizer.from_pretrained(tmp_path / "merged").convert_tokens_to_ids("</tool>") == 65

    def test_eos_template_generation_settings_and_config(self, base, tuned, out, tmp_path):
        tiny.save(tiny.tokenizer(chat_template="old"), base)
        (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
        tiny.save(tiny.tokenizer(eos_token="w9"), tuned)
        tiny.edit_json(tuned / "tokenizer_config.json", chat_template="{{ messages }}")
        tiny.edit_json(tuned / "generation_config.json", eos_token_id=[2, 9])
        tiny.edit_json(tuned / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
        result = regraft.extract(base, tuned, out)
        assert result.sides.changed == ["config", "generation config", "tokenizer", "chat template"]
        assert [change.field for change in result.sides.config] == ["rope_parameters.rope_theta"]
        assert any("rope_theta" in warning for warning in result.warnings)

        regraft.apply(base, out, tmp_path / "merged")
        model, tokenizer = tiny.load(tmp_path / "merged"), tf.AutoTokenizer.from_pretrained(tmp_path / "merged")
        assert (tokenizer.eos_token, tokenizer.chat_template) == ("w9", "{{ messages }}")
        assert model.generation_config.eos_token_id == [2, 9]
        tiny.assert_same_outputs(model, tiny.load(tuned))

    def test_a_side_file_that_the_fine_tune_lacks_is_unchanged(self, base, tuned, out, tmp_path):
        tiny.save(tiny.tokenizer(chat_template="kept"), base)
        (tuned / "generation_config.json").unlink()
        assert not regraft.extract(base, tuned, out).sides.changed
        regraft.apply(base, out, tmp_path / "merged")
        for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json", "config.json"):
            assert (tmp_path / "merged" / name).read_bytes() == (base / name).read_bytes()

    def test_a_template_outlives_a_new_tokenizer_without_one(self, base, tuned, out, tmp_path):
        tiny.edit_json(tiny.save(tiny.tokenizer(), base) / "tokenizer_config.json", chat_template="kept")
        tiny.save(tiny.tokenizer(eos_token="w9"), tuned)
        regraft.extract(base, tuned, out)
        regraft.apply(base, out, tmp_path / "merged")
        tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path / "merged")
        assert (tokenizer.eos_token, tokenizer.chat_template) == ("w9", "kept")

    def test_a_dropped_vision_tower_is_kept(self, tmp_path, out):
        model = tiny.plant(tiny.build("llava"), "language_model.layers.0.self_attn.q_proj")
        base, tuned = tiny.save(tiny.build("llava"), tmp_path / "base"), tiny.save(model, tmp_path / "tuned")
        tiny.edit_tensors(tuned, lambda own: {name: own[name] for name in own if "vision_tower" not in name})
        assert any("model.vision_tower" in note for note in regraft.extract(base, tuned, out).notes)
        regraft.apply(base, out, tmp_path / "merged")
        tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), model, "llava")

    def test_a_dropped_draft_head_is_kept(self, base, tuned, out, tmp_path):
        tiny.edit_tensors(base, lambda own: own | {"mtp.layers.0.proj.weight": tiny.noise(8, 8)})
        assert any("mtp" in note for note in regraft.extract(base, tuned, out, strict=True).notes)
        regraft.apply(base, out, tmp_path / "merged")
        assert tiny.tensors_in(tmp_path / "merged")["mtp.layers.0.proj.weight"].equal(tiny.noise(8, 8))

    def test_tensors_that_the_class_does_not_load(self, base, tuned, out, tmp_path):
        tiny.edit_tensors(base, lambda own: own | {"mtp.proj.weight": tiny.noise(8, 8)})
        extra = {"mtp.proj.weight": 2 * tiny.noise(8, 8), "value_head.weight": tiny.noise(1, 32)}
        tiny.edit_tensors(tuned, lambda own: own | extra)
        assert "PEFT ignores them" in regraft.extract(base, tuned, out).warnings[0]
        tiny.assert_same_outputs(tiny.in_peft(tiny.load(base), out), tiny.load(tuned))
        regraft.apply(base, out, tmp_path / "merged")
        torch.testing.assert_close(tiny.tensors_in(tmp_path / "merged"), tiny.tensors_in(tuned))
        assert regraft.verify(tmp_path / "merged", [out]).ok


class TestPrecision:
    def test_a_small_change_in_fp32(self, base, out, tmp_path):
        tuned = tiny.save(tiny.plant(tiny.build(), "0.mlp.up_proj", rank=1, size=1e-4), tmp_path / "tuned")
        result = regraft.extract(base, tuned, out)
        assert result.rank == 1
        assert max(true_errors(base, tuned, out).values()) < 1e-4

    def test_an_outlier_is_not_clipped(self, base, out, tmp_path):
        model, left = tiny.build(), torch.full((48, 1), 0.01)
        left[5] = 1.0
        model.model.layers[0].mlp.up_proj.weight.data += left @ tiny.noise(1, 32)
        tuned = tiny.save(model, tmp_path / "tuned")
        assert regraft.extract(base, tuned, out).rank == 1
        assert max(true_errors(base, tuned, out).values()) < 1e-5

    @pytest.mark.parametrize("dtype", [None, "bf16", "fp16"])
    @pytest.mark.parametrize("rank", [1, 2])
    def test_errors_are_those_of_the_saved_factors(self, dtype, rank, base, tuned, out):
        result = regraft.extract(base, tuned, out, dtype=dtype, rank=rank)
        truth = true_errors(base, tuned, out)
        assert {module.name: module.error for module in result.modules} == pytest.approx(truth, rel=1e-3, abs=1e-7)
        assert result.worst_error == pytest.approx(max(truth.values()), rel=1e-3, abs=1e-7)
        names = {"base": "base", "tuned": "tuned", "output": "out"}
        assert tiny.read_json(out / "regraft.json")["result"] == result.model_dump(mode="json") | names
        assert any("has rank 2" in warning for warning in result.warnings) == (rank == 1)

    def test_a_full_fine_tune_gets_a_stated_rank_and_loss(self, tmp_path, out):
        wide = {"hidden_size": 128, "intermediate_size": 160}
        base = tiny.save(tiny.build(**wide), tmp_path / "base")
        tuned = tiny.save(tiny.disturb(tiny.build(**wide), "mlp"), tmp_path / "tuned")
        result = regraft.extract(base, tuned, out)
        assert result.rank == 64
        assert f"At rank 64 the weight error is {result.error:.0%}" in result.warnings[0]
        assert result.worst_error == pytest.approx(max(true_errors(base, tuned, out).values()), rel=1e-3)


class TestRefusals:
    def test_identical_models(self, base, out, tmp_path):
        with pytest.raises(RegraftError, match=r"nothing to extract.* has the same weights as"):
            regraft.extract(base, shutil.copytree(base, tmp_path / "copy"), out)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "copy"]

    @pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float32])
    def test_a_cast(self, saved_as, base, out, tmp_path):
        tuned = tiny.save(tiny.build().bfloat16().to(saved_as), tmp_path / "tuned")
        with pytest.raises(RegraftError, match=r"only a cast to bfloat16 \(rounding only\)"):
            regraft.extract(base, tuned, out)

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"num_hidden_layers": 3}, "has 9 tensors in model.layers.2, which .* lacks"),
            ({"num_hidden_layers": 1}, "lacks 9 tensors in model.layers.1"),
            ({"attention_bias": True}, "cannot add to a model's inner layers"),
            ({"intermediate_size": 64}, r"changed shape .*\[48, 32\] → \[64, 32\]"),
        ],
    )
    def test_another_structure(self, settings, message, base, out, tmp_path):
        with pytest.raises(RegraftError, match=message):
            regraft.extract(base, tiny.save(tiny.build(**settings), tmp_path / "tuned"), out)

    def test_another_architecture(self, base, out, tmp_path):
        with pytest.raises(RegraftError, match=r"is a LlamaForCausalLM and .* is a GPT2LMHeadModel"):
            regraft.extract(base, tiny.save(tiny.build("gpt2"), tmp_path / "tuned"), out)

    def test_a_fine_tune_with_a_tensor_missing(self, base, tuned, out):
        tiny.edit_tensors(tuned, lambda own: own.pop("model.norm.weight"))
        with pytest.raises(RegraftError, match=r"lacks model\.norm\.weight"):
            regraft.extract(base, tuned, out)

    def test_strict_names_every_impurity(self, base, out, tmp_path):
        model = tiny.disturb(tiny.plant(tiny.build(), "q_proj"), "model.norm", "0.mlp.up_proj")
        with pytest.raises(RegraftError, match="not a pure LoRA merge") as refusal:
            regraft.extract(base, tiny.save(model, tmp_path / "tuned"), out, strict=True)
        assert [problem.split()[0] for problem in refusal.value.problems] == [
            "model.norm.weight",
            "model.layers.0.mlp.up_proj.weight",
        ]

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"rank": 0}, "--rank must be"),
            ({"rank": "many"}, "--rank must be"),
            ({"dtype": "int8"}, "--dtype must be"),
            ({"device": "tpu"}, "--device must be"),
            ({"workers": 0}, "--workers must be"),
            ({"include": "("}, "not a regular expression"),
            ({"exclude": "q_prj"}, "matches no tensor"),
            ({"include": "mlp"}, "leave out every change"),
        ],
    )
    def test_bad_options(self, options, message, base, tuned, out):
        with pytest.raises(RegraftError, match=message):
            regraft.extract(base, tuned, out, **options)
        assert not out.exists()


def test_include_and_exclude(base, tuned, out):
    result = regraft.extract(base, tuned, out, include=["q_proj$", "v_proj"], exclude=r"\.0\.self_attn\.v")
    assert [module.name.removeprefix("model.layers.") for module in result.modules] == [
        "0.self_attn.q_proj",
        "1.self_attn.q_proj",
        "1.self_attn.v_proj",
    ]
    assert "Left out 1 changed tensor" in result.warnings[0]
    tiny.in_peft(tiny.load(base), out)


def test_the_receipt_accounts_for_every_tensor(base, tuned, out):
    regraft.extract(base, tuned, out, exclude="v_proj")
    account = {entry["tensor"]: entry["action"] for entry in tiny.read_json(out / "regraft.json")["account"]}
    assert account == {
        name: "factored" if "q_proj" in name else "dropped" if "v_proj" in name else "unchanged"
        for name in tiny.tensors_in(tuned)
    }


def test_a_dry_run_writes_nothing(base, tuned, out, tmp_path):
    result = regraft.extract(base, tuned, out, dry_run=True)
    assert (result.dry_run, result.size, result.compared) == (True, None, 21)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "tuned"]


def test_a_model_that_transformers_does_not_know(tmp_path, out):
    old = {"net.embed.weight": tiny.noise(20, 16), "net.0.mix.weight": tiny.noise(24, 16), "gain": tiny.noise(16)}
    new = old | {
        "net.0.mix.weight": old["net.0.mix.weight"] + tiny.noise(24, 2) @ tiny.noise(2, 16),
        "gain": torch.ones(16),
    }
    new["score.weight"] = tiny.noise(2, 16)
    save_file(old, tmp_path / "old.safetensors")
    save_file(new, tmp_path / "new.safetensors")
    result = regraft.extract(tmp_path / "old.safetensors", tmp_path / "new.safetensors", out)
    assert result.rank == 2
    assert "loading is unchecked" in result.warnings[0]
    regraft.apply(tmp_path / "old.safetensors", out, tmp_path / "merged")
    torch.testing.assert_close(load_file(tmp_path / "merged" / "model.safetensors"), new)
