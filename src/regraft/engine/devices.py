"""What an accelerator demands of the threads that share it, and telling when it cannot do a job."""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from regraft.errors import RegraftError

DEVICES = ["cuda", "mps", "cpu"]
"""In the order in which `auto` tries them."""

_MPS = threading.Lock()
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|Invalid buffer size")


def parse_device(device: str) -> str:
    if device not in ("auto", *DEVICES):
        raise RegraftError(f"--device must be auto, cpu, cuda or mps, not {device!r}.")
    return device


def devices_here() -> list[str]:
    import torch

    return [name for name in DEVICES if getattr(torch, name).is_available()]


def prepare_for_threads(device: str) -> None:
    """torch loads its CUDA solvers on first use, and fails if two threads get there at once."""
    if device == "cuda":
        import torch

        torch.linalg.qr(torch.ones(1, 1, dtype=torch.float32, device=device))


@contextmanager
def full_precision() -> Iterator[None]:
    """Have products of fp32 tensors keep all their bits, even if the caller has allowed TF32 or bf16 for them."""
    import torch

    backends: Any = torch.backends
    operations = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    before = [operation.fp32_precision for operation in operations]
    overall = "highest"
    with suppress(RuntimeError):  # torch does not tell once the setting of one operation contradicts this one.
        overall = torch.get_float32_matmul_precision()

    def choose(for_all: str, for_each: list[str]) -> None:
        torch.set_float32_matmul_precision(for_all)
        for operation, precision in zip(operations, for_each, strict=True):
            operation.fp32_precision = precision

    choose("highest", ["ieee"] * len(operations))
    try:
        yield
    finally:
        choose(overall, before)


def takes_turns(device: str | None) -> bool:
    """Two threads that use MPS at once crash the process."""
    return device == "mps"


def turn_on(device: str | None) -> AbstractContextManager[object]:
    return _MPS if takes_turns(device) else nullcontext()


def lacks_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def is_beyond_device(error: BaseException) -> bool:
    """Whether it may lack only the memory, an operator, or as MPS does float64."""
    lacks_dtype = isinstance(error, TypeError) and "float64" in str(error)
    return lacks_memory(error) or lacks_dtype or isinstance(error, NotImplementedError)
