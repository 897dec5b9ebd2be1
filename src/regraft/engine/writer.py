"""The writing round."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from regraft.checkpoint import sidefiles
from regraft.checkpoint.sidefiles import SideFiles
from regraft.checkpoint.staging import Stage
from regraft.engine.digests import digest_files
from regraft.engine.job import BLOCKS_PER_JOB, Job
from regraft.engine.runner import Runner
from regraft.formats import shards
from regraft.formats.jsonfiles import dump_json
from regraft.formats.receipt import RECEIPT, Entry, FileDigest, Input, Receipt
from regraft.formats.safetensors import WeightsFile, encode_header, read_safetensors
from regraft.results import Result
from regraft.tensors.hashing import BlockHash, hash_block
from regraft.tensors.reader import Extent, Reader
from regraft.tensors.value import File, Stored, Value

Tallies = dict[tuple[str, str], float]


@dataclass(frozen=True)
class Plan:
    """Everything in an output but its receipt."""

    weights: Mapping[str, Mapping[str, Value]]
    """The tensors of each safetensors file."""
    files: SideFiles

    @classmethod
    def for_model(cls, tensors: Mapping[str, Value], files: SideFiles, shard_size: int) -> "Plan":
        specs = {name: value.spec for name, value in tensors.items()}
        split = shards.split(specs, shard_size)
        weights = {shard: {name: tensors[name] for name in names} for shard, names in split.items()}
        return cls(weights, {**files, **shards.index_of(split, specs)})

    @property
    def nbytes(self) -> int:
        specs = [{name: value.spec for name, value in tensors.items()} for tensors in self.weights.values()]
        weights = sum(len(encode_header(file)) + sum(spec.nbytes for spec in file.values()) for file in specs)
        return weights + sum(map(sidefiles.size_of, self.files.values()))

    @property
    def need(self) -> int:
        """The memory of the job that takes most."""
        return max((job.need for job in _jobs(self.pieces(lambda shard, name: shards.Slot(Path(), 0)))), default=0)

    def pieces(self, slot_of: Callable[[str, str], shards.Slot]) -> list["_Piece"]:
        return [
            _Piece(shard, name, value, block, slot_of(shard, name))
            for shard, tensors in self.weights.items()
            for name, value in tensors.items()
            for block in value.spec.blocks()
        ]

    def require_space(self, stage: Stage) -> None:
        stage.require_space(self.nbytes - sum(map(stage.take_over, self.weights)))


@dataclass(frozen=True)
class Written:
    """A complete output that is still on its stage."""

    runner: Runner
    stage: Stage
    weights: Mapping[str, WeightsFile]
    digests: dict[str, FileDigest]
    tallies: Tallies

    @property
    def tensors(self) -> dict[str, Stored]:
        return {name: value for content in self.weights.values() for name, value in content.tensors.items()}

    def publish(
        self, command: str, options: dict[str, Any], inputs: list[Input], account: list[Entry], result: Result
    ) -> None:
        receipt = Receipt(
            command=command,
            options=options,
            execution=self.runner.execution,
            inputs=inputs,
            account=account,
            result=result.model_dump(mode="json"),
            files=self.digests,
        )
        content = dump_json(receipt.model_dump(mode="json", exclude_none=True))
        sidefiles.write_file(self.stage.output / RECEIPT, content)
        self.stage.publish()


class _Piece(NamedTuple):
    shard: str
    name: str
    value: Value
    block: range
    slot: shards.Slot


def write(runner: Runner, stage: Stage, plan: Plan) -> Written:
    plan.require_space(stage)
    slots = {
        shard: shards.create(stage.output / shard, {name: value.spec for name, value in tensors.items()})
        for shard, tensors in plan.weights.items()
    }
    pieces = plan.pieces(lambda shard, name: slots[shard][name])
    results = runner.run("Writing", _jobs(pieces))

    # Reading the headers back checks them, and pairing each block with a hash confirms that no slot was left empty.
    weights = {shard: read_safetensors(File.at(stage.output / shard, shard)) for shard in plan.weights}
    for piece, block_hash in zip(pieces, (found for hashes, _ in results for found in hashes), strict=True):
        runner.ledger[weights[piece.shard].tensors[piece.name], piece.block.start] = block_hash
    tallies: Counter[tuple[str, str]] = Counter()
    for _, own in results:
        tallies.update(own)
    for name, content in plan.files.items():
        sidefiles.write_file(stage.output / name, content)
    digests = digest_files(runner, weights, {name: stage.output / name for name in sorted(plan.files)})
    return Written(runner, stage, weights, digests, dict(tallies))


def _jobs(pieces: list[_Piece]) -> list[Job[tuple[list[BlockHash], Tallies]]]:
    return [
        Job(_write_pieces, (batch,), sum(len(piece.block) * piece.value.spec.itemsize for piece in batch))
        for batch in _batches(pieces)
    ]


def _batches(pieces: list[_Piece]) -> Iterator[tuple[_Piece, ...]]:
    """A job keeps what it computes until it ends, so small tensors count as a block each."""
    batch: list[_Piece] = []
    for piece in pieces:
        if len(batch) >= BLOCKS_PER_JOB and _starts_grain(piece):
            yield tuple(batch)
            batch = []
        batch.append(piece)
    if batch:
        yield tuple(batch)


def _starts_grain(piece: _Piece) -> bool:
    return piece.block.start % piece.value.grain < piece.value.spec.block_size


def _write_pieces(reader: Reader, pieces: tuple[_Piece, ...]) -> tuple[list[BlockHash], Tallies]:
    hashes = []
    for _, name, value, block, slot in pieces:
        data = value.read_raw(reader, block)
        if len(data) != len(block) * value.spec.itemsize:
            raise RuntimeError(f"{name} yielded {len(data)} bytes for {len(block)} elements of {value.spec.dtype}")
        start = block.start * value.spec.itemsize
        slot.write(start, data)
        copied = isinstance(value, Stored)
        hashes.append(reader.block_hash(value, block) if copied else hash_block(data, value.spec.dtype))
        reader.wrote.append(Extent(slot.path, slot.offset + start, len(data), hashes[-1].stored))
    return hashes, reader.tallies
