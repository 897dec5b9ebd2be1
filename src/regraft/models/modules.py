"""What a model's modules are, as far as surgery on their weights is concerned."""

import copy
import inspect
import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from types import FunctionType

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

# PEFT's wrapper hides a layer's own attributes, and its `weight` is the base's. A dtype or shape is safe to ask for.
_HIDDEN = ("stride", "kernel_size", "padding", "dilation", "num_embeddings", "embedding_dim", "padding_idx")
_REACH = re.compile(
    rf"self\.([\w.]+)\.(?:{'|'.join(_HIDDEN)}|weight(?!\.(?:dtype|device|shape|size|is_meta)|, torch\.Tensor))\b"
)
_NOT_FORWARD = re.compile(r"init|resize|tie|prune|weight_norm|^[gs]et_(in|out)put_embeddings")


class Layer(Enum):
    """The layers that PEFT can wrap."""

    LINEAR = auto()
    CONV1D = auto()
    """GPT-2's linear layer, whose weight is stored as [in, out]."""
    EMBEDDING = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    """torch's MultiheadAttention."""


_LAYERS: dict[type[nn.Module], Layer] = {
    nn.Linear: Layer.LINEAR,
    Conv1D: Layer.CONV1D,
    nn.Embedding: Layer.EMBEDDING,
    nn.Conv1d: Layer.CONVOLUTION,
    nn.Conv2d: Layer.CONVOLUTION,
    nn.Conv3d: Layer.CONVOLUTION,
    nn.MultiheadAttention: Layer.ATTENTION,
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(frozen=True)
class Module:
    layer: Layer | None
    parameters: tuple[str, ...]
    """Its own, in order."""
    called: bool = True
    """Its weights act only through a call of this very module, so a wrapper around it takes effect."""
    standard: bool = True
    """It computes what its `layer` does, and no more."""
    container: bool = False
    grouped: bool = False
    holds_experts: bool = False
    """A three-dimensional parameter of its own would be a stack of matrices."""
    transposed: bool = False
    """Its matrices are stored as [in, out]: a Conv1D's, or those of experts whose class says so."""
    submodel: bool = False

    @property
    def is_linear(self) -> bool:
        """Whether it multiplies by one matrix and does no more, whichever way round that is stored."""
        return self.layer in (Layer.LINEAR, Layer.CONV1D) and self.standard


def describe_modules(model: nn.Module) -> dict[str, Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    places = Counter(map(id, named.values()))
    reached = {
        f"{name}.{inner}".lstrip(".") for name, module in named.items() for inner in _reached_into(type(module).__mro__)
    }
    described = {}
    for name, module in named.items():
        parent = name.rpartition(".")[0]
        kind = next((kind for kind in _LAYERS if isinstance(module, kind)), None)
        container = isinstance(module, _CONTAINERS)
        described[name] = Module(
            layer=_LAYERS[kind] if kind else None,
            parameters=tuple(parameter for parameter, _ in module.named_parameters(recurse=False)),
            called=bool(name)
            and not container
            and places[id(module)] == 1
            and not isinstance(named[parent], nn.MultiheadAttention)
            and name not in reached,
            standard=kind is not None and _is_standard(module, kind),
            container=container,
            grouped=getattr(module, "groups", 1) != 1 and kind is not None,
            holds_experts=not (container or isinstance(module, nn.modules.conv._ConvNd))
            and all(next(inner.parameters(), None) is None for inner in module.children()),
            transposed=kind is Conv1D or bool(getattr(module, "is_transposed", False)),
            submodel=hasattr(module, "base_model_prefix"),
        )
    return described


def _is_standard(module: nn.Module, kind: type[nn.Module]) -> bool:
    if kind is nn.Embedding and hasattr(module, "embed_scale"):
        return True  # PEFT applies this scale to its own term too.
    if type(module).forward is kind.forward:
        return getattr(module, "padding_mode", "zeros") == "zeros"
    return kind is nn.Linear and _multiplies(module)


def _multiplies(module: nn.Module) -> bool:
    """Try a subclass of Linear on a small weight: Falcon's only multiplies, while a router also picks experts."""
    weight, inputs = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    small = copy.copy(module)
    small._parameters = {"weight": nn.Parameter(weight), "bias": None}
    try:
        return torch.equal(small.forward(inputs), inputs @ weight.T)
    except Exception:
        return False


@cache
def _reached_into(classes: tuple[type, ...]) -> frozenset[str]:
    """The layers whose insides a class uses itself, as Mamba's mixer does. A LoRA on one is skipped, or crashes."""
    names: set[str] = set()
    for base in classes[: classes.index(nn.Module)]:
        for name, member in vars(base).items():
            if inspect.isfunction(member) and not _NOT_FORWARD.search(name):
                function = inspect.unwrap(member)
                if not {"weight", *_HIDDEN}.isdisjoint(function.__code__.co_names):
                    names.update(_reached_by(function))
    return frozenset(names)


def _reached_by(function: FunctionType) -> list[str]:
    try:
        return _REACH.findall(inspect.getsource(function))
    except OSError:  # Without the source, any name that it uses may be one.
        return list(function.__code__.co_names)
