"""Refitting one linear layer in closed form, so that it does for each text what that text's teacher does.

Z holds the inputs that reach the layer in the merged model, and X those that reach it in the teacher. The target is
(Z + alpha·(X − Z))·Tᵀ for the teacher's weight T. At alpha 1 the layer also makes up for the errors of those before it;
at 0 it only imitates the teacher's layer, as in RegMean++. The change to the weight is the ridge solution for what the
layer now misses of that target. The ridge and alpha are those with the least error on rows that were left out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

RIDGES = (0.003, 0.03, 0.3, 3.0, 30.0)
"""In units of a typical row's energy for each input."""
ALPHAS = (1.0, 0.5, 0.0)
# The first position can have thousands of times a typical row's energy. It must be fitted, but must not decide alone.
_MOST_ENERGY = 30.0
# Random projections keep squared errors in proportion, so the choice is made on this many outputs and not on all.
_SKETCH = 48


@dataclass(frozen=True)
class LayerRows:
    """One text at one layer."""

    inputs: Tensor
    """Z, as [rows, in]."""
    is_validation: Tensor
    """For each row, whether it is left out while the ridge and alpha are chosen."""
    importance: Tensor
    """For each row, how much it counts."""


@dataclass(frozen=True)
class TeacherLayer:
    """The same rows in the text's teacher."""

    inputs: Tensor
    """X, as [rows, in]."""
    weight: Tensor
    """[out, in]."""
    bias: Tensor | None = None


@dataclass(frozen=True)
class Refit:
    weight: Tensor
    ridge: float
    alpha: float


class Regression:
    """The inputs of a layer. Layers that read the same inputs, such as q, k and v, share one."""

    def __init__(self, texts: Sequence[LayerRows]) -> None:
        self.texts = texts
        energies = [torch.linalg.vector_norm(text.inputs, dim=1).square() for text in texts]
        typical = float(torch.cat(energies).median())
        scales = [
            (text.importance * (_MOST_ENERGY * typical / energy).nan_to_num(1).clamp(max=1)).sqrt()
            for text, energy in zip(texts, energies, strict=True)
        ]
        self._scales = torch.cat(scales)[:, None]
        is_validation = torch.cat([text.is_validation for text in texts])
        # With the training rows first, each part is a view.
        self._places = is_validation.int().argsort(stable=True).argsort()
        self._split = len(is_validation) - int(is_validation.sum())
        self._inputs = self._arranged((text.inputs for text in texts), texts[0].inputs.shape[1])
        self._unit = typical * sum(float(text.importance.sum()) for text in texts) / self._inputs.shape[1]
        # With fewer rows than inputs, the same solution comes from the smaller matrix of products between rows.
        self._is_dual = len(self._inputs) < self._inputs.shape[1]
        if self._is_dual:
            self._gram = self._inputs @ self._inputs.T
            self._training_gram = self._gram[: self._split, : self._split]
        else:
            training, validation = self._inputs[: self._split], self._inputs[self._split :]
            self._training_gram = training.T @ training
            self._gram = torch.addmm(self._training_gram, validation.T, validation)

    def refit(self, weight: Tensor, bias: Tensor | None, teachers: Sequence[TeacherLayer]) -> Refit | None:
        """A better weight, or None if no change lowers the error on the validation rows."""
        if not (0 < self._split < len(self._inputs) and self._unit > 0):
            return None
        if (choice := self._choose(weight, bias, teachers)) is None:
            return None
        ridge, alpha = choice
        change = self._solve(self._gram, self._inputs, self._missed(weight, bias, teachers, alpha), ridge)
        return None if change is None else Refit(weight + change.T, ridge, alpha)

    def low_rank(self, delta: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """The factors A and B of this rank whose outputs on these inputs are closest to those of `delta`."""
        # The rows of the ridge keep the directions that the text happens not to use from being dropped for nothing.
        outputs = torch.cat([self._inputs @ delta.T, math.sqrt(RIDGES[1] * self._unit) * delta.T])
        basis = _projection(len(delta), 2 * rank + 8, delta.device)
        for _ in range(4):
            basis = torch.linalg.qr(outputs.T @ (outputs @ basis)).Q
        b = basis @ torch.linalg.svd(outputs @ basis, full_matrices=False).Vh[:rank].T
        return b.T @ delta, b

    def _choose(
        self, weight: Tensor, bias: Tensor | None, teachers: Sequence[TeacherLayer]
    ) -> tuple[float, float] | None:
        sketch = _projection(len(weight), _SKETCH, weight.device).T

        def sketched(vector: Tensor | None) -> Tensor | None:
            return None if vector is None else sketch @ vector

        small = [TeacherLayer(layer.inputs, sketch @ layer.weight, sketched(layer.bias)) for layer in teachers]
        missed = torch.cat([self._missed(sketch @ weight, sketched(bias), small, alpha) for alpha in (1.0, 0.0)], 1)
        split, wanted = self._split, missed[self._split :, : len(sketch)]
        least, choice = float(wanted.square().sum()), None
        for ridge in reversed(RIDGES) if least else ():
            change = self._solve(self._training_gram, self._inputs[:split], missed[:split], ridge)
            if change is None:
                break
            correcting, imitating = (self._inputs[split:] @ change).chunk(2, dim=1)
            for alpha in ALPHAS:
                if (error := float((wanted - torch.lerp(imitating, correcting, alpha)).square().sum())) < least:
                    least, choice = error, (ridge, alpha)
        return choice

    def _missed(self, weight: Tensor, bias: Tensor | None, teachers: Sequence[TeacherLayer], alpha: float) -> Tensor:
        """The target less the layer's present output."""

        def parts() -> Iterator[Tensor]:
            for text, teacher in zip(self.texts, teachers, strict=True):
                part = text.inputs @ (teacher.weight - weight).T
                if alpha:
                    part.addmm_(teacher.inputs - text.inputs, teacher.weight.T, alpha=alpha)
                yield part if bias is None or teacher.bias is None else part.add_(teacher.bias - bias)

        return self._arranged(parts(), len(weight))

    def _arranged(self, parts: Iterator[Tensor], width: int) -> Tensor:
        """The texts' rows as one matrix, each scaled by how much it counts."""
        rows, start = self._scales.new_empty(len(self._scales), width), 0
        for part in parts:
            span = slice(start, start + len(part))
            rows[self._places[span]] = part * self._scales[span]
            start = span.stop
        return rows

    def _solve(self, gram: Tensor, inputs: Tensor, targets: Tensor, ridge: float) -> Tensor | None:
        """The ridge solution as [in, out], or None if this ridge is too weak for fp32."""
        damped = gram.clone()
        damped.diagonal().add_(ridge * self._unit)
        factor, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            return None
        if self._is_dual:
            return inputs.T @ torch.cholesky_solve(targets, factor)
        return torch.cholesky_solve(inputs.T @ targets, factor)


def regression_bytes(rows: int, inputs: int, outputs: int) -> int:
    """The memory that a refit takes beyond the rows and weights that it is given."""
    return 4 * (rows * (2 * inputs + 2 * outputs) + 4 * min(rows, inputs) ** 2 + 4 * inputs * outputs)


def _projection(size: int, most: int, device: torch.device) -> Tensor:
    """[size, at most `most`]: fixed random directions, or all directions where there are few."""
    if size <= most:
        return torch.eye(size, dtype=torch.float32, device=device)
    return torch.randn(size, most, dtype=torch.float32, generator=torch.Generator().manual_seed(0)).to(device)
