"""The `regraft sae` commands."""

import os
from collections.abc import Sequence
from dataclasses import replace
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
MaxActs = Annotated[PathLike, Argument("MAXACTS", f"A scan, or maemm's max-acts. {_DATA_FORMS}")]
Tokenizer = Annotated[PathLike, Option("MODEL", "The model that was scanned. Only its tokenizer is read.")]


@command("regraft sae scan model/ sae/ --text corpus.jsonl -o scan/")
def sae_scan(
    model: Model,
    sae: Sae,
    output: Output,
    *,
    text: Annotated[PathLike, Option("FILE", "A document on each line: plain text, or JSON Lines.")],
    layer: Layer = None,
    module: Module = None,
    center: Center = None,
    input_scale: InputScale = None,
    window: Annotated[int, Option("N", "The tokens in a window.")] = 32,
    top: Annotated[int, Option("N", "The windows to keep for each feature.")] = 16,
    maemm: Annotated[bool, Switch("Also write the two .pt files that maemm's trainers load.")] = False,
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
    from regraft.checkpoint.staging import Target
    from regraft.data.corpus import shards_of
    from regraft.engine.runner import Runner
    from regraft.formats.banks import Origin
    from regraft.inputs import open_model
    from regraft.sae.arguments import (
        count_documents,
        open_sae,
        require_at_least,
    )

    require_at_least(1, window=window, top=top, batch_size=batch_size)
    shards, files = shards_of(text), open_sae(sae)
    layout = files.ready_to_encode(layer, module, center, input_scale, Origin())
    opened = open_model(model, any_base=any_base)
    sources, corpus = (*opened.sources, files.source), shards[0].file.path
    target = Target.checked(output, sources, overwrite=overwrite, resume=resume, also=[corpus])
    with Runner(workers, memory, ray) as runner:
        documents = count_documents(runner, shards)
        runner.use_torch(device)
        from regraft.models.classes import Classes
        from regraft.sae.scan import Scanning, Windowing

        windowing, classes = Windowing(window, top, batch_size), Classes(trust_remote_code)
        files = replace(files, layout=layout)
        scanning = Scanning(runner, classes, opened, files, documents, windowing, maemm=maemm, on_ray=ray is not None)
        if dry_run:
            return scanning.preview(target)
        with runner.staged(target) as stage:
            return scanning.run(stage)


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
    """Pair the features' directions with their best texts, as a vec bank."""
    from regraft.checkpoint.staging import Target, staged
    from regraft.engine.digests import hash_jobs
    from regraft.engine.runner import Runner
    from regraft.sae.arguments import (
        open_max_acts,
        open_sae,
        open_tokenizer,
    )
    from regraft.sae.recipe import BankRecipe

    recipe = BankRecipe(n_features, targets, float(min_act), float(eval_frac), seed, direction)
    files, windows, tokens = open_sae(sae), open_max_acts(max_acts), open_tokenizer(tokenizer)
    target = Target.checked(output, (files.source, windows, *tokens.sources), overwrite=overwrite)
    with Runner(workers, memory) as runner:
        runner.use_torch(device)
        with runner.ahead(hash_jobs([files.layout.encoder.stored])):
            from regraft.sae.bank import Banking
            from regraft.sae.windows import WindowCodec

            vocabulary = WindowCodec.load(tokens, trust_remote_code)
        banking = Banking(runner, files, windows, tokens, vocabulary, recipe)
        if dry_run:
            return banking.preview(target)
        with staged(target) as stage:
            return banking.run(stage)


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
    any_base: AnyBase = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.ScoreResult":
    """Measure how well texts evoke a bank's held-out features."""
    from regraft.data.tables import DataFile, converted, read_rows
    from regraft.engine.runner import Runner
    from regraft.formats import banks
    from regraft.inputs import open_model
    from regraft.sae.arguments import (
        candidate_of,
        held_out_features,
        open_bank,
        open_max_acts,
        open_sae,
        require_at_least,
    )

    require_at_least(1, batch_size=batch_size)
    label, contents, files = os.fspath(bank), open_bank(bank), open_sae(sae)
    held_out = held_out_features(contents, label, files.label, files.layout.features, files.layout.width)
    if contents.info is None and max_acts is None:
        raise RegraftError(f"{label} has no {banks.INFO} with its features' peaks in the corpus. Give --max-acts.")
    rows = list(converted(read_rows(DataFile.at(texts), "feature"), lambda row: candidate_of(row, held_out, label)))
    source = None if max_acts is None else open_max_acts(max_acts)
    opened = open_model(model, any_base=any_base)
    with Runner(workers, memory) as runner:
        runner.use_torch(device)
        from regraft.models.classes import Classes
        from regraft.sae.score import Baseline, Scoring

        baseline = Baseline.of(runner, label, contents, sorted(held_out), source, files)
        files = replace(files, layout=files.ready_to_encode(layer, module, center, input_scale, baseline.origin))
        return Scoring(runner, Classes(trust_remote_code), opened, files, baseline, rows, batch_size).run(seed)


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
    import numpy as np

    from regraft.engine.runner import Runner
    from regraft.sae.arguments import (
        open_max_acts,
        open_sae,
        open_tokenizer,
        require_at_least,
    )
    from regraft.sae.results import ShowResult

    require_at_least(1, top=top)
    files, source, tokens = open_sae(sae), open_max_acts(max_acts), open_tokenizer(tokenizer)
    features, total = np.ravel(feature).tolist(), files.layout.features
    if absent := [own for own in features if not 0 <= own < total]:
        raise RegraftError(f"{files.label} has no feature {absent[0]}: its {total:,} features are 0 to {total - 1}.")
    with Runner() as runner:
        runner.use_torch("cpu")
        from regraft.sae.autoencoder import fingerprint_of
        from regraft.sae.maxacts import MaxActs, require_same_sae
        from regraft.sae.windows import WindowCodec

        windows = MaxActs.checked(source, files)
        if windows.origin.sae_fingerprint:
            require_same_sae(windows.origin, windows.label, fingerprint_of(runner, files.layout), files.label)
    vocabulary = WindowCodec.load(tokens, trust_remote_code)
    found = [windows.windows_of(own, top, vocabulary) for own in features]
    return ShowResult(sae=files.label, max_acts=windows.label, features=found)
