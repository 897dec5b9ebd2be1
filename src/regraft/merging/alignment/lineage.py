"""The models whose side files have a say in a merge, and the model that they are changes to."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.merging.recipes.recipe import Parameters, Recipe


@dataclass(frozen=True)
class Lineage:
    tuned: Mapping[str, Checkpoint]
    """The models that the output is to resemble, the heaviest first."""
    ancestor: Checkpoint | None
    """Where a tuned model agrees with this one, it has changed nothing. Peers, as in an average, have none."""

    @classmethod
    def of(cls, recipe: Recipe, models: Mapping[str, Checkpoint], base: str | None, lead: str) -> "Lineage":
        weights = _weights(recipe)
        tuned = [name for name in sorted(recipe.merged, key=lambda name: -weights[name]) if weights[name] > 0]
        ancestor = next((models[name] for name in (base, lead) if name and name not in tuned), None)
        return cls({name: models[name] for name in tuned}, ancestor)


def _weights(recipe: Recipe) -> dict[str, float]:
    """Roughly how much of the output comes from each model. A base of task vectors gives no change, and so nothing."""
    method = recipe.method
    weights: dict[str, float] = defaultdict(float)
    for module in recipe.modules:
        for part in module.slices:
            levels = (part.parameters, module.parameters, recipe.parameters)
            for source in part.sources:
                weight = _mean_of("weight", source.parameters, *levels) if "weight" in method.parameters else 1.0
                is_base = source.model == part.base and method.base != "none" and len(part.sources) > 1
                if method.name == "slerp" and len(part.sources) > 1:
                    weight = 1 - _mean_of("t", *levels) if is_base else _mean_of("t", *levels)
                elif is_base and method.most != 1:
                    weight = 0.0
                weights[source.model] += weight * (1 if source.layers is None else max(len(source.layers), 1))
    return weights


def _mean_of(parameter: str, *levels: Parameters) -> float:
    rules = next((level[parameter] for level in levels if level.get(parameter)), ())
    return fmean(fmean(rule.points) for rule in rules) if rules else 1.0
