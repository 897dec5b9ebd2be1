"""Where each output tensor goes. Every offset is fixed first, so that jobs can write in any order."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from regraft.formats.jsonfiles import dump_json
from regraft.formats.safetensors import encode_header
from regraft.tensors.spec import Spec
from regraft.tensors.value import Bytes


@dataclass(frozen=True)
class Slot:
    path: Path
    offset: int

    def write(self, start: int, data: Bytes) -> None:
        with self.path.open("r+b") as handle:
            handle.seek(self.offset + start)
            handle.write(data.data)
            if hasattr(os, "posix_fadvise"):
                # This starts the write-back now, which keeps the final sync short. It also frees the pages that are
                # on disk by now, and reusing those is much quicker than taking fresh ones.
                os.posix_fadvise(handle.fileno(), 0, self.offset + start + len(data), os.POSIX_FADV_DONTNEED)


def split(specs: Mapping[str, Spec], limit: int) -> dict[str, list[str]]:
    """The tensors of each file of a model, under the file names that transformers looks for."""
    shards: list[list[str]] = [[]]
    used = 0
    for name, spec in specs.items():
        if shards[-1] and used + spec.nbytes > limit:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += spec.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)}


def index_of(shards: Mapping[str, list[str]], specs: Mapping[str, Spec]) -> dict[str, bytes]:
    """The index file, where there is more than one shard."""
    if len(shards) == 1:
        return {}
    content = {
        "metadata": {"total_size": sum(spec.nbytes for spec in specs.values())},
        "weight_map": {name: shard for shard, names in shards.items() for name in names},
    }
    return {"model.safetensors.index.json": dump_json(content)}


def create(path: Path, specs: Mapping[str, Spec]) -> dict[str, Slot]:
    """Write a safetensors file's header, and return the places that are left to fill."""
    # Widest first keeps every tensor aligned to its own element size.
    ordered = dict(sorted(specs.items(), key=lambda item: -item[1].itemsize))
    header = encode_header(ordered)
    slots, offset = {}, len(header)
    for name, spec in ordered.items():
        slots[name] = Slot(path, offset)
        offset += spec.nbytes
    path.touch()  # What an interrupted run wrote stays.
    with path.open("r+b") as handle:
        handle.write(header)
        handle.truncate(offset)
    return slots
