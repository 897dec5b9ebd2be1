"""A model's token-indexed tensors, each seen as a matrix with a row for each token, and statistics of their rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section, vocab_size, with_field, with_vocab_size
from regraft.engine.job import Job, runs_of
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json
from regraft.models.classes import Classes
from regraft.models.roles import token_tables
from regraft.models.view import ModelView, view_of
from regraft.models.vocabulary import Vocabulary
from regraft.tensors.derived import axis_moved, part_of
from regraft.tensors.names import split_component
from regraft.tensors.reader import Reader
from regraft.tensors.rows import gather_rows
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec
from regraft.tensors.value import Value, as_bytes, as_tensor
from regraft.vocab.matching import Ids


@dataclass(frozen=True)
class Inline(Value):
    """A small tensor that travels inside the job, so that a journal knows it again."""

    content: bytes

    @classmethod
    def of(cls, tensor: Tensor) -> "Inline":
        return cls(Spec.of(tensor), as_bytes(tensor).tobytes())

    def read(self, reader: Reader, span: range) -> Tensor:
        return as_tensor(np.frombuffer(self.content, np.uint8).copy(), self)[span.start : span.stop]


@dataclass(frozen=True)
class TokenMatrix:
    value: Value
    axis: int
    predicts: bool = False
    """Whether it is a part of the head."""

    @property
    def rows(self) -> int:
        return self.value.spec.shape[self.axis]

    @property
    def matrix(self) -> Value:
        width = self.value.spec.numel // max(self.rows, 1)
        return part_of(axis_moved(self.value, self.axis, 0), 0, (self.rows, width))

    def shape_for(self, rows: int) -> tuple[int, ...]:
        shape = self.value.spec.shape
        return (*shape[: self.axis], rows, *shape[self.axis + 1 :])

    def from_matrix(self, matrix: Value) -> Value:
        shape = self.value.spec.shape
        tokens_first = part_of(matrix, 0, (matrix.spec.shape[0], *shape[: self.axis], *shape[self.axis + 1 :]))
        return axis_moved(tokens_first, 0, self.axis)


@dataclass(frozen=True, eq=False)
class TokenModel:
    """A model, and which of its tensors are indexed by token."""

    view: ModelView
    tables: dict[str, TokenMatrix]
    """By their names in memory, the embedding first. Tied names have equal values."""

    @classmethod
    def of(cls, runner: Runner, classes: Classes, checkpoint: Checkpoint) -> "TokenModel":
        """The class decides, if there is one: a table is what grows with `vocab_size`."""
        architecture = classes.own(checkpoint)
        view = view_of(runner, checkpoint, architecture)
        tensors = tensors_of(view)
        by_header = {architecture.renamed(table.name) or table.name: table for table in token_tables(checkpoint)}
        axes = {name: table.axis for name, table in by_header.items()}
        axes |= {alias: axes[source] for alias, source in view.ties.items() if source in axes}
        if not architecture.unchecked and (stated := vocab_size(checkpoint.config)):
            larger = classes.like(checkpoint.with_config(resized(checkpoint.config, stated + 1)), architecture)
            grown = {
                name: axis
                for name, shape in architecture.shapes.items()
                for axis, (old, new) in enumerate(zip(shape, larger.shapes.get(name, shape), strict=False))
                if old != new and name in tensors and not larger.unchecked
            }
            axes = grown | {name: axis for name, axis in axes.items() if not grown or name not in architecture.shapes}
        embeddings = (name for name, table in by_header.items() if table.role == "embedding")
        embedding = next((name for name in (f"{architecture.embedding}.weight", *embeddings) if name in axes), None)
        if embedding is None:
            raise RegraftError(f"{checkpoint.label} has no token embedding, so it cannot take a tokenizer.")
        heads = {f"{architecture.head}.weight", *(name for name, table in by_header.items() if table.role == "head")}
        tables = {
            name: TokenMatrix(tensors[name], axes[name], predicts=name in heads or name.endswith("bias"))
            for name in (embedding, *axes)
        }
        return cls(view, tables)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.view.checkpoint

    @property
    def embedding(self) -> TokenMatrix:
        return next(iter(self.tables.values()))

    def name_in_memory(self, key: str) -> str:
        return self.view.architecture.renamed(key) or key

    @property
    def generates(self) -> bool:
        model = self.view.architecture.model
        return model is not None and bool(model.can_generate())

    @cached_property
    def distinct(self) -> dict[str, TokenMatrix]:
        """The tables without their tied aliases."""
        first: dict[Value, str] = {}
        return {name: table for name, table in self.tables.items() if first.setdefault(table.value, name) == name}


def tensors_of(view: ModelView) -> dict[str, Value]:
    """What the class loads, and whatever else is stored but stale buffers."""
    extra = view.extra
    return {**view.tensors, **extra}


def resized(config: Json, rows: int) -> Json:
    """The config with every table of the text model at this length, Gemma's per-layer one included."""
    changed = with_vocab_size(config, rows)
    fields = [field for field, size in text_section(changed).items() if field.startswith("vocab_size") and size != rows]
    for field in fields if vocab_size(config) or not config else ["vocab_size"]:
        changed = with_field(changed, field, rows)
    return changed


def with_components_resized(model: Checkpoint, base: TokenModel, rows: int) -> Checkpoint:
    """A component's config has its own names for the size of a table, such as `out_features`."""

    def changed(section: Json, old: int) -> Json:
        return {
            field: changed(value, old) if isinstance(value, dict) else rows if value == old else value
            for field, value in section.items()
        }

    files = dict(model.files)
    for name, table in base.tables.items():
        config = str(PurePosixPath(split_component(name)[0] or "").parent / sidefiles.CONFIG)
        if config != sidefiles.CONFIG and config in files:
            files[config] = dump_json(changed(model.json(config), table.rows))
    return replace(model, files=files)


def read_rows(reader: Reader, matrix: Value, rows: range | Ids) -> Tensor:
    """Some rows, in their stored dtype and on the CPU."""
    width = matrix.spec.shape[1]
    if not isinstance(rows, range):
        matrix, rows = gather_rows([matrix], rows), range(len(rows))
    return matrix.read(reader, range(rows.start * width, rows.stop * width)).view(len(rows), width).cpu()


def row_blocks(matrix: Value) -> list[range]:
    rows, width = matrix.spec.shape
    step = max(BLOCK_ELEMENTS // width, 1)
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def row_batches(matrix: Value) -> list[tuple[tuple[range, ...], int]]:
    """The blocks of rows that make up each job, and their size in bytes."""
    row_bytes = matrix.spec.shape[1] * matrix.spec.itemsize
    return [(batch, sum(map(len, batch)) * row_bytes) for batch in runs_of(row_blocks(matrix))]


_NEVER_IN_UTF8 = {bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}
_FEWEST_IDLE, _MOST_IDLE = 3, 32
VANISHED = 0.02
"""A share of the usual norm. Weight decay shrinks a row that gets no gradient."""
_CLUSTERED = 0.15
"""In a head, all tokens that never occur are pushed to one place. This is a share of the usual distance from it."""


@dataclass(frozen=True, eq=False)
class RowStatistics:
    norms: NDArray[np.float32]
    mean: Tensor
    """The mean of the rows that have a token."""
    usual: float
    """The median norm."""
    untrained: NDArray[np.bool_]

    @property
    def vanished(self) -> NDArray[np.bool_]:
        return self.norms <= VANISHED * self.usual


def statistics_of(runner: Runner, base: TokenModel, vocabulary: Vocabulary) -> dict[Value, RowStatistics]:
    floats = (table for table in base.distinct.values() if table.value.spec.is_float)
    return {table.value: row_statistics(runner, table.matrix, vocabulary) for table in floats}


def row_statistics(runner: Runner, matrix: Value, vocabulary: Vocabulary) -> RowStatistics:
    rows = matrix.spec.shape[0]
    used = min(rows, vocabulary.size)
    idle = (
        [index for index in range(used) if vocabulary.meanings[index] in _NEVER_IN_UTF8],
        [index for index in range(used) if vocabulary.is_reserved(index)],
        range(used, rows),
    )
    samples = tuple(tuple(ids[-_MOST_IDLE:]) for ids in idle if len(ids) >= _FEWEST_IDLE)
    jobs = [Job(_scan_rows, (matrix, blocks, used, samples), nbytes) for blocks, nbytes in row_batches(matrix)]
    norms, distances, sums = map(np.concatenate, zip(*runner.run("Reading rows", jobs), strict=True))
    mean = sums.sum(0) / used
    usual = float(np.median(norms[:used][norms[:used] > 0])) if norms[:used].any() else 0.0
    untrained = (norms <= VANISHED * usual) | (distances < _CLUSTERED * np.median(distances[:used]))
    return RowStatistics(norms, torch.from_numpy(mean).float(), usual, untrained)


def _scan_rows(
    reader: Reader, matrix: Value, blocks: tuple[range, ...], used: int, samples: tuple[tuple[int, ...], ...]
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float64]]:
    """Each row's norm and its distance from where idle rows lie, and the sum of the rows that are used."""
    idle = [read_rows(reader, matrix, np.array(ids)).float().median(0).values for ids in samples]
    # Small results made between the blocks would split up the heap, until each block took memory of its own.
    norms, distances = np.full((2, sum(map(len, blocks))), np.inf, np.float32)
    total = torch.zeros(1, matrix.spec.shape[1], dtype=torch.float64)
    for block in blocks:
        rows = read_rows(reader, matrix, block).float()
        inside = slice(block.start - blocks[0].start, block.stop - blocks[0].start)
        norms[inside] = rows.norm(dim=1).numpy()
        for place in idle:
            distances[inside] = np.minimum(distances[inside], (rows - place).norm(dim=1).numpy())
        total += rows[: max(used - block.start, 0)].sum(0)
    return norms, distances, total.numpy()
