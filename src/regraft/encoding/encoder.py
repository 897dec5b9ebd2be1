"""What every encoder does: put rows into tiles, round them group by group, and pack the codes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regraft.encoding.lanes import LANES
from regraft.encoding.tiles import Panel, Tiles, copy_rows, measure_groups
from regraft.formats.gguf.block_fields import CODES
from regraft.formats.gguf.blocks import BLOCK_TYPES, BlockType
from regraft.formats.gguf.file import TensorType
from regraft.tensors.arrays import Singles
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes


class Coded(NamedTuple):
    """Some rows as they are stored, and the values that they then have."""

    data: Bytes
    values: Singles


@dataclass(frozen=True)
class Encoder(ABC):
    name: str

    @abstractmethod
    def block_size(self, width: int) -> int:
        """How many weights of a row are stored without regard to the others."""

    @abstractmethod
    def group_size(self, width: int) -> int:
        """How many weights share a step, and so are rounded together."""

    @abstractmethod
    def units(self, weights: Singles, importance: Singles | None) -> Singles:
        """`Tiles.units`, for weights in tiles."""

    @abstractmethod
    def round(self, tiles: Tiles, panel: Panel) -> None: ...

    @abstractmethod
    def pack(self, tiles: Tiles) -> Bytes:
        """The bytes of each row, those that pad the last tile included."""

    @abstractmethod
    def gaps(self, tiles: Tiles) -> Singles | float:
        """How many steps each rounded weight is from the next value."""

    def spec_for(self, shape: tuple[int, ...]) -> Spec:
        return TensorType(self.name, shape).spec

    def start(self, weights: Singles, importance: Singles | None) -> Tiles:
        """`importance` is what an error costs in each column. Where that is not known, large weights count more."""
        tiled, width = _in_tiles(weights), weights.shape[1]
        with np.errstate(all="ignore"):  # Values that the type cannot hold are refused when they are written.
            units = np.ascontiguousarray(self.units(tiled, importance), np.float32)
        steps = np.zeros((len(tiled), 2 * width // self.group_size(width), LANES), np.float32)
        return Tiles(
            tiled, _costs(importance, width), float(importance is None), units, steps, np.empty(tiled.shape, np.int16)
        )

    def finish(self, tiles: Tiles, rows: int) -> Coded:
        with np.errstate(all="ignore"):
            return Coded(self.pack(tiles)[:rows], _in_rows(tiles.weights, rows))

    def encode(self, weights: Singles, importance: Singles | None = None) -> Coded:
        """Without feedback."""
        # Where all columns are alike, each block can have a lane, and so a few long rows fill the tiles.
        rows = weights if importance is not None else weights.reshape(-1, self.block_size(weights.shape[1]))
        data, values = self.finish(self._nearest(rows, importance), len(rows))
        return Coded(data.reshape(len(weights), -1), values.reshape(weights.shape))

    def rounded(self, weights: Singles) -> Singles:
        """The values that some rows would be stored as."""
        return self.encode(weights).values

    def spacing(self, weights: Singles) -> Singles:
        """How far each of those values is from the next."""
        rows = weights.reshape(-1, self.block_size(weights.shape[1]))
        tiles = self._nearest(rows, None)
        steps = np.abs(np.split(tiles.steps, 2, axis=1)[0]).repeat(self.group_size(rows.shape[1]), axis=1)
        return _in_rows(np.multiply(steps, self.gaps(tiles), dtype=np.float32), len(rows)).reshape(weights.shape)

    def _nearest(self, weights: Singles, importance: Singles | None) -> Tiles:
        tiles, nothing = self.start(weights, importance), np.empty((0, 0, 0), np.float32)
        self.round(tiles, Panel(np.arange(tiles.steps.shape[1] // 2), nothing.reshape(0, 0), nothing))
        return tiles


@dataclass(frozen=True)
class GgmlEncoder(Encoder):
    @property
    def type(self) -> BlockType:
        return BLOCK_TYPES[self.name]

    def block_size(self, width: int) -> int:
        return self.type.size

    def group_size(self, width: int) -> int:
        return self.type.group_size

    def measured(self, weights: Singles, importance: Singles | None) -> Singles:
        """What `measure_groups` gives, as [measure, tile, block, group, lane]."""
        measures = np.empty((3, len(weights), weights.shape[1] // self.type.group_size, LANES), np.float32)
        measure_groups(weights, _costs(importance, weights.shape[1]), *measures)
        return measures.reshape(3, len(weights), weights.shape[1] // self.type.size, -1, LANES)

    def packed(self, codes: Any, fields: dict[int, Any]) -> Bytes:
        """`fields` are the others, by where they start. All are in tiles, and fp16 is stored as its bits."""
        tiles, blocks = len(codes), codes.shape[1] // self.type.size
        joined = np.empty((CODES + self.type.size, blocks, tiles, LANES), np.int16)
        for first, field in {**fields, CODES: codes}.items():
            turned = field.reshape(tiles, blocks, -1, LANES).swapaxes(0, 2)
            joined[first : first + len(turned)] = turned.view(np.int16) if field.dtype == np.float16 else turned
        data = self.type.pack(joined.reshape(len(joined), -1))
        return data.reshape(blocks, tiles * LANES, -1).swapaxes(0, 1).reshape(tiles * LANES, -1)


def multiples(steps: Singles, units: Singles) -> Singles:
    """How many of its block's unit each group's step is."""
    by_block = steps.reshape(*units.shape[:2], -1, LANES)
    return np.rint(by_block / np.where(units == 0, np.float32(1), units)[:, :, None])


def as_half(values: Singles) -> Singles:
    return values.astype(np.float16).astype(np.float32)


def _costs(importance: Singles | None, width: int) -> Singles:
    return np.ones(width, np.float32) if importance is None else np.require(importance, np.float32, ["C", "W"])


def _in_tiles(weights: Singles) -> Singles:
    tiled = np.empty((-(-len(weights) // LANES), weights.shape[1], LANES), np.float32)
    tiled[-1, :, len(weights) % LANES or LANES :] = 0
    copy_rows(np.require(weights, np.float32, ["C", "W"]), tiled, into_tiles=True)
    return tiled


def _in_rows(tiled: Singles, count: int) -> Singles:
    rows = np.empty((count, tiled.shape[1]), np.float32)
    copy_rows(rows, tiled, into_tiles=False)
    return rows
