"""How a model's layers are wired, as a pass of a few tokens shows it, so that no list of architectures is needed."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.models.running.examples import Batch, Example
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import tensors_in

_TOKENS, _TOLERANCE = 12, 0.02


class Writer(NamedTuple):
    """A layer whose output is added straight to the residual stream."""

    stream: str
    """The module that is given the stream as it was before."""
    gain: float
    """The factor on the output."""
    is_last: bool
    """Whether the block ends with that sum."""


@dataclass(frozen=True)
class Wiring:
    first_reader: dict[str, str]
    """For each layer that was reached, the first to be given the very same input, as `q_proj` is for `k_proj`."""
    writers: dict[str, Writer]

    @classmethod
    def of(cls, model: RunningModel, example: Example, layers: Collection[str]) -> "Wiring":
        modules = model.module.named_modules()
        norms = [name for name, module in modules if "Norm" in type(module).__name__ and model.block_of(name)]
        calls: list[tuple[str, Tensor, Tensor, Tensor]] = []
        wiring = cls({}, {})

        def record(name: str, _: Any, args: Any, kwargs: Any, output: Any) -> None:
            if (inputs := tensors_in([*args, *kwargs.values()])) and (outputs := tensors_in(output)):
                if name in layers:
                    readers = (other for other, seen, *_ in calls if other in layers and seen is inputs[0])
                    wiring.first_reader.setdefault(name, name if name in model.weights.stacks else next(readers, name))
                calls.append((name, inputs[0], outputs[0], outputs[0].clone()))  # A later sum may be made in place.
            if name in model.blocks:
                wiring.writers.update(_writers(calls, layers, model.weights.stacks))
                calls.clear()

        with ExitStack() as undo, torch.no_grad():
            for name in {*layers, *norms, *model.blocks}:
                module = model.module.get_submodule(name)
                undo.enter_context(module.register_forward_hook(partial(record, name), with_kwargs=True))
            model.forward(Batch((Example({name: ids[:_TOKENS] for name, ids in example.ids.items()}),)))
        model.weights.leave()
        return wiring


def _writers(
    calls: list[tuple[str, Tensor, Tensor, Tensor]], layers: Collection[str], stacks: Collection[str]
) -> dict[str, Writer]:
    """The stream is seen at the block's two ends and at its norms. A writer's output is the difference of two."""
    if not calls:
        return {}
    *inside, (block, entering, _, leaving) = calls
    outputs = {id(output) for _, _, output, _ in inside}
    streams = [(block, entering)]
    streams += [
        (name, seen)
        for name, seen, *_ in inside
        if name not in layers and seen.shape == entering.shape and seen is not entering and id(seen) not in outputs
    ]
    writers = {}
    for (stream, before), (end, after) in pairwise([*streams, (block, leaving)]):
        for name, *_, output in inside:
            if name in layers and name not in stacks and output.numel() == before.numel() == after.numel():
                added, output = (after - before).flatten(), output.flatten()
                gain = float(added @ output / (output @ output))
                if gain > 0 and (added - gain * output).norm() <= _TOLERANCE * added.norm():
                    writers[name] = Writer(stream, gain, is_last=end == block)
    return writers
