"""Taking the text through a student and its teachers side by side, from layer to layer."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.engine import progress
from regraft.engine.memory import return_freed_memory
from regraft.fitting.layers import Layer, Linear, Tokens
from regraft.fitting.teachers import Teacher
from regraft.fitting.wiring import Wiring, Writer
from regraft.models import roles
from regraft.models.running.examples import ENCODER, Batch, tokens_in
from regraft.models.running.memory import Footprint
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Call, Overflow, Stop, Walk

RESIDENT_BYTES = 300_000_000
"""Of the states of all the models together. The rest of the text waits on disk."""
_Calls = Mapping[Batch, Call]


class _Share(NamedTuple):
    """What one batch adds to a fit."""

    teacher: int
    is_validation: bool
    rows: Tensor
    """The indexes of the tokens that count."""
    weights: Tensor


class SideBySide:
    """`modules` are linear layers, routers and stacks of experts. Without `runs_teachers`, only their text is used.

    `others` are further students, which go where the first leads. That may be a teacher's own model. `starts` are
    single tokens, which are trained on beside the texts.
    """

    def __init__(
        self,
        model: RunningModel,
        teachers: Sequence[Teacher],
        modules: Collection[str],
        scratch: Path,
        *,
        runs_teachers: bool,
        others: Sequence[RunningModel] = (),
        starts: Sequence[Batch] = (),
        watch: Callable[[Stop, list[str]], None] = lambda *_: None,
    ) -> None:
        """`watch` is shown each of the first student's stops, with the modules that read that input."""
        self.model, self.teachers, self._modules, self._scratch = model, teachers, modules, scratch
        self.shares = {batch: share for pair in enumerate(teachers) for batch, share in _shares(*pair)}
        self.shares |= _shares_of_starts(starts, teachers)
        self._starts = set(starts)
        self._wiring, self._watch = Wiring.of(model, teachers[0].split.training[0], modules), watch
        self._firsts = [name for name in modules if self._first_reader(name) == name]
        # The tokens that reach a separate expert cannot be matched with those that reach the teacher's.
        self._taught = [
            name
            for name in (self._firsts if runs_teachers else ())
            if not roles.expert_of(name)
            and all(counterpart(model, one, name) in one.model.architecture.modules for one in teachers)
        ]
        self._writers = {
            name: writer._replace(is_last=writer.is_last and all(_can_bridge(model, one, name) for one in teachers))
            for name, writer in self._wiring.writers.items()
            if name in self._taught
        }
        self._streams = {writer.stream for writer in self._writers.values()}
        models = dict.fromkeys(teacher.model for teacher in teachers if self._taught and teacher.model is not model)
        states = Footprint(model).states(tokens_in(self.shares), inside_blocks=True)
        self._resident_share = RESIDENT_BYTES / (states * (1 + bool(models) + len(others)))
        self._followers = {model: self._follower(model) for model in models}
        self._others = {
            other: _Follower(self._walk(other, list(self.shares), {*self._taught, *self._streams}), self._streams)
            for other in others
        }

    def __iter__(self) -> Iterator[list[Layer]]:
        """Each layer, or the same matrix of every expert of a stack. Replace its weights before asking for the next."""
        return (layers[self.model] for layers in self.together())

    def together(self) -> Iterator[dict[RunningModel, list[Layer]]]:
        """The same for each student. The others are left out where their tokens cannot be matched."""
        waiting, stream = set(self._firsts), dict[Batch, Call]()
        with progress.steps("Solving the layers", len(waiting)) as advance:
            walk = self._walk(self.model, list(self.shares), {*waiting, *self._streams})
            self._followers.setdefault(self.model, _Follower(walk))  # It may be a teacher's own.
            for stop in walk:
                if stop.name in self._streams:
                    stream = {call.batch: call for call in stop.calls}
                if stop.name in waiting:  # A model such as ALBERT calls one layer many times.
                    waiting.remove(stop.name)
                    if self.model.runner.budget.is_given:
                        return_freed_memory()
                    yield from self._meet(stop, stream)
                    advance(1)

    def _meet(self, stop: Stop, stream: _Calls) -> Iterator[dict[RunningModel, list[Layer]]]:
        name, writer, own = stop.name, self._writers.get(stop.name), ({one.batch: one for one in stop.calls}, stream)
        readers = [reader for reader in self._modules if self._first_reader(reader) == name]
        self._watch(replace(stop, calls=[call for call in stop.calls if call.batch not in self._starts]), readers)
        taught = [own if one.model is self.model else self._follow(one, name) for one in self.teachers]
        meetings = [_Meeting(self, self.model, name, writer, *own, [({}, {}) if one is own else one for one in taught])]
        for other, follower in self._others.items() if name in self._taught else ():
            theirs = follower.calls_at(name, writer.stream if writer else "")
            meetings.append(_Meeting(self, other, name, writer, *theirs, taught))
        for layers in zip(*(meeting.layers(readers) for meeting in meetings), strict=True):
            yield {meeting.model: one for meeting, one in zip(meetings, layers, strict=True)}

    def give_targets(self) -> None:
        """Once the teachers have come this far, what they predict costs little more."""
        return_freed_memory()  # The logits are too large to go where the solvers' tensors were.
        for model, follower in self._followers.items():
            predictions = follower.walk.predictions()
            for teacher in (teacher for teacher in self.teachers if teacher.model is model):
                teacher.targets(next(predictions) for batches in teacher.fitting_batches for _ in batches)

    def _first_reader(self, name: str) -> str:
        return self._wiring.first_reader.get(name, name)

    def _walk(self, model: RunningModel, batches: list[Batch], before: Collection[str]) -> Walk:
        overflow = Overflow(self._scratch, int(self._resident_share * tokens_in(batches)))
        return model.walk(batches, before=before, overflow=overflow)

    def _follower(self, model: RunningModel) -> "_Follower":
        teacher = next(teacher for teacher in self.teachers if teacher.model is model)
        places = [self._places(teacher, name) for name in self._taught]
        batches = [batch for batch, share in self.shares.items() if self.teachers[share.teacher].model is model]
        walk = self._walk(model, batches, {name for pair in places for name in pair if name})
        return _Follower(walk, {stream for _, stream in places})

    def _follow(self, teacher: Teacher, name: str) -> tuple[_Calls, _Calls]:
        if name not in self._taught:
            return {}, {}
        return self._followers[teacher.model].calls_at(*self._places(teacher, name))

    def _places(self, teacher: Teacher, name: str) -> tuple[str, str]:
        """The teacher's layer, and if it writes to the residual stream, where that is seen."""
        writer = self._writers.get(name)
        theirs = partial(counterpart, self.model, teacher, is_last=bool(writer and writer.is_last))
        return theirs(name), theirs(writer.stream) if writer else ""


def counterpart(student: RunningModel, teacher: Teacher, name: str, *, is_last: bool = False) -> str:
    """The teacher's name for a part of the student. A block's last layer answers to the last block that it replaces."""
    if not (teacher.alignment.blocks and (block := student.block_of(name))):
        return name
    theirs = teacher.alignment.blocks[student.blocks.index(block)][-1 if is_last else 0]
    return teacher.model.blocks[theirs] + name.removeprefix(block)


def _can_bridge(student: RunningModel, teacher: Teacher, name: str) -> bool:
    """In a hybrid, the last block of a gap may be of another kind."""
    theirs = counterpart(student, teacher, f"{name}.weight", is_last=True)
    return teacher.model.architecture.shapes.get(theirs) == student.architecture.shapes[f"{name}.weight"]


@dataclass(eq=False)
class _Follower:
    """A walk that is taken on to where the first student is."""

    walk: Walk
    streams: Collection[str] = ()
    """The last of these that it passed is kept, since other layers come between it and the one that writes to it."""
    _calls: dict[str, _Calls] = field(default_factory=dict)

    def calls_at(self, layer: str, stream: str) -> tuple[_Calls, _Calls]:
        stops = iter(self.walk)
        while layer not in self._calls:
            self._calls = dict([(name, calls) for name, calls in self._calls.items() if name in self.streams][-1:])
            if (stop := next(stops, None)) is None:
                break
            self._calls[stop.name] = {call.batch: call for call in stop.calls}
        return self._calls.get(layer, {}), self._calls.get(stream, {})


@dataclass(eq=False)
class _Meeting:
    """A student and its teachers, paused before the same layer."""

    walk: SideBySide
    model: RunningModel
    name: str
    writer: Writer | None
    calls: _Calls
    stream: _Calls
    taught: list[tuple[_Calls, _Calls]]
    """For each teacher, its calls of the layer and those that show its residual stream."""

    def layers(self, readers: Sequence[str]) -> Iterator[list[Layer]]:
        model, name = self.model, self.name
        if name not in model.weights.stacks:
            is_bridge = any(self._theirs(one, name) != counterpart(model, one, name) for one in self.walk.teachers)
            names = [f"{reader}.weight" for reader in readers]
            yield [self._layer(names, None, self._tokens, is_bridge)]
            return
        first, second = model.weights.stacks[name].matrices
        experts, pooled = range(model.architecture.shapes[first][0]), self._layer([first], None, self._tokens)
        yield [replace(self._layer([first], one, partial(self._states, one)), pooled=pooled) for one in experts]
        yield [self._layer([second], one, partial(self._neurons, one)) for one in experts]

    def _layer(
        self, names: list[str], expert: int | None, tokens: Callable[[bool], Iterator[Tokens]], is_bridge: bool = False
    ) -> Layer:
        model, width = self.model, self.model.architecture.input_width(names[0])
        own, taught = partial(Linear.of, model, expert=expert), partial(self._linear, expert)
        return Layer(names, expert, width, model.device, model.weights.product_dtype, tokens, own, taught, is_bridge)

    def _calls(self, validation: bool) -> Iterator[tuple[Call, _Share]]:
        shares = ((call, self.walk.shares[call.batch]) for call in self.calls.values() if call.arguments)
        return ((call, share) for call, share in shares if share.is_validation == validation)

    def _tokens(self, validation: bool) -> Iterator[Tokens]:
        for call, share in self._calls(validation):
            if _has_row_for_each_token(call):
                yield self._gathered(call, share.teacher, share.rows, share.weights)
            elif len(share.weights):  # Pooled states, a decoder's, or the tokens of a separate expert.
                yield self._gathered(call, share.teacher, None, share.weights.min().expand(len(call.inputs())))

    def _states(self, expert: int, validation: bool) -> Iterator[Tokens]:
        """An expert's tokens are those that the student sends it, and each counts by the square of its gate."""
        for call, share in self._calls(validation):
            chosen, gates = self._routing[call.batch]
            gate = (gates * (chosen == expert)).sum(1).cpu()
            sent = gate.nonzero()[:, 0]
            yield self._gathered(call, share.teacher, share.rows[sent], (share.weights * gate.square())[sent])

    def _neurons(self, expert: int, validation: bool) -> Iterator[Tokens]:
        for tokens in (tokens for tokens in self._states(expert, validation) if len(tokens.inputs)):
            teacher, taught = self.walk.teachers[tokens.teacher], tokens.taught
            if taught is not None:
                stack = teacher.model.weights.stacks[self._theirs(teacher, self.name)]
                taught = stack.neurons(self._their_expert(teacher, expert), taught)
            inputs = self.model.weights.stacks[self.name].neurons(expert, tokens.inputs)
            yield tokens._replace(inputs=inputs, taught=taught)

    @cached_property
    def _routing(self) -> dict[Batch, tuple[Tensor, Tensor]]:
        counted = ((call, self.walk.shares[call.batch].rows) for call in self.calls.values())
        return {call.batch: (call.inputs(1, rows), call.inputs(2, rows).float()) for call, rows in counted}

    def _gathered(self, call: Call, teacher: int, rows: Tensor | None, weights: Tensor) -> Tokens:
        theirs, their_stream = (calls.get(call.batch) for calls in self.taught[teacher])
        inputs, drift = call.inputs(0, rows).float(), None
        taught = theirs.inputs(0, rows).float() if theirs else None
        if self.writer and their_stream:
            drift = their_stream.inputs(0, rows).sub_(self.stream[call.batch].inputs(0, rows)).div_(self.writer.gain)
        weights = weights.to(inputs.device).repeat_interleave(inputs.shape[1:-1].numel())
        flat = inputs.flatten(0, -2), None if taught is None else taught.flatten(0, -2)
        return Tokens(*flat, drift, weights, teacher)

    def _linear(self, expert: int | None, number: int, name: str) -> Linear:
        teacher = self.walk.teachers[number]
        theirs = None if expert is None else self._their_expert(teacher, expert)
        return Linear.of(teacher.model, self._theirs(teacher, name), theirs)

    def _theirs(self, teacher: Teacher, name: str) -> str:
        return counterpart(self.model, teacher, name, is_last=bool(self.writer and self.writer.is_last))

    def _their_expert(self, teacher: Teacher, expert: int) -> int:
        numbers = teacher.alignment.experts.get(self.name)
        return numbers[expert] if numbers else expert


def _has_row_for_each_token(call: Call) -> bool:
    masks, shape = call.batch.masks, call.arguments[0].shape
    return len(masks) == 1 and masks[ENCODER].numel() in (shape[:-1].numel(), shape[:2].numel() * (len(shape) > 2))


def _shares(number: int, teacher: Teacher) -> Iterator[tuple[Batch, _Share]]:
    """In a causal model, examples that begin alike have equal rows there, as they do under one system prompt.

    Such a row is used once, at the sum of their weights, and so is never both trained on and validated on.
    """
    training, validation = teacher.fitting_batches
    batches, first_places, places = [*training, *validation], dict[tuple[int, int], int](), list[int]()
    for example in (example for batch in batches for example in batch.examples):
        previous = -1
        for token in example.ids[ENCODER]:
            is_causal = teacher.model.kind == "causal"
            previous = first_places.setdefault((previous, token), len(places)) if is_causal else len(places)
            places.append(previous)
    weights = torch.tensor(places).bincount(minlength=len(places)) * (teacher.importance / len(places))
    sizes = [int(batch.masks[ENCODER].sum()) for batch in batches]
    for index, (batch, part) in enumerate(zip(batches, weights.split(sizes), strict=True)):
        rows = part.nonzero()[:, 0]
        yield batch, _Share(number, index >= len(training), rows, part[rows])


def _shares_of_starts(starts: Sequence[Batch], teachers: Sequence[Teacher]) -> Iterator[tuple[Batch, _Share]]:
    """Each counts as much as the average token of the texts."""
    weight = sum(one.importance for one in teachers) / sum(tokens_in(one.split.fitting) for one in teachers)
    for batch in starts:
        yield batch, _Share(0, False, torch.arange(batch.tokens), torch.full((batch.tokens,), weight))
