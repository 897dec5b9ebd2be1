"""How each tensor travels: as factors, whole, or not at all. This is the receipt's account."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from regraft import wording
from regraft.delta.pairing import Pairing
from regraft.delta.survey import Finding, Kind, Subject
from regraft.formats.receipt import Entry
from regraft.lora.extraction.options import ExtractOptions, finds
from regraft.lora.extraction.rounds import Unit
from regraft.lora.packing import Packing, can_factor, is_portable
from regraft.models.modules import Layer
from regraft.tensors.names import is_inner, layer_of, owner_of
from regraft.tensors.value import Value

_FILTERS, _PORTABLE = "--include and --exclude", "--portable and its limits"


def factorable(pairing: Pairing, subjects: Sequence[Subject], options: ExtractOptions) -> set[str]:
    """The subjects that may travel as factors."""
    return {
        subject.name
        for subject in subjects
        if subject.kind is not Kind.OTHER
        and not _reason_to_leave_out(pairing, subject, options)
        and all(can_factor(pairing.tuned.architecture, name) for name in pairing.names_of(subject.name))
    }


@dataclass(frozen=True)
class TensorSelection:
    pairing: Pairing
    findings: Mapping[str, Finding]
    options: ExtractOptions
    units: list[Unit]
    whole: dict[str, str]
    """Parameters that are stored whole, aliases included, each with the reason."""
    extra: dict[str, Value]
    """Changed or new tensors that the class does not load, by their names on disk."""
    left_out: dict[str, str]

    @classmethod
    def of(cls, pairing: Pairing, findings: Mapping[str, Finding], options: ExtractOptions) -> "TensorSelection":
        tuned = pairing.tuned
        allowed = factorable(pairing, [finding.subject for finding in findings.values()], options)
        whole = dict.fromkeys(pairing.added, "it is new") | dict.fromkeys(pairing.reshaped, "it has other rows")
        units, extra, left_out = [], {}, {}
        if options.portable:
            whole, left_out = {}, dict.fromkeys(whole, _PORTABLE)
        for name, finding in findings.items():
            is_cast = finding.status == "cast" and name in tuned.unknown and options.exact
            if finding.status != "changed" and not is_cast:
                continue
            fits_rank = finding.rank is not None and finding.rank <= (options.rank or finding.rank)
            if reason := _reason_to_leave_out(pairing, finding.subject, options):
                left_out[name] = reason
            elif name in tuned.unknown:
                extra[name] = tuned.unknown[name]
            elif name in allowed and (finding.subject.kind is Kind.LAYER or fits_rank):
                units.append(Unit(finding, tuple(pairing.names_of(name))))
            else:
                whole |= dict.fromkeys(pairing.names_of(name), _why_whole(finding, name in allowed))
        for key, value in tuned.unknown.items():
            old = pairing.base.unknown.get(key)
            if options.exact and (old is None or old.spec != value.spec):
                extra[key] = value
            elif key not in findings and not tuned.architecture.is_stale(key):
                if options.portable or not options.selects([key]):
                    left_out[key] = _PORTABLE if options.portable else _FILTERS
                else:
                    extra[key] = value
        return cls(pairing, findings, options, units, whole, extra, left_out)

    def with_tables_factored(self) -> "TensorSelection":
        """With embeddings and heads as factors. Text gives each side of a tied pair its own, for its own inputs."""
        stored = [finding.subject for name, finding in self.findings.items() if name in self.whole]
        units, whole = list(self.units), dict(self.whole)
        allowed = factorable(self.pairing, stored, self.options)
        for subject in (subject for subject in stored if subject.name in allowed):
            names = self.pairing.names_of(subject.name)
            groups = [(name,) for name in names] if self.options.text else [tuple(names)]
            units += [Unit(self.findings[subject.name], group) for group in groups]
            for name in names:
                del whole[name]
        return replace(self, units=units, whole=whole)

    @property
    def has_every_shape(self) -> bool:
        """False if a new head or token rows were left out. The adapter then keeps the base's config and tokenizer."""
        return self.left_out.keys().isdisjoint(self.pairing.added + self.pairing.reshaped)

    @property
    def left_out_by(self) -> str:
        return ", ".join(dict.fromkeys(self.left_out.values()))

    @property
    def only_in_base(self) -> list[str]:
        base, tuned = self.pairing.base, self.pairing.tuned
        return [*self.pairing.removed, *(key for key in base.unknown if key not in tuned.unknown)]

    def impurities(self) -> Iterator[str]:
        """What a LoRA merge alone would not have done."""
        for name, reason in self.whole.items():
            if self.pairing.first_name(name) == name:
                yield f"{name} would be stored whole: {reason}."
        yield from (f"{key} is changed or new, and is no part of the class." for key in self.extra)
        yield from (f"{unit.names[0]} changed at more than a low rank." for unit in self.units if not unit.finding.rank)

    def account(self, packer: Packing) -> Iterator[Entry]:
        factored = {name for unit in self.units for name in unit.names}
        companions = set(packer.companions)
        for name in (*self.pairing.tuned.tensors, *self.pairing.tuned.unknown):
            first = self.pairing.first_name(name)
            if name in factored:
                yield Entry(tensor=name, action="factored")
            elif name in self.whole or name in self.extra:
                yield Entry(tensor=name, action="carried", reason=self.whole.get(name, "the class does not load it"))
            elif first in self.left_out:
                yield Entry(tensor=name, action="dropped", reason=f"left out by {self.left_out[first]}")
            elif name in companions:
                yield Entry(tensor=name, action="carried", reason="unchanged, but PEFT needs all of its module")
            elif first in self.findings:
                is_cast = self.findings[first].status == "cast"
                yield Entry(tensor=name, action="unchanged", reason="rounding only" if is_cast else None)
            else:
                yield Entry(tensor=name, action="dropped", reason="a buffer that loading skips")
        for name in self.only_in_base:
            yield Entry(tensor=name, action="unchanged", reason="only in the base")

    def notes(self, packer: Packing) -> Iterator[str]:
        pairing = self.pairing
        if absent := [name for name in self.only_in_base if not pairing.base.architecture.is_stale(name)]:
            parts = dict.fromkeys(pairing.outermost_absent(name) for name in absent)
            yield f"Only the base has {wording.listing(parts)}; the adapter leaves that alone."
        if packer.overwrites:
            yield (
                f"PEFT has no setting for {wording.listing(packer.overwrites, 2)}. It loads such tensors over the "
                "base's own, so disabling the adapter does not undo them."
            )
        if tied := [names for unit in self.units if len(names := pairing.base.tied_to(unit.names[0])) > 1]:
            yield (
                f"{wording.listing(tied[0])} are one tied weight in the base. Merge this adapter with `regraft apply`: "
                "PEFT's merge_and_unload would add every name's change to all of them."
            )
        embedding = f"{pairing.tuned.architecture.embedding}.weight"
        if embedding in pairing.reshaped and embedding in self.whole:
            rows = pairing.tuned.tensors[embedding].spec.shape[0]
            yield f"To load this in PEFT, first call resize_token_embeddings({rows}) on the base."

    def warnings(self) -> Iterator[str]:
        if self.left_out:
            names = wording.kinds(self.left_out)
            yield f"Left out {wording.count(len(self.left_out), 'changed tensor')}: {names}."
        if self.extra:
            yield (
                f"The model's class does not load {wording.listing(self.extra, 2)}. "
                "`regraft apply` restores such tensors, and PEFT ignores them."
            )


def _reason_to_leave_out(pairing: Pairing, subject: Subject, options: ExtractOptions) -> str | None:
    if not options.selects(pairing.names_of(subject.name)):
        return _FILTERS
    if options.portable and not (subject.kind is Kind.LAYER and is_portable(pairing.tuned.architecture, subject.name)):
        return _PORTABLE
    return None


def _why_whole(finding: Finding, allowed: bool) -> str:
    if finding.subject.kind is Kind.OTHER:
        return "it changed, and is no layer's matrix"
    if not allowed:
        return "it changed, and PEFT cannot give it a LoRA"
    return f"its change has rank {finding.rank}" if finding.rank else "its change is not of low rank"


def obstacles(pairing: Pairing, options: ExtractOptions) -> Iterator[str]:
    base, tuned = pairing.base, pairing.tuned
    old, new = base.checkpoint.label, tuned.checkpoint.label
    if not pairing.same_family:
        kinds = [view.architecture.class_name or "model of no known class" for view in (base, tuned)]
        yield f"{old} is a {kinds[0]} and {new} is a {kinds[1]}, with other tensors. Is that the base?"
        return
    if inner := [name for name in pairing.added if not _is_new_head(pairing, name)]:
        yield f"{new} has {_grouped(inner)}, which {old} lacks. An adapter cannot add to a model's inner layers."
    if reshaped := [name for name in pairing.reshaped if not _only_rows_differ(pairing, name)]:
        shapes = [list(view.tensors[reshaped[0]].spec.shape) for view in (base, tuned)]
        yield (
            f"{_grouped(reshaped)} changed shape ({reshaped[0]}: {shapes[0]} → {shapes[1]}). "
            "Give the model that was fine-tuned."
        )
    if gone := [name for name in pairing.removed if not _may_be_absent(pairing, name)]:
        yield f"{new} lacks {_grouped(gone)}, which {old} has. An adapter cannot remove a part of a model."
    for option, patterns in (("--include", options.include), ("--exclude", options.exclude)):
        for pattern in patterns:
            if not finds(pattern, [*tuned.tensors, *tuned.unknown]):
                example = pairing.shared[len(pairing.shared) // 2]
                yield f"{option} {pattern!r} matches no tensor. It is a regular expression for names like {example}."


def _is_new_head(pairing: Pairing, name: str) -> bool:
    """Whether the base, loaded as the fine-tune's class, has a place for it."""
    architecture = pairing.base.architecture
    if architecture.unchecked:
        return not is_inner(name)
    return name in architecture.shapes


def _only_rows_differ(pairing: Pairing, name: str) -> bool:
    """Tokens or labels were added or removed."""
    architecture = pairing.tuned.architecture
    before, after = (view.tensors[name].spec.shape for view in (pairing.base, pairing.tuned))
    if architecture.modules[owner_of(name)].layer in (Layer.EMBEDDING, Layer.LINEAR) and name.endswith(".weight"):
        return before[1:] == after[1:] and (not is_inner(name) or not name.startswith(architecture.trunk))
    return (
        len(before) == len(after)
        and not is_inner(name)
        and max(after, default=0) == pairing.tuned.tensors[name].spec.numel
    )


def _may_be_absent(pairing: Pairing, name: str) -> bool:
    architecture = pairing.tuned.architecture
    if architecture.unchecked:
        return pairing.in_dropped_submodel(name) or not is_inner(name)
    return pairing.in_dropped_submodel(name) or architecture.may_lack(name)


def _grouped(names: list[str]) -> str:
    """Whole layers by their own names, where that is shorter than naming their tensors."""
    if len(names) <= 4:
        return wording.listing(names)
    layers = dict.fromkeys(place.module if (place := layer_of(name)) else name for name in names)
    return f"{len(names):,} tensors in {wording.listing(layers)}"
