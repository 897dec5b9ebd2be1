"""Using an adapter's exact patch."""

import json
from collections.abc import Iterator, Mapping, Sequence

from regraft import wording
from regraft.adapters.adapted import Orientation
from regraft.adapters.adapter import Adapter
from regraft.adapters.patch import Patched, Predicted
from regraft.adapters.placement import Placement
from regraft.engine.digests import table_of
from regraft.engine.runner import Runner
from regraft.formats.sidecar import PATCH, SIDECAR, Patch, PatchedTensor
from regraft.models.identity import fingerprint
from regraft.models.view import ModelView
from regraft.tensors.hashing import combine
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value


def patch_digest(runner: Runner, entries: Sequence[PatchedTensor], *files: Mapping[str, Value]) -> str:
    """One hash for the patch's table, then the adapter's tensors, the extra ones and the corrections."""
    table = json.dumps([entry.model_dump() for entry in entries], sort_keys=True)
    return combine([table.encode(), *(table_of(runner, tensors).id.encode() for tensors in files)])


def patch_faults(runner: Runner, adapter: Adapter, placement: Placement) -> Iterator[str]:
    patch = adapter.sidecar.patch
    if patch is None:
        return
    if patch_digest(runner, patch.tensors, adapter.tensors, adapter.extra, adapter.corrections) != patch.digest:
        yield f"{PATCH}, or the factors that it corrects, changed after they were written. Download the adapter again."
    if any(change.scale != 1 for change in placement.changes.values()):
        yield "Its alpha was edited, so the patch no longer fits. Restore it, and use --scale."
    for entry in patch.tensors:
        values = [placement.view.tensors.get(name) for name in entry.names]
        corrections = adapter.corrections.get(entry.names[0]) if entry.names else None
        if not (
            corrections is not None
            and corrections.spec == Spec("uint8", (sum(entry.lengths),))
            and all(value is not None and len(value.spec.blocks()) == len(entry.lengths) for value in values)
        ):
            yield f"{SIDECAR} and {PATCH} disagree on {wording.listing(entry.names)}. Download the adapter again."


def rebuilt_parameters(adapter: Adapter, patch: Patch, placement: Placement) -> dict[str, Value]:
    """The parameters that differ from the base's, as the fine-tune has them."""
    rebuilt = dict(placement.replacements)
    for entry in patch.tensors:
        name = entry.names[0]
        base, change = placement.view.tensors[name], placement.changes.get(name)
        factors, form = (change.factors, change.form) if change else (None, Orientation.PLAIN)
        predicted = Predicted(base.spec.as_dtype(entry.precision), base, factors, form, entry.rounds_twice)
        value = Patched(base.spec.as_dtype(entry.dtype), name, predicted, adapter.corrections[name], (*entry.lengths,))
        rebuilt |= dict.fromkeys(entry.names, value)
    return rebuilt


def under_tuned_names(patch: Patch, view: ModelView) -> dict[str, Value]:
    """The tensors under the fine-tune's own names on disk, with whatever sub-models only the base has."""
    architecture, stored, saved = view.architecture, view.checkpoint.tensors, view.as_saved()
    tensors = {}
    for key in patch.keys:
        if value := stored.get(key) or view.tensors.get(architecture.renamed(key) or "") or saved.get(key):
            tensors[key] = value
    groups = architecture.groups({key: value.spec for key, value in tensors.items()}, view.checkpoint.label)
    loaded = {tied for group in groups for name in group.loaded for tied in view.tied_to(name)}
    kept = [key for group in view.groups if loaded.isdisjoint(group.loaded) for key in group.stored]
    kept += view.extra
    return tensors | {key: stored[key] for key in kept}


def unlike_the_fine_tune(runner: Runner, patch: Patch, view: ModelView) -> list[str]:
    """The fine-tune's tensors that this model does not hold exactly."""
    table = fingerprint(runner, view).tensors
    return [name for name, row in patch.fingerprint.tensors.items() if table.get(name) != row]
