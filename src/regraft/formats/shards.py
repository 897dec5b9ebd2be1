"""Splitting a model into files of a limited size, and their index."""

from collections.abc import Mapping

from regraft.formats.jsonfiles import dump_json
from regraft.tensors.spec import Spec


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
