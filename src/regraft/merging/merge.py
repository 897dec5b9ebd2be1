"""The planner behind `merge`."""

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.sidefiles import SideFiles
from regraft.engine.rounding import estimated_loss, loss_warning
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.fitting.results import FitReport
from regraft.merging.alignment.side_files import carries_temperatures
from regraft.merging.blend import MergedModel
from regraft.merging.card import model_card
from regraft.merging.merged import lost_to_rounding, with_tallies
from regraft.merging.merger import Merger
from regraft.merging.recipes.repeat import changed_files
from regraft.merging.results import MergeResult
from regraft.workspace import Workspace

_RECIPE_FILE = "mergekit_config.yml"


def plan_merge(
    work: Workspace, merger: Merger, model: MergedModel, files: SideFiles, *, before_fit: bool = False
) -> Plan:
    """Plan the output with these further files, and refuse it if it cannot be written within the memory."""
    output = model.checkpoint
    tensors, lead = with_tallies(output.tensors), merger.parents.models[merger.aligned.lead].base
    plan = Plan.for_model(tensors, {**output.files, **files}, merger.options.shard_size, like=lead)
    work.require_memory_to_write("The merge", plan, before_fit=before_fit)
    return plan


def publish_merge(
    work: Workspace, merger: Merger, model: MergedModel, recipe: str | None = None, fit: FitReport | None = None
) -> MergeResult:
    """Write a merged model with its card and its receipt. A dry run only checks.

    `recipe` is the one that a fit chose, in place of the one that was asked for.
    """
    output, parents, recipe = model.checkpoint, merger.parents, recipe or merger.request.text
    work.notes += output.notes
    work.warnings += output.warnings
    if stale := [name for name in parents.merged if carries_temperatures(parents.models[name].base)]:
        work.warnings.append(
            f"The temperatures fitted for {wording.listing(stale)} are stale for the merged weights. "
            "`regraft soup` averages and refits them in one step."
        )
    card = model_card(model.recipe.method.name, parents, merger.names.typed, recipe, output.config, fit)
    files = {sidefiles.CARD: card}
    if fit and not fit.changed:
        files[_RECIPE_FILE] = recipe.encode(errors="replace")
    plan = plan_merge(work, merger, model, files)
    result = MergeResult(
        output=work.target.label,
        dry_run=work.dry_run,
        method=model.recipe.method.name,
        models=list(parents.merged),
        base=parents.base,
        files_from=merger.aligned.files_from,
        architecture=output.declared_class,
        recipe=recipe,
        dtype=model.dtype,
        size=plan.nbytes,
        shards=plan.shards,
        memory=work.runner.budget.enough_for(plan.need),
        tensors=model.plans,
        dropped=[entry.tensor for entry in model.account if entry.action == "dropped"],
        spared=model.spared,
        fit=fit,
    )
    options = merger.options.model_dump()
    if work.dry_run:
        return work.publish(plan, model.account, result, options, model.named)
    written = work.write(plan)
    require_unchanged(work, merger)
    # Fitted weights are judged as they are saved, and only the others would be in this estimate.
    lost = None if fit and fit.changed else lost_to_rounding(written.tallies)
    if lost is None and not fit and any(parent.unrounded for parent in merger.aligned.models.values()):
        lost = estimated_loss(work.runner, model.unrounded)  # The merge changed nothing, but an adapter did.
    work.warnings += loss_warning(lost, merger.dtype)
    result = result.model_copy(update={"lost_to_rounding": lost})
    return work.publish(written, model.account, result, options, model.named)


def require_unchanged(work: Workspace, merger: Merger) -> None:
    """Refuse to repeat a merge from its receipt if an input has changed since."""
    request = merger.request
    if request.earlier is None:
        return
    folders = [source.location.folder for model in merger.parents.models.values() for source in model.sources]
    inputs = request.earlier.inputs, work.describe_inputs()
    for before, now, folder in zip(*inputs, folders, strict=False):
        if changed := changed_files(request.earlier, before, now, folder):
            raise RegraftError(
                f"{now.source} has changed since {request.label} was written ({wording.listing(changed, 3)}). "
                "To merge the models as they are now, run the recipe in the model card."
            )
    was_read = [(entry.files, entry.fingerprint) for entry in request.earlier.inputs if entry.role == "text"]
    is_same_fit = merger.options.fit == request.options.fit
    for text in inputs[1]:
        if text.role == "text" and is_same_fit and (text.files, text.fingerprint) not in was_read:
            raise RegraftError(
                f"{text.source} has changed since {request.label} was written. "
                "To fit to the text as it is now, give the models and their --text again."
            )
