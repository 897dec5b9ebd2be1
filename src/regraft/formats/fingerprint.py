"""Which model this is, however it was sharded, saved or upcast. docs/formats.md defines the format."""

from typing import Literal

from regraft.results import Record
from regraft.tensors.hashing import combine


class TensorPrint(Record):
    shape: tuple[int, ...]
    hash: str


class Fingerprint(Record):
    """A table of each tensor's shape and the hash of its values."""

    version: Literal[1] = 1
    tensors: dict[str, TensorPrint]

    @property
    def id(self) -> str:
        """The whole table as one hash."""
        rows = sorted(self.tensors.items())
        lines = (f"{name} {','.join(map(str, row.shape))} {row.hash}\n".encode() for name, row in rows)
        return f"{self.version}:{combine(lines)}"
