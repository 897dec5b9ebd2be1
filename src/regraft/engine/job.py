"""The unit of work, and running one wherever it lands."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

from blake3 import blake3

from regraft.engine.buffers import release_buffers
from regraft.engine.devices import is_beyond_device, turn_on
from regraft.tensors.reader import Extent, Ledger, Reader
from regraft.tensors.value import File, Stored, Value

_T = TypeVar("_T")
_COMPARED: dict[type, tuple[str, ...] | None] = {}
BLOCKS_PER_JOB = 16


@dataclass(frozen=True)
class Job(Generic[_T]):
    """A call of a pure top-level function, `function(reader, *arguments)`. Equal jobs give equal results.

    It states the dtype of every tensor that it creates: torch's default is global, and building a model changes it.
    """

    function: Callable[..., _T]
    arguments: tuple[Hashable, ...]
    nbytes: int = field(compare=False)
    """Its share of the round, for the progress bar."""
    holds: int = field(default=0, compare=False)
    """The memory that it takes beyond what reading its values block by block does."""
    prefers: int = field(default=0, compare=False)
    """Further memory that only makes it faster. Where there is no room for that, its reader is `frugal`."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.function, self.arguments))

    @property
    def files(self) -> set[File]:
        return {part for part in parts_of(self.arguments) if isinstance(part, File)}

    @cached_property
    def need(self) -> int:
        """An estimate of its peak memory."""
        values = {id(part): part for part in parts_of(self.arguments) if isinstance(part, Value)}.values()
        working = max((value.working_bytes for value in values), default=0)
        return self.holds + working + sum(value.held_bytes for value in values)


@dataclass(frozen=True)
class Outcome(Generic[_T]):
    result: _T
    hashed: Ledger
    wrote: list[Extent]
    fell_back: bool = False
    """Whether it ran on the CPU after the device could not run it."""
    node: str | None = None


def runs_of(blocks: Sequence[range]) -> list[tuple[range, ...]]:
    """Blocks, as many at a time as suit a job."""
    return [tuple(blocks[start : start + BLOCKS_PER_JOB]) for start in range(0, len(blocks), BLOCKS_PER_JOB)]


def seed_for(seed: int, name: str) -> int:
    """A tensor's own seed, which does not depend on the order or the place in which jobs run."""
    return int.from_bytes(blake3(f"{seed}:{name}".encode(errors="replace")).digest(7), "little")


def execute(
    job: Job[_T],
    device: str | None,
    known: Ledger | None = None,
    stop: threading.Event | None = None,
    *,
    frugal: bool = False,
) -> Outcome[_T]:
    """`device` is None for a job that needs no torch."""
    if device is not None:
        import torch

        # With one thread a job's sums have one order, however many workers there are.
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)
    with turn_on(device):
        try:
            return _call(job, Reader(device or "cpu", known, stop, frugal))
        except Exception as error:
            if device in (None, "cpu") or not is_beyond_device(error):
                raise
        release_buffers(threading.get_ident())
        getattr(sys.modules["torch"], str(device)).empty_cache()  # Only here has the traceback let go of the tensors.
        return replace(_call(job, Reader("cpu", known, stop, frugal)), fell_back=True)


def _call(job: Job[_T], reader: Reader) -> Outcome[_T]:
    return Outcome(job.function(reader, *job.arguments), reader.hashed, reader.wrote)


def stored_in(item: object) -> Iterator[Stored]:
    """The stored tensors that a value, or a collection of values, is made from. Some may repeat."""
    return (part for part in parts_of(item) if isinstance(part, Stored))


def parts_of(item: object) -> Iterator[object]:
    """Every record, such as a value or a file, in a job's arguments or in a value, however deep. Some may repeat."""
    waiting, seen = [item], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, Stored):
            yield item
            yield item.file
        elif (names := compared_fields(type(item))) is None:
            waiting += reversed(item) if isinstance(item, tuple | list) else ()
        elif id(item) not in seen:
            seen.add(id(item))
            yield item
            waiting += [getattr(item, name) for name in reversed(names)]


def compared_fields(kind: type) -> tuple[str, ...] | None:
    """The fields that tell a dataclass's instances apart, or None for any other type."""
    if kind not in _COMPARED:
        _COMPARED[kind] = tuple(field.name for field in fields(kind) if field.compare) if is_dataclass(kind) else None
    return _COMPARED[kind]
