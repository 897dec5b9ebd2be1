"""The rounds that compute new rows. Each job spills its rows, and the output gathers them as it is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from regraft.engine.derived import spill
from regraft.engine.job import Job
from regraft.engine.reader import Reader
from regraft.engine.runner import Runner
from regraft.store.values import Value
from regraft.vocab.grafting import estimators
from regraft.vocab.grafting.estimators import Anchors
from regraft.vocab.matching import Ids
from regraft.vocab.tables import read_rows, row_blocks

_TOKENS_PER_JOB = 512
_MOMENT_JOBS = 4
_ROWS_PER_PRODUCT = 4096
_ELEMENTS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Made:
    """Computed rows, in fp32."""

    ids: Ids
    rows: Value


@dataclass(frozen=True, eq=False)
class _Lesson:
    method: str
    k: int
    anchors: Anchors
    donor: Value
    donor_mean: Tensor
    base_mean: Tensor


def learnt_rows(
    runner: Runner,
    folder: Path,
    method: str,
    k: int,
    donor: Value,
    bases: Sequence[Value],
    pairs: tuple[Ids, Ids],
    new: Ids,
) -> tuple[list[list[Made]], float]:
    """New rows for each of the base's tables from one of the donor's, and the mean relative residual of `omp`.

    `pairs` holds the anchors' ids in the donor and in the base. Their rows are held in memory, once for all jobs.
    """
    reading = [
        Job(_centred, (tuple(tables), ids.tobytes()), sum(table.spec.nbytes for table in tables))
        for tables, ids in zip(([donor], bases), pairs, strict=True)
    ]
    (directions, donor_mean, lengths), (rows, base_mean, _) = runner.run("Reading shared rows", reading)
    anchors = Anchors(directions.div_(lengths.clamp(min=1e-30)[:, None]), lengths, rows)
    if method == "ridge":
        anchors = replace(anchors, mapping=_fitted_map(runner, anchors))
    lesson = _Lesson(method, min(k, len(lengths)), anchors, donor, donor_mean, base_mean)
    widths = tuple(table.spec.shape[1] for table in bases)
    batches = _batches(new)
    jobs = [Job(_learn, (lesson, ids.tobytes(), widths, folder), 4 * len(ids) * sum(widths)) for ids in batches]
    found = runner.run("Estimating new rows", jobs)
    made = [
        [Made(ids, own[place]) for ids, (own, _) in zip(batches, found, strict=True)] for place in range(len(bases))
    ]
    return made, sum(residual for _, residual in found) / max(len(new), 1)


def averaged_rows(runner: Runner, folder: Path, base: Value, pieces: dict[int, list[int]]) -> list[Made]:
    """For each id, the mean of its pieces' rows."""
    batches = _batches(np.array(list(pieces), np.int64))
    jobs = [
        Job(_average, (base, tuple(tuple(pieces[index]) for index in ids), folder), 4 * len(ids) * base.spec.shape[1])
        for ids in batches
    ]
    return list(map(Made, batches, runner.run("Averaging pieces", jobs)))


def _batches(ids: Ids) -> list[Ids]:
    return [ids[start : start + _TOKENS_PER_JOB] for start in range(0, len(ids), _TOKENS_PER_JOB)]


def _centred(reader: Reader, tables: tuple[Value, ...], packed: bytes) -> tuple[Tensor, Tensor, Tensor]:
    """These rows of the tables, side by side and less their mean; that mean; and their lengths."""
    ids, widths = np.frombuffer(packed, np.int64), [table.spec.shape[1] for table in tables]
    rows = torch.empty(len(ids), sum(widths), dtype=torch.float32)
    for table, part in zip(tables, rows.split(widths, dim=1), strict=True):
        for block in row_blocks(table):
            if len(places := np.flatnonzero((ids >= block.start) & (ids < block.stop))):
                part[places] = read_rows(reader, table, block)[ids[places] - block.start].float()
    rows = rows.to(reader.device)
    mean = rows.mean(0)
    return rows.sub_(mean), mean, rows.norm(dim=1)


def _fitted_map(runner: Runner, anchors: Anchors) -> Tensor:
    edges = np.linspace(0, len(anchors.rows), _MOMENT_JOBS + 1).astype(int).tolist()
    jobs = [Job(_moments, (anchors, *span), anchors.rows.nbytes // _MOMENT_JOBS) for span in pairwise(edges)]
    (mapping,) = runner.run("Solving", [Job(_solve, (tuple(runner.run("Fitting the map", jobs)),), 0)])
    return mapping


def _moments(reader: Reader, anchors: Anchors, start: int, stop: int) -> Tensor:
    """XᵀX and XᵀY side by side, over some of the anchors."""
    width = anchors.directions.shape[1]
    total = torch.zeros(width, width + anchors.rows.shape[1], dtype=torch.float64)
    for first in range(start, stop, _ROWS_PER_PRODUCT):
        part = slice(first, min(first + _ROWS_PER_PRODUCT, stop))
        donor = anchors.directions[part] * anchors.lengths[part, None]
        total += (donor.T @ torch.cat([donor, anchors.rows[part]], dim=1)).cpu()
    return total


def _solve(reader: Reader, moments: tuple[Tensor, ...]) -> Tensor:
    total = sum(moments[1:], moments[0])
    return estimators.ridge_map(total[:, : len(total)], total[:, len(total) :]).float().to(reader.device)


def _learn(
    reader: Reader, lesson: _Lesson, packed: bytes, widths: tuple[int, ...], folder: Path
) -> tuple[list[Value], float]:
    rows = read_rows(reader, lesson.donor, np.frombuffer(packed, np.int64)).to(reader.device, torch.float32)
    anchors, k = lesson.anchors, lesson.k
    at_once = max(_ELEMENTS_AT_ONCE // max(len(anchors.rows) // 2, k * rows.shape[1], k * k), 1)
    found, residual = [], 0.0
    for batch in rows.split(at_once):
        targets = batch - lesson.donor_mean
        if lesson.method == "omp":
            estimate, left = estimators.omp(anchors, targets, k)
            residual += float((left / batch.norm(dim=1)).sum())
        else:
            estimate = (estimators.ridge if lesson.method == "ridge" else estimators.nearest)(anchors, targets, k)
        found.append(estimate + lesson.base_mean)
    return [spill(folder, part) for part in torch.cat(found).split(list(widths), dim=1)], residual


def _average(reader: Reader, base: Value, pieces: tuple[tuple[int, ...], ...], folder: Path) -> Value:
    distinct, places = np.unique(np.concatenate(pieces), return_inverse=True)
    starts = torch.tensor([0, *map(len, pieces[:-1])]).cumsum(0)
    rows = read_rows(reader, base, distinct).float()
    return spill(folder, embedding_bag(torch.from_numpy(places), rows, starts, mode="mean"))
