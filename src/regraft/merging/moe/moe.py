"""The planner behind `moe`."""

from collections.abc import Iterator, Sequence

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.job import Job, runs_of
from regraft.engine.writer import Plan
from regraft.formats.receipt import Entry
from regraft.merging.alignment.tokens import with_tokens_of
from regraft.merging.card import mixture_card
from regraft.merging.fit.request import TeacherText
from regraft.merging.fit.teachers import prepare_teachers
from regraft.merging.merger import Merger
from regraft.merging.moe.assembly import IN_MLP, Mixture, assemble, choose_family
from regraft.merging.moe.fitted import fit_mixture
from regraft.merging.moe.recipe import MoeRecipe
from regraft.merging.moe.results import ExpertFit, ExpertReport, MoeResult
from regraft.merging.moe.routers import routers_for
from regraft.models.view import ModelView, own_view
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace


def build_mixture(
    work: Workspace, recipe: MoeRecipe, merger: Merger, texts: Sequence[TeacherText], max_tokens: int
) -> MoeResult:
    """`merger` has opened the models, and its recipe is `recipe.mean`. `texts` is empty unless the gates are fitted."""
    names, base_name = recipe.model_names(merger.recipe), str(merger.parents.base)
    family = choose_family(recipe, merger.parents.models[base_name].base)
    aligned = merger.aligned
    base, experts = _view(work, aligned.models[base_name]), [_view(work, aligned.models[name]) for name in names]
    dtype = merger.options.dtype or recipe.dtype or base.checkpoint.dtype
    dense = base
    if texts:
        mean = merger.merge().checkpoint
        work.notes += mean.notes
        work.warnings += mean.warnings
        dense = _view(work, mean)
    mixture = assemble(work, recipe, family, dense, experts, dtype)
    plan = _plan(merger, mixture.checkpoint)
    work.require_memory("The mixture", plan.need)
    work.warnings += _doubts(recipe, names)

    shares: list[float | None] = [None] * len(names)
    fits: Sequence[ExpertFit | None] = [None] * len(names)
    is_refitted = False
    if not work.dry_run:
        plan.require_space(work.stage)
        shares = [_share_outside_mlps(work, base, expert) for expert in experts]
        if texts:
            key = merger.options.model_dump_json(), max_tokens, work.input_files
            checkpoints = {
                name: with_tokens_of(work, aligned.models[aligned.lead], aligned.models[name]) for name in names
            }
            teachers = prepare_teachers(
                work, dense.checkpoint, texts, checkpoints, max_tokens=max_tokens, probe_tokens=0, key=key
            )
            fitted = fit_mixture(work, mixture, teachers, refits=any(shares), key=key)
            mixture, fits, is_refitted = fitted.mixture, fitted.fits, fitted.has_refitted_attention
        else:
            mixture = mixture.with_parameters(routers_for(work, recipe, mixture, base))
            work.warnings += _dropped_changes(names, shares)
        plan = _plan(merger, mixture.checkpoint)

    result = MoeResult(
        output=work.target.label,
        dry_run=work.dry_run,
        architecture=family.class_name,
        base=base_name,
        experts=[
            ExpertReport(model=name, is_shared=number == len(recipe.routed), outside_mlps=share, fit=fit)
            for number, (name, share, fit) in enumerate(zip(names, shares, fits, strict=True))
        ],
        experts_per_token=recipe.experts_per_token,
        gate_mode=recipe.gate_mode,
        shared_layers="fitted" if is_refitted else "mean" if texts else "base",
        recipe=merger.request.text,
        dtype=dtype,
        size=plan.nbytes,
        shards=plan.shards,
    )
    options = merger.options.model_dump() | {"max_tokens": max_tokens}
    named = [model.tensors for model in aligned.models.values()]
    return work.publish(plan, _account(merger, mixture, is_mean=bool(texts)), result, options, named)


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


def _dropped_changes(names: Sequence[str], shares: Sequence[float | None]) -> Iterator[str]:
    if lost := {
        name: f"{wording.percent(share)} for {name}" for name, share in zip(names, shares, strict=True) if share
    }:
        yield (
            "Attention, norms and embeddings are the base's, so a part of each expert's change is dropped: "
            f"{wording.listing(lost.values(), 8)}. Give each expert a `text` to fit those layers and the routers."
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


def _account(merger: Merger, mixture: Mixture, *, is_mean: bool) -> list[Entry]:
    held = dict.fromkeys(name for model in merger.aligned.models.values() for name in model.tensors)
    entries = []
    for name in (stored := mixture.checkpoint.tensors):
        if name not in held:
            entries.append(Entry(tensor=name, action="added"))
        elif is_mean:
            entries.append(Entry(tensor=name, action="merged"))
        else:
            entries.append(Entry(tensor=name, action="copied", reason="It is the base's. The experts' are dropped."))
    for name in (name for name in held if name not in stored):
        if IN_MLP.fullmatch(name):
            entries.append(Entry(tensor=name, action="replaced", reason="Each expert's has a new name in the output."))
        else:
            entries.append(Entry(tensor=name, action="dropped", reason="The mixture has no place for it."))
    return [*entries, *merger.aligned.dropped]
