"""A model as a GGUF file, or as the parts of a split one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import numpy as np

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import ENCODERS, as_ggml_type
from regraft.engine.writer import Plan
from regraft.exporting.export import Export, Types
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.mapping import GgufMapping
from regraft.exporting.gguf.mxfp4 import MXFP4
from regraft.exporting.gguf.tokenizer import tokenizer_fields
from regraft.formats import shards
from regraft.formats.gguf.families import EMBEDDING
from regraft.formats.gguf.file import ARCHITECTURE, Gguf, Metadata, TensorType, decoded
from regraft.tensors.value import Value
from regraft.workspace import Workspace

FILE_TYPE = "general.file_type"
_ROOM_FOR_ABOUT = 1024


@dataclass(frozen=True)
class GgufExport(Export):
    fields: Metadata
    tables: Mapping[str, Value]
    stop_tokens: list[str]
    about: Metadata = field(default_factory=dict)
    """The keys that only describe the file."""
    stem: str = "model"
    part_size: int | None = None
    """The most tensor data in one file."""
    mxfp4: Mapping[str, Value] = field(default_factory=dict)
    """The bytes of the tensors that the model has in MXFP4 already."""

    def encoder_of(self, type_name: str) -> Encoder | None:
        return ENCODERS.get(type_name)

    def encode(self, name: str, type_name: str) -> Value:
        return self.mxfp4[name] if type_name == MXFP4 else as_ggml_type(self.weights[name], type_name, name)

    def decode(self, name: str, type_name: str, stored: Value) -> Value:
        return decoded(stored, TensorType(type_name, self.routes[name].shape), name)

    def wider_types(self, name: str, type_name: str) -> list[str]:
        return mixes.wider_types(type_name, self.routes[name].width)

    def plan(self, types: Types, stored: Mapping[str, Value]) -> Plan:
        values, files = {**self.tables, **stored}, self.files(types)
        return Plan({file: {name: values[name] for name in part.types} for file, part in files.items()}, {}, files)

    def files(self, types: Types) -> dict[str, Gguf]:
        """llama.cpp is given the first part of a split model, reads all the keys there, and finds the rest by name."""
        listed = {name: TensorType("F32", table.spec.shape) for name, table in self.tables.items()}
        listed |= {name: TensorType(types[name], route.shape) for name, route in self.routes.items()}
        specs, fields = {name: stored.spec for name, stored in listed.items()}, self.fields | self.about
        parts = list(shards.split(specs, self.part_size).values()) if self.part_size else []
        if len(parts) < 2:
            return {f"{self.stem}.gguf": Gguf(fields, listed)}
        split = {"split.count": np.uint16(len(parts)), "split.tensors.count": np.int32(len(listed))}
        return {
            f"{self.stem}-{number + 1:05}-of-{len(parts):05}.gguf": Gguf(
                ({ARCHITECTURE: fields[ARCHITECTURE]} if number else fields) | {"split.no": np.uint16(number)} | split,
                {name: listed[name] for name in names},
            )
            for number, names in enumerate(parts)
        }

    def with_room_for_any_name(self) -> "GgufExport":
        """To count a budget by, so that what a model is called cannot decide a tensor's type."""
        room = max(_ROOM_FOR_ABOUT, Gguf({ARCHITECTURE: ""} | self.about).header_size)
        return replace(self, about={"general.description": " " * room})

    @property
    def elements(self) -> int:
        return sum(math.prod(route.shape) for route in self.routes.values())

    @property
    def summary(self) -> dict[str, Any]:
        return {"architecture": self.fields[ARCHITECTURE], "stop_tokens": self.stop_tokens}


def gguf_export(work: Workspace, checkpoint: Checkpoint, mapping: GgufMapping, like: Metadata) -> GgufExport:
    """`like` has the fields of a GGUF whose tokenizer will do, if the model has the same tokens."""
    words, stops = tokenizer_fields(work, checkpoint, mapping.routes[EMBEDDING].shape[0], like)
    general = {"general.type": "model", "general.quantization_version": gguf.GGML_QUANT_VERSION}
    fields = mapping.fields | general | words
    work.notes += mapping.notes
    return GgufExport(checkpoint, mapping.routes, mapping.dropped, fields, mapping.tables, stops)


def file_type_of(name: str) -> int:
    """GGUF's number for a mix, or for the usual mix of one type."""
    known = gguf.LlamaFileType.__members__
    return next(known[key].value for key in (f"MOSTLY_{name}", f"MOSTLY_{name}_M", f"ALL_{name}") if key in known)


def mix_named_by(file_type: object) -> str | None:
    return next((kind.name.partition("_")[2] for kind in gguf.LlamaFileType if kind.value == file_type), None)
