"""All the checks on a transplant, in order. `audit` runs them on any tool's output, and `transplant` on its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import vocab_size
from regraft.checkpoint.decision import as_encoder
from regraft.data.text import Text
from regraft.engine.memory import return_freed_memory
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import validated
from regraft.formats.receipt import RECEIPT, parse_receipt
from regraft.inputs import Model
from regraft.models.roles import token_tables
from regraft.models.view import ModelView, unchecked_warning, view_of
from regraft.tensors.value import Value
from regraft.vocab import structure_checks
from regraft.vocab.behaviour import Behaviour, behaviour_of
from regraft.vocab.bits_per_byte import BaseLoss, measure_base, measure_output, measuring_need, not_measured
from regraft.vocab.matching import Matching
from regraft.vocab.positions import check_positions
from regraft.vocab.results import AuditResult, Check, MappedToken, Norms, Size, TextScores
from regraft.vocab.row_checks import RowAudit, unchecked
from regraft.vocab.stored_ids import IdRule
from regraft.vocab.structure_checks import TOKENIZER, or_passed
from regraft.vocab.tables import RowStatistics, TokenMatrix, TokenModel, statistics_of, tensors_of
from regraft.workspace import Workspace

_BYTES_PER_TOKEN = 500
"""What stays in memory of a vocabulary."""


@dataclass(frozen=True, eq=False)
class AuditFindings:
    output: Checkpoint
    rows: Mapping[str, RowAudit]
    checks: list[Check]
    scores: TextScores | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def norms(self) -> list[Norms]:
        return [norms for rows in self.rows.values() if (norms := rows.norms())]

    @property
    def ok(self) -> bool:
        return all(check.status != "fail" for check in self.checks)


def audit_transplant(
    work: Workspace, models: tuple[Model, Model, Model], text: Text | None, max_tokens: int, *, weights_only: bool
) -> AuditResult:
    """The models are the base, the donor and the output."""
    base, donor, output = (as_encoder(work.load(model)) for model in models)
    # One tokenizer is in memory at a time.
    old, new = (work.vocabulary(model) for model in (base, donor))
    old.release_tokenizer()
    wanted = Behaviour.of(new, new)
    new.release_tokenizer()
    actual = behaviour_of(work.vocabulary(output), new)
    return_freed_memory()
    at_most = 0 if weights_only else measuring_need(work, base, vocab_size(output.config) or 0, text, max_tokens)
    work.require_memory("The audit", 0, at_most=at_most, kept=_BYTES_PER_TOKEN * (old.size + new.size))

    model = TokenModel.of(work.runner, work.classes, base)
    work.warnings += unchecked_warning(model.view)
    matching = Matching.of(old, new, model.embedding.rows)
    try:
        matching = matching.with_mapped(_mapped_in_receipt(output, matching))
    except RegraftError as error:
        work.warnings.append(f"Went on without the receipt: {error}")
    statistics, ids = statistics_of(work.runner, model, old), IdRule(matching, base, donor)
    findings = check_weights(work, model, statistics, ids, output, wanted, actual)
    if not weights_only and findings.ok:
        findings = check_text(work, model, matching, findings, measure_base(work, base, text, max_tokens))
    elif not weights_only:
        work.notes.append("The output was not run, since it has failed already.")
    tokens = sum(token is not None for token in actual.tokens) if actual else 0
    result = AuditResult(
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
        notes=findings.notes,
    )
    return work.finish(result)


def check_weights(
    work: Workspace,
    base: TokenModel,
    statistics: Mapping[Value, RowStatistics],
    ids: IdRule,
    output: Checkpoint,
    wanted: Behaviour,
    actual: Behaviour | None,
) -> AuditFindings:
    """Every check that runs no model. `wanted` is the donor's tokenizer, and `actual` the output's."""
    runner, matching = work.runner, ids.matching
    # An output with no config is taken to be of the base's class, so that its tensors can still be checked.
    view = view_of(runner, output, work.classes.own(output if output.config else base.checkpoint))
    rows = _audit_rows(runner, base, statistics, matching, view)
    tokens = max(matching.donor.size, len(actual.tokens) if actual else 0)
    same = f"the donor's tokens and ids: {len(matching.shared):,} shared with the base, {len(matching.new):,} new"
    tied = "the head is tied, as the config says" if view.ties else "nothing is tied, as the config says"
    checks = [
        *or_passed("vocabulary", same, structure_checks.vocabulary(matching, wanted, actual)),
        *or_passed("shapes", "the tables and the config cover them", structure_checks.shapes(base, view, tokens)),
        *(check for table in rows.values() for check in table.checks()),
        *or_passed("body", "it is the base's", structure_checks.body(work, base, view)),
        *or_passed("ties", tied, structure_checks.ties(base.view, view)),
        *or_passed("stored ids", "each points at its token", structure_checks.ids(ids, base, output)),
        *check_positions(runner, base.view, view),
        *or_passed(TOKENIZER, "it encodes like the donor's", structure_checks.tokenizer(wanted, actual)),
    ]
    return AuditFindings(output, rows, checks)


def check_text(
    work: Workspace, base: TokenModel, matching: Matching, findings: AuditFindings, before: BaseLoss | str
) -> AuditFindings:
    """The findings with the checks on text added. `before` is the base's loss, or why it has none."""
    if isinstance(before, str):
        return replace(findings, checks=[*findings.checks, not_measured(before)])
    means = {
        name: (base.tables[name].axis, np.flatnonzero(rows.new), rows.statistics.mean)
        for name, rows in findings.rows.items()
        if rows.statistics
    }
    donor, output = matching.donor, findings.output
    new = np.flatnonzero(np.any([rows.new[: donor.size] for rows in findings.rows.values()], axis=0))
    padding = np.arange(donor.size, vocab_size(output.config) or 0)
    scores, checks, notes = measure_output(work, output, donor, np.concatenate([new, padding]), means, before)
    return replace(findings, checks=[*findings.checks, *checks], scores=scores, notes=notes)


def sizes_of(matching: Matching, base: Checkpoint, donor: Checkpoint, output: Checkpoint, tokens: int) -> list[Size]:
    """`tokens` is the number that the output's tokenizer has."""

    def size(role: Literal["base", "donor", "output"], model: Checkpoint, count: int) -> Size:
        shapes = {table.name: model.tensors[table.name].spec.shape for table in token_tables(model)}
        return Size(role=role, source=model.label, tokens=count, vocab_size=vocab_size(model.config), shapes=shapes)

    return [
        size("base", base, len(matching.base.used_ids)),
        size("donor", donor, len(matching.donor.used_ids)),
        size("output", output, tokens),
    ]


def _audit_rows(
    runner: Runner, base: TokenModel, statistics: Mapping[Value, RowStatistics], matching: Matching, output: ModelView
) -> dict[str, RowAudit]:
    """Read each of the output's tables that has the base's width. One that is tied on both sides is read once."""
    tensors, audits, seen = tensors_of(output), {}, set()
    for name, old in base.tables.items():
        if name not in tensors or (old.value, tensors[name]) in seen:
            continue
        seen.add((old.value, tensors[name]))
        new = TokenMatrix(unchecked(tensors[name]), old.axis)
        if len(new.value.spec.shape) > old.axis and new.rows and new.value.spec.shape == old.shape_for(new.rows):
            audits[name] = RowAudit.of(runner, name, old.matrix, new.matrix, matching, statistics.get(old.value))
    return audits


def _mapped_in_receipt(output: Checkpoint, matching: Matching) -> list[MappedToken]:
    """The tokens that the output's receipt says were built from text."""
    path, label = output.sources[0].location.folder / RECEIPT, f"{RECEIPT} in {output.label}"
    if not path.is_file():
        return []
    listed = parse_receipt(path, label).result.get("mapped")
    tokens = [validated(MappedToken, entry, label) for entry in listed] if isinstance(listed, list) else []
    return [
        token
        for token in tokens
        if matching.donor.name(token.id) == repr(token.token)
        and all(0 <= piece < matching.base.size for piece in token.pieces)
    ]
