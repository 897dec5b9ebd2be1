"""The fit behind `adapter combine --text`: a fitted merge whose every change stays within one rank of the base."""

from collections.abc import Sequence
from dataclasses import replace

from regraft.adapters.adapted import Adapted
from regraft.adapters.adapter import Adapter, Factors
from regraft.adapters.merge import apply_adapter
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checks.skills import FitReport
from regraft.merging.fit.layers import RankLimit
from regraft.merging.fit.request import FitOptions, TeacherText, step_titles
from regraft.merging.fit.student import Student
from regraft.merging.fit.teachers import prepare_teachers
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
        # An adapter that is used as one is never rounded into its base.
        result = apply_adapter(work.runner, work.classes, base, adapter, dtype="float32", any_base=work.any_base)
        work.warnings += result.checkpoint.warnings
        return replace(result.checkpoint, label=label)

    checkpoints = {adapter.label: applied(adapter, adapter.label) for adapter in adapters} | {base.label: base}
    mean = applied(start, "the combined adapter")
    weights = own_view(work.runner, work.classes, mean).tensors
    paths, keys = ({value: name for name, value in named.items()} for named in (start.factors, start.whole))
    adapted = {name: value for name, value in weights.items() if isinstance(value, Adapted) and value.factors in paths}
    whole = {name: keys[value] for name, value in weights.items() if value in keys}
    dtype = next((value.factors.a.spec.dtype for value in adapted.values()), "float32")
    limit = RankLimit({name: value.base for name, value in adapted.items()}, rank, dtype, whole)
    key = options.model_dump_json(), work.seed, rank, dtype, work.input_files
    teachers = prepare_teachers(work, mean, texts, checkpoints, max_tokens=options.max_tokens, probe_tokens=0, key=key)
    titles = step_titles("layers", options.level)
    with Student(work, mean, teachers, key=key, limit=limit) as student:
        student.begin(refits=True, must_distil=options.must_distil)
        student.refit_layers(titles["layers"], distils_next="full" in titles)
        if "full" in titles:
            student.distil(titles["full"])
        factors = {
            paths[adapted[name].factors]: value.factors
            for name, value in student.fitted.items()
            if isinstance(value, Adapted)
        }
        return (
            factors,
            {whole[name]: value for name, value in student.fitted.items() if name in whole},
            student.report(),
        )
