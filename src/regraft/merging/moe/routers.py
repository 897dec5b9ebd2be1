"""Routers as mergekit-moe makes them: at random, or from where some prompts lead in the base."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from regraft.engine import progress
from regraft.engine.job import seed_for
from regraft.errors import RegraftError
from regraft.merging.moe.assembly import Mixture
from regraft.merging.moe.recipe import RANDOM_MODES, MoeRecipe
from regraft.models.running.examples import Example, batched
from regraft.models.running.memory import open_running
from regraft.models.view import ModelView
from regraft.tensors.derived import Resident, rounded
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_Prompts = Sequence[Sequence[list[int]]]
"""It has sets of prompts, each prompt as its token ids."""


def routers_for(work: Workspace, recipe: MoeRecipe, mixture: Mixture, base: ModelView) -> dict[str, Value]:
    """Each row is the direction from an expert's negative prompts to its positive ones, or is random."""
    width = mixture.parameters[f"{mixture.mlps[0]}.gate.weight"].spec.shape[1]
    shape = len(mixture.mlps), len(recipe.gated), width
    if recipe.gate_mode in RANDOM_MODES:
        generator = torch.Generator().manual_seed(seed_for(work.seed, "routers"))
        if recipe.gate_mode == "random":
            rows = torch.randn(shape, dtype=torch.float32, generator=generator)
        else:
            rows = (2 * torch.rand(shape, dtype=torch.float32, generator=generator) - 1) / math.sqrt(width)
    else:
        prompts = _token_ids(work, recipe, base)
        if recipe.gate_mode == "cheap_embed":
            states = _embeddings(base, prompts).expand(shape[0], -1, -1)
        else:
            states = _hidden_states(work, base, prompts, is_averaged=recipe.gate_mode == "hidden_avg")
        rows = normalize(states[:, 0::2] - states[:, 1::2], dim=-1, eps=1e-8)
    routers = {}
    for mlp, of_layer in zip(mixture.mlps, rows, strict=True):
        routers[f"{mlp}.gate.weight"] = mixture.decisive(mlp, of_layer[: len(recipe.routed)])
        if len(of_layer) > len(recipe.routed):
            routers[f"{mlp}.shared_expert_gate.weight"] = of_layer[len(recipe.routed) :]
    return {name: Resident.of(rounded(row, getattr(torch, mixture.dtype), name)) for name, row in routers.items()}


def _token_ids(work: Workspace, recipe: MoeRecipe, base: ModelView) -> _Prompts:
    """Return each expert's positive prompts and then its negative ones, with a BOS token and no chat template."""
    label, rows = base.checkpoint.label, base.architecture.shapes[f"{base.architecture.embedding}.weight"][0]
    if (tokenizer := work.classes.tokenizer(base.checkpoint.files)) is None:
        raise RegraftError(f"{label} has no tokenizer that loads, so it cannot read prompts. Use gate_mode: random.")
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    sets = [prompts for expert in recipe.gated for prompts in (expert.positive, expert.negative)]
    ids = [[start + tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts] for prompts in sets]
    if any(token >= rows for prompts in ids for prompt in prompts for token in prompt):
        raise RegraftError(f"The tokenizer of {label} gives ids beyond the {rows:,} rows of its embedding.")
    return [list(filter(None, prompts)) for prompts in ids]


def _embeddings(base: ModelView, sets: _Prompts) -> Tensor:
    """Return the direction of the sum of each set's token embeddings, as [1, sets, width]."""
    table, reader = base.tensors[f"{base.architecture.embedding}.weight"], Reader()
    width = table.spec.shape[1]
    sums = torch.zeros(1, len(sets), width, dtype=torch.float32)
    for number, prompts in enumerate(sets):
        for token in (token for prompt in prompts for token in prompt):
            sums[0, number] += table.read(reader, range(token * width, (token + 1) * width)).cpu()
    return normalize(sums, dim=-1, eps=1e-8)


def _hidden_states(work: Workspace, base: ModelView, sets: _Prompts, *, is_averaged: bool) -> Tensor:
    """Return the mean state that enters each layer, at each prompt's last token or at all, as [layers, sets, width]."""
    examples = [Example({"input_ids": ids}, passage=number) for number, prompts in enumerate(sets) for ids in prompts]
    tokens = sum(example.tokens for example in examples)
    (model,) = open_running(work.runner, work.classes, [base.checkpoint], tokens=tokens)
    states = torch.zeros(len(model.blocks), len(sets), model.widths[0], dtype=torch.float32)
    with model, progress.steps("Running the prompts", len(model.blocks)) as advance:
        stops = model.walk(batched(examples, pads=model.pads), before=model.blocks)
        for of_layer, stop in zip(states, stops, strict=True):
            for call in stop.calls:
                for example, hidden in zip(call.batch.examples, call.arguments[0].cpu(), strict=True):
                    state = hidden[: example.tokens].mean(0) if is_averaged else hidden[example.tokens - 1]
                    of_layer[example.passage] += state / len(sets[example.passage])
            advance(1)
    return states
