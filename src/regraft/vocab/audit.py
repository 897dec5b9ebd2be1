"""The planner behind `audit`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import vocab_size
from regraft.data.text import TextFile
from regraft.engine.memory import return_freed_memory
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import parse_versioned, validated
from regraft.formats.receipt import RECEIPT, Receipt
from regraft.inputs import Model
from regraft.models.classes import Classes
from regraft.models.roles import token_tables
from regraft.models.running.footprint import room_for
from regraft.models.tokenizers import load_tokenizer
from regraft.models.view import unchecked_warning, view_of
from regraft.tensors.value import Value
from regraft.vocab import structure_checks
from regraft.vocab.behaviour import Behaviour
from regraft.vocab.bits_per_byte import Before, measure_base, measure_output, not_measured
from regraft.vocab.matching import Matching
from regraft.vocab.results import AuditResult, Check, MappedToken, Norms, Size, TextScores
from regraft.vocab.row_checks import RowAudit, unchecked
from regraft.vocab.stored_ids import IdRule
from regraft.vocab.structure_checks import or_passed
from regraft.vocab.tables import RowStatistics, TokenMatrix, TokenModel, statistics_of, tensors_of
from regraft.vocab.vocabulary import Vocabulary, tokenizer_of

_BYTES_PER_TOKEN = 500
"""What stays in memory of a vocabulary."""


def run_audit(
    runner: Runner,
    models: tuple[Model, Model, Model],
    text: TextFile | None,
    *,
    weights_only: bool,
    max_tokens: int,
    seed: int,
    trust_remote_code: bool,
) -> AuditResult:
    classes = Classes(trust_remote_code)
    base, donor, output = (model.checkpoint(runner, classes) for model in models)
    # One tokenizer is alive at a time.
    old = Vocabulary.of(tokenizer_of(base, trust_remote_code=trust_remote_code))
    new, wanted = _donors(donor, trust_remote_code)
    actual = _behaviour(output, new, trust_remote_code)
    return_freed_memory()
    runner.budget.keep(_BYTES_PER_TOKEN * (len(old) + len(new)))
    runner.require_room("The audit", 0, 0 if weights_only else max(room_for(base), room_for(output)))

    model = TokenModel.of(runner, classes, base)
    warnings = [*base.warnings, *output.warnings, *unchecked_warning(model.view)]
    matching = Matching.of(old, new, model.embedding.rows)
    try:
        matching = matching.with_mapped(_mapped(output, matching))
    except RegraftError as error:
        warnings.append(f"Went on without the receipt: {error}")
    surveys = statistics_of(runner, model, old)
    examination = Examination(runner, classes, model, surveys, IdRule(matching, base, donor), output)
    findings = examination.of_weights(wanted, actual)
    if not weights_only and findings.ok:
        findings = examination.of_text(findings, measure_base(runner, classes, base, text, max_tokens, seed), seed)
    elif not weights_only:
        findings = replace(findings, notes=["The output was not run, since it has failed already."])
    tokens = sum(token is not None for token in actual.tokens) if actual else 0
    return AuditResult(
        base=base.label,
        donor=donor.label,
        output=output.label,
        ok=findings.ok,
        sizes=sizes_of(matching, base, donor, output, tokens),
        shared=len(matching.shared),
        new=len(matching.new),
        by_role=matching.role_names,
        checks=findings.checks,
        norms=findings.norms,
        scores=findings.scores,
        notes=[*base.notes, *output.notes, *findings.notes],
        warnings=warnings,
    )


def _donors(donor: Checkpoint, trust_remote_code: bool) -> tuple[Vocabulary, Behaviour]:
    tokenizer = tokenizer_of(donor, trust_remote_code=trust_remote_code)
    vocabulary = Vocabulary.of(tokenizer)
    return vocabulary, replace(Behaviour.of(tokenizer, vocabulary), tokens=vocabulary.tokens)


def _behaviour(output: Checkpoint, donor: Vocabulary, trust_remote_code: bool) -> Behaviour | None:
    tokenizer = load_tokenizer(output.files, trust_remote_code=trust_remote_code)
    return None if tokenizer is None else Behaviour.of(tokenizer, donor)


def _mapped(output: Checkpoint, matching: Matching) -> list[MappedToken]:
    """The tokens that the output's receipt says were built from text."""
    path, label = output.sources[0].location.folder / RECEIPT, f"{RECEIPT} in {output.label}"
    if not path.is_file():
        return []
    listed = parse_versioned(Receipt, path, label).result.get("mapped")
    tokens = [validated(MappedToken, entry, label) for entry in listed] if isinstance(listed, list) else []
    return [
        token
        for token in tokens
        if matching.donor.name(token.id) == repr(token.token)
        and all(0 <= piece < len(matching.base) for piece in token.pieces)
    ]


@dataclass(frozen=True)
class AuditFindings:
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
        surveys: Mapping[Value, RowStatistics],
        ids: IdRule,
        output: Checkpoint,
    ) -> None:
        self.runner, self.classes, self.base, self.surveys, self.ids = runner, classes, base, surveys, ids
        self.matching = ids.matching
        # An output with no config is taken to be of the base's class, so that its tensors can still be checked.
        self.output = view_of(runner, output, classes.own(output if output.config else base.checkpoint))
        self.rows = self._rows()

    def of_weights(self, donor: Behaviour, output: Behaviour | None) -> AuditFindings:
        base, matching = self.base, self.matching
        tokens = max(len(matching.donor), len(output.tokens) if output else 0)
        same = f"the donor's tokens and ids: {len(matching.shared):,} shared with the base, {len(matching.new):,} new"
        tied = "the head is tied, as the config says" if self.output.ties else "nothing is tied, as the config says"
        ids = structure_checks.ids(self.ids, base, self.output.checkpoint)
        checks = [
            *or_passed("vocabulary", same, structure_checks.vocabulary(matching, donor, output)),
            *or_passed(
                "shapes", "the tables and the config cover them", structure_checks.shapes(base, self.output, tokens)
            ),
            *(check for rows in self.rows.values() for check in rows.checks()),
            *or_passed("body", "it is the base's", structure_checks.body(self.runner, self.classes, base, self.output)),
            *or_passed("ties", tied, structure_checks.ties(base.view, self.output)),
            *or_passed("stored ids", "each points at its token", ids),
            *or_passed("tokenizer", "it encodes like the donor's", structure_checks.tokenizer(donor, output)),
        ]
        return AuditFindings(checks, [norms for rows in self.rows.values() if (norms := rows.norms())])

    def of_text(self, findings: AuditFindings, before: Before | str, seed: int) -> AuditFindings:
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
        return AuditFindings([*findings.checks, *checks], findings.norms, scores, notes)

    def _rows(self) -> dict[str, RowAudit]:
        """Of each table that has the base's width. One that is tied on both sides is read once."""
        tensors, found, seen = tensors_of(self.output), {}, set()
        for name, old in self.base.tables.items():
            if name not in tensors or (old.value, tensors[name]) in seen:
                continue
            seen.add((old.value, tensors[name]))
            new = TokenMatrix(unchecked(tensors[name]), old.axis)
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
