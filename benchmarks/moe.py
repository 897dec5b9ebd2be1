"""A fitted mixture of the four skills beside `mergekit-moe`'s, from the same prompts. Stock transformers judges."""

import argparse
import shutil
import sys
from pathlib import Path

import yaml
from harness import REGRAFT, print_machine, run_once
from hub import downloaded
from transformers import logging

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import skills


def recipe_in(folder: Path, name: str, experts: list[dict], **settings: str) -> Path:
    recipe = {"base_model": str(downloaded(skills.BASE)), "dtype": "bfloat16", "experts": experts} | settings
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    return folder / f"{name}.yaml"


def main(folder: Path, mergekit: Path | None, device: str) -> None:
    scratch, with_text, with_prompts, alone = folder / "moe", [], [], []
    for skill in skills.SKILLS:
        adapter, text = skills.prepare(folder / "fit", skill)
        parent = skills.load(skills.BASE, adapter)
        alone.append(skills.exact_answers(parent, skill))
        parent.bfloat16().save_pretrained(scratch / skill)
        skills.TOKENIZER.save_pretrained(scratch / skill)
        prompts = [prompt for prompt, _ in skills.examples(skill)["merge"]]
        with_text.append({"source_model": str(scratch / skill), "text": str(text)})
        with_prompts.append({"source_model": str(scratch / skill), "positive_prompts": prompts})
    out = scratch / "out"
    prompted = recipe_in(scratch, "prompted", with_prompts, gate_mode="hidden", architecture="mixtral")
    commands = {
        "`regraft moe`, fitted": [
            REGRAFT,
            "moe",
            recipe_in(scratch, "fitted", with_text),
            "-o",
            out,
            "--device",
            device,
        ],
        "`regraft moe`, `hidden`": [REGRAFT, "moe", prompted, "-o", out, "--device", device],
    }
    if mergekit:
        commands["`mergekit-moe`, `hidden`"] = [mergekit / "bin/mergekit-moe", prompted, out, "--device", device]

    def print_row(name: str, exact: list[float], cost: str) -> None:
        shares = " | ".join(f"{share:.1%}" for share in (*exact, sum(exact) / len(exact)))
        print(f"| {name} | {shares} | {cost} |", flush=True)

    print(f"\n| | {' | '.join(skills.SKILLS)} | Mean | Cost |\n{'|---' * (len(skills.SKILLS) + 3)}|")
    print_row("Each parent on its own skill", alone, "")
    for name, command in commands.items():
        shutil.rmtree(out, ignore_errors=True)
        seconds, peak = run_once(command)
        model = skills.load(out)
        exact = [skills.exact_answers(model, skill) for skill in skills.SKILLS]
        print_row(name, exact, f"{seconds:.0f} s, {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the adapters and the models are kept")
    parser.add_argument("--mergekit", type=Path, help="a virtual environment that has mergekit")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    logging.disable_progress_bar()
    print_machine()
    main(given.folder.resolve(), given.mergekit, given.device)
