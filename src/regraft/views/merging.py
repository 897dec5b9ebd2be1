"""The result of a merge, for the terminal."""

import re
from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.merging.results import MergeResult, TensorPlan, TensorSource, Values
from regraft.views.text import facts, names, next_step, text

_PREDICTS_FROM_TEXT = re.compile(r"LM$|LMHead|ConditionalGeneration|(Sequence|Token)Classification")


def show_merge(result: MergeResult) -> Iterator[RenderableType]:
    marks = {model: f"#{number}" for number, model in enumerate(result.models, 1)}
    contents = f"{wording.size(result.size)} of {result.dtype} in {wording.count(result.shards, 'weights file')}"
    yield text(f"{'Dry run: would write' if result.dry_run else 'Wrote'} {result.output}: {contents}", "bold")
    yield facts(_summary(result, marks if result.dry_run else {}))
    if result.dry_run:
        yield ""
        yield facts((plan.name, _recipe_of(plan, marks)) for plan in result.tensors)
    else:
        command = "compare" if _PREDICTS_FROM_TEXT.search(result.architecture or "") else "diff"
        yield next_step(command, result.files_from, result.output)


def _summary(result: MergeResult, marks: dict[str, str]) -> list[tuple[str, str | None]]:
    merged, copied = ([plan.name for plan in result.tensors if plan.action == own] for own in ("merged", "copied"))
    models = (f"{marks.get(own, '')} {own}{' (the base)' * (own == result.base)}".lstrip() for own in result.models)
    return [
        ("models", "\n".join(models)),
        ("merged", f"{wording.count(len(merged), 'tensor')}, by {result.method}" if merged else None),
        ("copied", names(copied)),
        ("dropped", names(result.dropped)),
        ("side files", f"from {result.files_from}"),
        ("memory", f"{wording.size(result.memory)} is enough" if result.dry_run else None),
    ]


def _recipe_of(plan: TensorPlan, marks: dict[str, str]) -> str:
    def shown(source: TensorSource) -> str:
        origin = marks.get(source.model, source.model) + f" {source.tensor}" * (source.tensor != plan.name)
        return f"{origin} ({_listed(source.parameters)})" if source.parameters else origin

    line = "copy of " * (plan.action == "copied") + " + ".join(map(shown, plan.sources))
    line += f" on {shown(plan.base)}" if plan.base else ""
    return f"{line}; {_listed(plan.parameters)}" if plan.parameters else line


def _listed(values: Values) -> str:
    return ", ".join(
        f"{name} {str(own).lower() if isinstance(own, bool) else f'{own:.4g}'}" for name, own in values.items()
    )
