"""Quantized inputs decode to what bitsandbytes and transformers make of them."""

import json

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import regraft
from regraft import RegraftError
from support import tiny

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
NORM = {"norm.weight": torch.ones(4, dtype=torch.bfloat16)}
COMPRESSED = {"quant_method": "compressed-tensors"}
SPARSE = {"a.compressed": torch.ones(4, 4), "a.bitmask": torch.ones(4, 1).byte(), "a.shape": torch.tensor([[4], [8]])}


@pytest.fixture
def decode(tmp_path, out):
    def run(tensors, settings=None, **options):
        folder = tmp_path / "coded"
        folder.mkdir(exist_ok=True)
        save_file(
            {name: tensor.contiguous() for name, tensor in (NORM | tensors).items()}, folder / "model.safetensors"
        )
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings or {"quant_method": "fp8"}}))
        regraft.merge([folder], out, method="passthrough", overwrite=True, **options)
        assert tiny.read_json(out / "config.json") == {}
        return {name: tensor for name, tensor in tiny.tensors_in(out).items() if name not in NORM}

    return run


def codes(*shape, dtype=torch.float8_e4m3fn):
    return (30 * tiny.noise(*shape)).to(dtype)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_every_fp8_code(decode, kind):
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{kind}"))
    every = every[every.float().isfinite()][None]
    decoded = decode({"a.weight": every, "a.weight_scale": torch.tensor(1.0)}, dtype="fp32")
    assert torch.equal(decoded["a.weight"], every.float())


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
    decoded = decode(
        {"a.weight": codes(*shape), "a.weight_scale_inv": scales, "a.input_scale": torch.ones(1)}, dtype=dtype
    )
    expected = Fp8Dequantize(None)._dequantize_one(codes(*shape), scales, getattr(torch, dtype or "bfloat16"))
    assert decoded.keys() == {"a.weight"}
    assert torch.equal(decoded["a.weight"], expected)


def test_fp8_with_a_short_last_block(decode):
    scales, settings = tiny.noise(2, 3).abs(), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    decoded = decode({"a.weight": codes(192, 300), "a.weight_scale_inv": scales}, settings)
    expected = codes(192, 300).float() * scales.kron(torch.ones(128, 128))[:192, :300]
    assert torch.equal(decoded["a.weight"], expected.bfloat16())


def test_fp4_experts_in_an_fp8_model(decode):
    packed, scales = random_bytes(8, 32).view(torch.int8), random_bytes(8, 2, low=120, high=130)
    decoded = decode({"a.weight": packed, "a.scale": scales})
    assert torch.equal(decoded["a.weight"], Fp8Dequantize(None)._dequantize_one(packed, scales))


@pytest.mark.parametrize("shape", [(3, 10, 2), (2, 1100, 32)])
def test_mxfp4_as_transformers_decodes_it(decode, shape):
    blocks, scales = random_bytes(*shape, 16), random_bytes(*shape, low=110, high=135)
    decoded = decode({"e.down_proj_blocks": blocks, "e.down_proj_scales": scales}, {"quant_method": "mxfp4"})
    assert torch.equal(decoded["e.down_proj"], convert_moe_packed_tensors(blocks, scales))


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
    tensors = {"a.weight": packed} | {f"a.weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
    decoded = decode(tensors, {"quant_method": "bitsandbytes"})
    assert decoded.keys() == {"a.weight"}
    assert torch.equal(decoded["a.weight"], bnb.dequantize_4bit(packed, state))


def test_eight_bits_as_bitsandbytes_decodes_them(decode):
    bnb = pytest.importorskip("bitsandbytes").functional
    packed, scales, _ = bnb.int8_vectorwise_quant(tiny.noise(40, 64).half())
    tensors = {"a.weight": packed, "a.SCB": scales, "a.weight_format": torch.tensor(0, dtype=torch.uint8)}
    decoded = decode(tensors, {"quant_method": "bitsandbytes"}, dtype="fp32")
    assert torch.equal(decoded["a.weight"], bnb.int8_vectorwise_dequant(packed, scales))


@pytest.mark.parametrize("scale", ["qscale_weight", "scale_weight", "scale"])
def test_other_names_for_fp8_scales(decode, scale):
    decoded = decode({"a.weight": codes(4, 4), f"a.{scale}": torch.tensor(0.5), "a.qscale_act": torch.ones(())})
    assert decoded.keys() == {"a.weight"}
    assert torch.equal(decoded["a.weight"], codes(4, 4).bfloat16() / 2)


def test_only_the_scales_of_decoded_modules_go(decode, out):
    learned = {
        "l.altup.correct_output_scale": torch.ones(8),
        "l.plain.input_scale": torch.ones(1),
        "l.attn.q_scale": torch.ones(8),
        "l.attn.k_proj.learned_output_scale": torch.ones(1),
    }
    runtime = {name: torch.ones(1) for name in ("l.attn.k_proj.input_scale", "l.attn.k_scale", "l.attn.attn.v_scale")}
    weight = {"l.attn.k_proj.weight": codes(4, 4), "l.attn.k_proj.weight_scale": torch.ones(1)}
    assert decode(learned | runtime | weight).keys() == {*learned, "l.attn.k_proj.weight"}
    assert set(tiny.read_json(out / "regraft.json")["inputs"][0]["decoded"]) == {*runtime, *weight}


def test_components_survive_decoding(decode, tmp_path, out):
    (tmp_path / "coded").mkdir()
    save_file({"v_head.weight": tiny.noise(1, 40)}, tmp_path / "coded/value_head.safetensors")
    decoded = decode({"a.weight": codes(4, 4), "a.weight_scale": torch.ones(1)})
    assert decoded["a.weight"].dtype == torch.bfloat16
    assert torch.equal(load_file(out / "value_head.safetensors")["v_head.weight"], tiny.noise(1, 40))


def packed_words(integers, bits):
    """Each row as one long number, with its first integer lowest, cut into 32-bit words."""
    numbers = [sum(code << bits * place for place, code in enumerate(row)) for row in integers.tolist()]
    data = b"".join(number.to_bytes(integers.shape[1] * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(integers), -1)


@pytest.mark.parametrize(("bits", "stored_less"), [(2, 1), (3, 1), (4, 1), (4, 0), (8, 1)])
def test_gptq(decode, bits, stored_less):
    integers, zeros = random_bytes(32, 64, high=1 << bits).int(), random_bytes(4, 32, high=1 << bits).int()
    scales, groups = tiny.noise(4, 32).half(), random_bytes(64, high=4).int()
    tensors = {"a.qweight": packed_words(integers, bits).T, "a.scales": scales, "a.g_idx": groups}
    tensors["a.qzeros"] = packed_words((zeros - stored_less) % (1 << bits), bits)
    settings = {"quant_method": "gptq", "sym": False, "checkpoint_format": "gptq" if stored_less else "gptq_v2"}
    decoded = decode(tensors, settings, dtype="fp32")
    assert decoded.keys() == {"a.weight"}
    assert torch.equal(decoded["a.weight"], (integers - zeros[groups].T) * scales[groups].T.float())


def test_awq(decode):
    integers, zeros, scales = random_bytes(64, 16, high=16).int(), random_bytes(2, 16, high=16).int(), tiny.noise(2, 16)
    order = [first + place for first in (0, 8) for place in (0, 2, 4, 6, 1, 3, 5, 7)]
    tensors = {"a.qweight": packed_words(integers[:, order], 4), "a.qzeros": packed_words(zeros[:, order], 4)}
    decoded = decode(tensors | {"a.scales": scales}, {"quant_method": "awq", "version": "gemm"}, dtype="fp32")
    expected = (integers - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    assert torch.equal(decoded["a.weight"], expected.T)


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(("bits", "groups", "is_packed"), [(4, 3, True), (3, 1, True), (8, 3, True), (8, 1, False)])
def test_integers_as_compressed_tensors_packs_them(decode, bits, groups, is_packed, is_symmetric):
    pack = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers").pack_to_int32
    integers, zeros = ((random_bytes(20, n, high=1 << bits).int() - (1 << bits - 1)).char() for n in (96, groups))
    tensors = {"a.weight_packed": pack(integers, bits), "a.weight_shape": torch.tensor([20, 96])}
    tensors = (tensors if is_packed else {"a.weight": integers}) | {"a.weight_scale": tiny.noise(20, groups)}
    if not is_symmetric:
        tensors["a.weight_zero_point"] = pack(zeros, bits, packed_dim=0) if is_packed else zeros
    decoded = decode(tensors, COMPRESSED | {"config_groups": {"g": {"weights": {"num_bits": bits}}}}, dtype="fp32")
    steps = integers.float().view(20, groups, -1) - (0 if is_symmetric else zeros[..., None])
    assert decoded.keys() == {"a.weight"}
    assert torch.equal(decoded["a.weight"], (steps * tiny.noise(20, groups)[..., None]).view(20, 96))


@pytest.mark.parametrize("bits", [{"load_in_4bit": True}, {"load_in_8bit": True}], ids=["fp4", "int8"])
def test_conv1d_layers_are_transposed_back(tmp_path, out, bits):
    pytest.importorskip("bitsandbytes")
    plain = tiny.save(tiny.build("gpt2", **WIDE), tmp_path / "plain")
    model = tf.GPT2LMHeadModel.from_pretrained(
        plain, quantization_config=tf.BitsAndBytesConfig(**bits), device_map="cpu"
    )
    regraft.merge([tiny.save(model, tmp_path / "coded")], out, method="passthrough")
    decoded = tiny.load(out)
    for name in ("transformer.h.1.attn.c_attn", "transformer.h.1.attn.c_proj"):  # The second is square.
        expected = dequantize_module_weight(model.get_submodule(name)).T.float()
        torch.testing.assert_close(decoded.get_submodule(name).weight, expected)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"a.weight": codes(4, 4)}, None, "a.weight_scale_inv is missing"),
        ({"a.weight": codes(4, 4), "a.weight_scale": torch.ones(3)}, None, "does not scale"),
        ({"a.weight": codes(4, 4), "a.weight_scale": torch.tensor(3e38)}, None, "decodes to NaN"),
        ({"a.weight": codes(4, 4), "a.weight_scale": torch.tensor(torch.nan)}, None, "NaN"),
        ({"a.weight": random_bytes(4, 4).char()}, COMPRESSED, "is missing"),
        (SPARSE, COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (SPARSE, COMPRESSED, "sparse-24-bitmask"),
        ({}, COMPRESSED | {"config_groups": {"g": {"format": "nvfp4-pack-quantized"}}}, "nvfp4-pack-quantized"),
        ({}, {"quant_method": "gptq", "checkpoint_format": "marlin"}, r"\(gptq, marlin\)"),
        ({}, {"quant_method": "awq", "version": "GEMV"}, r"\(awq, GEMV\)"),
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

    def quantized(seed):
        plain = tiny.save(tiny.build(seed=seed, **WIDE), tmp_path / f"plain-{seed}")
        settings = tf.BitsAndBytesConfig(**bits)
        model = tf.AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
        return tiny.save(model, tmp_path / f"coded-{seed}")

    base, adapter = quantized(0), tmp_path / "adapter"
    model = tf.AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
    trained = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    regraft.AdapterRecord.capture(trained).save(adapter)
    assert "Dequantized 14 tensors" in regraft.apply(base, adapter, out).notes[0]
    assert "quantization_config" not in tiny.read_json(out / "config.json")
    layer = trained.base_model.model.model.layers[1].mlp.down_proj
    expected = dequantize_module_weight(layer.base_layer) + layer.get_delta_weight("default")
    torch.testing.assert_close(tiny.load(out).model.layers[1].mlp.down_proj.weight, expected)
    # Its kernels round the activations too.
    torch.testing.assert_close(tiny.outputs(tiny.load(out)), tiny.outputs(trained).float(), atol=2e-2, rtol=0)
    assert regraft.verify(out, [base]).ok
    assert regraft.adapter_check(base, adapter).ok
    with pytest.raises(RegraftError, match="another base"):
        regraft.apply(quantized(1), adapter, tmp_path / "other")
