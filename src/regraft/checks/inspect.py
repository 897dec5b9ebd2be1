"""`regraft inspect`."""

import os
from collections import Counter

from regraft.adapters.adapter import is_adapter
from regraft.adapters.peft import BASE_NAME
from regraft.adapters.reading import read_adapter
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import quantization_of
from regraft.checkpoint.folders import open_checkpoint
from regraft.checkpoint.locating import locate
from regraft.checkpoint.locations import split_stack
from regraft.checks.results import AdapterInfo, InspectResult, ShardInfo, TensorInfo
from regraft.errors import RegraftError
from regraft.models.roles import tied_embedding
from regraft.options import PathLike
from regraft.tensors.value import Stored
from regraft.workspace import Workspace


def inspect_model(work: Workspace, model: PathLike) -> InspectResult:
    if len(split_stack(model)) == 1:
        checkpoint = open_checkpoint(locate(model, wanted="headers"))
    else:
        checkpoint = work.load(work.open_model("model", model))
    warnings, adapter = list(checkpoint.warnings), None
    if is_adapter(checkpoint):
        try:
            adapter = _describe_adapter(checkpoint)
        except RegraftError as error:
            warnings += error.problems or [error.summary]
    shards = {name: content for source in checkpoint.sources for name, content in source.weights.items()}
    names = {content.file: name for name, content in shards.items()}
    dtypes: Counter[str] = Counter()
    for value in checkpoint.tensors.values():
        dtypes[value.spec.dtype] += value.spec.numel
    return InspectResult(
        source=os.fspath(model),
        kind="adapter" if is_adapter(checkpoint) else "model",
        architecture=checkpoint.declared_class or checkpoint.config.get("model_type"),
        quantization=quantization_of(checkpoint),
        parameters=dtypes.total(),
        size=sum(value.spec.nbytes for value in checkpoint.tensors.values()),
        dtypes=dict(dtypes.most_common()),
        tied_embedding=tied_embedding(checkpoint),
        shards=[
            ShardInfo(name=name, size=shard.file.size, tensors=len(shard.tensors)) for name, shard in shards.items()
        ],
        files=list(checkpoint.files),
        adapter=adapter,
        tensors=[
            TensorInfo(
                name=name,
                dtype=value.spec.dtype,
                shape=value.spec.shape,
                size=value.spec.nbytes,
                file=names[value.file] if isinstance(value, Stored) else None,
            )
            for name, value in checkpoint.tensors.items()
        ],
        notes=list(checkpoint.notes),
        warnings=warnings,
    )


def _describe_adapter(checkpoint: Checkpoint) -> AdapterInfo:
    adapter = read_adapter(checkpoint)
    return AdapterInfo(
        base=adapter.config_file.get(BASE_NAME),
        task_type=adapter.task,
        modules=len(adapter.factors),
        ranks=adapter.ranks,
        targets=adapter.layer_names,
        whole_tensors=[*adapter.whole, *adapter.token_rows, *adapter.differences, *adapter.extra, *adapter.components],
        settings=adapter.settings,
        format=adapter.dialect,
    )
