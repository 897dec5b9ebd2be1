"""LoRAs as each family's trainers name them. The judge is the loader that diffusers has for the family."""

import pytest
import torch
from safetensors.torch import load_file

import regraft
from regraft import RegraftError
from support import tiny

diffusers = pytest.importorskip("diffusers")
from support import diffusing  # noqa: E402
from support.diffusing import assert_close  # noqa: E402

WEIGHTS = "diffusion_pytorch_model.safetensors"
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
# Each family's class, its loader and a tiny config, and the shape of each layer under the name that its trainers use.
WAN = {f"blocks.0.{kind}_attn.{layer}": (32, 32) for kind in ("self", "cross") for layer in "qkvo"}
WAN |= {"blocks.0.ffn.0": (48, 32), "blocks.0.ffn.2": (32, 48)}
FLUX = {"double_blocks.0.img_attn.qkv": (96, 32), "double_blocks.0.txt_attn.proj": (32, 32)}
MINIMAX = {"blocks.0.attn.qkv_proj": (768, 32), "blocks.0.mlp.fc1": (96, 32), "blocks.0.attn.out_proj": (32, 256)}
FAMILIES = {
    "Wan": ("WanTransformer3DModel", HEADS | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 48}, WAN),
    "Flux2": (
        "Flux2Transformer2DModel",
        HEADS | {"num_single_layers": 1, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 4, 4)},
        FLUX | {"double_blocks.0.img_mlp.0": (192, 32), "single_blocks.0.linear1": (288, 32), "img_in": (32, 128)},
    ),
    "HunyuanVideo": (
        "HunyuanVideoTransformer3DModel",
        HEADS | {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 16, "rope_axes_dim": (4, 6, 6)},
        {"double_blocks.0.img_attn_qkv": (96, 32), "double_blocks.0.txt_mlp.fc1": (128, 32)},
    ),
    "QwenImage": (
        "QwenImageTransformer2DModel",
        HEADS | {"joint_attention_dim": 16, "axes_dims_rope": (4, 6, 6)},
        {"transformer_blocks.0.attn.to_out.0": (32, 32), "transformer_blocks.0.img_mod.1": (192, 32)},
    ),
    "ZImage": (
        "ZImageTransformer2DModel",
        {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16}
        | {"axes_dims": [4, 6, 6]},
        {"layers.0.attention.to_q": (32, 32), "layers.0.attention.out": (32, 32)},
    ),
    "Krea2": (
        "Krea2Transformer2DModel",
        HEADS
        | {"num_key_value_heads": 1, "intermediate_size": 48, "text_hidden_dim": 16, "text_intermediate_size": 16}
        | {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "axes_dims_rope": (4, 6, 6)},
        {"blocks.0.attn.wk": (16, 32), "blocks.0.mlp.up": (48, 32), "first": (32, 64)},
    ),
    "Ideogram4": (
        "Ideogram4Transformer2DModel",
        HEADS | {"intermediate_size": 48, "adaln_dim": 16, "llm_features_dim": 16, "mrope_section": (4, 2, 2)},
        {"layers.0.attention.qkv": (96, 32), "layers.0.attention.o": (32, 32), "layers.0.feed_forward.w1": (48, 32)},
    ),
    "LTX2": (
        "LTX2VideoTransformer3DModel",
        HEADS
        | {"cross_attention_dim": 32, "caption_channels": 16, "audio_cross_attention_dim": 16}
        | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8},
        {"transformer_blocks.0.attn1.to_q": (32, 32), "patchify_proj": (32, 128), "adaln_single.linear": (192, 32)},
    ),
    "Anima": (
        "CosmosTransformer3DModel",
        HEADS | {"text_embed_dim": 16, "adaln_lora_dim": 8, "max_size": (4, 8, 8)},
        {"blocks.0.self_attn.output_proj": (32, 32), "blocks.0.mlp.layer1": (128, 32)},
    ),
    "MiniMaxH3": (
        "MiniMaxH3Transformer3DModel",
        HEADS
        | {"attention_head_dim": 128, "hidden_size": 32, "num_refiner_layers": 1, "ffn_dim": 48, "text_dim": 16}
        | {"time_embed_hidden_dim": 16, "time_embed_dim": 16},
        MINIMAX,
    ),
    "Flux": ("FluxTransformer2DModel", diffusing.FLUX, FLUX),
}


def build(family):
    torch.manual_seed(0)
    kind, config, _ = FAMILIES[family]
    return getattr(diffusers, kind)(**config).eval()


def named(layers, start, ends="lora_A.weight lora_B.weight"):
    tensors = {}
    for seed, (layer, shape) in enumerate(layers.items()):
        stem = start + (layer.replace(".", "_") if start.endswith("_") else layer)
        values = diffusing.lora("", shape, 3, seed).values()
        tensors |= {f"{stem}.{end}": value for end, value in zip(ends.split(), values, strict=False)}
    return tensors


def merged_by_diffusers(family, file):
    model, loader = build(family), getattr(diffusers.loaders, f"{family}LoraLoaderMixin")
    tensors, metadata = loader.lora_state_dict(file.parent, weight_name=file.name, return_lora_metadata=True)
    model.load_lora_adapter(tensors, metadata=metadata)
    model.fuse_lora()
    model.unload_lora()
    return model.state_dict()


def changed(tensors, family):
    return {name for name, tensor in build(family).state_dict().items() if not tensor.equal(tensors[name])}


KOHYA = "lora_down.weight lora_up.weight alpha"
PEFT = "lora_A.weight lora_B.weight"


@pytest.mark.parametrize(
    ("family", "start", "ends"),
    [
        ("Wan", "diffusion_model.", KOHYA),
        ("Wan", "lora_unet_", KOHYA),
        ("Flux2", "base_model.model.", PEFT),
        ("Flux2", "lora_unet_", KOHYA),
        ("HunyuanVideo", "transformer.", PEFT),
        ("QwenImage", "lora_unet_", KOHYA),
        ("ZImage", "diffusion_model.", KOHYA),
        ("Krea2", "base_model.model.", PEFT),
        ("Ideogram4", "conditional_transformer.", KOHYA),
        ("LTX2", "diffusion_model.", PEFT),
        ("Anima", "diffusion_model.", PEFT),
        ("MiniMaxH3", "lora_unet_", KOHYA),
        ("MiniMaxH3", "", "lora_A.default.weight lora_B.default.weight"),
    ],
)
def test_what_a_family_is_trained_with(family, start, ends, tmp_path, out):
    layers = FAMILIES[family][2]
    header = {"alpha": "7"} if family == "MiniMaxH3" else {}
    adapter = diffusing.saved(named(layers, start, ends), tmp_path / "lora" / "lora.safetensors", **header)
    base, expected = tiny.save(build(family), tmp_path / "base"), merged_by_diffusers(family, adapter)
    assert len(changed(expected, family)) >= len(layers)
    regraft.apply(base, adapter, out)
    assert_close(load_file(out / WEIGHTS), dict(expected))
    assert regraft.adapter_check(base, adapter, runtime="diffusers").faults == []


def test_a_distilled_wan_lora_keeps_what_diffusers_drops(tmp_path, out):
    targets = {
        "blocks.0.norm3.diff": "blocks.0.norm2.weight",
        "blocks.0.self_attn.norm_q.diff": "blocks.0.attn1.norm_q.weight",
        "blocks.0.ffn.0.diff_b": "blocks.0.ffn.net.0.proj.bias",
        "blocks.0.diff_m": "blocks.0.scale_shift_table",
        "patch_embedding.diff": "patch_embedding.weight",
    }
    plain = diffusing.saved(named(WAN, "diffusion_model.", KOHYA), tmp_path / "lora" / "plain.safetensors")
    expected = dict(merged_by_diffusers("Wan", plain))
    differences = {f"diffusion_model.{key}": torch.rand_like(expected[name]) for key, name in targets.items()}
    expected |= {name: expected[name] + differences[f"diffusion_model.{key}"] for key, name in targets.items()}
    adapter = diffusing.saved(load_file(plain) | differences, tmp_path / "lora" / "distilled.safetensors")
    regraft.apply(tiny.save(build("Wan"), tmp_path / "base"), adapter, out)
    assert_close(load_file(out / WEIGHTS), expected)


class TestFlux:
    @pytest.fixture
    def folder(self, tmp_path):
        return tiny.save(build("Flux"), tmp_path / "flux")

    @pytest.fixture(scope="class")
    def original(self):
        return diffusing.narrow_flux()

    @pytest.fixture
    def file(self, original, tmp_path):
        return diffusing.saved(original, tmp_path / "files" / "flux.safetensors")

    @pytest.mark.parametrize("name", ["adapter_model", "my-lora"])
    @pytest.mark.parametrize("layers", [FLUX, {"transformer_blocks.0.attn.to_q": (32, 32)}])
    def test_pefts_prefix_without_a_config(self, name, layers, folder, tmp_path, out):
        adapter = diffusing.saved(named(layers, "base_model.model."), tmp_path / "lora" / f"{name}.safetensors")
        judge = named(layers, "lora_unet_", "lora_down.weight lora_up.weight")
        judge = judge if layers is FLUX else named(layers, "transformer.")
        expected = merged_by_diffusers("Flux", diffusing.saved(judge, tmp_path / "judge.safetensors"))
        assert "its scale is 1" in " ".join(regraft.apply(folder, adapter, out).notes)
        assert_close(load_file(out / WEIGHTS), dict(expected))
        regraft.adapter_resize(adapter, tmp_path / "resized", rank=3)
        regraft.apply(folder, tmp_path / "resized", out, overwrite=True)
        assert_close(load_file(out / WEIGHTS), dict(expected))

    def test_a_language_models_adapter_still_needs_its_config(self, base, adapter, out):
        (adapter / "adapter_config.json").unlink()
        with pytest.raises(RegraftError, match="has no adapter_config"):
            regraft.apply(base, adapter, out)

    @staticmethod
    def xlabs(width, columns):
        layers = {f"double_blocks.0.processor.qkv_lora{n}": (3 * width, columns) for n in (1, 2)}
        layers |= {f"double_blocks.0.processor.proj_lora{n}": (width, columns) for n in (1, 2)}
        layers["single_blocks.0.processor.qkv_lora"] = (3 * width, columns)
        layers["single_blocks.0.processor.proj_lora"] = (width, 5 * width if width == columns else columns)
        return named(layers, "", "down.weight up.weight")

    def test_xlabs_on_a_folder(self, folder, tmp_path, out):
        adapter = diffusing.saved(self.xlabs(32, 32), tmp_path / "lora" / "lora.safetensors")
        assert len(regraft.apply(folder, adapter, out).merged) == 12
        assert_close(load_file(out / WEIGHTS), dict(merged_by_diffusers("Flux", adapter)))
        assert regraft.adapter_check(folder, adapter, runtime="diffusers").faults == []
        assert "skips them" in regraft.adapter_check(folder, adapter, runtime="comfyui").faults[0]
        regraft.adapter_convert(folder, adapter, tmp_path / "converted", to="comfyui")
        assert regraft.adapter_check(folder, tmp_path / "converted", runtime="comfyui").faults == []

    def test_xlabs_on_a_single_file(self, original, file, tmp_path, out):
        tensors, expected = self.xlabs(3072, 6), diffusing.flux_in_diffusers(original)
        loaded = diffusers.FluxPipeline.lora_state_dict(dict(tensors))
        for key in (key for key in loaded if "lora_A" in key):
            name = key.removeprefix("transformer.").replace("lora_A.", "")
            expected[name] = expected[name] + loaded[key.replace("lora_A", "lora_B")] @ loaded[key]
        regraft.apply(file, diffusing.saved(tensors, tmp_path / "lora" / "lora.safetensors"), out)
        assert_close(diffusing.flux_in_diffusers(load_file(out / file.name)), expected)

    @pytest.mark.parametrize("in_pipeline", [False, True])
    def test_a_control_lora_widens_the_input_and_replaces_norms(self, in_pipeline, tmp_path, out):
        parts = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.FluxControlPipeline(transformer=build("Flux"), **parts)
        base = tiny.save(pipeline if in_pipeline else pipeline.transformer, tmp_path / "base")
        a, b = named({"": (32, 8)}, "").values()
        factors, norm = {"lora_A.weight": a, "lora_B.weight": b, "lora_B.bias": tiny.noise(32)}, tiny.noise(16)
        tensors = {f"img_in.{end}": value for end, value in factors.items()}
        tensors["single_blocks.0.norm.key_norm.scale"] = norm
        regraft.apply(base, diffusing.saved(tensors, tmp_path / "lora" / "canny.safetensors"), out)
        judge = {f"transformer.x_embedder.{end}": value for end, value in factors.items()}
        pipeline.load_lora_weights(judge | {"transformer.single_transformer_blocks.0.attn.norm_k.weight": norm})
        pipeline.fuse_lora(components=["transformer"])
        pipeline.transformer.unload_lora()
        merged = diffusers.FluxTransformer2DModel.from_pretrained(out / "transformer" if in_pipeline else out)
        assert_close(merged.state_dict(), pipeline.transformer.state_dict())

        plain = diffusing.saved(named({"img_in": (32, 4)}, ""), tmp_path / "lora" / "plain.safetensors")
        regraft.apply(out, plain, tmp_path / "again")
        (before,), (after,) = (
            [value for name, value in load_file(next(one.rglob(WEIGHTS))).items() if name == "x_embedder.weight"]
            for one in (out, tmp_path / "again")
        )
        a, b = named({"": (32, 4)}, "").values()
        assert_close(after - before, torch.cat([b @ a, torch.zeros(32, 4)], 1))

    @pytest.mark.parametrize(("dialect", "start"), [("kohya", "lora_unet_"), ("comfyui", "diffusion_model.")])
    def test_norms_go_by_the_names_that_comfyui_has(self, dialect, start, original, file, tmp_path, out):
        """ComfyUI loads `…_norm.scale` as `…_norm.weight`, and looks for a weight's change under its module."""
        norm = "single_blocks.0.norm.key_norm"
        tuned = original | {f"{norm}.scale": original[f"{norm}.scale"] + 1}
        regraft.extract(file, diffusing.saved(tuned, tmp_path / "tuned" / "flux.safetensors"), out, format=dialect)
        stem = start + (norm.replace(".", "_") if dialect == "kohya" else norm)
        assert_close(load_file(out / "lora.safetensors"), {f"{stem}.diff": torch.ones(128)})
        assert regraft.adapter_check(file, out, runtime="comfyui").faults == []
        old = diffusing.saved({f"{stem}{start[-1]}scale.diff": torch.ones(128)}, tmp_path / "old" / "a.safetensors")
        assert "skips them" in regraft.adapter_check(file, old, runtime="comfyui").faults[0]

    def test_separate_projections_are_fused_for_kohya(self, folder, tmp_path, out):
        layers = {f"transformer_blocks.0.attn.{name}": (32, 32) for name in ("to_q", "to_v")}
        adapter = diffusing.saved(named(layers, "transformer."), tmp_path / "lora" / "lora.safetensors")
        regraft.adapter_convert(folder, adapter, out, to="kohya")
        assert {key.partition(".")[0] for key in load_file(out / "lora.safetensors")} == {
            "lora_unet_double_blocks_0_img_attn_qkv"
        }
        assert_close(merged_by_diffusers("Flux", out / "lora.safetensors"), merged_by_diffusers("Flux", adapter))


class TestFp8:
    LAYER = "model.diffusion_model.double_blocks.0.img_attn.qkv"

    def stored(self, form):
        """A file's tensors, and the values that they stand for."""
        torch.manual_seed(0)
        start, tensors, values = "model.diffusion_model.", {}, {}
        for name, shape in {f"{self.LAYER}.weight": (96, 32), f"{start}time_in.in_layer.weight": (32, 8)}.items():
            scale = torch.tensor(1.0 if form == "cast" else 0.01)
            tensors[name] = (torch.randn(shape) / scale).to(torch.float8_e4m3fn)
            values[name], module = tensors[name].float() * scale, name.removesuffix("weight")
            if form == "scaled_fp8":
                tensors |= {f"{module}scale_weight": scale, f"{module}scale_input": torch.tensor(1.0)}
            elif form == "comfy_quant":
                mark = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
                tensors |= {f"{module}weight_scale": scale, f"{module}comfy_quant": mark}
        for name in (f"{self.LAYER}.bias", f"{start}double_blocks.0.img_attn.norm.key_norm.scale"):
            tensors[name] = torch.randn(96).to(torch.float8_e5m2 if form == "cast" else torch.float32)
            values[name] = tensors[name].float()
        values[f"{start}img_in.weight"] = tensors[f"{start}img_in.weight"] = torch.randn(32, 4)
        if form == "scaled_fp8":
            tensors[f"{start}scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)
            tensors[f"{start}img_in.scale_weight"] = torch.tensor(1.0)
        return tensors, values

    @pytest.fixture
    def adapter(self, tmp_path):
        tensors = named({"double_blocks.0.img_attn.qkv": (96, 32)}, "lora_unet_", KOHYA)
        return diffusing.saved(tensors, tmp_path / "lora" / "lora.safetensors")

    @pytest.mark.parametrize("form", ["cast", "scaled_fp8", "comfy_quant"])
    def test_a_lora_is_added_to_what_the_codes_stand_for(self, form, adapter, tmp_path, out):
        (tensors, expected), (a, b, alpha) = self.stored(form), diffusing.lora("", (96, 32), 3).values()
        file = diffusing.saved(tensors, tmp_path / "base" / "flux.safetensors", _quantization_metadata="{}")
        regraft.apply(file, adapter, out)
        expected[f"{self.LAYER}.weight"] += alpha / 3 * b @ a
        assert_close(load_file(out / file.name), expected)
        assert b"_quantization_metadata" not in (out / file.name).read_bytes()
        assert regraft.verify(out, [file, adapter]).ok

    def test_a_lost_scale_is_refused(self, adapter, tmp_path, out):
        tensors, _ = self.stored("scaled_fp8")
        del tensors[f"{self.LAYER}.scale_weight"], tensors[f"{self.LAYER}.scale_input"]
        with pytest.raises(RegraftError, match="without it the codes say nothing"):
            regraft.apply(diffusing.saved(tensors, tmp_path / "base" / "flux.safetensors"), adapter, out)


def test_names_that_cannot_be_told_are_refused(tmp_path, out):
    adapter = diffusing.saved(named(WAN, "diffusion_model."), tmp_path / "lora" / "lora.safetensors")
    with pytest.raises(RegraftError, match="needs the original ones"):
        regraft.adapter_convert(tiny.save(build("Wan"), tmp_path / "base"), adapter, out, to="kohya")
