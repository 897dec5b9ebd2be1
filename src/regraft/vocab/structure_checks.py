"""The checks that need no rows: the vocabulary, shapes, the body, ties, stored ids and the tokenizer."""

from collections.abc import Collection, Iterable, Iterator

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import affects_outputs, changed_fields, vocab_size
from regraft.checkpoint.token_ids import stored_ids
from regraft.engine.digests import block_hashes
from regraft.engine.job import Job
from regraft.models.view import ModelView
from regraft.tensors.value import Stored
from regraft.vocab.behaviour import Behaviour
from regraft.vocab.matching import Matching
from regraft.vocab.positions import LENGTH_FIELD, moved_tables
from regraft.vocab.results import Check, Status
from regraft.vocab.row_checks import same_tensor
from regraft.vocab.stored_ids import IdRule, stop_ids
from regraft.vocab.tables import TokenModel, tensors_of
from regraft.workspace import Workspace

TOKENIZER = "tokenizer"
_SHOWN = 5


def or_passed(name: str, message: str, findings: Iterable[Check]) -> list[Check]:
    return list(findings) or [Check(name=name, status="pass", message=message)]


def vocabulary(matching: Matching, donor: Behaviour, output: Behaviour | None) -> Iterator[Check]:
    def finding(status: Status, message: str, examples: Collection[str] = (), count: int | None = None) -> Check:
        return Check(name="vocabulary", status=status, message=message, count=count, examples=list(examples))

    if output is None:
        yield finding("fail", "the output has no tokenizer that loads")
    elif wrong := output.misplaced(donor):
        message = f"{len(wrong):,} of the donor's tokens are missing or have other ids"
        yield finding("fail", message, matching.donor.examples(wrong), len(wrong))
    elif extra := [repr(token) for token in output.tokens[len(donor.tokens) :] if token is not None]:
        yield finding("warn", f"the output has {wording.count(len(extra), 'token')} more", extra[:_SHOWN], len(extra))
    if len(matching.shared) == len(matching.by_role):
        yield finding("warn", "the base and the donor share no token, so the model keeps nothing of its vocabulary")
    if not len(matching.new):
        yield finding("warn", "the donor has no token that the base lacks")


def shapes(base: TokenModel, output: ModelView, tokens: int) -> Iterator[Check]:
    def failed(message: str, tensor: str | None = None) -> Check:
        return Check(name="shapes", status="fail", message=message, tensor=tensor)

    stated, tensors = vocab_size(output.checkpoint.config), tensors_of(output)
    if stated is not None and stated < tokens:
        yield failed(f"the config's vocab_size is {stated:,}, and the tokenizer needs {tokens:,}")
    if output.architecture.unchecked and not base.view.architecture.unchecked:
        yield failed(f"transformers cannot build the output from its config ({output.architecture.unchecked})")
    for name, table in base.tables.items():
        if name not in tensors:
            yield failed("it is missing", name)
            continue
        shape = tensors[name].spec.shape
        rows = shape[table.axis] if len(shape) > table.axis else 0
        wanted = table.shape_for(stated or rows)
        if not output.architecture.unchecked:
            wanted = output.architecture.shapes.get(name, wanted)
        if shape != table.shape_for(rows) or shape != wanted:
            yield failed(f"its shape is {list(shape)}, where the config calls for {list(wanted)}", name)
        elif rows < tokens:
            yield failed(f"it has {rows:,} rows, and the tokenizer needs {tokens:,}", name)
    for name in output.misshapen:
        if name not in base.tables:
            yield failed("its shape disagrees with the config", name)


def body(work: Workspace, base: TokenModel, output: ModelView) -> Iterator[Check]:
    runner, classes, shifted = work.runner, work.classes, moved_tables(base.view, output.checkpoint)
    rebuilt = {*base.tables, *shifted}
    old = {name: value for name, value in tensors_of(base.view).items() if name not in rebuilt}
    new = {name: value for name, value in tensors_of(output).items() if name not in rebuilt}
    pairs = {
        name: (old[name], new[name]) for name in old if name in new and old[name].spec.shape == new[name].spec.shape
    }
    # After a transplant both sides' hashes are known already.
    hashed = {name: pair for name, pair in pairs.items() if all(isinstance(value, Stored) for value in pair)}
    hashes = block_hashes(runner, [value for pair in hashed.values() for value in pair])
    same = {name for name, (a, b) in hashed.items() if [x.value for x in hashes[a]] == [x.value for x in hashes[b]]}
    jobs = {name: Job(same_tensor, pair, pair[0].spec.nbytes) for name, pair in pairs.items() if name not in same}
    same |= {name for name, is_same in runner.run_keyed("Comparing the body", jobs).items() if is_same}
    changes = changed_fields(classes.normalised(base.checkpoint), classes.normalised(output.checkpoint))
    fields = [field for field, *values in changes if affects_outputs(field, *values) and "token" not in field]
    fields = [field for field in fields if not (shifted and field.endswith(LENGTH_FIELD))]
    findings: list[tuple[Status, str, list[str]]] = [
        ("fail", "tensors differ from the base's", [name for name in old if name in new and name not in same]),
        ("fail", "tensors are missing", [name for name in old if name not in new and name in base.view.tensors]),
        ("warn", "tensors that the class skips are gone", [n for n in old if n not in new and n in base.view.unknown]),
        ("warn", "tensors are not in the base", [name for name in new if name not in old]),
        ("warn", "config fields have changed", [field for field in fields if "vocab_size" not in field]),
    ]
    for status, message, names in findings:
        if names:
            yield Check(
                name="body",
                status=status,
                message=f"{len(names):,} {message}",
                count=len(names),
                examples=names[:_SHOWN],
            )


def ties(base: ModelView, output: ModelView) -> Iterator[Check]:
    def finding(status: Status, alias: str, message: str) -> Check:
        return Check(name="ties", status=status, message=message, tensor=alias)

    for alias, source in output.architecture.ties.items():
        was_so = alias in base.architecture.ties and alias not in base.ties
        if alias in output.tensors and alias not in output.ties and not was_so:
            yield finding("fail", alias, f"the config ties it to {source}, but it is stored with other values")
        elif alias in output.ties and alias in base.tensors and alias not in base.architecture.ties:
            yield finding("fail", alias, f"the config ties it to {source}, though the base has its own")
    for alias, source in base.ties.items():
        if alias not in output.architecture.ties:
            if alias in output.tensors:
                yield finding("warn", alias, f"the config no longer ties it to {source}")
            else:
                yield finding("fail", alias, f"the config no longer ties it to {source}, and it is not stored")


def ids(rule: IdRule, base: TokenModel, output: Checkpoint) -> Iterator[Check]:
    donor, stored = rule.matching.donor, list(dict.fromkeys(stored_ids(output)))
    intended = {role: rule.intended(role) for role in {entry.role for entry in stored}}
    for entry in stored:
        wanted, where = intended[entry.role], f"{entry.field} in {entry.file} is {entry.id}"
        if entry.id >= (vocab_size(output.config) or 0 if entry.role == "pad" else 0) and entry.id >= donor.size:
            yield Check(name="stored ids", status="fail", message=f"{where}, which is no token")
        elif wanted and entry.id not in wanted and not (entry.role == "pad" and entry.id in donor.special):
            right = wording.listing(f"{index} ({donor.name(index)})" for index in sorted(wanted))
            yield Check(name="stored ids", status="fail", message=f"{where} ({donor.name(entry.id)}), not {right}")
    stops = set(stop_ids(output))
    for whose, due in (("base", rule.base_stops()), ("donor", rule.donor_stops() if base.generates else [])):
        if missed := sorted(set(due) - stops):
            message, examples = f"generation no longer stops where the {whose}'s did", donor.examples(missed)
            yield Check(name="stored ids", status="warn", message=message, count=len(missed), examples=examples)


def tokenizer(donor: Behaviour, output: Behaviour | None) -> Iterator[Check]:
    if output is None:
        yield Check(name=TOKENIZER, status="fail", message="it does not load")
        return
    for fault in output.stale:
        yield Check(name=TOKENIZER, status="fail", message=fault)
    if differences := list(output.differences(donor)):
        message = f"loaded with AutoTokenizer, it differs from the donor's in {wording.count(len(differences), 'way')}"
        yield Check(name=TOKENIZER, status="fail", message=message, count=len(differences), examples=differences[:3])
