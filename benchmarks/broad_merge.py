"""A pretrained model merged with its Instruct model, from 60 openings of documents and 60 one-line chat prompts.

Stock transformers gives the KL divergence from the first on other such openings, and from the second on its own answers
to other such prompts. The peer is the best linear merge, chosen on the judge's own text.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from costs import COLUMNS, estimated_and_measured
from harness import REGRAFT, print_heading, print_machine, print_row
from hub import downloaded
from text_aware import answers, divergence
from texts import KINDS
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

FITTED, JUDGED, OPENING = 60, 24, 500
LINEAR_WEIGHTS = (0.5, 0.6, 0.7, 0.8, 0.9)


def _alpaca(peers: Path) -> Iterator[str]:
    rows = json.loads((peers / "texts/data/alpaca_en_demo.json").read_text())
    return (row["instruction"] for row in rows if not row["input"])


def _chats(peers: Path) -> Iterator[str]:
    rows = json.loads((peers / "texts/data/kto_en_demo.json").read_text())
    return (row["messages"][0]["content"] for row in rows)


def _preferences(peers: Path) -> Iterator[str]:
    rows = json.loads((peers / "texts/data/dpo_en_demo.json").read_text())
    return (turn["value"] for row in rows for turn in row["conversations"][:1] if turn["from"] == "human")


def _wikipedia(peers: Path) -> Iterator[str]:
    """There are only 30 articles, so each gives three passages."""
    for article in (peers / "texts/data/wiki_demo.txt").read_text().splitlines():
        sentences = article.split(". ")
        yield from (". ".join(sentences[part * len(sentences) // 3 :]) for part in range(3))


PAIRS = {"wikipedia": (_wikipedia, _preferences), "code": (KINDS["code"], _chats), "web": (KINDS["web"], _alpaca)}
"""The sources of the documents and of the prompts. Settings may be chosen only on `web`."""


def texts_of(pair: str, peers: Path) -> tuple[list[str], list[str]]:
    openings = [document[:OPENING] for document in PAIRS[pair][0](peers) if len(document) >= OPENING]
    prompts = [prompt for prompt in PAIRS[pair][1](peers) if "\n" not in prompt and len(prompt) < 300]
    return list(dict.fromkeys(openings))[: FITTED + JUDGED], list(dict.fromkeys(prompts))[: FITTED + JUDGED]


def merged(folder: Path, parents: list[Path], texts: tuple[list[str], list[str]], options: list[str]) -> Path:
    files = folder / "openings.jsonl", folder / "prompts.jsonl"
    rows = [{"text": one} for one in texts[0]], [{"messages": [{"role": "user", "content": one}]} for one in texts[1]]
    for file, listed in zip(files, rows, strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in listed[:FITTED]))
    command = [REGRAFT, "merge", *parents, "--text", files[0], "--text", files[1], "--files-from", parents[1]]
    print_heading("", *COLUMNS)
    print_row("`regraft merge --text`", *estimated_and_measured([*command, *options, "-o", folder / "merged"]).cells)
    return folder / "merged"


@torch.no_grad()
def judge(output: Path, parents: list[Path], texts: tuple[list[str], list[str]], dtype: torch.dtype) -> None:
    def load(folder: Path) -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    tokenizer, model = AutoTokenizer.from_pretrained(parents[0]), load(parents[0])
    rows = [torch.tensor([[tokenizer.bos_token_id, *ids]]) for ids in tokenizer(texts[0][FITTED:]).input_ids]
    references = [[(ids, model(ids).logits[0].float().log_softmax(-1)) for ids in rows]]
    references.append(answers(load(parents[1]), texts[1][FITTED:]))

    def judged(name: str, candidate: torch.nn.Module) -> float:
        each = [divergence(candidate, reference) for reference in references]
        print_row(name, *(f"{one:.4f}" for one in (*each, sum(each) / 2)))
        return sum(each) / 2

    print_heading("", "KL on openings", "KL on chat", "Mean")
    fitted, linear = judged("`regraft merge --text`", load(output)), []
    first, second = (load(parent).state_dict() for parent in parents)
    for weight in LINEAR_WEIGHTS:
        model.load_state_dict({name: torch.lerp(tensor, second[name], weight) for name, tensor in first.items()})
        linear.append(judged(f"Linear, {weight} of the Instruct model", model))
        if linear[-1] > min(linear):  # The mean has one minimum.
            break
    print(f"\nAgainst the best linear weight: {fitted / min(linear):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the merge")
    parser.add_argument("--size", default="135M", help="of SmolLM2")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=["wikipedia", "code"])
    parser.add_argument("--options", type=str.split, default=[], help="for regraft, as in --options='--memory 4GB'")
    parser.add_argument("--judge-in", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where `make texts` put the packages")
    given = parser.parse_args()
    logging.disable_progress_bar()
    print_machine()
    models = [downloaded(f"HuggingFaceTB/SmolLM2-{given.size}{tuning}") for tuning in ("", "-Instruct")]
    for name in given.pairs:
        print(f"\n{name}")
        both, scratch = texts_of(name, given.peers), given.folder / f"broad-{given.size}-{name}"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        merge = merged(scratch, models, both, given.options)
        judge(merge, models, both, getattr(torch, given.judge_in))
