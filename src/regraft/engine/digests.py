"""Hashing rounds. They read only the blocks that no earlier job has hashed, and they need no torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from regraft.engine.job import Job, runs_of
from regraft.engine.runner import Runner
from regraft.formats.container import WeightsFile
from regraft.formats.fingerprint import Fingerprint, TensorPrint
from regraft.formats.receipt import FileDigest
from regraft.formats.tensor_groups import SHORT_DIGEST
from regraft.tensors.hashing import BlockHash, combine, file_digest, weights_digest
from regraft.tensors.reader import Reader
from regraft.tensors.value import Stored, Value

_PROBE_ELEMENTS = 4096


def hash_jobs(values: Iterable[Value]) -> Iterator[Job[list[BlockHash]]]:
    for value in values:
        for run in runs_of(value.spec.blocks()):
            yield Job(_hash_blocks, (value, run), sum(map(len, run)) * value.spec.itemsize)


def block_hashes(runner: Runner, values: Iterable[Value]) -> dict[Value, list[BlockHash]]:
    hashes: dict[Value, list[BlockHash]] = {}
    jobs = {}
    for value in values:
        blocks = value.spec.blocks()
        if isinstance(value, Stored) and all((value, block.start) in runner.ledger for block in blocks):
            hashes[value] = [runner.ledger[value, block.start] for block in blocks]
        else:
            jobs[value] = list(hash_jobs([value]))
    results = iter(runner.run("Hashing", [job for parts in jobs.values() for job in parts]))
    return hashes | {value: [block for _ in parts for block in next(results)] for value, parts in jobs.items()}


def table_of(runner: Runner, tensors: Mapping[str, Value]) -> Fingerprint:
    hashes = block_hashes(runner, tensors.values())
    return Fingerprint(
        tensors={
            name: TensorPrint(shape=value.spec.shape, hash=combine(block.value for block in hashes[value]))
            for name, value in tensors.items()
        }
    )


def digest_files(
    runner: Runner, weights: Mapping[str, WeightsFile], files: Mapping[str, Path]
) -> dict[str, FileDigest]:
    hashes = block_hashes(runner, [value for content in weights.values() for value in content.tensors.values()])
    digests = {}
    for name, content in weights.items():
        tensors = {key: combine(block.stored for block in hashes[value]) for key, value in content.tensors.items()}
        digest = weights_digest(content.header, tensors.values())
        starts = {key: whole[:SHORT_DIGEST] for key, whole in tensors.items()}
        digests[name] = FileDigest(size=content.file.size, digest=digest, tensors=starts)
    return digests | {name: digest_of(path) for name, path in files.items()}


def same_values(reader: Reader, first: Value, second: Value) -> bool:
    """Whether two tensors hold the same numbers, in whichever dtypes."""
    if first == second:
        return True
    if first.spec.shape != second.spec.shape:
        return False
    if isinstance(first, Stored) and isinstance(second, Stored) and first.spec == second.spec:
        probe = range(min(first.spec.numel, _PROBE_ELEMENTS))
        if first.read_bytes(probe).tobytes() != second.read_bytes(probe).tobytes():
            return False
    return all(
        reader.block_hash(first, block).value == reader.block_hash(second, block).value for block in first.spec.blocks()
    )


def digest_of(path: Path) -> FileDigest:
    return FileDigest(size=path.stat().st_size, digest=file_digest(path))


def _hash_blocks(reader: Reader, value: Value, blocks: tuple[range, ...]) -> list[BlockHash]:
    return [reader.block_hash(value, block) for block in blocks]
