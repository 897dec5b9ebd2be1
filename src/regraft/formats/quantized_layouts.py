"""How each quantization scheme names and shapes the tensors that stand for one weight."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, parse_json, validated
from regraft.formats.quantized import FP4, FP8, BlockScaled, GroupScaled, TableScaled, Unpacked
from regraft.results import Record
from regraft.tensors.arrays import transposed
from regraft.tensors.names import owner_of
from regraft.tensors.spec import Spec
from regraft.tensors.value import Ref, Stored, Value

_TELLTALE_NAMES = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros)$"),
    "bitsandbytes": re.compile(r"\.(absmax|quant_state\.\w+|SCB)$"),
    "compressed-tensors": re.compile(r"\.weight_(packed|compressed|zero_point|g_idx)$"),
    "sparse-24-bitmask": re.compile(r"\.bitmask$"),
    "MXFP4": re.compile(r"(_proj_|weight\.)blocks$"),
    "modelopt": re.compile(r"\.(pre_quant_scale|weight_scale_2)$"),
}
# For each method, the values of its format field that are decoded here.
_FORMATS = {
    "compressed-tensors": (
        *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp8-quantized"),
        "mixed-precision",
    ),
    "gptq": ("gptq", "gptq_v2"),
    "awq": ("gemm",),
}
METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "bitsandbytes", "modelopt", *_FORMATS)

_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
    *("scale_input", "qscale_act"),
)
_CACHE_SCALE = re.compile(r"([qkv]|kv|prob)_(scale|zero_point)")
_SCALE = re.compile(r"scale(_inv|_weight)?$")
_MAY_BE_ZEROS = re.compile(r"(qzeros|zero_point|g_idx)$")
_MX_BLOCK = 32
_INT8_STEP = 1 / 127
_LONGEST_STATE = 10_000
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


class _BitsAndBytesState(Record):
    """What bitsandbytes keeps beside a 4-bit weight, as JSON in a tensor of bytes."""

    shape: tuple[PositiveInt, ...]
    dtype: Literal["bfloat16", "float16", "float32"]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0.0


def scheme_shown_by(tensors: Mapping[str, Value]) -> str | None:
    """The scheme that tensors' names and dtypes belong to, if any."""
    for scheme, pattern in _TELLTALE_NAMES.items():
        if any(map(pattern.search, tensors)):
            return scheme
    return "FP8" if any(value.spec.dtype.startswith("float8") for value in tensors.values()) else None


def may_be_zeros(name: str) -> bool:
    """Whether a sound weight can have only zeros in this part of its codes: its zero points, or its groups."""
    return bool(_MAY_BE_ZEROS.search(name))


def unknown_format(settings: Json) -> str | None:
    """The name of a way of storing codes that a `quantization_config` states, and that is not decoded here."""
    method = str(settings.get("quant_method")).lower()
    if method not in _FORMATS:
        return None
    sections = [settings, settings.get("sparsity_config"), *_config_groups(settings)]
    keys = ("version", "format") if method == "awq" else ("checkpoint_format", "format")
    stated = (section.get(key) for section in sections if isinstance(section, dict) for key in keys)
    return next((str(name) for name in stated if name and str(name).lower() not in _FORMATS[method]), None)


@dataclass(frozen=True)
class CodedTensors:
    """A quantized checkpoint's tensors, from which each decoded weight takes those that belong to it."""

    tensors: Mapping[str, Value]
    settings: Json
    dtype: str
    label: str
    used: set[str] = field(default_factory=set)

    def take(self, key: str, dtype: str | None = None, count: int | None = None, *, axes: int | None = None) -> Value:
        if key not in self.tensors:
            raise RegraftError(f"{key} is missing, and without it the codes say nothing.")
        spec = self.tensors[key].spec
        fits = dtype in (None, spec.dtype) and count in (None, spec.numel) and axes in (None, len(spec.shape))
        if not (fits and spec.numel):
            raise self.misfit(key)
        self.used.add(key)
        return self.tensors[key]

    def take_bytes(self, key: str, dtype: str | None = None, count: int | None = None) -> bytes:
        value = self.take(key, dtype, count)
        assert isinstance(value, Stored)
        return value.read_bytes(range(min(value.spec.numel, _LONGEST_STATE))).tobytes()

    def misfit(self, key: str) -> RegraftError:
        spec = self.tensors[key].spec
        return RegraftError(f"{key} is {spec.dtype} {list(spec.shape)}, which does not fit its weight.")

    def describe(self, name: str) -> str:
        return f"{name} in {self.label}"


def decode_weights(coded: CodedTensors) -> tuple[dict[str, Value], list[str]]:
    """Every weight that is stored as codes, and the problems of those that cannot be decoded."""
    weights: dict[str, Value] = {}
    problems: list[str] = []
    for key in coded.tensors:
        try:
            weights |= _weight_at(coded, key)
        except RegraftError as error:
            problems += error.problems or [error.summary]
    coded.used.update(_runtime_scales(coded, weights))
    return weights, problems


def _weight_at(coded: CodedTensors, key: str) -> dict[str, Value]:
    """The weight that this tensor is the mark of, if it is one."""
    spec, module, method = coded.tensors[key].spec, owner_of(key), coded.settings.get("quant_method")
    if ".quant_state.bitsandbytes__" in key:
        name = key.partition(".quant_state.")[0]
        return {name: _bitsandbytes_4bit(coded, name, key)}
    if key.endswith(".SCB"):
        return {f"{module}.weight": _bitsandbytes_int8(coded, module)}
    if key.endswith("_proj_blocks"):
        return {key.removesuffix("_blocks"): _mxfp4(coded, key.removesuffix("_blocks"))}
    if key.endswith(".qweight"):
        return {f"{module}.weight": _awq(coded, module) if str(method).lower() == "awq" else _gptq(coded, module)}
    if key.endswith(".weight_packed"):
        return {f"{module}.weight": _packed_integers(coded, module)}
    if spec.dtype in FP8 and not _SCALE.search(key):
        return {key: _block_scaled(coded, key, spec.dtype, spec.shape)}
    if spec.dtype == "int8" and method == "fp8" and spec.shape:
        return {key: _block_scaled(coded, key, FP4, (*spec.shape[:-1], 2 * spec.shape[-1]))}
    if spec.dtype == "int8" and method == "compressed-tensors" and key.endswith(".weight"):
        return {key: _plain_integers(coded, module)}
    return {}


def _runtime_scales(coded: CodedTensors, weights: Collection[str]) -> Iterator[str]:
    """The scales for a decoded module's activations and its attention's cache, which mean nothing without the codes.

    A learned parameter can have a name like theirs, such as Gemma 3n's `correct_output_scale`, and must stay.
    """
    modules = {owner_of(name) for name in weights}
    for name in weights:
        prefixes = (f"{owner_of(name)}.", f"{name}_")
        yield from {prefix + scale for prefix in prefixes for scale in _ACTIVATION_SCALES} & coded.tensors.keys()
    around = modules | {owner_of(module) for module in modules}
    for key, value in coded.tensors.items():
        module, _, leaf = key.rpartition(".")
        is_beside_codes = value.spec.numel == 1 and not around.isdisjoint((module, module.removesuffix(".attn")))
        if _CACHE_SCALE.fullmatch(leaf) and (is_beside_codes or coded.settings.get("kv_cache_scheme")):
            yield key


def _block_scaled(coded: CodedTensors, name: str, kind: str, shape: tuple[int, ...]) -> Value:
    beside = [f"{owner_of(name)}.{leaf}" for leaf in ("qscale_weight", "scale_weight", "scale")]
    choices = [f"{name}_scale_inv", f"{name}_scale", *beside]
    key = next((choice for choice in choices if choice in coded.tensors), choices[0])
    scales = coded.take(key)
    grid = scales.spec.shape
    grid = (1,) * len(shape) if scales.spec.numel == 1 else grid + (1,) * (len(shape) - len(grid))
    stated = [0] * len(shape) + ([1, _MX_BLOCK] if kind == FP4 else _stated_block(coded.settings))
    block = tuple(map(_reach, shape, grid, stated[-len(shape) :]))
    is_readable = scales.spec.is_float or scales.spec.dtype in ("uint8", "float8_e8m0fnu")
    if len(shape) < 2 or len(grid) != len(shape) or not all(block) or not is_readable:
        raise RegraftError(f"{key} is {scales.spec.dtype} {list(grid)}, which does not scale {list(shape)}.")
    return BlockScaled(Spec(coded.dtype, shape), coded.describe(name), coded.take(name), kind, scales, block)


def _mxfp4(coded: CodedTensors, name: str) -> Value:
    codes = coded.take(f"{name}_blocks", "uint8")
    if len(codes.spec.shape) != 4 or codes.spec.shape[-1] != _MX_BLOCK // 2:
        raise RegraftError(f"{name}_blocks has the shape {list(codes.spec.shape)}, which is not MXFP4's.")
    experts, outputs, groups, _ = codes.spec.shape
    scales = coded.take(f"{name}_scales", count=experts * outputs * groups)
    spec = Spec(coded.dtype, (experts, outputs, groups * _MX_BLOCK))
    return transposed(BlockScaled(spec, coded.describe(name), codes, FP4, scales, (1, 1, _MX_BLOCK)))


def _bitsandbytes_int8(coded: CodedTensors, module: str) -> Value:
    codes = coded.take(f"{module}.weight", "int8", axes=2)
    if f"{module}.weight_format" in coded.tensors and coded.take_bytes(f"{module}.weight_format").strip(b"\0"):
        raise RegraftError(f"{module}.weight is stored in a GPU's tiles. Save it again with a newer bitsandbytes.")
    rows, columns = codes.spec.shape
    scales, called = coded.take(f"{module}.SCB", "float32", rows), coded.describe(f"{module}.weight")
    return BlockScaled(codes.spec.as_dtype(coded.dtype), called, codes, "int8", scales, (1, columns), _INT8_STEP)


def _bitsandbytes_4bit(coded: CodedTensors, name: str, state_key: str) -> Value:
    state = validated(_BitsAndBytesState, parse_json(coded.take_bytes(state_key), state_key), state_key)
    count, codes, called = math.prod(state.shape), coded.take(name), coded.describe(name)
    if isinstance(codes, Ref):  # For sharded training, the bytes are stored as if they were floats.
        codes = replace(codes, spec=Spec("uint8", (codes.spec.nbytes,)))
    if codes.spec.dtype != "uint8" or codes.spec.numel != (count + 1) // 2:
        raise RegraftError(f"{name} does not hold the {count:,} codes that its state describes.")
    runs = -(-count // state.blocksize)
    scales = coded.take(f"{name}.absmax", "uint8" if state.nested_blocksize else None, runs)
    if run := state.nested_blocksize:
        table = coded.take(f"{name}.nested_quant_map", count=256)
        outer = coded.take(f"{name}.nested_absmax", count=-(-runs // run))
        scales = TableScaled(Spec("float32", (runs,)), called, scales, 1, table, outer, run, state.nested_offset)
    table = coded.take(f"{name}.quant_map", count=16)
    return TableScaled(Spec(state.dtype, state.shape), called, codes, 2, table, scales, state.blocksize)


def _gptq(coded: CodedTensors, module: str) -> Value:
    words = coded.take(f"{module}.qweight", "int32", axes=2)
    scales = coded.take(f"{module}.scales", axes=2)
    zero_words = coded.take(f"{module}.qzeros", "int32", axes=2)
    groups, outputs = scales.spec.shape
    # The shapes give the width, because a config may set it module by module.
    bits = 32 * zero_words.spec.shape[1] // outputs
    if bits not in (2, 3, 4, 8) or words.spec.shape[1] != outputs or zero_words.spec.shape[0] != groups:
        raise coded.misfit(f"{module}.qweight")
    codes = _unpacked(coded, f"{module}.qweight", transposed(words), bits, 32 * words.spec.shape[0] // bits)
    zeros = transposed(_unpacked(coded, f"{module}.qzeros", zero_words, bits, outputs))
    # The two formats are often mislabelled, but a symmetric zero point is the middle code in both.
    is_symmetric = coded.settings.get("sym") is True and not coded.settings.get("dynamic")
    weight = _group_scaled(coded, module, codes, "scales", transposed(scales), 1 << bits - 1 if is_symmetric else zeros)
    is_second_format = "gptq_v2" in (coded.settings.get("checkpoint_format"), coded.settings.get("format"))
    return weight if is_second_format else replace(weight, zeros_modulus=1 << bits)


def _awq(coded: CodedTensors, module: str) -> Value:
    scales = coded.take(f"{module}.scales", axes=2)
    codes, zeros = (
        transposed(_unpacked(coded, key, coded.take(key, "int32", axes=2), 4, scales.spec.shape[1], _AWQ_ORDER))
        for key in (f"{module}.qweight", f"{module}.qzeros")
    )
    return _group_scaled(coded, module, codes, "scales", transposed(scales), zeros)


def _packed_integers(coded: CodedTensors, module: str) -> Value:
    key, zeros_key = f"{module}.weight_packed", f"{module}.weight_zero_point"
    words = coded.take(key, "int32", axes=2)
    sizes = coded.take(f"{module}.weight_shape", count=2)
    if sizes.spec.dtype not in ("int32", "int64"):
        raise coded.misfit(f"{module}.weight_shape")
    rows, columns = np.frombuffer(coded.take_bytes(f"{module}.weight_shape"), sizes.spec.dtype).tolist()
    widths = [*_stated(coded.settings, "num_bits"), 4, 8]
    fitting = [bits for bits in widths if bits in range(1, 9) and (rows, -(-columns * bits // 32)) == words.spec.shape]
    if not fitting:
        raise coded.misfit(key)
    bits = int(fitting[0])
    zeros: Value | int = 1 << bits - 1
    if zeros_key in coded.tensors:  # They are packed down the columns.
        zeros = transposed(_unpacked(coded, zeros_key, transposed(coded.take(zeros_key, "int32", axes=2)), bits, rows))
    codes = _unpacked(coded, key, words, bits, columns)
    return _group_scaled(coded, module, codes, "weight_scale", coded.take(f"{module}.weight_scale"), zeros)


def _plain_integers(coded: CodedTensors, module: str) -> Value:
    codes, zeros_key = coded.take(f"{module}.weight", axes=2), f"{module}.weight_zero_point"
    if zeros_key not in coded.tensors and f"{module}.weight_g_idx" not in coded.tensors:
        return _block_scaled(coded, f"{module}.weight", "int8", codes.spec.shape)
    zeros = coded.take(zeros_key, "int8") if zeros_key in coded.tensors else 0
    return _group_scaled(coded, module, codes, "weight_scale", coded.take(f"{module}.weight_scale"), zeros)


def _unpacked(coded: CodedTensors, key: str, words: Value, bits: int, width: int, order: tuple[int, ...] = ()) -> Value:
    rows, count = words.spec.shape
    if count != -(-width * bits // 32):
        raise coded.misfit(key)
    return Unpacked(Spec("uint8", (rows, width)), words, bits, order)


def _group_scaled(
    coded: CodedTensors, module: str, codes: Value, scales_leaf: str, scales: Value, zeros: Value | int
) -> GroupScaled:
    rows, columns = codes.spec.shape
    across = scales.spec.shape[-1] if scales.spec.shape else 1
    index = next((key for key in (f"{module}.g_idx", f"{module}.weight_g_idx") if key in coded.tensors), None)
    sizes = [size for size in _stated(coded.settings, "group_size") if type(size) is int]
    groups = coded.take(index, "int32", columns) if index else max(_reach(columns, across, s) for s in sizes or [0])
    has_zeros = isinstance(zeros, int) or zeros.spec.numel == scales.spec.numel
    if not (groups and has_zeros and scales.spec.is_float and scales.spec.numel in (across, rows * across)):
        raise coded.misfit(f"{module}.{scales_leaf}")
    called = coded.describe(f"{module}.weight")
    return GroupScaled(codes.spec.as_dtype(coded.dtype), called, codes, scales, zeros, groups)


def _config_groups(settings: Json) -> list[Json]:
    groups = settings.get("config_groups")
    return [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []


def _stated(settings: Json, key: str) -> list[Any]:
    """A setting of the weights, from the top of a config and from each of compressed-tensors' groups."""
    sections = [settings, *(group.get("weights") for group in _config_groups(settings))]
    return [section[key] for section in sections if isinstance(section, dict) and section.get(key) is not None]


def _stated_block(settings: Json) -> list[int]:
    blocks = _stated(settings, "weight_block_size") + _stated(settings, "block_structure")
    return next((block for block in blocks if isinstance(block, list) and all(type(n) is int for n in block)), [])


def _reach(size: int, scales: int, stated: int) -> int:
    """How many elements of an axis one scale covers; 0 if these scales cannot cover it. The last block may be short."""
    if stated > 0 and -(-size // stated) == scales:
        return stated
    return size // scales if scales and size % scales == 0 else 0
