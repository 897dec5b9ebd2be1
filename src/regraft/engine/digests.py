"""Hashing rounds. They read only the blocks that no earlier job has hashed, and they need no torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from regraft.engine.job import Job, runs_of
from regraft.engine.reader import Reader, refuse_non_finite
from regraft.engine.runner import Runner
from regraft.store.checkpoint import Checkpoint, Source
from regraft.store.fingerprint import Fingerprint, TensorPrint
from regraft.store.hashing import BlockHash, combine, file_digest, weights_digest
from regraft.store.headers import WeightsFile
from regraft.store.receipt import FileDigest, Input
from regraft.store.values import Stored, Value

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
    results = iter(runner.run("Hashing", [job for own in jobs.values() for job in own]))
    return hashes | {value: [block for _ in own for block in next(results)] for value, own in jobs.items()}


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
        digests[name] = FileDigest(size=content.file.size, digest=digest, tensors=tensors)
    return digests | {name: _digest_of(path) for name, path in files.items()}


def describe_inputs(runner: Runner, role: str, checkpoint: Checkpoint, fingerprint: str | None = None) -> list[Input]:
    """A checkpoint's sources, for a receipt. Any of their values that is not finite is refused."""
    require_finite(runner, checkpoint.sources)
    return [
        Input(
            role=role if place == 0 else f"{role} adapter",
            source=source.location.label,
            revision=source.location.revision,
            fingerprint=fingerprint,
            files=digest_files(runner, source.weights, source.files),
            decoded=sorted(source.decoded) or None,
        )
        for place, source in enumerate(checkpoint.sources)
    ]


class _Labelled(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def path(self) -> Path: ...


def describe_files(role: str, *files: _Labelled | None) -> list[Input]:
    """Inputs that are one file each, such as text or labelled data."""
    return [Input(role=role, source=own.label, files={own.path.name: _digest_of(own.path)}) for own in files if own]


def require_finite(runner: Runner, sources: tuple[Source, ...]) -> None:
    # Codes are no numbers, whichever dtype holds them. They are checked as they are decoded.
    stored = [value for source in sources for value in source.stored if value.name not in source.decoded]
    hashes = block_hashes(runner, stored)
    for value in stored:
        if not all(block.finite for block in hashes[value]):
            refuse_non_finite(value)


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


def _digest_of(path: Path) -> FileDigest:
    return FileDigest(size=path.stat().st_size, digest=file_digest(path))


def _hash_blocks(reader: Reader, value: Value, blocks: tuple[range, ...]) -> list[BlockHash]:
    return [reader.block_hash(value, block) for block in blocks]
