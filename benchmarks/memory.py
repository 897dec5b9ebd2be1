"""Whether `--memory` is kept: each command runs under the size that its own refusal names, on real models."""

import argparse
import json
import re
import shutil
import subprocess
from pathlib import Path

import torch
from exact import plant
from harness import REGRAFT, Command, print_machine, run_once
from hub import downloaded
from sae import corpus, save_sae

MODELS = {
    "base": "HuggingFaceTB/SmolLM2-135M",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "distilbert/distilgpt2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
# Each may read what an earlier one wrote. A command that writes gets its name as its output.
COMMANDS = {
    "diff": "diff base chat",
    "extract": "extract base chat --rank 16 -o",
    "extract --exact": "extract base planted --exact -o",
    "extract --budget": "extract base chat --budget 10MB -o",
    "extract --text": "extract base chat --rank 8 --text text --max-tokens 1500 -o",
    "apply": "apply base extract -o",
    "adapter resize": "adapter resize extract --rank 4 -o",
    "merge, ties": "merge chat planted --base base --method ties --set density=0.5 -o",
    "merge, karcher": "merge chat planted base --method karcher -o",
    "merge --text": "merge base chat --text text --text text --trials 1 --max-tokens 1500 -o",
    "quantize --text": "quantize chat --to Q4_K_M --text text --max-tokens 1500 -o",
    "prune": "prune chat --layers 28 --text text --max-tokens 1500 -o",
    "compare": "compare base chat --text text --max-tokens 1500",
    "compare --text self": "compare base chat",
    "calibrate, a classifier": "calibrate sst2 --data rows -o",
    "calibrate, a language model": "calibrate base --data rows -o",
    "soup": "soup base chat --data rows --weights 1,1 -o",
    "transplant": "transplant base gpt2 --text text --max-tokens 1500 -o",
    "audit": "audit base gpt2 transplant --text text --max-tokens 1500",
    "sae scan": "sae scan gpt2 features --layer 1 --text text -o",
    "sae bank": "sae bank features sae-scan --tokenizer gpt2 -o",
}


def inputs_in(folder: Path) -> dict[str, Path]:
    paths = {name: downloaded(repo) for name, repo in MODELS.items()}
    paths |= {name: folder / name for name in ("planted", "features", "rows")} | {"text": corpus(folder, 16)}
    plant(paths["base"], paths["planted"])
    save_sae(paths["features"], torch.randn(12_288, 768) / 768**0.5)
    lines = paths["text"].read_text(encoding="utf-8").splitlines()
    rows = [{"text": line, "prompt": line, "choices": ["no", "yes"], "label": at % 2} for at, line in enumerate(lines)]
    paths["rows"].write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths


def named_size(command: Command) -> str:
    refusal = subprocess.run([*command, "--memory", "1MB"], capture_output=True, text=True).stderr
    return re.search(r"with\s+--memory\s+(\S+)\.", refusal)[1]


def main(folder: Path, only: list[str]) -> None:
    paths = inputs_in(folder)
    print("\n| | The size that it names | Peak memory under it |\n|---|---|---|")
    for name, line in COMMANDS.items():
        first, *words = line.split()
        output = folder / "outputs" / "-".join(re.findall(r"\w+", name))
        command = [REGRAFT, first, *(paths.get(word, word) for word in words), *[output] * line.endswith("-o")]
        paths[output.name] = output
        if name in only:
            shutil.rmtree(output, ignore_errors=True)
            size = named_size([*command, "--device", "cpu"])
            _, peak = run_once([*command, "--device", "cpu", "--memory", size])
            print(f"| `{name}` | {size} | {peak / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated files are kept; it needs 4 GB")
    parser.add_argument("--only", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    arguments = parser.parse_args()
    print_machine()
    (data := arguments.folder.resolve() / "memory").mkdir(parents=True, exist_ok=True)
    main(data, arguments.only)
