"""How much of a change to dequantized weights is left once they are rounded again.

Dequantized weights sit on their type's grid, so a change that is smaller than a step rounds straight back.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.encoding.encoders import Encoder, sample_rows
from regraft.engine.job import Job
from regraft.errors import RegraftError
from regraft.exporting.export import Export, Types
from regraft.formats.receipt import read_receipt
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_ENOUGH = 0.9
_REMEDY = "Add the change to the unquantized weights instead"


def widened(work: Workspace, export: Export, base: Checkpoint, types: Types) -> tuple[Types, dict[str, float]]:
    """Types in which the model's change from its dequantized `base` survives, and the share that does in each."""
    jobs, choices = {}, {}
    for name, route in export.routes.items():
        if export.encoder_of(types[name]) and _has_changed(route.sources, export.checkpoint, base):
            choices[name] = [types[name], *export.wider_types(name, types[name])]
            encoders = tuple(map(export.encoder_of, choices[name]))
            jobs[name] = Job(_surviving, (route.convert(base.tensors), export.weights[name], encoders), 1)
    shares = work.runner.run_keyed("Measuring what survives", jobs)
    if not (lost := [name for name, tried in shares.items() if tried[0] < _ENOUGH]):
        return types, {name: tried[0] for name, tried in shares.items()}
    share = wording.percent(max(float(np.mean([shares[name][0] for name in lost])), 0))
    cause = (
        f"{base.label} is quantized, and only {share} of the change to {wording.count(len(lost), 'tensor')} "
        "would survive being rounded again"
    )
    if any(tried[-1] < _ENOUGH for tried in shares.values()):
        raise RegraftError(f"{cause}. {_REMEDY}, or write them unquantized with `regraft apply`.")
    wider = {name: choices[name][len(shares[name]) - 1] for name in lost}
    work.warnings.append(
        f"{cause}, so they are stored as {' or '.join(sorted(set(wider.values())))}. {_REMEDY}, for a smaller file."
    )
    return {**types, **wider}, {name: tried[-1] for name, tried in shares.items()}


def made_from_codes(checkpoint: Checkpoint) -> Iterator[str]:
    """A warning for a model whose receipt shows it to be a change to dequantized weights, which are not at hand."""
    with suppress(RegraftError):
        receipt = read_receipt(checkpoint.sources[0].location.folder, checkpoint.label)
        if len(receipt.inputs) > 1 and (coded := [one.source for one in receipt.inputs if one.decoded]):
            yield (
                f"{checkpoint.label} was made from quantized weights ({wording.listing(coded)}). In the same type, "
                f"a small change to those rounds straight back. {_REMEDY}. "
                f"With --base {coded[0]}, regraft measures what survives, and widens the tensors that need it."
            )


def _has_changed(sources: Mapping[str, tuple[int, ...]], model: Checkpoint, base: Checkpoint) -> bool:
    is_comparable = all(
        name in base.tensors and base.tensors[name].spec.shape == shape for name, shape in sources.items()
    )
    return is_comparable and any(model.tensors[name] != base.tensors[name] for name in sources)


def _surviving(reader: Reader, before: Value, after: Value, encoders: tuple[Encoder | None, ...]) -> list[float]:
    """By projection, on rows from all over the tensor; for each encoder up to the first that keeps enough."""
    old, new = sample_rows(reader, before), sample_rows(reader, after)
    change, shares = (new - old).astype(np.float64), [0.0]
    for encoder in encoders:
        if encoder is None or not change.any():
            return [*shares[1:], 1.0]
        # The old weights are rounded too, so that a grid other than theirs adds no noise to the measure.
        kept = encoder.rounded(new) - encoder.rounded(old)
        shares.append(float((kept * change).sum() / (change * change).sum()))
        if shares[-1] >= _ENOUGH:
            break
    return shares[1:]
