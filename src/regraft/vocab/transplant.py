"""`transplant`: decide every row and id of the output, write it, and audit it before it is published."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from regraft import wording
from regraft.checkpoint import decision
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import vocab_size, with_dtype
from regraft.data.text import Text
from regraft.data.token_lists import Listed
from regraft.engine.rounding import for_saving
from regraft.engine.writer import Plan
from regraft.errors import RegraftError, refuse_if
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.models.identity import identify
from regraft.models.view import unchecked_warning
from regraft.models.vocabulary import Vocabulary
from regraft.tensors.derived import cast
from regraft.tensors.spec import DTypeRule, main_dtype
from regraft.tensors.value import Value
from regraft.vocab.arguments import TransplantOptions, donor_tables
from regraft.vocab.audit import AuditFindings, check_text, check_weights, sizes_of
from regraft.vocab.behaviour import Behaviour
from regraft.vocab.bits_per_byte import BITS, measure_base, measuring_need
from regraft.vocab.matching import Matching, Speller, mapped_tokens
from regraft.vocab.new_rows import ComputedRows, RowPlan, assembled, compute_rows, plan_rows
from regraft.vocab.positions import POSITIONS, position_offsets, shift_positions
from regraft.vocab.results import TransplantResult
from regraft.vocab.stored_ids import IdRule, stop_ids
from regraft.vocab.structure_checks import TOKENIZER
from regraft.vocab.tables import TokenModel, resized, with_components_resized
from regraft.vocab.tokenizer_files import StoredTokenizer, store_tokenizer, with_added
from regraft.workspace import Workspace

_BYTES_PER_TOKEN = 1300
"""What a vocabulary takes with its tokenizer."""
_FORCIBLE = {
    BITS: "Try another --method, or pass --force to write it anyway.",
    TOKENIZER: "Mend the donor's tokenizer, or pass --force to write it anyway.",
    POSITIONS: "Use a donor whose pad token has the base's id, or pass --force and train the model again.",
}


@dataclass(frozen=True, eq=False)
class TransplantPlan:
    """All that is decided before any new row is computed."""

    original: Checkpoint
    """The base as it is stored. `rows.base` differs from it only for a decision model, of which it is the encoder."""
    rows: RowPlan
    ids: IdRule
    positions: Mapping[str, Value]
    """The tables of positions that move with the pad id, by their names in memory."""
    dtypes: DTypeRule
    wanted: Behaviour
    tokenizer: StoredTokenizer

    def output(self, label: str, computed: Mapping[Value, Sequence[ComputedRows]]) -> Checkpoint:
        """Any new row that is not among the `computed` is the mean row."""
        base = self.rows.base
        tables = {
            table.value: assembled(self.rows, name, self.dtypes, computed.get(table.value, ()))
            for name, table in base.distinct.items()
        }
        tensors = {}
        for key, value in base.checkpoint.tensors.items():
            if (name := base.name_in_memory(key)) in base.tables:
                tensors[key] = tables[base.tables[name].value]
            else:
                tensors[key] = cast(self.positions.get(name, value), self.dtypes.of(value.spec), key)
        return decision.from_encoder(
            Checkpoint(label, tensors, self.tokenizer.files, self.original.sources), self.original
        )

    @property
    def account(self) -> list[Entry]:
        base, entries = self.rows.base, []
        for tensor, key in zip(self.original.tensors, base.checkpoint.tensors, strict=True):
            if (name := base.name_in_memory(key)) in base.tables:
                entries.append(Entry(tensor=tensor, action="rebuilt", reason="it is indexed by token"))
            elif name in self.positions:
                entries.append(Entry(tensor=tensor, action="rebuilt", reason="its rows are counted from the pad id"))
            else:
                entries.append(Entry(tensor=tensor, action="copied"))
        return entries


def transplant_tokenizer(
    work: Workspace,
    base: Model,
    donor: Model | Listed[list[str]],
    mapping: Listed[dict[str, str]] | None,
    text: Text | None,
    options: TransplantOptions,
) -> TransplantResult:
    original = work.load(base)
    if original.unrounded:
        original = for_saving(work.runner, original, options.dtype)
        work.notes += original.notes
    plan = plan_transplant(work, original, donor, mapping, text, options)
    rows, label = plan.rows, work.target.label
    shard_size = decision.shard_size_for(plan.original, options.shard_size)
    outline = plan.output(label, {})
    files = Plan.for_model(outline.tensors, outline.files, shard_size)
    result = _preview(plan, outline, files.nbytes, None if isinstance(donor, Listed) else donor.label)
    if work.dry_run:
        return work.publish(files, plan.account, result, {})

    folder = work.scratch
    # The base is measured first, so that a text that is too short costs no time.
    before = measure_base(work, rows.base.checkpoint, text, options.max_tokens) if options.text else None
    computed, residual = compute_rows(work.runner, folder, rows)
    output = plan.output(label, computed)
    written = work.write(Plan.for_model(output.tensors, output.files, shard_size))
    saved = replace(output, tensors={name: written.tensors[name] for name in output.tensors}, sources=())
    findings = check_weights(
        work,
        rows.base,
        rows.base_statistics,
        plan.ids,
        decision.as_encoder(saved),
        plan.wanted,
        plan.tokenizer.behaviour,
    )
    _refuse_faults(findings, label, options.force)
    if before is not None:
        findings = check_text(work, rows.base, rows.matching, findings, before)
        _refuse_faults(findings, label, options.force)
    _report(work, findings, rows.method)
    measured = {"checks": findings.checks, "norms": findings.norms, "scores": findings.scores, "residual": residual}
    fingerprint = identify(work.runner, work.classes, saved)
    result = result.model_copy(update={**measured, "dry_run": False, "fingerprint": fingerprint})
    used = asdict(options) | {"method": rows.method, "k": rows.k, "vocab_size": rows.rows, "seed": work.seed}
    used |= {"trust_remote_code": work.classes.trust_remote_code, "device": work.runner.device}
    return work.publish(written, plan.account, result, used)


def plan_transplant(
    work: Workspace,
    original: Checkpoint,
    new_tokens: Model | Listed[list[str]],
    mapping: Listed[dict[str, str]] | None,
    text: Text | None,
    options: TransplantOptions,
) -> TransplantPlan:
    base = TokenModel.of(work.runner, work.classes, decision.as_encoder(original))
    if broken := base.view.misshapen:
        raise RegraftError(f"The config of {original.label} disagrees with the shape of {wording.listing(broken, 3)}.")
    work.warnings += unchecked_warning(base.view)
    old = work.vocabulary(base.checkpoint)
    if isinstance(new_tokens, Listed):
        new = with_added(work, old, new_tokens)
    else:
        new = work.vocabulary(work.load(new_tokens))
    matching, speller = Matching.of(old, new, base.embedding.rows), Speller(old, base.embedding.rows)
    if mapping:
        matching = matching.with_mapped(mapped_tokens(mapping, new, speller))
    size, ids = _number_of_rows(new, options.vocab_size), IdRule(matching, base.checkpoint, new.model)
    if not options.force:
        refuse_if(_missing_tokens(base, ids), f"{original.label} would not run")

    model = with_components_resized(ids.applied(generates=base.generates), base, size)
    config = resized(model.config, size)
    model = model.with_config(with_dtype(config, options.dtype) if options.dtype else config)
    model, positions = shift_positions(work.classes, base.view, model)
    if positions:
        work.notes.append(f"Moved the rows of {wording.listing(positions)}, since they are counted from the pad id.")
    wanted = Behaviour.of(new, new)
    tokenizer = store_tokenizer(work, model, old, new, wanted)
    work.warnings += _warnings(base, ids)

    to_measure = measuring_need(work, base.checkpoint, size, text, options.max_tokens) if options.text else 0
    kept = _BYTES_PER_TOKEN * (old.size + new.size)
    rows = plan_rows(work, base, matching, speller, options, size, later_need=to_measure, kept=kept)
    dtypes = DTypeRule(main_dtype(value.spec for value in original.tensors.values()), options.dtype)
    return TransplantPlan(original, rows, ids, positions, dtypes, wanted, tokenizer)


def _number_of_rows(donor: Vocabulary, asked: int | None) -> int:
    if asked is not None and asked < donor.size:
        raise RegraftError(f"--vocab-size {asked} is too small: the tokenizer needs {donor.size} rows.")
    stored = (value.spec.shape[0] for value in donor_tables(donor.model).values())
    return asked or max(donor.size, vocab_size(donor.model.config) or next(stored, 0))


def _missing_tokens(base: TokenModel, ids: IdRule) -> Iterator[str]:
    """The tokens without which the base cannot run, and which the donor lacks."""
    old, new, donor = ids.matching.base, ids.matching.donor, ids.donor.label
    needs_pad = bool(position_offsets(base.view.architecture) or base.checkpoint.config.get("is_encoder_decoder"))
    for role, name in {stored.role: old.name(stored.id) for stored in ids.missed(needs_pad=needs_pad)}.items():
        yield f"Its {role} token is {name}, which {donor} lacks. Give a spare token that text with --map."
    stops = old.examples(index for index in stop_ids(base.checkpoint) if index < old.size)
    if base.generates and stops and not stop_ids(ids.applied(generates=True)):
        yield (
            f"It would never stop: it ends with {stops[0]}, and {donor} names no token for that. Give a spare token "
            "that text with --map, or give a donor's whole folder."
        )
    for role in decision.TOKEN_ROLES if decision.is_decision_model(base.checkpoint) else ():
        if role not in new.roles:
            yield f"A decision model needs a {role} token, and {donor} has none. Name one in its tokenizer's config."


def _warnings(base: TokenModel, ids: IdRule) -> Iterator[str]:
    matching, old, new = ids.matching, ids.matching.base, ids.matching.donor
    lost: dict[str, dict[str, None]] = {}
    for stored in ids.lost():
        lost.setdefault(stored.role, {})[old.name(stored.id)] = None
    lost.pop("pad", None)  # Any token can pad.
    for role, names in lost.items():
        yield f"The base's {role}, {wording.listing(names)}, is gone. --map can give its row to another token."
    framing = {matching.sources[index] for index in new.frame if index < new.size}
    if dropped := old.examples(index for index in old.frame if index not in framing):
        yield f"The base expects {', '.join(dropped)} with each text, and the donor's tokenizer adds no such row."
    if decision.is_decision_model(base.checkpoint):
        yield "The temperatures were fitted under the old tokenizer. Fit them again with `regraft calibrate`."


def _preview(plan: TransplantPlan, output: Checkpoint, nbytes: int, donor: str | None) -> TransplantResult:
    rows, matching = plan.rows, plan.rows.matching
    tokens = len(matching.donor.used_ids)
    return TransplantResult(
        base=plan.original.label,
        donor=donor,
        output=output.label,
        dry_run=True,
        method=rows.method,
        k=rows.k,
        sizes=sizes_of(matching, rows.base.checkpoint, plan.ids.donor, decision.as_encoder(output), tokens),
        shared=len(matching.shared),
        new=len(matching.new),
        padding=rows.rows - tokens,
        by_role=matching.role_names,
        anchors=len(rows.anchors),
        untrained=[str(matching.donor.tokens[index]) for index in rows.untrained],
        mapped=list(matching.mapped),
        ids=plan.ids.changes(),
        tables=[entry.tensor for entry in plan.account if entry.action == "rebuilt"],
        size=nbytes,
        spared=[name for name, value in plan.original.tensors.items() if plan.dtypes.spares(value.spec)],
    )


def _refuse_faults(findings: AuditFindings, label: str, force: bool) -> None:
    faults = [check for check in findings.checks if check.status == "fail"]
    if all(check.name in _FORCIBLE for check in faults):
        problems = [] if force else [f"{check.sentence}. {_FORCIBLE[check.name]}" for check in faults]
    else:
        problems = [f"{check.sentence}." for check in faults]
    refuse_if(problems, f"{label} was not written, because it fails its audit")


def _report(work: Workspace, findings: AuditFindings, method: str) -> None:
    """Each check that did not pass is a warning, unless the method was bound to cause it."""
    expected = [check for rows in findings.rows.values() for check in rows.check_identical() if method == "mean"]
    work.notes += findings.notes
    if expected:
        work.notes.append("Mean rows are alike by definition, which the checks count as a warning.")
    work.warnings += [check.sentence for check in findings.checks if check.status != "pass" and check not in expected]
