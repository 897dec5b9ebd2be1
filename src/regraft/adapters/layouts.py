"""Between a diffusion adapter's stems and a model's tensors, within one layout of names or across two.

A flattened name cannot be unflattened, so the base's names are flattened and the adapter's are looked up.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regraft import wording
from regraft.adapters.adapted import Adapted, Orientation, Scaled, Shifted
from regraft.adapters.diffusion import DIFFUSERS, KOHYA, LEADING_QKV, DiffusionAdapter, address_of, flat, lookup_key
from regraft.adapters.fused import (
    as_matrix,
    factor_rows,
    fused_factors,
    rows_of,
    scattered,
    shaped,
    transposed_factors,
    transposed_if,
    with_zero_columns,
)
from regraft.adapters.placement import Change, Placement
from regraft.checkpoint.diffusion import Network, denoiser_of, network_config, with_network_config
from regraft.formats.jsonfiles import Json
from regraft.models.diffusers_names import Renaming, RowNumbers, RowsOf, lora_targets, renaming_of, tensor_targets
from regraft.models.original_names import original_tensors
from regraft.models.view import ModelView
from regraft.tensors.derived import cast, part_of
from regraft.tensors.names import owner_of
from regraft.tensors.value import Value

# Where no network has the duty that a stem names, its folder decides: some trainers call Flux's T5 `te2`.
_FOLDERS = {"clip": "text_encoder", "second clip": "text_encoder_2"}
_FLUX_INPUTS = ("x_embedder", "img_in")
_KOHYA_SUFFIXES = ("lora_down.weight", "lora_up.weight", "alpha")


class RowMapping(NamedTuple):
    """Rows of an adapter's change, and the rows of a tensor that they go to."""

    tensor: str
    source: RowNumbers
    target: RowNumbers
    is_transposed: bool = False
    """Whether the change is transposed first."""


class _Contribution(NamedTuple):
    """What one key of an adapter brings to one tensor."""

    key: str
    route: RowMapping


@dataclass(frozen=True, eq=False)
class NetworkNames:
    """One network's tensors, by every name that an adapter may have for them."""

    view: ModelView
    network: Network

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        network, tensors = self.network, self.view.tensors
        return {name.removeprefix(network.prefix): tensors[name].spec.shape for name in tensors if network.holds(name)}

    @cached_property
    def config(self) -> Json:
        """diffusers' config for it. A single file has none, so its tensors say what the converters need."""
        return network_config(self.view.checkpoint, self.network) or self._renaming.config

    @cached_property
    def as_stored(self) -> dict[str, RowsOf]:
        return {name: RowsOf(name, np.arange(math.prod(shape[:1]))) for name, shape in self.shapes.items()}

    @property
    def in_diffusers(self) -> dict[str, RowsOf]:
        return self._renaming.tensors if self.network.is_original else self.as_stored

    @cached_property
    def originals(self) -> dict[str, list[RowsOf]]:
        """A denoiser's tensors by the names of its authors. Empty where those are not known."""
        return original_tensors(self.shapes, network_config(self.view.checkpoint, self.network))

    @property
    def is_flux(self) -> bool:
        return "single_blocks.0.linear1.weight" in self.originals

    def in_dialect(self, dialect: str) -> dict[str, list[RowsOf]]:
        """Every dialect has transformers' names for OpenCLIP, and kohya's has diffusers' for SD 1 and 2."""
        is_xl = not {"label_emb.0.0.weight", "add_embedding.linear_1.weight"}.isdisjoint(self.shapes)
        is_early_unet = self.network.name == "unet" and not is_xl
        is_renamed = self.network.duty != "denoiser" or dialect == DIFFUSERS or (dialect == KOHYA and is_early_unet)
        return _each_alone(self.in_diffusers) if is_renamed else self.originals

    def routes(self, module: str, parameter: str, shape: tuple[int, ...]) -> list[RowMapping]:
        """Empty if there is no such module. A name that could be either of two raises ValueError."""
        if module.endswith(LEADING_QKV):
            routes = self.routes(module.removesuffix("_qkv"), parameter, shape)
            leading = [(route, route.source < shape[0]) for route in routes]
            return [one._replace(source=one.source[at], target=one.target[at]) for one, at in leading if at.any()]
        # OpenCLIP's projection has the name of transformers' and is its transpose, so there the map comes first.
        is_openclip = self.network.is_original and self.network.duty != "denoiser"
        name = _look_up(self._stored_keys, module, parameter)
        if name and not (is_openclip and _look_up(self._renamed_keys, module, parameter)):
            return self._end_to_end([self.as_stored[name]])
        if self.network.is_original:
            name = _look_up(self._renamed_keys, module, parameter)
            return self._end_to_end([self.in_diffusers[name]]) if name else []
        if self.network.duty != "denoiser":
            return []
        if name := _look_up(self._original_keys, module, parameter):
            return self._end_to_end(self.originals[name])
        tensor = module if module.endswith(".modulation") else f"{module}.{parameter}"
        targets = tensor_targets(tensor, shape, self.config)
        return self.routes_to({name: source.rows for name, source in targets.items()})

    def routes_to(self, targets: Mapping[str, RowNumbers]) -> list[RowMapping]:
        """For the rows of a change that make up each of these tensors of diffusers. Empty unless it has them all."""
        if not targets.keys() <= self.in_diffusers.keys():
            return []
        return [self._route(self.in_diffusers[name], rows) for name, rows in targets.items()]

    def _end_to_end(self, parts: Sequence[RowsOf]) -> list[RowMapping]:
        return list(map(self._route, parts, spans_of(parts)))

    @cached_property
    def _original_keys(self) -> dict[str, list[str]]:
        return _by_key(self.originals)

    @cached_property
    def _renaming(self) -> Renaming:
        return renaming_of(self.shapes, self.network.name)

    @cached_property
    def _stored_keys(self) -> dict[str, list[str]]:
        return _by_key(self.shapes)

    @cached_property
    def _renamed_keys(self) -> dict[str, list[str]]:
        return _by_key(self.in_diffusers)

    def _route(self, target: RowsOf, source: RowNumbers) -> RowMapping:
        # With the tensor's rows in order, a change to all of them needs no scattering.
        order = np.argsort(target.rows) if len(source) == len(target.rows) else slice(None)
        return RowMapping(self.network.prefix + target.name, source[order], target.rows[order], target.is_transposed)


def place_diffusion(adapter: DiffusionAdapter, view: ModelView) -> Placement:
    adapter, view, notes = _with_inputs_matched(adapter, view)
    placement = Placement(view, notes=notes)
    if not view.architecture.networks:
        placement.problems.append(f"It is a {adapter.dialect} adapter, and the base is not a diffusion model.")
        return placement
    router = _Router(adapter, placement)
    for name, pieces in router.pieces({key: value.spec.shape for key, value in adapter.differences.items()}).items():
        placement.differences[name] = _assembled(adapter.differences, pieces, view.tensors[name])
    for name, pieces in router.pieces({key: value.spec.shape for key, value in adapter.whole.items()}).items():
        if sum(len(piece.route.target) for piece in pieces) < math.prod(view.tensors[name].spec.shape[:1]):
            placement.problems.append(f"{pieces[0].key} would replace only a part of {name}.")
        placement.replacements[name] = _assembled(adapter.whole, pieces, view.tensors[name])
    shapes = {f"{stem}.weight": module.matrix for stem, module in adapter.factors.items()}
    for name, pieces in router.pieces(shapes).items():
        try:
            _place_factors(adapter, placement, name, pieces)
        except ValueError as error:
            placement.problems.append(f"{owner_of(pieces[0].key)} {error}.")
    if placement.unmatched:
        names = wording.listing(placement.unmatched, 3)
        placement.problems.append(f"The base has no {names}, under any of its names. Is this its base?")
    if any(network.name == "transformer_2" for network in view.architecture.networks) and not any(
        stem.startswith("transformer_2.") for stem in adapter.stems
    ):
        placement.notes.append(
            "The base has two denoisers, and as in diffusers the adapter goes to the first. For the second, which "
            "works at low noise, give its folder `transformer_2` as the base."
        )
    if router.crossed:
        placement.notes.append(f"The adapter's names are in another layout. So {router.crossed[0]}.")
    return placement


def spans_of(parts: Sequence[RowsOf]) -> list[RowNumbers]:
    """The rows that each part takes up in a tensor that has them one after another."""
    ends = np.cumsum([len(part.rows) for part in parts])
    return [np.arange(end - len(part.rows), end) for part, end in zip(parts, ends, strict=True)]


def _with_inputs_matched(adapter: DiffusionAdapter, view: ModelView) -> tuple[DiffusionAdapter, ModelView, list[str]]:
    """A control LoRA gives Flux more input channels, and a plain one may meet a Flux that has them.

    As in diffusers and ComfyUI, zeros fill the narrower side.
    """
    denoiser = denoiser_of(view.architecture.networks)
    stem = next((stem for stem in adapter.factors if flat(address_of(stem).module) in _FLUX_INPUTS), None)
    if denoiser is None or stem is None or not NetworkNames(view, denoiser).is_flux:
        return adapter, view, []
    name = next((name for module in _FLUX_INPUTS if (name := f"{denoiser.prefix}{module}.weight") in view.tensors), "")
    factors, weight = adapter.factors[stem], view.tensors.get(name)
    if weight is None or factors.product or factors.magnitude or len(factors.a.spec.shape) != 2:
        return adapter, view, []
    wanted, width = factors.matrix[1], weight.spec.shape[1]
    if wanted < width:
        padded = {stem: replace(factors, a=with_zero_columns(factors.a, width))}
        note = f"The adapter changes only the first {wanted} of the model's {width} input channels."
        return replace(adapter, factors={**adapter.factors, **padded}), view, [note]
    if wanted == width:
        return adapter, view, []
    wide = {name: with_zero_columns(weight, wanted)}
    checkpoint = replace(view.checkpoint, tensors={**view.checkpoint.tensors, **wide})
    if config := network_config(checkpoint, denoiser):
        channels = {"in_channels": wanted, "out_channels": config.get("out_channels") or config.get("in_channels")}
        checkpoint = with_network_config(checkpoint, denoiser, config | channels)
    architecture = replace(view.architecture, shapes={**view.architecture.shapes, name: wide[name].spec.shape})
    view = replace(view, checkpoint=checkpoint, architecture=architecture, tensors={**view.tensors, **wide})
    return adapter, view, [f"It is a control LoRA, so the model takes {wanted} input channels in place of {width}."]


class _Router:
    """Finds where an adapter's keys go. If any part of one has no place, the placement gets the problem."""

    def __init__(self, adapter: DiffusionAdapter, placement: Placement) -> None:
        self.adapter, self.placement, self.crossed = adapter, placement, list[str]()
        self._networks = [NetworkNames(placement.view, network) for network in placement.view.architecture.networks]

    def pieces(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[_Contribution]]:
        """By the model's tensors. A key is a stem, then `weight` or `bias`."""
        pieces: dict[str, list[_Contribution]] = {}
        for key, shape in shapes.items():
            stem, _, parameter = key.rpartition(".")
            try:
                for route in self._routes(stem, parameter, shape):
                    pieces.setdefault(route.tensor, []).append(_Contribution(key, route))
            except ValueError as error:
                self.placement.problems.append(f"{stem} {error}.")
        for name, rivals in list(pieces.items()):
            if np.bincount(np.concatenate([piece.route.target for piece in rivals])).max() > 1:
                stems = wording.listing(owner_of(piece.key) for piece in pieces.pop(name))
                self.placement.problems.append(f"{stems} all mean {name}.")
        return pieces

    def _routes(self, stem: str, parameter: str, stored: tuple[int, ...]) -> list[RowMapping]:
        names, module = self._names_for(stem), address_of(stem).module
        shape = math.prod(stored[:1]), math.prod(stored[1:])
        routes = names.routes(module, parameter, stored) if names else []
        if not (routes := routes or self._by_loader(stem, parameter)):
            self.placement.unmatched.append(stem)
            return []
        rows, columns = shape[::-1] if routes[0].is_transposed else shape
        specs = [self.placement.view.tensors[route.tensor].spec for route in routes]
        if not np.array_equal(np.sort(np.concatenate([route.source for route in routes])), np.arange(rows)) or any(
            len(route.source) != len(route.target) or math.prod(spec.shape[1:]) != columns or not spec.is_float
            for route, spec in zip(routes, specs, strict=True)
        ):
            raise ValueError(f"has the size {list(shape)}, and {routes[0].tensor} is {list(specs[0].shape)}")
        if lookup_key(module) not in lookup_key(routes[0].tensor):
            self.crossed.append(f"{stem} is {routes[0].tensor}")
        return routes

    def _by_loader(self, stem: str, parameter: str) -> list[RowMapping]:
        """Some of diffusers' loaders know names that no checkpoint has, or send a module to another network."""
        targets = self._loaded.get(stem, {})
        for names in self._networks:
            start = f"{names.network.name}."
            if targets and all(target.startswith(start) for target in targets):
                return names.routes_to({f"{key.removeprefix(start)}.{parameter}": targets[key] for key in targets})
        return []

    @cached_property
    def _loaded(self) -> dict[str, dict[str, RowNumbers]]:
        """Where diffusers would load each stem's rows. Its loaders may want all of an adapter's modules together."""
        denoiser = next((names for names in self._networks if names.network.duty == "denoiser"), None)
        if denoiser is None or denoiser.network.name == "unet":
            return {}
        keys, stems = dict[str, int](), dict[str, str]()
        for stem, factors in self.adapter.factors.items():
            if self._names_for(stem) is denoiser:
                suffixes = ("lora_A.weight", "lora_B.weight") if "." in stem else _KOHYA_SUFFIXES
                keys |= {f"{stem}.{end}": 0 for end in suffixes} | {f"{stem}.{suffixes[1]}": factors.matrix[0]}
                stems[f"{stem}.{suffixes[1]}"] = stem
        loaded: dict[str, dict[str, RowNumbers]] = {}
        for target, source in lora_targets(keys, denoiser.config).items():
            loaded.setdefault(stems[source.name], {})[target] = source.rows
        return loaded

    def _names_for(self, stem: str) -> NetworkNames | None:
        wanted = address_of(stem).network
        duty = "denoiser" if wanted in ("unet", "transformer") else wanted
        choices = [names for names in self._networks if names.network.duty == duty]
        choices += [names for names in self._networks if names.network.name == _FOLDERS.get(wanted, wanted)]
        return next(iter(choices), None)


def _place_factors(adapter: DiffusionAdapter, placement: Placement, name: str, pieces: list[_Contribution]) -> None:
    """Splitting a layer shares A and slices B. Fusing stacks the As under a block-diagonal B, so the ranks add."""
    weight = placement.view.tensors[name]
    shape, targets = weight.spec.shape, [piece.route.target for piece in pieces]
    if len(shape) < 2:
        raise ValueError(f"has factors, and {name} is not a matrix")
    changes = []
    for key, route in pieces:
        factors = factor_rows(transposed_factors(adapter.factors[owner_of(key)], route.is_transposed), route.source)
        factors = shaped(factors, (len(route.target), *shape[1:]))
        changes.append(Change(factors, Orientation.PLAIN, adapter.scale_of(owner_of(key))))
    is_whole = len(targets[0]) == shape[0]
    if any(change.factors.bias for change in changes) and not (
        is_whole and f"{owner_of(name)}.bias" in placement.view.tensors
    ):
        raise ValueError("has a LoRA bias, and the base's layer has no such bias to add it to")

    if is_whole:
        placement.changes[name] = changes[0]
    elif any(change.factors.magnitude for change in changes):
        # Each DoRA has norms of its own part, so no one pair of factors stands for them all.
        if name in placement.differences or name in placement.replacements:
            raise ValueError(f"is a DoRA on a part of {name}, which the adapter also changes whole")
        parts = [
            _dora_change(name, rows_of(weight, rows), change) for rows, change in zip(targets, changes, strict=True)
        ]
        placement.differences[name] = scattered(parts, targets, shape[0])
    else:
        scaled = [replace(one.factors, b=Scaled.of(one.factors.b, one.scale, name)) for one in changes]
        placement.changes[name] = Change(
            shaped(fused_factors(scaled, targets, shape[0], name), shape), Orientation.PLAIN, 1.0
        )


def _dora_change(name: str, weight: Value, change: Change) -> Value:
    spec = weight.spec.as_dtype("float32")
    adapted = Adapted(spec, name, weight, change.factors, change.form, change.scale, strength=1.0, tallied=False)
    return Shifted(spec, name, adapted, weight, -1.0)


def _assembled(tensors: Mapping[str, Value], pieces: list[_Contribution], weight: Value) -> Value:
    """Whole tensors of an adapter, in the shape of the weight that they are for."""
    parts = [rows_of(transposed_if(tensors[key], route.is_transposed), route.source) for key, route in pieces]
    if parts[0].spec.numel < weight.spec.numel:
        parts = [cast(as_matrix(part), "float32", piece.key) for part, piece in zip(parts, pieces, strict=True)]
        parts = [scattered(parts, [piece.route.target for piece in pieces], weight.spec.shape[0])]
    return part_of(parts[0], 0, weight.spec.shape)


def _look_up(table: Mapping[str, list[str]], module: str, parameter: str) -> str | None:
    """Flux calls a norm's weight its scale, and ComfyUI names any other tensor in full."""
    for name in (f"{module}.weight", f"{module}.scale", module) if parameter == "weight" else (f"{module}.bias",):
        choices = table.get(lookup_key(name), [])
        if len(choices) > 1 and (name not in choices or "." not in module):
            raise ValueError(f"could be any of {wording.listing(choices)}")
        if choices:
            return name if name in choices else choices[0]
    return None


def _each_alone(tensors: Mapping[str, RowsOf]) -> dict[str, list[RowsOf]]:
    return {name: [rows] for name, rows in tensors.items()}


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for name in names:
        table.setdefault(lookup_key(name), []).append(name)
    return table
