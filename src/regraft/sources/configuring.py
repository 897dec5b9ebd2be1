"""The config of a base with an adapter applied."""

from collections.abc import Mapping

from regraft.models.architecture import Architecture
from regraft.models.classes import Classes
from regraft.models.view import ModelView
from regraft.store.configfields import section_for, unnamed_labels, with_field, with_labels
from regraft.store.jsonfiles import Json
from regraft.store.names import owner_of
from regraft.store.values import Value


def config_after(classes: Classes, view: ModelView, carried: Json | None, changed: Mapping[str, Value]) -> Json:
    """`carried` is the fine-tune's own config. Without it, the tensors that the adapter brings say what changes."""
    config, architecture = view.checkpoint.config, view.architecture
    if carried is not None:
        if section := section_for(config, carried.get("model_type")):
            return config | {section: {key: value for key, value in carried.items() if key != "architectures"}}
        # A sub-model that the fine-tune was saved without is kept, and so is its section.
        return carried | {key: part for key, part in config.items() if _is_section(part) and not carried.get(key)}
    if architecture.class_name is None:
        return config
    own = classes.own(view.checkpoint)
    if own.class_name != architecture.class_name and any(name not in view.tensors for name in changed):
        config = config | {"architectures": [architecture.class_name]}
    for name, value in changed.items():
        if value.spec.shape[:1] != architecture.shapes[name][:1]:
            config = _with_rows(config, architecture, name, value.spec.shape[0])
    return config


def _is_section(part: object) -> bool:
    return isinstance(part, dict) and "model_type" in part


def _with_rows(config: Json, architecture: Architecture, name: str, rows: int) -> Json:
    """The config for a replacement that has another number of tokens or labels."""
    if owner_of(name) in (architecture.embedding, architecture.head):
        return with_field(config, "vocab_size", rows)
    if architecture.trunk and not name.startswith(architecture.trunk) and rows != config.get("vocab_size"):
        return with_labels(config, unnamed_labels(rows))
    return config
