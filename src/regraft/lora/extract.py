"""`regraft extract`."""

from collections.abc import Sequence
from typing import Literal

from regraft.checks.headstart import likely_layers, start_torch
from regraft.engine.options import PathLike
from regraft.engine.runner import Runner
from regraft.lora.results import ExtractResult
from regraft.lora.settings import Settings
from regraft.sources.opening import open_models
from regraft.store.staging import Target, staged


def extract(
    base: PathLike,
    tuned: PathLike,
    output: PathLike,
    *,
    rank: int | Literal["auto"] = "auto",
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    strict: bool = False,
    dtype: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> ExtractResult:
    """Write the PEFT adapter that turns `base` into `tuned`.

    Args:
        base: The model that was fine-tuned.
        tuned: The fine-tune.
        output: The folder to write.
        rank: The rank of every module. `"auto"` finds that of a merged LoRA, and gives any other change 64.
        include: Regular expressions; only tensors whose names hold one are extracted.
        exclude: Regular expressions; tensors whose names hold one are left out.
        strict: Refuse anything but a pure LoRA merge.
        dtype: That of the factors; float32 by default.
        dry_run: Check the two models' headers and configs, and write nothing.
        overwrite: Replace an earlier output.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads. The result does not depend on it.
        seed: For the randomised SVD.
        trust_remote_code: Run the model's own code to learn its module names.
    """
    settings = Settings.checked(rank, include, exclude, strict, dtype, seed)
    old, new = open_models(f"No adapter can be extracted from {tuned}", base, tuned)
    target = Target.checked(output, old.sources + new.sources, overwrite=overwrite)
    if dry_run:
        with Runner(workers) as runner:
            runner.use_torch(device)
            from regraft.lora.extraction import Extraction

            return Extraction(runner, old, new, settings, trust_remote_code).preview(target)

    with staged(target) as stage, Runner(workers) as runner:
        start_torch(runner, device, old, new)
        from regraft.lora.fitting import Request, fit_job

        request = Request(settings.rank, settings.dtype, stage.scratch)
        likely = [matrix for key, matrix in likely_layers(old, new, seed) if settings.selects([key])]
        with runner.ahead(fit_job(matrix, request) for matrix in likely):
            from regraft.lora.extraction import Extraction

            extraction = Extraction(runner, old, new, settings, trust_remote_code)
        return extraction.run(stage, request)
