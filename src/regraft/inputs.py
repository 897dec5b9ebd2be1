"""Opening the arguments of a command. Nothing here imports torch until an adapter has to be applied."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.adapters.adapter import Adapter, is_adapter
from regraft.adapters.reading import read_adapter
from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.checkpoint.dequantize import is_gguf
from regraft.checkpoint.folders import open_checkpoint
from regraft.checkpoint.locating import locate
from regraft.checkpoint.locations import split_stack
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.models.opening import model_in
from regraft.options import MODEL_READERS, PathLike

if TYPE_CHECKING:
    from regraft.models.classes import Classes
    from regraft.workspace import Workspace


@dataclass(frozen=True)
class Model:
    """A MODEL argument, opened: a checkpoint, and the adapters to apply to it."""

    label: str
    base: Checkpoint
    adapters: tuple[Adapter, ...]
    any_base: bool
    is_merge: bool = False
    """Whether `base` is a recipe's result. Its sources are then the recipe, and those of its parents."""
    base_as: str | None = None
    """How bitsandbytes rounded the base that the first adapter was trained on, if the user has said so."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.base.sources + tuple(source for adapter in self.adapters for source in adapter.checkpoint.sources)

    def checkpoint(self, runner: Runner, classes: Classes) -> Checkpoint:
        """The model as it was trained, and unrounded. Adapters are added as its tensors are read."""
        checkpoint, base_as = self.base, self.base_as
        for adapter in self.adapters:
            from regraft.adapters.merge import apply_adapter

            applied = apply_adapter(runner, classes, checkpoint, adapter, base_as=base_as, any_base=self.any_base)
            checkpoint, base_as = applied.checkpoint, None
        return replace(checkpoint, label=self.label)


def open_model(
    argument: PathLike, *, any_base: bool = False, in_fp32: bool = False, work: Workspace | None = None
) -> Model:
    """`in_fp32` decodes quantized weights without rounding. That changes a fingerprint, so not if one is needed.

    A recipe is merged as it is read, and planning that takes a workspace.
    """
    first, *rest = parts = split_stack(argument)
    if (reader := MODEL_READERS.get(Path(first).suffix.lower())) and not Path(first).expanduser().is_dir():
        if work is None:
            raise RegraftError(f"{first} is a recipe, which cannot be used here. Write it with `regraft merge` first.")
        return Model(os.fspath(argument), reader(work, first), tuple(map(open_adapter, rest)), any_base, is_merge=True)
    base = open_checkpoint(locate(argument if len(parts) == 1 else first))
    if is_adapter(base) and not is_gguf(base):
        raise RegraftError(f"{first} is an adapter, not a model. Write BASE+{first} for the model that it makes.")
    adapters = tuple(map(open_adapter, rest))
    return Model(os.fspath(argument), model_in(base, in_fp32=in_fp32 and not _any_bound(adapters)), adapters, any_base)


def _any_bound(adapters: Iterable[Adapter]) -> bool:
    return any(adapter.sidecar.base for adapter in adapters)


def open_gguf(argument: PathLike) -> Model:
    """A GGUF as it is stored, whichever architecture it has."""
    checkpoint = open_checkpoint(locate(argument))
    if not is_gguf(checkpoint):
        raise RegraftError(f"{checkpoint.label} is not a GGUF file.")
    return Model(checkpoint.label, checkpoint, (), any_base=False)


def open_adapter(argument: PathLike) -> Adapter:
    checkpoint = open_checkpoint(locate(argument, prefer_adapter=True), prefer_adapter=True)
    if is_gguf(checkpoint):
        raise RegraftError(f"{checkpoint.label} is a GGUF, which regraft reads only as a model. Give a PEFT adapter.")
    return read_adapter(checkpoint)


def open_models(
    summary: str, *arguments: PathLike, any_base: bool = False, in_fp32: bool = False, work: Workspace | None = None
) -> list[Model]:
    """Open every argument before giving up, so that one error lists all that is wrong."""
    models, failures = [], []
    for argument in arguments:
        try:
            models.append(open_model(argument, any_base=any_base, in_fp32=in_fp32, work=work))
        except RegraftError as error:
            failures.append(error)
    if len(failures) == 1:
        raise failures[0]
    if failures:
        raise RegraftError(summary, [problem for error in failures for problem in error.problems or [error.summary]])
    if in_fp32 and any(model.sources[0].decoded and _any_bound(model.adapters) for model in models):
        # All are decoded alike, or their differences would hold the rounding of one.
        return open_models(summary, *arguments, any_base=any_base, work=work)
    return models
