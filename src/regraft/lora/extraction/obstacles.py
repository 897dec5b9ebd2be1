"""Differences between two models that no adapter can bridge. They show in headers and configs."""

from collections.abc import Iterator

from regraft import wording
from regraft.delta.pairing import Pairing
from regraft.lora.extraction.options import ExtractOptions, finds
from regraft.models.modules import Layer
from regraft.tensors.names import is_inner, layer_of, owner_of


def obstacles(pairing: Pairing, settings: ExtractOptions) -> Iterator[str]:
    base, tuned = pairing.base, pairing.tuned
    old, new = base.checkpoint.label, tuned.checkpoint.label
    if not pairing.same_family:
        kinds = [view.architecture.class_name or "model of no known class" for view in (base, tuned)]
        yield f"{old} is a {kinds[0]} and {new} is a {kinds[1]}, with other tensors. Is that the base?"
        return
    if inner := [name for name in pairing.added if not _is_new_head(pairing, name)]:
        yield f"{new} has {_grouped(inner)}, which {old} lacks. An adapter cannot add to a model's inner layers."
    if reshaped := [name for name in pairing.reshaped if not _only_rows_differ(pairing, name)]:
        shapes = [list(view.tensors[reshaped[0]].spec.shape) for view in (base, tuned)]
        yield (
            f"{_grouped(reshaped)} changed shape ({reshaped[0]}: {shapes[0]} → {shapes[1]}). "
            "Give the model that was fine-tuned."
        )
    if gone := [name for name in pairing.removed if not _may_be_absent(pairing, name)]:
        yield f"{new} lacks {_grouped(gone)}, which {old} has. An adapter cannot remove a part of a model."
    for option, patterns in (("--include", settings.include), ("--exclude", settings.exclude)):
        for pattern in patterns:
            if not finds(pattern, [*tuned.tensors, *tuned.unknown]):
                example = pairing.shared[len(pairing.shared) // 2]
                yield f"{option} {pattern!r} matches no tensor. It is a regular expression for names like {example}."


def _is_new_head(pairing: Pairing, name: str) -> bool:
    """Whether the base, loaded as the fine-tune's class, has a place for it."""
    architecture = pairing.base.architecture
    if architecture.unchecked:
        return not is_inner(name)
    return name in architecture.shapes


def _only_rows_differ(pairing: Pairing, name: str) -> bool:
    """Tokens or labels were added or removed."""
    architecture = pairing.tuned.architecture
    before, after = (view.tensors[name].spec.shape for view in (pairing.base, pairing.tuned))
    if architecture.modules[owner_of(name)].layer in (Layer.EMBEDDING, Layer.LINEAR) and name.endswith(".weight"):
        return before[1:] == after[1:] and (not is_inner(name) or not name.startswith(architecture.trunk))
    return (
        len(before) == len(after)
        and not is_inner(name)
        and max(after, default=0) == pairing.tuned.tensors[name].spec.numel
    )


def _may_be_absent(pairing: Pairing, name: str) -> bool:
    architecture = pairing.tuned.architecture
    if architecture.unchecked:
        return pairing.in_dropped_submodel(name) or not is_inner(name)
    return pairing.in_dropped_submodel(name) or architecture.may_lack(name)


def _grouped(names: list[str]) -> str:
    """Whole layers by their own names, where that is shorter than naming their tensors."""
    if len(names) <= 4:
        return wording.listing(names)
    layers = dict.fromkeys(place.module if (place := layer_of(name)) else name for name in names)
    return f"{len(names):,} tensors in {wording.listing(layers)}"
