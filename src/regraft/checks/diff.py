"""Every difference between two models, as `diff` reports it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from regraft import wording
from regraft.checks.results import DiffResult, Status, TensorChange
from regraft.checks.side_changes import compare_sides
from regraft.delta.pairing import Pairing
from regraft.delta.rank import measure
from regraft.delta.survey import Finding, Kind, findings_of, subjects_of, unloaded_subjects, verdict_on
from regraft.inputs import Model
from regraft.models.view import unchecked_warning
from regraft.provenance import require_finite
from regraft.tensors.names import split_component
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_VALUES_REPORTED = 64


def diff_models(work: Workspace, base: Model, tuned: Model) -> DiffResult:
    runner, classes = work.runner, work.classes
    pairing = Pairing.of(runner, classes, work.load(base), work.load(tuned))
    subjects = subjects_of(pairing, work.seed) + unloaded_subjects(pairing)
    jobs = {
        matrix: matrix.job(measure, subject.kind is not Kind.OTHER)
        for subject in subjects
        for matrix in subject.matrices
    }
    work.require_memory("The comparison", max((job.need for job in jobs.values()), default=0))
    findings = findings_of(subjects, runner.run_keyed("Comparing", jobs))
    require_finite(runner, base.sources + tuned.sources)
    sides = compare_sides(classes, pairing.base.checkpoint, pairing.tuned.checkpoint).changes

    tensors = list(_changes(pairing, findings))
    counts = Counter(tensor.status for tensor in tensors)
    weights = verdict_on(pairing, findings)
    verdict = weights.text
    if counts["removed"] and pairing.same_family:
        verdict += f"; {counts['removed']:,} of the base's tensors {'is' if counts['removed'] == 1 else 'are'} gone"
    unloaded = [change.name for change in tensors if change.status == "added" and change.name in pairing.tuned.unknown]
    if unloaded and pairing.same_family:
        places = dict.fromkeys(split_component(name)[0] or wording.without_indexes(name) for name in unloaded)
        verdict += f"; it adds {wording.listing(places, 2)}"
    if sides.settings:
        files = dict.fromkeys(change.field.partition(":")[0] for change in sides.settings)
        verdict += f"; the settings differ in {wording.listing(files, 3)}"
    result = DiffResult(
        base=base.label,
        tuned=tuned.label,
        verdict=verdict,
        relation=weights.relation,
        counts=dict(counts),
        sides=sides,
        tensors=tensors,
        warnings=list(unchecked_warning(pairing.tuned)),
    )
    return work.finish(result)


def _changes(pairing: Pairing, findings: Mapping[str, Finding]) -> Iterator[TensorChange]:
    base, tuned = pairing.base, pairing.tuned
    old = {name: value for name, value in base.tensors.items() if name in tuned.tensors or name not in base.ties}
    new = {name: value for name, value in tuned.tensors.items() if pairing.first_name(name) == name}
    old = {name: value for name, value in old.items() if name in new or name not in tuned.tensors} | dict(base.unknown)
    new |= tuned.unknown
    for name in new | old:
        before, after = old.get(name), new.get(name)
        if name in findings:
            yield _measured(findings[name], _shape(before))
            continue
        status: Status = "reshaped" if before and after else "removed" if before else "added"
        if any(name in view.unknown and view.architecture.is_stale(name) for view in (base, tuned)):
            status = "ignored"
        yield TensorChange(name=name, status=status, base_shape=_shape(before), tuned_shape=_shape(after))


def _measured(finding: Finding, shape: tuple[int, ...] | None) -> TensorChange:
    spectra = [part.spectrum for part in sorted(finding.parts, key=lambda part: -part.energy) if part.spectrum]
    counts = [spectrum.rank for spectrum in spectra]
    return TensorChange(
        name=finding.subject.name,
        status=finding.status,
        base_shape=shape,
        tuned_shape=shape,
        norm=math.sqrt(finding.energy) if finding.energy or finding.status == "equal" else None,
        relative=0 if finding.status == "equal" else finding.relative_change,
        rank=finding.rank,
        rank_above_noise=max(count or 0 for count in counts) if counts and None not in counts else None,
        noise_edge=spectra[0].edge if spectra else None,
        singular_values=list(spectra[0].values[:_VALUES_REPORTED]) if spectra else [],
    )


def _shape(value: Value | None) -> tuple[int, ...] | None:
    return value.spec.shape if value else None
