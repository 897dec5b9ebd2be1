"""A vec bank on disk: the four files that the maemm trainers read, and the one that regraft adds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeInt, PositiveInt, StrictInt

from regraft import wording
from regraft.errors import RegraftError
from regraft.formats.container import Container, FileLayout, WeightsFile, packed
from regraft.formats.jsonfiles import Json, parse_json, parse_versioned, validated
from regraft.formats.local_paths import short_name
from regraft.results import Record
from regraft.tensors.spec import Spec
from regraft.tensors.value import File, Ref

VECTORS, RECORDS, SPLIT, STATS = "vecs.f32", "records.jsonl", "split.json", "build_stats.json"
INFO = "regraft_bank.json"
TENSOR = "vecs"
"""The name of the vectors in a receipt."""
_VECTOR_FILES = {VECTORS: "float32", "vecs.f16": "float16"}
FILES = (*_VECTOR_FILES, RECORDS, SPLIT, STATS, INFO)
# The RL trainer keeps this many directions for its own evaluation, and draws this many of the other rows for a step.
_RESERVED_DIRECTIONS, _ROWS_PER_STEP = 64, 256


class Origin(Record):
    """Where a feature's activations come from. A scan records it, and a bank passes it on."""

    version: int = 1
    sae_fingerprint: str | None = None
    model: Annotated[str, AfterValidator(short_name)] | None = None
    model_fingerprint: str | None = None
    vocabulary: str | None = None
    """The hash of the tokenizer's ordinary tokens and their ids."""
    module: str | None = None
    layer: int | None = None
    """The block whose output is read, if it is one."""
    center: bool | None = None
    input_scale: float | None = None
    median_norm: float | None = None
    """Of the corpus's tokens at that place."""


class BankInfo(Origin):
    """What the trainers' files do not say."""

    width: PositiveInt
    rows: PositiveInt
    direction: Literal["encoder", "decoder"]
    corpus_peaks: dict[int, float]
    """For each held-out feature."""


class Split(Record):
    train: list[NonNegativeInt] = []
    eval: list[NonNegativeInt]


class Stats(Record):
    n_examples: StrictInt | None = None
    n_train_features: int | None = None
    n_eval_features: int | None = None
    targets_per_feature: int | None = None


@dataclass(frozen=True)
class BankFiles:
    vectors: Ref
    """As [rows, width]."""
    records: list[Json]
    split: Split | None
    stats: Stats | None
    info: BankInfo | None


def is_bank(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*_VECTOR_FILES, RECORDS))


class Vectors(Container):
    """`vecs.f32` has no header. It is taken as one flat tensor, which is digested by blocks like any other."""

    def layout(self, specs: Mapping[str, Spec]) -> FileLayout:
        return packed(b"", specs)

    def read(self, file: File) -> WeightsFile:
        return WeightsFile(file, b"", {TENSOR: Ref(Spec("float32", (file.size // 4,)), file, TENSOR, 0)})


def read_bank(folder: Path) -> BankFiles:
    """The file has no header, so where no one recorded its width, that follows from its size and the row count."""
    name = next((name for name in _VECTOR_FILES if (folder / name).is_file()), None)
    if name is None or not (folder / RECORDS).is_file():
        raise RegraftError(f"{RECORDS if name else VECTORS} is missing.")
    records = _read_records(folder / RECORDS)
    split = validated(Split, _json(folder, SPLIT), SPLIT) if (folder / SPLIT).is_file() else None
    stats = validated(Stats, _json(folder, STATS), STATS) if (folder / STATS).is_file() else None
    info = parse_versioned(BankInfo, folder / INFO, INFO) if (folder / INFO).is_file() else None

    file, element = File.at(folder / name, name), Spec(_VECTOR_FILES[name], ())
    last = max(record["vec_idx"] for record in records)
    rows, source = last + 1, RECORDS
    if info:
        rows, source = info.rows, INFO
    elif stats and stats.n_examples is not None:
        rows, source = stats.n_examples, STATS
    if last >= rows:
        raise RegraftError(f"{RECORDS} has vec_idx {last:,}, but {source} counts {wording.count(rows, 'row')}.")
    spec = element.as_shape(rows, info.width if info else file.size // (rows * element.itemsize))
    if not file.size or file.size != spec.nbytes:
        shape = f"of width {info.width:,} ({spec.nbytes:,} bytes)" if info else "of any width"
        raise RegraftError(f"{name} has {file.size:,} bytes, which is not the {rows:,} rows of {source} {shape}.")
    return BankFiles(Ref(spec, file, name, 0), records, split, stats, info)


def too_small(run_lengths: list[int]) -> list[str]:
    """A warning if the RL trainer would stop, given the number of rows of each direction."""
    left = sum(run_lengths[_RESERVED_DIRECTIONS:])
    if left >= _ROWS_PER_STEP:
        return []
    return [
        f"The bank is too small for maemm's RL trainer, which by default sets {_RESERVED_DIRECTIONS} directions aside "
        f"and needs {_ROWS_PER_STEP} more rows: it has {wording.count(len(run_lengths), 'direction')}, "
        f"and {wording.count(left, 'row')} would be left."
    ]


def _json(folder: Path, name: str) -> Json:
    return parse_json(folder / name, name)


def _read_records(path: Path) -> list[Json]:
    records = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line.decode())
            except (ValueError, RecursionError) as error:
                cause = f"is not JSON ({getattr(error, 'msg', error)})" if line.strip() else "is blank"
                raise RegraftError(f"Line {number} of {RECORDS} {cause}, which stops the trainers.") from None
            match record:
                case {"vec_idx": int(row), "target_text": str()} if row >= 0 and type(record.get("feature", 0)) is int:
                    records.append(record)
                case _:
                    raise RegraftError(
                        f"Line {number} of {RECORDS} needs a `target_text`, and integers as `vec_idx` and `feature`."
                    )
    if not records:
        raise RegraftError(f"{RECORDS} has 0 records, so the bank is empty.")
    return records
