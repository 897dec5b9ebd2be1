"""A page holds what the terminal shows, with pictures after the summary."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import jinja2
from markupsafe import Markup
from rich.console import RenderableType
from rich.text import Text

from regraft import wording
from regraft.formats.local_paths import PublicNames, short_name
from regraft.formats.receipt import Receipt
from regraft.results import Result
from regraft.views import View
from regraft.views.pages import charts
from regraft.views.pages.pictures import pictures_of
from regraft.views.text import Facts, NextStep, Table, facts, printable

MARK = '<meta name="generator" content="regraft">'


def render(result: Result, view: View, command: str, receipt: Receipt | None, faults: Sequence[str]) -> str:
    """`faults` are the ways in which a folder no longer is what its receipt describes."""
    headline, *parts = (part for part in view(result) if part and not isinstance(part, NextStep))
    split = next((at + 1 for at, part in enumerate(parts) if isinstance(part, Facts)), 0)
    return _template("page.html.jinja").render(
        command=command,
        verdict=str(headline),
        is_fault=not getattr(result, "ok", True),
        warnings=[*faults, *result.warnings],
        summary=list(map(_for_template, parts[:split])),
        pictures=list(pictures_of(result)),
        details=list(map(_for_template, parts[split:])),
        notes=result.notes,
        recipe=getattr(result, "recipe", None),
        receipt=receipt and facts(_receipt_facts(receipt)),
    )


def chart_for_card(result: Result) -> bytes | None:
    """The first plot of a result's page, as an SVG file."""
    picture = next((one for one in pictures_of(result) if isinstance(one, charts.Plot)), None)
    return _template("chart.svg.jinja").render(picture=picture).encode() if picture else None


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, finalize=_as_text)
    environment.globals["box"] = charts
    return environment.get_template(name)


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _for_template(part: RenderableType) -> Facts | Table | list[tuple[str, str]]:
    """A line of text becomes its runs of one style."""
    if isinstance(part, Facts | Table):
        return part
    line = part if isinstance(part, Text) else Text(str(part))
    edges = sorted({0, len(line), *(edge for span in line.spans for edge in (span.start, span.end))})
    return [
        (
            line.plain[start:end],
            str(next((span.style for span in line.spans if span.start <= start < span.end), line.style)),
        )
        for start, end in pairwise(edges)
    ]


def _receipt_facts(receipt: Receipt) -> Iterator[tuple[str, str | None]]:
    for recorded in receipt.inputs:
        source = short_name(recorded.source)
        yield recorded.role, f"{source} at {recorded.revision}" if recorded.revision else source
    options = {name: value for name, value in receipt.options.items() if value and not name.startswith("recipe")}
    options = PublicNames({}).in_json(options)
    yield "options", ", ".join(f"{name} {value}" for name, value in options.items())
    yield "files", wording.listing((f"{name} ({wording.size(file.size)})" for name, file in receipt.files.items()), 12)
    if execution := receipt.execution:
        nodes = [wording.count(len(execution.nodes), "Ray node")] if execution.nodes else []
        yield "ran on", ", ".join([execution.device, *nodes])
    yield "version", f"regraft {receipt.regraft}"
