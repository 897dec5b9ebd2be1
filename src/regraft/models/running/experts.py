"""Running a stack of experts one expert at a time, as transformers' own interface for them defines it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


def is_stack(module: nn.Module) -> bool:
    """Whether it takes the states, each token's chosen experts and their gates."""
    return hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", False)


@dataclass(frozen=True, eq=False)
class Stack:
    name: str
    module: Any
    weight: Callable[[str], Tensor]
    """A parameter by its full name."""
    product: Callable[[str, Tensor, Tensor, int], Tensor]
    """From a parameter's name, some rows, a matrix as [out, in], and its expert."""

    @property
    def matrices(self) -> tuple[str, str]:
        """The parameter that reads the states, and the one that writes to them."""
        return f"{self.name}.{'gate_up_proj' if self.module.has_gate else 'up_proj'}", f"{self.name}.down_proj"

    def neurons(self, expert: int, rows: Tensor) -> Tensor:
        """What an expert's second matrix is given for these states."""
        inner = self._project(self.matrices[0], expert, rows)
        activations: Tensor = self.module._apply_gate(inner) if self.module.has_gate else self.module.act_fn(inner)
        return activations

    def output(self, expert: int, rows: Tensor) -> Tensor:
        """Before its gate."""
        return self._project(self.matrices[1], expert, self.neurons(expert, rows))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order = top_k_index.flatten().sort(stable=True)
        present, counts = experts.cpu().unique_consecutive(return_counts=True)
        sent = hidden_states[order // top_k_index.shape[-1]].split(counts.tolist())
        outputs = torch.cat(list(map(self.output, present.tolist(), sent)))
        by_token = outputs[order.argsort()].view(*top_k_index.shape, -1)
        return (by_token * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)

    def _project(self, matrix: str, expert: int, rows: Tensor) -> Tensor:
        weight = self.weight(matrix)[expert]
        output = self.product(matrix, rows, weight.T if self.module.is_transposed else weight, expert)
        return output + self.weight(f"{matrix}_bias")[expert] if self.module.has_bias else output
