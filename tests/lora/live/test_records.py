"""`AdapterRecord`, on live PEFT models."""

import shutil

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn

import regraft
from regraft import AdapterRecord, RegraftError
from support import tiny
from support.loras import VARIANTS

QV = {"target_modules": ["q_proj", "v_proj"]}
T5 = {"target_modules": ["q", "v", "wo"], "rank_pattern": {r"EncDecAttention\.[qv]": 2, "wo": 6}, "lora_dropout": 0.1}


def lora(family="llama", seed=4, **settings):
    return tiny.with_lora(tiny.build(family), seed=seed, **QV | settings)


def frozen(model, part):
    for name, tensor in model.named_parameters():
        tensor.requires_grad &= part not in name
    return model


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_lora_comes_back(variant, tmp_path, out):
    family, settings = VARIANTS[variant]
    trained, fresh = lora(family, **settings), lora(family, seed=9, **settings)
    AdapterRecord.capture(trained).save(out)
    parameters = list(map(id, fresh.parameters()))
    AdapterRecord.load(out).restore_into(fresh)
    assert list(map(id, fresh.parameters())) == parameters
    assert tiny.outputs(fresh, family).equal(tiny.outputs(trained, family))
    tiny.assert_same_outputs(tiny.in_peft(tiny.build(family), out), trained, family)
    assert regraft.adapter_check(tiny.save(tiny.build(family), tmp_path / "base"), out).faults == []


def test_targets_each_have_their_own_schema():
    targets = {target.name: target for target in AdapterRecord.capture(lora("t5", **T5)).targets()}
    names = ("layer.0.SelfAttention.q", "layer.1.EncDecAttention.v", "layer.2.DenseReluDense.wo")
    found = [targets[f"decoder.block.1.{name}"] for name in names]
    assert [(own.rank, own.scale, own.base_shape) for own in found] == [
        (4, 2, (32, 32)),
        (2, 4, (32, 32)),
        (6, 8 / 6, (32, 48)),
    ]
    assert {(own.dropout, own.base_dtype) for own in targets.values()} == {(0.1, "float32")}


@pytest.mark.parametrize("family", ["qwen2-tied", "gpt2", "t5", "mixtral", "nomic-bert", "llava", "resnet"])
def test_a_live_model_has_its_folders_fingerprint(family, tmp_path):
    folder = tiny.save(tiny.build(family).bfloat16(), tmp_path)
    assert regraft.fingerprint(tiny.load(folder)) == regraft.fingerprint(folder)


def test_storage_precision_does_not_change_the_dtypes(out):
    record = AdapterRecord.capture(lora())
    record.save(out, dtype="bf16")
    assert {tensor.dtype for tensor in tiny.tensors_in(out).values()} == {torch.bfloat16}
    expected = {key: tensor.bfloat16().float() for key, tensor in record.tensors.items()}
    torch.testing.assert_close(AdapterRecord.load(out).tensors, expected, atol=0, rtol=0)


def test_a_record_is_a_copy():
    model = lora()
    before, record = state_of(model), AdapterRecord.capture(model)
    tiny.disturb(model, "lora_")
    record.restore_into(model)
    assert_state(model, before)


def test_awkward_names(out):
    def build():
        torch.manual_seed(0)
        layers = nn.ModuleDict({"weighted_sum": nn.Linear(4, 4), "mlp": nn.Linear(4, 4), "lora_like": nn.Linear(4, 4)})
        config = LoraConfig(target_modules=["weighted_sum", "mlp"], modules_to_save=["lora_like"])
        return get_peft_model(layers, config, adapter_name="mlp")

    trained, fresh = tiny.disturb(build(), "lora_A", "lora_B", "modules_to_save"), build()
    AdapterRecord.capture(trained).save(out)
    assert len(tiny.tensors_in(out)) == 6
    AdapterRecord.load(out).restore_into(fresh)
    assert_state(fresh, state_of(trained))


def test_one_adapter_of_several():
    model = lora()
    model.add_adapter("second", LoraConfig(target_modules=["k_proj"]))
    model.set_adapter("second")
    assert {target.name[-6:] for target in AdapterRecord.capture(model).targets()} == {"k_proj"}
    with pytest.raises(RegraftError, match=r"trainable, and no part of the adapter: .*second"):
        AdapterRecord.capture(model, adapter_name="default")


def test_a_scale_set_on_the_layer_reaches_the_config(out):
    model = lora()
    model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 3.0)
    AdapterRecord.capture(model).save(out)
    tiny.assert_same_outputs(tiny.in_peft(tiny.build(), out), model)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_extracted_adapter_is_a_record(family, tmp_path, out):
    base = tiny.save(tiny.build(family), tmp_path / "base")
    tuned = tiny.disturb(tiny.plant(tiny.build(family), "q_proj", "down_proj"), "model.norm")
    regraft.extract(base, tiny.save(tuned, tmp_path / "tuned"), out)
    model = get_peft_model(tiny.load(base), LoraConfig.from_pretrained(out))
    AdapterRecord.load(out).restore_into(model)
    tiny.assert_same_outputs(model, tuned)


class TestCaptureRefuses:
    def test_a_model_with_no_adapter(self):
        with pytest.raises(RegraftError, match="has no adapter"):
            AdapterRecord.capture(tiny.build())

    def test_a_merged_adapter(self):
        model = lora()
        model.merge_adapter()
        with pytest.raises(RegraftError, match="unmerge_adapter"):
            AdapterRecord.capture(model)

    def test_unfrozen_norms_unless_asked(self, base, out, tmp_path):
        def unfrozen(seed):
            model = lora(seed=seed)
            for name, tensor in model.named_parameters():
                tensor.requires_grad |= "norm" in name
            return model

        trained, fresh = tiny.disturb(unfrozen(4), "norm"), unfrozen(5)
        with pytest.raises(RegraftError) as refusal:
            AdapterRecord.capture(trained)
        assert all(name in str(refusal.value) for name in tiny.tensors_in(base) if "norm" in name)
        AdapterRecord.capture(trained, include=True).save(out)
        AdapterRecord.load(out).restore_into(fresh)
        assert_state(fresh, state_of(trained))
        regraft.apply(base, out, tmp_path / "merged")
        tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), trained)

    @pytest.mark.parametrize("from_folder", [True, False])
    def test_moved_statistics_unless_asked(self, from_folder, tmp_path):
        def build():
            model = tiny.load(tiny.save(tiny.build("resnet"), tmp_path)) if from_folder else tiny.build("resnet")
            return tiny.with_lora(model, target_modules=["convolution"])

        trained, fresh = build(), build()
        AdapterRecord.capture(trained)
        trained.train()(**tiny.PIXELS)
        with pytest.raises(RegraftError, match=r"buffers have moved.*embedder\.normalization\.running_mean"):
            AdapterRecord.capture(trained.eval())
        AdapterRecord.capture(trained, include=True).restore_into(fresh)
        assert_state(fresh, state_of(trained))

    def test_nothing_for_a_resized_vocabulary_which_is_kept(self, base, out, tmp_path):
        model = tiny.load(base)
        model.resize_token_embeddings(66)
        trained = tiny.with_lora(model, **QV)
        AdapterRecord.capture(trained).save(out)
        regraft.apply(base, out, tmp_path / "merged")
        tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), trained)


class TestValidation:
    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: tiny.with_lora(tiny.disturb(tiny.build(), "1.mlp.up"), **QV), r"another base.*1\.mlp\.up_proj"),
            (lambda: lora().half(), "another base"),
            (lambda: tiny.with_lora(tiny.build(num_hidden_layers=3), **QV), "for 2 layers, and the model has 3"),
            (lambda: lora(target_modules=["q_proj"]), "The model has no adapter on .*v_proj"),
            (lambda: lora(target_modules=["q_proj", "v_proj", "k_proj"]), "The record has nothing for .*k_proj"),
            (lambda: lora(r=2, lora_alpha=4), "rank differs"),
            (lambda: lora(use_rslora=True), "scale differs.*2.0 in the record, 4.0 in the model"),
            (lambda: lora(lora_dropout=0.1), "dropout differs"),
            (lambda: lora(use_dora=True), "The record lacks .*magnitude"),
            (lambda: frozen(lora(), "q_proj"), "trainable differs"),
            (lambda: lora().requires_grad_(True), "trainable, and no part of the adapter"),
        ],
    )
    def test_another_model_is_refused_and_left_alone(self, make, message):
        record, model = AdapterRecord.capture(lora(seed=7)), make()
        before = state_of(model)
        with pytest.raises(RegraftError, match=message):
            record.restore_into(model)
        assert_state(model, before)

    def test_all_problems_are_in_one_error(self):
        other = tiny.with_lora(tiny.build(seed=1), **QV, lora_alpha=1, lora_dropout=0.5)
        with pytest.raises(RegraftError) as refusal:
            AdapterRecord.capture(lora(), "v1").validate_for(other, "v2")
        assert [problem.split()[0] for problem in refusal.value.problems] == ["It", "base_id", "scale", "dropout"]

    @pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["norm"], "lora_dropout": 0.1, "use_dora": True}])
    def test_a_model_that_was_loaded_for_inference(self, settings, out):
        AdapterRecord.capture(tiny.with_lora(tiny.build(), **QV, **settings)).save(out)
        assert AdapterRecord.load(out).validate_for(tiny.in_peft(tiny.build(), out)) == []
        injected = tiny.build()
        injected.load_adapter(str(out))
        assert AdapterRecord.load(out).validate_for(injected) == []

    def test_the_same_weights_under_another_activation(self, base, out):
        other = tiny.with_lora(tiny.build(hidden_act="gelu"), **QV)
        with pytest.raises(RegraftError, match=r"hidden_act \('gelu', not 'silu'\)"):
            AdapterRecord.capture(lora()).validate_for(other)
        AdapterRecord.capture(other).save(out)
        assert "hidden_act" in regraft.adapter_check(base, out).faults[0]

    def test_labels(self):
        model = lora()
        labelled, plain = AdapterRecord.capture(model, "v1"), AdapterRecord.capture(model)
        assert labelled.validate_for(model, "v1") == labelled.validate_for(model) == []
        for run in (
            lambda: AdapterRecord.capture(model, ""),
            lambda: labelled.validate_for(model, " "),
            lambda: labelled.validate_for(model, "V1"),
            lambda: plain.validate_for(model, "v1"),
        ):
            with pytest.raises(RegraftError, match="base_id is"):
                run()

    def test_a_new_random_head_is_no_other_base(self, base, out):
        trained, fresh = (
            tiny.with_lora(tiny.disturb(model, "score", seed=seed), task_type="SEQ_CLS", seed=seed)
            for seed in (1, 2)
            for model in [tf.AutoModelForSequenceClassification.from_pretrained(base)]
        )
        AdapterRecord.capture(trained).save(out)
        AdapterRecord.load(out).restore_into(fresh)
        assert tiny.outputs(fresh).equal(tiny.outputs(trained))
        assert regraft.adapter_check(base, out).ok

    def test_a_failure_while_copying_is_rolled_back(self, monkeypatch):
        record, model = AdapterRecord.capture(lora(seed=7)), lora()
        before, copy, calls = state_of(model), torch.Tensor.copy_, iter(range(100))

        def failing(self, source, **options):
            if isinstance(self, nn.Parameter) and not self.is_meta and next(calls) == 3:
                raise MemoryError
            return copy(self, source)

        monkeypatch.setattr(torch.Tensor, "copy_", failing)
        with pytest.raises(MemoryError):
            record.restore_into(model)
        assert_state(model, before)


class TestLowerPrecision:
    def test_the_checkpoint_that_it_was_loaded_from_is_accepted_with_a_note(self, base, tuned, out, tmp_path):
        AdapterRecord.capture(tiny.with_lora(tiny.load(base, dtype=torch.bfloat16), **QV)).save(out)
        assert "loaded as bfloat16" in regraft.apply(base, out, tmp_path / "merged").notes[0]
        assert "loaded as bfloat16" in AdapterRecord.load(out).validate_for(lora())[0]
        assert not regraft.adapter_check(tuned, out).ok

    def test_a_model_that_was_changed_after_loading_has_no_origin(self, base, out):
        changed = tiny.disturb(tiny.load(base, dtype=torch.bfloat16), "up_proj")
        AdapterRecord.capture(tiny.with_lora(changed, **QV)).save(out)
        assert not regraft.adapter_check(base, out).ok

    def test_an_adapter_bound_to_the_checkpoint_goes_into_the_narrower_model(self, base):
        narrow = tiny.with_lora(tiny.load(base, dtype=torch.bfloat16), **QV)
        assert "loaded as bfloat16" in AdapterRecord.capture(lora()).restore_into(narrow)[0]

    def test_qlora(self, tmp_path, out):
        pytest.importorskip("bitsandbytes")
        wide = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
        base, other = (tiny.save(tiny.build(seed=seed, **wide), tmp_path / str(seed)) for seed in (0, 1))

        def quantized(folder):
            settings = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            model = tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")
            return get_peft_model(model, LoraConfig(**QV, init_lora_weights=False))

        record = AdapterRecord.capture(quantized(base))
        assert record.restore_into(quantized(base)) == []
        with pytest.raises(RegraftError, match="another base"):
            record.validate_for(quantized(other))
        record.save(out)
        assert "loaded as bitsandbytes nf4" in regraft.apply(base, out, tmp_path / "merged").notes[0]


def leaves(content, path=()):
    if isinstance(content, dict | list) and content:
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from leaves(value, (*path, key))
    yield path


@pytest.fixture(scope="module")
def saved_record(tmp_path_factory):
    folder, trained = tmp_path_factory.mktemp("record") / "record", lora("t5", seed=7, **T5)
    AdapterRecord.capture(trained, "v1").save(folder)
    return folder, state_of(trained), lora("t5", **T5)


@given(data=st.data())
def test_after_any_damage_the_model_is_as_it_was_or_fully_restored(data, saved_record, tmp_path_factory):
    original, trained, model = saved_record
    folder = shutil.copytree(original, tmp_path_factory.mktemp("damaged") / "record")
    if data.draw(st.booleans(), label="in the tensors"):
        key = data.draw(st.sampled_from(sorted(tiny.tensors_in(folder))))
        damage = data.draw(st.sampled_from([None, torch.t, torch.flatten, lambda t: t * torch.nan, lambda t: t[:0]]))
        tiny.edit_tensors(
            folder, lambda own: own | {key: damage(own[key][:, 1:]).contiguous()} if damage else own.pop(key)
        )
        if data.draw(st.booleans(), label="without its receipt"):
            (folder / "regraft.json").unlink()
    else:
        sidecar = parent = tiny.read_json(folder / "regraft_adapter.json")
        *path, last = data.draw(st.sampled_from([path for path in leaves(sidecar) if path]))
        for step in path:
            parent = parent[step]
        parent[last] = data.draw(st.sampled_from([None, 0, 99, -1.5, "", "float16", [], {}, True]))
        tiny.edit_json(folder / "regraft_adapter.json", **sidecar)
    before = state_of(tiny.disturb(model, "lora_"))
    try:
        AdapterRecord.load(folder).restore_into(model, "v1")
    except RegraftError:
        assert_state(model, before)
    else:
        assert_state(model, trained)
