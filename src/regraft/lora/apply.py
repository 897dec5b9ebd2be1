"""The planner behind `apply`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from regraft import wording
from regraft.adapters.adapted import CHANGE, LOST, TalliedCast
from regraft.adapters.adapter import Adapter
from regraft.adapters.bitsandbytes import trained_base_as
from regraft.adapters.merge import Applied, apply_adapter
from regraft.adapters.rebuild import unlike_the_fine_tune
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.rounding import for_saving, loss_warning
from regraft.engine.writer import Plan, Tallies
from regraft.errors import RegraftError
from regraft.lora.results import ApplyResult
from regraft.models.identity import fingerprint
from regraft.models.view import ModelView, own_view, unchecked_warning, view_of
from regraft.tensors.spec import DTypeRule
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_IF_QLORA = "If it was trained in 4 or 8 bits (QLoRA), only --base-as gives the model that was trained."


@dataclass(frozen=True)
class ApplyOptions:
    scale: float
    dtype: str | None
    base_as: str | None
    shard_size: int


def plan_application(work: Workspace, base: Checkpoint, adapter: Adapter, options: ApplyOptions) -> Applied:
    return apply_adapter(
        work.runner,
        work.classes,
        base,
        adapter,
        strength=options.scale,
        base_as=options.base_as,
        any_base=work.any_base,
        tallied=True,
    )


def publish_application(
    work: Workspace, base: Checkpoint, adapter: Adapter, options: ApplyOptions, applied: Applied
) -> ApplyResult:
    output = for_saving(work.runner, applied.checkpoint, options.dtype)
    plan = Plan.for_model(_tallied(applied, output), output.files, options.shard_size, like=base)
    work.require_memory_to_write(f"Applying {adapter.label}", plan)
    result = _preview(work, base, adapter, options, applied, output, plan)
    recorded = vars(options) | {"any_base": work.any_base, "device": work.runner.device}
    if work.dry_run:
        return work.publish(plan, applied.account, result, recorded)
    written = work.write(plan)
    saved, lost = replace(output, tensors=written.tensors), _lost_share(written.tallies)
    if applied.is_exact:
        _require_rebuilt(work, adapter, applied, applied.checkpoint if options.dtype else saved)
    measured = {
        "dry_run": False,
        "lost_to_rounding": lost,
        "fingerprint": fingerprint(work.runner, own_view(work.runner, work.classes, saved)).id,
        "exact": applied.is_exact and not options.dtype,
        "warnings": [*result.warnings, *loss_warning(lost, options.dtype)],
    }
    return work.publish(written, applied.account, result.model_copy(update=measured), recorded)


def _tallied(applied: Applied, output: Checkpoint) -> dict[str, Value]:
    """The output's tensors. Those that are merged and then rounded report what the rounding does."""
    tensors, exact = dict(output.tensors), applied.checkpoint.tensors
    for key in (entry.tensor for entry in applied.account if entry.action == "merged"):
        if tensors[key].spec != exact[key].spec and not applied.is_exact:
            tensors[key] = TalliedCast(tensors[key].spec, key, exact[key])
    return tensors


def _preview(
    work: Workspace,
    base: Checkpoint,
    adapter: Adapter,
    options: ApplyOptions,
    applied: Applied,
    output: Checkpoint,
    plan: Plan,
) -> ApplyResult:
    def named(action: str) -> list[str]:
        return [entry.tensor for entry in applied.account if entry.action == action]

    exact, view = applied.checkpoint, own_view(work.runner, work.classes, base)
    spared = [key for key in exact.tensors if DTypeRule(exact.dtype, options.dtype).spares(exact.saved_spec(key))]
    kept = _kept(view, adapter, applied, named("copied"))
    return ApplyResult(
        base=base.label,
        adapter=adapter.label,
        output=work.target.label,
        dry_run=True,
        scale=options.scale,
        dtype=output.dtype,
        size=plan.nbytes,
        shards=plan.shards,
        merged=named("merged"),
        replaced=named("replaced"),
        dropped=named("dropped"),
        copied=len(named("copied")),
        kept=kept,
        rounded=len(named("rounded")),
        bound=adapter.sidecar.base is not None,
        spared=spared,
        notes=[*output.notes, *_notes(adapter, options, applied, kept, spared)],
        warnings=[*output.warnings, *unchecked_warning(view)],
    )


def _kept(base: ModelView, adapter: Adapter, applied: Applied, copied: list[str]) -> list[str]:
    """The base's weights that training never saw: those that the class does not load, or that the fine-tune lacks."""
    patch = adapter.sidecar.patch
    if patch and applied.is_exact:
        in_fine_tune = set(patch.keys)
        return [key for key in copied if key not in in_fine_tune]
    return [key for key in copied if key in base.unknown and not base.architecture.is_stale(key)]


def _notes(
    adapter: Adapter, options: ApplyOptions, applied: Applied, kept: list[str], spared: list[str]
) -> Iterator[str]:
    placement = applied.placement
    whole = [*placement.replacements, *placement.token_rows, *adapter.extra, *adapter.components]
    if options.scale != 1 and whole:
        yield f"--scale changed only the low-rank part. These were replaced in full: {wording.listing(whole, 3)}."
    if options.scale != 1 and adapter.is_dora:
        yield "--scale multiplied the whole DoRA change, of magnitude and of direction alike."
    if adapter.files:
        yield f"Took {wording.listing(adapter.files)} from the adapter."
    if spared:
        yield f"--dtype spared what is stored wider than the rest: {wording.listing(spared, 3)}."
    if kept:
        yield f"Kept the base's {wording.listing(kept, 2)}, which the adapter has no change for."
    if adapter.sidecar.base is None:
        yield f"{adapter.label} is not bound, so nothing but its shapes says that this is its base."
    if _may_be_a_qlora(adapter, options, applied):
        yield _IF_QLORA


def _may_be_a_qlora(adapter: Adapter, options: ApplyOptions, applied: Applied) -> bool:
    """PEFT's files do not say how the base was loaded. Where there is a sign of it, the base has been rounded."""
    view = applied.placement.view
    is_settled = options.base_as or adapter.sidecar.base or trained_base_as(view.checkpoint, adapter)
    return not (is_settled or view.checkpoint.sources[0].decoded or view.architecture.unchecked)


def _require_rebuilt(work: Workspace, adapter: Adapter, applied: Applied, model: Checkpoint) -> None:
    assert adapter.sidecar.patch is not None
    view = view_of(work.runner, model, work.classes.like(model, applied.placement.view.architecture))
    if wrong := unlike_the_fine_tune(work.runner, adapter.sidecar.patch, view):
        raise RegraftError(
            f"{adapter.label} does not rebuild its fine-tune: {wording.listing(wrong, 3)} came out different. "
            "Its patch is damaged; download it again."
        )


def _lost_share(tallies: Tallies) -> float | None:
    change, lost = (sum(amount for (_, of), amount in tallies.items() if of == kind) for kind in (CHANGE, LOST))
    return math.sqrt(lost / change) if change else None
