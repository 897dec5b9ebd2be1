"""`regraft extract` beside a bare loop and mergekit-extract-lora, and how it scales with the number of layers."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
from generated import LAYERS, RANK, llama_pair
from harness import REGRAFT, print_machine, print_table, race, warm
from safetensors import safe_open


def speed(folder: Path, device: str, repeats: int, mergekit: Path | None) -> None:
    base, tuned = llama_pair(folder)
    out = folder / "outputs"
    prepare = partial(warm, base, tuned)
    timings = {}
    if mergekit:
        command = [mergekit / "bin" / "mergekit-extract-lora", "--model", tuned, "--base-model", base]
        command += ["--out-path", out / "mergekit", "--max-rank", str(RANK), *["--cuda"] * (device == "cuda")]
        timings = race({"mergekit-extract-lora": command}, out, 1, prepare)
    files = [model / "model.safetensors" for model in (base, tuned)]
    contenders = {
        "regraft": [REGRAFT, "extract", base, tuned, "-o", out / "regraft", "--device", device],
        "bare loop": [sys.executable, Path(__file__).with_name("bare_loop.py"), *files, out / "bare", device],
    }
    print_table(race(contenders, out, repeats, prepare) | timings, reference="regraft")
    accuracy(*files, out / "regraft" / "adapter_model.safetensors")


def accuracy(base_file: Path, tuned_file: Path, adapter_file: Path) -> None:
    """Our error over the least that the rank allows, which a full SVD gives, for the first and last layers."""
    ratios = []
    with (
        safe_open(base_file, "pt") as base,
        safe_open(tuned_file, "pt") as tuned,
        safe_open(adapter_file, "pt") as ours,
    ):
        for name in base.keys():  # noqa: SIM118
            if name.endswith("_proj.weight") and name.split(".")[2] in ("0", str(LAYERS - 1)):
                change = tuned.get_tensor(name).double() - base.get_tensor(name).double()
                module = f"base_model.model.{name.removesuffix('.weight')}"
                a, b = (ours.get_tensor(f"{module}.lora_{side}.weight").double() for side in "AB")
                assert len(a) == RANK, f"{name} was given rank {len(a)}"
                ratios.append(float((change - b @ a).norm() / torch.linalg.svdvals(change)[RANK:].norm()))
    print(f"\nError against a full SVD's, at worst over {len(ratios)} modules: {max(ratios):.5f}×")


def scaling(folder: Path, device: str, repeats: int) -> None:
    out, timings = folder / "outputs", {}
    for layers in (LAYERS // 2, LAYERS, 2 * LAYERS):
        pair = llama_pair(folder, layers)
        command = [REGRAFT, "extract", *pair, "-o", out / "regraft", "--device", device]
        timings |= race({f"{layers} layers": command}, out, repeats, partial(warm, *pair))
    print_table(timings, reference=f"{LAYERS} layers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated models are kept (17 GB with --scaling)")
    parser.add_argument("--mergekit", type=Path, help="a virtual environment that has mergekit")
    parser.add_argument("--scaling", action="store_true", help="also time half and twice the layers")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    speed(arguments.folder.resolve(), arguments.device, arguments.repeats, arguments.mergekit)
    if arguments.scaling:
        scaling(arguments.folder.resolve(), arguments.device, arguments.repeats)
