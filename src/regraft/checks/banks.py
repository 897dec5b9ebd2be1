"""Whether the files of a vec bank agree with each other, as the trainers that read them assume."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from regraft import wording
from regraft.checks.results import BankShape
from regraft.errors import RegraftError
from regraft.formats import banks
from regraft.formats.banks import RECORDS, SPLIT, STATS, BankFiles
from regraft.tensors.spec import BLOCK_ELEMENTS
from regraft.tensors.value import Ref

_NORM_TOLERANCE = 0.01


@dataclass(frozen=True)
class BankCheck:
    shape: BankShape | None
    faults: list[str]
    warnings: list[str]


def check_bank(folder: Path) -> BankCheck:
    try:
        bank = banks.read_bank(folder)
    except RegraftError as error:
        return BankCheck(None, [str(error)], [])
    rows, width = bank.vectors.spec.shape
    norms, runs = _norms_and_runs(bank.vectors)
    run_lengths = np.bincount(runs).tolist()
    faults = [*_vector_faults(bank, norms, runs), *_record_faults(bank), *_count_faults(bank)]
    warnings = banks.too_small(run_lengths)
    if bank.split is None:
        warnings.append(f"There is no {SPLIT}, so no features are held out for scoring.")
    if not _in_step(bank) and len(bank.records) > rows:
        warnings.append(f"Records share rows. That suits pretraining, but the RL trainer reads {RECORDS} by line.")
    return BankCheck(BankShape(rows=rows, width=width, directions=len(run_lengths)), faults, warnings)


def _norms_and_runs(vectors: Ref) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Each row's norm, and the number of the run of equal rows that it is in."""
    rows, width = vectors.spec.shape
    norms, starts_run = np.empty(rows), np.zeros(rows, bool)
    step = max(BLOCK_ELEMENTS // width, 1)
    for first in range(0, rows, step):
        start, stop = max(first - 1, 0), min(first + step, rows)
        part = vectors.read_bytes(range(start * width, stop * width)).view(vectors.spec.dtype).reshape(-1, width)
        with np.errstate(all="ignore"):
            norms[start:stop] = np.sqrt(np.einsum("ij,ij->i", part, part, dtype=np.float32))
        starts_run[start + 1 : stop] = (part[1:] != part[:-1]).any(1)
    return norms, starts_run.cumsum()


def _vector_faults(bank: BankFiles, norms: NDArray[np.float64], runs: NDArray[np.int64]) -> Iterator[str]:
    name, width = bank.vectors.name, bank.vectors.spec.shape[1]
    if broken := np.flatnonzero(~np.isfinite(norms)).tolist():
        yield f"{name} holds NaN or infinite values, in {_some('row', broken)}."
    if uneven := np.flatnonzero(np.isfinite(norms) & (abs(norms - 1) > _NORM_TOLERANCE)).tolist():
        yield f"At width {width:,}, {name} has no unit vector in {_some('row', uneven)} (norm {norms[uneven[0]]:.3g})."
    runs_of = defaultdict(set)
    for record in bank.records:
        if "feature" in record and np.isfinite(norms[record["vec_idx"]]):
            runs_of[record["feature"]].add(runs[record["vec_idx"]])
    if scattered := [feature for feature, its_runs in runs_of.items() if len(its_runs) > 1]:
        yield f"The rows of {_some('feature', scattered)} are not equal and adjacent, so RL's evaluation would leak."


def _record_faults(bank: BankFiles) -> Iterator[str]:
    rows = bank.vectors.spec.shape[0]
    if len(bank.records) < rows or (bank.info and len(bank.records) > rows):
        yield f"{RECORDS} has {wording.count(len(bank.records), 'record')} for {wording.count(rows, 'row')}."
    elif len(bank.records) == rows and not _in_step(bank):
        yield f"{RECORDS} is not in the order of the rows, and the RL trainer reads it by line."
    if bank.split is None:
        return
    features = {record["feature"] for record in bank.records if "feature" in record}
    train, held_out = set(bank.split.train), set(bank.split.eval)
    if both := train & held_out:
        yield f"{SPLIT} lists {_some('feature', both)} under both train and eval."
    if leaked := features & held_out:
        yield f"{RECORDS} has rows for held-out {_some('feature', leaked)}."
    if train and (unlisted := features - train - held_out):
        yield f"{RECORDS} has rows for {_some('feature', unlisted)}, which {SPLIT} does not list."
    if bank.info and (unmatched := held_out ^ bank.info.corpus_peaks.keys()):
        yield f"{SPLIT} and {banks.INFO} disagree on whether to hold out {_some('feature', unmatched)}."


def _count_faults(bank: BankFiles) -> Iterator[str]:
    if bank.stats is None:
        return
    counted = {"n_examples": bank.vectors.spec.shape[0]}
    if bank.split:
        counted |= {"n_train_features": len(bank.split.train), "n_eval_features": len(bank.split.eval)}
    for field, actual in counted.items():
        if (stated := getattr(bank.stats, field)) not in (None, actual):
            yield f"{STATS} has {field} {stated:,}, but there are {actual:,}."
    if (most := bank.stats.targets_per_feature) is not None:
        counts = Counter(record["feature"] for record in bank.records if "feature" in record)
        if crowded := [feature for feature, count in counts.items() if count > most]:
            yield f"{STATS} has targets_per_feature {most}, but there are more for {_some('feature', crowded)}."


def _in_step(bank: BankFiles) -> bool:
    return all(record["vec_idx"] == line for line, record in enumerate(bank.records))


def _some(noun: str, numbers: Iterable[int]) -> str:
    shown = list(map(str, sorted(numbers)))
    return f"{noun}s {wording.listing(shown)}" if len(shown) > 1 else f"{noun} {shown[0]}"
