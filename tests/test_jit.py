"""Kernels that are loaded as machine code do what numba's own functions do."""

import importlib.util
import sys

import numpy as np
import pytest

from regraft.engine import jit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every kernel runs through numba")

SOURCE = """
import numpy as np
from regraft.engine.jit import kernel, scratch

@kernel("f4(f4)")
def scaled(x):
    return x * np.float32({factor})

@kernel("UniTuple(f8, 2)(f4[:, ::1], i8, b1, f4)")
def sums(table, row, negate, offset):
    if row >= len(table):
        raise IndexError
    copy = scratch(2, 8)[1]
    total = 0.0
    for i in range(table.shape[1]):
        copy[i] = scaled(table[row, i]) + offset
        total += -copy[i] if negate else copy[i]
    return total, float(len(table))

@kernel("f8(i8)")
def allocating(size):
    return np.ones(size).sum()
"""
TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    def load(factor=2):
        if not (path := tmp_path / "loops.py").exists() or path.read_text() != SOURCE.format(factor=factor):
            path.write_text(SOURCE.format(factor=factor))
        spec = importlib.util.spec_from_file_location("loops", path)
        monkeypatch.setitem(sys.modules, "loops", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def test_machine_code_agrees_with_numba_and_with_python(imported):
    sums, arguments = imported().sums, (TABLE, 1, True, 0.5)
    assert sums(*arguments) == jit.through_numba(sums)(*arguments) == sums.function(*arguments) == (-25.5, 2.0)
    with pytest.raises(RuntimeError, match="raised"):
        sums(TABLE, 2, False, 0)
    for wrong in (TABLE.T, TABLE.astype(np.float64), TABLE[0]):
        with pytest.raises(TypeError, match="contiguous float32 in 2 dimensions"):
            sums(wrong, 0, False, 0)


def test_kept_code_is_used_unless_it_is_damaged_or_stale(imported, tmp_path, monkeypatch):
    assert imported().scaled(3) == 6
    with monkeypatch.context() as patch:
        patch.setattr(jit, "through_numba", lambda *_, **__: pytest.fail("numba was used again"))
        assert imported().scaled(3) == 6
    (file,) = tmp_path.glob("__pycache__/*.kernel")
    file.write_bytes(file.read_bytes()[:-100])
    assert imported().scaled(3) == 6
    assert imported(factor=30).scaled(3) == 90


def test_a_kernel_that_allocates_runs_through_numba(imported):
    assert imported().allocating(5) == 5
