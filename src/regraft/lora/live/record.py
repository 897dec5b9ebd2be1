"""`AdapterRecord`: a live model's adapter, with everything needed to know where it may go back."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor, nn

from regraft import wording
from regraft.adapters.adapter import Adapter, plan_folder, unwrapped
from regraft.adapters.binding import config_edits
from regraft.adapters.peft import BASE_NAME, PREFIX, PeftAdapter, peft_files
from regraft.checkpoint.sidefiles import SideFiles
from regraft.engine.digests import digest_files
from regraft.errors import RegraftError, refuse_if
from regraft.formats.fingerprint import Fingerprint
from regraft.formats.jsonfiles import Json
from regraft.formats.peft_config import read_peft_config
from regraft.formats.receipt import RECEIPT, Entry, parse_receipt
from regraft.formats.sidecar import SIDECAR, AdapterTarget, Binding, Schema, Sidecar, TensorSchema
from regraft.inputs import open_adapter
from regraft.lora.live import validation
from regraft.lora.live.base import base_of
from regraft.lora.live.inventory import Inventory, take_inventory
from regraft.options import PathLike, parse_dtype
from regraft.results import Result
from regraft.tensors.derived import Resident, cast
from regraft.tensors.names import owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import DTYPES
from regraft.workspace import Workspace


class AdapterRecord:
    """A copy of an adapter's tensors, their schema, and the fingerprint of its base.

    Make one with `capture` or `load`. On disk it is an ordinary PEFT folder with a sidecar.
    """

    def __init__(self, tensors: dict[str, Tensor], config: Json, sidecar: Sidecar) -> None:
        self.tensors = tensors
        """By their keys in PEFT's file, less `base_model.model.`."""
        self._config, self._sidecar = config, sidecar

    @classmethod
    def capture(
        cls,
        model: nn.Module,
        base_id: str | None = None,
        *,
        include: bool | Collection[str] = False,
        adapter_name: str | None = None,
    ) -> Self:
        """Copy the model's adapter. Anything that training has changed and the record would lose is refused.

        Args:
            model: A PEFT model with a LoRA.
            base_id: Your own label for the base, checked in addition to its fingerprint.
            include: Also record these tensors or modules of the base; `True` for all that are trainable or have moved.
            adapter_name: Which adapter, if not the active one.
        """
        with base_of(inventory := take_inventory(model, adapter_name)) as base:
            sidecar, hub_id = validation.describe(inventory, base, base_id, include), base.hub_id
        tensors = {key: tensor.detach().clone() for key, tensor in inventory.adapter.items()}
        assert sidecar.live is not None
        refuse_if(validation.tensor_problems(sidecar.live, tensors), "The adapter cannot be captured")
        return cls(tensors, _config_of(inventory, hub_id), sidecar)

    @classmethod
    def load(cls, folder: PathLike, device: str | torch.device = "cpu") -> Self:
        """Read a record, or any adapter that regraft extracted or bound. Tensors get their recorded dtypes back."""
        adapter = open_adapter(folder)
        if not isinstance(adapter, PeftAdapter):
            raise RegraftError(
                f"{adapter.label} is a {adapter.dialect} adapter. `regraft adapter convert` makes it PEFT's."
            )
        if adapter.sidecar.base is None:
            raise RegraftError(
                f"{adapter.label} is not bound to a base. Bind it to its own with `regraft adapter bind`."
            )
        require_as_written(adapter)
        refuse_if(config_edits(adapter), f"{adapter.label} is not as it was saved")
        tensors = {key.removeprefix(PREFIX): Reader().whole(value) for key, value in adapter.tensors.items()}
        schema = adapter.sidecar.live or _schema_from_files(adapter)
        refuse_if(validation.tensor_problems(schema, tensors), f"{adapter.label} is damaged")
        if unknown := sorted({entry.dtype for entry in schema.tensors.values()} - DTYPES.keys()):
            raise RegraftError(f"{SIDECAR} in {adapter.label} names the unknown dtype {unknown[0]!r}.")
        tensors = {key: tensors[key].to(device, getattr(torch, schema.tensors[key].dtype)) for key in tensors}
        kept: Json = {"live": schema, "patch": None, "extra_tensors": []}
        return cls(tensors, adapter.config_file, adapter.sidecar.model_copy(update=kept))

    @property
    def base_id(self) -> str | None:
        return self._binding.label

    @property
    def fingerprint(self) -> Fingerprint:
        """The base's fingerprint."""
        return self._binding.fingerprint

    def targets(self) -> list[AdapterTarget]:
        """Each adapted module, with its rank, scale, dropout, and its base layer's shape and dtype."""
        return list(self._schema.targets)

    def save(self, folder: PathLike, *, dtype: str | None = None, overwrite: bool = False) -> None:
        """Write the record, whole or not at all. `dtype` is the precision on disk, and not what `load` returns."""
        self._write(folder, parse_dtype(dtype), overwrite, {})

    def validate_for(
        self, model: nn.Module, base_id: str | None = None, *, adapter_name: str | None = None
    ) -> list[str]:
        """Raise one error with every reason why the record does not belong here. Returns notes on the match."""
        _, problems, notes = self._compare(model, base_id, adapter_name)
        refuse_if(problems, "The adapter record does not fit this model")
        return notes

    def restore_into(
        self, model: nn.Module, base_id: str | None = None, *, adapter_name: str | None = None
    ) -> list[str]:
        """Validate, then set all of the adapter's tensors or none. Parameters stay the same objects."""
        inventory, problems, notes = self._compare(model, base_id, adapter_name)
        refuse_if(problems, "The adapter record does not fit this model")
        self._assign(inventory)
        return notes

    @property
    def _binding(self) -> Binding:
        assert self._sidecar.base is not None
        return self._sidecar.base

    @property
    def _schema(self) -> Schema:
        assert self._sidecar.live is not None
        return self._sidecar.live

    def _compare(
        self, model: nn.Module, base_id: str | None, adapter_name: str | None
    ) -> tuple[Inventory, list[str], list[str]]:
        with base_of(inventory := take_inventory(model, adapter_name)) as base:
            # PEFT stores an adapted or resized embedding beside the factors.
            architecture = base.view.architecture
            tables = (architecture.embedding, architecture.head)
            inventory.take_over([name for name in map(unwrapped, self.tensors) if owner_of(name) in tables])
            problems, notes = validation.compare(self._sidecar, inventory, base, base_id)
        return inventory, [*validation.tensor_problems(self._schema, self.tensors), *problems], notes

    def _assign(self, inventory: Inventory) -> None:
        live = inventory.adapter
        # Only a captured record knows the dtypes that it was trained in; one read from a plain file takes the model's.
        dtypes = {
            key: getattr(torch, entry.dtype) if entry.trainable is not None else live[key].dtype
            for key, entry in self._schema.tensors.items()
        }
        new = {key: self.tensors[key].to(live[key].device, dtype) for key, dtype in dtypes.items()}
        if overflowing := [key for key, tensor in new.items() if not tensor.isfinite().all()]:
            raise RegraftError(f"{wording.listing(overflowing)} would overflow the model's dtype.")
        old = {key: tensor.detach().clone() for key, tensor in live.items()}
        try:
            _set_values(live, new)
        except BaseException:
            _set_values(live, old)
            raise

    def _write(self, folder: PathLike, dtype: str | None, overwrite: bool, files: SideFiles) -> None:
        refuse_if(validation.tensor_problems(self._schema, self.tensors), "The adapter record cannot be saved")
        values = {key: Resident.of(tensor) for key, tensor in self.tensors.items()}
        tensors = {key: cast(value, dtype or value.spec.dtype, key) for key, value in values.items()}
        plan = plan_folder(peft_files(tensors, self._config), self._sidecar, files=files)
        with Workspace("AdapterRecord.save", {"overwrite": overwrite, "device": "cpu"}) as work:
            work.set_output(folder)
            work.use_torch()
            work.publish(plan, [Entry(tensor=key, action="copied") for key in tensors], Result(), {"dtype": dtype})


def require_as_written(adapter: Adapter, *others: str) -> None:
    """Refuse files that have changed since their receipt was written. Most damage leaves a value that looks fine."""
    (source,) = adapter.checkpoint.sources
    folder = source.location.folder
    if not (folder / RECEIPT).is_file():
        return
    receipt = parse_receipt(folder / RECEIPT, os.fspath(folder / RECEIPT))
    with Workspace("AdapterRecord.load", {}) as work:
        digests = digest_files(work.runner, source.weights, {name: folder / name for name in others})
    changed = [
        f"{name} is not as it was written."
        for name, digest in digests.items()
        if not digest.matches(receipt.files.get(name))
    ]
    refuse_if(changed, f"{adapter.label} is damaged")


def _set_values(live: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    with torch.no_grad():
        for key, value in values.items():
            if live[key].dtype == value.dtype:
                live[key].copy_(value)
            else:
                live[key].data, live[key].grad = value.clone(), None


def _schema_from_files(adapter: PeftAdapter) -> Schema:
    tensors = {
        key.removeprefix(PREFIX): TensorSchema(shape=value.spec.shape, dtype=value.spec.dtype)
        for key, value in adapter.tensors.items()
    }
    return Schema(layers=None, targets=list(adapter.targets()), tensors=tensors)


def _config_of(inventory: Inventory, hub_id: str | None) -> Json:
    """The contents of adapter_config.json."""

    def plain(value: Any) -> Any:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.asdict(value)
        return value.value if isinstance(value, Enum) else sorted(value) if isinstance(value, set) else str(value)

    config: Json = json.loads(json.dumps(inventory.config.to_dict(), default=plain)) | {"inference_mode": True}
    config.pop("runtime_config", None)
    if hub_id:
        config[BASE_NAME] = hub_id
    # A scale that was set on the live layer is not in the config, and stock PEFT would not know of it.
    stated = read_peft_config(config, "The adapter's config")
    rescaled = {
        f"^{re.escape(target.name)}": target.scale * (math.sqrt(target.rank) if stated.use_rslora else target.rank)
        for target in inventory.targets
        if not math.isclose(target.scale, stated.scale_of(target.name))
    }
    return config | {"alpha_pattern": rescaled | (config.get("alpha_pattern") or {})}
