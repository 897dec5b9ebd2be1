"""The routes of the modules that many families share. Names on both sides are relative to a layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from regraft.formats.gguf.routes import Function, Route, order

Layouts = Route | tuple[Route, ...]
"""Several are the ways in which checkpoints store a tensor. A GGUF is read back into the first."""
Routes = dict[str, Layouts]

GATED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}
UNGATED = {"up": "up_proj", "down": "down_proj"}


def whole(source: str, *shape: int, **how: Any) -> Route:
    return Route({source: shape}, shape, **how)


def norms(size: int, function: Function = Function.NONE, /, **modules: str) -> Routes:
    return {f"{name}.weight": whole(f"{module}.weight", size, function=function) for name, module in modules.items()}


def linear(
    name: str, module: str, outputs: int, inputs: int, *, bias: bool = False, rows: bytes | None = None, **how: Any
) -> Routes:
    routes: Routes = {f"{name}.weight": whole(f"{module}.weight", outputs, inputs, rows=rows, **how)}
    return routes | ({f"{name}.bias": whole(f"{module}.bias", outputs, rows=rows)} if bias else {})


def convolution(module: str, channels: int, kernel: int, rows: bytes | None = None) -> Route:
    """A depthwise one, whose middle axis GGUF leaves out."""
    return Route({f"{module}.weight": (channels, 1, kernel)}, (channels, kernel), rows=rows)


def interleaved(heads: int, size: int) -> bytes | None:
    """transformers rotates each dimension of a head with the one half a head away, and llama.cpp with the next."""
    return None if size % 2 else order(np.arange(heads * size).reshape(heads, 2, -1).swapaxes(1, 2).ravel())


def mlp(
    module: str, width: int, inner: int, names: Mapping[str, str] = GATED, *, suffix: str = "", bias: bool = False
) -> Routes:
    routes: Routes = {}
    for part, name in names.items():
        shape = (width, inner) if part == "down" else (inner, width)
        routes |= linear(f"ffn_{part}{suffix}", f"{module}.{name}", *shape, bias=bias)
    return routes


def fused_mlp(gate_up: str, down: str, stack: Sequence[int], width: int, inner: int, suffix: str, **how: Any) -> Routes:
    """One tensor has the gate's rows and then the up projection's, for each MLP of a stack."""
    rows = np.arange(int(np.prod(stack)) * 2 * inner).reshape(-1, 2, inner)
    step = -1 if how.get("is_transposed") else 1
    source = {gate_up: (*stack, *(2 * inner, width)[::step])}
    return {
        f"ffn_gate{suffix}.weight": Route(source, (*stack, inner, width), rows=order(rows[:, 0].ravel()), **how),
        f"ffn_up{suffix}.weight": Route(source, (*stack, inner, width), rows=order(rows[:, 1].ravel()), **how),
        f"ffn_down{suffix}.weight": Route({down: (*stack, *(width, inner)[::step])}, (*stack, width, inner), **how),
    }


def fused_experts(module: str, count: int, width: int, inner: int, **how: Any) -> Routes:
    return fused_mlp(f"{module}.gate_up_proj", f"{module}.down_proj", [count], width, inner, "_exps", **how)


def separate_experts(module: str, count: int, width: int, inner: int, names: Mapping[str, str] = GATED) -> Routes:
    routes: Routes = {}
    for part, name in names.items():
        shape = (width, inner) if part == "down" else (inner, width)
        sources = {f"{module}.{expert}.{name}.weight": shape for expert in range(count)}
        routes[f"ffn_{part}_exps.weight"] = Route(sources, (count, *shape))
    return routes


def either(*layouts: Routes) -> Routes:
    return {name: tuple(route for one in layouts for route in options(one[name])) for name in layouts[0]}


def options(layouts: Layouts) -> tuple[Route, ...]:
    return layouts if isinstance(layouts, tuple) else (layouts,)
