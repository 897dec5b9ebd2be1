"""The config of a model whose layers have been restacked."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.formats.jsonfiles import Json
from regraft.merging.alignment.align import Aligned
from regraft.merging.layout.slices import Origins
from regraft.merging.workbench import Workbench
from regraft.models.roles import AUDIO, VISION
from regraft.tensors.names import depths_of

_COUNT = re.compile(r"((num|n)_((hidden|encoder|decoder)_)?(layers?|blocks)|(en|de)coder_layers|depth)")
_NOT_BY_LAYER = re.compile(r"architectures|token|mrope|_factor$|^out_|stage_names|^conv_|_sizes$|^depths$")
_INDEXES = re.compile(r"layers$|layer_(ids|indices|indexes)$|idxs?$")


def restacked(bench: Workbench, aligned: Aligned, stacks: Mapping[str, Origins], output: Checkpoint) -> Checkpoint:
    """The number of layers, and every list with an entry for each layer or with the numbers of some, follow them."""
    lead = aligned.models[aligned.lead]
    counts = depths_of(lead.tensors)
    moved = {stack: own for stack, own in stacks.items() if [at for _, at in own] != list(range(counts.get(stack, 0)))}
    if not moved or not lead.config:
        return output
    config = output.config
    for stack, origins in moved.items():
        # A list that the file leaves out is made by the layers' numbers, and these have changed.
        full = {name: bench.classes.normalised(aligned.models[name]) for name in (aligned.lead, *dict(origins))}
        key = _section_for(stack, full[aligned.lead])
        sections = {name: own.get(key, {}) if key else own for name, own in full.items()}
        depths = {name: depths_of(aligned.models[name].tensors).get(stack, 0) for name in full}
        stated = config.get(key, {}) if key else config
        changes = _following(stack, origins, sections, depths, aligned.lead, stated)
        if not any(map(_COUNT.fullmatch, changes)) and len(origins) != depths[aligned.lead]:
            bench.findings.warn(f"The config states no number of layers for {stack}*. It now has {len(origins)}.")
        config = config | ({key: stated | changes} if key else changes)
    output = output.with_config(config)
    _check_against_class(bench, lead, output)
    return output


def _section_for(stack: str, config: Json) -> str | None:
    if VISION.search(stack) or AUDIO.search(stack):
        keys = ["vision_config" if VISION.search(stack) else "audio_config"]
    else:
        keys = ["text_config", "llm_config", *(side for side in ("encoder", "decoder") if side in stack.split("."))]
    return next((key for key in keys if isinstance(config.get(key), dict)), None)


def _following(
    stack: str, origins: Origins, sections: Mapping[str, Json], depths: Mapping[str, int], lead: str, stated: Json
) -> Json:
    own, count = sections[lead], depths[lead]
    counters = [field for field, value in own.items() if _COUNT.fullmatch(field) and type(value) is int]
    side = "decoder" if "decoder" in stack.split(".") and any("decoder" in field for field in counters) else None
    # One count may default to another, so all are written out.
    changes: Json = {field: own[field] for field in counters}
    changes |= {field: len(origins) for field in counters if own[field] == count and bool(side) == ("decoder" in field)}
    for field, value in own.items():
        is_list = isinstance(value, list) or (isinstance(value, str) and "pattern" in field)
        if not is_list or not value or _NOT_BY_LAYER.search(field):
            continue
        theirs = {name: section.get(field) or value for name, section in sections.items()}
        if _INDEXES.search(field) and _are_indexes(value, count):
            changes[field] = [place for place, (name, at) in enumerate(origins) if at in theirs[name]]
        elif all(len(theirs[name]) == depths[name] for name in theirs):
            entries = [theirs[name][at] for name, at in origins]
            changes[field] = "".join(entries) if isinstance(value, str) else entries
    return {field: value for field, value in changes.items() if value != stated.get(field) or field in counters}


def _are_indexes(value: Any, count: int) -> bool:
    are_layers = all(type(own) is int and 0 <= own < count for own in value)
    return are_layers and value == sorted(set(value)) and (len(value) != count or count > 2)


def _check_against_class(bench: Workbench, lead: Checkpoint, output: Checkpoint) -> None:
    from regraft.models.configs import NoClass
    from regraft.models.view import view_of

    before = view_of(bench.runner, lead, bench.classes.own(lead))
    if before.architecture.unchecked:
        bench.findings.warn(f"transformers has no class for {lead.label}, so the new order of layers is unchecked.")
        return
    try:
        architecture = bench.classes.build(output, before.architecture.class_name)
    except NoClass as reason:
        bench.findings.refuse(f"The class does not take these layers: {reason}")
        return
    after = view_of(bench.runner, output, replace(architecture, ties={}))
    known = {wording.without_indexes(name) for name in (*before.missing, *before.misshapen)}
    faulty = [name for name in (*after.missing, *after.misshapen) if name not in architecture.ties]
    if faulty := [name for name in faulty if wording.without_indexes(name) not in known]:
        bench.findings.refuse(
            f"The layers of a {architecture.class_name} are not all alike, and in this order it would not find "
            f"{wording.listing(faulty, 3)} as it needs them. Keep such a layer in its place."
        )
