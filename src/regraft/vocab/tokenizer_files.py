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
from regraft.data.token_lists import Listed
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json
from regraft.models.tokenizers import saved_files
from regraft.models.vocabulary import BACKEND_FILE, Vocabulary
from regraft.vocab.behaviour import Behaviour, behaviour_of
from regraft.workspace import Workspace

_GENERIC = "PreTrainedTokenizerFast"
_TOKENIZER_FILES = (*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE)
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
    """What it does when it is loaded as a user would load it."""


def with_added(work: Workspace, base: Vocabulary, listed: Listed[list[str]]) -> Vocabulary:
    """The base's tokenizer with more tokens, as that of a donor without weights."""
    label, known = base.model.label, set(base.tokens)
    if not (tokens := [token for token in listed.content if token not in known]):
        raise RegraftError(f"{label} has every token in {listed.label} already.")
    if had := [repr(token) for token in listed.content if token in known]:
        work.notes.append(f"{label} has {wording.listing(had)} already.")
    tokenizer = base.fresh_tokenizer()
    tokenizer.add_tokens(tokens)
    saved = Checkpoint(label, {}, saved_files(tokenizer), ())
    kept = sidefiles.select(base.inside.files, (*_TOKENIZER_FILES, *sidefiles.CODE))
    kept.pop("added_tokens.json", None)
    files = {**kept, **sidefiles.select(base.model.files, (sidefiles.CONFIG,)), **saved.files}
    if BACKEND_FILE in kept and BACKEND_FILE in saved.files:  # Other libraries go by the rules that the class rebuilt.
        added = saved.json(BACKEND_FILE)["added_tokens"]
        files[BACKEND_FILE] = dump_json(base.inside.json(BACKEND_FILE) | {"added_tokens": added})
    return Vocabulary(replace(saved, files=files), lambda _: tokenizer)


def store_tokenizer(
    work: Workspace, model: Checkpoint, base: Vocabulary, donor: Vocabulary, wanted: Behaviour
) -> StoredTokenizer:
    """The first way of storing the donor's tokenizer that loads like it under this model's config."""
    model = model.with_config({key: value for key, value in model.config.items() if key != "tokenizer_class"})
    old_files = tuple(base.folder + pattern for pattern in _TOKENIZER_FILES)
    kept = {name: content for name, content in model.files.items() if not sidefiles.matches(name, old_files)}
    template = _template(work, base, donor)
    attempts = []
    for new_files, notes in _ways(donor.inside, donor.tokenizer):
        files = kept | {base.folder + name: content for name, content in {**template, **new_files}.items()}
        behaviour = behaviour_of(Vocabulary(replace(model, files=files), base.load), donor)
        attempts.append(StoredTokenizer(files, behaviour))
        if behaviour and behaviour.is_like(wanted):
            work.notes += notes
            return attempts[-1]
    return attempts[0]


def _ways(donor: Checkpoint, tokenizer: Any) -> Iterator[tuple[SideFiles, list[str]]]:
    def with_settings(files: SideFiles, **settings: object) -> SideFiles:
        old = sidefiles.read_json(files, sidefiles.TOKENIZER_CONFIG, donor.label)
        return files if old | settings == old else {**files, sidefiles.TOKENIZER_CONFIG: dump_json(old | settings)}

    settings = donor.json(sidefiles.TOKENIZER_CONFIG)
    code = sidefiles.select(donor.files, ("tok*.py",)) if "auto_map" in settings else {}
    named = settings.get("tokenizer_class") or type(tokenizer).__name__
    yield with_settings(sidefiles.select(donor.files, _TOKENIZER_FILES) | code, tokenizer_class=named), []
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


def _template(work: Workspace, base: Vocabulary, donor: Vocabulary) -> SideFiles:
    """Where the donor has no chat template, the base's stays if the markers that it spells out are still tokens."""
    templates, base_label, donor_label = base.inside.chat_templates, base.model.label, donor.model.label
    if donor.inside.chat_templates or not templates:
        return {}
    markers = (str(base.tokens[index]) for index in sorted(base.special) if index < base.size)
    known, text = set(donor.tokens), "\n".join(templates.values())
    if lost := [token for token in markers if token not in known and token in text]:
        work.warnings.append(
            f"The output has no chat template: {donor_label} has none, and that of {base_label} "
            f"needs tokens that are gone ({wording.listing(lost)})."
        )
        return {}
    work.notes.append(f"Kept the chat template of {base_label}, since {donor_label} has none.")
    return {_template_file(name): template.encode() for name, template in templates.items()}


def _template_file(name: str) -> str:
    return "chat_template.jinja" if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
