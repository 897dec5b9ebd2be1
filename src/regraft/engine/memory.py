"""Keeping a run within `--memory`."""

import ctypes
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from regraft import wording
from regraft.errors import RegraftError

# What the interpreter and the libraries take before any job runs.
_LIBRARIES = 200_000_000
_LIBRARIES_WITH_TORCH = 520_000_000
# A build of torch for CUDA, as PyPI's is on Linux, loads more even on the CPU; and a GPU in use loads its kernels.
_CUDA_BUILD, _CUDA_IN_USE = 350_000_000, 700_000_000
# What is kept for each stored tensor of an input, and for each tensor of the work: its plan, result and hashes.
_STORED_TENSOR, _PLANNED_TENSOR = 1_800, 1_300
_USUAL_TENSORS = 10_000_000  # So much of that is in the figures for the libraries.
ANY_STREAMING = 100_000_000
"""More than a job takes that only reads block by block."""
_ROUNDING = 10_000_000


def machine_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest limit on a container around this process."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # Version 2 of control groups has one tree, and version 1 a tree for each controller.
            tree, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            if not controllers or tree in controllers.split(","):
                inside = Path(group.lstrip("/"))
                for folder in (inside, *inside.parents):
                    with suppress(OSError, ValueError):  # Without a limit the file is absent, or says "max".
                        limits.append(int((root / "sys/fs/cgroup" / tree / folder / name).read_text()))
    return int(min(limits))


def lack_of_free_memory(need: int, device: str) -> str | None:
    """How the memory that is free at this moment falls short, if it does."""
    if need > (free := psutil.virtual_memory().available):
        return f"{wording.size(free)} is free."
    if device == "cuda":
        import torch

        unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if need > (free := torch.cuda.mem_get_info()[0] + unused):
            return f"{wording.size(free)} of the GPU's is free. Use --device cpu."
    return None


def return_freed_memory() -> None:
    """glibc keeps what a thread frees for that thread alone, where it counts as taken and no other job can use it."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)


class Budget:
    """Lets as many jobs run at once as fit."""

    def __init__(self, limit: int | None) -> None:
        self.is_given = limit is not None
        self.limit = limit or machine_memory()
        self._libraries, self._tensors, self._kept = _LIBRARIES, 0, 0
        self._in_use = 0
        self._freed = threading.Condition()

    def count_torch(self, device: str) -> None:
        import torch

        is_for_cuda = torch.backends.cuda.is_built()
        self._libraries = _LIBRARIES_WITH_TORCH + _CUDA_BUILD * is_for_cuda + _CUDA_IN_USE * (device == "cuda")

    def count_tensors(self, counts: Sequence[int]) -> None:
        """Set aside what listing the tensors takes, given each input's number. With 60,000, that is most of a run."""
        listed = _STORED_TENSOR * sum(counts) + _PLANNED_TENSOR * max(counts, default=0)
        self._tensors = max(listed - _USUAL_TENSORS, 0)

    @property
    def taken(self) -> int:
        """All that is set aside before any job runs."""
        return self._libraries + self._tensors + self._kept

    def keep(self, nbytes: int) -> None:
        """Set aside what stays in memory for the rest of the run, such as a model that all jobs share."""
        self._kept += nbytes

    def release(self, nbytes: int) -> None:
        self._kept -= nbytes

    def enough_for(self, need: int) -> int:
        """A `--memory` under which a job of this need runs, rounded up to a size that can be typed."""
        total = self.taken + max(need, ANY_STREAMING)
        step = max(_ROUNDING, 10 ** (len(str(total)) - 3))
        return int(math.ceil(total / step) * step)

    def fits(self, need: int) -> bool:
        return self.taken + need <= self.limit

    def require(self, need: int, work: str, at_most: int = 0) -> None:
        """`at_most` is what a later round may turn out to need. The size that a refusal names covers that too."""
        if self.fits(need):
            return
        enough, limit = self.enough_for(max(need, at_most)), wording.size(self.limit)
        needs = f"{work} needs {'up to ' * (at_most > need)}{wording.size(enough)} of memory"
        option = f"--memory {wording.size_as_typed(enough)}"
        if self.is_given:
            raise RegraftError(f"{needs}, and --memory is {limit}. Run it with {option}.")
        raise RegraftError(f"{needs}, and there is {limit} here. Use a larger machine, or {option} to let it swap.")

    @contextmanager
    def admit(self, need: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: not self._in_use or self.fits(self._in_use + need))
            self._in_use += need
        try:
            yield
        finally:
            with self._freed:
                self._in_use -= need
                self._freed.notify_all()
