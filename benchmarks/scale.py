"""A merge and an extraction of a 7B model under `--memory 2GB`, beside the same on the 1.2B model."""

import argparse
import shutil
from functools import partial
from pathlib import Path

from generated import LARGE, LAYERS, SMALL, llama
from harness import REGRAFT, evict, print_machine, race


def measure(folder: Path, widths: dict[str, int], layers: int, arguments: argparse.Namespace) -> dict[str, float]:
    """Seconds for each byte read. The 7B pair does not fit the page cache, so every run starts from the disk."""
    base, tuned = (llama(folder, layers, lora, widths) for lora in (None, 1))
    out, nbytes = folder / "outputs", sum((model / "model.safetensors").stat().st_size for model in (base, tuned))
    options = ["--memory", "2GB", "--workers", str(arguments.workers), "--device", arguments.device, "-o", out / "out"]
    ties = ["--base", base, "--method", "ties", "--set", "density=0.5"]
    commands = {
        "merge, linear": [REGRAFT, "merge", base, tuned, *options],
        "merge, ties": [REGRAFT, "merge", tuned, *ties, *options],
        "extract": [REGRAFT, "extract", base, tuned, *options],
    }
    rates = {}
    for name, command in commands.items():
        timing = race({name: command}, out, arguments.repeats, partial(evict, base, tuned))[name]
        rates[name] = timing.median / nbytes
        speed = nbytes / timing.median / arguments.workers
        cells = [f"{nbytes / 1e9:.1f} GB", f"{timing.median:.1f} s", f"{timing.peak_bytes / 1e6:,.0f} MB"]
        print(f"| {name} | {' | '.join(cells)} | {speed / 1e6:.0f} MB/s |", flush=True)
    shutil.rmtree(out)
    return rates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="needs 50 GB; the 7B files are deleted afterwards")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    print_machine()
    print("\n| | Read | Time | Peak memory | For each worker |\n|---|---|---|---|---|")
    small = measure(given.folder.resolve(), SMALL, LAYERS, given)
    try:
        large = measure(given.folder.resolve() / "large", LARGE, 32, given)
    finally:
        shutil.rmtree(given.folder / "large")
    for name in small:
        print(f"{name}: the 7B model takes {large[name] / small[name]:.2f}× the time for each byte")
