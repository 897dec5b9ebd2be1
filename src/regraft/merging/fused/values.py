"""Merged tensors that the kernels compute. Reading one needs no torch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from regraft.errors import RegraftError
from regraft.merging.fused.floats import KINDS, Integers, Singles, inner_products, weighted_sum
from regraft.merging.methods import spherical, taskvectors
from regraft.merging.values import Merged
from regraft.tensors.hashing import is_finite
from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Raw

if TYPE_CHECKING:
    from regraft.merging.fused.selection import Cut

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
        from regraft.merging.fused import changes, selection

        cuts, gains = self._plain_facts()
        if self.method.name in _BY_RANK:
            if "gamma" in self.arguments:
                settings = zip(self._densities, self.arguments["gamma"], strict=True)
                ranks = [taskvectors.middle_ranks(self.spec.numel, *own) for own in settings]
            else:
                ranks = [taskvectors.largest_ranks(self.spec.numel, density) for density in self._densities]
            cuts = selection.find_cuts(lambda own: list(_magnitudes(self._load(reader, own))), self.pieces(), ranks)
        if self.arguments["rescale"]:
            norms = np.zeros((len(self.models), 2))
            for piece in self.pieces():
                changes.add_norms(*self._thinning(reader, piece, cuts), norms)
            gains = tuple(taskvectors.gain(*own) for own in norms.tolist())
        return cuts, gains

    def _merge(self, reader: Reader, piece: range, output: Bytes, kind: int) -> None:
        from regraft.merging.fused import changes

        cuts, gains = self.facts or self._plain_facts()
        weights, normalize = self.arguments["weight"], self.arguments["normalize"]
        changes.merge_changes(
            *self._thinning(reader, piece, cuts),
            np.array(gains, np.float32),
            np.array(weights, np.float32),
            self.method.name in _ELECTING,
            normalize,
            taskvectors.divisor_of(weights, normalize),
            self.arguments["lambda_"],
            output,
            kind,
        )

    @property
    def _densities(self) -> tuple[float, ...]:
        return tuple(self.arguments.get("density", [1.0] * len(self.models)))

    def _plain_facts(self) -> tuple[tuple[tuple[Cut, ...], ...], tuple[float, ...]]:
        from regraft.merging.fused.selection import EVERYTHING, NOTHING

        return ((NOTHING, EVERYTHING),) * len(self.models), (1.0,) * len(self.models)

    def _thinning(
        self, reader: Reader, piece: range, cuts: Any
    ) -> tuple[Bytes, Integers, int, int, Singles, Integers, Integers, Singles]:
        from regraft.merging.fused.chance import stream_of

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
    from regraft.merging.fused.changes import magnitudes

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
