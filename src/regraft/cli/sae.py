"""The `sae` commands."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

import regraft
from regraft.cli import options
from regraft.cli.running import run

commands = Typer(help="From a sparse autoencoder and some text to a vec bank and a score.", no_args_is_help=True)

_DATA_FORMS = "A file, a folder, or org/name:path on the Hub."
Model = Annotated[str, Argument(metavar="MODEL", help=f"The model that the SAE reads. {options.MODEL_FORMS}")]
Sae = Annotated[
    str, Argument(metavar="SAE", help=f"From dictionary_learning, SAELens, sparsify or Gemma Scope. {_DATA_FORMS}")
]
MaxActs = Annotated[str, Argument(metavar="MAXACTS", help=f"A scan, or maemm's max-acts. {_DATA_FORMS}")]
Tokenizer = Annotated[str, Option(metavar="MODEL", help="The model that was scanned. Only its tokenizer is read.")]
Layer = Annotated[int | None, Option(metavar="N", help="Read the output of this block, counted from 0.")]
Module = Annotated[
    str | None, Option(metavar="NAME", help="Read the output of this module; NAME.input for what goes into it.")
]
Center = Annotated[
    bool | None, Option("--center/--no-center", help="Take off each token's mean first, as TransformerLens can.")
]
InputScale = Annotated[float | None, Option(metavar="X", help="Multiplies the activations before they are encoded.")]
BatchSize = Annotated[int, Option(metavar="N", help="The sequences in a forward pass.")]


@commands.command(epilog="Example: regraft sae scan model/ sae/ --text corpus.jsonl -o scan/")
def scan(
    context: Context,
    model: Model,
    sae: Sae,
    output: options.Output,
    text: Annotated[str, Option(metavar="FILE", help="A document on each line: plain text, or JSON Lines.")],
    layer: Layer = None,
    module: Module = None,
    center: Center = None,
    input_scale: InputScale = None,
    window: Annotated[int, Option(metavar="N", help="The tokens in a window.")] = 32,
    top: Annotated[int, Option(metavar="N", help="The windows to keep for each feature.")] = 16,
    maemm: Annotated[bool, Option("--maemm", help="Also write the two .pt files that maemm's trainers load.")] = False,
    batch_size: BatchSize = 32,
    any_base: options.AnyBase = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    resume: options.Resume = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    ray: options.Ray = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Find the windows of a corpus that activate each feature most."""
    from regraft.views.sae import show_scan

    run(regraft.sae_scan, context.params, show_scan)


@commands.command(epilog="Example: regraft sae bank sae/ scan/ --tokenizer model/ -o bank/")
def bank(
    context: Context,
    sae: Sae,
    max_acts: MaxActs,
    output: options.Output,
    tokenizer: Tokenizer,
    n_features: Annotated[int, Option(metavar="N", help="How many of the alive features to draw; 0 for all.")] = 0,
    targets: Annotated[int, Option(metavar="N", help="The most texts for a feature.")] = 3,
    min_act: Annotated[float, Option(metavar="X", help="A feature is alive if it peaks above this.")] = 0.0,
    eval_frac: Annotated[float, Option(metavar="X", help="The share of the features to hold out.")] = 0.5,
    seed: options.Seed = 0,
    direction: Annotated[str, Option(metavar="encoder|decoder", help="Where the vectors come from.")] = "encoder",
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Pair the features' directions with their best texts, as a vec bank."""
    from regraft.views.sae import show_bank

    run(regraft.sae_bank, context.params, show_bank)


@commands.command(epilog="Example: regraft sae score model/ sae/ bank/ --texts generated.jsonl")
def score(
    context: Context,
    model: Model,
    sae: Sae,
    bank: Annotated[str, Argument(metavar="BANK", help="A vec bank: a folder, or org/name:path on the Hub.")],
    texts: Annotated[str, Option(metavar="FILE", help="JSON Lines, CSV or Parquet with `feature` and `text`.")],
    max_acts: Annotated[
        str | None, Option(metavar="FILE", help="Gives the corpus's peaks, for a bank that regraft did not write.")
    ] = None,
    layer: Layer = None,
    module: Module = None,
    center: Center = None,
    input_scale: InputScale = None,
    batch_size: BatchSize = 32,
    seed: options.Seed = 0,
    any_base: options.AnyBase = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    workers: options.Workers = None,
    memory: options.Memory = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Measure how well texts evoke a bank's held-out features."""
    from regraft.views.sae import show_score

    run(regraft.sae_score, context.params, show_score)


@commands.command(epilog="Example: regraft sae show sae/ scan/ --tokenizer model/ --feature 7")
def show(
    context: Context,
    sae: Sae,
    max_acts: MaxActs,
    tokenizer: Tokenizer,
    feature: Annotated[list[int], Option(metavar="N", help="The feature to show. May repeat.")],
    top: Annotated[int, Option(metavar="N", help="The most windows for each.")] = 8,
    as_json: options.AsJson = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Print a feature's best windows, highlighted."""
    from regraft.views.sae import show_features

    run(regraft.sae_show, context.params, show_features)
