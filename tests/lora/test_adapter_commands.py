"""`adapter bind`, `check`, `combine` and `resize`."""

import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import regraft
from regraft import RegraftError
from support import tiny

Q = "base_model.model.model.layers.0.self_attn.q_proj"
QV = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture
def bound(base, adapter, tmp_path):
    regraft.adapter_bind(base, adapter, tmp_path / "bound")
    return tmp_path / "bound"


def lora(folder, family="llama", **settings):
    return tiny.save(tiny.with_lora(tiny.build(family), **settings), folder)


def changes(family, adapter):
    """What an adapter adds to each tensor, by PEFT's own merge."""
    before = tiny.build(family).state_dict()
    after = tiny.in_peft(tiny.build(family), adapter).merge_and_unload().state_dict()
    return {name: after[name] - before[name] for name in before}


class TestBinding:
    def test_it_stays_an_ordinary_adapter(self, base, adapter, bound):
        tiny.assert_same_bits(adapter, bound)
        tiny.in_peft(tiny.load(base), bound)
        result = regraft.adapter_check(base, bound)
        assert (result.ok, result.bound, result.warnings) == (True, True, [])

    def test_another_base_is_refused_everywhere(self, tuned, bound, out):
        result = regraft.adapter_check(tuned, bound)
        assert not result.ok
        assert result.differing == [f"model.layers.{i}.self_attn.{x}_proj.weight" for i in (0, 1) for x in "qv"]
        for run in (
            lambda **options: regraft.apply(tuned, bound, out, **options),
            lambda **options: regraft.diff(tuned, f"{tuned}+{bound}", **options),
            lambda **options: regraft.adapter_bind(tuned, bound, out, overwrite=True, **options),
        ):
            with pytest.raises(RegraftError, match=r"another base.* model\.layers\.0\.self_attn\.q_proj.*--any-base"):
                run()
            assert "another base" in run(any_base=True).warnings[0]

    def test_the_same_base_resharded_and_upcast(self, adapter, tmp_path, out):
        model = tiny.build().bfloat16()
        regraft.adapter_bind(tiny.save(model, tmp_path / "first"), adapter, out)
        assert regraft.adapter_check(tiny.save(model.float(), tmp_path / "second", max_shard_size="20KB"), out).ok

    def test_extract_binds_what_it_writes(self, base, tuned, out):
        regraft.extract(base, tuned, out)
        assert regraft.adapter_check(base, out).bound
        assert not regraft.adapter_check(tuned, out).ok

    def test_a_missing_tensor_is_a_mismatch(self, base, bound):
        tiny.edit_tensors(base, lambda own: own.pop("lm_head.weight"))
        assert regraft.adapter_check(base, bound).differing == ["lm_head.weight"]

    def test_a_sub_model_that_the_adapter_does_not_touch(self, tmp_path):
        base = tiny.save(tiny.build("llava"), tmp_path / "base")
        for name, target in (("text", "up_proj"), ("vision", "fc1")):
            regraft.adapter_bind(base, lora(tmp_path / target, "llava", target_modules=[target]), tmp_path / name)
        tiny.edit_tensors(base, lambda own: {name: own[name] for name in own if "vision_tower" not in name})
        result = regraft.adapter_check(base, tmp_path / "text")
        assert result.ok
        assert "model.vision_tower (the adapter does not touch it)" in result.notes[0]
        assert not regraft.adapter_check(base, tmp_path / "vision").ok

    def test_a_text_model_inside_a_wrapper(self, base, bound, tmp_path):
        wrapper, text = tiny.build("llava"), tiny.load(base)
        assert not regraft.adapter_check(tiny.save(wrapper, tmp_path / "other"), bound).ok
        wrapper.model.language_model.load_state_dict(text.model.state_dict())
        wrapper.lm_head.load_state_dict(text.lm_head.state_dict())
        assert regraft.adapter_check(tiny.save(wrapper, tmp_path / "same"), bound).faults == []

    def test_a_head_that_the_adapter_replaces(self, base, tmp_path, out):
        classifier = tf.AutoModelForSequenceClassification.from_pretrained(base)
        adapter = tiny.save(tiny.with_lora(classifier, task_type="SEQ_CLS"), tmp_path / "adapter")
        regraft.adapter_bind(tiny.save(classifier, tmp_path / "classifier"), adapter, out)
        assert "score.weight (the adapter replaces it)" in regraft.adapter_check(base, out).notes[0]

    def test_an_adapter_that_does_not_fit_is_not_bound(self, adapter, tmp_path, out):
        with pytest.raises(RegraftError, match="The base has no"):
            regraft.adapter_bind(tiny.save(tiny.build(num_hidden_layers=1), tmp_path / "short"), adapter, out)


class TestSettingsAndComponents:
    @pytest.mark.parametrize(
        ("fields", "named"),
        [
            ({"hidden_act": "gelu"}, "hidden_act ('gelu', not 'silu')"),
            ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "rope_parameters.rope_theta"),
            ({"use_cache": False, "eos_token_id": 5, "transformers_version": "9", "a_remark": 1}, None),
        ],
    )
    def test_the_config(self, fields, named, base, bound, out):
        tiny.edit_json(base / "config.json", **fields)
        faults = regraft.adapter_check(base, bound).faults
        assert named in faults[0] if named else faults == []
        if named:
            with pytest.raises(RegraftError, match="differs in its settings"):
                regraft.apply(base, bound, out)

    def test_pooling_and_a_dense_layer(self, base, adapter, out):
        (base / "1_Pooling").mkdir()
        (base / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
        save_file({"weight": torch.ones(3)}, base / "head.safetensors")
        regraft.adapter_bind(base, adapter, out)
        assert regraft.adapter_check(base, out).ok
        tiny.edit_json(base / "1_Pooling" / "config.json", pooling_mode="cls")
        assert "pooling_mode in 1_Pooling/config.json" in regraft.adapter_check(base, out).faults[0]
        save_file({"weight": torch.zeros(3)}, base / "head.safetensors")
        assert regraft.adapter_check(base, out).differing == ["head.safetensors:weight"]

    @pytest.mark.parametrize("edit", [{"lora_alpha": 16}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}])
    def test_an_edited_scale(self, edit, base, bound, out):
        tiny.edit_json(bound / "adapter_config.json", **edit)
        assert next(iter(edit)) in regraft.adapter_check(base, bound).faults[0]
        for run in (
            lambda: regraft.apply(base, bound, out),
            lambda: regraft.adapter_resize(bound, out, rank=2),
            lambda: regraft.AdapterRecord.load(bound),
        ):
            with pytest.raises(RegraftError, match="alpha was edited"):
                run()
        regraft.adapter_bind(base, bound, out)
        assert regraft.adapter_check(base, out).ok

    def test_other_token_rows(self, base, tmp_path, out):
        regraft.adapter_bind(base, lora(tmp_path / "rows", **QV, trainable_token_indices=[5, 6]), out)
        tiny.edit_json(out / "adapter_config.json", trainable_token_indices=[6, 5])
        assert "trainable_token_indices is [6, 5], and was [5, 6]" in regraft.adapter_check(base, out).faults[0]

    def test_a_hub_id_takes_the_place_of_a_local_path(self, hub, base, tuned, tmp_path, out):
        shutil.copytree(base, hub.remote)
        adapter = tiny.save(tiny.with_lora(tiny.load(base), **QV), tmp_path / "trained")
        assert str(base) in (adapter / "README.md").read_text()
        regraft.adapter_bind("org/name", adapter, out)
        assert "\nbase_model: org/name\n" in (out / "README.md").read_text()
        assert [file.name for file in out.iterdir() if str(base).encode() in file.read_bytes()] == []
        shutil.copytree(base, hub.remote / "small")
        regraft.extract("org/name:small", tuned, out, overwrite=True)
        assert tiny.read_json(out / "adapter_config.json")["base_model_name_or_path"] == "org/name:small"

    def test_weights_beside_an_adapter_travel(self, base, adapter, tmp_path, out):
        head, dense = {"summary.weight": tiny.noise(1, 32)}, {"linear.weight": tiny.noise(8, 32)}
        save_file(head, adapter / "value_head.safetensors")
        (adapter / "2_Dense").mkdir()
        save_file(dense, adapter / "2_Dense" / "model.safetensors")
        (adapter / "2_Dense" / "config.json").write_text('{"in_features": 32}')
        shutil.copytree(base, adapter / "merged")
        regraft.adapter_bind(base, adapter, tmp_path / "bound")
        regraft.adapter_resize(tmp_path / "bound", tmp_path / "resized", rank=2)
        regraft.adapter_combine([adapter, tmp_path / "resized"], tmp_path / "combined", weights=[0.5, 0.5])
        regraft.apply(base, tmp_path / "combined", out)
        torch.testing.assert_close(load_file(out / "value_head.safetensors"), head)
        torch.testing.assert_close(load_file(out / "2_Dense" / "model.safetensors"), dense)
        assert {path.name for path in out.glob("*/*")} == {"config.json", "model.safetensors"}
        assert not (out / "merged").exists()
        assert "value_head" in regraft.adapter_check(base, adapter, runtime="vllm").faults[0]


class TestCheck:
    def test_an_unbound_adapter_passes_with_a_warning(self, base, adapter):
        result = regraft.adapter_check(base, adapter)
        assert (result.ok, result.bound) == (True, False)
        assert "not bound" in result.warnings[0]

    @pytest.mark.parametrize(
        ("damage", "fault"),
        [
            (lambda own: own.pop(f"{Q}.lora_B.weight"), "lacks its B factor"),
            (lambda own: {k: v for k, v in own.items() if not k.startswith(Q)}, "that the adapter lacks"),
            (lambda own: own[f"{Q}.lora_A.weight"].fill_(torch.nan), "NaN"),
            (lambda own: own | {"base_model.model.model.norm.weight": torch.ones(32)}, "would overwrite"),
            (lambda own: {k.removeprefix("base_model."): v for k, v in own.items()}, "does not start with"),
        ],
    )
    def test_damage_is_a_fault_even_after_binding(self, damage, fault, base, bound):
        tiny.edit_tensors(bound, damage)
        assert fault in regraft.adapter_check(base, bound).faults[0]

    def test_an_edited_config_is_looked_at_again(self, base, bound):
        tiny.edit_json(bound / "adapter_config.json", r=8)
        assert "rank 8" in regraft.adapter_check(base, bound).faults[0]

    def test_an_untrained_adapter(self, base, adapter):
        tiny.edit_tensors(adapter, lambda own: {k: v * ("lora_A" in k) + 0 for k, v in own.items()})
        assert "zero in every module" in regraft.adapter_check(base, adapter).warnings[0]

    @pytest.mark.parametrize(
        ("settings", "vllm", "llama_cpp"),
        [
            (QV, None, None),
            (QV | {"use_dora": True}, "refuses DoRA", "exits on DoRA"),
            (QV | {"bias": "all"}, "refuses bias='all'", "exits on whole tensors"),
            (QV | {"modules_to_save": ["norm"]}, "refuses whole tensors", "silently ignores them"),
            (QV | {"alpha_pattern": {"q_proj": 3}}, None, "ignores alpha_pattern"),
            (QV | {"trainable_token_indices": [5]}, "refuses whole tensors", "exits on whole tensors"),
            ({"target_modules": ["q_proj", "lm_head"]}, "silently skips the LoRA on lm_head", "does not store"),
            (QV | {"use_rslora": True}, None, "ignores rsLoRA"),
            (QV | {"modules_to_save": ["pre_classifier"]}, "pre_classifier in modules_to_save", None),
            (QV | {"r": 600}, "ranks up to 512", None),
        ],
    )
    def test_runtimes(self, settings, vllm, llama_cpp, tmp_path, out):
        base = tiny.save(tiny.build("qwen2-tied"), tmp_path / "base")
        adapter = lora(tmp_path / "adapter", "qwen2-tied", **settings)
        for runtime, expected in (("vllm", vllm), ("llama.cpp", llama_cpp)):
            faults = regraft.adapter_check(base, adapter, runtime=runtime).faults
            assert expected in faults[0] if expected else faults == []
        if not settings.get("use_dora"):
            regraft.adapter_resize(adapter, out, portable=True, rank=16)
            assert all(regraft.adapter_check(base, out, runtime=runtime).ok for runtime in ("vllm", "llama.cpp"))

    @pytest.mark.parametrize(
        ("family", "projections", "expected"),
        [
            ("mixtral", ["gate_up", "down"], "refuses a LoRA on fused experts"),
            ("gpt-oss", ["gate_up", "down"], None),
            ("gpt-oss", ["down"], "on every projection of every expert"),
        ],
    )
    def test_fused_experts(self, family, projections, expected, tmp_path):
        base, targets = tiny.save(tiny.build(family), tmp_path / "base"), [f"{name}_proj" for name in projections]
        adapter = lora(tmp_path / "adapter", family, target_modules=[], target_parameters=targets)
        faults = regraft.adapter_check(base, adapter, runtime="vllm").faults
        assert expected in faults[0] if expected else faults == []
        assert "exits on fused experts" in regraft.adapter_check(base, adapter, runtime="llama.cpp").faults[0]


class TestOutsideTheWeights:
    @pytest.mark.parametrize("runtime", ["vllm", "llama.cpp"])
    def test_a_chat_template_and_a_vision_tower(self, runtime, tmp_path):
        base = tiny.save(tiny.build("llava"), tmp_path / "base")
        adapter = lora(tmp_path / "adapter", "llava", target_modules=["fc1"])
        (adapter / "chat_template.jinja").write_text("{{ messages }}")
        template, tower = regraft.adapter_check(base, adapter, runtime=runtime).faults
        assert ("chat template" in template, "vision_tower" in tower) == (True, True)


class TestCombine:
    @pytest.mark.parametrize(
        ("family", "first", "second"),
        [
            ("llama", QV | {"use_rslora": True}, {"target_modules": ["q_proj", "up_proj"], "r": 3, "lora_alpha": 5}),
            ("llama", {"target_modules": ["embed_tokens"]}, QV | {"rank_pattern": {"v_proj": 2}}),
            ("gpt2", {"target_modules": ["c_proj"]}, {"target_modules": ["c_proj", "c_attn"], "r": 2}),
            ("resnet", {"target_modules": ["convolution"]}, {"target_modules": ["convolution"], "r": 2}),
            ("qwen2-tied", QV | {"lora_bias": True}, {"target_modules": ["q_proj"]}),
            ("mixtral", EXPERTS | {"rank_pattern": {"gate_up_proj": 8}}, EXPERTS | QV | {"r": 2}),
            ("gpt-oss", EXPERTS, EXPERTS | {"r": 3}),
        ],
    )
    def test_the_sum_is_exact(self, family, first, second, tmp_path, out):
        adapters = [lora(tmp_path / "a", family, **first), lora(tmp_path / "b", family, seed=5, **second)]
        assert regraft.adapter_combine(adapters, out, weights=[0.7, -2]).worst_error < 1e-6
        a, b = (changes(family, adapter) for adapter in adapters)
        torch.testing.assert_close(
            changes(family, out), {name: 0.7 * a[name] - 2 * b[name] for name in a}, check_dtype=False
        )
        assert regraft.adapter_check(tiny.save(tiny.build(family), tmp_path / "base"), out).faults == []

    def test_a_lower_rank_is_the_best_one_and_its_error_is_reported(self, adapter, tmp_path, out):
        other = lora(tmp_path / "other", seed=5, **QV)
        result = regraft.adapter_combine([adapter, other], out, rank=3)
        a, b, found = (changes("llama", folder) for folder in (adapter, other, out))
        for module in result.modules:
            exact = a[f"{module.name}.weight"] + b[f"{module.name}.weight"]
            best = torch.linalg.svdvals(exact)[3:].norm() / exact.norm()
            error = (exact - found[f"{module.name}.weight"]).norm() / exact.norm()
            assert (module.error, float(error)) == pytest.approx((float(best), float(best)), rel=1e-3)

    def test_whole_tensors_need_weights_that_sum_to_one(self, tmp_path, out):
        adapters = [lora(tmp_path / str(seed), seed=seed, **QV, modules_to_save=["lm_head"]) for seed in (1, 2)]
        with pytest.raises(RegraftError, match=r"lm_head\.weight is stored whole"):
            regraft.adapter_combine(adapters, out)
        regraft.adapter_combine(adapters, out, weights="1.5,-0.5")
        a, b = (changes("llama", adapter) for adapter in adapters)
        torch.testing.assert_close(changes("llama", out), {name: 1.5 * a[name] - 0.5 * b[name] for name in a})

    def test_bindings_must_agree_and_are_kept(self, base, tuned, adapter, bound, tmp_path, out):
        regraft.adapter_bind(tuned, adapter, tmp_path / "other")
        with pytest.raises(RegraftError, match="bound to bases that differ"):
            regraft.adapter_combine([bound, tmp_path / "other"], out)
        regraft.adapter_combine([adapter, bound], out)
        assert (regraft.adapter_check(base, out).ok, regraft.adapter_check(tuned, out).ok) == (True, False)

    @pytest.mark.parametrize("weights", ["1", "1;2", "0,5,0,5", "1,nan"])
    def test_bad_weights(self, weights, adapter, out):
        with pytest.raises(RegraftError, match="--weights must be 2 numbers"):
            regraft.adapter_combine([adapter, adapter], out, weights=weights)

    def test_a_dora_is_refused_with_the_way_round(self, adapter, tmp_path, out):
        with pytest.raises(RegraftError, match=r"regraft extract BASE BASE\+"):
            regraft.adapter_combine([adapter, lora(tmp_path / "dora", **QV, use_dora=True)], out)


class TestResize:
    def test_by_energy(self, adapter, out):
        result = regraft.adapter_resize(adapter, out, energy=0.6)
        before, after = changes("llama", adapter), changes("llama", out)
        for module in result.modules:
            energies = torch.linalg.svdvals(before[f"{module.name}.weight"]).square()
            assert energies[: module.rank - 1].sum() < 0.6 * energies.sum() <= energies[: module.rank].sum()
            assert float(after[f"{module.name}.weight"].square().sum()) == pytest.approx(
                float(energies[: module.rank].sum()), rel=1e-3
            )

    def test_whole_tensors_and_token_rows_are_kept(self, base, tmp_path, out):
        settings = {"modules_to_save": ["norm"], "trainable_token_indices": [7, 3], "bias": "lora_only"}
        wrapped = tiny.with_lora(tiny.build("qwen2-tied"), **QV, **settings)
        regraft.adapter_resize(tiny.save(wrapped, tmp_path / "adapter"), out, rank=99)
        tiny.assert_same_outputs(tiny.in_peft(tiny.build("qwen2-tied"), out), wrapped)

    @pytest.mark.parametrize("by", ["resize", "extract"])
    def test_the_portable_form(self, by, base, tmp_path, out):
        settings = {"target_modules": ["q_proj", "v_proj", "embed_tokens"], "rank_pattern": {"v_proj": 2}}
        adapter = lora(tmp_path / "adapter", **settings, use_rslora=True, modules_to_save=["norm"])
        if by == "resize":
            result = regraft.adapter_resize(adapter, out, portable=True)
        else:
            result = regraft.extract(base, f"{base}+{adapter}", out, portable=True)
        assert {name.removesuffix(".weight") for name in result.left_out} == {"model.embed_tokens", "model.norm"}
        config = tiny.read_json(out / "adapter_config.json")
        assert (config["r"], config["lora_alpha"], config["rank_pattern"], config["alpha_pattern"]) == (4, 4, {}, {})
        expected = {name: change * ("_proj" in name) for name, change in changes("llama", adapter).items()}
        torch.testing.assert_close(changes("llama", out), expected)

    @pytest.mark.parametrize("options", [{}, {"rank": 2, "energy": 0.5}, {"energy": 95}, {"rank": 0}])
    def test_bad_options(self, options, adapter, out):
        with pytest.raises(RegraftError, match=r"--rank|--energy"):
            regraft.adapter_resize(adapter, out, **options)
