"""A model's vision tower as an mmproj. What llama.cpp computes with it is judged in tests/parity."""

import shutil
import subprocess
import sys

import gguf
import pytest
import torch

import regraft
from regraft.errors import RegraftError
from support import ggufs, tiny, towers, vocabs

MMPROJ = "mmproj-model-F16.gguf"


@pytest.fixture
def gemma(tmp_path):
    return towers.save("gemma3", towers.build("gemma3"), tmp_path / "gemma")


def entries(out):
    return {entry["tensor"]: entry for entry in tiny.read_json(out / "regraft.json")["account"]}


def is_in_tower(name):
    return "vision_tower" in name or "projector" in name


def without(folder, copy, is_lost):
    tiny.edit_tensors(shutil.copytree(folder, copy), lambda held: {k: v for k, v in held.items() if not is_lost(k)})
    return copy


def edit_vision(folder, **fields):
    tiny.edit_json(
        folder / "config.json", vision_config=tiny.read_json(folder / "config.json")["vision_config"] | fields
    )


@pytest.mark.parametrize("name", towers.MODELS)
def test_every_weight_of_a_tower_comes_along(name, tmp_path, out):
    folder = towers.save(name, towers.build(name).to(torch.bfloat16), tmp_path / "model")
    result = regraft.quantize(folder, out, to="F32")
    assert (result.mmproj, result.warnings) == ("mmproj-model-F32.gguf", [])
    assert all(".head." in tensor for tensor in result.dropped)
    fields, _, written = ggufs.read(out / result.mmproj)
    assert (fields["general.architecture"], fields["clip.vision.projection_dim"]) == ("clip", 64)

    stored = tiny.tensors_in(folder)
    taken = [stored[tensor] for tensor, entry in entries(out).items() if "mmproj's" in (entry.get("reason") or "")]
    if name == "gemma3":
        written["mm.soft_emb_norm.weight"] -= 1
    if name == "mistral3":
        taken.append(next(table for key, table in stored.items() if "embed_tokens" in key)[towers.ROW_BREAK])
    ours, theirs = (torch.cat([one.float().flatten() for one in side]).sort()[0] for side in (written.values(), taken))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    assert regraft.verify(out).ok


def test_one_mmproj_serves_a_ladder(gemma, out):
    result = regraft.quantize(gemma, out, to=["Q8_0", "Q4_0"], name="seer")
    assert [path.name for path in out.glob("mmproj*")] == [result.mmproj] == ["mmproj-seer-F16.gguf"]
    assert f"--mmproj {result.mmproj}" in (out / "README.md").read_text()
    _, types, tensors = ggufs.read(out / result.mmproj)
    assert (types["v.blk.0.ffn_up.weight"], types["v.patch_embd.weight"]) == ("F16", "F32")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    for name, tensor in tiny.tensors_in(gemma).items():
        if ".encoder." in name:
            published = "vision_tower.vision_model.encoder." + name.partition(".encoder.")[2]
            torch.testing.assert_close(
                tensors[names.get_name(published, (".weight", ".bias"))], tensor, atol=1e-3, rtol=0
            )


def test_the_mmproj_in_a_folder_of_ggufs_comes_along(gemma, tmp_path, out):
    regraft.quantize(gemma, tmp_path / "first", to="F16")
    result = regraft.quantize(tmp_path / "first", out, to="Q8_0", name="seer")
    assert (out / result.mmproj).read_bytes() == (tmp_path / "first" / MMPROJ).read_bytes()
    assert result.mmproj == "mmproj-seer-F16.gguf"
    assert regraft.verify(out).ok


def test_the_names_that_each_version_of_transformers_saves_give_one_file(gemma, tmp_path, out):
    regraft.quantize(gemma, out, to="Q8_0")
    for number, prefix in enumerate(("vision_tower.vision_model.", "model.vision_tower.")):
        copy = shutil.copytree(gemma, tmp_path / f"copy{number}")
        tiny.edit_tensors(copy, lambda held, new=prefix: {k.replace("vision_tower.", new): v for k, v in held.items()})
        regraft.quantize(copy, copy.with_suffix(".out"), to="Q8_0")
        assert (copy.with_suffix(".out") / MMPROJ).read_bytes() == (out / MMPROJ).read_bytes()


def test_an_adapter_on_the_tower_is_in_it(gemma, tmp_path, out):
    trained = tiny.with_lora(tiny.load(gemma), target_modules=["fc1"])
    regraft.quantize(f"{gemma}+{tiny.save(trained, tmp_path / 'lora')}", out, to="F32")
    merged = next(one for name, one in trained.merge_and_unload().named_parameters() if "0.mlp.fc1.weight" in name)
    torch.testing.assert_close(ggufs.read(out / "mmproj-model-F32.gguf")[2]["v.blk.0.ffn_up.weight"], merged.data)


def test_a_language_model_that_was_saved_alone_gets_its_bases_tower(gemma, tmp_path, out):
    text = ggufs.build("gemma3", seed=5, **towers.MODELS["gemma3"].settings["text_config"])
    tuned = ggufs.save(text, tmp_path / "tuned")
    assert regraft.quantize(tuned, tmp_path / "blind", to="Q8_0").mmproj is None
    result = regraft.quantize(tuned, out, to="Q8_0", base=gemma)
    assert "Took the vision tower from" in " ".join(result.notes)
    regraft.quantize(gemma, tmp_path / "base", to="Q8_0")
    torch.testing.assert_close(ggufs.read(out / MMPROJ)[2], ggufs.read(tmp_path / "base" / MMPROJ)[2])
    assert (out / "model.gguf").read_bytes() == (tmp_path / "blind/model.gguf").read_bytes()

    wider = ggufs.save(ggufs.build("gemma3", hidden_size=96), tmp_path / "wider")
    with pytest.raises(RegraftError, match="language model of width 96"):
        regraft.quantize(wider, tmp_path / "refused", to="Q8_0", base=gemma)


def test_a_base_lends_only_what_is_missing(gemma, tmp_path, out):
    other = towers.save("gemma3", towers.build("gemma3", seed=7), tmp_path / "other")
    blind = without(other, tmp_path / "blind", is_in_tower)
    assert "--base" in regraft.quantize(blind, tmp_path / "alone", to="Q8_0").warnings[0]
    half = without(other, tmp_path / "half", lambda name: "layers.1." in name and is_in_tower(name))
    with pytest.raises(RegraftError, match=r"lacks vision_tower.encoder.layers.1.*--base"):
        regraft.quantize(half, out, to="F32")
    written = ggufs.read(out / regraft.quantize(half, out, to="F32", base=gemma).mmproj)[2]
    for layer, source in enumerate((other, gemma)):
        wanted = tiny.tensors_in(source)[f"vision_tower.encoder.layers.{layer}.mlp.fc1.weight"]
        assert written[f"v.blk.{layer}.ffn_up.weight"].equal(wanted)


def test_pixels_are_normalized_as_the_processor_says(gemma, out):
    def colours():
        result = regraft.quantize(gemma, out, to="Q8_0", overwrite=True)
        fields = ggufs.read(out / MMPROJ)[0]
        return [*fields["clip.vision.image_mean"], *fields["clip.vision.image_std"]], " ".join(result.notes)

    assert colours()[0] == pytest.approx([0.4, 0.5, 0.6, 0.2, 0.3, 0.25])
    (gemma / "preprocessor_config.json").unlink()
    assert colours() == ([0.5] * 6, f"{gemma} has no image processor, so pixels are normalized as its family's are.")
    (gemma / "processor_config.json").write_text('{"image_processor": {"do_normalize": false, "rescale_factor": 1}}')
    assert colours()[0] == pytest.approx([0] * 3 + [1 / 255] * 3)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gemma3", {"hidden_act": "relu"}, "no relu activation"),
        ("qwen2.5-vl", {"window_size": 56}, "window_size is 56"),
        ("qwen2.5-vl", {"fullatt_block_indexes": [1, 2]}, "one period"),
        ("gemma4", {"num_key_value_heads": 1}, "not as wide"),
        ("mistral3", {"rope_parameters": {"rope_type": "axial", "rope_theta": 500.0}}, "rope_theta is 500"),
    ],
)
def test_a_tower_that_llama_cpp_would_run_otherwise_is_not_written(name, settings, cause, tmp_path, out):
    result = regraft.quantize(towers.save(name, towers.build(name, **settings), tmp_path / "model"), out, to="Q8_0")
    assert cause in result.warnings[0]
    assert result.mmproj is None
    assert not list(out.glob("mmproj*"))


def test_pixtral_needs_its_token_for_the_end_of_a_row(tmp_path, out):
    folder = tiny.save(vocabs.byte_level(), towers.save("mistral3", towers.build("mistral3"), tmp_path / "model"))
    assert "no [IMG_BREAK]" in regraft.quantize(folder, out, to="Q8_0").warnings[0]


@pytest.mark.parametrize("settings", [{"num_hidden_layers": 1000}, {"patch_size": 1 << 20}, {"hidden_size": "wide"}])
def test_a_config_that_is_not_the_towers_is_refused(settings, gemma, out):
    edit_vision(gemma, **settings)
    with pytest.raises(RegraftError, match="vision"):
        regraft.quantize(gemma, out, to="Q8_0")
    assert not out.exists()


def test_no_torch_is_imported_even_for_infinite_bounds(tmp_path, out):
    folder = towers.save("gemma4-clipped", towers.build("gemma4-clipped").to(torch.bfloat16), tmp_path / "model")
    program = "import sys, regraft; print(regraft.quantize(*sys.argv[1:], to='F16').mmproj, 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", program, folder, out], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [MMPROJ, "False"]
    assert ggufs.read(out / MMPROJ)[2]["v.blk.0.attn_k.output_max"].isinf()
