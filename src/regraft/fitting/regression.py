"""Refitting each linear layer in closed form, so that it does for each text what that text's teacher does.

Z holds the inputs that reach the layer in the student, and X those that reach it in the teacher, whose weight is T. The
target is Z·Tᵀ + alpha·((X − Z)·Tᵀ + D), where D is the residual stream's error so far if the layer writes to that. At
alpha 1 the layer also makes up for the errors of those before it; at 0 it only imitates the teacher's, as in RegMean++.
The change to the weight is the ridge solution for what the layer now misses of that target. The damping and alpha are
those with the least error on the validation text.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from regraft.fitting.cholesky import Cholesky
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.fit import Student
from regraft.fitting.forms import Continuous, Form
from regraft.fitting.hessians import Hessian, Rows
from regraft.fitting.layers import Layer, Linear
from regraft.fitting.sequential import Sequential
from regraft.fitting.side_by_side import counterpart
from regraft.fitting.solver_jobs import solved
from regraft.fitting.teachers import Teacher
from regraft.models import roles
from regraft.models.running.model import RunningModel
from regraft.models.running.products import linear
from regraft.tensors.names import owner_of
from regraft.tensors.value import Value

DAMPINGS = (30.0, 3.0, 0.3, 0.03, 0.003)
_LEAST_FOR_BF16 = 0.3
ALPHAS = (1.0, 0.5, 0.0)
# Random projections keep squared errors in proportion, so the choice is made on this many outputs and not on all.
_SKETCH = 48
Missed = Callable[[Rows], tuple[Tensor, Tensor]]
"""For some rows, what imitating the teacher's layer would add to the outputs, and what correcting would add to that."""


class Regression(Sequential):
    name, title = "layers", "refitting the layers"

    def modules(self, form: Form, model: RunningModel, teachers: Sequence[Teacher]) -> list[str]:
        """Those that have a counterpart of the same shape in every teacher."""
        assert isinstance(form, Continuous)
        shapes, stacks = model.architecture.shapes, model.weights.stacks
        routers = [name for name in roles.router_tensors(shapes) if shapes[name][1:] == model.widths[:1]]
        weights = [f"{name}.weight" for name in form.linear_layers(model) if not roles.expert_of(name)]
        weights += [name for name in routers if name.endswith(".weight")] + [one.matrices[1] for one in stacks.values()]
        if any(len(one.alignment.blocks or one.model.blocks) != len(model.blocks) for one in teachers):
            return []
        return [
            owner_of(name)
            for name in dict.fromkeys(weights)
            if form.may_change(name) and all(_is_taught(model, teacher, name) for teacher in teachers)
        ]

    def is_fast(self, student: Student) -> bool:
        return student.tolerates_bf16

    def solve(self, student: Student, layers: Sequence[Layer]) -> Mapping[str, Value]:
        form, scratch = student.form, student.work.scratch
        assert isinstance(form, Continuous)
        results = solved(student.work, regress, ([one] for one in layers))
        if (layer := layers[0]).expert is None:
            ((changes, hessian),) = results
            weights = {name: change.add_(layer.own(name).weight) for name, change in changes.items()}
            return {name: form.nearest(name, weight, hessian, scratch) for name, weight in weights.items()}
        (name,) = layer.names
        experts = (
            changes.get(name, 0) + one.own(name).weight for (changes, _), one in zip(results, layers, strict=True)
        )
        return {name: form.stacked(name, [form.stored(name, weight, scratch) for weight in experts])}

    def cost_of_layer(self, forecast: Forecast, width: int, outputs: int, tokens: int) -> Cost:
        sums = forecast.products(tokens * width * (width + 6 * outputs), fast=True)
        solving = forecast.products(2 * width**3 + 3 * width**2 * outputs, fast=True)
        return Cost(sums + solving, 4 * width * (2 * width + 4 * outputs), 2 * width * outputs)


def regress(
    layer: Layer, missed_by: Callable[[str, Tensor | None], Missed] | None = None
) -> tuple[dict[str, Tensor], Hessian]:
    """A change to each weight for which the validation text shows a gain, and the Hessian of all the rows.

    `missed_by` takes a name, and a matrix to project the outputs with. By default it compares with the teachers.
    """
    missed_by = missed_by or (lambda name, sketch: _missed(layer, name, sketch))
    sketched = [missed_by(name, _sketch(len(layer.own(name).weight), layer.device)) for name in layer.names]

    def small(rows: Rows) -> Tensor:
        return torch.stack([_padded(part) for missed in sketched for part in missed(rows)], 1).flatten(1)

    hessian = layer.empty_hessian()
    cross = cross_products(layer, layer.rows(), small, hessian)
    validation = [(rows.inputs.to(layer.dtype), small(rows)) for rows in layer.rows(validation=True)]
    if cross is None or not validation:
        return {}, hessian
    choices = dict(zip(layer.names, _choose(hessian, cross, validation, layer.dtype), strict=True))
    for inputs, _ in validation:
        hessian.add(inputs)
    del validation

    changes: dict[str, Tensor] = {}
    for damping in {choice[0] for choice in choices.values() if choice}:
        chosen = {name: (missed_by(name, None), one[1]) for name, one in choices.items() if one and one[0] == damping}

        def whole(rows: Rows, chosen: Mapping[str, tuple[Missed, float]] = chosen) -> Tensor:
            return torch.cat([torch.add(*missed(rows), alpha=alpha) for missed, alpha in chosen.values()], 1)

        cross = cross_products(layer, (rows for part in (False, True) for rows in layer.rows(validation=part)), whole)
        if cross is not None and (factor := _factor(hessian, damping)):
            changes |= zip(
                chosen, factor.solve(cross).split([len(layer.own(name).weight) for name in chosen]), strict=True
            )
    return changes, hessian


def cross_products(
    layer: Layer, chunks: Iterable[Rows], targets: Callable[[Rows], Tensor], hessian: Hessian | None = None
) -> Tensor | None:
    """Σ target·zᵀ, as [out, in]."""
    total = None
    for rows in chunks:
        product = linear(targets(rows).T, rows.inputs.to(layer.dtype).T, layer.dtype)
        total = product if total is None else total.add_(product)
        if hessian:
            hessian.add(rows.inputs)
    return total


def _choose(
    hessian: Hessian, cross: Tensor, validation: Sequence[tuple[Tensor, Tensor]], dtype: torch.dtype
) -> list[tuple[float, float] | None]:
    """For each weight the damping and alpha, or None if no change lowers the error."""
    wanted = torch.cat([missed for _, missed in validation]).unflatten(1, (-1, 2, _SKETCH)).sum(2)
    least: list[float] = wanted.square().sum((0, 2)).tolist()
    choices: list[tuple[float, float] | None] = [None] * len(least)
    for damping in DAMPINGS:
        if (factor := _factor(hessian, damping)) is None:
            break
        change = factor.solve(cross)
        del factor
        given = torch.cat([linear(inputs, change, dtype) for inputs, _ in validation]).unflatten(1, (-1, 2, _SKETCH))
        for alpha in ALPHAS:
            errors = (wanted - given[:, :, 0] - alpha * given[:, :, 1]).square().sum((0, 2))
            for index, error in enumerate(errors.tolist()):
                if error < least[index]:
                    least[index], choices[index] = error, (damping, alpha)
        if not any(choice and choice[0] == damping for choice in choices):
            break
    return choices


def _factor(hessian: Hessian, damping: float) -> Cholesky | None:
    """Strong damping hides the rounding of fast products."""
    return hessian.factor(damping, hessian.dtype if damping >= _LEAST_FOR_BF16 else torch.float32)


def _missed(layer: Layer, name: str, sketch: Tensor | None) -> Missed:
    def projected(outputs: Tensor) -> Tensor:
        return outputs if sketch is None else linear(outputs, sketch)

    @cache
    def terms(teacher: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """T, T − W, and the same difference of their biases. Differences are taken first, as bf16 would lose them."""
        own, theirs = layer.own(name), layer.taught(teacher, name)
        matrices = (projected(one.T).T.to(layer.dtype) for one in (theirs.weight, theirs.weight.float() - own.weight))
        return *matrices, projected(bias) if (bias := _bias_gap(own, theirs)) is not None else None  # type: ignore[return-value]

    def missed(rows: Rows) -> tuple[Tensor, Tensor]:
        theirs, gap, bias = terms(rows.teacher)
        imitating = linear(rows.inputs, gap, layer.dtype)
        imitating += 0 if bias is None else rows.scales * bias
        correcting = torch.zeros_like(imitating) if rows.errors is None else linear(rows.errors, theirs, layer.dtype)
        correcting += 0 if rows.drift is None else projected(rows.drift)
        return (torch.zeros_like(imitating), correcting + imitating) if layer.is_bridge else (imitating, correcting)

    return missed


def _bias_gap(own: Linear, theirs: Linear) -> Tensor | None:
    return None if own.bias is None or theirs.bias is None else (theirs.bias - own.bias)[None]


def _sketch(outputs: int, device: str) -> Tensor | None:
    """Fixed random directions, unless there are few outputs."""
    if outputs <= _SKETCH:
        return None
    return torch.randn(_SKETCH, outputs, dtype=torch.float32, generator=torch.Generator().manual_seed(0)).to(device)


def _padded(outputs: Tensor) -> Tensor:
    return torch.nn.functional.pad(outputs, (0, _SKETCH - outputs.shape[1]))


def _is_taught(model: RunningModel, teacher: Teacher, name: str) -> bool:
    theirs = teacher.model.view.tensors.get(counterpart(model, teacher, name))
    return theirs is not None and theirs.spec.shape[-2:] == model.architecture.shapes[name][-2:]
