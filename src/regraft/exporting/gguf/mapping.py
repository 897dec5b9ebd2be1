"""A model's weights and settings in GGUF's terms, by the mapping that its family declares."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG, text_section
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.errors import RegraftError, refuse_if
from regraft.exporting.export import TIED
from regraft.formats.gguf import families
from regraft.formats.gguf.families import HEAD, Family
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.gguf.routes import Route
from regraft.formats.jsonfiles import Json
from regraft.models import roles
from regraft.tensors.arrays import Constant, read_singles
from regraft.tensors.names import is_in_component, layer_of, owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_RECOMPUTED = re.compile(r"\.(attn|attention)\.bias$|rotary_emb\.(cos_cached|sin_cached|original_inv_freq)$")
_NEUTRAL = {re.compile(r"bias$"): 0.0, re.compile(r"_scale$"): 1.0}
STALE = "It is a buffer that loading recomputes."
IDLE = "Its values change nothing."


@dataclass(frozen=True)
class GgufMapping:
    fields: Metadata
    routes: dict[str, Route]
    tables: dict[str, Value]
    """The tensors that come from the config."""
    dropped: dict[str, str]
    notes: tuple[str, ...] = ()


def family_of(checkpoint: Checkpoint) -> Family | None:
    return families.FAMILIES.get(str(text_config(checkpoint).get("model_type")))


def text_config(checkpoint: Checkpoint) -> Json:
    """The text model's settings, with the tying that a composite config states at its top."""
    config = checkpoint.config
    section = text_section(config)
    if config.get("model_type") == "gemma3":
        section = {"model_type": "gemma3_text"} | section
    return {key: config[key] for key in (TIE_FLAG,) if key in config} | section


def declared_mapping(work: Workspace, checkpoint: Checkpoint) -> GgufMapping:
    """By the lines that `families` has for the model's type."""
    label, config, tensors = checkpoint.label, text_config(checkpoint), checkpoint.tensors
    if (family := family_of(checkpoint)) is None:
        raise RegraftError(
            f"regraft has no GGUF mapping for {label}, whose model_type is {config.get('model_type')}. It knows "
            f"{', '.join(families.FAMILIES)}. For any other, give a GGUF of the base model: --like BASE.gguf."
        )
    sizes = families.plausible_sizes(family, config, {name: value.spec.shape for name, value in tensors.items()}, label)
    summary = f"{label} cannot be written as GGUF"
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
    dropped = reasons_to_drop(
        work, {name: tensors[name] for name in tensors if name not in known}, sizes.num_hidden_layers
    )
    if unplaced := [name for name in tensors if name not in known and name not in dropped]:
        problems.append(f"A {family.class_name} in llama.cpp has no place for {wording.listing(unplaced, 3)}.")
    refuse_if(problems, summary)

    has_one_table = family.architecture == "gemma2"
    may_be_copy = HEAD in routes and (sizes.tie_word_embeddings or has_one_table)
    if may_be_copy and is_tied_copy(work, tensors[head], tensors[named["embedding"]]):
        del routes[HEAD]
        dropped[head] = TIED
    if HEAD in routes and has_one_table:
        raise RegraftError(f"{summary}: its head differs from its embedding, and llama.cpp's gemma2 has only one.")
    stated = config | {"sliding_window": None if family.window_period else sizes.sliding_window}
    fields, notes = with_true_context(families.metadata_of(family, sizes), stated)
    if (factor := families.query_factor(family, sizes)) != 1:
        notes += (f"GGUF cannot state query_pre_attn_scalar, so the queries were multiplied by {factor:.4g}.",)
    tables: dict[str, Value] = {name: Constant.of(table) for name, table in families.rope_tables(sizes).items()}
    return GgufMapping(fields, routes, tables, dropped, notes)


def with_true_context(fields: Metadata, config: Json) -> tuple[Metadata, tuple[str, ...]]:
    """A header whose context length is that up to which llama.cpp computes this model, and a note on why it ends.

    `config` has a `sliding_window` only if llama.cpp lacks that.
    """
    key, native = f"{fields[ARCHITECTURE]}.context_length", config.get("max_position_embeddings")
    length, window = native if type(native) is int else fields.get(key), families.window_of(config)
    if window and not (type(length) is int and length <= window):
        length, lacking = window, "sliding window for this family"
    elif families.rope_section(config).get("rope_type") == "dynamic" and type(length) is int:
        lacking = "dynamic RoPE"  # It begins to scale only past the native length.
    else:
        return fields, ()
    note = (
        f"The context length is {length:,} tokens: llama.cpp has no {lacking}, and would compute otherwise past that."
    )
    return fields | {key: length}, (note,)


def reasons_to_drop(work: Workspace, tensors: Mapping[str, Value], depth: int) -> dict[str, str]:
    """Those of some tensors without which a language model computes the same, each with the reason."""
    reasons = {name: reason for name in tensors if (reason := reason_to_drop(name, depth))}
    jobs = {
        name: Job(_holds_only, (value, neutral), value.spec.nbytes)
        for name, value in tensors.items()
        for pattern, neutral in _NEUTRAL.items()
        if name not in reasons and value.spec.is_float and pattern.search(name)
    }
    idle = [name for name, is_idle in work.runner.run_keyed("Checking spare tensors", jobs).items() if is_idle]
    return reasons | dict.fromkeys([*idle, *(name for name, value in tensors.items() if not value.spec.numel)], IDLE)


def reason_to_drop(name: str, depth: int) -> str | None:
    """Why a language model computes the same without this tensor; None if it may not."""
    if roles.STALE_BUFFERS.search(name) or _RECOMPUTED.search(name):
        return STALE
    if is_in_component(name) or name.startswith("v_head."):
        return "GGUF has no place for a component or a value head."
    if roles.is_in_tower(name):
        return "llama.cpp keeps the towers for images and audio in a file of their own."
    if roles.DRAFT.search(name) or ((place := layer_of(name)) and place.layer >= depth):
        return "It is in a draft head, beyond the model's layers."
    return None


def is_tied_copy(work: Workspace, head: Value, embedding: Value) -> bool:
    return work.runner.run("Comparing ties", [Job(same_values, (head, embedding), head.spec.nbytes)])[0]


def _holds_only(reader: Reader, value: Value, number: float) -> bool:
    return all((read_singles(reader, value, block) == number).all() for block in value.spec.blocks())
