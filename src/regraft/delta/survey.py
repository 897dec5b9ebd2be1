"""The tensors that two models share, what kind each is, and what their measurements add up to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from regraft import wording
from regraft.adapters.adapted import Orientation
from regraft.delta.difference import Matrix
from regraft.delta.pairing import Pairing
from regraft.delta.rank import Measurement, Vote
from regraft.engine.job import seed_for
from regraft.models.architecture import Architecture
from regraft.models.modules import Layer
from regraft.results import Relation
from regraft.tensors.derived import part_of
from regraft.tensors.names import is_inner, owner_of, short_name
from regraft.tensors.value import Value

_FULL_SHARE = 0.9


class Kind(Enum):
    LAYER = auto()
    """An inner layer's matrix, or a stack of experts: the bulk of a model."""
    TABLE = auto()
    """An embedding, a head or a router."""
    OTHER = auto()


@dataclass(frozen=True)
class Verdict:
    relation: Relation
    text: str
    """What happened between the two models, in one line."""


@dataclass(frozen=True)
class Subject:
    """A tensor that has one shape in both models."""

    name: str
    kind: Kind
    form: Orientation
    matrices: tuple[Matrix, ...]
    """One for each expert."""


@dataclass(frozen=True)
class Finding:
    subject: Subject
    parts: tuple[Measurement, ...]
    rank: int | None
    """That of the LoRA which explains the change, if one does."""

    @property
    def status(self) -> Literal["equal", "cast", "changed"]:
        statuses = {part.status for part in self.parts}
        return "changed" if "changed" in statuses else "cast" if "cast" in statuses else "equal"

    @property
    def energy(self) -> float:
        return sum(part.energy for part in self.parts)

    @property
    def relative_change(self) -> float | None:
        base = sum(part.base_energy for part in self.parts)
        return math.sqrt(self.energy / base) if base else None


def subjects_of(pairing: Pairing, seed: int) -> list[Subject]:
    """A parameter that is tied on both sides is one subject, under its first name."""
    subjects = []
    for name in pairing.shared:
        if pairing.first_name(name) == name:
            base, tuned = pairing.base.tensors[name], pairing.tuned.tensors[name]
            kind, form = classify(pairing.tuned.architecture, name, base, tuned)
            group = pairing.tuned.group_of.get(name)
            key = next(iter(group.stored)) if group and len(group.loaded) == 1 else name
            subjects.append(Subject(name, kind, form, _matrices(base, tuned, form, seed_for(seed, key))))
    return subjects


def unloaded_subjects(pairing: Pairing) -> list[Subject]:
    """Tensors on both sides that the class does not load, such as a draft head. They go by their names on disk."""
    return [
        Subject(key, Kind.OTHER, Orientation.PLAIN, _matrices(old, new, Orientation.PLAIN, 0))
        for key, new in pairing.tuned.unknown.items()
        if (old := pairing.base.unknown.get(key)) and old.spec.shape == new.spec.shape
    ]


def classify(architecture: Architecture, name: str, base: Value, tuned: Value) -> tuple[Kind, Orientation]:
    shape, owner = tuned.spec.shape, owner_of(name)
    module, is_weight = architecture.modules[owner], name.endswith(".weight")
    if len(shape) < 2 or not (base.spec.is_float and tuned.spec.is_float and tuned.spec.numel):
        return Kind.OTHER, Orientation.PLAIN
    if module.layer is Layer.EMBEDDING and is_weight:
        return Kind.TABLE, Orientation.TRANSPOSED
    if module.layer is not None and (is_weight or name.endswith(".in_proj_weight")):
        is_head = owner == architecture.head or not (is_inner(name) or name.startswith(architecture.trunk))
        return Kind.TABLE if is_head else Kind.LAYER, Orientation.TRANSPOSED if module.transposed else Orientation.PLAIN
    if name in architecture.expert_stacks:
        return Kind.LAYER, Orientation.EXPERTS_TRANSPOSED if module.transposed else Orientation.EXPERTS
    return Kind.TABLE if len(shape) == 2 and is_weight and is_inner(name) else Kind.OTHER, Orientation.PLAIN


def findings_of(subjects: Sequence[Subject], measured: Mapping[Matrix, Measurement]) -> dict[str, Finding]:
    layers = [measured[matrix] for subject in subjects if subject.kind is Kind.LAYER for matrix in subject.matrices]
    vote = Vote.among([part.spectrum for part in layers if part.spectrum])
    findings = {}
    for subject in subjects:
        parts = tuple(measured[matrix] for matrix in subject.matrices)
        spectra = [part.spectrum for part in parts if part.spectrum]
        ranks = [vote.rank_for(part) if part.is_low or subject.kind is Kind.LAYER else None for part in spectra]
        side = min(subject.matrices[0].rows, subject.matrices[0].columns)
        rank = min(max(filter(None, ranks)), side) if ranks and all(ranks) else None
        findings[subject.name] = Finding(subject, parts, rank)
    return findings


def verdict_on(pairing: Pairing, findings: Mapping[str, Finding]) -> Verdict:
    if not pairing.same_family:
        return Verdict(Relation.OTHER_ARCHITECTURE, "different architectures")
    changed = [finding for finding in findings.values() if finding.status == "changed"]
    low = [finding for finding in changed if finding.rank]
    full = [finding for finding in changed if not finding.rank and finding.subject.kind is Kind.LAYER]
    counts = {
        label: len({pairing.first_name(name) for name in names})
        for label, names in (("new", pairing.added), ("reshaped", pairing.reshaped))
    }
    relation = Relation.CHANGED
    if full:
        layers = sum(finding.subject.kind is Kind.LAYER for finding in findings.values())
        main = "a full fine-tune"
        # Two independent sets of weights differ by about √2 times their size.
        if 2 * sum((finding.relative_change or 0) > 1 for finding in full) > layers:
            return Verdict(Relation.UNRELATED, "unrelated weights of the same shapes")
        if len(full) + len(low) < _FULL_SHARE * layers:
            main = f"a partial fine-tune ({len(full) + len(low)} of {layers} layer matrices changed)"
        elif len(low) > len(full):
            main = f"{_lora(low)}, and {wording.count(len(full), 'fully changed layer')}"
    elif low:
        main = _lora(low)
        counts = {"other changed": len(changed) - len(low)} | counts
    elif changed:
        main = (
            f"a change to {wording.listing(dict.fromkeys(wording.without_indexes(f.subject.name) for f in changed), 2)}"
        )
    elif casts := {part.precision for finding in findings.values() for part in finding.parts if part.status == "cast"}:
        main = f"only a cast to {' and '.join(sorted(filter(None, casts))) or 'another dtype'} (rounding only)"
        relation = Relation.CAST
    else:
        relation, main = Relation.SAME, "the same weights"
    extras = [wording.count(number, f"{label} tensor") for label, number in counts.items() if number]
    return Verdict(Relation.CHANGED, f"{main}, with {' and '.join(extras)}") if extras else Verdict(relation, main)


def _lora(findings: Sequence[Finding]) -> str:
    ranks = sorted({finding.rank for finding in findings if finding.rank})
    names = dict.fromkeys(short_name(finding.subject.name) for finding in findings)
    size = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]} to {ranks[-1]}"
    return f"a merged LoRA of {size} on {wording.listing(names, 8)}"


def _matrices(base: Value, tuned: Value, form: Orientation, seed: int) -> tuple[Matrix, ...]:
    shape = tuned.spec.shape
    if not form.is_stack:
        return (Matrix(base, tuned, max(shape[0], 1) if len(shape) > 1 else 1, seed),)
    experts, rows, columns = shape
    starts = range(0, experts * rows * columns, rows * columns)
    return tuple(
        Matrix(part_of(base, start, shape[1:]), part_of(tuned, start, shape[1:]), rows, seed + start)
        for start in starts
    )
