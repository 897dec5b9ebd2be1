"""Changes to a diffusion model's tensors, under the names that the loaders of an adapter's dialect look for."""

from collections.abc import Iterator, Mapping, Sequence

from regraft.adapters.adapter import Factors
from regraft.adapters.diffusion import DIFFUSERS, stem_of
from regraft.adapters.fused import factor_rows, fused_factors, rows_of, scattered, transposed_factors, transposed_if
from regraft.adapters.layouts import NetworkNames, spans_of
from regraft.checkpoint.diffusion import denoiser_of
from regraft.errors import RegraftError
from regraft.models.diffusers_names import RowsOf
from regraft.models.view import ModelView
from regraft.tensors.derived import cast
from regraft.tensors.names import owner_of
from regraft.tensors.value import Value

_CLIP_H_WIDTH = 1024  # SD 2 has this encoder where SD 1 has CLIP-L, and ComfyUI calls it by another name.


def under_stems(
    view: ModelView,
    dialect: str,
    factors: Mapping[str, Factors],
    tensors: Mapping[str, Value],
    *,
    are_replacements: bool = False,
) -> tuple[dict[str, Factors], dict[str, Value], list[str]]:
    """Changes by the names of a model's tensors, under a dialect's names; and those for which it has none.

    `tensors` are differences, unless they `are_replacements`, which cannot stand for a part of a fused layer.
    """
    wanted = [*factors, *tensors]
    named_factors, named_tensors, sources, named = {}, {}, dict[str, str](), set[str]()
    for key, parts in _keys_in(view, dialect, wanted):
        name = parts[0].name
        if (other := sources.setdefault(key, name)) != name:
            raise RegraftError(f"{other} and {name} would have one name in a {dialect} adapter. Use another format.")
        held = [part.name in tensors for part in parts]
        if are_replacements and not all(held):
            continue
        named.update(part.name for part in parts)
        if any(held):
            named_tensors[key] = _tensor_for(parts, tensors)
        if any(part.name in factors for part in parts):
            try:
                named_factors[owner_of(key)] = _factors_for(parts, factors)
            except ValueError as error:
                raise RegraftError(f"The change to {name} {error}.") from None
    return named_factors, named_tensors, [name for name in wanted if name not in named]


def require_nameable(view: ModelView, dialect: str) -> None:
    label, denoiser = view.checkpoint.label, denoiser_of(view.architecture.networks)
    if denoiser is None:
        raise RegraftError(f"A {dialect} adapter is for a diffusion model's denoiser, and {label} has none.")
    if NetworkNames(view, denoiser).in_dialect(dialect):
        return
    if dialect == DIFFUSERS:
        raise RegraftError(
            f"{label} has its original names, and diffusers has no converter that takes it. Give the model's "
            "diffusers folder, or write kohya's dialect."
        )
    raise RegraftError(
        f"{label} has diffusers' names, and a {dialect} adapter needs the original ones, which regraft cannot tell for "
        "this family. Give the model as a single file, or write diffusers' dialect."
    )


def _keys_in(view: ModelView, dialect: str, wanted: Sequence[str]) -> Iterator[tuple[str, list[RowsOf]]]:
    """Each key in a dialect (a stem, then `weight` or `bias`), with the rows of tensors that it stands for."""
    networks, is_wanted = view.architecture.networks, set(wanted).__contains__
    has_one_encoder = sum(network.duty not in ("denoiser", "other") for network in networks) == 1
    for network in (network for network in networks if any(map(network.holds, wanted))):
        names = NetworkNames(view, network)
        widths = {shape for name, shape in names.shapes.items() if name.endswith("final_layer_norm.weight")}
        is_clip_h = network.is_original or (_CLIP_H_WIDTH,) in widths
        for name, inside in names.in_dialect(dialect).items():
            parts = [part._replace(name=network.prefix + part.name) for part in inside]
            stem = stem_of(dialect, network, name, has_one_encoder=has_one_encoder, is_clip_h=is_clip_h)
            if stem and any(is_wanted(part.name) for part in parts):
                yield f"{stem}.{'bias' if name.endswith('.bias') else 'weight'}", parts


def _tensor_for(parts: list[RowsOf], tensors: Mapping[str, Value]) -> Value:
    if len(parts) == 1:
        return transposed_if(rows_of(tensors[parts[0].name], parts[0].rows), parts[0].is_transposed)
    held = [(part, span) for part, span in zip(parts, spans_of(parts), strict=True) if part.name in tensors]
    values = [cast(rows_of(tensors[part.name], part.rows), "float32", part.name) for part, _ in held]
    return scattered(values, [span for _, span in held], sum(len(part.rows) for part in parts))


def _factors_for(parts: list[RowsOf], factors: Mapping[str, Factors]) -> Factors:
    held = [(part, span) for part, span in zip(parts, spans_of(parts), strict=True) if part.name in factors]
    pieces = [transposed_factors(factor_rows(factors[part.name], part.rows), part.is_transposed) for part, _ in held]
    if len(parts) == 1:
        return pieces[0]
    if any(piece.magnitude for piece in pieces):
        raise ValueError("is a DoRA on a part of a layer that this format fuses. `regraft apply` merges it")
    return fused_factors(pieces, [span for _, span in held], sum(len(part.rows) for part in parts), parts[0].name)
