"""The writing round."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from regraft.checkpoint import diffusion, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.checkpoint.folders import container_for, require_inside
from regraft.checkpoint.sidefiles import SideFiles
from regraft.checkpoint.staging import Stage
from regraft.engine.digests import digest_files
from regraft.engine.job import BLOCKS_PER_JOB, Job, parts_of
from regraft.engine.measuring import measured
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats import shards
from regraft.formats.container import Container, Slot, WeightsFile
from regraft.formats.receipt import FileDigest
from regraft.formats.safetensors import Safetensors
from regraft.tensors.hashing import BlockHash, hash_block
from regraft.tensors.names import in_component, split_component
from regraft.tensors.reader import Extent, Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import File, Measured, Stored, Value

Tallies = dict[tuple[str, str], float]
_Wrote = tuple[list[BlockHash], Tallies]
_MOST_ELEMENTS_FOR_ONE_JOB = 1 << 28  # A few seconds' work, for which the other workers may have to wait at the end.


@dataclass(frozen=True)
class Plan:
    """Everything in an output but its receipt."""

    weights: Mapping[str, Mapping[str, Value]]
    """The tensors of each weights file."""
    files: SideFiles
    containers: Mapping[str, Container] = field(default_factory=dict)
    """Where a file's name does not say all about it."""
    components: Mapping[str, str] = field(default_factory=dict)
    """For each file that holds a model's component or a shard of one, that component."""

    @classmethod
    def for_model(
        cls, tensors: Mapping[str, Value], files: SideFiles, shard_size: int, like: Checkpoint | None = None
    ) -> "Plan":
        """The root weights in shards, and each component in its own file. `like` is the model that it was made from."""
        if like is not None and diffusion.is_diffusion(like):
            return cls._in_files_of(like.sources[0], tensors, files)
        weights: dict[str | None, dict[str, Value]] = {None: {}}
        for key, value in tensors.items():
            component, name = split_component(key)
            weights.setdefault(component, {})[name] = value
        root = weights[None]
        specs = _specs(root)
        split = shards.split(specs, shard_size)
        sharded = {shard: {name: root[name] for name in names} for shard, names in split.items()}
        components = {file: content for file, content in weights.items() if file}
        for file in components:  # An adapter's files may have named it.
            require_inside(file, "A tensor's name")
        return cls(
            sharded | components,
            {**files, **shards.index_of(split, specs)},
            components={file: file for file in components},
        )

    @classmethod
    def _in_files_of(cls, source: Source, tensors: Mapping[str, Value], files: SideFiles) -> "Plan":
        """A diffusion model's loaders go by its form, so it keeps its files' names, shards and header metadata."""
        homes = {name: file for file in source.weights for name in source.names_in(file)}
        last = {source.components.get(file): file for file in source.weights}
        weights: dict[str, dict[str, Value]] = {}
        containers: dict[str, Container] = {}
        components = {}
        for key, value in tensors.items():
            component, name = split_component(key)
            home = homes.get(key) or last.get(component) or component or "model.safetensors"
            require_inside(home, "A tensor's name")
            file = diffusion.as_safetensors(home)
            weights.setdefault(file, {})[name] = value
            if home in source.weights and file not in containers:
                containers[file] = Safetensors(diffusion.still_true(source.weights[home].metadata))
            if component:
                components[file] = component
        indexes = diffusion.indexes_of({file: _specs(content) for file, content in weights.items()})
        return cls(weights, {**files, **indexes}, containers, components)

    def container_of(self, file: str) -> Container:
        return self.containers.get(file) or container_for(file)

    def name_of(self, file: str, tensor: str) -> str:
        """As a checkpoint has it."""
        return in_component(self.components[file], tensor) if file in self.components else tensor

    @property
    def by_name(self) -> list[dict[str, Value]]:
        return [
            {self.name_of(file, name): value for name, value in self.weights[file].items()} for file in self.weights
        ]

    @property
    def shards(self) -> int:
        """The number of files that hold a model's root weights, or all of a pipeline's."""
        return len(self.weights) - len(self.components) or len(self.weights)

    @property
    def nbytes(self) -> int:
        weights = sum(self.container_of(file).layout(_specs(tensors)).size for file, tensors in self.weights.items())
        return weights + sum(map(sidefiles.size_of, self.files.values()))

    @property
    def need(self) -> int:
        """The memory of the job that takes most."""
        nowhere = Slot(Path(), 0)
        return max((job.need for job in _jobs(self.pieces(lambda shard, name: nowhere))), default=0)

    def pieces(self, slot_of: Callable[[str, str], Slot]) -> Iterator["_Piece"]:
        for file, tensors in self.weights.items():
            for name, value in tensors.items():
                slot = slot_of(file, name)
                yield from (_Piece(name, value, block, slot) for block in value.spec.blocks())

    @property
    def contents(self) -> dict[str, Path | bytes | None]:
        """Every file's name, with its content unless it holds weights."""
        return {**dict.fromkeys(self.weights), **self.files}

    def require_space(self, stage: Stage) -> None:
        """Refuse an output for which the disk has no room, or whose file would take the place of the user's."""
        stage.target.refuse_clashes(self.contents)
        stage.require_space(self.nbytes - sum(map(stage.take_over, self.weights)))


@dataclass(frozen=True)
class Written:
    """A complete output that is still on its stage."""

    plan: Plan
    weights: Mapping[str, WeightsFile]
    digests: dict[str, FileDigest]
    tallies: Tallies

    @property
    def tensors(self) -> dict[str, Stored]:
        return {
            self.plan.name_of(file, name): value
            for file, content in self.weights.items()
            for name, value in content.tensors.items()
        }


class _Piece(NamedTuple):
    name: str
    value: Value
    block: range
    slot: Slot

    def extent(self, block_hash: BlockHash) -> Extent:
        itemsize = self.value.spec.itemsize
        offset = self.slot.offset + self.block.start * itemsize
        return Extent(self.slot.path, offset, len(self.block) * itemsize, block_hash.stored)


def write(runner: Runner, stage: Stage, plan: Plan) -> Written:
    plan.require_space(stage)
    plan = replace(plan, weights=_measured(runner, plan.weights))
    hashes, tallies = _write_tensors(runner, stage, plan)

    # Reading the headers back checks them, and pairing each block with a hash confirms that no slot was left empty.
    weights = {}
    for file in plan.weights:
        plan.container_of(file).finish(stage.output / file)
        weights[file] = plan.container_of(file).read(File.at(stage.output / file, file))
    saved = (weights[file].tensors[name] for file, tensors in plan.weights.items() for name in tensors)
    blocks = ((value, block.start) for value in saved for block in value.spec.blocks())
    runner.ledger.update(zip(blocks, hashes, strict=True))
    for name, content in plan.files.items():
        sidefiles.write_file(stage.output / name, content)
    digests = digest_files(runner, weights, {name: stage.output / name for name in sorted(plan.files)})
    return Written(plan, weights, digests, tallies)


def _write_tensors(runner: Runner, stage: Stage, plan: Plan) -> _Wrote:
    """Each block's hash in the plan's order, and the sums that the values kept as they were read."""
    slots = {
        file: plan.container_of(file).create(stage.output / file, _specs(tensors))
        for file, tensors in plan.weights.items()
    }
    jobs = list(_jobs(plan.pieces(lambda shard, name: slots[shard][name])))
    results = runner.run("Writing", jobs)
    if runner.is_distributed:
        results = _read_back(runner, jobs, results)
    tallies: Counter[tuple[str, str]] = Counter()
    for _, of_job in results:
        tallies.update(of_job)
    return [block_hash for hashes, _ in results for block_hash in hashes], dict(tallies)


def _read_back(runner: Runner, jobs: list[Job[_Wrote]], results: list[_Wrote]) -> list[_Wrote]:
    """Check the bytes that other machines wrote, and write again from here whatever is not as they computed it.

    NFS can lose a write when several machines write within one page of a file, and their hashes come from memory.
    """

    def lost(places: Iterable[int]) -> list[int]:
        checks = {at: Job(_is_on_disk, (*jobs[at].arguments, tuple(results[at][0])), jobs[at].nbytes) for at in places}
        return [
            at
            for at, is_there in zip(checks, runner.run("Reading back", [*checks.values()], here=True), strict=True)
            if not is_there
        ]

    results, again = list(results), lost(range(len(jobs)))
    for at, result in zip(again, runner.run("Writing again", [jobs[at] for at in again], here=True), strict=True):
        results[at] = result
    if lost(again):
        raise RegraftError("The output does not read back as it was written. Check the storage that it is on.")
    return results


def _is_on_disk(_: Reader, pieces: tuple[_Piece, ...], hashes: tuple[BlockHash, ...]) -> bool:
    return all(piece.extent(block_hash).is_on_disk() for piece, block_hash in zip(pieces, hashes, strict=True))


def _specs(tensors: Mapping[str, Value]) -> dict[str, Spec]:
    return {name: value.spec for name, value in tensors.items()}


def _measured(runner: Runner, weights: Mapping[str, Mapping[str, Value]]) -> dict[str, dict[str, Value]]:
    values = {(file, name): value for file in weights for name, value in weights[file].items()}
    values |= measured(runner, {key: value for key, value in values.items() if not _is_measured_on_writing(value)})
    return {file: {name: values[file, name] for name in tensors} for file, tensors in weights.items()}


def _is_measured_on_writing(value: Value) -> bool:
    """Whether one job can both measure and write it.

    Then the disk writes while the cores measure, and the second reading finds the inputs in the page cache.
    """
    unmeasured = [part for part in parts_of(value) if isinstance(part, Measured) and part.is_unmeasured]
    return all(part is value for part in unmeasured) and value.spec.numel <= _MOST_ELEMENTS_FOR_ONE_JOB


def _jobs(pieces: Iterable[_Piece]) -> Iterator[Job[_Wrote]]:
    for batch in _batches(pieces):
        yield Job(_write_pieces, (batch,), sum(len(piece.block) * piece.value.spec.itemsize for piece in batch))


def _batches(pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, ...]]:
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
    value = piece.value
    grain = value.spec.numel if isinstance(value, Measured) and value.is_unmeasured else value.grain
    return piece.block.start % grain < value.spec.block_size


def _write_pieces(reader: Reader, pieces: tuple[_Piece, ...]) -> _Wrote:
    hashes = []
    for piece in pieces:
        name, value, block, slot = piece
        data = value.read_raw(reader, block)
        if len(data) != len(block) * value.spec.itemsize:
            raise RuntimeError(f"{name} yielded {len(data)} bytes for {len(block)} elements of {value.spec.dtype}")
        slot.write(block.start * value.spec.itemsize, data)
        copied = isinstance(value, Stored)
        hashes.append(reader.block_hash(value, block) if copied else hash_block(data, value.spec.dtype))
        reader.wrote.append(piece.extent(hashes[-1]))
    return hashes, reader.tallies
