"""Models with tokenizers, and their KL divergence in stock transformers."""

import torch

from support import tiny

TEMPLATE = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}{% if add_generation_prompt %}<s>{% endif %}"


def saved(model, folder, **options):
    return tiny.save(tiny.tokenizer(**options), tiny.save(model, folder))


def ids_of(lines):
    return torch.tensor([[int(word[1:]) for word in line.split()] for line in lines])


def kl(first, second):
    return float((first.exp() * (first - second)).sum(-1).mean())
