"""A change to a layer that one layout fuses and another splits: taking rows of it, and putting rows together."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.adapters.adapted import Orientation
from regraft.adapters.adapter import Factors
from regraft.models.diffusers_names import RowNumbers
from regraft.tensors.derived import axis_moved, cast, concatenated, part_of
from regraft.tensors.rows import ZERO, Rows, gather_rows
from regraft.tensors.value import Value


def fused_factors(parts: Sequence[Factors], targets: Sequence[RowNumbers], height: int, name: str) -> Factors:
    """The As are stacked under a block-diagonal B, so the ranks add. Parts that share an A go on sharing it."""
    dtypes = {value.spec.dtype for part in parts for value in (part.a, part.b)}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    sharing: dict[Value, list[tuple[Value, RowNumbers]]] = {}
    for part, rows in zip(parts, targets, strict=True):
        sharing.setdefault(part.a, []).append((cast(as_matrix(part.b), dtype, name), rows))
    lefts = [scattered([b for b, _ in group], [rows for _, rows in group], height) for group in sharing.values()]
    return Factors(concatenated([cast(a, dtype, name) for a in sharing], 0, dtype), concatenated(lefts, 1, dtype))


def with_zero_columns(matrix: Value, width: int) -> Value:
    rows, columns = matrix.spec.shape
    zeros = Rows(matrix.spec.as_shape(rows, width - columns), (), np.full((rows, 2), ZERO, np.int64).tobytes())
    return concatenated([matrix, zeros], 1, matrix.spec.dtype)


def scattered(parts: Sequence[Value], targets: Sequence[RowNumbers], height: int) -> Value:
    """A tensor with each part in its rows, and zeros in the rest."""
    rows, owners = np.zeros(height, np.int64), np.full(height, ZERO)
    for owner, target in enumerate(targets):
        rows[target], owners[target] = np.arange(len(target)), owner
    return gather_rows(parts, rows, owners)


def rows_of(value: Value, rows: RowNumbers) -> Value:
    return gather_rows([value], rows) if value.spec.shape else value


def factor_rows(factors: Factors, rows: RowNumbers) -> Factors:
    """The same change for some of its outputs."""
    if (b := rows_of(factors.b, rows)) is factors.b:
        return factors
    magnitude, height = factors.magnitude, factors.matrix[0]
    by_output = (factors.bias, None if factors.magnitude_by_input else magnitude)
    if any(part.spec.numel != height for part in by_output if part):
        raise ValueError("has a magnitude or a bias that does not fit its factors")
    if magnitude and not factors.magnitude_by_input:
        magnitude = rows_of(part_of(magnitude, 0, (height,)), rows)
    elif magnitude and len(rows) < height:
        raise ValueError("has a DoRA's norms by input, which cannot be split between layers")
    bias, product = (part and rows_of(part, rows) for part in (factors.bias, factors.product))
    return replace(factors, b=b, bias=bias, magnitude=magnitude, product=product)


def transposed_if(value: Value, is_transposed: bool) -> Value:
    """OpenCLIP stores its projection as [in, out], and transformers as [out, in]."""
    return axis_moved(as_matrix(value), 0, 1) if is_transposed else value


def transposed_factors(factors: Factors, is_transposed: bool) -> Factors:
    if not is_transposed:
        return factors
    a, b, product = (
        transposed_if(factors.b, True),
        transposed_if(factors.a, True),
        factors.product and transposed_if(factors.product, True),
    )
    by_input = factors.magnitude is not None and not factors.magnitude_by_input
    return replace(factors, a=a, b=b, product=product, magnitude_by_input=by_input)


def as_matrix(value: Value) -> Value:
    return part_of(value, 0, (math.prod(value.spec.shape[:1]), math.prod(value.spec.shape[1:])))


def shaped(factors: Factors, shape: tuple[int, ...]) -> Factors:
    """Trainers differ on whether a kernel is flattened, and models on whether a 1×1 convolution is a linear layer."""
    if factors.magnitude and factors.magnitude.spec.numel != shape[factors.magnitude_by_input]:
        raise ValueError("has a magnitude that does not fit the base's layer")
    if factors.bias and factors.bias.spec.numel != shape[0]:
        raise ValueError("has a bias that does not fit the base's layer")
    a, b = Orientation.PLAIN.factor_shapes(shape, factors.rank)
    return replace(factors, a=part_of(factors.a, 0, a), b=part_of(factors.b, 0, b))
