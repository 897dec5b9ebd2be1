"""Taking many batches through a model together, and stopping them at chosen modules.

Each batch's forward pass is the model's own, run in a greenlet. A hook pauses it where a block has to be read or where
the caller asked to look, until every other batch is there too. So it works for any architecture, and a block is read
once for all the batches.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from regraft.engine import progress
from regraft.models.configs import quietly
from regraft.models.running.examples import Batch
from regraft.models.running.streaming import StreamedModule

_Output = TypeVar("_Output")


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a model gives for one batch."""

    batch: Batch
    rows: Tensor
    """Logits, with a row for each prediction that counts; or an embedding for each example."""
    owners: Tensor
    """For each row, the index of its example in the batch."""
    is_embedding: bool = False


class Call(NamedTuple):
    """One batch's call of a module, padding included."""

    batch: Batch
    arguments: list[Tensor]
    output: Tensor | None

    def inputs(self, argument: int = 0) -> Tensor:
        """A row for each real token."""
        return self.batch.unpadded(self.arguments[argument])[0]

    def outputs(self) -> Tensor:
        """A row for each real token. Only a stop after the module has them."""
        assert self.output is not None, "the module has not run yet"
        return self.batch.unpadded(self.output)[0]

    def passages(self) -> Tensor:
        """The passage of each row of the inputs."""
        numbers = torch.tensor([example.passage for example in self.batch.examples])
        return numbers[self.batch.unpadded(self.arguments[0])[1]]


@dataclass(frozen=True, eq=False)
class Stop:
    """The batches are paused at this module, and its block's weights are in memory. It is valid until the next stop."""

    name: str
    module: nn.Module
    is_after: bool
    calls: list[Call]
    """In the order of the batches. One that never reaches the module, as happens with an expert, is left out."""
    repeats_inputs: bool
    """Whether the previous stop had the very same inputs, as `k_proj` has those of `q_proj`."""


class Walk:
    """Iterate over it for the stops, and then ask for the predictions if they are wanted."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._stops: Iterator[Stop] = iter(events.__next__, None)

    def __iter__(self) -> Iterator[Stop]:
        return self._stops

    def predictions(self) -> Iterator[Prediction]:
        """One for each batch, in order. A batch's logits are only computed when it is asked for."""
        for _ in self._stops:
            pass
        return self._events


class _Pause(NamedTuple):
    name: str
    is_after: bool
    call: Call


def walk(
    weights: StreamedModule,
    forward: Callable[[Batch], _Output],
    batches: Sequence[Batch],
    before: Collection[str],
    after: Collection[str],
    advance: progress.Advance,
) -> Iterator[Stop | _Output | None]:
    """The stops, then None, then what `forward` gives. `advance` is told of each batch that enters a block."""
    passes = {greenlet(partial(forward, batch)): batch for batch in batches}
    states: dict[greenlet, Any] = {}
    modules = dict(weights.module.named_modules(remove_duplicate=False))
    order = {name: index for index, name in enumerate(modules)}
    blocks, head = set(weights.blocks), weights.head

    def pause(name: str, is_after: bool, _: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        current = getcurrent()
        if current in passes and current.parent is not None:
            call = Call(passes[current], tensors_in([*args, *kwargs.values()]), next(iter(tensors_in(output)), None))
            current.parent.switch(_Pause(name, is_after, call))

    def resume(chosen: Sequence[greenlet]) -> None:
        with torch.no_grad(), quietly():
            for one in chosen:
                enters_block = one in states and states[one].name in blocks and not states[one].is_after
                states.pop(one, None)
                states[one] = one.switch()
                if enters_block:
                    advance(1)

    def rank(state: _Pause) -> tuple[bool, int, bool]:
        """Batches part only where some skip a module, so the one that the model lists first goes first."""
        inside = len(list(modules[state.name].modules())) - 1 if state.is_after else 0
        return state.name == head, order[state.name] + inside, state.is_after

    with ExitStack() as undo:
        for name in {*before, *blocks, *filter(None, [head])}:
            hook = partial(pause, name, False)
            undo.enter_context(modules[name].register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        for name in after:
            undo.enter_context(modules[name].register_forward_hook(partial(pause, name, True), with_kwargs=True))
        undo.callback(weights.leave)
        for one in passes:
            undo.callback(one.throw)

        resume(list(passes))
        previous: list[weakref.ref[Tensor]] = []
        while waiting := [one for one in passes if not one.dead]:
            name, is_after, _ = min((states[one] for one in waiting), key=rank)
            del _
            chosen = [one for one in waiting if states[one][:2] == (name, is_after)]
            weights.leave(name)
            if is_after or name in before:
                stop = _stop_at(name, modules[name], is_after, [states[one].call for one in chosen], previous)
                yield stop
                stop.calls.clear()
            if name == head and (is_after or head not in after):
                break
            resume(chosen)
        yield None
        for one in passes:
            while not one.dead:
                resume([one])
            yield states.pop(one)


def _stop_at(name: str, module: nn.Module, is_after: bool, calls: list[Call], previous: list[Any]) -> Stop:
    """`previous` refers weakly to the last stop's inputs, and is brought up to date."""
    inputs = [call.arguments[0] for call in calls if call.arguments]
    repeats = len(inputs) == len(previous) > 0 and all(old() is new for old, new in zip(previous, inputs, strict=True))
    previous[:] = map(weakref.ref, inputs)
    return Stop(name, module, is_after, calls, repeats)


def tensors_in(result: Any) -> list[Tensor]:
    items = result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor)]
