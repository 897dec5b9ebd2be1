"""`regraft extract` and `adapter resize` on a generated pair of SDXL's size, beside a full SVD of each layer.

The usual scripts take that SVD. For every layer it lasts many minutes, so this times it on one real layer of each
shape, and multiplies by the number of layers of that shape. Their loading and saving are not counted.
"""

import argparse
import json
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import diffusers
import torch
import transformers
from harness import REGRAFT, Timing, print_machine, race, warm
from safetensors import safe_open
from safetensors.torch import save_file

RANK = 32
CHANGE = 0.02
"""The size of the fine-tune's change, relative to the weight's."""
FILES = {
    "unet": "diffusion_pytorch_model.fp16.safetensors",
    "text_encoder": "model.fp16.safetensors",
    "text_encoder_2": "model.fp16.safetensors",
}


def sdxl(shrink: int) -> dict[str, torch.nn.Module]:
    """SDXL's UNet and text encoders, 3.4B parameters in all, without values."""

    def clip(width: int, layers: int) -> transformers.CLIPTextConfig:
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
        return transformers.CLIPTextConfig(**sizes, num_hidden_layers=layers, num_attention_heads=4)

    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(
            block_out_channels=[width // shrink for width in (320, 640, 1280)],
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10 // shrink),
            norm_num_groups=8,
            cross_attention_dim=2048 // shrink,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
        first = transformers.CLIPTextModel(clip(768 // shrink, 12 // shrink))
        second = transformers.CLIPTextModelWithProjection(clip(1280 // shrink, 32 // shrink))
    return {"unet": unet, "text_encoder": first, "text_encoder_2": second}


def generate(folder: Path, shrink: int) -> tuple[Path, Path]:
    """A base and a full fine-tune in fp16. Each change has a spectrum that falls as 1/k, above noise of full rank."""
    base, tuned = (folder / f"sdxl-{name}-{shrink}" for name in ("base", "tuned"))
    if (tuned / "model_index.json").exists():
        return base, tuned
    torch.manual_seed(0)
    pool, index = torch.randn(1 << 27), {"_class_name": "StableDiffusionXLPipeline"}

    def noise(shape: torch.Size) -> torch.Tensor:
        start = int(torch.randint(len(pool) - shape.numel(), ()))
        return pool[start : start + shape.numel()].view(shape)

    for name, model in sdxl(shrink).items():
        index[name] = [type(model).__module__.partition(".")[0], type(model).__name__]
        for pipeline in (base, tuned):
            (pipeline / name).mkdir(parents=True, exist_ok=True)
            (model.save_config if name == "unet" else model.config.save_pretrained)(pipeline / name)
        tensors = {key: (0.02 * noise(tensor.shape)).half() for key, tensor in model.state_dict().items()}
        save_file(tensors, base / name / FILES[name], metadata={"format": "pt"})
        for key, weight in tensors.items():
            if "embeddings" in key:  # Trainers leave CLIP's tables alone.
                continue
            changed = weight.float().add_(noise(weight.shape), alpha=0.02 * CHANGE / 3)
            if weight.ndim > 1:
                matrix, spectrum = changed.view(len(weight), -1), 1 / torch.arange(1, 2 * RANK + 1)
                left, right = torch.randn(len(matrix), 2 * RANK), torch.randn(2 * RANK, matrix.shape[1])
                matrix.addmm_(left * spectrum / spectrum.norm(), right, alpha=0.02 * CHANGE)
            tensors[key] = changed.half()
        save_file(tensors, tuned / name / FILES[name], metadata={"format": "pt"})
    for pipeline in (base, tuned):
        (pipeline / "model_index.json").write_text(json.dumps(index))
    return base, tuned


def full_svds(base: Path, tuned: Path, adapter: Path) -> tuple[float, int, int, float]:
    """The seconds for all the layers that were factored, their number, that of their shapes, and our worst error.

    The error is relative to the least that the rank allows, on the layers that were timed.
    """
    layers = defaultdict(list)
    with safe_open(adapter, "pt") as ours:
        for module in (key.removesuffix(".lora_A.weight") for key in ours.keys() if ".lora_A." in key):  # noqa: SIM118
            a, b = (ours.get_tensor(f"{module}.lora_{side}.weight").flatten(1) for side in "AB")
            layers[len(b), a.shape[1]].append((module, a, b))
    seconds, worst = 0.0, 0.0
    torch.linalg.svd(torch.randn(256, 256))  # The first call also starts the threads.
    for shape, alike in layers.items():
        module, a, b = alike[0]
        network, _, name = module.partition(".")
        name = name.removeprefix("text_model.") if network == "text_encoder" else name
        with (
            safe_open(base / network / FILES[network], "pt") as old,
            safe_open(tuned / network / FILES[network], "pt") as new,
        ):
            change = (new.get_tensor(f"{name}.weight").float() - old.get_tensor(f"{name}.weight").float()).view(shape)
        start = time.perf_counter()
        values = torch.linalg.svd(change, full_matrices=False).S
        seconds += (time.perf_counter() - start) * len(alike)
        if len(values) > len(a):
            worst = max(worst, float((change - b @ a).double().norm() / values[len(a) :].double().norm()))
    return seconds, sum(map(len, layers.values())), len(layers), worst


def print_row(name: str, timing: Timing, svd_seconds: float) -> None:
    print(
        f"| {name} | {timing.median:.1f} s | {timing.peak_bytes / 1e6:,.0f} MB | {svd_seconds / timing.median:.1f}× |"
    )


def main(folder: Path, shrink: int, repeats: int) -> None:
    base, tuned = generate(folder, shrink)
    out = folder / "outputs"
    commands = {
        f"extract --rank {RANK}": [REGRAFT, "extract", base, tuned, "--rank", str(RANK), "-o", out / "adapter"],
        "adapter resize --rank 8": [REGRAFT, "adapter", "resize", out / "adapter", "--rank", "8", "-o", out / "small"],
    }
    timings = race(commands, out, repeats, partial(warm, *(side / name for side in (base, tuned) for name in FILES)))
    seconds, layers, shapes, worst = full_svds(base, tuned, out / "adapter" / "pytorch_lora_weights.safetensors")
    print(f"\nA full SVD of {layers} layers, from one of each of {shapes} shapes: {seconds:.0f} s\n")
    print("| | Median | Peak memory | Faster than the SVDs |\n|---|---|---|---|")
    for name, timing in timings.items():
        print_row(name, timing, seconds)
    print(f"\nError against a full SVD's, at worst over those shapes: {worst:.5f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated models are kept (14 GB)")
    parser.add_argument(
        "--shrink", type=int, default=1, choices=(1, 4), help="divide the widths and depths, for a trial"
    )
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    main(arguments.folder.resolve(), arguments.shrink, arguments.repeats)
