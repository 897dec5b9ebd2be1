"""The planner behind `extract`: measure every change, decide how each travels, and write the adapter."""

import math
from collections.abc import Iterator

from regraft import wording
from regraft.adapters.adapter import read_adapter
from regraft.adapters.merge import apply_adapter
from regraft.checkpoint.checkpoint import Location
from regraft.checkpoint.config import affects_outputs
from regraft.checkpoint.folders import open_checkpoint
from regraft.checkpoint.staging import Stage, Target
from regraft.checks.compare import compare_live
from regraft.checks.results import Comparison
from regraft.checks.side_changes import compare_sides
from regraft.data.text import Passage, TextFile
from regraft.delta.pairing import Pairing
from regraft.delta.survey import subjects_of, unloaded_subjects, verdict_on
from regraft.engine import progress
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, write
from regraft.errors import RegraftError, refuse_if
from regraft.inputs import Model
from regraft.lora.extraction.needs import needs
from regraft.lora.extraction.obstacles import obstacles
from regraft.lora.extraction.options import LEAST_TOKENS, ExtractOptions
from regraft.lora.extraction.rounds import Factoring, Unit
from regraft.lora.extraction.selection import TensorSelection, factorable
from regraft.lora.extraction.sizing import room_for_factors
from regraft.lora.extraction.statistics import GROUP_BYTES
from regraft.lora.extraction.svd_jobs import FactorRequest
from regraft.lora.extraction.tailoring import Reading, fit_at_rank, fit_within, tune_together
from regraft.lora.packing import Corrections, Packing, make_corrections, pack
from regraft.lora.results import ExtractResult
from regraft.models.classes import Classes, task_type
from regraft.models.identity import identify
from regraft.models.running.footprint import require_free, room_for
from regraft.models.running.live import load_live
from regraft.models.running.probes import gather
from regraft.provenance import describe_files, describe_inputs

_HELD_OUT_SHARE = 4  # One passage in this many is kept back, to judge the adapter on.


class Extraction:
    def __init__(
        self, runner: Runner, base: Model, tuned: Model, settings: ExtractOptions, trust_remote_code: bool
    ) -> None:
        self.runner, self.settings, self.classes = runner, settings, Classes(trust_remote_code)
        self.base, self.tuned = (model.checkpoint(runner, self.classes) for model in (base, tuned))
        self.pairing = Pairing.of(runner, self.classes, self.base, self.tuned)
        refuse_if(obstacles(self.pairing, settings), f"{tuned.label} cannot be made from {base.label} by an adapter")
        self.subjects = subjects_of(self.pairing, settings.seed) + unloaded_subjects(self.pairing)
        self.factorable = factorable(self.pairing, self.subjects, settings)
        self._require_room()
        self.sides = compare_sides(self.classes, self.base, self.tuned)
        self.notes = self.pairing.notes()
        self.warnings = [*self.pairing.warnings(), *self._config_warning()]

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
            notes=self.notes,
            warnings=self.warnings,
        )

    def run(self, stage: Stage, request: FactorRequest, text: TextFile | None) -> ExtractResult:
        runner, settings = self.runner, self.settings
        reading, held_out = self._read(text) if settings.text else (None, [])
        factoring = Factoring(runner, self.pairing, request)
        findings = factoring.survey(self.subjects, self.factorable)
        verdict = verdict_on(self.pairing, findings)
        selection = TensorSelection.of(self.pairing, findings, settings)
        self._refuse_if_unwanted(selection, verdict)
        selection = self._factor(factoring, selection, reading)

        rounds_twice = settings.exact and self._refine(factoring)
        changes = factoring.changes()
        packer = pack(self.pairing, changes, selection.whole, portable=settings.portable)
        corrections = None
        if settings.exact:
            corrections = make_corrections(runner, stage.scratch, packer, rounds_twice)
        plan = self._plan(packer, selection, corrections)
        written = write(runner, stage, plan)

        self.notes += [*selection.notes(packer), *packer.notes]
        self.warnings += [*selection.warnings(), *packer.warnings]
        comparison = None
        if reading and reading.live.predicts and selection.has_every_shape:
            comparison = self._judge(stage, reading, held_out)
        result = self._result(stage.target, verdict, factoring, selection, packer, plan, corrections, comparison)
        inputs = describe_files("text", text)
        for role, checkpoint in (("tuned", self.tuned), ("base", self.base)):
            inputs[:0] = describe_inputs(runner, role, checkpoint, identify(runner, self.classes, checkpoint))
        options = settings.as_options() | {"device": runner.device}
        written.publish("extract", options, inputs, list(selection.account(packer)), result)
        return result

    def _require_room(self) -> None:
        runner, settings = self.runner, self.settings
        models = GROUP_BYTES + room_for(self.tuned, self.base, with_gradients=True) if settings.text else 0
        runner.budget.keep(models)
        runner.require_room("The extraction", *needs(self.subjects, self.factorable, settings))
        if settings.text:
            require_free(runner, f"{self.tuned.label} and {self.base.label}", models)

    def _read(self, text: TextFile | None) -> tuple[Reading, list[Passage]]:
        settings = self.settings
        live = load_live(self.runner, self.classes, self.tuned, self.base.files)
        probe = gather(live, text, least=LEAST_TOKENS, most=settings.max_tokens, seed=settings.seed, fewest_passages=4)
        self.notes += probe.notes
        kept = max(len(probe.passages) // _HELD_OUT_SHARE, 2)
        examples = [example for passage in probe.passages[kept:] for example in live.examples(passage)]
        return Reading(live, examples, settings.seed), probe.passages[:kept]

    def _refuse_if_unwanted(self, selection: TensorSelection, verdict: str) -> None:
        base, tuned = self.base.label, self.tuned.label
        if not (selection.units or selection.whole or selection.extra):
            if selection.left_out:
                raise RegraftError(f"There is nothing to extract: {selection.left_out_by} leave out every change.")
            sides = self.sides.changes.changed
            others = f" They differ in their {wording.listing(sides)}; `regraft diff` shows how." if sides else ""
            relation = f"has {verdict} as" if verdict == "the same weights" else f"is {verdict} of"
            raise RegraftError(f"There is nothing to extract: {tuned} {relation} {base}.{others}")
        if self.settings.strict:
            refuse_if(selection.impurities(), f"--strict: {tuned} is not a pure LoRA merge of {base}")

    def _factor(self, factoring: Factoring, selection: TensorSelection, reading: Reading | None) -> TensorSelection:
        if self.settings.budget is None:
            unreached = fit_at_rank(factoring, selection.units, self.settings.rank, reading)
        else:
            selection, nbytes = room_for_factors(selection, self.settings)
            unreached = fit_within(factoring, selection.units, nbytes, reading)
        if reading:
            tune_together(factoring, reading, selection.left_out)
        if unreached:
            names = dict.fromkeys(wording.without_indexes(unit.names[0]) for unit in unreached)
            self.notes.append(
                f"The text does not show the inputs of {wording.listing(names, 2)}: they got a plain SVD."
            )
        return selection

    def _refine(self, factoring: Factoring) -> bool:
        if beyond := [unit for unit in factoring.fits if not factoring.covers(unit)]:
            nbytes = sum(self.pairing.tuned.tensors[unit.names[0]].spec.nbytes for unit in beyond)
            self.warnings.append(
                f"The factors do not hold the whole change to {wording.count(len(beyond), 'module')}. The result will "
                f"be exact, but the patch will be large: up to {wording.size(nbytes)}."
            )
            progress.display.get().warn(self.warnings[-1])
        return factoring.refine()

    def _plan(self, packer: Packing, selection: TensorSelection, corrections: Corrections | None) -> Plan:
        config = self.tuned.config if self.sides.changes.config and selection.has_every_shape else None
        files = self.sides.files if selection.has_every_shape else {}
        return packer.plan(self.runner, extra=selection.extra, files=files, config=config, corrections=corrections)

    def _judge(self, stage: Stage, reading: Reading, held_out: list[Passage]) -> Comparison:
        """The adapter as it was saved and as PEFT will use it, on text that it was not fitted to."""
        saved = read_adapter(open_checkpoint(Location(stage.target.label, stage.output)))
        plain = saved.unbound()
        dtype = str(reading.live.model.dtype).removeprefix("torch.")
        merged = apply_adapter(self.runner, self.classes, self.base, plain, dtype=dtype).checkpoint
        restored = load_live(self.runner, self.classes, merged, self.tuned.files)
        return compare_live(reading.live, restored, held_out, self.settings.seed)[0]

    def _result(
        self,
        target: Target,
        verdict: str,
        factoring: Factoring,
        selection: TensorSelection,
        packer: Packing,
        plan: Plan,
        corrections: Corrections | None,
        comparison: Comparison | None,
    ) -> ExtractResult:
        modules = [factoring.report(unit) for unit in selection.units]
        worst = max(modules, key=lambda module: module.error, default=None)
        energy = sum(unit.finding.energy for unit in selection.units)
        error = math.sqrt(sum(map(factoring.residual, selection.units)) / energy) if energy else None
        cut = [unit for unit, own in zip(selection.units, modules, strict=True) if not own.within_rounding]
        if error is not None and not corrections:
            self.warnings += self._losses(factoring, [unit for unit in cut if not factoring.covers(unit)], error)
        measured = {
            "dry_run": False,
            "verdict": verdict,
            "task_type": packer.task,
            "carried": [*selection.whole, *selection.extra],
            "left_out": list(selection.left_out),
            "rank": packer.rank if modules else None,
            "error": error,
            "error_by_rank": factoring.error_by_rank(),
            "worst_error": worst and worst.error,
            "worst_module": worst and worst.name,
            "parameters": sum(value.spec.numel for value in packer.tensors.values()),
            "size": plan.nbytes,
            "modules": modules,
            "patch": corrections.summary() if corrections else None,
            "comparison": comparison,
        }
        return self.preview(target).model_copy(update=measured)

    def _config_warning(self) -> Iterator[str]:
        changes = self.sides.changes.config
        if fields := [own.field for own in changes if affects_outputs(own.field, own.base, own.tuned)]:
            yield (
                f"The fine-tune's config differs in {wording.listing(fields)}. `regraft apply` restores that; "
                "stock PEFT runs the adapter under the base's config."
            )

    def _losses(self, factoring: Factoring, cut: list[Unit], error: float) -> Iterator[str]:
        """Say what a rank that is too low for the change has cost."""
        if not cut:
            return
        needed = max(unit.finding.rank or math.inf for unit in cut)
        nature = "is not of low rank" if needed == math.inf else f"has rank {needed}"
        limit = "Within this budget" if self.settings.budget else f"At rank {max(map(factoring.rank_of, cut))}"
        loss = f"loses {wording.percent(error**2)} of the change's energy, so it " * (not self.settings.text)
        advice = " `--text self` usually keeps far more of what matters." * (not self.settings.text)
        yield (
            f"The change to {wording.count(len(cut), 'module')} {nature}. {limit} the adapter {loss}only "
            f"approximates the fine-tune.{advice}"
        )
