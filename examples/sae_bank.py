"""From a model and some text to a vec bank and a score: train an SAE on distilgpt2, scan, bank, and score."""

import argparse
import json
import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import regraft

MODEL, SAE = "distilbert/distilgpt2", "sae/h.2"


def command(folder: Path, line: str) -> None:
    print(f"\n$ regraft {line}", flush=True)
    subprocess.run([sys.executable, "-m", "regraft", *shlex.split(line)], cwd=folder, check=True)


def score(folder: Path, name: str, texts: dict[int, str]) -> float:
    rows = (json.dumps({"feature": feature, "text": text}) + "\n" for feature, text in texts.items())
    (folder / name).write_text("".join(rows))
    result = regraft.sae_score(MODEL, folder / SAE, folder / "bank", texts=folder / name)
    print(f"   {name}: norm_act {result.norm_act:.3f}, first among all features for {result.rank1_frac:.1%}")
    return result.norm_act


def main(folder: Path, trainer: Path) -> None:
    # The corpus is the language reference that comes with Python, a topic to a line.
    documents = [" ".join(topic.split()) for topic in topics.values()]
    (folder / "corpus.txt").write_text("\n".join(documents), encoding="utf-8")
    print(f"Training an SAE on {MODEL}", flush=True)
    script = Path(__file__).with_name("train_sae.py")
    subprocess.run([trainer, script, MODEL, folder / "corpus.txt", folder / SAE], check=True)

    command(folder, f"sae scan {MODEL} {SAE} --text corpus.txt -o scan --overwrite")
    command(folder, f"sae bank {SAE} scan --tokenizer {MODEL} -o bank --overwrite")
    command(folder, "verify bank")
    held_out = regraft.Bank(folder / "bank").held_out
    command(folder, f"sae show {SAE} scan --tokenizer {MODEL} --feature {held_out[0]} --top 4")

    print(f"\nScoring texts for the {len(held_out)} held-out features")
    shown = regraft.sae_show(folder / SAE, folder / "scan", tokenizer=MODEL, feature=held_out, top=1)
    best = {top.feature: top.windows[0].text for top in shown.features}
    words, chooser = " ".join(documents).split(), random.Random(0)
    starts = {feature: chooser.randrange(len(words) - 24) for feature in held_out}
    high = score(folder, "top-windows.jsonl", best)
    low = score(folder, "random-passages.jsonl", {key: " ".join(words[at : at + 24]) for key, at in starts.items()})
    command(folder, f"sae score {MODEL} {SAE} bank --texts top-windows.jsonl")
    if not (0.9 < high < 1.1 and low < high / 2):
        sys.exit("The corpus's own top windows should score near 1, and random text far lower.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, default=Path(sys.prefix), help="an environment that has eai-sparsify")
    parser.add_argument("--folder", type=Path, help="keep the files here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kept = arguments.folder or Path(scratch)
        kept.mkdir(parents=True, exist_ok=True)
        main(kept, arguments.peer / "bin" / "python")
