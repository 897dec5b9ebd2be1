"""Diffusion models and their adapters, judged by the forward passes of diffusers and LyCORIS."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file

import regraft
from regraft import RegraftError
from support import tiny

diffusers = pytest.importorskip("diffusers")
from support import diffusing  # noqa: E402
from support.diffusing import ATTENTION, assert_close, denoised, flux_output, load  # noqa: E402

TO_Q = f"{ATTENTION}.transformer_blocks.0.attn1.to_q"
STEM = "lora_unet_" + TO_Q.replace(".", "_")
DIFFUSERS_FILE, LORA = "pytorch_lora_weights.safetensors", "lora.safetensors"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return tmp_path_factory.mktemp("diffusion")


@pytest.fixture(scope="module")
def pipeline(made):
    return tiny.save(diffusing.pipeline(), made / "pipeline")


@pytest.fixture(scope="module")
def bundle(made):
    return diffusing.single_file(diffusing.pipeline(), made / "files" / "tiny-v1.safetensors")


@pytest.fixture(scope="module")
def style(made):
    return diffusing.kohya(made / "loras" / "style.safetensors", diffusing.pipeline())


@pytest.fixture(scope="module")
def styled(pipeline, style):
    """What stock diffusers computes with that LoRA loaded."""
    expected = denoised(load(pipeline, style))
    assert (expected - denoised(load(pipeline))).abs().max() > 1e-2
    return expected


def fine_tuned():
    """Merged LoRAs of two ranks, one of them on a 3×3 convolution and a very small one on the text encoder."""
    model = diffusing.pipeline()
    tiny.plant(tiny.plant(model.unet, "to_q", "resnets.0.conv1"), "attn2.to_v", rank=4)
    tiny.plant(model.text_encoder, "q_proj", "out_proj", rank=2, size=1e-4)
    return model


def header(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def names_in(folder):
    return {str(path) for path in tiny.snapshot(folder)} - {"regraft.json", "README.md"}


class TestApply:
    def test_kohya_on_a_pipeline(self, pipeline, style, styled, out):
        result = regraft.apply(pipeline, style, out)
        assert_close(denoised(load(out)), styled)
        assert (len(result.merged), result.warnings) == (8, [])
        assert names_in(out) == names_in(pipeline)
        assert regraft.verify(out, [pipeline, style]).ok

    def test_kohya_on_a_single_file(self, pipeline, bundle, style, styled, out):
        assert "another layout" in regraft.apply(bundle, style, out).notes[0]
        assert_close(denoised(diffusing.from_single_file(out / bundle.name, pipeline)), styled)
        assert header(out / bundle.name) == {"format": "pt", "modelspec.title": "Tiny"}
        assert load_file(out / bundle.name).keys() == load_file(bundle).keys()

    def test_the_original_names_of_sdxl_on_a_component(self, pipeline, tmp_path, out):
        adapter = diffusing.kohya(tmp_path / "xl.safetensors", diffusing.unet(), rename=diffusing.original_name)
        regraft.apply(pipeline / "unet", adapter, out)
        plain = diffusing.kohya(tmp_path / "plain.safetensors", diffusing.unet())
        assert_close(
            denoised(diffusers.UNet2DConditionModel.from_pretrained(out)), denoised(load(pipeline, plain).unet)
        )

    @pytest.mark.parametrize("dora", [False, True])
    def test_what_diffusers_saves(self, dora, pipeline, tmp_path, out):
        model, layers = diffusing.pipeline(), {}
        for name, targets in (("unet", ["to_q", "conv1"]), ("text_encoder", ["q_proj"])):
            config = LoraConfig(r=4, lora_alpha=7, target_modules=targets, rank_pattern={"conv1": 2}, use_dora=dora)
            getattr(model, name).add_adapter(config)
            layers[f"{name}_lora_layers"] = get_peft_model_state_dict(
                tiny.disturb(getattr(model, name), "lora_", size=0.05)
            )
            layers[f"{name}_lora_adapter_metadata"] = config.to_dict()
        model.save_lora_weights(tmp_path / "lora", **layers)
        regraft.apply(pipeline, tmp_path / "lora", out)
        assert_close(denoised(load(out)), denoised(model))
        assert "wrong scale" in regraft.adapter_check(pipeline, tmp_path / "lora", runtime="comfyui").faults[0]

    def test_a_peft_adapter_for_one_network(self, pipeline, tmp_path, out):
        wrapped = tiny.with_lora(diffusing.unet(), target_modules=["to_q", "conv1"])
        regraft.apply(pipeline, tiny.save(wrapped, tmp_path / "adapter"), out)
        assert_close(denoised(load(out).unet), denoised(wrapped))

    @pytest.mark.parametrize("start", ["lora_unet_", "diffusion_model."])
    def test_the_fused_layers_of_flux(self, start, tmp_path, out):
        modules = {"double_blocks.0.img_attn.qkv": (96, 32), "double_blocks.0.txt_mlp.0": (128, 32)}
        modules |= {"single_blocks.0.linear2": (32, 160)}
        tensors, flattened = {}, {}
        for rank, (module, shape) in enumerate(modules.items(), 2):
            parts = diffusing.lora(module, shape, rank)
            flattened |= {"lora_unet_" + key.replace(module, module.replace(".", "_")): parts[key] for key in parts}
            tensors |= {start + key: parts[key] for key in parts}
        judge = diffusing.saved(flattened, tmp_path / "kohya.safetensors")
        adapter = judge if start == "lora_unet_" else diffusing.saved(tensors, tmp_path / "generic.safetensors")
        assert len(regraft.apply(tiny.save(diffusing.flux(), tmp_path / "flux"), adapter, out).merged) == 5
        expected = flux_output(diffusing.flux_with(judge))
        assert (expected - flux_output(diffusing.flux())).abs().max() > 1e-3
        assert_close(flux_output(diffusers.FluxTransformer2DModel.from_pretrained(out)), expected)

    @pytest.mark.parametrize("form", ["attention processors", "named adapter", "in PEFT's folder"])
    def test_other_spellings(self, form, pipeline, tmp_path, out):
        tensors, layer = {}, f"{ATTENTION}.transformer_blocks.0.attn1"
        for seed, name in enumerate(("q", "k", "v", "out")):
            down, up, _ = diffusing.lora("", (16, 16), 2, seed).values()
            tensors |= {
                f"unet.{layer}.processor.to_{name}_lora.{side}.weight": x for side, x in (("down", down), ("up", up))
            }
        adapter = diffusing.saved(tensors, tmp_path / "old.safetensors")
        expected = denoised(load(pipeline, adapter))
        assert (expected - denoised(load(pipeline))).abs().max() > 1e-3
        if form != "attention processors":
            start, end = ("", ".default") if form == "named adapter" else ("diffusion_model.", "")
            renames = {"unet.": start, "processor.": "", "out_lora": "out.0_lora", "_lora.down": f".lora_A{end}"}
            for old, new in (renames | {"_lora.up": f".lora_B{end}"}).items():
                tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
            adapter = diffusing.saved(
                tensors, tmp_path / "lora" / f"{'adapter_model' if start else 'step-9'}.safetensors"
            )
            (adapter.parent / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
        regraft.apply(pipeline, adapter, out)
        assert_close(denoised(load(out)), expected)

    def test_a_pickled_checkpoint(self, pipeline, bundle, style, styled, tmp_path, out):
        torch.save({"state_dict": load_file(bundle), "global_step": 9}, tmp_path / "tiny.ckpt")
        regraft.apply(tmp_path / "tiny.ckpt", style, out)
        assert_close(denoised(diffusing.from_single_file(out / "tiny.safetensors", pipeline)), styled)

    def test_a_single_file_beside_its_authors_config(self, bundle, style, tmp_path, out):
        base = diffusing.saved(load_file(bundle), tmp_path / "base" / "diffusion_pytorch_model.safetensors").parent
        (base / "config.json").write_text('{"_class_name": "TheirModel", "_diffusers_version": "0.30.0"}')
        assert len(regraft.apply(base, style, out).merged) == 8
        assert names_in(out) == names_in(base)

    def test_whole_changes_follow_the_scale(self, pipeline, tmp_path, out):
        tensors = {"lora_unet_conv_norm_out.diff": torch.ones(16), "lora_unet_conv_in.diff_b": torch.ones(16)}
        tensors |= {"lora_unet_conv_out.set_weight": torch.ones(4, 16, 3, 3)}
        regraft.apply(pipeline, diffusing.saved(tensors, tmp_path / "diff.safetensors"), out, scale=0.5)
        old, new = diffusing.unet(), load(out).unet
        assert_close(new.conv_norm_out.weight, old.conv_norm_out.weight + 0.5)
        assert_close(new.conv_in.bias, old.conv_in.bias + 0.5)
        assert new.conv_out.weight.eq(1).all()

    def test_variants_and_shards_keep_their_files(self, style, tmp_path, out):
        base = tiny.save(diffusing.pipeline(), tmp_path / "base", variant="fp32", max_shard_size="200KB")
        assert (base / "unet" / "diffusion_pytorch_model.safetensors.index.fp32.json").is_file()
        regraft.apply(base, style, out)
        assert names_in(out) == names_in(base)
        assert_close(denoised(load(out, variant="fp32")), denoised(load(base, style, variant="fp32")))
        assert regraft.diff(tiny.save(diffusing.pipeline(), tmp_path / "plain"), base).verdict == "the same weights"

    def test_other_copies_in_a_pipeline_are_left_out(self, pipeline, bundle, style, tmp_path, out):
        base = shutil.copytree(pipeline, tmp_path / "base")
        shutil.copy(bundle, base)
        diffusing.unet().half().save_pretrained(base / "unet", variant="fp16")
        regraft.apply(base, style, out)
        assert names_in(out) == names_in(pipeline)
        dropped = {
            entry["tensor"] for entry in tiny.read_json(out / "regraft.json")["account"] if entry["action"] == "dropped"
        }
        assert dropped == {bundle.name, "unet/diffusion_pytorch_model.fp16.safetensors"}

    @pytest.mark.parametrize(
        ("damage", "message"),
        [
            (lambda own: own.pop(f"{STEM}.lora_up.weight"), "lacks its B factor"),
            (lambda own: own.update(diffusing.lora("lora_unet_nowhere", (4, 4), 2)), "has no lora_unet_nowhere"),
            (lambda own: own.update(diffusing.lora("lora_te2_text_projection", (4, 4), 2)), "has no lora_te2_"),
            (lambda own: own.update(diffusing.lora(STEM, (16, 17), 2)), r"has the size \[16, 17\]"),
            (lambda own: own.update(diffusing.lora(f"unet.{TO_Q}", (16, 16), 2)), "all mean"),
            (lambda own: own.update({f"{STEM}.oft_blocks": torch.ones(2, 2)}), "does not know what .*oft_blocks"),
            (lambda own: own[f"{STEM}.alpha"].fill_(torch.nan), "alpha"),
        ],
    )
    def test_nothing_is_skipped(self, damage, message, pipeline, style, tmp_path, out):
        tensors = {name: tensor.clone() for name, tensor in load_file(style).items()}
        damage(tensors)
        with pytest.raises(RegraftError, match=message):
            regraft.apply(pipeline, diffusing.saved(tensors, tmp_path / "damaged.safetensors"), out)

    def test_a_flattened_name_that_could_be_two(self, tmp_path, out):
        weights = {f"{name}.weight": tiny.noise(4, 4) for name in ("time_embed.0", "a.b_c", "a_b.c")}
        adapter = diffusing.saved(diffusing.lora("lora_unet_a_b_c", (4, 4), 2), tmp_path / "lora.safetensors")
        with pytest.raises(RegraftError, match=r"could be any of a\.b_c\.weight, a_b\.c\.weight"):
            regraft.apply(diffusing.saved(weights, tmp_path / "base.safetensors"), adapter, out)

    def test_on_a_language_model(self, base, style, out):
        with pytest.raises(RegraftError, match="the base is not a diffusion model"):
            regraft.apply(base, style, out)


@pytest.fixture(scope="module")
def xl(made):
    """SDXL in both forms, a kohya LoRA on all its layers, and what stock diffusers computes with that."""
    model = diffusing.pipeline(xl=True)
    folder, file = tiny.save(model, made / "xl"), diffusing.single_file(model, made / "files" / "xl.safetensors")
    adapter = diffusing.kohya_xl(made / "loras" / "xl.safetensors", model)
    expected = denoised(load(folder, adapter))
    assert (expected - denoised(model)).abs().max() > 1e-2
    return SimpleNamespace(folder=folder, file=file, adapter=adapter, expected=expected)


class TestSDXL:
    def test_kohya_on_both_forms(self, xl, tmp_path, out):
        regraft.apply(xl.folder, xl.adapter, out)
        assert_close(denoised(load(out)), xl.expected)
        regraft.apply(xl.file, xl.adapter, tmp_path / "file")
        assert_close(denoised(diffusing.from_single_file(tmp_path / "file" / xl.file.name, xl.folder)), xl.expected)
        assert regraft.adapter_check(xl.file, xl.adapter, runtime="diffusers").faults == []

    def test_to_diffusers_and_back_with_the_single_file(self, xl, tmp_path, out):
        regraft.adapter_convert(xl.file, xl.adapter, out, to="diffusers")
        assert_close(denoised(load(xl.folder, out / DIFFUSERS_FILE)), xl.expected)
        regraft.adapter_convert(xl.file, out, tmp_path / "back", to="kohya")
        stems = ({key.partition(".")[0] for key in load_file(file)} for file in (xl.adapter, tmp_path / "back" / LORA))
        assert next(stems) == next(stems)
        assert_close(denoised(load(xl.folder, tmp_path / "back" / LORA)), xl.expected)

    def test_kohya_from_a_folder_has_the_original_names(self, xl, out):
        regraft.adapter_convert(xl.folder, xl.adapter, out, to="kohya")
        stems = ({key.partition(".")[0] for key in load_file(file)} for file in (xl.adapter, out / xl.adapter.name))
        assert next(stems) == next(stems)
        assert_close(denoised(load(xl.folder, out / xl.adapter.name)), xl.expected)

    def test_to_peft(self, xl, out):
        regraft.adapter_convert(xl.file, xl.adapter, out, to="peft")
        model = load(xl.folder)
        for name in ("unet", "text_encoder", "text_encoder_2"):
            setattr(model, name, tiny.in_peft(getattr(model, name), out / name))
        assert_close(denoised(model), xl.expected)

    @pytest.mark.parametrize("by_output", [False, True])
    def test_a_dora_on_the_fused_and_transposed_weights_of_openclip(self, by_output, xl, tmp_path, out):
        modules = pytest.importorskip("lycoris.modules")
        model, tensors, layer = load(xl.folder), {}, "text_model.encoder.layers.0.self_attn"
        for name in (f"{layer}.q_proj", f"{layer}.v_proj", "text_projection"):
            stem, settings = "lora_te2_" + name.replace(".", "_"), {"weight_decompose": True, "wd_on_out": by_output}
            module = modules.LoConModule(stem, model.text_encoder_2.get_submodule(name), lora_dim=2, **settings)
            tiny.disturb(module, size=0.1).apply_to()
            tensors |= {f"{stem}.{key}": value.detach() for key, value in module.state_dict().items()}
        regraft.apply(xl.file, diffusing.saved(tensors, tmp_path / "dora.safetensors"), out)
        assert_close(denoised(diffusing.from_single_file(out / xl.file.name, xl.folder)), denoised(model))

    def test_combine_refuses_two_layouts(self, xl, style, out):
        with pytest.raises(
            RegraftError, match=r"in two ways, as in lora_unet_input_blocks.* and lora_unet_down_blocks"
        ):
            regraft.adapter_combine([xl.adapter, style], out)


class TestFlux:
    """Every layer, at the heights that diffusers' converters have fixed. Those converters are the judges."""

    @pytest.fixture(scope="class")
    def flux(self, made):
        original, tensors = diffusing.narrow_flux(), {}
        merged = dict(original)
        for seed, name in enumerate(name for name in original if name.endswith(".weight")):
            parts = diffusing.lora("lora_unet_" + name[:-7].replace(".", "_"), original[name].shape, 3, seed)
            down, up, alpha = parts.values()
            merged[name] = original[name] + alpha / 3 * up @ down
            tensors |= parts
        folder = tiny.save(diffusing.flux(), made / "flux")
        diffusing.saved(diffusing.flux_in_diffusers(original), folder / "diffusion_pytorch_model.safetensors")
        return SimpleNamespace(
            file=diffusing.saved(original, made / "files" / "flux.safetensors"),
            folder=folder,
            adapter=diffusing.saved(tensors, made / "loras" / "flux.safetensors"),
            merged=merged,
        )

    def test_kohya_on_the_folder(self, flux, out):
        regraft.apply(flux.folder, flux.adapter, out)
        assert_close(tiny.tensors_in(out), diffusing.flux_in_diffusers(flux.merged))

    def test_diffusers_names_on_the_single_file(self, flux, tmp_path, out):
        for base in (flux.folder, flux.file):
            regraft.adapter_convert(base, flux.adapter, tmp_path / "lora", to="diffusers", overwrite=True)
            regraft.apply(flux.file, tmp_path / "lora", out, overwrite=True)
            assert_close(load_file(out / flux.file.name), flux.merged)

    def test_check_names_the_layers_that_diffusers_drops(self, flux):
        loaded = diffusers.FluxPipeline.lora_state_dict(load_file(flux.adapter))
        dropped = {key for key in loaded if ".lora_B." in key and not key.startswith("transformer.")}
        for base in (flux.folder, flux.file):
            (fault,) = regraft.adapter_check(base, flux.adapter, runtime="diffusers").faults
            assert re.search(rf"cannot map .* lora_unet_final_layer.* and {len(dropped) - 2} more", fault)

    def test_kohya_from_a_folder_has_the_original_names(self, flux, tmp_path, out):
        regraft.adapter_convert(flux.folder, flux.adapter, out, to="kohya")
        old, new = load_file(flux.adapter), load_file(out / flux.adapter.name)
        assert {key: old[key].shape for key in old} == {key: new[key].shape for key in new}
        regraft.apply(flux.file, out, tmp_path / "merged")
        assert_close(load_file(tmp_path / "merged" / flux.file.name), flux.merged)


LYCORIS = {
    "loha": ("loha", {}),
    "tucker loha": ("loha", {"use_tucker": True}),
    "lokr": ("lokr", {"factor": 2}),
    "lokr with both sides factored": ("lokr", {"decompose_both": True, "lora_dim": 1}),
    "tucker lokr": ("lokr", {"factor": 2, "use_tucker": True}),
    "full lokr": ("lokr", {"full_matrix": True}),
    "tucker locon": ("locon", {"use_tucker": True}),
    "dora by output": ("locon", {"weight_decompose": True, "wd_on_out": True}),
    "dora by input": ("locon", {"weight_decompose": True, "wd_on_out": False}),
    "dora on a loha": ("loha", {"weight_decompose": True}),
}


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_judges_its_kinds(kind, pipeline, tmp_path, out):
    modules = pytest.importorskip("lycoris.modules")
    algorithm, settings = LYCORIS[kind]
    wrapper = {"loha": modules.LohaModule, "lokr": modules.LokrModule, "locon": modules.LoConModule}[algorithm]
    model, tensors = diffusing.unet(), {}
    for name in (TO_Q, "down_blocks.1.resnets.0.conv1"):
        stem = "lora_unet_" + name.replace(".", "_")
        module = tiny.disturb(
            wrapper(stem, model.get_submodule(name), **{"lora_dim": 2, "alpha": 3} | settings), size=0.1
        )
        module.apply_to()
        tensors |= {f"{stem}.{key}": value.detach() for key, value in module.state_dict().items()}
    adapter, expected = diffusing.saved(tensors, tmp_path / "lycoris.safetensors"), denoised(model)
    assert (expected - denoised(diffusing.unet())).abs().max() > 1e-3
    regraft.apply(pipeline / "unet", adapter, out)
    assert_close(denoised(diffusers.UNet2DConditionModel.from_pretrained(out)), expected)
    assert regraft.adapter_check(pipeline, adapter, runtime="diffusers").faults
    if kind == "lokr":
        with pytest.raises(ValueError, match="not been correctly renamed"):
            load(pipeline, adapter)
    if kind == "dora by input":
        with pytest.raises(RegraftError, match="norms by input"):
            regraft.adapter_convert(pipeline, adapter, tmp_path / "plain", to="diffusers")
        return
    if "dora" not in kind:
        assert regraft.adapter_resize(adapter, tmp_path / "resized", rank=99).error < 1e-6
        adapter = tmp_path / "resized"
    regraft.adapter_convert(pipeline, adapter, tmp_path / "plain", to="diffusers")
    assert_close(denoised(load(pipeline, tmp_path / "plain" / DIFFUSERS_FILE).unet), expected)


class TestExtract:
    @pytest.mark.parametrize(("dialect", "file"), [(None, DIFFUSERS_FILE)])
    def test_it_loads_in_diffusers(self, dialect, file, pipeline, tmp_path, out):
        tuned = fine_tuned()
        result = regraft.extract(
            pipeline, tiny.save(tuned, tmp_path / "tuned"), out, **({"format": dialect} if dialect else {})
        )
        assert ({module.rank for module in result.modules}, result.warnings) == ({2, 4}, [])
        loaded = load(pipeline, out / file)
        assert_close(denoised(loaded), denoised(tuned))
        layer, before = (model.text_encoder.encoder.layers[0].self_attn.q_proj for model in (loaded, load(pipeline)))
        change = tuned.text_encoder.encoder.layers[0].self_attn.q_proj.weight - before.weight
        assert (layer.get_delta_weight("default_0") - change).norm() < 1e-3 * change.norm()
        assert regraft.adapter_check(pipeline, out, runtime="diffusers").faults == []
        assert not regraft.adapter_check(tmp_path / "tuned", out / file).ok

    def test_flux(self, tmp_path, out):
        tuned = tiny.plant(
            tiny.plant(diffusing.flux(), "to_k", "x_embedder"), "single_transformer_blocks.0.proj_out", rank=4
        )
        tiny.plant(tuned, "norm_out.linear")
        tuned.proj_out.weight.data += 0.1 * tiny.noise(4, 1) @ tiny.noise(1, 32)
        regraft.extract(tiny.save(diffusing.flux(), tmp_path / "base"), tiny.save(tuned, tmp_path / "tuned"), out)
        assert_close(flux_output(diffusing.flux_with(out / DIFFUSERS_FILE)), flux_output(tuned))

    def test_single_files_keep_their_biases_and_norms(self, pipeline, bundle, tmp_path, out):
        tuned = fine_tuned()
        tiny.disturb(tuned.unet, "conv_in.bias", "conv_norm_out")
        regraft.extract(bundle, diffusing.single_file(tuned, tmp_path / "tuned.safetensors"), out)
        names = load_file(out / LORA)
        assert {"diffusion_model.out.0.diff", "diffusion_model.input_blocks.0.0.diff_b"} <= names.keys()
        assert "text_encoders.clip_l.transformer.text_model.encoder.layers.0.self_attn.q_proj.alpha" in names
        regraft.apply(bundle, out, tmp_path / "merged")
        assert_close(denoised(diffusing.from_single_file(tmp_path / "merged" / bundle.name, pipeline)), denoised(tuned))
        assert regraft.adapter_check(bundle, out, runtime="comfyui").faults == []
        assert "norms and biases" in regraft.adapter_check(bundle, out, runtime="diffusers").faults[0]

    @pytest.mark.parametrize("form", ["pipeline", "single file"])
    def test_exact(self, form, tmp_path, out):
        base, tuned = diffusing.pipeline().to(torch.bfloat16), fine_tuned()
        tiny.disturb(tuned.unet, "conv_norm_out"), tiny.disturb(tuned.vae, "decoder.conv_out")
        for name, model in (("base", base), ("tuned", tuned.to(torch.bfloat16))):
            if form == "pipeline":
                tiny.save(model, tmp_path / name)
            else:
                diffusing.single_file(model, tmp_path / name / "tiny.safetensors")
        result = regraft.extract(tmp_path / "base", tmp_path / "tuned", tmp_path / "adapter", exact=True)
        assert any("other loaders ignore it" in warning for warning in result.warnings)
        assert regraft.apply(tmp_path / "base", tmp_path / "adapter", out).exact
        tiny.assert_same_bits(out, tmp_path / "tuned")


class TestAdapterCommands:
    @pytest.mark.parametrize(("to", "file"), [("diffusers", DIFFUSERS_FILE), ("kohya", "style.safetensors")])
    @pytest.mark.parametrize("is_single_file", [False, True])
    def test_convert(self, to, file, is_single_file, pipeline, bundle, style, styled, out):
        assert regraft.adapter_convert(bundle if is_single_file else pipeline, style, out, to=to).files == [file]
        assert "lora_unet_input_blocks" not in str(load_file(out / file).keys())
        assert_close(denoised(load(pipeline, out / file)), styled)
        assert not regraft.adapter_check(pipeline, out).bound
        assert regraft.adapter_check(pipeline, out, runtime="comfyui").ok == (to == "kohya")

    def test_alphas_that_diffusers_misreads(self, pipeline, style, tmp_path, out):
        assert regraft.adapter_check(pipeline, style, runtime="diffusers").faults == []
        odd = diffusing.saved(load_file(style) | {f"{STEM}.alpha": torch.tensor(40)}, tmp_path / "odd.safetensors")
        assert STEM in regraft.adapter_check(pipeline, odd, runtime="diffusers").faults[0]
        regraft.apply(pipeline, odd, tmp_path / "merged")
        expected = denoised(load(tmp_path / "merged"))
        assert (denoised(load(pipeline, odd)) - expected).abs().max() > 1e-3
        regraft.adapter_convert(pipeline, odd, out, to="kohya")
        assert_close(denoised(load(pipeline, out / odd.name)), expected)

    def test_text_encoder_layers_that_diffusers_skips(self, pipeline, style, tmp_path):
        tensors = {name: tensor for name, tensor in load_file(style).items() if "out_proj" not in name}
        tensors |= diffusing.lora("lora_te_text_model_encoder_layers_0_mlp_fc1", (48, 32), 2)
        adapter = diffusing.saved(tensors, tmp_path / "partial.safetensors")
        assert "q_proj" in regraft.adapter_check(pipeline, adapter, runtime="diffusers").faults[0]
        assert not hasattr(load(pipeline, adapter).text_encoder.encoder.layers[0].self_attn.q_proj, "lora_A")

    def test_convert_to_peft(self, pipeline, style, styled, out):
        regraft.adapter_convert(pipeline, style, out, to="peft")
        model = load(pipeline)
        for name in ("unet", "text_encoder"):
            setattr(
                model, name, PeftModel.from_pretrained(getattr(model, name), out / name, strict_adapter_check="error")
            )
        assert_close(denoised(model), styled)

    def test_convert_refuses_what_would_be_lost(self, pipeline, style, tmp_path, out):
        more = diffusing.saved(
            load_file(style) | {"lora_unet_conv_in.diff_b": torch.ones(16)}, tmp_path / "more.safetensors"
        )
        with pytest.raises(RegraftError, match=r"conv_in\.bias"):
            regraft.adapter_convert(pipeline, more, out, to="peft")

    @pytest.mark.parametrize("xl", [False, True])
    def test_a_folder_gets_the_names_of_its_single_file(self, xl, tmp_path, out):
        model = diffusing.pipeline(xl)
        changes = {name: torch.rand_like(value) for name, value in model.unet.state_dict().items()}
        ends = {"weight": "diff", "bias": "diff_b"}
        tensors = {re.sub(r"\w+$", lambda end: ends[end[0]], f"unet.{name}"): changes[name] for name in changes}
        adapter = diffusing.saved(tensors, tmp_path / "lora" / "all.safetensors")
        regraft.adapter_convert(tiny.save(model.unet, tmp_path / "unet"), adapter, out, to="comfyui")
        written = {
            "model." + key.replace(".diff_b", ".bias").replace(".diff", ".weight"): value
            for key, value in load_file(out / LORA).items()
        }
        assert_close(diffusing.converters.convert_ldm_unet_checkpoint(written, model.unet.config), changes)

    def test_the_norms_of_clip_in_kohyas_dialect(self, pipeline, style, tmp_path, out):
        """ComfyUI has kohya's names only for CLIP's linear layers."""
        norm = {"lora_te_text_model_final_layer_norm.diff": torch.ones(32)}
        adapter = diffusing.saved(load_file(style) | norm, tmp_path / "norm.safetensors")
        assert "final_layer_norm" in regraft.adapter_check(pipeline, adapter, runtime="comfyui").faults[0]
        regraft.adapter_convert(pipeline, adapter, out, to="kohya")
        assert "text_encoders.clip_l.transformer.text_model.final_layer_norm.diff" in load_file(out / adapter.name)
        assert regraft.adapter_check(pipeline, out, runtime="comfyui").faults == []

    def test_bundled_embeddings_are_named_as_left_out(self, pipeline, style, styled, tmp_path, out):
        key = "bundle_emb.mystyle.string_to_param.*"
        adapter = diffusing.saved(load_file(style) | {key: torch.ones(2, 32)}, tmp_path / "bundle.safetensors")
        assert key in regraft.apply(pipeline, adapter, out).warnings[0]
        assert_close(denoised(load(out)), styled)
        assert regraft.verify(out, [pipeline, adapter]).ok
        assert key in regraft.adapter_resize(adapter, tmp_path / "resized", rank=2).warnings[0]
        assert key in regraft.adapter_check(pipeline, adapter, runtime="diffusers").faults[0]
        regraft.adapter_bind(pipeline, adapter, tmp_path / "bound")
        assert key in load_file(tmp_path / "bound" / adapter.name)

    def test_combine_has_no_cross_terms(self, pipeline, style, tmp_path, out):
        other = diffusing.kohya(tmp_path / "other.safetensors", diffusing.pipeline(), seed=1)
        regraft.adapter_combine([style, other], out, weights=[0.7, -0.4])
        model = load(pipeline, style)
        model.load_lora_weights(tmp_path, weight_name=other.name)
        model.set_adapters(["default_0", "default_1"], [0.7, -0.4])
        assert_close(denoised(load(pipeline, out / LORA)), denoised(model))
        assert header(out / LORA).keys() & {"ss_output_name", "sshs_model_hash"} == {"ss_output_name"}

    def test_combine_warns_of_two_families(self, style, tmp_path, out):
        files = [
            diffusing.saved(load_file(style), tmp_path / f"{version}.safetensors", ss_base_model_version=version)
            for version in ("sd_v1", "sd_1.5", "flux1")
        ]
        assert regraft.adapter_combine(files[:2], out).warnings == []
        assert "flux1, sd_v1" in regraft.adapter_combine(files[::2], out, overwrite=True).warnings[0]

    def test_resize_gives_the_best_factors(self, style, out):
        errors = {module.name: module.error for module in regraft.adapter_resize(style, out, rank=2).modules}
        old, new = load_file(style), load_file(out / style.name)
        before, after = (own[f"{STEM}.lora_up.weight"] @ own[f"{STEM}.lora_down.weight"] for own in (old, new))
        before *= old[f"{STEM}.alpha"] / 4
        best = float(torch.linalg.svdvals(before)[2:].norm() / before.norm())
        assert (errors[STEM], float((before - after).norm() / before.norm())) == pytest.approx((best, best), rel=1e-4)
        assert new[f"{STEM}.alpha"] == 2

    def test_bind(self, pipeline, style, tmp_path, out):
        regraft.adapter_bind(pipeline, style, out)
        assert regraft.adapter_check(pipeline, out).bound
        with pytest.raises(RegraftError, match=r"another base.*q_proj"):
            regraft.apply(tiny.save(fine_tuned(), tmp_path / "tuned"), out / style.name, tmp_path / "merged")


class TestOtherCommands:
    def test_inspect(self, pipeline, style):
        model = diffusing.pipeline()
        sizes = (tensor.numel() for part in (model.unet, model.text_encoder, model.vae) for tensor in part.parameters())
        assert regraft.inspect(pipeline).parameters == sum(sizes)
        adapter = regraft.inspect(style).adapter
        assert (adapter.format, adapter.ranks, adapter.modules) == ("kohya", [2, 3, 4], 8)
        assert {"attn1_to_q", "attn2_to_out_0", "conv1", "self_attn_q_proj"} <= set(adapter.targets)

    @pytest.mark.parametrize("is_single_file", [False, True])
    def test_diff_merge_and_verify(self, is_single_file, pipeline, bundle, style, tmp_path, out):
        base = bundle if is_single_file else pipeline
        result = regraft.diff(base, f"{base}+{style}")
        assert (result.counts["changed"], result.warnings) == (8, [])
        assert regraft.merge([base, f"{base}+{style}"], out).warnings == []
        assert regraft.verify(out, [base, style]).ok
        model = load(pipeline, style)
        model.set_adapters("default_0", 0.5)
        merged = diffusing.from_single_file(out / bundle.name, pipeline) if is_single_file else load(out)
        assert_close(denoised(merged), denoised(model))
        assert names_in(out) == ({bundle.name} if is_single_file else names_in(pipeline))
