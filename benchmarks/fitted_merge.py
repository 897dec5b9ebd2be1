"""What `merge --text` keeps of its parents, beside mergekit's recipes. Stock transformers judges on new examples."""

import argparse
import json
import shutil
import sys
from functools import cache
from pathlib import Path

import torch
import yaml
from generated import LAYERS, llama, with_tokenizer
from harness import REGRAFT, print_machine, run_once
from hub import downloaded
from text_aware import BASE as PRETRAINED
from text_aware import answers, divergence
from transformers import logging

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import skills

PARTS = ("skills", "sweep", "broad", "memory")
SWEEP = {
    "linear": [{"weight": 0.25}],
    "task_arithmetic": [{"weight": weight} for weight in (0.15, 0.35, 0.5)],
    "ties": [{"weight": 1.0, "density": 0.2, "lambda": 0.5}, {"weight": 1.0, "density": 0.6, "lambda": 0.5}],
    "dare_ties": [{"weight": weight, "density": 0.5} for weight in (0.25, 0.5)],
}
LINEAR_WEIGHTS = (0.6, 0.7, 0.8, 0.9)
JUDGED_ARTICLES, ARTICLE_TOKENS = 24, 100
MEMORY = "3GB"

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


def fitted_skills(folder: Path, options: list[str]) -> None:
    prepared = {skill: skills.prepare(folder, skill) for skill in skills.SKILLS}
    parents = [f"{skills.BASE}+{adapter}" for adapter, _ in prepared.values()]
    texts = [argument for _, prompts in prepared.values() for argument in ("--text", prompts)]
    output = folder / "fitted"
    seconds, peak = run_once([REGRAFT, "merge", *parents, "--base", skills.BASE, *texts, "-o", output, *options])
    print(f"\nThe merge took {seconds:.0f} s and {peak / 1e6:,.0f} MB.", flush=True)
    print_header()
    alone = [skills.exact_answers(skills.load(skills.BASE, prepared[skill][0]), skill) for skill in skills.SKILLS]
    print_row("Each parent on its own skill", alone, None)
    model = skills.load(output)
    print_row("`regraft merge --text`", exact_answers(model), divergence(model, chat_reference()))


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


@torch.no_grad()
def broad_text(folder: Path, news: Path, options: list[str]) -> None:
    articles = news.read_text(errors="replace").splitlines()
    (folder / "news.txt").write_text("\n".join(articles[JUDGED_ARTICLES:]))
    output, texts = folder / "broad", ["--text", folder / "news.txt", "--text", "self"]
    seconds, _ = run_once(
        [REGRAFT, "merge", PRETRAINED, skills.BASE, *texts, "--files-from", skills.BASE, "-o", output, *options]
    )
    print(f"\nThe merge took {seconds:.0f} s.\n\n| | KL on news | KL on chat | Mean |\n|---|---|---|---|", flush=True)
    model = skills.load(PRETRAINED)
    rows = [
        torch.tensor([[0, *skills.TOKENIZER(text).input_ids[:ARTICLE_TOKENS]]]) for text in articles[:JUDGED_ARTICLES]
    ]
    news_reference = [(ids, model(ids).logits[0].log_softmax(-1)) for ids in rows]

    def judged(name: str, merged: torch.nn.Module) -> float:
        on_news, on_chat = divergence(merged, news_reference), divergence(merged, chat_reference())
        print(f"| {name} | {on_news:.4f} | {on_chat:.4f} | {(on_news + on_chat) / 2:.4f} |", flush=True)
        return (on_news + on_chat) / 2

    fitted = judged("`regraft merge --text`", skills.load(output))
    first, second = (skills.load(name).state_dict() for name in (PRETRAINED, skills.BASE))
    linear = []
    for weight in LINEAR_WEIGHTS:
        model.load_state_dict({name: torch.lerp(tensor, second[name], weight) for name, tensor in first.items()})
        linear.append(judged(f"Linear, {weight} of the Instruct model", model))
    print(f"\nAgainst the best linear weight: {fitted / min(linear):.2f}")


def within_memory(folder: Path, options: list[str]) -> None:
    base, *parents = (with_tokenizer(llama(folder.parent, LAYERS, lora)) for lora in (None, 1, 2))
    texts = []
    for model, skill in zip((base, *parents), skills.SKILLS, strict=False):
        lines = (json.dumps({"text": " ".join(example)}) for example in skills.examples(skill)["merge"][:12])
        texts.append(folder / f"{model.name}.jsonl")
        texts[-1].write_text("\n".join(lines))
    command = [REGRAFT, "merge", *parents, "--base", base, "--fit", "layers", "--memory", MEMORY]
    command += ["--base-text", texts[0], "--text", texts[1], "--text", texts[2]]
    seconds, peak = run_once([*command, "-o", folder / "large", *options])
    shutil.rmtree(folder / "large")
    print(f"\nTwo 1.2B models and their base under --memory {MEMORY}: {seconds:.0f} s, peak {peak / 1e6:,.0f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the adapters and the generated models are kept")
    parser.add_argument("--mergekit", type=Path, help="a virtual environment that has mergekit, for the sweep")
    parser.add_argument("--news", type=Path, help="news articles, one on each line, for the broad text")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    logging.disable_progress_bar()
    print_machine()
    kept, shared = given.folder.resolve() / "fit", ["--overwrite", "--device", given.device]
    kept.mkdir(parents=True, exist_ok=True)
    if "skills" in given.parts:
        fitted_skills(kept, shared)
    if "sweep" in given.parts and given.mergekit:
        mergekit_sweep(kept, given.mergekit)
    if "broad" in given.parts and given.news:
        broad_text(kept, given.news, shared)
    if "memory" in given.parts:
        within_memory(kept, shared)
