"""A GGUF file as an ordinary checkpoint: transformers' names and layouts, a config and a tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import DamagedFileError, RegraftError, refuse_if
from regraft.formats.gguf import families, vocabulary
from regraft.formats.gguf.file import ARCHITECTURE, FLOAT_TYPES, GgufFile, Metadata, TensorType, decoded
from regraft.formats.gguf.routes import restore
from regraft.formats.jsonfiles import Json, dump_json
from regraft.formats.receipt import Entry
from regraft.tensors.arrays import Singles, read_singles
from regraft.tensors.reader import Reader
from regraft.tensors.spec import main_dtype
from regraft.tensors.value import Value

_LONGEST_ROPE_TABLE = 4096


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


def as_model(checkpoint: Checkpoint) -> Checkpoint:
    """Codes decode to fp32, which holds them exactly."""
    model, label = GgufModel.of(checkpoint), checkpoint.label
    if str(model.fields.get("general.type")) == "adapter":
        raise RegraftError(f"{label} is an adapter for llama.cpp, not a model. Use the PEFT adapter that it came from.")
    if (model_type := families.model_type_of(model.fields)) is None:
        known = ", ".join(dict.fromkeys(family.architecture for family in families.FAMILIES.values()))
        raise RegraftError(
            f"{label} is a GGUF of the architecture {model.architecture}, and regraft reads {known}. "
            "Use the model's safetensors release."
        )
    family, tensors = families.FAMILIES[model_type], model.tensors
    tables = {name: _rope_table(tensors.pop(name), name, label) for name in families.ROPE_TABLES if name in tensors}
    shapes = {name: value.spec.shape for name, value in tensors.items()}
    config = families.config_of(model_type, model.fields, shapes, tables, label)
    routes = families.routes_of(
        family, families.plausible_sizes(family, config, shapes, label), family.prefix, "lm_head"
    )
    problems = [
        f"{name} is missing." for name in routes if name not in shapes and not families.is_optional(family, name)
    ]
    for name, shape in shapes.items():
        if name not in routes:
            problems.append(f"{name} has no place in {family.class_name}.")
        elif shape != routes[name].shape:
            problems.append(f"{name} has the shape {list(shape)}, and its header implies {list(routes[name].shape)}.")
    if unread := families.unread_keys(family, model.fields):
        problems.append(f"It sets {wording.listing(unread)}, which regraft cannot follow. Use its safetensors release.")
    refuse_if(problems, f"{label} cannot be read as a {family.class_name}")

    if fault := vocabulary.fault_in(model.fields, config["vocab_size"]):
        raise DamagedFileError(f"{label} has a damaged tokenizer: {fault}.")

    restored = restore({name: routes[name] for name in tensors}, tensors)
    config["dtype"] = main_dtype(value.spec for value in restored.values())
    files = _side_files(model, config)
    warnings = list(checkpoint.warnings)
    if sidefiles.TOKENIZER_CONFIG not in files:
        warnings.append(
            f"regraft cannot rebuild the tokenizer of {label} for transformers, so only a GGUF can have it."
        )
    (source,) = checkpoint.sources
    in_config = [
        Entry(tensor=name, action="decoded", reason="It became the config's RoPE settings.") for name in tables
    ]
    note = f"Read {label} ({model.scheme}) as a {family.class_name}."
    return Checkpoint(
        label,
        wording.in_natural_order(restored),
        files,
        (replace(source, decoded=frozenset(model.coded), left_out=(*source.left_out, *in_config)),),
        (*checkpoint.notes, note),
        tuple(warnings),
    )


def _rope_table(value: Value, name: str, label: str) -> Singles:
    if len(value.spec.shape) > 1 or value.spec.numel > _LONGEST_ROPE_TABLE:
        raise DamagedFileError(f"{name} in {label} has the shape {list(value.spec.shape)}, so it is no RoPE table.")
    return read_singles(Reader(), value)


def _side_files(model: GgufModel, config: Json) -> dict[str, bytes]:
    def ids(*roles: str) -> list[int]:
        stated = (model.fields.get(f"{vocabulary.PREFIX}{role}_token_id") for role in roles)
        return list(dict.fromkeys(index for index in stated if type(index) is int and index < config["vocab_size"]))

    special = {f"{role}_token_id": next(iter(ids(vocabulary.ROLES[role])), None) for role in ("bos", "eos", "pad")}
    stops = ids(*vocabulary.STOPS)
    generation = special | {"eos_token_id": stops} if len(stops) > 1 else special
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
