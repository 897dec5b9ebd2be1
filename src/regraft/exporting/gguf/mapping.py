"""A model's weights and settings in GGUF's terms, by the mapping that its family declares."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG, text_section
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.errors import RegraftError, refuse_if
from regraft.exporting.export import TIED
from regraft.formats.gguf import families
from regraft.formats.gguf.families import EMBEDDING, HEAD, Family
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.gguf.routes import Route, Shape
from regraft.formats.jsonfiles import Json
from regraft.models import roles
from regraft.tensors.arrays import Constant, read_singles
from regraft.tensors.names import is_in_component, is_inner, layer_of, owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_RECOMPUTED = re.compile(r"\.(attn|attention)\.bias$|rotary_emb\.(cos_cached|sin_cached|original_inv_freq)$")
_NEUTRAL = {re.compile(r"bias$"): 0.0, re.compile(r"_scale$"): 1.0}
_TIED_COMPOSITES = ("gemma3", "gemma4", "mistral3")
STALE = "It is a buffer that loading recomputes."
IDLE = "Its values change nothing."
UNUSED = "Nothing that the GGUF computes depends on it."


@dataclass(frozen=True)
class GgufMapping:
    fields: Metadata
    routes: dict[str, Route]
    tables: dict[str, Value]
    """The tensors that come from the config."""
    dropped: dict[str, str]
    notes: tuple[str, ...] = ()


def family_of(checkpoint: Checkpoint) -> type[Family] | None:
    return families.family_for(text_config(checkpoint))


def text_config(checkpoint: Checkpoint) -> Json:
    """The text model's settings, with what a composite config states of it only at its top."""
    config = checkpoint.config
    section = text_section(config)
    is_tied = config.get(TIE_FLAG, config.get("model_type") in _TIED_COMPOSITES)
    outer = {key: config[key] for key in ("model_type", "vision_config", TIE_FLAG) if key in config}
    return outer | section | ({TIE_FLAG: True} if is_tied else {})


def declared_mapping(work: Workspace, checkpoint: Checkpoint) -> GgufMapping:
    """By the class that `families` has for the model's type."""
    label, tensors = checkpoint.label, checkpoint.tensors
    family, prefix, head = _family_and_names(checkpoint)
    summary, shapes = f"{label} cannot be written as GGUF", _shapes_of(tensors)
    refuse_if(list(family.inexpressible()), summary)
    if _draft_in(family, tensors, prefix):
        family = family.with_draft()
    possible = family.routes(shapes, prefix, owner_of(head))
    routes = {name: route for name, route in possible.items() if route.sources.keys() <= tensors.keys()}

    problems = []
    required = [
        name for name in possible if not family.is_optional(name) or (name == HEAD and not family.tie_word_embeddings)
    ]
    if missing := [source for name in required for source in possible[name].sources if source not in tensors]:
        problems.append(f"It lacks {wording.listing(missing, 3)}, which a {family.class_name} has.")
    wanted = {source: shape for route in routes.values() for source, shape in route.sources.items()}
    if misshapen := [source for source, shape in wanted.items() if shapes[source] != shape]:
        problems.append(f"Its config disagrees with the shape of {wording.listing(misshapen, 3)}.")
    known = {source for route in possible.values() for source in route.sources}
    dropped = reasons_to_drop(
        work, {name: tensors[name] for name in tensors if name not in known}, family.num_hidden_layers
    )
    dropped |= {name: UNUSED for name in tensors if name not in known and family.spare and family.spare.search(name)}
    if unplaced := [name for name in tensors if name not in known and name not in dropped]:
        problems.append(f"A {family.class_name} in llama.cpp has no place for {wording.listing(unplaced, 3)}.")
    refuse_if(problems, summary)

    (embedding,) = routes[EMBEDDING].sources
    may_be_copy = HEAD in routes and (family.tie_word_embeddings or family.has_one_table) and not family.needs_head
    if may_be_copy and is_tied_copy(work, tensors[head], tensors[embedding]):
        del routes[HEAD]
        dropped[head] = TIED
    if HEAD in routes and family.has_one_table:
        raise RegraftError(
            f"{summary}: its head differs from its embedding, and llama.cpp's {family.architecture} has only one."
        )
    if family.needs_head:
        routes.setdefault(HEAD, routes[EMBEDDING])
    fields, notes = with_true_context(family.metadata(), family.stated | {"sliding_window": family.lacking_window})
    tables: dict[str, Value] = {name: Constant.of(table) for name, table in family.tables().items()}
    return GgufMapping(fields, routes, tables, dropped, (*notes, *family.notes()))


def with_draft_of(work: Workspace, checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    """transformers does not load a draft head, so a fine-tune that it saved has lost its base's."""
    if family_of(checkpoint) is None or roles.draft_tensors(checkpoint):
        return checkpoint
    family, prefix, _ = _family_and_names(checkpoint)
    if not (draft := _draft_in(family, base.tensors, prefix)):
        return checkpoint
    work.notes.append(f"{checkpoint.label} has no draft head, so the GGUF has that of {base.label}.")
    return replace(checkpoint, tensors={**checkpoint.tensors, **draft})


def _family_and_names(checkpoint: Checkpoint) -> tuple[Family, str, str]:
    """The model's settings, what precedes the names of its layers, and the name of its head."""
    label, config = checkpoint.label, text_config(checkpoint)
    if (kind := family_of(checkpoint)) is None:
        raise RegraftError(
            f"regraft has no GGUF mapping for {label}, whose model_type is {config.get('model_type')}. It knows "
            f"{', '.join(families.MODEL_TYPES)}. For any other, give a GGUF of the base model: --like BASE.gguf."
        )
    family = kind.of(config, _shapes_of(checkpoint.tensors), label)
    ending = f"{family.embedding}.weight"
    embeddings = (name for name in checkpoint.root_tensors if name.endswith(ending) and not reason_to_drop(name, 0))
    prefix = min(embeddings, key=len, default=family.prefix).removesuffix(ending)
    heads = (
        table.name for table in roles.token_tables(checkpoint) if table.role == "head" and not is_inner(table.name)
    )
    return family, prefix, next(heads, f"{roles.USUAL_HEAD}.weight")


def _draft_in(family: Family, tensors: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    """The tensors of a whole draft head that suits the model, if these have one."""
    routes = family.draft_routes(_shapes_of(tensors), prefix)
    fitting = {name: route for name, route in routes.items() if route.fits(tensors)}
    is_whole = all(name in fitting or family.is_optional(name) for name in routes)
    return {source: tensors[source] for route in fitting.values() for source in route.sources} if is_whole else {}


def _shapes_of(tensors: Mapping[str, Value]) -> dict[str, Shape]:
    return {name: value.spec.shape for name, value in tensors.items()}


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
        return "regraft writes no mmproj for this tower."
    if roles.DRAFT.search(name) or ((place := layer_of(name)) and place.layer >= depth):
        return "It is in a draft head, beyond the model's layers."
    return None


def is_tied_copy(work: Workspace, head: Value, embedding: Value) -> bool:
    return work.runner.run("Comparing ties", [Job(same_values, (head, embedding), head.spec.nbytes)])[0]


def _holds_only(reader: Reader, value: Value, number: float) -> bool:
    return all((read_singles(reader, value, block) == number).all() for block in value.spec.blocks())
