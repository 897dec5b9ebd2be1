"""A model as a GGUF file and a Modelfile."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import gguf

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.encoding.encoders import ENCODERS, Encoder, as_ggml_type
from regraft.engine.writer import Plan
from regraft.exporting.export import TIED, Export, Types
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.mapping import IDLE, STALE, GgufMapping
from regraft.exporting.gguf.tokenizer import tokenizer_fields
from regraft.formats.gguf.families import EMBEDDING
from regraft.formats.gguf.file import ARCHITECTURE, Gguf, Metadata, TensorType, decoded
from regraft.tensors.value import Value
from regraft.workspace import Workspace

MODEL_FILE = "model.gguf"
_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}


@dataclass(frozen=True)
class GgufExport(Export):
    fields: Metadata
    tables: Mapping[str, Value]
    stop_tokens: list[str]

    def encoder_of(self, type_name: str) -> Encoder | None:
        return ENCODERS.get(type_name)

    def encode(self, name: str, type_name: str) -> Value:
        return as_ggml_type(self.weights[name], type_name, name)

    def decode(self, name: str, type_name: str, stored: Value) -> Value:
        return decoded(stored, TensorType(type_name, self.routes[name].shape), name)

    def wider_types(self, name: str, type_name: str) -> list[str]:
        return mixes.wider_types(type_name, self.routes[name].width)

    def plan(self, types: Types, stored: Mapping[str, Value]) -> Plan:
        listed = {name: TensorType("F32", table.spec.shape) for name, table in self.tables.items()}
        listed |= {name: TensorType(types[name], self.routes[name].shape) for name in stored}
        files = {"Modelfile": _modelfile(self.checkpoint, self.stop_tokens)}
        return Plan({MODEL_FILE: {**self.tables, **stored}}, files, {MODEL_FILE: Gguf(self.fields, listed)})

    @property
    def summary(self) -> dict[str, Any]:
        return {"architecture": self.fields[ARCHITECTURE], "stop_tokens": self.stop_tokens}


def gguf_export(
    work: Workspace, checkpoint: Checkpoint, mapping: GgufMapping, file_type: int, like: Metadata
) -> GgufExport:
    """`like` has the fields of a GGUF whose tokenizer will do, if the model has the same tokens."""
    words, stops = tokenizer_fields(work, checkpoint, mapping.routes[EMBEDDING].shape[0], like)
    name = PurePath(checkpoint.sources[0].location.hub_id or checkpoint.sources[0].location.path).name
    general = {"general.type": "model", "general.name": name.removesuffix(".gguf"), "general.file_type": file_type}
    fields = mapping.fields | general | {"general.quantization_version": gguf.GGML_QUANT_VERSION} | words
    work.notes += mapping.notes
    if lost := [name for name, reason in mapping.dropped.items() if reason not in (IDLE, STALE, TIED)]:
        kinds = wording.kinds(lost, 3)
        work.warnings.append(f"The GGUF holds only the language model. Left out: {kinds}.")
    return GgufExport(checkpoint, mapping.routes, mapping.dropped, fields, mapping.tables, stops)


def _modelfile(checkpoint: Checkpoint, stop_tokens: list[str]) -> bytes:
    """Ollama takes the chat template from the GGUF itself."""
    generation = checkpoint.json(sidefiles.GENERATION_CONFIG)
    lines = [f"FROM ./{MODEL_FILE}"]
    # A Modelfile has no escapes, so a token that could end its line or its quotes stays in the GGUF alone.
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens if token.isprintable() and '"' not in token]
    for key, parameter in _SAMPLING.items() if generation.get("do_sample") else ():
        if type(generation.get(key)) in (int, float):
            lines.append(f"PARAMETER {parameter} {generation[key]}")
    return "".join(f"{line}\n" for line in lines).encode()
