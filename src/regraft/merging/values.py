"""Tensors that are merged as they are read: in fp32, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from regraft.errors import RegraftError
from regraft.merging.methods.registry import Method
from regraft.merging.methods.whole import Whole, answers_for
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS
from regraft.tensors.value import Value

if TYPE_CHECKING:
    from torch import Tensor

_Piece = TypeVar("_Piece")


@dataclass(frozen=True)
class Merged(Value):
    """One tensor of a merge, by its method's formula in torch."""

    name: str
    method: Method
    models: tuple[Value, ...]
    base: Value | None
    settings: tuple[tuple[str, Hashable], ...]
    seed: int = 0
    facts: tuple[Any, ...] = ()
    """What the method needs to know of the whole tensor, which a measuring round finds."""

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return dict(self.settings)

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.models if self.base is None else (*self.models, self.base)

    @property
    def needs_facts(self) -> bool:
        return self.method.asks_whole

    @property
    def grain(self) -> int:
        if self.method.reach == "elements":
            return 1
        by_rows = self.method.reach == "rows" and len(self.spec.shape) > 1
        return math.prod(self.spec.shape[1:]) if by_rows else self.spec.numel

    @property
    def piece_size(self) -> int:
        return min(max(self.spec.block_size // self.grain, 1) * self.grain, self.spec.numel)

    @property
    def working_bytes(self) -> int:
        # A formula has several temporaries for each input, and ranking takes two of int64.
        return self.piece_size * (len(self.inputs) + 1) * (40 if self.method.reach == "rows" else 28)

    def pieces(self) -> list[range]:
        step, total = self.piece_size, self.spec.numel
        return [range(start, min(start + step, total)) for start in range(0, total, step)]

    def shape_of(self, piece: range) -> tuple[int, ...]:
        if self.method.reach == "tensor":
            return self.spec.shape
        row = self.spec.shape[1:] if self.method.reach == "rows" else ()
        return (len(piece) // math.prod(row), *row)

    def find_facts(self, reader: Reader) -> tuple[Hashable, ...]:
        return answers_for(lambda piece, answers: self._formula(reader, piece, answers), self.pieces())

    def read(self, reader: Reader, span: range) -> Tensor:
        import torch

        parts = [part[inside.start : inside.stop] for part, inside in self.covering(reader, span, self._rounded)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def covering(
        self, reader: Reader, span: range, compute: Callable[[Reader, range], _Piece]
    ) -> Iterator[tuple[_Piece, range]]:
        """The computed pieces that hold a span, each with the span's part of it."""
        if self.grain <= BLOCK_ELEMENTS:
            start = span.start // self.grain * self.grain
            piece = range(start, -(-span.stop // self.grain) * self.grain)
            yield compute(reader, piece), range(span.start - start, span.stop - start)
            return
        # A piece this large serves many blocks in a row, so the job keeps its latest one.
        latest: dict[tuple[Value, int], _Piece] = reader.once(Merged, dict)
        for start in range(span.start // self.grain * self.grain, span.stop, self.grain):
            if (self, start) not in latest:
                latest.clear()
                latest[self, start] = compute(reader, range(start, start + self.grain))
            yield latest[self, start], range(max(span.start - start, 0), min(span.stop - start, self.grain))

    def _rounded(self, reader: Reader, piece: range) -> Tensor:
        from regraft.tensors.derived import rounded

        result = self._formula(reader, piece, self.facts)
        if getattr(result, "shape", None) != self.shape_of(piece):
            raise RegraftError(
                f"The method {self.method.name} must return a tensor in its inputs' shape ({self.name})."
            )
        return rounded(result.reshape(-1), self.spec.torch_dtype, self.name)

    def _formula(self, reader: Reader, piece: range, answers: Sequence[Hashable]) -> Tensor:
        import torch

        dtype = torch.float64 if any(value.spec.dtype == "float64" for value in self.inputs) else torch.float32
        tensors = [own.read(reader, piece).to(reader.device, dtype).view(self.shape_of(piece)) for own in self.inputs]
        supplied: dict[str, Any] = {"models": tensors[: len(self.models)]}
        if self.method.base != "none":
            supplied["base"] = torch.zeros_like(tensors[0]) if self.base is None else tensors[-1]
        if self.method.asks_whole:
            supplied["whole"] = Whole(self.spec.numel, piece, self.seed, answers)
        result: Tensor = self.method.formula(**supplied, **self.arguments)
        return result


@dataclass(frozen=True)
class MeanRow(Value):
    """The mean of a table's rows, as a table of one row."""

    table: Value

    def read(self, reader: Reader, span: range) -> Tensor:
        return reader.once(self, lambda: self._mean(reader))[span.start : span.stop]

    def _mean(self, reader: Reader) -> Tensor:
        sums = [
            self.table.read(reader, block).cpu().view(-1, self.spec.numel).double().sum(0)
            for block in self.table.spec.blocks()
        ]
        return (sum(sums[1:], sums[0]) / self.table.spec.shape[0]).to(self.spec.torch_dtype)
