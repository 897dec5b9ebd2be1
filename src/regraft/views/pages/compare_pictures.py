"""Pictures of a comparison."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from regraft import wording
from regraft.checks.results import Answer, CompareResult, ComparisonRow
from regraft.options import SELF
from regraft.results import Estimate
from regraft.views.fits import divergence_in_words
from regraft.views.pages.charts import Axis, Bar, Column, Highlights, Picture, Series, SideBySide, bars, plot
from regraft.views.text import excerpt, short_names

_LONGEST_PROMPT, _LONGEST_PASSAGE = 600, 240


def distances(result: CompareResult) -> list[Picture]:
    names = _names(result)
    groups = [
        (_source(source), [Bar(names[row.model], row.distance) for row in rows if row.distance is not None])
        for source, rows in groupby(result.rows, key=lambda row: row.text)
    ]
    measure = "1 − cosine" if any(row.cosine for row in result.rows) else "KL divergence"
    return bars(measure, f"The distance from {result.a} on each text. Shorter is closer.", groups, divergence_in_words)


def hidden_states(result: CompareResult) -> list[Picture]:
    names, several_texts = _names(result), len({row.text for row in result.rows}) > 1
    return plot(
        "Where the hidden states part",
        f"How far a token's state is from that of {result.a} after each block, relative to its size.",
        Axis("block", is_whole=True),
        Axis("distance", wording.percent, covers=(0,)),
        [
            Series(
                f"{names[row.model]} on {_source(row.text)}" if several_texts else row.model,
                list(enumerate(layer.error for layer in row.layers)),
                "joined",
            )
            for row in result.rows
        ],
    )


def answers(result: CompareResult) -> Iterator[Picture]:
    rows = []
    for answered in result.prompts:
        names = short_names([answer.model for answer in answered.answers])
        prompt = answered.prompt
        # A long prompt's question is at its end.
        shown = prompt if len(prompt) <= _LONGEST_PROMPT else f"…{prompt[-_LONGEST_PROMPT:]}"
        rows.append((shown, list(map(_column, names, answered.answers))))
    if rows:
        caption = "Greedy answers to prompts on which the models differ most. The mark is on the token where they part."
        yield SideBySide("Answers side by side", caption, rows)


def bits_per_byte(estimates: Mapping[str, Estimate | None], ours: str) -> list[Picture]:
    rows = [Bar(name, estimate.value, name == ours) for name, estimate in estimates.items() if estimate]
    return bars("Bits per byte", "What it takes to predict the text. Shorter is better.", [("", rows)], "{:.3f}".format)


def worst_passages(comparison: ComparisonRow) -> Iterator[Picture]:
    worst = comparison.worst
    figures = (1 - one.cosine if one.cosine is not None else one.kl or one.extra_bits_per_byte or 0 for one in worst)
    passages = (excerpt(one.text, _LONGEST_PASSAGE) for one in worst)
    lines = [(f"{size:.3g}", [(text, 0.0)]) for size, text in zip(figures, passages, strict=True) if size > 0]
    if lines:
        unit = "KL divergence" if comparison.kl else "1 − cosine" if comparison.cosine else "extra bits per byte"
        yield Highlights("Where they differ most", f"Each passage with its {unit}.", lines)


def _column(name: str, answer: Answer) -> Column:
    pieces, at = [*answer.pieces, *["…"] * (not answer.is_finished)], answer.parts_at
    if at is None:
        return Column(name, "".join(pieces))
    # A mark on a line's end would not be seen.
    return Column(name, "".join(pieces[:at]), pieces[at].replace("\n", "↵\n"), "".join(pieces[at + 1 :]))


def _names(result: CompareResult) -> dict[str, str]:
    models = list(dict.fromkeys([result.a, *(row.model for row in result.rows)]))
    return dict(zip(models, short_names(models), strict=True))


def _source(text: str) -> str:
    return "its own text" if text == SELF else text
