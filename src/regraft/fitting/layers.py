"""A layer as a solver sees it: its weights, its teachers' weights, and the text's rows at its input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.fitting.hessians import Hessian, Rows, row_scales, typical_energy
from regraft.models.running.model import RunningModel

CHUNK_ROWS = 1024


class Linear(NamedTuple):
    weight: Tensor
    """As [out, in], in its stored type."""
    bias: Tensor | None

    @classmethod
    def of(cls, model: RunningModel, name: str, expert: int | None) -> "Linear":
        bias_name = f"{name.removesuffix('weight')}bias" if expert is None else f"{name}_bias"
        weight, bias = model.weight(name), model.weight(bias_name) if bias_name in model.view.tensors else None
        if expert is not None:
            weight, bias = weight[expert], None if bias is None else bias[expert]
        return cls(weight.T if model.architecture.is_transposed(name) else weight, bias)

    def cloned(self) -> "Linear":
        """An expert's matrix is a view, which would be saved with its whole stack."""
        return Linear(self.weight.clone(), None if self.bias is None else self.bias.clone())


class Tokens(NamedTuple):
    """One batch at a layer, with a row for each token that counts."""

    inputs: Tensor
    taught: Tensor | None
    """The teacher's inputs."""
    drift: Tensor | None
    weights: Tensor
    """How much each counts."""
    teacher: int


@dataclass(eq=False)
class Layer:
    """The weights that read one input, as q, k and v do; or one matrix of one expert."""

    names: list[str]
    expert: int | None
    width: int
    device: str
    dtype: torch.dtype
    """That in which to multiply."""
    tokens: Callable[[bool], Iterable[Tokens]]
    """Those for validation, or those for training."""
    own: Callable[[str], Linear]
    """From one of `names`."""
    taught: Callable[[int, str], Linear]
    """From a teacher's number and one of `names`."""
    is_bridge: bool = False
    """Whether it has to stand in for whole blocks that the student lacks, so that its teacher's weight is no guide."""
    pooled: "Layer | None" = None
    """For an expert's first matrix: the same input, with the tokens of all the experts."""
    typical_energy: float | None = None
    """Of a row. The first chunk sets it."""

    def empty_hessian(self, order: Tensor | None = None) -> Hessian:
        return Hessian(self.width, self.device, self.dtype, order)

    def rows(self, *, validation: bool = False) -> Iterator[Rows]:
        """In chunks that make efficient products, and that bound the memory however much text there is."""
        waiting: list[Tokens] = []
        for tokens in (tokens for tokens in self.tokens(validation) if len(tokens.inputs)):
            count = len(tokens.inputs) + sum(len(one.inputs) for one in waiting)
            if waiting and (tokens.teacher != waiting[0].teacher or count > CHUNK_ROWS):
                yield self._joined(waiting)
            waiting.append(tokens)
        if waiting:
            yield self._joined(waiting)

    def _joined(self, waiting: list[Tokens]) -> Rows:
        inputs, weights = torch.cat([one.inputs for one in waiting]), torch.cat([one.weights for one in waiting])
        taught, drift = _all_of([one.taught for one in waiting]), _all_of([one.drift for one in waiting])
        teacher = waiting[0].teacher
        waiting.clear()
        self.typical_energy = self.typical_energy or typical_energy(inputs)
        scales = row_scales(inputs, weights, self.typical_energy)
        errors = None if taught is None else taught.sub_(inputs).mul_(scales)
        return Rows(inputs.mul_(scales), errors, None if drift is None else drift.mul_(scales), scales, teacher)


def _all_of(parts: list[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if len(present) == len(parts) else None
