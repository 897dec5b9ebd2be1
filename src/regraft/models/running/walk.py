"""Taking many batches through a model together, and stopping them at chosen modules.

Each batch's forward pass is the model's own, run in a greenlet. A hook pauses it where a block has to be read or where
the caller asked to look, until every other batch is there too. So it works for any architecture, and a block is read
once for all the batches.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import error as GreenletError
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from regraft.engine import progress
from regraft.models.running.examples import Batch
from regraft.models.running.parking import Parking, can_park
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
    parking: Parking | None

    def inputs(self, argument: int = 0, chosen: Tensor | None = None) -> Tensor:
        """A row for each real token, or for those of them that have these indexes."""
        return self._rows(self.arguments[argument], chosen)

    def outputs(self) -> Tensor:
        """A row for each real token. Only a stop after the module has them."""
        assert self.output is not None, "the module has not run yet"
        return self._rows(self.output)

    def _rows(self, activations: Tensor, chosen: Tensor | None = None) -> Tensor:
        rows = self.batch.unpadded(activations, chosen)
        if self.parking:
            self.parking.evict(activations)
        return rows


@dataclass(frozen=True, eq=False)
class Stop:
    """The batches are paused at this module, and its block's weights are in memory. It is valid until the next stop."""

    name: str
    module: nn.Module
    is_after: bool
    calls: list[Call]
    """In the order of the batches. One that never reaches the module, as happens with an expert, is left out."""


class Overflow(NamedTuple):
    """Where the passes of a walk wait that are beyond the tokens for which there is memory."""

    folder: Path
    tokens: int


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


class _Pass(greenlet):
    """One batch's forward pass. It pauses at these modules, each with whether that is after the call."""

    def __init__(self, run: Callable[[], Any], batch: Batch, places: Collection[tuple[str, bool]]) -> None:
        super().__init__(run)
        self.batch, self.places = batch, places
        self.parking: Parking | None = None
        self.state: Any = None
        """Where it is paused, or at the end what it gave."""

    def resume(self) -> None:
        self.state = None
        with self.parking or nullcontext():
            self.state = self.switch()
        if self.parking and not self.dead:
            self.parking.park()


def _pause(name: str, is_after: bool, _: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
    if isinstance(current := getcurrent(), _Pass) and (name, is_after) in current.places and current.parent is not None:
        arguments, outputs = tensors_in([*args, *kwargs.values()]), tensors_in(output)
        call = Call(current.batch, arguments, outputs[0] if outputs else None, current.parking)
        current.parent.switch(_Pause(name, is_after, call))


def walk(
    weights: StreamedModule,
    forward: Callable[[Batch], _Output],
    batches: Sequence[Batch],
    before: Collection[str],
    after: Collection[str],
    advance: progress.Advance,
    overflow: Overflow | None = None,
) -> Iterator[Stop | _Output | None]:
    """The stops, then None, then what `forward` gives. `advance` is told of each batch that enters a block."""
    modules = dict(weights.module.named_modules(remove_duplicate=False))
    order = {name: index for index, name in enumerate(modules)}
    blocks, head = set(weights.blocks), weights.head
    places = {(name, False) for name in (*before, *blocks, head) if name} | {(name, True) for name in after}
    # Hooks stay for good. An abandoned walk ends whenever it is collected, which may be in the middle of another's.
    for name, is_after in places - weights.pauses:
        if is_after:
            modules[name].register_forward_hook(partial(_pause, name, True), with_kwargs=True)
        else:
            modules[name].register_forward_pre_hook(partial(_pause, name, False), prepend=True, with_kwargs=True)
    weights.pauses |= places
    passes = [_Pass(partial(forward, batch), batch, places) for batch in batches]
    for one, tokens in zip(passes, accumulate(batch.tokens for batch in batches), strict=True):
        if overflow and tokens > overflow.tokens and can_park(weights.runner.device):
            one.parking = Parking(overflow.folder)

    def resume(chosen: Sequence[_Pass]) -> None:
        with torch.no_grad():
            for one in chosen:
                enters_block = one.state is not None and one.state.name in blocks and not one.state.is_after
                one.resume()
                if enters_block:
                    advance(1)

    def rank(one: _Pass) -> tuple[bool, int, bool]:
        """Batches part only where some skip a module, so the one that the model lists first goes first."""
        name, is_after, _ = one.state
        return name == head, order[name] + (len(list(modules[name].modules())) - 1 if is_after else 0), is_after

    try:
        resume(passes)
        while waiting := [one for one in passes if not one.dead]:
            name, is_after = min(waiting, key=rank).state[:2]
            chosen = [one for one in waiting if one.state[:2] == (name, is_after)]
            weights.leave(name)
            if is_after or name in before:
                yield (stop := Stop(name, modules[name], is_after, [one.state.call for one in chosen]))
                stop.calls.clear()
            if name == head and (is_after or head not in after):
                break
            resume(chosen)
        weights.leave()
        yield None
        for one in passes:
            while not one.dead:
                resume([one])
            yield vars(one).pop("state")
    finally:
        with suppress(GreenletError):  # Collected on another thread, the passes are left for their own thread to end.
            for one in passes:
                one.throw()


def tensors_in(result: Any) -> list[Tensor]:
    items = result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else [result]
    return [item for item in items if isinstance(item, Tensor)]
