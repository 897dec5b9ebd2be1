"""A model's weights and settings in GGUF's terms, by the mapping that its family declares."""

import re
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
from regraft.formats.gguf.file import Metadata
from regraft.formats.gguf.routes import Route
from regraft.formats.jsonfiles import Json
from regraft.models import roles
from regraft.tensors.arrays import Constant
from regraft.tensors.names import is_in_component, layer_of, owner_of
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_CAUSAL_MASK = re.compile(r"\.(attn|attention)\.bias$")
STALE = "It is a buffer that loading recomputes."


@dataclass(frozen=True)
class GgufMapping:
    fields: Metadata
    routes: dict[str, Route]
    tables: dict[str, Value]
    """The tensors that come from the config."""
    dropped: dict[str, str]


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
    return GgufMapping(families.metadata_of(family, sizes), routes, tables, dropped)


def reason_to_drop(name: str, depth: int) -> str | None:
    """Why a language model computes the same without this tensor; None if it may not."""
    if roles.STALE_BUFFERS.search(name) or _CAUSAL_MASK.search(name):
        return STALE
    if is_in_component(name):
        return "GGUF has no place for a component."
    if roles.is_in_tower(name):
        return "llama.cpp keeps the towers for images and audio in a file of their own."
    if "mtp" in name.split(".") or ((place := layer_of(name)) and place.layer >= depth):
        return "It is in a draft head, beyond the model's layers."
    return None


def is_tied_copy(work: Workspace, head: Value, embedding: Value) -> bool:
    return work.runner.run("Comparing ties", [Job(same_values, (head, embedding), head.spec.nbytes)])[0]
