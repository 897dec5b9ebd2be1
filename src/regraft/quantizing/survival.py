"""How much of a change to dequantized weights is left once they are rounded again.

Dequantized weights sit on their type's grid, so a change that is smaller than a step rounds straight back. The change
is measured from the quantized base where that is at hand. Otherwise the weights show it, by lying just off a grid.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.folders import open_checkpoint
from regraft.checkpoint.locations import cached
from regraft.encoding.encoder import Encoder
from regraft.encoding.encoders import ENCODERS, sample_rows
from regraft.engine.digests import digest_files
from regraft.engine.job import Job
from regraft.errors import RegraftError
from regraft.exporting.export import Export, Types
from regraft.formats.gguf.file import block_of
from regraft.formats.receipt import read_receipt
from regraft.formats.whereabouts import recall
from regraft.inputs import Model
from regraft.models.opening import model_in
from regraft.tensors.arrays import Singles, as_singles, rounded_bytes
from regraft.tensors.hashing import narrowest
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_ENOUGH = 0.9
_REMEDY = "Add the change to the unquantized weights instead"
_COARSE_TYPES = ("Q4_0", "Q4_1", "Q4_K", "Q5_0", "Q5_1", "Q5_K")
_GLANCE_ELEMENTS = 1 << 11
_NOISE = {"bfloat16": 2.0**-9, "float16": 2.0**-11, "float32": 2.0**-11}
"""How far from its grid storage alone puts a dequantized weight, as a share of it. Scales have at most 16 bits."""

Encoders = tuple[Encoder | None, ...]


def quantized_base(work: Workspace, model: Model, named: Model | None) -> Checkpoint | None:
    """The dequantized weights that the model is a change to. A recipe's are those of its first such parent."""
    if named and named.sources[0].decoded:
        return work.load(named)
    source = next((source for source in model.base.sources if source.decoded), None)
    if source and model.is_merge:
        return model_in(open_checkpoint(source.location), in_fp32=True)
    return model.base if source else _in_receipt(work, model.base)


def widened(work: Workspace, export: Export, base: Checkpoint | None, types: Types) -> tuple[Types, dict[str, float]]:
    """Types in which a change to dequantized weights survives, and the share that does in each changed tensor."""
    jobs, choices = {}, {}
    for name, route in export.routes.items():
        known = base if base and route.fits(base.tensors) else None
        is_same = known and all(export.checkpoint.tensors[source] == known.tensors[source] for source in route.sources)
        if export.encoder_of(types[name]) and not is_same:
            choices[name] = [types[name], *export.wider_types(name, types[name])]
            encoders, before = tuple(map(export.encoder_of, choices[name])), known and route.convert(known.tensors)
            jobs[name] = Job(_surviving, (before, export.weights[name], encoders), 1)
    shares = {name: tried for name, tried in work.runner.run_keyed("Measuring what survives", jobs).items() if tried}
    if not (lost := [name for name, tried in shares.items() if tried[0] < _ENOUGH]):
        return types, {name: tried[0] for name, tried in shares.items()}
    tensors = wording.count(len(lost), "tensor")
    if base:
        share = wording.percent(max(float(np.mean([shares[name][0] for name in lost])), 0))
        cause = f"{base.label} is quantized, and only {share} of the change to {tensors} would survive"
    else:
        label = export.checkpoint.label
        cause = f"By its values, {label} is a change to quantized weights, and in {tensors} too little would survive"
    cause += " being rounded again"
    if any(tried[-1] < _ENOUGH for tried in shares.values()):
        raise RegraftError(f"{cause}. {_REMEDY}, or write a GGUF, which has wider types.")
    wider = {name: choices[name][len(shares[name]) - 1] for name in lost}
    work.warnings.append(
        f"{cause}, so they are stored as {' or '.join(sorted(set(wider.values())))}. {_REMEDY}, for a smaller file."
    )
    return {**types, **wider}, {name: tried[-1] for name, tried in shares.items()}


def _in_receipt(work: Workspace, checkpoint: Checkpoint) -> Checkpoint | None:
    """The quantized input of the command that wrote this model, if that is still on this machine and unchanged."""
    with suppress(RegraftError):
        receipt = read_receipt(checkpoint.sources[0].location.folder, checkpoint.label)
        for one in (one for one in receipt.inputs if one.decoded):
            if location := cached(recall(receipt).find(one.source) or one.source, one.revision):
                stored = open_checkpoint(replace(location, label=one.source))
                digests = digest_files(work.runner, stored.sources[0].weights, {})
                if all(digest.matches(one.files.get(name)) for name, digest in digests.items()):
                    return model_in(stored, in_fp32=True)
    return None


def _surviving(reader: Reader, before: Value | None, after: Value, encoders: Encoders) -> list[float]:
    """By projection, on rows from all over the tensor; for each encoder up to the first that keeps enough.

    It is empty for a tensor that is no change to dequantized weights.
    """
    assert encoders[0] is not None
    if before is None and not _is_near_grid(sample_rows(reader, after, _GLANCE_ELEMENTS), encoders[0]):
        return []
    new = sample_rows(reader, after)
    precision = narrowest(new.view(np.uint8).reshape(-1), "float32")[0]
    if before is None:
        old = _grid_under(new, encoders[0], _NOISE[precision])
    else:  # Saving in 16 bits moved the weights too, and that is no change to keep.
        old = as_singles(rounded_bytes(sample_rows(reader, before), precision), precision).reshape(new.shape)
    change, shares = (new - old).astype(np.float64), list[float]()
    for encoder in encoders if change.any() else ():
        if encoder is None:
            return [*shares, 1.0]
        # The old weights are rounded too, so that a grid other than theirs adds no noise to the measure.
        kept = encoder.rounded(new) - encoder.rounded(old)
        shares.append(float((kept * change).sum() / (change * change).sum()))
        if shares[-1] >= _ENOUGH:
            break
    return shares


def _is_near_grid(rows: Singles, encoder: Encoder) -> bool:
    """Whether rounding moves these weights less than it does once they are shaken by a step.

    The ratio of the two squared errors is close to the share of a change that survives, and is 1 for ordinary weights.
    Those below a step are left out, since any grid has a zero, and pruned weights lie on it.
    """

    def error(weights: Singles) -> tuple[float, int, Singles]:
        steps = encoder.spacing(weights)
        counted = (np.abs(weights) > steps) & (steps > 0)
        misses = (weights - encoder.rounded(weights))[counted] / steps[counted]
        return float(np.square(misses).sum()) / max(misses.size, 1), misses.size, steps

    with np.errstate(all="ignore"):  # Values that the type cannot hold are refused when they are written.
        as_given, count, steps = error(rows)
        if count < rows.size / 8:
            return False
        shake = np.random.default_rng(0).uniform(-0.5, 0.5, rows.shape).astype(np.float32)
        shaken = error(rows + (rows != 0) * steps * shake)[0]
    return as_given < shaken * min(_ENOUGH, 1 - 7 / math.sqrt(count))  # That is five standard errors.


def _grid_under(rows: Singles, encoder: Encoder, noise: float) -> Singles:
    """The dequantized weights that these are a change to, or these themselves if they are within `noise` of a grid.

    One type's grid may hold another's only roughly, so several are tried, and the groups that they fit best decide.
    """
    others = (ENCODERS[name] for name in _COARSE_TYPES if rows.shape[1] % block_of(name)[0] == 0)
    grids = [one.rounded(rows) for one in (encoder, *others)]

    def distance(grid: Singles) -> float:
        size = math.gcd(rows.shape[1], 32)
        misses, lengths = (np.linalg.norm(part.reshape(-1, size), axis=1) for part in (rows - grid, rows))
        return float(np.quantile(misses[lengths > 0] / lengths[lengths > 0], 0.05))

    return grids[0] if min(map(distance, grids)) > noise else rows
