"""`regraft adapter bind`."""

from regraft.checkpoint import sidefiles
from regraft.checkpoint.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from regraft.checkpoint.staging import Target, staged
from regraft.engine.digests import hash_jobs
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.receipt import Entry
from regraft.formats.sidecar import EXTRA_TENSORS, PATCH, SIDECAR, Binding
from regraft.inputs import open_adapter, open_model
from regraft.lora.editing.values import value_faults, value_warnings
from regraft.lora.results import BindResult
from regraft.options import PathLike
from regraft.provenance import describe_inputs


def adapter_bind(
    base: PathLike,
    adapter: PathLike,
    output: PathLike,
    *,
    any_base: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    trust_remote_code: bool = False,
) -> BindResult:
    """Copy an adapter, adding the fingerprint of its base. `apply` then refuses any other base.

    Args:
        base: The model that the adapter was trained on.
        adapter: A PEFT LoRA.
        output: The folder to write.
        any_base: Bind it even if it is bound to another base already.
        dry_run: Check that the adapter fits, and write nothing.
        overwrite: Replace an earlier output.
        workers: The number of threads.
        trust_remote_code: Run the model's own code to learn its module names.
    """
    model, lora = open_model(base, any_base=any_base), open_adapter(adapter)
    target = Target.checked(output, model.sources + lora.checkpoint.sources, overwrite=overwrite)
    summary = f"{lora.label} cannot be bound to {model.label}"
    with Runner(workers) as runner:
        with runner.ahead(hash_jobs(model.base.tensors.values())):
            runner.use_torch("cpu")
            from regraft.engine.writer import Plan, write
            from regraft.lora.editing.examining import examine
            from regraft.models.classes import Classes
            from regraft.models.identity import fingerprint, identify

        classes = Classes(trust_remote_code)
        checkpoint = model.checkpoint(runner, classes)
        found = examine(runner, classes, checkpoint, lora)
        refuse_if([*found.faults, *value_faults(runner, lora)], summary)
        sidecar, view = lora.sidecar, found.placement.view
        warnings = [*found.warnings, *value_warnings(lora)]
        binding = Binding(fingerprint=fingerprint(runner, view), source=model.label)
        if sidecar.base and found.identity and not found.identity.matches:
            if not any_base:
                raise RegraftError(
                    summary, [f"{found.identity.problem(sidecar.base)} Pass --any-base to bind it anew."]
                )
            warnings.append(f"It was bound to another base{', and its patch was dropped' if sidecar.patch else ''}.")
            sidecar = sidecar.model_copy(update={"patch": None})
        elif sidecar.base:
            binding = binding.model_copy(update={"label": sidecar.base.label})
        sidecar = sidecar.model_copy(
            update={"base": binding, "model_class": view.architecture.class_name, "live": None}
        )
        inputs = describe_inputs(runner, "base", checkpoint, identify(runner, classes, checkpoint))
        result = BindResult(
            base=model.label,
            adapter=lora.label,
            output=target.label,
            dry_run=dry_run,
            fingerprint=binding.fingerprint.id,
            notes=[*lora.checkpoint.notes, *found.placement.notes],
            warnings=warnings,
        )
        if dry_run:
            return result

        tensors = lora.checkpoint.tensors
        sidecar = sidecar.sealed(tensors, lora.checkpoint.json(ADAPTER_CONFIG), checkpoint.config)
        weights = {ADAPTER_WEIGHTS: tensors} | ({EXTRA_TENSORS: lora.extra} if lora.extra else {})
        weights |= {PATCH: lora.corrections} if sidecar.patch else {}
        # The weights are the same, so the model card still holds.
        card = lora.checkpoint.sources[0].location.folder / sidefiles.CARD
        files = {**lora.checkpoint.files, SIDECAR: sidecar.as_file()} | ({card.name: card} if card.is_file() else {})
        with staged(target) as stage:
            written = write(runner, stage, Plan(weights, files))
            inputs += describe_inputs(runner, "adapter", lora.checkpoint)
            account = [Entry(tensor=key, action="copied") for key in (*tensors, *lora.extra)]
            written.publish("adapter bind", {"any_base": any_base}, inputs, account, result)
        return result
