"""`regraft merge`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import regraft
from regraft.options import (
    AUTO,
    MODEL_FORMS,
    AnyBase,
    Argument,
    Device,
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
    weights: Annotated[str | Sequence[float] | None, Option("W,W...", "One for each model; equal by default.")] = None,
    method: Annotated[
        str | None, Option("NAME", "linear by default; slerp, ties, dare_ties or any other of mergekit's.")
    ] = None,
    base: Annotated[PathLike | None, Option("MODEL", "The model that the others were tuned from.")] = None,
    parameters: Annotated[
        Mapping[str, Any] | Sequence[str] | None,
        Option("NAME=VALUE", "A parameter of the method. May repeat.", flag="--set", repeats=True),
    ] = None,
    files_from: Annotated[
        PathLike | None,
        Option("MODEL", "Gives the config, tokenizer and other files; by default the base, else the first."),
    ] = None,
    lenient: Annotated[bool, Switch("Only warn of unknown keys and of filters that match nothing.")] = False,
    dtype: Annotated[
        str | None, Option("fp32|fp16|bf16", "That of the output; by default the recipe's or the models'.")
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
    seed: Annotated[int | None, Option("N", "Seeds the random masks; 0 by default.")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.MergeResult":
    """Merge models: their average, or any mergekit recipe."""
    from regraft.checkpoint.staging import Target
    from regraft.engine.devices import parse_device
    from regraft.engine.runner import Runner
    from regraft.merging.merge import Merger
    from regraft.merging.parents import ModelNames, Parents
    from regraft.merging.recipes.parser import parse_recipe
    from regraft.merging.recipes.problems import RecipeProblems
    from regraft.merging.recipes.request import MergeOptions, MergeRequest
    from regraft.merging.workbench import Workbench

    request = MergeRequest.of(models, weights, method, base, parameters)
    earlier = request.options
    findings = RecipeProblems(f"{request.label} cannot be run", lenient or earlier.lenient)
    names = ModelNames(findings, request.folders, request.revisions)
    recipe = parse_recipe(request.data, findings, names.resolve, repeats=request.allows_repeats)
    files_from = files_from or earlier.files_from
    options = MergeOptions(
        recipe=request.text,
        recipe_folder=next(iter(request.folders), None),
        files_from=None if files_from is None else names.resolve(files_from),
        lenient=findings.lenient,
        dtype=parse_dtype(dtype or earlier.dtype),
        shard_size=parse_size(earlier.shard_size if shard_size is None else shard_size, "--shard-size"),
        any_base=any_base or earlier.any_base,
        seed=earlier.seed if seed is None else seed,
        device=parse_device(device),
    )
    inputs = Parents.open(recipe, options.files_from, findings.summary, any_base=options.any_base, dtype=options.dtype)
    also = [request.file] if request.file else []
    target = Target.checked(output, inputs.sources, overwrite=overwrite, resume=resume, also=also)
    with Runner(workers, memory, ray) as runner:
        merger = Merger(Workbench(runner, findings, device, trust_remote_code), request, recipe, inputs, options)
        if dry_run:
            return merger.preview(target)
        with runner.staged(target) as stage:
            return merger.run(stage)
