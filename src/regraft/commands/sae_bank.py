"""`regraft sae bank`."""

from typing import Literal

from regraft.checkpoint.staging import Target, staged
from regraft.engine.digests import hash_jobs
from regraft.engine.runner import Runner
from regraft.options import PathLike
from regraft.sae.opening import open_max_acts, open_sae, open_tokenizer
from regraft.sae.recipe import Recipe
from regraft.sae.results import BankResult


def sae_bank(
    sae: PathLike,
    max_acts: PathLike,
    output: PathLike,
    *,
    tokenizer: PathLike,
    n_features: int = 0,
    targets: int = 3,
    min_act: float = 0.0,
    eval_frac: float = 0.5,
    seed: int = 0,
    direction: Literal["encoder", "decoder"] = "encoder",
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    trust_remote_code: bool = False,
) -> BankResult:
    """Write a vec bank: the directions of an SAE's features, paired with the texts that activate them most.

    Args:
        sae: The SAE's file or folder. It needs no config.
        max_acts: What `sae_scan` wrote, or a max-acts file in either of maemm's layouts.
        output: The folder to write.
        tokenizer: The model that was scanned. Only its tokenizer is read.
        n_features: How many of the alive features to draw; 0 for all.
        targets: The most texts for a feature.
        min_act: A feature is alive if its peak in the corpus is above this.
        eval_frac: The share of the features to hold out. They get no rows.
        seed: For drawing and splitting the features.
        direction: Take each feature's direction from the `encoder` or the `decoder`.
        dry_run: Check the inputs and say what would be written.
        overwrite: Replace an earlier output.
        device: Where near-duplicates are searched: `auto`, `cpu`, `cuda` or `mps`. The bank does not depend on it.
        workers: The number of threads. The result does not depend on it.
        memory: The most memory to use, in bytes or as in `"8GB"`.
        trust_remote_code: Run the tokenizer's own code.
    """
    recipe = Recipe(n_features, targets, float(min_act), float(eval_frac), seed, direction)
    files, windows, tokens = open_sae(sae), open_max_acts(max_acts), open_tokenizer(tokenizer)
    target = Target.checked(output, (files.source, windows, *tokens.sources), overwrite=overwrite)
    with Runner(workers, memory) as runner:
        runner.use_torch(device)
        with runner.ahead(hash_jobs([files.layout.encoder.stored])):
            from regraft.sae.bank import Banking
            from regraft.sae.vocabulary import Vocabulary

            vocabulary = Vocabulary.load(tokens, trust_remote_code)
        banking = Banking(runner, files, windows, tokens, vocabulary, recipe)
        if dry_run:
            return banking.preview(target)
        with staged(target) as stage:
            return banking.run(stage)
