"""`regraft soup`."""

import os
from collections.abc import Sequence
from typing import Annotated

import regraft
from regraft.commands.calibrate import (
    BINS,
    CHOICES_COLUMN,
    FOLDS,
    LABEL_COLUMN,
    MAX_TEMPERATURE,
    MIN_COUNT,
    MIN_TEMPERATURE,
    PROMPT_COLUMN,
    RULE,
    TEXT_COLUMN,
    Bins,
    By,
    ChoicesColumn,
    Data,
    Folds,
    LabelColumn,
    Link,
    MaxTemperature,
    MinCount,
    MinTemperature,
    PromptColumn,
    Rule,
    ShuffleOptions,
    TextColumn,
    TextPairColumn,
)
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_SHARD_SIZE,
    MODEL_FORMS,
    AnyBase,
    Argument,
    Device,
    DryRun,
    Memory,
    Option,
    Output,
    OutputDType,
    Overwrite,
    PathLike,
    Seed,
    ShardSize,
    TrustRemoteCode,
    Workers,
    command,
    parse_dtype,
    parse_size,
)


@command("regraft soup run1/ run2/ --data held_out.csv -o soup/")
def soup(
    models: Annotated[Sequence[PathLike], Argument("MODEL MODEL...", f"What to average. {MODEL_FORMS}", repeats=True)],
    output: Output,
    *,
    data: Data,
    weights: Annotated[
        str | Sequence[float] | None, Option("W,W...", "One for each model. By default they are searched for.")
    ] = None,
    by: By = None,
    min_count: MinCount = MIN_COUNT,
    min_temperature: MinTemperature = MIN_TEMPERATURE,
    max_temperature: MaxTemperature = MAX_TEMPERATURE,
    link: Link = None,
    rule: Rule = RULE,
    shuffle_options: ShuffleOptions = None,
    folds: Folds = FOLDS,
    bins: Bins = BINS,
    text_column: TextColumn = TEXT_COLUMN,
    text_pair_column: TextPairColumn = None,
    label_column: LabelColumn = LABEL_COLUMN,
    prompt_column: PromptColumn = PROMPT_COLUMN,
    choices_column: ChoicesColumn = CHOICES_COLUMN,
    files_from: Annotated[
        PathLike | None, Option("MODEL", "Gives the config and tokenizer; by default the first model.")
    ] = None,
    dtype: OutputDType = None,
    shard_size: ShardSize = DEFAULT_SHARD_SIZE,
    any_base: AnyBase = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.SoupResult":
    """Average models, refit their temperatures, and compare the result with each of them.

    It takes the models that `calibrate` does. `regraft calibrate --help` says what laya and thx01 are.
    """
    from regraft.workspace import Workspace

    with Workspace("soup", arguments := locals()) as work:
        from regraft.calibration.arguments import TemperatureOptions, data_files, parse_shares, rows_for
        from regraft.checkpoint.decision import is_decision_model
        from regraft.merging.merger import Averages

        options = TemperatureOptions.among(arguments)
        if isinstance(models, str | os.PathLike) or len(models) < 2:
            raise RegraftError("soup needs two or more models. For one, use calibrate.")
        shares = None if weights is None else parse_shares(weights, len(models))
        dtype, shard_size = parse_dtype(dtype), parse_size(shard_size, "--shard-size")
        files, is_thx01 = data_files(data), options.rule == "thx01"
        if is_thx01 and (files_from or dtype not in (None, "float16")):
            raise RegraftError("--rule thx01 sets the dtype and the side files. Leave out --dtype and --files-from.")
        # That rule averages in fp32, and then rounds to fp16 even what --dtype would spare.
        averages = Averages(work, models, files_from=files_from, dtype="float32" if is_thx01 else dtype)
        parents = [model.base for model in averages.merger.parents.models.values()]
        if is_thx01 and not all(map(is_decision_model, parents)):
            raise RegraftError("--rule thx01 makes a soup of decision models. For any others, leave it out.")
        work.add_files("data", *files)
        work.set_output(output)
        rows = rows_for(parents[0], files, options)
        with work.hashing(value for parent in parents for source in parent.sources for value in source.stored):
            work.use_torch()
            from regraft.calibration.soup import make_soup
        return make_soup(work, averages, rows, options, shares, "float16" if is_thx01 else dtype, shard_size)
