"""`regraft calibrate`."""

from collections.abc import Sequence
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

Data = Annotated[
    PathLike | Sequence[PathLike],
    Option("FILE", "Labelled rows: JSON Lines, CSV or Parquet. May repeat.", repeats=True),
]
By = Annotated[str | None, Option("COLUMN", "Fit a temperature for each value of this column.")]
MinCount = Annotated[int, Option("N", "A smaller bucket falls back to its type, then to all rows.")]
MIN_COUNT = 40
MinTemperature = Annotated[float, Option("T", "The lower bound of the fit.")]
MIN_TEMPERATURE = 0.05
MaxTemperature = Annotated[float, Option("T", "The upper bound of the fit.")]
MAX_TEMPERATURE = 20.0
Link = Annotated[str | None, Option("softmax|sigmoid", "sigmoid takes each logit as a yes or no.")]
Rule = Annotated[str, Option("exact|thx01", "thx01 fits on a grid, as the makers of that decision model do.")]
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
    data: Data = (),
    logits: Annotated[
        PathLike | None, Option("FILE", "Fit on saved logits and labels, with no model. May be an .npz.")
    ] = None,
    logits_are: Annotated[
        str | None, Option("logits|probabilities", "Probabilities are converted. Unless named here, they are refused.")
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
    """Fit temperatures, so that a model's probabilities can be trusted.

    A decision model answers typed questions about a text in one pass of an encoder. Its folder is that of laya
    (https://huggingface.co/convaiinnovations/laya) or thx01 (https://huggingface.co/doofz/THX-01).
    """
    from regraft.workspace import Workspace

    with Workspace("calibrate", arguments := locals()) as work:
        from regraft.calibration.arguments import TemperatureOptions, data_files, rows_for
        from regraft.calibration.logits import LOGITS, PROBABILITIES, calibrate_logits
        from regraft.data.tables import DataFile

        options, shard_size = TemperatureOptions.among(arguments), parse_size(shard_size, "--shard-size")
        if output is None:
            raise RegraftError("calibrate needs an output folder.")
        if logits_are not in (None, LOGITS, PROBABILITIES):
            raise RegraftError(f"--logits-are must be logits or probabilities, not {logits_are!r}.")
        if logits is not None and model is None and not data:
            work.add_files("logits", file := DataFile.at(logits))
            work.set_output(output)
            return calibrate_logits(work, file, options, logits_are)
        if model is None or logits is not None:
            raise RegraftError("Give either MODEL with --data FILE, or --logits FILE alone.")
        if logits_are:
            raise RegraftError("--logits-are describes a --logits FILE. Leave it out with a MODEL.")

        files, opened = data_files(data), work.open_model("model", model)
        work.add_files("data", *files)
        work.set_output(output)
        rows = rows_for(opened.base, files, options)
        with work.hashing(opened.base.tensors.values()):
            work.use_torch()
            from regraft.calibration.calibrate import calibrate_model
        return calibrate_model(work, opened, rows, options, shard_size)
