"""`regraft adapter check`."""

from regraft.adapters.adapter import Adapter
from regraft.checkpoint.folders import ADAPTER_CONFIG
from regraft.engine.digests import table_of
from regraft.engine.runner import Runner
from regraft.inputs import Model


def is_as_it_was_bound(runner: Runner, model: Model, adapter: Adapter) -> bool:
    """The usual case, settled by hashing alone: importing the model's class would take longer than reading it."""
    sidecar, base = adapter.sidecar, model.base
    if sidecar.base is None or sidecar.patch or model.adapters or any(adapter.config.unmergeable()):
        return False
    return (
        sidecar == sidecar.sealed(adapter.checkpoint.tensors, adapter.checkpoint.json(ADAPTER_CONFIG), base.config)
        and base.tensors.keys() == sidecar.base.fingerprint.tensors.keys()
        and table_of(runner, base.tensors) == sidecar.base.fingerprint
    )
