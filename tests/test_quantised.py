"""Quantised inputs decode to what bitsandbytes and transformers make of them."""

import json

import pytest
import tiny
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import regraft
from regraft import RegraftError

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
NORM = {"norm.weight": torch.ones(4, dtype=torch.bfloat16)}


@pytest.fixture
def decode(tmp_path, out):
    def run(tensors, settings=None, **options):
        folder = tmp_path / "coded"
        folder.mkdir(exist_ok=True)
        save_file({name: own.contiguous() for name, own in (NORM | tensors).items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings or {"quant_method": "fp8"}}))
        regraft.merge([folder], out, method="passthrough", overwrite=True, **options)
        assert tiny.read_json(out / "config.json") == {}
        return {name: own for name, own in tiny.tensors_in(out).items() if name not in NORM}

    return run


def codes(*shape, dtype=torch.float8_e4m3fn):
    return (30 * tiny.noise(*shape)).to(dtype)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_every_fp8_code(decode, kind):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{kind}"))
    every = every[every.float().isfinite()][None]
    found = decode({"a.weight": every, "a.weight_scale": torch.tensor(1.0)}, dtype="fp32")
    assert torch.equal(found["a.weight"], every.float())


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((256, 384), tiny.noise(2, 3).abs()),
        ((256, 384), tiny.noise(256, 1).abs().bfloat16()),
        ((256, 384), torch.tensor(0.37)),
        ((3, 256, 128), tiny.noise(3, 2, 1).abs()),
        ((1280, 1024), random_bytes(1280, 32, low=120, high=130)),
    ],
    ids=["blocks", "channels", "tensor", "experts", "mx"],
)
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_fp8_as_transformers_decodes_it(decode, shape, scales, dtype):
    found = decode(
        {"a.weight": codes(*shape), "a.weight_scale_inv": scales, "a.input_scale": torch.ones(1)}, dtype=dtype
    )
    expected = Fp8Dequantize(None)._dequantize_one(codes(*shape), scales, getattr(torch, dtype or "bfloat16"))
    assert found.keys() == {"a.weight"}
    assert torch.equal(found["a.weight"], expected)


def test_fp8_with_a_short_last_block(decode):
    scales, settings = tiny.noise(2, 3).abs(), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    found = decode({"a.weight": codes(192, 300), "a.weight_scale_inv": scales}, settings)
    expected = codes(192, 300).float() * scales.kron(torch.ones(128, 128))[:192, :300]
    assert torch.equal(found["a.weight"], expected.bfloat16())


def test_fp4_experts_in_an_fp8_model(decode):
    packed, scales = random_bytes(8, 32).view(torch.int8), random_bytes(8, 2, low=120, high=130)
    found = decode({"a.weight": packed, "a.scale": scales})
    assert torch.equal(found["a.weight"], Fp8Dequantize(None)._dequantize_one(packed, scales))


@pytest.mark.parametrize("shape", [(3, 10, 2), (2, 1100, 32)])
def test_mxfp4_as_transformers_decodes_it(decode, shape):
    blocks, scales = random_bytes(*shape, 16), random_bytes(*shape, low=110, high=135)
    found = decode({"e.down_proj_blocks": blocks, "e.down_proj_scales": scales}, {"quant_method": "mxfp4"})
    assert torch.equal(found["e.down_proj"], convert_moe_packed_tensors(blocks, scales))


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1030, 1024), torch.bfloat16, {"quant_type": "nf4", "compress_statistics": True}),
        ((33, 128), torch.float16, {"quant_type": "nf4", "blocksize": 128}),
        ((64, 64), torch.float32, {"quant_type": "fp4"}),
        ((256, 64), torch.bfloat16, {"quant_type": "nf4", "quant_storage": torch.bfloat16}),
    ],
)
def test_four_bits_as_bitsandbytes_decodes_them(decode, shape, dtype, options):
    bnb = pytest.importorskip("bitsandbytes").functional
    packed, state = bnb.quantize_4bit(tiny.noise(*shape).to(dtype), **options)
    tensors = {"a.weight": packed} | {f"a.weight.{key}": own for key, own in state.as_dict(packed=True).items()}
    found = decode(tensors, {"quant_method": "bitsandbytes"})
    assert found.keys() == {"a.weight"}
    assert torch.equal(found["a.weight"], bnb.dequantize_4bit(packed, state))


def test_eight_bits_as_bitsandbytes_decodes_them(decode):
    bnb = pytest.importorskip("bitsandbytes").functional
    packed, scales, _ = bnb.int8_vectorwise_quant(tiny.noise(40, 64).half())
    tensors = {"a.weight": packed, "a.SCB": scales, "a.weight_format": torch.tensor(0, dtype=torch.uint8)}
    found = decode(tensors, {"quant_method": "bitsandbytes"}, dtype="fp32")
    assert torch.equal(found["a.weight"], bnb.int8_vectorwise_dequant(packed, scales))


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"a.weight": codes(4, 4)}, None, "a.weight_scale_inv is missing"),
        ({"a.weight": codes(4, 4), "a.weight_scale": torch.ones(3)}, None, "does not scale"),
        ({"a.weight": codes(4, 4), "a.weight_scale": torch.tensor(3e38)}, None, "decodes to NaN"),
        ({"a.weight": codes(4, 4), "a.weight_scale": torch.tensor(torch.nan)}, None, "NaN"),
        (
            {"a.weight": random_bytes(4, 4).char(), "a.weight_scale": torch.ones(4, 1)},
            {"quant_method": "compressed-tensors"},
            r"\(compressed-tensors\)",
        ),
        ({}, {"quant_method": "hqq"}, r"\(hqq\)"),
    ],
)
def test_refusals(decode, tensors, settings, message):
    with pytest.raises(RegraftError, match=message):
        decode(tensors, settings)


@pytest.mark.parametrize(
    "bits", [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, {"load_in_8bit": True}], ids=["nf4", "int8"]
)
def test_a_qlora_adapter_goes_onto_the_base_that_it_was_trained_on(tmp_path, out, bits):
    pytest.importorskip("bitsandbytes")

    def quantised(seed):
        plain = tiny.save(tiny.build(seed=seed, **WIDE), tmp_path / f"plain-{seed}")
        settings = tf.BitsAndBytesConfig(**bits)
        model = tf.AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
        return tiny.save(model, tmp_path / f"coded-{seed}")

    base, adapter = quantised(0), tmp_path / "adapter"
    model = tf.AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
    trained = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    regraft.AdapterRecord.capture(trained).save(adapter)
    assert "Dequantised 14 tensors" in regraft.apply(base, adapter, out).notes[0]
    assert "quantization_config" not in tiny.read_json(out / "config.json")
    layer = trained.base_model.model.model.layers[1].mlp.down_proj
    expected = dequantize_module_weight(layer.base_layer) + layer.get_delta_weight("default")
    torch.testing.assert_close(tiny.load(out).model.layers[1].mlp.down_proj.weight, expected)
    # Its kernels round the activations too.
    torch.testing.assert_close(tiny.outputs(tiny.load(out)), tiny.outputs(trained).float(), atol=2e-2, rtol=0)
    assert regraft.verify(out, [base]).ok
    assert regraft.adapter_check(base, adapter).ok
    with pytest.raises(RegraftError, match="another base"):
        regraft.apply(quantised(1), adapter, tmp_path / "other")
