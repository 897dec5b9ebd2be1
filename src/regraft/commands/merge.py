"""`regraft merge`."""

from collections.abc import Mapping, Sequence
from typing import Any

from regraft.checkpoint.staging import Target
from regraft.engine.devices import parse_device
from regraft.engine.runner import Runner
from regraft.merging.inputs import Inputs, Names
from regraft.merging.merge import Merger
from regraft.merging.recipes.findings import Findings
from regraft.merging.recipes.parsing import parse_recipe
from regraft.merging.recipes.requests import Options, Request, Settings
from regraft.merging.results import MergeResult
from regraft.merging.workbench import Workbench
from regraft.options import PathLike, parse_dtype, parse_size


def merge(
    models: PathLike | Sequence[PathLike] | Mapping[str, Any],
    output: PathLike,
    *,
    weights: str | Sequence[float] | None = None,
    method: str | None = None,
    base: PathLike | None = None,
    parameters: Settings | None = None,
    files_from: PathLike | None = None,
    lenient: bool = False,
    dtype: str | None = None,
    shard_size: int | str | None = None,
    any_base: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    ray: str | None = None,
    seed: int | None = None,
    trust_remote_code: bool = False,
) -> MergeResult:
    """Merge models, by a mergekit recipe or by the options.

    Args:
        models: The models; or a recipe, as a YAML file or a mapping; or the `regraft.json` of a merge to repeat.
        output: The folder to write.
        weights: One for each model; equal by default.
        method: `linear` by default.
        base: The model that the others were tuned from, for the methods that need one.
        parameters: The method's, as a mapping or as in `["density=0.5"]`.
        files_from: The model whose config, tokenizer and other side files the output gets. By default the base, else
            the first model.
        lenient: Only warn of unknown keys and parameters, and of filters that match nothing.
        dtype: That of the output. It overrides the recipe's.
        shard_size: The most tensor data in one file; 5 GB by default.
        any_base: Apply a bound adapter to a base other than its own.
        dry_run: Check everything and return the plan.
        overwrite: Replace an earlier output.
        resume: Continue an interrupted run from its finished jobs.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads. The result does not depend on it.
        memory: The most to use, in bytes or as in `"2GB"`. The result does not depend on it.
        ray: The address of a Ray cluster on which to run the jobs, or `local`.
        seed: For the methods that draw at random; 0 by default.
        trust_remote_code: Run the models' own code, where their classes or tokenizers are needed.
    """
    request = Request.of(models, weights, method, base, parameters)
    earlier = request.options
    findings = Findings(f"{request.label} cannot be run", lenient or earlier.lenient)
    names = Names(findings, request.folders, request.revisions)
    recipe = parse_recipe(request.data, findings, names.resolve, repeats=request.allows_repeats)
    files_from = files_from or earlier.files_from
    options = Options(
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
    inputs = Inputs.open(recipe, options.files_from, findings.summary, any_base=options.any_base, dtype=options.dtype)
    also = [request.file] if request.file else []
    target = Target.checked(output, inputs.sources, overwrite=overwrite, resume=resume, also=also)
    with Runner(workers, memory, ray) as runner:
        merger = Merger(Workbench(runner, findings, device, trust_remote_code), request, recipe, inputs, options)
        if dry_run:
            return merger.preview(target)
        with runner.staged(target) as stage:
            return merger.run(stage)
