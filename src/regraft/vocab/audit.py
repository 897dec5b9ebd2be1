"""The planner behind `audit`."""

from dataclasses import replace

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.text import TextFile
from regraft.engine.memory import return_freed_memory
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import parse_versioned, validated
from regraft.formats.receipt import RECEIPT, Receipt
from regraft.inputs import Model
from regraft.models.classes import Classes
from regraft.models.running.footprint import room_for
from regraft.models.tokenizers import load_tokenizer
from regraft.models.view import unchecked_warning
from regraft.vocab.behaviour import Behaviour
from regraft.vocab.checking.examination import Examination, sizes_of
from regraft.vocab.checking.text import measure_base
from regraft.vocab.ids import IdRule
from regraft.vocab.matching import Matching
from regraft.vocab.results import AuditResult, MappedToken
from regraft.vocab.survey import surveys_of
from regraft.vocab.tables import TokenModel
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
    surveys = surveys_of(runner, model, old)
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
