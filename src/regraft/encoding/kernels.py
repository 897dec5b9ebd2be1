"""The loops of rounding, compiled.

A search works on many groups at once, one in each lane of a vector register. So it needs no sums across lanes, and its
result does not depend on how wide the registers are.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from regraft.jit import kernel
from regraft.tensors.arrays import Singles

_LANES = 128
_UNROLLED = 4
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_TINY = np.float32(1e-30)
_GROUPS, _LIST = "f4[:, ::1]", "f4[::1]"


@njit(inline="always", error_model="numpy")
def _load(groups: Singles, importance: Singles, first: int, count: int, values: Singles, weights: Singles) -> None:
    """Put groups into lanes. An error counts more for a large weight, and in a column whose inputs are large."""
    size, row = groups.shape[1], first % len(importance)
    for lane in range(count):
        for place in range(size):
            values[place, lane] = groups[first + lane, place]
    typical = np.zeros(_LANES, np.float32)
    for place in range(size):
        for lane in range(count):
            typical[lane] += values[place, lane] * values[place, lane]
    for lane in range(count):
        typical[lane] = np.sqrt(typical[lane] / np.float32(size)) + _TINY
    for place in range(size):
        for lane in range(count):
            weights[place, lane] = _ONE + abs(values[place, lane]) / typical[lane]
    if len(importance) > 1:
        for lane in range(count):
            for place in range(size):
                weights[place, lane] *= importance[row, place]
            row = row + 1 if row + 1 < len(importance) else 0


@kernel(f"void({_GROUPS}, {_GROUPS}, {_LIST}, f4, f4, b1, {_LIST}, {_LIST})", reorder_sums=False)
def search(
    groups: Singles,
    importance: Singles,
    reaches: Singles,
    low: Any,
    high: Any,
    is_signed: bool,
    steps: Singles,
    offsets: Singles,
) -> None:
    """Give each group the step and offset with the least weighted squared error, where a value is step·code − offset.

    Each trial puts the group's extreme at one of the `reaches`, rounds, and refits by least squares. Codes from 0 up
    have an offset, which is never negative. Others have none, and where `is_signed` a negative step is allowed, so that
    the extreme can take the longer side of the codes. `importance` is for the groups of one row.
    """
    size, has_offset = groups.shape[1], low == 0
    values, weights = np.empty((size, _LANES), np.float32), np.empty((size, _LANES), np.float32)
    for first in range(0, len(groups), _LANES):
        count = min(_LANES, len(groups) - first)
        _load(groups, importance, first, count, values, weights)
        least, most = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
        sum_w, sum_x = np.zeros(_LANES, np.float32), np.zeros(_LANES, np.float32)
        for place in range(size):
            for lane in range(count):
                value = values[place, lane]
                least[lane], most[lane] = min(least[lane], value), max(most[lane], value)
                sum_w[lane] += weights[place, lane]
                sum_x[lane] += weights[place, lane] * value
        per_reach, origin = np.empty(_LANES, np.float32), np.zeros(_LANES, np.float32)
        for lane in range(count):
            extent = max(most[lane], -least[lane])
            if has_offset:
                extent, origin[lane] = most[lane] - least[lane], least[lane]
            elif is_signed and most[lane] > -least[lane]:
                extent = -extent
            per_reach[lane] = _ONE / extent if abs(extent) > _TINY else _ZERO

        best, best_step, best_shift = (
            np.zeros(_LANES, np.float32),
            np.zeros(_LANES, np.float32),
            np.zeros(_LANES, np.float32),
        )
        sum_q, sum_qq, sum_qx = np.empty(_LANES, np.float32), np.empty(_LANES, np.float32), np.empty(_LANES, np.float32)
        for reach in reaches:
            sum_q[:], sum_qq[:], sum_qx[:] = 0, 0, 0
            for start in range(0, size, _UNROLLED):
                for lane in range(count):
                    inverse, q, qq, qx = reach * per_reach[lane], _ZERO, _ZERO, _ZERO
                    for further in range(_UNROLLED):
                        value = values[start + further, lane]
                        code = min(max(np.rint((value - origin[lane]) * inverse), low), high)
                        weighted = weights[start + further, lane] * code
                        q, qq, qx = q + weighted, qq + weighted * code, qx + weighted * value
                    sum_q[lane] += q
                    sum_qq[lane] += qq
                    sum_qx[lane] += qx
            for lane in range(count):
                determinant = sum_w[lane] * sum_qq[lane] - sum_q[lane] * sum_q[lane]
                step = (sum_w[lane] * sum_qx[lane] - sum_x[lane] * sum_q[lane]) / determinant
                shift = (sum_x[lane] - step * sum_q[lane]) / sum_w[lane]
                is_flat = not determinant > np.float32(1e-6) * sum_w[lane] * sum_qq[lane]
                step, shift = (_ZERO if is_flat else step), (sum_x[lane] / sum_w[lane] if is_flat else shift)
                is_shifted = has_offset & (shift < 0)
                step = step if is_shifted else sum_qx[lane] / (sum_qq[lane] + _TINY)
                shift = shift if is_shifted else _ZERO
                explained = step * sum_qx[lane] + shift * sum_x[lane]
                is_better = explained > best[lane]
                best[lane] = explained if is_better else best[lane]
                best_step[lane] = step if is_better else best_step[lane]
                best_shift[lane] = shift if is_better else best_shift[lane]
        for lane in range(count):
            steps[first + lane], offsets[first + lane] = best_step[lane], abs(best_shift[lane])


@kernel(f"void({_GROUPS}, {_GROUPS}, {_GROUPS}, {_GROUPS}, f4, f4, {_GROUPS})", reorder_sums=False)
def errors_of(
    groups: Singles, importance: Singles, steps: Singles, offsets: Singles, low: Any, high: Any, errors: Singles
) -> None:
    """Each group's weighted squared error with each of several steps and offsets."""
    size = groups.shape[1]
    values, weights = np.empty((size, _LANES), np.float32), np.empty((size, _LANES), np.float32)
    inverses = np.empty(_LANES, np.float32)
    for first in range(0, len(groups), _LANES):
        count = min(_LANES, len(groups) - first)
        _load(groups, importance, first, count, values, weights)
        for choice in range(len(steps)):
            step, offset, error = steps[choice, first:], offsets[choice, first:], np.zeros(_LANES, np.float32)
            for lane in range(count):
                inverses[lane] = _ONE / step[lane] if step[lane] != 0 else _ZERO
            for start in range(0, size, _UNROLLED):
                for lane in range(count):
                    total = _ZERO
                    for further in range(_UNROLLED):
                        value = values[start + further, lane] + offset[lane]
                        miss = value - step[lane] * min(max(np.rint(value * inverses[lane]), low), high)
                        total += weights[start + further, lane] * miss * miss
                    error[lane] += total
            for lane in range(count):
                errors[choice, first + lane] = error[lane]


@njit(inline="always", error_model="numpy")
def _nearest_code(exact: Any, low: Any, high: Any, is_float8: bool) -> Any:
    clipped = min(max(exact, low), high)
    if not is_float8:
        return np.trunc(clipped + np.copysign(_HALF, clipped))  # A tie goes away from zero, as in ggml.
    # Veltkamp's split keeps the four leading bits of E4M3. Below 1/64 its numbers are evenly spaced.
    spread = clipped * np.float32(2**20 + 1)
    small = np.rint(clipped * np.float32(512)) / np.float32(512)
    return small if abs(clipped) < np.float32(1 / 64) else spread - (spread - clipped)


@kernel(f"void({_GROUPS}, {_LIST}, {_LIST}, f4, f4, b1, {_GROUPS})", reorder_sums=False)
def round_to_nearest(
    groups: Singles, inverses: Singles, offsets: Singles, low: Any, high: Any, is_float8: bool, codes: Singles
) -> None:
    for group in range(len(groups)):
        inverse, offset = inverses[group], offsets[group]
        for place in range(groups.shape[1]):
            codes[group, place] = _nearest_code((groups[group, place] + offset) * inverse, low, high, is_float8)


@kernel(f"UniTuple(f8, 2)({_GROUPS}, {_GROUPS}, {_LIST}, {_LIST})")
def squared_error(groups: Singles, codes: Singles, steps: Singles, offsets: Singles) -> tuple[float, float]:
    """The sum of squares of the error, and that of the values."""
    error = energy = 0.0
    for group in range(len(groups)):
        group_error = group_energy = _ZERO
        for place in range(groups.shape[1]):
            value = groups[group, place]
            miss = value - (steps[group] * codes[group, place] - offsets[group])
            group_error, group_energy = group_error + miss * miss, group_energy + value * value
        error, energy = error + float(group_error), energy + float(group_energy)
    return error, energy


@kernel(
    f"void({_GROUPS}, {_GROUPS}, {_GROUPS}, i8[::1], {_GROUPS}, {_GROUPS}, f4, f4, b1, {_GROUPS})", reorder_sums=False
)
def round_in_turn(
    columns: Singles,
    targets: Singles,
    feedback: Singles,
    group_of: NDArray[np.int64],
    steps: Singles,
    offsets: Singles,
    low: Any,
    high: Any,
    is_float8: bool,
    codes: Singles,
) -> None:
    """Round some columns of a matrix, one after another, and move the later ones' `targets` to make up for each.

    Every array but `feedback` has a column of the matrix in each row. `columns` is left holding the errors.
    """
    for column in range(len(columns)):
        step, offset, errors, target = (
            steps[group_of[column]],
            offsets[group_of[column]],
            columns[column],
            targets[column],
        )
        for row in range(len(errors)):
            exact = (target[row] + offset[row]) / step[row] if step[row] != 0 else _ZERO
            codes[column, row] = _nearest_code(exact, low, high, is_float8)
            errors[row] -= step[row] * codes[column, row] - offset[row]
        for later in range(column + 1, len(columns)):
            share, target = feedback[later, column], targets[later]
            for row in range(len(errors)):
                target[row] += share * errors[row]
