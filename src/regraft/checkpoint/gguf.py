"""A GGUF file as an ordinary checkpoint: transformers' names and layouts, a config and a tokenizer."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sentence_modules import pooling_files
from regraft.errors import DamagedFileError, RegraftError, refuse_if
from regraft.formats.gguf import families, vocabulary
from regraft.formats.gguf.families import ROPE_TABLES, Family
from regraft.formats.gguf.file import ARCHITECTURE, FLOAT_TYPES, GgufFile, Metadata, TensorType, decoded
from regraft.formats.gguf.routes import Route, Shape, order, restore
from regraft.formats.jsonfiles import Json, dump_json
from regraft.formats.receipt import Entry
from regraft.tensors.arrays import Singles, read_singles, reshaped
from regraft.tensors.names import layer_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import main_dtype
from regraft.tensors.value import Value

_LONGEST_ROPE_TABLE = 4096
_UNMAPPED_DRAFT = "It is in a draft head, beyond the model's layers."
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass(frozen=True)
class GgufModel:
    """One GGUF file, or all the parts of a split one."""

    label: str
    fields: Metadata
    types: Mapping[str, TensorType]
    stored: Mapping[str, Value]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "GgufModel":
        parts = [part for part in checkpoint.sources[0].weights.values() if isinstance(part, GgufFile)]
        types = {name: stored for part in parts for name, stored in part.types.items()}
        tensors = {name: value for part in parts for name, value in part.tensors.items()}
        if (count := str(parts[0].fields.get("split.tensors.count", len(types)))) != str(len(types)):
            raise RegraftError(
                f"{checkpoint.label} has {len(types):,} of the {count} tensors of a split GGUF. "
                "Keep all its parts in one folder, under their own names."
            )
        return cls(checkpoint.label, parts[0].fields, types, tensors)

    @property
    def architecture(self) -> str:
        return str(self.fields.get(ARCHITECTURE))

    @property
    def tensors(self) -> dict[str, Value]:
        return {
            name: decoded(self.stored[name], stored, f"{name} in {self.label}") for name, stored in self.types.items()
        }

    @property
    def coded(self) -> list[str]:
        return [name for name, stored in self.types.items() if stored.name not in FLOAT_TYPES]

    @property
    def scheme(self) -> str:
        """GGUF, and the types of its matrices."""
        names = {stored.name for stored in self.types.values() if len(stored.shape) > 1}
        return f"GGUF {', '.join(sorted(names - {'F32'} or names))}"

    def in_layout(self, routes: Mapping[str, Route]) -> "GgufModel":
        """With the tensors that these routes make, where the file fuses some of them or has other axes of size one."""
        types, stored = {}, {}
        for name, kind in self.types.items():
            parts = {} if name in routes else _parts_of(name, kind.shape, routes)
            if name in routes and _squeezed(kind.shape) == _squeezed(routes[name].shape) and kind.name in FLOAT_TYPES:
                kind = kind._replace(shape=routes[name].shape)
            for part, rows in parts.items():
                types[part] = TensorType(kind.name, routes[part].shape)
                taking = Route({name: kind.spec.shape}, types[part].spec.shape, rows=rows)
                stored[part] = taking.convert(self.stored)
            if not parts:
                types[name], stored[name] = kind, reshaped(self.stored[name], kind.spec.shape)
        return replace(self, types=types, stored=stored)


def _parts_of(name: str, shape: Shape, routes: Mapping[str, Route]) -> dict[str, bytes]:
    """The rows that each part has of a tensor in which a converter has fused them."""
    match = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.\w+)", name)
    names = [f"{match[1]}{part}{match[3]}" for part in _FUSED.get(match[2], ())] if match else []
    if not names or not routes.keys() >= set(names):
        return {}
    axis = max(len(shape) - 2, 0)
    shapes = [routes[part].shape for part in names]
    ends = np.cumsum([one[axis] for one in shapes])
    if shape != (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :]):
        return {}
    rows = np.split(np.arange(math.prod(shape[: axis + 1])).reshape(-1, ends[-1]), ends[:-1], axis=1)
    return {part: order(taken.ravel()) for part, taken in zip(names, rows, strict=True)}


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def as_model(checkpoint: Checkpoint) -> Checkpoint:
    """Codes decode to fp32, which holds them exactly."""
    model, label = GgufModel.of(checkpoint), checkpoint.label
    if str(model.fields.get("general.type")) == "adapter":
        raise RegraftError(f"{label} is an adapter for llama.cpp, not a model. Use the PEFT adapter that it came from.")
    tables = {name: _rope_table(value, name, label) for name, value in model.tensors.items() if name in ROPE_TABLES}
    family, config = _family_in(model, tables)
    routes = family.routes({})
    tensors = {name: value for name, value in model.in_layout(routes).tensors.items() if name not in tables}
    depth = family.num_hidden_layers if model.fields.get(f"{model.architecture}.nextn_predict_layers") else math.inf
    drafts = [name for name in tensors if name not in routes and (place := layer_of(name)) and place.layer >= depth]
    tensors = {name: value for name, value in tensors.items() if name not in drafts}
    refuse_if(
        list(_misfits(model, family, routes, tensors, tables)), f"{label} cannot be read as a {family.class_name}"
    )

    if fault := vocabulary.fault_in(model.fields, config["vocab_size"]):
        raise DamagedFileError(f"{label} has a damaged tokenizer: {fault}.")

    restored = restore({name: routes[name] for name in tensors}, tensors)
    config["dtype"] = main_dtype(value.spec for value in restored.values())
    files = _side_files(model, config)
    files |= pooling_files(families.header_of(model.fields).get("pooling_type"), family.hidden_size)
    warnings = list(checkpoint.warnings)
    if sidefiles.TOKENIZER_CONFIG not in files:
        warnings.append(
            f"regraft cannot rebuild the tokenizer of {label} for transformers, so only a GGUF can have it."
        )
    (source,) = checkpoint.sources
    left_out = [Entry(tensor=name, action="decoded", reason="It became the config's RoPE settings.") for name in tables]
    left_out += [Entry(tensor=name, action="dropped", reason=_UNMAPPED_DRAFT) for name in drafts]
    if drafts:
        warnings.append(f"Left out the draft head of {label}, for which regraft has no mapping in this family.")
    note = f"Read {label} ({model.scheme}) as a {family.class_name}."
    return Checkpoint(
        label,
        wording.in_natural_order(restored),
        files,
        (replace(source, decoded=frozenset(model.coded), left_out=(*source.left_out, *left_out)),),
        (*checkpoint.notes, note),
        tuple(warnings),
    )


def _family_in(model: GgufModel, tables: Mapping[str, Singles]) -> tuple[Family, Json]:
    """The model's settings, and the config with which transformers computes what llama.cpp does."""
    if (kind := families.family_in(model.fields)) is None:
        known = ", ".join(sorted({family.architecture for family in families.FAMILIES}))
        raise RegraftError(
            f"{model.label} is a GGUF of the architecture {model.architecture}, and regraft reads {known}. "
            "Use the model's safetensors release."
        )
    header, shapes = families.header_of(model.fields), {name: stored.shape for name, stored in model.types.items()}
    config = kind.config_in(header, shapes, tables, model.label)
    family = kind.of(config, shapes, model.label)
    return family.with_draft() if header.get("nextn_predict_layers") else family, config


def _misfits(
    model: GgufModel,
    family: Family,
    routes: Mapping[str, Route],
    tensors: Mapping[str, Value],
    tables: Mapping[str, Singles],
) -> Iterator[str]:
    yield from (f"{name} is missing." for name in routes if name not in tensors and not family.is_optional(name))
    for name, value in tensors.items():
        if name not in routes:
            yield f"{name} has no place in {family.class_name}."
        elif value.spec.shape != routes[name].shape:
            yield f"{name} has the shape {list(value.spec.shape)}, and its header implies {list(routes[name].shape)}."
    own = family.tables()
    for name, table in tables.items():
        if name not in own or own[name].shape != table.shape or not np.allclose(own[name], table, rtol=1e-4):
            yield f"It scales its RoPE by a table, {name}, that no config can state. Use its safetensors release."
    if unread := [f"{family.architecture}.{key}" for key in family.unfollowed(families.header_of(model.fields))]:
        yield f"It sets {wording.listing(unread)}, which regraft cannot follow. Use its safetensors release."


def _rope_table(value: Value, name: str, label: str) -> Singles:
    if len(value.spec.shape) > 1 or value.spec.numel > _LONGEST_ROPE_TABLE:
        raise DamagedFileError(f"{name} in {label} has the shape {list(value.spec.shape)}, so it is no RoPE table.")
    return read_singles(Reader(), value)


def _side_files(model: GgufModel, config: Json) -> dict[str, bytes]:
    def ids(*roles: str) -> list[int]:
        stated = (model.fields.get(f"{vocabulary.PREFIX}{role}_token_id") for role in roles)
        return list(dict.fromkeys(index for index in stated if type(index) is int and index < config["vocab_size"]))

    special = {f"{role}_token_id": next(iter(ids(vocabulary.ROLES[role])), None) for role in ("bos", "eos", "pad")}
    stops = list(dict.fromkeys([*ids(*vocabulary.STOPS), *vocabulary.stops_by_text(model.fields)]))
    generation = special | ({"eos_token_id": stops if len(stops) > 1 else stops[0]} if stops else {})
    files = {sidefiles.CONFIG: dump_json(config | special), sidefiles.GENERATION_CONFIG: dump_json(generation)}
    if tokenizer := vocabulary.tokenizer_of(model.fields):
        files["tokenizer.json"] = json.dumps(tokenizer[0]).encode()
        files[sidefiles.TOKENIZER_CONFIG] = dump_json(tokenizer[1])
    for key, template in model.fields.items():
        prefix, _, name = key.partition(f"{vocabulary.TEMPLATE}.")
        if isinstance(template, str) and (key == vocabulary.TEMPLATE or (not prefix and name.isidentifier())):
            file = f"additional_chat_templates/{name}.jinja" if name else "chat_template.jinja"
            files[file] = template.encode(errors="surrogateescape")
    return files
