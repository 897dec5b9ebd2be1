"""Which weights a class starts at zero, found by watching it initialize a model on the meta device."""

import copy
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from regraft.models.architecture import Architecture

_ZEROING = ("zeros", "zeros_like", "new_zeros", "zero_")
_BY_A_NUMBER = ("fill_", "mul_")


def zero_initialized(architecture: Architecture) -> set[str]:
    """The parameters and buffers that are all zeros in a new model of this class."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]), _ZeroWatch() as watch:
        model = type(architecture.model)(copy.deepcopy(architecture.model.config))
        model.initialize_weights()
    return {name for name, tensor in model.state_dict().items() if tensor.untyped_storage() in watch.zeros}


class _ZeroWatch(TorchDispatchMode):
    """A meta tensor has no values, so this keeps the storages whose latest write made all of them zero."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.zeros: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operator = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if operator in _ZEROING or (operator in _BY_A_NUMBER and not torch.is_tensor(args[1]) and args[1] == 0):
                if result.nbytes == storage.nbytes():
                    self.zeros.add(storage)
            elif operator.endswith("_"):
                self.zeros.discard(storage)
        return result
