"""`regraft inspect`."""

import os
from collections import Counter

from regraft.adapters.adapter import is_adapter, read_adapter, unwrapped
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantise import quantisation_of
from regraft.checkpoint.folders import ADAPTER_CONFIG, open_checkpoint
from regraft.checkpoint.locations import locate, split_stack
from regraft.checks.results import AdapterInfo, InspectResult, ShardInfo, TensorInfo
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.inputs import open_model
from regraft.options import PathLike
from regraft.tensors.value import Stored

_WITH_TOKEN_HEAD = ("LMHeadModel", "ForCausalLM", "ForConditionalGeneration", "ForMaskedLM", "ForPreTraining")


def inspect(model: PathLike, *, trust_remote_code: bool = False) -> InspectResult:
    """Say what a model or an adapter holds, from its headers alone."""
    checkpoint = _open(model, trust_remote_code)
    warnings, adapter = list(checkpoint.warnings), None
    if is_adapter(checkpoint):
        if ADAPTER_CONFIG not in checkpoint.files:
            read_adapter(checkpoint)  # Refuses it, under its format's name.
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
        quantisation=quantisation_of(checkpoint),
        parameters=dtypes.total(),
        size=sum(value.spec.nbytes for value in checkpoint.tensors.values()),
        dtypes=dict(dtypes.most_common()),
        tied_embedding=_tied_embedding(checkpoint),
        shards=[ShardInfo(name=name, size=own.file.size, tensors=len(own.tensors)) for name, own in shards.items()],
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


def _open(model: PathLike, trust_remote_code: bool) -> Checkpoint:
    if len(split_stack(model)) == 1:
        return open_checkpoint(locate(model, wanted="headers"))
    opened = open_model(model, any_base=True)
    from regraft.models.classes import Classes

    with Runner() as runner:
        runner.use_torch("cpu")
        return opened.checkpoint(runner, Classes(trust_remote_code))


def _describe_adapter(checkpoint: Checkpoint) -> AdapterInfo:
    adapter = read_adapter(checkpoint)
    config = adapter.config
    return AdapterInfo(
        base=config.base_model_name_or_path,
        task_type=config.task_type,
        modules=len(adapter.factors),
        ranks=adapter.ranks,
        targets=sorted({unwrapped(path).rpartition(".")[2] for path in adapter.factors}),
        whole_tensors=[*adapter.whole, *adapter.token_rows, *adapter.extra],
        settings={key: value for key, value in checkpoint.json(ADAPTER_CONFIG).items() if value},
    )


def _tied_embedding(checkpoint: Checkpoint) -> str | None:
    """Ties belong to the class, which takes seconds to import. The usual one shows as a head that is not stored."""
    text = checkpoint.config.get("text_config")
    config = checkpoint.config | (text if isinstance(text, dict) else {})
    if not (checkpoint.declared_class or "").endswith(_WITH_TOKEN_HEAD) or config.get("tie_word_embeddings") is False:
        return None
    tables = [
        name
        for name, value in checkpoint.tensors.items()
        if len(value.spec.shape) == 2 and value.spec.shape[0] == config.get("vocab_size")
    ]
    if len(tables) != 1 and not config.get("tie_word_embeddings"):
        return None
    return min(tables, key=lambda name: ("head" in name, "pos" in name or "wpe" in name, len(name)), default=None)
