"""The tensors that go into one tensor of the output, where not every model has it, or not in one shape."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from regraft.merging.alignment.align import Aligned
from regraft.merging.layout.slices import OutputTensor
from regraft.merging.recipes.problems import Remarks
from regraft.merging.recipes.recipe import RecipeSource
from regraft.tensors.names import absent_submodel, ancestors
from regraft.tensors.value import Value


class Pick(NamedTuple):
    source: RecipeSource
    """The recipe's entry, whose parameters count."""
    model: str
    """The model that has the tensor: the entry's own, or one that stands in for it."""
    tensor: str
    value: Value


@dataclass(frozen=True)
class Picks:
    models: list[Pick]
    base: Pick | None = None
    averaged_because: str | None = None
    """Why the tensor is the plain mean of `models`, and the method is not used."""

    @property
    def all(self) -> list[Pick]:
        return [*filter(None, [self.base]), *self.models]


@dataclass(frozen=True)
class Picker:
    aligned: Aligned
    remarks: Remarks

    def picks_for(self, cell: OutputTensor, *, with_base: bool) -> Picks | None:
        """None if they do not go together, which has been remarked."""
        wanted = list(zip(cell.part.sources, cell.names, strict=True))
        found = [self.pick(source, source.model, tensor) for source, tensor in wanted]
        models = [source.model for source in cell.part.sources]
        base_at = models.index(cell.part.base) if with_base and cell.part.base in models else None
        present = [own for own in found if own]
        if cell.name in self.aligned.new_head and [at for at, own in enumerate(found) if not own] == [base_at]:
            self.remarks.warn("The base has no such head, so it is the plain mean of the models'", cell.name)
            return self._fitting(cell, Picks(present, averaged_because="The base has no such head."))
        if len(present) < len(found):
            elsewhere = (self.pick(RecipeSource(model), model, cell.names[0]) for model in self.aligned.models)
            owner = next(own for own in (None if base_at is None else found[base_at], *present, *elsewhere) if own)
            lacking = [pair for pair, own in zip(wanted, found, strict=True) if not own]
            if False in [self._lacks_a_submodel(source.model, tensor, owner.model) for source, tensor in lacking]:
                return None
            if len(present) <= 1:
                return Picks([owner], averaged_because="Only this model has its sub-model.")
            # A model that lacks it counts as having left it unchanged.
            present = [own or owner._replace(source=source) for own, (source, _) in zip(found, wanted, strict=True)]
        base = None if base_at is None else present.pop(base_at)
        return self._fitting(cell, Picks(present, base))

    def pick(self, source: RecipeSource, model: str, tensor: str) -> Pick | None:
        value = self.aligned.models[model].tensors.get(tensor)
        return None if value is None else Pick(source, model, tensor, value)

    def _lacks_a_submodel(self, name: str, tensor: str, owner: str) -> bool:
        model, other = self.aligned.models[name], self.aligned.models[owner]
        # With names of its own as well, the model is more likely of another architecture.
        if absent_submodel(tensor, self._modules[name]) and model.tensors.keys() <= other.tensors.keys():
            self.remarks.warn(f"{name} was saved without a sub-model, which is kept from {owner}", tensor)
            return True
        kinds = [own.config.get("model_type") for own in (model, other)]
        cause = f" (a {kinds[0]} and a {kinds[1]} cannot be merged)" if all(kinds) and kinds[0] != kinds[1] else ""
        self.remarks.refuse(f"{name} lacks tensors that {owner} has{cause}", tensor)
        return False

    def _fitting(self, cell: OutputTensor, picks: Picks) -> Picks | None:
        """All must have one shape, and so must the lead, whose config the output has."""
        lead = self.pick(RecipeSource(self.aligned.lead), self.aligned.lead, cell.names[0])
        first, *rest = [lead, *picks.all] if lead and not cell.module.is_sliced else picks.all
        wrong = [own for own in rest if own.value.spec.shape != first.value.spec.shape]
        for own in wrong:
            shapes = f"{list(own.value.spec.shape)} and {list(first.value.spec.shape)}"
            self.remarks.refuse(f"{own.model} has other shapes than {first.model}", f"{cell.name} ({shapes})")
        return None if wrong else picks

    @cached_property
    def _modules(self) -> dict[str, set[str]]:
        models = self.aligned.models
        return {name: {part for key in own.tensors for part in ancestors(key)} for name, own in models.items()}
