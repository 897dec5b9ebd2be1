"""Each module's change as a term of a sum, read from an adapter without its base."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from regraft.adapters.adapter import Adapter, Factors, unwrapped
from regraft.errors import refuse_if
from regraft.formats.peft_config import PeftConfig
from regraft.formats.sidecar import AdapterTarget


@dataclass(frozen=True)
class Term:
    """`scale` · BA, for each of `experts` matrices."""

    factors: Factors
    scale: float
    experts: int
    parameters: tuple[str, ...]
    """The entries of target_parameters that its module may stand for; empty for an ordinary layer."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the change, with outputs before inputs."""
        outputs, inputs = self.factors.b.spec.shape[0], self.factors.a.spec.shape[1:]
        return (self.experts, outputs, *inputs) if self.experts > 1 else (outputs, *inputs)


def terms_of(adapter: Adapter, summary: str) -> dict[str, Term]:
    """By each module's path in the file."""
    config, terms, problems = adapter.config, {}, list(adapter.config.unmergeable())
    if config.use_dora:
        problems.append(f"A DoRA's change depends on its base. Use `regraft extract BASE BASE+{adapter.label}`.")
    owners: dict[str, list[str]] = {}
    for path in adapter.factors:
        owners.setdefault(unwrapped(path), []).append(path)
    for owner, paths in owners.items():
        parameters = _parameters_of(config, owner)
        readings = set(_readings(adapter, paths, parameters or (owner,)))
        if not parameters and paths != [owner]:
            problems.append(f"{owner} is part of a MultiheadAttention, whose LoRA is not rewritten.")
        elif config.targets(owner) is False and not parameters and not config.ensure_weight_tying:
            problems.append(f"{owner} has factors, but the config does not target it.")
        elif len(readings) != 1:
            problems.append(f"The shapes of {owner} do not fit {'one' if readings else 'its'} rank in the config.")
        else:
            for path, (scale, experts) in zip(paths, readings.pop(), strict=True):
                terms[path] = Term(adapter.factors[path], scale, experts, parameters)
    refuse_if((f"{adapter.label}: {problem}" for problem in problems), summary)
    return terms


def targets_of(adapter: Adapter) -> Iterator[AdapterTarget]:
    """The adapted modules and parameters, as the config describes them."""
    config = adapter.config
    for owner in dict.fromkeys(map(unwrapped, adapter.factors)):
        for name in _parameters_of(config, owner) or (owner,):
            yield AdapterTarget(
                name=name, rank=config.rank_of(name), scale=config.scale_of(name), dropout=config.lora_dropout
            )


def _parameters_of(config: PeftConfig, owner: str) -> tuple[str, ...]:
    names = sorted({f"{owner}.{name.rpartition('.')[2]}" for name in config.target_parameters or []})
    return () if config.targets(owner) else tuple(filter(config.targets_parameter, names))


def _readings(adapter: Adapter, paths: list[str], names: tuple[str, ...]) -> Iterator[tuple[tuple[float, int], ...]]:
    """Each path's scale and number of experts, for each way of naming the paths that fits their shapes.

    PEFT's keys do not say which of a module's parameters they adapt, but all of them have as many experts.
    """
    config = adapter.config
    for order in permutations(names, len(paths)):
        counts = set()
        for path, name in zip(paths, order, strict=True):
            a, b = adapter.factors[path].a.spec.shape, adapter.factors[path].b.spec.shape
            fits = len(a) == len(b) > 1 and a[0] == b[1] and a[0] % config.rank_of(name) == 0
            counts.add(a[0] // config.rank_of(name) if fits else 0)
        if len(counts) == 1 and (experts := counts.pop()) and (experts == 1 or names != (unwrapped(paths[0]),)):
            yield tuple((config.scale_of(name), experts) for name in order)
