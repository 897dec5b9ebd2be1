"""Telling that a checkpoint is quantised, and by which scheme."""

import math
import re
from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import Json, parse_json, validated
from regraft.formats.quantised import FP4, FP8, Mapped, Scaled, Transposed
from regraft.results import Record
from regraft.tensors.names import owner_of
from regraft.tensors.spec import Spec, main_dtype
from regraft.tensors.value import Ref, Stored, Value

CONFIG_KEYS = ("quantization_config", "quantization", "compression_config")
_NAMES = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros)$"),
    "bitsandbytes": re.compile(r"\.(absmax|quant_state\.\w+|SCB)$"),
    "compressed-tensors": re.compile(r"\.weight_(packed|compressed|zero_point|g_idx)$"),
    "MXFP4": re.compile(r"(_proj_|weight\.)blocks$"),
    "modelopt": re.compile(r"\.(pre_quant_scale|weight_scale_2)$"),
}


def settings_of(config: Json) -> Json | None:
    sections = (config, text_section(config))
    return next(
        (own[key] for own in sections for key in CONFIG_KEYS if own.get(key) and isinstance(own[key], dict)), None
    )


def quantisation_of(checkpoint: Checkpoint) -> str | None:
    """The name of the scheme, if the tensors are codes."""
    found = next((scheme for scheme, pattern in _NAMES.items() if any(map(pattern.search, checkpoint.tensors))), None)
    if any(value.spec.dtype.startswith("float8") for value in checkpoint.tensors.values()):
        found = found or "FP8"
    if settings := settings_of(checkpoint.config):
        return str(settings.get("quant_method") or found or "an unnamed scheme")
    coded = (name for name, value in checkpoint.tensors.items() if name.endswith(".weight") and not value.spec.is_float)
    return found or next((f"{name} holds integers" for name in coded), None)


_SCHEMES = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "bitsandbytes", "compressed-tensors", "modelopt")
_ONLY_FOR_CODES = re.compile(r"[._](input|activation|output|[qkv]|kv|prob)_scale(_ub)?$|\.scale_input$")
_STALE_FILES = ("hf_quant_config.json", "quantization_config.json", "quantize_config.json")
_MX_BLOCK = 32
_INT8_STEP = 1 / 127
_LONGEST_STATE = 10_000


class _State(Record):
    """What bitsandbytes keeps beside a 4-bit weight, as JSON in a tensor of bytes."""

    shape: tuple[PositiveInt, ...]
    dtype: Literal["bfloat16", "float16", "float32"]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_offset: float = 0.0


def dequantised(checkpoint: Checkpoint, *, in_fp32: bool = False) -> Checkpoint:
    """Weights decode to the model's own dtype, as they do when it runs, unless they are wanted `in_fp32`."""
    if (scheme := quantisation_of(checkpoint)) is None:
        return checkpoint
    label, settings = checkpoint.label, settings_of(checkpoint.config) or {}
    refusal = RegraftError(
        f"{label} is quantised ({scheme}) in a form that regraft does not decode. It reads FP8, MXFP4, and "
        "bitsandbytes' 4 and 8 bits. Use the model's unquantised release."
    )
    if scheme.lower() not in _SCHEMES or settings.get("transform_config"):
        raise refusal
    decoder = _Decoder(checkpoint, settings, in_fp32)
    decoded = decoder.decode_all()
    refuse_if(decoder.problems, f"{label} is quantised ({scheme}), and cannot be decoded")
    used = decoder.used | set(filter(_ONLY_FOR_CODES.search, checkpoint.tensors))
    tensors = {name: value for name, value in checkpoint.tensors.items() if name not in used} | decoded
    (source,) = checkpoint.sources
    plain = replace(
        checkpoint,
        tensors=dict(sorted(tensors.items(), key=lambda item: wording.natural_order(item[0]))),
        files={name: own for name, own in checkpoint.files.items() if name not in _STALE_FILES},
        sources=(replace(source, decoded=frozenset(used)),),
        notes=(*checkpoint.notes, f"Dequantised {wording.count(len(decoded), 'tensor')} of {label} ({scheme})."),
    ).with_config(_without_settings(checkpoint.config))
    if quantisation_of(plain):
        raise refusal
    return plain


class _Decoder:
    def __init__(self, checkpoint: Checkpoint, settings: Json, in_fp32: bool) -> None:
        self.tensors, self.label, self.settings = checkpoint.tensors, checkpoint.label, settings
        self.used: set[str] = set()
        self.problems: list[str] = []
        plain = [value.spec for name, value in self.tensors.items() if name.endswith(".weight")]
        is_known = any(spec.is_float for spec in plain)
        self.dtype = "float32" if in_fp32 else main_dtype(plain) if is_known else "bfloat16"

    def decode_all(self) -> dict[str, Value]:
        decoded = {}
        for name, value in self.tensors.items():
            try:
                if ".quant_state.bitsandbytes__" in name:
                    weight = name.partition(".quant_state.")[0]
                    decoded[weight] = self._four_bits(weight, name)
                elif name.endswith(".SCB"):
                    decoded[f"{owner_of(name)}.weight"] = self._eight_bits(owner_of(name))
                elif name.endswith("_proj_blocks"):
                    decoded[name.removesuffix("_blocks")] = self._mxfp4(name.removesuffix("_blocks"))
                elif value.spec.dtype in FP8 and not re.search(r"scale(_inv)?$", name):
                    decoded[name] = self._scaled(name, value.spec.dtype, value.spec.shape)
                elif value.spec.dtype == "int8" and self.settings.get("quant_method") == "fp8" and value.spec.shape:
                    decoded[name] = self._scaled(name, FP4, (*value.spec.shape[:-1], 2 * value.spec.shape[-1]))
            except RegraftError as error:
                self.problems += error.problems or [error.summary]
        return decoded

    def _scaled(self, name: str, kind: str, shape: tuple[int, ...]) -> Value:
        choices = (f"{name}_scale_inv", f"{name}_scale", f"{owner_of(name)}.scale", f"{owner_of(name)}.scale_weight")
        key = next((own for own in choices if own in self.tensors), choices[0])
        scales, grid = self._take(key), self.tensors[key].spec.shape
        grid = (1,) * len(shape) if scales.spec.numel == 1 else (*grid, *[1] * (len(shape) - len(grid)))
        stated = [0] * len(shape) + ([1, _MX_BLOCK] if kind == FP4 else self._stated_block())
        block = tuple(map(_reach, shape, grid, stated[-len(shape) :]))
        is_readable = scales.spec.is_float or scales.spec.dtype in ("uint8", "float8_e8m0fnu")
        if len(shape) < 2 or len(grid) != len(shape) or not all(block) or not is_readable:
            raise RegraftError(f"{key} is {scales.spec.dtype} {list(grid)}, which does not scale {list(shape)}.")
        return Scaled(Spec(self.dtype, shape), self._called(name), self._take(name), kind, scales, block)

    def _mxfp4(self, name: str) -> Value:
        codes = self._take(f"{name}_blocks", "uint8")
        if len(codes.spec.shape) != 4 or codes.spec.shape[-1] != _MX_BLOCK // 2 or not codes.spec.numel:
            raise RegraftError(f"{name}_blocks has the shape {list(codes.spec.shape)}, which is not MXFP4's.")
        experts, outputs, groups, _ = codes.spec.shape
        scales = self._take(f"{name}_scales", count=experts * outputs * groups)
        spec = Spec(self.dtype, (experts, outputs, groups * _MX_BLOCK))
        stack = Scaled(spec, self._called(name), codes, FP4, scales, (1, 1, _MX_BLOCK))
        return Transposed(spec.as_shape(experts, groups * _MX_BLOCK, outputs), stack)

    def _eight_bits(self, module: str) -> Value:
        codes = self._take(f"{module}.weight", "int8")
        if len(codes.spec.shape) != 2 or not codes.spec.numel:
            raise RegraftError(f"{module}.weight is not a matrix.")
        if f"{module}.weight_format" in self.tensors and self._contents(f"{module}.weight_format").strip(b"\0"):
            raise RegraftError(f"{module}.weight is stored in a GPU's tiles. Save it again with a newer bitsandbytes.")
        rows, columns = codes.spec.shape
        scales, called = self._take(f"{module}.SCB", "float32", rows), self._called(f"{module}.weight")
        return Scaled(codes.spec.as_dtype(self.dtype), called, codes, "int8", scales, (1, columns), _INT8_STEP)

    def _four_bits(self, name: str, state_key: str) -> Value:
        state = validated(_State, parse_json(self._contents(state_key), state_key), state_key)
        count, codes, called = math.prod(state.shape), self._take(name), self._called(name)
        if isinstance(codes, Ref):  # For sharded training, the bytes are stored as if they were floats.
            codes = replace(codes, spec=Spec("uint8", (codes.spec.nbytes,)))
        if codes.spec.dtype != "uint8" or codes.spec.numel != (count + 1) // 2:
            raise RegraftError(f"{name} does not hold the {count:,} codes that its state describes.")
        runs = -(-count // state.blocksize)
        scales = self._take(f"{name}.absmax", "uint8" if state.nested_blocksize else None, runs)
        if run := state.nested_blocksize:
            table = self._take(f"{name}.nested_quant_map", count=256)
            outer = self._take(f"{name}.nested_absmax", count=-(-runs // run))
            scales = Mapped(Spec("float32", (runs,)), called, scales, 1, table, outer, run, state.nested_offset)
        table = self._take(f"{name}.quant_map", count=16)
        return Mapped(Spec(state.dtype, state.shape), called, codes, 2, table, scales, state.blocksize)

    def _stated_block(self) -> list[int]:
        groups = self.settings.get("config_groups")
        found = [self.settings.get("weight_block_size")]
        for group in groups.values() if isinstance(groups, dict) else ():
            match group:
                case {"weights": {"block_structure": structure}}:
                    found.append(structure)
        return next((own for own in found if isinstance(own, list) and all(type(size) is int for size in own)), [])

    def _take(self, key: str, dtype: str | None = None, count: int | None = None) -> Value:
        if key not in self.tensors:
            raise RegraftError(f"{key} is missing, and without it the codes say nothing.")
        spec = self.tensors[key].spec
        if dtype not in (None, spec.dtype) or count not in (None, spec.numel):
            raise RegraftError(f"{key} is {spec.dtype} {list(spec.shape)}, which does not fit its weight.")
        self.used.add(key)
        return self.tensors[key]

    def _contents(self, key: str) -> bytes:
        value = self._take(key)
        assert isinstance(value, Stored)
        return value.read_bytes(range(min(value.spec.numel, _LONGEST_STATE))).tobytes()

    def _called(self, name: str) -> str:
        return f"{name} in {self.label}"


def _reach(size: int, scales: int, stated: int) -> int:
    """How many elements of an axis one scale covers; 0 if these scales cannot cover it. The last block may be short."""
    if stated > 0 and -(-size // stated) == scales:
        return stated
    return size // scales if scales and size % scales == 0 else 0


def _without_settings(config: Json) -> Json:
    return {
        key: _without_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (*CONFIG_KEYS, "_pre_quantization_dtype")
    }
