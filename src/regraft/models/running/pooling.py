"""From token states to one embedding, as a sentence-transformers folder describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sentence_modules import POOLING_FLAGS, SentenceModules
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.tensors.names import split_component

_Tensors = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Pooling:
    modes: tuple[str, ...]
    steps: tuple[Callable[[_Tensors, Tensor], Tensor], ...]
    """The modules after the pooling. Each takes the tensors below, and the embeddings so far."""
    tensors: tuple[str, ...]
    """The components' tensors that the steps use."""
    prompts: Mapping[str, str]
    default_prompt: str
    includes_prompt: bool
    lowers_case: bool
    longest: int | None

    def prompt_for(self, *, is_query: bool) -> str:
        names = ("query",) if is_query else ("document", "passage", "corpus")
        return next((self.prompts[name] for name in (self.default_prompt, *names) if name in self.prompts), "")

    def embed(self, states: Tensor, mask: Tensor, tensors: _Tensors) -> Tensor:
        embeddings = torch.cat([pooled(states, mask, mode) for mode in self.modes], dim=1)
        for step in self.steps:
            embeddings = step(tensors, embeddings)
        return embeddings


def pooled(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """[examples, width], from the states at the positions where the mask is true."""
    numbers = mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode in ("cls", "lasttoken"):
        chosen = mask.int().argmax(1) if mode == "cls" else numbers.argmax(1)
        return states[torch.arange(len(states), device=mask.device), chosen]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = (numbers if mode == "weightedmean" else mask).to(states.dtype)[..., None]
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def read_pooling(checkpoint: Checkpoint) -> Pooling | None:
    """None for a folder that lists no pooling module."""
    listed = SentenceModules.of(checkpoint)
    if not (modes := listed.pooling_modes):
        return None
    kinds = [module.kind for module in listed.modules]
    position = kinds.index("Pooling")
    unknown = {*kinds[:position]} - {"Transformer"} | {*kinds[position + 1 :]} - {*_STEPS, "Dropout"}
    if unknown := unknown | {*modes} - {*POOLING_FLAGS}:
        raise RegraftError(f"{checkpoint.label} cannot be run: regraft does not know its {min(unknown)} module.")

    steps = []
    used: list[str] = []
    for kind, folder, config in listed.modules[position + 1 :]:
        names = {
            inside: name
            for name, (component, inside) in ((name, split_component(name)) for name in checkpoint.tensors)
            if component and component.startswith(f"{folder}/")
        }
        if _WEIGHT_OF.get(kind) not in (None, *names):
            raise RegraftError(f"{checkpoint.label} cannot be run: the weights of its module {folder} are missing.")
        if kind in _STEPS:
            steps.append(partial(_STEPS[kind], config, names))
            used += names.values()
    return Pooling(
        modes,
        tuple(steps),
        tuple(used),
        prompts=listed.prompts,
        default_prompt=listed.default_prompt,
        includes_prompt=listed.pools_prompt,
        lowers_case=listed.lowers_case,
        longest=listed.longest,
    )


def _dense(config: Json, names: Mapping[str, str], tensors: _Tensors, embeddings: Tensor) -> Tensor:
    activation = getattr(nn, config.get("activation_function", "Tanh").rpartition(".")[2], None)
    if activation is None:
        raise RegraftError(f"A dense module's activation, {config['activation_function']}, is not one of torch's.")
    bias = tensors[names["linear.bias"]] if "linear.bias" in names else None
    output: Tensor = activation()(functional.linear(embeddings, tensors[names["linear.weight"]], bias))
    if not config.get("use_residual"):
        return output
    is_projected = "residual.weight" in names
    return output + (functional.linear(embeddings, tensors[names["residual.weight"]]) if is_projected else embeddings)


def _layer_norm(config: Json, names: Mapping[str, str], tensors: _Tensors, embeddings: Tensor) -> Tensor:
    weight, bias = tensors[names["norm.weight"]], tensors[names["norm.bias"]]
    return functional.layer_norm(embeddings, weight.shape, weight, bias)


def _normalize(config: Json, names: Mapping[str, str], tensors: _Tensors, embeddings: Tensor) -> Tensor:
    return functional.normalize(embeddings, dim=1)


_STEPS = {"Dense": _dense, "LayerNorm": _layer_norm, "Normalize": _normalize}
_WEIGHT_OF = {"Dense": "linear.weight", "LayerNorm": "norm.weight"}
