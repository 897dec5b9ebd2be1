"""How much each weight's outputs matter to the predictions, from one sweep of gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from regraft.engine import progress
from regraft.fitting.distill import with_gradients
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.workspace import Workspace


@dataclass(eq=False)
class Fisher:
    """Sums over the tokens, for each prediction. With g the gradient at a matrix's outputs, and x its inputs:"""

    outputs: Tensor | float = 0.0
    """Σ g², for each output. An error e there costs about Σ outputs·e² / 2 of KL divergence."""
    weights: float = 0.0
    """Σ |g|²·|x|². Independent errors of variance v in all its weights cost about weights·v / 2."""


def fisher_of(work: Workspace, model: RunningModel, batches: Sequence[Batch]) -> dict[str, Fisher]:
    """By the names of the matrices that the text reaches. Labels are drawn from the model's own predictions."""
    sums: dict[str, Fisher] = {}

    def watch(name: str, inputs: Tensor, output: Tensor) -> None:
        energies = inputs.detach().float().square().sum(-1).flatten() if inputs.is_floating_point() else 1.0
        output.requires_grad_().register_hook(partial(add, name, energies))

    def add(name: str, energies: Tensor | float, gradient: Tensor) -> None:  # No gradient reaches padding.
        squares, one = gradient.float().square().flatten(0, -2), sums.setdefault(name, Fisher())
        one.outputs = one.outputs + squares.sum(0)
        one.weights += float((squares.sum(1) * energies).sum())

    generator, predictions = torch.Generator().manual_seed(work.seed), 0
    gradients = with_gradients(work, model, max(batch.tokens for batch in batches))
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
    return {name: Fisher(one.outputs / predictions, one.weights / predictions) for name, one in sums.items()}
