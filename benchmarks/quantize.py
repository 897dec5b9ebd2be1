"""`regraft quantize` against llama.cpp with an imatrix, and against AutoRound: how close to the model, and how fast.

`llama-perplexity` is the judge of every file. It gives the KL divergence from the unquantized model on each kind of
text. The peers' files and all the judgements are kept, so a second run repeats only regraft's side.
"""

import argparse
import json
import shlex
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from harness import REGRAFT, Command, print_machine, print_table, race, run_once, warm
from hub import downloaded
from llama_cpp import CONTEXT, Closeness, Judge, LlamaCpp, digest, made
from texts import KINDS, write_texts

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "gpt2": "openai-community/gpt2",
}
BUDGET = "budget:"


@dataclass(frozen=True)
class Contest:
    folder: Path
    model: Path
    llama_cpp: LlamaCpp
    calibration: Path

    @property
    def whole(self) -> Path:
        return made(self.folder / "whole.gguf", lambda file: self.llama_cpp.convert(self.model, file))

    def with_imatrix(self, mix: str) -> Path:
        folder = self.folder / digest(self.calibration)
        imatrix = made(folder / "imatrix.gguf", lambda file: self.llama_cpp.imatrix(self.whole, self.calibration, file))
        return made(
            folder / f"{mix}.gguf", lambda file: self.llama_cpp.quantize(self.whole, file, mix, "--imatrix", imatrix)
        )

    def without_imatrix(self, mix: str) -> Path:
        return made(self.folder / f"{mix}.gguf", lambda file: self.llama_cpp.quantize(self.whole, file, mix))

    def by_autoround(self, environment: Path, mix: str, iterations: int) -> Path:
        """On the imatrix's text. Its guide recommends 0 iterations for most types, and 200 are its default."""
        folder = self.folder / digest(self.calibration) / f"autoround-{mix}-{iterations}"
        if not folder.exists():
            script, partial = Path(__file__).with_name("with_autoround.py"), folder.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            options = [mix, str(iterations), str(CONTEXT)]
            run_once([environment / "bin/python", script, self.model, self.calibration, partial, *options])
            partial.rename(folder)
        return next(folder.rglob("*.gguf"))

    def by_regraft(self, rungs: list[str], text: str, output: Path) -> Command:
        """`budget:MIX` stands for the size of llama.cpp's file of that mix."""
        sizes = [
            f"--budget={self.with_imatrix(rung.removeprefix(BUDGET)).stat().st_size}B"
            if rung.startswith(BUDGET)
            else f"--to={rung}"
            for rung in rungs
        ]
        texts = {"self": ["--text", "self"], "file": ["--text", self.calibration, "--no-self"], "none": ["--no-self"]}
        return [REGRAFT, "quantize", self.model, *sizes, *texts[text], "-o", output, "--overwrite"]

    def ladder(self, rungs: list[str], text: str, *, keep: bool) -> dict[str, Path]:
        """One run makes them all, and each is what a run of its own would write."""
        if sorted(rung.startswith(BUDGET) for rung in rungs) == [False, True]:  # regraft would make one file of these.
            return {rung: self.ladder([rung], text, keep=keep)[rung] for rung in rungs}
        output = self.folder / "regraft" / "-".join([text, *rungs])
        if not (keep and output.exists()):
            run_once(self.by_regraft(rungs, text, output))
        files = json.loads((output / "regraft.json").read_text())["result"]["files"]
        budgets_last = sorted(rungs, key=lambda rung: rung.startswith(BUDGET))
        return {rung: output / file["parts"][0] for rung, file in zip(budgets_last, files, strict=True)}


def convertible(name: str, folder: Path) -> Path:
    """GPT-2 is published with its attention masks, which llama.cpp's converter refuses, and transformers leaves out."""
    published, resaved = downloaded(MODELS[name]), folder / "model"
    if name != "gpt2":
        return published
    if not (resaved / "tokenizer.json").exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        for loader in (AutoModelForCausalLM, AutoTokenizer):
            loader.from_pretrained(published).save_pretrained(resaved)
    return resaved


def closeness(contest: Contest, texts: list[Path], arguments: argparse.Namespace) -> None:
    judge = Judge(contest.llama_cpp, contest.whole, arguments.chunks)
    columns = ["Type", "Made by", "Size", *(text.stem for text in texts), "Ratio", "99th percentile", "Same top token"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def row(rung: str, maker: str, file: Path, peers: list[Closeness] | None = None) -> list[Closeness]:
        """Ratios are to the peer's KL, and the last is their geometric mean."""
        scores = [judge.closeness(file, text) for text in texts]
        ratios = [one.divergence / peer.divergence for one, peer in zip(scores, peers or scores, strict=True)]
        cells = [f"{one.divergence:.4f} ({ratio:.2f})" for one, ratio in zip(scores, ratios, strict=True)]
        _, tail, same = map(statistics.fmean, zip(*scores, strict=True))
        cells += [f"{statistics.geometric_mean(ratios):.2f}", f"{tail:.3f}", f"{same:.1f}%"]
        print(f"| {rung} | {maker} | {file.stat().st_size:,} | {' | '.join(cells)} |", flush=True)
        return scores

    ladders = {text: contest.ladder(arguments.mixes, text, keep=arguments.keep) for text in arguments.texts}
    for rung in arguments.mixes:
        mix = rung.removeprefix(BUDGET)
        peers = row(mix, "`llama-quantize --imatrix`", contest.with_imatrix(mix))
        if "none" in arguments.texts:
            row(mix, "`llama-quantize`", contest.without_imatrix(mix), peers)
        for iterations in (
            arguments.iterations if arguments.autoround and mix.startswith("Q") else ()
        ):  # It has no IQ types.
            file = contest.by_autoround(arguments.autoround.resolve(), mix, iterations)
            row(mix, f"AutoRound, {iterations} iterations", file, peers)
        for text in arguments.texts:
            row(rung, f"regraft, text: {text}", ladders[text][rung], peers)


def fitted_speed(contest: Contest, mix: str, repeats: int) -> None:
    """Both sides read the same text."""
    outputs, peer = contest.folder / "timed", contest.llama_cpp
    whole, imatrix = outputs / "whole.gguf", outputs / "imatrix.gguf"
    steps = (
        peer.convert(contest.model, whole),
        peer.imatrix(whole, contest.calibration, imatrix),
        peer.quantize(whole, outputs / f"{mix}.gguf", mix, "--imatrix", imatrix),
    )
    commands = {"llama.cpp": in_turn(*steps), f"regraft, {mix}": contest.by_regraft([mix], "file", outputs / "regraft")}
    print_table(race(commands, outputs, repeats, lambda: warm(contest.model)), "llama.cpp")
    shutil.rmtree(outputs)


def in_turn(*commands: Command) -> Command:
    return ["sh", "-c", " && ".join(shlex.join(map(str, command)) for command in commands)]


def plain_speed(folder: Path, peer: LlamaCpp, repeats: int) -> None:
    from generated import LAYERS, llama, with_tokenizer

    model, outputs = with_tokenizer(llama(folder, LAYERS, None)), folder / "quantized"
    whole, theirs, ours = outputs / "BF16.gguf", outputs / "Q4_K_M.gguf", outputs / "regraft"
    steps = (peer.convert(model, whole), peer.quantize(whole, theirs, "Q4_K_M"))
    commands = {
        "regraft": [REGRAFT, "quantize", model, "--to", "Q4_K_M", "-o", ours],
        "the converter, then llama-quantize": in_turn(*steps),
    }
    outputs.mkdir(parents=True, exist_ok=True)
    run_once([*commands["regraft"], "--overwrite"])  # The first run after installing compiles the kernels.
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
    parser.add_argument("measure", choices=["closeness", "fitted-speed", "plain-speed"])
    parser.add_argument("--model", choices=MODELS, default="granite")
    parser.add_argument("--mixes", nargs="+", default=["Q4_K_M"], help=f"{BUDGET}MIX is --budget at that mix's size")
    parser.add_argument("--texts", nargs="+", choices=["self", "file", "none"], default=["self"], help="of regraft")
    parser.add_argument("--part", choices=["judged", "tuning"], default="judged", help="choose settings on `tuning`")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument(
        "--chunks", type=int, default=16, help=f"of each kind; each has {CONTEXT // 2 - 1} scored tokens"
    )
    parser.add_argument("--keep", action="store_true", help="judge the files that regraft wrote in an earlier run")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where the Makefile put them")
    parser.add_argument("--autoround", type=Path, help="an environment that has it")
    parser.add_argument("--iterations", type=int, nargs="+", default=[0, 200], help="of AutoRound")
    parser.add_argument("--repeats", type=int, default=3, help="of the timed runs")
    parser.add_argument("--threads", type=int, default=2, help="of llama.cpp")
    arguments = parser.parse_args()
    root, packages = arguments.folder.resolve(), arguments.peers.resolve()
    native = LlamaCpp(packages / "native/bin", packages / "converter", arguments.threads)
    print_machine()
    if arguments.measure == "plain-speed":
        plain_speed(root, native, arguments.repeats)
        raise SystemExit
    write_texts(root / "texts", packages)
    kept = root / arguments.model
    contest = Contest(kept, convertible(arguments.model, kept), native, root / "texts/calibration.txt")
    if arguments.measure == "closeness":
        closeness(contest, [root / "texts" / arguments.part / f"{kind}.txt" for kind in arguments.kinds], arguments)
    for timed_mix in arguments.mixes if arguments.measure == "fitted-speed" else ():
        fitted_speed(contest, timed_mix, arguments.repeats)
