"""A table put together from the rows of others, as it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Raw, Tiled, Value

ZERO = -1
"""In place of a source: a row of zeros."""


@dataclass(frozen=True)
class Rows(Tiled, Raw):
    sources: tuple[Value, ...]
    picks: bytes
    """Each row's source and its row there, as pairs of int64. Unlike an array, bytes can be hashed."""

    @property
    def tile(self) -> int:
        return math.prod(self.spec.shape[1:])

    def compute(self, reader: Reader, span: range) -> Bytes:
        width, itemsize = self.tile, self.spec.itemsize
        first, last = span.start // width, span.stop // width
        owners, rows = np.frombuffer(self.picks, np.int64).reshape(-1, 2)[first:last].T
        low, high = int(rows.min()), int(rows.max()) + 1
        if owners[0] != ZERO and (owners == owners[0]).all() and high - low <= 2 * len(rows):
            # Rows that are shuffled among their neighbours are quicker to read together than one by one.
            near = self.sources[owners[0]].read_raw(reader, range(low * width, high * width))
            taken: Bytes = np.take(near.reshape(high - low, -1), rows - low, axis=0)
            return taken
        table = np.zeros((last - first, width * itemsize), np.uint8)
        breaks = np.flatnonzero((np.diff(owners) != 0) | (np.diff(rows) != 1)) + 1
        for start, stop in pairwise([0, *breaks.tolist(), last - first]):
            if owners[start] != ZERO:
                inside = range(int(rows[start]) * width, (int(rows[stop - 1]) + 1) * width)
                table[start:stop] = self.sources[owners[start]].read_raw(reader, inside).reshape(stop - start, -1)
        return table


def gather_rows(sources: Sequence[Value], rows: ArrayLike, owners: ArrayLike = 0) -> Value:
    """The table whose row i is `sources[owners[i]][rows[i]]`. The sources have one dtype and one shape of row."""
    picks = np.stack(np.broadcast_arrays(owners, rows), axis=1).astype(np.int64)
    spec = sources[0].spec
    if len(picks) == spec.shape[0] and not picks[:, 0].any() and (picks[:, 1] == np.arange(len(picks))).all():
        return sources[0]
    return Rows(spec.as_shape(len(picks), *spec.shape[1:]), tuple(sources), picks.tobytes())
