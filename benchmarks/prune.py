"""`regraft prune` against REAP and ReplaceMe, each written out plainly and given the same calibration text.

Stock transformers is the judge of every model, on text that none of them saw.
"""

import argparse
import json
import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
import transformers as tf
from harness import REGRAFT, print_heading, print_machine, run_once
from hub import downloaded
from huggingface_hub import snapshot_download
from texts import documents
from torch import Tensor, nn
from torch.nn import functional

MIXTURE, DENSE = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
KINDS, ENGLISH = ("chat", "code", "news", "web"), ("chat", "news", "web")
CALIBRATION_CHARACTERS = 16_000
"""Of each kind. Together they are about 16,000 tokens."""
WINDOW, JUDGED_WINDOWS = 256, 8
MEMORY = "2.5GB"


def calibration(folder: Path, peers: Path, kinds: tuple[str, ...]) -> tuple[Path, list[str]]:
    texts = []
    for kind in kinds:
        left = CALIBRATION_CHARACTERS
        texts += [one for one in documents(peers, kind, "calibration") if (left := left - len(one)) + len(one) > 0]
    path = folder / f"{'-'.join(kinds)}.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path, texts


def pruned(model: Path, text: Path, option: str, count: int) -> tuple[Path, str]:
    output = text.with_name(f"{option}-{count}")
    options = [f"--{option}", str(count), "--text", text, "--memory", MEMORY, "--overwrite"]
    _, peak = run_once([REGRAFT, "prune", model, *options, "-o", output])
    return output, f"{peak / 1e9:.2f} GB"


class Judge:
    """The KL divergence from a model, on the starts of documents of each kind."""

    def __init__(self, folder: Path, dtype: torch.dtype, peers: Path, part: str) -> None:
        self.dtype, self.tokenizer = dtype, tf.AutoTokenizer.from_pretrained(folder)
        self.windows = {}
        for kind in KINDS:
            rows = [ids[:, :WINDOW] for ids in self.encoded(documents(peers, kind, part)) if ids.shape[1] >= WINDOW]
            self.windows[kind] = torch.cat(rows[:JUDGED_WINDOWS])
        model = self.load(folder)
        self.wanted = {kind: model(ids, use_cache=False).logits for kind, ids in self.windows.items()}

    def load(self, folder: Path) -> nn.Module:
        return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype)

    def encoded(self, texts: list[str]) -> list[Tensor]:
        return [torch.tensor([[self.tokenizer.bos_token_id, *ids]]) for ids in self.tokenizer(texts).input_ids]

    def divergences(self, model: nn.Module) -> list[float]:
        def kl(given: Tensor, wanted: Tensor) -> float:
            pair = given.float().log_softmax(-1), wanted.float().log_softmax(-1)
            return float(functional.kl_div(*pair, log_target=True, reduction="batchmean"))

        each = (map(kl, model(ids, use_cache=False).logits, self.wanted[kind]) for kind, ids in self.windows.items())
        return [sum(terms) / JUDGED_WINDOWS for terms in each]


def row(name: str, divergences: list[float], baseline: list[float], *more: str) -> None:
    ratio = geometric_mean(ours / theirs for ours, theirs in zip(divergences, baseline, strict=True))
    print(f"| {' | '.join([name, *(f'{one:.3f}' for one in divergences), f'{ratio:.2f}', *more])} |", flush=True)


def reap_scores(model: nn.Module, texts: list[Tensor]) -> Tensor:
    """For each layer and expert, the mean of gate × the norm of its output, over the tokens that it is given."""
    sums = torch.zeros(2, model.config.num_hidden_layers, model.config.num_local_experts)

    def watch(layer: int) -> Callable:
        def hook(experts: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            states, chosen, gates = arguments
            for expert in chosen.unique().tolist():
                tokens, slots = (chosen == expert).nonzero().T
                gate, up = (states[tokens].float() @ experts.gate_up_proj[expert].float().T).chunk(2, dim=-1)
                norms = ((functional.silu(gate) * up) @ experts.down_proj[expert].float().T).norm(dim=-1)
                sums[:, layer, expert] += torch.tensor([(gates[tokens, slots] * norms).sum(), len(tokens)])

        return hook

    for number, layer in enumerate(model.model.layers):
        layer.block_sparse_moe.experts.register_forward_pre_hook(watch(number))
    for ids in texts:
        model.model(ids, use_cache=False)
    return sums[0] / sums[1].clamp(min=1)


def with_best_experts(model: nn.Module, scores: Tensor, count: int) -> nn.Module:
    for layer, kept in zip(model.model.layers, scores.topk(count).indices, strict=True):
        for module in (layer.block_sparse_moe.router, layer.block_sparse_moe.experts):
            module.num_experts = count
            for parameter in module.parameters():
                parameter.data = parameter.data[kept]
    return model


def questions() -> Iterator[tuple[str, str]]:
    """Sums, the larger of two numbers, and a field of a record, each after two solved examples."""
    rng, words = random.Random(0), ["amber", "birch", "cedar", "delta", "ember", "flint", "grove", "heron"]

    def one(kind: int) -> tuple[str, str]:
        a, b = rng.sample(range(11, 90), 2)
        record = dict(zip(("name", "street", "team"), rng.sample(words, 3), strict=True))
        field = rng.choice(list(record))
        pairs = (f"{a} + {b} =", a + b), (f"max({a}, {b}) =", max(a, b)), (f"{record}[{field!r}] =", record[field])
        return pairs[kind][0], str(pairs[kind][1])

    for number in range(96):
        *solved, (question, answer) = (one(number // 32) for _ in range(3))
        yield "".join(f"{asked} {given}\n" for asked, given in solved) + question, answer


def exact_answers(model: nn.Module, tokenizer: tf.PreTrainedTokenizerBase) -> str:
    prompts, answers = zip(*questions(), strict=True)
    given = []
    for first in range(0, len(prompts), 32):
        batch = tokenizer(list(prompts[first : first + 32]), return_tensors="pt", padding=True, padding_side="left")
        ids = model.generate(**batch, max_new_tokens=6, do_sample=False)[:, batch.input_ids.shape[1] :]
        given += [text.partition("\n")[0].strip(" '\"") for text in tokenizer.batch_decode(ids)]
    return f"{sum(map(str.__eq__, given, answers))} of {len(answers)}"


def experts(folder: Path, peers: Path, part: str, counts: list[int]) -> None:
    whole, (file, texts) = downloaded(MIXTURE), calibration(folder, peers, KINDS)
    ours = {count: pruned(whole, file, "experts", count) for count in counts}
    judge = Judge(whole, torch.bfloat16, peers, part)
    scores = reap_scores(judge.load(whole), judge.encoded(texts))
    print_heading("Experts of 32", *KINDS, "Against REAP", "Exact answers", "Peak memory")
    print(f"| all |{' 0 |' * len(KINDS)} | {exact_answers(judge.load(whole), judge.tokenizer)} | |")
    for count, (output, peak) in ours.items():
        model = with_best_experts(judge.load(whole), scores, count)
        row(f"{count}, REAP", baseline := judge.divergences(model), baseline, exact_answers(model, judge.tokenizer), "")
        model = judge.load(output)
        row(f"{count}, regraft", judge.divergences(model), baseline, exact_answers(model, judge.tokenizer), peak)


def replace_me(model: nn.Module, texts: list[Tensor], count: int) -> nn.Module:
    """Drop the run whose ends are most alike, and fold a least-squares map into the `down_proj` before it."""
    layers = model.model.layers
    gone, outputs, mlps = len(layers) - count, [[] for _ in layers], []
    hooks = [
        layer.register_forward_hook(lambda _, __, states, kept=kept: kept.append(states[0]))
        for layer, kept in zip(layers, outputs, strict=True)
    ]
    for ids in texts:
        model.model(ids, use_cache=False)
    states = [torch.cat(outputs.pop(0)) for _ in layers]
    last = max(range(count), key=lambda at: functional.cosine_similarity(states[at], states[at + gone]).mean())
    for hook in hooks:
        hook.remove()
    with layers[last].mlp.register_forward_hook(lambda _, __, output: mlps.append(output[0])):
        for ids in texts:
            model.model(ids, use_cache=False)
    mlp = torch.cat(mlps).double()
    mapping = torch.linalg.solve(mlp.T @ mlp, mlp.T @ (states[last + gone] - states[last] + mlp))
    weight = layers[last].mlp.down_proj.weight
    weight.copy_(mapping.T @ weight.double())
    del layers[last + 1 : last + 1 + gone]
    return model


def layers(folder: Path, peers: Path, part: str) -> None:
    whole, (file, texts) = downloaded(DENSE), calibration(folder, peers, KINDS)
    output, peak = pruned(whole, file, "layers", 23)
    judge = Judge(whole, torch.float32, peers, part)
    baseline = judge.divergences(replace_me(judge.load(whole), judge.encoded(texts), 23))
    print_heading("23 layers of 30", *KINDS, "Against ReplaceMe", "Peak memory")
    row("ReplaceMe", baseline, baseline, "")
    row("regraft", judge.divergences(judge.load(output)), baseline, peak)


def embeddings(folder: Path, sentences: list[str]) -> Tensor:
    tokenizer, model = tf.AutoTokenizer.from_pretrained(folder), tf.AutoModel.from_pretrained(folder)
    encoded = (tokenizer(one, return_tensors="pt", truncation=True, max_length=128) for one in sentences)
    return torch.cat([model(**inputs).last_hidden_state.mean(1) for inputs in encoded])


def vocabulary(folder: Path, peers: Path, part: str) -> None:
    whole = Path(snapshot_download(EMBEDDER, allow_patterns=["*.json", "*.model", "model.safetensors"]))
    file, sentences = calibration(folder, peers, ENGLISH)[0], {}
    for kind in (*ENGLISH, "german"):
        found = re.split(r"(?<=[.!?])\s+", " ".join(documents(peers, kind, part)))
        sentences[kind] = random.Random(0).sample([one for one in found if len(one) > 30], 200)
    wanted, size = {kind: embeddings(whole, some) for kind, some in sentences.items()}, weights_size(whole)
    print_heading("Tokens of 250,002", "Size", *(f"Cosine on {kind}" for kind in sentences))
    for count in (95_000, 64_000):  # The first is just under half the size.
        output = pruned(whole, file, "vocabulary", count)[0]
        cosines = (functional.cosine_similarity(embeddings(output, sentences[kind]), wanted[kind]) for kind in wanted)
        cells = [f"{count:,}", f"{weights_size(output) / size:.0%}", *(f"{one.mean():.4f}" for one in cosines)]
        print(f"| {' | '.join(cells)} |", flush=True)


def weights_size(folder: Path) -> int:
    return (folder / "model.safetensors").stat().st_size


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (experts, layers, vocabulary)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the models")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where `make texts` put the packages")
    parser.add_argument("--only", choices=benchmarks, action="append")
    parser.add_argument("--part", choices=("judged", "tuning"), default="judged", help="tuning, to choose a setting")
    parser.add_argument("--experts", type=int, nargs="+", default=[24, 16], help="how many of the 32 to keep")
    arguments = parser.parse_args()
    benchmarks["experts"] = partial(experts, counts=arguments.experts)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    print_machine()
    for name in arguments.only or benchmarks:
        benchmarks[name](arguments.folder, arguments.peers, arguments.part)
