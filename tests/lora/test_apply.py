"""`apply` against the forward pass of PEFT's unmerged model, which is right even where PEFT's own merge is not."""

import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
from support import tiny
from support.loras import QV, VARIANTS

Q = "base_model.model.model.layers.0.self_attn.q_proj"
STILL_TIED = ("lora bias", "biases of targets", "token rows, tied", "kept tie", "kept tie, saved")


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_lora(variant, tmp_path, out):
    family, settings = VARIANTS[variant]
    model = tiny.build(family)
    wrapped = tiny.with_lora(model, **settings)
    regraft.apply(tiny.save(model, tmp_path / "base"), tiny.save(wrapped, tmp_path / "adapter"), out)
    assert (tiny.outputs(wrapped, family) - tiny.outputs(model, family)).abs().max() > 1e-3
    tiny.assert_same_outputs(tiny.load(out), wrapped, family)
    if family == "qwen2-tied":
        assert tiny.read_json(out / "config.json")["tie_word_embeddings"] == (variant in STILL_TIED)
        assert ("lm_head.weight" in tiny.tensors_in(out)) == (variant not in STILL_TIED)


@pytest.mark.parametrize(
    "variant", ["dora", "dora on an embedding", "token rows", "fused experts", "transposed experts"]
)
def test_weights_of_several_blocks(variant, tmp_path, out, block_elements):
    block_elements(200)
    test_each_kind_of_lora(variant, tmp_path, out)


class TestArithmetic:
    def test_a_lora_bias_grows_by_its_scale(self, tmp_path, out):
        model = tiny.build(attention_bias=True)
        wrapped = tiny.with_lora(model, target_modules=["q_proj"], r=2, lora_alpha=8, lora_bias=True)
        adapter = tiny.save(wrapped, tmp_path / "adapter")
        tiny.edit_tensors(adapter, lambda own: own[f"{Q}.lora_B.bias"].fill_(1))
        regraft.apply(tiny.save(model, tmp_path / "base"), adapter, out)
        grown = tiny.load(out).model.layers[0].self_attn.q_proj.bias - model.model.layers[0].self_attn.q_proj.bias
        torch.testing.assert_close(grown, torch.full((32,), 4.0))
        with pytest.raises(RegraftError, match="has no bias to add it to"):
            regraft.apply(tiny.save(tiny.build(), tmp_path / "plain"), adapter, tmp_path / "refused")

    @pytest.mark.parametrize(
        ("dtype", "expected", "lost"), [("bf16", 1.0, 1.0), ("fp32", 1 + 2**-9, 0), (None, 1 + 2**-9, 0)]
    )
    def test_a_change_below_the_spacing(self, dtype, expected, lost, adapter, tmp_path, out):
        base = tiny.save(tiny.build().bfloat16(), tmp_path / "bf16")
        tiny.edit_tensors(base, lambda own: {name: torch.ones_like(tensor) for name, tensor in own.items()})
        tiny.edit_tensors(adapter, lambda own: {name: torch.full_like(tensor, 2**-6) for name, tensor in own.items()})
        result = regraft.apply(base, adapter, out, dtype=dtype)
        assert tiny.tensors_in(out)["model.layers.0.self_attn.q_proj.weight"].eq(expected).all()
        assert result.lost_to_rounding == pytest.approx(lost)
        assert any("--dtype float32" in warning for warning in result.warnings) == bool(lost)

    def test_the_sum_is_rounded_once(self, adapter, tmp_path, out):
        base = tiny.save(tiny.build().bfloat16(), tmp_path / "bf16")
        regraft.apply(base, adapter, out)
        factors, name = tiny.tensors_in(adapter), "model.layers.0.self_attn.q_proj.weight"
        exact = tiny.tensors_in(base)[name].float() + 2 * (
            factors[f"{Q}.lora_B.weight"] @ factors[f"{Q}.lora_A.weight"]
        )
        assert tiny.tensors_in(out)[name].equal(exact.bfloat16())

    @pytest.mark.parametrize("dora", [False, True])
    @pytest.mark.parametrize("scale", [0, 0.5, -1])
    def test_scale_moves_the_low_rank_part_only(self, scale, dora, base, tmp_path, out):
        wrapped = tiny.with_lora(tiny.build(), **QV, modules_to_save=["lm_head"], use_dora=dora)
        result = regraft.apply(base, tiny.save(wrapped, tmp_path / "adapter"), out, scale=scale)
        old, new = tiny.tensors_in(base), wrapped.merge_and_unload().state_dict()
        expected = {name: old[name].lerp(new[name], 1 if name == "lm_head.weight" else scale) for name in old}
        torch.testing.assert_close(tiny.tensors_in(out), expected)
        assert any("replaced in full: lm_head.weight" in note for note in result.notes)

    def test_dtype_spares_what_is_stored_wider(self, adapter, tmp_path, out):
        base = tiny.save(tiny.build().bfloat16(), tmp_path / "bf16")
        extra = {"model.norm.weight": tiny.noise(32), "steps": torch.tensor([70_001])}
        tiny.edit_tensors(base, lambda own: own | extra)
        assert regraft.apply(base, adapter, out, dtype="fp16").spared == ["model.norm.weight"]
        saved = tiny.tensors_in(out)
        torch.testing.assert_close({name: saved.pop(name) for name in extra}, extra, atol=0, rtol=0)
        assert {tensor.dtype for tensor in saved.values()} == {torch.float16}
        assert tiny.read_json(out / "config.json")["dtype"] == "float16"


class TestNames:
    def test_a_text_adapter_on_a_multimodal_wrapper(self, tmp_path, out):
        wrapper, text = tiny.build("llava"), tiny.build()
        text.model.load_state_dict(wrapper.model.language_model.state_dict())
        text.lm_head.load_state_dict(wrapper.lm_head.state_dict())
        wrapped = tiny.with_lora(text, target_modules=["q_proj", "lm_head"], modules_to_save=["norm"])
        result = regraft.apply(tiny.save(wrapper, tmp_path / "base"), tiny.save(wrapped, tmp_path / "adapter"), out)
        assert "matched to model.language_model.*" in result.notes[0]
        assert not any("vision" in name for name in result.merged)
        tiny.assert_same_outputs(tiny.load(out), wrapped)

    def test_an_adapter_that_fits_two_towers(self, tmp_path, out):
        wrapped = tiny.with_lora(tiny.build("clip").vision_model, target_modules=["q_proj"])
        adapter = tiny.save(wrapped, tmp_path / "adapter")
        tiny.edit_json(adapter / "adapter_config.json", auto_mapping=None)
        with pytest.raises(RegraftError, match="several sub-models"):
            regraft.apply(tiny.save(tiny.build("clip"), tmp_path / "base"), adapter, out)

    def test_an_adapter_for_the_trunk_alone(self, base, tmp_path, out):
        model = tiny.build()
        model.model = tiny.with_lora(model.model, **QV, task_type="FEATURE_EXTRACTION")
        regraft.apply(base, tiny.save(model.model, tmp_path / "adapter"), out)
        tiny.assert_same_outputs(tiny.load(out), model)

    def test_names_as_they_are_on_disk(self, tmp_path, out):
        wrapped = tiny.with_lora(tiny.build("llava"), target_modules=["up_proj"])
        adapter = tiny.save(wrapped, tmp_path / "adapter")
        older = ("model.model.language_model", "model.language_model.model")
        tiny.edit_tensors(adapter, lambda own: {name.replace(*older): tensor for name, tensor in own.items()})
        regraft.apply(tiny.save(tiny.build("llava"), tmp_path / "base"), adapter, out)
        tiny.assert_same_outputs(tiny.load(out), wrapped, "llava")

    def test_experts_that_were_adapted_one_by_one(self, adapter, tmp_path, out):
        base = tiny.save(tiny.build("mixtral"), tmp_path / "moe")
        weights, factors = tiny.tensors_in(base), {}
        for name in [name for name in weights if ".experts." in name]:
            a, b = torch.randn(4, weights[name].shape[1]), torch.randn(len(weights[name]), 4)
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weights[name] = weights[name] + 2 * b @ a
        tiny.edit_tensors(adapter, lambda _: factors)
        tiny.edit_json(adapter / "adapter_config.json", target_modules=["w1", "w2", "w3"])
        regraft.apply(base, adapter, out)
        torch.testing.assert_close(tiny.tensors_in(out), weights)

    def test_a_wrapper_prefix_is_stripped(self, base, adapter, out, tmp_path):
        regraft.apply(base, adapter, tmp_path / "clean")
        tiny.edit_tensors(adapter, lambda own: {f"_orig_mod.{name}": tensor for name, tensor in own.items()})
        assert "Stripped _orig_mod" in regraft.apply(base, adapter, out).notes[0]
        torch.testing.assert_close(tiny.tensors_in(out), tiny.tensors_in(tmp_path / "clean"), atol=0, rtol=0)

    def test_an_adapter_in_a_pickle(self, base, out, tmp_path):
        wrapped = tiny.with_lora(tiny.build(), **QV)
        regraft.apply(base, tiny.save(wrapped, tmp_path / "adapter", safe_serialization=False), out)
        tiny.assert_same_outputs(tiny.load(out), wrapped)


class TestOlderLibraries:
    @pytest.mark.parametrize("width", [32, 48])
    def test_experts_from_before_peft_0_19(self, width, tmp_path, out):
        model = tiny.build("mixtral", intermediate_size=width)
        wrapped = tiny.with_lora(model, target_modules=[], target_parameters=["experts.down_proj"])
        base, adapter = tiny.save(model, tmp_path / "base"), tiny.save(wrapped, tmp_path / "adapter")
        tensors = {}
        for index, layer in enumerate(model.model.layers):
            a, b = torch.randn(4 * 4, 32) / 10, torch.randn(width, 4 * 4) / 10
            path = f"base_model.model.model.layers.{index}.mlp.experts"
            tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
            layer.mlp.experts.down_proj.data += 2 * torch.einsum("ore,eri->eio", b.view(width, 4, 4), a.view(4, 4, 32))
        tiny.edit_tensors(adapter, lambda _: tensors)
        tiny.edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
        regraft.adapter_resize(adapter, tmp_path / "resized", rank=4)
        for folder in (adapter, tmp_path / "resized"):
            regraft.apply(base, folder, out, overwrite=True)
            torch.testing.assert_close(tiny.load(out).state_dict(), model.state_dict())

    def test_modules_to_save_that_were_matched_inside_a_word(self, base, tmp_path, out):
        wrapped = tiny.with_lora(tiny.build(), **QV, modules_to_save=["norm", "input_layernorm"])
        adapter = tiny.save(wrapped, tmp_path / "adapter")
        tiny.edit_json(adapter / "adapter_config.json", modules_to_save=["norm"])
        regraft.apply(base, adapter, out)
        tiny.assert_same_outputs(tiny.load(out), wrapped)

    @pytest.mark.parametrize("is_stored", [False, True])
    def test_factors_on_a_layer_that_shares_its_keys(self, is_stored, tmp_path, out):
        settings = tiny.DECODER | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "laurel_rank": 4}
        settings |= {
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "activation_sparsity_pattern": [0.0] * 4,
        }
        settings |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
        model = tf.Gemma3nForCausalLM(tf.Gemma3nTextConfig(**settings)).eval()
        wrapped, gone = tiny.with_lora(model, **QV), "model.layers.3.self_attn.v_proj"
        base, adapter = tiny.save(model, tmp_path / "base"), tiny.save(wrapped, tmp_path / "adapter")
        factors = {
            f"base_model.model.{gone}.lora_{x}.weight": torch.ones(*s) for x, s in (("A", (4, 32)), ("B", (16, 4)))
        }
        tiny.edit_tensors(adapter, lambda own: own | factors)
        if is_stored:
            tiny.edit_tensors(base, lambda own: own | {f"{gone}.weight": torch.zeros(16, 32)})
        result = regraft.apply(base, adapter, out)
        assert (f"{gone}.weight" in result.merged, len(result.dropped)) == (is_stored, 0 if is_stored else 2)
        tiny.assert_same_outputs(tiny.load(out), wrapped)

    def test_a_pattern_that_was_written_for_older_names(self, tmp_path, out):
        wrapped = tiny.with_lora(tiny.build("llava"), target_modules=r".*language_model.*q_proj")
        adapter = tiny.save(wrapped, tmp_path / "adapter")
        older = ("model.model.language_model", "model.language_model.model")
        tiny.edit_tensors(adapter, lambda own: {name.replace(*older): tensor for name, tensor in own.items()})
        tiny.edit_json(adapter / "adapter_config.json", target_modules=r"^(?!vision_tower).*q_proj")
        base = tiny.save(tiny.build("llava"), tmp_path / "base")
        regraft.apply(base, adapter, out)
        tiny.assert_same_outputs(tiny.load(out), wrapped, "llava")
        tiny.edit_tensors(adapter, lambda own: {name: own[name] for name in own if ".0." not in name})
        with pytest.raises(RegraftError, match=r"adapter lacks: .*language_model\.layers\.0"):
            regraft.apply(base, adapter, tmp_path / "refused")

    def test_a_pattern_for_the_older_names_of_qwen2_5_vl(self, tmp_path, out):
        """`model` began only the language model's names then, and now begins the vision tower's too."""
        rope = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4, "out_hidden_size": 32}
        config = tf.Qwen2_5_VLConfig(text_config=tiny.DECODER | {"rope_parameters": rope}, vision_config=vision)
        model = tf.Qwen2_5_VLForConditionalGeneration(config).eval()
        trained = tiny.with_lora(model, target_modules=r".*language_model.*up_proj")
        adapter = tiny.save(trained, tmp_path / "adapter")
        older = ("model.language_model.", "model.")
        tiny.edit_tensors(adapter, lambda old: {name.replace(*older): tensor for name, tensor in old.items()})
        tiny.edit_json(adapter / "adapter_config.json", target_modules=r"^(model).*\.up_proj$")
        base = tiny.save(model, tmp_path / "base")
        assert len(regraft.apply(base, adapter, out).merged) == 2
        tiny.assert_same_outputs(tiny.load(out), trained)


def test_generation_stops_at_the_end_token_of_the_adapters_tokenizer(base, adapter, out):
    tiny.save(tiny.tokenizer(), base)
    regraft.apply(base, tiny.save(tiny.tokenizer(eos_token="w5"), adapter), out)
    assert tiny.load(out).generation_config.eos_token_id == [2, 5]


class TestWhatIsSaid:
    def test_what_was_kept_and_that_it_is_unbound(self, base, adapter, out):
        tiny.edit_tensors(base, lambda own: own | {"mtp.fc.weight": tiny.noise(4, 4)})
        result = regraft.apply(base, adapter, out)
        assert (result.kept, result.bound) == (["mtp.fc.weight"], False)
        assert "Kept the base's mtp.fc.weight" in result.notes[0]
        assert "is not bound" in result.notes[1]

    def test_the_base_is_named_as_it_was_typed(self, base, tuned, out, monkeypatch):
        monkeypatch.chdir(base.parent)
        regraft.extract("base", "tuned", "out")
        assert tiny.read_json(out / "adapter_config.json")["base_model_name_or_path"] == "base"
        assert not any(str(base.parent) in file.read_text() for file in out.glob("*.json"))


class TestOtherHeads:
    @pytest.mark.parametrize("family", ["llama", "gpt2"])
    def test_a_classifier_on_a_language_model(self, family, tmp_path, out):
        base = tiny.save(tiny.build(family, pad_token_id=0), tmp_path / "base")
        classifier = tf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
        wrapped = tiny.with_lora(classifier, task_type="SEQ_CLS")
        regraft.apply(base, tiny.save(wrapped, tmp_path / "adapter"), out)
        assert "lm_head.weight" not in tiny.tensors_in(out)
        tiny.assert_same_outputs(tiny.load(out), wrapped)

    def test_a_head_that_was_partly_random(self, tmp_path, out):
        base = tiny.save(tiny.build("bert"), tmp_path / "base")
        wrapped = tiny.with_lora(tf.BertForSequenceClassification.from_pretrained(base), task_type="SEQ_CLS")
        with pytest.raises(RegraftError, match=r"bert\.pooler\.dense\.weight.* random values"):
            regraft.apply(base, tiny.save(wrapped, tmp_path / "adapter"), out)

    @pytest.mark.parametrize("family", ["llama", "qwen2-tied"])
    @pytest.mark.parametrize(
        "settings",
        [
            QV,
            {"target_modules": ["embed_tokens"]},
            QV | {"modules_to_save": ["embed_tokens", "lm_head"]},
            QV | {"trainable_token_indices": [64, 65]},
        ],
    )
    def test_a_resized_vocabulary(self, family, settings, tmp_path, out):
        model = tiny.build(family)
        base = tiny.save(model, tmp_path / "base")
        model.resize_token_embeddings(66)
        wrapped = tiny.with_lora(model, **settings)
        adapter = tiny.save(wrapped, tmp_path / "adapter", save_embedding_layers=True)
        if family == "llama" and settings == {"target_modules": ["embed_tokens"]}:
            # Here PEFT saves the resized embedding and loses the resized head.
            with pytest.raises(RegraftError, match=r"lm_head\.weight would have shape \[64, 32\]"):
                regraft.apply(base, adapter, out)
        else:
            regraft.apply(base, adapter, out)
            tiny.assert_same_outputs(tiny.load(out), wrapped)


class TestRefusals:
    @pytest.mark.parametrize(
        ("damage", "message"),
        [
            (lambda own: own.pop(f"{Q}.lora_B.weight"), "q_proj lacks its B factor"),
            (lambda own: {k: v for k, v in own.items() if not k.startswith(Q)}, "adapter lacks: .*0.self_attn.q_proj"),
            (lambda own: own | {k.replace(".0.", ".7."): v.clone() for k, v in own.items()}, "has no model.layers.7"),
            (lambda own: own | {k.replace("v_proj", "k_proj"): v.clone() for k, v in own.items()}, "does not target"),
            (lambda own: {k.removeprefix("base_model."): v for k, v in own.items()}, "does not start with"),
            (lambda own: {f"base_model.model.{k}": v for k, v in own.items()}, "The base has no"),
            (lambda own: {k.replace("A.weight", "A.default.weight"): v for k, v in own.items()}, "not named as PEFT"),
            (lambda own: own | {f"{Q}.lora_A.weight": torch.empty(0)}, "is empty"),
            (lambda own: own | {f"{Q}.lora_A.weight": torch.ones(4, 31)}, r"needs \[4, 32\]"),
            (lambda own: own[f"{Q}.lora_A.weight"][0].fill_(torch.nan), "q_proj.lora_A.weight .* NaN"),
            (lambda own: own | {"base_model.model.model.norm.weight": torch.ones(32)}, "norm.weight would overwrite"),
            (lambda own: own | {f"{Q}.lora_B.bias": torch.ones(32)}, "has a bias, but lora_bias is False"),
            (lambda own: {}, "holds no tensors"),
        ],
    )
    def test_damaged_tensors(self, damage, message, base, adapter, out):
        tiny.edit_tensors(adapter, damage)
        with pytest.raises(RegraftError, match=message):
            regraft.apply(base, adapter, out)
        assert not out.exists()

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4', so its factors belong to a modified base"),
            ({"init_lora_weights": "olora"}, "olora"),
            ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens is set"),
            ({"layer_replication": [[0, 2]]}, "layer_replication is set"),
            ({"use_next_years_idea": True}, "use_next_years_idea is set"),
            ({"peft_type": "IA3"}, "peft_type is IA3"),
            ({"r": 8}, r"rank 8 .* needs \[8, 32\]"),
            ({"r": "four"}, "r: Input should be a valid integer"),
            ({"rank_pattern": {"(": 2}}, "not a regular expression"),
            ({"use_dora": True}, "lacks its magnitude"),
            ({"modules_to_save": ["lm_head"]}, "adapter lacks: lm_head.weight"),
        ],
    )
    def test_configs_that_are_no_plain_merge(self, fields, message, base, adapter, out):
        tiny.edit_json(adapter / "adapter_config.json", **fields)
        with pytest.raises(RegraftError, match=message):
            regraft.apply(base, adapter, out)

    def test_an_unknown_field_that_is_off_is_fine(self, base, adapter, out):
        tiny.edit_json(adapter / "adapter_config.json", use_next_years_idea=False)
        assert len(regraft.apply(base, adapter, out).merged) == 4

    def test_a_replacement_of_the_wrong_shape(self, base, tmp_path, out):
        adapter = tiny.save(tiny.with_lora(tiny.build(), **QV, modules_to_save=["norm"]), tmp_path / "adapter")
        tiny.edit_tensors(adapter, lambda own: own | {"base_model.model.model.norm.weight": torch.ones(31)})
        with pytest.raises(RegraftError, match=r"model\.norm\.weight would have shape \[31\]"):
            regraft.apply(base, adapter, out)

    def test_the_arguments_the_wrong_way_round(self, base, adapter, out):
        with pytest.raises(RegraftError, match="is an adapter, not a model"):
            regraft.apply(adapter, base, out)
        with pytest.raises(RegraftError, match="not a PEFT adapter"):
            regraft.apply(base, base, out)


class TestStacks:
    def test_base_plus_adapter_is_the_merged_model(self, base, adapter, out, tmp_path):
        regraft.apply(base, adapter, out)
        assert regraft.diff(f"{base}+{adapter}", out).verdict == "the same weights"
        assert regraft.inspect(f"{base}+{adapter}").parameters == regraft.inspect(out).parameters
        assert regraft.extract(base, f"{base}+{adapter}", tmp_path / "again").rank == 4
        tiny.assert_same_outputs(tiny.in_peft(tiny.load(base), tmp_path / "again"), tiny.load(out))

    def test_adapters_add_up(self, base, adapter, out, tmp_path):
        regraft.apply(f"{base}+{adapter}+{adapter}", adapter, out)
        result = regraft.apply(base, adapter, tmp_path / "tripled", scale=3)
        torch.testing.assert_close(tiny.tensors_in(out), tiny.tensors_in(tmp_path / "tripled"))
        assert len(result.merged) == 4
        assert regraft.verify(out, [f"{base}+{adapter}"]).ok

    def test_the_rounding_report_is_of_the_last_adapter(self, adapter, out, tmp_path):
        base = tiny.save(tiny.build().bfloat16(), tmp_path / "bf16")
        regraft.apply(base, adapter, tmp_path / "once", dtype="fp32")
        stepwise = regraft.apply(tmp_path / "once", adapter, tmp_path / "twice", scale=0.01, dtype="bf16")
        stacked = regraft.apply(f"{base}+{adapter}", adapter, out, scale=0.01, dtype="bf16")
        assert (stacked.fingerprint, stacked.lost_to_rounding) == (stepwise.fingerprint, stepwise.lost_to_rounding)

    def test_a_plus_sign_in_a_folders_name(self, base, adapter):
        renamed = base.rename(base.with_name("c++"))
        assert regraft.diff(renamed, f"{renamed}+{adapter}").counts["changed"] == 4


def test_a_dry_run_knows_the_size(base, adapter, out):
    planned = regraft.apply(base, adapter, out, dry_run=True, shard_size="20KB")
    assert not out.exists()
    regraft.apply(base, adapter, out, shard_size="20KB")
    assert planned.size == sum(file.stat().st_size for file in out.iterdir() if file.name != "regraft.json")
    assert planned.shards == len(list(out.glob("*.safetensors"))) > 1
