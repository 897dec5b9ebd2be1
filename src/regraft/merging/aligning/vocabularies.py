"""Which token has which id, in each input and in the output."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section, with_field
from regraft.checkpoint.sidefiles import SideFiles
from regraft.checkpoint.special_tokens import added_tokens
from regraft.checkpoint.token_ids import with_token_ids
from regraft.errors import RegraftError
from regraft.merging.workbench import Workbench

Ids = Mapping[str, int]
_FOLDERS = ("", "tokenizer/")
_ROLES = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    bench: Workbench
    model: Checkpoint

    @cached_property
    def folder(self) -> str:
        return next((own for own in _FOLDERS if sidefiles.select(self._under(own), sidefiles.VOCABULARY)), "")

    @cached_property
    def files(self) -> SideFiles:
        return sidefiles.select(self._under(self.folder), (*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE))

    @cached_property
    def stored(self) -> tuple[dict[str, bytes], Ids] | None:
        """What decides the ids, as it is on disk. None for a model that was saved without a tokenizer."""
        found = sidefiles.select(self.files, sidefiles.VOCABULARY)
        return ({name: sidefiles.read_bytes(own) for name, own in found.items()}, self._added) if found else None

    @cached_property
    def ids(self) -> Ids:
        if "tokenizer.json" in self.files:
            from tokenizers import Tokenizer

            with suppress(Exception):  # It raises nothing more exact. transformers may still find other files to use.
                backend = Tokenizer.from_buffer(sidefiles.read_bytes(self.files["tokenizer.json"]))
                return {**self._added, **backend.get_vocab()}
        return dict(self._loaded().get_vocab())

    def extended(self, tokens: Iterable[str], others: Iterable["Vocabulary"]) -> "Vocabulary":
        """With these as added tokens. One that another tokenizer added keeps its properties."""
        tokenizer = self._loaded()
        from regraft.models.tokenizers import saved_files

        added = {own.content: own for other in others for own in other._loaded().added_tokens_decoder.values()}
        tokenizer.add_tokens([added.get(token, token) for token in tokens])
        return Vocabulary(self.bench, self._with_files(saved_files(tokenizer)))

    def in_place_of(self, old: "Vocabulary") -> Checkpoint:
        """The other's model with this tokenizer, and with this model's special ids and generation settings."""
        tokens = {number: token for token, number in old.ids.items()} if old.stored else {}
        model = old._with_files(self.files)
        model = with_token_ids(model, lambda own: self.ids.get(tokens[own.id]) if own.id in tokens else own.id)
        if self.model.label == old.model.label:
            return model
        config, theirs = model.config, text_section(self.model.config)
        for role in _ROLES if config else ():
            if role in theirs or role in self.model.config:
                config = with_field(config, role, theirs.get(role, self.model.config.get(role)))
        files = {
            name: own for name, own in model.with_config(config).files.items() if name != sidefiles.GENERATION_CONFIG
        }
        return replace(model, files=files | sidefiles.select(self.model.files, (sidefiles.GENERATION_CONFIG,)))

    @cached_property
    def _added(self) -> Ids:
        return added_tokens(self.files, self.model.label)

    def _under(self, folder: str) -> SideFiles:
        return {name.removeprefix(folder): own for name, own in self.model.files.items() if name.startswith(folder)}

    def _with_files(self, new: SideFiles) -> Checkpoint:
        outside = {name: own for name, own in self.model.files.items() if not name.startswith(self.folder)}
        inside = sidefiles.overlay(self._under(self.folder), new, self.model.label)
        return replace(self.model, files=outside | {self.folder + name: own for name, own in inside.items()})

    def _loaded(self) -> Any:
        trusted = self.bench.classes.trust_remote_code
        from regraft.models.tokenizers import load_tokenizer

        if (tokenizer := load_tokenizer(self._under(self.folder), trust_remote_code=trusted)) is None:
            raise RegraftError(
                f"The tokenizer of {self.model.label} cannot be loaded, so its tokens cannot be aligned. "
                "Repair its files, or pass --trust-remote-code if it has code of its own."
            )
        return tokenizer
