"""Reading the activations at one place in a model, and running the model no further than that."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from regraft.errors import RegraftError
from regraft.models.running.examples import Batch, waves
from regraft.models.running.sites import Site
from regraft.models.running.streaming import StreamedModule
from regraft.models.running.walk import tensors_in, walk

_INPUT, _OUTPUT = ".input", ".output"
_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_MLP = ("mlp", "feed_forward", "ffn")
_IN_BLOCK = re.compile(r"(?:[\w.]+\.)?(?:layers|h|blocks)\.(\d+)((?:\.[\w.]+)?)")


@dataclass(frozen=True)
class Place:
    """A place in one model."""

    module: str
    is_input: bool
    layer: int | None
    """The block whose output this is, if it is one."""

    @property
    def name(self) -> str:
        return self.module + _INPUT if self.is_input else self.module


class _Reached(Exception):
    """Carries the activations out of the forward pass. No state is shared, so threads can share the model."""


class Tap:
    """`RunningModel.tap` makes one."""

    def __init__(
        self, weights: StreamedModule, place: Place, inputs: Callable[[Batch], dict[str, Any]], label: str
    ) -> None:
        self.place, self._weights, self._inputs, self._label = place, weights, inputs, label
        self._streaming = threading.Lock()
        weights.runs_in_jobs = True
        module = weights.module.get_submodule(place.module)
        if place.is_input:
            module.register_forward_pre_hook(
                lambda _, args, kwargs: _stop((*args, *kwargs.values())), prepend=True, with_kwargs=True
            )
        else:
            module.register_forward_hook(lambda _module, _args, output: _stop(output))

    def read(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        """[examples, positions, width] for each batch. Threads take turns with a model that streams."""
        if self._weights.is_whole:
            yield from map(self._activations, batches)
            return
        for wave in waves(batches):
            with self._streaming:
                events = list(walk(self._weights, self._activations, wave, (), (), lambda _: None))
            yield from (event for event in events if isinstance(event, Tensor))

    def _activations(self, batch: Batch) -> Tensor:
        inputs = self._inputs(batch)
        shape = inputs["input_ids"].shape
        try:
            with torch.no_grad():
                self._weights.module(**inputs)
        except _Reached as reached:
            states = reached.args[0]
            if states is not None and shape in (states.shape[:2], (len(states) // shape[1], shape[1])):
                return torch.reshape(states, (*shape, -1))
        except ValueError:
            if not self._weights.module.config.is_encoder_decoder:
                raise
        raise RegraftError(f"{self.place.name} in {self._label} gives no vector for each token. Name another --module.")


def find_place(model: Any, site: Site, label: str) -> Place:
    modules = dict(model.named_modules())
    stack = _stack(model, modules)
    blocks = [f"{stack}.{index}" for index in range(len(modules[stack]))] if stack else []

    def block(index: int) -> str:
        if not blocks:
            raise RegraftError(f"{label} has no list of blocks that --layer could count. Name the --module.")
        if not 0 <= index < len(blocks):
            raise RegraftError(f"{label} has no layer {index}: its {len(blocks)} layers are 0 to {len(blocks) - 1}.")
        return blocks[index]

    if site.module is not None:
        name = site.module.removesuffix(_OUTPUT) if _named(site.module, modules, model) is None else site.module
    elif site.role == "embed":
        name = next(name for name, module in modules.items() if module is model.get_input_embeddings())
    else:
        name = _by_role(site.role, block(site.block), modules, label)
    is_input = name.endswith(_INPUT) and name not in modules
    name = name.removesuffix(_INPUT) if is_input else name
    path = _named(name, modules, model)
    # A wrapper, or another version of the class, puts the same blocks under another prefix.
    if path is None and (inside := _IN_BLOCK.fullmatch(name)):
        path = _named(block(int(inside[1])) + inside[2], modules, model)
    if path is None:
        close = get_close_matches(name, modules, 1)
        raise RegraftError(f"{label} has no module {name}.{f' Did you mean {close[0]}?' if close else ''}")
    layer = blocks.index(path) - is_input if path in blocks else -1
    return Place(path, is_input, layer if layer >= 0 else None)


def _stop(result: Any) -> NoReturn:
    raise _Reached(next((tensor for tensor in tensors_in(result) if tensor.ndim > 1), None))


def _named(name: str, modules: dict[str, nn.Module], model: Any) -> str | None:
    return next((full for full in (name, f"{model.base_model_prefix}.{name}") if full and full in modules), None)


def _stack(model: Any, modules: dict[str, nn.Module]) -> str | None:
    """The list of the text model's blocks."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList) and len(module) == depth]
    return min(lists, key=lambda name: bool(re.search("vis|audio|image", name)), default=None)


def _by_role(role: str, block: str, modules: dict[str, nn.Module], label: str) -> str:
    # Where a norm follows each branch, as in Gemma 2, it is that norm's output which is added to the stream.
    norms_after = f"{block}.post_feedforward_layernorm" in modules
    before_mlp = ("pre_feedforward_layernorm", *_MLP) if norms_after else ("post_attention_layernorm", "ln_2")
    projections = [f"{outer}.{inner}" for outer in _ATTENTION for inner in ("o_proj", "c_proj", "dense", "out_proj")]
    last_layers = [f"{outer}.{inner}" for outer in _MLP for inner in ("down_proj", "c_proj", "dense_4h_to_h", "fc2")]
    names, side = {
        "resid_post": ([""], ""),
        "resid_pre": ([""], _INPUT),
        "resid_mid": (before_mlp, _INPUT),
        "attn_in": (_ATTENTION, _INPUT),
        "attn_out": (["post_attention_layernorm"] if norms_after else _ATTENTION, ""),
        "attn_heads": (projections, _INPUT),
        "mlp_in": (_MLP, _INPUT),
        "mlp_out": (["post_feedforward_layernorm"] if norms_after else _MLP, ""),
        "mlp_neurons": (last_layers, _INPUT),
    }[role]
    for name in names:
        if (module := f"{block}.{name}".rstrip(".")) in modules:
            return module + side
    raise RegraftError(f"regraft cannot tell which part of {block} in {label} is its {role}. Name the --module.")
