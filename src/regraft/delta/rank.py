"""The job that measures one change, and the vote that settles each matrix's rank."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from regraft.delta.difference import Difference, Matrix
from regraft.delta.svd import Spectrum, analyse
from regraft.engine.digests import same_values
from regraft.tensors.reader import Reader


@dataclass(frozen=True)
class Measurement:
    status: Literal["equal", "cast", "changed"]
    energy: float = 0.0
    """The squared norm of the change; the base's and the rounding noise's follow."""
    base_energy: float = 0.0
    noise_energy: float = 0.0
    precision: str | None = None
    spectrum: Spectrum | None = None


def measure(reader: Reader, matrix: Matrix, ranked: bool) -> Measurement:
    measurement, difference = first_look(reader, matrix, weigh_base=True)
    if difference is None or not ranked:
        return measurement
    return replace(measurement, spectrum=analyse(difference)[0])


def first_look(reader: Reader, matrix: Matrix, *, weigh_base: bool) -> tuple[Measurement, Difference | None]:
    """Whether anything changed, and the difference if there is one to analyse."""
    if same_values(reader, matrix.base, matrix.tuned):
        return Measurement("equal"), None
    if not (matrix.base.spec.is_float and matrix.tuned.spec.is_float) or matrix.base.spec.numel == 1:
        base, tuned = (reader.whole(value).cpu() for value in (matrix.base, matrix.tuned))
        return Measurement(
            "cast" if tuned.is_floating_point() and base.to(tuned.dtype).equal(tuned) else "changed"
        ), None
    difference = Difference(reader, matrix, weigh_base=weigh_base)
    status: Literal["equal", "cast", "changed"] = (
        "changed" if not difference.only_cast else "cast" if difference.energy else "equal"
    )
    measurement = Measurement(
        status, difference.energy, difference.base_energy, difference.noise.energy, difference.precision
    )
    return measurement, difference if status == "changed" else None


@dataclass(frozen=True)
class Vote:
    """A LoRA usually has one rank, so the matrices where it is plain speak for those where it fades into noise."""

    usual: int | None
    """None where most changes are not of low rank."""
    trusts_gaps: bool

    @classmethod
    def among(cls, spectra: Sequence[Spectrum]) -> "Vote":
        low = [spectrum for spectrum in spectra if spectrum.is_low]
        sharp = [spectrum.rank for spectrum in low if spectrum.is_sharp]
        if not low or 2 * len(low) < len(spectra):
            return cls(None, True)
        if 2 * len(sharp) > len(low):
            return cls(Counter(sharp).most_common(1)[0][0], True)
        return cls(max(spectrum.rank or 0 for spectrum in low), False)

    def rank_for(self, spectrum: Spectrum) -> int | None:
        """The rank of the LoRA behind this change, or None if there is none."""
        if spectrum.is_low and spectrum.is_sharp and self.trusts_gaps:
            return spectrum.rank
        if spectrum.rank is None or self.usual is None:
            return None
        if spectrum.rank <= self.usual:
            return self.usual
        return spectrum.rank if spectrum.is_low else None
