"""Where a model comes from and on which terms, as its inputs' cards and GGUF headers state it."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import yaml

from regraft.checkpoint import allowlist, sidefiles
from regraft.checkpoint.checkpoint import Source
from regraft.checkpoint.folders import ADAPTER_CONFIG, GGUF_SUFFIX
from regraft.checkpoint.locations import exists
from regraft.formats.jsonfiles import Json
from regraft.formats.local_paths import short_name

HUB = "https://huggingface.co/"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_MOST_READ = 200_000
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_WORD = re.compile(r"\w[\w .+-]{0,79}")
_LINK = re.compile(r"https?://[^\s<>()\[\]@]{1,300}")
_SAYS_NOTHING = {
    *("checkpoint", "checkpoints", "ckpt", "step", "epoch", "run", "runs", "final", "last", "best", "merge", "merged"),
    *("out", "output", "outputs", "results", "model", "models", "weights", "saved", "tmp", "tuned", "base", "adapter"),
    *("lora", "hf", "pytorch", "recipe", "config"),
}


class Licence(NamedTuple):
    id: str
    """The Hub's, such as `apache-2.0`. With `other`, the name and the link tell which."""
    name: str | None = None
    link: str | None = None


@dataclass(frozen=True)
class Lineage:
    base_models: tuple[str, ...] = ()
    """The nearest ancestors that are on the Hub."""
    relation: str | None = None
    """To those, in the Hub's words: `quantized`, `finetune`, `merge` or `adapter`."""
    licences: tuple[Licence, ...] = ()
    languages: tuple[str, ...] = ()
    task: str | None = None
    """The Hub's `pipeline_tag`."""


def lineage_of(sources: Iterable[Source], relation: str) -> Lineage:
    """The lineage of what is made from these. It has this `relation` only to a lone input that is itself on the Hub."""
    parents = [source for source in sources if source.weights]
    stated = list(map(stated_by, parents))
    ids: list[str] = []
    for source, own in zip(parents, stated, strict=True):
        # An adapter's card names the base, which may be a copy of the one that is listed already.
        is_listed = ids and ADAPTER_CONFIG in source.files
        ids += [source.location.hub_id] if source.location.hub_id else () if is_listed else own.base_models
    if len(base_models := _distinct(ids)) > 1:
        relation = "merge"
    elif len(parents) != 1 or not (parents[0].location.hub_id or stated[0].relation == "quantized"):
        relation = "finetune"
    return Lineage(
        base_models,
        relation if base_models else None,
        tuple(dict.fromkeys(licence for own in stated for licence in own.licences)),
        _distinct(language for own in stated for language in own.languages),
        next((own.task for own in stated if own.task), None),
    )


def stated_by(source: Source) -> Lineage:
    """What one input says of itself. Only values of the expected forms are taken, since they leave with an output."""
    stated = _in_header(source) or _in_card(source)
    licences = [Licence(name) for name in _matching(stated.get("license"), _WORD)]
    name, link = next(iter(_matching(stated.get("license_name"), _WORD)), None), _link(source, stated)
    if licences:  # The name and the link are those of a licence that the Hub has no id for.
        at = next((at for at, licence in enumerate(licences) if licence.id == "other"), 0)
        licences[at] = Licence(licences[at].id, name, link if name or licences[at].id == "other" else None)
    return Lineage(
        tuple(filter(is_hub_id, _matching(stated.get("base_model"), _HUB_ID))),
        next(iter(_matching(stated.get("base_model_relation"), _WORD)), None),
        tuple(licences),
        _matching(stated.get("language"), _WORD),
        next(iter(_matching(stated.get("pipeline_tag"), _WORD)), None),
    )


def for_adapter(sources: Iterable[Source], base: object) -> Lineage:
    """An adapter fits only the base that it names, and no ancestor of that."""
    base_models = (base,) if isinstance(base, str) and is_hub_id(base) else ()
    return replace(lineage_of(sources, "adapter"), base_models=base_models, relation="adapter" if base_models else None)


def in_short(licences: Sequence[Licence]) -> tuple[list[str], str | None, str | None]:
    """Metadata has room for every id, and for one name and link."""
    special = next((licence for licence in licences if licence.name or licence.link), Licence(""))
    return list(_distinct(licence.id for licence in licences)), special.name, special.link


def is_hub_id(name: str) -> bool:
    """A trainer writes a relative path where it would write the id."""
    return bool(_HUB_ID.fullmatch(name)) and not exists(name)


def name_of(source: Source) -> str | None:
    """What a person would call an input. None if its path has only such words as `final` and `checkpoint-500`."""
    path = PureWindowsPath(source.location.hub_id or short_name(source.location.label))
    parts = [re.sub(r"\.(gguf|safetensors|bin|ya?ml)$", "", part) for part in reversed(path.parts)]
    telling = (part for part in parts if set(re.findall(r"[^\W\d_]+", part.lower())) - _SAYS_NOTHING)
    return next(filter(_WORD.fullmatch, telling), None)


def names_of(sources: Iterable[Source]) -> tuple[str, ...]:
    return _distinct(filter(None, map(name_of, sources)))


def header_of(source: Source) -> Json:
    """A GGUF's keys. Any other input has none."""
    first = next((content for file, content in source.weights.items() if file.endswith(GGUF_SUFFIX)), None)
    return getattr(first, "fields", {})


def _in_card(source: Source) -> Json:
    """The card beside a lone file may be about anything, unless both came from the Hub."""
    location = source.location
    if not (location.path.is_dir() or location.revision or source.files.keys() & {sidefiles.CONFIG, ADAPTER_CONFIG}):
        return {}
    with (
        suppress(OSError, yaml.YAMLError, ValueError, RecursionError),
        (location.folder / sidefiles.CARD).open(encoding="utf-8-sig", errors="replace") as card,
    ):
        if (found := _FRONT_MATTER.match(card.read(_MOST_READ))) and isinstance(data := yaml.safe_load(found[1]), dict):
            return data
    return {}


def _in_header(source: Source) -> Json:
    """Under the names that a card has. It is empty if the header names no licence and no base."""
    fields = header_of(source)
    urls = [value for key, value in fields.items() if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key)]
    if not (urls or "general.license" in fields):
        return {}
    return {
        "license": str(fields.get("general.license", "")).split(" AND "),
        "license_name": fields.get("general.license.name"),
        "license_link": fields.get("general.license.link"),
        "base_model": [str(url).removeprefix(HUB) for url in urls],
        "base_model_relation": fields.get("general.name") == fields.get("general.base_model.0.name") and "quantized",
        "language": fields.get("general.languages"),
    }


def _link(source: Source, stated: Json) -> str | None:
    """A link to a file beside the card leads to the same text only from that repository."""
    link, repository = stated.get("license_link"), source.location.hub_id
    if isinstance(link, str) and allowlist.is_licence(link := link.removeprefix("./")):
        return f"{HUB}{repository}/blob/main/{link}" if repository else link
    return next(iter(_matching(link, _LINK)), None)


def _matching(value: Any, form: re.Pattern[str]) -> tuple[str, ...]:
    values: Sequence[Any] = value if isinstance(value, list) else [value]
    return _distinct(one for one in values if isinstance(one, str) and form.fullmatch(one))


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))
