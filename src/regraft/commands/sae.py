"""The `regraft sae` commands."""

import os
from collections.abc import Sequence
from typing import Annotated, Literal

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    MODEL_FORMS,
    AnyBase,
    Argument,
    Device,
    DryRun,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Ray,
    Resume,
    Seed,
    Switch,
    Texts,
    TrustRemoteCode,
    Workers,
    command,
)

_DATA_FORMS = "A file, a folder, or org/name:path on the Hub."
Model = Annotated[PathLike, Argument("MODEL", f"The model that the SAE reads. {MODEL_FORMS}")]
Sae = Annotated[PathLike, Argument("SAE", f"From dictionary_learning, SAELens, sparsify or Gemma Scope. {_DATA_FORMS}")]
Layer = Annotated[int | None, Option("N", "Read the output of this block, counted from 0.")]
Module = Annotated[str | None, Option("NAME", "Read the output of this module; NAME.input for what goes into it.")]
Center = Annotated[
    bool | None, Switch("Take off each token's mean first, as TransformerLens can.", flag="--center/--no-center")
]
InputScale = Annotated[float | None, Option("X", "Multiplies the activations before they are encoded.")]
BatchSize = Annotated[int, Option("N", "The sequences in a forward pass.")]
BATCH_SIZE = 32
MaxActs = Annotated[PathLike, Argument("MAXACTS", f"A scan, or max-acts as maemm saves them. {_DATA_FORMS}")]
Tokenizer = Annotated[PathLike, Option("MODEL", "The model that was scanned. Only its tokenizer is read.")]


@command("regraft sae scan model/ sae/ --text corpus.jsonl -o scan/")
def sae_scan(
    model: Model,
    sae: Sae,
    output: Output,
    *,
    text: Annotated[
        Texts,
        Option(
            "TEXT", "A file or a folder, with a document in each row or line. May repeat.", repeats=True, required=True
        ),
    ],
    layer: Layer = None,
    module: Module = None,
    center: Center = None,
    input_scale: InputScale = None,
    window: Annotated[int, Option("N", "The tokens in a window.")] = 32,
    top: Annotated[int, Option("N", "The windows to keep for each feature.")] = 16,
    maemm: Annotated[bool, Switch("Also write the two .pt files for maemm's trainers; see `sae bank --help`.")] = False,
    batch_size: BatchSize = BATCH_SIZE,
    any_base: AnyBase = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    ray: Ray = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.ScanResult":
    """Find the windows of a corpus that activate each feature most."""
    from regraft.workspace import Workspace

    with Workspace("sae scan", locals()) as work:
        from regraft.data.corpus import shards_of
        from regraft.data.text import listed_texts, open_text, pooled
        from regraft.formats.banks import Origin
        from regraft.sae.arguments import count_documents, open_sae, require_at_least

        require_at_least(1, window=window, top=top, batch_size=batch_size)
        texts, files = list(map(open_text, listed_texts(text))), open_sae(sae)
        files = files.ready_to_encode(layer, module, center, input_scale, Origin())
        if (corpus := pooled(texts)) is None:
            raise RegraftError("Give --text the corpus to scan.")
        opened = work.open_model("model", model)
        work.add_sources([files.source])
        work.add_texts(texts)
        work.set_output(output)
        documents = count_documents(work.runner, shards_of(corpus, work.scratch))
        work.use_torch()
        from regraft.sae.scan import Windowing, scan_corpus

        windowing = Windowing(window, top, batch_size)
        return scan_corpus(work, opened, files, documents, windowing, maemm=maemm, on_ray=ray is not None)


@command("regraft sae bank sae/ scan/ --tokenizer model/ -o bank/")
def sae_bank(
    sae: Sae,
    max_acts: MaxActs,
    output: Output,
    *,
    tokenizer: Tokenizer,
    n_features: Annotated[int, Option("N", "How many of the alive features to draw; 0 for all.")] = 0,
    targets: Annotated[int, Option("N", "The most texts for a feature.")] = 3,
    min_act: Annotated[float, Option("X", "A feature is alive if it peaks above this.")] = 0.0,
    eval_frac: Annotated[float, Option("X", "The share of the features to hold out.")] = 0.5,
    seed: Seed = DEFAULT_SEED,
    direction: Annotated[
        Literal["encoder", "decoder"], Option("encoder|decoder", "Where the vectors come from.")
    ] = "encoder",
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.BankResult":
    """Pair the features' directions with their best texts, as a vec bank.

    A vec bank is the training set of maemm (https://github.com/ceselder/maemm), which teaches a model to write text
    that evokes a given direction in its activations.
    """
    from regraft.workspace import Workspace

    with Workspace("sae bank", locals()) as work:
        from regraft.models.vocabulary import Vocabulary
        from regraft.sae.arguments import open_max_acts, open_sae, open_tokenizer
        from regraft.sae.recipe import BankRecipe

        recipe = BankRecipe(n_features, targets, float(min_act), float(eval_frac), seed, direction)
        files, windows, tokens = open_sae(sae), open_max_acts(max_acts), open_tokenizer(tokenizer)
        work.add_sources([files.source, windows, *tokens.sources])
        work.set_output(output)
        work.use_torch()
        with work.hashing([files.layout.encoder.stored]):
            from regraft.sae.bank import build_bank

            vocabulary = Vocabulary(tokens, work.classes.tokenizer)
            _ = vocabulary.tokenizer  # Loading it takes long enough to hash much of the encoder.
        return build_bank(work, files, windows, vocabulary, recipe)


@command("regraft sae score model/ sae/ bank/ --texts generated.jsonl")
def sae_score(
    model: Model,
    sae: Sae,
    bank: Annotated[PathLike, Argument("BANK", "A vec bank: a folder, or org/name:path on the Hub.")],
    *,
    texts: Annotated[PathLike, Option("FILE", "JSON Lines, CSV or Parquet with `feature` and `text`.")],
    max_acts: Annotated[
        PathLike | None, Option("FILE", "Gives the corpus's peaks, for a bank that regraft did not write.")
    ] = None,
    layer: Layer = None,
    module: Module = None,
    center: Center = None,
    input_scale: InputScale = None,
    batch_size: BatchSize = BATCH_SIZE,
    seed: Seed = DEFAULT_SEED,
    any_base: Annotated[bool, Switch("Go on with another model or place than the bank's, or an adapter's.")] = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.ScoreResult":
    """Measure how well texts evoke a bank's held-out features."""
    from regraft.workspace import Workspace

    with Workspace("sae score", locals()) as work:
        from regraft.data.tables import DataFile, converted, read_rows
        from regraft.formats import banks
        from regraft.sae import arguments

        arguments.require_at_least(1, batch_size=batch_size)
        label, contents, files = os.fspath(bank), arguments.open_bank(bank), arguments.open_sae(sae)
        held_out = arguments.held_out_features(contents, label, files)
        if contents.info is None and max_acts is None:
            raise RegraftError(f"{label} has no {banks.INFO} with its features' peaks in the corpus. Give --max-acts.")
        table = read_rows(DataFile.at(texts), "feature")
        rows = list(converted(table, lambda row: arguments.candidate_of(row, held_out, label)))
        source = None if max_acts is None else arguments.open_max_acts(max_acts)
        opened = work.open_model("model", model)
        work.use_torch()
        from regraft.sae.score import Baseline, score_texts

        baseline = Baseline.of(work.runner, label, contents, sorted(held_out), source, files)
        files = files.ready_to_encode(layer, module, center, input_scale, baseline.origin)
        return score_texts(work, opened, files, baseline, rows, batch_size)


@command("regraft sae show sae/ scan/ --tokenizer model/ --feature 7")
def sae_show(
    sae: Sae,
    max_acts: MaxActs,
    *,
    tokenizer: Tokenizer,
    feature: Annotated[int | Sequence[int], Option("N", "The feature to show. May repeat.", repeats=True)],
    top: Annotated[int, Option("N", "The most windows for each.")] = 8,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.ShowResult":
    """Print a feature's best windows, highlighted."""
    from regraft.workspace import Workspace

    with Workspace("sae show", {**locals(), "device": "cpu"}) as work:
        import numpy as np

        from regraft.sae.arguments import open_max_acts, open_sae, open_tokenizer, require_at_least

        require_at_least(1, top=top)
        files, source, tokens = open_sae(sae), open_max_acts(max_acts), open_tokenizer(tokenizer)
        features, total = np.ravel(feature).tolist(), files.layout.features
        if absent := [number for number in features if not 0 <= number < total]:
            raise RegraftError(
                f"{files.label} has no feature {absent[0]}: its {total:,} features are 0 to {total - 1}."
            )
        work.use_torch()
        from regraft.sae.maxacts import show_features

        return show_features(work, files, source, tokens, features, top)
