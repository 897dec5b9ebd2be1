"""Fingerprints: which model this is, however it was sharded, saved or upcast."""

from typing import Literal

from regraft.engine.digests import block_hashes
from regraft.engine.runner import Runner
from regraft.models.classes import Classes
from regraft.models.view import ModelView, view_of
from regraft.results import Record
from regraft.store.checkpoint import Checkpoint
from regraft.store.hashing import combine


class TensorPrint(Record):
    shape: tuple[int, ...]
    hash: str


class Fingerprint(Record):
    version: Literal[1] = 1
    tensors: dict[str, TensorPrint]

    @property
    def id(self) -> str:
        """The whole table as one hash."""
        rows = sorted(self.tensors.items())
        lines = (f"{name} {','.join(map(str, row.shape))} {row.hash}\n".encode() for name, row in rows)
        return f"{self.version}:{combine(lines)}"


def fingerprint(runner: Runner, view: ModelView) -> Fingerprint:
    """It covers what the class loads. Stale masks and other keys that loading skips are no part of the model."""
    tensors = view.as_saved()
    hashes = block_hashes(runner, tensors.values())
    return Fingerprint(
        tensors={
            name: TensorPrint(shape=value.spec.shape, hash=combine(block.value for block in hashes[value]))
            for name, value in tensors.items()
        }
    )


def identify(runner: Runner, classes: Classes, checkpoint: Checkpoint) -> str | None:
    """A stored model's fingerprint, for a receipt. One with adapters applied goes by the digests of its parts."""
    if len(checkpoint.sources) > 1:
        return None
    return fingerprint(runner, view_of(runner, checkpoint, classes.own(checkpoint))).id
