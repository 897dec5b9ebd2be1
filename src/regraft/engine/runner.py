"""The one place where jobs run."""

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from blake3 import blake3

from regraft.engine import progress
from regraft.engine.reader import Ledger, Reader
from regraft.errors import RegraftError

_T = TypeVar("_T")
_Key = TypeVar("_Key")
_MOST_DEFAULT_WORKERS = 8  # Beyond this the disk is the limit, and each worker costs memory.
_QUICK_SWITCH_SECONDS = 5e-5


@dataclass(frozen=True)
class Job(Generic[_T]):
    """A call of a pure top-level function, `function(reader, *arguments)`. Equal jobs give equal results.

    It states the dtype of every tensor that it creates: torch's default is global, and building a model changes it.
    """

    function: Callable[..., _T]
    arguments: tuple[Hashable, ...]
    nbytes: int = field(compare=False)
    """Its share of the round, for the progress bar."""


def seed_for(seed: int, name: str) -> int:
    """A tensor's own seed, which does not depend on the order or the place in which jobs run."""
    return int.from_bytes(blake3(f"{seed}:{name}".encode(errors="replace")).digest(7), "little")


class Runner:
    """Runs rounds of jobs on a pool of threads, and remembers the hash of every stored block that they read."""

    def __init__(self, workers: int | None = None) -> None:
        if workers is not None and workers < 1:
            raise RegraftError(f"--workers must be at least 1, not {workers}.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.workers = workers or min(cores, _MOST_DEFAULT_WORKERS)
        self.device = "cpu"
        self.ledger: Ledger = {}
        self._pool = ThreadPoolExecutor(self.workers, thread_name_prefix="regraft")
        self._stop = threading.Event()
        self._started: dict[Job[Any], Future[Any]] = {}
        self._callers_threads: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop all jobs and wait for them."""
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        if self._callers_threads is not None:
            sys.modules["torch"].set_num_threads(self._callers_threads)

    def use_torch(self, device: str) -> None:
        """Import torch and choose the device. Until this is called, jobs may only hash."""
        import torch

        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        if device == "auto":
            device = next(name for name, is_there in available.items() if is_there)
        elif device not in available:
            raise RegraftError(f"--device must be auto, cpu, cuda or mps, not {device!r}.")
        elif not available[device]:
            raise RegraftError(
                f"--device {device} was asked for, but torch finds no such device here. Use cpu or auto."
            )
        self.device = device
        if self._callers_threads is None:
            self._callers_threads = torch.get_num_threads()

    def run(self, title: str, jobs: Sequence[Job[_T]]) -> list[_T]:
        """One round. The results are in the order of the jobs, and the first job to fail ends it."""
        for job in jobs:
            if job not in self._started:
                self._started[job] = self._pool.submit(self._execute, job)
        results = []
        try:
            with progress.display.get().track(title, sum(job.nbytes for job in jobs), in_bytes=True) as advance:
                for job in jobs:
                    results.append(self._started[job].result())
                    advance(job.nbytes)
        except RegraftError:
            # The caller may report this and go on, but by then no job of this round may still be writing.
            wait([future for job in jobs if not (future := self._started[job]).cancel()])
            raise
        except BaseException:
            self.close()
            raise
        finally:
            for job in jobs:
                self._started.pop(job, None)
        return results

    def run_keyed(self, title: str, jobs: Mapping[_Key, Job[_T]]) -> dict[_Key, _T]:
        return dict(zip(jobs, self.run(title, list(jobs.values())), strict=True))

    @contextmanager
    def ahead(self, jobs: Iterable[Job[Any]]) -> Iterator[None]:
        """Start on jobs that a later round will probably ask for, while the caller spends seconds on imports.

        A job that is never asked for has no effect, even if it fails.
        """
        waiting = iter(jobs)
        lock, over = threading.Lock(), threading.Event()

        def work() -> None:
            while True:
                with lock:
                    if over.is_set() or (job := next(waiting, None)) is None:
                        return
                    future = self._started[job] = Future()
                    future.set_running_or_notify_cancel()
                try:
                    future.set_result(self._execute(job))
                except BaseException as error:
                    future.set_exception(error)

        # An import holds the interpreter lock, for which a job would by default wait 5 ms after every tensor operation.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
        for _ in range(self.workers - 1):
            self._pool.submit(work)
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            with lock:
                over.set()
            sys.setswitchinterval(interval)

    def _execute(self, job: Job[_T]) -> _T:
        # With one thread a job's sums have one order, however many workers there are.
        if self._callers_threads is not None and sys.modules["torch"].get_num_threads() != 1:
            sys.modules["torch"].set_num_threads(1)
        reader = Reader(self.device, self.ledger, self._stop)
        result = job.function(reader, *job.arguments)
        self.ledger.update(reader.hashed)
        return result
