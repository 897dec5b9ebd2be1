"""The rounds that turn changes into factors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, zip_longest

from regraft.adapters.adapted import Orientation
from regraft.delta.difference import Matrix
from regraft.delta.pairing import Pairing
from regraft.delta.rank import Measurement, measure
from regraft.delta.survey import Finding, Kind, Subject, classify, findings_of
from regraft.engine.runner import Runner
from regraft.lora.extraction.svd_jobs import (
    FactorRequest,
    LayerStatistics,
    SpilledFactors,
    fit_job,
    ordered_job,
    refit_job,
    truncate,
)
from regraft.lora.lowrank import LowRank
from regraft.lora.results import ModuleFit

# An error up to this multiple of the expected rounding noise, or this small, counts as rounding.
_NOISE_MARGIN = 1.5
_NEGLIGIBLE_ERROR = 1e-5
_VALUES_REPORTED = 72
Fits = dict[int, SpilledFactors]
"""By expert."""


@dataclass(frozen=True, eq=False)
class Unit:
    """A change that gets one set of factors, under one name or several tied ones."""

    finding: Finding
    names: tuple[str, ...]

    @property
    def changed(self) -> dict[int, Matrix]:
        """By expert."""
        pairs = enumerate(zip(self.finding.subject.matrices, self.finding.parts, strict=True))
        return {index: matrix for index, (matrix, part) in pairs if part.status == "changed"}

    @property
    def side(self) -> int:
        """The highest rank that it can have."""
        matrix = self.finding.subject.matrices[0]
        return min(matrix.rows, matrix.columns)

    @property
    def elements_per_rank(self) -> int:
        return len(self.names) * sum(matrix.rows + matrix.columns for matrix in self.finding.subject.matrices)


class Factoring:
    def __init__(self, runner: Runner, pairing: Pairing, request: FactorRequest) -> None:
        self.runner, self.pairing, self.request = runner, pairing, request
        self.fits: dict[Unit, Fits] = {}
        self._first: dict[Matrix, SpilledFactors] = {}

    def copy(self) -> "Factoring":
        other = Factoring(self.runner, self.pairing, self.request)
        other.fits, other._first = {unit: dict(fits) for unit, fits in self.fits.items()}, self._first
        return other

    def survey(self, subjects: Sequence[Subject], factorable: set[str]) -> dict[str, Finding]:
        """Measure every change. One that may be factored is, at the rank that it would choose for itself."""
        fitting, measuring = {}, {}
        for subject in subjects:
            request = replace(self.request, only_if_low=self.request.only_if_low or subject.kind is Kind.TABLE)
            for matrix in subject.matrices:
                if subject.name in factorable:
                    fitting[matrix] = fit_job(matrix, request)
                else:
                    measuring[matrix] = matrix.job(measure, subject.kind is not Kind.OTHER)
        fitted = self.runner.run_keyed("Factoring", fitting)
        self._first = {matrix: fit for matrix, (_, fit) in fitted.items() if fit}
        measured: dict[Matrix, Measurement] = {matrix: measurement for matrix, (measurement, _) in fitted.items()}
        return findings_of(subjects, measured | self.runner.run_keyed("Comparing", measuring))

    def fit_plainly(self, ranks: Mapping[Unit, int]) -> None:
        """Truncated SVDs. Most are ready from the survey; a second round takes those whose rank the vote overruled."""
        jobs = {
            (unit, index): fit_job(matrix, replace(self.request, rank=rank, only_if_low=False))
            for unit, rank in ranks.items()
            for index, matrix in unit.changed.items()
            if matrix not in self._first or self._first[matrix].rank != rank
        }
        again = {key: fit for key, (_, fit) in self.runner.run_keyed("Factoring again", jobs).items() if fit}
        for unit in ranks:
            self.fits[unit] = {i: again.get((unit, i)) or self._first[matrix] for i, matrix in unit.changed.items()}

    def fit_in_order(
        self, ranks: Mapping[Unit, int], weights: Mapping[Unit, LayerStatistics]
    ) -> dict[Unit, list[float]]:
        """Factors in fp32 that `cut` can shorten, and what each component gains."""
        jobs = {
            (unit, index): ordered_job(matrix, rank, weights.get(unit), self.request.scratch)
            for unit, rank in ranks.items()
            for index, matrix in unit.changed.items()
        }
        gains: dict[Unit, list[float]] = {unit: [] for unit in ranks}
        for (unit, index), (fit, by_component) in self.runner.run_keyed("Fitting", jobs).items():
            self.fits.setdefault(unit, {})[index] = fit
            gains[unit] = [a + b for a, b in zip_longest(gains[unit], by_component, fillvalue=0.0)]
        return gains

    def cut(self, ranks: Mapping[Unit, int]) -> None:
        """Bring factors to their final rank and dtype, and measure them there."""
        jobs = {
            (unit, index): unit.changed[index].job(truncate, fit, replace(self.request, rank=rank), rank=fit.rank)
            for unit, rank in ranks.items()
            for index, fit in self.fits[unit].items()
            if (fit.rank, fit.left.spec.dtype) != (rank, self.request.dtype) or math.isnan(fit.residual)
        }
        for (unit, index), fit in self.runner.run_keyed("Measuring", jobs).items():
            self.fits[unit][index] = fit

    def refine(self) -> bool:
        """Refine every change that its factors cover. Returns whether the merge seems to have rounded twice."""
        jobs = {
            (unit, index): refit_job(unit.changed[index], fit, self.request)
            for unit, fits in self.fits.items()
            for index, fit in fits.items()
            if self.covers(unit)
        }
        votes = 0
        for (unit, index), (fit, rounds_twice) in self.runner.run_keyed("Refining", jobs).items():
            self.fits[unit][index] = fit
            votes += 1 if rounds_twice else -1
        return votes > 0

    def rank_of(self, unit: Unit) -> int:
        return max(fit.rank for fit in self.fits[unit].values())

    def covers(self, unit: Unit) -> bool:
        return unit.finding.rank is not None and unit.finding.rank <= self.rank_of(unit)

    def residual(self, unit: Unit) -> float:
        fits = self.fits[unit]
        return sum(fits[i].residual if i in fits else part.energy for i, part in enumerate(unit.finding.parts))

    def report(self, unit: Unit) -> ModuleFit:
        finding, residual = unit.finding, self.residual(unit)
        error = math.sqrt(residual / finding.energy) if finding.energy else 0.0
        noise = sum(part.noise_energy for part in finding.parts)
        largest = max(unit.changed, key=lambda index: finding.parts[index].energy, default=0)
        spectrum = finding.parts[largest].spectrum
        return ModuleFit(
            name=unit.names[0].removesuffix(".weight"),
            rank=self.rank_of(unit),
            error=error,
            within_rounding=error < _NEGLIGIBLE_ERROR or bool(finding.rank and residual <= _NOISE_MARGIN * noise),
            singular_values=[float(f"{value:.4g}") for value in self._values(unit, largest)[:_VALUES_REPORTED]],
            noise_edge=spectrum.edge if spectrum else None,
        )

    def error_by_rank(self) -> list[float]:
        spectra = [(self._values(unit, index), unit.side) for unit in self.fits for index in unit.changed]
        energy = sum(unit.finding.energy for unit in self.fits)
        known = min((len(values) for values, side in spectra if len(values) < side), default=_VALUES_REPORTED)
        gains = (
            sum(value**2 for value in at_rank)
            for at_rank in zip_longest(*(values[:known] for values, _ in spectra), fillvalue=0.0)
        )
        return [math.sqrt(max(1 - kept / energy, 0)) for kept in accumulate(gains, initial=0.0)] if energy else []

    def _values(self, unit: Unit, index: int) -> tuple[float, ...]:
        spectrum, fit = unit.finding.parts[index].spectrum, self.fits[unit].get(index)
        return max(fit.values if fit else (), spectrum.values if spectrum else (), key=len)

    def changes(self) -> dict[str, LowRank]:
        return {
            name: LowRank(
                form_of(self.pairing, name),
                self.pairing.tuned.tensors[name].spec.shape,
                {index: (fit.left, fit.right) for index, fit in fits.items()},
            )
            for unit, fits in self.fits.items()
            for name in unit.names
        }


def form_of(pairing: Pairing, name: str) -> Orientation:
    """Each name of a tied weight reads it its own way: an embedding by rows, a head by columns."""
    tensor = pairing.tuned.tensors[name]
    return classify(pairing.tuned.architecture, name, tensor, tensor)[1]
