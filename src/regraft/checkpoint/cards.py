"""Writing a model card: the Hub's metadata, a title, and the licences."""

import re
from collections.abc import Iterable, Sequence

import yaml

from regraft.checkpoint.lineage import HUB, Licence, Lineage, in_short
from regraft.formats.jsonfiles import Json

RECEIPT_LINE = "`regraft.json` is its receipt: `regraft verify` checks the files against it"


def card(title: str, lineage: Lineage, tags: Sequence[str], library: str | None, sections: Iterable[str]) -> bytes:
    """Each of `sections` is a block of Markdown."""
    metadata = _licence_fields(lineage.licences) | {
        "base_model": list(lineage.base_models),
        "base_model_relation": lineage.relation,
        "language": list(lineage.languages),
        "pipeline_tag": lineage.task,
        "library_name": library,
        "tags": [*tags, "regraft"],
    }
    blocks = [f"---\n{_as_yaml(metadata)}---", f"# {title}", *sections, *_licence_section(lineage.licences)]
    return ("\n\n".join(blocks) + "\n").encode(errors="replace")


def with_licences(written: bytes, licences: Sequence[Licence]) -> bytes:
    """Someone's own card, with these licences if its metadata names none."""
    metadata = re.match(rb"(?:\xef\xbb\xbf)?(---\r?\n)(\w.*?\n)---", written, re.DOTALL)
    if not (metadata and licences) or re.search(rb"(?m)^license", metadata[2]):
        return written
    return metadata[1] + _as_yaml(_licence_fields(licences)).encode() + written[metadata.end(1) :]


def joined(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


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


def _licence_fields(licences: Sequence[Licence]) -> Json:
    ids, name, link = in_short(licences)
    return {"license": ids[0] if len(ids) == 1 else ids, "license_name": name, "license_link": link}


def _as_yaml(metadata: Json) -> str:
    return yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)


def _licence_section(licences: Sequence[Licence]) -> list[str]:
    names = [f"[{one.name or one.id}]({one.link})" if one.link else one.name or one.id for one in licences]
    if len(names) > 1:
        return ["## Licence", f"The licences of all that it was made from apply: {', '.join(names)}."]
    return ["## Licence", f"It has the licence of what it was made from: {names[0]}."] if names else []


def _fence(content: str, least: int) -> str:
    """Return more backticks than the content has in a row, so that it stays text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
