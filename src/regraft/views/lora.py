"""The results of the LoRA operations, for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.lora.results import ApplyResult, ExtractResult, PatchSummary, RewriteResult
from regraft.views.checks import side_facts
from regraft.views.fits import fit_facts, fit_tables
from regraft.views.text import facts, names, next_step, span, text, weights_files, whole_size, wrote


def show_extract(result: ExtractResult) -> Iterator[RenderableType]:
    carried = names(result.carried)
    if result.dry_run:
        yield text(
            f"Dry run: an adapter from {result.base} to {result.tuned} can be written to {result.output}", "bold"
        )
        rows = [("to compare", wording.count(result.compared, "tensor")), ("ranks, size", "not known until compared")]
        yield facts(
            [
                *rows,
                *fit_facts(result.fit),
                ("stored whole", carried),
                ("task", result.task_type),
                *side_facts(result.sides),
            ]
        )
        return
    yield text(f"{result.tuned} is {result.verdict}", "bold")
    yield facts(
        [
            ("wrote", f"{result.output}: {whole_size(result.size or 0)}, {result.parameters:,} parameters"),
            *fit_facts(result.fit),
            ("factored", factored(result)),
            ("weight error", _errors(result)),
            ("patch", _patch(result.patch)),
            ("stored whole", carried),
            ("also carried", wording.listing(result.sides.changed)),
            ("task", result.task_type),
        ]
    )
    yield from fit_tables(result.fit)
    yield next_step("apply", result.base, result.output, "-o", "merged")


def show_apply(result: ApplyResult) -> Iterator[RenderableType]:
    yield wrote(result.output, weights_files(result.size, result.dtype, result.shards), dry_run=result.dry_run)
    merged = wording.count(len(result.merged), "tensor") + (f", at scale {result.scale:g}" if result.scale != 1 else "")
    lost = result.lost_to_rounding
    yield facts(
        [
            ("merged", merged),
            ("exact", "it matches the fine-tune's fingerprint" if result.exact else None),
            ("rounding", f"puts the change off by {wording.percent(lost)}" if lost else None),
            ("replaced", names(result.replaced)),
            ("dropped", names(result.dropped)),
            ("only rounded", wording.count(result.rounded, "tensor") if result.rounded else None),
            ("copied", wording.count(result.copied, "tensor")),
        ]
    )
    if not result.dry_run:
        yield next_step("verify", result.output)


def factored(result: ExtractResult | RewriteResult) -> str | None:
    ranks = sorted(module.rank for module in result.modules)
    return f"{wording.count(len(ranks), 'module')} at rank {span(map(str, ranks))}" if ranks else None


def _errors(result: ExtractResult) -> str | None:
    if result.error is None or result.worst_error is None:
        return None
    worst = f"{wording.percent(result.worst_error)} ({result.worst_module})"
    line = f"{wording.percent(result.error)} of the change; worst {worst}"
    if all(module.within_rounding for module in result.modules):
        return f"{line}\nno more than the rounding in the fine-tune's weights"
    return line


def _patch(patch: PatchSummary | None) -> str | None:
    if patch is None:
        return None
    share = wording.percent(patch.corrected / max(patch.elements, 1))
    return f"{wording.size(patch.size)}, for the {share} of elements that the factors miss"
