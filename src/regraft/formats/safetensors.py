"""Safetensors files. The whole header is checked on opening, and later code trusts it."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from regraft.errors import DamagedFileError, RegraftError
from regraft.formats.container import (
    Container,
    FileLayout,
    WeightsFile,
    packed,
    refuse_other_contents,
    require_size,
    unreadable_dtype,
)
from regraft.tensors.spec import DTYPES, Spec
from regraft.tensors.value import File, Ref

MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPE_OF_CODE = {dtype.code: name for name, dtype in DTYPES.items()}
_shared_spec = lru_cache(1024)(Spec)  # A large model has 100,000 tensors in a few dozen shapes.


@dataclass(frozen=True)
class Safetensors(Container):
    metadata: Mapping[str, str] | None = None

    def layout(self, specs: Mapping[str, Spec]) -> FileLayout:
        # Widest first keeps every tensor aligned to its own element size.
        ordered = dict(sorted(specs.items(), key=lambda item: -item[1].itemsize))
        return packed(encode_header(ordered, self.metadata), ordered)

    def read(self, file: File) -> WeightsFile:
        return read_safetensors(file)


def read_safetensors(file: File) -> WeightsFile:
    refuse_other_contents(file)
    with file.open() as handle:
        length = int.from_bytes(handle.read(_LENGTH_BYTES), "little")
        if length > MAX_HEADER_BYTES:
            raise RegraftError(f"{file.label} is not a safetensors file: it does not start with a header's length.")
        handle.seek(0)
        header = handle.read(_LENGTH_BYTES + length)
    require_size(file, _LENGTH_BYTES + length)
    try:
        entries = _entries(header)
        refs = sorted(_refs(file, entries, len(header)), key=lambda ref: (ref.offset, ref.spec.nbytes))
        end = len(header)
        for ref in refs:
            if ref.offset != end:
                raise ValueError(f"{ref.name} {'overlaps' if ref.offset < end else 'leaves a gap after'} other data")
            end += ref.spec.nbytes
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{file.label} has a damaged header: {error}.") from None
    require_size(file, end, most=end)
    stated = entries.get(_METADATA)
    metadata = {key: text for key, text in stated.items() if isinstance(text, str)} if isinstance(stated, dict) else {}
    return WeightsFile(file, header, {ref.name: ref for ref in refs}, metadata)


def of_listing(path: Path, label: str, listed: Mapping[str, tuple[str, Sequence[int]]]) -> WeightsFile:
    """A file that is elsewhere, by its tensors' dtype codes and shapes. Its values cannot be read."""
    specs = {name: Spec(_dtype_of(code, name, label), tuple(shape)) for name, (code, shape) in listed.items()}
    header = encode_header(specs)
    file = File(path, label, len(header) + sum(spec.nbytes for spec in specs.values()), 0)
    return WeightsFile(file, header, {ref.name: ref for ref in _refs(file, _entries(header), len(header))})


def encode_header(specs: Mapping[str, Spec], metadata: Mapping[str, str] | None = None) -> bytes:
    """The start of a safetensors file that holds these tensors in this order."""
    entries: dict[str, Any] = {_METADATA: {"format": "pt", **(metadata or {})}}
    offset = 0
    for name, spec in specs.items():
        entries[name] = {
            "dtype": DTYPES[spec.dtype].code,
            "shape": spec.shape,
            "data_offsets": (offset, offset + spec.nbytes),
        }
        offset += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _entries(header: bytes) -> dict[str, Any]:
    entries = json.loads(header[_LENGTH_BYTES:].decode(), object_pairs_hook=_without_repeats)
    if not isinstance(entries, dict):
        raise ValueError("it is not a JSON object")
    return entries


def _refs(file: File, entries: Mapping[str, Any], data_start: int) -> Iterator[Ref]:
    for name, entry in entries.items():
        if name == _METADATA:
            continue
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]} if all(
                type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, stop)
            ):
                spec = _shared_spec(_dtype_of(code, name, file.label), tuple(shape))
                if len(shape) > 64 or stop - start != spec.nbytes:
                    raise ValueError(f"the shape of {name} does not fit its {stop - start} bytes")
                yield Ref(spec, file, sys.intern(name), data_start + start)
            case _:
                raise ValueError(f"{name} lacks a valid dtype, shape or byte range")


def _dtype_of(code: str, name: str, label: str) -> str:
    if code not in _DTYPE_OF_CODE:
        raise unreadable_dtype(label, name, code)
    return _DTYPE_OF_CODE[code]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]} is listed twice")
    return entries
