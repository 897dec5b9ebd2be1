"""How much each weight's outputs matter to the predictions, from one sweep of gradients."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from regraft.engine import progress
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.teachers import Teacher
from regraft.fitting.text import first_passages
from regraft.models.running.examples import BATCH_TOKENS, Batch
from regraft.models.running.memory import Footprint
from regraft.models.running.model import RunningModel
from regraft.models.running.streaming import Watch
from regraft.tensors.derived import spill
from regraft.tensors.value import Ref
from regraft.workspace import Workspace

Gradients = dict[str, list[Ref]]
"""At each matrix's outputs, on disk, with a row for each token that has any."""
_MOST_ENERGY = 2.0
"""Of one token's gradient, against the median. A few are huge, and would be all that a covariance shows."""


class Fisher(NamedTuple):
    """Sums over the tokens, for each prediction. With g the gradient at a matrix's outputs, and x its inputs:"""

    outputs: Tensor
    """Σ g², for each output. An error e there costs about Σ outputs·e² / 2 of KL divergence."""
    rows: Tensor
    columns: Tensor
    """Of the matrix as it is stored, whose product stands for Σ g²·x² in each weight. An error e there costs about
    that times e² / 2. The matrices of a stack all have their mean."""


def swept_batches(teachers: Sequence[Teacher], tokens: int) -> list[Batch]:
    """About this much of their training texts together."""
    share = tokens // len(teachers)
    return teachers[0].batches([one for teacher in teachers for one in first_passages(teacher.split.training, share)])


def cost_of_sweep(forecast: Forecast, tokens: int) -> Cost:
    footprint = Footprint(forecast.model)
    memory = forecast.model.weights.block_bytes + footprint.backward(BATCH_TOKENS, recomputes=True)
    return Cost(forecast.passes(3.5 * tokens, fast=True), memory)


def fisher_of(work: Workspace, model: RunningModel, batches: Sequence[Batch]) -> dict[str, Fisher]:
    """By the names of the matrices that the text reaches. Labels are drawn from the model's own predictions."""
    sums, shapes = dict[str, list[Tensor]](), model.architecture.shapes
    embeddings = set[str]()

    def add(name: str, inputs: Tensor, gradient: Tensor) -> None:  # No gradient reaches padding.
        squares = gradient.float().square().flatten(0, -2)
        if inputs.is_floating_point():
            energies = inputs.float().square().flatten(0, -2)
            parts = squares.sum(0), energies.sum(1) @ squares, squares.sum(1) @ energies
        else:
            by_token = torch.bincount(inputs.flatten().cpu(), squares.sum(1).cpu(), minlength=shapes[name][0])
            parts = squares.sum(0), squares.sum(0), by_token.float().to(squares.device)
            embeddings.add(name)
        sums[name] = list(map(torch.add, sums[name], parts) if name in sums else parts)

    def mean(name: str, outputs: Tensor, by_output: Tensor, by_input: Tensor) -> Fisher:
        shares = (by_input / by_input.sum()).nan_to_num() / math.prod(shapes[name][:-2])
        sides = by_output / predictions, shares
        is_transposed = name in embeddings or model.architecture.is_transposed(name)
        return Fisher(outputs / predictions, *(sides[::-1] if is_transposed else sides))

    predictions = _sweep(work, model, batches, shapes, add)
    return {name: mean(name, *parts) for name, parts in sums.items()}


def output_gradients(
    work: Workspace, model: RunningModel, batches: Sequence[Batch], names: Collection[str]
) -> Gradients:
    spilled = Gradients()

    def add(name: str, _: Tensor, gradient: Tensor) -> None:
        rows = gradient.flatten(0, -2)
        energies = rows.square().sum(1).nan_to_num(0, 0)
        rows, energies = rows[energies > 0], energies[energies > 0]
        if len(rows):
            scales = (_MOST_ENERGY * energies.median() / energies).clamp(max=1).sqrt()
            spilled.setdefault(name, []).append(spill(work.scratch, (rows * scales[:, None]).bfloat16()))

    _sweep(work, model, batches, names, add)
    return spilled


def _sweep(work: Workspace, model: RunningModel, batches: Sequence[Batch], names: Collection[str], add: Watch) -> int:
    """Show `add` these matrices' inputs and the gradients at their outputs, and return the number of predictions."""

    def watch(name: str, inputs: Tensor, output: Tensor) -> None:
        if name in names:
            output.requires_grad_().register_hook(partial(add, name, inputs.detach()))

    generator, predictions = torch.Generator().manual_seed(work.seed), 0
    gradients = model.with_gradients(recomputes=True)
    with gradients, model.fast(), model.watched(watch), progress.steps("Weighing the layers", len(batches)) as advance:
        for batch in batches:
            prediction = model.forward(batch)
            if (rows := prediction.rows).requires_grad and prediction.is_embedding:
                noise = torch.randn(rows.shape, dtype=torch.float32, generator=generator).to(rows.device)
                (functional.normalize(rows, dim=1) * noise).sum().backward()
            elif rows.requires_grad:
                draws = torch.rand(len(rows), 1, dtype=torch.float32, generator=generator).to(rows.device)
                drawn = rows.detach().softmax(-1).cumsum_(-1).lt_(draws).sum(-1).long().clamp_(max=rows.shape[1] - 1)
                functional.cross_entropy(rows, drawn, reduction="sum").backward()
            predictions += len(rows)
            del prediction, rows
            advance(1)
    return predictions
