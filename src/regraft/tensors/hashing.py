"""The two hashes of a block, and how blocks' hashes combine. docs/formats.md defines the formats."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from blake3 import blake3

from regraft.tensors.value import Bytes

_EXPONENT_MASKS = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F80_0000, "float64": 0x7FF << 52}
_WIDTHS = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}
_SAMPLE_BYTES = 512


@dataclass(frozen=True, slots=True)
class BlockHash:
    stored: bytes
    """The digest of the stored bytes."""
    precision: str
    """The narrowest dtype that holds the values."""
    narrow: bytes
    """The digest of the values in that dtype."""
    finite: bool

    @property
    def value(self) -> bytes:
        """It stands for the values, whichever dtype holds them."""
        return self.precision.encode() + self.narrow


def hash_block(data: Bytes, dtype: str) -> BlockHash:
    stored = blake3(data.data).digest()
    precision, narrow = narrowest(data, dtype)
    return BlockHash(
        stored, precision, stored if narrow is data else blake3(narrow.data).digest(), is_finite(data, dtype)
    )


def combine(hashes: Iterable[bytes]) -> str:
    return blake3(b"".join(hashes)).hexdigest()


def weights_digest(header: bytes, tensor_hashes: Iterable[str]) -> str:
    return combine([header, *map(bytes.fromhex, tensor_hashes)])


def file_digest(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return blake3(content).hexdigest()
    with content.open("rb") as file:  # Read and not mapped, because mapped pages count as resident memory.
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]


def is_finite(data: Bytes, dtype: str) -> bool:
    if dtype not in _EXPONENT_MASKS or not data.size:
        return True
    # NaN and infinity are the largest bit patterns of each sign, so two maxima find them with no temporary array.
    width, mask = _WIDTHS[dtype], _EXPONENT_MASKS[dtype]
    sign = 1 << (8 * width - 1)
    return int(data.view(f"i{width}").max()) < mask and int(data.view(f"u{width}").max()) < sign | mask


def is_lone_infinity(data: Bytes, dtype: str) -> bool:
    """Whether these bytes are one infinite number, which is how some models store "no limit" for a clipping bound."""
    magnitude = int.from_bytes(data.tobytes(), "little") & ~(1 << (8 * data.size - 1))
    return data.size == _WIDTHS.get(dtype) and magnitude == _EXPONENT_MASKS[dtype]


def narrowest(data: Bytes, dtype: str) -> tuple[str, Bytes]:
    """The values in the first of bfloat16, float16 and float32 that holds them all exactly."""
    if dtype in _WIDTHS:
        for candidate in _WIDTHS:
            if candidate == dtype:
                break
            # Nearly every block fails on its first few values.
            fits_at_first = _exactly(data[:_SAMPLE_BYTES], dtype, candidate) is not None
            if fits_at_first and (narrow := _exactly(data, dtype, candidate)) is not None:
                return candidate, narrow
    return dtype, data


def _exactly(data: Bytes, dtype: str, target: str) -> Bytes | None:
    values = data.view(dtype)
    with np.errstate(all="ignore"):
        narrow = values.astype("float32" if target == "bfloat16" else target, copy=False)
    if narrow is not values and not np.array_equal(narrow, values):
        return None
    if target != "bfloat16":
        return narrow.view(np.uint8)
    halves = narrow.view(np.uint16)
    return None if halves[::2].any() else halves[1::2].copy().view(np.uint8)
