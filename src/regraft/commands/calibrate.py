"""`regraft calibrate`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    DEFAULT_SHARD_SIZE,
    MODEL_FORMS,
    OUTPUT,
    AnyBase,
    Argument,
    Device,
    DryRun,
    Memory,
    Option,
    Overwrite,
    PathLike,
    Seed,
    ShardSize,
    TrustRemoteCode,
    Workers,
    command,
    parse_size,
)

By = Annotated[str | None, Option("COLUMN", "Fit a temperature for each value of this column.")]
MinCount = Annotated[int, Option("N", "A smaller bucket falls back to its type, then to all rows.")]
MIN_COUNT = 40
MinTemperature = Annotated[float, Option("T", "The lower bound of the fit.")]
MIN_TEMPERATURE = 0.05
MaxTemperature = Annotated[float, Option("T", "The upper bound of the fit.")]
MAX_TEMPERATURE = 20.0
Link = Annotated[str | None, Option("softmax|sigmoid", "sigmoid takes each logit as a yes or no.")]
Rule = Annotated[str, Option("exact|thx01", "thx01 follows that project's own recipe.")]
RULE = "exact"
ShuffleOptions = Annotated[
    str | None, Option("MIN:MAX", "Ask a decision model's choices with subsets of this many options.")
]
Folds = Annotated[int, Option("N", "For cross-validating the figures.")]
FOLDS = 5
Bins = Annotated[int, Option("N", "For the calibration error.")]
BINS = 10
TextColumn = Annotated[str, Option("NAME", "A classifier's text.")]
TEXT_COLUMN = "text"
TextPairColumn = Annotated[str | None, Option("NAME", "Its second text; by default any text_pair.")]
LabelColumn = Annotated[str, Option("NAME", "The answer: a name, an index, or each option's share.")]
LABEL_COLUMN = "label"
PromptColumn = Annotated[str, Option("NAME", "A language model's prompt.")]
PROMPT_COLUMN = "prompt"
ChoicesColumn = Annotated[str, Option("NAME", "The options that may follow the prompt.")]
CHOICES_COLUMN = "choices"


@command("regraft calibrate classifier/ --data held_out.csv -o calibrated/")
def calibrate(
    model: Annotated[
        PathLike | None, Argument("MODEL", f"A classifier, a causal LM or a decision model. {MODEL_FORMS}")
    ] = None,
    output: Annotated[PathLike | None, OUTPUT] = None,
    *,
    data: Annotated[
        PathLike | Sequence[PathLike],
        Option("FILE", "Labelled rows: JSON Lines, CSV or Parquet. May repeat.", repeats=True),
    ] = (),
    logits: Annotated[
        PathLike | None, Option("FILE", "Fit on saved logits and labels, with no model. May be an .npz.")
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
    shard_size: ShardSize = DEFAULT_SHARD_SIZE,
    any_base: AnyBase = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.CalibrateResult":
    """Fit temperatures, so that a model's probabilities can be trusted."""
    from regraft.calibration.arguments import FitOptions, data_files, rows_for
    from regraft.calibration.logits import calibrate_logits
    from regraft.calibration.results import CalibrateResult, Fitted
    from regraft.checkpoint.staging import Target, staged
    from regraft.data.tables import DataFile
    from regraft.engine.digests import hash_jobs
    from regraft.engine.runner import Runner
    from regraft.engine.writer import write
    from regraft.formats.receipt import Entry
    from regraft.inputs import open_model
    from regraft.provenance import describe_files, describe_inputs

    settings = FitOptions.among(locals())
    shard_size = parse_size(shard_size, "--shard-size")
    if output is None:
        raise RegraftError("calibrate needs an output folder.")
    if logits is not None and model is None and not data:
        file = DataFile.at(logits)
        return calibrate_logits(
            file, Target.checked(output, (), overwrite=overwrite, also=[file.path]), settings, dry_run
        )
    if model is None or logits is not None:
        raise RegraftError("Give either MODEL with --data FILE, or --logits FILE alone.")

    files, opened = data_files(data), open_model(model, any_base=any_base)
    target = Target.checked(output, opened.sources, overwrite=overwrite, also=[file.path for file in files])
    rows = rows_for(opened.base, files, settings)
    with Runner(workers, memory) as runner:
        with runner.ahead(hash_jobs(() if dry_run else opened.base.tensors.values())):
            runner.use_torch(device)
            from regraft.calibration.calibrate import FOLDED, calibrated, task_for
            from regraft.models.classes import Classes
            from regraft.models.identity import identify

            classes = Classes(trust_remote_code)
            checkpoint = opened.checkpoint(runner, classes)
            task = task_for(runner, classes, checkpoint, rows, settings)

        def result(fitted: Fitted, notes: list[str], warnings: list[str]) -> CalibrateResult:
            return CalibrateResult(
                **dict(fitted),
                source=checkpoint.label,
                output=target.label,
                dry_run=dry_run,
                notes=[*checkpoint.notes, *notes],
                warnings=[*checkpoint.warnings, *warnings],
            )

        if dry_run:
            return result(task.counts, task.notes, task.warnings)
        with staged(target) as stage:
            task.plan(checkpoint, shard_size).require_space(stage)
            done = calibrated(task, checkpoint)
            written = write(runner, stage, task.plan(done.checkpoint, shard_size))
            inputs = describe_inputs(runner, "model", checkpoint, identify(runner, classes, checkpoint))
            account = [
                Entry(tensor=name, action=FOLDED)
                if name in done.fitted.head
                else Entry(tensor=name, action="copied" if value == opened.base.tensors.get(name) else "merged")
                for name, value in checkpoint.tensors.items()
            ]
            options = asdict(task.settings) | {"shard_size": shard_size, "any_base": any_base, "device": runner.device}
            outcome = result(done.fitted, done.notes, done.warnings)
            written.publish("calibrate", options, inputs + describe_files("data", *files), account, outcome)
            return outcome
