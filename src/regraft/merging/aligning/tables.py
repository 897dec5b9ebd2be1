"""One token-indexed tensor of every model, rearranged for the output's ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from regraft.errors import RegraftError
from regraft.merging.aligning.vocabularies import Ids
from regraft.merging.arithmetic import mean_of
from regraft.merging.recipes.recipe import TokenRule
from regraft.merging.values import MeanRow
from regraft.models.roles import TokenTable
from regraft.tensors.rows import ZERO, gather_rows
from regraft.tensors.value import Value

Places = NDArray[np.int64]
_ABSENT = -1


@dataclass(frozen=True)
class Lookup:
    rows: Places
    """For each id of the output, a model's own id for that token."""
    is_padding: NDArray[np.bool_]
    """Which ids of the output belong to no token."""

    @classmethod
    def of(cls, output: Ids, own: Ids, size: int) -> Lookup:
        rows, is_padding = np.arange(size), np.ones(size, np.bool_)
        rows[[number for number in own.values() if number < size]] = _ABSENT  # Padding pairs only with padding.
        for token, number in output.items():
            if number < size:
                rows[number], is_padding[number] = own.get(token, _ABSENT), False
        return cls(rows, is_padding)


@dataclass(frozen=True)
class Rearrangement:
    table: TokenTable
    length: int
    holders: Mapping[str, Value]
    lookups: Mapping[str, Lookup]
    merged: Sequence[str]
    base: str | None
    rules: Mapping[int, TokenRule]
    pads_with_mean: bool
    unowned: set[int] = field(default_factory=set)
    """The ids whose rows were left at zero."""

    def table_of(self, name: str) -> Value:
        """A row that the model lacks is the rule's, else the base's, else the mean of the other models', else zero."""
        own = self._rows_first(name)
        sources, rows = [own], self._places(name)
        owners = np.where(rows == _ABSENT, ZERO, 0)
        is_open = rows == _ABSENT

        def take(ids: Places, source: Value | None, at: Places | int) -> None:
            if len(ids):
                owners[ids], rows[ids], is_open[ids] = ZERO if source is None else len(sources), at, False
                sources.extend([] if source is None else [source])

        for number, rule in self.rules.items():
            if number < self.length and (rule.force or is_open[number]) and (rule.zero or rule.model):
                take(np.array([number]), None if rule.zero else self._ruled(rule, own), 0)
        fitting = [other for other in self.holders if self._rows_first(other).spec.shape[1:] == own.spec.shape[1:]]
        for group in ([self.base], self.merged, fitting):
            places = {other: self._places(other) for other in fitting if other in group}
            if not places or not is_open.any():
                continue
            has = np.stack([own_places != _ABSENT for own_places in places.values()], axis=1) & is_open[:, None]
            for pattern in np.unique(has[has.any(1)], axis=0):
                ids = np.flatnonzero((has == pattern).all(1))
                names = [other for other, is_owner in zip(places, pattern, strict=True) if is_owner]
                parts = [gather_rows([self._rows_first(other)], places[other][ids]) for other in names]
                take(ids, mean_of(self.table.name, parts, own.spec.dtype), np.arange(len(ids)))
        if self.pads_with_mean:
            is_padding = self.lookups[name].is_padding[: self.length]
            tokens = gather_rows(sources, rows[~is_padding], owners[~is_padding])
            take(np.flatnonzero(is_open & is_padding), MeanRow(own.spec.as_shape(1, *own.spec.shape[1:]), tokens), 0)
        self.unowned.update(np.flatnonzero(is_open).tolist())
        moved = gather_rows(sources, rows, owners)
        return self.holders[name] if moved is own else _with_axis(moved, 0, self.table.axis)

    def _rows_first(self, name: str) -> Value:
        return _with_axis(self.holders[name], self.table.axis, 0)

    def _places(self, name: str) -> Places:
        rows = self.lookups[name].rows[: self.length]
        return np.where(rows < self.holders[name].spec.shape[self.table.axis], rows, _ABSENT)

    def _ruled(self, rule: TokenRule, like: Value) -> Value:
        source = self._rows_first(rule.model) if rule.model and rule.model in self.holders else None
        if source is None or source.spec.shape[1:] != like.spec.shape[1:]:
            raise RegraftError(f"A token's row is to come from {rule.model}, which has no {self.table.name} to fit.")
        if not 0 <= int(rule.token or 0) < source.spec.shape[0]:
            raise RegraftError(f"{rule.model} has {source.spec.shape[0]:,} token rows, and none for id {rule.token}.")
        return mean_of(self.table.name, [gather_rows([source], [rule.token or 0])], like.spec.dtype)


def _with_axis(value: Value, old: int, new: int) -> Value:
    if old == new:
        return value
    from regraft.tensors.derived import axis_moved  # It imports torch, which most merges do without.

    return axis_moved(value, old, new)
