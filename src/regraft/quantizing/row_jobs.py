"""Rounding a layer's tensors by GPTQ, as a job for each run of rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from torch.nn import functional

from regraft.encoding.encoder import Coded, Encoder
from regraft.encoding.encoders import ENERGY, ERROR, tallied
from regraft.engine.job import Job
from regraft.fitting.fisher import Gradients
from regraft.fitting.gptq import gptq_quantize
from regraft.fitting.layers import Layer
from regraft.fitting.row_feedback import BLOCK, in_turns
from regraft.formats.gguf.routes import Route, indexes_of
from regraft.models.view import ModelView
from regraft.quantizing.aims import Aims, SpilledLdl
from regraft.quantizing.form import Quantized
from regraft.tensors.arrays import Singles, Spliced, read_singles
from regraft.tensors.derived import Joined, spill
from regraft.tensors.loading import read_back
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes, File, Raw, Ref, Value

_JOB_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Rounded(Raw):
    """A tensor's stored bytes, which wait on disk. Reading them tallies their error, as `Encoded` does."""

    stored: Value
    name: str
    error: float
    energy: float

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        for measure, total in ((ERROR, self.error), (ENERGY, self.energy)):
            reader.tally(self.name, measure, total * len(span) / self.spec.numel)
        return self.stored.read_raw(reader, span)


def rounded_outputs(form: Quantized, layer: Layer) -> dict[str, str]:
    """The output's tensors that read the layer's input, each with a parameter that it holds."""
    routes, holders = form.export.routes, {output: name for name in layer.names for output in form.outputs_of(name)}
    return {one: name for one, name in holders.items() if form.is_rounded(one) and routes[one].width == layer.width}


def in_slabs(gradients: Gradients, layer: Layer, view: ModelView, scratch: Path) -> list[dict[str, Ref]]:
    """A layer's gradients in the shapes of its weights, with a token in the place of each input.

    Then whatever rearranges a weight's rows on its way into the output does the same to them.
    """
    rows = {name: torch.cat(list(map(read_back, gradients[name]))) for name in layer.names if name in gradients}

    def slab(name: str, first: int) -> Ref:
        part = rows[name][first : first + layer.width].float()
        part = functional.pad(part, (0, 0, 0, layer.width - len(part)))
        return spill(scratch, part if view.architecture.is_transposed(name) else part.T)

    firsts = range(0, max(map(len, rows.values()), default=0), layer.width)
    return [{name: slab(name, first) for name in rows} for first in firsts]


def row_jobs(
    form: Quantized,
    layers: Sequence[Layer],
    ldls: Sequence[SpilledLdl],
    aims: Sequence[Aims],
    slabs: Sequence[Mapping[str, Value]],
    scratch: Path,
) -> dict[str, list[Job[tuple[Ref, float, float]]]]:
    view, export, jobs = form.view, form.export, {}
    specs = {name: view.tensors[name].spec.as_dtype("float32") for name in aims[0]}
    aimed = {name: Joined(spec, tuple(ref for one in aims for ref in one[name])) for name, spec in specs.items()}
    tensors = {**export.checkpoint.tensors, **view.on_disk(aimed, view.tensors)}
    stored_slabs = list(map(view.on_disk, slabs))
    for output, name in rounded_outputs(form, layers[0]).items():
        route, encoder = export.routes[output], export.encoder_of(form.types[output])
        gradients = tuple(route.convert(slab) for slab in stored_slabs if route.fits(slab))
        values = output, route.convert(tensors), export.weights[output], gradients
        jobs[output] = [
            Job(
                _round_rows,
                (*values, encoder, route.columns, str(layers[0].dtype), ldls[expert], rows, scratch),
                0,
                (40 + 16 * len(gradients)) * len(rows) * route.width,
            )
            for expert, rows in _runs_by_expert(form, name, route, len(layers))
        ]
    return jobs


def joined(form: Quantized, output: str, results: Sequence[tuple[Ref, float, float]]) -> Rounded:
    (pieces, errors, energies), spec = zip(*results, strict=True), form.stored[output].spec
    stored = Spliced(spec, tuple((piece, range(piece.spec.numel)) for piece in pieces))
    return Rounded(spec, stored, output, sum(errors), sum(energies))


def _runs_by_expert(form: Quantized, name: str, route: Route, experts: int) -> Iterator[tuple[int, range]]:
    """A tensor's rows in runs that suit a job, each with the expert that it belongs to."""
    *stack, height, width = route.shape
    keys = list(form.view.group_of[name].stored) if experts > 1 else []
    for matrix in range(prod(stack)):
        expert = (
            0 if experts == 1 else matrix if stack else keys.index(next(iter(route.sources))) * experts // len(keys)
        )
        yield from ((expert, rows) for rows in row_runs(range(matrix * height, (matrix + 1) * height), width))


def row_runs(rows: range, width: int) -> list[range]:
    step = max(_JOB_ELEMENTS // width // BLOCK, 2) * BLOCK
    return [rows[first : first + step] for first in range(0, len(rows), step)]


def _round_rows(
    reader: Reader,
    name: str,
    aim: Value,
    original: Value,
    gradients: tuple[Value, ...],
    encoder: Encoder,
    columns: bytes | None,
    dtype: str,
    spilled: SpilledLdl,
    rows: range,
    scratch: Path,
) -> tuple[Ref, float, float]:
    width, ldl = aim.spec.shape[-1], spilled.read()
    aimed, before, *slabs = (rows_of(reader, one, rows) for one in (aim, original, *gradients))
    ldl = ldl if columns is None else ldl.for_columns(indexes_of(columns))
    ldl, product_dtype = ldl.in_groups(encoder.group_size(width)), getattr(torch, dtype.removeprefix("torch."))
    quantize = partial(gptq_quantize, encoder=encoder, ldl=ldl, dtype=product_dtype)
    coded = in_turns(aimed, np.hstack(slabs), quantize) if slabs else quantize(aimed)
    return saved(reader, name, encoder, before, coded, scratch)


def rows_of(reader: Reader, value: Value, rows: range) -> Singles:
    width = value.spec.shape[-1]
    return read_singles(reader, value, range(rows.start * width, rows.stop * width)).reshape(-1, width)


def saved(
    reader: Reader, name: str, encoder: Encoder, before: Singles, coded: Coded, scratch: Path
) -> tuple[Ref, float, float]:
    """Some rows' bytes, and the squares of their error and of the weights themselves."""
    (path := scratch / uuid4().hex).write_bytes((data := tallied(reader, name, encoder, before, coded)).data)
    stored = Ref(Spec("uint8", data.shape), File.at(path, "the staging folder"), name, 0)
    return stored, reader.tallies[name, ERROR], reader.tallies[name, ENERGY]
