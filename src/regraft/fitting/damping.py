"""Choosing a Hessian's damping for GPTQ on validation text.

Feedback leaves of each column's rounding error only the part that the later columns cannot predict. So the error on
new text is that of those regressions, which a Cholesky factor holds.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from regraft.fitting.hessians import Hessian

_DAMPINGS = (0.03, 0.3, 1.0, 3.0, 10.0)
_TOLERANCE = 0.01
"""Other text is less like the fitted text than validation text is, so the strongest damping this close wins."""
_ROWS = 256


def best_damping(hessian: Hessian, validation: Iterable[Tensor]) -> float:
    """It is judged at the middle columns, for an eighth of the work of a whole factor."""
    assert hessian.order is not None
    columns = hessian.order[: max(len(hessian.order) // 2, 1)]
    sampled = [rows[:: max(len(rows) // _ROWS, 1), columns] for rows in validation]
    if not (sampled and hessian.lower.diagonal().any()):
        return _DAMPINGS[-1]
    rows, errors = torch.cat(sampled), list[float]()
    for damping in _DAMPINGS:
        if (factor := hessian.factor(damping, hessian.dtype, len(columns))) is None:
            errors.append(np.inf)
            continue
        unpredicted = factor.whiten(rows).float() * factor.lower.diagonal()
        errors.append(float(unpredicted[:, 3 * len(columns) // 4 :].square().sum()))
        if errors[-1] > (1 + _TOLERANCE) * min(errors):
            break
    best = int(np.argmin(errors))
    logarithms = np.log(_DAMPINGS[best : len(errors)])
    return float(np.exp(np.interp((1 + _TOLERANCE) * errors[best], errors[best:], logarithms)))
