"""Checking every row of one of the output's tables: a shared one against the base's, a new one for its size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.tensors.reader import Reader
from regraft.tensors.value import Stored, Value, as_bytes, as_tensor
from regraft.vocab.matching import NEW, Ids, Matching
from regraft.vocab.results import Check, Norms, Status
from regraft.vocab.tables import VANISHED, RowStatistics, read_rows, row_batches

Mask = NDArray[np.bool_]
_ROW = np.dtype([("same", bool), ("finite", bool), ("norm", np.float32), ("digest", np.uint64)])
_EXPLODED, _OUTLYING, _FAINT = 100, 3, 1e-3
_BINS = 40
_SHARED, _NEW = "shared rows", "new rows"
_SHRUNK = 0.1
"""A share of the usual norm. Most new rows are not this short, unless the base's mean row is too."""


@dataclass(frozen=True, eq=False)
class RowAudit:
    tensor: str
    matching: Matching
    statistics: RowStatistics | None
    """Those of the base's table, unless it holds integers."""
    is_bias: bool
    summary: NDArray[np.void]
    """For each row, whether it is the base's and is finite, its norm, and a digest."""
    expected: Mask
    """The rows that should be copies."""
    borrowed: Mask
    """Those of special tokens that hold the row of the base's token with the same role."""

    @classmethod
    def of(
        cls,
        runner: Runner,
        tensor: str,
        base: Value,
        output: Value,
        matching: Matching,
        statistics: RowStatistics | None,
    ) -> "RowAudit":
        sources = np.full(output.spec.shape[0], NEW)
        sources[: len(matching.sources)] = matching.sources[: len(sources)]
        sources[sources >= base.spec.shape[0]] = NEW
        jobs = [
            Job(_summarise, (base, output, blocks, sources[blocks[0].start : blocks[-1].stop].tobytes()), nbytes)
            for blocks, nbytes in row_batches(output)
        ]
        summary = np.frombuffer(b"".join(runner.run("Checking rows", jobs)), _ROW)
        pairs = [
            (index, source)
            for role, index in matching.donor.roles.items()
            if (source := matching.base.id_for(role)) is not None
            and source < base.spec.shape[0]
            and index < len(summary)
        ]
        by_role = [
            Job(_summarise, (base, output, (range(index, index + 1),), np.int64(old).tobytes()), 0)
            for index, old in pairs
        ]
        borrowed = np.zeros(len(summary), bool)
        for (index, _), packed in zip(pairs, runner.run("Checking roles", by_role), strict=True):
            borrowed[index] |= np.frombuffer(packed, _ROW)["same"][0]
        return cls(tensor, matching, statistics, base.spec.shape[1] == 1, summary, sources != NEW, borrowed)

    @cached_property
    def copied(self) -> Mask:
        copied: Mask = self.summary["same"] | self.borrowed
        return copied

    @cached_property
    def new(self) -> Mask:
        """Tools differ over special tokens, so one whose roles differ in the two vocabularies may count as new."""
        new: Mask = ~self.copied & (~self.expected | self._mask(self._contested()))
        return new

    def checks(self) -> list[Check]:
        wrong = self.expected & ~self.copied & ~self.new
        remade = self.expected & self.new & ~self._mask(list(self.matching.by_role))
        shared = [
            *self._check(_SHARED, "fail", f"of {int(self.expected.sum()):,} shared rows differ from the base's", wrong),
            *self._check(_SHARED, "warn", "special tokens were made anew, though the base has their text", remade),
        ]
        checks = shared or [self._passed(_SHARED, f"all {int(self.copied.sum()):,} equal the base's")]
        if self.statistics:
            new = [*self._check_norms(self.statistics), *self.check_identical()]
            checks += new or [self._passed(_NEW, f"all {int(self.new.sum()):,} are sound")]
        return checks

    def check_identical(self) -> Iterator[Check]:
        if self.statistics and self.statistics.usual and not self.is_bias:  # Equal biases are ordinary.
            candidates = self._in_use & self.summary["finite"] & (self.summary["norm"] != 0)
            candidates &= ~self._mask(self.matching.shadowed)
            digests, counts = np.unique(self.summary["digest"][candidates], return_counts=True)
            identical = candidates & np.isin(self.summary["digest"], digests[counts > 1])
            yield from self._check(_NEW, "warn", "new rows are identical to another", identical)

    def norms(self) -> Norms | None:
        norms = self.summary["norm"]
        plotted = np.isfinite(norms) & (norms > 0)
        if self.statistics is None or self.is_bias or not plotted.any():
            return None
        edges = np.geomspace(norms[plotted].min() / 1.001, float(norms[plotted].max()) * 1.001, _BINS + 1)
        tokens = np.arange(len(norms)) < self.matching.donor.size
        shared, new = (
            np.histogram(norms[plotted & tokens & mask], edges)[0].tolist() for mask in (~self.new, self.new)
        )
        return Norms(tensor=self.tensor, usual=self.statistics.usual, edges=edges.tolist(), shared=shared, new=new)

    @cached_property
    def _in_use(self) -> Mask:
        """The new rows of tokens that text is meant to use."""
        ids = np.flatnonzero(self.new).tolist()
        return self._mask([index for index in ids if not self.matching.donor.is_reserved(index)])

    def _check_norms(self, statistics: RowStatistics) -> Iterator[Check]:
        norms, usual, largest = self.summary["norm"], statistics.usual, float(statistics.norms.max())
        finite = self.new & self.summary["finite"]
        yield from self._check(_NEW, "fail", "new rows are not finite", self.new & ~finite)
        if not usual:
            return
        exploded = finite & (norms >= _EXPLODED * (largest if self.is_bias else usual))
        message = f"new rows have {_EXPLODED} times the usual norm of {usual:.3g}, or more"
        yield from self._check(_NEW, "fail", message, exploded)
        if self.is_bias:  # A bias of zero is ordinary.
            return
        zero = finite & (norms == 0)
        shrunk = self._shrunk(statistics) & ~zero
        outlying = (norms > max(_OUTLYING * usual, largest)) | (norms < _FAINT * usual)
        outlying &= finite & ~zero & ~exploded & ~shrunk
        yield from self._check(_NEW, "fail", "new rows are zero", zero & self._in_use)
        yield from self._check(_NEW, "fail", f"new rows are nearly zero beside the usual norm of {usual:.3g}", shrunk)
        yield from self._check(_NEW, "warn", "rows of reserved or padding tokens are zero", zero & ~self._in_use)
        yield from self._check(_NEW, "warn", f"new rows are far from the usual norm of {usual:.3g}", outlying)

    def _shrunk(self, statistics: RowStatistics) -> Mask:
        """Every estimate tends to the base's mean row, so a short row is a fault only if it is shorter than that.

        One row alone must be as short as an untrained one. Where most are short, a common factor has shrunk them.
        """
        norms, below_mean = self.summary["norm"], float(statistics.mean.norm()) / 2
        short: Mask = self._in_use & (norms < min(_SHRUNK * statistics.usual, below_mean))
        return short if 2 * short.sum() > self._in_use.sum() else short & (norms < VANISHED * statistics.usual)

    def _check(self, name: str, status: Status, message: str, rows: Mask) -> Iterator[Check]:
        """A check that counts these rows, if there are any."""
        if len(ids := np.flatnonzero(rows)):
            yield Check(
                name=name,
                status=status,
                message=f"{len(ids):,} {message}",
                tensor=self.tensor,
                count=len(ids),
                examples=self.matching.donor.examples(ids),
            )

    def _passed(self, name: str, message: str) -> Check:
        return Check(name=name, status="pass", message=message, tensor=self.tensor)

    def _contested(self) -> list[int]:
        matching = self.matching

        def roles(of: Mapping[str, int], index: int) -> set[str]:
            return {role for role, role_id in of.items() if role_id == index}

        with_roles = {*matching.donor.roles.values(), *map(matching.counterpart, matching.base.roles.values())}
        unlike = [
            index
            for index in with_roles
            if index is not None
            and roles(matching.donor.roles, index) != roles(matching.base.roles, matching.sources[index])
        ]
        return [*unlike, *matching.by_role]

    def _mask(self, ids: list[int] | Ids) -> Mask:
        return np.isin(np.arange(len(self.summary)), ids)


def _summarise(reader: Reader, base: Value, output: Value, blocks: tuple[range, ...], packed: bytes) -> bytes:
    sources = np.frombuffer(packed, np.int64)
    summary = np.zeros(len(sources), _ROW)
    for block in blocks:
        inside = slice(block.start - blocks[0].start, block.stop - blocks[0].start)
        rows, part, wanted = read_rows(reader, output, block), summary[inside], sources[inside]
        if len(shared := np.flatnonzero(wanted != NEW)):
            part["same"][shared] = agree(read_rows(reader, base, wanted[shared]), rows[shared]).numpy()
        part["norm"] = rows.to(torch.float32).norm(dim=1).numpy()
        for place in np.flatnonzero(~part["same"]):
            part["digest"][place] = int.from_bytes(blake3(as_bytes(rows[place]).data).digest(8))
        part["finite"] = np.isfinite(part["norm"])
        if len(doubted := np.flatnonzero(~part["finite"])):  # A norm can overflow though no element does.
            part["finite"][doubted] = rows[doubted].isfinite().all(1).numpy()
    return summary.tobytes()


@dataclass(frozen=True)
class _Unchecked(Value):
    stored: Stored

    def read(self, reader: Reader, span: range) -> Tensor:
        return as_tensor(self.stored.read_bytes(span), self)


def unchecked(value: Value) -> Value:
    """The value with its NaNs, which are findings here and no reason to stop."""
    return _Unchecked(value.spec, value) if isinstance(value, Stored) else value


def agree(base: Tensor, output: Tensor) -> Tensor:
    """For each row, whether it is the base's: exactly, or to the last place where the dtype has changed."""
    if base.dtype == output.dtype:
        return base.view(torch.uint8).eq(output.view(torch.uint8)).view(torch.uint8).amin(1).bool()
    if not (base.is_floating_point() and output.is_floating_point()):
        return base.eq(output).all(1)
    limits, old, new = torch.finfo(output.dtype), base.double(), output.double()
    return ((new - old).abs() <= limits.eps * old.abs().clamp(min=limits.tiny)).logical_or(new == old).all(1)


def same_tensor(reader: Reader, base: Value, output: Value) -> bool:
    for block in base.spec.blocks():
        old = base.read(reader, block)
        try:
            new = unchecked(output).read(reader, block)
        except RegraftError:  # A NaN, in a tensor that is put together from several.
            return False
        if not agree(old.cpu()[None], new.cpu()[None]):
            return False
    return True
