"""One contract for every kind of model: what `extract` writes, stock PEFT loads and `apply` merges."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

import regraft
from support import tiny

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


def round_trip(family, tuned_model, tmp_path, **options):
    base, tuned = tiny.save(tiny.build(family), tmp_path / "base"), tiny.save(tuned_model, tmp_path / "tuned")
    assert (tiny.outputs(tuned_model, family) - tiny.outputs(tiny.load(base), family)).abs().max() > 1e-3

    result = regraft.extract(base, tuned, tmp_path / "adapter", **options)
    assert result.task_type == tiny.FAMILIES[family].task
    assert not result.warnings
    tiny.assert_same_outputs(tiny.in_peft(tiny.load(base), tmp_path / "adapter"), tuned_model, family)

    regraft.apply(base, tmp_path / "adapter", tmp_path / "merged")
    tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), tuned_model, family)
    torch.testing.assert_close(tiny.tensors_in(tmp_path / "merged"), tiny.tensors_in(tuned), atol=1e-5, rtol=0)
    assert regraft.verify(tmp_path / "adapter", [base, tuned]).ok
    assert regraft.verify(tmp_path / "merged", [base, tmp_path / "adapter"]).ok
    return result


@every_family
def test_a_merged_lora_comes_back_at_its_rank(family, tmp_path):
    model = tiny.build(family)
    layers = [
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D | torch.nn.Conv2d)
        and any(map(str.isdecimal, name.split(".")))
        and min(len(module.weight), module.weight[0].numel()) >= 8
    ]
    result = round_trip(family, tiny.plant(model, *layers, "experts.down_proj", rank=2, size=0.04), tmp_path)
    assert result.verdict.startswith("a merged LoRA of rank 2")
    assert {module.rank for module in result.modules} == {2}
    assert result.worst_error < 1e-5


@every_family
def test_a_change_to_every_tensor_arrives(family, tmp_path):
    result = round_trip(family, tiny.disturb(tiny.build(family)), tmp_path, rank=256)
    assert result.verdict == "a full fine-tune"


@every_family
def test_apply_equals_pefts_unmerged_forward_pass(family, tmp_path):
    model = tiny.build(family)
    targets = {"resnet": ["convolution"], "mamba": ["in_proj", "x_proj"], "siglip-vision": ["fc1", "attention"]}
    targets["wav2vec2"] = ["q_proj", "projection"]
    wrapped = tiny.with_lora(model, target_modules=targets.get(family, "all-linear"))
    regraft.apply(tiny.save(model, tmp_path / "base"), tiny.save(wrapped, tmp_path / "adapter"), tmp_path / "merged")
    assert (tiny.outputs(wrapped, family) - tiny.outputs(model, family)).abs().max() > 1e-3
    tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), wrapped, family)
