"""What a GGUF says about itself: its name, lineage and licence, and how to sample from it."""

import math
import re
from collections.abc import Sequence

import numpy as np

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.checkpoint.lineage import HUB, header_of, in_short, lineage_of
from regraft.exporting.gguf.export import GgufExport
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.gguf.vocabulary import PREFIX

NAME = "general.name"
SAMPLING = "general.sampling."
_SAMPLERS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_PHI3 = re.compile(r"(phi)-?(3)", re.IGNORECASE)
_MODERN_BERT = re.compile(r"(modern)-(bert)", re.IGNORECASE)
_NEVER_STRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def about_fields(export: GgufExport, name: str | None, sources: Sequence[Source]) -> Metadata:
    """None of these keys changes what the model computes, and no folder's name is among them."""
    checkpoint, lineage, size = export.checkpoint, lineage_of(sources, "quantized"), _size_label(export.elements)
    own = (sources[0].location.hub_id or header_of(sources[0]).get(NAME)) if len(sources) == 1 else None
    name = name or (own.rpartition("/")[2] if isinstance(own, str) else f"{export.fields[ARCHITECTURE].title()} {size}")
    licences, licence_name, licence_link = in_short(lineage.licences)
    fields: Metadata = {
        NAME: _harmless(name, checkpoint, export.fields),
        "general.size_label": size,
        "general.license": " AND ".join(licences),
        "general.license.name": licence_name,
        "general.license.link": licence_link,
        "general.languages": list(lineage.languages),
        "general.base_model.count": len(lineage.base_models),
    }
    for number, hub_id in enumerate(lineage.base_models):
        organization, _, model = hub_id.rpartition("/")
        known = {"name": model, "organization": organization, "repo_url": HUB + hub_id}
        fields |= {f"general.base_model.{number}.{key}": value for key, value in known.items()}
    return {key: value for key, value in fields.items() if value} | _sampling_fields(checkpoint)


def _size_label(weights: int) -> str:
    """As in 135M and 1.7B."""
    power = min(int(math.log10(max(weights, 1000))) // 3, 4)
    number = weights / 1000**power
    return f"{round(number, 1) if number < 10 else round(number):g}{' KMBT'[power]}"


def _harmless(name: str, checkpoint: Checkpoint, fields: Metadata) -> str:
    """A name under which llama.cpp splits text as the model's tokenizer does.

    It drops the white space after a special token if the name has `phi3` or `phi-3`, and before `[MASK]` if it has
    `modern-bert`. No key says so.
    """
    name = _MODERN_BERT.sub(r"\1 \2", name)
    if not _strips_after_special_tokens(checkpoint, fields):
        return _PHI3.sub(r"\1 \2", name)
    return name if _PHI3.search(name) else f"{name} (Phi-3)"


def _sampling_fields(checkpoint: Checkpoint) -> Metadata:
    """llama.cpp starts from these. transformers follows most of them only with `do_sample`."""
    generation = checkpoint.json(sidefiles.GENERATION_CONFIG)
    names = (_SAMPLERS if generation.get("do_sample") else {}) | {"repetition_penalty": "penalty_repeat"}
    fields = {key: value for key, value in header_of(checkpoint.sources[0]).items() if key.startswith(SAMPLING)}
    for stated, key in names.items():
        if isinstance(value := generation.get(stated), int | float) and abs(value) < 2**31:
            fields[SAMPLING + key] = np.int32(value) if key == "top_k" else float(value)
    return fields


def _strips_after_special_tokens(checkpoint: Checkpoint, fields: Metadata) -> bool:
    """llama.cpp fails to load a Phi-3 that lacks one of the tokens which it looks up."""
    if not {"</s>", *_NEVER_STRIPPED} <= set(fields.get(f"{PREFIX}tokens", ())):
        return False
    if header := header_of(checkpoint.sources[0]):
        return bool(_PHI3.search(str(header.get(NAME))))
    listed = checkpoint.json(sidefiles.TOKENIZER_CONFIG).get("added_tokens_decoder")
    added = listed.values() if isinstance(listed, dict) else checkpoint.json("tokenizer.json").get("added_tokens") or ()
    strips = {one.get("content"): bool(one.get("rstrip")) for one in added if isinstance(one, dict)}
    # The markers of a chat's turns decide. Tokens that a fine-tune added seldom strip, and may outnumber them.
    template = checkpoint.chat_templates.get("default", "")
    counted = [token for token in strips if token not in _NEVER_STRIPPED]
    counted = [token for token in counted if str(token) in template] or counted
    return 2 * sum(strips[token] for token in counted) > len(counted)
