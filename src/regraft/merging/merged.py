"""Tensors that are merged as they are read: in fp32, and rounded once."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from regraft.errors import RegraftError
from regraft.merging.kernels.floats import KINDS, Integers, Singles, inner_products, weighted_sum
from regraft.merging.methods import spherical
from regraft.merging.methods.registry import Method, methods
from regraft.merging.methods.whole import Whole, answers_for
from regraft.tensors.hashing import is_finite
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS
from regraft.tensors.value import Bytes, Raw, Value

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.merging.kernels.top_k import Threshold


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


_BY_RANK = ("ties", "breadcrumbs", "breadcrumbs_ties")
_AT_RANDOM = ("dare_linear", "dare_ties", "della_linear", "della")
_ELECTING = ("ties", "breadcrumbs_ties", "dare_ties", "della")


@dataclass(frozen=True)
class Fused(Raw, Merged):
    def read_raw(self, reader: Reader, span: range) -> Bytes:
        parts = [
            part[inside.start * self.spec.itemsize : inside.stop * self.spec.itemsize]
            for part, inside in self.covering(reader, span, self._checked)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @property
    def working_bytes(self) -> int:
        return self.piece_size * (len(self.inputs) + 1) * (20 if self.method.reach == "rows" else 10)

    @abstractmethod
    def _merge(self, reader: Reader, piece: range, output: Bytes, kind: int) -> None: ...

    def _checked(self, reader: Reader, piece: range) -> Bytes:
        output = np.empty(len(piece) * self.spec.itemsize, np.uint8)
        self._merge(reader, piece, output, KINDS[self.spec.dtype])
        if not is_finite(output, self.spec.dtype):
            remedy = "Use --dtype bfloat16 or float32." if self.spec.dtype == "float16" else "Check the weights."
            raise RegraftError(f"{self.name} overflows {self.spec.dtype}. {remedy}")
        return output

    def _load(self, reader: Reader, piece: range) -> tuple[Bytes, Integers, int]:
        """The inputs' stored bytes, each in a row of one array, and how to read them."""
        inputs = np.empty((len(self.inputs), len(piece) * max(own.spec.itemsize for own in self.inputs)), np.uint8)
        for row, value in zip(inputs, self.inputs, strict=True):
            reader.fill(row, value, piece)
        return inputs, np.array([KINDS[value.spec.dtype] for value in self.inputs]), len(piece)


@dataclass(frozen=True)
class WeightedSum(Fused):
    """linear and passthrough."""

    def _merge(self, reader: Reader, piece: range, output: Bytes, kind: int) -> None:
        weights = self.arguments.get("weight") or self.arguments["scale"]
        divisor = sum(weights) if self.arguments.get("normalize") else 1
        weighted_sum(*self._load(reader, piece), np.array(weights, np.float32), divisor, output, kind)


@dataclass(frozen=True)
class Slerp(Fused):
    def find_facts(self, reader: Reader) -> tuple[Hashable, ...]:
        of_model, mixed, of_base = sum(np.array(inner_products(*self._load(reader, own))) for own in self.pieces())  # type: ignore[misc]
        weights = spherical.arc_weights(of_base, mixed, of_model, self.arguments["t"], spherical.SLERP_STRAIGHT)
        return tuple(map(float, reversed(weights)))

    def _merge(self, reader: Reader, piece: range, output: Bytes, kind: int) -> None:
        weighted_sum(*self._load(reader, piece), np.array(self.facts, np.float32), 1, output, kind)


@dataclass(frozen=True)
class TaskVectors(Fused):
    """Its facts are each model's two cuts, and its gain. The larger kernels are compiled only if it is used."""

    @property
    def needs_facts(self) -> bool:
        return min(self._densities) < 1 and (self.method.name in _BY_RANK or self.arguments["rescale"])

    def find_facts(self, reader: Reader) -> tuple[Hashable, ...]:
        from regraft.merging.kernels import task_vectors, top_k

        cuts, gains = self._plain_facts()
        if self.method.name in _BY_RANK:
            if "gamma" in self.arguments:
                settings = zip(self._densities, self.arguments["gamma"], strict=True)
                ranks = [task_vectors.middle_ranks(self.spec.numel, *own) for own in settings]
            else:
                ranks = [task_vectors.largest_ranks(self.spec.numel, density) for density in self._densities]
            cuts = top_k.find_cuts(lambda own: list(_magnitudes(self._load(reader, own))), self.pieces(), ranks)
        if self.arguments["rescale"]:
            norms = np.zeros((len(self.models), 2))
            for piece in self.pieces():
                task_vectors.add_norms(*self._thinning(reader, piece, cuts), norms)
            gains = tuple(task_vectors.gain(*own) for own in norms.tolist())
        return cuts, gains

    def _merge(self, reader: Reader, piece: range, output: Bytes, kind: int) -> None:
        from regraft.merging.kernels import task_vectors

        cuts, gains = self.facts or self._plain_facts()
        weights, normalize = self.arguments["weight"], self.arguments["normalize"]
        task_vectors.merge_changes(
            *self._thinning(reader, piece, cuts),
            np.array(gains, np.float32),
            np.array(weights, np.float32),
            self.method.name in _ELECTING,
            normalize,
            task_vectors.divisor_of(weights, normalize),
            self.arguments["lambda_"],
            output,
            kind,
        )

    @property
    def _densities(self) -> tuple[float, ...]:
        return tuple(self.arguments.get("density", [1.0] * len(self.models)))

    def _plain_facts(self) -> tuple[tuple[tuple[Threshold, ...], ...], tuple[float, ...]]:
        from regraft.merging.kernels.top_k import EVERYTHING, NOTHING

        return ((NOTHING, EVERYTHING),) * len(self.models), (1.0,) * len(self.models)

    def _thinning(
        self, reader: Reader, piece: range, cuts: Any
    ) -> tuple[Bytes, Integers, int, int, Singles, Integers, Integers, Singles]:
        from regraft.merging.kernels.masks import stream_of

        loaded = self._load(reader, piece)
        scores = np.array([[cut.score for cut in own] for own in cuts], np.float32)
        positions = np.array([[cut.position for cut in own] for own in cuts], np.int64)
        streams = np.array([stream_of(self.seed, model) for model in range(len(self.models))], np.int64)
        chances = np.array([[own if self.method.name in _AT_RANDOM else 1] for own in self._densities], np.float32)
        if "epsilon" in self.arguments:
            chances = _magnitudes(loaded)
            for own, density, epsilon in zip(chances, self._densities, self.arguments["epsilon"], strict=True):
                _to_rising_chances(own.reshape(self.shape_of(piece)), density, epsilon)
        return *loaded, piece.start, scores, positions, streams, chances


KERNELS: dict[str, type[Fused]] = {
    "linear": WeightedSum,
    "passthrough": WeightedSum,
    "slerp": Slerp,
    **dict.fromkeys(("task_arithmetic", *_BY_RANK, *_AT_RANDOM), TaskVectors),
}


def _magnitudes(loaded: tuple[Bytes, Integers, int]) -> Singles:
    from regraft.merging.kernels.task_vectors import magnitudes

    output = np.empty((len(loaded[0]) - 1, loaded[2]), np.float32)
    magnitudes(*loaded, output)
    return output


def _to_rising_chances(sizes: Singles, density: float, epsilon: float) -> None:
    """See `taskvectors.rising_chances`. Sizes and places sort far faster as one integer than by a stable sort."""
    rows = np.moveaxis(sizes, min(sizes.ndim - 1, 1), -1)
    length = rows.shape[-1]
    if density >= 1 or length == 1:
        rows[...] = density
        return
    keys = rows.view(np.uint32).astype(np.int64, order="C")
    keys <<= 32
    keys |= np.arange(length)
    keys.sort()
    keys &= 0xFFFF_FFFF
    rising = np.arange(length, dtype=np.float32) * (2 * epsilon / (length - 1)) + (density - epsilon)
    np.put_along_axis(rows, keys, rising, axis=-1)


def merged(
    name: str,
    method: Method,
    models: Sequence[Value],
    base: Value | None,
    arguments: Mapping[str, Hashable],
    *,
    dtype: str,
    seed: int = 0,
    fused: bool = True,
) -> Merged:
    dtypes = {dtype, *(value.spec.dtype for value in (*models, base) if value is not None)}
    kind = KERNELS.get(method.name, Merged) if fused and dtypes <= KINDS.keys() else Merged
    return kind(models[0].spec.as_dtype(dtype), name, method, tuple(models), base, tuple(arguments.items()), seed)


def mean_of(name: str, values: Sequence[Value], dtype: str) -> Value:
    """With one value, this is a cast."""
    if len(values) == 1 and values[0].spec.dtype == dtype:
        return values[0]
    return merged(
        name, methods()["linear"], values, None, {"weight": (1.0,) * len(values), "normalize": True}, dtype=dtype
    )


def promoted(dtypes: Iterable[str]) -> str:
    """The narrowest float dtype that holds all of these."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else "float64" if "float64" in distinct else "float32"
