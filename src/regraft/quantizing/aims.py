"""What GPTQ needs for one layer: the factor of its Hessian, and the weights to aim at."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.fitting.cholesky import Cholesky
from regraft.fitting.damping import best_damping
from regraft.fitting.gptq import Ldl, backwards
from regraft.fitting.hessians import Rows, row_scales, typical_energy
from regraft.fitting.layers import Layer
from regraft.fitting.regression import cross_products
from regraft.fitting.solver_jobs import solved
from regraft.models.running.products import linear
from regraft.models.view import ModelView
from regraft.tensors.derived import spill
from regraft.tensors.loading import read_back
from regraft.tensors.value import Ref
from regraft.workspace import Workspace

Aims = dict[str, list[Ref]]
"""Each weight in pieces, since a head in fp32 would take gigabytes."""
_CHUNK_ELEMENTS = 1 << 24
_CHUNKS_FOR_ORDER = 4
_STRENGTH = 0.5
"""Least squares shrinks what it cannot predict, and over many layers that costs more KL than the closer fit gains."""


@dataclass(frozen=True)
class SpilledLdl:
    order: Ref
    shares: Ref
    """Transposed."""
    importance: Ref

    @classmethod
    def of(cls, ldl: Ldl, scratch: Path) -> "SpilledLdl":
        parts = torch.from_numpy(ldl.order), ldl.shares.T, torch.from_numpy(ldl.importance)
        return cls(*(spill(scratch, part) for part in parts))

    def read(self) -> Ldl:
        return Ldl(read_back(self.order).numpy(), read_back(self.shares).T, read_back(self.importance).numpy())


class _Factor(NamedTuple):
    cholesky: Cholesky
    order: Tensor

    def solve(self, rows: Tensor) -> Tensor:
        """rows·H⁻¹, in the layer's own order."""
        solved = self.cholesky.solve(rows.gather(1, self.order.expand(len(rows), -1)))
        return solved.gather(1, self.order.argsort().expand(len(rows), -1))


class Prepared(NamedTuple):
    ldls: list[SpilledLdl]
    """For the layer, or for each expert."""
    aims: list[list[Aims]]
    """For each student, the same."""

    def remove(self) -> None:
        pieces = (ref for aims in chain(*self.aims) for refs in aims.values() for ref in refs)
        for ref in chain(pieces, *(vars(ldl).values() for ldl in self.ldls)):
            ref.file.path.unlink()


def prepare(
    work: Workspace, view: ModelView, group_size: int, original: Sequence[Layer], students: Sequence[Sequence[Layer]]
) -> Prepared:
    """Each has one layer, or the same matrix of every expert of a stack.

    Experts see too few tokens to learn corrections of their own. Their first matrices share one, and the second have
    none.
    """
    first, scratch, solve = original[0], work.scratch, partial(_solved, group_size, work.scratch)
    movable = [name for name in first.names if not view.tied_to(name)[1:]]
    corrected = [layers[0] for layers in students if movable]
    if first.expert is None:
        ((ldl, shifts),) = solved(work, solve, [[first, *corrected]])
        ldls = [ldl]
    else:
        ldls = [ldl for ldl, _ in solved(work, solve, ([expert] for expert in original))]
        pooled = [layer.pooled for layer in (first, *corrected) if layer.pooled]
        (shifts,) = solved(work, partial(_pooled_shifts, group_size, scratch), [pooled]) if pooled[1:] else [[]]
    aims = [
        [_aims(layer, movable, shift, view, scratch) for layer in layers]
        for layers, shift in zip_longest(students, shifts)
    ]
    for ref in filter(None, shifts):
        ref.file.path.unlink()
    return Prepared(ldls, aims)


def _solved(group_size: int, scratch: Path, original: Layer, *students: Layer) -> tuple[SpilledLdl, list[Ref | None]]:
    shifts = _shifts(students, factor := _factored(original, group_size), scratch)
    return SpilledLdl.of(Ldl.of(factor.cholesky.lower, factor.order), scratch), shifts


def _pooled_shifts(group_size: int, scratch: Path, original: Layer, *students: Layer) -> list[Ref | None]:
    return _shifts(students, _factored(original, group_size), scratch)


def _shifts(students: Sequence[Layer], factor: _Factor, scratch: Path) -> list[Ref | None]:
    return [None if (shift := _shift(layer, factor)) is None else spill(scratch, shift) for layer in students]


def _factored(layer: Layer, group_size: int) -> _Factor:
    """The first rows set the order, since summing the Hessian in it is cheaper than rearranging it."""
    chunks, energies = (rows.inputs for rows in layer.rows()), torch.zeros(layer.width, device=layer.device)
    first = []
    for inputs in islice(chunks, _CHUNKS_FOR_ORDER):
        first.append(inputs.to(layer.dtype, copy=True))
        energies += inputs.square_().sum(0)
    hessian = layer.empty_hessian(order := backwards(energies, group_size))
    for inputs in chain((first.pop() for _ in range(len(first))), chunks):
        hessian.add(inputs)
    damping = best_damping(hessian, (rows.inputs for rows in layer.rows(validation=True)))
    return _Factor(hessian.sure_factor(damping, layer.dtype), order)


def _is_by_output(layer: Layer, weight: Tensor) -> bool:
    """For a tall weight it is cheaper to regress the teacher's inputs on the student's, and to multiply afterwards."""
    return layer.expert is None and len(layer.names) == 1 and weight.ndim == 2 and len(weight) <= layer.width


def _aims(layer: Layer, names: Sequence[str], spilled: Ref | None, view: ModelView, scratch: Path) -> Aims:
    """The weights that would best give the teacher's outputs, as they are stored."""
    if spilled is None:
        return {}
    aims, shift = Aims(), read_back(spilled).to(layer.device)
    for name in names:
        weight, is_transposed = layer.own(name).weight, view.architecture.is_transposed(name)
        is_by_output = _is_by_output(layer, weight)
        for rows in [weight] if is_transposed or is_by_output else weight.split(_CHUNK_ELEMENTS // layer.width):
            aim = (shift.float() if is_by_output else linear(rows, shift.T, layer.dtype)).add_(rows)
            aims.setdefault(name, []).append(spill(scratch, aim.T if is_transposed else aim))
    return aims


def _shift(layer: Layer, factor: _Factor) -> Tensor | None:
    """The regression of what is missed on the inputs, as far as the validation text bears it out."""
    own = layer.own(layer.names[0]).weight
    weight = own if _is_by_output(layer, own) else None
    del own  # A head is too large to keep meanwhile.
    typical: float | None = None

    def missed(rows: Rows) -> Tensor:
        nonlocal typical
        errors = torch.zeros_like(rows.inputs) if rows.errors is None else rows.errors
        if weight is None:
            return errors
        if rows.drift is None:
            return linear(errors, weight, layer.dtype)
        # An attention sink's drift is as outsized as its stream, though its input is normalised like any other.
        drift = rows.drift / rows.scales
        typical = typical or typical_energy(drift)
        return linear(errors, weight, layer.dtype) + drift * row_scales(drift, rows.scales[:, 0].square(), typical)

    if (cross := cross_products(layer, layer.rows(), missed)) is None:
        return None
    shift, along, size = factor.solve(cross), 0.0, 0.0
    del cross
    for rows in layer.rows(validation=True):
        given = linear(rows.inputs, shift, layer.dtype)
        along, size = along + float((given * missed(rows)).sum()), size + float(given.square().sum())
    return shift.mul_(_STRENGTH * min(along / size, 1)).to(layer.dtype) if along > 0 else None
