"""`regraft merge`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import regraft
from regraft.options import (
    AUTO,
    MODEL_FORMS,
    AnyBase,
    Argument,
    BaseText,
    Context,
    Device,
    FitTexts,
    FitTokens,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Ray,
    Resume,
    Switch,
    TrustRemoteCode,
    Workers,
    command,
    parse_dtype,
    parse_size,
)


@command("regraft merge a/ b/ --weights 0.3,0.7 -o merged/")
def merge(
    models: Annotated[
        PathLike | Sequence[PathLike] | Mapping[str, Any],
        Argument(
            "RECIPE.yaml | MODEL MODEL...",
            f"A mergekit recipe, an earlier merge's regraft.json, or the models. {MODEL_FORMS}",
            repeats=True,
        ),
    ],
    output: Output,
    *,
    weights: Annotated[
        str | Sequence[float] | None,
        Option("W,W...", "One for each model; equal by default. In a fit, how much each counts."),
    ] = None,
    method: Annotated[
        str | None, Option("NAME", "linear by default; slerp, ties, dare_ties or any other of mergekit's.")
    ] = None,
    base: Annotated[PathLike | None, Option("MODEL", "The model that the others were tuned from.")] = None,
    parameters: Annotated[
        Mapping[str, Any] | Sequence[str] | None,
        Option("NAME=VALUE", "A parameter of the method. May repeat.", flag="--set", repeats=True),
    ] = None,
    text: FitTexts = None,
    base_text: BaseText = None,
    fit: Annotated[
        str | None,
        Option("recipe|layers|full", "Search recipes; then refit each layer; then distil, which is the default."),
    ] = None,
    score: Annotated[
        str | Callable[..., float] | None,
        Option("MODULE:FUNCTION", "Search for the recipe whose model this function rates highest."),
    ] = None,
    trials: Annotated[int | None, Option("N", "The most recipes that the search tries.")] = None,
    max_tokens: FitTokens = None,
    context: Context = None,
    files_from: Annotated[
        PathLike | None,
        Option("MODEL", "Gives the config, tokenizer and other files; by default, what the fine-tunes changed."),
    ] = None,
    lenient: Annotated[bool, Switch("Only warn of unknown keys and of filters that match nothing.")] = False,
    dtype: Annotated[
        str | None,
        Option(
            "fp32|fp16|bf16",
            "By default the recipe's or the models', or fp32 if that loses the change.",
        ),
    ] = None,
    shard_size: Annotated[int | str | None, Option("SIZE", "The most tensor data in one file; 5GB by default.")] = None,
    any_base: AnyBase = False,
    dry_run: Annotated[bool, Switch("Check everything and print each tensor's plan.")] = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    ray: Ray = None,
    seed: Annotated[int | None, Option("N", "Seeds the random masks and a fit; 0 by default.")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.MergeResult":
    """Merge models: fitted to keep each one's skill, or as their average, or by any mergekit recipe."""
    from regraft.formats.local_paths import is_local
    from regraft.merging.merge import publish_merge
    from regraft.merging.merger import open_merger
    from regraft.merging.recipes.fitting import fit_arguments, requested_fit
    from regraft.merging.recipes.request import MergeOptions, MergeRequest
    from regraft.workspace import Workspace

    asked = fit_arguments(text, base_text, fit, max_tokens, context, trials=trials, score=score)
    if asked and base is not None and method is None:
        method = "task_arithmetic"
        asked = replace(asked, options=asked.options.model_copy(update={"any_method": not parameters}))
    # A fit starts from equal weights, and takes --weights for how much each model's text counts.
    request = MergeRequest.of(models, None if asked else weights, method, base, parameters)
    earlier = request.options
    any_base, seed = any_base or earlier.any_base, earlier.seed if seed is None else seed
    with Workspace("merge", locals()) as work:
        options = MergeOptions(
            recipe_folder=next((folder for folder in request.folders[:1] if not is_local(folder)), None),
            files_from=os.fspath(files_from) if files_from else earlier.files_from,
            lenient=lenient or earlier.lenient,
            dtype=parse_dtype(dtype or earlier.dtype),
            shard_size=parse_size(earlier.shard_size if shard_size is None else shard_size, "--shard-size"),
            any_base=any_base,
            seed=seed,
            device=work.device,
        )
        merger = open_merger(work, request, options)
        # Reading the recipe has taken out what --lenient let pass.
        merger = replace(merger, options=merger.options.model_copy(update={"recipe": request.text}))
        work.add_files("recipe", request.file)
        if (fitting := requested_fit(merger, asked, weights, score)) is None:
            work.set_output(output)
            return publish_merge(work, merger, merger.merge())
        work.add_texts(one.text for one in fitting.texts)
        work.set_output(output)
        from regraft.merging.fit.merge import fit_merge

        return fit_merge(work, merger, fitting)
