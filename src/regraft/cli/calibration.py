"""The commands that fit temperatures."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

import regraft
from regraft.cli import options
from regraft.cli.running import run

commands = Typer()

_DATA = Option("--data", metavar="FILE", help="Labelled rows: JSON Lines, CSV or Parquet. May repeat.")
By = Annotated[str | None, Option(metavar="COLUMN", help="Fit a temperature for each value of this column.")]
MinCount = Annotated[int, Option(metavar="N", help="A smaller bucket falls back to its type, then to all rows.")]
MinTemperature = Annotated[float, Option(metavar="T", help="The lower bound of the fit.")]
MaxTemperature = Annotated[float, Option(metavar="T", help="The upper bound of the fit.")]
Link = Annotated[str | None, Option(metavar="softmax|sigmoid", help="sigmoid takes each logit as a yes or no.")]
Rule = Annotated[str, Option(metavar="exact|thx01", help="thx01 follows that project's own recipe.")]
ShuffleOptions = Annotated[
    str | None, Option(metavar="MIN:MAX", help="Ask a decision model's choices with subsets of this many options.")
]
Folds = Annotated[int, Option(metavar="N", help="For cross-validating the figures.")]
Bins = Annotated[int, Option(metavar="N", help="For the calibration error.")]
TextColumn = Annotated[str, Option(metavar="NAME", help="A classifier's text.")]
TextPairColumn = Annotated[str | None, Option(metavar="NAME", help="Its second text; by default any text_pair.")]
LabelColumn = Annotated[str, Option(metavar="NAME", help="The answer: a name, an index, or each option's share.")]
PromptColumn = Annotated[str, Option(metavar="NAME", help="A language model's prompt.")]
ChoicesColumn = Annotated[str, Option(metavar="NAME", help="The options that may follow the prompt.")]


@commands.command(epilog="Example: regraft calibrate classifier/ --data held_out.csv -o calibrated/")
def calibrate(
    context: Context,
    output: options.Output,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help=f"A classifier, a causal LM or a decision model. {options.MODEL_FORMS}"),
    ] = None,
    data: Annotated[list[str] | None, _DATA] = None,
    logits: Annotated[
        str | None, Option(metavar="FILE", help="Fit on saved logits and labels, with no model. May be an .npz.")
    ] = None,
    by: By = None,
    min_count: MinCount = 40,
    min_temperature: MinTemperature = 0.05,
    max_temperature: MaxTemperature = 20.0,
    link: Link = None,
    rule: Rule = "exact",
    shuffle_options: ShuffleOptions = None,
    folds: Folds = 5,
    bins: Bins = 10,
    text_column: TextColumn = "text",
    text_pair_column: TextPairColumn = None,
    label_column: LabelColumn = "label",
    prompt_column: PromptColumn = "prompt",
    choices_column: ChoicesColumn = "choices",
    shard_size: options.ShardSize = "5GB",
    any_base: options.AnyBase = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    seed: options.Seed = 0,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Fit temperatures, so that a model's probabilities can be trusted."""
    from regraft.views.calibration import show_calibrate

    run(regraft.calibrate, context.params, show_calibrate)


@commands.command(epilog="Example: regraft soup run1/ run2/ --data held_out.csv -o soup/")
def soup(
    context: Context,
    models: Annotated[list[str], Argument(metavar="MODEL MODEL...", help=f"What to average. {options.MODEL_FORMS}")],
    output: options.Output,
    data: Annotated[list[str], _DATA],
    weights: Annotated[
        str | None, Option(metavar="W,W...", help="One for each model. By default they are searched for.")
    ] = None,
    by: By = None,
    min_count: MinCount = 40,
    min_temperature: MinTemperature = 0.05,
    max_temperature: MaxTemperature = 20.0,
    link: Link = None,
    rule: Rule = "exact",
    shuffle_options: ShuffleOptions = None,
    folds: Folds = 5,
    bins: Bins = 10,
    text_column: TextColumn = "text",
    text_pair_column: TextPairColumn = None,
    label_column: LabelColumn = "label",
    prompt_column: PromptColumn = "prompt",
    choices_column: ChoicesColumn = "choices",
    files_from: Annotated[
        str | None, Option(metavar="MODEL", help="Gives the config and tokenizer; by default the first model.")
    ] = None,
    dtype: Annotated[str | None, Option(metavar="fp32|fp16|bf16", help="That of the output.")] = None,
    shard_size: options.ShardSize = "5GB",
    any_base: options.AnyBase = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    seed: options.Seed = 0,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Average models, refit their temperatures, and compare the result with each of them."""
    from regraft.views.calibration import show_soup

    run(regraft.soup, context.params, show_soup)
