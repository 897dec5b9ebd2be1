"""`regraft diff`."""

from regraft.checks.results import DiffResult
from regraft.delta.prefetch import likely_layers, start_torch
from regraft.engine.runner import Runner
from regraft.inputs import open_models
from regraft.options import PathLike


def diff(
    base: PathLike,
    tuned: PathLike,
    *,
    any_base: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> DiffResult:
    """Say what changed between two models, by how much, and at what rank."""
    old, new = open_models(f"{tuned} cannot be compared with {base}", base, tuned, any_base=any_base)
    with Runner(workers, memory) as runner:
        start_torch(runner, device, old, new)
        from regraft.delta.rank import measure

        with runner.ahead(matrix.job(measure, True) for _, matrix in likely_layers(old, new, seed)):
            from regraft.checks.diff import differences
            from regraft.models.classes import Classes

        return differences(runner, Classes(trust_remote_code), old, new, seed)
