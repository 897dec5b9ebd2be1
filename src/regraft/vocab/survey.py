"""One pass over a table: its rows' norms, its mean row, and the rows that training never reached."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.vocab.tables import TokenModel, read_rows, row_batches
from regraft.vocab.vocabulary import Vocabulary

_NEVER_IN_UTF8 = {bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}
_FEWEST_IDLE, _MOST_IDLE = 3, 32
_VANISHED = 0.02
"""Of the usual norm. Weight decay shrinks a row that gets no gradient."""
_HUDDLED = 0.15
"""In a head, all tokens that never occur are pushed to one place. This is a share of the usual distance from it."""


@dataclass(frozen=True, eq=False)
class Survey:
    norms: NDArray[np.float32]
    mean: Tensor
    """Padding aside."""
    usual: float
    """The median norm."""
    untrained: NDArray[np.bool_]

    @property
    def vanished(self) -> NDArray[np.bool_]:
        return self.norms <= _VANISHED * self.usual


def surveys_of(runner: Runner, base: TokenModel, vocabulary: Vocabulary) -> dict[Value, Survey]:
    floats = (table for table in base.distinct.values() if table.value.spec.is_float)
    return {table.value: survey(runner, table.matrix, vocabulary) for table in floats}


def survey(runner: Runner, matrix: Value, vocabulary: Vocabulary) -> Survey:
    rows = matrix.spec.shape[0]
    used = min(rows, len(vocabulary))
    idle = (
        [index for index in range(used) if vocabulary.meanings[index] in _NEVER_IN_UTF8],
        [index for index in range(used) if vocabulary.is_reserved(index)],
        range(used, rows),
    )
    samples = tuple(tuple(ids[-_MOST_IDLE:]) for ids in idle if len(ids) >= _FEWEST_IDLE)
    jobs = [Job(_survey, (matrix, blocks, used, samples), nbytes) for blocks, nbytes in row_batches(matrix)]
    norms, distances, sums = map(np.concatenate, zip(*runner.run("Reading rows", jobs), strict=True))
    mean = sums.sum(0) / used
    usual = float(np.median(norms[:used][norms[:used] > 0])) if norms[:used].any() else 0.0
    untrained = (norms <= _VANISHED * usual) | (distances < _HUDDLED * np.median(distances[:used]))
    return Survey(norms, torch.from_numpy(mean).float(), usual, untrained)


def _survey(
    reader: Reader, matrix: Value, blocks: tuple[range, ...], used: int, samples: tuple[tuple[int, ...], ...]
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float64]]:
    """Each row's norm and its distance from where idle rows lie, and the sum of the rows that are used."""
    idle = [read_rows(reader, matrix, np.array(ids)).float().median(0).values for ids in samples]
    # Small results made between the blocks would split up the heap, until each block took memory of its own.
    norms, distances = np.full((2, sum(map(len, blocks))), np.inf, np.float32)
    total = torch.zeros(1, matrix.spec.shape[1], dtype=torch.float64)
    for block in blocks:
        rows = read_rows(reader, matrix, block).float()
        inside = slice(block.start - blocks[0].start, block.stop - blocks[0].start)
        norms[inside] = rows.norm(dim=1).numpy()
        for place in idle:
            distances[inside] = np.minimum(distances[inside], (rows - place).norm(dim=1).numpy())
        total += rows[: max(used - block.start, 0)].sum(0)
    return norms, distances, total.numpy()
