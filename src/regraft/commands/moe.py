"""`regraft moe`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_SHARD_SIZE,
    DEFAULT_TOKENS,
    AnyBase,
    Argument,
    Context,
    Device,
    DryRun,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Resume,
    Seed,
    ShardSize,
    Switch,
    TrustRemoteCode,
    Workers,
    command,
    parse_dtype,
    parse_size,
    require_context,
    require_tokens,
)


@command("regraft moe experts.yaml -o mixture/")
def moe(
    recipe: Annotated[PathLike | Mapping[str, Any], Argument("RECIPE.yaml", "A recipe, as for mergekit-moe.")],
    output: Output,
    *,
    max_tokens: Annotated[int, Option("N", "About how much of each expert's text to use.")] = DEFAULT_TOKENS,
    files_from: Annotated[
        PathLike | None,
        Option("MODEL", "Gives the config, tokenizer and other files; by default they have what the experts changed."),
    ] = None,
    context: Context = None,
    lenient: Annotated[bool, Switch("Only warn of unknown keys.")] = False,
    dtype: Annotated[
        str | None,
        Option(
            "fp32|fp16|bf16",
            "That of the output; by default the recipe's or the base's, or fp32 if that loses a change.",
        ),
    ] = None,
    shard_size: ShardSize = DEFAULT_SHARD_SIZE,
    any_base: AnyBase = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.MoeResult":
    """Make a mixture of experts from dense models, with routers fitted on each one's text."""
    from regraft.merging.merger import open_merger
    from regraft.merging.moe.recipe import FITTED, parse_moe_recipe
    from regraft.merging.recipes.fitting import FitArguments, FitOptions, teacher_texts
    from regraft.merging.recipes.problems import RecipeProblems
    from regraft.merging.recipes.request import MergeOptions, MergeRequest
    from regraft.workspace import Workspace

    require_tokens(max_tokens)
    require_context(context)
    fitting = FitOptions(max_tokens=max_tokens, context=context)
    with Workspace("moe", locals()) as work:
        request = MergeRequest.of_data(recipe) if isinstance(recipe, Mapping) else MergeRequest.of_yaml(recipe)
        if len(request.documents) > 1:
            raise RegraftError(f"{request.label} holds several recipes. Name a merge's own file as a source_model.")
        parsed = parse_moe_recipe(request.data, RecipeProblems(request.refusal, lenient, work.warnings))
        options = MergeOptions(
            recipe=request.text,
            files_from=os.fspath(files_from) if files_from else None,
            lenient=lenient,
            dtype=parse_dtype(dtype),
            shard_size=parse_size(shard_size, "--shard-size"),
            any_base=any_base,
            seed=seed,
            device=work.device,
        )
        merger = open_merger(work, replace(request, documents=[parsed.mean], allows_repeats=True), options)
        texts = []
        if parsed.gate_mode == FITTED:
            paths = [merger.names.text(str(expert.text)) for expert in parsed.routed]
            texts = teacher_texts(parsed.model_names(merger.recipe), None, FitArguments(fitting, paths))
        work.add_files("recipe", request.file)
        work.add_texts(one.text for one in texts)
        work.set_output(output)
        sources = [source for model in merger.parents.models.values() for source in model.sources]
        with work.hashing(value for source in sources for value in source.stored):
            work.use_torch()
            from regraft.merging.moe.moe import build_mixture
        return build_mixture(work, parsed, merger, texts, fitting)
