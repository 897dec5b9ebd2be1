"""`regraft soup`."""

import math
import os
from collections.abc import Sequence

from regraft.calibration.data import data_files, rows_for
from regraft.calibration.results import SoupResult
from regraft.calibration.settings import Settings
from regraft.calibration.soup_search import Weights
from regraft.checkpoint.decision import is_decision_model
from regraft.checkpoint.staging import Target, staged
from regraft.engine.digests import hash_jobs
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.merging.averaging import Averages
from regraft.options import DEFAULT_SHARD_SIZE, PathLike, parse_dtype, parse_size, parse_weights


def soup(
    models: Sequence[PathLike],
    output: PathLike,
    *,
    data: PathLike | Sequence[PathLike],
    weights: str | Sequence[float] | None = None,
    by: str | None = None,
    min_count: int = 40,
    min_temperature: float = 0.05,
    max_temperature: float = 20.0,
    link: str | None = None,
    rule: str = "exact",
    shuffle_options: str | None = None,
    folds: int = 5,
    bins: int = 10,
    text_column: str = "text",
    text_pair_column: str | None = None,
    label_column: str = "label",
    prompt_column: str = "prompt",
    choices_column: str = "choices",
    files_from: PathLike | None = None,
    dtype: str | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    any_base: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> SoupResult:
    """Average models, refit the average's temperatures, and compare it with each of them.

    The arguments that are not described here are those of `calibrate`.

    Args:
        models: Two or more classifiers, causal language models or decision models.
        output: The folder to write.
        data: One or more files of labelled rows that none of the models was trained on.
        weights: One for each model, scaled to sum to 1. By default they are searched for on half of the rows.
        rule: `thx01` also saves in fp16, with the first model's sub-folders and the second's config.
        files_from: The model that gives the config and tokenizer, and so the order that a label's index counts in. By
            default the first.
        dtype: That of the output.
        seed: Also decides which rows the search sees.
    """
    settings = Settings.among(locals())
    if isinstance(models, str | os.PathLike) or len(models) < 2:
        raise RegraftError("soup needs two or more models. For one, use calibrate.")
    shares = None if weights is None else _shares(weights, len(models))
    dtype, shard_size = parse_dtype(dtype), parse_size(shard_size, "--shard-size")
    files, is_thx01 = data_files(data), settings.rule == "thx01"
    if is_thx01 and (files_from or dtype not in (None, "float16")):
        raise RegraftError("--rule thx01 sets the dtype and the side files. Leave out --dtype and --files-from.")
    with Runner(workers, memory) as runner:
        averages = Averages(
            runner,
            models,
            files_from=files_from,
            dtype="float32" if is_thx01 else dtype,  # That rule rounds to fp16 even what --dtype would spare.
            any_base=any_base,
            device=device,
            trust_remote_code=trust_remote_code,
        )
        parents, sources = [own.base for own in averages.inputs.models.values()], averages.inputs.sources
        if is_thx01 and not all(map(is_decision_model, parents)):
            raise RegraftError("--rule thx01 makes a soup of decision models. For any others, leave it out.")
        target = Target.checked(output, sources, overwrite=overwrite, also=[file.path for file in files])
        rows = rows_for(parents[0], files, settings)
        stored = (value for source in sources for value in source.stored if not dry_run)
        with runner.ahead(hash_jobs(stored)):
            runner.use_torch(device)
            from regraft.calibration.soup import Souping
            from regraft.models.classes import Classes

            options = {"dtype": "float16" if is_thx01 else dtype, "shard_size": shard_size, "any_base": any_base}
            souping = Souping(runner, Classes(trust_remote_code), averages, rows, settings, shares, options)
        if dry_run:
            return souping.preview(target)
        with staged(target) as stage:
            return souping.run(stage, files)


def _shares(typed: str | Sequence[float], count: int) -> Weights:
    weights = parse_weights(typed, count)
    if (total := math.fsum(weights)) <= 1e-8 * max(map(abs, weights)):
        raise RegraftError(f"--weights must sum to more than 0, and {typed!r} does not.")
    return tuple(weight / total for weight in weights)
