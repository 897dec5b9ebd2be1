"""A base's weights as bitsandbytes rounds them on loading, which is what a QLoRA was trained on."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from regraft.adapters.adapter import Adapter
from regraft.adapters.peft import BASE_NAME
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.formats.fingerprint import Fingerprint
from regraft.formats.sidecar import Binding
from regraft.models.classes import quantized_on_loading
from regraft.models.view import ModelView
from regraft.tensors.derived import axis_moved, rounded
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec
from regraft.tensors.value import Measured, Tiled, Value

TRAINED, STORED = "trained", "stored"
_DOUBLE = "-double"
_BLOCK, _SCALES_IN_BLOCK = 64, 256
# The 16 levels of the QLoRA paper's NormalFloat, and those of bitsandbytes' 4-bit float.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sorted({sign * size / 12 for size in (0, 0.0625, 2, 3, 4, 6, 8, 12) for sign in (1, -1)}))
# Each kind's codes, in the order of their levels. fp4 has two zeros, and the CPU and CUDA give them opposite signs.
_CODES: dict[str, list[tuple[int, ...]]] = {
    "nf4": [tuple(range(16))],
    "fp4": [(11, 10, 13, 12, 15, 14, 9, *zeros, 1, 6, 7, 4, 5, 2, 3) for zeros in ((0, 8), (8, 0))],
}
_STATE = re.compile(r"(?P<module>.+)\.(?:weight\.quant_state\.bitsandbytes__(?P<kind>nf4|fp4)|SCB)")


@dataclass(frozen=True)
class Rounding:
    kind: str
    """nf4, fp4 or int8."""
    is_double: bool = False
    """Whether the blocks' scales are quantized too."""
    block: int = _BLOCK
    dtype: str | None = None
    """The dtype that the model was loaded in, if that is known."""

    def __str__(self) -> str:
        return self.kind + _DOUBLE if self.is_double else self.kind


def is_from_bitsandbytes(checkpoint: Checkpoint) -> bool:
    """Whether it is a stored model that was decoded from bitsandbytes' codes."""
    return len(checkpoint.sources) == 1 and any(map(_STATE.fullmatch, checkpoint.sources[0].decoded))


def recorded_codes(binding: Binding | None) -> Fingerprint:
    """The base's tensors as bitsandbytes held them, if it was quantized. A live base's fingerprint is of those."""
    return (binding.codes or binding.fingerprint) if binding else Fingerprint(tensors={})


def recorded_roundings(binding: Binding | None) -> dict[str, Rounding]:
    """How each weight of the base was quantized, as the names and shapes of bitsandbytes' tensors show."""
    if binding is None:
        return {}
    table, roundings = recorded_codes(binding).tensors, {}
    for state in filter(None, map(_STATE.fullmatch, table)):
        name = f"{state['module']}.weight"
        block = _BLOCK
        if (codes := table.get(name)) and (scales := table.get(f"{name}.absmax")):
            # Codes take half a byte each, unless they are stored in a wider dtype for sharded training.
            block = max(_BLOCK, 1 << round(math.log2(max(2 * math.prod(codes.shape), 1) / max(*scales.shape, 1))))
        roundings[name] = Rounding(state["kind"] or "int8", f"{name}.nested_absmax" in table, block, binding.dtype)
    return roundings


def trained_base_as(base: Checkpoint, adapter: Adapter) -> str | None:
    """The `base_as` that gives the model that was trained, for a QLoRA on a base that is not quantized itself.

    A record knows. Otherwise there are two signs: the card that older versions of PEFT wrote, and the base's name.
    """
    if base.sources[0].decoded:
        return None
    if recorded_roundings(adapter.sidecar.base):
        return TRAINED
    card = adapter.card.read_text(errors="replace") if adapter.card else ""
    stated = dict(re.findall(r"(?m)^- (load_in_\dbit|bnb_4bit_\w+): (\w+)", card))
    if stated.get("load_in_8bit") == "True":
        return "int8"
    if stated.get("load_in_4bit") == "True":
        kind = "nf4" if stated.get("bnb_4bit_quant_type") == "nf4" else "fp4"
        return kind + _DOUBLE if stated.get("bnb_4bit_use_double_quant") == "True" else kind
    return "nf4" + _DOUBLE if "bnb-4bit" in str(adapter.config_file.get(BASE_NAME)) else None


def roundings_for(
    view: ModelView, base_as: str, binding: Binding | None, moved: Callable[[str], str]
) -> dict[str, Rounding]:
    """By the names of the model's parameters. `moved` leads there from the names in the adapter's base."""
    if base_as != TRAINED:
        rounding = Rounding(base_as.removesuffix(_DOUBLE), base_as.endswith(_DOUBLE))
        return dict.fromkeys(_quantized_by_default(view), rounding)
    if not (recorded := recorded_roundings(binding)):
        raise RegraftError(
            "--base-as trained needs an adapter that was recorded on a base in bitsandbytes' 4 or 8 bits, and this "
            "is not one. Name the rounding instead: nf4, nf4-double, fp4, fp4-double or int8."
        )
    renamed = {view.architecture.renamed(moved(name)): rounding for name, rounding in recorded.items()}
    return {name: rounding for name, rounding in renamed.items() if name and name in view.tensors}


def as_loaded(view: ModelView, name: str, rounding: Rounding) -> Value:
    """A weight after quantizing and dequantizing, in fp32."""
    value = _requantized(view, name, rounding)
    return axis_moved(value, 0, 1) if view.architecture.is_transposed(name) else value


def witnesses(view: ModelView, name: str, rounding: Rounding) -> Iterator[tuple[str, Value]]:
    """Tensors that bitsandbytes would store for a weight, by the ends of their names. One match identifies the weight.

    Scales that are quantized themselves depend on the order of a sum, so the codes are taken in their place.
    """
    weight = _requantized(view, name, rounding)
    size = weight.spec.numel
    if rounding.kind == "int8":
        yield "SCB", _BlockMaxima(Spec("float32", weight.spec.shape[:1]), weight, weight.spec.shape[1])
    elif not rounding.is_double:
        yield "weight.absmax", _BlockMaxima(Spec("float32", (-(-size // rounding.block),)), weight, rounding.block)
    else:
        for codes in _CODES[rounding.kind]:
            yield "weight", _PackedCodes(Spec("uint8", (size // 2, 1)), weight, codes)


def _requantized(view: ModelView, name: str, rounding: Rounding) -> "Requantized":
    """bitsandbytes holds a Conv1D's weight as [out, in], like any other."""
    weight = view.tensors[name]
    weight = axis_moved(weight, 0, 1) if view.architecture.is_transposed(name) else weight
    rounding = replace(rounding, dtype=rounding.dtype or view.checkpoint.dtype)
    return Requantized(weight.spec.as_dtype("float32"), name, weight, rounding)


@dataclass(frozen=True)
class Requantized(Tiled, Measured):
    """Its one statistic is the mean of the blocks' scales, on which double quantization centres them."""

    name: str
    weight: Value
    rounding: Rounding

    @property
    def tile(self) -> int:
        if self.rounding.kind == "int8":
            return self.spec.shape[-1]
        return self.rounding.block * (_SCALES_IN_BLOCK if self.rounding.is_double else 1)

    @property
    def needs_statistics(self) -> bool:
        return self.rounding.is_double

    def measure(self, reader: Reader) -> float:
        step, size = 64 * self.tile, self.spec.numel
        spans = (range(start, min(start + step, size)) for start in range(0, size, step))
        scales = [_in_rows(self.loaded(reader, span), self.rounding.block).abs().amax(1) for span in spans]
        return float(torch.cat(scales).mean())

    def compute(self, reader: Reader, span: range) -> Tensor:
        values, rounding = self.loaded(reader, span), self.rounding
        if rounding.kind == "int8":
            rows = values.view(-1, self.tile)
            largest = rows.abs().amax(1, keepdim=True)
            decoded = (rows * (127 / largest.clamp(min=1e-30))).round() * largest * (1 / 127)
        else:
            levels, scales = _nearest(values, rounding.block, _NF4 if rounding.kind == "nf4" else _FP4)
            if rounding.is_double:
                mean = self.statistics_for(reader)
                inner, outer = _nearest(scales.flatten() - mean, _SCALES_IN_BLOCK, _dynamic_levels())
                scales = (inner * outer + mean).flatten()[: len(scales)].unsqueeze(1)
            decoded = (levels * scales).to(getattr(torch, str(rounding.dtype)))
        return rounded(decoded.flatten()[: len(span)], self.spec.torch_dtype, self.name)

    def loaded(self, reader: Reader, span: range) -> Tensor:
        """The values that bitsandbytes was given. For 8 bits it takes them in fp16."""
        values = rounded(self.weight.read(reader, span), getattr(torch, str(self.rounding.dtype)), self.name)
        return (values.half() if self.rounding.kind == "int8" else values).to(reader.device, torch.float32)


@dataclass(frozen=True)
class _BlockMaxima(Value):
    weight: Requantized
    block: int

    def read(self, reader: Reader, span: range) -> Tensor:
        step = max(BLOCK_ELEMENTS // self.block, 1) * self.block
        stop = min(span.stop * self.block, self.weight.spec.numel)
        spans = (range(start, min(start + step, stop)) for start in range(span.start * self.block, stop, step))
        return torch.cat([_in_rows(self.weight.loaded(reader, part), self.block).abs().amax(1) for part in spans])


@dataclass(frozen=True)
class _PackedCodes(Tiled):
    """Two 4-bit codes in each byte, the first in the upper half."""

    weight: Requantized
    codes: tuple[int, ...]

    @property
    def tile(self) -> int:
        return self.weight.rounding.block // 2

    def compute(self, reader: Reader, span: range) -> Tensor:
        rounding, values = self.weight.rounding, self.weight.loaded(reader, range(2 * span.start, 2 * span.stop))
        levels = _NF4 if rounding.kind == "nf4" else tuple(sorted([*_FP4, 0.0]))
        places = _places(values, rounding.block, levels)[0].flatten()[: len(values)].cpu()
        codes = torch.tensor(self.codes, dtype=torch.uint8)[places]
        return codes[0::2] << 4 | codes[1::2]


def _quantized_by_default(view: ModelView) -> list[str]:
    if view.architecture.model is None:
        raise RegraftError(
            f"--base-as needs the class of {view.checkpoint.label} to tell which layers bitsandbytes rounds, and "
            f"there is none: {view.architecture.unchecked}."
        )
    return [name for name in quantized_on_loading(view.architecture) if name in view.tensors]


def _in_rows(values: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % width)).view(-1, width)


def _nearest(values: Tensor, block: int, levels: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Each value's nearest level once its block is scaled to [-1, 1], and each block's scale."""
    places, scales = _places(values, block, levels)
    return values.new_tensor(levels)[places], scales


def _places(values: Tensor, block: int, levels: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    rows, book = _in_rows(values, block), values.new_tensor(levels)
    scales = rows.abs().amax(1, keepdim=True)
    return torch.bucketize(rows * (1 / scales.clamp(min=1e-38)), (book[:-1] + book[1:]) / 2), scales


@cache
def _dynamic_levels() -> tuple[float, ...]:
    """The 8-bit dynamic type of Dettmers (2016): seven decades, each cut into twice as many steps as the one below."""
    sizes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32)
        sizes += (10.0 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2)).tolist()
    return tuple(sorted([*sizes, *(-size for size in sizes), 0.0, 1.0]))
