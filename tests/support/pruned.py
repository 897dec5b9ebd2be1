"""Pruning tiny models, and the stock model that a choice stands for."""

import copy

import torch

import regraft
from support import tiny

TEXT = [{"text": line} for line in tiny.sentences(40)]


def model_of(class_name, **settings):
    return tiny.build(class_name=class_name, **{"initializer_range": 0.1} | settings)


def prune(model, out, **options):
    return regraft.prune(model, out, **{"text": TEXT, "max_tokens": 800} | options)


def without_repair(monkeypatch):
    monkeypatch.setattr("regraft.pruning.prune._Searches.repairs", [])


def with_experts(whole, pruned, by_layer):
    """A copy of `pruned` that has the whole model's weights, less those of the experts that are not listed."""
    wanted, weights = copy.deepcopy(pruned), whole.state_dict()
    for name, tensor in wanted.state_dict().items():
        layer = next((layer for layer in by_layer if name.startswith(f"{layer}.")), None)
        if (expert := name.partition(".experts.expert_")[2].partition(".")[0]).isdecimal():
            name = name.replace(f"expert_{expert}.", f"expert_{by_layer[layer][int(expert)]}.")
        source = weights[name]
        for axis in (axis for axis in range(tensor.ndim) if tensor.shape[axis] != source.shape[axis]):
            parts = source.split(tensor.shape[axis] // len(by_layer[layer]), axis)
            source = torch.cat([parts[expert] for expert in by_layer[layer]], axis)
        tensor.copy_(source)
    return wanted
