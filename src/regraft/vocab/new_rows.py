"""The rounds that compute new rows. Each job spills its rows, and the output gathers them as it is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.models.roles import token_tables
from regraft.tensors.derived import cast, spill
from regraft.tensors.reader import Reader
from regraft.tensors.rows import gather_rows
from regraft.tensors.spec import DTypeRule
from regraft.tensors.value import Value
from regraft.vocab import estimators
from regraft.vocab.arguments import DEFAULT_K, TransplantOptions
from regraft.vocab.estimators import Anchors, Combination
from regraft.vocab.matching import NEW, Ids, Matching, Speller
from regraft.vocab.tables import Inline, TokenMatrix, TokenModel, read_rows, row_blocks, statistics_of, survey

_TOKENS_PER_JOB = 1024
_MOMENT_JOBS = 4
_ROWS_PER_PRODUCT = 2048
_SCRATCH = 64_000_000
"""The bytes that an estimator may take for the tokens that it has in hand."""


@dataclass(frozen=True)
class ComputedRows:
    """Computed rows, in fp32."""

    ids: Ids
    rows: Value


@dataclass(frozen=True)
class RowRegression:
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
class _AnchorRows:
    """What the first rounds leave on the stage for the last."""

    directions: Value
    lengths: Value
    donor_mean: Value
    base_mean: Value
    mapping: Value | None = None


def learnt_rows(
    runner: Runner, folder: Path, course: RowRegression, new: Ids
) -> tuple[list[list[ComputedRows]], float]:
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
    made = [list(map(ComputedRows, batches, parts)) for parts in zip(*(rows for rows, _ in found), strict=True)]
    return made, sum(residual for _, residual in found) / len(new)


def averaged_rows(runner: Runner, folder: Path, base: Value, pieces: dict[int, list[int]]) -> list[ComputedRows]:
    """For each id, the mean of its pieces' rows."""
    batches, row_bytes = _batches(np.array(list(pieces), np.int64)), 4 * base.spec.shape[1]
    spelt = [tuple(tuple(pieces[index]) for index in ids) for ids in batches]
    jobs = [
        Job(_average, (base, own, folder), len(own) * row_bytes, holds=2 * row_bytes * sum(map(len, own)))
        for own in spelt
    ]
    return list(map(ComputedRows, batches, runner.run("Averaging pieces", jobs)))


def _batches(ids: Ids) -> list[Ids]:
    return [ids[start : start + _TOKENS_PER_JOB] for start in range(0, len(ids), _TOKENS_PER_JOB)]


def _ids(packed: bytes) -> Ids:
    return np.frombuffer(packed, np.int64)


def _by_block(reader: Reader, table: Value, ids: Ids) -> Iterator[tuple[Ids, Tensor, Tensor]]:
    """Many scattered rows are quickest read in one pass. Yields places in `ids`, a block, and those ids within it."""
    for block in row_blocks(table):
        if len(places := np.flatnonzero((ids >= block.start) & (ids < block.stop))):
            yield places, read_rows(reader, table, block).float(), torch.from_numpy(ids[places] - block.start)


def _read_anchors(reader: Reader, course: RowRegression, folder: Path) -> _AnchorRows:
    rows = torch.empty(course.anchors, course.width, dtype=torch.float32)
    for places, block, inside in _by_block(reader, course.teacher, _ids(course.anchors_in_donor)):
        rows[places] = block[inside]
    donor_mean = rows.mean(0)
    lengths = rows.sub_(donor_mean).norm(dim=1).clamp(min=1e-30)
    evenly = torch.full((1, course.anchors), 1 / course.anchors, dtype=torch.float32)
    base_mean = _combined(reader, course, torch.arange(course.anchors)[None], evenly)
    return _AnchorRows(*(spill(folder, own) for own in (rows.div_(lengths[:, None]), lengths, donor_mean, base_mean)))


def _combined(reader: Reader, course: RowRegression, chosen: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of the chosen anchors' rows in the base's tables, side by side."""
    ids, flat = _ids(course.anchors_in_base)[chosen.cpu().numpy().ravel()], weights.cpu().flatten()
    total = torch.zeros(len(chosen), sum(course.widths), dtype=torch.float32)
    for pupil, part in zip(course.pupils, total.split(course.widths, dim=1), strict=True):
        for places, block, inside in _by_block(reader, pupil, ids):
            starts = torch.from_numpy(np.searchsorted(places, np.arange(0, len(ids), chosen.shape[1])))
            part += embedding_bag(inside, block, starts, mode="sum", per_sample_weights=flat[places])
    return total


def _fitted_map(runner: Runner, folder: Path, course: RowRegression, notes: _AnchorRows) -> Value:
    edges = np.linspace(0, course.anchors, _MOMENT_JOBS + 1).astype(int).tolist()
    share, holds = notes.directions.spec.nbytes // _MOMENT_JOBS, course.fitting_holds
    jobs = [Job(_moments, (course, notes, range(*span), folder), share, holds) for span in pairwise(edges)]
    moments = tuple(runner.run("Fitting the map", jobs))
    return runner.run("Solving", [Job(_solve, (moments, folder), course.map_bytes, holds)])[0]


def _moments(reader: Reader, course: RowRegression, notes: _AnchorRows, anchors: range, folder: Path) -> Value:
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


def _learn(
    reader: Reader, course: RowRegression, notes: _AnchorRows, new: bytes, folder: Path
) -> tuple[list[Value], float]:
    anchors = Anchors(reader.whole(notes.directions), reader.whole(notes.lengths))
    rows = read_rows(reader, course.teacher, _ids(new)).to(reader.device, torch.float32)
    estimate, k = estimators.BY_NAME[course.method], min(course.k, course.anchors)
    blends = [estimate(anchors, own, k) for own in (rows - reader.whole(notes.donor_mean)).split(course.at_once)]
    blend = Combination(*map(torch.cat, zip(*blends, strict=True)))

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


def donor_tables(donor: Checkpoint) -> dict[str, Value]:
    """Its embedding, then its head if it has one. Quantised codes are of no use."""
    names = [table.name for table in token_tables(donor) if table.role != "other"]
    return {name: donor.tensors[name] for name in names if donor.tensors[name].spec.is_float}


class Filling:
    """A row is copied, learnt from the donor, averaged from pieces, or else the mean row."""

    def __init__(
        self,
        runner: Runner,
        base: TokenModel,
        donor: Checkpoint,
        matching: Matching,
        speller: Speller,
        settings: TransplantOptions,
        rows: int,
        later_need: int,
    ) -> None:
        """`later_need` is the memory that measuring the output would take."""
        self.runner, self.base, self.matching, self.speller, self.rows = runner, base, matching, speller, rows
        self.notes: list[str] = []
        self.residual: float | None = None
        self.teachers = donor_tables(donor) if settings.may_learn else {}
        self._require_room("ridge" if settings.method == "auto" else settings.method, settings.k, later_need)
        self.surveys = statistics_of(runner, base, matching.base)
        self._teaching = {value: survey(runner, value, matching.donor) for value in self.teachers.values()}
        self.anchors, self.untrained = self._anchors()
        self.method = self._method(settings.method, donor.label)
        self.k = settings.k or DEFAULT_K[self.method] if self.method in DEFAULT_K else None

    def tables(self, rule: DTypeRule, folder: Path) -> dict[Value, Value]:
        """Each of the base's tables, and what takes its place."""
        made = {own.value: averaged_rows(self.runner, folder, own.matrix, self._pieces(own)) for own in self._floats}
        for course, pupils in self._courses(self.method, self.k, self.anchors):
            # A row that is zero in the donor teaches nothing.
            new = np.intersect1d(self._estimated, np.flatnonzero(~self._teaching[course.teacher].vanished))
            if not len(new):
                continue
            found, residual = learnt_rows(self.runner, folder, course, new)
            for table, own in zip(pupils, found, strict=True):
                made[table.value] += own
            if self.method == "omp" and self.residual is None:
                self.residual = residual
        return {
            table.value: self.assembled(name, table, rule, made.get(table.value, []))
            for name, table in self.base.distinct.items()
        }

    def assembled(self, name: str, table: TokenMatrix, rule: DTypeRule, made: Sequence[ComputedRows] = ()) -> Value:
        dtype = rule.of(table.value.spec)
        picks = self._copied(table)
        owners, sources = np.zeros(self.rows, np.int64), [cast(table.matrix, dtype, name)]
        if table.value.spec.is_float:
            mean = Inline.of(self.surveys[table.value].mean[None])
            owners[picks == NEW] = 1
            sources += [cast(value, dtype, name) for value in (mean, *(part.rows for part in made))]
            for place, part in enumerate(made, start=2):
                owners[part.ids], picks[part.ids] = place, np.arange(len(part.ids))
        else:  # Integers, such as each token's experts, cannot be averaged.
            for index, pieces in self._spelt.items():
                picks[index] = next((piece for piece in pieces if piece < table.rows), NEW)
        return table.from_matrix(gather_rows(sources, np.maximum(picks, 0), owners))

    def _copied(self, table: TokenMatrix) -> Ids:
        picks = np.full(self.rows, NEW)
        picks[: len(self.matching.sources)] = self.matching.sources
        padding = np.arange(max(len(self.matching.base), len(self.matching.donor)), self.rows)
        picks[padding] = padding  # What is padding in both stays as it is.
        return np.where(picks < table.rows, picks, NEW)

    @cached_property
    def _estimated(self) -> Ids:
        """The new tokens that are left to the method."""
        return np.setdiff1d(self.matching.new, [*self.matching.shadowed, *(token.id for token in self.matching.mapped)])

    @cached_property
    def _spelt(self) -> dict[int, list[int]]:
        ids = self._estimated.tolist()
        return dict(zip(ids, self.speller.spell([self.matching.donor.meanings[index] for index in ids]), strict=True))

    def _pieces(self, table: TokenMatrix) -> dict[int, list[int]]:
        wanted = {token.id: token.pieces for token in self.matching.mapped if len(token.pieces) > 1}
        wanted |= self._spelt if self.method == "subword" else {}
        usable = set(np.flatnonzero(~self.surveys[table.value].vanished).tolist())
        return {index: own for index, pieces in wanted.items() if (own := [one for one in pieces if one in usable])}

    @property
    def _floats(self) -> list[TokenMatrix]:
        return [table for table in self.base.distinct.values() if table.value.spec.is_float]

    def _courses(self, method: str, k: int | None, anchors: Ids) -> Iterator[tuple[RowRegression, list[TokenMatrix]]]:
        """The head learns from the donor's head, and the rest from its embedding."""
        teachers = list(self.teachers.values())
        classes: dict[Value, list[TokenMatrix]] = {}
        for table in self._floats if method in DEFAULT_K and teachers else []:
            classes.setdefault(teachers[-1 if table.predicts else 0], []).append(table)
        ids = anchors.tobytes(), self.matching.by_bytes[anchors].tobytes()
        for teacher, pupils in classes.items():
            yield (
                RowRegression(method, k or DEFAULT_K[method], teacher, tuple(own.matrix for own in pupils), *ids),
                pupils,
            )

    def _require_room(self, method: str, k: int | None, later_need: int) -> None:
        """Before any row is read, and so as if every shared token were an anchor."""
        courses = self._courses(method, k, np.flatnonzero(self.matching.by_bytes != NEW))
        needs = [course.need for course, _ in courses]
        self.runner.require_room(f"--method {method}" if needs else "The transplant", max(needs, default=0), later_need)

    def _anchors(self) -> tuple[Ids, Ids]:
        """The shared tokens that both models have learnt, and those that one has not, by the donor's ids."""
        matching = self.matching
        ids = np.flatnonzero(matching.by_bytes != NEW)
        untrained, absent = np.zeros(len(ids), bool), np.zeros(len(ids), bool)
        sides = [(found, ids) for found in self._teaching.values()]
        for table in self.base.distinct.values():
            absent |= matching.by_bytes[ids] >= table.rows
            if table.value.spec.is_float and table.matrix.spec.shape[1] > 1:
                sides.append((self.surveys[table.value], matching.by_bytes[ids]))
        for found, own in sides:
            absent |= own >= len(found.norms)
            untrained |= found.untrained[np.minimum(own, len(found.norms) - 1)]
        reserved = np.array([matching.donor.is_reserved(index) for index in ids.tolist()], bool)
        return ids[~(untrained | absent | reserved)], ids[untrained & ~absent]

    def _method(self, asked: str, donor: str) -> str:
        if asked in DEFAULT_K and not self.teachers:
            raise RegraftError(
                f"--method {asked} needs the donor's embedding, and {donor} has none. Use subword or mean."
            )
        if asked in DEFAULT_K and len(self.anchors) < 2:
            raise RegraftError(f"--method {asked} learns from shared tokens, and there are none. Use subword or mean.")
        if asked != "auto":
            return asked
        if not self.teachers:
            return "subword"
        if len(self.anchors) < (width := max(value.spec.shape[1] for value in self.teachers.values())):
            self.notes.append(
                f"Used subword: {wording.count(len(self.anchors), 'shared token')} cannot fix a map from width {width}."
            )
            return "subword"
        return "ridge"
