"""A model in compressed-tensors' layout, which vLLM and transformers load: `fp8` and `w4a16`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import with_dtype
from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import encoded
from regraft.encoding.scaled_rows import Float8Rows, Int4Groups, ScaledRows
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.exporting.export import Export, Types
from regraft.exporting.linear_layers import EXPERT_PROJECTIONS, ignored_modules, linear_layers
from regraft.formats.gguf.routes import Shape
from regraft.formats.jsonfiles import Json
from regraft.formats.quantized import BlockScaled, GroupScaled, Unpacked
from regraft.models import roles
from regraft.models.view import own_view
from regraft.tensors.arrays import Constant, reshaped
from regraft.tensors.derived import cast
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Bytes, Raw, Tiled, Value
from regraft.workspace import Workspace

_GROUP_SIZES = (128, 64, 32)
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}


@dataclass(frozen=True)
class CompressedExport(Export):
    encoder: ScaledRows
    written_as: Mapping[str, Mapping[str, Shape]]
    """For a tensor that the output has under another name or in pieces, those, in the order of its rows."""
    ignored: list[str]
    """The modules that stay as they are."""
    shard_size: int

    def encoder_of(self, type_name: str) -> Encoder:
        return self.encoder

    def encode(self, name: str, type_name: str) -> Value:
        return encoded(self.weights[name], self.encoder, name)

    def decode(self, name: str, type_name: str, stored: Value) -> Value:
        *leading, width = shape = self.routes[name].shape
        spec = self.weights[name].spec.as_dtype("float32").as_shape(math.prod(leading), width)
        codes, scales = self._parts(stored, spec.shape)
        if isinstance(self.encoder, Int4Groups):
            unpacked = Unpacked(spec.as_dtype("uint8"), codes, 4)
            return reshaped(GroupScaled(spec, name, unpacked, scales, 8, self.encoder.size), shape)
        return reshaped(BlockScaled(spec, name, codes, codes.spec.dtype, scales, (1, width)), shape)

    def plan(self, types: Types, stored: Mapping[str, Value]) -> Plan:
        tensors, copied = dict[str, Value](), self.copied
        for source in self.checkpoint.tensors:
            if source in stored:
                tensors |= self._coded(source, stored[source])
            else:
                tensors |= dict.fromkeys(self.written_as.get(source, [source]), copied[source])
        config = with_dtype(self.checkpoint.config, self.encoder.dtype) | {"quantization_config": self._settings()}
        return Plan.for_model(tensors, self.checkpoint.with_config(config).files, self.shard_size)

    @property
    def copied(self) -> dict[str, Value]:
        saved_spec = self.checkpoint.saved_spec
        return {name: cast(value, saved_spec(name).dtype, name) for name, value in super().copied.items()}

    @property
    def float8_experts(self) -> list[str]:
        """What the experts' layers are called, if they are fp8. vLLM runs those only on fp8 activations."""
        names = (name for source in self.routes for name in self.written_as.get(source, [source]))
        kinds = {owner_of(expert.rest) for expert in map(roles.expert_of, names) if expert}
        return sorted({*kinds, *EXPERT_PROJECTIONS}) if kinds and isinstance(self.encoder, Float8Rows) else []

    def _coded(self, source: str, stored: Value) -> Iterator[tuple[str, Value]]:
        start, row_bytes = 0, stored.spec.shape[-1]
        for name, shape in self.written_as.get(source, {source: self.routes[source].shape}).items():
            codes, scales = self._parts(reshaped(stored, (shape[0], row_bytes), start), shape)
            start += shape[0] * row_bytes
            yield f"{name}_packed" if isinstance(self.encoder, Int4Groups) else name, codes
            yield f"{name}_scale", scales
            if isinstance(self.encoder, Int4Groups):
                yield f"{name}_shape", Constant.of(np.array(shape, np.int64))

    def _parts(self, stored: Value, shape: Shape) -> tuple[Value, Value]:
        """The codes and the scales of a matrix of this shape."""
        (codes, scales), rows = self.encoder.parts_for(shape), reshaped(stored, self.encoder.spec_for(shape).shape)
        return _ByteColumns(codes, rows, 0), _ByteColumns(scales, rows, codes.shape[1] * codes.itemsize)

    def _settings(self) -> Json:
        layout, weights = "float-quantized", _FLOAT8 | {"strategy": "channel"}
        if isinstance(self.encoder, Int4Groups):
            layout = "pack-quantized"
            weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": self.encoder.size}
        shared = {"weights": weights | {"symmetric": True, "dynamic": False}, "format": layout}
        groups = [{"targets": ["Linear"], **shared, "input_activations": None}]
        if kinds := "|".join(self.float8_experts):
            by_token = _FLOAT8 | {"strategy": "token", "dynamic": True}
            groups.insert(0, {"targets": [rf"re:.*experts\.\d+\.({kinds})$"], **shared, "input_activations": by_token})
        return {
            "quant_method": "compressed-tensors",
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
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
    view = own_view(work.runner, work.classes, checkpoint)
    label, architecture = checkpoint.label, view.architecture
    if architecture.unchecked or view.missing or view.misshapen:
        cause = (
            architecture.unchecked or f"{wording.listing([*view.missing, *view.misshapen], 3)} do not fit its config"
        )
        raise RegraftError(f"--to {to} needs the class that {label} loads as, to tell its linear layers: {cause}.")
    layers = linear_layers(view, to, _GROUP_SIZES[-1] if to == "w4a16" else 1)
    encoder: ScaledRows = Float8Rows(to, dtype)
    if to == "w4a16":
        widths = {route.width for route in layers.routes.values()}
        encoder = Int4Groups(to, dtype, next(n for n in _GROUP_SIZES if all(width % n == 0 for width in widths)))
    if layers.left:
        work.notes.append(f"{to} cannot hold {wording.kinds(layers.left, 3)}, so they stay unquantized.")
    export = CompressedExport(
        checkpoint, layers.routes, {}, encoder, layers.written_as, ignored_modules(view, layers), shard_size
    )
    if export.float8_experts:
        work.notes.append("vLLM runs fp8 experts only on fp8 activations, so the config asks for those, in them alone.")
    return export
