"""Each token's row at the same place in every model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_field, text_section, with_field, with_vocab_size
from regraft.checkpoint.special_tokens import added_tokens
from regraft.checkpoint.token_ids import with_token_ids
from regraft.errors import RegraftError
from regraft.merging.merged import mean_of
from regraft.merging.recipes.recipe import TokenizerRecipe, TokenRule
from regraft.models.roles import TokenTable, token_tables
from regraft.models.vocabulary import Vocabulary, is_placeholder
from regraft.tensors.reader import Reader
from regraft.tensors.rows import ZERO, gather_rows
from regraft.tensors.value import Value
from regraft.workspace import Workspace

if TYPE_CHECKING:
    from torch import Tensor

Ids = Mapping[str, int]
Places = NDArray[np.int64]
_ABSENT = -1
_ROLES = ("bos_token_id", "eos_token_id", "pad_token_id")


def align_tokens(
    work: Workspace,
    models: Mapping[str, Checkpoint],
    lead: str,
    merged: Collection[str],
    base: str | None,
    recipe: TokenizerRecipe | None,
    giver: str,
    tuned: Collection[str],
) -> dict[str, Checkpoint]:
    """The lead comes back with the output's tokenizer and config.

    Unless the recipe names another, the tokenizer is that of `giver`. It gains the tokens that `tuned` have added.
    """
    wanted = recipe or TokenizerRecipe()
    vocabularies = {name: work.vocabulary(model) for name, model in models.items()}
    stored = {name: vocabularies[name] for name in (giver, lead, *models) if vocabularies[name].stored}
    source = wanted.source or next(iter(stored), lead)
    if source not in stored:
        if recipe:
            raise RegraftError(f"The recipe has a tokenizer section, and {source} has no tokenizer.")
        return dict(models)
    if not wanted.source and source not in (lead, giver):
        work.notes.append(f"{lead} has no tokenizer, so the output has that of {source}.")
    output, tables = stored[source], {name: token_tables(model) for name, model in models.items()}
    rows = {name: of_model[0].rows for name, of_model in tables.items() if of_model}
    is_alike = len(set(rows.values())) == 1 and all(other.stored == output.stored for other in stored.values())
    if lead not in rows or (is_alike and not wanted.tokens and not wanted.pad_to_multiple_of):
        return dict(models) | ({} if source == lead else {lead: _in_place_of(output, vocabularies[lead])})

    ids, others = _ids_of(stored, rows), [name for name in merged if name in rows]
    offered = [token for name in others if wanted.union for token in _in_order(ids[name], rows[name])]
    offered += [
        token for name in tuned if name in rows and name in stored for token in _added(stored, name, base, rows)
    ]
    if new := [token for token in dict.fromkeys([*offered, *wanted.tokens]) if token not in output.ids]:
        output = output.extended(new, [stored[name] for name in others if name in stored])
        work.notes.append(f"Added {_shown(new)} to the tokenizer of {source}.")
    size = rows.get(source, 0)
    if new or not size:
        size = max(size, max(output.ids.values()) + 1)
    if multiple := wanted.pad_to_multiple_of:
        size = -(-(max(output.ids.values()) + 1) // multiple) * multiple

    lookups = {name: Lookup.of(output.ids, ids[name], size) for name in rows}
    for name in others:
        _report(work, name, source, ids[name], output.ids, lookups[name], rows[name], is_base=name == base)
    rules = {output.ids[token]: _resolved(token, rule, ids) for token, rule in wanted.tokens.items()}
    aligned = {name: dict(model.tensors) for name, model in models.items()}
    for table in {table.name: table for name in (*others, lead) for table in tables[name]}.values():
        # A table that is shorter than the embedding, as for text tokens alone, keeps its length.
        length = size if table.rows in rows.values() else min(table.rows, size)
        holders = {name: models[name].tensors[table.name] for name in rows if table.name in models[name].tensors}
        moved = Rearrangement(table, length, holders, lookups, others, base, rules, bool(multiple))
        for name in holders.keys() & {lead, *others}:
            aligned[name][table.name] = moved.table_of(name)
        if new_rows := sorted(moved.unowned):
            tokens = {number: token for token, number in output.ids.items()}
            work.notes.append(
                f"No model has a row for {_shown([tokens[at] for at in new_rows])}, so they get the mean."
            )
    first = models[lead] if output is vocabularies[lead] else _in_place_of(output, vocabularies[lead])
    first = first.with_config(with_vocab_size(first.config, size)) if size != rows[lead] else first
    return {name: replace(first if name == lead else model, tensors=aligned[name]) for name, model in models.items()}


def with_tokens_of(work: Workspace, lead: Checkpoint, aligned: Checkpoint) -> Checkpoint:
    """Return an aligned model that can be run. Its rows are the lead's by now, so its tokenizer must be too."""
    new, old = (Vocabulary(model, work.classes.tokenizer) for model in (lead, aligned))
    if new.stored and old.stored and new.stored != old.stored and new.ids != old.ids:
        aligned = _in_place_of(new, old)
    tables = token_tables(aligned)
    is_resized = tables and text_field(aligned.config, "vocab_size") not in (None, tables[0].rows)
    return aligned.with_config(with_vocab_size(aligned.config, tables[0].rows)) if is_resized else aligned


def _ids_of(stored: Mapping[str, Vocabulary], rows: Mapping[str, int]) -> dict[str, Ids]:
    """A fine-tune that was saved without a tokenizer has its base's, as long as it has as many rows."""
    ids = {name: vocabulary.ids for name, vocabulary in stored.items()}
    for name in (name for name in rows if name not in stored):
        if (like := next((other for other in stored if rows.get(other) == rows[name]), None)) is None:
            raise RegraftError(
                f"{name} has {rows[name]:,} token rows, unlike the others, and no tokenizer to say which tokens they "
                "are. Put its tokenizer in its folder."
            )
        ids[name] = ids[like]
    return ids


def _in_order(ids: Ids, rows: int) -> list[str]:
    return sorted((token for token, number in ids.items() if number < rows), key=ids.__getitem__)


def _added(stored: Mapping[str, Vocabulary], name: str, base: str | None, rows: Mapping[str, int]) -> list[str]:
    """The tokens that were added to a model's tokenizer: not the base's own, and not mere placeholders."""
    inherited = stored[base].ids if base and base in stored and base != name else {}
    added = _in_order(added_tokens(stored[name].files, name), rows[name])
    return [token for token in added if token not in inherited and not is_placeholder(token)]


def _shown(tokens: list[str]) -> str:
    return f"{wording.count(len(tokens), 'token')} ({wording.listing(map(repr, tokens), 3)})"


def _report(
    work: Workspace, name: str, source: str, theirs: Ids, output: Ids, lookup: Lookup, rows: int, *, is_base: bool
) -> None:
    if moved := int(((lookup.rows >= 0) & (lookup.rows != np.arange(len(lookup.rows)))).sum()):
        work.notes.append(f"Moved {wording.count(moved, 'token row')} of {name} to the ids that {source} gives them.")
    if lacking := [token for token in _in_order(output, len(lookup.rows)) if token not in theirs]:
        work.notes.append(f"{name} lacks {_shown(lacking)}, and took their rows from the models that have them.")
    if lost := [token for token in _in_order(theirs, rows) if token not in output and not is_placeholder(token)]:
        (work.notes if is_base else work.warnings).append(
            f"The output has the tokenizer of {source}, which lacks {_shown(lost)} of {name}. "
            "To keep their rows, write `tokenizer: {source: union}` in a recipe, or use --files-from."
        )


def _resolved(token: str, rule: TokenRule, ids: Mapping[str, Ids]) -> TokenRule:
    """Return the rule with the id that its row has in its model."""
    if rule.model is None or rule.zero:
        return rule
    other = token if rule.token is None else rule.token
    number = other if isinstance(other, int) else ids.get(rule.model, {}).get(other)
    if number is None:
        raise RegraftError(f"The row for {token!r} is to come from {rule.model}, which has no token {other!r}.")
    return replace(rule, token=number)


@dataclass(frozen=True)
class Lookup:
    rows: Places
    """It has, for each id of the output, a model's own id for that token."""
    is_padding: NDArray[np.bool_]
    """It says which ids of the output belong to no token."""

    @classmethod
    def of(cls, output: Ids, theirs: Ids, size: int) -> Lookup:
        rows, is_padding = np.arange(size), np.ones(size, np.bool_)
        rows[[number for number in theirs.values() if number < size]] = _ABSENT  # Padding pairs only with padding.
        for token, number in output.items():
            if number < size:
                rows[number], is_padding[number] = theirs.get(token, _ABSENT), False
        return cls(rows, is_padding)


@dataclass(frozen=True)
class Rearrangement:
    """One token-indexed tensor of every model, rearranged for the output's ids."""

    table: TokenTable
    length: int
    holders: Mapping[str, Value]
    lookups: Mapping[str, Lookup]
    merged: Sequence[str]
    base: str | None
    rules: Mapping[int, TokenRule]
    pads_with_mean: bool
    unowned: set[int] = field(default_factory=set)
    """No model has a row for the tokens with these ids."""

    def table_of(self, name: str) -> Value:
        """A row that the model lacks is the rule's, else the base's, else the other models' mean, else its mean row."""
        table = self._rows_first(name)
        sources, rows = [table], self._places(name)
        owners = np.where(rows == _ABSENT, ZERO, 0)
        is_open = rows == _ABSENT

        def take(ids: Places, source: Value | None, at: Places | int) -> None:
            if len(ids):
                owners[ids], rows[ids], is_open[ids] = ZERO if source is None else len(sources), at, False
                sources.extend([] if source is None else [source])

        for number, rule in self.rules.items():
            if number < self.length and (rule.force or is_open[number]) and (rule.zero or rule.model):
                take(np.array([number]), None if rule.zero else self._ruled(rule, table), 0)
        fitting = [other for other in self.holders if self._rows_first(other).spec.shape[1:] == table.spec.shape[1:]]
        for group in ([self.base], self.merged, fitting):
            places = {other: self._places(other) for other in fitting if other in group}
            if not places or not is_open.any():
                continue
            has = np.stack([held != _ABSENT for held in places.values()], axis=1) & is_open[:, None]
            for pattern in np.unique(has[has.any(1)], axis=0):
                ids = np.flatnonzero((has == pattern).all(1))
                names = [other for other, is_owner in zip(places, pattern, strict=True) if is_owner]
                parts = [gather_rows([self._rows_first(other)], places[other][ids]) for other in names]
                take(ids, mean_of(self.table.name, parts, table.spec.dtype), np.arange(len(ids)))
        # A token's row of zeros would give it a logit of 0, which in many models is above all the others.
        is_padding = self.lookups[name].is_padding[: self.length]
        self.unowned.update(np.flatnonzero(is_open & ~is_padding).tolist())
        if len(ids := np.flatnonzero(is_open & (~is_padding | self.pads_with_mean))):
            tokens = gather_rows(sources, rows[~is_padding & ~is_open], owners[~is_padding & ~is_open])
            take(ids, MeanRow(table.spec.as_shape(1, *table.spec.shape[1:]), tokens), 0)
        moved = gather_rows(sources, rows, owners)
        return self.holders[name] if moved is table else _with_axis(moved, 0, self.table.axis)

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


def _in_place_of(new: Vocabulary, old: Vocabulary) -> Checkpoint:
    """Return the model of `old` with the tokenizer, the special ids and the generation config of `new`."""
    tokens = {number: token for token, number in old.ids.items()} if old.stored else {}
    model = with_token_ids(
        old.with_files(new.files).model, lambda place: new.ids.get(tokens[place.id]) if place.id in tokens else place.id
    )
    if new.model.label == old.model.label:
        return model
    config = model.config
    for role in _ROLES if config else ():
        if role in text_section(new.model.config) or role in new.model.config:
            config = with_field(config, role, text_field(new.model.config, role))
    files = dict(model.with_config(config).files)
    files.pop(sidefiles.GENERATION_CONFIG, None)
    return replace(model, files=files | sidefiles.select(new.model.files, (sidefiles.GENERATION_CONFIG,)))


@dataclass(frozen=True)
class MeanRow(Value):
    """The mean of a table's rows, as a table of one row."""

    table: Value

    def read(self, reader: Reader, span: range) -> Tensor:
        return reader.once(self, lambda: self._mean(reader))[span.start : span.stop]

    def _mean(self, reader: Reader) -> Tensor:
        sums = [
            self.table.read(reader, block).cpu().view(-1, self.spec.numel).double().sum(0)
            for block in self.table.spec.blocks()
        ]
        return (sum(sums[1:], sums[0]) / self.table.spec.shape[0]).to(self.spec.torch_dtype)
