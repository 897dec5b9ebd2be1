"""How each tensor travels: as factors, whole, or not at all. This is the receipt's account."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from regraft import wording
from regraft.checks.survey import Finding, Kind, Subject
from regraft.lora.packing import Packer
from regraft.lora.settings import Settings
from regraft.sources.alignment import Pairing
from regraft.store.receipt import Entry
from regraft.store.values import Value


@dataclass(frozen=True)
class Selection:
    pairing: Pairing
    findings: Mapping[str, Finding]
    factored: list[Finding]
    whole: dict[str, str]
    """Parameters that are stored whole, aliases included, each with the reason."""
    extra: dict[str, Value]
    """Changed or new tensors that the class does not load, by their names on disk."""
    left_out: list[str]

    @classmethod
    def of(
        cls,
        pairing: Pairing,
        findings: Mapping[str, Finding],
        settings: Settings,
        can_factor: Callable[[Subject], bool],
    ) -> "Selection":
        tuned = pairing.tuned
        whole = dict.fromkeys(pairing.added, "new") | dict.fromkeys(pairing.reshaped, "it has other rows")
        factored, left_out = [], []
        for name, finding in findings.items():
            if finding.status != "changed" or name in tuned.unknown:
                continue
            fits_rank = finding.rank is not None and finding.rank <= (settings.rank or finding.rank)
            if not settings.selects(pairing.names_of(name)):
                left_out.append(name)
            elif can_factor(finding.subject) and (finding.subject.kind is Kind.LAYER or fits_rank):
                factored.append(finding)
            else:
                whole |= dict.fromkeys(pairing.names_of(name), _why_whole(finding, can_factor(finding.subject)))
        extra = {}
        for key, value in tuned.unknown.items():
            if findings[key].status == "changed" if key in findings else not tuned.architecture.is_stale(key):
                if settings.selects([key]):
                    extra[key] = value
                else:
                    left_out.append(key)
        return cls(pairing, findings, factored, whole, extra, left_out)

    def names_of(self, finding: Finding) -> list[str]:
        return self.pairing.names_of(finding.subject.name)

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
        yield from (f"{own.subject.name} changed at more than a low rank." for own in self.factored if not own.rank)

    def account(self, packer: Packer) -> Iterator[Entry]:
        factored = {finding.subject.name for finding in self.factored}
        companions, left_out = set(packer.companions), set(self.left_out)
        for name in (*self.pairing.tuned.tensors, *self.pairing.tuned.unknown):
            first = self.pairing.first_name(name)
            if first in factored:
                yield Entry(tensor=name, action="factored")
            elif name in self.whole or name in self.extra:
                yield Entry(tensor=name, action="carried", reason=self.whole.get(name, "the class does not load it"))
            elif first in left_out:
                yield Entry(tensor=name, action="dropped", reason="left out by --include or --exclude")
            elif name in companions:
                yield Entry(tensor=name, action="carried", reason="unchanged, but PEFT needs all of its module")
            elif first in self.findings:
                is_cast = self.findings[first].status == "cast"
                yield Entry(tensor=name, action="unchanged", reason="rounding only" if is_cast else None)
            else:
                yield Entry(tensor=name, action="dropped", reason="a buffer that loading skips")
        for name in self.only_in_base:
            yield Entry(tensor=name, action="unchanged", reason="only in the base")

    def notes(self, packer: Packer) -> Iterator[str]:
        pairing = self.pairing
        if absent := [name for name in self.only_in_base if not pairing.base.architecture.is_stale(name)]:
            parts = dict.fromkeys(pairing.outermost_absent(name) for name in absent)
            yield f"Only the base has {wording.listing(parts)}; the adapter leaves that alone."
        if packer.overwrites:
            yield (
                f"PEFT has no setting for {wording.listing(packer.overwrites, 2)}. It loads such tensors over the "
                "base's own, so disabling the adapter does not undo them."
            )
        if tied := [names for finding in self.factored if len(names := self.names_of(finding)) > 1]:
            yield (
                f"{wording.listing(tied[0])} are one tied weight. Merge this adapter with `regraft apply`: "
                "PEFT's merge_and_unload would add the change once for each name."
            )
        embedding = f"{pairing.tuned.architecture.embedding}.weight"
        if embedding in pairing.reshaped:
            rows = pairing.tuned.tensors[embedding].spec.shape[0]
            yield f"To load this in PEFT, first call resize_token_embeddings({rows}) on the base."

    def warnings(self) -> Iterator[str]:
        if self.left_out:
            names = wording.listing(self.left_out, 2)
            yield f"Left out {wording.count(len(self.left_out), 'changed tensor')}: {names}."
        if self.extra:
            yield (
                f"The model's class does not load {wording.listing(self.extra, 2)}. "
                "`regraft apply` restores such tensors, and PEFT ignores them."
            )


def _why_whole(finding: Finding, can_factor: bool) -> str:
    if finding.subject.kind is Kind.OTHER:
        return "it changed, and is no layer's matrix"
    if not can_factor:
        return "it changed, and PEFT cannot give it a LoRA"
    return f"its change has rank {finding.rank}" if finding.rank else "its change is not of low rank"
