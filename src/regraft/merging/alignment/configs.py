"""The output's config: the lead's, with the changes to the maths that the fine-tunes made and agree on."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import changed_fields, section_for
from regraft.formats.jsonfiles import Json
from regraft.merging.alignment.lineage import Lineage
from regraft.merging.recipes.problems import RecipeProblems
from regraft.models.config_changes import affects_inference, inference_changes, section_like
from regraft.workspace import Workspace

_BY_LAYER = re.compile(r"layer|depth|block")
_SIZE_OR_SCALE = re.compile(r"eps|size|scale")
_LENGTH = re.compile(r"(^|\.)(max_position_embeddings|n_positions|n_ctx|max_seq_len|max_sequence_length|seq_length)$")
# These name code, say how weights start, or only give the default of a field that is compared itself.
_NO_MATHS = re.compile(
    r"(^|\.)(model_type|auto_map|tokenizer_class|max_window_layers|cache_implementation|chunk_size_feed_forward"
    r"|init_std|initializer_|summary_|router_jitter)"
)
# Versions of transformers spell these differently, so they are taken together from one model.
_ROPE = re.compile(r"rope_(theta|scaling|parameters|local_base_freq)|partial_rotary_factor|rotary_(pct|emb_base)")

_Values = dict[str, Any]
"""A field's value in each of some models."""


def inherit_config(
    work: Workspace, output: Checkpoint, lineage: Lineage, problems: RecipeProblems, *, sliced: bool
) -> Checkpoint:
    """Models that compute differently, other than by a change from their ancestor that they share, are refused."""
    if not lineage.tuned:
        return output
    first = next(iter(lineage.tuned))
    reference = lineage.ancestor or lineage.tuned[first]
    by_field: dict[str, _Values] = defaultdict(dict)
    for name, model in lineage.tuned.items():
        for field, before, after in config_changes(work, reference, model, sliced=sliced):
            by_field[field] |= {name: after} if lineage.ancestor else {first: before, name: after}

    givers, conflicts = {}, {}
    for field, values in by_field.items():
        if _LENGTH.search(field) and all(isinstance(value, int) for value in values.values()):
            givers[field] = min(values, key=values.__getitem__)  # No model is run beyond what it was trained for.
        elif len(set(map(repr, values.values()))) == 1:
            givers[field] = next(iter(values))
        else:
            conflicts[field] = values
    for field, name in givers.items():
        output = output.with_config(_with_field_of(work, output.config, lineage.tuned[name], field))
    for field, name in givers.items():  # One model's rope may have come with a field that another changed too.
        if any(field == left for left, *_ in config_changes(work, output, lineage.tuned[name], sliced=sliced)):
            conflicts[field] = {name: by_field[field][name], "another": "otherwise"}
    if conflicts:
        problems.refuse(
            f"The models do not compute alike, so no config suits them all: {_shown(conflicts)}. Leave one out, or "
            "name the model whose config the output is to have with --files-from."
        )
    elif givers:
        taken = {field: {name: by_field[field][name]} for field, name in givers.items()}
        work.notes.append(f"The models' configs differ, and the output has {_shown(taken)}.")
    return output


def config_changes(
    work: Workspace, old: Checkpoint, new: Checkpoint, *, sliced: bool
) -> Iterator[tuple[str, Any, Any]]:
    """The fields that make two models compute differently. Slices see to those that go by layer themselves."""

    def relevant(changes: Iterable[tuple[str, Any, Any]]) -> list[tuple[str, Any, Any]]:
        kept = (change for change in changes if affects_inference(*change) and not _NO_MATHS.search(change[0]))
        return [change for change in kept if not (sliced and _is_by_layer(change[0]))]

    # A field may be a default that one file leaves unsaid, or a remark. Only the class can tell, and it loads slowly.
    if not (old.config and new.config and relevant(changed_fields(old.config, new.config))):
        return
    before, after = work.classes.normalised(old), work.classes.normalised(new)
    known = work.classes.normalised(old.with_config({"model_type": section_like(before, after).get("model_type")}))
    for change in relevant(inference_changes(before, after)):
        if len(known) == 1 or change[0].partition(".")[0] in known:
            yield change


def _with_field_of(work: Workspace, config: Json, giver: Checkpoint, field: str) -> Json:
    """The config with a field as another model states it, or as its class fills it in."""

    def changed(ours: Json, stated: Json, full: Json, path: list[str]) -> Json:
        key, *rest = path
        if _ROPE.fullmatch(key):
            theirs = {name: value for name, value in stated.items() if _ROPE.fullmatch(name)}
            return {name: value for name, value in ours.items() if not _ROPE.fullmatch(name)} | theirs
        if not rest:
            return ours | {key: stated.get(key, full[key])}
        inner = stated[key] if isinstance(stated.get(key), dict) else stated
        if isinstance(ours.get(key), dict):
            return ours | {key: changed(ours[key], inner, full[key], rest)}
        return changed(ours, inner, full[key], rest)  # An older file has a section's fields at its top.

    stated, full = section_like(giver.config, config), section_like(work.classes.normalised(giver), config)
    if section := section_for(config, stated.get("model_type")):
        return config | {section: changed(config[section], stated, full, field.split("."))}
    return changed(config, stated, full, field.split("."))


def _shown(fields: Mapping[str, _Values]) -> str:
    def of_field(field: str, values: _Values) -> str:
        return f"{field} ({', '.join(f'{value!s:.60} in {name}' for name, value in values.items())})"

    return wording.listing((of_field(*pair) for pair in fields.items()), 6)


def _is_by_layer(field: str) -> bool:
    return bool(_BY_LAYER.search(field)) and not _SIZE_OR_SCALE.search(field)
