"""A parameter's low-rank change, and PEFT's two tensors for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from regraft.adapters.adapted import Orientation
from regraft.adapters.adapter import Factors
from regraft.tensors.derived import Computed
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value


@dataclass(frozen=True)
class LowRank:
    form: Orientation
    shape: tuple[int, ...]
    parts: Mapping[int, tuple[Value, Value]]
    """`left @ right` for each expert that changed. Any other weight is expert 0 of one."""
    least_rank: int = 0
    """The rank to pad to, with zeros."""

    @property
    def rank(self) -> int:
        return max(self.least_rank, *(right.spec.shape[0] for _, right in self.parts.values()))

    def factors(self, *, for_embedding: bool = False) -> Factors:
        return Factors(*self.packed(), for_embedding)

    def packed(self) -> tuple[Value, Value]:
        """A and B: the inverse of `Orientation.unpack`."""
        lefts, rights = zip(*self.parts.values(), strict=True)
        flipped, dtype = self.form.is_transposed, lefts[0].spec.dtype
        a, b = self.form.factor_shapes(self.shape, self.rank)
        layout = (tuple(self.parts), self.form.matrices(self.shape)[0], self.rank)
        return (
            Computed(Spec(dtype, a), _stacked, lefts if flipped else rights, (*layout, flipped, (0, 1, 2))),
            Computed(Spec(dtype, b), _stacked, rights if flipped else lefts, (*layout, not flipped, (2, 1, 0))),
        )


def _stacked(
    parts: list[Tensor], changed: tuple[int, ...], experts: int, rank: int, are_lefts: bool, axes: tuple[int, ...]
) -> Tensor:
    """The axes [expert, rank, width] in the given order, with zeros where an expert needs less than the full rank."""
    parts = [part.T if are_lefts else part for part in parts]
    stack = parts[0].new_zeros(experts, rank, parts[0].shape[1])
    for expert, part in zip(changed, parts, strict=True):
        stack[expert, : len(part)] = part
    return stack.permute(axes)
