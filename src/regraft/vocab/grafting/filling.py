"""Deciding where each row of the output's tables comes from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.models.roles import token_tables
from regraft.tensors.derived import cast
from regraft.tensors.rows import gather_rows
from regraft.tensors.spec import DTypeRule
from regraft.tensors.value import Value
from regraft.vocab.grafting.estimation import Course, Made, averaged_rows, learnt_rows
from regraft.vocab.grafting.pieces import Speller
from regraft.vocab.grafting.settings import DEFAULT_K, Settings
from regraft.vocab.matching import NEW, Ids, Matching
from regraft.vocab.survey import survey, surveys_of
from regraft.vocab.tables import Inline, Table, TokenModel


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
        settings: Settings,
        rows: int,
        later_need: int,
    ) -> None:
        """`later_need` is the memory that measuring the output would take."""
        self.runner, self.base, self.matching, self.speller, self.rows = runner, base, matching, speller, rows
        self.notes: list[str] = []
        self.residual: float | None = None
        self.teachers = donor_tables(donor) if settings.may_learn else {}
        self._require_room("ridge" if settings.method == "auto" else settings.method, settings.k, later_need)
        self.surveys = surveys_of(runner, base, matching.base)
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

    def assembled(self, name: str, table: Table, rule: DTypeRule, made: Sequence[Made] = ()) -> Value:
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

    def _copied(self, table: Table) -> Ids:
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

    def _pieces(self, table: Table) -> dict[int, list[int]]:
        wanted = {token.id: token.pieces for token in self.matching.mapped if len(token.pieces) > 1}
        wanted |= self._spelt if self.method == "subword" else {}
        usable = set(np.flatnonzero(~self.surveys[table.value].vanished).tolist())
        return {index: own for index, pieces in wanted.items() if (own := [one for one in pieces if one in usable])}

    @property
    def _floats(self) -> list[Table]:
        return [table for table in self.base.distinct.values() if table.value.spec.is_float]

    def _courses(self, method: str, k: int | None, anchors: Ids) -> Iterator[tuple[Course, list[Table]]]:
        """The head learns from the donor's head, and the rest from its embedding."""
        teachers = list(self.teachers.values())
        classes: dict[Value, list[Table]] = {}
        for table in self._floats if method in DEFAULT_K and teachers else []:
            classes.setdefault(teachers[-1 if table.predicts else 0], []).append(table)
        ids = anchors.tobytes(), self.matching.by_bytes[anchors].tobytes()
        for teacher, pupils in classes.items():
            yield Course(method, k or DEFAULT_K[method], teacher, tuple(own.matrix for own in pupils), *ids), pupils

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
