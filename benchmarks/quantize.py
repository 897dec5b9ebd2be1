"""`regraft quantize` against llama.cpp's converter and `llama-quantize`: how close to the model, and how fast.

`llama-perplexity` is the judge of every file. It gives the mean KL divergence from the unquantized model.
"""

import argparse
import inspect
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from harness import REGRAFT, Command, print_machine, print_table, race, run_once, warm
from hub import downloaded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION_CHARACTERS = 38_000
"""About 8,000 tokens of news."""
CONTEXT, CHUNKS = 512, 8
"""`llama-perplexity` scores the second half of each chunk."""


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    converter: Path
    threads: int

    def convert(self, model: Path, file: Path, dtype: str) -> Command:
        return [sys.executable, self.converter / "convert_hf_to_gguf.py", model, "--outtype", dtype, "--outfile", file]

    def quantize(self, whole: Path, file: Path, mix: str, *options: str | Path) -> Command:
        return [self.programs / "llama-quantize", *options, whole, file, mix, str(self.threads)]

    def read(self, program: str, file: Path, text: Path, *options: str | Path) -> str:
        command = [self.programs / program, "-m", file, "-f", text, "-c", str(CONTEXT), "-t", str(self.threads)]
        done = subprocess.run([*command, *options], check=True, capture_output=True, text=True)
        return done.stdout + done.stderr

    def save_logits(self, file: Path, text: Path) -> None:
        self.read("llama-perplexity", file, text, "--chunks", str(CHUNKS), "--kl-divergence-base", f"{text}.logits")

    def divergence(self, file: Path, text: Path) -> float:
        log = self.read("llama-perplexity", file, text, "--kl-divergence-base", f"{text}.logits", "--kl-divergence")
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", log)[1])


def closeness(folder: Path, peer: LlamaCpp, news: Path, mixes: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, whole, imatrix = downloaded(MODEL), folder / "F32.gguf", folder / "imatrix.gguf"
    articles = news.read_text().splitlines(keepends=True)
    calibration, domains = folder / "calibration.txt", [folder / "news.txt", folder / "code.txt"]
    calibration.write_text("".join(articles)[:CALIBRATION_CHARACTERS])
    domains[0].write_text("".join(articles[len(articles) // 2 :]))
    domains[1].write_text(inspect.getsource(textwrap) + inspect.getsource(shlex))
    run_once(peer.convert(model, whole, "f32"))
    peer.read("llama-imatrix", whole, calibration, "--no-ppl", "-o", imatrix)
    for domain in domains:
        peer.save_logits(whole, domain)

    print("\n| Type | Made by | Size | KL on news | KL on code |\n|---|---|---|---|---|")
    file = folder / "out/model.gguf"
    for mix in mixes:
        ours = [REGRAFT, "quantize", model, "--to", mix, "-o", file.parent]
        commands = {
            "llama-quantize --imatrix": peer.quantize(whole, file, mix, "--imatrix", imatrix),
            "regraft --text FILE": [*ours, "--text", calibration],
            "regraft --text self": [*ours, "--text", "self"],
            "llama-quantize": peer.quantize(whole, file, mix),
            "regraft": ours,
        }
        first: list[float] = []
        for name, command in commands.items():
            shutil.rmtree(file.parent, ignore_errors=True)
            file.parent.mkdir()
            run_once(command)
            divergences = [peer.divergence(file, domain) for domain in domains]
            first = first or divergences
            cells = (f"{kl:.4f} ({kl / theirs:.2f})" for kl, theirs in zip(divergences, first, strict=True))
            print(f"| {mix} | `{name}` | {file.stat().st_size:,} | {' | '.join(cells)} |", flush=True)


def speed(folder: Path, peer: LlamaCpp, repeats: int) -> None:
    from generated import LAYERS, llama, with_tokenizer

    model, outputs = with_tokenizer(llama(folder, LAYERS, None)), folder / "quantized"
    whole, theirs, ours = outputs / "BF16.gguf", outputs / "Q4_K_M.gguf", outputs / "regraft"
    steps = (peer.convert(model, whole, "bf16"), peer.quantize(whole, theirs, "Q4_K_M"))
    commands = {
        "regraft": [REGRAFT, "quantize", model, "--to", "Q4_K_M", "-o", ours],
        "the converter, then llama-quantize": ["sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)],
    }
    run_once([*commands["regraft"], "--dry-run"])  # The first run after installing compiles the kernels.
    print_table(race(commands, outputs, repeats, lambda: warm(model)), "regraft")
    print("\n| Relative error of the weights | regraft | llama-quantize |\n|---|---|---|")
    for kind, errors in weight_errors(whole, ours / "model.gguf", theirs).items():
        print(f"| {kind} | {errors[0]:.3%} | {errors[1]:.3%} |")


def weight_errors(whole: Path, *files: Path) -> dict[str, list[float]]:
    """For each type, on the first rows of every tensor, as the `gguf` package decodes them."""
    import gguf
    import numpy as np

    listed = [{tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors} for file in (whole, *files)]
    sums: dict[str, np.ndarray] = {}
    for name in (name for name, tensor in listed[0].items() if len(tensor.shape) > 1):
        (kind,) = {tensors[name].tensor_type.name for tensors in listed[1:]}
        exact, *rounded = (gguf.dequantize(tensors[name].data[:64], tensors[name].tensor_type) for tensors in listed)
        squares = [np.square(values).sum() for values in (exact, *(values - exact for values in rounded))]
        sums[kind] = sums.get(kind, 0) + np.array(squares, np.float64)
    return {kind: np.sqrt(total[1:] / total[0]).tolist() for kind, total in sorted(sums.items())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to keep the models")
    parser.add_argument("--llama", type=Path, required=True, help="an environment that has llama.cpp's programs")
    parser.add_argument("--converter", type=Path, required=True, help="the folder of convert_hf_to_gguf.py")
    parser.add_argument("--text", type=Path, help="news, an article on each line; without it, only speed is measured")
    parser.add_argument("--mixes", nargs="+", default=["Q4_K_M", "Q4_0"])
    parser.add_argument("--repeats", type=int, default=3, help="of the timed runs")
    parser.add_argument("--threads", type=int, default=2, help="of llama.cpp")
    arguments = parser.parse_args()
    llama_cpp = LlamaCpp(arguments.llama.resolve() / "bin", arguments.converter.resolve(), arguments.threads)
    print_machine()
    if arguments.text:
        closeness(arguments.folder.resolve() / "closeness", llama_cpp, arguments.text, arguments.mixes)
    if arguments.repeats:
        speed(arguments.folder.resolve(), llama_cpp, arguments.repeats)
