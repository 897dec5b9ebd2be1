"""How much each expert does for a text, scored in several ways from one pass.

An expert's contribution to a token is its gate times the norm of its output. REAP takes the mean over the expert's
tokens, which forgets how many they are. The plain sum forgets that a few large contributions matter more than many
small ones. Sums of powers of the contribution's share of the residual stream weigh both.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regraft.engine import progress
from regraft.fitting.teachers import Teacher
from regraft.models import roles
from regraft.models.running.examples import batched_by_length, tokens_in, waves
from regraft.models.running.experts import Stack
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import tensors_in
from regraft.pruning.experts import Experts, layer_around
from regraft.tensors.names import owner_of

_POWERS = (2, 3, 4)
SCORES = ("reap", "sum", *(f"power {power}" for power in _POWERS))


@dataclass(frozen=True, eq=False)
class _KeptOutputs(Stack):
    """A stack that keeps what each expert gave in its last call, before the gates."""

    outputs: dict[int, Tensor] = field(default_factory=dict)

    def output(self, expert: int, rows: Tensor) -> Tensor:
        self.outputs[expert] = super().output(expert, rows)
        return self.outputs[expert]


def saliencies(experts: Experts, model: RunningModel, teachers: Sequence[Teacher]) -> dict[str, dict[str, Tensor]]:
    """By the way of scoring, and then by the layer. Each text counts alike, however long it is."""
    sums = {layer: torch.zeros(len(SCORES), experts.count, dtype=torch.float64) for layer in experts.layers}
    usage = _Usage(experts, model, sums)
    texts = [batched_by_length(teacher.split.training) for teacher in teachers]  # So no padding is routed.
    steps = sum(map(len, texts)) * len(model.blocks)
    with usage.watching(), model.fast(), progress.steps("Scoring the experts", steps) as advance:
        for batches in texts:
            usage.weight = 1 / tokens_in(batches)
            for wave in waves(batches):
                for _ in model.walk(wave, advance=advance):
                    pass
    for ways in sums.values():
        ways[0] = (ways[1] / ways[0]).nan_to_num(0)
    return {name: {layer: ways[at] for layer, ways in sums.items()} for at, name in enumerate(SCORES)}


@dataclass(eq=False)
class _Usage:
    experts: Experts
    model: RunningModel
    sums: dict[str, Tensor]
    """For each layer, a row for each of the scores. In the place of REAP's are the counts of tokens."""
    weight: float = 1.0
    _stream: Tensor = field(init=False)
    """What entered the layer that is running."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """transformers' usual stacks show both gates and outputs. Other classes show one, and the other counts as 1."""
        model, shapes = self.model, self.model.architecture.shapes
        separate = {name: one for name in model.architecture.modules if (one := roles.expert_of(name)) and not one.rest}
        watched = set(map(layer_around, [*model.weights.stacks, *separate]))
        hooks = {name: partial(self._separate, name, expert.number) for name, expert in separate.items()}
        for name, (axis, width) in self.experts.axes.items():
            if layer_around(name) not in watched and (len(shapes[name]), axis, width) == (2, 0, 1):
                hooks[owner_of(name)] = partial(self._router, name)
        with ExitStack() as undo:
            for layer in map(model.module.get_submodule, self.sums):
                undo.enter_context(layer.register_forward_pre_hook(self._entering, with_kwargs=True))
            for name, hook in hooks.items():
                undo.enter_context(model.module.get_submodule(name).register_forward_hook(hook))
            for stack in model.weights.stacks.values():
                undo.callback(setattr, stack.module, "forward", stack.module.forward)
                stack.module.forward = partial(self._stack, stack)
            yield

    def _entering(self, _: Any, arguments: Any, named: Any) -> None:
        self._stream = tensors_in([*arguments, *named.values()])[0]

    def _stack(self, stack: Stack, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        kept = _KeptOutputs(**vars(stack))
        output = kept.forward(hidden_states, top_k_index, top_k_weights)
        streams = self._stream.reshape(len(hidden_states), -1).norm(dim=1)
        for expert, rows in kept.outputs.items():
            tokens, slots = (top_k_index == expert).nonzero().T
            self._add(stack.name, expert, top_k_weights[tokens, slots].abs() * rows.norm(dim=1), streams[tokens])
        return output

    def _separate(self, name: str, expert: int, _: Any, __: Any, output: Any) -> None:
        self._add(name, expert, tensors_in(output)[0].norm(dim=-1).flatten())

    def _router(self, weight: str, _: Any, arguments: Any, __: Any) -> None:
        logits = arguments[0].flatten(0, -2) @ self.model.weight(weight).to(arguments[0].dtype).T
        gates, chosen = logits.softmax(-1).topk(self.experts.routed)
        for expert in chosen.unique().tolist():
            self._add(weight, expert, gates[chosen == expert])

    def _add(self, name: str, expert: int, contributions: Tensor, streams: Tensor | float = 1.0) -> None:
        if (sums := self.sums.get(layer_around(name))) is not None and expert < self.experts.count:
            sizes, shares = contributions.cpu().double(), (contributions / streams).cpu().double().nan_to_num(0, 0)
            terms = [torch.ones_like(sizes), sizes, *(shares**power for power in _POWERS)]
            sums[:, expert] += self.weight * torch.stack(terms).sum(1)
