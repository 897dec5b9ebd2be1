"""Experts that were published in MXFP4, as gpt-oss's were, go into a GGUF with the same codes and scales."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import is_gguf
from regraft.checkpoint.gguf import GgufModel
from regraft.errors import RegraftError
from regraft.formats.gguf.file import TensorType, block_of
from regraft.formats.gguf.routes import Route
from regraft.formats.quantized import FP4, BlockScaled
from regraft.tensors.arrays import transposed
from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Raw, Tiled, Value

MXFP4 = "MXFP4"
_WEIGHTS, _BYTES = block_of(MXFP4)
_NAN_SCALE = 255


def unchanged_mxfp4(model: Checkpoint, base: Checkpoint, routes: Mapping[str, Route]) -> dict[str, Value]:
    """The stored bytes of each tensor that is MXFP4 in the `base` that was opened, and that the model has as it is."""
    if not is_gguf(base):
        return {name: blocks for name, route in routes.items() if (blocks := _repacked(route, model.tensors))}
    original = GgufModel.of(base).in_layout(routes)
    return {
        name: original.stored[name]
        for name, route in routes.items()
        if original.types.get(name) == (MXFP4, route.shape)
        and all(model.tensors[source] == base.tensors.get(source) for source in route.sources)
    }


def _repacked(route: Route, tensors: Mapping[str, Value]) -> Value | None:
    """A block lies along a row, so a route that only picks rows can pick them from the bytes."""
    name = next(iter(route.sources))
    weight = transposed(tensors[name]) if route.is_transposed else tensors[name]
    picking = Route({name: route.sources[name]}, route.shape, route.is_transposed, route.rows)
    if route != picking or not isinstance(weight, BlockScaled) or weight.spec.shape[-1] != route.width:
        return None
    block = (*(1 for _ in weight.block[1:]), _WEIGHTS)
    if (weight.kind, weight.block, weight.scales.spec.dtype, weight.factor) != (FP4, block, "uint8", 1):
        return None
    blocks = _Blocks(TensorType(MXFP4, weight.spec.shape).spec, weight)
    stored = TensorType(MXFP4, route.shape).spec.shape
    return replace(route, sources={name: blocks.spec.shape}, shape=stored, is_transposed=False).convert({name: blocks})


@dataclass(frozen=True)
class _Blocks(Tiled, Raw):
    """A byte of the checkpoint holds two neighbours. One of ggml's holds weights j and j + 16, after the scale."""

    weight: BlockScaled

    @property
    def tile(self) -> int:
        return _BYTES

    def compute(self, reader: Reader, span: range) -> Bytes:
        first, last, size = span.start // _BYTES, span.stop // _BYTES, _WEIGHTS // 2
        scales = self.weight.scales.read_raw(reader, range(first, last))
        if (scales == _NAN_SCALE).any():
            raise RegraftError(f"{self.weight.name} has a scale that is NaN, so it is damaged.")
        pairs = self.weight.codes.read_raw(reader, range(first * size, last * size)).reshape(-1, 2, size // 2)
        early, late = pairs[:, 0], pairs[:, 1]
        blocks = np.empty((len(scales), _BYTES), np.uint8)
        blocks[:, 0] = scales
        blocks[:, 1::2] = (early & 0x0F) | (late << 4)
        blocks[:, 2::2] = (early >> 4) | (late & 0xF0)
        return blocks
