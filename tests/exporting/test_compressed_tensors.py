"""Mixtures of experts as fp8 and w4a16, judged by stock transformers and by what vLLM looks up in the config."""

import re

import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
from support import ggufs, tiny, vocabs
from support.cli import run

pytest.importorskip("compressed_tensors")

SIZES = tiny.DECODER | {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
MIXTURES = {
    "llama4": ("Llama4ForCausalLM", tiny.EXPERTS | {"intermediate_size_mlp": 64}),
    "mixtral": ("MixtralForCausalLM", tiny.EXPERTS),
    "hunyuan": ("HunYuanMoEV1ForCausalLM", {"num_experts": 4, "moe_topk": 2}),
    "granite": ("GraniteMoeForCausalLM", tiny.EXPERTS),
    "gpt-oss": ("GptOssForCausalLM", tiny.EXPERTS),
    "gemma4": (
        "Gemma4ForCausalLM",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0, "global_head_dim": 16},
    ),
}


def build(name, **settings):
    class_name, particular = MIXTURES[name]
    model_class = getattr(tf, class_name)
    torch.manual_seed(0)
    return tiny.disturb(model_class(model_class.config_class(**SIZES | particular | settings)).eval())


def settings_in(folder):
    return tiny.read_json(folder / "config.json")["quantization_config"]


@pytest.mark.parametrize(("to", "error"), [("fp8", 0.04), ("w4a16", 0.12)])
@pytest.mark.parametrize("name", ["llama4", "mixtral"])
def test_fused_experts_are_written_one_by_one(name, to, error, tmp_path, out):
    original = build(name)
    result = regraft.quantize(ggufs.save(original, tmp_path / "model", save_original_format=False), out, to=to)
    assert not any("experts" in tensor.name for tensor in result.unquantized)
    assert all(tensor.ndim < 3 for tensor in tiny.tensors_in(out).values())
    assert regraft.verify(out, [tmp_path / "model"]).ok

    regraft.merge([out], tmp_path / "back", method="passthrough")
    back = tiny.load(tmp_path / "back")
    tiny.assert_same_outputs(tiny.load(out, quantization_config=tf.CompressedTensorsConfig(dequantize=True)), back)
    for key, tensor in original.state_dict().items():
        assert (back.state_dict()[key] - tensor).norm() <= error * tensor.norm()
    plain, wanted = tiny.outputs(tiny.load(out)), tiny.outputs(back)
    assert (plain - wanted).norm() < 0.03 * wanted.norm()


def test_fused_and_separate_experts_give_the_same_fit(tmp_path):
    text = tiny.write_rows(tmp_path / "text.jsonl", [" ".join(vocabs.OLD_WORDS[n : n + 40]) for n in range(12)])
    for layout in (True, False):
        folder = ggufs.save(build("mixtral"), tmp_path / f"{layout}/model", save_original_format=layout)
        regraft.quantize(folder, tmp_path / f"{layout}/out", to="w4a16", text=text)
    tiny.assert_same_bits(tmp_path / "True/out", tmp_path / "False/out")


@pytest.mark.parametrize("name", ["granite", "gpt-oss", "gemma4"])
def test_experts_that_transformers_would_not_load_are_refused(name, tmp_path, out):
    with pytest.raises(RegraftError, match=r"loads the experts of this family, .* only unquantized.*--to Q4_K_M"):
        regraft.quantize(tiny.save(build(name), tmp_path / "model"), out, to="w4a16")
    assert not out.exists()


def test_experts_of_an_odd_width_are_refused(tmp_path, out):
    with pytest.raises(RegraftError, match=r"w2\.weight are not whole groups of 32\. Use --to fp8"):
        regraft.quantize(tiny.save(build("mixtral", intermediate_size=48), tmp_path / "model"), out, to="w4a16")


def test_bits_a_weight_are_the_whole_files(tmp_path, out):
    original = build("mixtral").bfloat16()
    printed = run("quantize", tiny.save(original, tmp_path / "model"), "--to", "fp8", "-o", out).stdout
    bits = 8 * sum(tensor.nbytes for tensor in tiny.tensors_in(out).values()) / original.num_parameters()
    assert f"32 fp8, 9 bfloat16; {bits:.2f} bits a weight" in printed


def test_fp8_experts_alone_have_dynamic_activations(tmp_path, out):
    regraft.quantize(tiny.save(build("mixtral"), tmp_path / "model"), out, to="fp8")
    experts, others = settings_in(out)["config_groups"].values()
    pattern, block = experts["targets"][0].removeprefix("re:"), "model.layers.0.block_sparse_moe"
    assert all(re.match(pattern, f"{block}.experts.0.{name}") for name in ("w1", "w2", "w3", "gate_proj"))
    assert not re.match(pattern, f"{block}.shared_experts.gate_proj")
    assert experts["input_activations"].items() >= {"type": "float", "strategy": "token", "dynamic": True}.items()
    assert (others["targets"], others["input_activations"]) == (["Linear"], None)


def test_nested_routers_and_draft_layers_stay_and_are_ignored(tmp_path, out):
    folder, router = tiny.save(build("hunyuan"), tmp_path / "model"), "model.layers.0.mlp.gate.wg"
    draft = {"mtp.fc.weight": (64, 128), "mtp.layers.0.mlp.experts.down_proj": (4, 64, 96)}
    draft |= {"model.layers.2.mlp.experts.3.up_proj.weight": (96, 64)}
    published = {name: tiny.noise(*shape) for name, shape in draft.items()}
    tiny.edit_tensors(folder, lambda own: own | published)
    regraft.quantize(folder, out, to="w4a16")
    assert torch.equal(*(tiny.tensors_in(side)[f"{router}.weight"] for side in (folder, out)))
    assert set(settings_in(out)["ignore"]) >= {
        router,
        "mtp.fc",
        "model.layers.2.mlp.experts.3.up_proj",
        *(f"mtp.layers.0.mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")),
    }
