"""`adapter check` and `adapter bind`: everything that can be wrong between an adapter and a base.

The usual check is settled by hashing alone, so whatever needs torch is imported where it is used.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

from regraft import wording
from regraft.adapters.adapter import Adapter, AdapterFiles, is_adapter, plan_folder
from regraft.adapters.peft import BASE_NAME, hub_name, naming_base
from regraft.adapters.reading import read_adapter
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.folders import ADAPTER_CONFIG, open_checkpoint
from regraft.checkpoint.locating import locate
from regraft.checkpoint.settings import settings_to_bind
from regraft.checkpoint.sidefiles import SideFiles
from regraft.engine.digests import block_hashes, table_of
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.lora.results import BindResult, CheckResult
from regraft.options import PathLike
from regraft.tensors.value import Stored
from regraft.workspace import Workspace

if TYPE_CHECKING:
    from regraft.adapters.binding import Identity
    from regraft.adapters.placement import Placement

_UNBOUND = (
    "It is not bound, so any base with these shapes would pass. Run `regraft adapter bind` with the base that you "
    "know it was trained on."
)


@dataclass(frozen=True)
class CheckedPlacement:
    placement: Placement
    faults: list[str]
    """The faults of structure. Whose base it is, is a matter for `identity`."""
    identity: Identity | None
    """None for an adapter that is not bound."""
    edits: list[str]
    """Changes to its config since it was bound."""
    warnings: list[str]


def check_adapter(work: Workspace, model: Model, argument: PathLike, runtime: str | None) -> CheckResult:
    location = locate(argument, prefer_adapter=True)
    blank = CheckResult(base=model.label, adapter=os.fspath(argument), runtime=runtime, ok=True, faults=[])
    try:
        adapter = read_adapter(open_checkpoint(location, prefer_adapter=True))
    except RegraftError as error:
        if not ((location.folder / ADAPTER_CONFIG).exists() or is_adapter(open_checkpoint(location))):
            raise
        return blank.model_copy(update={"ok": False, "faults": list(error.problems or [error.summary])})

    binding, differing = adapter.sidecar.base, []
    faults, notes = list(_value_faults(work.runner, adapter)), list(adapter.checkpoint.notes)
    warnings = [*adapter.checkpoint.warnings, *_value_warnings(adapter), *([] if binding else [_UNBOUND])]
    if runtime or not _is_as_it_was_bound(work.runner, model, adapter):
        with work.hashing(model.base.tensors.values() if binding else ()):
            work.use_torch()
            from regraft.lora.runtimes import objections

        fit = examine(work, work.load(model), adapter)
        faults += [*fit.faults, *fit.edits]
        notes += fit.placement.notes
        warnings += fit.warnings
        if binding and fit.identity:
            differing = fit.identity.differing
            notes += fit.identity.notes
            if not fit.identity.matches:
                faults.append(fit.identity.problem(binding))
        for objection in objections(work.runner, runtime, adapter, fit.placement) if runtime else ():
            (faults if objection.is_fault else warnings).append(objection.message)
    outcome = {"ok": not faults, "faults": faults, "bound": binding is not None, "differing": differing}
    return work.finish(blank.model_copy(update=outcome | {"notes": notes, "warnings": warnings}))


def bind_adapter(work: Workspace, model: Model, adapter: Adapter) -> BindResult:
    with work.hashing(model.base.tensors.values()):
        work.use_torch()
        from regraft.adapters.binding import bind_to

    base, summary = work.load(model), f"{adapter.label} cannot be bound to {model.label}"
    fit = examine(work, base, adapter)
    refuse_if([*fit.faults, *_value_faults(work.runner, adapter)], summary)
    old, patch, view = adapter.sidecar.base, adapter.sidecar.patch, fit.placement.view
    binding, warnings = bind_to(work.runner, view), [*fit.warnings, *_value_warnings(adapter)]
    if old and fit.identity and not fit.identity.matches:
        if not work.any_base:
            raise RegraftError(summary, [f"{fit.identity.problem(old)} Pass --any-base to bind it anew."])
        warnings.append(f"It was bound to another base{', and its patch was dropped' if patch else ''}.")
        patch = None
    elif old and (old.origin or (fit.identity and fit.identity.found == "its origin")):
        # It also says how the base was loaded for training, which `apply` needs.
        binding = old
    elif old:
        binding = binding.model_copy(update={"label": old.label})
    if fit.edits:
        warnings.append("Its config was edited after it was bound. The new binding has the new value.")
    update = {"base": binding, "patch": patch, "model_class": view.architecture.class_name, "live": None}
    saved, card = _naming(base, adapter)
    plan = plan_folder(
        saved,
        adapter.sidecar.model_copy(update=update),
        base_config=base.config,
        files={**adapter.checkpoint.files, **card},
        extra=adapter.extra,
        components=adapter.components,
        corrections=adapter.corrections,
    )
    result = BindResult(
        base=model.label,
        adapter=adapter.label,
        output=work.target.label,
        dry_run=work.dry_run,
        fingerprint=(binding.origin or binding.fingerprint).id,
        notes=fit.placement.notes,
        warnings=warnings,
    )
    account = [Entry(tensor=key, action="copied") for key in (*adapter.checkpoint.tensors, *adapter.extra)]
    account += [Entry(tensor=key, action="copied" if patch else "dropped") for key in adapter.corrections]
    return work.publish(plan, account, result, {"any_base": work.any_base})


def _naming(base: Checkpoint, adapter: Adapter) -> tuple[AdapterFiles, SideFiles]:
    """The adapter and its card. A path on the machine that trained it gives way to the base's Hub id."""
    saved, card = adapter.as_saved(), adapter.card.read_bytes() if adapter.card else None
    old, new = str(saved.config.get(BASE_NAME) or ""), hub_name(base)
    if saved.config and new and (not old or old.startswith(".") or PureWindowsPath(old).anchor):
        saved = replace(saved, config=saved.config | naming_base(base))
        if card and old:
            card = re.sub(rb"(?<=[:\s])" + re.escape(old.encode(errors="replace")) + rb"(?=\r?\n)", new.encode(), card)
    return saved, {sidefiles.CARD: card} if card else {}


def examine(work: Workspace, base: Checkpoint, adapter: Adapter) -> CheckedPlacement:
    from regraft.adapters.binding import check_stored, config_edits
    from regraft.adapters.merge import apply_adapter, best_placement
    from regraft.adapters.rebuild import patch_faults
    from regraft.models.view import unchecked_warning

    runner, classes = work.runner, work.classes
    placement = best_placement(runner, classes, base, adapter)
    faults, identity = list(placement.problems), None
    if adapter.sidecar.base:
        identity = check_stored(runner, classes, adapter, placement.view, placement.usage)
    unmergeable = [f"It cannot be merged: {reason}" for reason in adapter.unmergeable()]
    if not faults and (identity is None or identity.matches):
        faults += patch_faults(runner, adapter, placement)
    if not faults and not unmergeable:
        try:
            apply_adapter(runner, classes, base, adapter.unbound())
        except RegraftError as error:
            faults += error.problems or [error.summary]
    unchecked = unchecked_warning(placement.view) if placement.view.architecture.unchecked else ()
    return CheckedPlacement(placement, faults, identity, list(config_edits(adapter)), [*unchecked, *unmergeable])


def _is_as_it_was_bound(runner: Runner, model: Model, adapter: Adapter) -> bool:
    """Importing the model's class would take longer than reading it."""
    sidecar, binding, base = adapter.sidecar, adapter.sidecar.base, model.base
    if binding is None or sidecar.patch or model.adapters or any(adapter.unmergeable()):
        return False
    recorded = binding.fingerprint.tensors | (binding.components.tensors if binding.components else {})
    return (
        sidecar == sidecar.sealed(adapter.tensors, adapter.config_file, base.config)
        and binding.settings in (None, settings_to_bind(base))
        and base.tensors.keys() == recorded.keys()
        and table_of(runner, base.tensors).tensors == recorded
    )


def _value_faults(runner: Runner, adapter: Adapter) -> Iterator[str]:
    stored = [value for source in adapter.checkpoint.sources for value in source.stored]
    hashes = block_hashes(runner, stored)
    if damaged := [value.name for value in stored if not all(block.finite for block in hashes[value])]:
        yield f"NaN or infinite values in {wording.listing(damaged)}."


def _value_warnings(adapter: Adapter) -> Iterator[str]:
    idle = [path for path, factors in adapter.factors.items() if _is_zero(factors.a) or _is_zero(factors.b)]
    if idle and not adapter.is_dora:
        which = "every module" if len(idle) == len(adapter.factors) else wording.listing(idle, 2)
        yield f"A factor is zero in {which}, as before training, so the LoRA changes nothing there."


def _is_zero(value: object) -> bool:
    return isinstance(value, Stored) and not any(value.read_bytes(block).any() for block in value.spec.blocks())
