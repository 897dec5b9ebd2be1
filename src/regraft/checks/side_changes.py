"""How two models differ in everything but their weights. A file that the second lacks counts as unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import changed_fields, section_for
from regraft.checkpoint.settings import read_settings, setting_files
from regraft.checkpoint.sidefiles import SideFiles
from regraft.checks.results import FieldChange, SideChanges
from regraft.formats.jsonfiles import Json
from regraft.models import configs, tokenizers
from regraft.models.classes import Classes
from regraft.models.tokenizer_steps import steps_of
from regraft.models.vocabulary import BACKEND_FILE

_RULES = {"model": "model or other merges", "pre_tokenizer": "pre-tokenizer", "post_processor": "post-processor"}


@dataclass(frozen=True)
class Sides:
    changes: SideChanges
    files: dict[str, Path | bytes]
    """The second model's files that carry those changes, apart from its config."""


def compare_sides(classes: Classes, base: Checkpoint, tuned: Checkpoint, *, as_loaded: bool = False) -> Sides:
    """With `as_loaded`, a tokenizer that was only saved again is no change, so that an adapter leaves the base's."""
    files: dict[str, Path | bytes] = {}
    config, generation, tokenizer = [], [], []
    if tuned.config and tuned.config != base.config:
        old, new = classes.normalised(base), classes.normalised(tuned)
        if section := section_for(old, new.get("model_type")):
            old = old[section] | {"architectures": new.get("architectures")}
        config = list(_field_changes(old, new))

    name = sidefiles.GENERATION_CONFIG
    if _differs(base.files, tuned.files, name):
        generation = list(_field_changes(configs.generation_settings(base), configs.generation_settings(tuned)))
        files |= {name: tuned.files[name]} if generation else {}

    tokenizer_files = sidefiles.select(tuned.files, sidefiles.TOKENIZER)
    template = tuned.chat_templates not in ({}, base.chat_templates)
    if any(_differs(base.files, tuned.files, name) for name in tokenizer_files):
        laid_over = sidefiles.overlay(base.files, tokenizer_files, tuned.label)
        tokenizer = list(_tokenizer_changes(classes, base.files, laid_over, as_loaded))
    if tokenizer or template:
        # A tokenizer is loaded from one folder, so all of its files travel together, and with their template.
        files |= sidefiles.select(tuned.files, sidefiles.TOKENIZER + sidefiles.CHAT_TEMPLATE)

    processors = [
        name
        for name in sidefiles.select(tuned.files, sidefiles.PROCESSOR)
        if next(_field_changes(base.json(name), tuned.json(name)), None)
    ]
    files |= {name: tuned.files[name] for name in processors}
    settings = list(_setting_changes(base, tuned))
    # modules.json names the other files, so they all travel together.
    files |= setting_files(tuned.files) if settings else {}
    changes = SideChanges(
        config=config,
        generation_config=generation,
        tokenizer=tokenizer,
        chat_template=template,
        processors=processors,
        settings=settings,
    )
    return Sides(changes, files)


def _differs(old: SideFiles, new: SideFiles, name: str) -> bool:
    return name in new and (name not in old or sidefiles.read_bytes(old[name]) != sidefiles.read_bytes(new[name]))


def _field_changes(old: Json, new: Json) -> Iterator[FieldChange]:
    return (FieldChange(field=field, base=before, tuned=after) for field, before, after in changed_fields(old, new))


def _setting_changes(base: Checkpoint, tuned: Checkpoint) -> Iterator[FieldChange]:
    old, new = (read_settings(model.files, model.label) for model in (base, tuned))
    for file, fields in new.items():
        for field, before, after in changed_fields(old.get(file, {}), fields, f"{file}:"):
            yield FieldChange(field=field, base=before, tuned=after)


def _tokenizer_changes(classes: Classes, base: SideFiles, tuned: SideFiles, as_loaded: bool) -> Iterator[str]:
    loaded = [classes.tokenizer(files) for files in (base, tuned)]
    if any(tokenizer is None for tokenizer in loaded):
        yield "its files differ" if sidefiles.select(base, sidefiles.VOCABULARY) else "the base has none"
        return
    old, new = map(tokenizers.describe, loaded)
    old_ids, new_ids = old.pop("vocabulary"), new.pop("vocabulary")
    tokens = {
        "added": sorted(new_ids.keys() - old_ids.keys(), key=new_ids.get),
        "removed": sorted(old_ids.keys() - new_ids.keys(), key=old_ids.get),
        "with another id": sorted((t for t in new_ids if old_ids.get(t, new_ids[t]) != new_ids[t]), key=new_ids.get),
    }
    for what, which in tokens.items():
        if which:
            yield f"{wording.count(len(which), 'token')} {what} ({wording.listing(map(repr, which), 3)})"
    old_rules, new_rules = old.pop("rules"), new.pop("rules")
    if parts := [part for part in old_rules | new_rules if old_rules.get(part) != new_rules.get(part)]:
        yield f"another {wording.listing(_RULES.get(part, part) for part in parts)}"
    elif not as_loaded and all(BACKEND_FILE in files for files in (base, tuned)):
        steps = [steps_of(files, "a model") for files in (base, tuned)]
        if steps[0] != steps[1]:
            before, after = (", ".join(str(step.get("type")) for step in side) or "none" for side in steps)
            yield f"the steps in {BACKEND_FILE}, which transformers ignores and other programs read: {before} → {after}"
    for change in _field_changes(old, new):
        yield f"{change.field} {change.base!r} → {change.tuned!r}"
