"""The types of compressed-tensors. A row's bytes are its codes and then its scales, which are stored apart."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.encoding.encoder import Encoder
from regraft.encoding.lanes import LANES
from regraft.encoding.scalar import FLOAT_SCALES, Search, search_groups
from regraft.encoding.scalar_kernel import E4M3, INTEGERS, Grid
from regraft.encoding.tiles import Panel, Tiles
from regraft.tensors.arrays import Singles, as_singles, rounded_bytes
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes

_FLOAT8_MAX = 448.0


@dataclass(frozen=True)
class ScaledRows(Encoder):
    dtype: str
    """That of the scales. Loading casts them to the model's dtype, so they are rounded to it here."""

    @abstractmethod
    def parts_for(self, shape: tuple[int, ...]) -> tuple[Spec, Spec]:
        """The codes and the scales."""

    def spec_for(self, shape: tuple[int, ...]) -> Spec:
        return Spec("uint8", (*shape[:-1], sum(part.shape[-1] * part.itemsize for part in self.parts_for(shape))))

    def block_size(self, width: int) -> int:
        return width

    def _with_scales(self, codes: NDArray[Any], steps: Singles) -> Bytes:
        return np.hstack(
            [codes.astype(np.uint8), rounded_bytes(_in_rows(steps).reshape(-1), self.dtype).reshape(len(codes), -1)]
        )


@dataclass(frozen=True)
class Int4Groups(ScaledRows):
    size: int

    def parts_for(self, shape: tuple[int, ...]) -> tuple[Spec, Spec]:
        *rows, width = shape
        return Spec("int32", (*rows, width // 8)), Spec(self.dtype, (*rows, width // self.size))

    def group_size(self, width: int) -> int:
        return self.size

    def units(self, weights: Singles, importance: Singles | None) -> Singles:
        return np.full((len(weights), 2, LANES), FLOAT_SCALES[self.dtype].unit, np.float32)

    def round(self, tiles: Tiles, panel: Panel) -> None:
        scale = FLOAT_SCALES[self.dtype]
        grid = Grid(self.size, INTEGERS, -8.0, 7.0, -8.0, 0.0, scale.overflow, scale.bits, has_offset=False)
        search_groups(tiles, panel, grid, Search(0.65, 1.05, 16 if tiles.emphasis else 32), (7.0,))

    def pack(self, tiles: Tiles) -> Bytes:
        codes = _in_rows(tiles.codes)
        return self._with_scales(codes[:, ::2] | codes[:, 1::2] << 4, np.split(tiles.steps, 2, axis=1)[0])

    def gaps(self, tiles: Tiles) -> float:
        return 1.0


@dataclass(frozen=True)
class Float8Rows(ScaledRows):
    """A row has one step, which is its unit, so there is nothing to search for."""

    def parts_for(self, shape: tuple[int, ...]) -> tuple[Spec, Spec]:
        return Spec("float8_e4m3fn", shape), Spec(self.dtype, (*shape[:-1], 1))

    def group_size(self, width: int) -> int:
        return math.gcd(width, 32)

    def units(self, weights: Singles, importance: Singles | None) -> Singles:
        steps = as_singles(rounded_bytes(np.abs(weights).max(1).reshape(-1) / _FLOAT8_MAX, self.dtype), self.dtype)
        return steps.reshape(-1, 1, LANES).repeat(2, axis=1)

    def round(self, tiles: Tiles, panel: Panel) -> None:
        size = self.group_size(tiles.weights.shape[1])
        grid = Grid(size, E4M3, -_FLOAT8_MAX, _FLOAT8_MAX, 0.0, 1.0, 1.0, 24, has_offset=False)
        search_groups(tiles, panel, grid, Search(1, 2, 1), (_FLOAT8_MAX,))

    def pack(self, tiles: Tiles) -> Bytes:
        return self._with_scales(_in_rows(tiles.codes), tiles.units[:, :1])

    def gaps(self, tiles: Tiles) -> Singles:
        gaps: Singles = np.exp2(np.maximum(tiles.codes >> 3 & 15, 1) - 10, dtype=np.float32)
        return gaps


def _in_rows(tiled: NDArray[Any]) -> NDArray[Any]:
    return tiled.swapaxes(1, 2).reshape(-1, tiled.shape[1])
