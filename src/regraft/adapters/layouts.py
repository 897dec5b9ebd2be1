"""Between a diffusion adapter's stems and a model's tensors, within one layout of names or across two.

A flattened name cannot be unflattened, so the base's names are flattened and the adapter's are looked up.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regraft import wording
from regraft.adapters.adapted import Adapted, Form, Scaled, Shifted
from regraft.adapters.adapter import Factors
from regraft.adapters.diffusion import (
    COMFYUI,
    DIFFUSERS,
    KOHYA,
    DiffusionAdapter,
    address_of,
    flat,
    lookup_key,
    stem_of,
)
from regraft.adapters.placement import Change, Placement
from regraft.checkpoint.diffusion import Network, denoiser_of, network_config
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.models.diffusers_names import Renaming, RowNumbers, RowsOf, lora_targets, renaming_of
from regraft.models.view import ModelView
from regraft.tensors.derived import axis_moved, cast, concatenated, part_of
from regraft.tensors.names import owner_of
from regraft.tensors.rows import ZERO, gather_rows
from regraft.tensors.value import Value

# Where no network has the duty that a stem names, its folder decides: some trainers call Flux's T5 `te2`.
_FOLDERS = {"clip": "text_encoder", "second clip": "text_encoder_2"}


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

    def in_dialect(self, dialect: str) -> dict[str, RowsOf]:
        """Every dialect has transformers' names for OpenCLIP, and kohya's has diffusers' for SD 1 and 2."""
        is_early_unet = self.network.name == "unet" and "label_emb.0.0.weight" not in self.shapes
        is_renamed = self.network.duty != "denoiser" or dialect == DIFFUSERS or (dialect == KOHYA and is_early_unet)
        return self.in_diffusers if is_renamed else self.as_stored

    def routes(self, module: str, parameter: str, shape: tuple[int, int]) -> list[RowMapping]:
        """Empty if there is no such module. A name that could be either of two raises ValueError."""
        # OpenCLIP's projection has the name of transformers' and is its transpose, so there the map comes first.
        is_openclip = self.network.is_original and self.network.duty != "denoiser"
        name = _look_up(self._stored_keys, module, parameter)
        if name and not (is_openclip and _look_up(self._renamed_keys, module, parameter)):
            return [self._route(self.as_stored[name], np.arange(shape[0]))]
        if self.network.is_original:
            name = _look_up(self._renamed_keys, module, parameter)
            target = self.in_diffusers.get(name or "")
            return [self._route(target, np.arange(shape[target.is_transposed]))] if target else []
        if self.network.duty != "denoiser":
            return []
        stem = f"lora_unet_{flat(module)}"
        keys = {f"{stem}.lora_down.weight": 0, f"{stem}.lora_up.weight": shape[0], f"{stem}.alpha": 0}
        sources = {
            f"{target.removeprefix(f'{self.network.name}.')}.{parameter}": source.rows
            for target, source in lora_targets(keys, self.config).items()
        }
        if not sources.keys() <= self.shapes.keys():
            return []
        return [self._route(self.as_stored[name], rows) for name, rows in sources.items()]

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
    placement = Placement(view)
    if not view.architecture.networks:
        placement.problems.append(f"It is a {adapter.dialect} adapter, and the base is not a diffusion model.")
        return placement
    router = _Router(placement)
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
        placement.problems.append(f"The base has no {names}, under any name that diffusers maps. Is this its base?")
    if router.crossed:
        placement.notes.append(f"The adapter's names are in another layout. diffusers maps {router.crossed[0]}.")
    return placement


def under_stems(
    view: ModelView, dialect: str, factors: Mapping[str, Factors], differences: Mapping[str, Value]
) -> tuple[dict[str, Factors], dict[str, Value], list[str]]:
    """Changes by the names of a model's tensors, under a dialect's names; and those for which it has none."""
    wanted = [*factors, *differences]
    named_factors, named_differences, sources = {}, {}, dict[str, str]()
    for key, name, part in _keys_in(view, dialect, wanted):
        if (other := sources.setdefault(key, name)) != name:
            raise RegraftError(f"{other} and {name} would have one name in a {dialect} adapter. Use another format.")
        if name in differences:
            named_differences[key] = _turned(_rows_of(differences[name], part.rows), part.is_transposed)
        if name in factors:
            try:
                named_factors[owner_of(key)] = _turned_factors(
                    _factor_rows(factors[name], part.rows), part.is_transposed
                )
            except ValueError as error:
                raise RegraftError(f"The change to {name} {error}.") from None
    named = set(sources.values())
    return named_factors, named_differences, [name for name in wanted if name not in named]


def require_nameable(view: ModelView, dialect: str) -> None:
    """diffusers maps original names to its own, and not back."""
    label, denoiser = view.checkpoint.label, denoiser_of(view.architecture.networks)
    if denoiser is None:
        raise RegraftError(f"A {dialect} adapter is for a diffusion model's denoiser, and {label} has none.")
    if dialect == DIFFUSERS and not NetworkNames(view, denoiser).in_diffusers:
        raise RegraftError(
            f"{label} has its original names, and diffusers has no converter that takes it. Give the model's "
            "diffusers folder, or write kohya's dialect."
        )
    if dialect == COMFYUI and network_config(view.checkpoint, denoiser):
        raise RegraftError(
            f"{label} has diffusers' names, and ComfyUI's generic form needs the original ones. Give the model as a "
            "single file, or write kohya's dialect, which ComfyUI loads too."
        )


def naming_warnings(view: ModelView, dialect: str) -> Iterator[str]:
    denoiser = denoiser_of(view.architecture.networks)
    if dialect == KOHYA and denoiser and denoiser.name != "unet" and network_config(view.checkpoint, denoiser):
        yield (
            f"{view.checkpoint.label} has diffusers' names, so the adapter has those after `lora_transformer_`, which "
            "not every loader reads. For kohya's usual names, give the model as a single file."
        )


def _keys_in(view: ModelView, dialect: str, wanted: Sequence[str]) -> Iterator[tuple[str, str, RowsOf]]:
    """Each key in a dialect (a stem, then `weight` or `bias`), with its tensor and the part that it stands for."""
    networks, is_wanted = view.architecture.networks, set(wanted).__contains__
    has_one_encoder = sum(network.duty not in ("denoiser", "other") for network in networks) == 1
    for network in (network for network in networks if any(map(network.holds, wanted))):
        for name, part in NetworkNames(view, network).in_dialect(dialect).items():
            module, _, parameter = name.rpartition(".")
            if parameter not in ("weight", "bias"):
                module, parameter = name, "weight"
            stem = stem_of(dialect, network, module, has_one_encoder=has_one_encoder)
            if stem and is_wanted(network.prefix + part.name):
                yield f"{stem}.{parameter}", network.prefix + part.name, part


class _Router:
    """Finds where an adapter's keys go. If any part of one has no place, the placement gets the problem."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.crossed = placement, list[str]()
        self._networks = [NetworkNames(placement.view, network) for network in placement.view.architecture.networks]

    def pieces(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[_Contribution]]:
        """By the model's tensors. A key is a stem, then `weight` or `bias`."""
        pieces: dict[str, list[_Contribution]] = {}
        for key, shape in shapes.items():
            stem, _, parameter = key.rpartition(".")
            try:
                for route in self._routes(stem, parameter, (math.prod(shape[:1]), math.prod(shape[1:]))):
                    pieces.setdefault(route.tensor, []).append(_Contribution(key, route))
            except ValueError as error:
                self.placement.problems.append(f"{stem} {error}.")
        for name, rivals in list(pieces.items()):
            if np.bincount(np.concatenate([piece.route.target for piece in rivals])).max() > 1:
                stems = wording.listing(owner_of(piece.key) for piece in pieces.pop(name))
                self.placement.problems.append(f"{stems} all mean {name}.")
        return pieces

    def _routes(self, stem: str, parameter: str, shape: tuple[int, int]) -> list[RowMapping]:
        names, module = self._names_for(stem), address_of(stem).module
        if not (routes := names.routes(module, parameter, shape) if names else []):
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
            self.crossed.append(f"{stem} to {routes[0].tensor}")
        return routes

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
        factors = _factor_rows(_turned_factors(adapter.factors[owner_of(key)], route.is_transposed), route.source)
        factors = _shaped(factors, (len(route.target), *shape[1:]))
        changes.append(Change(factors, Form.PLAIN, adapter.scale_of(owner_of(key))))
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
            _dora_change(name, _rows_of(weight, rows), change) for rows, change in zip(targets, changes, strict=True)
        ]
        placement.differences[name] = _scattered(parts, targets, shape[0])
    else:
        lefts = [
            _scattered([Scaled.of(_as_matrix(change.factors.b), change.scale, name)], [rows], shape[0])
            for rows, change in zip(targets, changes, strict=True)
        ]
        a = concatenated([change.factors.a for change in changes], 0, "float32")
        placement.changes[name] = Change(_shaped(Factors(a, concatenated(lefts, 1, "float32")), shape), Form.PLAIN, 1.0)


def _dora_change(name: str, weight: Value, change: Change) -> Value:
    spec = weight.spec.as_dtype("float32")
    adapted = Adapted(spec, name, weight, change.factors, change.form, change.scale, strength=1.0, tallied=False)
    return Shifted(spec, name, adapted, weight, -1.0)


def _assembled(tensors: Mapping[str, Value], pieces: list[_Contribution], weight: Value) -> Value:
    """Whole tensors of an adapter, in the shape of the weight that they are for."""
    parts = [_rows_of(_turned(tensors[key], route.is_transposed), route.source) for key, route in pieces]
    if parts[0].spec.numel < weight.spec.numel:
        parts = [cast(_as_matrix(part), "float32", piece.key) for part, piece in zip(parts, pieces, strict=True)]
        parts = [_scattered(parts, [piece.route.target for piece in pieces], weight.spec.shape[0])]
    return part_of(parts[0], 0, weight.spec.shape)


def _scattered(parts: Sequence[Value], targets: Sequence[RowNumbers], height: int) -> Value:
    """A tensor with each part in its rows, and zeros in the rest."""
    rows, owners = np.zeros(height, np.int64), np.full(height, ZERO)
    for owner, target in enumerate(targets):
        rows[target], owners[target] = np.arange(len(target)), owner
    return gather_rows(parts, rows, owners)


def _rows_of(value: Value, rows: RowNumbers) -> Value:
    return gather_rows([value], rows) if value.spec.shape else value


def _factor_rows(factors: Factors, rows: RowNumbers) -> Factors:
    """The same change for some of its outputs."""
    if (b := _rows_of(factors.b, rows)) is factors.b:
        return factors
    magnitude, height = factors.magnitude, factors.matrix[0]
    by_output = (factors.bias, None if factors.magnitude_by_input else magnitude)
    if any(part.spec.numel != height for part in by_output if part):
        raise ValueError("has a magnitude or a bias that does not fit its factors")
    if magnitude and not factors.magnitude_by_input:
        magnitude = _rows_of(part_of(magnitude, 0, (height,)), rows)
    elif magnitude and len(rows) < height:
        raise ValueError("has a DoRA's norms by input, which cannot be split between layers")
    bias, product = (part and _rows_of(part, rows) for part in (factors.bias, factors.product))
    return replace(factors, b=b, bias=bias, magnitude=magnitude, product=product)


def _turned(value: Value, is_transposed: bool) -> Value:
    """OpenCLIP stores its projection as [in, out], and transformers as [out, in]."""
    return axis_moved(_as_matrix(value), 0, 1) if is_transposed else value


def _turned_factors(factors: Factors, is_transposed: bool) -> Factors:
    if not is_transposed:
        return factors
    a, b, product = (
        _turned(factors.b, True),
        _turned(factors.a, True),
        factors.product and _turned(factors.product, True),
    )
    by_input = factors.magnitude is not None and not factors.magnitude_by_input
    return replace(factors, a=a, b=b, product=product, magnitude_by_input=by_input)


def _as_matrix(value: Value) -> Value:
    return part_of(value, 0, (math.prod(value.spec.shape[:1]), math.prod(value.spec.shape[1:])))


def _shaped(factors: Factors, shape: tuple[int, ...]) -> Factors:
    """Trainers differ on whether a kernel is flattened, and models on whether a 1×1 convolution is a linear layer."""
    if factors.magnitude and factors.magnitude.spec.numel != shape[factors.magnitude_by_input]:
        raise ValueError("has a magnitude that does not fit the base's layer")
    if factors.bias and factors.bias.spec.numel != shape[0]:
        raise ValueError("has a bias that does not fit the base's layer")
    a, b = Form.PLAIN.factor_shapes(shape, factors.rank)
    return replace(factors, a=part_of(factors.a, 0, a), b=part_of(factors.b, 0, b))


def _look_up(table: Mapping[str, list[str]], module: str, parameter: str) -> str | None:
    """Flux calls a norm's weight its scale, and ComfyUI names any other tensor in full."""
    for name in (f"{module}.weight", f"{module}.scale", module) if parameter == "weight" else (f"{module}.bias",):
        choices = table.get(lookup_key(name), [])
        if len(choices) > 1 and (name not in choices or "." not in module):
            raise ValueError(f"could be any of {wording.listing(choices)}")
        if choices:
            return name if name in choices else choices[0]
    return None


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for name in names:
        table.setdefault(lookup_key(name), []).append(name)
    return table
