"""The settings beside the config and the tokenizer, such as pooling and prompts. The output has one model's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from regraft import wording
from regraft.checkpoint import decision, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import changed_fields
from regraft.checkpoint.settings import is_opaque, read_settings, setting_files
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, parse_json
from regraft.formats.receipt import RECEIPT
from regraft.merging.alignment.lineage import Lineage
from regraft.merging.recipes.problems import RecipeProblems
from regraft.models.config_changes import affects_inference
from regraft.workspace import Workspace

# What a decision model's weights were trained for. Across other layouts or actions, an average means nothing.
_OF_THE_WEIGHTS: Json = {"option_layout": "sequential", "act_costs": {}, "max_len": 512, "head_max_len": 192}
# An average of weights that were trained under other values of these means nothing.
_MATHS = re.compile(r"pooling_mode|activation_function|prediction_type")
_LENGTH = "model_max_length"

_Change = tuple[str, object, object]


def inherit_settings(work: Workspace, output: Checkpoint, lineage: Lineage) -> Checkpoint:
    """Take each file of settings that the tuned models changed, if they agree on it."""
    if lineage.ancestor is None:
        return output
    inherited, changed = _settings_of(lineage.ancestor), defaultdict(list)
    for model in lineage.tuned.values():
        for file, fields in _settings_of(model).items():
            is_own = file != sidefiles.TOKENIZER_CONFIG and not is_opaque(file)
            if is_own and any(affects_inference(*change) for change in changed_fields(inherited.get(file, {}), fields)):
                changed[file].append((fields, model.files[file]))
    taken = {
        file: content
        for file, ((fields, content), *others) in changed.items()
        if not any(affects_inference(*change) for other, _ in others for change in changed_fields(fields, other))
    }
    if taken:
        work.notes.append(f"Took {wording.listing(taken)} from the fine-tunes, which changed them.")
    return replace(output, files={**output.files, **taken})


def compare_settings(
    lead: Checkpoint, others: Mapping[str, Checkpoint], problems: RecipeProblems, *, is_chosen: bool
) -> None:
    """`lead` has the output's files. `is_chosen` says that the user named it, so that nothing is left to ask."""
    for name, model in others.items():
        if changes := list(_setting_changes(lead, model)):
            disagreement = f"The settings of {lead.label} and {name} disagree on {shown_changes(changes)}."
            if is_chosen or not any(_MATHS.search(field) for field, *_ in changes):
                problems.warn(f"{disagreement} The output has the first of each.")
            else:
                problems.refuse(
                    f"{disagreement} Name the model whose settings the output is to have with --files-from."
                )
        for field, default in _OF_THE_WEIGHTS.items():
            ours, theirs = (checkpoint.json(decision.CONFIG).get(field, default) for checkpoint in (lead, model))
            if isinstance(ours, dict) and isinstance(theirs, dict):
                ours, theirs = list(ours), list(theirs)
            if ours != theirs:
                report = problems.warn if type(default) is int else problems.refuse
                report(f"{lead.label} was trained with the {field} {ours}, and {name} with {theirs}.")


def shown_changes(changes: Iterable[_Change]) -> str:
    return wording.listing((f"{field} ({ours!s:.60} and {theirs!s:.60})" for field, ours, theirs in changes), 6)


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


def _setting_changes(lead: Checkpoint, model: Checkpoint) -> Iterator[_Change]:
    """Compare the modules, prompts and lengths of embedding models, and the settings of processors."""
    ours, theirs = (_settings_of(side) for side in (lead, model))
    # A component that the lead lacks brings its files.
    components = {file.rpartition("/")[0] for source in model.sources for file in source.components}
    is_brought = sidefiles.MODULES not in lead.files and sidefiles.MODULES in model.files and any(components)
    for file, fields in theirs.items():
        if file in ours:
            for field, before, after in changed_fields(ours[file], fields):
                # In a component's config, a field that only one states is a newer library's default.
                is_unsaid = PurePosixPath(file).name == sidefiles.CONFIG and None in (before, after)
                if affects_inference(field, before, after) and not is_unsaid:
                    yield f"{file}:{field}", before, after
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
