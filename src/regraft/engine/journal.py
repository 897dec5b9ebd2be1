"""The finished jobs of a run, kept on its stage so that `--resume` need not repeat them.

An entry is filed under a hash of its job, which covers the options and each input's path, size and time of change. So
a job that differs in any of them finds nothing. Nothing is synced: instead, what a job wrote is read back before its
entry is believed.
"""

import io
import pickle
import sys
from dataclasses import dataclass, is_dataclass
from enum import Enum
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from blake3 import blake3
from pydantic import BaseModel

from regraft.checkpoint.staging import Stage
from regraft.engine.job import Job, Outcome, compared_fields
from regraft.tensors.hashing import file_digest
from regraft.tensors.spec import Spec
from regraft.tensors.value import File, as_bytes
from regraft.version import __version__

_PLAIN = (str, int, float, type(None), range, Enum)


class _NotRepeatable(Exception):
    """Nothing shows that another process would mean the same by this."""


@dataclass(frozen=True)
class Journal:
    stage: Stage

    def record(self, job: Job[Any], device: str | None, outcome: Outcome[Any]) -> None:
        try:
            path, content = self._path(job, device), io.BytesIO()
            _Packer(content, self.stage).dump(outcome)
        except (_NotRepeatable, pickle.PicklingError):
            return
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(blake3(content.getbuffer()).digest() + content.getvalue())

    def recall(self, job: Job[Any], device: str | None) -> Outcome[Any] | None:
        try:
            entry = self._path(job, device).read_bytes()
            if entry[:32] != blake3(entry[32:]).digest():
                return None
            outcome: Outcome[Any] = _Unpacker(io.BytesIO(entry[32:])).load()
            return outcome if all(extent.is_on_disk() for extent in outcome.wrote) else None
        except (_NotRepeatable, OSError, pickle.UnpicklingError):
            return None

    def _path(self, job: Job[Any], device: str | None) -> Path:
        torch = device and sys.modules["torch"].__version__
        return self.stage.journal / self._key((__version__, device, str(torch), job), {}).hex()

    def _key(self, item: object, known: dict[int, bytes]) -> bytes:
        if isinstance(item, _PLAIN):
            return f"{type(item).__name__}:{item!a};".encode()
        if id(item) in known:
            return known[id(item)]
        if isinstance(item, tuple):
            content = b"".join([self._key(part, known) for part in item])
        elif (names := compared_fields(type(item))) is not None and _is_ours(type(item)) and "identity" not in names:
            content = b"".join([self._key(getattr(item, name), known) for name in names])
        elif isinstance(item, bytes):
            content = item
        elif isinstance(item, Path):
            is_input = item.is_file() and not item.is_relative_to(self.stage.root)
            content = ascii(File.at(item, "") if is_input else item).encode()
        elif isinstance(item, FunctionType) and _is_ours(item) and "<" not in item.__qualname__:
            content = f"{item.__module__}.{item.__qualname__}".encode()
        elif isinstance(item, BaseModel) and _is_ours(type(item)):
            content = ascii(item).encode()
        else:
            raise _NotRepeatable
        known[id(item)] = key = blake3(type(item).__name__.encode() + b":" + content).digest()
        return key


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stage: Stage) -> None:
        super().__init__(file, protocol=5)
        self._stage = stage

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, File) and item.path.is_relative_to(self._stage.scratch):
            return _spilled, (str(item.path), item.label, item.size, item.modified, file_digest(item.path))
        if isinstance(item, Path):
            return Path, (str(item),)
        if isinstance(item, np.ndarray | np.generic):
            return _array, (item.tobytes(), item.dtype.str, item.shape, isinstance(item, np.generic))
        if "torch" in sys.modules and isinstance(item, sys.modules["torch"].Tensor):
            return _tensor, (as_bytes(item).tobytes(), Spec.of(item), str(item.device))
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    """It builds regraft's own records and nothing else, so that a journal can hold no code."""

    def find_class(self, module: str, name: str) -> Any:
        named = getattr(sys.modules.get(module), name, None)
        is_record = isinstance(named, type) and (is_dataclass(named) or issubclass(named, tuple | Enum | BaseModel))
        if (is_record and _is_ours(named)) or any(
            named is allowed for allowed in (range, Path, _array, _tensor, _spilled)
        ):
            return named
        raise _NotRepeatable


def _is_ours(item: object) -> bool:
    return item.__module__.startswith("regraft.")


def _spilled(path: str, label: str, size: int, modified: int, digest: str) -> File:
    file = File(Path(path), label, size, modified)
    if File.at(file.path, label) != file or file_digest(file.path) != digest:
        raise _NotRepeatable
    return file


def _array(data: bytes, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if is_scalar else array


def _tensor(data: bytes, spec: Spec, device: str) -> Any:
    torch = sys.modules["torch"]
    flat = torch.frombuffer(bytearray(data), dtype=spec.torch_dtype) if data else torch.empty(0, dtype=spec.torch_dtype)
    return flat.view(spec.shape).to(device)
