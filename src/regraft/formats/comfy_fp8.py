"""Diffusion models in fp8, as ComfyUI has them: scaled layers with their marks, and tensors that are only cast."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from regraft.errors import RegraftError
from regraft.formats.quantized import FP8, Decoded, code_book
from regraft.tensors.arrays import Singles, read_singles
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

_FILE_MARK, _LAYER_MARK = "scaled_fp8", "comfy_quant"
_SCALES = ("scale_weight", "weight_scale")
_INPUT_SCALES = ("scale_input", "input_scale")


@dataclass(frozen=True)
class Unscaled(Decoded):
    """Small floats that stand for themselves."""

    codes: Value

    @property
    def tile(self) -> int:
        return 1

    def decode(self, reader: Reader, span: range) -> Singles:
        return code_book(self.codes.spec.dtype).take(self.codes.read_raw(reader, span))


def without_marks(tensors: Mapping[str, Value], dtype: str, label: str) -> dict[str, Value]:
    """The tensors as any scheme has them: what is only cast is decoded, and what only marks the file is gone."""
    modules: defaultdict[str, dict[str, Value]] = defaultdict(dict)
    for name, value in tensors.items():
        start, dot, leaf = name.rpartition(".")
        modules[start + dot][leaf] = value
    marked = tuple(start for start, leaves in modules.items() if _FILE_MARK in leaves)
    kept = {}
    for start, leaves in modules.items():
        weight = leaves.get("weight")
        is_coded = weight is not None and weight.spec.dtype in FP8
        # A matrix among scaled ones that has lost its scale must not pass for a cast.
        needs_scale = weight is not None and len(weight.spec.shape) == 2 and start.startswith(marked)
        is_scaled = is_coded and (needs_scale or any("scale" in leaf or leaf == _LAYER_MARK for leaf in leaves))
        idle = [_FILE_MARK, _LAYER_MARK, *_idle_scales(leaves, f"{start}weight in {label}")]
        for leaf, value in leaves.items():
            if value.spec.dtype in FP8 and not (is_scaled and leaf != "bias") and leaf not in idle:
                value = Unscaled(value.spec.as_dtype(dtype), f"{start}{leaf} in {label}", value)
            if leaf not in idle:
                kept[start + leaf] = value
    return kept


def _idle_scales(leaves: Mapping[str, Value], name: str) -> Iterator[str]:
    """Some converters give a scale of 1 to the layers that they leave in 16 bits."""
    scales = {leaf: leaves[leaf] for leaf in _SCALES if leaf in leaves}
    if not all(scale.spec.is_float for scale in scales.values()):
        raise RegraftError(f"{name} has tiled scales, which regraft does not decode. Use its fp8 or bf16 file.")
    if scales and "weight" in leaves and leaves["weight"].spec.is_float:
        if any((read_singles(Reader(), scale) != 1).any() for scale in scales.values()):
            raise RegraftError(f"{name} has a scale, and is not in fp8. Use the model's unquantized release.")
        yield from (*scales, *_INPUT_SCALES)
