"""Three fitted types from one run, beside one."""

import argparse
from pathlib import Path

from harness import REGRAFT, print_machine, print_table, race
from hub import downloaded


def main(folder: Path, model: str, repeats: int) -> None:
    outputs = folder / "ladder"
    fitting = [REGRAFT, "quantize", downloaded(model), "--text", "self", "--to", "Q4_K_M"]
    commands = {
        "Q4_K_M": [*fitting, "-o", outputs / "one"],
        "Q4_K_M, Q6_K and Q8_0": [*fitting, "--to", "Q6_K", "--to", "Q8_0", "-o", outputs / "three"],
    }
    print_machine()
    print_table(race(commands, outputs, repeats), "Q4_K_M")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    main(arguments.folder, arguments.model, arguments.repeats)
