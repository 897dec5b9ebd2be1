"""The planner behind `transplant`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import vocab_size, with_dtype
from regraft.checkpoint.staging import Stage, Target
from regraft.data.text import TextFile
from regraft.data.token_lists import Listed
from regraft.engine.digests import digest_files, table_of
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, write
from regraft.errors import RegraftError, refuse_if
from regraft.formats.datafiles import DONOR
from regraft.formats.receipt import Entry, Input
from regraft.inputs import Model
from regraft.models.classes import Classes
from regraft.models.identity import identify
from regraft.models.running.footprint import room_for
from regraft.models.view import unchecked_warning
from regraft.options import SELF
from regraft.provenance import describe_files, describe_inputs
from regraft.tensors.derived import Joined, cast
from regraft.tensors.spec import DTypeRule, main_dtype
from regraft.tensors.value import Value
from regraft.vocab.arguments import TransplantOptions
from regraft.vocab.audit import AuditFindings, Examination, sizes_of
from regraft.vocab.behaviour import Behaviour
from regraft.vocab.bits_per_byte import BITS, Before, measure_base
from regraft.vocab.matching import Matching, Speller, mapped_tokens
from regraft.vocab.new_rows import Filling, donor_tables
from regraft.vocab.results import TransplantResult
from regraft.vocab.row_checks import IDENTICAL
from regraft.vocab.stored_ids import IdRule
from regraft.vocab.tables import TokenModel, resized
from regraft.vocab.tokenizer_files import dress, with_added
from regraft.vocab.vocabulary import Vocabulary, tokenizer_of

_BYTES_PER_TOKEN = 1300
"""What a vocabulary takes with its tokenizer."""
_FORCIBLE = {
    BITS: "Try another --method, or pass --force to write it anyway.",
    "tokenizer": "Mend the donor's tokenizer, or pass --force to write it anyway.",
}


class Transplantation:
    def __init__(
        self,
        runner: Runner,
        base: Model,
        donor: Model | Listed[list[str]],
        mapping: Listed[dict[str, str]] | None,
        settings: TransplantOptions,
        *,
        measures: bool,
    ) -> None:
        self.measures = measures
        self.runner, self.settings, self.classes = runner, settings, Classes(settings.trust_remote_code)
        self.added, self.mapping = donor if isinstance(donor, Listed) else None, mapping
        self.notes: list[str] = []
        self.base = TokenModel.of(runner, self.classes, base.checkpoint(runner, self.classes))
        if broken := self.base.view.misshapen:
            raise RegraftError(f"The config of {base.label} disagrees with the shape of {wording.listing(broken, 3)}.")
        old_tokenizer, base_rows = self._tokenizer(self.base.checkpoint), self.base.embedding.rows
        if isinstance(donor, Listed):
            self.donor, tokenizer = self._with_added(donor)
        else:
            self.donor = donor.checkpoint(runner, self.classes)
            tokenizer = self._tokenizer(self.donor)
        old, new = Vocabulary.of(old_tokenizer), Vocabulary.of(tokenizer)
        runner.budget.keep(_BYTES_PER_TOKEN * (len(old) + len(new)))
        speller = Speller(old_tokenizer, old, base_rows)
        self.matching = Matching.of(old, new, base_rows)
        if mapping:
            self.matching = self.matching.with_mapped(mapped_tokens(mapping, new, speller))
        self.rows = self._rows()

        self.ids = IdRule(self.matching, self.base.checkpoint, self.donor)
        self._require_essential_ids()
        self.rule = DTypeRule(main_dtype(value.spec for value in self.base.checkpoint.tensors.values()), settings.dtype)
        model = self.ids.applied()
        config = resized(model.config, self.rows)
        model = model.with_config(with_dtype(config, settings.dtype) if settings.dtype else config)
        self.wanted = Behaviour.of(tokenizer, new)
        self.dressed = dress(
            model, old, self.donor, tokenizer, new, self.wanted, trust_remote_code=settings.trust_remote_code
        )
        to_measure = max(map(room_for, (self.base.checkpoint, self._outline()))) if measures else 0
        self.filling = Filling(runner, self.base, self.donor, self.matching, speller, settings, self.rows, to_measure)

    def preview(self, target: Target) -> TransplantResult:
        tables = {own.value: self.filling.assembled(name, own, self.rule) for name, own in self.base.distinct.items()}
        output, matching, base = self._output(target, tables), self.matching, self.base.checkpoint
        return TransplantResult(
            base=base.label,
            donor=None if self.added else self.donor.label,
            output=target.label,
            dry_run=True,
            method=self.filling.method,
            k=self.filling.k,
            sizes=sizes_of(matching, base, self.donor, output, len(matching.donor.ids)),
            shared=len(matching.shared),
            new=len(matching.new),
            padding=self.rows - len(matching.donor.ids),
            by_role=matching.role_names,
            anchors=len(self.filling.anchors),
            untrained=[str(matching.donor.tokens[index]) for index in self.filling.untrained],
            mapped=list(matching.mapped),
            ids=self.ids.changes(),
            tables=self._rebuilt(),
            size=Plan.for_model(output.tensors, output.files, self.settings.shard_size).nbytes,
            spared=[name for name, value in base.tensors.items() if self.rule.spares(value.spec)],
            notes=[*base.notes, *self.notes, *self.dressed.notes, *self.filling.notes],
            warnings=[*base.warnings, *unchecked_warning(self.base.view), *self.dressed.warnings, *self._warnings()],
        )

    def run(self, stage: Stage, text: TextFile | None) -> TransplantResult:
        runner, settings, result = self.runner, self.settings, self.preview(stage.target)
        before: Before | str | None = None
        if self.measures:  # First, so that a text that is too short costs no time.
            before = measure_base(runner, self.classes, self.base.checkpoint, text, settings.max_tokens, settings.seed)
        output = self._output(stage.target, self.filling.tables(self.rule, stage.scratch))
        written = write(runner, stage, Plan.for_model(output.tensors, output.files, settings.shard_size))
        saved = replace(output, tensors=written.tensors, sources=())
        examination = Examination(runner, self.classes, self.base, self.filling.surveys, self.ids, saved)
        findings = examination.of_weights(self.wanted, self.dressed.behaviour)
        self._refuse_faults(findings, stage.target)
        if before is not None:
            findings = examination.of_text(findings, before, settings.seed)
            self._refuse_faults(findings, stage.target)
        doubts = [own.sentence for own in findings.checks if own.status != "pass"]
        expected = [own for own in doubts if result.method == "mean" and IDENTICAL in own]
        alike = ["Mean rows are alike by definition, which the checks count as a warning."] * bool(expected)
        result = result.model_copy(
            update={
                "dry_run": False,
                "checks": findings.checks,
                "norms": findings.norms,
                "scores": findings.scores,
                "residual": self.filling.residual,
                "fingerprint": identify(runner, self.classes, saved),
                "notes": [*result.notes, *findings.notes, *alike],
                "warnings": [*result.warnings, *(own for own in doubts if own not in expected)],
            }
        )
        measured_on = (text.label if text else SELF) if self.measures else None
        options = asdict(settings) | {"method": result.method, "k": result.k, "vocab_size": self.rows}
        options |= {"text": measured_on, "device": runner.device}
        written.publish(
            "transplant", options, [*self._inputs(), *describe_files("text", text)], self._account(), result
        )
        return result

    def _tokenizer(self, checkpoint: Checkpoint) -> Any:
        return tokenizer_of(checkpoint, trust_remote_code=self.settings.trust_remote_code)

    def _with_added(self, listed: Listed[list[str]]) -> tuple[Checkpoint, Any]:
        base = self.base.checkpoint
        tokenizer = self._tokenizer(base)
        known = tokenizer.get_vocab()
        if not (tokens := [token for token in listed.content if token not in known]):
            raise RegraftError(f"{base.label} has every token in {listed.label} already.")
        if had := [repr(token) for token in listed.content if token in known]:
            self.notes.append(f"{base.label} has {wording.listing(had)} already.")
        tokenizer.add_tokens(tokens)
        return with_added(base, tokenizer), tokenizer

    def _rows(self) -> int:
        needed, asked = len(self.matching.donor), self.settings.vocab_size
        if asked is not None and asked < needed:
            raise RegraftError(f"--vocab-size {asked} is too small: the tokenizer needs {needed} rows.")
        stored = (value.spec.shape[0] for value in donor_tables(self.donor).values())
        return asked or max(needed, vocab_size(self.donor.config) or next(stored, 0))

    def _require_essential_ids(self) -> None:
        needs_pad = self.base.counts_from_pad or bool(self.base.checkpoint.config.get("is_encoder_decoder"))
        names = {own.role: self.matching.base.name(own.id) for own in self.ids.missed(needs_pad=needs_pad)}
        problems = [
            f"Its {role} token is {name}, which {self.donor.label} lacks. Give a spare token that text with --map."
            for role, name in names.items()
        ]
        refuse_if([] if self.settings.force else problems, f"{self.base.checkpoint.label} would not run")

    def _parameter(self, key: str) -> str:
        return self.base.view.architecture.renamed(key) or key

    def _rebuilt(self) -> list[str]:
        return [key for key in self.base.checkpoint.tensors if self._parameter(key) in self.base.tables]

    def _output(self, target: Target, tables: Mapping[Value, Value]) -> Checkpoint:
        base = self.base.checkpoint
        tensors = {key: cast(value, self.rule.of(value.spec), key) for key, value in base.tensors.items()}
        tensors |= {key: tables[self.base.tables[self._parameter(key)].value] for key in self._rebuilt()}
        return Checkpoint(target.label, tensors, self.dressed.files, base.sources)

    def _outline(self) -> Checkpoint:
        """A checkpoint with the output's shapes."""
        base = self.base.checkpoint
        tables = {key: self.base.tables[self._parameter(key)] for key in self._rebuilt()}
        blank = {key: Joined(own.value.spec.as_shape(*own.shape_for(self.rows)), ()) for key, own in tables.items()}
        return replace(base, tensors={**base.tensors, **blank})

    def _warnings(self) -> Iterator[str]:
        old, new = self.matching.base, self.matching.donor
        lost: dict[str, dict[str, None]] = {}
        for stored in self.ids.lost():
            lost.setdefault(stored.role, {})[old.name(stored.id)] = None
        lost.pop("pad", None)  # Any token can pad.
        for role, names in lost.items():
            yield f"The base's {role}, {wording.listing(names)}, is gone. --map can give its row to another token."
        framing = {self.matching.sources[index] for index in new.frame if index < len(new)}
        if dropped := old.examples(index for index in old.frame if index not in framing):
            yield f"The base expects {', '.join(dropped)} with each text, and the donor's tokenizer adds no such row."

    def _refuse_faults(self, findings: AuditFindings, target: Target) -> None:
        faults = [check for check in findings.checks if check.status == "fail"]
        if all(check.name in _FORCIBLE for check in faults):
            problems = [] if self.settings.force else [f"{check.sentence}. {_FORCIBLE[check.name]}" for check in faults]
        else:
            problems = [f"{check.sentence}." for check in faults]
        refuse_if(problems, f"{target.label} was not written, because it fails its audit")

    def _inputs(self) -> Iterator[Input]:
        runner, base = self.runner, self.base.checkpoint
        yield from describe_inputs(runner, "base", base, identify(runner, self.classes, base))
        read = self.filling.teachers
        for place, source in enumerate(self.donor.sources):
            yield Input(
                role=f"{DONOR} adapter" if place else DONOR,
                source=source.location.label,
                revision=source.location.revision,
                fingerprint=table_of(runner, read).id if read else None,
                files=digest_files(runner, {}, source.files),
            )
        yield from describe_files("tokens", self.added) + describe_files("map", self.mapping)

    def _account(self) -> list[Entry]:
        rebuilt = set(self._rebuilt())
        return [
            Entry(tensor=key, action="rebuilt", reason="it is indexed by token")
            if key in rebuilt
            else Entry(tensor=key, action="copied")
            for key in self.base.checkpoint.tensors
        ]
