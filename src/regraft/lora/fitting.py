"""The job that factors one change and measures what the factors leave of it."""

from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

from torch import Tensor

from regraft.checks.difference import Matrix
from regraft.checks.measuring import Measurement, first_look
from regraft.checks.spectrum import FIRST_RANK, Sketch, analyse
from regraft.engine.derived import rounded
from regraft.engine.reader import Reader, as_bytes
from regraft.engine.runner import Job
from regraft.store.spec import Spec
from regraft.store.values import File, Ref

FULL_FINE_TUNE_RANK = 64
"""What `--rank auto` gives a change that is not of low rank."""


@dataclass(frozen=True)
class Request:
    rank: int | None
    """None leaves it to the change itself."""
    dtype: str
    scratch: Path
    only_if_low: bool = False


@dataclass(frozen=True)
class Fit:
    """`left @ right` approximates the change. Both wait on disk, so memory does not grow with the model."""

    left: Ref
    right: Ref
    residual: float

    @property
    def rank(self) -> int:
        return self.right.spec.shape[0]


def fit_job(matrix: Matrix, request: Request) -> Job[tuple[Measurement, Fit | None]]:
    return Job(fit, (matrix, request), matrix.nbytes)


def fit(reader: Reader, matrix: Matrix, request: Request) -> tuple[Measurement, Fit | None]:
    measurement, difference = first_look(reader, matrix, weigh_base=False)
    if difference is None:
        return measurement, None
    spectrum, sketch = analyse(difference, request.rank or FIRST_RANK)
    measurement = replace(measurement, spectrum=spectrum)
    if request.only_if_low and not spectrum.is_low:
        return measurement, None
    own = spectrum.rank if spectrum.is_low and spectrum.rank else FULL_FINE_TUNE_RANK
    rank = min(request.rank or own, sketch.side)
    if not sketch.covers(rank):
        sketch = Sketch(difference, rank)
    sketch.converge(rank)
    dtype = Spec(request.dtype, ()).torch_dtype
    left, right = (rounded(factor, dtype, "A factor of the adapter") for factor in sketch.factors(rank))
    residual = sketch.residual(left, right)
    return measurement, Fit(spill(request.scratch, left), spill(request.scratch, right), residual)


def spill(folder: Path, tensor: Tensor) -> Ref:
    path = folder / uuid4().hex
    path.write_bytes(as_bytes(tensor).data)
    return Ref(Spec.of(tensor), File.at(path, "the staging folder"), "a factor", 0)
