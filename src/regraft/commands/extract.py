"""`regraft extract`."""

from collections.abc import Sequence
from typing import Annotated, Literal

import regraft
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_TOKENS,
    TEXT_FORMS,
    AnyBase,
    Base,
    Context,
    Device,
    DryRun,
    FactorDType,
    MaxTokens,
    Memory,
    Option,
    Output,
    Overwrite,
    Portable,
    Ray,
    Resume,
    Seed,
    Switch,
    Texts,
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
    text: Annotated[Texts | None, Option("TEXT", f"Keep TUNED's outputs on this. {TEXT_FORMS}", repeats=True)] = None,
    max_tokens: MaxTokens = DEFAULT_TOKENS,
    context: Context = None,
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
    format: Annotated[
        str | None, Option("peft|diffusers|kohya|comfyui", "The adapter's dialect; by default what suits the base.")
    ] = None,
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
    """Write the LoRA adapter that turns BASE into TUNED."""
    from regraft.data.text import listed_texts, name_of, read_texts
    from regraft.lora.extraction.options import ExtractOptions, parse_patterns
    from regraft.workspace import Workspace

    options = ExtractOptions(
        rank=parse_rank(rank),
        exact=exact,
        text=tuple(map(name_of, listed_texts(text))),
        context=context,
        max_tokens=max_tokens,
        budget=None if budget is None else parse_size(budget, "--budget"),
        portable=portable,
        include=parse_patterns(include, "--include"),
        exclude=parse_patterns(exclude, "--exclude"),
        strict=strict,
        dtype=parse_dtype(dtype) or "float32",
        seed=seed,
        format=format,
    )
    texts = read_texts(text)
    with Workspace("extract", locals()) as work:
        old, new = work.open_models(f"No adapter can be extracted from {tuned}", base=base, tuned=tuned)
        work.add_texts(texts)
        work.set_output(output)
        with work.hashing(value for model in (old, new) for value in model.base.tensors.values()):
            work.use_torch()
            from regraft.lora.extraction.planner import extract_adapter
        return extract_adapter(work, old, new, texts, options)
