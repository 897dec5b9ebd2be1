"""A tiny base, and fine-tunes of it that each have a skill."""

from dataclasses import dataclass
from pathlib import Path

import torch

import regraft
from support import tiny

WORDS = range(4, 14), range(24, 34), range(44, 54)


@dataclass(frozen=True)
class Family:
    """A base, two models that differ from it in every matrix of every block, and a text for each."""

    name: str
    base: Path
    parents: list[Path]
    texts: list[Path]

    def merge(self, out, **options):
        return regraft.merge(self.parents, out, **{"base": self.base, "text": self.texts[:2]} | options)

    def distances(self, model):
        """From each parent, on new sentences of its words."""
        return [distance(tiny.load(parent), model, words) for parent, words in zip(self.parents, WORDS, strict=False)]


def make_family(folder, name="llama", **settings):
    def saved(model, label):
        return tiny.save(tiny.tokenizer(), tiny.save(model, folder / label))

    def built():
        model = tiny.build(name, **settings)
        if name == "llama":  # As it is built, it would think every token about as likely as any other.
            model.lm_head.weight.data *= 8
        return model

    def tuned(seed):
        return tiny.plant(built(), "layer", ".h.", "block", size=0.3 if name == "t5" else 0.05, seed=seed)

    texts = [
        tiny.write_rows(folder / f"{label}.jsonl", tiny.sentences(40, words=words, length=10))
        for label, words in zip(("first", "second", "base"), WORDS, strict=True)
    ]
    parents = [saved(tuned(seed), label) for seed, label in enumerate(("first", "second"))]
    return Family(name, saved(built(), "base"), parents, texts)


@torch.no_grad()
def distance(teacher, model, words):
    """The KL divergence, or for a model without logits 1 − cosine of the mean state."""
    ids = torch.tensor(tiny.tokenizer()(tiny.sentences(32, words=words, length=10, seed=99)).input_ids)
    inputs = {"input_ids": ids}
    if teacher.config.is_encoder_decoder:
        inputs = {"input_ids": ids[:, :5], "decoder_input_ids": torch.nn.functional.pad(ids[:, 5:-1], (1, 0))}
    elif teacher.can_generate():
        inputs = {"input_ids": torch.nn.functional.pad(ids, (1, 0), value=1)}
    wanted, given = teacher(**inputs), model(**inputs)
    if "logits" not in wanted:
        return float(1 - torch.cosine_similarity(wanted[0].mean(1), given[0].mean(1)).mean())
    wanted, given = wanted.logits.log_softmax(-1), given.logits.log_softmax(-1)
    return float((wanted.exp() * (wanted - given)).sum(-1).mean())
