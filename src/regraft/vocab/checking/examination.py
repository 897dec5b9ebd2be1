"""All the checks on one output, in order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import vocab_size
from regraft.engine.runner import Runner
from regraft.models.classes import Classes
from regraft.models.roles import token_tables
from regraft.models.view import view_of
from regraft.tensors.value import Value
from regraft.vocab.behaviour import Behaviour
from regraft.vocab.checking import structure
from regraft.vocab.checking.rows import RowAudit
from regraft.vocab.checking.structure import or_passed
from regraft.vocab.checking.text import Before, measure_output, not_measured
from regraft.vocab.checking.values import unchecked
from regraft.vocab.ids import IdRule
from regraft.vocab.matching import Matching
from regraft.vocab.results import Check, Norms, Size, TextScores
from regraft.vocab.survey import Survey
from regraft.vocab.tables import Table, TokenModel, tensors_of


@dataclass(frozen=True)
class Findings:
    checks: list[Check]
    norms: list[Norms]
    scores: TextScores | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.status != "fail" for check in self.checks)


class Examination:
    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        base: TokenModel,
        surveys: Mapping[Value, Survey],
        ids: IdRule,
        output: Checkpoint,
    ) -> None:
        self.runner, self.classes, self.base, self.surveys, self.ids = runner, classes, base, surveys, ids
        self.matching = ids.matching
        # An output with no config is taken to be of the base's class, so that its tensors can still be checked.
        self.output = view_of(runner, output, classes.own(output if output.config else base.checkpoint))
        self.rows = self._rows()

    def of_weights(self, donor: Behaviour, output: Behaviour | None) -> Findings:
        base, matching = self.base, self.matching
        tokens = max(len(matching.donor), len(output.tokens) if output else 0)
        same = f"the donor's tokens and ids: {len(matching.shared):,} shared with the base, {len(matching.new):,} new"
        tied = "the head is tied, as the config says" if self.output.ties else "nothing is tied, as the config says"
        ids = structure.ids(self.ids, base, self.output.checkpoint)
        checks = [
            *or_passed("vocabulary", same, structure.vocabulary(matching, donor, output)),
            *or_passed("shapes", "the tables and the config cover them", structure.shapes(base, self.output, tokens)),
            *(check for rows in self.rows.values() for check in rows.checks()),
            *or_passed("body", "it is the base's", structure.body(self.runner, self.classes, base, self.output)),
            *or_passed("ties", tied, structure.ties(base.view, self.output)),
            *or_passed("stored ids", "each points at its token", ids),
            *or_passed("tokenizer", "it encodes like the donor's", structure.tokenizer(donor, output)),
        ]
        return Findings(checks, [norms for rows in self.rows.values() if (norms := rows.norms())])

    def of_text(self, findings: Findings, before: Before | str, seed: int) -> Findings:
        if isinstance(before, str):
            return replace(findings, checks=[*findings.checks, not_measured(before)])
        means = {
            name: (self.base.tables[name].axis, np.flatnonzero(rows.new), rows.survey.mean)
            for name, rows in self.rows.items()
            if rows.survey
        }
        new = np.flatnonzero(np.any([rows.new[: len(self.matching.donor)] for rows in self.rows.values()], axis=0))
        padding = np.arange(len(self.matching.donor), vocab_size(self.output.checkpoint.config) or 0)
        scores, checks, notes = measure_output(
            self.runner,
            self.classes,
            self.output.checkpoint,
            self.matching.donor,
            np.concatenate([new, padding]),
            means,
            before,
            seed,
        )
        return Findings([*findings.checks, *checks], findings.norms, scores, notes)

    def _rows(self) -> dict[str, RowAudit]:
        """Of each table that has the base's width. One that is tied on both sides is read once."""
        tensors, found, seen = tensors_of(self.output), {}, set()
        for name, old in self.base.tables.items():
            if name not in tensors or (old.value, tensors[name]) in seen:
                continue
            seen.add((old.value, tensors[name]))
            new = Table(unchecked(tensors[name]), old.axis)
            if len(new.value.spec.shape) > old.axis and new.rows and new.value.spec.shape == old.shape_for(new.rows):
                known = self.surveys.get(old.value)
                found[name] = RowAudit.of(self.runner, name, old.matrix, new.matrix, self.matching, known)
        return found


def sizes_of(matching: Matching, base: Checkpoint, donor: Checkpoint, output: Checkpoint, tokens: int) -> list[Size]:
    """`tokens` is the number that the output's tokenizer has."""

    def size(role: Literal["base", "donor", "output"], model: Checkpoint, count: int) -> Size:
        shapes = {table.name: model.tensors[table.name].spec.shape for table in token_tables(model)}
        return Size(role=role, source=model.label, tokens=count, vocab_size=vocab_size(model.config), shapes=shapes)

    return [
        size("base", base, len(matching.base.ids)),
        size("donor", donor, len(matching.donor.ids)),
        size("output", output, tokens),
    ]
