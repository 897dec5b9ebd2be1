"""Models that count positions from the pad token's id, as RoBERTa does. When that id moves, their position rows do."""

from collections.abc import Iterator

import numpy as np

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_field, with_field
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.models.architecture import Architecture
from regraft.models.classes import Classes
from regraft.models.view import ModelView
from regraft.tensors.derived import part_of
from regraft.tensors.rows import ZERO, gather_rows
from regraft.tensors.value import Value
from regraft.vocab.results import Check
from regraft.vocab.row_checks import same_tensor, unchecked

POSITIONS = "positions"
LENGTH_FIELD = "max_position_embeddings"


def position_offsets(architecture: Architecture) -> dict[str, int]:
    """Each table of positions that starts after a pad id, with that id. A computed table is named too."""
    modules = architecture.model.named_modules() if architecture.model is not None else ()
    return {
        f"{name}.weight": module.padding_idx
        for name, module in modules
        if "position" in name and getattr(module, "padding_idx", None) is not None
    }


def moved_tables(base: ModelView, output: Checkpoint) -> dict[str, int]:
    """The base's `position_offsets`, if the output has another pad id."""
    return position_offsets(base.architecture) if _pad(output) != _pad(base.checkpoint) else {}


def shift_positions(classes: Classes, base: ModelView, output: Checkpoint) -> tuple[Checkpoint, dict[str, Value]]:
    """The output's config and the tables, by their names in memory, under which each position keeps its row.

    The tables change in length too, so that the model reads as many tokens as before.
    """
    offsets, pad, length = moved_tables(base, output), _pad(output), text_field(output.config, LENGTH_FIELD)
    if not offsets or pad is None or not isinstance(length, int):
        return output, {}
    shift = pad - next(iter(offsets.values()))
    longer = output.with_config(with_field(output.config, LENGTH_FIELD, length + shift))
    built, tables = classes.like(longer, base.architecture), {}
    for name in offsets:
        if name not in base.tensors or position_offsets(built).get(name) != pad:
            return output, {}
        picks = np.arange(-shift, base.tensors[name].spec.shape[0])
        tables[name] = gather_rows([base.tensors[name]], picks.clip(0), np.where(picks < 0, ZERO, 0))
    return longer, tables


def check_positions(runner: Runner, base: ModelView, output: ModelView) -> Iterator[Check]:
    """There is nothing to check unless the pad id has moved."""
    pad = _pad(output.checkpoint)
    for name, old in moved_tables(base, output.checkpoint).items():
        cause = f"the model counts positions from pad_token_id, which was {old} and is now {pad}"
        is_stored = name in base.tensors and name in output.tensors
        if pad is None or not is_stored or position_offsets(output.architecture).get(name) != pad:
            yield Check(name=POSITIONS, status="fail", message=f"{cause}, and its class cannot make up for that")
        elif _same_rows(runner, base.tensors[name], old, unchecked(output.tensors[name]), pad):
            yield Check(name=POSITIONS, status="pass", message="its rows have moved with pad_token_id", tensor=name)
        else:
            yield Check(name=POSITIONS, status="fail", message=f"{cause}, but its rows did not follow", tensor=name)


def _same_rows(runner: Runner, base: Value, base_first: int, output: Value, output_first: int) -> bool:
    """Whether two tables agree from these rows on, as far as both go."""
    width = base.spec.shape[1]
    rows = min(base.spec.shape[0] - base_first, output.spec.shape[0] - output_first)
    if output.spec.shape[1:] != (width,) or rows < 1:
        return False
    pair = part_of(base, base_first * width, (rows, width)), part_of(output, output_first * width, (rows, width))
    return runner.run("Comparing positions", [Job(same_tensor, pair, pair[0].spec.nbytes)])[0]


def _pad(checkpoint: Checkpoint) -> int | None:
    pad = text_field(checkpoint.config, "pad_token_id")
    return pad if type(pad) is int else None
