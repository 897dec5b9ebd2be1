"""Tensors that are merged as they are read: in fp32, and rounded once.

`Merged` computes any `Arithmetic` in torch. Its `Fused` subclasses compute the most used kinds with the CPU's kernels,
and need no torch.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.engine.rounding import FP32_NOISE
from regraft.errors import RegraftError
from regraft.merging.kernels import floats
from regraft.merging.kernels.floats import KINDS, Integers, Singles
from regraft.merging.methods.averages import WeightedSum
from regraft.merging.methods.registry import Arithmetic
from regraft.merging.methods.spherical import Arc
from regraft.merging.methods.task_vectors import AtRandom, ByRank, TaskVectorSum, gain
from regraft.merging.methods.whole import Whole, answers_for
from regraft.tensors.hashing import is_finite
from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Measured, Raw, Tiled, Value

if TYPE_CHECKING:
    from torch import Tensor

    from regraft.merging.kernels.top_k import Threshold

KERNEL_DEVICES = ("auto", "cpu")
"""The kernels keep pace with a disk, so `auto` takes them even where there is a GPU."""

_SAMPLE = 4096
"""So many elements of each block show what rounding does, at no cost that can be measured."""
_FROM_INPUT, _FROM_OUTPUT, _FROM_ZERO = "merged from input", "merged from output", "merged from zero"
_ALL_TENSORS = ""


@dataclass(frozen=True)
class Merged(Tiled, Measured):
    """One tensor of a merge, computed in torch."""

    name: str
    arithmetic: Arithmetic
    models: tuple[Value, ...]
    base: Value | None
    seed: int = 0
    tallied: bool = False
    """Whether it reports, as it is read, what `lost_to_rounding` needs."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.models if self.base is None else (*self.models, self.base)

    @property
    def needs_statistics(self) -> bool:
        return self.arithmetic.measured_by is not None

    @property
    def statistics_key(self) -> Hashable:
        """Values with equal keys have equal statistics."""
        return type(self), type(self.arithmetic), self.arithmetic.measured_by, self.inputs, self.seed

    @property
    def tile(self) -> int:
        if self.arithmetic.reach == "elements":
            return 1
        by_rows = self.arithmetic.reach == "rows" and len(self.spec.shape) > 1
        return math.prod(self.spec.shape[1:]) if by_rows else self.spec.numel

    @property
    def working_bytes(self) -> int:
        # A formula has several temporaries for each input, and ranking takes two of int64.
        return self._piece_size * (len(self.inputs) + 1) * (40 if self.arithmetic.reach == "rows" else 28)

    def measure(self, reader: Reader) -> Hashable:
        return answers_for(lambda piece, answers: self._apply(self._read(reader, piece), piece, answers), self._pieces)

    def compute(self, reader: Reader, span: range) -> Tensor | Bytes:
        from regraft.tensors.derived import rounded

        exact, inputs = self._unrounded(reader, span)
        if getattr(exact, "shape", None) != self._shape_of(span):
            raise RegraftError(f"A merge method must return a tensor in its inputs' shape ({self.name}).")
        output = rounded(exact.reshape(-1), self.spec.torch_dtype, self.name)
        if self.tallied:
            self._tally_tensors(reader, span, exact, [*inputs, output])
        return output

    @property
    def _piece_size(self) -> int:
        return min(max(self.spec.block_size // self.tile, 1) * self.tile, self.spec.numel)

    @property
    def _pieces(self) -> list[range]:
        step, total = self._piece_size, self.spec.numel
        return [range(start, min(start + step, total)) for start in range(0, total, step)]

    def _shape_of(self, piece: range) -> tuple[int, ...]:
        if self.arithmetic.reach == "tensor":
            return self.spec.shape
        row = self.spec.shape[1:] if self.arithmetic.reach == "rows" else ()
        return (len(piece) // math.prod(row), *row)

    def _unrounded(self, reader: Reader, span: range) -> tuple[Tensor, list[Tensor]]:
        """Return the result, and the inputs that were read for it, with the base last."""
        answers = self.statistics_for(reader) or ()
        inputs = self._read(reader, span)
        return self._apply(inputs, span, answers), inputs

    def _read(self, reader: Reader, piece: range) -> list[Tensor]:
        import torch

        dtype = torch.float64 if any(value.spec.dtype == "float64" for value in self.inputs) else torch.float32
        return [value.read(reader, piece).to(reader.device, dtype).view(self._shape_of(piece)) for value in self.inputs]

    def _apply(self, inputs: list[Tensor], piece: range, answers: Sequence[Hashable]) -> Tensor:
        base = None if self.base is None else inputs[-1]
        return self.arithmetic.apply(
            base, inputs[: len(self.models)], Whole(self.spec.numel, piece, self.seed, answers)
        )

    def _tally_tensors(self, reader: Reader, span: range, exact: Tensor, others: list[Tensor]) -> None:
        first, *rest = (tensor.reshape(-1)[:_SAMPLE].cpu().double() for tensor in (exact, *others))
        self._tally(reader, span, [float(gap.square().sum()) for gap in (*(first - other for other in rest), first)])

    def _tally(self, reader: Reader, span: range, distances: Sequence[float]) -> None:
        """Record a sample's squared distances from each input, from the rounded output and from zero."""
        *from_inputs, from_output, from_zero = distances
        sampled = min(len(span), _SAMPLE) / len(span)
        # Where there is no base, the change is that from the nearest model.
        change = min(from_inputs) if self.base is None else from_inputs[-1]
        for measure, amount in ((_FROM_INPUT, change), (_FROM_OUTPUT, from_output), (_FROM_ZERO, from_zero)):
            reader.tally(_ALL_TENSORS, measure, amount / sampled)


class _Loaded(NamedTuple):
    """A piece of each input, as every kernel takes it."""

    inputs: Bytes
    """It has a row of stored bytes for each input."""
    kinds: Integers
    size: int


_Kernel = Callable[[int, Bytes, int], None]
"""It puts so many merged elements in an output of one of the `KINDS`."""


@dataclass(frozen=True)
class Fused(Merged, Raw):
    @property
    def working_bytes(self) -> int:
        return self._piece_size * (len(self.inputs) + 1) * (20 if self.arithmetic.reach == "rows" else 10)

    def compute(self, reader: Reader, span: range) -> Bytes:
        statistics = self.statistics_for(reader)
        loaded, kind = self._load(reader, span), KINDS[self.spec.dtype]
        kernel, output = self._kernel(loaded, span, statistics), np.empty(len(span) * self.spec.itemsize, np.uint8)
        kernel(len(span), output, kind)
        if not is_finite(output, self.spec.dtype):
            remedy = "Use --dtype bfloat16 or float32." if self.spec.dtype == "float16" else "Check the weights."
            raise RegraftError(f"{self.name} overflows {self.spec.dtype}. {remedy}")
        if self.tallied:
            exact, distances = np.empty(min(len(span), _SAMPLE), np.float32), np.empty(len(self.inputs) + 2)
            kernel(len(exact), exact.view(np.uint8), KINDS["float32"])
            floats.squared_distances(loaded.inputs, loaded.kinds, exact, output, kind, distances)
            self._tally(reader, span, distances.tolist())
        return output

    @abstractmethod
    def _kernel(self, loaded: _Loaded, piece: range, statistics: Any) -> _Kernel: ...

    def _load(self, reader: Reader, piece: range) -> _Loaded:
        widest = max(value.spec.itemsize for value in self.inputs)
        inputs = np.empty((len(self.inputs), len(piece) * widest), np.uint8)
        for row, value in zip(inputs, self.inputs, strict=True):
            reader.fill(row, value, piece)
        return _Loaded(inputs, np.array([KINDS[value.spec.dtype] for value in self.inputs]), len(piece))


@dataclass(frozen=True)
class FusedSum(Fused):
    arithmetic: WeightedSum

    def _kernel(self, loaded: _Loaded, piece: range, statistics: None) -> _Kernel:
        return _summing(loaded, self.arithmetic.weights, self.arithmetic.divisor)


@dataclass(frozen=True)
class FusedArc(Fused):
    """Its statistics are the inner products of the base and the model."""

    arithmetic: Arc

    def measure(self, reader: Reader) -> Hashable:
        products = [floats.inner_products(*self._load(reader, piece)) for piece in self._pieces]
        of_model, mixed, of_base = np.cumsum(products, axis=0)[-1].tolist()
        return of_base, mixed, of_model

    def _kernel(self, loaded: _Loaded, piece: range, statistics: tuple[float, float, float]) -> _Kernel:
        of_base, of_model = self.arithmetic.weights(*statistics)
        return _summing(loaded, [float(of_model), float(of_base)], 1.0)


@dataclass(frozen=True)
class FusedTaskVectors(Fused):
    """Its statistics are each model's two thresholds, and its gain. Its kernels are compiled only if it is used."""

    arithmetic: TaskVectorSum

    def measure(self, reader: Reader) -> Hashable:
        from regraft.merging.kernels import task_vectors, top_k

        (thresholds, gains), sparsifier = self._keeping_all(), self.arithmetic.sparsifier
        if isinstance(sparsifier, ByRank):
            thresholds = top_k.find_thresholds(
                lambda piece: list(_magnitudes(self._load(reader, piece))),
                self._pieces,
                sparsifier.ranks(self.spec.numel),
                lambda piece: _counted_magnitudes(self._load(reader, piece)),
            )
        if self.arithmetic.rescale:
            norms = np.zeros((len(self.models), 2))
            for piece in self._pieces:
                loaded = self._load(reader, piece)
                masks = self._masks(loaded, piece, thresholds)
                task_vectors.add_norms(loaded.inputs, loaded.kinds, loaded.size, *masks, norms)
            gains = tuple(gain(before, after) for before, after in norms.tolist())
        return thresholds, gains

    def _kernel(self, loaded: _Loaded, piece: range, statistics: Any) -> _Kernel:
        from regraft.merging.kernels.task_vectors import merge_changes

        (thresholds, gains), arithmetic = statistics or self._keeping_all(), self.arithmetic
        masks = self._masks(loaded, piece, thresholds)
        rescaling, weights = np.array(gains, np.float32), np.array(arithmetic.weights, np.float32)
        total = arithmetic.elect_signs, arithmetic.normalize, arithmetic.divisor, arithmetic.scale
        return lambda size, output, kind: merge_changes(
            loaded.inputs, loaded.kinds, size, *masks, rescaling, weights, *total, output, kind
        )

    def _keeping_all(self) -> tuple[tuple[tuple[Threshold, ...], ...], tuple[float, ...]]:
        from regraft.merging.kernels.top_k import EVERYTHING, NOTHING

        return ((NOTHING, EVERYTHING),) * len(self.models), (1.0,) * len(self.models)

    def _masks(
        self, loaded: _Loaded, piece: range, thresholds: Sequence[Sequence[Threshold]]
    ) -> tuple[int, Singles, Integers, Integers, Singles]:
        """Return the kernels' arguments that say which elements are kept."""
        from regraft.merging.kernels.masks import stream_of

        scores = np.array([[threshold.score for threshold in pair] for pair in thresholds], np.float32)
        positions = np.array([[threshold.position for threshold in pair] for pair in thresholds], np.int64)
        streams = np.array([stream_of(self.seed, model) for model in range(len(self.models))], np.int64)
        match self.arithmetic.sparsifier:
            case AtRandom(densities, None):
                chances = np.array(densities, np.float32)[:, None]
            case AtRandom(densities, epsilons) if epsilons:
                chances = _magnitudes(loaded)
                for sizes, density, epsilon in zip(chances, densities, epsilons, strict=True):
                    _to_rising_chances(sizes.reshape(self._shape_of(piece)), density, epsilon)
            case _:
                chances = np.ones((len(self.models), 1), np.float32)
        return piece.start, scores, positions, streams, chances


_FUSED: dict[type[Arithmetic], type[Merged]] = {WeightedSum: FusedSum, Arc: FusedArc, TaskVectorSum: FusedTaskVectors}


def merged(
    name: str,
    arithmetic: Arithmetic,
    models: Sequence[Value],
    base: Value | None,
    *,
    dtype: str,
    seed: int = 0,
    device: str = "auto",
) -> Merged:
    """Make one merged tensor, which a kernel computes if there is one for its arithmetic, its dtypes and the device."""
    dtypes = {dtype, *(value.spec.dtype for value in (*models, base) if value is not None)}
    kind = _FUSED.get(type(arithmetic), Merged) if device in KERNEL_DEVICES and dtypes <= KINDS.keys() else Merged
    return kind(models[0].spec.as_dtype(dtype), name, arithmetic, tuple(models), base, seed)


def mean_of(name: str, values: Sequence[Value], dtype: str) -> Value:
    """Average some tensors. Of one, that is a cast."""
    if len(values) == 1 and values[0].spec.dtype == dtype:
        return values[0]
    return merged(name, WeightedSum((1.0,) * len(values), float(len(values))), values, None, dtype=dtype)


def promoted(dtypes: Iterable[str]) -> str:
    """Return the narrowest float dtype that holds all of these."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else "float64" if "float64" in distinct else "float32"


def with_tallies(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Have each tensor that is merged and then rounded to 16 bits report what the rounding does."""
    return {
        name: replace(value, tallied=True)
        if isinstance(value, Merged) and len(value.inputs) > 1 and value.spec.itemsize < 4
        else value
        for name, value in tensors.items()
    }


def lost_to_rounding(tallies: Mapping[tuple[str, str], float]) -> float | None:
    """Estimate the rounding error as a share of the change that merging made, if it made one."""
    change, error, size = (
        math.sqrt(math.fsum(amount for (_, kind), amount in tallies.items() if kind == measure))
        for measure in (_FROM_INPUT, _FROM_OUTPUT, _FROM_ZERO)
    )
    return error / change if change > FP32_NOISE * size else None


def _summing(loaded: _Loaded, weights: Sequence[float], divisor: float) -> _Kernel:
    factors = np.array(weights, np.float32)
    return lambda size, output, kind: floats.weighted_sum(
        loaded.inputs, loaded.kinds, size, factors, divisor, output, kind
    )


def _magnitudes(loaded: _Loaded) -> Singles:
    from regraft.merging.kernels.task_vectors import magnitudes

    output = np.empty((len(loaded.inputs) - 1, loaded.size), np.float32)
    magnitudes(*loaded, output)
    return output


def _counted_magnitudes(loaded: _Loaded) -> NDArray[np.int32]:
    from regraft.merging.kernels import task_vectors, top_k

    counts = np.zeros((len(loaded.inputs) - 1, top_k.BINS), np.int32)
    task_vectors.count_magnitudes(*loaded, counts)
    return counts


def _to_rising_chances(sizes: Singles, density: float, epsilon: float) -> None:
    """Replace magnitudes by `AtRandom`'s chances. As one integer, a size and a place sort far faster than stably."""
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
