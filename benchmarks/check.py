"""`regraft adapter check` on a bound adapter, beside one read of the base."""

import argparse
import sys
from pathlib import Path

from generated import llama_pair
from harness import REGRAFT, evict, print_machine, print_table, race, run_once, warm

READ = "import sys; file, block = open(sys.argv[1], 'rb', 0), bytearray(1 << 21)\nwhile n := file.readinto(block): "
HASH = "from blake3 import blake3; hasher = blake3()\n" + READ + "hasher.update(memoryview(block)[:n])"


def main(folder: Path, repeats: int) -> None:
    base, tuned = llama_pair(folder)
    adapter, weights, out = folder / "bound", base / "model.safetensors", folder / "outputs"
    run_once([REGRAFT, "extract", base, tuned, "-o", adapter, "--overwrite"])
    commands = {
        "read": [sys.executable, "-c", READ + "pass", weights],
        "read and hash": [sys.executable, "-c", HASH, weights],
        "regraft adapter check": [REGRAFT, "adapter", "check", base, adapter],
    }
    print("\nFrom disk:")
    print_table(race(commands, out, repeats, before=lambda: evict(base)), reference="read")
    print("\nFrom the page cache:")
    print_table(race(commands, out, repeats, before=lambda: warm(base)), reference="read and hash")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated models are kept")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    main(arguments.folder.resolve(), arguments.repeats)
