"""Writing a model card: the Hub's metadata, a title, and the licences."""

import re
from collections.abc import Iterable, Sequence

import yaml

from regraft.checkpoint.lineage import HUB, Licence, Lineage
from regraft.formats.jsonfiles import Json

RECEIPT_LINE = "`regraft.json` is its receipt: `regraft verify` checks the files against it"


def card(title: str, lineage: Lineage, tags: Sequence[str], library: str | None, sections: Iterable[str]) -> bytes:
    """Each of `sections` is a block of Markdown."""
    special = next((licence for licence in lineage.licences if licence.name or licence.link), Licence(""))
    ids = list(dict.fromkeys(licence.id for licence in lineage.licences))
    metadata: Json = {
        "license": ids[0] if len(ids) == 1 else ids,
        "license_name": special.name,
        "license_link": special.link,
        "base_model": list(lineage.base_models),
        "base_model_relation": lineage.relation,
        "language": list(lineage.languages),
        "pipeline_tag": lineage.task,
        "library_name": library,
        "tags": [*tags, "regraft"],
    }
    front = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    blocks = [f"---\n{front}---", f"# {title}", *sections, *_licence_section(lineage.licences)]
    return ("\n\n".join(blocks) + "\n").encode(errors="replace")


def hub_link(hub_id: str) -> str:
    return f"[{hub_id}]({HUB}{hub_id})"


def code(content: str) -> str:
    fence, line = _fence(content, 1), " ".join(content.splitlines())
    return f"{fence} {line} {fence}" if "`" in content else f"`{line}`"


def code_block(content: str, language: str) -> str:
    fence = _fence(content, 3)
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *rows))


def _licence_section(licences: Sequence[Licence]) -> list[str]:
    names = [f"[{one.name or one.id}]({one.link})" if one.link else one.name or one.id for one in licences]
    if len(names) > 1:
        return ["## Licence", f"The licences of all that it was made from apply: {', '.join(names)}."]
    return ["## Licence", f"It has the licence of what it was made from: {names[0]}."] if names else []


def _fence(content: str, least: int) -> str:
    """Return more backticks than the content has in a row, so that it stays text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
