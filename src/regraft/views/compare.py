"""The result of `compare`, for the terminal."""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise

from rich.console import RenderableType
from rich.text import Text

from regraft import wording
from regraft.checks.results import Answer, CompareResult, ComparisonRow, LayerDivergence, WorstPassage
from regraft.options import SELF
from regraft.results import Estimate
from regraft.views.checks import interval
from regraft.views.text import TerminalOnly, excerpt, facts, next_step, short_names, table, text

_WORST_SHOWN, _LONGEST_EXCERPT = 3, 70
_ROUNDING = 1e-5
_COLUMNS: list[tuple[str, Callable[[ComparisonRow], Estimate | None], str]] = [
    ("KL", lambda row: row.kl, ".3g"),
    ("top-1", lambda row: row.top1_agreement, ".1%"),
    ("bits/byte", lambda row: row.bits_per_byte_b, ".3f"),
    ("exact", lambda row: row.exact_answers_b, ".0%"),
    ("cosine", lambda row: row.cosine, ".5f"),
    ("neighbours", lambda row: row.neighbour_agreement, ".1%"),
]


def show_compare(result: CompareResult) -> Iterator[RenderableType]:
    first = result.rows[0]
    if len(result.rows) > 1:
        yield text(f"{wording.listing(dict.fromkeys(row.model for row in result.rows))} against {result.a}", "bold")
        yield _table(result)
    else:
        yield text(f"{first.model} against {result.a}, on {_source(result.a, first.text, first)}", "bold")
        yield facts(_facts(first))
        if worst := [(figure, one.text) for one in first.worst[:_WORST_SHOWN] if (figure := _figure(one))]:
            yield TerminalOnly(text("\n  worst passages", "dim"))
            yield TerminalOnly(facts((figure, _excerpt(passage)) for figure, passage in worst))
    yield from map(TerminalOnly, _answers(result))
    failed = [row for row in result.rows if not row.ok] if len(result.rows) > 1 else []
    where = f" for {wording.listing(f'{row.model} on {row.text}' for row in failed)}" if failed else ""
    style = "green" if result.ok else "bold red"
    if result.max_kl is not None:
        side = "within" if result.ok else "above"
        yield text(f"The KL divergence is {side} --max-kl {result.max_kl:g}{where}.", style)
    if result.min_cosine is not None:
        side = "at least" if result.ok else "below"
        yield text(f"The cosine is {side} --min-cosine {result.min_cosine:g}{where}.", style)
    yield next_step("diff", result.a, failed[0].model if failed else first.model)


def _answers(result: CompareResult) -> Iterator[Text]:
    if result.prompts:
        yield text("\n  greedy answers; [[this]] is the first token at which they part", "dim")
    for answered in result.prompts:
        names = short_names([answer.model for answer in answered.answers])
        yield text(f"  {_excerpt(answered.prompt)}")
        for name, answer in zip(names, answered.answers, strict=True):
            yield Text.assemble(text(f"    {name:{max(map(len, names))}}  ", "dim"), *_around_parting(answer))


def _around_parting(answer: Answer) -> Iterator[Text]:
    """One line of an answer. The token is also bracketed, for where there is no colour."""
    pieces, at = [piece.replace("\n", "\\n") for piece in answer.pieces], answer.parts_at
    before, after = ("", pieces) if at is None else ("".join(pieces[:at]), pieces[at + 1 :])
    if len(before) > _LONGEST_EXCERPT // 2:
        before = f"…{before[-_LONGEST_EXCERPT // 2 :]}"
    rest, room = "".join(after), _LONGEST_EXCERPT - len(before)
    yield text(before)
    if at is not None:
        yield text(f"[[{pieces[at]}]]", "bold yellow")
    yield text(rest if len(rest) <= room and answer.is_finished else f"{rest[:room]}…")


def _facts(comparison: ComparisonRow) -> list[tuple[str, str | None]]:
    def shown(estimate: Estimate | None, form: str, unit: str = "") -> str | None:
        return None if estimate is None else interval(estimate, form, unit)

    a, b = comparison.bits_per_byte_a, comparison.bits_per_byte_b
    change = shown(comparison.bits_per_byte_difference, "+z.3f")
    counts = [
        round(share.value * comparison.answers)
        for share in (comparison.exact_answers_a, comparison.exact_answers_b)
        if share
    ]
    return [
        ("KL divergence", shown(comparison.kl, ".3g", " nats")),
        ("top-1 agreement", shown(comparison.top1_agreement, ".1%")),
        ("exact answers", f"{counts[0]} → {counts[1]} of {comparison.answers}" if len(counts) == 2 else None),
        ("bits per byte", f"{a.value:.3f} → {b.value:.3f}, a change of {change}" if a and b else None),
        ("cosine", shown(comparison.cosine, ".5f")),
        ("same neighbours", shown(comparison.neighbour_agreement, ".1%")),
        ("hidden states", _layers(comparison.layers)),
    ]


def _table(result: CompareResult) -> RenderableType:
    """Each text heads a group of rows, with A's own figures first."""
    columns = [column for column in _COLUMNS if any(column[1](row) for row in result.rows)]

    def line(name: str, row: ComparisonRow) -> list[str]:
        return [name, *(f"{figure.value:{form}}" if (figure := of(row)) else "" for _, of, form in columns)]

    lines = []
    for source, group in groupby(result.rows, key=lambda row: row.text):
        rows = list(group)
        lines.append([_source(result.a, source, rows[0]), *("" for _ in columns)])
        if rows[0].bits_per_byte_a or rows[0].exact_answers_a:
            lines.append(line(f"  {result.a}", _as_reference(rows[0])))
        lines += [line(f"  {row.model}", row) for row in rows]
    return table(["", *(heading for heading, _, _ in columns)], lines)


def _as_reference(row: ComparisonRow) -> ComparisonRow:
    figures = {"bits_per_byte_b": row.bits_per_byte_a, "exact_answers_b": row.exact_answers_a}
    return row.model_copy(update=figures | {"kl": None, "top1_agreement": None})


def _source(reference: str, source: str, comparison: ComparisonRow) -> str:
    amount = wording.count(comparison.passages, comparison.unit)
    return f"{amount} of text that {reference} wrote" if source == SELF else f"{amount} of {source}"


def _layers(layers: list[LayerDivergence]) -> str | None:
    if not layers or max(layer.error for layer in layers) < _ROUNDING:
        return None
    rises = [after - before for before, after in pairwise([0.0, *(layer.error for layer in layers)])]
    steepest = layers[rises.index(max(rises))].name
    return f"{wording.percent(layers[-1].error)} apart after the last block; the largest rise is in {steepest}"


def _figure(passage: WorstPassage) -> str | None:
    if passage.cosine is not None:
        return f"cosine {passage.cosine:.4f}" if passage.cosine < 1 - _ROUNDING else None
    if passage.kl is not None:
        return f"KL {passage.kl:.3g}" if passage.kl > 0 else None
    return f"{passage.extra_bits_per_byte:+.3g} bits" if (passage.extra_bits_per_byte or 0) > 0 else None


def _excerpt(passage: str) -> str:
    return f'"{excerpt(passage, _LONGEST_EXCERPT)}"'
