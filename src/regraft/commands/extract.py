"""`regraft extract`."""

import os
from collections.abc import Sequence
from typing import Literal

from regraft.checkpoint.staging import Target
from regraft.data.text import read_text
from regraft.delta.prefetch import likely_layers, start_torch
from regraft.engine.runner import Runner
from regraft.inputs import open_models
from regraft.lora.extracting.settings import LEAST_TOKENS, Settings, parse_patterns
from regraft.lora.results import ExtractResult
from regraft.options import DEFAULT_TOKENS, PathLike, parse_dtype, parse_rank, parse_size


def extract(
    base: PathLike,
    tuned: PathLike,
    output: PathLike,
    *,
    rank: int | Literal["auto"] = "auto",
    exact: bool = False,
    text: PathLike | None = None,
    max_tokens: int = DEFAULT_TOKENS,
    budget: int | str | None = None,
    portable: bool = False,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    strict: bool = False,
    dtype: str | None = None,
    any_base: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    ray: str | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> ExtractResult:
    """Write the PEFT adapter that turns `base` into `tuned`.

    Args:
        base: The model that was fine-tuned.
        tuned: The fine-tune.
        output: The folder to write.
        rank: The rank of every module. `"auto"` finds that of a merged LoRA, and gives any other change 64.
        exact: Add a patch with which `apply` rebuilds the fine-tune bit for bit.
        text: Keep each layer's outputs on this file's text, or on what the fine-tune writes itself (`"self"`).
        max_tokens: About how much of the text to use.
        budget: The most that the adapter's file may take, in bytes or as in `"20MB"`. It sets each module's rank.
        portable: Write only what every runtime reads the same way: linear layers, at one rank.
        include: Regular expressions; only tensors whose names hold one are extracted.
        exclude: Regular expressions; tensors whose names hold one are left out.
        strict: Refuse anything but a pure LoRA merge.
        dtype: That of the factors; float32 by default.
        any_base: In `BASE+ADAPTER`, apply a bound adapter to a base other than its own.
        dry_run: Check the two models' headers and configs, and write nothing.
        overwrite: Replace an earlier output.
        resume: Continue an interrupted run from its finished jobs.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads. The result does not depend on it.
        memory: The most to use, in bytes or as in `"2GB"`. The result does not depend on it.
        ray: The address of a Ray cluster on which to run the jobs, or `local`.
        seed: For the randomised SVD and the text.
        trust_remote_code: Run the model's own code to learn its module names.
    """
    settings = Settings(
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
            from regraft.lora.extracting.extraction import Extraction

            return Extraction(runner, old, new, settings, trust_remote_code).preview(target)

    with Runner(workers, memory, ray) as runner, runner.staged(target) as stage:
        start_torch(runner, device, old, new)
        from regraft.lora.extracting.fitting import Request, fit_job

        request = Request(settings.rank, settings.dtype, stage.scratch, only_if_low=bool(text or budget))
        likely = [matrix for key, matrix in likely_layers(old, new, seed) if settings.selects([key])]
        with runner.ahead(fit_job(matrix, request) for matrix in likely):
            from regraft.lora.extracting.extraction import Extraction

            extraction = Extraction(runner, old, new, settings, trust_remote_code)
        return extraction.run(stage, request, file)
