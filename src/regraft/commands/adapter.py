"""`regraft adapter combine` and `regraft adapter resize`."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from regraft.checkpoint.staging import Target, staged
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.inputs import open_adapter
from regraft.lora.results import RewriteResult
from regraft.options import PathLike, parse_dtype, parse_rank, parse_weights
from regraft.provenance import describe_inputs


def adapter_combine(
    adapters: Sequence[PathLike],
    output: PathLike,
    *,
    weights: str | Sequence[float] | None = None,
    rank: int | None = None,
    dtype: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
) -> RewriteResult:
    """Write the adapter whose change is the weighted sum of these adapters' changes.

    Args:
        adapters: PEFT LoRAs for one base, with any ranks, scales and targets.
        output: The folder to write.
        weights: One for each adapter, negative if need be; 1 by default.
        rank: Cut the sum down to this rank. By default it is exact, and its rank is the sum of theirs.
        dtype: That of the factors; float32 by default.
        dry_run: Work out the ranks, size and error, and write nothing.
        overwrite: Replace an earlier output.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads.
        memory: The most to use, in bytes or as in `"2GB"`.
    """
    if isinstance(adapters, str | os.PathLike) or not adapters:
        raise RegraftError("adapter combine takes a list of adapters.")
    numbers = parse_weights(weights, len(adapters))
    return _rewrite(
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


def adapter_resize(
    adapter: PathLike,
    output: PathLike,
    *,
    rank: int | None = None,
    energy: float | None = None,
    portable: bool = False,
    dtype: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
) -> RewriteResult:
    """Write an adapter at a lower rank, or in the form that every runtime reads, from its factors alone.

    Args:
        adapter: A PEFT LoRA.
        output: The folder to write.
        rank: The most that any module keeps.
        energy: Or: the share of its change's squared norm that each module keeps, such as 0.95.
        portable: Write only linear layers, at one rank and with alpha equal to it.
        dtype: That of the factors; float32 by default.
        dry_run: Work out the ranks, size and error, and write nothing.
        overwrite: Replace an earlier output.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads.
        memory: The most to use, in bytes or as in `"2GB"`.
    """
    if rank is not None and energy is not None:
        raise RegraftError("Give --rank or --energy, not both.")
    if rank is None and energy is None and not portable and dtype is None:
        raise RegraftError("There is nothing to do. Give --rank, --energy, --portable or --dtype.")
    if energy is not None and not 0 < energy <= 1:
        raise RegraftError(f"--energy must be above 0 and at most 1, such as 0.95, not {energy}.")
    return _rewrite(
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


def _rewrite(
    command: Literal["adapter combine", "adapter resize"],
    arguments: Sequence[PathLike],
    weights: list[float],
    output: PathLike,
    rank: int | None,
    energy: float | None,
    portable: bool,
    dtype: str | None,
    dry_run: bool,
    overwrite: bool,
    device: str,
    workers: int | None,
    memory: int | str | None,
) -> RewriteResult:
    rank, dtype = parse_rank(rank), parse_dtype(dtype) or "float32"
    adapters = [open_adapter(argument) for argument in arguments]
    target = Target.checked(output, [own for one in adapters for own in one.checkpoint.sources], overwrite=overwrite)
    from regraft.engine.writer import write
    from regraft.lora.editing.rewriting import Rewrite, relative_error
    from regraft.lora.editing.summing import Cut

    with ExitStack() as stack:
        stage = None if dry_run else stack.enter_context(staged(target))
        scratch = stage.scratch if stage else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runner = stack.enter_context(Runner(workers, memory))
        runner.use_torch(device)
        inputs = [found for one in adapters for found in describe_inputs(runner, "adapter", one.checkpoint)]
        rewrite = Rewrite(runner, adapters, weights, portable, f"{command} cannot go ahead")
        rewrite.compute(Cut(rank, energy, dtype), scratch)
        plan, modules = rewrite.plan(), rewrite.modules()
        result = RewriteResult(
            command=command,
            adapters=[one.label for one in adapters],
            weights=weights,
            output=target.label,
            dry_run=dry_run,
            size=plan.nbytes,
            error=relative_error(list(rewrite.sums.values())),
            worst_error=max((module.error for module in modules), default=0.0),
            modules=modules,
            carried=[*rewrite.whole, *rewrite.token_rows, *rewrite.extra],
            left_out=rewrite.left_out,
            notes=[note for one in adapters for note in one.checkpoint.notes],
            warnings=rewrite.warnings,
        )
        if stage:
            options = {"weights": weights, "rank": rank, "energy": energy, "portable": portable, "dtype": dtype}
            write(runner, stage, plan).publish(command, options, inputs, rewrite.account(), result)
        return result
