"""The result of a merge, for the terminal."""

import re
from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.merging.results import MergeResult, TensorPlan, TensorSource, Values
from regraft.views.fits import fit_facts, fit_summary, fit_tables
from regraft.views.text import TerminalOnly, facts, labelled, names, next_step, short_names, weights_files, wrote

_PREDICTS_FROM_TEXT = re.compile(r"LM$|LMHead|ConditionalGeneration|(Sequence|Token)Classification")


def show_merge(result: MergeResult) -> Iterator[RenderableType]:
    yield wrote(result.output, weights_files(result.size, result.dtype, result.shards), dry_run=result.dry_run)
    yield facts(_summary(result))
    if result.dry_run:
        yield ""
        called = dict(zip(result.models, short_names(result.models), strict=True))
        yield facts((plan.name, _recipe_of(plan, called)) for plan in result.tensors)
        return
    if result.fit:
        yield from fit_tables(result.fit)
        yield ""
    elif may_lose_skills(result):
        tip = "Skills may have been lost. To keep them, give each model a --text FILE of what it is for."
        yield TerminalOnly(labelled("tip", tip, "dim"))
    yield from _next_steps(result)


def may_lose_skills(result: MergeResult) -> bool:
    return bool(_PREDICTS_FROM_TEXT.search(result.architecture or "")) and len(result.models) > 1


def _next_steps(result: MergeResult) -> list[TerminalOnly]:
    if not _PREDICTS_FROM_TEXT.search(result.architecture or ""):
        return [next_step("diff", result.files_from, result.output)]
    if result.fit and result.fit.texts:  # The tables have compared it with each parent already.
        return [next_step("report", result.output)]
    parents = [model for model in result.models if model != result.base or len(result.models) <= 2]
    return [next_step("compare", parent, result.output) for parent in parents]


def _summary(result: MergeResult) -> list[tuple[str, str | None]]:
    copied = [plan.name for plan in result.tensors if plan.action == "copied"]
    merged = sum(plan.action != "copied" for plan in result.tensors)  # A fitted tensor was merged first.
    models = "\n".join(f"{model} (the base)" if model == result.base else model for model in result.models)
    lost = result.lost_to_rounding
    return [
        ("models", None if result.fit and result.fit.texts else models),
        *fit_facts(result.fit),
        ("merged", f"{wording.count(merged, 'tensor')}, by {result.method}" if merged else None),
        ("fit", fit_summary(result.fit) if result.fit else None),
        ("rounding", f"puts the change off by about {wording.percent(lost)}" if lost else None),
        ("copied", names(copied)),
        ("dropped", names(result.dropped)),
        ("side files", f"from {result.files_from}"),
        ("memory", f"{wording.size(result.memory)} is enough" if result.dry_run and not result.fit else None),
    ]


def _recipe_of(plan: TensorPlan, called: dict[str, str]) -> str:
    def shown(source: TensorSource) -> str:
        origin = called.get(source.model, source.model)
        if source.tensor != plan.name:
            origin = f"{origin} {source.tensor}"
        return f"{origin} ({_listed(source.parameters)})" if source.parameters else origin

    line = " + ".join(map(shown, plan.sources))
    if plan.action == "copied":
        line = f"copy of {line}"
    if plan.base:
        line = f"{line} on {shown(plan.base)}"
    return f"{line}; {_listed(plan.parameters)}" if plan.parameters else line


def _listed(values: Values) -> str:
    shown = {name: str(value).lower() if isinstance(value, bool) else f"{value:.4g}" for name, value in values.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items())
