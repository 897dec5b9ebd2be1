"""The output's tokenizer files.

Copying the donor's is not enough: AutoTokenizer also goes by the model's type, and many classes rebuild the rules.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.formats.jsonfiles import dump_json
from regraft.models.tokenizers import load_tokenizer, saved_files
from regraft.vocab.behaviour import Behaviour
from regraft.vocab.vocabulary import Vocabulary

_BACKEND = "tokenizer.json"
_GENERIC = "PreTrainedTokenizerFast"
_OWN_FILES = (*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE)
_POINTER = "tokenization_donor"
_POINTER_CODE = f'''"""Naming this file stops AutoTokenizer from going by the model's type. It need not be run."""

from transformers import {_GENERIC}


class DonorTokenizer({_GENERIC}):
    pass
'''


@dataclass(frozen=True, eq=False)
class StoredTokenizer:
    """A model's side files with the new tokenizer in them."""

    files: SideFiles
    behaviour: Behaviour | None
    """As a user would load it."""
    notes: list[str]
    warnings: list[str]


def with_added(base: Checkpoint, tokenizer: Any) -> Checkpoint:
    """The base's tokenizer, to which tokens have been added, as a donor without weights."""
    saved = Checkpoint(base.label, {}, saved_files(tokenizer), ())
    files = {**sidefiles.select(base.files, (*_OWN_FILES, *sidefiles.CODE, sidefiles.CONFIG)), **saved.files}
    files.pop("added_tokens.json" if "added_tokens.json" not in saved.files else "", None)
    if _BACKEND in base.files and _BACKEND in saved.files:  # Other libraries go by the rules that the class rebuilt.
        files[_BACKEND] = dump_json(base.json(_BACKEND) | {"added_tokens": saved.json(_BACKEND)["added_tokens"]})
    return replace(saved, files=files)


def dress(
    model: Checkpoint,
    base: Vocabulary,
    donor: Checkpoint,
    tokenizer: Any,
    vocabulary: Vocabulary,
    wanted: Behaviour,
    *,
    trust_remote_code: bool,
) -> StoredTokenizer:
    """The first way of storing the donor's tokenizer that loads like it under this model's config."""
    config = {key: value for key, value in model.config.items() if key != "tokenizer_class"}
    kept = {
        name: own for name, own in model.with_config(config).files.items() if not sidefiles.matches(name, _OWN_FILES)
    }
    template, notes, warnings = _template(model, base, donor, vocabulary)
    attempts = []
    for own, note in _ways(donor, tokenizer):
        files = {**kept, **template, **own}
        loaded = load_tokenizer(files, trust_remote_code=trust_remote_code)
        behaviour = None if loaded is None else Behaviour.of(loaded, vocabulary)
        attempts.append(StoredTokenizer(files, behaviour, [*notes, *note], warnings))
        if behaviour and behaviour.is_like(wanted):
            return attempts[-1]
    return attempts[0]


def _ways(donor: Checkpoint, tokenizer: Any) -> Iterator[tuple[SideFiles, list[str]]]:
    def with_settings(files: SideFiles, **settings: object) -> SideFiles:
        old = sidefiles.read_json(files, sidefiles.TOKENIZER_CONFIG, donor.label)
        return files if old | settings == old else {**files, sidefiles.TOKENIZER_CONFIG: dump_json(old | settings)}

    settings = donor.json(sidefiles.TOKENIZER_CONFIG)
    code = sidefiles.select(donor.files, ("tok*.py",)) if "auto_map" in settings else {}
    named = settings.get("tokenizer_class") or type(tokenizer).__name__
    yield with_settings(sidefiles.select(donor.files, _OWN_FILES) | code, tokenizer_class=named), []
    if not hasattr(tokenizer, "backend_tokenizer"):
        return
    generic = with_settings(saved_files(tokenizer), tokenizer_class=_GENERIC)
    note = f"Stored the tokenizer as a {_GENERIC}, because under this model's type its own files load differently."
    yield generic, [note]
    pointed = with_settings(generic, auto_map={"AutoTokenizer": [None, f"{_POINTER}.DonorTokenizer"]})
    why = (
        f"AutoTokenizer forces its own class on this model type unless {_POINTER}.py is named; it need not be trusted."
    )
    yield {**pointed, f"{_POINTER}.py": _POINTER_CODE.encode()}, [note, why]


def _template(
    model: Checkpoint, base: Vocabulary, donor: Checkpoint, vocabulary: Vocabulary
) -> tuple[SideFiles, list[str], list[str]]:
    """Where the donor has no chat template, the base's stays if the markers that it spells out are still tokens."""
    templates = model.chat_templates
    if donor.chat_templates or not templates:
        return {}, [], []
    markers = (str(base.tokens[index]) for index in sorted(base.special) if index < len(base))
    known = set(vocabulary.tokens)
    if lost := [token for token in markers if token not in known and any(token in own for own in templates.values())]:
        return {}, [], [
            f"The output has no chat template: {donor.label} has none, and that of {model.label} "
            f"needs tokens that are gone ({wording.listing(lost)})."
        ]  # fmt: skip
    files = {
        "chat_template.jinja"
        if name == "default"
        else f"additional_chat_templates/{Path(name).name}.jinja": own.encode()
        for name, own in templates.items()
    }
    return files, [f"Kept the chat template of {model.label}, since {donor.label} has none."], []
