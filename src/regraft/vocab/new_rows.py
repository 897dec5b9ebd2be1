"""Where each row of the output's tables comes from, and the rounds that compute the new ones.

A row is copied, learnt from the donor, averaged from pieces, or else the mean row. Each job spills its rows, and the
output gathers them as it is written.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from regraft import wording
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.tensors.derived import cast, spill
from regraft.tensors.reader import Reader
from regraft.tensors.rows import gather_rows
from regraft.tensors.spec import DTypeRule
from regraft.tensors.value import Value
from regraft.vocab import estimators
from regraft.vocab.arguments import DEFAULT_K, TransplantOptions, donor_tables
from regraft.vocab.estimators import Anchors, Combination
from regraft.vocab.matching import NEW, Ids, Matching, Speller
from regraft.vocab.tables import (
    Inline,
    RowStatistics,
    TokenMatrix,
    TokenModel,
    read_rows,
    row_blocks,
    row_statistics,
    statistics_of,
)
from regraft.workspace import Workspace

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
    """A regression of some of the base's tables on one of the donor's. Ids are packed, so that jobs can be hashed."""

    method: str
    k: int
    donor_table: Value
    base_tables: tuple[Value, ...]
    anchors_in_donor: bytes
    anchors_in_base: bytes

    @property
    def anchors(self) -> int:
        return len(_ids(self.anchors_in_donor))

    @property
    def width(self) -> int:
        return self.donor_table.spec.shape[1]

    @property
    def widths(self) -> list[int]:
        return [table.spec.shape[1] for table in self.base_tables]

    @property
    def map_bytes(self) -> int:
        """The size of XᵀX and XᵀY in fp64."""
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
        copies = 16 * _TOKENS_PER_JOB * (self.width + sum(self.widths) + 3 * min(self.k, self.anchors))
        scratch = 2 * self.at_once * self.bytes_per_token  # The allocator keeps one batch's while the next is made.
        return 4 * self.anchors * self.width + self.map_bytes // 2 + scratch + copies

    @property
    def need(self) -> int:
        """The memory of its most demanding job."""
        return Job(_learn, (self,), 0, max(self.fitting_holds, self.estimating_holds)).need


@dataclass(frozen=True)
class _AnchorRows:
    """The anchors' rows in the donor, and what else the first rounds leave on the stage for the last."""

    directions: Value
    lengths: Value
    donor_mean: Value
    base_mean: Value
    mapping: Value | None = None


@dataclass(frozen=True, eq=False)
class RowPlan:
    """The method, and all that it needs to fill the output's tables."""

    base: TokenModel
    matching: Matching
    speller: Speller
    rows: int
    method: str
    k: int | None
    base_statistics: Mapping[Value, RowStatistics]
    donor_statistics: Mapping[Value, RowStatistics]
    """The donor's embedding comes first, and then its head. Both are absent if the method cannot use them."""
    anchors: Ids
    untrained: Ids
    """The shared tokens that one of the models has not learnt. Like the anchors, they go by the donor's ids."""

    @cached_property
    def estimated(self) -> Ids:
        """The new tokens that are left to the method."""
        return np.setdiff1d(self.matching.new, [*self.matching.shadowed, *(token.id for token in self.matching.mapped)])

    @cached_property
    def spelt(self) -> dict[int, list[int]]:
        """The base's tokens that spell each of them."""
        ids = self.estimated.tolist()
        return dict(zip(ids, self.speller.spell([self.matching.donor.meanings[index] for index in ids]), strict=True))


def plan_rows(
    work: Workspace,
    base: TokenModel,
    matching: Matching,
    speller: Speller,
    options: TransplantOptions,
    rows: int,
    *,
    later_need: int,
    kept: int,
) -> RowPlan:
    """Read both models' tables once, and choose the anchors and the method.

    `later_need` is the memory that measuring the output would take, and `kept` what the vocabularies hold.
    """
    donor = matching.donor.model
    donors = list(donor_tables(donor).values()) if options.may_learn else []
    # The memory is checked before any row is read, and so as if every shared token were an anchor.
    likely, shared = "ridge" if options.method == "auto" else options.method, np.flatnonzero(matching.by_bytes != NEW)
    needs = [regression.need for regression, _ in _regressions(base, donors, matching, likely, options.k, shared)]
    what = f"--method {likely}" if needs else "The transplant"
    work.require_memory(what, max(needs, default=0), at_most=later_need, kept=kept)

    of_base = statistics_of(work.runner, base, matching.base)
    of_donor = {table: row_statistics(work.runner, table, matching.donor) for table in donors}
    anchors, untrained = _anchors(base, matching, of_base, of_donor)
    method = _method(work, options.method, donor.label, donors, len(anchors))
    k = options.k or DEFAULT_K[method] if method in DEFAULT_K else None
    return RowPlan(base, matching, speller, rows, method, k, of_base, of_donor, anchors, untrained)


def compute_rows(runner: Runner, folder: Path, plan: RowPlan) -> tuple[dict[Value, list[ComputedRows]], float | None]:
    """The new rows for each of the base's tables, and for `omp` the residual in the donor's embedding."""
    computed = {
        table.value: averaged_rows(runner, folder, table.matrix, _pieces(plan, table)) for table in _floats(plan.base)
    }
    residuals, donors = [], list(plan.donor_statistics)
    for regression, tables in _regressions(plan.base, donors, plan.matching, plan.method, plan.k, plan.anchors):
        # A row that is zero in the donor says nothing about its token.
        new = np.intersect1d(plan.estimated, np.flatnonzero(~plan.donor_statistics[regression.donor_table].vanished))
        if len(new):
            learnt, residual = learnt_rows(runner, folder, regression, new)
            residuals.append(residual)
            for table, rows in zip(tables, learnt, strict=True):
                computed[table.value] += rows
    return computed, residuals[0] if plan.method == "omp" and residuals else None


def assembled(plan: RowPlan, name: str, rule: DTypeRule, computed: Sequence[ComputedRows]) -> Value:
    """What takes the place of one of the base's tables."""
    table = plan.base.tables[name]
    dtype, picks = rule.of(table.value.spec), _copied(plan, table)
    owners, sources = np.zeros(plan.rows, np.int64), [cast(table.matrix, dtype, name)]
    if table.value.spec.is_float:
        mean = Inline.of(plan.base_statistics[table.value].mean[None])
        owners[picks == NEW] = 1
        sources += [cast(value, dtype, name) for value in (mean, *(part.rows for part in computed))]
        for place, part in enumerate(computed, start=2):
            owners[part.ids], picks[part.ids] = place, np.arange(len(part.ids))
    else:  # Integers, such as each token's experts, cannot be averaged.
        for index, pieces in plan.spelt.items():
            picks[index] = next((piece for piece in pieces if piece < table.rows), NEW)
    return table.from_matrix(gather_rows(sources, np.maximum(picks, 0), owners))


def _floats(base: TokenModel) -> list[TokenMatrix]:
    return [table for table in base.distinct.values() if table.value.spec.is_float]


def _copied(plan: RowPlan, table: TokenMatrix) -> Ids:
    matching, picks = plan.matching, np.full(plan.rows, NEW)
    picks[: len(matching.sources)] = matching.sources
    padding = np.arange(max(matching.base.size, matching.donor.size), plan.rows)
    picks[padding] = padding  # What is padding in both stays as it is.
    return np.where(picks < table.rows, picks, NEW)


def _pieces(plan: RowPlan, table: TokenMatrix) -> dict[int, list[int]]:
    """The tokens whose rows are averaged, each with those of its pieces that have a row worth averaging."""
    wanted = {token.id: token.pieces for token in plan.matching.mapped if len(token.pieces) > 1}
    wanted |= plan.spelt if plan.method == "subword" else {}
    usable = set(np.flatnonzero(~plan.base_statistics[table.value].vanished).tolist())
    kept = {index: [piece for piece in pieces if piece in usable] for index, pieces in wanted.items()}
    return {index: pieces for index, pieces in kept.items() if pieces}


def _regressions(
    base: TokenModel, donors: Sequence[Value], matching: Matching, method: str, k: int | None, anchors: Ids
) -> Iterator[tuple[RowRegression, list[TokenMatrix]]]:
    """The head learns from the donor's head, and the rest from its embedding."""
    groups: dict[Value, list[TokenMatrix]] = {}
    for table in _floats(base) if method in DEFAULT_K and donors else []:
        groups.setdefault(donors[-1 if table.predicts else 0], []).append(table)
    ids = anchors.tobytes(), matching.by_bytes[anchors].tobytes()
    for donor, tables in groups.items():
        matrices = tuple(table.matrix for table in tables)
        yield RowRegression(method, k or DEFAULT_K[method], donor, matrices, *ids), tables


def _anchors(
    base: TokenModel,
    matching: Matching,
    of_base: Mapping[Value, RowStatistics],
    of_donor: Mapping[Value, RowStatistics],
) -> tuple[Ids, Ids]:
    """The shared tokens that both models have learnt, and those that one has not, by the donor's ids."""
    ids = np.flatnonzero(matching.by_bytes != NEW)
    untrained, absent = np.zeros(len(ids), bool), np.zeros(len(ids), bool)
    sides = [(statistics, ids) for statistics in of_donor.values()]
    for table in base.distinct.values():
        absent |= matching.by_bytes[ids] >= table.rows
        if table.value.spec.is_float and table.matrix.spec.shape[1] > 1:
            sides.append((of_base[table.value], matching.by_bytes[ids]))
    for statistics, rows in sides:
        absent |= rows >= len(statistics.norms)
        untrained |= statistics.untrained[np.minimum(rows, len(statistics.norms) - 1)]
    reserved = np.array([matching.donor.is_reserved(index) for index in ids.tolist()], bool)
    return ids[~(untrained | absent | reserved)], ids[untrained & ~absent]


def _method(work: Workspace, asked: str, label: str, donors: Sequence[Value], anchors: int) -> str:
    if asked in DEFAULT_K and not donors:
        raise RegraftError(f"--method {asked} needs the donor's embedding, and {label} has none. Use subword or mean.")
    if asked in DEFAULT_K and anchors < 2:
        raise RegraftError(f"--method {asked} learns from shared tokens, and there are none. Use subword or mean.")
    if asked != "auto":
        return asked
    if not donors:
        return "subword"
    if anchors < (width := max(table.spec.shape[1] for table in donors)):
        work.notes.append(
            f"Used subword: {wording.count(anchors, 'shared token')} cannot fix a map from width {width}."
        )
        return "subword"
    return "ridge"


def learnt_rows(
    runner: Runner, folder: Path, regression: RowRegression, new: Ids
) -> tuple[list[list[ComputedRows]], float]:
    """New rows for each of the base's tables, and the mean share of a donor's row that the anchors leave."""
    nbytes = sum(table.spec.nbytes for table in (regression.donor_table, *regression.base_tables))
    reading = Job(_read_anchors, (regression, folder), nbytes, holds=4 * regression.anchors * regression.width)
    (stored,) = runner.run("Reading shared rows", [reading])
    if regression.method == "ridge":
        stored = replace(stored, mapping=_fitted_map(runner, folder, regression, stored))
    batches = _batches(new)
    jobs = [
        Job(
            _learn,
            (regression, stored, ids.tobytes(), folder),
            4 * len(ids) * sum(regression.widths),
            regression.estimating_holds,
        )
        for ids in batches
    ]
    results = runner.run("Estimating new rows", jobs)
    made = [list(map(ComputedRows, batches, parts)) for parts in zip(*(rows for rows, _ in results), strict=True)]
    return made, sum(residual for _, residual in results) / len(new)


def averaged_rows(runner: Runner, folder: Path, base: Value, pieces: dict[int, list[int]]) -> list[ComputedRows]:
    """For each id, the mean of its pieces' rows."""
    batches, row_bytes = _batches(np.array(list(pieces), np.int64)), 4 * base.spec.shape[1]
    spelt = [tuple(tuple(pieces[index]) for index in ids) for ids in batches]
    jobs = [
        Job(_average, (base, batch, folder), len(batch) * row_bytes, holds=2 * row_bytes * sum(map(len, batch)))
        for batch in spelt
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


def _read_anchors(reader: Reader, regression: RowRegression, folder: Path) -> _AnchorRows:
    rows = torch.empty(regression.anchors, regression.width, dtype=torch.float32)
    for places, block, inside in _by_block(reader, regression.donor_table, _ids(regression.anchors_in_donor)):
        rows[places] = block[inside]
    donor_mean = rows.mean(0)
    lengths = rows.sub_(donor_mean).norm(dim=1).clamp(min=1e-30)
    evenly = torch.full((1, regression.anchors), 1 / regression.anchors, dtype=torch.float32)
    base_mean = _combined(reader, regression, torch.arange(regression.anchors)[None], evenly)
    return _AnchorRows(
        *(spill(folder, tensor) for tensor in (rows.div_(lengths[:, None]), lengths, donor_mean, base_mean))
    )


def _combined(reader: Reader, regression: RowRegression, chosen: Tensor, weights: Tensor) -> Tensor:
    """Weighted sums of the chosen anchors' rows in the base's tables, side by side."""
    ids, flat = _ids(regression.anchors_in_base)[chosen.cpu().numpy().ravel()], weights.cpu().flatten()
    total = torch.zeros(len(chosen), sum(regression.widths), dtype=torch.float32)
    for table, part in zip(regression.base_tables, total.split(regression.widths, dim=1), strict=True):
        for places, block, inside in _by_block(reader, table, ids):
            starts = torch.from_numpy(np.searchsorted(places, np.arange(0, len(ids), chosen.shape[1])))
            part += embedding_bag(inside, block, starts, mode="sum", per_sample_weights=flat[places])
    return total


def _fitted_map(runner: Runner, folder: Path, regression: RowRegression, stored: _AnchorRows) -> Value:
    edges = np.linspace(0, regression.anchors, _MOMENT_JOBS + 1).astype(int).tolist()
    share, holds = stored.directions.spec.nbytes // _MOMENT_JOBS, regression.fitting_holds
    jobs = [Job(_moments, (regression, stored, range(*span), folder), share, holds) for span in pairwise(edges)]
    moments = tuple(runner.run("Fitting the map", jobs))
    return runner.run("Solving", [Job(_solve, (moments, folder), regression.map_bytes, holds)])[0]


def _moments(reader: Reader, regression: RowRegression, stored: _AnchorRows, anchors: range, folder: Path) -> Value:
    """XᵀX and XᵀY side by side, over some of the anchors."""
    total = torch.zeros(regression.width, regression.width + sum(regression.widths), dtype=torch.float64)
    for first in anchors[::_ROWS_PER_PRODUCT]:
        part = range(first, min(first + _ROWS_PER_PRODUCT, anchors.stop))
        donor = read_rows(reader, stored.directions, part).to(reader.device) * reader.whole(stored.lengths)[part, None]
        ids = _ids(regression.anchors_in_base)[part]
        base = torch.cat([read_rows(reader, table, ids).float() for table in regression.base_tables], dim=1).to(
            reader.device
        )
        total += (donor.T @ torch.cat([donor, base - reader.whole(stored.base_mean)], dim=1)).cpu()
    return spill(folder, total)


def _solve(reader: Reader, moments: tuple[Value, ...], folder: Path) -> Value:
    total = torch.zeros(moments[0].spec.shape, dtype=torch.float64)
    for part in moments:
        for block in row_blocks(part):
            total[block.start : block.stop] += read_rows(reader, part, block)
    return spill(folder, estimators.ridge_map(total[:, : len(total)], total[:, len(total) :]).float())


def _learn(
    reader: Reader, regression: RowRegression, stored: _AnchorRows, new: bytes, folder: Path
) -> tuple[list[Value], float]:
    anchors = Anchors(reader.whole(stored.directions), reader.whole(stored.lengths))
    rows = read_rows(reader, regression.donor_table, _ids(new)).to(reader.device, torch.float32)
    estimate, k = estimators.BY_NAME[regression.method], min(regression.k, regression.anchors)
    parts = [
        estimate(anchors, targets, k) for targets in (rows - reader.whole(stored.donor_mean)).split(regression.at_once)
    ]
    combination = Combination(*map(torch.cat, zip(*parts, strict=True)))

    new_rows = _combined(reader, regression, combination.chosen, combination.weights).to(reader.device)
    new_rows += (1 - combination.weights.sum(1, keepdim=True)) * reader.whole(stored.base_mean)
    if stored.mapping:
        new_rows += combination.residuals @ reader.whole(stored.mapping)
    left = float((combination.residuals.norm(dim=1) / rows.norm(dim=1)).sum())
    return [spill(folder, part) for part in new_rows.split(regression.widths, dim=1)], left


def _average(reader: Reader, base: Value, pieces: tuple[tuple[int, ...], ...], folder: Path) -> Value:
    distinct, places = np.unique(np.concatenate(pieces), return_inverse=True)
    starts = torch.tensor([0, *map(len, pieces[:-1])]).cumsum(0)
    rows = read_rows(reader, base, distinct).float()
    return spill(folder, embedding_bag(torch.from_numpy(places), rows, starts, mode="mean"))
