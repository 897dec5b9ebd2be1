"""What each type would cost each tensor, in KL divergence.

One sweep of gradients says what an error costs in each weight, and a sample of rows what errors each type makes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import ENCODERS
from regraft.engine.job import Job
from regraft.fitting.fisher import Fisher, fisher_of, swept_batches
from regraft.fitting.teachers import Teacher
from regraft.formats.gguf.routes import Function
from regraft.quantizing.form import Quantized
from regraft.quantizing.row_jobs import rows_of
from regraft.tensors.arrays import Constant, OuterProducts, read_singles
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS, Spec
from regraft.tensors.value import Value
from regraft.workspace import Workspace

SWEPT_TOKENS = 4096
_SAMPLED_ROWS = 64

Costs = dict[str, dict[str, float]]
"""By tensor and type. A tensor that the text does not reach is left out."""


def costs_of(
    work: Workspace, form: Quantized, teachers: Sequence[Teacher], choices: Mapping[str, Sequence[str]]
) -> Costs:
    curvatures = _curvatures(form, fisher_of(work, teachers[0].model, swept_batches(teachers, SWEPT_TOKENS)))
    jobs = {
        name: Job(_costs, (form.export.weights[name], curvatures[name], tuple(map(ENCODERS.get, kinds))), 1)
        for name, kinds in choices.items()
        if name in curvatures
    }
    costs = work.runner.run_keyed("Trying the types", jobs)
    return {name: dict(zip(choices[name], listed, strict=True)) for name, listed in costs.items() if listed}


def _curvatures(form: Quantized, fishers: Mapping[str, Fisher]) -> dict[str, Value]:
    """The diagonal of the Fisher information, for the output's tensors. It is rearranged as their weights are."""
    view, parameters = form.view, dict[str, Value]()
    for name, value in view.tensors.items():
        if seen := [fishers[tied] for tied in view.tied_to(name) if tied in fishers]:
            sides = zip(*((one.rows, one.columns) for one in seen), strict=True)
            left, right = (Constant.of(torch.stack(side).cpu().numpy()) for side in sides)
            parameters[name] = OuterProducts(Spec("float32", value.spec.shape), left, right)
    stored = view.on_disk(parameters)
    return {
        name: replace(route, function=Function.NONE, factor=route.factor**-2).convert(stored)
        for name, route in form.export.routes.items()
        if route.fits(stored)
    }


def _costs(reader: Reader, weights: Value, curvature: Value, encoders: tuple[Encoder, ...]) -> list[float]:
    """Rows are drawn in proportion to their share of the curvature, since in a head a few hold most of it."""
    width, by_row = weights.spec.shape[-1], []
    by_column, step = np.zeros(width), max(BLOCK_ELEMENTS // width, 1) * width
    for first in range(0, weights.spec.numel, step):
        block = read_singles(reader, curvature, range(first, min(first + step, weights.spec.numel))).reshape(-1, width)
        by_row.append(block.sum(1))
        by_column += block.sum(0)
    running = np.cumsum(np.concatenate(by_row), dtype=np.float64)
    if not 0 < running[-1] < np.inf:
        return []
    drawn = np.searchsorted(running, (np.arange(_SAMPLED_ROWS) + 0.5) * running[-1] / _SAMPLED_ROWS).tolist()
    rows = np.concatenate([rows_of(reader, weights, range(row, row + 1)) for row in drawn])
    importance = (by_column / by_column.max()).astype(np.float32)
    errors = (np.square(encoder.encode(rows, importance).values - rows).mean(0) for encoder in encoders)
    return [float(error @ by_column) / 2 for error in errors]
