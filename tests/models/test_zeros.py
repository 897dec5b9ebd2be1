"""A download that left a hole is refused, and zeros that were meant are not."""

import json

import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
from regraft.checkpoint.folders import open_checkpoint
from regraft.checkpoint.locating import locate
from regraft.models.architecture import Architecture
from regraft.models.initialization import zero_initialized
from regraft.models.opening import model_in
from support import ggufs, tiny


def opened(path):
    return model_in(open_checkpoint(locate(path)))


def zero_out(folder, *parts):
    tiny.edit_tensors(folder, lambda own: [own[name].zero_() for name in own if any(part in name for part in parts)])


def lose_second_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize("form", ["safetensors", "no class", "Q4_0", "F16", "fp8", "w4a16"])
def test_a_file_whose_second_half_is_zeros(form, tmp_path):
    folder = ggufs.save(ggufs.build("llama3", num_hidden_layers=4), tmp_path / "model")
    if form == "no class":
        (folder / "config.json").write_text("{}")
    elif form != "safetensors":
        regraft.quantize(folder, folder := tmp_path / "coded", to=form)
    assert not opened(folder).warnings
    lose_second_half(next(folder.glob("model.*")))
    with pytest.raises(RegraftError, match=r"has only zeros in place of .*weight.* Download it again"):
        opened(folder)


def test_one_matrix_of_a_pickle(base):
    tensors = tiny.tensors_in(base) | {"model.layers.1.mlp.down_proj.weight": torch.zeros(32, 48)}
    (base / "model.safetensors").unlink()
    torch.save(tensors, base / "pytorch_model.bin")
    with pytest.raises(RegraftError, match=r"pytorch_model\.bin .* model\.layers\.1\.mlp\.down_proj\.weight"):
        opened(base)


def test_one_expert_of_a_stack(tmp_path):
    folder = tiny.save(tiny.build("gpt-oss"), tmp_path)
    tiny.edit_tensors(folder, lambda own: own["model.layers.0.mlp.experts.gate_up_proj"][2].zero_())
    with pytest.raises(RegraftError, match=r"experts\.gate_up_proj"):
        opened(folder)


@pytest.mark.parametrize(
    "model",
    [
        lambda: tf.ViTMAEModel(tf.ViTMAEConfig(**tiny.VISION)),
        lambda: tf.SwinModel(tf.SwinConfig(embed_dim=16, depths=[1], num_heads=[8], image_size=32, window_size=4)),
        lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**tiny.DECODER | tiny.EXPERTS)),
    ],
)
def test_what_a_class_starts_at_zero_is_what_a_new_model_has(model, tmp_path):
    new = model()
    zeros = {name for name, tensor in new.state_dict().items() if not tensor.any()}
    assert zero_initialized(Architecture.of_model(new)) == zeros
    assert not opened(tiny.save(new, tmp_path)).warnings


def test_a_layer_that_was_made_to_pass_its_input_on(base):
    zero_out(base, "layers.1.self_attn.o_proj", "layers.1.mlp.down_proj")
    assert not opened(base).warnings


def test_zeros_that_a_recipe_asked_for(base, tmp_path, out):
    scale = [{"filter": "down_proj", "value": 0}, {"value": 1}]
    recipe = {"merge_method": "passthrough", "models": [{"model": str(base), "parameters": {"scale": scale}}]}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    regraft.merge([tmp_path / "recipe.yaml"], out)
    assert not opened(out).warnings
    zero_out(out, "layers.0.mlp.up_proj")
    with pytest.raises(RegraftError, match=r"in place of model\.layers\.0\.mlp\.up_proj\.weight,"):
        opened(out)


def test_without_a_class_a_lone_matrix_is_named(base):
    (base / "config.json").write_text("{}")
    zero_out(base, "layers.0.mlp.up_proj")
    assert "only zeros in model.layers.0.mlp.up_proj.weight" in opened(base).warnings[0]
