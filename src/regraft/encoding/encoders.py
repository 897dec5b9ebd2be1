"""The encoders by name, and tensors as they encode them."""

from dataclasses import dataclass

import numpy as np

from regraft.encoding.codebooks import FromCodebook
from regraft.encoding.encoder import Coded, Encoder
from regraft.encoding.scalar import Q8, Scalar, Search
from regraft.errors import RegraftError
from regraft.formats.gguf.file import FLOAT_TYPES
from regraft.tensors.arrays import Singles, as_singles, read_singles, rounded_bytes
from regraft.tensors.hashing import is_finite
from regraft.tensors.reader import Reader
from regraft.tensors.spec import BLOCK_ELEMENTS
from regraft.tensors.value import Bytes, Raw, Tiled, Value

ERROR, ENERGY = "squared error", "squared weights"
_CACHED_ELEMENTS = 1 << 17
_SAMPLES, _SAMPLE_ELEMENTS = 8, 1 << 14

ENCODERS: dict[str, Encoder] = {
    encoder.name: encoder
    for encoder in (
        Scalar("Q4_0", Search(0.84, 1.16, 10), Search(0.8, 1.2, 24)),
        Scalar("Q4_1", Search(0.88, 1.08, 6, 5), Search(0.85, 1.1, 12, 7), has_offset=True),
        Scalar("Q5_0", Search(0.92, 1.12, 10), Search(0.9, 1.2, 32)),
        Scalar("Q5_1", Search(0.94, 1.06, 6, 5), Search(0.94, 1.1, 12, 7), has_offset=True),
        Scalar("Q4_K", Search(0.88, 1.08, 8, 5), Search(0.85, 1.1, 12, 7, headroom=1.1), has_offset=True),
        Scalar("Q5_K", Search(0.94, 1.06, 6, 5), Search(0.94, 1.1, 10, 5, headroom=1.05), has_offset=True),
        Scalar("Q6_K", Search(0.97, 1.1, 10), Search(0.96, 1.25, 32, headroom=1.15)),
        Q8("Q8_0", Search(1, 2, 1), Search(1, 1.08, 16)),
        Scalar("IQ4_NL", Search(0.85, 1.15, 8), Search(0.8, 1.25, 16)),
        Scalar("IQ4_XS", Search(0.85, 1.15, 8), Search(0.8, 1.25, 16, headroom=1.12)),
        Scalar("Q3_K", Search(0.75, 1.2, 10), Search(0.7, 1.4, 24, headroom=1.03)),
        Scalar("Q2_K", Search(0.6, 1.1, 7, 5), Search(0.55, 1.2, 10, 7), has_offset=True),
        FromCodebook("IQ3_S", typical=5.6, peak=17.0, reach=4, stride=2),
        FromCodebook("IQ3_XXS", typical=24.0, peak=70.0, reach=4, stride=2),
        FromCodebook("IQ2_S", typical=22.0, peak=58.0, reach=3, stride=3),
        FromCodebook("IQ2_XS", typical=22.0, peak=58.0, reach=3, stride=3),
        FromCodebook("IQ2_XXS", typical=21.0, peak=58.0, reach=3, stride=3),
    )
}
"""ggml's block types that regraft writes."""


@dataclass(frozen=True)
class Encoded(Tiled, Raw):
    """A tensor's rows as bytes, with each weight at its nearest code. It tallies its error under its name."""

    weights: Value
    encoder: Encoder
    name: str

    @property
    def tile(self) -> int:
        return self.spec.shape[-1]

    @property
    def working_bytes(self) -> int:
        return 16 * min(self.weights.spec.numel, 2 * BLOCK_ELEMENTS)

    def compute(self, reader: Reader, span: range) -> Bytes:
        width = self.weights.spec.shape[-1]
        elements = range(span.start // self.tile * width, span.stop // self.tile * width)
        weights = read_singles(reader, self.weights, elements).reshape(-1, width)
        parts = np.array_split(weights, min(-(-weights.size // _CACHED_ELEMENTS), len(weights)))
        return np.concatenate(
            [tallied(reader, self.name, self.encoder, rows, self.encoder.encode(rows)) for rows in parts]
        )


@dataclass(frozen=True)
class Narrowed(Raw):
    """A tensor in another float dtype. It tallies its error under its name."""

    weights: Value
    name: str

    def read_raw(self, reader: Reader, span: range) -> Bytes:
        weights = read_singles(reader, self.weights, span)
        data = rounded_bytes(weights, self.spec.dtype)
        if not is_finite(data, self.spec.dtype):
            raise _overflow(self.name, weights, self.spec.dtype)
        misses = as_singles(data, self.spec.dtype) - weights
        reader.tally(self.name, ERROR, float(np.einsum("i,i", misses, misses)))
        reader.tally(self.name, ENERGY, float(np.einsum("i,i", weights, weights)))
        return data


def encoded(weights: Value, encoder: Encoder, name: str) -> Value:
    return Encoded(encoder.spec_for(weights.spec.shape), weights, encoder, name)


def as_ggml_type(weights: Value, type_name: str, name: str) -> Value:
    if type_name not in FLOAT_TYPES:
        return encoded(weights, ENCODERS[type_name], name)
    spec = weights.spec.as_dtype(FLOAT_TYPES[type_name])
    return weights if spec == weights.spec else Narrowed(spec, weights, name)


def tallied(reader: Reader, name: str, encoder: Encoder, weights: Singles, coded: Coded) -> Bytes:
    """The bytes of some rows, flat. Their error is tallied."""
    _tally(reader, name, encoder.name, weights, coded.values)
    return coded.data.reshape(-1)


def sample_rows(reader: Reader, weights: Value, elements: int = _SAMPLE_ELEMENTS) -> Singles:
    """Runs of rows from all over a tensor, each of about this many elements."""
    width, total = weights.spec.shape[-1], weights.spec.numel
    size = max(elements // width, 1) * width
    stride = max(total // _SAMPLES // width * width, size)
    spans = (range(start, min(start + size, total)) for start in range(0, total, stride))
    return np.concatenate([read_singles(reader, weights, span) for span in spans]).reshape(-1, width)


def _overflow(name: str, weights: Singles, type_name: str) -> RegraftError:
    return RegraftError(f"{name} reaches {np.abs(weights).max():.3g}, which overflows {type_name}. Use --to BF16.")


def _tally(reader: Reader, name: str, type_name: str, weights: Singles, values: Singles) -> None:
    with np.errstate(all="ignore"):
        error, energy = (
            float(np.einsum("ij,ij->i", one, one).sum(dtype=np.float64)) for one in (values - weights, weights)
        )
    if not np.isfinite(error):
        raise _overflow(name, weights, type_name)
    reader.tally(name, ERROR, error)
    reader.tally(name, ENERGY, energy)
