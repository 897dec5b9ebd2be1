"""`regraft compare` on two 1.2B models under a small `--memory`, beside a plain loop that holds both."""

import argparse
import json
import random
import sys
from functools import partial
from pathlib import Path

from generated import LAYERS, llama, with_tokenizer
from harness import REGRAFT, print_machine, print_table, race, warm

PASSAGES, TOKENS = 16, 125
WORDS = ("the", "of", "water", "city", "long", "made", "night", "people", "small", "was", "before", "under")
"""Each is one token."""


def main(folder: Path, device: str, memory: str, repeats: int, dtypes: list[str]) -> None:
    rng, text, out = random.Random(0), folder / "passages.jsonl", folder / "outputs"
    pair = [with_tokenizer(llama(folder, LAYERS, lora)) for lora in (None, 1)]
    passages = (" ".join(rng.choices(WORDS, k=TOKENS)) for _ in range(PASSAGES))
    text.write_text("".join(json.dumps({"text": passage}) + "\n" for passage in passages))
    plain = [sys.executable, Path(__file__).with_name("compare_plain.py"), *pair, text]
    commands = {
        "regraft": [REGRAFT, "compare", *pair, "--text", text, "--memory", memory, "--device", device],
        **{f"a plain loop in {dtype}": [*plain, dtype, device] for dtype in dtypes},
    }
    print_table(race(commands, out, repeats, partial(warm, *pair)), reference="regraft")
    half = [with_tokenizer(llama(folder, LAYERS // 2, lora)) for lora in (None, 1)]
    command = [REGRAFT, "compare", *half, *commands["regraft"][4:]]
    print_table(race({"half the layers": command}, out, 1), reference="half the layers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated models are kept")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--memory", default="1.5GB", help="CUDA's libraries need 1.1 GB more")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--dtypes", nargs="+", default=["float32"], help="the plain loop's; bfloat16 is very slow on most CPUs"
    )
    given = parser.parse_args()
    print_machine()
    main(given.folder.resolve(), given.device, given.memory, given.repeats, given.dtypes)
