"""`regraft transplant` beside mergekit-tokensurgeon, and the memory that `regraft audit` takes.

`speed` gives SmolLM2-135M GPT-2's tokenizer with each tool, and keeps the outputs, which `quality` has stock
transformers score. The other parts stand alone.
"""

import argparse
import math
import random
from pathlib import Path

import torch
from harness import REGRAFT, print_machine, print_table, race, run_once, warm
from hub import downloaded
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, logging

SMOL, GPT2, DISTIL = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "distilbert/distilgpt2"
PEER = "mergekit-tokensurgeon"
OURS = {"default": [], "ridge": ["--method", "ridge"], "omp": ["--method", "omp", "--k", "64"]}
PASSAGES, CHARACTERS = 100, 1000
SAMPLED_TOKENS = 512


def speed(folder: Path, peer: Path) -> None:
    base, donor, out = downloaded(SMOL), downloaded(GPT2), folder / "timed"
    ours = [REGRAFT, "transplant", base, donor, "--device", "cpu"]
    commands = {PEER: [peer, base, donor, out / PEER]}
    commands |= {name: [*ours, "-o", out / name, *options] for name, options in OURS.items()}
    print_table(race(commands, out, 1, before=lambda: warm(base, donor)), reference=PEER)


@torch.no_grad()
def bits_per_byte(folder: Path, passages: list[str]) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, nats = AutoTokenizer.from_pretrained(folder), 0.0
    for passage in passages:
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(passage, add_special_tokens=False).input_ids]])
        nats += float(model(ids, labels=ids).loss) * (ids.shape[1] - 1)
    return nats / math.log(2) / sum(len(passage.encode()) for passage in passages)


def quality(folder: Path, text: Path) -> None:
    lines = [line.strip() for line in text.read_text(encoding="utf-8").splitlines() if line.strip()]
    passages = [line[:CHARACTERS] for line in random.Random(0).sample(lines, min(PASSAGES, len(lines)))]

    def made(name: str, base: str, donor: str, *options: str) -> Path:
        run_once([REGRAFT, "transplant", downloaded(base), downloaded(donor), "-o", folder / name, *options])
        return folder / name

    def table(base: str, outputs: dict[str, Path]) -> None:
        before, first = bits_per_byte(downloaded(base), passages), None
        print(f"\n| {base}, at {before:.3f} | Bits per byte | Rise | Against the first |\n|---|---|---|---|")
        for name, output in outputs.items():
            rise = bits_per_byte(output, passages) - before
            first = first or rise
            print(f"| {name} | {before + rise:.3f} | {rise:.3f} | {rise / first:.2f} |", flush=True)

    mean = ("--overwrite", "--method", "mean")
    timed = {name: folder / "timed" / name for name in (PEER, "default", "omp")}
    table(SMOL, timed | {"mean": made("smol-mean", SMOL, GPT2, *mean)})
    distil = {"mean": made("distil-mean", DISTIL, SMOL, *mean), "default": made("distil", DISTIL, SMOL, "--overwrite")}
    table(DISTIL, distil)


def save_generated(folder: Path, tokens: list[str], embedding: torch.Tensor) -> Path:
    """A Llama with this vocabulary and one thin layer, tied."""
    sizes = {"vocab_size": len(tokens), "hidden_size": embedding.shape[1], "intermediate_size": 8, "head_dim": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, architectures=["LlamaForCausalLM"], **sizes)
    with torch.device("meta"):
        shapes = {
            name: parameter.shape for name, parameter in AutoModelForCausalLM.from_config(config).named_parameters()
        }
    tensors = {name: torch.ones(shape, dtype=embedding.dtype) for name, shape in shapes.items() if "embed" not in name}
    config.save_pretrained(folder)
    save_file(tensors | {"model.embed_tokens.weight": embedding}, folder / "model.safetensors", {"format": "pt"})

    ids = {token: index for index, token in enumerate(tokens)}
    splits = ((token[:place], token[place:]) for token in tokens for place in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    backend = Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[0]).save_pretrained(folder)
    return folder


def residual(folder: Path, peer: Path) -> None:
    """A base that holds the donor's own shared rows gets, as each new row, what the atoms make of the donor's."""
    ids, known = (AutoTokenizer.from_pretrained(downloaded(name)).get_vocab() for name in (GPT2, SMOL))
    rows = load_file(downloaded(GPT2) / "model.safetensors")["wte.weight"]
    shared = sorted(ids.keys() & known.keys(), key=known.__getitem__)
    new = random.Random(0).sample(sorted(ids.keys() - known.keys()), SAMPLED_TOKENS)
    base, donor = (
        save_generated(folder / name, tokens, rows[[ids[token] for token in tokens]])
        for name, tokens in (("shared-rows", shared), ("all-rows", shared + new))
    )
    out, wanted = folder / "residual", rows[[ids[token] for token in new]]
    ours = [REGRAFT, "transplant", base, donor, "-o", out / "omp", *OURS["omp"]]
    race({PEER: [peer, base, donor, out / PEER], "omp": ours}, out, 1)
    print(f"\n| 64 atoms | Mean relative residual on {SAMPLED_TOKENS} new tokens |\n|---|---|")
    for name in (PEER, "omp"):
        new_rows = load_file(next((out / name).glob("*.safetensors")))["model.embed_tokens.weight"][len(shared) :]
        print(f"| {name} | {((new_rows - wanted).norm(dim=1) / wanted.norm(dim=1)).mean():.3f} |")


def memory(folder: Path, tokens: int = 256_000, width: int = 4096) -> None:
    """Byte-level BPEs that share about half of their tokens."""

    def vocabulary(seed: int) -> list[str]:
        chooser, distinct = random.Random(0), dict.fromkeys(["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
        stems = list("Ġabcdefghijklmnopqrstuvwxyz")
        while len(distinct) < tokens:
            if len(distinct) == tokens // 2:
                chooser.seed(seed)
            if (token := chooser.choice(stems) + chooser.choice(stems[1:27])) not in distinct:
                distinct[token] = None
                stems.append(token)
        return list(distinct)

    base, donor, out = (folder / f"large-{name}" for name in ("base", "donor", "output"))
    if not (base / "tokenizer.json").exists():
        save_generated(donor, vocabulary(1), torch.ones(tokens, 8))
        save_generated(base, vocabulary(2), torch.empty(tokens, width, dtype=torch.bfloat16).normal_(std=0.02))
    commands = {
        "transplant --method subword": ["transplant", base, donor, "-o", out, "--overwrite", "--method", "subword"],
        "audit --weights-only": ["audit", base, donor, out, "--weights-only"],
    }
    print(f"\n| {tokens:,} tokens of width {width:,} | Peak memory |\n|---|---|")
    for name, command in commands.items():
        print(f"| `{name}` | {run_once([REGRAFT, *command])[1] / 1e6:,.0f} MB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the outputs are kept")
    parser.add_argument("--mergekit", type=Path, required=True, help="an environment that has mergekit")
    parser.add_argument("--text", type=Path, required=True, help="English prose, a passage on each line")
    parser.add_argument("--only", choices=["speed", "quality", "residual", "memory"])
    arguments = parser.parse_args()
    work, tool = arguments.folder.resolve() / "transplant", arguments.mergekit / "bin" / PEER
    parts = {
        "speed": lambda: speed(work, tool),
        "quality": lambda: quality(work, arguments.text),
        "residual": lambda: residual(work, tool),
        "memory": lambda: memory(work),
    }
    logging.disable_progress_bar()
    print_machine()
    for part in [arguments.only] if arguments.only else parts:
        parts[part]()
