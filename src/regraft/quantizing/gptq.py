"""Rounding with error feedback (GPTQ; Frantar et al., arXiv:2210.17323), on any encoder's grid.

A matrix's columns are rounded in turn, and those still to come move to cancel each error on the layer's usual inputs.
Only codes and scales change, so whatever reads the type reads the result.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from numpy.typing import NDArray

from regraft.encoding import kernels
from regraft.encoding.encoders import Encoder, Grid, packed
from regraft.engine.job import Job
from regraft.engine.writer import Tallies
from regraft.exporting.export import Export
from regraft.formats.gguf.routes import Route, indexes_of
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.models.running.moments import Moment, input_moments
from regraft.models.view import ModelView
from regraft.tensors.arrays import Singles, read_singles
from regraft.tensors.derived import spill
from regraft.tensors.reader import Reader
from regraft.tensors.value import File, Ref, Value
from regraft.workspace import Workspace

_PANEL = 32
_CHUNK_ELEMENTS = 1 << 22
_RIDGE = 0.6
"""Every input gets this share of the median one's size, because those that one text leaves idle serve other text."""


@dataclass(frozen=True)
class Feedback:
    """A layer's input moments H, with the columns by falling size, as (I + F)ᵀ·D·(I + F) with F strictly lower."""

    order: NDArray[np.int64]
    shares: torch.Tensor
    """F: how much of each earlier column's error is added to a column before it is rounded."""
    importance: Singles
    """D, in the matrix's own order: what a column's rounding costs once the later ones have made up for it."""

    @classmethod
    def of(cls, moment: torch.Tensor, tokens: int) -> "Feedback":
        diagonal = moment.diagonal()
        order = diagonal.argsort(descending=True, stable=True)
        backwards = order.flip(0)
        damped = moment[backwards[:, None], backwards]
        # Few tokens show correlations that other text would not have, so these count for less.
        damping = 0.01 + 0.5 * len(moment) / max(tokens, 1)
        damped.diagonal().mul_(1 + damping).add_(_RIDGE * diagonal.median() + 1e-6 * diagonal.mean() + 1e-30)
        factor = torch.linalg.cholesky(damped)
        del damped
        pivots = factor.diagonal().clone()
        importance = torch.empty_like(pivots).index_put_((backwards,), (pivots / pivots.max()).square())
        return cls(order.numpy(), factor.div_(pivots).T.flip(0, 1).contiguous(), importance.numpy())

    def round(self, weights: Singles, grid: Grid) -> Singles:
        """The codes of some rows."""
        steps, offsets = (np.ascontiguousarray(part.reshape(len(weights), -1).T) for part in (grid.steps, grid.offsets))
        group_of = self.order // (weights.shape[1] // len(steps))
        errors = np.ascontiguousarray(weights.T[self.order])
        columns, codes = torch.from_numpy(errors), np.empty_like(errors)
        for start in range(0, len(errors), _PANEL):
            panel = slice(start, start + _PANEL)
            targets = torch.addmm(columns[panel], self.shares[panel, :start], columns[:start]).numpy()
            inside = self.shares[panel, panel].contiguous().numpy()
            kernels.round_in_turn(
                errors[panel],
                targets,
                inside,
                group_of[panel],
                steps,
                offsets,
                grid.low,
                grid.high,
                grid.is_float8,
                codes[panel],
            )
        return np.ascontiguousarray(codes[np.argsort(self.order)].T)


def rounded_with_feedback(
    work: Workspace, model: RunningModel, batches: Sequence[Batch], export: Export, encoders: Mapping[str, Encoder]
) -> tuple[dict[str, Value], Tallies]:
    """The stored bytes of those tensors whose layers the text reaches, and their errors."""
    stored: dict[str, Value] = {}
    tallies: Tallies = {}
    for moments in input_moments(model, batches, model.linear_layers + model.fused_experts, "Fitting to the text"):
        jobs, spilled = {}, {}
        for name in encoders.keys() - stored.keys():
            weights, route = export.weights[name], export.routes[name]
            if (inputs := _inputs_of(route, model.view, moments)) is None:
                continue
            moment, experts = inputs
            if moment not in spilled:
                spilled[moment] = spill(work.scratch, moment.total)
            tokens = tuple((index, int(moment.tokens.reshape(-1)[index])) for index in experts)
            arguments = (name, weights, encoders[name], spilled[moment], tokens, route.columns, work.scratch)
            jobs[name] = Job(_round_tensor, arguments, weights.spec.nbytes, feedback_bytes(route))
        largest_first = sorted(jobs, key=lambda name: (-jobs[name].nbytes, name))
        for name, (value, errors) in zip(
            largest_first, work.runner.run(None, [jobs[name] for name in largest_first], here=True), strict=True
        ):
            stored[name] = value
            tallies |= errors
        for value in spilled.values():
            value.file.path.unlink()
    return stored, tallies


def feedback_bytes(route: Route) -> int:
    """The memory that rounding one tensor takes."""
    return 4 * (3 * route.width**2 + 6 * min(route.width * route.shape[-2], max(_CHUNK_ELEMENTS, 256 * route.width)))


def _inputs_of(route: Route, view: ModelView, moments: Mapping[str, Moment]) -> tuple[Moment, range] | None:
    """The moment of a tensor's inputs, and for each of its matrices which one of the moment's is meant."""
    source = next(iter(route.sources))
    for name, moment in moments.items():
        groups = [view.group_of[tied] for tied in view.tied_to(name) if tied in view.group_of]
        if moment.total.shape[-1] != route.width or not (
            keys := next((group.stored for group in groups if source in group.stored), None)
        ):
            continue
        count = len(moment.total) if moment.total.ndim == 3 else 1
        if len(route.shape) == 2:  # One expert's matrix, or that of a plain layer.
            expert = list(keys).index(source) * count // len(keys)
            return moment, range(expert, expert + 1)
        if route.shape[:-2] == (count,):
            return moment, range(count)
    return None


def _round_tensor(
    reader: Reader,
    name: str,
    weights: Value,
    encoder: Encoder,
    moments: Value,
    tokens: tuple[tuple[int, int], ...],
    columns: bytes | None,
    scratch: Path,
) -> tuple[Value, Tallies]:
    """`tokens` has, for each matrix, the index of its moment and the tokens that were summed in that."""
    path, (height, width) = scratch / uuid4().hex, weights.spec.shape[-2:]
    with path.open("wb") as file:
        for matrix, (index, count) in enumerate(tokens):
            moment = read_singles(reader, moments, range(index * width**2, (index + 1) * width**2)).reshape(
                width, width
            )
            if columns is not None:
                moment = moment[np.ix_(indexes_of(columns), indexes_of(columns))]
            feedback = Feedback.of(torch.from_numpy(moment), count)
            for span in _chunks(matrix * height * width, height, width):
                rows = read_singles(reader, weights, span).reshape(-1, width)
                grid = encoder.fit(rows, feedback.importance)
                file.write(packed(reader, name, encoder, rows, grid, feedback.round(rows, grid)).data)
    return Ref(encoder.spec_for(weights.spec.shape), File.at(path, "the staging folder"), name, 0), reader.tallies


def _chunks(start: int, height: int, width: int) -> Iterator[range]:
    step, stop = max(_CHUNK_ELEMENTS // width, 256) * width, start + height * width
    return (range(first, min(first + step, stop)) for first in range(start, stop, step))
