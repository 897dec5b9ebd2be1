"""A model in compressed-tensors' layout, which vLLM and transformers load: `fp8` and `w4a16`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import with_dtype
from regraft.encoding.encoders import Encoder, Float8Rows, Int4Groups, ScaledRows, encoded
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.exporting.export import Export, Types
from regraft.formats.gguf.routes import Route
from regraft.formats.jsonfiles import Json
from regraft.formats.quantized import BlockScaled, GroupScaled, Unpacked
from regraft.models import roles
from regraft.models.conversions import Group, Renamed, Stacked
from regraft.models.modules import Layer
from regraft.models.view import ModelView, own_view
from regraft.tensors.arrays import Constant
from regraft.tensors.names import is_inner, owner_of, short_name
from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Raw, Tiled, Value
from regraft.workspace import Workspace

_GROUP_SIZES = (128, 64, 32)
_ROUTERS = ("gate", "router", "shared_expert_gate")


@dataclass(frozen=True)
class CompressedExport(Export):
    encoder: ScaledRows
    ignored: list[str]
    """The modules that stay as they are."""
    shard_size: int

    def encoder_of(self, type_name: str) -> Encoder:
        return self.encoder

    def encode(self, name: str, type_name: str) -> Value:
        return encoded(self.weights[name], self.encoder, name)

    def decode(self, name: str, type_name: str, stored: Value) -> Value:
        (codes, scales), spec = self._parts(name, stored), self.weights[name].spec.as_dtype("float32")
        if isinstance(self.encoder, Int4Groups):
            unpacked = Unpacked(spec.as_dtype("uint8"), codes, 4)
            return GroupScaled(spec, name, unpacked, scales, 8, self.encoder.group_size)
        return BlockScaled(spec, name, codes, codes.spec.dtype, scales, (1, spec.shape[1]))

    def plan(self, types: Types, stored: Mapping[str, Value]) -> Plan:
        tensors: dict[str, Value] = {}
        for name, value in self.checkpoint.tensors.items():
            if name not in stored:
                tensors[name] = value
            elif isinstance(self.encoder, Int4Groups):
                tensors[f"{name}_packed"], tensors[f"{name}_scale"] = self._parts(name, stored[name])
                tensors[f"{name}_shape"] = Constant.of(np.array(value.spec.shape, np.int64))
            else:
                tensors[name], tensors[f"{name}_scale"] = self._parts(name, stored[name])
        config = with_dtype(self.checkpoint.config, self.encoder.dtype) | {"quantization_config": self._settings()}
        return Plan.for_model(tensors, self.checkpoint.with_config(config).files, self.shard_size)

    def _parts(self, name: str, stored: Value) -> tuple[Value, Value]:
        codes, scales = self.encoder.parts_for(self.routes[name].shape)
        return _ByteColumns(codes, stored, 0), _ByteColumns(scales, stored, codes.shape[1] * codes.itemsize)

    def _settings(self) -> Json:
        if isinstance(self.encoder, Int4Groups):
            layout = "pack-quantized"
            weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": self.encoder.group_size}
        else:
            layout, weights = "float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}
        group = {"targets": ["Linear"], "weights": weights | {"symmetric": True, "dynamic": False}, "format": layout}
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group | {"input_activations": None}},
            "ignore": self.ignored,
        }


@dataclass(frozen=True)
class _ByteColumns(Tiled, Raw):
    """The same bytes of each row of a matrix."""

    rows: Value
    start: int

    @property
    def tile(self) -> int:
        return self.spec.shape[1]

    def compute(self, reader: Reader, span: range) -> Bytes:
        width, parts = self.rows.spec.shape[1], []
        wanted = range(span.start // self.tile * width, span.stop // self.tile * width)
        for first in wanted[:: self.rows.spec.block_size]:  # A block of scales may span all the rows.
            rows = self.rows.read_raw(reader, range(first, min(first + self.rows.spec.block_size, wanted.stop)))
            parts.append(rows.reshape(-1, width)[:, self.start : self.start + self.tile * self.spec.itemsize].copy())
        return np.concatenate(parts)


def compressed_export(
    work: Workspace, checkpoint: Checkpoint, to: str, dtype: str, shard_size: int
) -> CompressedExport:
    """The linear layers inside the model's layers are quantized, but for routers and the towers for other media."""
    view = own_view(work.runner, work.classes, checkpoint)
    label, architecture = checkpoint.label, view.architecture
    if architecture.unchecked or view.missing or view.misshapen:
        cause = (
            architecture.unchecked or f"{wording.listing([*view.missing, *view.misshapen], 3)} do not fit its config"
        )
        raise RegraftError(f"--to {to} needs the class that {label} loads as, to tell its linear layers: {cause}.")
    shapes = {key: checkpoint.tensors[key].spec.shape for group in view.groups for key in _quantized_in(view, group)}
    encoder: ScaledRows = Float8Rows(to, dtype)
    if to == "w4a16":
        if odd := [key for key, (_, width) in shapes.items() if width % _GROUP_SIZES[-1]]:
            work.notes.append(f"Left {wording.listing(odd, 2)} unquantized: their rows are not whole groups of 32.")
        # An MoE's experts are loaded as one, so they are all quantized or none is.
        spared = {key for group in view.groups for key in group.stored if _is_with(key, odd)}
        shapes = {key: shape for key, shape in shapes.items() if key not in spared}
        encoder = Int4Groups(to, dtype, next(n for n in _GROUP_SIZES if all(w % n == 0 for _, w in shapes.values())))
    if not shapes:
        raise RegraftError(f"{label} has no linear layers that compressed-tensors can hold. Use a GGUF type for --to.")
    routes = {key: Route({key: shape}, shape) for key, shape in shapes.items()}
    return CompressedExport(checkpoint, routes, {}, encoder, _ignored(view, shapes), shard_size)


def _quantized_in(view: ModelView, group: Group) -> list[str]:
    """Those of a group's names on disk that are a linear layer's weight, or one expert's, and are to be quantized."""
    name = next(iter(group.loaded))
    module = view.architecture.modules[owner_of(name)]
    is_linear = isinstance(group, Renamed) and module.layer is Layer.LINEAR and module.called and module.standard
    if roles.is_in_tower(name) or not is_inner(name) or short_name(name) in _ROUTERS or len(view.tied_to(name)) > 1:
        return []
    matrices = [key for key, spec in group.stored.items() if key.endswith(".weight") and len(spec.shape) == 2]
    return matrices if is_linear or isinstance(group, Stacked) else []


def _is_with(key: str, others: Collection[str]) -> bool:
    experts, separator, _ = key.partition(".experts.")
    return any(other.startswith(experts + separator) for other in others) if separator else key in others


def _ignored(view: ModelView, quantized: Collection[str]) -> list[str]:
    """Each module with a matrix that stays as it is, by its names in memory for transformers and on disk for vLLM."""
    modules = view.architecture.modules
    ignored = [view.architecture.head] if view.architecture.head else []
    for group in view.groups:
        for name, spec in group.loaded.items():
            is_matrix = len(spec.shape) > 1 and modules[owner_of(name)].layer in (Layer.LINEAR, None)
            if is_matrix and not any(key in quantized for key in group.stored):
                ignored += map(owner_of, (name, *group.stored))
    ignored += [owner_of(name) for name in view.ties if modules[owner_of(name)].layer is Layer.LINEAR]
    return [module for module in dict.fromkeys(ignored) if module]
