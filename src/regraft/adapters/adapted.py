"""Weights with an adapter's change added as they are read, in fp32."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from regraft.adapters.adapter import Factors
from regraft.tensors.derived import cast, rounded
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Tiled, Value

CHANGE, LOST = "change", "lost"
"""Tallies of squared norms: of the change, and of what rounding the sum did to it."""


class Orientation(Enum):
    """How B and A make a change of the weight's shape."""

    PLAIN = auto()
    """[out, in], or a convolution's [out, in, *kernel]."""
    TRANSPOSED = auto()
    """[in, out]: GPT-2's Conv1D, and embeddings."""
    EXPERTS = auto()
    """[experts, out, in]."""
    EXPERTS_TRANSPOSED = auto()

    @property
    def is_stack(self) -> bool:
        return self in (Orientation.EXPERTS, Orientation.EXPERTS_TRANSPOSED)

    @property
    def is_transposed(self) -> bool:
        return self in (Orientation.TRANSPOSED, Orientation.EXPERTS_TRANSPOSED)

    def matrices(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The weight as a number of matrices, and their rows and columns."""
        return (shape[0], shape[1], shape[2]) if self.is_stack else (1, shape[0], math.prod(shape[1:]))

    def matrix_size(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.matrices(shape)[1:])

    def factor_shapes(self, shape: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of A and B in PEFT's file."""
        if self is Orientation.PLAIN:
            return (rank, *shape[1:]), (shape[0], rank, *[1] * (len(shape) - 2))
        experts, rows, columns = self.matrices(shape)
        outputs, inputs = (columns, rows) if self.is_transposed else (rows, columns)
        return (experts * rank, inputs), (outputs, experts * rank)

    def unpack(self, a: Tensor, b: Tensor, experts: int, expert: int) -> tuple[Tensor, Tensor]:
        """One matrix's change as `left @ right`. A holds the experts one after another, and B interleaves them."""
        rank = a.shape[0] // experts
        a, b = a.flatten(1)[expert * rank : (expert + 1) * rank], b.flatten(1)[:, expert::experts]
        return (a.T, b.T) if self.is_transposed else (b, a)

    def factors_for(
        self, reader: Reader, factors: Factors, shape: tuple[int, ...], rows: range
    ) -> tuple[Tensor, Tensor]:
        """`left` and `right` for some rows that lie within one matrix."""
        experts, height, _ = self.matrices(shape)
        expert, top = divmod(rows.start, height)
        left, right = self.unpack(reader.whole(factors.a), reader.whole(factors.b), experts, expert)
        return left[top : top + len(rows)], right


@dataclass(frozen=True)
class Adapted(Tiled):
    """W + strength · (W' − W), where W' is W + scale · BA, renormalised if the adapter is a DoRA."""

    name: str
    base: Value
    factors: Factors
    form: Orientation
    scale: float
    strength: float
    tallied: bool

    @property
    def tile(self) -> int:
        return self.form.matrices(self.spec.shape)[2]

    @property
    def segment(self) -> int:
        return self.form.matrix_size(self.spec.shape)

    @property
    def held_bytes(self) -> int:
        return self.factors.a.spec.nbytes + self.factors.b.spec.nbytes

    def compute(self, reader: Reader, span: range) -> Tensor:
        weight, change = self._terms(reader, span)
        if self.factors.magnitude is not None:
            direction = weight + change
            change = direction * self._gain(reader, self.factors.magnitude, span, direction) - weight
        if self.strength != 1:
            change *= self.strength
        return _added(reader, self, weight, change)

    def _terms(self, reader: Reader, span: range) -> tuple[Tensor, Tensor]:
        """W and scale · BA, for rows that lie within one matrix."""
        dtype = working_dtype(self.base.spec)
        weight = self.base.read(reader, span).to(reader.device, dtype).view(-1, self.tile)
        if self.factors.product is not None:
            change = self.factors.product.read(reader, span).to(reader.device, dtype, copy=True).view_as(weight)
        else:
            left, right = self.form.factors_for(reader, self.factors, self.spec.shape, rows_in(span, self.tile))
            # Contiguous operands take the same path through BLAS, so tied weights with mirrored factors stay equal.
            change = left.to(dtype).contiguous() @ right.to(dtype).contiguous()
        return weight, change if self.scale == 1 else change.mul_(self.scale)

    def _gain(self, reader: Reader, stored: Value, span: range, direction: Tensor) -> Tensor:
        """What brings each row, or each column, to the DoRA's magnitude."""
        magnitude = reader.whole(stored).flatten().to(direction.dtype)
        if self.form.is_transposed == self.factors.magnitude_by_input:
            rows = rows_in(span, self.tile)
            return magnitude[rows.start : rows.stop].div(direction.norm(dim=1)).unsqueeze(1)
        # A convolution's input has a column for each place in the kernel.
        squares = reader.once((self, "squares"), lambda: self._column_squares(reader)).view(len(magnitude), -1)
        return (magnitude / squares.sum(1).sqrt()).unsqueeze(1).expand_as(squares).flatten()

    def _column_squares(self, reader: Reader) -> Tensor:
        total = torch.zeros(self.tile, dtype=working_dtype(self.base.spec), device=reader.device)
        for block in self.spec.blocks():
            weight, change = self._terms(reader, block)
            total += (weight + change).square().sum(0)
        return total


@dataclass(frozen=True)
class Shifted(Value):
    """W + scale · D, for a change D that is stored whole."""

    name: str
    base: Value
    difference: Value
    scale: float
    tallied: bool = False

    def read(self, reader: Reader, span: range) -> Tensor:
        dtype = working_dtype(self.base.spec)
        weight, change = (part.read(reader, span).to(reader.device, dtype) for part in (self.base, self.difference))
        return _added(reader, self, weight, self.scale * change)


@dataclass(frozen=True)
class Scaled(Value):
    name: str
    source: Value
    scale: float

    @classmethod
    def of(cls, source: Value, scale: float, name: str, dtype: str = "float32") -> Value:
        return cast(source, dtype, name) if scale == 1 else cls(source.spec.as_dtype(dtype), name, source, scale)

    def read(self, reader: Reader, span: range) -> Tensor:
        values = self.source.read(reader, span).to(working_dtype(self.source.spec))
        return rounded(self.scale * values, self.spec.torch_dtype, self.name)


@dataclass(frozen=True)
class WithRows(Tiled):
    """A table with some of its rows replaced."""

    name: str
    table: Value
    indices: tuple[int, ...]
    rows: Value

    @property
    def tile(self) -> int:
        return self.spec.shape[1]

    def compute(self, reader: Reader, span: range) -> Tensor:
        dtype, rows = self.spec.torch_dtype, rows_in(span, self.tile)
        block = rounded(self.table.read(reader, span).to(reader.device), dtype, self.name).view(-1, self.tile).clone()
        for position, index in enumerate(self.indices):
            if index in rows:
                block[index - rows.start] = rounded(reader.whole(self.rows)[position], dtype, self.name)
        return block


@dataclass(frozen=True)
class TalliedCast(Value):
    """An adapted weight, rounded for saving. It tallies what that loses."""

    name: str
    exact: Value

    @property
    def grain(self) -> int:
        return self.exact.grain

    def read(self, reader: Reader, span: range) -> Tensor:
        exact = self.exact.read(reader, span)
        saved = rounded(exact, self.spec.torch_dtype, self.name)
        reader.tally(self.name, LOST, float((exact - saved).square_().sum()))
        return saved


def _added(reader: Reader, value: Adapted | Shifted, weight: Tensor, change: Tensor) -> Tensor:
    """The sum, which uses up `change`."""
    if value.tallied:
        reader.tally(value.name, CHANGE, squared_norm(change))
    return rounded(change.add_(weight), value.spec.torch_dtype, value.name)


def rows_in(span: range, width: int) -> range:
    return range(span.start // width, span.stop // width)


def working_dtype(*specs: Spec) -> torch.dtype:
    return torch.float64 if any(spec.dtype == "float64" for spec in specs) else torch.float32


def squared_norm(matrix: Tensor) -> float:
    """Row by row, because one long fp32 sum is off in the fourth digit."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).cpu().double().square().sum())
