"""What GPTQ needs for one layer: the factor of its Hessian, and the weights to aim at."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.fitting.cholesky import Cholesky
from regraft.fitting.damping import best_damping
from regraft.fitting.gptq import Ldl, backwards
from regraft.fitting.hessians import Rows
from regraft.fitting.layers import Layer
from regraft.fitting.regression import cross_products
from regraft.models.running.products import linear
from regraft.tensors.derived import spill
from regraft.tensors.loading import read_back
from regraft.tensors.value import Ref

Aims = dict[str, Ref]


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


def prepare(
    group_size: int, movable: Mapping[str, bool], scratch: Path, original: Layer, *students: Layer
) -> tuple[SpilledLdl, *tuple[Aims, ...]]:
    """`movable` has the weights that are not tied, each with whether it is stored transposed."""
    factor = _factored(original, group_size)
    aims = [_aims(layer, movable, factor, scratch) if movable else {} for layer in students]
    return SpilledLdl.of(Ldl.of(factor.cholesky.lower, factor.order), scratch), *aims


def _factored(layer: Layer, group_size: int) -> _Factor:
    """A first pass finds the order, since summing the Hessian in it is cheaper than rearranging it."""
    energies = torch.zeros(layer.width, device=layer.device)
    for rows in layer.rows():
        energies += rows.inputs.square_().sum(0)
    hessian = layer.empty_hessian(order := backwards(energies, group_size))
    for rows in layer.rows():
        hessian.add(rows.inputs)
    damping = best_damping(hessian, (rows.inputs for rows in layer.rows(validation=True)))
    return _Factor(hessian.sure_factor(damping, layer.dtype), order)


def _aims(layer: Layer, movable: Mapping[str, bool], factor: _Factor, scratch: Path) -> Aims:
    """The weights that would best give the teacher's outputs, as they are stored.

    For a tall weight it is cheaper to regress the teacher's inputs on the student's, and to multiply afterwards.
    """
    first = layer.own(layer.names[0]).weight
    is_by_output = len(layer.names) == 1 and len(first) <= layer.width

    def missed(rows: Rows) -> Tensor:
        errors = torch.zeros_like(rows.inputs) if rows.errors is None else rows.errors
        if not is_by_output:
            return errors
        return linear(errors, first, layer.dtype) + (0 if rows.drift is None else rows.drift)

    aims, shift = {}, _shift(layer, missed, factor)
    for name, is_transposed in movable.items():
        aim = (weight := layer.own(name).weight).float()
        if shift is not None:
            aim = (shift if is_by_output else linear(weight, shift.T, layer.dtype)).add_(aim)
        aims[name] = spill(scratch, aim.T if is_transposed else aim)
    return aims


def _shift(layer: Layer, missed: Callable[[Rows], Tensor], factor: _Factor) -> Tensor | None:
    """The regression of what is missed on the inputs, at the strength that does best on the validation text."""
    if (cross := cross_products(layer, layer.rows(), missed)) is None:
        return None
    shift, along, size = factor.solve(cross), 0.0, 0.0
    del cross
    for rows in layer.rows(validation=True):
        given = linear(rows.inputs, shift, layer.dtype)
        along, size = along + float((given * missed(rows)).sum()), size + float(given.square().sum())
    return shift.mul_(min(max(along / size, 0), 1) if size else 0)
