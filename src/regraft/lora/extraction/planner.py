"""The planner behind `extract`: measure every change, decide how each travels, and write the adapter."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from regraft import wording
from regraft.checkpoint.config import affects_outputs
from regraft.checks.side_changes import Sides, compare_sides
from regraft.data.text import Text
from regraft.delta.pairing import Pairing
from regraft.delta.rank import measure
from regraft.delta.survey import Kind, Subject, Verdict, subjects_of, unloaded_subjects, verdict_on
from regraft.delta.svd import MAX_RANK
from regraft.engine import progress
from regraft.errors import RegraftError, refuse_if
from regraft.fitting.results import FitReport
from regraft.inputs import Model
from regraft.lora.extraction import budget
from regraft.lora.extraction.intervals import refining_bytes
from regraft.lora.extraction.options import ExtractOptions
from regraft.lora.extraction.rounds import Factoring, Unit
from regraft.lora.extraction.selection import TensorSelection, factorable, obstacles
from regraft.lora.extraction.svd_jobs import FULL_FINE_TUNE_RANK, first_request
from regraft.lora.packing import make_corrections, pack
from regraft.lora.results import ExtractResult
from regraft.models.classes import task_type
from regraft.models.view import unchecked_warning
from regraft.results import Relation
from regraft.tensors.spec import Spec
from regraft.workspace import Workspace

if TYPE_CHECKING:
    from regraft.fitting.teachers import Teacher

_KEPT_PER_MATRIX = 6_000
"""Its findings, its factors' places and its entries in the adapter. With 60,000 matrices, that is a third of a run."""


def extract_adapter(
    work: Workspace, base: Model, tuned: Model, texts: Sequence[Text | None], options: ExtractOptions
) -> ExtractResult:
    runner = work.runner
    pairing = Pairing.of(runner, work.classes, work.load(base), work.load(tuned))
    refuse_if(obstacles(pairing, options), f"{tuned.label} cannot be made from {base.label} by an adapter")
    subjects = subjects_of(pairing, options.seed) + unloaded_subjects(pairing)
    may_factor = factorable(pairing, subjects, options)
    least, most = job_needs(subjects, may_factor, options)
    runner.budget.keep(_KEPT_PER_MATRIX * sum(len(subject.matrices) for subject in subjects))
    teachers, cost = list["Teacher"](), None
    if texts:  # The code that runs a model takes 160 MB.
        from regraft.lora.extraction.on_text import cost_beforehand, teachers_of

        teachers = teachers_of(work, pairing, texts, options)
        cost = cost_beforehand(work, pairing, teachers, options, max(least, most))
    work.require_memory("The extraction", least, at_most=most)
    sides = compare_sides(work.classes, pairing.base.checkpoint, pairing.tuned.checkpoint, as_loaded=True)
    work.warnings += [*unchecked_warning(pairing.tuned), *_config_warning(sides)]
    preview = ExtractResult(
        base=base.label,
        tuned=tuned.label,
        output=work.target.label,
        task_type=task_type(pairing.tuned.architecture),
        compared=len(subjects),
        sides=sides.changes,
        carried=pairing.added + pairing.reshaped,
        dry_run=work.dry_run,
    )
    if work.dry_run:
        return work.finish(preview.model_copy(update={"fit": cost and FitReport(cost=cost)}))

    factoring = Factoring(runner, pairing, first_request(options, work.scratch))
    findings = factoring.survey(subjects, may_factor)
    verdict, selection = verdict_on(pairing, findings), TensorSelection.of(pairing, findings, options)
    _refuse_if_unwanted(selection, verdict, sides)
    factoring, selection, report = _factor(work, factoring, selection, teachers)
    rounds_twice = options.exact and _refine(work, factoring)
    packing = pack(pairing, factoring.changes(), selection.whole, portable=options.portable, dialect=options.format)
    corrections = make_corrections(runner, work.scratch, packing, rounds_twice) if options.exact else None
    config = pairing.tuned.checkpoint.config if sides.changes.config and selection.has_every_shape else None
    files = sides.files if selection.has_every_shape else {}
    plan = packing.plan(runner, extra=selection.extra, files=files, config=config, corrections=corrections)
    written = work.write(plan)

    work.notes += [*selection.notes(packing), *packing.notes]
    work.warnings += [*selection.warnings(), *packing.warnings]
    measured = {
        "verdict": verdict.text,
        "task_type": packing.task,
        "carried": [*selection.whole, *selection.extra],
        "left_out": list(selection.left_out),
        "rank": packing.rank if selection.units else None,
        "parameters": sum(value.spec.numel for value in packing.tensors.values()),
        "size": plan.nbytes,
        "patch": corrections.summary() if corrections else None,
        "fit": report,
    }
    result = preview.model_copy(update=measured | _errors(work, factoring, selection))
    # An alias that is stored has its source's value in the view, so the groups tell what lies behind each name.
    views = (pairing.base, pairing.tuned)
    named = [{n: v for group in view.groups for n, v in group.load(view.checkpoint.tensors).items()} for view in views]
    recorded = options.as_options() | {"device": runner.device}
    return work.publish(written, list(selection.account(packing)), result, recorded, named)


def job_needs(subjects: Sequence[Subject], may_factor: Collection[str], options: ExtractOptions) -> tuple[int, int]:
    """The least and the most that the largest job needs. The ranks that the first round finds decide between them."""
    least = most = 0
    for subject in subjects:
        matrix = subject.matrices[0]
        least = max(least, matrix.job(measure).need)
        if subject.name not in may_factor:
            continue
        highest = options.rank or MAX_RANK
        if options.budget is not None:
            highest = budget.HEADROOM * (
                options.budget // Spec(options.dtype, (matrix.rows + matrix.columns,)).nbytes + 1
            )
        most = max(most, _job_need(subject, options, highest))
        if subject.kind is Kind.LAYER:
            least = max(least, _job_need(subject, options, options.rank or 1))
    return least, most


def _job_need(subject: Subject, options: ExtractOptions, rank: int) -> int:
    matrix, holds = subject.matrices[0], 0
    rank = min(rank, matrix.rows, matrix.columns)
    if options.exact:
        holds = refining_bytes(matrix.rows, matrix.columns, rank)
    if options.text and not subject.form.is_stack:
        # A table's rows are tokens, of which only the frequencies are kept.
        inputs = matrix.rows if subject.form.is_transposed and subject.kind is Kind.LAYER else matrix.columns
        holds = max(holds, 4 * inputs**2)
    return matrix.job(measure, rank=rank, holds=holds).need


def _refuse_if_unwanted(selection: TensorSelection, verdict: Verdict, sides: Sides) -> None:
    base, tuned = selection.pairing.base.checkpoint.label, selection.pairing.tuned.checkpoint.label
    if not (selection.units or selection.whole or selection.extra):
        if selection.left_out:
            raise RegraftError(f"There is nothing to extract: {selection.left_out_by} leave out every change.")
        changed = sides.changes.changed
        others = f" They differ in their {wording.listing(changed)}; `regraft diff` shows how." if changed else ""
        relation = f"has {verdict.text} as" if verdict.relation is Relation.SAME else f"is {verdict.text} of"
        raise RegraftError(f"There is nothing to extract: {tuned} {relation} {base}.{others}")
    if selection.options.strict:
        refuse_if(selection.impurities(), f"--strict: {tuned} is not a pure LoRA merge of {base}")


def _factor(
    work: Workspace, factoring: Factoring, selection: TensorSelection, teachers: Sequence["Teacher"]
) -> tuple[Factoring, TensorSelection, FitReport | None]:
    """Give every unit its final factors. A budget may turn embeddings and heads into further units."""
    if (nbytes := selection.options.budget) is None:
        lossy = _fit_at_rank(factoring, selection.units, selection.options.rank)
    else:
        selection, nbytes = budget.bytes_for_factors(selection, nbytes)
        lossy = _fit_within(factoring, selection.units, nbytes)
    if not teachers:
        return factoring, selection, None
    from regraft.lora.extraction.on_text import fit_to_text

    factoring, report = fit_to_text(work, factoring, teachers, lossy, nbytes, list(selection.left_out))
    return factoring, selection, report


def _fit_at_rank(factoring: Factoring, units: Sequence[Unit], rank: int | None) -> dict[Unit, int]:
    """Returns the units whose factors cannot hold the whole change, with their ranks."""
    ranks = {unit: min(rank or unit.finding.rank or FULL_FINE_TUNE_RANK, unit.side) for unit in units}
    factoring.fit_plainly(ranks)
    return {unit: chosen for unit, chosen in ranks.items() if chosen < (unit.finding.rank or unit.side)}


def _fit_within(factoring: Factoring, units: Sequence[Unit], nbytes: int) -> dict[Unit, int]:
    """Spend `nbytes` on factors. Unless those hold every change, this returns the most rank that each unit may get."""
    costs = budget.costs_of(units, factoring.request.dtype)
    limits = {unit: unit.finding.rank or unit.side for unit in units}
    if sum(costs[unit] * limits[unit] for unit in units) <= nbytes:
        factoring.fit_plainly(limits)
        return {}
    even = budget.uniform_rank(costs, limits, nbytes)
    most = {unit: min(limit, budget.HEADROOM * (even + 1)) for unit, limit in limits.items()}
    gains = {unit: budget.tempered(values, costs[unit]) for unit, values in factoring.fit_in_order(most, {}).items()}
    factoring.cut(budget.allocate(gains, costs, nbytes))
    return most


def _refine(work: Workspace, factoring: Factoring) -> bool:
    if beyond := [unit for unit in factoring.fits if not factoring.covers(unit)]:
        nbytes = sum(factoring.pairing.tuned.tensors[unit.names[0]].spec.nbytes for unit in beyond)
        work.warnings.append(
            f"The factors do not hold the whole change to {wording.count(len(beyond), 'module')}. The result will "
            f"be exact, but the patch will be large: up to {wording.size(nbytes)}."
        )
        progress.display.get().warn(work.warnings[-1])
    return factoring.refine()


def _errors(work: Workspace, factoring: Factoring, selection: TensorSelection) -> dict[str, object]:
    """The result's fields on what the factors leave of the change."""
    modules = {unit: factoring.report(unit) for unit in selection.units}
    worst = max(modules.values(), key=lambda module: module.error, default=None)
    energy = sum(unit.finding.energy for unit in modules)
    error = math.sqrt(sum(map(factoring.residual, modules)) / energy) if energy else None
    cut = [unit for unit, module in modules.items() if not (module.within_rounding or factoring.covers(unit))]
    if cut and error is not None and not selection.options.exact:
        work.warnings.append(_loss_warning(factoring, cut, error, selection.options))
    return {
        "error": error,
        "error_by_rank": factoring.error_by_rank(),
        "worst_error": worst and worst.error,
        "worst_module": worst and worst.name,
        "modules": list(modules.values()),
    }


def _loss_warning(factoring: Factoring, cut: list[Unit], error: float, options: ExtractOptions) -> str:
    """Say what a rank that is too low for the change has cost."""
    needed = max(unit.finding.rank or math.inf for unit in cut)
    nature = "is not of low rank" if needed == math.inf else f"has rank {needed}"
    cause = f"The change to {wording.count(len(cut), 'module')} {nature}."
    limit = "Within this budget" if options.budget else f"At rank {max(map(factoring.rank_of, cut))}"
    if options.text:
        return f"{cause} {limit} the adapter only approximates the fine-tune."
    return (
        f"{cause} {limit} the weight error is {wording.percent(error)} of the change, so the adapter only "
        "approximates the fine-tune. `--text self` usually keeps far more of what matters."
    )


def _config_warning(sides: Sides) -> Iterator[str]:
    changes = sides.changes.config
    if fields := [change.field for change in changes if affects_outputs(change.field, change.base, change.tuned)]:
        yield (
            f"The fine-tune's config differs in {wording.listing(fields)}. `regraft apply` restores that; "
            "stock PEFT runs the adapter under the base's config."
        )
