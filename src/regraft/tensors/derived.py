"""Values that are computed from other values on reading."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor

from regraft.errors import RegraftError
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec
from regraft.tensors.value import File, Ref, Tiled, Value, as_bytes


@dataclass(frozen=True)
class Slice(Value):
    """A run of another value's elements, in any shape."""

    whole: Value
    start: int

    def read(self, reader: Reader, span: range) -> Tensor:
        return self.whole.read(reader, range(self.start + span.start, self.start + span.stop))


@dataclass(frozen=True)
class Joined(Value):
    """Other values' elements, one value after another."""

    parts: tuple[Value, ...]

    def read(self, reader: Reader, span: range) -> Tensor:
        pieces = [part.read(reader, inside).to(self.spec.torch_dtype) for part, inside in self.covering(span)]
        return pieces[0] if len(pieces) == 1 else torch.cat([piece.cpu() for piece in pieces])

    def covering(self, span: range) -> list[tuple[Value, range]]:
        overlaps, start = [], 0
        for part in self.parts:
            size = part.spec.numel
            if inside := range(max(span.start - start, 0), min(span.stop - start, size)):
                overlaps.append((part, inside))
            start += size
        return overlaps


@dataclass(frozen=True)
class Columns(Tiled):
    """The same run of elements from each row of another value, where a row is all that lies from one axis on."""

    whole: Value
    axis: int
    start: int

    @property
    def tile(self) -> int:
        return math.prod(self.spec.shape[self.axis :])

    @property
    def held_bytes(self) -> int:
        return self.spec.itemsize * min(self.spec.numel, BLOCK_ELEMENTS)

    def compute(self, reader: Reader, span: range) -> Tensor:
        width = math.prod(self.whole.spec.shape[self.axis :])
        first, last, step = span.start // self.tile, span.stop // self.tile, max(BLOCK_ELEMENTS // width, 1)
        # Other columns of the same rows are often read next, so the job keeps the latest rows.
        latest: dict[range, Tensor] = reader.once((Columns, self.whole), dict)
        parts = []
        for row in range(first, last, step):
            if (rows := range(row * width, min(row + step, last) * width)) not in latest:
                latest.clear()
                latest[rows] = self.whole.read(reader, rows).view(-1, width)
            parts.append(latest[rows][:, self.start : self.start + self.tile].clone())
        return torch.cat(parts)


@dataclass(frozen=True)
class SideBySide(Tiled):
    """Other values, joined along an axis other than the first."""

    parts: tuple[Value, ...]
    axis: int

    @property
    def tile(self) -> int:
        return math.prod(self.spec.shape[self.axis :])

    def compute(self, reader: Reader, span: range) -> Tensor:
        first, last = span.start // self.tile, span.stop // self.tile
        pieces = []
        for part in self.parts:
            width = math.prod(part.spec.shape[self.axis :])
            pieces.append(part.read(reader, range(first * width, last * width)).cpu().view(-1, width))
        return torch.cat(pieces, dim=1).to(self.spec.torch_dtype)


@dataclass(frozen=True)
class Cast(Value):
    source: Value
    name: str

    def read(self, reader: Reader, span: range) -> Tensor:
        return rounded(self.source.read(reader, span), self.spec.torch_dtype, self.name)


@dataclass(frozen=True)
class Computed(Value):
    """`function(inputs, *settings)`, for what needs its inputs whole."""

    function: Callable[..., Tensor]
    inputs: tuple[Value, ...]
    settings: tuple[Hashable, ...] = ()

    def read(self, reader: Reader, span: range) -> Tensor:
        def compute() -> Tensor:
            result = self.function([reader.whole(value) for value in self.inputs], *self.settings)
            return result.to(self.spec.torch_dtype).reshape(self.spec.numel)

        return reader.once((Computed, self), compute)[span.start : span.stop]

    @property
    def grain(self) -> int:
        return self.spec.numel

    @property
    def held_bytes(self) -> int:
        return 2 * self.spec.nbytes + sum(value.spec.nbytes for value in self.inputs)


@dataclass(frozen=True)
class Resident(Value):
    """A tensor that is in memory already."""

    tensor: Tensor = field(compare=False)
    identity: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Resident":
        return cls(Spec.of(tensor), tensor, id(tensor))

    def read(self, reader: Reader, span: range) -> Tensor:
        plain = self.tensor.detach().as_subclass(Tensor)
        return reader.once((self, "flat"), lambda: plain.reshape(-1))[span.start : span.stop]


def spill(folder: Path, tensor: Tensor) -> Ref:
    """Move a job's result to disk, so that memory does not grow with the model."""
    path = folder / uuid4().hex
    path.write_bytes(as_bytes(tensor).data)
    return Ref(Spec.of(tensor), File.at(path, "the staging folder"), "A result", 0)


def part_of(whole: Value, start: int, shape: Sequence[int]) -> Value:
    """A slice, which refers straight to the stored tensors where it can."""
    spec = whole.spec.as_shape(*shape)
    if start == 0 and spec == whole.spec:
        return whole
    if isinstance(whole, Joined):
        covering = whole.covering(range(start, start + spec.numel))
        if len(covering) == 1:
            return part_of(covering[0][0], covering[0][1].start, shape)
        if all(len(inside) == part.spec.numel for part, inside in covering):
            return Joined(spec, tuple(part for part, _ in covering))
    return Slice(spec, whole, start)


def narrowed(whole: Value, axis: int, start: int, length: int) -> Value:
    """Do as `torch.narrow` does."""
    old = whole.spec.shape
    shape, first = (*old[:axis], length, *old[axis + 1 :]), start * math.prod(old[axis + 1 :])
    return Columns(whole.spec.as_shape(*shape), whole, axis, first) if axis else part_of(whole, first, shape)


def concatenated(parts: Sequence[Value], axis: int, dtype: str) -> Value:
    """Do as `torch.cat` does."""
    shape = parts[0].spec.shape
    spec = Spec(dtype, (*shape[:axis], sum(part.spec.shape[axis] for part in parts), *shape[axis + 1 :]))
    return SideBySide(spec, tuple(parts), axis) if axis else Joined(spec, tuple(parts))


def axis_moved(value: Value, old: int, new: int) -> Value:
    shape = list(value.spec.shape)
    shape.insert(new, shape.pop(old))
    low, high = sorted((old, new))
    if sum(size > 1 for size in shape[low : high + 1]) < 2:  # The elements keep their order.
        return part_of(value, 0, shape)
    return Computed(value.spec.as_shape(*shape), _move_axis, (value,), (old, new))


def cast(value: Value, dtype: str, name: str) -> Value:
    """The value in another float dtype. Integers and booleans stay as they are."""
    if not value.spec.is_float or value.spec.dtype == dtype:
        return value
    return Cast(value.spec.as_dtype(dtype), value, name)


def rounded(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round to a dtype, refusing a value that it cannot hold."""
    result = values.to(dtype)
    if result.numel() and not all(bound.isfinite() for bound in torch.aminmax(result)):
        if values.numel() == 1 and values.isinf():
            return result
        largest = values.abs().max()
        if not largest.isfinite():
            raise RegraftError(f"{name} would hold NaN or infinite values.")
        raise RegraftError(
            f"{name} reaches {largest.item():.3g}, which overflows {Spec.of(result).dtype}. "
            "Use --dtype bfloat16 or float32."
        )
    return result


def _move_axis(inputs: list[Tensor], old: int, new: int) -> Tensor:
    return inputs[0].movedim(old, new)
