"""Spectral merges of a model's matrices, and of LoRAs in their core space.

The columns of all the LoRAs' B span one small space, and the rows of their A another. Written in those two bases, each
change is a core of at most Σr × Σr, so merging takes no SVD of the layer's size, and the changes are never rounded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from regraft.adapters.adapted import Adapted, Orientation, working_dtype
from regraft.merging.merged import Merged, merged
from regraft.merging.methods.spectral import Spectral
from regraft.models.architecture import Architecture
from regraft.models.roles import is_expert_stack
from regraft.tensors.reader import Reader
from regraft.tensors.value import Ref, Value


@dataclass(frozen=True)
class MergedLoras(Merged):
    """Each of its models is the base, as it is or with a plain LoRA."""

    arithmetic: Spectral

    @property
    def tile(self) -> int:
        return self.spec.shape[-1]

    @property
    def segment(self) -> int:
        return self.spec.shape[-2] * self.tile

    @property
    def working_bytes(self) -> int:
        rank = sum(model.factors.a.spec.shape[0] for model in self.models if isinstance(model, Adapted))
        return 32 * (self._piece_size + sum(self.spec.shape[-2:]) * rank * self.segment // self.spec.numel)

    def _shape_of(self, piece: range) -> tuple[int, ...]:
        return len(piece) // self.tile, self.tile

    def _unrounded(self, reader: Reader, span: range) -> tuple[Tensor, list[Tensor]]:
        assert self.base is not None
        matrix, first = divmod(span.start, self.segment)
        latest: dict[tuple[Value, int], tuple[Tensor, Tensor]] = reader.once(MergedLoras, dict)
        if (self, matrix) not in latest:
            latest.clear()
            latest[self, matrix] = self._factors(reader, matrix)
        left, right = latest[self, matrix]
        base = self.base.read(reader, span).to(reader.device, left.dtype).view(-1, self.tile)
        return base + left[first // self.tile :][: len(base)] @ right, [base]

    def _factors(self, reader: Reader, matrix: int) -> tuple[Tensor, Tensor]:
        """Return one matrix's merged change as `left @ right`."""
        shape = self.spec.shape
        rows, pairs = range(matrix * shape[-2], (matrix + 1) * shape[-2]), []
        for model in self.models:
            left, right = (torch.zeros(size, dtype=torch.float64) for size in ((shape[-2], 0), (0, shape[-1])))
            if isinstance(model, Adapted):
                left, right = (
                    part.cpu().double() for part in model.form.factors_for(reader, model.factors, shape, rows)
                )
                left = left * (model.scale * model.strength)
            pairs.append((left, right))
        outer = torch.linalg.qr(torch.cat([left for left, _ in pairs], dim=1)).Q
        inner = torch.linalg.qr(torch.cat([right for _, right in pairs]).T).Q
        core = self.arithmetic.change([(outer.T @ left) @ (right @ inner) for left, right in pairs], min(shape[-2:]))
        dtype = working_dtype(self.inputs[-1].spec)
        return (outer @ core).to(dtype).to(reader.device), inner.T.to(dtype).to(reader.device)


def spectral_merge(plain: Merged, arithmetic: Spectral, architecture: Architecture, device: str) -> Merged:
    """Merge a tensor as the kind that it is: a matrix, a stack of them, or neither."""
    name, models, base, dtype = plain.name, plain.models, plain.base, plain.spec.dtype
    assert base is not None
    form, is_low_rank = _form_of(name, base.spec.shape, architecture), _are_loras(models, base)
    if form is None or all(_is_same(model, base) for model in models):
        return merged(name, arithmetic.for_other_tensors, models, base, dtype=dtype, device=device)
    arithmetic = replace(arithmetic, is_stack=form.is_stack, is_transposed=form.is_transposed)
    return (MergedLoras if is_low_rank else Merged)(plain.spec, name, arithmetic, models, base)


def _form_of(name: str, shape: tuple[int, ...], architecture: Architecture) -> Orientation | None:
    """An embedding is taken as the head that it may be tied to, with a token for each output."""
    is_transposed = architecture.is_transposed(architecture.renamed(name) or name)
    if len(shape) == 2:
        return Orientation.TRANSPOSED if is_transposed else Orientation.PLAIN
    if is_expert_stack(name, shape):
        return Orientation.EXPERTS_TRANSPOSED if is_transposed else Orientation.EXPERTS
    return None


def _are_loras(models: Sequence[Value], base: Value) -> bool:
    return not isinstance(base, Adapted) and all(
        _is_same(model.base if isinstance(model, Adapted) and model.factors.magnitude is None else model, base)
        for model in models
    )


def _is_same(first: Value, second: Value) -> bool:
    """One file may have been opened under two names."""
    if isinstance(first, Ref) and isinstance(second, Ref):
        return (first.spec, first.offset) == (second.spec, second.offset) and first.file.path.samefile(second.file.path)
    return first == second
