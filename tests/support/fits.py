"""Looking into a fit, and judging its held-out passages with stock transformers."""

import torch

from regraft.fitting import teachers


def watch_splits(monkeypatch):
    """A list that gets each teacher's split, in their order."""
    splits, split = [], teachers.split
    monkeypatch.setattr(teachers, "split", lambda *arguments: splits.append(split(*arguments)) or splits[-1])
    return splits


def sequences(examples):
    return {tuple(example.ids["input_ids"]) for example in examples}


@torch.no_grad()
def stock_kl(teacher, model, examples):
    """The mean over the scored positions, one example at a time."""
    terms = []
    for example in examples:
        inputs = {name: torch.tensor([ids]) for name, ids in example.ids.items()}
        wanted, given = (one(**inputs).logits[0].log_softmax(-1) for one in (teacher, model))
        rows = (wanted.exp() * (wanted - given)).sum(-1)
        terms.append(rows.reshape(-1) if example.positions is None else rows[example.positions])
    return float(torch.cat(terms).mean())
