"""A model's layers: how many may stay, and taking some out as a recipe's slices would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section
from regraft.errors import RegraftError
from regraft.exporting.gguf.mapping import declared_mapping
from regraft.merging.alignment.align import Aligned
from regraft.merging.layout.layer_fields import periods_of
from regraft.merging.layout.restack import layer_tables, restacked
from regraft.merging.recipes.problems import RecipeProblems
from regraft.models import roles
from regraft.models.view import own_view
from regraft.pruning.cuts import Cut, Pick, renumbering
from regraft.pruning.request import Amount
from regraft.tensors.names import depths_of, layers_of
from regraft.workspace import Workspace

Numbers = tuple[int, ...]
_USUAL_PLACE = 2 / 3  # The layers about here tend to matter least.


@dataclass(frozen=True, eq=False)
class Layers:
    work: Workspace
    checkpoint: Checkpoint
    aligned: Aligned
    stack: str
    """On disk: that of the text model, or of its decoder."""
    count: int
    for_gguf: bool
    """Whether only such cuts count as llama.cpp can run."""
    _cuts: dict[Numbers, Cut | str] = field(default_factory=dict)

    @classmethod
    def of(cls, work: Workspace, checkpoint: Checkpoint, *, for_gguf: bool = False) -> Self:
        label = checkpoint.label
        aligned = Aligned(work, {label: checkpoint}, label, label, checkpoint.files, [], [], frozenset())
        depths = depths_of(checkpoint.tensors.keys() - aligned.unloaded(label))
        if not (stacks := [stack for stack in sorted(depths) if not roles.is_in_tower(stack)]):
            raise RegraftError(f"{label} has no numbered layers to take out.")
        stack = max(stacks, key=lambda stack: ("decoder" in stack.split("."), depths[stack]))
        return cls(work, checkpoint, aligned, stack, depths[stack], for_gguf)

    @cached_property
    def period(self) -> int:
        """Some runtimes tell a layer's kind by its place, so layers go in runs that leave the pattern as it is."""
        return math.lcm(*periods_of(text_section(self.work.classes.normalised(self.checkpoint)), self.count))

    def outline(self, amount: Amount) -> Numbers:
        """As many layers as are asked for, and such as load. No text has chosen them."""
        pattern = f", whose kinds repeat every {self.period}" if self.period > 1 else ""
        reason = f"{self.checkpoint.label} has {self.count} layers{pattern}"
        allowed = range(self.count % self.period or self.period, self.count + 1, self.period)
        kept, count = tuple(range(self.count)), amount.among(allowed, reason)
        while len(kept) > count:
            runs = without_runs(kept, self.period)
            ordered = [runs[first] for first in sorted(runs, key=lambda first: abs(first - _USUAL_PLACE * self.count))]
            if (fewer := next(filter(self.loads, ordered), None)) is None:
                reason += f". With fewer than {len(kept)}, {self._tried(ordered[0])}"
                raise amount.refusal(allowed[allowed.index(len(kept)) :], reason)
            kept = fewer
        return kept

    def loads(self, kept: Numbers) -> bool:
        return isinstance(self._tried(kept), Cut)

    def cut(self, kept: Numbers) -> Cut:
        cut = self._tried(kept)
        assert isinstance(cut, Cut), cut
        return cut

    @cached_property
    def in_memory(self) -> dict[str, int]:
        """Each layer's number, by its module."""
        places = own_view(self.work.runner, self.work.classes, self.checkpoint).layers_on_disk
        return {module: place.layer for module, place in places.items() if place.stack == self.stack}

    @cached_property
    def _kinds(self) -> list[frozenset[str]]:
        """The modules that each layer has."""
        places = [place for place in layers_of(self.checkpoint.tensors).values() if place.stack == self.stack]
        return [frozenset(place.rest for place in places if place.layer == layer) for layer in range(self.count)]

    def _tried(self, kept: Numbers) -> Cut | str:
        if kept not in self._cuts:
            self._cuts[kept] = self._cut_or_fault(kept)
        return self._cuts[kept]

    def _cut_or_fault(self, kept: Numbers) -> Cut | str:
        checkpoint, problems = self.checkpoint, RecipeProblems("", lenient=True)
        # A hybrid's cache, in transformers and in llama.cpp, takes for granted that there are layers of each kind.
        if not {self._kinds[layer] for layer in kept} >= set(self._kinds):
            return "a kind of layer would be gone"
        origins, drafts = [(checkpoint.label, layer) for layer in kept], self._draft_layers()
        tables = layer_tables(self.aligned, self.stack, origins, list(checkpoint.tensors), problems, is_one_slice=False)
        picks = {name: Pick.of_parts(table.axis, kept, table.width) for name, table in tables.items()}
        cut = Cut("layers", checkpoint.files, picks, {self.stack: renumbering([*kept, *drafts])})
        output = restacked(self.aligned, {self.stack: origins}, cut.applied_to(checkpoint), problems)
        for fault in (*problems.refusals, *problems.warnings):
            cause = fault.rpartition(". ")[0] or fault  # The remedy is for a recipe.
            return cause[0].lower() + cause[1:]
        return (self.for_gguf and gguf_refusal(self.work, output)) or replace(cut, files=output.files)

    def _draft_layers(self) -> Sequence[int]:
        return range(self.count, depths_of(self.checkpoint.tensors)[self.stack])


def gguf_refusal(work: Workspace, checkpoint: Checkpoint) -> str | None:
    """llama.cpp tells some models apart by their number of layers, and runs only some patterns of them."""
    try:
        declared_mapping(work, checkpoint)
    except RegraftError as error:
        return " ".join(error.problems) or error.summary
    return None


def without_runs(kept: Numbers, length: int) -> dict[int, Numbers]:
    """What is left without each run of this length, by the run's first layer."""
    return {kept[at]: kept[:at] + kept[at + length :] for at in range(len(kept) - length + 1)}
