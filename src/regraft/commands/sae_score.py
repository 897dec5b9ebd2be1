"""`regraft sae score`."""

import os
from dataclasses import replace

from regraft.data.tables import BadRow, DataFile, Row, as_text, converted, read_rows
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats import banks
from regraft.inputs import open_model
from regraft.options import PathLike
from regraft.sae.opening import open_bank, open_max_acts, open_sae, require_at_least
from regraft.sae.results import ScoreResult


def sae_score(
    model: PathLike,
    sae: PathLike,
    bank: PathLike,
    *,
    texts: PathLike,
    max_acts: PathLike | None = None,
    layer: int | None = None,
    module: str | None = None,
    center: bool | None = None,
    input_scale: float | None = None,
    batch_size: int = 32,
    seed: int = 0,
    any_base: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    trust_remote_code: bool = False,
) -> ScoreResult:
    """Measure how well texts evoke a bank's held-out features.

    Args:
        model: The model whose activations the SAE reads.
        sae: The SAE that the bank was made from.
        bank: The bank's folder.
        texts: JSON Lines, CSV or Parquet with `feature` and `text`. Of several texts for a feature, the best counts.
        max_acts: Gives the features' peaks in the corpus. A bank that regraft wrote has them.
        layer: Read the output of this block. By default the bank, or else the SAE's config, says where.
        module: Read the output of this module, or with `.input` at the end what goes into it.
        center: Whether each token's mean is taken off first. By default as in the scan.
        input_scale: Multiplies the activations before they are encoded. By default as in the scan.
        batch_size: The texts in a forward pass.
        seed: For the random controls.
        any_base: Apply a bound adapter to a base other than its own.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads. The result does not depend on it.
        memory: The most memory to use, in bytes or as in `"8GB"`.
        trust_remote_code: Run the model's own code.
    """
    require_at_least(1, batch_size=batch_size)
    label, contents, files = os.fspath(bank), open_bank(bank), open_sae(sae)
    held_out = _held_out(contents, label, files.label, files.layout.features, files.layout.width)
    if contents.info is None and max_acts is None:
        raise RegraftError(f"{label} has no {banks.INFO} with its features' peaks in the corpus. Give --max-acts.")
    rows = list(converted(read_rows(DataFile.at(texts), "feature"), lambda row: _candidate(row, held_out, label)))
    source = None if max_acts is None else open_max_acts(max_acts)
    opened = open_model(model, any_base=any_base)
    with Runner(workers, memory) as runner:
        runner.use_torch(device)
        from regraft.models.classes import Classes
        from regraft.sae.score import Baseline, Scoring

        baseline = Baseline.of(runner, label, contents, sorted(held_out), source, files)
        files = replace(files, layout=files.ready_to_encode(layer, module, center, input_scale, baseline.origin))
        return Scoring(runner, Classes(trust_remote_code), opened, files, baseline, rows, batch_size).run(seed)


def _held_out(bank: banks.BankFiles, label: str, sae: str, features: int, width: int) -> set[int]:
    if bank.split is None or not bank.split.eval:
        raise RegraftError(f"{label} holds out no features: its {banks.SPLIT} is missing, or has none under `eval`.")
    if (own := bank.vectors.spec.shape[1]) != width:
        raise RegraftError(f"{label} is for another SAE: it has width {own:,}, and {sae} has {width:,}.")
    if (last := max(bank.split.eval + bank.split.train)) >= features:
        raise RegraftError(f"{label} is for another SAE: it lists feature {last:,}, and {sae} has {features:,}.")
    return set(bank.split.eval)


def _candidate(row: Row, held_out: set[int], bank: str) -> tuple[int, str]:
    feature, text = as_text(row.need("feature")).removesuffix(".0"), row.need("text")
    if not feature.isdecimal():
        raise BadRow(f"has {feature!r} as its `feature`, which is no feature's number")
    if int(feature) not in held_out:
        raise BadRow(f"is for feature {feature}, which {bank} does not hold out")
    if isinstance(text, list | dict):
        raise BadRow("needs one string as its `text`. Give each text a row of its own")
    return int(feature), "" if text is None else str(text)
