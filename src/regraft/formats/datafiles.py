"""Files of tensors that are not a model's weights, such as an SAE or its max-acts: safetensors, pickles and .npz."""

import struct
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from regraft.errors import DamagedFileError
from regraft.formats.container import PICKLE_SUFFIXES, WeightsFile, refuse_other_contents, unreadable_dtype
from regraft.formats.safetensors import encode_header, read_safetensors
from regraft.tensors.spec import DTYPES, Spec
from regraft.tensors.value import Bytes, File, Ref, Stored

# The inputs that a receipt describes by the files and tensors that were read, and not as checkpoints.
DATA_ROLES = SAE, MAX_ACTS, TOKENIZER, DONOR = "SAE", "max-acts", "tokenizer", "donor"
_ZIP_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class Unzipped(Stored):
    """An array that is no plain byte range, because its archive is compressed."""

    data: Bytes = field(compare=False)

    def read_bytes(self, span: range) -> Bytes:
        return self.data[span.start * self.spec.itemsize : span.stop * self.spec.itemsize]


def read_data(path: Path, label: str) -> WeightsFile:
    """A matrix that is stored column by column is given as its transpose, under `NAME.T`."""
    file, suffix = File.at(path, label), path.suffix.lower()
    if suffix == ".npz":
        return _read_npz(file)
    if suffix not in PICKLE_SUFFIXES:
        return read_safetensors(file)
    from regraft.formats.pickles import read_pickled_data

    return read_pickled_data(file)


def only(weights: WeightsFile, names: Collection[str]) -> WeightsFile:
    """The part of a file that a command reads."""
    return replace(weights, tensors={name: value for name, value in weights.tensors.items() if name in names})


def _read_npz(file: File) -> WeightsFile:
    refuse_other_contents(file)
    try:
        with zipfile.ZipFile(file.path) as archive:
            arrays = [_array(file, archive, member) for member in archive.infolist()]
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise DamagedFileError(f"{file.label} is truncated or damaged ({error}).") from None
    tensors = {array.name: array for array in sorted(arrays, key=lambda array: array.name)}
    return WeightsFile(file, encode_header({name: array.spec for name, array in tensors.items()}), tensors)


def _array(file: File, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Stored:
    name = member.filename.removesuffix(".npy")
    with archive.open(member) as content:
        major, _ = np.lib.format.read_magic(content)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(content)
        if dtype.name not in DTYPES or not dtype.isnative:
            raise unreadable_dtype(file.label, name, dtype)
        name, spec = (f"{name}.T", Spec(dtype.name, shape[::-1])) if by_columns else (name, Spec(dtype.name, shape))
        if content.tell() + spec.nbytes != member.file_size:
            raise ValueError(f"the shape of {name} does not fit its bytes")
        if member.compress_type != zipfile.ZIP_STORED:
            return Unzipped(spec, file, name, np.frombuffer(bytearray(content.read()), np.uint8))
        with file.open() as handle:
            handle.seek(member.header_offset)
            variable = sum(_ZIP_HEADER.unpack(handle.read(_ZIP_HEADER.size)))
        return Ref(spec, file, name, member.header_offset + _ZIP_HEADER.size + variable + content.tell())
