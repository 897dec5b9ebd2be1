"""From token states to one embedding, as a sentence-transformers folder describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.nn import functional

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.results import Record
from regraft.tensors.names import split_component

_Tensors = Mapping[str, Tensor]
# The older configs have a flag for each mode. They are concatenated in this order.
_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class _ListedModule(Record):
    type: str
    path: str


_MODULES = TypeAdapter(list[_ListedModule])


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
    modules = _listed_modules(checkpoint)
    kinds = [kind for kind, _ in modules]
    if "Pooling" not in kinds:
        return None
    position = kinds.index("Pooling")
    unknown = {*kinds[:position]} - {"Transformer"} | {*kinds[position + 1 :]} - {*_STEPS, "Dropout"}
    config = checkpoint.json(f"{modules[position][1]}/config.json")
    named = config.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = (named,) if isinstance(named, str) else tuple(named) or ("mean",)
    if unknown := unknown | {*modes} - {*_FLAGS}:
        raise RegraftError(f"{checkpoint.label} cannot be run: regraft does not know its {min(unknown)} module.")

    steps = []
    used: list[str] = []
    for kind, folder in modules[position + 1 :]:
        names = {
            inside: name
            for name, (component, inside) in ((name, split_component(name)) for name in checkpoint.tensors)
            if component and component.startswith(f"{folder}/")
        }
        if _WEIGHT_OF.get(kind) not in (None, *names):
            raise RegraftError(f"{checkpoint.label} cannot be run: the weights of its module {folder} are missing.")
        if kind in _STEPS:
            steps.append(partial(_STEPS[kind], checkpoint.json(f"{folder}/config.json"), names))
            used += names.values()
    general, text = map(checkpoint.json, ("config_sentence_transformers.json", "sentence_bert_config.json"))
    return Pooling(
        modes,
        tuple(steps),
        tuple(used),
        prompts={name: prompt for name, prompt in (general.get("prompts") or {}).items() if prompt},
        default_prompt=general.get("default_prompt_name") or "",
        includes_prompt=config.get("include_prompt", True),
        lowers_case=bool(text.get("do_lower_case")),
        longest=text.get("max_seq_length"),
    )


def _listed_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    if sidefiles.MODULES not in checkpoint.files:
        return []
    try:
        listed = _MODULES.validate_json(sidefiles.read_bytes(checkpoint.files[sidefiles.MODULES]))
    except ValidationError:
        raise RegraftError(f"{sidefiles.MODULES} in {checkpoint.label} is not a list of modules.") from None
    return [(module.type.rpartition(".")[2], module.path) for module in listed]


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
