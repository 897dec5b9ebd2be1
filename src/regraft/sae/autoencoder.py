"""An SAE in memory, and its features' directions in the model's own space."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regraft.engine.digests import block_hashes, hash_jobs
from regraft.engine.job import Job, runs_of
from regraft.engine.runner import Runner
from regraft.formats.fingerprint import Fingerprint, TensorPrint
from regraft.sae.layout import FeatureMatrix, SaeLayout
from regraft.sae.top_windows import Array
from regraft.tensors.derived import Resident, cast
from regraft.tensors.hashing import combine
from regraft.tensors.reader import Reader, refuse_non_finite
from regraft.tensors.value import Ref, Stored, Value, as_bytes, as_tensor

_LAYER_NORM_EPSILON = 1e-5
_GROUPS = 16
_TILE = 2048  # Columns that are transposed at once, so that they fit in the cache.


class CopiedMatrix:
    """A matrix on its way into memory as [features, width], in its stored dtype."""

    def __init__(self, matrix: FeatureMatrix) -> None:
        spec = matrix.stored.spec
        # NumPy asks for huge pages, which makes filling gigabytes much quicker.
        self._rows = torch.from_numpy(np.empty(spec.nbytes, np.uint8)).view(spec.torch_dtype).view(matrix.shape)
        into = Resident.of(self._rows)
        self.jobs = [
            Job(_fill, (into, matrix, run), sum(map(len, run)) * spec.itemsize) for run in runs_of(spec.blocks())
        ]

    def finish(self, runner: Runner) -> Tensor:
        runner.run("Reading the SAE", self.jobs, here=True)
        return self._rows


class MappedMatrix:
    """The same without a copy, for a matrix that `can_map`. Its jobs only hash and check it."""

    def __init__(self, matrix: FeatureMatrix) -> None:
        self._stored = matrix.stored
        self.jobs = list(hash_jobs([matrix.stored]))

    @staticmethod
    def can_map(matrix: FeatureMatrix) -> bool:
        stored = matrix.stored
        return isinstance(stored, Ref) and not matrix.transposed and not stored.offset % stored.spec.itemsize

    def finish(self, runner: Runner) -> Tensor:
        stored = self._stored
        assert isinstance(stored, Ref)
        if not all(block.finite for hashes in runner.run("Reading the SAE", self.jobs, here=True) for block in hashes):
            refuse_non_finite(stored)
        with stored.file.open() as handle:
            # Copy-on-write, because torch has no read-only tensors.
            data = np.memmap(handle, np.uint8, "c", stored.offset, stored.spec.nbytes)
        return as_tensor(data, stored).view(stored.spec.shape)


def fingerprint(reader: Reader, encoder: Value, bias: Value) -> str:
    """The fingerprint of the encoder, as [features, width], and its bias."""
    tensors = {
        name: TensorPrint(
            shape=value.spec.shape,
            hash=combine(reader.block_hash(value, block).value for block in value.spec.blocks()),
        )
        for name, value in {"encoder": encoder, "bias": bias}.items()
    }
    return Fingerprint(tensors=tensors).id


def fingerprint_of(runner: Runner, layout: SaeLayout, encoder: Tensor | None = None) -> str:
    """It is the same whichever way round the encoder is stored. Pass it if it is in memory."""
    rows: Value = layout.encoder.stored
    if layout.encoder.transposed:
        rows = Resident.of(CopiedMatrix(layout.encoder).finish(runner) if encoder is None else encoder)
    elif encoder is None:
        block_hashes(runner, [rows])
    return fingerprint(Reader(known=runner.ledger), rows, layout.bias)


@dataclass(frozen=True, eq=False)
class Sae:
    """An SAE's encoder, which computes in fp32."""

    layout: SaeLayout
    encoder: Tensor
    bias: Tensor
    decoder_bias: Tensor
    gain: Tensor | None
    threshold: Tensor | None
    """What a pre-activation must exceed. A gate is one too: it reads the same product as the magnitude."""
    decoder_norms: Tensor | None

    @classmethod
    def load(cls, runner: Runner, layout: SaeLayout) -> "Sae":
        def vector(value: Stored) -> Tensor:
            return Reader().whole(value).float().to(runner.device)  # Not every device has float64.

        bias, gain, threshold, norms = vector(layout.bias), None, None, None
        if layout.threshold:
            threshold = vector(layout.threshold).exp() if layout.is_log_threshold else vector(layout.threshold)
        if layout.log_gain and layout.gate_bias:
            gain = vector(layout.log_gain).exp()
            threshold = bias - gain * vector(layout.gate_bias)
        if layout.scales_by_decoder_norm:
            gain = norms = load_rows(runner, layout.decoder).norm(dim=1)
            bias = bias * norms
        threshold = None if threshold is None else threshold.clamp(min=0)
        return cls(layout, load_rows(runner, layout.encoder), bias, vector(layout.decoder_bias), gain, threshold, norms)

    def seen(self, hidden: Tensor) -> Tensor:
        """The model's activations as the SAE saw them in training."""
        return hidden - hidden.mean(-1, keepdim=True) if self.layout.center else hidden

    def pre_activations(self, hidden: Tensor, features: Tensor | slice = slice(None)) -> Tensor:
        """[tokens, features], before any ReLU or gate."""
        inputs = self._prepared(hidden)[0]
        inputs = inputs - self.decoder_bias if self.layout.subtracts_bias else inputs
        if self.gain is None:
            return functional.linear(inputs, self.encoder[features], self.bias[features])
        return functional.linear(inputs, self.encoder[features]).mul_(self.gain[features]).add_(self.bias[features])

    def encode(self, hidden: Tensor) -> Tensor:
        pre, k = self.pre_activations(hidden), self.layout.k or 1
        match self.layout.architecture:
            case "topk":
                kept = largest(pre, k)
            case "abstopk":
                kept = largest(pre.abs(), k)
            case "groupmax":
                size = pre.shape[1] // k
                kept = pre.view(-1, k, size).argmax(2) + size * torch.arange(k, device=pre.device)
            case _ if self.threshold is None:
                return pre.relu_()
            case _:
                return pre.relu_().mul_((pre - self.threshold).relu_().sign_())
        values = pre.gather(1, kept)
        return pre.zero_().scatter_(1, kept, values if self.layout.architecture == "abstopk" else values.relu_())

    def reconstruct(self, hidden: Tensor, decoder: Tensor) -> Tensor:
        """Its estimate of `seen(hidden)`."""
        _, factor, shift = self._prepared(hidden)
        active = self.encode(hidden)
        if self.decoder_norms is not None:
            active /= self.decoder_norms.clamp(min=torch.finfo().tiny)
        return torch.addmm(self.decoder_bias, active, decoder) * factor + shift

    def _prepared(self, hidden: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """The encoder's input, and the factor and shift that lead back."""
        inputs, scale = self.seen(hidden), self.layout.input_scale or 1.0
        if self.layout.normalisation == "constant_norm_rescale":
            factor = inputs.norm(dim=-1, keepdim=True) / self.layout.width**0.5
            return inputs / factor.where(factor > 0, 1), factor, 0.0
        if self.layout.normalisation == "layer_norm":
            deviation, mean = torch.std_mean(inputs, dim=-1, keepdim=True)
            return (inputs - mean) / (deviation + _LAYER_NORM_EPSILON), deviation, mean
        return inputs * scale if scale != 1 else inputs, 1 / scale, 0.0


def load_rows(runner: Runner, matrix: FeatureMatrix) -> Tensor:
    rows = CopiedMatrix(matrix).finish(runner)
    return (rows.float() if rows.dtype == torch.float64 else rows).to(runner.device, torch.float32)


def read_whole(reader: Reader, matrix: FeatureMatrix) -> Tensor:
    """For a job: [features, width] in fp32, perhaps not contiguous."""
    whole = reader.whole(cast(matrix.stored, "float32", matrix.stored.name))
    return whole.T if matrix.transposed else whole


def largest(values: Tensor, k: int) -> Tensor:
    """The columns of each row's k largest values.

    On a CPU, `topk` of a wide row costs a good part of the product that made it. The k largest lie in the k groups
    with the largest maxima, and a maximum is quick.
    """
    rows, columns = values.shape
    if columns % _GROUPS or columns < 4 * _GROUPS * k:
        return values.topk(k, sorted=False).indices
    stride = columns // _GROUPS
    groups = values.view(rows, _GROUPS, stride).amax(1).topk(k, sorted=False).indices
    members = (groups[:, None] + stride * torch.arange(_GROUPS, device=values.device)[:, None]).flatten(1)
    return members.gather(1, values.gather(1, members).topk(k, sorted=False).indices)


def _fill(reader: Reader, into: Resident, matrix: FeatureMatrix, blocks: tuple[range, ...]) -> None:
    start, columns = blocks[0].start, matrix.stored.spec.shape[1]
    if not matrix.transposed:
        for block in blocks:
            reader.fill(as_bytes(into.tensor)[block.start * into.spec.itemsize :], matrix.stored, block)
    elif start % columns or blocks[-1].stop % columns:  # With over a million features, a row is longer than a block.
        places = torch.arange(start, blocks[-1].stop)
        into.tensor[places % columns, places // columns] = torch.cat([matrix.stored.read(reader, b) for b in blocks])
    else:
        parts = [matrix.stored.read(reader, block).view(-1, columns) for block in blocks]
        destination = into.tensor[:, start // columns : blocks[-1].stop // columns]
        for first in range(0, columns, _TILE):
            tile = slice(first, first + _TILE)
            destination[tile] = torch.cat([part[:, tile] for part in parts]).T.contiguous()


LEAST_NORM = 1e-12


@dataclass(frozen=True, eq=False)
class Directions:
    rows: Tensor
    """The encoder or the decoder, as [features, width]."""
    centred: bool
    """An SAE that takes off each token's mean is blind to the mean of its own rows."""

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def unscaled(self, features: Array) -> Tensor:
        rows = self.rows.index_select(0, torch.tensor(features, device=self.rows.device)).float()
        return rows.sub_(rows.mean(1, keepdim=True)) if self.centred else rows

    def of(self, features: Array) -> Tensor:
        """Unit vectors. A zero row stays zero."""
        rows = self.unscaled(features)
        return rows.div_(rows.norm(dim=1, keepdim=True).clamp_(min=LEAST_NORM))
