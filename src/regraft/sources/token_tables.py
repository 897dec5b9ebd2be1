"""Which tensors are indexed by token, from headers and the config alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from regraft.store.checkpoint import Checkpoint
from regraft.store.jsonfiles import Json
from regraft.store.names import is_inner

Role = Literal["embedding", "head", "other"]

_EMBEDDING = re.compile(r"(^|\.)(wte|shared|emb|embed|embed_in|embed_tokens|((word|tok|token)_)?embeddings?)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|output|output_layer|decoder|proj_out|vocab_projector)\.weight$")
_BY_TOKEN = re.compile(r"embed_tokens|lm_head|vocab_projector|logits_bias|predictions\.(decoder\.)?bias")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder")
# Fused layers are a few times as wide as a size in the config.
_MULTIPLES = (1, 2, 3, 4)


@dataclass(frozen=True)
class Table:
    """A tensor with an entry for each token."""

    name: str
    """On disk."""
    axis: int
    rows: int
    role: Role
    """A model has at most one `embedding` and one `head`. A stored copy of either, or a bias, is `other`."""


def text_section(config: Json) -> Json:
    """The part of a config that describes the text model."""
    parts = (config.get(key) for key in _TEXT_SECTIONS)
    return next((part for part in parts if isinstance(part, dict) and "vocab_size" in part), config)


def vocab_size(config: Json) -> int | None:
    size = text_section(config).get("vocab_size")
    return size if type(size) is int else None


def with_vocab_size(config: Json, rows: int) -> Json:
    """The config with every field that stated the old number of rows stating the new one."""
    old = vocab_size(config)

    def changed(section: Json) -> Json:
        return {
            key: changed(value) if isinstance(value, dict) else rows if _is_size(key) and value == old else value
            for key, value in section.items()
        }

    return config if old is None else changed(config)


def token_tables(checkpoint: Checkpoint) -> list[Table]:
    """The embedding, then the head if it is stored, then the rest.

    A tensor counts if it is as long as the vocabulary. Where that could be chance, because the config has the same
    number for something else, its name must say so too.
    """
    shapes = {name: value.spec.shape for name, value in checkpoint.tensors.items()}
    stated = vocab_size(checkpoint.config)

    def best(pattern: re.Pattern[str]) -> str | None:
        named = [name for name, shape in shapes.items() if len(shape) == 2 and pattern.search(name)]
        fitting = [name for name in named if shapes[name][0] == stated] or [n for n in named if not is_inner(n)]
        return min(fitting, key=lambda name: (is_inner(name), -shapes[name][0], name.count(".")), default=None)

    main: dict[str | None, Role] = {best(_EMBEDDING): "embedding", best(_HEAD): "head"}
    tables = [Table(name, 0, shapes[name][0], role) for name, role in main.items() if name]
    sizes = {size for key, size in text_section(checkpoint.config).items() if _is_size(key) and type(size) is int}
    sizes |= {table.rows for table in tables if table.role == "embedding" or _BY_TOKEN.search(table.name)}
    tables = [table for table in tables if table.rows in sizes]
    by_chance = {size * multiple for size in _other_sizes(checkpoint.config) for multiple in _MULTIPLES}
    for name, shape in shapes.items():
        is_named = any(pattern.search(name) for pattern in (_BY_TOKEN, _EMBEDDING, _HEAD))
        axes = [axis for axis, size in enumerate(shape) if size in sizes and (is_named or size not in by_chance)]
        if axes and name not in main:
            tables.append(Table(name, axes[0], shape[axes[0]], "other"))
    if "embedding" not in (table.role for table in tables):  # Under a name that we do not know, it is the one matrix.
        matrices = [table for table in tables if table.role == "other" and len(shapes[table.name]) == 2]
        if len(matrices) == 1 and matrices[0].axis == 0:
            tables = [replace(matrices[0], role="embedding"), *(table for table in tables if table not in matrices)]
    return tables


def _is_size(field: str) -> bool:
    return "vocab_size" in field and not re.match("type_|audio_|image_|vision_", field)


def _other_sizes(section: Json) -> Iterator[int]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _other_sizes(value)
        elif type(value) is int and not _is_size(key) and "token_i" not in key:
            yield value
