"""`regraft diff`."""

import regraft
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    AnyBase,
    Base,
    Device,
    Memory,
    Seed,
    TrustRemoteCode,
    Tuned,
    Workers,
    command,
)


@command("regraft diff base/ tuned/", has_page=True)
def diff(
    base: Base,
    tuned: Tuned,
    *,
    any_base: AnyBase = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.DiffResult":
    """Say what changed between two models, by how much, and at what rank."""
    from regraft.workspace import Workspace

    with Workspace("diff", locals()) as work:
        old, new = work.open_models(f"{tuned} cannot be compared with {base}", base=base, tuned=tuned)
        with work.hashing(value for model in (old, new) for value in model.base.tensors.values()):
            work.use_torch()
            from regraft.checks.diff import diff_models
        return diff_models(work, old, new)
