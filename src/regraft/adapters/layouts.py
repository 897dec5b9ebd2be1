"""Between a diffusion adapter's stems and a model's tensors, within one layout of names or across two.

A flattened name cannot be unflattened, so the base's names are flattened and the adapter's are looked up.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from regraft import wording
from regraft.adapters.adapted import Form
from regraft.adapters.adapter import Factors
from regraft.adapters.diffusion import COMFYUI, DIFFUSERS, DiffusionAdapter, address_of, flat, stem_of
from regraft.adapters.placement import Change, Placement
from regraft.checkpoint.diffusion import Network, network_config
from regraft.errors import RegraftError
from regraft.models.diffusers_names import Renaming, lora_targets, renamings
from regraft.models.view import ModelView
from regraft.tensors.derived import Computed, part_of
from regraft.tensors.names import owner_of
from regraft.tensors.rows import gather_rows
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value

_RowList = tuple[int, ...]


class Route(NamedTuple):
    """Rows of an adapter's change, and the rows of a tensor that they go to."""

    tensor: str
    source: _RowList
    target: _RowList


@dataclass(frozen=True, eq=False)
class NetworkNames:
    """One network's tensors, by every name that an adapter may have for them."""

    view: ModelView
    network: Network
    wanted: Sequence[str] = ()
    """The adapter's modules here, by which the right converter is known."""

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        network, tensors = self.network, self.view.tensors
        return {name.removeprefix(network.prefix): tensors[name].spec.shape for name in tensors if network.holds(name)}

    @cached_property
    def renaming(self) -> Renaming:
        """Of the converters that accept the network, the one that knows most of the adapter's names."""
        wanted = {_key(f"{module}.weight") for module in self.wanted}
        choices = renamings(self.shapes, self.network.name)
        return max(choices, key=lambda choice: len(wanted.intersection(map(_key, choice))), default={})

    def routes(self, module: str, parameter: str, rows: int) -> list[Route]:
        """Empty if there is no such module. A name that could be either of two raises ValueError."""
        if name := self._look_up(self._stored, module, parameter):
            return [self._route(name, range(rows), range(self._height(name)))]
        if self.network.is_original:
            name = self._look_up(self._renamed, module, parameter)
            return [self._route(self.renaming[name].name, range(rows), self.renaming[name].rows)] if name else []
        if self.network.duty != "denoiser":
            return []
        targets = lora_targets(f"lora_unet_{flat(module)}", rows, network_config(self.view.checkpoint, self.network))
        names = {f"{target}.{parameter}": source for target, source in targets.items()}
        if not names.keys() <= self.shapes.keys():
            return []
        return [self._route(name, source, range(self._height(name))) for name, source in names.items()]

    @cached_property
    def _stored(self) -> dict[str, list[str]]:
        return _by_key(self.shapes)

    @cached_property
    def _renamed(self) -> dict[str, list[str]]:
        return _by_key(self.renaming)

    def _height(self, name: str) -> int:
        return math.prod(self.shapes[name][:1])

    def _route(self, name: str, source: Sequence[int], target: Sequence[int]) -> Route:
        return Route(self.network.prefix + name, tuple(source), tuple(target))

    @staticmethod
    def _look_up(table: Mapping[str, list[str]], module: str, parameter: str) -> str | None:
        """Flux calls a norm's weight its scale, and ComfyUI names any other tensor in full."""
        for name in (f"{module}.weight", f"{module}.scale", module) if parameter == "weight" else (f"{module}.bias",):
            choices = table.get(_key(name), [])
            if len(choices) > 1 and (name not in choices or "." not in module):
                raise ValueError(f"could be any of {wording.listing(choices)}")
            if choices:
                return name if name in choices else choices[0]
        return None


def place_diffusion(adapter: DiffusionAdapter, view: ModelView) -> Placement:
    placement = Placement(view)
    if not view.architecture.networks:
        placement.problems.append(f"It is a {adapter.dialect} adapter, and the base is not a diffusion model.")
        return placement
    router = _Router(adapter, placement)
    pieces: dict[str, list[tuple[str, Route]]] = {}
    for stem, factors in adapter.factors.items():
        for route in router.routes(stem, "weight", factors.b.spec.shape[0], math.prod(factors.a.spec.shape[1:])):
            pieces.setdefault(route.tensor, []).append((stem, route))
    for name, parts in pieces.items():
        _place_factors(adapter, placement, name, parts)
    for tensors, placed in ((adapter.differences, placement.differences), (adapter.whole, placement.replacements)):
        placed |= _place_whole(router, tensors, must_cover=tensors is adapter.whole)
    if placement.unmatched:
        names = wording.listing(placement.unmatched, 3)
        placement.problems.append(f"The base has no {names}, under any name that diffusers maps. Is this its base?")
    if router.crossed:
        placement.notes.append(f"The adapter's names are in another layout. diffusers maps {router.crossed[0]}.")
    return placement


def stems_for(view: ModelView, dialect: str) -> dict[str, list[tuple[str, _RowList | None]]]:
    """Each tensor's keys in a dialect (a stem, then `weight` or `bias`), with their rows where it is split."""
    networks = view.architecture.networks
    has_one_encoder = sum(network.duty not in ("denoiser", "other") for network in networks) == 1
    keys: dict[str, list[tuple[str, _RowList | None]]] = {}
    for network in networks:
        names = NetworkNames(view, network)
        known: list[tuple[str, str, _RowList | None]] = [(name, name, None) for name in names.shapes]
        if network.is_original and network.duty != "denoiser":  # Every dialect has transformers' names for OpenCLIP.
            known = [(rows.name, name, rows.rows) for name, rows in names.renaming.items()]
        for stored, name, rows in known:
            module, _, parameter = name.rpartition(".")
            if parameter not in ("weight", "bias"):
                module, parameter = name, "weight"
            if stem := stem_of(dialect, network, module, has_one_encoder=has_one_encoder):
                keys.setdefault(network.prefix + stored, []).append((f"{stem}.{parameter}", rows))
    return keys


def under_stems(
    view: ModelView, dialect: str, factors: Mapping[str, Factors], differences: Mapping[str, Value]
) -> tuple[dict[str, Factors], dict[str, Value], list[str]]:
    """Changes by the names of a model's tensors, under a dialect's names; and those for which it has none."""
    keys = stems_for(view, dialect)
    named_factors, named_differences, sources = {}, {}, dict[str, str]()
    for name in (*factors, *differences):
        for key, rows in keys.get(name, ()):
            if (other := sources.setdefault(key, name)) != name:
                raise RegraftError(
                    f"{other} and {name} would have one name in a {dialect} adapter. Use another format."
                )
            if name in factors:
                module = factors[name]
                magnitude = (
                    module.magnitude
                    if module.magnitude_by_input
                    else module.magnitude and _rows(module.magnitude, rows)
                )
                named_factors[owner_of(key)] = replace(module, b=_rows(module.b, rows), magnitude=magnitude)
            if name in differences:
                named_differences[key] = _rows(differences[name], rows)
    return named_factors, named_differences, [name for name in (*factors, *differences) if name not in keys]


def require_nameable(view: ModelView, dialect: str) -> None:
    """diffusers maps names one way only, and each of these dialects is tied to one layout."""
    label, networks = view.checkpoint.label, view.architecture.networks
    denoiser = next((network for network in networks if network.duty == "denoiser"), None)
    if denoiser is None:
        raise RegraftError(f"A {dialect} adapter is for a diffusion model's denoiser, and {label} has none.")
    if dialect == DIFFUSERS and denoiser.is_original:
        raise RegraftError(
            f"{label} has its original names, and a diffusers adapter needs diffusers'. Give the model's diffusers "
            "folder, or write kohya's dialect, which diffusers loads too."
        )
    if dialect == COMFYUI and network_config(view.checkpoint, denoiser):
        raise RegraftError(
            f"{label} has diffusers' names, and ComfyUI's generic form needs the original ones. Give the model as a "
            "single file, or write kohya's dialect, which ComfyUI loads too."
        )


class _Router:
    def __init__(self, adapter: DiffusionAdapter, placement: Placement) -> None:
        self.placement, self.crossed = placement, list[str]()
        stems: dict[Network | None, list[str]] = {}
        for stem in adapter.stems:
            stems.setdefault(self._network(stem), []).append(address_of(stem).module)
        self._names = {network: NetworkNames(placement.view, network, stems[network]) for network in stems if network}

    def routes(self, stem: str, parameter: str, rows: int, columns: int) -> list[Route]:
        """Where all of a change of this size goes. If any of it has no place, the placement gets the problem."""
        network, module, tensors = self._network(stem), address_of(stem).module, self.placement.view.tensors
        try:
            routes = self._names[network].routes(module, parameter, rows) if network else []
        except ValueError as error:
            self.placement.problems.append(f"{stem} {error}.")
            return []
        if not routes:
            self.placement.unmatched.append(stem)
            return []
        specs = [tensors[route.tensor].spec for route in routes]
        if sorted(row for route in routes for row in route.source) != list(range(rows)) or any(
            len(route.source) != len(route.target) or math.prod(spec.shape[1:]) != columns or not spec.is_float
            for route, spec in zip(routes, specs, strict=True)
        ):
            shape = list(specs[0].shape)
            self.placement.problems.append(f"{stem} has the size {[rows, columns]}, and {routes[0].tensor} is {shape}.")
            return []
        if _key(module) not in _key(routes[0].tensor):
            self.crossed.append(f"{stem} to {routes[0].tensor}")
        return routes

    def _network(self, stem: str) -> Network | None:
        networks, wanted = self.placement.view.architecture.networks, address_of(stem).network
        duty = "denoiser" if wanted in ("unet", "transformer") else wanted
        named = [network for network in networks if network.name == wanted]
        return next(iter(named or [network for network in networks if network.duty == duty]), None)


def _place_factors(adapter: DiffusionAdapter, placement: Placement, name: str, parts: list[tuple[str, Route]]) -> None:
    shape, (stem, route) = placement.view.tensors[name].spec.shape, parts[0]
    modules = [adapter.factors[stem] for stem, _ in parts]
    if problem := _overlap(name, parts):
        placement.problems.append(problem)
    elif len(shape) < 2:
        placement.problems.append(f"{name} cannot take the factors of {stem}.")
    elif len(parts) == 1 and _is_whole(route, shape) and len(route.source) == modules[0].b.spec.shape[0]:
        if problem := _misfit(modules[0], name, placement.view):
            placement.problems.append(f"{stem} {problem}.")
        placement.changes[name] = Change(_shaped(modules[0], shape), Form.PLAIN, adapter.scale_of(stem))
    elif any(module.magnitude or module.bias for module in modules):
        placement.problems.append(f"{stem} has a magnitude or a bias, which regraft does not move between rows.")
    else:
        # Splitting shares A and slices B. Fusing stacks the As under a block-diagonal B, so the ranks add.
        rank = sum(module.a.spec.shape[0] for module in modules)
        settings = tuple((route.source, route.target, adapter.scale_of(stem)) for stem, route in parts)
        a = Computed(Spec("float32", (rank, *shape[1:])), _stacked, tuple(module.a for module in modules))
        b = Computed(Spec("float32", (shape[0], rank)), _scattered, tuple(m.b for m in modules), (shape[0], settings))
        placement.changes[name] = Change(_shaped(Factors(a, b), shape), Form.PLAIN, 1.0)


def _place_whole(router: _Router, tensors: Mapping[str, Value], *, must_cover: bool) -> dict[str, Value]:
    pieces: dict[str, list[tuple[str, Route]]] = {}
    for key, value in tensors.items():
        stem, _, parameter = key.rpartition(".")
        for route in router.routes(stem, parameter, math.prod(value.spec.shape[:1]), math.prod(value.spec.shape[1:])):
            pieces.setdefault(route.tensor, []).append((key, route))
    placed: dict[str, Value] = {}
    for name, parts in pieces.items():
        shape, values = router.placement.view.tensors[name].spec.shape, tuple(tensors[key] for key, _ in parts)
        if problem := _overlap(name, parts):
            router.placement.problems.append(problem)
        elif len(parts) == 1 and _is_whole(parts[0][1], shape) and values[0].spec.numel == math.prod(shape):
            placed[name] = part_of(values[0], 0, shape)
        elif must_cover and sum(len(route.target) for _, route in parts) != shape[0]:
            router.placement.problems.append(f"{parts[0][0]} would replace only a part of {name}.")
        else:
            settings = tuple((route.source, route.target, 1.0) for _, route in parts)
            placed[name] = Computed(Spec("float32", shape), _summed_rows, values, (shape[0], settings))
    return placed


def _overlap(name: str, parts: list[tuple[str, Route]]) -> str | None:
    rows = [row for _, route in parts for row in route.target]
    return f"{wording.listing(stem for stem, _ in parts)} all mean {name}." if len(set(rows)) < len(rows) else None


def _is_whole(route: Route, shape: tuple[int, ...]) -> bool:
    return route.source == route.target == tuple(range(math.prod(shape[:1])))


def _misfit(factors: Factors, name: str, view: ModelView) -> str | None:
    outputs, inputs = view.tensors[name].spec.shape[:2]
    if factors.magnitude and factors.magnitude.spec.numel != (inputs if factors.magnitude_by_input else outputs):
        return "has a magnitude that does not fit the base's layer"
    if factors.bias and (factors.bias.spec.numel != outputs or f"{owner_of(name)}.bias" not in view.tensors):
        return "has a LoRA bias, and the base's layer has no such bias to add it to"
    return None


def _shaped(factors: Factors, shape: tuple[int, ...]) -> Factors:
    """Trainers differ on whether a kernel is flattened, and models on whether a 1×1 convolution is a linear layer."""
    a, b = Form.PLAIN.factor_shapes(shape, factors.a.spec.shape[0])
    return replace(factors, a=part_of(factors.a, 0, a), b=part_of(factors.b, 0, b))


def _rows(value: Value, rows: _RowList | None) -> Value:
    return value if rows is None else gather_rows([value], rows)


def _key(name: str) -> str:
    return flat(name).removeprefix("text_model_")


def _by_key(names: Mapping[str, object]) -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for name in names:
        table.setdefault(_key(name), []).append(name)
    return table


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(1).float() for tensor in tensors])


def _moved(
    tensors: list[Tensor], height: int, settings: tuple[tuple[_RowList, _RowList, float], ...]
) -> Iterator[Tensor]:
    for tensor, (source, target, scale) in zip(tensors, settings, strict=True):
        rows = tensor.reshape(len(tensor), -1).float()
        moved = rows.new_zeros(height, rows.shape[1])
        moved[torch.tensor(target, device=rows.device)] = scale * rows[torch.tensor(source, device=rows.device)]
        yield moved


def _scattered(tensors: list[Tensor], height: int, settings: tuple[tuple[_RowList, _RowList, float], ...]) -> Tensor:
    return torch.cat(list(_moved(tensors, height, settings)), dim=1)


def _summed_rows(tensors: list[Tensor], height: int, settings: tuple[tuple[_RowList, _RowList, float], ...]) -> Tensor:
    return torch.stack(list(_moved(tensors, height, settings))).sum(0)
