"""The planner behind `extract`: measure every change, decide how each travels, and write the adapter."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

from regraft import wording
from regraft.checks.difference import Matrix
from regraft.checks.measuring import Measurement, measure
from regraft.checks.sides import compare_sides
from regraft.checks.survey import (
    Finding,
    Kind,
    Subject,
    classify,
    findings_of,
    subjects_of,
    unloaded_subjects,
    verdict_on,
)
from regraft.engine.digests import describe_inputs
from regraft.engine.plan import Plan, write
from regraft.engine.runner import Job, Runner
from regraft.errors import RegraftError, refuse_if
from regraft.lora.fitting import FULL_FINE_TUNE_RANK, Fit, Request, fit_job
from regraft.lora.lowrank import LowRank
from regraft.lora.obstacles import obstacles
from regraft.lora.packing import Packer, can_factor
from regraft.lora.results import ExtractResult, ModuleFit
from regraft.lora.selection import Selection
from regraft.lora.settings import Settings
from regraft.models import configs
from regraft.models.classes import Classes, task_type
from regraft.sources.alignment import Pairing
from regraft.sources.identity import identify
from regraft.sources.opening import Model
from regraft.sources.sidecar import EXTRA_TENSORS, SIDECAR, Sidecar
from regraft.store.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from regraft.store.jsonfiles import dump_json
from regraft.store.staging import Stage, Target

# An error up to this multiple of the expected rounding noise, or this small, counts as rounding.
_NOISE_MARGIN = 1.5
_NEGLIGIBLE_ERROR = 1e-5


class Extraction:
    def __init__(self, runner: Runner, base: Model, tuned: Model, settings: Settings, trust_remote_code: bool) -> None:
        self.runner, self.settings, self.classes = runner, settings, Classes(trust_remote_code)
        self.base, self.tuned = (model.checkpoint(runner, self.classes) for model in (base, tuned))
        self.pairing = Pairing.of(runner, self.classes, self.base, self.tuned)
        refuse_if(obstacles(self.pairing, settings), f"{tuned.label} cannot be made from {base.label} by an adapter")
        self.subjects = subjects_of(self.pairing, settings.seed) + unloaded_subjects(self.pairing)
        self.sides = compare_sides(self.classes, self.base, self.tuned)
        self.fits: dict[Matrix, Fit] = {}

    def preview(self, target: Target) -> ExtractResult:
        return ExtractResult(
            base=self.base.label,
            tuned=self.tuned.label,
            output=target.label,
            task_type=task_type(self.pairing.tuned.architecture),
            compared=len(self.subjects),
            sides=self.sides.changes,
            carried=self.pairing.added + self.pairing.reshaped,
            dry_run=True,
            notes=self.pairing.notes(),
            warnings=[*self.pairing.warnings(), *self._config_warning()],
        )

    def run(self, stage: Stage, request: Request) -> ExtractResult:
        findings = self._measure(request)
        verdict = verdict_on(self.pairing, findings)
        selection = Selection.of(self.pairing, findings, self.settings, self._can_factor)
        self._refuse_if_unwanted(selection, verdict)
        self._refit(selection.factored, request)

        factors = {
            name: self._low_rank(finding, name)
            for finding in selection.factored
            for name in selection.names_of(finding)
        }
        packer = Packer(self.pairing, factors, selection.whole)
        plan = self._plan(packer, selection)
        written = write(self.runner, stage, plan)
        modules = [self._module_fit(finding) for finding in selection.factored]
        worst = max(modules, key=lambda module: module.error, default=None)
        energy = sum(finding.energy for finding in selection.factored)
        error = math.sqrt(sum(map(self._residual, selection.factored)) / energy) if energy else None
        result = self.preview(stage.target).model_copy(
            update={
                "dry_run": False,
                "verdict": verdict,
                "carried": [*selection.whole, *selection.extra],
                "rank": packer.config()["r"] if modules else None,
                "error": error,
                "worst_error": worst and worst.error,
                "worst_module": worst and worst.name,
                "parameters": sum(value.spec.numel for file in plan.weights.values() for value in file.values()),
                "size": plan.nbytes,
                "modules": modules,
                "notes": [*self.pairing.notes(), *selection.notes(packer)],
                "warnings": [
                    *self.preview(stage.target).warnings,
                    *selection.warnings(),
                    *self._losses(selection, error),
                ],
            }
        )
        inputs = []
        for role, checkpoint in (("base", self.base), ("tuned", self.tuned)):
            inputs += describe_inputs(self.runner, role, checkpoint, identify(self.runner, self.classes, checkpoint))
        options = asdict(self.settings) | {"rank": self.settings.rank or "auto", "device": self.runner.device}
        written.publish("extract", options, inputs, list(selection.account(packer)), result)
        return result

    def _can_factor(self, subject: Subject) -> bool:
        if subject.kind is Kind.OTHER:
            return False
        names = self.pairing.names_of(subject.name)
        return self.settings.selects(names) and all(can_factor(self.pairing.tuned.architecture, name) for name in names)

    def _measure(self, request: Request) -> dict[str, Finding]:
        """One round, in which each matrix is also factored at the rank that it would choose for itself."""
        fitting, measuring = {}, {}
        for subject in self.subjects:
            for matrix in subject.matrices:
                if not self._can_factor(subject):
                    ranked = subject.kind is not Kind.OTHER
                    measuring[matrix] = Job(measure, (matrix, ranked), matrix.nbytes)
                else:
                    fitting[matrix] = fit_job(matrix, replace(request, only_if_low=subject.kind is Kind.TABLE))
        measured = self._fit("Factoring", fitting)
        measured |= zip(measuring, self.runner.run("Comparing", list(measuring.values())), strict=True)
        return findings_of(self.subjects, measured)

    def _refit(self, factored: list[Finding], request: Request) -> None:
        """A second round, for the matrices whose own rank the vote overruled."""
        jobs = {}
        for finding in factored:
            for matrix, part in zip(finding.subject.matrices, finding.parts, strict=True):
                rank = min(self.settings.rank or finding.rank or FULL_FINE_TUNE_RANK, matrix.rows, matrix.columns)
                if part.status == "changed" and self.fits[matrix].rank != rank:
                    jobs[matrix] = fit_job(matrix, replace(request, rank=rank))
        self._fit("Factoring again", jobs)

    def _fit(self, title: str, jobs: Mapping[Matrix, Job[tuple[Measurement, Fit | None]]]) -> dict[Matrix, Measurement]:
        results = dict(zip(jobs, self.runner.run(title, list(jobs.values())), strict=True))
        self.fits |= {matrix: fit for matrix, (_, fit) in results.items() if fit}
        return {matrix: measurement for matrix, (measurement, _) in results.items()}

    def _refuse_if_unwanted(self, selection: Selection, verdict: str) -> None:
        base, tuned = self.base.label, self.tuned.label
        if not (selection.factored or selection.whole or selection.extra):
            if selection.left_out:
                raise RegraftError("There is nothing to extract: --include and --exclude leave out every change.")
            sides = self.sides.changes.changed
            others = f" They differ in their {wording.listing(sides)}; `regraft diff` shows how." if sides else ""
            relation = "has" if verdict == "the same weights" else "is"
            raise RegraftError(
                f"There is nothing to extract: {tuned} {relation} {verdict} {'as' if relation == 'has' else 'of'} "
                f"{base}.{others}"
            )
        if self.settings.strict:
            refuse_if(selection.impurities(), f"--strict: {tuned} is not a pure LoRA merge of {base}")

    def _low_rank(self, finding: Finding, name: str) -> LowRank:
        fits = {index: self.fits.get(matrix) for index, matrix in enumerate(finding.subject.matrices)}
        parts = {index: (fit.left, fit.right) for index, fit in fits.items() if fit}
        # Each name of a tied weight reads it its own way: an embedding by rows, a head by columns.
        tensor = self.pairing.tuned.tensors[name]
        _, form = classify(self.pairing.tuned.architecture, name, tensor, tensor)
        return LowRank(form, tensor.spec.shape, parts)

    def _plan(self, packer: Packer, selection: Selection) -> Plan:
        sidecar = Sidecar(
            model_class=self.pairing.tuned.architecture.class_name,
            config=self.tuned.config if self.sides.changes.config else None,
            overwrites=packer.overwrites,
            extra_tensors=list(selection.extra),
        )
        weights = {ADAPTER_WEIGHTS: packer.tensors()} | ({EXTRA_TENSORS: selection.extra} if selection.extra else {})
        files = {ADAPTER_CONFIG: dump_json(packer.config()), SIDECAR: dump_json(sidecar.model_dump())}
        return Plan(weights, self.sides.files | files)

    def _residual(self, finding: Finding) -> float:
        parts = zip(finding.subject.matrices, finding.parts, strict=True)
        return sum(self.fits[matrix].residual if matrix in self.fits else part.energy for matrix, part in parts)

    def _module_fit(self, finding: Finding) -> ModuleFit:
        residual = self._residual(finding)
        error = math.sqrt(residual / finding.energy) if finding.energy else 0.0
        noise = sum(part.noise_energy for part in finding.parts)
        return ModuleFit(
            name=finding.subject.name.removesuffix(".weight"),
            rank=max(self.fits[matrix].rank for matrix in finding.subject.matrices if matrix in self.fits),
            error=error,
            within_rounding=error < _NEGLIGIBLE_ERROR or bool(finding.rank and residual <= _NOISE_MARGIN * noise),
        )

    def _config_warning(self) -> Iterator[str]:
        if fields := [change.field for change in self.sides.changes.config if configs.affects_outputs(change.field)]:
            yield (
                f"The fine-tune's config differs in {wording.listing(fields)}. `regraft apply` restores that; "
                "stock PEFT runs the adapter under the base's config."
            )

    def _losses(self, selection: Selection, error: float | None) -> Iterator[str]:
        """Say what a rank that is too low for the change has cost."""
        cut = [
            finding
            for finding in selection.factored
            if (finding.rank or math.inf) > (fit := self._module_fit(finding)).rank and not fit.within_rounding
        ]
        if cut and error is not None:
            rank = self.settings.rank or FULL_FINE_TUNE_RANK
            needed = max(finding.rank or math.inf for finding in cut)
            nature = "is not of low rank" if needed == math.inf else f"has rank {needed}"
            yield (
                f"The change to {wording.count(len(cut), 'module')} {nature}. At rank {rank} the adapter loses "
                f"{wording.percent(error**2)} of the change's energy, so it only approximates the fine-tune."
            )
