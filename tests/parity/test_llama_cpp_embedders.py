"""Embedders and rerankers in llama-embedding, beside sentence-transformers in REGRAFT_PEER_EMBEDDINGS."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as tf

import regraft
from regraft.errors import RegraftError
from support import embedders, tiny
from support.llama_cpp import ids_in_llama_cpp, llama, peer

POOLINGS = {
    "bert": "mean",
    "distilbert": "mean",
    "roberta": "cls",
    "xlm-roberta": "cls",
    "nomic-bert": "mean",
    "modernbert": "mean",
    "qwen3": "lasttoken",
}
CLASSIFIER = "ForSequenceClassification"
RERANKERS = {
    "roberta": ("roberta", CLASSIFIER, {"num_labels": 1}),
    "xlm-roberta": ("xlm-roberta", CLASSIFIER, {"num_labels": 1}),
    "modernbert": ("modernbert", CLASSIFIER, {"num_labels": 1}),
    "qwen3-classifier": ("qwen3", CLASSIFIER, {"num_labels": 1}),
    "qwen3-tied": ("qwen3", "ForCausalLM", {"tie_word_embeddings": True}),
    "qwen3-untied": ("qwen3", "ForCausalLM", {}),
}
PAIRS = list(zip(embedders.LINES[:3], embedders.LINES[1:], strict=False))
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCES = [
    "Yes",
    "A graft joins a shoot to a ROOTSTOCK (usually in spring).",
    "Où est la gare ?  Naïve café, 12,345.6 o'clock!",
    "Привет, мир. 中文也可以 😀",
]
QUESTIONS = [
    ("How many people live in Berlin?", "Berlin had a population of 3,520,031 registered inhabitants."),
    ("How many people live in Berlin?", "Berlin is well known for its museums."),
]


def in_sentence_transformers(jobs):
    command = [peer("EMBEDDINGS").absolute() / "bin/python", "-I", Path(__file__).with_name("encode_sentences.py")]
    done = subprocess.run(command, input=json.dumps(jobs, default=str), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: torch.tensor(rows) for name, rows in json.loads(done.stdout).items()}


def in_llama_cpp(out, inputs, *options, normalize=-1):
    prompt = "\n".join(line if isinstance(line, str) else "\t".join(line) for line in inputs)
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1, "--embd-normalize", normalize]
    printing = ["--embd-output-format", "raw", "--no-escape"]
    for _ in range(10):  # On a busy machine it may exit before it has printed all.
        rows = llama("embedding", "-m", out / "model.gguf", "-p", prompt, *exact, *printing, *options).split("\n")[:-1]
        if len(rows := list(filter(None, rows))) == len(inputs):
            return torch.tensor([list(map(float, row.split())) for row in rows])
    pytest.fail("llama-embedding did not print a row for each input")


def distances(ours, wanted):
    return (ours - wanted).norm(dim=1) / wanted.norm(dim=1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The tiny models as sentence-transformers saves them, and its outputs."""
    root, jobs = tmp_path_factory.mktemp("saved"), {}
    for name, pooling in POOLINGS.items():
        jobs[name] = {
            "model": embedders.save(name, root / "plain" / name),
            "inputs": embedders.LINES,
            "pooling": pooling,
        }
    both_ways = embedders.save("qwen3", root / "plain/both-ways", is_causal=False)
    jobs[both_ways.name] = {"model": both_ways, "inputs": embedders.LINES, "pooling": "mean"}
    for name, (family, head, settings) in RERANKERS.items():
        tokenizer = embedders.judge() if family == "qwen3" else None
        folder = embedders.save(family, root / "plain" / f"ranking-{name}", head, tokenizer, **settings)
        jobs[folder.name] = {"model": folder, "inputs": PAIRS}
        if tokenizer:
            jobs[folder.name] |= {"prompts": {"task": "bal"}, "default_prompt_name": "task"}
    return root, in_sentence_transformers({name: job | {"save": root / name} for name, job in jobs.items()})


@pytest.mark.parametrize("name", [*POOLINGS, "both-ways"])
def test_an_embedder_gives_the_same_vectors(name, saved, out):
    root, wanted = saved
    assert not regraft.quantize(root / name, out, to="F32").warnings
    assert distances(in_llama_cpp(out, embedders.LINES), wanted[name]).max() < 1e-3


@pytest.mark.parametrize("name", RERANKERS)
def test_a_reranker_gives_the_same_scores(name, saved, out):
    root, wanted = saved
    assert not regraft.quantize(root / f"ranking-{name}", out, to="F32").warnings
    scores = in_llama_cpp(out, PAIRS)[:, 0]
    logits = scores.logit() if name.startswith("qwen3") else scores
    torch.testing.assert_close(logits, wanted[f"ranking-{name}"], atol=3e-3, rtol=1e-3)


def test_a_bert_classifies_a_single_text(tmp_path, out):
    folder = embedders.save("bert", tmp_path / "model", CLASSIFIER, id2label={0: "sport", 1: "art", 2: "law"})
    regraft.quantize(folder, out, to="F32")
    wanted = tiny.load(folder)(**embedders.wordpiece()(embedders.LINES, padding=True, return_tensors="pt")).logits
    assert distances(in_llama_cpp(out, embedders.LINES)[:, :3], wanted).max() < 2e-3


def test_an_adapter_on_a_bert_is_applied(saved, tmp_path, out):
    trained = tiny.with_lora(tiny.load(saved[0] / "bert"), target_modules=["query", "value", "intermediate.dense"])
    regraft.quantize(saved[0] / "bert", out, to="F32")
    regraft.adapter_convert(saved[0] / "bert", tiny.save(trained, tmp_path / "lora"), tmp_path / "converted", to="gguf")
    wanted = trained(**embedders.wordpiece()(embedders.LINES[2], return_tensors="pt")).last_hidden_state.mean(1)
    assert (
        distances(in_llama_cpp(out, embedders.LINES[2:3], "--lora", tmp_path / "converted/adapter.gguf"), wanted) < 1e-3
    )


@pytest.mark.hub
@pytest.mark.parametrize(("name", "normalize"), [(ENGLISH, 2), (MULTILINGUAL, -1)])
def test_a_real_embedder_gives_the_same_vectors(name, normalize, tmp_path, out):
    assert not regraft.quantize(name, out, to="F32").warnings
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    assert (
        ids_in_llama_cpp(out / "model.gguf", " ".join(SENTENCES), tmp_path) == tokenizer(" ".join(SENTENCES)).input_ids
    )
    wanted = in_sentence_transformers({name: {"model": name, "inputs": SENTENCES}})[name]
    assert distances(in_llama_cpp(out, SENTENCES, normalize=normalize), wanted).max() < 3e-3


@pytest.mark.hub
def test_a_real_reranker_that_needs_token_types_is_rightly_refused(published, tmp_path, out):
    with pytest.raises(RegraftError, match="token types"):
        regraft.quantize(RERANKER, out, to="F32")
    # With the first token type alone, llama.cpp computes it exactly, and it is another model.
    lone, table = (
        shutil.copytree(published(RERANKER), tmp_path / "lone"),
        "bert.embeddings.token_type_embeddings.weight",
    )
    tiny.edit_tensors(lone, lambda tensors: tensors | {table: tensors[table][:1]})
    tiny.edit_json(lone / "config.json", type_vocab_size=1)
    regraft.quantize(lone, out, to="F32")
    inputs = tf.AutoTokenizer.from_pretrained(lone)(
        *map(list, zip(*QUESTIONS, strict=True)), padding=True, return_tensors="pt"
    )
    scores = in_llama_cpp(out, QUESTIONS)[:, :1]
    torch.testing.assert_close(
        scores, tiny.load(lone)(inputs.input_ids, inputs.attention_mask).logits, atol=0.02, rtol=0
    )
    assert (scores - tiny.load(published(RERANKER))(**inputs).logits).abs().max() > 5
