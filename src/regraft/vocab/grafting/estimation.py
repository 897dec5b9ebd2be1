"""The rounds that compute new rows. Each job spills its rows, and the output gathers them as it is written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.tensors.derived import spill
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.vocab.grafting import estimators
from regraft.vocab.grafting.estimators import Anchors, Blend
from regraft.vocab.matching import Ids
from regraft.vocab.tables import read_rows, row_blocks

_TOKENS_PER_JOB = 1024
_MOMENT_JOBS = 4
_ROWS_PER_PRODUCT = 2048
_SCRATCH = 64_000_000
"""The bytes that an estimator may take for the tokens that it has in hand."""


@dataclass(frozen=True)
class Made:
    """Computed rows, in fp32."""

    ids: Ids
    rows: Value


@dataclass(frozen=True)
class Course:
    """What one of the donor's tables teaches some of the base's. Ids are packed, so that jobs can be hashed."""

    method: str
    k: int
    teacher: Value
    pupils: tuple[Value, ...]
    anchors_in_donor: bytes
    anchors_in_base: bytes

    @property
    def anchors(self) -> int:
        return len(_ids(self.anchors_in_donor))

    @property
    def width(self) -> int:
        return self.teacher.spec.shape[1]

    @property
    def widths(self) -> list[int]:
        return [pupil.spec.shape[1] for pupil in self.pupils]

    @property
    def map_bytes(self) -> int:
        """Of XᵀX and XᵀY in fp64."""
        return 8 * self.width * (self.width + sum(self.widths)) if self.method == "ridge" else 0

    @property
    def bytes_per_token(self) -> int:
        return estimators.scratch_per_target(self.method, self.anchors, self.width, self.k)

    @property
    def at_once(self) -> int:
        return min(max(_SCRATCH // self.bytes_per_token, 1), _TOKENS_PER_JOB)

    @property
    def fitting_holds(self) -> int:
        return 3 * self.map_bytes + 12 * min(_ROWS_PER_PRODUCT, self.anchors) * (self.width + sum(self.widths))

    @property
    def estimating_holds(self) -> int:
        """The donor's rows for all anchors, the map, an estimator's scratch, and copies of the job's own rows."""
        own = 16 * _TOKENS_PER_JOB * (self.width + sum(self.widths) + 3 * min(self.k, self.anchors))
        scratch = 2 * self.at_once * self.bytes_per_token  # The allocator keeps one batch's while the next is made.
        return 4 * self.anchors * self.width + self.map_bytes // 2 + scratch + own

    @property
    def need(self) -> int:
        """That of its most demanding job."""
        return Job(_learn, (self,), 0, max(self.fitting_holds, self.estimating_holds)).need


@dataclass(frozen=True)
class _Notes:
    """What the first rounds leave on the stage for the last."""

    directions: Value
    lengths: Value
    donor_mean: Value
    base_mean: Value
    mapping: Value | None = None


def learnt_rows(runner: Runner, folder: Path, course: Course, new: Ids) -> tuple[list[list[Made]], float]:
    """New rows for each of the base's tables, and the mean share of a donor's row that the anchors leave."""
    nbytes = sum(table.spec.nbytes for table in (course.teacher, *course.pupils))
    reading = Job(_read_anchors, (course, folder), nbytes, holds=4 * course.anchors * course.width)
    (notes,) = runner.run("Reading shared rows", [reading])
    if course.method == "ridge":
        notes = replace(notes, mapping=_fitted_map(runner, folder, course, notes))
    batches = _batches(new)
    jobs = [
        Job(_learn, (course, notes, ids.tobytes(), folder), 4 * len(ids) * sum(course.widths), course.estimating_holds)
        for ids in batches
    ]
    found = runner.run("Estimating new rows", jobs)
    made = [list(map(Made, batches, parts)) for parts in zip(*(rows for rows, _ in found), strict=True)]
    return made, sum(residual for _, residual in found) / len(new)


def averaged_rows(runner: Runner, folder: Path, base: Value, pieces: dict[int, list[int]]) -> list[Made]:
    """For each id, the mean of its pieces' rows."""
    batches, row_bytes = _batches(np.array(list(pieces), np.int64)), 4 * base.spec.shape[1]
    spelt = [tuple(tuple(pieces[index]) for index in ids) for ids in batches]
    jobs = [
        Job(_average, (base, own, folder), len(own) * row_bytes, holds=2 * row_bytes * sum(map(len, own)))
        for own in spelt
    ]
    return list(map(Made, batches, runner.run("Averaging pieces", jobs)))


def _batches(ids: Ids) -> list[Ids]:
    return [ids[start : start + _TOKENS_PER_JOB] for start in range(0, len(ids), _TOKENS_PER_JOB)]


def _ids(packed: bytes) -> Ids:
    return np.frombuffer(packed, np.int64)


def _by_block(reader: Reader, table: Value, ids: Ids) -> Iterator[tuple[Ids, Tensor, Tensor]]:
    """Many scattered rows are quickest read in one pass. Yields places in `ids`, a block, and those ids within it."""
    for block in row_blocks(table):
        if len(places := np.flatnonzero((ids >= block.start) & (ids < block.stop))):
            yield places, read_rows(reader, table, block).float(), torch.from_numpy(ids[places] - block.start)


def _read_anchors(reader: Reader, course: Course, folder: Path) -> _Notes:
    rows = torch.empty(course.anchors, course.width, dtype=torch.float32)
    for places, block, inside in _by_block(reader, course.teacher, _ids(course.anchors_in_donor)):
        rows[places] = block[inside]
    donor_mean = rows.mean(0)
    lengths = rows.sub_(donor_mean).norm(dim=1).clamp(min=1e-30)
    evenly = torch.full((1, course.anchors), 1 / course.anchors, dtype=torch.float32)
    base_mean = _combined(reader, course, torch.arange(course.anchors)[None], evenly)
    return _Notes(*(spill(folder, own) for own in (rows.div_(lengths[:, None]), lengths, donor_mean, base_mean)))


def _combined(reader: Reader, course: Course, chosen: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of the chosen anchors' rows in the base's tables, side by side."""
    ids, flat = _ids(course.anchors_in_base)[chosen.cpu().numpy().ravel()], weights.cpu().flatten()
    total = torch.zeros(len(chosen), sum(course.widths), dtype=torch.float32)
    for pupil, part in zip(course.pupils, total.split(course.widths, dim=1), strict=True):
        for places, block, inside in _by_block(reader, pupil, ids):
            starts = torch.from_numpy(np.searchsorted(places, np.arange(0, len(ids), chosen.shape[1])))
            part += embedding_bag(inside, block, starts, mode="sum", per_sample_weights=flat[places])
    return total


def _fitted_map(runner: Runner, folder: Path, course: Course, notes: _Notes) -> Value:
    edges = np.linspace(0, course.anchors, _MOMENT_JOBS + 1).astype(int).tolist()
    share, holds = notes.directions.spec.nbytes // _MOMENT_JOBS, course.fitting_holds
    jobs = [Job(_moments, (course, notes, range(*span), folder), share, holds) for span in pairwise(edges)]
    moments = tuple(runner.run("Fitting the map", jobs))
    return runner.run("Solving", [Job(_solve, (moments, folder), course.map_bytes, holds)])[0]


def _moments(reader: Reader, course: Course, notes: _Notes, anchors: range, folder: Path) -> Value:
    """XᵀX and XᵀY side by side, over some of the anchors."""
    total = torch.zeros(course.width, course.width + sum(course.widths), dtype=torch.float64)
    for first in anchors[::_ROWS_PER_PRODUCT]:
        part = range(first, min(first + _ROWS_PER_PRODUCT, anchors.stop))
        donor = read_rows(reader, notes.directions, part).to(reader.device) * reader.whole(notes.lengths)[part, None]
        ids = _ids(course.anchors_in_base)[part]
        base = torch.cat([read_rows(reader, pupil, ids).float() for pupil in course.pupils], dim=1).to(reader.device)
        total += (donor.T @ torch.cat([donor, base - reader.whole(notes.base_mean)], dim=1)).cpu()
    return spill(folder, total)


def _solve(reader: Reader, moments: tuple[Value, ...], folder: Path) -> Value:
    total = torch.zeros(moments[0].spec.shape, dtype=torch.float64)
    for part in moments:
        for block in row_blocks(part):
            total[block.start : block.stop] += read_rows(reader, part, block)
    return spill(folder, estimators.ridge_map(total[:, : len(total)], total[:, len(total) :]).float())


def _learn(reader: Reader, course: Course, notes: _Notes, new: bytes, folder: Path) -> tuple[list[Value], float]:
    anchors = Anchors(reader.whole(notes.directions), reader.whole(notes.lengths))
    rows = read_rows(reader, course.teacher, _ids(new)).to(reader.device, torch.float32)
    estimate, k = estimators.BY_NAME[course.method], min(course.k, course.anchors)
    blends = [estimate(anchors, own, k) for own in (rows - reader.whole(notes.donor_mean)).split(course.at_once)]
    blend = Blend(*map(torch.cat, zip(*blends, strict=True)))

    found = _combined(reader, course, blend.chosen, blend.weights).to(reader.device)
    found += (1 - blend.weights.sum(1, keepdim=True)) * reader.whole(notes.base_mean)
    if notes.mapping:
        found += blend.residuals @ reader.whole(notes.mapping)
    left = float((blend.residuals.norm(dim=1) / rows.norm(dim=1)).sum())
    return [spill(folder, part) for part in found.split(course.widths, dim=1)], left


def _average(reader: Reader, base: Value, pieces: tuple[tuple[int, ...], ...], folder: Path) -> Value:
    distinct, places = np.unique(np.concatenate(pieces), return_inverse=True)
    starts = torch.tensor([0, *map(len, pieces[:-1])]).cumsum(0)
    rows = read_rows(reader, base, distinct).float()
    return spill(folder, embedding_bag(torch.from_numpy(places), rows, starts, mode="mean"))
