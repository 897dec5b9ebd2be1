"""Each token's row at the same place in every model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section, with_field, with_vocab_size
from regraft.checkpoint.sidefiles import SideFiles
from regraft.checkpoint.special_tokens import added_tokens
from regraft.checkpoint.token_ids import with_token_ids
from regraft.errors import RegraftError
from regraft.merging.merged import MeanRow, mean_of
from regraft.merging.recipes.recipe import TokenizerRecipe, TokenRule
from regraft.merging.workbench import Workbench
from regraft.models.roles import TokenTable, token_tables
from regraft.tensors.rows import ZERO, gather_rows
from regraft.tensors.value import Value


def align_tokens(
    bench: Workbench,
    models: Mapping[str, Checkpoint],
    lead: str,
    merged: Collection[str],
    base: str | None,
    recipe: TokenizerRecipe | None,
) -> dict[str, Checkpoint]:
    """The lead comes back with the output's tokenizer and config."""
    wanted = recipe or TokenizerRecipe()
    own = {name: Vocabulary(bench, model) for name, model in models.items()}
    have_one = [name for name in (lead, *models) if own[name].stored]
    source = wanted.source or next(iter(have_one), lead)
    if not own[source].stored:
        if recipe:
            raise RegraftError(f"The recipe has a tokenizer section, and {source} has no tokenizer.")
        return dict(models)
    if not wanted.source and source != lead:
        bench.notes.append(f"{lead} has no tokenizer, so the output has that of {source}.")
    tables = {name: token_tables(model) for name, model in models.items()}
    rows = {name: found[0].rows for name, found in tables.items() if found}
    is_alike = len(set(rows.values())) == 1 and all(own[name].stored == own[source].stored for name in have_one)
    if lead not in rows or (is_alike and not wanted.tokens and not wanted.pad_to_multiple_of):
        return dict(models) | ({} if source == lead else {lead: own[source].in_place_of(own[lead])})

    # A fine-tune that was saved without a tokenizer has its base's, as long as it has as many rows.
    ids = {name: own[name].ids for name in have_one}
    for name in rows:
        if name not in ids and (like := next((other for other in have_one if rows.get(other) == rows[name]), None)):
            ids[name] = ids[like]
        elif name not in ids:
            raise RegraftError(
                f"{name} has {rows[name]:,} token rows, unlike the others, and no tokenizer to say which tokens they "
                "are. Put its tokenizer in its folder."
            )
    others = [name for name in merged if name in rows]
    offered = [token for name in others if wanted.union for token in _in_order(ids[name], rows[name])]
    output = own[source]
    if new := [token for token in dict.fromkeys([*offered, *wanted.tokens]) if token not in output.ids]:
        output = output.extended(new, [own[name] for name in others if name in have_one])
        bench.notes.append(f"Added {_shown(new)} to the tokenizer of {source}.")
    size = rows.get(source, 0)
    if new or not size:
        size = max(size, max(output.ids.values()) + 1)
    if multiple := wanted.pad_to_multiple_of:
        size = -(-(max(output.ids.values()) + 1) // multiple) * multiple

    lookups = {name: Lookup.of(output.ids, ids[name], size) for name in rows}
    for name in others:
        _report(bench, name, source, ids[name], output.ids, lookups[name], rows[name])
    rules = {output.ids[token]: _resolved(token, rule, ids) for token, rule in wanted.tokens.items()}
    aligned = {name: dict(model.tensors) for name, model in models.items()}
    for table in {table.name: table for name in (*others, lead) for table in tables[name]}.values():
        # A table that is shorter than the embedding, as for text tokens alone, keeps its length.
        length = size if table.rows in rows.values() else min(table.rows, size)
        holders = {name: models[name].tensors[table.name] for name in rows if table.name in models[name].tensors}
        moved = Rearrangement(table, length, holders, lookups, others, base, rules, bool(multiple))
        for name in holders.keys() & {lead, *others}:
            aligned[name][table.name] = moved.table_of(name)
        if zero := sorted(moved.unowned & set(output.ids.values()) - rules.keys()):
            tokens = {number: token for token, number in output.ids.items()}
            bench.findings.warn(f"No model has a row for {_shown([tokens[at] for at in zero])}, so they are zero.")
    first = models[lead] if output is own[lead] else output.in_place_of(own[lead])
    first = first.with_config(with_vocab_size(first.config, size)) if size != rows[lead] else first
    return {name: replace(first if name == lead else model, tensors=aligned[name]) for name, model in models.items()}


def _in_order(ids: Ids, rows: int) -> list[str]:
    return sorted((token for token, number in ids.items() if number < rows), key=ids.__getitem__)


def _shown(tokens: list[str]) -> str:
    return f"{wording.count(len(tokens), 'token')} ({wording.listing(map(repr, tokens), 3)})"


def _report(bench: Workbench, name: str, source: str, own: Ids, output: Ids, lookup: Lookup, rows: int) -> None:
    if moved := int(((lookup.rows >= 0) & (lookup.rows != np.arange(len(lookup.rows)))).sum()):
        bench.notes.append(f"Moved {wording.count(moved, 'token row')} of {name} to the ids that {source} gives them.")
    if lacking := [token for token in _in_order(output, len(lookup.rows)) if token not in own]:
        bench.notes.append(f"{name} lacks {_shown(lacking)}, and took their rows from the models that have them.")
    if lost := [token for token in _in_order(own, rows) if token not in output]:
        bench.findings.warn(
            f"The output has the tokenizer of {source}, which lacks {_shown(lost)} of {name}. "
            "To keep their rows, write `tokenizer: {source: union}` in a recipe, or use --files-from."
        )


def _resolved(token: str, rule: TokenRule, ids: Mapping[str, Ids]) -> TokenRule:
    """The rule with the id that its row has in its model."""
    if rule.model is None or rule.zero:
        return rule
    other = token if rule.token is None else rule.token
    number = other if isinstance(other, int) else ids.get(rule.model, {}).get(other)
    if number is None:
        raise RegraftError(f"The row for {token!r} is to come from {rule.model}, which has no token {other!r}.")
    return replace(rule, token=number)


Places = NDArray[np.int64]
_ABSENT = -1


@dataclass(frozen=True)
class Lookup:
    rows: Places
    """For each id of the output, a model's own id for that token."""
    is_padding: NDArray[np.bool_]
    """Which ids of the output belong to no token."""

    @classmethod
    def of(cls, output: Ids, own: Ids, size: int) -> Lookup:
        rows, is_padding = np.arange(size), np.ones(size, np.bool_)
        rows[[number for number in own.values() if number < size]] = _ABSENT  # Padding pairs only with padding.
        for token, number in output.items():
            if number < size:
                rows[number], is_padding[number] = own.get(token, _ABSENT), False
        return cls(rows, is_padding)


@dataclass(frozen=True)
class Rearrangement:
    table: TokenTable
    length: int
    holders: Mapping[str, Value]
    lookups: Mapping[str, Lookup]
    merged: Sequence[str]
    base: str | None
    rules: Mapping[int, TokenRule]
    pads_with_mean: bool
    unowned: set[int] = field(default_factory=set)
    """The ids whose rows were left at zero."""

    def table_of(self, name: str) -> Value:
        """A row that the model lacks is the rule's, else the base's, else the mean of the other models', else zero."""
        own = self._rows_first(name)
        sources, rows = [own], self._places(name)
        owners = np.where(rows == _ABSENT, ZERO, 0)
        is_open = rows == _ABSENT

        def take(ids: Places, source: Value | None, at: Places | int) -> None:
            if len(ids):
                owners[ids], rows[ids], is_open[ids] = ZERO if source is None else len(sources), at, False
                sources.extend([] if source is None else [source])

        for number, rule in self.rules.items():
            if number < self.length and (rule.force or is_open[number]) and (rule.zero or rule.model):
                take(np.array([number]), None if rule.zero else self._ruled(rule, own), 0)
        fitting = [other for other in self.holders if self._rows_first(other).spec.shape[1:] == own.spec.shape[1:]]
        for group in ([self.base], self.merged, fitting):
            places = {other: self._places(other) for other in fitting if other in group}
            if not places or not is_open.any():
                continue
            has = np.stack([own_places != _ABSENT for own_places in places.values()], axis=1) & is_open[:, None]
            for pattern in np.unique(has[has.any(1)], axis=0):
                ids = np.flatnonzero((has == pattern).all(1))
                names = [other for other, is_owner in zip(places, pattern, strict=True) if is_owner]
                parts = [gather_rows([self._rows_first(other)], places[other][ids]) for other in names]
                take(ids, mean_of(self.table.name, parts, own.spec.dtype), np.arange(len(ids)))
        if self.pads_with_mean:
            is_padding = self.lookups[name].is_padding[: self.length]
            tokens = gather_rows(sources, rows[~is_padding], owners[~is_padding])
            take(np.flatnonzero(is_open & is_padding), MeanRow(own.spec.as_shape(1, *own.spec.shape[1:]), tokens), 0)
        self.unowned.update(np.flatnonzero(is_open).tolist())
        moved = gather_rows(sources, rows, owners)
        return self.holders[name] if moved is own else _with_axis(moved, 0, self.table.axis)

    def _rows_first(self, name: str) -> Value:
        return _with_axis(self.holders[name], self.table.axis, 0)

    def _places(self, name: str) -> Places:
        rows = self.lookups[name].rows[: self.length]
        return np.where(rows < self.holders[name].spec.shape[self.table.axis], rows, _ABSENT)

    def _ruled(self, rule: TokenRule, like: Value) -> Value:
        source = self._rows_first(rule.model) if rule.model and rule.model in self.holders else None
        if source is None or source.spec.shape[1:] != like.spec.shape[1:]:
            raise RegraftError(f"A token's row is to come from {rule.model}, which has no {self.table.name} to fit.")
        if not 0 <= int(rule.token or 0) < source.spec.shape[0]:
            raise RegraftError(f"{rule.model} has {source.spec.shape[0]:,} token rows, and none for id {rule.token}.")
        return mean_of(self.table.name, [gather_rows([source], [rule.token or 0])], like.spec.dtype)


def _with_axis(value: Value, old: int, new: int) -> Value:
    if old == new:
        return value
    from regraft.tensors.derived import axis_moved  # It imports torch, which most merges do without.

    return axis_moved(value, old, new)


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

    def extended(self, tokens: Iterable[str], others: Iterable[Vocabulary]) -> Vocabulary:
        """With these as added tokens. One that another tokenizer added keeps its properties."""
        tokenizer = self._loaded()
        from regraft.models.tokenizers import saved_files

        added = {own.content: own for other in others for own in other._loaded().added_tokens_decoder.values()}
        tokenizer.add_tokens([added.get(token, token) for token in tokens])
        return Vocabulary(self.bench, self._with_files(saved_files(tokenizer)))

    def in_place_of(self, old: Vocabulary) -> Checkpoint:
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
