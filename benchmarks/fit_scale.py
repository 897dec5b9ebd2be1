"""Fits at the size of a real model: their time beside llama.cpp's, their estimates, and what sets their memory."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from costs import COLUMNS, estimated_and_measured
from harness import REGRAFT, print_heading, print_machine, print_row, run_once, warm
from hub import downloaded
from llama_cpp import CONTEXT, Judge, LlamaCpp
from quantize import MODELS, Contest, in_turn
from texts import KINDS
from tokenizers import Tokenizer

TOKENS, MEMORY = 14 * CONTEXT, "3GB"
SEQUENCES, PROMPT, GENERATED = 64, 8, 32


def first_tokens(contest: Contest, tokens: int, file: Path) -> Path:
    text = contest.calibration.read_text()
    offsets = Tokenizer.from_file(str(contest.model / "tokenizer.json")).encode(text).offsets
    file.write_text(text[: offsets[tokens][0]])
    return file


def quantizing(contest: Contest, arguments: argparse.Namespace) -> None:
    """Both sides read the same text, to which regraft adds some of the model's own, as it does by default."""
    shutil.rmtree(folder := contest.folder / "at-scale", ignore_errors=True)
    folder.mkdir(parents=True)
    peer, text = contest.llama_cpp, first_tokens(contest, TOKENS, folder / "text.txt")
    whole, imatrix, theirs = (folder / f"{name}.gguf" for name in ("whole", "imatrix", "Q4_K_M"))
    steps = peer.convert(contest.model, whole), peer.imatrix(whole, text, imatrix)
    job = ["quantize", contest.model, "--to", "Q4_K_M", "--text", text]
    warm(contest.model)
    seconds, peak = run_once(in_turn(*steps, peer.quantize(whole, theirs, "Q4_K_M", "--imatrix", imatrix)))
    ours = estimated_and_measured([REGRAFT, *job, "--memory", MEMORY, "-o", folder / "regraft"])
    print_heading("Q4_K_M", *COLUMNS, "Time against llama.cpp")
    print_row("llama.cpp's three steps", f"{seconds:.0f} s", "", f"{peak / 1e6:,.0f} MB", "", "1×")
    print_row(f"regraft, `--memory {MEMORY}`", *ours.cells, f"{ours.seconds / seconds:.2f}×")
    files = {"llama.cpp": theirs, "regraft": folder / "regraft/model.gguf"}
    if arguments.earlier:
        earlier, peak = run_once([arguments.earlier / "bin/regraft", *job, "-o", folder / "earlier"])
        print_row(
            "the earlier regraft", f"{earlier:.0f} s", "", f"{peak / 1e6:,.0f} MB", "", f"{earlier / seconds:.2f}×"
        )
        files["the earlier regraft"] = folder / "earlier/model.gguf"
    if arguments.chunks:
        judge, judged = Judge(peer, contest.whole, arguments.chunks), contest.calibration.with_name("judged")
        print_heading("KL divergence", *KINDS)
        for name, file in files.items():
            print_row(name, *(f"{judge.closeness(file, judged / f'{kind}.txt').divergence:.4f}" for kind in KINDS))


def generating(contest: Contest, _: argparse.Namespace) -> None:
    """Each side has the model in bf16, and reading the prompts counts as part of the time."""
    sizes = ["-npp", str(PROMPT), "-ntg", str(GENERATED), "-npl", str(SEQUENCES), "-c", str(SEQUENCES * 256)]
    program = [contest.llama_cpp.programs / "llama-batched-bench", "-m", contest.whole, "--output-format", "jsonl"]
    printed = subprocess.run([*program, *sizes, "-t", str(contest.llama_cpp.threads)], check=True, capture_output=True)
    (line,) = (line for line in (printed.stdout + printed.stderr).splitlines() if line.startswith(b"{"))
    seconds = {"`llama-batched-bench`": json.loads(line)["t"]}
    for memory in ("8GB", "2GB"):
        script = [sys.executable, Path(__file__).with_name("generate.py"), contest.model, memory]
        counts = map(str, (SEQUENCES, PROMPT, GENERATED))
        seconds[f"regraft, `--memory {memory}`"] = float(subprocess.check_output([*script, *counts]))
    print_heading(f"{SEQUENCES} sequences", "Tokens a second", "Against llama.cpp")
    for name, taken in seconds.items():
        print_row(name, f"{SEQUENCES * GENERATED / taken:.1f}", f"{next(iter(seconds.values())) / taken:.2f}×")


def memory(contest: Contest, _: argparse.Namespace) -> None:
    """On generated models with the widths of a 1.2B one."""
    from generated import llama, with_tokenizer

    print_heading("Blocks", "Tokens", *COLUMNS)
    folder, texts = contest.folder.parent, contest.calibration.with_name("tuning")
    for layers, tokens in ((2, 6_000), (6, 6_000), (2, 60_000)):
        text = ["--text", texts, "--no-self", "--max-tokens", str(tokens)]
        command = [REGRAFT, "quantize", with_tokenizer(llama(folder, layers, None)), "--to", "Q4_K_M", *text]
        costs = estimated_and_measured([*command, "--memory", MEMORY, "-o", folder / "depth", "--overwrite"])
        print_row(str(layers), f"{tokens:,}", *costs.cells)
    shutil.rmtree(folder / "depth")


if __name__ == "__main__":
    parts = {function.__name__: function for function in (quantizing, generating, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where `make texts` wrote the texts")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where the Makefile put them")
    parser.add_argument("--earlier", type=Path, help="an environment with an earlier regraft, to run beside this one")
    parser.add_argument("--chunks", type=int, default=4, help="of each kind of text, to judge the files by")
    given = parser.parse_args()
    root, peers = given.folder.resolve(), given.peers.resolve()
    native = LlamaCpp(peers / "native/bin", peers / "converter", 2)
    print_machine()
    for part in given.parts:
        parts[part](
            Contest(root / "smollm", downloaded(MODELS["smollm"]), native, root / "texts/calibration.txt"), given
        )
