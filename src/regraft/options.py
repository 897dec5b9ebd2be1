"""Options that several operations share."""

import math
import os
from collections.abc import Sequence

from pydantic import ByteSize, TypeAdapter, ValidationError

from regraft.errors import RegraftError

PathLike = str | os.PathLike[str]
DEFAULT_SHARD_SIZE = "5GB"
DEFAULT_TOKENS = 8000

_DTYPE_NAMES = {
    "float32": ("float32", "fp32", "f32"),
    "float16": ("float16", "fp16", "f16"),
    "bfloat16": ("bfloat16", "bf16"),
}


def parse_dtype(dtype: object) -> str | None:
    """The full name of a dtype given as text or as a torch dtype."""
    if dtype is None:
        return None
    typed = str(dtype).lower().removeprefix("torch.")
    for name, forms in _DTYPE_NAMES.items():
        if typed in forms:
            return name
    raise RegraftError(f"--dtype must be float32, float16 or bfloat16 (or fp32, fp16, bf16), not {dtype!r}.")


def parse_size(size: int | str, option: str) -> int:
    try:
        nbytes = int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        nbytes = 0
    # ByteSize reads a leading number and unit, and would take "1,5GB" for one byte.
    if nbytes <= 0 or not str(size).replace(".", "", 1).replace(" ", "").isalnum():
        raise RegraftError(f"{option} must be a size such as 500MB, 1.5GB or 4GiB, not {size!r}.")
    return nbytes


def parse_weights(weights: str | Sequence[float] | None, count: int) -> list[float]:
    """One number for each input; 1 by default."""
    if weights is None:
        return [1.0] * count
    try:
        numbers = [float(weight) for weight in (weights.split(",") if isinstance(weights, str) else weights)]
    except (TypeError, ValueError):
        numbers = [math.nan]
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise RegraftError(f"--weights must be {count} numbers with commas between, such as 1,-0.5, not {weights!r}.")
    return numbers


def parse_rank(rank: int | str | None) -> int | None:
    if rank is None or str(rank).lower() == "auto":
        return None
    if not str(rank).isdecimal() or int(rank) < 1:
        raise RegraftError(f"--rank must be a whole number from 1 up, not {rank!r}.")
    return int(rank)


def require_tokens(max_tokens: int, least: int) -> None:
    if max_tokens < least:
        raise RegraftError(f"--max-tokens must be at least {least}, not {max_tokens}.")
