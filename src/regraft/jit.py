"""Compiling the few hot loops."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., object])


def kernel(signature: Any = None, *, reorder_sums: bool = True) -> Callable[[_Function], _Function]:
    """Compile to run without the interpreter lock: on import if there is a signature, and otherwise on the first call.

    Reordering lets sums use vector registers; their order is still fixed by the build.
    """
    # NumPy's error model leaves out the test for a zero divisor, which would keep a loop from using vector registers.
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc"} if reorder_sums else False,
    }

    def compile_now(function: _Function) -> _Function:
        try:
            compiled = numba.njit(signature, cache=True, **options)(function)
        except RuntimeError:  # There is nowhere to keep the compiled code, as in a read-only container.
            compiled = numba.njit(signature, **options)(function)
        return cast(_Function, compiled)

    return compile_now
