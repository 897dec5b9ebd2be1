"""The `regraft adapter` commands."""

import os
from collections.abc import Sequence
from typing import Annotated

import regraft
from regraft.errors import RegraftError, refuse_if
from regraft.options import (
    AUTO,
    Adapter,
    Argument,
    Base,
    Device,
    DryRun,
    FactorDType,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Portable,
    Switch,
    TrustRemoteCode,
    Workers,
    command,
    parse_weights,
)

RUNTIMES = ("vllm", "llama.cpp")


@command("regraft adapter combine style/ toxic/ --weights 1,-0.5 -o combined/")
def adapter_combine(
    adapters: Annotated[Sequence[PathLike], Argument("ADAPTER...", "PEFT LoRAs for one base.", repeats=True)],
    output: Output,
    *,
    weights: Annotated[str | Sequence[float] | None, Option("W,W...", "One for each adapter; 1 by default.")] = None,
    rank: Annotated[int | None, Option("N", "Cut the sum down to this rank.")] = None,
    dtype: FactorDType = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
) -> "regraft.RewriteResult":
    """Write the exact weighted sum of adapters, as an adapter."""
    from regraft.lora.editing.rewriting import rewrite_adapters

    if isinstance(adapters, str | os.PathLike) or not adapters:
        raise RegraftError("adapter combine takes a list of adapters.")
    numbers = parse_weights(weights, len(adapters))
    return rewrite_adapters(
        "adapter combine",
        adapters,
        numbers,
        output,
        rank,
        None,
        False,
        dtype,
        dry_run,
        overwrite,
        device,
        workers,
        memory,
    )


@command("regraft adapter resize adapter/ --energy 0.95 -o smaller/")
def adapter_resize(
    adapter: Adapter,
    output: Output,
    *,
    rank: Annotated[int | None, Option("N", "The most that any module keeps.")] = None,
    energy: Annotated[float | None, Option("X", "Or: the share of its energy that each keeps.")] = None,
    portable: Portable = False,
    dtype: FactorDType = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
) -> "regraft.RewriteResult":
    """Write an adapter at a lower rank, or in the form that every runtime reads."""
    from regraft.lora.editing.rewriting import rewrite_adapters

    if rank is not None and energy is not None:
        raise RegraftError("Give --rank or --energy, not both.")
    if rank is None and energy is None and not portable and dtype is None:
        raise RegraftError("There is nothing to do. Give --rank, --energy, --portable or --dtype.")
    if energy is not None and not 0 < energy <= 1:
        raise RegraftError(f"--energy must be above 0 and at most 1, such as 0.95, not {energy}.")
    return rewrite_adapters(
        "adapter resize",
        [adapter],
        [1.0],
        output,
        rank,
        energy,
        portable,
        dtype,
        dry_run,
        overwrite,
        device,
        workers,
        memory,
    )


@command("regraft adapter bind base/ adapter/ -o bound/")
def adapter_bind(
    base: Base,
    adapter: Adapter,
    output: Output,
    *,
    any_base: Annotated[bool, Switch("Bind it even if it is bound to another base.")] = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    workers: Workers = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.BindResult":
    """Copy an adapter, adding the fingerprint of its base."""
    from regraft.checkpoint import sidefiles
    from regraft.checkpoint.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
    from regraft.checkpoint.staging import Target, staged
    from regraft.engine.digests import hash_jobs
    from regraft.engine.runner import Runner
    from regraft.formats.receipt import Entry
    from regraft.formats.sidecar import EXTRA_TENSORS, PATCH, SIDECAR, Binding
    from regraft.inputs import open_adapter, open_model
    from regraft.lora.editing.values import value_faults, value_warnings
    from regraft.lora.results import BindResult
    from regraft.provenance import describe_inputs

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


@command("regraft adapter check base/ adapter/ --for vllm")
def adapter_check(
    base: Base,
    adapter: Adapter,
    *,
    runtime: Annotated[
        str | None, Option("vllm|llama.cpp", "Also say what this would refuse or ignore.", flag="--for")
    ] = None,
    workers: Workers = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.CheckResult":
    """Check an adapter's structure, its values, and that BASE is its base. Exits with 1 on a fault."""
    from regraft.adapters.adapter import read_adapter
    from regraft.checkpoint.folders import ADAPTER_CONFIG, open_checkpoint
    from regraft.checkpoint.locations import locate
    from regraft.engine.digests import hash_jobs
    from regraft.engine.runner import Runner
    from regraft.inputs import open_model
    from regraft.lora.editing.check import is_as_it_was_bound
    from regraft.lora.editing.values import value_faults, value_warnings
    from regraft.lora.results import CheckResult

    runtime = runtime and runtime.lower()
    if runtime not in (None, *RUNTIMES):
        raise RegraftError(f"--for must be {' or '.join(RUNTIMES)}, not {runtime!r}.")
    model, location = open_model(base), locate(adapter, prefer_adapter=True)
    blank = CheckResult(base=model.label, adapter=os.fspath(adapter), runtime=runtime, ok=True, faults=[])
    try:
        lora = read_adapter(open_checkpoint(location, prefer_adapter=True))
    except RegraftError as error:
        if not (location.folder / ADAPTER_CONFIG).exists():
            raise
        return blank.model_copy(update={"ok": False, "faults": list(error.problems or [error.summary])})

    binding = lora.sidecar.base
    notes, warnings, differing = list(lora.checkpoint.notes), list(value_warnings(lora)), []
    if binding is None:
        warnings.append("It is not bound, so any base with these shapes would pass. `regraft adapter bind` binds it.")
    with Runner(workers) as runner:
        faults = list(value_faults(runner, lora))
        if runtime or not is_as_it_was_bound(runner, model, lora):
            with runner.ahead(hash_jobs(model.base.tensors.values() if binding else ())):
                runner.use_torch("cpu")
                from regraft.lora.editing.examining import examine
                from regraft.lora.editing.runtimes import objections
                from regraft.models.classes import Classes

            classes = Classes(trust_remote_code)
            found = examine(runner, classes, model.checkpoint(runner, classes), lora)
            faults += found.faults
            notes += found.placement.notes
            warnings += found.warnings
            if binding and found.identity:
                differing = found.identity.differing
                faults += [found.identity.problem(binding)] * bool(differing)
                notes += found.identity.notes
            for is_fault, message in objections(runner, runtime, lora, found.placement) if runtime else ():
                (faults if is_fault else warnings).append(message)
    outcome = {"ok": not faults, "faults": faults, "bound": binding is not None, "differing": differing}
    return blank.model_copy(update=outcome | {"notes": notes, "warnings": warnings})
