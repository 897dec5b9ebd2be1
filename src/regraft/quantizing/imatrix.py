"""The importance matrix, as `llama-imatrix` writes it: the mean square of each input of the unquantized model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from regraft.engine.writer import Plan
from regraft.formats.gguf.file import ARCHITECTURE, Gguf, TensorType
from regraft.formats.gguf.routes import indexes_of
from regraft.models import roles
from regraft.models.running.examples import tokens_in
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Stop
from regraft.quantizing.form import Quantized
from regraft.quantizing.results import IMATRIX
from regraft.tensors.arrays import Constant, Singles

_TOKENS = 8192
"""A mean square settles within a thousand tokens, and an expert sees only a share of them."""
_CHUNK = 512


@dataclass
class InputSquares:
    """By a parameter's name: the sums of its inputs' squares, and their number. A stack has a row for each expert."""

    sums: dict[str, Singles] = field(default_factory=dict)
    counts: dict[str, Singles] = field(default_factory=dict)

    def add(self, model: RunningModel, stop: Stop, readers: Sequence[str]) -> None:
        """Every token counts once, whatever its size and its expert's gate, unlike in a Hessian."""
        stack, calls = model.weights.stacks.get(stop.name), [call for call in stop.calls if call.arguments]
        every = math.ceil(tokens_in([call.batch for call in calls]) / _TOKENS) or 1
        for call in calls[::every] if model.block_of(stop.name) else ():
            rows = call.inputs()
            if stack is None:
                for reader in readers:
                    self._add(f"{reader}.weight", 1, 0, rows.flatten(0, -2))
                continue
            chosen, experts = call.inputs(1), model.architecture.shapes[stack.matrices[0]][0]
            for expert in chosen.unique().tolist():
                sent = rows[(chosen == expert).any(1)]
                for name, inputs in zip(stack.matrices, (sent, stack.neurons(expert, sent)), strict=True):
                    self._add(name, experts, expert, inputs)

    def _add(self, name: str, experts: int, expert: int, rows: Tensor) -> None:
        if name not in self.sums:
            self.sums[name] = np.zeros((experts, rows.shape[1]), np.float32)
            self.counts[name] = np.zeros((experts, 1), np.float32)
        self.sums[name][expert] += rows.float().square().sum(0).cpu().numpy()
        self.counts[name][expert] += len(rows)


def imatrix_plan(form: Quantized, squares: InputSquares) -> Plan:
    """The file says nothing of the text, not even its name."""
    arrays, tokens = dict[str, Singles](), 0
    for name, sums, counts in _entries(form, squares):
        arrays |= {f"{name}.in_sum2": sums, f"{name}.counts": counts}
        tokens = max(tokens, int(counts.max()))
    fields = {
        ARCHITECTURE: form.export.summary["architecture"],
        "general.type": "imatrix",
        "imatrix.datasets": ["text"],
        "imatrix.chunk_count": math.ceil(tokens / _CHUNK),
        "imatrix.chunk_size": _CHUNK,
    }
    container = Gguf(fields, {name: TensorType("F32", array.shape) for name, array in arrays.items()})
    return Plan({IMATRIX: {name: Constant.of(array) for name, array in arrays.items()}}, {}, {IMATRIX: container})


def _entries(form: Quantized, squares: InputSquares) -> Iterator[tuple[str, Singles, Singles]]:
    """Under GGUF's names and in its order of columns. Separate experts are stacked, and an idle one counts no token."""
    behind: dict[str, list[str]] = {}
    for name in form.view.tensors:
        for output in form.outputs_of(name):
            behind.setdefault(output, []).append(name)
    for output, names in behind.items():
        route = form.export.routes[output]
        seen = [name for name in names if name in squares.sums and squares.sums[name].shape[1] == route.width]
        if not seen:
            continue
        matrices = math.prod(route.shape[:-2])
        sums, counts = np.zeros((matrices, route.width), np.float32), np.zeros((matrices, 1), np.float32)
        for name in seen:
            # The heads of one projection, which GGUF may stack, all read the same input.
            rows = [expert.number] if (expert := roles.expert_of(name)) and matrices > 1 else slice(None)
            sums[rows], counts[rows] = squares.sums[name], squares.counts[name]
        yield output, sums if route.columns is None else sums[:, indexes_of(route.columns)], counts
