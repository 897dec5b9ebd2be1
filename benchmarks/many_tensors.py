"""Models with 60,000 tensors under `--memory`: the time, the peak and the size of the receipt."""

import argparse
import shutil
from pathlib import Path

from generated import mixture
from harness import REGRAFT, print_machine, run_once

MEMORY = {"linear": "500MB", "ties": "700MB", "diff": "1.2GB", "extract": "1.2GB"}
"""The last two load torch."""


def main(folder: Path, jobs: list[str]) -> None:
    base, first, second = (mixture(folder, seed) for seed in range(3))
    out = folder / "outputs" / "many"
    commands = {
        "linear": ["merge", first, second, "-o", out],
        "ties": ["merge", first, second, "--base", base, "--method", "ties", "--set", "density=0.5", "-o", out],
        "diff": ["diff", base, first],
        "extract": ["extract", base, first, "-o", out],
    }
    print("\n| | `--memory` | Time | Peak memory | Receipt |\n|---|---|---|---|---|")
    for name in jobs:
        shutil.rmtree(out, ignore_errors=True)
        seconds, peak = run_once([REGRAFT, *commands[name], "--memory", MEMORY[name]])
        receipt = f"{(out / 'regraft.json').stat().st_size / 1e6:.1f} MB" if out.exists() else ""
        print(f"| {name} | {MEMORY[name]} | {seconds:.0f} s | {peak / 1e6:,.0f} MB | {receipt} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated models are kept")
    parser.add_argument("--jobs", nargs="+", choices=MEMORY, default=list(MEMORY))
    given = parser.parse_args()
    print_machine()
    main(given.folder.resolve(), given.jobs)
