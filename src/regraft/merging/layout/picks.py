"""The tensors that go into one tensor of the output, where not every model has it, or not in one shape."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from regraft.merging.alignment.align import Aligned
from regraft.merging.layout.slices import OutputTensor
from regraft.merging.recipes.problems import TensorMessages
from regraft.merging.recipes.recipe import RecipeSource
from regraft.tensors.names import absent_submodel, ancestors, split_component
from regraft.tensors.value import Value


class Pick(NamedTuple):
    source: RecipeSource
    """This is the recipe's entry, whose parameters count."""
    model: str
    """This model has the tensor: the entry's own, or one that stands in for it."""
    tensor: str
    value: Value


@dataclass(frozen=True)
class Picks:
    models: list[Pick]
    base: Pick | None = None
    averaged_because: str | None = None
    """It says why the tensor is the plain mean of `models`, and the method is not used."""

    @property
    def all(self) -> list[Pick]:
        return [*filter(None, [self.base]), *self.models]


class _Absence(Enum):
    SUBMODEL = auto()
    OPTIONAL = auto()
    """The tensor is in a component, or is one that the class does not load."""
    REFUSED = auto()


@dataclass(frozen=True)
class Picker:
    aligned: Aligned
    notes: TensorMessages = field(default_factory=TensorMessages)
    warnings: TensorMessages = field(default_factory=TensorMessages)
    refusals: TensorMessages = field(default_factory=TensorMessages)

    def picks_for(self, output: OutputTensor, *, with_base: bool) -> Picks | None:
        """Return None if the tensors do not go together, which is then among the refusals."""
        sources = output.part.sources
        picks = [self._pick(output, place, source) for place, source in enumerate(sources)]
        models = [source.model for source in sources]
        base_at = models.index(output.part.base) if with_base and output.part.base in models else None
        present, lacking = [pick for pick in picks if pick], [place for place, pick in enumerate(picks) if not pick]
        if output.name in self.aligned.new_head and lacking == [base_at]:
            self.warnings.add("The base has no such head, so it is the plain mean of the models'", output.name)
            return self._fitting(output, Picks(present, averaged_because="The base has no such head."))
        if lacking:
            of_base = None if base_at is None else picks[base_at]
            elsewhere = (self._pick(output, 0, RecipeSource(model)) for model in self.aligned.models)
            owner = next(pick for pick in (of_base, *present, *elsewhere) if pick)
            absences = {self._absence(models[place], output.names[place], owner) for place in lacking}
            if _Absence.REFUSED in absences:
                return None
            if len(present) <= 1:
                return Picks([owner], averaged_because="Only this model has its sub-model.")
            if of_base is None and _Absence.OPTIONAL in absences:
                self.notes.add("Took the plain mean of the models that have them for", output.name)
                return self._fitting(output, Picks(present, averaged_because="Only these models have it."))
            # A model that lacks it counts as having left it unchanged.
            present = [pick or owner._replace(source=source) for pick, source in zip(picks, sources, strict=True)]
        base = None if base_at is None else present.pop(base_at)
        return self._fitting(output, Picks(present, base))

    def _pick(self, output: OutputTensor, place: int, source: RecipeSource) -> Pick | None:
        tensor = output.names[place]
        if (value := self.aligned.models[source.model].tensors.get(tensor)) is None:
            return None
        return Pick(
            source, source.model, tensor, output.table.part(value, output.layers[place]) if output.table else value
        )

    def _absence(self, name: str, tensor: str, owner: Pick) -> _Absence:
        model, other = self.aligned.models[name], self.aligned.models[owner.model]
        if (component := split_component(tensor)[0]) and component not in self._components[name]:
            self.notes.add(f"{name} lacks a component, which is kept from {owner.model}", component)
            return _Absence.OPTIONAL
        # With names of its own as well, the model is more likely of another architecture.
        is_subset = not component and model.root_tensors.keys() <= other.root_tensors.keys()
        if is_subset and absent_submodel(tensor, self._modules[name]):
            self.warnings.add(f"{name} was saved without a sub-model, which is kept from {owner.model}", tensor)
            return _Absence.SUBMODEL
        kinds = [checkpoint.config.get("model_type") for checkpoint in (model, other)]
        if all(kinds) and kinds[0] != kinds[1]:
            cause = f"{name} lacks tensors that {owner.model} has (a {kinds[0]} and a {kinds[1]} cannot be merged)"
        elif owner.tensor in self.aligned.unloaded(owner.model):
            cause = f"{name} was saved without tensors that the class does not load, which are kept from {owner.model}"
            self.notes.add(cause, tensor)
            return _Absence.OPTIONAL
        else:
            cause = f"{name} lacks tensors that {owner.model} has"
        self.refusals.add(cause, tensor)
        return _Absence.REFUSED

    def _fitting(self, output: OutputTensor, picks: Picks) -> Picks | None:
        """All must have one shape, and so must the lead, whose config the output has."""
        lead = None if output.module.is_sliced else self._pick(output, 0, RecipeSource(self.aligned.lead))
        first, *rest = [lead, *picks.all] if lead else picks.all
        wrong = [pick for pick in rest if pick.value.spec.shape != first.value.spec.shape]
        for pick in wrong:
            shapes = f"{list(pick.value.spec.shape)} and {list(first.value.spec.shape)}"
            self.refusals.add(f"{pick.model} has other shapes than {first.model}", f"{output.name} ({shapes})")
        return None if wrong else picks

    @cached_property
    def _modules(self) -> dict[str, set[str]]:
        models = self.aligned.models
        return {name: {part for key in model.tensors for part in ancestors(key)} for name, model in models.items()}

    @cached_property
    def _components(self) -> dict[str, set[str | None]]:
        return {name: {split_component(key)[0] for key in model.tensors} for name, model in self.aligned.models.items()}
