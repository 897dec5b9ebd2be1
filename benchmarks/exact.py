"""`extract --exact` beside plain extraction, on SmolLM2-135M with a known LoRA merged in bf16."""

import argparse
from pathlib import Path

import torch
from harness import REGRAFT, print_machine, print_table, race, run_once
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

MODEL = "HuggingFaceTB/SmolLM2-135M"
RANK, CHANGE = 16, 0.01


def plant(base: Path, tuned: Path) -> dict[str, torch.Tensor]:
    """Merge a LoRA into every linear layer, and return the true changes."""
    torch.manual_seed(0)
    tensors, changes = load_file(base / "model.safetensors"), {}
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            change = torch.randn(weight.shape[0], RANK) @ torch.randn(RANK, weight.shape[1])
            changes[name] = change * (CHANGE * weight.float().norm() / change.norm())
            tensors[name] = (weight.float() + changes[name]).bfloat16()
    tuned.mkdir(parents=True, exist_ok=True)
    save_file(tensors, tuned / "model.safetensors", metadata={"format": "pt"})
    (tuned / "config.json").write_bytes((base / "config.json").read_bytes())
    return changes


def distance(adapter: Path, changes: dict[str, torch.Tensor]) -> float:
    factors, error = load_file(adapter / "adapter_model.safetensors"), 0.0
    for name, change in changes.items():
        a, b = (factors[f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"] for side in "AB")
        error += float((change - b @ a).square().sum())
    return (error / sum(float(change.square().sum()) for change in changes.values())) ** 0.5


def size(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.iterdir()) / 1e6


def main(folder: Path, device: str, repeats: int) -> None:
    base = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    tuned, out = folder / "smol-tuned", folder / "outputs"
    changes = plant(base, tuned)
    extract = [REGRAFT, "extract", base, tuned, "--device", device]
    commands = {
        "extract": [*extract, "-o", out / "plain"],
        "extract --exact": [*extract, "-o", out / "exact", "--exact"],
    }
    print_table(race(commands, out, repeats), reference="extract")
    plain, exact = (distance(out / name, changes) for name in ("plain", "exact"))
    print(f"\nError against the true change: {plain:.2%} plain, {exact:.2%} exact ({plain / exact:.1f}× closer)")
    patch = (out / "exact" / "regraft_patch.safetensors").stat().st_size / 1e6
    print(f"Folder: {size(out / 'exact'):.1f} MB, of which the patch {patch:.2f} MB; the model: {size(tuned):.0f} MB")
    seconds, _ = run_once([REGRAFT, "apply", base, out / "exact", "-o", out / "rebuilt", "--device", device])
    rebuilt, wanted = (load_file(model / "model.safetensors") for model in (out / "rebuilt", tuned))
    same = rebuilt.keys() == wanted.keys() and all(
        rebuilt[name].view(torch.int16).equal(wanted[name].view(torch.int16)) for name in wanted
    )
    print(f"apply took {seconds:.1f} s, and its tensors are {'identical' if same else 'DIFFERENT'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the models")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    main(arguments.folder.resolve(), arguments.device, arguments.repeats)
