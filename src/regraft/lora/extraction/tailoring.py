"""Choosing each change's factors and rank: by SVD or by text, at one rank or within a budget."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from regraft.adapters.adapted import Adapted
from regraft.adapters.adapter import Factors
from regraft.lora.extraction import budget
from regraft.lora.extraction.distilling import distil
from regraft.lora.extraction.eora import LayerStatistics
from regraft.lora.extraction.rounds import Factoring, Unit, form_of
from regraft.lora.extraction.statistics import Site, input_moments, output_sensitivities
from regraft.lora.extraction.svd_jobs import FULL_FINE_TUNE_RANK, SpilledFactors
from regraft.models.modules import Layer
from regraft.models.running.live import Example, LiveModel
from regraft.tensors.derived import spill
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec

HEADROOM = 6
"""Under a budget a module may get this many times the rank that all could have alike."""


@dataclass(frozen=True)
class Reading:
    """The fine-tune, and the text to fit it on."""

    live: LiveModel
    examples: list[Example]
    seed: int


def fit_at_rank(factoring: Factoring, units: Sequence[Unit], rank: int | None, reading: Reading | None) -> list[Unit]:
    """Returns the units that text should have guided but never reached."""
    ranks = {unit: min(rank or unit.finding.rank or FULL_FINE_TUNE_RANK, unit.side) for unit in units}
    # Text cannot improve on factors that already hold the whole change.
    lossy = {unit: own for unit, own in ranks.items() if own < (unit.finding.rank or unit.side)} if reading else {}
    guided = _fit_to_text(factoring, lossy, reading, weigh_outputs=False) if reading else {}
    factoring.cut({unit: ranks[unit] for unit in guided})
    factoring.fit_plainly({unit: own for unit, own in ranks.items() if unit not in guided})
    return [unit for unit in lossy if unit not in guided]


def fit_within(factoring: Factoring, units: Sequence[Unit], nbytes: int, reading: Reading | None) -> list[Unit]:
    """Spend `nbytes` on factors. Returns the units that text should have guided but never reached."""
    costs = costs_of(units, factoring.request.dtype)
    limits = {unit: unit.finding.rank or unit.side for unit in units}
    if sum(costs[unit] * limits[unit] for unit in units) <= nbytes:
        factoring.fit_plainly(limits)
        return []
    even = budget.uniform_rank(costs, limits, nbytes)
    most = {unit: min(limit, HEADROOM * (even + 1)) for unit, limit in limits.items()}
    gains = _fit_to_text(factoring, most, reading, weigh_outputs=True) if reading else {}
    unreached = [unit for unit in units if unit not in gains] if reading else []
    if not gains:
        gains = {unit: budget.tempered(own, costs[unit]) for unit, own in factoring.fit_in_order(most, {}).items()}
    # Gains with and without text are not in the same units, so what the text missed gets the even share.
    fixed = {unit: min(even, limits[unit]) for unit in units if unit not in gains}
    factoring.fit_plainly(fixed)
    factoring.cut(budget.allocate(gains, costs, nbytes - sum(costs[unit] * rank for unit, rank in fixed.items())))
    return unreached


def tune_together(factoring: Factoring, reading: Reading, left_out: Iterable[str]) -> None:
    """Train the factors that text has guided, as one model."""
    pairing, live, reader = factoring.pairing, reading.live, Reader(factoring.runner.device)
    modules = pairing.tuned.architecture.modules
    units = {
        owner_of(unit.names[0]): unit
        for unit in factoring.guided
        if (module := modules[owner_of(unit.names[0])]).standard and module.layer is not Layer.EMBEDDING
    }
    names = [name for first in left_out if first in pairing.tuned.tensors for name in pairing.names_of(first)]
    if not (units and live.predicts and set(names) <= set(pairing.shared)):
        return
    values = {name: pairing.base.tensors[name] for name in names}
    start, own = {}, live.model.state_dict()
    for name, change in factoring.changes().items():
        base, (a, b) = pairing.base.tensors[name], change.packed()
        if owner_of(name) in units:
            values[name], start[owner_of(name)] = base, (reader.whole(a).float(), reader.whole(b).float())
        else:
            values[name] = Adapted(base.spec.as_dtype("float32"), name, base, Factors(a, b), change.form, 1, 1, False)
    weights = {name: Reader(reader.device).whole(value).to(own[name].dtype) for name, value in values.items()}
    for name, pair in (distil(live, weights, start, reading.examples) or {}).items():
        flipped = modules[name].layer is Layer.CONV1D
        left, right = (
            spill(factoring.request.scratch, factor) for factor in ((pair[0].T, pair[1].T) if flipped else pair[::-1])
        )
        factoring.fits[units[name]] = {0: SpilledFactors(left, right, math.nan)}
    factoring.cut({unit: factoring.rank_of(unit) for unit in units.values()})


def costs_of(units: Sequence[Unit], dtype: str) -> dict[Unit, int]:
    """Bytes for each unit of rank."""
    return {unit: unit.elements_per_rank * Spec(dtype, ()).itemsize for unit in units}


def _fit_to_text(
    factoring: Factoring, ranks: Mapping[Unit, int], reading: Reading, *, weigh_outputs: bool
) -> dict[Unit, list[float]]:
    """Fit the units that the text reaches, one group of layers at a time, and return their gains."""
    live, scratch = reading.live, factoring.request.scratch
    watched = dict(_sites(factoring, ranks))
    sites = {owner_of(unit.names[0]): site for unit, site in watched.items()}
    units = {owner_of(unit.names[0]): unit for unit in watched}
    sensitivities = {}
    if weigh_outputs and sites and live.predicts:
        found = output_sensitivities(live, sites, reading.examples, reading.seed)
        sensitivities = {module: spill(scratch, own) for module, own in found.items() if own.isfinite().all()}
        sites = {module: site for module, site in sites.items() if module in sensitivities}
    gains: dict[Unit, list[float]] = {}
    for group in input_moments(live, sites, reading.examples):
        weights, spilled = {}, []
        while group:
            modules, moment = group.pop()
            if moment.isfinite().all():
                spilled.append(spill(scratch, moment))
                for module in modules:
                    form = form_of(factoring.pairing, units[module].names[0])
                    weights[units[module]] = LayerStatistics(spilled[-1], sensitivities.get(module), form.is_transposed)
        gains |= factoring.fit_in_order({unit: ranks[unit] for unit in weights}, weights)
        for moment_file in spilled:
            moment_file.file.path.unlink()
    return {unit: gains[unit] for unit in ranks if unit in gains}


def _sites(factoring: Factoring, ranks: Mapping[Unit, int]) -> Iterator[tuple[Unit, Site]]:
    """The layers whose inputs can be seen from outside. Fused experts and convolutions rearrange theirs."""
    view = factoring.pairing.tuned
    for unit in ranks:
        name = unit.names[0]
        layer = view.architecture.modules[owner_of(name)].layer
        if len(unit.names) == 1 and layer in (Layer.LINEAR, Layer.CONV1D, Layer.EMBEDDING):
            outputs, inputs = view.tensors[name].spec.shape[:: 1 if layer is Layer.LINEAR else -1]
            yield unit, Site(inputs, outputs, layer is Layer.EMBEDDING)
