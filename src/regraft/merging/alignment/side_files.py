"""Where the models' side files disagree. The output can have only one model's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath

from regraft import wording
from regraft.checkpoint import decision, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import affects_outputs, changed_fields
from regraft.checkpoint.special_tokens import added_tokens, eos_token
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, parse_json
from regraft.formats.receipt import RECEIPT
from regraft.merging.workbench import Workbench

# What a decision model's weights were trained for. Across other layouts or actions, an average means nothing.
_OF_THE_WEIGHTS: Json = {"option_layout": "sequential", "act_costs": {}, "max_len": 512, "head_max_len": 192}
_BY_LAYER = re.compile(r"layer|depth|block")
_SIZE_OR_SCALE = re.compile(r"eps|size|scale")


def compare_configs(bench: Workbench, lead: Checkpoint, others: Mapping[str, Checkpoint], *, sliced: bool) -> None:
    for name, model in others.items():
        if found := [own for own in _disagreements(bench, lead, model) if not (sliced and _is_by_layer(own[0]))]:
            fields = wording.listing((f"{field} ({ours!s:.60} and {theirs!s:.60})" for field, ours, theirs in found), 6)
            bench.findings.warn(
                f"The configs of {lead.label} and {name} disagree on {fields}. The output has the first of each."
            )
        for field, default in _OF_THE_WEIGHTS.items():
            ours, theirs = (own.json(decision.CONFIG).get(field, default) for own in (lead, model))
            if isinstance(ours, dict) and isinstance(theirs, dict):
                ours, theirs = list(ours), list(theirs)
            if ours != theirs:
                report = bench.findings.warn if type(default) is int else bench.findings.refuse
                report(f"{lead.label} was trained with the {field} {ours}, and {name} with {theirs}.")


def compare_prompting(bench: Workbench, giver: Checkpoint, others: Mapping[str, Checkpoint], *, template: bool) -> None:
    """`giver` is the model whose tokenizer the output has. `template` says whether its chat template goes with it."""
    disagreeing = defaultdict(list)
    for name, model in others.items():
        found = []
        if (theirs := _stop_tokens(model, giver)) and theirs != (ours := _stop_tokens(giver, model)):
            found.append(f"the end-of-text token ({', '.join(ours) or 'none'} and {', '.join(theirs)})")
        if template and model.chat_templates and model.chat_templates != giver.chat_templates:
            found.append("the chat template" + " (it has none)" * (not giver.chat_templates))
        if found:
            disagreeing[" and on ".join(found)].append(name)
    for what, names in disagreeing.items():
        bench.findings.warn(
            f"{giver.label} disagrees with {wording.listing(names)} on {what}. The output follows {giver.label}; "
            "--files-from picks another model."
        )


def left_out_folders(model: Checkpoint) -> list[str]:
    location = model.sources[0].location
    names = sidefiles.list_folder(location.path) if location.path.is_dir() else []
    weights = {name for source in model.sources for name in source.weights}
    return sorted({name.partition("/")[0] for name in names if "/" in name and name not in {*model.files, *weights}})


def carries_temperatures(model: Checkpoint) -> bool:
    settings = model.json(decision.CONFIG)
    by_type = settings.get("temperature")
    if settings.get("temperature_by_options") or (isinstance(by_type, list) and any(own != 1 for own in by_type)):
        return True
    with suppress(OSError, RegraftError):  # A classifier's temperature is in its head, and only its receipt tells.
        receipt = parse_json(model.sources[0].location.folder / RECEIPT, model.label)
        if receipt.get("command") in ("calibrate", "soup"):
            return True
    return sidefiles.CALIBRATION in model.files


def _disagreements(bench: Workbench, lead: Checkpoint, model: Checkpoint) -> Iterator[tuple[str, object, object]]:
    for file in lead.files:
        if PurePosixPath(file).name != sidefiles.CONFIG or file not in model.files:
            continue
        found = _that_matter(lead.json(file), model.json(file))
        if any(ours is None or theirs is None for _, ours, theirs in found):  # That may be the default, left unsaid.
            full = [bench.classes.normalised(own.with_config(own.json(file))) for own in (lead, model)]
            found = _that_matter(*full)
        yield from ((file.removesuffix(sidefiles.CONFIG) + field, *values) for field, *values in found)  # type: ignore[misc]


def _that_matter(ours: Json, theirs: Json) -> list[tuple[str, object, object]]:
    return [own for own in changed_fields(ours, theirs) if affects_outputs(*own)]


def _is_by_layer(field: str) -> bool:
    return bool(_BY_LAYER.search(field)) and not _SIZE_OR_SCALE.search(field)


def _stop_tokens(model: Checkpoint, other: Checkpoint) -> list[str]:
    """By name where they are added tokens, since ids differ. A model without a tokenizer has the other's."""
    owner = model if sidefiles.select(model.files, sidefiles.VOCABULARY) else other
    ids = model.json(sidefiles.GENERATION_CONFIG).get("eos_token_id", model.config.get("eos_token_id"))
    ids = ids if isinstance(ids, list) else [ids] * (ids is not None)
    known = {str(number): token for token, number in added_tokens(owner.files, owner.label).items()} if ids else {}
    names = {eos_token(owner.files, owner.label), *(known.get(str(own), f"id {own}") for own in ids)}
    return sorted(filter(None, names))
