"""What each step of a merge works with."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from regraft.engine.job import parts_of
from regraft.engine.runner import Runner
from regraft.merging.recipes.problems import RecipeProblems
from regraft.tensors.value import Raw, Value

if TYPE_CHECKING:
    from regraft.models.classes import Classes


@dataclass(frozen=True)
class Workbench:
    """torch and transformers cost seconds and most of the memory, so they are imported only for a step that asks."""

    runner: Runner
    findings: RecipeProblems
    device: str = "auto"
    trust_remote_code: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def fused(self) -> bool:
        """The kernels keep pace with a disk, so `auto` takes them even where there is a GPU."""
        return self.device in ("auto", "cpu")

    @cached_property
    def classes(self) -> Classes:
        self.runner.use_torch(self.device)
        from regraft.models.classes import Classes

        return Classes(self.trust_remote_code)

    def prepare_for(self, values: Iterable[Value]) -> None:
        parts = (part for part in parts_of(tuple(values)) if isinstance(part, Value))
        if not self.fused or not all(isinstance(part, Raw) for part in parts):
            self.runner.use_torch(self.device)
