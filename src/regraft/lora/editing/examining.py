"""Everything that can be wrong between an adapter and a base."""

from dataclasses import dataclass, replace

from regraft.adapters.adapter import Adapter
from regraft.adapters.binding import Identity, check_stored
from regraft.adapters.merge import apply_adapter, best_placement
from regraft.adapters.placement import Placement
from regraft.adapters.rebuild import patch_faults
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.models.classes import Classes
from regraft.models.view import unchecked_warning


@dataclass(frozen=True)
class Examination:
    placement: Placement
    faults: list[str]
    """Of structure. Whose base it is, is `identity`'s matter."""
    identity: Identity | None
    """None for an adapter that is not bound."""
    warnings: list[str]


def examine(runner: Runner, classes: Classes, base: Checkpoint, adapter: Adapter) -> Examination:
    placement = best_placement(runner, classes, base, adapter)
    faults, identity = list(placement.problems), None
    if adapter.sidecar.base:
        identity = check_stored(runner, adapter.sidecar.base, placement.view, placement.usage)
    unmergeable = [f"It cannot be merged: {reason}" for reason in adapter.config.unmergeable()]
    if not faults and (identity is None or identity.matches):
        faults += patch_faults(runner, adapter, placement)
    if not faults and not unmergeable:
        unbound = replace(adapter, sidecar=adapter.sidecar.model_copy(update={"base": None, "patch": None}))
        try:
            apply_adapter(runner, classes, base, unbound)
        except RegraftError as error:
            faults += error.problems or [error.summary]
    unchecked = unchecked_warning(placement.view) if placement.view.architecture.unchecked else ()
    return Examination(placement, faults, identity, [*unchecked, *unmergeable])
