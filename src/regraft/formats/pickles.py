"""`pytorch_model.bin` and its kin, read with `weights_only`."""

import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from regraft.errors import DamagedFileError, RegraftError
from regraft.formats.container import WeightsFile, refuse_other_contents, unreadable_dtype
from regraft.formats.safetensors import Safetensors, encode_header, read_safetensors
from regraft.tensors.reader import Reader
from regraft.tensors.spec import DTYPES, Spec
from regraft.tensors.value import Bytes, File, Ref, Stored


@dataclass(frozen=True)
class Unpickled(Stored):
    """A tensor that is no plain byte range: it is strided, or in the format that torch wrote before 1.6."""

    tensor: torch.Tensor = field(compare=False)

    def read_bytes(self, span: range) -> Bytes:
        return self.tensor[span.start : span.stop].view(torch.uint8).numpy()


class Pickle(Safetensors):
    """For a component whose loader takes nothing else. A zip has checksums, so it is filled as safetensors first."""

    def finish(self, path: Path) -> None:
        stored = read_safetensors(File.at(path, path.name)).tensors
        torch.save({name: Reader().whole(value) for name, value in stored.items()}, path)

    def read(self, file: File) -> WeightsFile:
        return read_pickle(file)


def read_pickle(file: File) -> WeightsFile:
    """A state dict, which holds nothing but tensors. Lightning's `.ckpt` keeps it beside a trainer's state."""
    return _read(file, _state_dict)


def read_pickled_data(file: File) -> WeightsFile:
    """The tensors and numbers in a dictionary that may hold other things too.

    A matrix that is stored column by column is given as its transpose, under `NAME.T`, so it need not be loaded whole.
    """
    return _read(file, _as_stored)


def _state_dict(content: dict[Any, Any]) -> dict[Any, Any]:
    """Other weights beside it, such as an average, would be lost, so such a file is left as it is and refused."""
    inner = content.get("state_dict")
    others = (item.values() if isinstance(item, dict) else [item] for item in content.values() if item is not inner)
    has_others = any(isinstance(item, torch.Tensor) for items in others for item in items)
    return inner if isinstance(inner, dict) and not has_others else content


def _as_stored(content: dict[Any, Any]) -> dict[Any, Any]:
    tensors = {}
    for name, item in content.items():
        if isinstance(item, int | float):
            tensors[name] = torch.tensor(item, dtype=torch.float64)
        elif isinstance(item, torch.Tensor):
            by_columns = item.layout == torch.strided and item.ndim == 2 and not item.is_contiguous()
            tensors[f"{name}.T" if by_columns else name] = item.T if by_columns else item
    return tensors


def _read(file: File, select: Callable[[dict[Any, Any]], dict[Any, Any]]) -> WeightsFile:
    refuse_other_contents(file)
    tensors: dict[str, Stored] = {}
    if zipfile.is_zipfile(file.path):
        for name, tensor in _load(file, "meta", select).items():
            if not tensor.is_meta:  # A plain number, which the pickle itself holds.
                tensors[name] = Unpickled(Spec.of(tensor), file, name, tensor.view(-1))
                continue
            # Loading onto the meta device reads no data, and leaves each storage's place in the file here.
            start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
            if start is None or not tensor.is_contiguous():
                tensors.clear()
                break
            spec = Spec.of(tensor)
            offset = start + tensor.storage_offset() * spec.itemsize
            if offset + spec.nbytes > file.size:
                raise DamagedFileError(f"{file.label} is damaged: {name} runs past its end.")
            tensors[name] = Ref(spec, file, name, offset)
    if not tensors:
        loaded = _load(file, "cpu", select)
        while loaded:
            name, tensor = loaded.popitem()
            tensors[name] = Unpickled(Spec.of(tensor), file, name, tensor.detach().contiguous().view(-1))
    tensors = dict(sorted(tensors.items()))
    return WeightsFile(file, encode_header({name: value.spec for name, value in tensors.items()}), tensors)


def _load(file: File, device: str, select: Callable[[dict[Any, Any]], dict[Any, Any]]) -> dict[str, torch.Tensor]:
    try:
        content = torch.load(file.path, map_location=device, weights_only=True)
    except pickle.UnpicklingError:
        raise RegraftError(
            f"{file.label} is damaged or holds objects other than tensors, which could run code when loaded. "
            "Save the model as safetensors."
        ) from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = str(error).partition(". ")[0] or type(error).__name__
        raise DamagedFileError(f"{file.label} is truncated or damaged ({cause}).") from None
    if not isinstance(content, dict):
        raise RegraftError(f"{file.label} holds a {type(content).__name__}, not a state dict.")
    content = select(content)
    for name, tensor in content.items():
        if not (isinstance(name, str) and isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided):
            raise RegraftError(f"{file.label} is not a state dict: {name!r} is not a tensor. Save the model alone.")
        if (dtype := Spec.of(tensor).dtype) not in DTYPES:
            raise unreadable_dtype(file.label, name, dtype)
    return content
