"""A model as a GGUF file and a Modelfile."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import gguf
import numpy as np

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG, text_section
from regraft.checkpoint.token_ids import stored_ids
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.engine.writer import Plan
from regraft.errors import DamagedFileError, RegraftError, refuse_if
from regraft.formats.gguf import families, vocabulary
from regraft.formats.gguf.families import EMBEDDING, HEAD, Family
from regraft.formats.gguf.file import ARCHITECTURE, Gguf, Metadata, TensorType, decoded
from regraft.formats.gguf.routes import Route
from regraft.formats.gguf.vocabulary import PREFIX
from regraft.formats.jsonfiles import Json
from regraft.models import roles
from regraft.quantizing import mixes
from regraft.quantizing.encoders import ENCODERS, Encoder, as_ggml_type
from regraft.quantizing.export import TIED, Export, Types
from regraft.tensors.arrays import Constant
from regraft.tensors.names import is_in_component, layer_of, owner_of
from regraft.tensors.value import Value
from regraft.workspace import Workspace

MODEL_FILE = "model.gguf"
_RECOMPUTED = re.compile(r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.masked_bias$|\.(attn|attention)\.bias$")
_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "repeat_penalty"}
STALE = "It is a buffer that loading recomputes."


@dataclass(frozen=True)
class Conversion:
    """A model's weights and settings in GGUF's terms."""

    fields: Metadata
    routes: dict[str, Route]
    tables: dict[str, Value]
    """The tensors that come from the config."""
    dropped: dict[str, str]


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
    work: Workspace, checkpoint: Checkpoint, conversion: Conversion, file_type: int, like: Metadata
) -> GgufExport:
    """`like` has the fields of a GGUF whose tokenizer will do, if the model has the same tokens."""
    words, stops = _tokenizer_fields(work, checkpoint, conversion.routes[EMBEDDING].shape[0], like)
    name = PurePath(checkpoint.sources[0].location.hub_id or checkpoint.sources[0].location.path).name
    general = {"general.type": "model", "general.name": name.removesuffix(".gguf"), "general.file_type": file_type}
    fields = conversion.fields | general | {"general.quantization_version": gguf.GGML_QUANT_VERSION} | words
    if lost := [name for name, reason in conversion.dropped.items() if reason not in (STALE, TIED)]:
        kinds = wording.listing(dict.fromkeys(map(wording.without_indexes, lost)), 3)
        work.warnings.append(f"The GGUF holds only the language model. Left out: {kinds}.")
    return GgufExport(checkpoint, conversion.routes, conversion.dropped, fields, conversion.tables, stops)


def family_of(checkpoint: Checkpoint) -> Family | None:
    return families.FAMILIES.get(str(text_config(checkpoint).get("model_type")))


def text_config(checkpoint: Checkpoint) -> Json:
    """The text model's settings, with the tying that a composite config states at its top."""
    config = checkpoint.config
    section = text_section(config)
    if config.get("model_type") == "gemma3":
        section = {"model_type": "gemma3_text"} | section
    return {key: config[key] for key in (TIE_FLAG,) if key in config} | section


def declared_conversion(work: Workspace, checkpoint: Checkpoint) -> Conversion:
    """By the lines that `families` has for the model's type."""
    label, config, tensors = checkpoint.label, text_config(checkpoint), checkpoint.tensors
    if (family := family_of(checkpoint)) is None:
        raise RegraftError(
            f"regraft has no GGUF mapping for {label}, whose model_type is {config.get('model_type')}. It knows "
            f"{', '.join(families.FAMILIES)}. For any other, give a GGUF of the base model: --like BASE.gguf."
        )
    sizes = families.hyperparameters_of(family, config, label)
    summary = f"{label} cannot be written as GGUF"
    if (sizes.num_local_experts or 0) * sizes.num_hidden_layers > sum(
        value.spec.shape[0] for value in tensors.values() if value.spec.shape
    ):
        raise RegraftError(f"{summary}: its config states more experts than it has weights for.")
    named = {table.role: table.name for table in roles.token_tables(checkpoint)}
    prefix = named.get("embedding", family.prefix).removesuffix(f"{family.ends['token_embd']}.weight")
    head = named.get("head", f"{roles.USUAL_HEAD}.weight")
    possible = families.routes_of(family, sizes, prefix, owner_of(head), tensors)
    routes = {name: route for name, route in possible.items() if route.sources.keys() <= tensors.keys()}

    problems = list(families.inexpressible(family, config, sizes))
    required = [
        name
        for name in possible
        if not families.is_optional(family, name) or (name == HEAD and not sizes.tie_word_embeddings)
    ]
    if missing := [source for name in required for source in possible[name].sources if source not in tensors]:
        problems.append(f"It lacks {wording.listing(missing, 3)}, which a {family.class_name} has.")
    shapes = {source: shape for route in routes.values() for source, shape in route.sources.items()}
    if misshapen := [source for source, shape in shapes.items() if tensors[source].spec.shape != shape]:
        problems.append(f"Its config disagrees with the shape of {wording.listing(misshapen, 3)}.")
    known = {source for route in possible.values() for source in route.sources}
    reasons = {name: reason_to_drop(name, sizes.num_hidden_layers) for name in tensors if name not in known}
    if unplaced := [name for name, reason in reasons.items() if reason is None]:
        problems.append(f"llama.cpp's {family.architecture} has no place for {wording.listing(unplaced, 3)}.")
    refuse_if(problems, summary)

    dropped = {name: reason for name, reason in reasons.items() if reason}
    if HEAD in routes and sizes.tie_word_embeddings and is_tied_copy(work, tensors[head], tensors[named["embedding"]]):
        del routes[HEAD]
        dropped[head] = TIED
    if HEAD in routes and family.architecture == "gemma2":
        raise RegraftError(f"{summary}: its head differs from its embedding, and llama.cpp's gemma2 has only one.")
    if sizes.sliding_window and sizes.sliding_window < sizes.max_position_embeddings and not family.window_period:
        work.warnings.append(
            f"llama.cpp has no sliding window for this family, so it departs from {label} "
            f"after {sizes.sliding_window:,} tokens."
        )
    if (factor := families.query_factor(family, sizes)) != 1:
        work.notes.append(f"GGUF cannot state query_pre_attn_scalar, so the queries were multiplied by {factor:.4g}.")
    tables: dict[str, Value] = {name: Constant.of(table) for name, table in families.rope_tables(sizes).items()}
    return Conversion(families.metadata_of(family, sizes), routes, tables, dropped)


def reason_to_drop(name: str, depth: int) -> str | None:
    """Why a language model computes the same without this tensor; None if it may not."""
    if _RECOMPUTED.search(name):
        return STALE
    if is_in_component(name):
        return "GGUF has no place for a component."
    if any(pattern.search(name) for pattern in (roles.VISION, roles.AUDIO, roles.PROJECTOR)):
        return "llama.cpp keeps the towers for images and audio in a file of their own."
    if "mtp" in name.split(".") or ((place := layer_of(name)) and place.layer >= depth):
        return "It is in a draft head, beyond the model's layers."
    return None


def is_tied_copy(work: Workspace, head: Value, embedding: Value) -> bool:
    return work.runner.run("Comparing ties", [Job(same_values, (head, embedding), head.spec.nbytes)])[0]


def _tokenizer_fields(work: Workspace, checkpoint: Checkpoint, rows: int, like: Metadata) -> tuple[Metadata, list[str]]:
    """The tokenizer's keys, and the tokens at which generation stops."""
    label, tokenizer = checkpoint.label, _tokenizer_json(work, checkpoint)
    try:
        ids = {token: index for index, token in vocabulary.tokens_of(tokenizer).items() if index < rows}
        before, after = vocabulary.framing_tokens(tokenizer)
        fields = _vocabulary_fields(checkpoint, tokenizer, ids, rows, like)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFileError(f"tokenizer.json in {label} is not a whole tokenizer ({error!r}).") from None
    if beyond := [token["content"] for token in tokenizer.get("added_tokens") or () if token["id"] >= rows]:
        work.warnings.append(f"Left out {wording.listing(beyond)}: {label} has no embedding row for such a token.")
    if len(before) > 1 or len(after) > 1:
        raise RegraftError(
            f"The tokenizer of {label} adds several tokens to a text's start or end, and llama.cpp only one."
        )

    stored = [one for one in stored_ids(checkpoint) if one.id < rows]
    special = {one.role: one.id for one in reversed(stored) if one.role in vocabulary.ROLES}
    named = (
        dict(_special_tokens(checkpoint))
        | dict(zip(["bos"], before, strict=False))
        | dict(zip(["eos"], after, strict=False))
    )
    special |= {role: ids[token] for role, token in named.items() if token in ids}
    ends = [special["eos"]] if "eos" in special else []
    generation = [one.id for one in stored if one.role == "eos" and one.file == sidefiles.GENERATION_CONFIG]
    stops = list(dict.fromkeys([*ends, *(generation or [one.id for one in stored if one.role == "eos"])]))
    fields |= {f"{PREFIX}{vocabulary.ROLES[role]}_token_id": index for role, index in special.items()}
    fields |= {f"{PREFIX}{role}_token_id": index for role, index in zip(vocabulary.STOPS, stops, strict=False)}
    fields |= {f"{PREFIX}add_bos_token": bool(before), f"{PREFIX}add_eos_token": bool(after)}
    if "unk" in special and fields[f"{PREFIX}model"] == "llama" and not _lists_added(checkpoint, special["unk"]):
        fields[f"{PREFIX}token_type"][special["unk"]] = gguf.TokenType.UNKNOWN

    texts = [fields[f"{PREFIX}tokens"][index] for index in stops]
    if further := texts[len(vocabulary.STOPS) :]:
        work.warnings.append(f"A GGUF states three stop tokens, so only the Modelfile has {wording.listing(further)}.")
    if not stops:
        work.warnings.append(f"{label} names no token at which to stop, so llama.cpp will guess one.")
    templates = {re.sub(r"\W", "_", name): template for name, template in checkpoint.chat_templates.items()}
    if "default" in templates:
        fields[vocabulary.TEMPLATE] = templates.pop("default")
    if templates:
        fields |= {f"{vocabulary.TEMPLATE}.{name}": template for name, template in templates.items()}
        fields["tokenizer.chat_templates"] = list(templates)
    return fields, texts


def _vocabulary_fields(
    checkpoint: Checkpoint, tokenizer: Json, ids: Mapping[str, int], rows: int, like: Metadata
) -> Metadata:
    try:
        return vocabulary.fields_of(tokenizer, rows, _sentencepiece_scores(checkpoint), checkpoint.label)
    except RegraftError:
        tokens = like.get(f"{PREFIX}tokens", ())
        # The converter writes the spaces of an added token plainly.
        is_same = len(tokens) == rows and all(
            tokens[index] in (token, token.replace("▁", " ")) for token, index in ids.items()
        )
        if not is_same:
            raise
    return {
        key: value.copy() if isinstance(value, np.ndarray) else value
        for key, value in like.items()
        if key.startswith(PREFIX) and not key.endswith("_token_id")
    }


def _tokenizer_json(work: Workspace, checkpoint: Checkpoint) -> Json:
    if "tokenizer.json" in checkpoint.files:
        return checkpoint.json("tokenizer.json")
    has_files = sidefiles.select(checkpoint.files, sidefiles.VOCABULARY)
    backend = getattr(work.classes.tokenizer(checkpoint.files), "backend_tokenizer", None) if has_files else None
    if backend is None:
        raise RegraftError(
            f"{checkpoint.label} has no tokenizer that loads, and a GGUF needs one. Put tokenizer.json in its folder."
        )
    content: Json = json.loads(backend.to_str())
    return content


def _sentencepiece_scores(checkpoint: Checkpoint) -> dict[str, float]:
    if "tokenizer.model" not in checkpoint.files:
        return {}
    from sentencepiece import SentencePieceProcessor

    try:
        pieces = SentencePieceProcessor(model_proto=sidefiles.read_bytes(checkpoint.files["tokenizer.model"]))
    except RuntimeError:  # Llama 3 keeps a tiktoken file under this name.
        return {}
    return {pieces.id_to_piece(index): pieces.get_score(index) for index in range(len(pieces))}


def _special_tokens(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    for file in ("special_tokens_map.json", sidefiles.TOKENIZER_CONFIG):
        stated = checkpoint.json(file)
        for role in vocabulary.ROLES:
            match stated.get(f"{role}_token"):
                case str(token) | {"content": str(token)}:
                    yield role, token


def _lists_added(checkpoint: Checkpoint, index: int) -> bool:
    """The converter makes the unknown token a control token only where the tokenizer's config lists it as added."""
    listed: Collection[str] = checkpoint.json(sidefiles.TOKENIZER_CONFIG).get("added_tokens_decoder") or ()
    return str(index) in listed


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
