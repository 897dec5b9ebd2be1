"""`inspect` and `diff`."""

import pytest
import torch

import regraft
from support import tiny


class TestInspect:
    @pytest.mark.parametrize("family", ["llama", "qwen2-tied", "gpt2", "t5", "bert", "bert-classifier"])
    def test_a_model(self, family, tmp_path):
        model = tiny.build(family).bfloat16()
        result = regraft.inspect(tiny.save(model, tmp_path, max_shard_size="20KB"))
        assert (result.kind, result.architecture) == ("model", type(model).__name__)
        assert result.dtypes == {"bfloat16": model.num_parameters()}
        assert result.size == 2 * result.parameters
        assert {tensor.name: tensor.shape for tensor in result.tensors} == {
            name: tensor.shape for name, tensor in tiny.tensors_in(tmp_path).items()
        }
        index = tiny.read_json(tmp_path / "model.safetensors.index.json")["weight_map"]
        assert {tensor.name: tensor.file for tensor in result.tensors} == index
        tied = [name for name in model.all_tied_weights_keys.values() if name.endswith("weight")]
        assert result.tied_embedding == next(iter(tied), None)

    def test_an_adapter(self, tmp_path):
        settings = {"target_modules": ["q_proj"], "target_parameters": ["down_proj"], "rank_pattern": {"q_proj": 2}}
        wrapped = tiny.with_lora(tiny.build("mixtral"), **settings, modules_to_save=["lm_head"], use_rslora=True)
        adapter = regraft.inspect(tiny.save(wrapped, tmp_path)).adapter
        assert (adapter.modules, adapter.ranks, adapter.targets) == (4, [2, 4], ["experts", "q_proj"])
        assert adapter.whole_tensors == ["lm_head.weight"]
        assert adapter.settings["use_rslora"]

    def test_a_damaged_adapter_is_shown_with_its_fault(self, adapter):
        tiny.edit_tensors(adapter, lambda own: own.popitem())
        assert "lacks its" in regraft.inspect(adapter).warnings[0]


class TestDiff:
    @pytest.mark.parametrize(
        ("make", "verdict"),
        [
            (lambda: tiny.build(), "the same weights"),
            (lambda: tiny.build().half(), "only a cast to float16 (rounding only)"),
            (lambda: tiny.plant(tiny.build(), "q_proj", "v_proj", rank=3), "a merged LoRA of rank 3 on q_proj, v_proj"),
            (
                lambda: tiny.disturb(tiny.plant(tiny.build(), "up_proj").bfloat16(), "model.norm"),
                "a merged LoRA of rank 2 on up_proj, with 1 other changed tensor",
            ),
            (lambda: tiny.disturb(tiny.build()), "a full fine-tune"),
            (lambda: tiny.disturb(tiny.build(), "layers.1."), "a partial fine-tune (7 of 14 layer matrices changed)"),
            (lambda: tiny.build(seed=1), "unrelated weights of the same shapes"),
            (lambda: tiny.build("t5"), "different architectures"),
        ],
    )
    def test_the_verdict(self, make, verdict, base, tmp_path):
        assert regraft.diff(base, tiny.save(make(), tmp_path / "other")).verdict == verdict

    def test_sizes_and_singular_values_are_right(self, base, tuned):
        old, new = tiny.tensors_in(base), tiny.tensors_in(tuned)
        result = regraft.diff(base, tuned)
        assert result.counts == {"equal": 17, "changed": 4}
        for tensor in result.tensors:
            change = new[tensor.name] - old[tensor.name]
            assert tensor.relative == pytest.approx(float(change.norm() / old[tensor.name].norm()), rel=1e-5)
            if tensor.status == "changed":
                assert tensor.rank == tensor.rank_above_noise == 2
                assert tensor.singular_values[:2] == pytest.approx(torch.linalg.svdvals(change)[:2].tolist(), rel=1e-5)

    def test_added_removed_and_reshaped(self, base, tmp_path):
        other = tiny.save(tiny.build(class_name="LlamaForSequenceClassification", vocab_size=66), tmp_path / "other")
        statuses = {tensor.name: tensor.status for tensor in regraft.diff(base, other).tensors}
        names = ("score.weight", "lm_head.weight", "model.embed_tokens.weight")
        assert [statuses[name] for name in names] == ["added", "removed", "reshaped"]

    def test_integers_empty_tensors_and_scalars(self, base, tuned):
        for folder, number in ((base, 2**40), (tuned, 2**40 + 1)):
            odd = {"steps": torch.tensor([number]), "none": torch.empty(0, 3), "gain": torch.tensor(number % 7 / 8)}
            tiny.edit_tensors(folder, lambda own, odd=odd: own | odd)
        statuses = {tensor.name: tensor.status for tensor in regraft.diff(base, tuned).tensors}
        assert [statuses[name] for name in ("steps", "none", "gain")] == ["changed", "equal", "changed"]

    def test_another_spelling_of_a_config_is_no_difference(self, base, tuned):
        config = base / "config.json"
        tiny.edit_json(config, rope_parameters=None, rope_theta=10000.0, transformers_version="4.40.0")
        config.write_text(config.read_text().replace('"rope_parameters": null, ', ""))
        assert not regraft.diff(base, tuned).sides.changed

    def test_a_template_is_the_same_wherever_it_is_kept(self, base, tuned):
        tiny.save(tiny.tokenizer(chat_template="{{ messages }}"), base)
        tiny.edit_json(tiny.save(tiny.tokenizer(), tuned) / "tokenizer_config.json", chat_template="{{ messages }}")
        assert not regraft.diff(base, tuned).sides.changed
