"""What `merge --text` keeps of its parents, beside mergekit's recipes. Stock transformers judges on new examples."""

import argparse
import shutil
import sys
from functools import cache
from pathlib import Path

import torch
import yaml
from costs import COLUMNS, estimated_and_measured
from harness import REGRAFT, print_machine, run_once
from hub import downloaded
from text_aware import answers, divergence
from transformers import logging

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import skills

PARTS = ("skills", "sweep")
SWEEP = {
    "linear": [{"weight": 0.25}],
    "task_arithmetic": [{"weight": weight} for weight in (0.15, 0.35, 0.5)],
    "ties": [{"weight": 1.0, "density": 0.2, "lambda": 0.5}, {"weight": 1.0, "density": 0.6, "lambda": 0.5}],
    "dare_ties": [{"weight": weight, "density": 0.5} for weight in (0.25, 0.5)],
}

chat_reference = cache(answers)


def print_header() -> None:
    print(
        f"\n| | {' | '.join(skills.SKILLS)} | Mean | KL from the base on chat |\n{'|---' * (len(skills.SKILLS) + 3)}|"
    )


def exact_answers(model: torch.nn.Module) -> list[float]:
    return [skills.exact_answers(model, skill) for skill in skills.SKILLS]


def print_row(name: str, exact: list[float], drift: float | None) -> None:
    shares = " | ".join(f"{share:.1%}" for share in (*exact, sum(exact) / len(exact)))
    print(f"| {name} | {shares} | {'' if drift is None else f'{drift:.3f}'} |", flush=True)


def fitted_skills(folder: Path, options: list[str], earlier: Path | None) -> None:
    prepared = {skill: skills.prepare(folder, skill) for skill in skills.SKILLS}
    parents = [f"{skills.BASE}+{adapter}" for adapter, _ in prepared.values()]
    texts = [argument for _, prompts in prepared.values() for argument in ("--text", prompts)]
    job = ["merge", *parents, "--base", skills.BASE, *texts, *options, "-o"]
    outputs = {"`regraft merge --text`": folder / "fitted"}
    costs = estimated_and_measured([REGRAFT, *job, folder / "fitted"])
    print(f"\n{', '.join(map(': '.join, zip(COLUMNS, costs.cells, strict=True)))}", flush=True)
    if earlier:
        outputs["the earlier regraft"] = folder / "earlier"
        seconds, peak = run_once([earlier / "bin/regraft", *job, folder / "earlier"])
        print(
            f"The earlier regraft: {seconds:.0f} s ({seconds / costs.seconds:.2f}×), {peak / 1e6:,.0f} MB", flush=True
        )
    print_header()
    alone = [skills.exact_answers(skills.load(skills.BASE, prepared[skill][0]), skill) for skill in skills.SKILLS]
    print_row("Each parent on its own skill", alone, None)
    for name, output in outputs.items():
        model = skills.load(output)
        print_row(name, exact_answers(model), divergence(model, chat_reference()))


def mergekit_sweep(folder: Path, mergekit: Path) -> None:
    """The best of each method is chosen on the judge's own examples, which favours it."""
    scratch, base = folder / "sweep", str(downloaded(skills.BASE))
    for skill in skills.SKILLS:
        skills.load(skills.BASE, skills.prepare(folder, skill)[0]).save_pretrained(scratch / skill)
    print_header()
    for method, settings in SWEEP.items():
        for parameters in settings:
            recipe = {"merge_method": method, "parameters": parameters, "dtype": "float32"}
            recipe["models"] = [{"model": str(scratch / skill)} for skill in skills.SKILLS]
            (scratch / "recipe.yaml").write_text(
                yaml.safe_dump(recipe if method == "linear" else recipe | {"base_model": base})
            )
            run_once([mergekit / "bin/mergekit-yaml", scratch / "recipe.yaml", scratch / "out", "--no-copy-tokenizer"])
            model = skills.load(scratch / "out")
            listed = ", ".join(f"{name} {value}" for name, value in parameters.items())
            print_row(f"mergekit `{method}`, {listed}", exact_answers(model), divergence(model, chat_reference()))
    shutil.rmtree(scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the adapters are kept")
    parser.add_argument("--mergekit", type=Path, help="a virtual environment that has mergekit, for the sweep")
    parser.add_argument("--earlier", type=Path, help="an environment with an earlier regraft, to time beside this one")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    logging.disable_progress_bar()
    print_machine()
    kept, shared = given.folder.resolve() / "fit", ["--overwrite", "--device", given.device]
    kept.mkdir(parents=True, exist_ok=True)
    if "skills" in given.parts:
        fitted_skills(kept, shared, given.earlier)
    if "sweep" in given.parts and given.mergekit:
        mergekit_sweep(kept, given.mergekit)
