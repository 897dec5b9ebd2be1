"""`TrainingState`: an adapter record, and everything else that a run needs to go on as if it had never stopped."""

import copy
import io
import pickle
import random
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regraft import wording
from regraft.errors import RegraftError, refuse_if
from regraft.inputs import open_adapter
from regraft.lora.live.inventory import Inventory, take_inventory
from regraft.lora.live.record import AdapterRecord, require_as_written
from regraft.options import PathLike

STATE_FILE = "regraft_training.pt"
_VERSION = 1
_UNREADABLE = (pickle.PickleError, AttributeError, TypeError)
_PARTS = {"version", "optimizer", "scheduler", "gradients", "random", "state"}


class TrainingState:
    """The adapter, optimiser, scheduler, pending gradients, random generators and your own state, at one moment.

    Everything is keyed by parameter name, and it is read back without running any pickled code.
    """

    def __init__(self, record: AdapterRecord, content: dict[str, Any]) -> None:
        self.record = record
        self._content = content

    @classmethod
    def capture(
        cls,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        state: Any = None,
        *,
        base_id: str | None = None,
        include: bool | Collection[str] = False,
        adapter_name: str | None = None,
    ) -> Self:
        """Copy the state of training, at any point, even between two steps of a gradient accumulation.

        `state` is yours: the position in the data, a gradient scaler's state_dict. It may hold tensors, numbers,
        strings, lists and dicts. The other arguments are those of `AdapterRecord.capture`.
        """
        record = AdapterRecord.capture(model, base_id, include=include, adapter_name=adapter_name)
        inventory = take_inventory(model, adapter_name)
        inventory.take_over(record._sidecar.overwrites)
        names, saved = _names_in(optimizer, inventory), optimizer.state_dict()
        by_index = {
            index: name
            for group, members in zip(saved["param_groups"], names, strict=True)
            for index, name in zip(group["params"], members, strict=True)
        }
        content = {
            "version": _VERSION,
            "optimizer": {
                "class": type(optimizer).__name__,
                "groups": [
                    {**group, "params": [name for name in members if name in record.tensors], "param_names": None}
                    for group, members in zip(saved["param_groups"], names, strict=True)
                ],
                "state": {by_index[i]: slots for i, slots in saved["state"].items() if by_index[i] in record.tensors},
            },
            "scheduler": scheduler and {"class": type(scheduler).__name__, "state": scheduler.state_dict()},
            "gradients": {key: live.grad for key, live in inventory.adapter.items() if live.grad is not None},
            "random": _random_state(),
            "state": state,
        }
        # The round trip makes the copy, and finds now what could not be read back later.
        return cls(record, {part: _copied(part, value) for part, value in content.items()})

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        adapter = open_adapter(folder)
        path = adapter.checkpoint.sources[0].location.folder / STATE_FILE
        if not path.is_file():
            raise RegraftError(f"{adapter.label} has no {STATE_FILE}. AdapterRecord.load reads the adapter alone.")
        require_as_written(adapter, STATE_FILE)
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception:  # A damaged pickle can raise nearly anything.
            raise RegraftError(f"{STATE_FILE} in {adapter.label} is damaged, or holds more than plain data.") from None
        if not isinstance(content, dict) or content.get("version") != _VERSION or content.keys() != _PARTS:
            raise RegraftError(f"{STATE_FILE} in {adapter.label} is damaged, or was written by a newer regraft.")
        return cls(AdapterRecord.load(folder), content)

    @property
    def state(self) -> Any:
        """What you passed to `capture`."""
        return self._content["state"]

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write one folder, whole or not at all. Stock PEFT and `AdapterRecord.load` read its adapter."""
        self.record._write(folder, None, overwrite, {STATE_FILE: _serialised(self._content)})

    def restore_into(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        *,
        base_id: str | None = None,
        adapter_name: str | None = None,
    ) -> Any:
        """Validate, then restore everything or nothing. Returns your own state."""
        inventory, problems, _ = self.record._compare(model, base_id, adapter_name)
        names = _names_in(optimizer, inventory)
        problems += self._problems(inventory, optimizer, scheduler, names)
        refuse_if(problems, "The training state does not fit")
        live, content = inventory.adapter, self._content
        gradients = {key: grad.to(live[key].device, copy=True) for key, grad in content["gradients"].items()}
        before = optimizer.state_dict(), copy.deepcopy(scheduler.state_dict()) if scheduler else {}, _random_state()
        try:
            optimizer.load_state_dict(self._optimizer_state(names))
            if scheduler:
                scheduler.load_state_dict(copy.deepcopy(content["scheduler"]["state"]))
            _set_random_state(content["random"])
            self.record._assign(inventory)
        except BaseException:
            optimizer.load_state_dict(before[0])
            if scheduler:
                scheduler.load_state_dict(before[1])
            _set_random_state(before[2])
            raise
        for key, tensor in live.items():
            tensor.grad = gradients.get(key)
        return copy.deepcopy(self.state)

    def _problems(
        self, inventory: Inventory, optimizer: Optimizer, scheduler: LRScheduler | None, names: list[list[str]]
    ) -> Iterator[str]:
        live, content = inventory.adapter, self._content
        for part, given in (("optimizer", optimizer), ("scheduler", scheduler)):
            saved, now = content[part] and content[part]["class"], given and type(given).__name__
            if saved != now:
                yield f"The {part} was {saved or 'none'}, and is now {now or 'none'}."
        groups = [set(group["params"]) for group in content["optimizer"]["groups"]]
        if groups != [live.keys() & members for members in names]:
            yield "The optimizer's parameter groups hold other parameters than they did."
        if not any(tensor.requires_grad for tensor in live.values()):
            yield "The adapter is frozen, as for inference. Load it with is_trainable=True."
        if recast := [key for key, old in self.record.tensors.items() if key in live and old.dtype != live[key].dtype]:
            yield f"{wording.listing(recast, 2)} had another dtype when the state was captured."
        for key, gradient in content["gradients"].items():
            if key not in live or not live[key].requires_grad:
                yield f"There is a pending gradient for {key}, which is not trainable."
            elif (gradient.shape, gradient.dtype) != (live[key].shape, self.record.tensors[key].dtype):
                yield f"The pending gradient of {key} has another shape or dtype than its parameter."

    def _optimizer_state(self, names: list[list[str]]) -> dict[str, Any]:
        """In the live optimiser's own order, whatever the order was."""
        saved = copy.deepcopy(self._content["optimizer"])
        index = {name: at for at, name in enumerate(name for members in names for name in members)}
        groups = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [index[n] for n in members]}
            for group, members in zip(saved["groups"], names, strict=True)
        ]
        return {"state": {index[name]: slots for name, slots in saved["state"].items()}, "param_groups": groups}


def _names_in(optimizer: Optimizer, inventory: Inventory) -> list[list[str]]:
    """Each group's parameters by name. An optimiser is often given the frozen ones too."""
    named: list[tuple[str, Tensor]] = [*inventory.model.named_parameters(prefix="frozen"), *inventory.adapter.items()]
    names = {id(tensor): name for name, tensor in named}
    if any(id(tensor) not in names for group in optimizer.param_groups for tensor in group["params"]):
        raise RegraftError("The optimizer holds parameters that are not the model's. Put those in `state`.")
    return [[names[id(tensor)] for tensor in group["params"]] for group in optimizer.param_groups]


def _serialised(content: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def _copied(part: str, value: object) -> Any:
    """A copy as `load` will return it. NumPy's scalars, which schedulers often produce, become Python's."""
    plain = _without_numpy(value)
    try:
        return _round_trip(plain)
    except _UNREADABLE as error:
        place, culprit = _culprit(part, plain)
        raise RegraftError(
            f"{place} is a {type(culprit).__name__}, which could be read back only by running pickled code. "
            "Use tensors, numbers, strings, lists and dicts."
        ) from error


def _round_trip(value: object) -> Any:
    return torch.load(io.BytesIO(_serialised(value)), map_location="cpu", weights_only=True)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({_without_numpy(key): _without_numpy(item) for key, item in value.items()})
    return type(value)(map(_without_numpy, value)) if type(value) in (list, tuple, set) else value


def _culprit(place: str, value: Any) -> tuple[str, object]:
    """The innermost part of a value that cannot be read back, and the keys that lead to it."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, item in items:
        try:
            _round_trip(_without_numpy(item))
        except _UNREADABLE:
            return _culprit(f"{place}[{key!r}]", item)
    return place, value


def _random_state() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]],
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"])
    for device, generator in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(generator, device)
    if state["mps"] is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
