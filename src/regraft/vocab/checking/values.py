"""Reading an output that may be damaged, and comparing it with the base."""

from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.errors import RegraftError
from regraft.tensors.reader import Reader
from regraft.tensors.value import Stored, Value, as_tensor


@dataclass(frozen=True)
class _Unchecked(Value):
    stored: Stored

    def read(self, reader: Reader, span: range) -> Tensor:
        return as_tensor(self.stored.read_bytes(span), self)


def unchecked(value: Value) -> Value:
    """The value with its NaNs, which are findings here and no reason to stop."""
    return _Unchecked(value.spec, value) if isinstance(value, Stored) else value


def agree(base: Tensor, output: Tensor) -> Tensor:
    """For each row, whether it is the base's: exactly, or to the last place where the dtype has changed."""
    if base.dtype == output.dtype:
        return base.view(torch.uint8).eq(output.view(torch.uint8)).view(torch.uint8).amin(1).bool()
    if not (base.is_floating_point() and output.is_floating_point()):
        return base.eq(output).all(1)
    limits, old, new = torch.finfo(output.dtype), base.double(), output.double()
    return ((new - old).abs() <= limits.eps * old.abs().clamp(min=limits.tiny)).logical_or(new == old).all(1)


def same_tensor(reader: Reader, base: Value, output: Value) -> bool:
    for block in base.spec.blocks():
        old = base.read(reader, block)
        try:
            new = unchecked(output).read(reader, block)
        except RegraftError:  # A NaN, in a tensor that is put together from several.
            return False
        if not agree(old.cpu()[None], new.cpu()[None]):
            return False
    return True
