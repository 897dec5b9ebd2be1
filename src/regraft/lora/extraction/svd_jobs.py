"""The job that factors one change and measures what the factors leave of it."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from regraft.delta.difference import Difference, Matrix
from regraft.delta.rank import Measurement, first_look
from regraft.delta.svd import FIRST_RANK, Sketch, analyse
from regraft.engine.job import Job
from regraft.fitting.eora import ordered_factors
from regraft.lora.extraction.intervals import refine, refining_bytes
from regraft.lora.extraction.options import ExtractOptions
from regraft.tensors.derived import rounded, spill
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value

FULL_FINE_TUNE_RANK = 64
"""What `--rank auto` gives a change that is not of low rank."""


@dataclass(frozen=True)
class FactorRequest:
    rank: int | None
    """None leaves it to the change itself."""
    dtype: str
    scratch: Path
    only_if_low: bool = False


def first_request(options: ExtractOptions, scratch: Path) -> FactorRequest:
    """With text or a budget, the survey's factors are only of use for a change that they hold whole."""
    return FactorRequest(options.rank, options.dtype, scratch, only_if_low=bool(options.text or options.budget))


@dataclass(frozen=True)
class SpilledFactors:
    """`left @ right` approximates the change. Both wait on disk, so memory does not grow with the model."""

    left: Value
    right: Value
    residual: float
    """NaN until it has been measured."""
    values: tuple[float, ...] = ()
    """The change's leading singular values, where the factors are those of a plain SVD."""

    @property
    def rank(self) -> int:
        return self.right.spec.shape[0]


def fit_job(matrix: Matrix, request: FactorRequest) -> Job[tuple[Measurement, SpilledFactors | None]]:
    return matrix.job(fit, request, rank=request.rank or 0)


def fit(reader: Reader, matrix: Matrix, request: FactorRequest) -> tuple[Measurement, SpilledFactors | None]:
    measurement, difference = first_look(reader, matrix, weigh_base=False)
    if difference is None:
        return measurement, None
    spectrum, sketch = analyse(difference, request.rank or FIRST_RANK)
    measurement = replace(measurement, spectrum=spectrum)
    if request.only_if_low and not spectrum.is_low:
        return measurement, None
    natural = spectrum.rank if spectrum.is_low and spectrum.rank else FULL_FINE_TUNE_RANK
    rank = min(request.rank or natural, sketch.side)
    if not sketch.covers(rank):
        sketch = Sketch(difference, rank)
    sketch.converge(rank)
    left, right = _as_saved(sketch.factors(rank), request)
    residual = sketch.residual(difference, left, right)
    return measurement, SpilledFactors(
        spill(request.scratch, left), spill(request.scratch, right), residual, tuple(sketch.values)
    )


@dataclass(frozen=True)
class LayerStatistics:
    root: Value
    """Of the Hessian of the inputs: a matrix, or its diagonal."""
    sensitivity: Value | None
    inputs_are_rows: bool


def ordered_job(
    matrix: Matrix, rank: int, statistics: LayerStatistics | None, scratch: Path
) -> Job[tuple[SpilledFactors, list[float]]]:
    return matrix.job(
        fit_in_order, rank, statistics, scratch, rank=rank, holds=statistics.root.spec.nbytes if statistics else 0
    )


def fit_in_order(
    reader: Reader, matrix: Matrix, rank: int, statistics: LayerStatistics | None, scratch: Path
) -> tuple[SpilledFactors, list[float]]:
    """Factors whose first k components are the best of rank k, and what each component gains."""
    difference = Difference(reader, matrix)
    if statistics is None:
        left, right, gains = ordered_factors(difference, rank, None)
    else:
        root, sensitivity = (
            reader.whole(statistics.root),
            reader.whole(statistics.sensitivity) if statistics.sensitivity else None,
        )
        left, right, gains = ordered_factors(
            difference, rank, root, sensitivity, inputs_are_rows=statistics.inputs_are_rows
        )
    return SpilledFactors(spill(scratch, left), spill(scratch, right), difference.residual(left, right)), gains


def truncate(reader: Reader, matrix: Matrix, fit: SpilledFactors, request: FactorRequest) -> SpilledFactors:
    factors = reader.whole(fit.left)[:, : request.rank], reader.whole(fit.right)[: request.rank]
    return _measured(Difference(reader, matrix), factors, request)


def refit_job(matrix: Matrix, fit: SpilledFactors, request: FactorRequest) -> Job[tuple[SpilledFactors, bool]]:
    holds = refining_bytes(matrix.rows, matrix.columns, fit.rank)
    return matrix.job(refit_exactly, fit, request, rank=fit.rank, holds=holds, copies=2)


def refit_exactly(
    reader: Reader, matrix: Matrix, fit: SpilledFactors, request: FactorRequest
) -> tuple[SpilledFactors, bool]:
    """The refined factors, and whether the merge rounded twice."""
    difference = Difference(reader, matrix)
    left, right, rounds_twice = refine(difference, reader.whole(fit.left).float(), reader.whole(fit.right).float())
    return _measured(difference, (left, right), request), rounds_twice


def _as_saved(factors: tuple[Tensor, Tensor], request: FactorRequest) -> tuple[Tensor, Tensor]:
    left, right = (
        rounded(factor, Spec(request.dtype, ()).torch_dtype, "A factor of the adapter") for factor in factors
    )
    return left, right


def _measured(difference: Difference, factors: tuple[Tensor, Tensor], request: FactorRequest) -> SpilledFactors:
    left, right = _as_saved(factors, request)
    residual = difference.residual(left.float(), right.float())
    return SpilledFactors(spill(request.scratch, left), spill(request.scratch, right), residual)
