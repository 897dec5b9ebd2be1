"""Choosing between a method's formula and its kernel, and the dtypes that go in and come out."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from regraft.merging.fused.floats import KINDS
from regraft.merging.fused.values import KERNELS
from regraft.merging.methods.registry import Method, methods
from regraft.merging.values import Merged
from regraft.tensors.value import Value


def merged(
    name: str,
    method: Method,
    models: Sequence[Value],
    base: Value | None,
    arguments: Mapping[str, Hashable],
    *,
    dtype: str,
    seed: int = 0,
    fused: bool = True,
) -> Merged:
    dtypes = {dtype, *(value.spec.dtype for value in (*models, base) if value is not None)}
    kind = KERNELS.get(method.name, Merged) if fused and dtypes <= KINDS.keys() else Merged
    return kind(models[0].spec.as_dtype(dtype), name, method, tuple(models), base, tuple(arguments.items()), seed)


def mean_of(name: str, values: Sequence[Value], dtype: str) -> Value:
    """With one value, this is a cast."""
    if len(values) == 1 and values[0].spec.dtype == dtype:
        return values[0]
    return merged(
        name, methods()["linear"], values, None, {"weight": (1.0,) * len(values), "normalize": True}, dtype=dtype
    )


def promoted(dtypes: Iterable[str]) -> str:
    """The narrowest float dtype that holds all of these."""
    distinct = set(dtypes)
    return distinct.pop() if len(distinct) == 1 else "float64" if "float64" in distinct else "float32"
