"""`regraft extract`."""

import os
from collections.abc import Sequence
from typing import Annotated, Literal

import regraft
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_TOKENS,
    AnyBase,
    Base,
    Device,
    DryRun,
    FactorDType,
    MaxTokens,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Portable,
    Ray,
    Resume,
    Seed,
    Switch,
    TrustRemoteCode,
    Tuned,
    Workers,
    command,
    parse_dtype,
    parse_rank,
    parse_size,
)


@command("regraft extract base/ tuned/ -o adapter/")
def extract(
    base: Base,
    tuned: Tuned,
    output: Output,
    *,
    rank: Annotated[
        int | Literal["auto"], Option("N|auto", "auto finds a merged LoRA's rank, and gives any other change 64.")
    ] = "auto",
    exact: Annotated[bool, Switch("Add a patch, with which apply rebuilds TUNED bit for bit.")] = False,
    text: Annotated[
        PathLike | None, Option("FILE|self", "Keep the layers' outputs on this text, or on text that TUNED writes.")
    ] = None,
    max_tokens: MaxTokens = DEFAULT_TOKENS,
    budget: Annotated[int | str | None, Option("SIZE", "Choose the ranks to fit a file of this size.")] = None,
    portable: Portable = False,
    include: Annotated[
        str | Sequence[str], Option("REGEX", "Extract only tensors whose names hold this. May repeat.", repeats=True)
    ] = (),
    exclude: Annotated[
        str | Sequence[str], Option("REGEX", "Leave out tensors whose names hold this. May repeat.", repeats=True)
    ] = (),
    strict: Annotated[bool, Switch("Refuse anything but a pure LoRA merge.")] = False,
    dtype: FactorDType = None,
    any_base: AnyBase = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    ray: Ray = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.ExtractResult":
    """Write the PEFT adapter that turns BASE into TUNED."""
    from regraft.checkpoint.staging import Target
    from regraft.data.text import read_text
    from regraft.delta.prefetch import likely_layers, start_torch
    from regraft.engine.runner import Runner
    from regraft.inputs import open_models
    from regraft.lora.extraction.options import LEAST_TOKENS, ExtractOptions, parse_patterns

    settings = ExtractOptions(
        rank=parse_rank(rank),
        exact=exact,
        text=None if text is None else os.fspath(text),
        max_tokens=max_tokens,
        budget=None if budget is None else parse_size(budget, "--budget"),
        portable=portable,
        include=parse_patterns(include, "--include"),
        exclude=parse_patterns(exclude, "--exclude"),
        strict=strict,
        dtype=parse_dtype(dtype) or "float32",
        seed=seed,
    )
    file = None if text is None else read_text(text, LEAST_TOKENS)
    old, new = open_models(f"No adapter can be extracted from {tuned}", base, tuned, any_base=any_base)
    target = Target.checked(
        output, old.sources + new.sources, overwrite=overwrite, resume=resume, also=[file.path] if file else []
    )
    if dry_run:
        with Runner(workers, memory) as runner:
            runner.use_torch(device)
            from regraft.lora.extraction.planner import Extraction

            return Extraction(runner, old, new, settings, trust_remote_code).preview(target)

    with Runner(workers, memory, ray) as runner, runner.staged(target) as stage:
        start_torch(runner, device, old, new)
        from regraft.lora.extraction.svd_jobs import FactorRequest, fit_job

        request = FactorRequest(settings.rank, settings.dtype, stage.scratch, only_if_low=bool(text or budget))
        likely = [matrix for key, matrix in likely_layers(old, new, seed) if settings.selects([key])]
        with runner.ahead(fit_job(matrix, request) for matrix in likely):
            from regraft.lora.extraction.planner import Extraction

            extraction = Extraction(runner, old, new, settings, trust_remote_code)
        return extraction.run(stage, request, file)
