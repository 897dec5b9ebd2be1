"""`regraft sae bank` beside a plain loop, and `regraft sae scan` beside the bare forward passes."""

import argparse
import json
import random
import sys
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from harness import REGRAFT, print_machine, print_table, race, run_once
from hub import downloaded

PLAIN = [sys.executable, Path(__file__).with_name("sae_plain.py")]
FEATURES, WIDTH, PLANTED = 131_072, 4096, 4000
SCAN_FEATURES, LAYER, DOCUMENTS = 12_288, 2, 64
WRITE = (
    "import os, sys; file, block = open(sys.argv[1], 'wb', 0), os.urandom(1 << 22)\n"
    "for _ in range(768): file.write(block); os.posix_fadvise(file.fileno(), file.tell() - len(block), len(block), 4)\n"
    "os.fsync(file.fileno())"
)


@cache
def distilgpt2() -> Path:
    return downloaded("distilbert/distilgpt2")


def save_sae(folder: Path, encoder: torch.Tensor) -> None:
    """A TopK SAE with k = 32, as dictionary_learning saves one."""
    folder.mkdir(parents=True, exist_ok=True)
    state = {"encoder.weight": encoder, "decoder.weight": encoder.T.contiguous(), "k": torch.tensor(32)}
    torch.save(
        state | {"encoder.bias": torch.zeros(len(encoder)), "b_dec": torch.zeros(encoder.shape[1])}, folder / "ae.pt"
    )


def generate(folder: Path) -> None:
    if (folder / "max_acts.pt").exists():
        return
    torch.manual_seed(0)
    save_sae(folder / "small", torch.randn(SCAN_FEATURES, 768) / 768**0.5)
    encoder = torch.randn(FEATURES, WIDTH).div_(WIDTH**0.5)
    # Features 2i and 2i + 1 get a cosine just above 0.9, which is the hardest to find.
    encoder[1 : 2 * PLANTED : 2] = encoder[: 2 * PLANTED : 2] + 0.45 * encoder[1 : 2 * PLANTED : 2]
    save_sae(folder / "large", encoder)
    shape = (FEATURES, 16, 32)
    tables = {"max_tokens": torch.randint(50_000, shape, dtype=torch.int32), "max_acts": torch.randn(shape).relu_()}
    torch.save(tables, folder / "max_acts.pt")


def corpus(folder: Path, documents: int) -> Path:
    """Python's language reference, in phrases drawn at random so that few windows repeat."""
    words, chooser = " ".join(topics.values()).split(), random.Random(0)
    starts = (chooser.choices(range(len(words)), k=50) for _ in range(documents))
    path = folder / f"corpus-{documents}.txt"
    path.write_text("".join(" ".join(" ".join(words[at : at + 8]) for at in line) + "\n" for line in starts), "utf-8")
    return path


def read(*files: Path) -> None:
    for path in files:
        with path.open("rb", 0) as file:
            block = bytearray(1 << 24)
            while file.readinto(block):
                pass


def bank(folder: Path, repeats: int) -> None:
    inputs, model, out = (folder / "large" / "ae.pt", folder / "max_acts.pt"), distilgpt2(), folder / "outputs"
    commands = {
        "a plain loop": [*PLAIN, "bank", *inputs, model, out / "plain"],
        "regraft sae bank": [REGRAFT, "sae", "bank", *inputs, "--tokenizer", model, "-o", out / "ours"],
        "writing 3.2 GB and nothing else": [sys.executable, "-c", WRITE, out / "bytes"],
    }
    timings = race(commands, out, repeats, before=lambda: read(*inputs))
    print_table(timings, reference="regraft sae bank")
    print(f"\nPeak memory is {timings['regraft sae bank'].peak_bytes / (4 * FEATURES * WIDTH):.2f}× the encoder.")

    ours, plain = out / "ours", out / "plain"
    assert (ours / "records.jsonl").read_bytes() == (plain / "records.jsonl").read_bytes()
    first, second = (np.memmap(bank / "vecs.f32", "<f4", "r").reshape(-1, WIDTH) for bank in (ours, plain))
    np.testing.assert_allclose(first[::101], second[::101], atol=1e-7)
    held_out = set(json.loads((plain / "split.json").read_text())["eval"])
    planted = {feature for feature in held_out if feature < 2 * PLANTED and feature ^ 1 not in held_out}
    paired = {pair["held_out"] for pair in json.loads((ours / "regraft.json").read_text())["result"]["near_duplicates"]}
    print(f"Found {len(paired & planted):,} of {len(planted):,} planted pairs, and {len(paired - planted)} others.")


def scan_command(folder: Path, text: Path, layer: int = LAYER) -> list[str | Path]:
    arguments = [distilgpt2(), folder / "small", "--text", text, "--layer", str(layer)]
    return [REGRAFT, "sae", "scan", *arguments, "-o", folder / "outputs" / "scan", "--overwrite"]


def scanned_tokens(folder: Path) -> int:
    return json.loads((folder / "outputs" / "scan" / "regraft.json").read_text())["result"]["tokens"]


def scan(folder: Path, repeats: int) -> None:
    text, model, sae = corpus(folder, DOCUMENTS), distilgpt2(), folder / "small" / "ae.pt"
    commands = {
        "bare passes": [*PLAIN, "scan", model, sae, text, str(LAYER)],
        "regraft sae scan": scan_command(folder, text),
    }
    timings = race(commands, folder / "outputs", repeats, before=lambda: read(model / "model.safetensors", sae))
    print(f"\n{scanned_tokens(folder):,} tokens:")
    print_table(timings, reference="bare passes")


def memory(folder: Path, _repeats: int) -> None:
    print("\n| Tokens | Peak memory of a scan |\n|---|---|")
    for documents in (DOCUMENTS, 10 * DOCUMENTS):
        _, peak = run_once(scan_command(folder, corpus(folder, documents), layer=0))
        print(f"| {scanned_tokens(folder):,} | {peak / 1e6:,.0f} MB |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bank, scan, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated files are kept; it needs 15 GB")
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    generate(data := arguments.folder.resolve() / "sae")
    for name in arguments.parts:
        parts[name](data, arguments.repeats)
