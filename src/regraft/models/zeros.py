"""Refusing a model whose download left a hole: a file of the right size, with zeros where weights should be."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.job import stored_in
from regraft.errors import DamagedFileError, RegraftError
from regraft.formats.quantized_layouts import may_be_zeros
from regraft.formats.receipt import read_receipt
from regraft.models import roles
from regraft.tensors.hashing import combine
from regraft.tensors.names import layer_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS
from regraft.tensors.value import Ref, Stored

_PROBE = 64
_LEAST_SIDE = 8
"""A narrower tensor, such as a table of two token types, is more a vector than a matrix, and may well be zero."""


def checked_for_zeros(checkpoint: Checkpoint) -> Checkpoint:
    """Refuse matrices of zeros that nothing explains. A sound model costs a few bytes of each, and no torch."""
    zeros = _without_recorded(checkpoint, dict(_zero_matrices(checkpoint)))
    zeros = {name: zeros[name] for name in zeros.keys() - _silenced(list(zeros))}
    if not zeros:
        return checkpoint
    from regraft.models.classes import Classes
    from regraft.models.initialization import zero_initialized

    architecture = Classes().own(checkpoint)
    specs = {name: value.spec for name, value in checkpoint.tensors.items()}
    groups = architecture.groups(specs, checkpoint.label) if architecture.class_name else []
    at_start = zero_initialized(architecture) if groups else set()
    is_expected = {key: at_start.issuperset(group.loaded) for group in groups for key in group.stored}
    unexpected = sorted((name for name in zeros if not is_expected.get(name)), key=wording.natural_order)
    # Where no class tells, a hole still shows by beginning or ending in the middle of a tensor.
    if any(name in is_expected for name in unexpected) or (unexpected and _has_torn_tensor(checkpoint)):
        files = wording.listing(dict.fromkeys(zeros[name].file.label for name in unexpected), 3)
        raise DamagedFileError(
            f"{files} has only zeros in place of {wording.listing(unexpected, 3)}, as a broken download has."
        )
    if not unexpected:
        return checkpoint
    warning = (
        f"{checkpoint.label} has only zeros in {wording.listing(unexpected, 3)}, and no class in transformers to tell "
        "whether it should."
    )
    return replace(checkpoint, warnings=(*checkpoint.warnings, warning))


def _zero_matrices(checkpoint: Checkpoint) -> Iterator[tuple[str, Stored]]:
    """Each weight that has one, with the stored tensor that shows it: the weight itself, or its codes or scales."""
    found: dict[Stored, bool] = {}
    for name, value in checkpoint.tensors.items():
        shape = value.spec.shape
        is_matrix = len(shape) > 1 and min(shape[0], value.spec.numel // max(shape[0], 1)) >= _LEAST_SIDE
        is_stack = roles.is_expert_stack(name, shape)
        if not (is_matrix or is_stack) or not value.spec.is_float or name.endswith("bias"):
            continue
        for part in stored_in(value):
            if part not in found and part.spec.numel and not may_be_zeros(part.name):
                is_by_expert = len(part.spec.shape) > 2 and (is_stack or roles.expert_of(name))
                size = part.spec.numel // (part.spec.shape[0] if is_by_expert else 1)
                found[part] = any(_is_zero(part, range(at, at + size)) for at in range(0, part.spec.numel, size))
            if found.get(part):
                yield name, part


def _is_zero(value: Stored, span: range) -> bool:
    pieces = (span[start : start + BLOCK_ELEMENTS] for start in range(0, len(span), BLOCK_ELEMENTS))
    return not value.read_bytes(span[:_PROBE]).any() and not any(value.read_bytes(piece).any() for piece in pieces)


def _without_recorded(checkpoint: Checkpoint, zeros: Mapping[str, Stored]) -> dict[str, Stored]:
    """A receipt's hashes show which of them regraft wrote so, as a recipe with a scale of 0 makes it do."""
    recorded: dict[str, str] = {}
    if zeros:
        with suppress(RegraftError):
            files = read_receipt(checkpoint.sources[0].location.folder, checkpoint.label).files
            recorded = {name: digest for file in files.values() for name, digest in file.short_tensors.items()}

    def is_recorded(value: Stored) -> bool:
        hashes = (Reader().block_hash(value, block).stored for block in value.spec.blocks())
        return value.name in recorded and combine(hashes).startswith(recorded[value.name])

    return {name: value for name, value in zeros.items() if not is_recorded(value)}


def _silenced(zeros: list[str]) -> set[str]:
    """Merges switch off a shared expert, or make a new layer pass its input on by zeroing both its outputs."""
    outputs: dict[str, dict[str, str]] = {}
    for name in filter(roles.is_branch_output, zeros):
        if place := layer_of(name):
            outputs.setdefault(place.module, {})[name] = place.rest.partition(".")[0]
    idle = {name for branches in outputs.values() if len(set(branches.values())) > 1 for name in branches}
    return idle | set(filter(roles.is_in_shared_expert, zeros))


def _has_torn_tensor(checkpoint: Checkpoint) -> bool:
    """Whether a tensor of zeros runs on into a part of its neighbour."""
    for weights in checkpoint.sources[0].weights.values():
        in_order = sorted((ref for ref in weights.tensors.values() if isinstance(ref, Ref)), key=lambda ref: ref.offset)
        for first, second in pairwise(ref for ref in in_order if ref.spec.numel):
            before, after = range(first.spec.numel), range(second.spec.numel)
            is_across = _is_zero(first, before[-_PROBE:]) and _is_zero(second, after[:_PROBE])
            if is_across and _is_zero(first, before) != _is_zero(second, after):
                return True
    return False
