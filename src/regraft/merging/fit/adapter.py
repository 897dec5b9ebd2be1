"""`adapter combine --text`: a fitted merge whose every change stays within one rank of the base."""

from collections.abc import Sequence
from dataclasses import replace

from regraft.adapters.adapted import Adapted
from regraft.adapters.adapter import Adapter, Factors
from regraft.adapters.merge import apply_adapter
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.fitting.distill import Distillation
from regraft.fitting.fit import fit
from regraft.fitting.forms import LowRank
from regraft.fitting.regression import Regression
from regraft.fitting.results import FitReport
from regraft.merging.fit.teachers import teachers_for
from regraft.merging.recipes.fitting import LEVELS, FitOptions, TeacherText
from regraft.models.view import own_view
from regraft.tensors.value import Value
from regraft.workspace import Workspace


def fit_adapter(
    work: Workspace,
    base: Checkpoint,
    adapters: Sequence[Adapter],
    texts: Sequence[TeacherText],
    options: FitOptions,
    start: Adapter,
    rank: int,
) -> tuple[dict[str, Factors], dict[str, Value], FitReport]:
    """Return what replaces the factors and the whole tensors of `start`, by its names for them and at scale 1."""

    def applied(adapter: Adapter, label: str) -> Checkpoint:
        result = apply_adapter(work.runner, work.classes, base, adapter, any_base=work.any_base)
        work.warnings += result.checkpoint.warnings
        return replace(result.checkpoint, label=label)

    checkpoints = {adapter.label: applied(adapter, adapter.label) for adapter in adapters} | {base.label: base}
    view = own_view(work.runner, work.classes, applied(start, "the combined adapter"))
    paths, keys = ({value: name for name, value in named.items()} for named in (start.factors, start.whole))
    adapted = {name: one for name, one in view.tensors.items() if isinstance(one, Adapted) and one.factors in paths}
    adapted = {name: one for name, one in adapted.items() if not one.form.is_stack}
    whole = {name: keys[value] for name, value in view.tensors.items() if value in keys and len(value.spec.shape) == 2}
    dtype = next((value.factors.a.spec.dtype for value in adapted.values()), "float32")
    mean = LowRank(view, {name: value.base for name, value in adapted.items()}, dtype, rank, whole)
    teachers = teachers_for(work, view.checkpoint, texts, checkpoints, options)
    fitted = fit(work, mean, teachers, [Regression(), Distillation()][: LEVELS.index(options.level)], keeps_skills=True)
    parts = fitted.form.parts
    factors = {paths[adapted[name].factors]: one.factors for name, one in parts.items() if isinstance(one, Adapted)}
    return factors, {whole[name]: value for name, value in parts.items() if name in whole}, fitted.report
