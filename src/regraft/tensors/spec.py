"""A tensor's dtype and shape, and the blocks that it is cut into."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class DType(NamedTuple):
    code: str
    """Its name in a safetensors header."""
    bits: int


DTYPES = {
    "float64": DType("F64", 64),
    "float32": DType("F32", 32),
    "float16": DType("F16", 16),
    "bfloat16": DType("BF16", 16),
    "complex64": DType("C64", 64),
    "int64": DType("I64", 64),
    "int32": DType("I32", 32),
    "int16": DType("I16", 16),
    "int8": DType("I8", 8),
    "uint64": DType("U64", 64),
    "uint32": DType("U32", 32),
    "uint16": DType("U16", 16),
    "uint8": DType("U8", 8),
    "bool": DType("BOOL", 8),
    "float8_e4m3fn": DType("F8_E4M3", 8),
    "float8_e4m3fnuz": DType("F8_E4M3FNUZ", 8),
    "float8_e5m2": DType("F8_E5M2", 8),
    "float8_e5m2fnuz": DType("F8_E5M2FNUZ", 8),
    "float8_e8m0fnu": DType("F8_E8M0", 8),
}
FLOATS = ("bfloat16", "float16", "float32", "float64")

# Digests and fingerprints are defined over blocks, so this number is part of both formats.
BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Spec:
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        return cls(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].bits // 8

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def torch_dtype(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    def as_dtype(self, dtype: str) -> Spec:
        return self if dtype == self.dtype else Spec(dtype, self.shape)

    def as_shape(self, *shape: int) -> Spec:
        return self if shape == self.shape else Spec(self.dtype, shape)

    @cached_property
    def block_size(self) -> int:
        """Elements in a full block: as many whole rows as fit, where a row is the largest slice that fits."""
        slices = (math.prod(self.shape[axis:]) for axis in range(1, len(self.shape)))
        row = next((size for size in slices if 0 < size <= BLOCK_ELEMENTS), 1)
        return BLOCK_ELEMENTS // row * row

    def blocks(self) -> list[range]:
        """Each block's elements, counted in row-major order."""
        step, total = self.block_size, self.numel
        return [range(start, min(start + step, total)) for start in range(0, total, step)]

    def is_block(self, span: range) -> bool:
        step = self.block_size
        return span.start % step == 0 and span.stop == min(span.start + step, self.numel)


def main_dtype(specs: Iterable[Spec]) -> str:
    """The float dtype that holds the most elements."""
    elements: Counter[str] = Counter()
    for spec in specs:
        if spec.is_float:
            elements[spec.dtype] += spec.numel
    return max(elements, key=elements.__getitem__, default="float32")


@dataclass(frozen=True)
class DTypeRule:
    """What `--dtype` does to each tensor of a model.

    It spares a tensor that is stored wider than the rest, since that is so for a reason: rounding an fp32 router bias
    changes which experts run.
    """

    main: str
    wanted: str | None

    def spares(self, spec: Spec) -> bool:
        if self.wanted is None or not spec.is_float:
            return False
        return DTYPES[spec.dtype].bits > max(DTYPES[self.main].bits, DTYPES[self.wanted].bits)

    def of(self, spec: Spec) -> str:
        return self.wanted if self.wanted and spec.is_float and not self.spares(spec) else spec.dtype
