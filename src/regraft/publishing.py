"""What leaves with an output: the model, its licences and its lineage, and nothing else of the user's."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from regraft import wording
from regraft.adapters.peft import BASE_NAME
from regraft.checkpoint import allowlist, cards, components, sidefiles
from regraft.checkpoint.checkpoint import Source
from regraft.checkpoint.folders import ADAPTER_CONFIG, GGUF_SUFFIX
from regraft.checkpoint.lineage import for_adapter, lineage_of, name_of, names_of
from regraft.checkpoint.sidefiles import SideFiles
from regraft.checkpoint.staging import Target
from regraft.engine.writer import Plan
from regraft.formats.container import Container
from regraft.formats.jsonfiles import dump_json, parse_any_json
from regraft.formats.local_paths import PublicNames, public_config
from regraft.formats.receipt import RECEIPT
from regraft.formats.safetensors import Safetensors

_CONFIGS = ("*config*.json", "cfg.json", "model_index.json", "params.json", "regraft_*.json")
_RECIPES = ("*.yml", "*.yaml")
_SAYS_WHERE_IT_WAS = re.compile(r"(^|\.)_|name_or_path$|_dir$|_file$|auto_map")
# Trainers and ComfyUI keep captions, prompts and the names of image folders in a header.
_USERS_TEXT = re.compile(r"ss_(tag_frequency|datasets|(reg_)?dataset_dirs|sample_prompts)|prompt|workflow")
_ROUTINE = (sidefiles.CARD, sidefiles.REPORT, RECEIPT, ".git*", ".cache", ".DS_Store", "__pycache__")
_MOST_NAMED = 20
_KEEP_THE_MODEL = ("apply", "calibrate", "soup", "transplant")


def public_plan(plan: Plan, sources: Sequence[Source], names: PublicNames, warnings: list[str]) -> Plan:
    """The plan with its inputs' licences, and without local paths or the user's text in its files and headers."""
    files = {name: _public_file(name, content, names, warnings) for name, content in plan.files.items()}
    containers = {file: _public_header(file, container, names) for file, container in plan.containers.items()}
    return replace(plan, files=_with_licences(files, sources), containers=containers)


def with_card(plan: Plan, command: str, sources: Sequence[Source]) -> Plan:
    """An adapter gets a card. So does a model whose command wrote none, if its inputs have a lineage to pass on."""
    is_adapter = command == "extract" or command.startswith("adapter ")
    if is_adapter and (own := plan.files.get(sidefiles.CARD)):
        card = cards.with_licences(sidefiles.read_bytes(own), lineage_of(sources, "adapter").licences)
    elif is_adapter:
        card = _adapter_card(plan, command, sources)
    elif command in _KEEP_THE_MODEL and plan.weights and sidefiles.CARD not in plan.files:
        lineage, names = lineage_of(sources, "finetune"), names_of(sources)
        if not (lineage.licences or lineage.base_models):
            return plan
        library = "transformers" if sidefiles.CONFIG in plan.files else None
        card = cards.card(" + ".join(names) or "A model", lineage, [], library, [_made_by(command)])
    else:
        return plan
    return replace(plan, files={**plan.files, sidefiles.CARD: card})


def left_behind(sources: Iterable[Source]) -> Iterator[str]:
    """A note for each input whose folder holds more than the model."""
    for source in sources:
        folder, label = source.location.folder, source.location.label
        is_folder = source.weights and (source.location.path.is_dir() or source.files)
        if is_folder and (others := list(_others(folder, "", {*source.files, *source.weights}))):
            yield f"No loader reads these in {label}, so they are left out: {wording.listing(others, _MOST_NAMED)}."


def kept_in(target: Target) -> Iterator[str]:
    """Notes on the user's files in the output that is being replaced."""
    if kept := target.unlisted():
        yield f"Kept in {target.label}, since regraft did not write them: {wording.listing(kept, _MOST_NAMED)}."
    if read := [name for name in kept if allowlist.is_loaded(name) or components.is_weights(name)]:
        yield f"A loader may take {wording.listing(read)} for a part of the new model. Remove what is out of date."


def _adapter_card(plan: Plan, command: str, sources: Sequence[Source]) -> bytes:
    stated = sidefiles.read_json(plan.files, ADAPTER_CONFIG, "the output").get(BASE_NAME)
    has_base = command in ("extract", "adapter bind", "adapter convert")  # It is their first input.
    lineage = for_adapter(sources, stated or (has_base and sources[0].location.hub_id))
    base = next((hub_id.rpartition("/")[2] for hub_id in lineage.base_models), has_base and name_of(sources[0]))
    kind = f"adapter for {base}" if base else "adapter"
    names = " + ".join(name for name in names_of(sources[has_base:]) if name != base)
    library = "peft" if ADAPTER_CONFIG in plan.files else None
    fits = [f"It goes on {cards.hub_link(hub_id)}." for hub_id in lineage.base_models]
    title = f"{names}: an {kind}" if names else f"An {kind}"
    return cards.card(title, lineage, ["lora"], library, [*fits, _made_by(command)])


def _made_by(command: str) -> str:
    return f"It was made by `regraft {command}`. {cards.RECEIPT_LINE}."


def _others(folder: Path, inside: str, taken: set[str]) -> Iterator[str]:
    for path in sorted((folder / inside).iterdir()):
        name = inside + path.name
        if any(file.startswith(f"{name}/") for file in taken):
            yield from _others(folder, f"{name}/", taken)
        elif not (name in taken or components.is_weights(name) or sidefiles.matches(path.name, _ROUTINE)):
            yield f"{name}/" if path.is_dir() else name


def _public_file(name: str, content: Path | bytes, names: PublicNames, warnings: list[str]) -> Path | bytes:
    file = PurePosixPath(name).name
    if sidefiles.matches(file, _CONFIGS):
        config = parse_any_json(content, name)
        if not isinstance(config, dict):
            return content
        public = public_config(config)
        if file == ADAPTER_CONFIG and BASE_NAME in config:  # PEFT loads the base by it.
            public[BASE_NAME] = config[BASE_NAME]
        if not (changed := list(_changed(config, public))):
            return content
        if not file.startswith("regraft_") and (read := [key for key in changed if not _SAYS_WHERE_IT_WAS.search(key)]):
            warnings.append(
                f"{name} held a local path or an access token in {wording.listing(read)}, which an output may not. "
                "If the model loads a part from there, set the field to that part's Hub id."
            )
        return dump_json(public)
    if file == sidefiles.CARD or sidefiles.matches(file, _RECIPES):
        text = sidefiles.read_bytes(content).decode(errors="surrogateescape")
        return (names.in_prose if file == sidefiles.CARD else names.in_text)(text).encode(errors="surrogateescape")
    return content


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key, value in old.items():
        if isinstance(value, dict) and key in new:
            yield from (f"{key}.{inside}" for inside in _changed(value, new[key]))
        elif value is not new.get(key) and value != new.get(key):
            yield key


def _public_header(file: str, container: Container, names: PublicNames) -> Container:
    if isinstance(container, Safetensors) and container.metadata:
        kept = {key: text for key, text in container.metadata.items() if not _USERS_TEXT.fullmatch(key)}
        return replace(container, metadata={key: names.in_prose(text) for key, text in public_config(kept).items()})
    if file.endswith(GGUF_SUFFIX):
        from regraft.formats.gguf.file import Gguf

        assert isinstance(container, Gguf)
        about = {key: text for key, text in container.fields.items() if isinstance(text, str) and "token" not in key}
        public = {key: names.in_prose(public_config(text)) for key, text in about.items()}
        return container if public == about else replace(container, fields={**container.fields, **public})
    return container


def _with_licences(files: SideFiles, sources: Iterable[Source]) -> SideFiles:
    """Each different text once. Where two have one name, the later gets a number."""
    files = dict(files)
    texts = {sidefiles.read_bytes(content) for name, content in files.items() if allowlist.is_licence(name)}
    for name, path in ((name, path) for source in sources for name, path in source.files.items()):
        if allowlist.is_licence(name) and (text := path.read_bytes()) not in texts:
            texts.add(text)
            own = PurePosixPath(name)
            numbered = (str(own.with_stem(f"{own.stem}-{number}")) for number in itertools.count(2))
            files[next(free for free in itertools.chain([name], numbered) if free not in files)] = path
    return files
