"""GGUF files. The whole header is checked on opening, and later code trusts it."""

import math
import mmap
import struct
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from regraft import wording
from regraft.errors import DamagedFileError, RegraftError
from regraft.formats.container import Container, FileLayout, WeightsFile, refuse_other_contents, require_size
from regraft.formats.gguf.blocks import BLOCK_TYPES
from regraft.formats.quantized import Decoded
from regraft.tensors.arrays import Singles
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import File, Ref, Value

Metadata = dict[str, Any]
"""An int is stored as uint32 and a float as float32. NumPy's scalars and arrays stand for the other types."""

ARCHITECTURE = "general.architecture"
ALIGNMENT = "general.alignment"
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAGIC = b"GGUF"
_MOST_AXES = 4
_MOST_HEADER_BYTES = 100_000_000
_MOST_ITEMS = 4_000_000
_NUMBERS = {kind: np.dtype(kind.name.lower()) for kind in GGUFValueType if kind.name not in ("STRING", "ARRAY")}
_KINDS = {dtype: kind for kind, dtype in _NUMBERS.items()}


class TensorType(NamedTuple):
    """A tensor as GGUF lists it, but with its outermost axis first."""

    name: str
    shape: tuple[int, ...]

    @property
    def spec(self) -> Spec:
        """How it is stored: as floats, or as rows of bytes."""
        if self.name in FLOAT_TYPES:
            return Spec(FLOAT_TYPES[self.name], self.shape)
        weights, nbytes = block_of(self.name)
        return Spec("uint8", (*self.shape[:-1], self.shape[-1] // weights * nbytes))


def block_of(type_name: str) -> tuple[int, int]:
    """The weights in one block of a type, and its bytes."""
    return gguf.GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]


@dataclass(frozen=True)
class GgufFile(WeightsFile):
    fields: Metadata = field(default_factory=dict)
    types: Mapping[str, TensorType] = field(default_factory=dict)


@dataclass(frozen=True)
class Gguf(Container):
    fields: Metadata = field(default_factory=dict)
    types: Mapping[str, TensorType] = field(default_factory=dict)

    def layout(self, specs: Mapping[str, Spec]) -> FileLayout:
        assert specs == {name: stored.spec for name, stored in self.types.items()}
        return self._layout

    def read(self, file: File) -> GgufFile:
        return read_gguf(file)

    @property
    def header_size(self) -> int:
        return len(self._layout.header)

    @cached_property
    def _layout(self) -> FileLayout:
        with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
            writer = gguf.GGUFWriter(Path(folder, "header"), self.fields[ARCHITECTURE])
            for key, value in self.fields.items():
                if key != ARCHITECTURE:
                    writer.add_key_value(key, *_typed(value))
            for name, stored in self.types.items():
                kind = GGMLQuantizationType[stored.name]
                writer.add_tensor_info(name, stored.shape, np.dtype(np.float32), stored.spec.nbytes, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            writer.close()
            header = Path(folder, "header").read_bytes()
        header += bytes(-len(header) % writer.data_alignment)
        offsets, end = {}, len(header)
        for name, stored in self.types.items():
            offsets[name] = end
            end += writer.ggml_pad(stored.spec.nbytes, writer.data_alignment)
        return FileLayout(header, offsets, end)


@dataclass(frozen=True)
class GgmlDecoded(Decoded):
    """Rows of ggml's blocks, decoded to the same bits as by the `gguf` package, which is left the rarer types."""

    blocks: Value
    type_name: str

    def decode(self, reader: Reader, span: range) -> Singles:
        width, row_bytes = self.tile, self.blocks.spec.shape[-1]
        data = self.blocks.read_raw(reader, range(span.start // width * row_bytes, span.stop // width * row_bytes))
        if self.type_name in BLOCK_TYPES:
            return BLOCK_TYPES[self.type_name].decode(data)
        try:
            return gguf.dequantize(data.reshape(-1, row_bytes), GGMLQuantizationType[self.type_name])
        except NotImplementedError:
            raise RegraftError(f"{self.name} is stored as {self.type_name}, which regraft does not decode.") from None


def decoded(value: Value, stored: TensorType, name: str) -> Value:
    """A tensor's numbers, from its bytes as GGUF stores them."""
    return value if stored.name in FLOAT_TYPES else GgmlDecoded(Spec("float32", stored.shape), name, value, stored.name)


def read_gguf(file: File) -> GgufFile:
    refuse_other_contents(file, expected=_MAGIC)
    # Only the header's pages are touched, and its length is not known until it has been parsed.
    with file.open() as handle, mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] != _MAGIC:
            raise DamagedFileError(f"{file.label} is not a GGUF file: it does not start with GGUF.")
        try:
            cursor = _Cursor(data, len(_MAGIC))
            fields, types, offsets = _parse_header(cursor, file.label)
            alignment = fields.get(ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
            if type(alignment) is not int or alignment.bit_count() != 1:
                raise ValueError("its alignment is not a power of two")
            start = end = used = gguf.GGUFWriter.ggml_pad(cursor.at, alignment)
            for name, stored in types.items():
                if start + offsets[name] != end:
                    raise ValueError(f"{name} does not follow the tensor before it")
                used = end + stored.spec.nbytes
                end = gguf.GGUFWriter.ggml_pad(used, alignment)
        except (EOFError, struct.error):
            raise DamagedFileError(f"{file.label} is truncated: it ends inside its header.") from None
        except ValueError as error:
            raise DamagedFileError(f"{file.label} has a damaged header: {error}.") from None
        require_size(file, used if types else cursor.at, most=end)
        header = data[:start]
    tensors = {name: Ref(stored.spec, file, name, start + offsets[name]) for name, stored in types.items()}
    return GgufFile(file, header, tensors, fields=fields, types=types)


@dataclass
class _Cursor:
    """The `gguf` package's reader makes arrays for each token, which takes seconds, and it trusts every length."""

    data: mmap.mmap
    at: int

    def require(self, end: int) -> None:
        if end > _MOST_HEADER_BYTES:
            raise ValueError(f"it is longer than {wording.size(_MOST_HEADER_BYTES)}")
        if end > len(self.data):
            raise EOFError

    def take(self, size: int) -> bytes:
        self.require(self.at + size)
        self.at += size
        return self.data[self.at - size : self.at]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self) -> int:
        """A number of items, each of which takes at least a byte."""
        if (count := self.integer(8)) > _MOST_ITEMS:
            raise ValueError(f"it lists {count:,} tokens, keys or tensors, and {_MOST_ITEMS:,} are the most")
        self.require(self.at + count)
        return count

    def strings(self, count: int) -> list[str]:
        data, at, length_at = self.data, self.at, struct.Struct("<Q").unpack_from
        texts, end = [], min(len(data), _MOST_HEADER_BYTES)
        for _ in range(count):
            start = at + 8
            if (at := start + length_at(data, at)[0]) > end:
                self.require(at)
            texts.append(data[start:at].decode(errors="surrogateescape"))
        self.at = at
        return texts

    def value(self) -> Any:
        kind = GGUFValueType(self.integer(4))
        is_array = kind == GGUFValueType.ARRAY
        kind, count = (GGUFValueType(self.integer(4)), self.count()) if is_array else (kind, 1)
        if kind == GGUFValueType.STRING:
            return self.strings(count) if is_array else self.strings(1)[0]
        if kind not in _NUMBERS:
            raise ValueError("it has an array of arrays")
        numbers = np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])
        if is_array:
            return numbers
        if kind == GGUFValueType.FLOAT32:
            return float(str(numbers[0]))  # The shortest number that rounds to it, as a config would have stated it.
        return numbers[0].item() if kind in (GGUFValueType.UINT32, GGUFValueType.BOOL) else numbers[0]


def _parse_header(cursor: _Cursor, label: str) -> tuple[Metadata, dict[str, TensorType], dict[str, int]]:
    if (version := cursor.integer(4)) not in (2, 3):
        raise RegraftError(f"{label} is GGUF version {version}, or big-endian. regraft reads versions 2 and 3.")
    tensor_count, field_count = cursor.count(), cursor.count()
    fields: Metadata = {}
    for _ in range(field_count):
        if (key := cursor.strings(1)[0]) in fields or not key:
            raise ValueError("a key is empty, or listed twice")
        fields[key] = cursor.value()
    types, offsets = {}, {}
    for _ in range(tensor_count):
        name, axes = cursor.strings(1)[0], cursor.integer(4)
        if name in types or not (1 <= axes <= _MOST_AXES and name.isprintable()):
            raise ValueError("a tensor is listed twice, or has no valid name or shape")
        shape, number = tuple(cursor.integer(8) for _ in range(axes))[::-1], cursor.integer(4)
        if number not in gguf.GGML_QUANT_SIZES:
            raise RegraftError(f"{label} stores {name} as type {number}, which is unknown. Upgrade the gguf package.")
        types[name], offsets[name] = TensorType(GGMLQuantizationType(number).name, shape), cursor.integer(8)
        if not math.prod(shape) or shape[-1] % block_of(types[name].name)[0]:
            raise ValueError(f"the rows of {name} are not whole blocks of {types[name].name}")
    return fields, types, offsets


def _typed(value: Any) -> tuple[Any, GGUFValueType, GGUFValueType | None]:
    if isinstance(value, np.ndarray):
        return value.tolist(), GGUFValueType.ARRAY, _KINDS[value.dtype]
    if isinstance(value, np.generic):
        return value.item(), _KINDS[value.dtype], None
    if isinstance(value, list):
        return [text.encode(errors="surrogateescape") for text in value], GGUFValueType.ARRAY, GGUFValueType.STRING
    if isinstance(value, str):
        return value.encode(errors="surrogateescape"), GGUFValueType.STRING, None
    kinds = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32}
    return value, kinds[type(value)], None
