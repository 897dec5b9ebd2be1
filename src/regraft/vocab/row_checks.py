"""Every row of one of the output's tables: a shared one against the base's, a new one for what a row may be."""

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
from regraft.vocab.tables import RowStatistics, read_rows, row_batches

Mask = NDArray[np.bool_]
_FACTS = np.dtype([("same", bool), ("finite", bool), ("norm", np.float32), ("digest", np.uint64)])
_EXPLODED, _OUTLYING, _FAINT = 100, 3, 1e-3
_BINS = 40
IDENTICAL = "new rows are identical to another"


@dataclass(frozen=True, eq=False)
class RowAudit:
    tensor: str
    matching: Matching
    survey: RowStatistics | None
    """Of the base's table, unless it holds integers."""
    is_bias: bool
    facts: NDArray[np.void]
    expected: Mask
    """The rows that should be copies."""
    borrowed: Mask
    """Those of special tokens that hold the row of the base's token with the same role."""

    @classmethod
    def of(
        cls, runner: Runner, tensor: str, base: Value, output: Value, matching: Matching, survey: RowStatistics | None
    ) -> "RowAudit":
        sources = np.full(output.spec.shape[0], NEW)
        sources[: len(matching.sources)] = matching.sources[: len(sources)]
        sources[sources >= base.spec.shape[0]] = NEW
        jobs = [
            Job(_facts, (base, output, blocks, sources[blocks[0].start : blocks[-1].stop].tobytes()), nbytes)
            for blocks, nbytes in row_batches(output)
        ]
        facts = np.frombuffer(b"".join(runner.run("Checking rows", jobs)), _FACTS)
        pairs = [
            (own, source)
            for role, own in matching.donor.roles.items()
            if (source := matching.base.playing(role)) is not None and source < base.spec.shape[0] and own < len(facts)
        ]
        by_role = [
            Job(_facts, (base, output, (range(own, own + 1),), np.int64(old).tobytes()), 0) for own, old in pairs
        ]
        borrowed = np.zeros(len(facts), bool)
        for (own, _), found in zip(pairs, runner.run("Checking roles", by_role), strict=True):
            borrowed[own] |= np.frombuffer(found, _FACTS)["same"][0]
        return cls(tensor, matching, survey, base.spec.shape[1] == 1, facts, sources != NEW, borrowed)

    @cached_property
    def copied(self) -> Mask:
        copied: Mask = self.facts["same"] | self.borrowed
        return copied

    @cached_property
    def new(self) -> Mask:
        """Tools differ over special tokens, so one whose roles differ in the two vocabularies may count as new."""
        new: Mask = ~self.copied & (~self.expected | self._mask(self._contested()))
        return new

    def checks(self) -> Iterator[Check]:
        total = int(self.expected.sum())
        wrong = self.expected & ~self.copied & ~self.new
        remade = self.expected & self.new & ~self._mask(list(self.matching.by_role))
        yield from self._judged(
            "shared rows",
            f"all {int(self.copied.sum()):,} equal the base's",
            {
                f"of {total:,} shared rows differ from the base's": ("fail", wrong),
                "special tokens were made anew, though the base has their text": ("warn", remade),
            },
        )
        if self.survey:
            yield from self._judged("new rows", f"all {int(self.new.sum()):,} are sound", self._faults(self.survey))

    def norms(self) -> Norms | None:
        norms = self.facts["norm"]
        plotted = np.isfinite(norms) & (norms > 0)
        if self.survey is None or self.is_bias or not plotted.any():
            return None
        edges = np.geomspace(norms[plotted].min() / 1.001, float(norms[plotted].max()) * 1.001, _BINS + 1)
        tokens = np.arange(len(norms)) < len(self.matching.donor)
        shared, new = (np.histogram(norms[plotted & tokens & own], edges)[0].tolist() for own in (~self.new, self.new))
        return Norms(tensor=self.tensor, usual=self.survey.usual, edges=edges.tolist(), shared=shared, new=new)

    def _faults(self, survey: RowStatistics) -> dict[str, tuple[Status, Mask]]:
        norms, usual = self.facts["norm"], survey.usual
        finite = self.new & self.facts["finite"]
        faults: dict[str, tuple[Status, Mask]] = {"new rows are not finite": ("fail", self.new & ~finite)}
        largest = float(survey.norms.max())
        if not usual:
            return faults
        exploded = finite & (norms >= _EXPLODED * (largest if self.is_bias else usual))
        faults[f"new rows have {_EXPLODED} times the usual norm of {usual:.3g}, or more"] = ("fail", exploded)
        if self.is_bias:  # A bias of zero is ordinary, and so are equal ones.
            return faults
        idle = self._mask(list(filter(self.matching.donor.is_reserved, np.flatnonzero(self.new).tolist())))
        zero = finite & (norms == 0)
        outlying = (norms > max(_OUTLYING * usual, largest)) | (norms < _FAINT * usual)
        candidates = finite & ~zero & ~idle & ~self._mask(self.matching.shadowed)
        digests, counts = np.unique(self.facts["digest"][candidates], return_counts=True)
        return faults | {
            "new rows are zero": ("fail", zero & ~idle),
            "rows of reserved or padding tokens are zero": ("warn", zero & idle),
            f"new rows are far from the usual norm of {usual:.3g}": ("warn", finite & outlying & ~zero & ~exploded),
            IDENTICAL: ("warn", candidates & np.isin(self.facts["digest"], digests[counts > 1])),
        }

    def _judged(self, name: str, sound: str, faults: Mapping[str, tuple[Status, Mask]]) -> list[Check]:
        found = [
            Check(
                name=name,
                status=status,
                message=f"{len(ids):,} {message}",
                tensor=self.tensor,
                count=len(ids),
                examples=self.matching.donor.examples(ids),
            )
            for message, (status, mask) in faults.items()
            if len(ids := np.flatnonzero(mask))
        ]
        return found or [Check(name=name, status="pass", message=sound, tensor=self.tensor)]

    def _contested(self) -> list[int]:
        matching = self.matching

        def roles(of: Mapping[str, int], index: int) -> set[str]:
            return {role for role, own in of.items() if own == index}

        with_roles = {*matching.donor.roles.values(), *map(matching.counterpart, matching.base.roles.values())}
        unlike = [
            index
            for index in with_roles
            if index is not None
            and roles(matching.donor.roles, index) != roles(matching.base.roles, matching.sources[index])
        ]
        return [*unlike, *matching.by_role]

    def _mask(self, ids: list[int] | Ids) -> Mask:
        return np.isin(np.arange(len(self.facts)), ids)


def _facts(reader: Reader, base: Value, output: Value, blocks: tuple[range, ...], packed: bytes) -> bytes:
    sources = np.frombuffer(packed, np.int64)
    facts = np.zeros(len(sources), _FACTS)
    for block in blocks:
        inside = slice(block.start - blocks[0].start, block.stop - blocks[0].start)
        rows, own, wanted = read_rows(reader, output, block), facts[inside], sources[inside]
        if len(shared := np.flatnonzero(wanted != NEW)):
            own["same"][shared] = agree(read_rows(reader, base, wanted[shared]), rows[shared]).numpy()
        own["norm"] = rows.to(torch.float32).norm(dim=1).numpy()
        for place in np.flatnonzero(~own["same"]):
            own["digest"][place] = int.from_bytes(blake3(as_bytes(rows[place]).data).digest(8))
        own["finite"] = np.isfinite(own["norm"])
        if len(doubted := np.flatnonzero(~own["finite"])):  # A norm can overflow though no element does.
            own["finite"][doubted] = rows[doubted].isfinite().all(1).numpy()
    return facts.tobytes()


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
