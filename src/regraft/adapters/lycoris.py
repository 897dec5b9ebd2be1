"""LyCORIS's kinds of change, each as the plain factors that it equals: Tucker cores, LoHa and LoKr."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from regraft.adapters.adapter import Factors
from regraft.tensors.derived import Computed, axis_moved
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value


def with_core(down: Value, core: Value, up: Value) -> Factors:
    """A Tucker LoCon, whose core has the kernel. `down` is [rank, in] and `up` is [out, rank], or 1×1 kernels."""
    inner, outer = core.spec.shape[1::-1] if len(core.spec.shape) > 2 else (-1, -1)
    if (down.spec.shape[0], _width(up)) != (inner, outer):
        raise ValueError("has a core that does not fit its factors")
    return Factors(_computed((outer, _width(down), *core.spec.shape[2:]), _through_core, core, down), up)


def loha(parts: Mapping[str, Value]) -> tuple[Factors, int]:
    """The factors, and the rank that divides alpha. An elementwise product multiplies the ranks."""
    first, second = (_pair(parts, f"hada_w{side}", f"hada_t{side}") for side in (1, 2))
    (rows, columns), rank = first.matrix, first.a.spec.shape[0] * second.a.spec.shape[0]
    if second.matrix != (rows, columns):
        raise ValueError("has two products of different shapes")
    factors = Factors(
        _computed((rank, *first.a.spec.shape[1:]), _each_row_pair, first.a, second.a),
        _computed((rows, rank), _each_column_pair, first.b, second.b),
        product=_computed((rows, columns), _hadamard, first.b, first.a, second.b, second.a),
    )
    return factors, first.a.spec.shape[0]


def lokr(parts: Mapping[str, Value]) -> tuple[Factors, int | None]:
    """The factors, and the rank that divides alpha: None if neither side is factored, which leaves alpha unused."""
    sides = [
        _as_factors(parts[name]) if name in parts else _pair(parts, name, core)
        for name, core in (("lokr_w1", ""), ("lokr_w2", "lokr_t2"))
    ]
    first, second = sides
    (rows, columns), (inner_rows, inner_columns) = first.matrix, second.matrix
    rank, kernel = first.a.spec.shape[0] * second.a.spec.shape[0], second.a.spec.shape[2:]
    factors = Factors(
        _computed((rank, columns * second.a.spec.shape[1], *kernel), _kronecker, first.a, second.a),
        _computed((rows * inner_rows, rank), _kronecker, first.b, second.b),
        product=_computed((rows * inner_rows, columns * inner_columns), _kronecker_of_products, *_values(sides)),
    )
    factored = [parts[name].spec.shape[0] for name in ("lokr_w2_b", "lokr_w1_b") if name in parts]
    return factors, factored[0] if factored else None


def _pair(parts: Mapping[str, Value], name: str, core: str) -> Factors:
    """LyCORIS calls the left factor `a`, and stores it transposed if there is a core."""
    if lacking := [key for key in (f"{name}_a", f"{name}_b") if key not in parts]:
        raise ValueError(f"lacks its {lacking[0]}")
    left, right = parts[f"{name}_a"], parts[f"{name}_b"]
    if core in parts:
        return with_core(right, parts[core], axis_moved(left, 0, 1))
    if _width(left) != right.spec.shape[0]:
        raise ValueError(f"has {name} factors of different ranks")
    return Factors(right, left)


def _as_factors(matrix: Value) -> Factors:
    rows = matrix.spec.shape[0]
    return Factors(matrix, Computed(Spec("float32", (rows, rows)), _identity, (matrix,)))


def _values(sides: list[Factors]) -> list[Value]:
    return [value for side in sides for value in (side.b, side.a)]


def _width(value: Value) -> int:
    return math.prod(value.spec.shape[1:])


def _computed(shape: tuple[int, ...], function: Callable[[list[Tensor]], Tensor], *inputs: Value) -> Value:
    return Computed(Spec("float32", shape), function, inputs)


def _matrices(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.flatten(1).float().contiguous() for tensor in tensors]


def _identity(tensors: list[Tensor]) -> Tensor:
    return torch.eye(len(tensors[0]), dtype=torch.float32, device=tensors[0].device)


def _through_core(tensors: list[Tensor]) -> Tensor:
    core, down = tensors
    return torch.einsum("ijk,jn->ink", core.flatten(2).float(), down.flatten(1).float())


def _each_row_pair(tensors: list[Tensor]) -> Tensor:
    first, second = _matrices(tensors)
    return first.unsqueeze(1) * second.unsqueeze(0)


def _each_column_pair(tensors: list[Tensor]) -> Tensor:
    first, second = _matrices(tensors)
    return first.unsqueeze(2) * second.unsqueeze(1)


def _hadamard(tensors: list[Tensor]) -> Tensor:
    first_b, first_a, second_b, second_a = _matrices(tensors)
    return (first_b @ first_a).mul_(second_b @ second_a)


def _kronecker(tensors: list[Tensor]) -> Tensor:
    first, second = _matrices(tensors)
    return torch.kron(first, second)


def _kronecker_of_products(tensors: list[Tensor]) -> Tensor:
    first_b, first_a, second_b, second_a = _matrices(tensors)
    return torch.kron(first_b @ first_a, second_b @ second_a)
