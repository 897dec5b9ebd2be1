"""`apply --base-as`, against bitsandbytes itself."""

import shutil

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

import regraft
from regraft import AdapterRecord, RegraftError
from support import tiny

bnb = pytest.importorskip("bitsandbytes")

# Wide enough for several blocks of scales, and with a last block that is short.
WIDE = {"llama": {"hidden_size": 128, "intermediate_size": 320, "head_dim": 16}, "gpt2": {"hidden_size": 64}}
TARGETS = {"llama": ["q_proj", "down_proj"], "gpt2": ["c_attn"]}


def quantized(folder, base_as, model_class=tf.AutoModelForCausalLM, **settings):
    kind, _, double = base_as.partition("-")
    if kind == "int8":
        settings |= {"load_in_8bit": True}
    else:
        settings |= {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": bool(double)}
    config = tf.BitsAndBytesConfig(**settings)
    return model_class.from_pretrained(folder, quantization_config=config, device_map="cpu", dtype=torch.float32)


def trained(model, family="llama"):
    torch.manual_seed(0)
    return tiny.disturb(get_peft_model(model, LoraConfig(target_modules=TARGETS[family])), "lora_B", size=0.05).eval()


def decoded(model):
    """Each quantized weight as [out, in], by bitsandbytes' own functions."""
    return {
        name.replace(".base_layer", ""): bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
        if hasattr(weight, "quant_state")
        else bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        for name, weight in model.named_parameters()
        if isinstance(weight, bnb.nn.Params4bit | bnb.nn.Int8Params)
    }


@pytest.mark.parametrize(
    ("family", "base_as"),
    [("llama", kind) for kind in ("nf4", "nf4-double", "fp4", "fp4-double", "int8")] + [("gpt2", "nf4-double")],
)
def test_the_weights_are_those_of_bitsandbytes(family, base_as, tmp_path, out, block_elements):
    block_elements(20_000)
    model = tiny.build(family, **WIDE[family])
    base, expected = (
        tiny.save(model, tmp_path / "base"),
        {name: own.clone() for name, own in model.state_dict().items()},
    )
    for name, weight in decoded(quantized(base, base_as)).items():
        expected[name] = weight.T if family == "gpt2" else weight
    adapter = tiny.save(tiny.with_lora(model, target_modules=TARGETS[family]), tmp_path / "adapter")
    assert regraft.apply(base, adapter, out, base_as=base_as, scale=0).rounded > 0
    for name, weight in tiny.load(out).state_dict().items():
        # A value on the border between two levels may go to either. So may a block's scale: on a CPU, bitsandbytes
        # finds its level through a table, which misses the nearest for about 1 in 700.
        differing = (~torch.isclose(weight, expected[name], rtol=1e-5, atol=1e-8)).float().mean()
        assert differing < (1e-2 if "double" in base_as else 2e-3), name


@pytest.mark.parametrize("family", ["t5", "falcon", "bert-classifier", "llava", "qwen2-moe"])
def test_the_layers_are_those_that_transformers_quantizes(family, tmp_path, out):
    model = tiny.build(family)
    base = tiny.save(model, tmp_path / "base")
    expected = decoded(quantized(base, "nf4", model_class=type(model))).keys()
    target = next(name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    adapter = tiny.save(tiny.with_lora(model, target_modules=[target]), tmp_path / "adapter")
    regraft.apply(base, adapter, out, base_as="nf4", scale=0)
    old, new = model.state_dict(), tiny.load(out).state_dict()
    assert {name for name in old if not old[name].equal(new[name])} == expected


@pytest.mark.parametrize(
    ("card", "name", "base_as"),
    [
        ("- load_in_8bit: False\n- load_in_4bit: True\n- bnb_4bit_quant_type: nf4\n", None, "nf4"),
        ("- load_in_8bit: True\n- load_in_4bit: False\n- bnb_4bit_quant_type: fp4\n", None, "int8"),
        ("", "org/name-bnb-4bit", "nf4-double"),
    ],
)
def test_signs_of_a_qlora_in_pefts_own_files(card, name, base_as, base, adapter, out):
    (adapter / "README.md").write_text(card)
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=name)
    regraft.apply(base, adapter, out / "told", base_as=base_as)
    result = regraft.apply(base, adapter, out / "found")
    assert (result.warnings, result.rounded) == ([], 10)
    tiny.assert_same_bits(out / "told", out / "found")
    assert regraft.apply(base, adapter, out / "stored", base_as="stored").rounded == 0


def test_the_rounding_does_not_depend_on_the_outputs_dtype(adapter, tmp_path, out):
    base = tiny.save(tiny.build().bfloat16(), tmp_path / "base")
    regraft.apply(base, adapter, out, base_as="nf4", scale=0, dtype="fp32")
    assert all(tensor.equal(tensor.bfloat16().float()) for tensor in tiny.tensors_in(out).values())


def test_as_trained(tmp_path, out):
    base = tiny.save(tiny.build(**WIDE["llama"]), tmp_path / "base")
    model = trained(quantized(base, "nf4-double", llm_int8_skip_modules=["lm_head", "o_proj"]))
    AdapterRecord.capture(model).save(tmp_path / "record")
    regraft.adapter_bind(base, tmp_path / "record", tmp_path / "adapter")
    regraft.apply(base, tmp_path / "adapter", tmp_path / "plain", base_as="stored")
    result = regraft.apply(base, tmp_path / "adapter", out)
    assert (result.warnings, len(result.merged), result.rounded) == ([], 4, 8)
    near, far = ((tiny.outputs(tiny.load(own)) - tiny.outputs(model)).norm() for own in (out, tmp_path / "plain"))
    assert near < far / 10
    assert regraft.merge([f"{base}+{tmp_path / 'adapter'}"], tmp_path / "merged", method="linear").warnings == []
    tiny.assert_same_bits(tmp_path / "merged", out)
    assert regraft.diff(f"{base}+{tmp_path / 'adapter'}", out).verdict == "the same weights"


@pytest.mark.parametrize(
    ("family", "base_as", "is_recorded"),
    [("llama", kind, False) for kind in ("nf4", "nf4-double", "fp4-double", "int8")]
    + [("llama", "nf4-double", True), ("gpt2", "nf4-double", False)],
)
def test_an_adapter_of_a_saved_quantized_copy(family, base_as, is_recorded, tmp_path, out, block_elements):
    block_elements(20_000)
    model = tiny.build(family, **WIDE[family])
    base, adapter = tiny.save(model, tmp_path / "base"), tmp_path / "adapter"
    copy = tiny.save(quantized(base, base_as), tmp_path / "copy")
    live = trained(tf.AutoModelForCausalLM.from_pretrained(copy, device_map="cpu", dtype=torch.float32), family)
    if is_recorded:
        AdapterRecord.capture(live).save(adapter)
    else:
        regraft.adapter_bind(copy, tiny.save(live, tmp_path / "unbound"), adapter)
    regraft.apply(copy, adapter, tmp_path / "on-copy")
    shutil.rmtree(copy)
    regraft.apply(base, adapter, tmp_path / "plain", base_as="stored")
    assert regraft.apply(base, adapter, out).warnings == []
    expected = tiny.outputs(tiny.load(tmp_path / "on-copy"))
    near, far = ((tiny.outputs(tiny.load(own)) - expected).norm() for own in (out, tmp_path / "plain"))
    assert near < far / 10

    # Its embedding and norms are the base's, so only the codes can tell it apart.
    sibling = tiny.save(tiny.plant(model, TARGETS[family][0], size=1e-3), tmp_path / "sibling")
    with pytest.raises(RegraftError, match="bound to another base"):
        regraft.apply(sibling, adapter, tmp_path / "refused")


def test_qloras_are_merged_as_changes_to_their_rounded_base(base, adapter, tmp_path, out):
    (adapter / "README.md").write_text("- load_in_4bit: True\n- bnb_4bit_quant_type: nf4\n")
    twin = shutil.copytree(adapter, tmp_path / "twin")
    regraft.merge([f"{base}+{adapter}", f"{base}+{twin}"], out, base=base, method="task_arithmetic", weights=[1, 1])
    regraft.apply(base, adapter, tmp_path / "doubled", scale=2)
    torch.testing.assert_close(tiny.tensors_in(out), tiny.tensors_in(tmp_path / "doubled"))
    assert regraft.apply(f"{base}+{adapter}", twin, tmp_path / "stacked").rounded == 0
    torch.testing.assert_close(tiny.tensors_in(tmp_path / "stacked"), tiny.tensors_in(out))


def test_trained_needs_a_record(base, adapter, out):
    with pytest.raises(RegraftError, match="Name the rounding instead"):
        regraft.apply(base, adapter, out, base_as="trained")
    with pytest.raises(RegraftError, match="--base-as must be"):
        regraft.apply(base, adapter, out, base_as="nf8")
    assert "--base-as" in regraft.apply(base, adapter, out).notes[-1]
