"""Each token's row at the same place in every model."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import with_vocab_size
from regraft.errors import RegraftError
from regraft.merging.aligning.tables import Lookup, Rearrangement
from regraft.merging.aligning.vocabularies import Ids, Vocabulary
from regraft.merging.recipes.recipe import TokenizerRecipe, TokenRule
from regraft.merging.workbench import Workbench
from regraft.models.roles import token_tables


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
