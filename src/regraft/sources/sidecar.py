"""What an adapter needs and PEFT's files have no place for. Stock PEFT ignores all of it."""

from typing import Any, Literal

from regraft.results import Record

SIDECAR = "regraft_adapter.json"
EXTRA_TENSORS = "regraft_extra.safetensors"


class Sidecar(Record):
    format: Literal["regraft-adapter"] = "regraft-adapter"
    version: int = 1
    model_class: str | None = None
    """The class whose module names the adapter uses."""
    config: dict[str, Any] | None = None
    """The fine-tune's config.json, where it differs from the base's."""
    overwrites: list[str] = []
    """Parameters that the adapter replaces though no PEFT setting can list them."""
    extra_tensors: list[str] = []
    """Tensors that the class does not load, stored in a file of their own under their names on disk."""
