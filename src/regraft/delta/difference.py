"""The difference between two weights, as a matrix that is read block by block, and the rounding noise in it."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from regraft.adapters.adapted import squared_norm, working_dtype
from regraft.engine.buffers import buffer
from regraft.engine.job import Job
from regraft.errors import RegraftError
from regraft.tensors.hashing import narrowest
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS, FLOATS
from regraft.tensors.value import Value, as_bytes

# A larger difference is read again for each product rather than kept.
KEPT_ELEMENTS = 64 * BLOCK_ELEMENTS
EXPONENT_BITS = 0x7F80_0000
# The mean of (2^floor(log2 x) / x)²: what a value's square says about the square of its spacing.
_MEAN_SQUARED_FLOOR = 0.54
# The highest rank that is searched for, with its spare columns, and the copies of a sketch that an iteration holds.
_WIDEST_SKETCH, _SKETCH_COPIES = 264, 4
_ALIGNMENT = 16

_T = TypeVar("_T")


@dataclass(frozen=True)
class Matrix:
    """Two tensors of one size, both taken as `rows` rows."""

    base: Value
    tuned: Value
    rows: int
    seed: int

    @property
    def columns(self) -> int:
        return self.base.spec.numel // self.rows

    @property
    def nbytes(self) -> int:
        return self.base.spec.nbytes + self.tuned.spec.nbytes

    def job(
        self, function: Callable[..., _T], *arguments: Hashable, rank: int = 0, holds: int = 0, copies: int = 1
    ) -> Job[_T]:
        """A job on the difference, which is faster with room for some `copies` of it in fp32."""
        width, numel = min(max(rank, _WIDEST_SKETCH), self.rows, self.columns), self.base.spec.numel
        sketch = 4 * _SKETCH_COPIES * width * (self.rows + self.columns)
        return Job(
            function, (self, *arguments), self.nbytes, holds + sketch, 4 * copies * numel * (numel <= KEPT_ELEMENTS)
        )


@dataclass(frozen=True)
class Noise:
    """What rounding the fine-tune to its dtype would add to a difference."""

    energy: float
    """Its squared norm."""
    edge: float
    """Its largest singular value."""


class Difference:
    """tuned − base in fp32. Building one reads both once, and measures them on the way.

    A thread's instances share their memory, so each is valid until the thread builds the next.
    """

    def __init__(self, reader: Reader, matrix: Matrix, *, weigh_base: bool = False) -> None:
        self.reader, self.matrix, self.seed, self.device = reader, matrix, matrix.seed, reader.device
        self.rows, self.columns = matrix.rows, matrix.columns
        self._step = max(1, BLOCK_ELEMENTS // self.columns)
        self.is_kept = self.rows * self.columns <= KEPT_ELEMENTS and not reader.frugal
        # Each block starts on a cache line, kept or not, since BLAS may round by where its operands lie.
        size = min(self._step, self.rows) * self.columns
        stride, count = size + -size % _ALIGNMENT, -(-self.rows // self._step) if self.is_kept else 1
        self._values = buffer("values", count * stride, reader.device).view(count, stride)
        self._scratch = buffer("scratch", size, reader.device).view(-1, self.columns)

        self.base_energy = 0.0
        self.only_cast = True
        """Whether the fine-tune is the base rounded to another dtype."""
        precisions: tuple[set[str], set[str]] = (set(), set())
        energies, by_row, by_column = (
            torch.zeros(size, dtype=torch.float32, device=reader.device)
            for size in (self.rows, self.rows, self.columns)
        )
        add_sums = self._fused_sums if is_fused(matrix, reader.device) else self._sums
        for rows in self._row_ranges():
            base, tuned = self._read(rows)
            for seen, block in zip(precisions, (base, tuned), strict=True):
                seen.add(_precision(block))
            self.only_cast = self.only_cast and _is_cast(base, tuned)
            if weigh_base:
                self.base_energy += squared_norm(self._scratch[: len(base)].copy_(base))
            add_sums(rows, base, tuned, energies[rows], by_row[rows], by_column)
        self.energy = float(energies.cpu().double().sum())
        if not math.isfinite(self.energy):
            raise RegraftError(
                f"{getattr(matrix.tuned, 'name', 'A tensor')} changes by more than float32 can hold, so it is damaged."
            )
        base_precision, self.precision = (max(seen, key=FLOATS.index) for seen in precisions)
        self.noise = self._noise(by_row, by_column, rounded_first=base_precision not in (self.precision, "bfloat16"))

    def times(self, right: Tensor) -> Tensor:
        """Δ applied to each row of `right`."""
        return torch.cat([right @ block.T for _, block in self.blocks()], dim=1)

    def transposed_times(self, left: Tensor) -> Tensor:
        """Δᵀ applied to each row of `left`."""
        total = left.new_zeros(len(left), self.columns)
        for rows, block in self.blocks():
            total.addmm_(left[:, rows], block)
        return total

    def residual(self, left: Tensor, right: Tensor) -> float:
        """The squared norm of Δ − left @ right."""
        return sum(
            squared_norm(torch.addmm(block, left[rows], right, alpha=-1, out=self._scratch[: len(block)]))
            for rows, block in self.blocks()
        )

    def sample(self, rows: int, columns: int) -> Tensor:
        """A submatrix of about this size, spread evenly over the whole."""
        picked_rows, picked_columns = (
            torch.arange(min(wanted, size), device=self.device) * size // min(wanted, size)
            for wanted, size in ((rows, self.rows), (columns, self.columns))
        )
        pieces = []
        for span, block in self.blocks():
            inside = picked_rows[(picked_rows >= span.start) & (picked_rows < span.stop)]
            pieces.append(block[inside - span.start][:, picked_columns])
        return torch.cat(pieces)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        for rows in self._row_ranges():
            yield rows, self._block(rows) if self.is_kept else self._subtract(rows, *self._read(rows))

    def pairs(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The base's and the fine-tune's own values, as they are stored."""
        return ((rows, *self._read(rows)) for rows in self._row_ranges())

    def _row_ranges(self) -> Iterator[slice]:
        return (slice(top, min(top + self._step, self.rows)) for top in range(0, self.rows, self._step))

    def _read(self, rows: slice) -> tuple[Tensor, Tensor]:
        span = range(rows.start * self.columns, rows.stop * self.columns)
        base, tuned = (value.read(self.reader, span) for value in (self.matrix.base, self.matrix.tuned))
        return base.view(-1, self.columns), tuned.view(-1, self.columns)

    def _block(self, rows: slice) -> Tensor:
        block = self._values[rows.start // self._step if self.is_kept else 0]
        return block[: (rows.stop - rows.start) * self.columns].view(-1, self.columns)

    def _subtract(self, rows: slice, base: Tensor, tuned: Tensor) -> Tensor:
        """Leaves the fine-tune's values in the scratch buffer."""
        block, widened = self._block(rows), self._scratch[: len(base)].copy_(tuned)
        if working_dtype(self.matrix.base.spec, self.matrix.tuned.spec) == torch.float64:
            return block.copy_(tuned.cpu().double() - base.cpu().double())
        return torch.sub(widened, block.copy_(base), out=block)

    def _sums(self, rows: slice, base: Tensor, tuned: Tensor, *sums: Tensor) -> None:
        """Subtract, and sum the squares of the change and of the fine-tune's values floored to powers of two."""
        energies, by_row, by_column = sums
        torch.linalg.vector_norm(self._subtract(rows, base, tuned), dim=1, out=energies).square_()
        floors = self._scratch[: len(tuned)]
        floors.view(torch.int32).bitwise_and_(EXPONENT_BITS)
        torch.sum(floors.square_(), dim=1, out=by_row)
        by_column += floors.sum(0)

    def _fused_sums(self, rows: slice, base: Tensor, tuned: Tensor, *sums: Tensor) -> None:
        from regraft.delta.difference_kernel import subtract_bfloat16

        arrays = (base.view(torch.uint16), tuned.view(torch.uint16), self._block(rows), *sums)
        subtract_bfloat16(*(tensor.numpy() for tensor in arrays))

    def _noise(self, by_row: Tensor, by_column: Tensor, *, rounded_first: bool) -> Noise:
        """Rounding adds a variance of spacing²/12 to each element, whose row and column sums give the edge."""
        limits = torch.finfo(getattr(torch, self.precision))
        # A merge may round the change before adding it, and subnormal values have a spacing of their own.
        even = _MEAN_SQUARED_FLOOR * self.energy / (self.rows * self.columns) + limits.smallest_normal**2
        # A base that is stored wider was itself rounded when it was loaded for training.
        variance = (2 if rounded_first else 1) * limits.eps**2 / 12
        energy = variance * (float(by_row.sum()) + even * self.rows * self.columns)
        edge = math.sqrt(variance * (float(by_row.max()) + even * self.columns)) + math.sqrt(
            variance * (float(by_column.max()) + even * self.rows)
        )
        # A change far below the spacing leaves most elements as they were, and then the noise is less.
        shrink = min(1.0, self.energy / energy) if energy else 1.0
        return Noise(energy * shrink, edge * math.sqrt(shrink))


def is_fused(matrix: Matrix, device: str) -> bool:
    """Whether the compiled loop takes this matrix. Small models would not earn back the time to load it."""
    is_bfloat16 = matrix.base.spec.dtype == matrix.tuned.spec.dtype == "bfloat16"
    return device == "cpu" and is_bfloat16 and matrix.base.spec.numel >= BLOCK_ELEMENTS


def _precision(block: Tensor) -> str:
    """The narrowest dtype that holds these values, which for an upcast model is the one that it was rounded to."""
    dtype = str(block.dtype).removeprefix("torch.")
    return dtype if dtype == FLOATS[0] else narrowest(as_bytes(block), dtype)[0]


def _is_cast(base: Tensor, tuned: Tensor) -> bool:
    dtypes = {tuned.dtype, getattr(torch, _precision(tuned))}
    return any(torch.equal(base.to(tuned.device, dtype), tuned.to(dtype)) for dtype in dtypes)
