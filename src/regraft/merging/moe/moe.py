"""The planner behind `moe`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Unrounded
from regraft.engine.job import Job, runs_of
from regraft.engine.rounding import for_saving
from regraft.engine.writer import Plan
from regraft.formats.jsonfiles import Json
from regraft.formats.receipt import Entry
from regraft.merging.card import mixture_card
from regraft.merging.fit.teachers import teachers_for
from regraft.merging.merger import Merger
from regraft.merging.moe.assembly import IN_MLP, Mixture, MoeFamily, assemble, choose_family
from regraft.merging.moe.fitted import fit_mixture
from regraft.merging.moe.recipe import FITTED, MoeRecipe
from regraft.merging.moe.results import ExpertReport, MoeResult
from regraft.merging.moe.routers import routers_for
from regraft.merging.recipes.fitting import FitOptions, TeacherText
from regraft.models.view import ModelView, own_view
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace


def build_mixture(
    work: Workspace, recipe: MoeRecipe, merger: Merger, texts: Sequence[TeacherText], fitting: FitOptions
) -> MoeResult:
    """`merger` has opened the models, and its recipe is `recipe.mean`. `texts` is empty unless the gates are fitted."""
    names, base_name = recipe.model_names(merger.recipe), str(merger.parents.base)
    family = choose_family(recipe, merger.parents.models[base_name].base)
    aligned, mean = merger.aligned, _mean(work, merger, base_name, merger.options.dtype or recipe.dtype)
    work.notes += mean.notes
    work.warnings += mean.warnings
    dense, base = _view(work, mean), _view(work, aligned.runnable(base_name))
    experts = [_view(work, aligned.models[name]) for name in names]
    mixture = assemble(work, recipe, family, dense, experts)
    plan = _plan(merger, mixture.checkpoint)
    work.require_memory_to_write("The mixture", plan, before_fit=bool(texts))
    work.notes += _on_routing(recipe, family, mixture)
    work.warnings += [*_doubts(recipe, names), *_unlike_in_llama_cpp(family, mixture.checkpoint.config)]

    shares: list[float | None] = [None] * len(names)
    routed: Sequence[float | None] = [None] * len(names)
    report = None
    if not work.dry_run:
        plan.require_space(work.stage)
        shares = [_share_outside_mlps(work, base, expert) for expert in experts]
    if texts:
        parents = {name: aligned.runnable(name) for name in names}
        teachers = teachers_for(work, dense.checkpoint, texts, parents, fitting)
        fitted = fit_mixture(work, mixture, teachers, refits=work.dry_run or any(shares))
        mixture, report, routed = fitted.mixture, fitted.report, fitted.routed
    elif not work.dry_run:
        mixture = mixture.with_parameters(routers_for(work, recipe, mixture, base))
        work.warnings += _idle_routers(recipe, names, shares)
    plan = _plan(merger, mixture.checkpoint)
    is_refitted = bool(report and report.steps and report.final.name in ("layers", "full"))

    result = MoeResult(
        output=work.target.label,
        dry_run=work.dry_run,
        architecture=family.class_name,
        base=base_name,
        experts=[
            ExpertReport(model=name, is_shared=number == len(recipe.routed), outside_mlps=share, routed=chosen)
            for number, (name, share, chosen) in enumerate(zip(names, shares, routed, strict=True))
        ],
        experts_per_token=recipe.experts_per_token,
        gate_mode=recipe.gate_mode,
        shared_layers="fitted" if is_refitted else "mean",
        recipe=merger.request.text,
        dtype=mixture.dtype,
        size=plan.nbytes,
        shards=plan.shards,
        fit=report,
    )
    options = merger.options.model_dump() | {"max_tokens": fitting.max_tokens, "context": fitting.context}
    named = [model.tensors for model in aligned.models.values()]
    return work.publish(plan, _account(merger, mixture), result, options, named)


def _mean(work: Workspace, merger: Merger, base_name: str, dtype: str | None) -> Checkpoint:
    """The mean of the routed experts, in the base's dtypes unless those would lose its change."""
    model, base = merger.unrounded(), merger.aligned.models[base_name]
    narrow = (
        name for name in model.checkpoint.tensors.keys() & base.tensors.keys() if base.saved_spec(name).itemsize < 4
    )
    unrounded = {
        name: Unrounded(base.saved_spec(name).dtype, model.origins.get(name, ()))
        for name in narrow
        if model.checkpoint.tensors[name].spec.dtype == "float32"
    }
    return for_saving(work.runner, replace(model.checkpoint, unrounded=unrounded), dtype)


def _view(work: Workspace, checkpoint: Checkpoint) -> ModelView:
    return own_view(work.runner, work.classes, checkpoint)


def _plan(merger: Merger, output: Checkpoint) -> Plan:
    card = mixture_card(merger.parents, merger.names.typed, merger.request.text, output.config)
    return Plan.for_model(output.tensors, {**output.files, sidefiles.CARD: card}, merger.options.shard_size)


def _doubts(recipe: MoeRecipe, names: Sequence[str]) -> Iterator[str]:
    if len(set(names)) == 1 and not any(expert.noise_scale for expert in recipe.experts):
        yield f"Every expert is {names[0]}, so until it is trained the mixture is only a larger copy of that model."
    if recipe.shared and recipe.shared.residual_scale == 1:
        yield (
            "A shared expert's output is added to that of the routed ones, so each MLP's becomes up to twice as large. "
            "Give it a residual_scale such as 0.1, or 0 if the mixture is to be trained."
        )


def _on_routing(recipe: MoeRecipe, family: MoeFamily, mixture: Mixture) -> Iterator[str]:
    if mixture.needs_decisive_routers and recipe.experts_per_token > 1 and recipe.gate_mode != FITTED:
        yield (
            f"llama.cpp does not normalise the weights of a {family.class_name}'s chosen experts, so the routers give "
            "nearly all of it to their first choice. experts_per_token: 1 computes the same in less time."
        )


def _unlike_in_llama_cpp(family: MoeFamily, config: Json) -> Iterator[str]:
    if not family.normalises and (config.get("rope_parameters") or {}).get("rope_type") == "llama3":
        yield (
            f"llama.cpp runs a {family.class_name} without Llama 3's scaling of the rope. For llama.cpp, take out "
            "shared_experts and architecture, which gives a Mixtral."
        )


def _idle_routers(recipe: MoeRecipe, names: Sequence[str], shares: Sequence[float | None]) -> Iterator[str]:
    is_plain = all(expert.noise_scale == 0 and expert.residual_scale == 1 for expert in recipe.experts)
    if is_plain and len(set(names)) > 1 and any(shares) and all(share in (None, 1) for share in shares):
        yield (
            "No expert has changed an MLP, so the routers have nothing to choose, and the mixture computes the "
            "experts' mean. `regraft merge` gives that in a dense model's size, and with --text keeps more skills."
        )


def _share_outside_mlps(work: Workspace, base: ModelView, expert: ModelView) -> float | None:
    jobs = {
        (name, run): Job(_squared_distance, (old, new, run), sum(map(len, run)) * new.spec.itemsize)
        for name, old in base.tensors.items()
        if (new := expert.tensors.get(name, old)) != old and new.spec.shape == old.spec.shape and name not in base.ties
        for run in runs_of(old.spec.blocks())
    }
    distances = work.runner.run_keyed(f"Comparing {expert.checkpoint.label}", jobs)
    outside = sum(distance for (name, _), distance in distances.items() if not IN_MLP.fullmatch(name))
    return outside / total if (total := sum(distances.values())) else None


def _squared_distance(reader: Reader, old: Value, new: Value, blocks: tuple[range, ...]) -> float:
    changes = (new.read(reader, block).cpu().float() - old.read(reader, block).cpu() for block in blocks)
    return sum(float(change.square_().sum()) for change in changes)


def _account(merger: Merger, mixture: Mixture) -> list[Entry]:
    held = dict.fromkeys(name for model in merger.aligned.models.values() for name in model.tensors)
    entries = []
    for name in (stored := mixture.checkpoint.tensors):
        if name not in held:
            entries.append(Entry(tensor=name, action="added"))
        else:
            entries.append(Entry(tensor=name, action="merged"))
    for name in (name for name in held if name not in stored):
        if IN_MLP.fullmatch(name):
            entries.append(Entry(tensor=name, action="replaced", reason="Each expert's has a new name in the output."))
        else:
            entries.append(Entry(tensor=name, action="dropped", reason="The mixture has no place for it."))
    return [*entries, *merger.aligned.dropped]
