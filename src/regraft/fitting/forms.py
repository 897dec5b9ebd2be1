"""Forms: a model as it will be stored, and what in it a step may change."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from regraft.adapters.adapted import Adapted, Orientation
from regraft.adapters.adapter import Factors
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.fitting.eora import best_factors
from regraft.fitting.hessians import Hessian
from regraft.models.running.model import RunningModel
from regraft.models.view import ModelView
from regraft.tensors.derived import Joined, rounded, spill
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

# At the usual divergence, a step of Adam moves a layer's output, a gain, a random factor or a fitted one by this share.
OUTPUT_STEP, GAIN_STEP, RANDOM_STEP, FACTOR_STEP = 1e-3, 1e-3, 0.04, 0.015
RANK = 8
Pair = tuple[Tensor, Tensor]
"""A layer's A and B."""


@dataclass(frozen=True, eq=False)
class Form(ABC):
    view: ModelView
    """The model before any step."""
    parts: Mapping[str, Value] = field(default_factory=dict, kw_only=True)
    """What the steps have made so far, in the form's own terms."""

    def with_parts(self, parts: Mapping[str, Value]) -> Self:
        return replace(self, parts={**self.parts, **parts})

    def weights_of(self, parts: Mapping[str, Value]) -> Mapping[str, Value]:
        """The parameters that some parts stand for, by their names in memory."""
        return parts

    @property
    def weights(self) -> dict[str, Value]:
        return {**self.view.tensors, **self.weights_of(self.parts)}


@dataclass(frozen=True, eq=False)
class Trainable:
    """A form, opened to gradients."""

    frozen: Mapping[str, Value]
    """The weights that the model has meanwhile, where those are not the form's."""
    factors: Mapping[str, Pair]
    """Each of these modules adds x·Aᵀ·Bᵀ to its output."""
    vectors: Mapping[str, Tensor]
    """These take the place of parameters."""
    rates: Sequence[tuple[Tensor, float]]
    """Every trained tensor, with its learning rate at the usual divergence."""
    parts: Callable[[], dict[str, Value]]
    """What those tensors now amount to."""
    gains: Mapping[str, Tensor] = field(default_factory=dict)
    """Factors on these matrices' outputs."""


@dataclass(frozen=True, eq=False)
class Continuous(Form):
    """A form that can take on any weight, or one near it. Regression and distillation need that."""

    @abstractmethod
    def may_change(self, name: str) -> bool: ...

    @abstractmethod
    def nearest(self, name: str, weight: Tensor, hessian: Hessian, scratch: Path) -> Value:
        """The part for a matrix, given as [out, in], that changes its outputs least on inputs with this Hessian."""

    @abstractmethod
    def trainable(self, model: RunningModel, seed: int, scratch: Path) -> Trainable: ...

    def stacked(self, name: str, experts: Sequence[Value]) -> Value:
        return Joined(self.view.tensors[name].spec, tuple(experts))

    def linear_layers(self, model: RunningModel) -> list[str]:
        """Those that can be changed alone. The head is as large as many blocks, and is often the embedding too."""
        untied = self.view.tensors.keys() - {*self.view.ties, *self.view.ties.values()}
        modules = self.view.architecture.modules
        names = (name for name in model.linear_layers if name != model.head and modules[name].called)
        return [name for name in names if f"{name}.weight" in untied and self.may_change(f"{name}.weight")]

    def stored(self, name: str, weight: Tensor, scratch: Path) -> Value:
        """A matrix or a vector, rounded as it will be saved."""
        turned = weight.T if weight.ndim == 2 and self.view.architecture.is_transposed(name) else weight
        return spill(scratch, rounded(turned.contiguous(), self.view.tensors[name].spec.torch_dtype, name))

    def with_factors(self, name: str, base: Value, factors: Pair, scratch: Path, dtype: str) -> Adapted:
        """A weight plus B·A, added in fp32 and rounded once."""
        layout = Orientation.TRANSPOSED if self.view.architecture.is_transposed(name) else Orientation.PLAIN
        a, b = (spill(scratch, factor) for factor in factors)
        return Adapted(base.spec.as_dtype(dtype), name, base, Factors(a, b), layout, 1.0, 1.0, False)


@dataclass(frozen=True, eq=False)
class Dense(Continuous):
    """An ordinary model. Distillation trains its gains and biases, and a low-rank correction to each linear layer."""

    def may_change(self, name: str) -> bool:
        return True

    @property
    def checkpoint(self) -> Checkpoint:
        view, checkpoint = self.view, self.view.checkpoint
        return replace(checkpoint, tensors={**checkpoint.tensors, **view.on_disk(self.parts, view.tensors)})

    def nearest(self, name: str, weight: Tensor, hessian: Hessian, scratch: Path) -> Value:
        return self.stored(name, weight, scratch)

    def trainable(self, model: RunningModel, seed: int, scratch: Path) -> Trainable:
        generator, factors, weights = torch.Generator().manual_seed(seed), dict[str, Pair](), self.weights
        for module in self.linear_layers(model):
            name = f"{module}.weight"
            outputs, inputs = weights[name].spec.shape[:: -1 if self.view.architecture.is_transposed(name) else 1]
            # A is as large as the weight, so that one learning rate for B suits layers of any size and scale.
            size = _size(weights[name].read(Reader(), weights[name].spec.blocks()[0]))
            a = size * torch.randn(RANK, inputs, dtype=torch.float32, generator=generator)
            factors[module] = a.to(model.device), torch.zeros(outputs, RANK, device=model.device)
        vectors = {name: model.weight(name).float().clone() for name in self._gains(model)}

        def parts() -> dict[str, Value]:
            names = {f"{module}.weight": pair for module, pair in factors.items()}
            return {name: self.stored(name, vector, scratch) for name, vector in vectors.items()} | {
                name: self.with_factors(name, weights[name], pair, scratch, weights[name].spec.dtype)
                for name, pair in names.items()
            }

        rates = [rate for a, b in factors.values() for rate in ((a, RANDOM_STEP * _size(a)), (b, OUTPUT_STEP / RANK))]
        rates += [(vector, GAIN_STEP * _size(vector)) for vector in vectors.values()]
        return Trainable({}, factors, vectors, rates, parts)

    def _gains(self, model: RunningModel) -> list[str]:
        norms = {name for name, module in model.module.named_modules() if "Norm" in type(module).__name__}
        parameters = (name for name, _ in model.module.named_parameters() if owner_of(name) in norms)
        own = (name for name in parameters if name in self.view.group_of and len(self.view.tied_to(name)) == 1)
        return list(filter(self.may_change, own))


@dataclass(frozen=True, eq=False)
class LowRank(Continuous):
    """An adapter: each of these weights stays its base plus factors."""

    bases: Mapping[str, Value]
    dtype: str
    """That of the factors."""
    rank: int | None = None
    """For a weight that regression gives new factors. Distillation keeps each one's own."""
    whole: Collection[str] = ()
    """The adapter stores these weights whole, as it does a classifier's head, so they may change freely."""

    def may_change(self, name: str) -> bool:
        return name in self.bases or name in self.whole

    def nearest(self, name: str, weight: Tensor, hessian: Hessian, scratch: Path) -> Value:
        if name in self.whole or self.rank is None:
            return self.stored(name, weight, scratch)
        base = Reader(str(weight.device)).whole(self.bases[name]).float()
        change = weight - (base.T if self.view.architecture.is_transposed(name) else base)
        return self._part(name, best_factors(change, hessian, self.rank), scratch)

    def trainable(self, model: RunningModel, seed: int, scratch: Path) -> Trainable:
        reader, weights, factors = Reader(model.device), self.weights, dict[str, Pair]()
        for module in model.linear_layers:
            if (name := f"{module}.weight") in self.bases and isinstance(weight := weights[name], Adapted):
                a, b = reader.whole(weight.factors.a).float(), reader.whole(weight.factors.b).float()
                factors[module] = a.clone(), weight.scale * b
        frozen = {f"{module}.weight": self.bases[f"{module}.weight"] for module in factors}
        rates = [(one, FACTOR_STEP * _size(one) or OUTPUT_STEP / RANK) for pair in factors.values() for one in pair]
        part = partial(self._part, scratch=scratch)
        return Trainable(
            frozen, factors, {}, rates, lambda: dict(zip(frozen, map(part, frozen, factors.values()), strict=True))
        )

    def _part(self, name: str, factors: Pair, scratch: Path) -> Adapted:
        a, b = (rounded(factor.detach(), getattr(torch, self.dtype), "A factor of the adapter") for factor in factors)
        return self.with_factors(name, self.bases[name], (a, b), scratch, "float32")


def _size(tensor: Tensor) -> float:
    return float(tensor.float().square().mean().sqrt())
