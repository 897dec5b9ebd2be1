"""A page leads with a verdict and one picture. The terminal's summary and tables follow, and any further pictures."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import jinja2
from markupsafe import Markup
from rich.console import RenderableType
from rich.text import Text

from regraft import wording
from regraft.formats.local_paths import PublicNames, short_name
from regraft.formats.receipt import Receipt
from regraft.quantizing.results import QuantizeResult
from regraft.results import Result
from regraft.views import View
from regraft.views.pages import charts
from regraft.views.pages.fit_pictures import divergence_against_size
from regraft.views.pages.pictures import pictures_of
from regraft.views.pages.verdicts import Verdict, verdict_of
from regraft.views.text import Facts, Table, TerminalOnly, Wrote, facts, printable

MARK = '<meta name="generator" content="regraft">'


def render(result: Result, view: View, command: str, receipt: Receipt | None, faults: Sequence[str]) -> str:
    """`faults` are the ways in which a folder no longer is what its receipt describes."""
    headline, *parts = (part for part in view(result) if part and not isinstance(part, TerminalOnly))
    verdict = Verdict() if getattr(result, "dry_run", False) else verdict_of(result)
    summary = []
    if parts and isinstance(parts[0], Facts):
        summary, parts = parts[0].rows, parts[1:]
    if verdict.headline and isinstance(headline, Wrote):
        summary = [("wrote", f"{headline.output}: {headline.contents}"), *summary]
    pictures = list(pictures_of(result))
    return _template("page.html.jinja").render(
        command=command,
        headline=verdict.headline or str(headline),
        verdict=verdict,
        warnings=[*faults, *result.warnings],
        summary=Facts(summary),
        pictures=[picture for picture in pictures if not isinstance(picture, charts.SideBySide)],
        wide_pictures=[picture for picture in pictures if isinstance(picture, charts.SideBySide)],
        details=list(map(_for_template, parts)),
        notes=result.notes,
        recipe=getattr(result, "recipe", None),
        receipt=receipt and facts(_receipt_facts(receipt)),
    )


def chart_for_card(result: QuantizeResult) -> bytes | None:
    """The files' divergence against their size, as an SVG file."""
    drawn = divergence_against_size(result)
    return _template("chart.svg.jinja").render(picture=drawn[0]).encode() if drawn else None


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


def _options(options: Mapping[str, object], within: str = "") -> Iterator[str]:
    """A line for each that is set. The recipe has a section of its own."""
    for key, value in options.items():
        name = within + key.replace("_", " ")
        if not value or key.startswith("recipe"):
            continue
        if isinstance(value, Mapping):
            yield from _options(value, f"{name} ")
        elif key == "shard_size" and isinstance(value, int):
            yield f"{name}: {wording.size(value)}"
        elif isinstance(value, list):
            yield f"{name}: {', '.join(map(str, value))}"
        else:
            yield name if value is True else f"{name}: {value}"


def _receipt_facts(receipt: Receipt) -> Iterator[tuple[str, str | None]]:
    for recorded in receipt.inputs:
        source = short_name(recorded.source)
        yield recorded.role, f"{source} at {recorded.revision}" if recorded.revision else source
    yield "options", "\n".join(_options(PublicNames({}).in_json(receipt.options)))
    yield "files", wording.listing((f"{name} ({wording.size(file.size)})" for name, file in receipt.files.items()), 12)
    if execution := receipt.execution:
        nodes = [wording.count(len(execution.nodes), "Ray node")] if execution.nodes else []
        yield "ran on", ", ".join([execution.device, *nodes])
    yield "version", f"regraft {receipt.regraft}"
