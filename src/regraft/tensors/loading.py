"""A whole value as a tensor, for running a model: mapped where it is in a file, and otherwise computed."""

import mmap
import weakref
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor

from regraft.tensors.reader import Reader, refuse_non_finite
from regraft.tensors.value import File, Ref, Value, as_tensor

_SMALLEST_MAPPED = 1 << 19
_MOST_MAPS = 256  # Each keeps a file descriptor.
_MAPS: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def load(reader: Reader, value: Value, dtype: torch.dtype, span: range | None = None) -> Tensor:
    """On the CPU, in its own shape; or a span of it, flat. The caller must not change it.

    Mapping saves a copy and the fresh pages for it, which is most of the cost of reading a model again and again.
    """
    spec, wanted = value.spec, range(value.spec.numel) if span is None else span
    first = wanted.start - wanted.start % spec.block_size
    blocks = [range(at, min(at + spec.block_size, spec.numel)) for at in range(first, wanted.stop, spec.block_size)]
    if isinstance(value, Ref) and dtype == spec.torch_dtype and _is_worth_mapping(value, wanted):
        if not all(reader.block_hash(value, block).finite for block in blocks):
            refuse_non_finite(value)
        flat = _mapped(value, wanted)
    else:
        flat = torch.empty(len(wanted), dtype=dtype)
        for block in blocks:
            part = range(max(block.start, wanted.start), min(block.stop, wanted.stop))
            flat[part.start - wanted.start : part.stop - wanted.start] = value.read(reader, part)
    return flat.view(spec.shape) if span is None else flat


def read_back(value: Ref) -> Tensor:
    """What this run spilled itself, and so need not check."""
    span = range(value.spec.numel)
    flat = _mapped(value, span) if _is_worth_mapping(value, span) else as_tensor(value.read_bytes(span), value)
    return flat.view(value.spec.shape)


def write_out(reader: Reader, value: Value, folder: Path) -> Ref:
    """A job that computes a value once, for work that will read it many times."""
    path = folder / uuid4().hex
    with path.open("wb") as file:
        for block in value.spec.blocks():
            file.write(value.read_raw(reader, block).data)
    return Ref(value.spec, File.at(path, "the staging folder"), "A result", 0)


def _is_worth_mapping(value: Ref, span: range) -> bool:
    size = value.spec.itemsize
    return len(span) * size >= _SMALLEST_MAPPED and value.offset % size == 0 and len(_MAPS) < _MOST_MAPS


def _mapped(value: Ref, span: range) -> Tensor:
    start = value.offset + span.start * value.spec.itemsize
    skipped = start % mmap.ALLOCATIONGRANULARITY
    with value.file.open() as handle:
        length = skipped + len(span) * value.spec.itemsize
        pages = mmap.mmap(handle.fileno(), length, access=mmap.ACCESS_COPY, offset=start - skipped)
    _MAPS.add(pages)
    return torch.frombuffer(pages, dtype=value.spec.torch_dtype, offset=skipped)
