"""Keeping what a paused forward pass holds in a file, so that a walk's memory does not grow with its text.

The tensors stay valid: they are moved onto a mapping of the file, whose pages the system reads back when they are used.
"""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SMALLEST = 1 << 14


def can_park(device: str) -> bool:
    return device == "cpu" and sys.platform == "linux"


class Parking(TorchFunctionMode):
    """While it is entered, it notes the tensors that are made. Those still alive at a pause are that pass's state."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._made: list[weakref.ref[Tensor]] = []
        self._parked: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._files: dict[Path, tuple[int, weakref.ref[torch.UntypedStorage]]] = {}
        """Each with its size, and what it holds."""
        weakref.finalize(self, _remove, self._files)

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for item in result if isinstance(result, tuple | list) else (result,):
            if type(item) is Tensor and not any(item is argument for argument in args):
                self._made.append(weakref.ref(item))
        return result

    def park(self) -> None:
        """Move the tensors that were made since the last pause, and let go of the pages of all."""
        alive = {id(tensor): tensor for made in self._made if (tensor := made()) is not None}
        self._made.clear()
        sharing: dict[int, list[Tensor]] = {}
        for tensor in alive.values():
            storage = tensor.untyped_storage()
            # A view of anything older, such as a weight, would stay in memory all the same.
            is_own = tensor._base is None or id(tensor._base) in alive
            if is_own and storage.nbytes() >= _SMALLEST and storage.data_ptr() not in self._parked:
                sharing.setdefault(storage.data_ptr(), []).append(tensor)
        for tensors in sharing.values():
            storage = self._in_file(tensors[0].untyped_storage())
            self._parked[storage.data_ptr()] = storage
            for tensor in tensors:
                tensor.data = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        for storage in self._parked.values():
            evict(storage.data_ptr(), storage.nbytes())

    def evict(self, tensor: Tensor) -> None:
        """Let go of its pages again, once it has been read."""
        if (storage := self._parked.get(tensor.untyped_storage().data_ptr())) is not None:
            evict(storage.data_ptr(), storage.nbytes())

    def _in_file(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Every block parks the same sizes, and writing over a file is several times faster than filling a new one."""
        nbytes = storage.nbytes()
        unused = (path for path, (size, held) in self._files.items() if size == nbytes and held() is None)
        path = next(unused, None) or self._folder / uuid4().hex
        with path.open("r+b" if path in self._files else "wb") as file:
            file.write(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().data)
        self._files[path] = nbytes, weakref.ref(mapped := _mapped(path, nbytes))
        return mapped


def file_backed(folder: Path, nbytes: int) -> Tensor:
    """Bytes whose pages can be given back with `evict`."""
    path = folder / uuid4().hex
    with path.open("wb") as file:
        # Written and not sparse, so that a full disk is an error now and not a crash later.
        for first in range(0, nbytes, len(zeros := bytes(1 << 20))):
            file.write(zeros[: nbytes - first])
    mapped = _mapped(path, nbytes)
    path.unlink()  # Its space is freed with the mapping.
    return torch.empty(0, dtype=torch.uint8).set_(mapped)


def evict(address: int, nbytes: int) -> None:
    """Take a shared mapping's pages out of this process's memory. Their content stays in the file."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), mmap.MADV_DONTNEED)


def _mapped(path: Path, nbytes: int) -> torch.UntypedStorage:
    return torch.from_file(str(path), shared=True, size=nbytes, dtype=torch.uint8).untyped_storage()


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
