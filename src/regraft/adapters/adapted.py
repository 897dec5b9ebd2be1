"""Weights with an adapter's change added as they are read: in fp32, and rounded once."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from regraft.adapters.adapter import Factors
from regraft.tensors.derived import rounded
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value

CHANGE, LOST = "change", "lost"
"""Tallies of squared norms: of the change, and of what rounding the sum did to it."""


class Form(Enum):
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
        return self in (Form.EXPERTS, Form.EXPERTS_TRANSPOSED)

    @property
    def is_transposed(self) -> bool:
        return self in (Form.TRANSPOSED, Form.EXPERTS_TRANSPOSED)

    def matrices(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The weight as a number of matrices, and their rows and columns."""
        return (shape[0], shape[1], shape[2]) if self.is_stack else (1, shape[0], math.prod(shape[1:]))

    def factor_shapes(self, shape: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of A and B in PEFT's file."""
        if self is Form.PLAIN:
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


def read_by_rows(form: Form, shape: tuple[int, ...], span: range, compute: Callable[[range], Tensor]) -> Tensor:
    """These elements, from a function that gives whole rows of one matrix at a time."""
    _, rows, columns = form.matrices(shape)
    first, last = span.start // columns, -(-span.stop // columns)
    edges = [first, *range((first // rows + 1) * rows, last, rows), last]
    pieces = [compute(range(*pair)) for pair in itertools.pairwise(edges)]
    joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return joined.view(-1)[span.start - first * columns : span.stop - first * columns]


@dataclass(frozen=True)
class Adapted(Value):
    """W + strength · (W' − W), where W' is W + scale · BA, renormalised if the adapter is a DoRA."""

    name: str
    base: Value
    factors: Factors
    form: Form
    scale: float
    strength: float
    tallied: bool

    @property
    def held_bytes(self) -> int:
        return self.factors.a.spec.nbytes + self.factors.b.spec.nbytes

    def read(self, reader: Reader, span: range) -> Tensor:
        return read_by_rows(self.form, self.spec.shape, span, lambda rows: self._merged(reader, rows))

    def _merged(self, reader: Reader, rows: range) -> Tensor:
        weight, change = self._terms(reader, rows)
        if self.factors.magnitude is not None:
            magnitude = reader.whole(self.factors.magnitude).flatten().to(weight.dtype)
            direction = weight + change
            if self.form.is_transposed:
                gain = magnitude / reader.once((self, "norms"), lambda: self._column_norms(reader))
            else:
                gain = (magnitude[rows.start : rows.stop] / direction.norm(dim=1)).unsqueeze(1)
            change = direction * gain - weight
        if self.strength != 1:
            change *= self.strength
        if self.tallied:
            reader.tally(self.name, CHANGE, squared_norm(change))
        exact = change.add_(weight)
        merged = rounded(exact, self.spec.torch_dtype, self.name)
        if self.tallied and merged is not exact:
            reader.tally(self.name, LOST, squared_norm(exact.sub_(merged)))
        return merged

    def _terms(self, reader: Reader, rows: range) -> tuple[Tensor, Tensor]:
        """W and scale · BA, for rows that lie within one matrix."""
        columns = self.form.matrices(self.spec.shape)[2]
        dtype = working_dtype(self.base.spec)
        weight = self.base.read(reader, range(rows.start * columns, rows.stop * columns))
        left, right = self.form.factors_for(reader, self.factors, self.spec.shape, rows)
        # Contiguous operands take the same path through BLAS, so tied weights with mirrored factors stay equal.
        change = left.to(dtype).contiguous() @ right.to(dtype).contiguous()
        return weight.to(reader.device, dtype).view(-1, columns), change if self.scale == 1 else change.mul_(self.scale)

    def _column_norms(self, reader: Reader) -> Tensor:
        columns = self.spec.shape[1]
        total = torch.zeros(columns, dtype=working_dtype(self.base.spec), device=reader.device)
        for block in self.spec.blocks():
            weight, change = self._terms(reader, range(block.start // columns, block.stop // columns))
            total += (weight + change).square().sum(0)
        return total.sqrt()


@dataclass(frozen=True)
class WithRows(Value):
    """A table with some of its rows replaced."""

    name: str
    table: Value
    indices: tuple[int, ...]
    rows: Value

    def read(self, reader: Reader, span: range) -> Tensor:
        return read_by_rows(Form.PLAIN, self.spec.shape, span, lambda rows: self._rows(reader, rows))

    def _rows(self, reader: Reader, rows: range) -> Tensor:
        width, dtype = self.spec.shape[1], self.spec.torch_dtype
        table = self.table.read(reader, range(rows.start * width, rows.stop * width))
        block = rounded(table.to(reader.device), dtype, self.name).view(-1, width).clone()
        for position, index in enumerate(self.indices):
            if index in rows:
                block[index - rows.start] = rounded(reader.whole(self.rows)[position], dtype, self.name)
        return block


def shifted(inputs: list[Tensor], scale: float, dtype: str, name: str) -> Tensor:
    bias, shift = inputs
    return rounded(bias.float() + scale * shift.float(), getattr(torch, dtype), name)


def working_dtype(*specs: Spec) -> torch.dtype:
    return torch.float64 if any(spec.dtype == "float64" for spec in specs) else torch.float32


def squared_norm(matrix: Tensor) -> float:
    """Row by row, because one long fp32 sum is off in the fourth digit."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).cpu().double().square().sum())
