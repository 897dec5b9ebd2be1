"""BASE+ADAPTER is one model in every command, and an output keeps its update."""

import pytest
import torch

import regraft
from support import tiny
from support.merges import said

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def narrow(tmp_path):
    return tiny.save(tiny.build().bfloat16(), tmp_path / "narrow")


@pytest.fixture
def small(adapter):
    """Most of its change is below bf16's spacing."""
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=0.004)
    return adapter


def error_in_update(saved, base, adapter, scale=1e-3):
    factors = tiny.tensors_in(adapter)
    a, b = (factors[f"base_model.model.{Q}.lora_{side}.weight"].double() for side in "AB")
    update = tiny.tensors_in(saved)[f"{Q}.weight"].double() - tiny.tensors_in(base)[f"{Q}.weight"].double()
    return float((update - scale * b @ a).norm() / (scale * b @ a).norm())


WRITERS = {
    "apply": lambda base, lora, out, **options: regraft.apply(base, lora, out, **options),
    "copy": lambda base, lora, out, **options: regraft.merge([f"{base}+{lora}"], out, method="linear", **options),
    "task vector": lambda base, lora, out, **options: regraft.merge(
        [f"{base}+{lora}"], out, base=base, method="ties", **options
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_small_update_is_kept(writer, narrow, small, out):
    for dtype in (None, "fp32"):
        result = WRITERS[writer](narrow, small, out, dtype=dtype, overwrite=True)
        assert error_in_update(out, narrow, small) < 1e-3
        assert (result.warnings, said(result.notes, "so the output is float32")) == ([], dtype is None)
        assert tiny.read_json(out / "config.json")["dtype"] == "float32"
    assert WRITERS[writer](narrow, small, out, dry_run=True, overwrite=True).dtype == "float32"

    result = WRITERS[writer](narrow, small, out, dtype="bf16", overwrite=True)
    assert result.lost_to_rounding == pytest.approx(error_in_update(out, narrow, small), rel=0.1)
    assert said(result.warnings, "--dtype float32")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_large_update_keeps_the_bases_dtypes(writer, narrow, adapter, out):
    tiny.edit_tensors(narrow, lambda own: own | {"model.norm.weight": tiny.noise(32)})
    WRITERS[writer](narrow, adapter, out)
    saved = tiny.tensors_in(out)
    assert saved.pop("model.norm.weight").dtype == torch.float32
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    assert tiny.read_json(out / "config.json")["dtype"] == "bfloat16"


def test_a_recipes_dtype_does_not_round_an_adapter(narrow, small, out):
    models = [{"model": f"{narrow}+{small}", "parameters": {"weight": 1}}]
    regraft.merge({"merge_method": "linear", "models": models, "dtype": "bfloat16", "out_dtype": "float32"}, out)
    assert error_in_update(out, narrow, small) < 1e-3


def test_a_small_step_towards_a_full_fine_tune_is_kept(narrow, tmp_path, out):
    tuned = tiny.save(tiny.disturb(tiny.build(), size=1e-3).bfloat16(), tmp_path / "tuned")
    regraft.merge([tuned], out, base=narrow, method="task_arithmetic", weights=[0.01])
    old, new = (tiny.tensors_in(folder) for folder in (narrow, tuned))
    expected = {name: old[name].float().lerp(new[name].float(), 0.01) for name in old}
    torch.testing.assert_close(tiny.tensors_in(out), expected, atol=1e-7, rtol=1e-6)


def test_diff_and_extract_see_the_update_itself(narrow, small, out):
    assert regraft.diff(narrow, f"{narrow}+{small}").verdict.startswith("a merged LoRA of rank 4")
    assert regraft.extract(narrow, f"{narrow}+{small}", out).error < 1e-3


@pytest.mark.parametrize("bound_to_written", [True, False])
def test_an_adapter_for_a_stack_fits_it_written_or_not(bound_to_written, narrow, adapter, tmp_path, out):
    forms = [f"{narrow}+{adapter}", tmp_path / "written"]
    regraft.apply(narrow, adapter, forms[1])
    regraft.adapter_bind(forms[bound_to_written], adapter, tmp_path / "second")
    for number, form in enumerate(forms):
        assert regraft.apply(form, tmp_path / "second", out / str(number)).warnings == []
    if bound_to_written:
        tiny.assert_same_bits(out / "0", out / "1")
