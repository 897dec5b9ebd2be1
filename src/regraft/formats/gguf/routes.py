"""How a GGUF tensor is made from a checkpoint's tensors, and how those are made from it again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regraft.tensors.arrays import Singles, Spliced, read_singles, reshaped, transposed
from regraft.tensors.reader import Reader
from regraft.tensors.rows import ZERO, Rows, gather_rows
from regraft.tensors.value import Raw, Tiled, Value

Shape = tuple[int, ...]


class Function(Enum):
    """What conversion does to each value."""

    NONE = auto()
    PLUS_ONE = auto()
    """Gemma's norms store their gain less one."""
    MINUS_EXP = auto()
    """State-space layers store the logarithm of their decay."""

    def __call__(self, values: Singles) -> Singles:
        if self is Function.NONE:
            return values
        with np.errstate(over="ignore"):
            return values + 1 if self is Function.PLUS_ONE else -np.exp(values)

    def inverse(self, values: Singles) -> Singles:
        if self is Function.NONE:
            return values
        return values - 1 if self is Function.PLUS_ONE else np.log(-values)


def order(indexes: ArrayLike) -> bytes:
    """Indexes as a route holds them. Unlike an array, bytes can be hashed."""
    return _shared(np.asarray(indexes, np.int64).tobytes())


@lru_cache(maxsize=32)
def _shared(indexes: bytes) -> bytes:
    """Every layer has the same orders, and one for a stack of experts takes megabytes."""
    return indexes


def _gathered(tables: Sequence[Value], rows: ArrayLike, owners: ArrayLike = 0) -> Value:
    table = gather_rows(tables, rows, owners)
    return replace(table, picks=_shared(table.picks)) if isinstance(table, Rows) else table


def indexes_of(held: bytes) -> NDArray[np.int64]:
    return np.frombuffer(held, np.int64)


@dataclass(frozen=True)
class Route:
    """The sources' rows are put one after another, and the tensor takes its rows from those.

    A vector's rows are its elements.
    """

    sources: Mapping[str, Shape]
    """By their names on disk."""
    shape: Shape
    is_transposed: bool = False
    """Whether each source's last two axes are swapped first."""
    rows: bytes | None = None
    """The rows that it takes; by default all, in order. `ZERO` stands for a row of zeros."""
    columns: bytes | None = None
    function: Function = Function.NONE
    factor: float = 1.0
    row_length: int | None = None
    """That of the rows that it takes, if they are shorter than its own."""
    ends_transposed: bool = False
    """Whether the last two axes are swapped once the rows have been taken."""

    @property
    def width(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def _taken_shape(self) -> Shape:
        return _swapped(self.shape) if self.ends_transposed else self.shape

    @property
    def _taken_width(self) -> int:
        return self.row_length or (self.shape[-2] if self.ends_transposed else self.width)

    def fits(self, tensors: Mapping[str, Value]) -> bool:
        """Whether these have all its sources, in their shapes."""
        return all(name in tensors and tensors[name].spec.shape == shape for name, shape in self.sources.items())

    def convert(self, tensors: Mapping[str, Value]) -> Value:
        """The GGUF tensor, not yet rounded."""
        parts = [transposed(tensors[name]) if self.is_transposed else tensors[name] for name in self.sources]
        if len({part.spec.dtype for part in parts}) > 1:
            parts = [_Elementwise(part.spec.as_dtype("float32"), part) for part in parts]
        width = self._taken_width
        if len(parts) == 1:
            table = reshaped(parts[0], (parts[0].spec.numel // width, width))
        else:
            spec = parts[0].spec.as_shape(sum(part.spec.numel for part in parts) // width, width)
            table = Spliced(spec, tuple((part, range(part.spec.numel)) for part in parts))
        if self.rows is not None:
            table = _gathered([table], rows := indexes_of(self.rows), np.where(rows == ZERO, ZERO, 0))
        taken = reshaped(self._elementwise(table, is_inverse=False), self._taken_shape)
        return transposed(taken) if self.ends_transposed else taken

    def _elementwise(self, table: Value, *, is_inverse: bool) -> Value:
        if self.columns is None and self.function is Function.NONE and self.factor == 1:
            return table
        return _Elementwise(table.spec.as_dtype("float32"), table, self.columns, self.function, self.factor, is_inverse)


def restore(routes: Mapping[str, Route], tensors: Mapping[str, Value]) -> dict[str, Value]:
    """The sources of GGUF tensors, from their numbers. One of which the routes take only some rows is left out."""
    pieces: dict[str, list[tuple[Value, NDArray[Any], NDArray[Any]]]] = {}
    tables, layouts = {}, {}
    for name, route in routes.items():
        value, width = transposed(tensors[name]) if route.ends_transposed else tensors[name], route._taken_width
        flat = reshaped(value, (math.prod(route.shape) // width, width))
        table, first = route._elementwise(flat, is_inverse=True), 0
        for source, shape in route.sources.items():
            count, layouts[source] = math.prod(shape) // width, (shape, route.is_transposed)
            if route.rows is None:
                tables[source] = reshaped(table, (count, width), first * width)
            else:
                taken = indexes_of(route.rows) - first
                places = np.flatnonzero((taken >= 0) & (taken < count))
                pieces.setdefault(source, []).append((table, places, taken[places]))
            first += count
    for source, parts in pieces.items():
        if source in tables:  # Another route takes all of it, as the embedding does of a reranker's two rows.
            continue
        owners = np.concatenate([np.full(len(places), index) for index, (_, places, _) in enumerate(parts)])
        rows = np.concatenate([places for _, places, _ in parts])
        _, firsts = np.unique(np.concatenate([taken for _, _, taken in parts]), return_index=True)
        widened = [_Elementwise(table.spec.as_dtype("float32"), table) for table, _, _ in parts]
        tables[source] = _gathered(widened if len(parts) > 1 else [parts[0][0]], rows[firsts], owners[firsts])
    return {
        source: transposed(reshaped(tables[source], _swapped(shape)))
        if is_transposed
        else reshaped(tables[source], shape)
        for source, (shape, is_transposed) in layouts.items()
        if tables[source].spec.numel == math.prod(shape)
    }


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


@dataclass(frozen=True)
class _Elementwise(Tiled, Raw):
    """A table in fp32, with its columns reordered, a function applied and a factor; or with all that undone."""

    table: Value
    columns: bytes | None = None
    function: Function = Function.NONE
    factor: float = 1.0
    is_inverse: bool = False

    @property
    def tile(self) -> int:
        return self.spec.shape[-1]

    def compute(self, reader: Reader, span: range) -> Singles:
        values = read_singles(reader, self.table, span).reshape(-1, self.tile)
        if self.columns is not None:
            columns = indexes_of(self.columns)
            values = values.take(np.argsort(columns) if self.is_inverse else columns, axis=1)
        factor = np.float32(self.factor)
        return self.function.inverse(values / factor) if self.is_inverse else self.function(values) * factor
