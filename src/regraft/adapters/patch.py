"""The exact patch: a prediction that every machine computes alike, and the corrections that make it the fine-tune.

docs/formats.md defines the arithmetic and the encoding, and neither may change.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from regraft.adapters.adapted import Orientation, rows_in
from regraft.adapters.adapter import Factors
from regraft.errors import RegraftError
from regraft.tensors.reader import Reader
from regraft.tensors.value import Tiled, Value, as_bytes, as_tensor

_COMPILED_FROM = 1 << 22  # Multiplications. Fewer would not earn back the time to load the compiled loop.


@dataclass(frozen=True)
class Predicted(Tiled):
    """The base plus BA, rounded as a merge would. It is always computed on the CPU."""

    base: Value
    factors: Factors | None
    form: Orientation
    rounds_twice: bool

    @property
    def tile(self) -> int:
        return self.form.matrices(self.spec.shape)[2] if self.factors else 1

    @property
    def segment(self) -> int:
        return self.form.matrix_size(self.spec.shape) if self.factors else self.spec.numel

    def compute(self, reader: Reader, span: range) -> Tensor:
        base = self.base.read(reader, span).cpu()
        if self.factors is None:
            return self._rounded(base)
        left, right = self.form.factors_for(reader, self.factors, self.spec.shape, rows_in(span, self.tile))
        change = ordered_product(left.cpu().double().contiguous(), right.cpu().double().contiguous())
        if self.rounds_twice:
            change = self._rounded(change).double()
        return self._rounded(change.add_(base.view(-1, self.tile)))

    def _rounded(self, values: Tensor) -> Tensor:
        return (values if self.spec.dtype == "float64" else values.float()).to(self.spec.torch_dtype)


@dataclass(frozen=True)
class Patched(Tiled):
    """A prediction with its corrections, which are stored block by block."""

    name: str
    predicted: Predicted
    corrections: Value
    lengths: tuple[int, ...]

    @property
    def tile(self) -> int:
        return self.spec.block_size

    @property
    def segment(self) -> int:
        return self.tile

    def compute(self, reader: Reader, span: range) -> Tensor:
        index, values = span.start // self.tile, self.predicted.read(reader, span)
        if self.lengths[index]:
            offset = sum(self.lengths[:index])
            code = as_bytes(self.corrections.read(reader, range(offset, offset + self.lengths[index])))
            try:
                values = as_tensor(decode(code.tobytes(), values), self.predicted)
            except (zlib.error, ValueError):
                raise RegraftError(f"The patch is damaged at {self.name}. Download the adapter again.") from None
        return values.to(self.spec.torch_dtype)


def ordered_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in fp64, adding the terms first to last.

    A product of two fp32 values is exact in fp64, so only the order of the additions could differ between machines.
    BLAS leaves that order open, which is why it is not used.
    """
    total = left.new_zeros(len(left), right.shape[1])
    if total.numel() * len(right) >= _COMPILED_FROM:
        from regraft.adapters.patch_kernel import add_in_order

        add_in_order(left.numpy(), right.numpy(), total.numpy())
    else:
        for column, row in zip(left.T, right, strict=True):
            total += torch.outer(column, row)
    return total


def encode(actual: Tensor, predicted: Tensor) -> tuple[bytes, int]:
    """One block's corrections, and how many elements need one."""
    width = actual.element_size()
    steps = as_bytes(actual).view(f"<i{width}") - as_bytes(predicted).view(f"<i{width}")
    if not (count := np.count_nonzero(steps)):
        return b"", 0
    # Nearly every step is 0 or ±1. With the sign in the lowest bit and each byte in a plane of its own, they form runs.
    folded = (steps << 1) ^ (steps >> (8 * width - 1))
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    return packer.compress(folded.view(np.uint8).reshape(-1, width).T.tobytes()) + packer.flush(), int(count)


def decode(code: bytes, predicted: Tensor) -> np.ndarray:
    width = predicted.element_size()
    planes = np.frombuffer(zlib.decompressobj().decompress(code, predicted.nbytes), np.uint8)
    folded = np.stack(list(planes.reshape(width, len(predicted))), axis=1).reshape(-1).view(f"<u{width}")
    steps = (folded >> 1) ^ -(folded & 1)
    corrected: np.ndarray = as_bytes(predicted).view(f"<u{width}") + steps
    return corrected.view(np.uint8)
