"""`regraft adapter check`."""

import os

from regraft.adapters.adapter import Adapter, read_adapter
from regraft.checkpoint.folders import ADAPTER_CONFIG, open_checkpoint
from regraft.checkpoint.locations import locate
from regraft.engine.digests import hash_jobs, table_of
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.inputs import Model, open_model
from regraft.lora.editing.values import value_faults, value_warnings
from regraft.lora.results import CheckResult
from regraft.options import PathLike

RUNTIMES = ("vllm", "llama.cpp")


def adapter_check(
    base: PathLike,
    adapter: PathLike,
    *,
    runtime: str | None = None,
    workers: int | None = None,
    trust_remote_code: bool = False,
) -> CheckResult:
    """Check an adapter's structure, its values, and that this is its base.

    Args:
        base: The model to check it against.
        adapter: A PEFT LoRA.
        runtime: `"vllm"` or `"llama.cpp"`: also report what that would refuse or ignore. It is `--for` in the command.
        workers: The number of threads.
        trust_remote_code: Run the model's own code to learn its module names.
    """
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
        if runtime or not _is_as_it_was_bound(runner, model, lora):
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


def _is_as_it_was_bound(runner: Runner, model: Model, adapter: Adapter) -> bool:
    """The usual case, settled by hashing alone: importing the model's class would take longer than reading it."""
    sidecar, base = adapter.sidecar, model.base
    if sidecar.base is None or sidecar.patch or model.adapters or any(adapter.config.unmergeable()):
        return False
    return (
        sidecar == sidecar.sealed(adapter.checkpoint.tensors, adapter.checkpoint.json(ADAPTER_CONFIG), base.config)
        and base.tensors.keys() == sidecar.base.fingerprint.tensors.keys()
        and table_of(runner, base.tensors) == sidecar.base.fingerprint
    )
