"""A live model's base: which model it is, and how it relates to the checkpoint that it was loaded from."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from regraft.adapters.peft import hub_name
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import quantization_of
from regraft.checkpoint.folders import open_checkpoint
from regraft.checkpoint.locations import cached
from regraft.checkpoint.settings import settings_to_bind
from regraft.engine.digests import same_values, table_of
from regraft.engine.job import Job
from regraft.errors import RegraftError
from regraft.formats.fingerprint import Fingerprint
from regraft.formats.sidecar import Binding
from regraft.lora.live.inventory import Inventory, base_tensors, is_quantized
from regraft.models import identity
from regraft.models.classes import twin_of
from regraft.models.view import ModelView, view_of
from regraft.options import PathLike
from regraft.tensors.derived import Resident, cast
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import main_dtype
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_ON_CPU = {"device": "cpu"}


class LiveBase:
    def __init__(self, work: Workspace, model: Any, tensors: Mapping[str, Tensor]) -> None:
        work.use_torch()
        self.work, self.runner, self.model, self.tensors = work, work.runner, model, tensors
        self.source: str = getattr(model, "name_or_path", "")
        checkpoint = Checkpoint("the model", {name: Resident.of(tensor) for name, tensor in tensors.items()}, {}, ())
        self.view = view_of(self.runner, checkpoint, twin_of(model, checkpoint))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """In a live model, a tensor that the class does not know still counts: a quantized weight's scales, say."""
        return table_of(self.runner, self.view.as_saved() | dict(self.view.unknown))

    @property
    def configured(self) -> Checkpoint:
        """Its tensors with its config as it stands now."""
        if self.view.architecture.unchecked:
            return self.view.checkpoint
        return self.view.checkpoint.with_config(json.loads(self.model.config.to_json_string(use_diff=False)))

    @property
    def hub_id(self) -> str | None:
        """Its name on the Hub, even if it was loaded by the path of its folder in the cache."""
        return hub_name(self._origin.checkpoint) if self._origin else None

    def binding(self, label: str | None, replaced: Collection[str]) -> Binding:
        states = (getattr(self.tensors[name], "quant_state", None) for name in sorted(self._quantized))
        dtype: Any = next((str(state.dtype).removeprefix("torch.") for state in states if state), None)
        return Binding(
            fingerprint=self.fingerprint,
            settings=settings_to_bind(self.configured),
            dtype=dtype,
            source=self.hub_id or self.source or None,
            label=label,
            loaded_as=self.loaded_as,
            origin=self.origin_fingerprint(replaced),
        )

    @property
    def loaded_as(self) -> str:
        if not self._quantized:
            return main_dtype(value.spec for value in self.view.tensors.values())
        settings = getattr(getattr(self.model, "config", None), "quantization_config", None)
        method = getattr(settings, "quant_method", "quantized")
        kind = settings.quantization_method() if hasattr(settings, "quantization_method") else None  # type: ignore[union-attr]
        return " ".join(filter(None, [getattr(method, "value", method), kind]))

    def origin_fingerprint(self, replaced: Collection[str]) -> Fingerprint | None:
        """The checkpoint's fingerprint, if loading changed its values and the model really is that checkpoint."""
        if self._origin is None:
            return None
        stored = self._origin.tensors
        names = [name for name in self.view.tensors if name in stored and name not in (*replaced, *self._quantized)]
        is_narrower = any(
            self.view.tensors[name].spec.dtype not in (stored[name].spec.dtype, "float32", "float64") for name in names
        )
        if not (is_narrower or self._quantized) or any(self._unlike_origin(names)):
            return None
        original = identity.fingerprint(self.runner, self._origin)
        return None if original == self.fingerprint else original

    def resized(self) -> list[str]:
        """Tables that have gained or lost rows since loading. Their new rows exist nowhere else."""
        stored, architecture = self._origin.tensors if self._origin else {}, self.view.architecture
        return [
            name
            for name, value in self.view.tensors.items()
            if owner_of(name) in (architecture.embedding, architecture.head)
            and name not in self._quantized
            and name in stored
            and stored[name].spec.shape != value.spec.shape
        ]

    def moved_buffers(self) -> list[str]:
        """Buffers that differ from the checkpoint's. Without one, the statistics of any norm that has seen a batch."""
        buffers = [name for name in self.view.tensors if not isinstance(self.tensors.get(name), nn.Parameter | None)]
        if self._origin:
            return list(self._unlike_origin([name for name in buffers if name in self._origin.tensors]))
        counters = [name for name in buffers if name.endswith("num_batches_tracked") and self.tensors[name].any()]
        return [name for name in buffers if owner_of(name) in map(owner_of, counters)]

    @cached_property
    def _quantized(self) -> set[str]:
        return {name for name, one in self.tensors.items() if isinstance(one, nn.Parameter) and is_quantized(one)}

    @cached_property
    def _origin(self) -> ModelView | None:
        """The checkpoint that the model says it came from, if that is on this machine. Nothing is downloaded."""
        with suppress(RegraftError, OSError):
            commit = getattr(getattr(self.model, "config", None), "_commit_hash", None)
            if (location := cached(self.source, commit)) and not quantization_of(stored := open_checkpoint(location)):
                return view_of(self.runner, stored, self.view.architecture)
        return None

    def _unlike_origin(self, names: list[str]) -> Iterator[str]:
        assert self._origin is not None
        pairs = {name: (self._origin.tensors[name], self.view.tensors[name]) for name in names}
        jobs = {name: Job(_is_loaded_from, pair, pair[0].spec.nbytes) for name, pair in pairs.items()}
        return (name for name, is_same in self.runner.run_keyed("Comparing", jobs).items() if not is_same)


def _is_loaded_from(reader: Reader, stored: Value, live: Value) -> bool:
    """QLoRA loads what it does not quantize in half precision, and may widen it again."""
    for dtype in dict.fromkeys((live.spec.dtype, "bfloat16", "float16")):
        with suppress(RegraftError):  # An overflow only means that this was not the dtype.
            if same_values(reader, cast(stored, dtype, "") if live.spec.is_float else stored, live):
                return True
    return False


@contextmanager
def base_of(inventory: Inventory) -> Iterator[LiveBase]:
    with Workspace("AdapterRecord", _ON_CPU) as work:
        yield LiveBase(work, inventory.model, inventory.base)


def fingerprint(model: PathLike | nn.Module, *, trust_remote_code: bool = False) -> Fingerprint:
    """Which model this is, for a stored model or a live one. That of a PEFT model is its base's.

    Resharding, saving again, loading and a lossless upcast all leave it the same.
    """
    with Workspace("fingerprint", locals() | _ON_CPU) as work:
        if not isinstance(model, str | os.PathLike):
            return LiveBase(work, *base_tensors(model)).fingerprint
        checkpoint = work.load(work.open_model("model", model))
        architecture = work.classes.own(checkpoint)
        return identity.fingerprint(work.runner, view_of(work.runner, checkpoint, architecture))
