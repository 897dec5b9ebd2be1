"""Where the models' side files disagree. The output can have only one model's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from regraft import wording
from regraft.checkpoint import decision, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import affects_outputs, changed_fields
from regraft.checkpoint.settings import is_opaque, read_settings, setting_files
from regraft.checkpoint.special_tokens import added_tokens, eos_token
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, parse_json
from regraft.formats.receipt import RECEIPT
from regraft.merging.recipes.problems import RecipeProblems
from regraft.workspace import Workspace

# What a decision model's weights were trained for. Across other layouts or actions, an average means nothing.
_OF_THE_WEIGHTS: Json = {"option_layout": "sequential", "act_costs": {}, "max_len": 512, "head_max_len": 192}
_BY_LAYER = re.compile(r"layer|depth|block")
_SIZE_OR_SCALE = re.compile(r"eps|size|scale")
_LENGTH = "model_max_length"

_Change = tuple[str, object, object]


def compare_configs(
    work: Workspace, lead: Checkpoint, others: Mapping[str, Checkpoint], problems: RecipeProblems, *, sliced: bool
) -> None:
    for name, model in others.items():
        changes = [change for change in _config_changes(work, lead, model) if not (sliced and _is_by_layer(change[0]))]
        for what, fields in (("configs", changes), ("settings", list(_setting_changes(lead, model)))):
            if fields:
                shown = wording.listing(
                    (f"{field} ({ours!s:.60} and {theirs!s:.60})" for field, ours, theirs in fields), 6
                )
                problems.warn(
                    f"The {what} of {lead.label} and {name} disagree on {shown}. The output has the first of each."
                )
        for field, default in _OF_THE_WEIGHTS.items():
            ours, theirs = (checkpoint.json(decision.CONFIG).get(field, default) for checkpoint in (lead, model))
            if isinstance(ours, dict) and isinstance(theirs, dict):
                ours, theirs = list(ours), list(theirs)
            if ours != theirs:
                report = problems.warn if type(default) is int else problems.refuse
                report(f"{lead.label} was trained with the {field} {ours}, and {name} with {theirs}.")


def compare_prompting(giver: Checkpoint, others: Mapping[str, Checkpoint], *, template: bool) -> Iterator[str]:
    """`giver` is the model whose tokenizer the output has. `template` says whether its chat template goes with it."""
    disagreeing = defaultdict(list)
    for name, model in others.items():
        topics = []
        if (theirs := _stop_tokens(model, giver)) and theirs != (ours := _stop_tokens(giver, model)):
            topics.append(f"the end-of-text token ({', '.join(ours) or 'none'} and {', '.join(theirs)})")
        if template and model.chat_templates and model.chat_templates != giver.chat_templates:
            topics.append("the chat template" if giver.chat_templates else "the chat template (it has none)")
        if topics:
            disagreeing[" and on ".join(topics)].append(name)
    for what, names in disagreeing.items():
        yield (
            f"{giver.label} disagrees with {wording.listing(names)} on {what}. The output follows {giver.label}; "
            "--files-from picks another model."
        )


def with_component_files(output: Checkpoint, component: str, owner: Checkpoint) -> Checkpoint:
    """Add the side files that a component needs, from the model that has it, unless the output has its own."""
    folder = component.rpartition("/")[0]
    if not folder:
        return output
    files = {name: content for name, content in owner.files.items() if name.startswith(f"{folder}/")}
    if sidefiles.MODULES in owner.files and sidefiles.MODULES not in output.files:
        files |= setting_files(owner.files)  # Without its list of modules, nothing would load the component.
    return replace(output, files={**files, **output.files})


def left_out_folders(model: Checkpoint) -> list[str]:
    files = (entry.tensor for entry in model.sources[0].left_out)
    kept = {name.partition("/")[0] for name in model.files}
    return sorted({file.partition("/")[0] for file in files if "/" in file} - kept)


def carries_temperatures(model: Checkpoint) -> bool:
    settings = model.json(decision.CONFIG)
    by_type = settings.get("temperature")
    if settings.get("temperature_by_options") or (isinstance(by_type, list) and any(value != 1 for value in by_type)):
        return True
    with suppress(OSError, RegraftError):  # A classifier's temperature is in its head, and only its receipt tells.
        receipt = parse_json(model.sources[0].location.folder / RECEIPT, model.label)
        if receipt.get("command") in ("calibrate", "soup"):
            return True
    return sidefiles.CALIBRATION in model.files


def _config_changes(work: Workspace, lead: Checkpoint, model: Checkpoint) -> Iterator[_Change]:
    for file in lead.files:
        if PurePosixPath(file).name != sidefiles.CONFIG or file not in model.files:
            continue
        changes = _that_matter(lead.json(file), model.json(file))
        if any(ours is None or theirs is None for _, ours, theirs in changes):  # That may be the default, left unsaid.
            full = [work.classes.normalised(side.with_config(side.json(file))) for side in (lead, model)]
            changes = _that_matter(*full)
        yield from ((file.removesuffix(sidefiles.CONFIG) + field, ours, theirs) for field, ours, theirs in changes)


def _setting_changes(lead: Checkpoint, model: Checkpoint) -> Iterator[_Change]:
    """Compare the modules, prompts and lengths of embedding models, and the settings of processors."""
    ours, theirs = (_settings_of(side) for side in (lead, model))
    # A component that the lead lacks brings its files, and `_config_changes` has those that both call config.json.
    components = {file.rpartition("/")[0] for source in model.sources for file in source.components}
    is_brought = sidefiles.MODULES not in lead.files and sidefiles.MODULES in model.files and any(components)
    for file, fields in theirs.items():
        path = PurePosixPath(file)
        if file in ours and path.name != sidefiles.CONFIG:
            yield from changed_fields(ours[file], fields, f"{file}:")
        elif is_opaque(file) or (file == sidefiles.MODULES and not is_brought):
            yield from changed_fields({}, fields, f"{file}:")


def _settings_of(model: Checkpoint) -> dict[str, Json]:
    """Temperatures and a decision model's config have their own messages, and tokens are aligned."""
    files = {
        name: content
        for name, content in model.files.items()
        if name not in (decision.CONFIG, sidefiles.CALIBRATION) and not name.startswith("tokenizer/")
    }
    settings = read_settings(files, model.label)
    for name in sidefiles.select(files, sidefiles.PROCESSOR):
        settings[name] = {
            key: value for key, value in model.json(name).items() if not key.endswith(("_type", "_class"))
        }
    if sidefiles.MODULES in files:  # sentence-transformers cuts its input at this length.
        settings[sidefiles.TOKENIZER_CONFIG] = {_LENGTH: model.json(sidefiles.TOKENIZER_CONFIG).get(_LENGTH)}
    return settings


def _that_matter(ours: Json, theirs: Json) -> list[_Change]:
    return [change for change in changed_fields(ours, theirs) if affects_outputs(*change)]


def _is_by_layer(field: str) -> bool:
    return bool(_BY_LAYER.search(field)) and not _SIZE_OR_SCALE.search(field)


def _stop_tokens(model: Checkpoint, other: Checkpoint) -> list[str]:
    """Name them where they are added tokens, since ids differ. A model without a tokenizer has the other's."""
    owner = model if sidefiles.select(model.files, sidefiles.VOCABULARY) else other
    ids = model.json(sidefiles.GENERATION_CONFIG).get("eos_token_id", model.config.get("eos_token_id"))
    ids = ids if isinstance(ids, list) else [] if ids is None else [ids]
    known = {str(number): token for token, number in added_tokens(owner.files, owner.label).items()} if ids else {}
    names = {eos_token(owner.files, owner.label), *(known.get(str(number), f"id {number}") for number in ids)}
    return sorted(filter(None, names))
