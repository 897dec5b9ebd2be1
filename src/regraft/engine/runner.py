"""The one place from which jobs run."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from regraft import wording
from regraft.checkpoint.staging import Stage, Target, staged
from regraft.engine import devices, progress
from regraft.engine.buffers import release_buffers
from regraft.engine.job import Job, Outcome, execute
from regraft.engine.journal import Journal
from regraft.engine.memory import ANY_STREAMING, Budget, lack_of_free_memory, return_freed_memory
from regraft.errors import RegraftError
from regraft.formats.receipt import Execution
from regraft.options import parse_size
from regraft.tensors.reader import Ledger
from regraft.tensors.value import File

if TYPE_CHECKING:
    from regraft.engine.cluster import Cluster

_T = TypeVar("_T")
_Key = TypeVar("_Key")
_MOST_DEFAULT_WORKERS = 8  # Beyond this the disk is the limit, and each worker costs memory.
_MOST_WORKERS = 4096
_QUEUED_PER_WORKER = 64  # A queued job takes 2 KB, and a round may have 100,000.
_QUICK_SWITCH_SECONDS = 5e-5


class Runner:
    """Runs rounds of jobs on threads or on Ray, and remembers the hash of every stored block that they read."""

    def __init__(self, workers: int | None = None, memory: int | str | None = None, ray: str | None = None) -> None:
        if workers is not None and not 1 <= workers <= _MOST_WORKERS:
            raise RegraftError(f"--workers must be at least 1 and at most {_MOST_WORKERS:,}, not {workers:,}.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.workers = workers or min(cores, _MOST_DEFAULT_WORKERS)
        self.budget = Budget(None if memory is None else parse_size(memory, "--memory"))
        self.ledger: Ledger = {}
        self.device = "cpu"
        """Where this process computes."""
        self._jobs_device: str | None = None
        self._cluster: Cluster | None = None
        if ray is not None:
            from regraft.engine import cluster

            self._cluster = cluster.Cluster(ray, self.workers)
        self._pool = ThreadPoolExecutor(self.workers, thread_name_prefix="regraft")
        self._stop = threading.Event()
        self._started: dict[Job[Any], Future[Outcome[Any]]] = {}
        self._callers_settings: ExitStack | None = None
        self._journal: Journal | None = None
        self._nodes: Counter[str] = Counter()
        self._fell_back = self._resumed = self._foreseen = 0
        self._is_tight = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close()
        if devices.lacks_memory(error):
            remedy = "Use --device cpu, or a device with more." if self.device != "cpu" else "Pass a lower --memory."
            raise RegraftError(f"The {self.device} ran out of memory. {remedy}") from error

    def close(self) -> None:
        """Stop all jobs and wait for them."""
        self._stop.set()
        self._pool.shutdown(cancel_futures=True)
        release_buffers()
        if self._cluster:
            self._cluster.close()
        if self._callers_settings:
            self._callers_settings.close()

    def use_torch(self, device: str) -> None:
        """Import torch and choose the device. Until this is called, jobs may not use torch."""
        device = devices.parse_device(device)
        import torch

        available = here = devices.devices_here()
        if self._cluster:
            available = ["cuda", "cpu"] if self._cluster.has_gpu else ["cpu"]
        if device == "auto":
            device = available[0]
        elif device not in available:
            finder = "Ray finds no such device in the cluster" if self._cluster else "torch finds no such device here"
            raise RegraftError(f"--device {device} was asked for, but {finder}. Use cpu or auto.")
        self._jobs_device, self.device = device, device if device in here else "cpu"
        if not self._cluster:
            devices.prepare_for_threads(device)
        self.budget.count_torch(self.device)
        if self._callers_settings is None:
            self._callers_settings = ExitStack()
            self._callers_settings.callback(torch.set_num_threads, torch.get_num_threads())
            self._callers_settings.enter_context(devices.full_precision())

    @property
    def is_distributed(self) -> bool:
        return self._cluster is not None

    @property
    def execution(self) -> Execution:
        return Execution(
            device=self._jobs_device or "cpu",
            nodes=dict(sorted(self._nodes.items())) or None,
            retried_on_cpu=self._fell_back or None,
            resumed=self._resumed or None,
        )

    @contextmanager
    def staged(self, target: Target, *, journalled: bool = True) -> Iterator[Stage]:
        """A stage, with a journal of the jobs that finish, for `--resume`."""
        with staged(target) as stage:
            if self._cluster:
                (stage.scratch / "probe").touch()
                self._cluster.require_visible([File.at(stage.scratch / "probe", target.label)])
            self._journal = Journal(stage) if journalled else None
            try:
                yield stage
            finally:
                self._journal = None
                wait(self._started.values())  # Work ahead that nobody asked for may still be spilling to the stage.

    def require_memory(self, work: str, need: int, *, at_most: int = 0, kept: int = 0, here: bool = False) -> None:
        """Refuse now what `--memory` would not allow later.

        `need` is the largest job's, and `at_most` what a later round may turn out to need. `kept` stays taken until the
        command ends. Work that is done `here`, as running a model is, must also fit in what is free on the device.
        """
        self.budget.keep(kept)
        if not here:
            self._require_for_job(work, need, at_most)
            return
        foreseen, self._foreseen = self._foreseen, 0
        self.budget.require(max(need, foreseen), work, at_most)
        if lack := lack_of_free_memory(kept + need, self.device):
            raise RegraftError(f"{work} would not fit: that needs {wording.size(kept + need)} of memory, and {lack}")

    def foresee_memory(self, work: str, need: int) -> None:
        """For jobs that follow a fit. The fit's own check counts them, so that a refusal names one size for both."""
        if self._cluster:
            self._require_for_job(work, need)
        else:
            self._foreseen = need

    def has_memory(self, need: int) -> bool:
        """Whether this process can take that much more."""
        return self.budget.fits(need) and not lack_of_free_memory(need, self.device)

    def _require_for_job(self, work: str, need: int, at_most: int = 0) -> None:
        if self._cluster and need > self._cluster.most_memory:
            most = wording.size(self._cluster.most_memory)
            raise RegraftError(f"{work} needs {wording.size(need)} of memory, and the largest Ray node has {most}.")
        if self.budget.is_given or not self._cluster:
            self.budget.require(need, work, at_most)

    def run(self, title: str | None, jobs: Sequence[Job[_T]], *, here: bool = False) -> list[_T]:
        """One round. The results are in the order of the jobs, and the first job to fail ends it.

        `here` keeps the jobs in this process and out of the journal: their results are the weights themselves.
        """
        if not jobs:
            return []
        distinct = dict.fromkeys(jobs)
        cluster, journal = (None, None) if here else (self._cluster, self._journal)
        # A planner may have to hash or compare before it knows its need, and only it can name a size that will do.
        if (need := max(job.need for job in distinct)) > ANY_STREAMING:
            self._require_for_job(title or "Reading the weights", need)
        self._is_tight = not self.budget.fits(self.workers * max(job.need + job.prefers for job in distinct))
        if self._is_tight:
            release_buffers()
            return_freed_memory()
        if cluster:
            cluster.require_visible(file for job in distinct for file in job.files)
        results = {job: self._absorb(outcome) for job, outcome in self._recall(journal, list(distinct)).items()}
        waiting = deque(job for job in distinct if job not in results)
        futures: dict[Future[Outcome[_T]], Job[_T]] = {}
        finished: SimpleQueue[Future[Outcome[_T]]] = SimpleQueue()
        most_queued = len(waiting) if cluster else _QUEUED_PER_WORKER * self.workers
        try:
            with progress.steps(title, sum(job.nbytes for job in waiting), in_bytes=True) as step:
                while waiting or futures:
                    while waiting and len(futures) < most_queued:
                        job = waiting.popleft()
                        futures[future := self._start(job, cluster, here)] = job
                        future.add_done_callback(finished.put)
                    outcome = (future := finished.get()).result()
                    job = futures.pop(future)
                    if journal:
                        journal.record(job, self._jobs_device, outcome)
                    results[job] = self._absorb(outcome)
                    step(job.nbytes)
        except RegraftError:
            # The caller may report this and go on, but by then no job of this round may still be writing.
            started = [future for future in futures if not future.cancel()]
            wait(started)
            for future in started:
                future.result()  # The earliest job's error, so that every run says the same.
            raise
        except BaseException:
            if cluster:
                cluster.end_round()
                cluster = None
            self.close()
            raise
        finally:
            if cluster:
                cluster.end_round()
        return [results[job] for job in jobs]

    def remembered(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """The result of work that is no job, such as running a model, through the journal. `key` must decide it."""
        job = Job(execute, (key,), 0)
        if recalled := self._recall(self._journal, [job]):
            return cast(_T, recalled[job].result)
        result = compute()
        if self._journal:
            self._journal.record(job, self._jobs_device, Outcome(result, {}, []))
        return result

    def run_keyed(self, title: str, jobs: Mapping[_Key, Job[_T]]) -> dict[_Key, _T]:
        return dict(zip(jobs, self.run(title, list(jobs.values())), strict=True))

    @contextmanager
    def ahead(self, jobs: Iterable[Job[Any]]) -> Iterator[None]:
        """Start on jobs that a later round will probably ask for, while the caller spends seconds on imports.

        A job that is never asked for has no effect, even if it fails.
        """
        waiting = (job for job in jobs if self.budget.fits(self.workers * (job.need + job.prefers)))
        lock, over = threading.Lock(), threading.Event()

        def work() -> None:
            while True:
                with lock:
                    if over.is_set() or (job := next(waiting, None)) is None:
                        return
                    future = self._started[job] = Future()
                    future.set_running_or_notify_cancel()
                try:
                    future.set_result(self._execute(job, self._jobs_device))
                except BaseException as error:
                    future.set_exception(error)

        # An import holds the interpreter lock, for which a job would by default wait 5 ms after every tensor operation.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
        for _ in range(0 if self._cluster or devices.takes_turns(self.device) else self.workers - 1):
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

    def _absorb(self, outcome: Outcome[_T]) -> _T:
        self.ledger.update(outcome.hashed)
        self._fell_back += outcome.fell_back
        if outcome.node:
            self._nodes[outcome.node] += 1
        return outcome.result

    def _recall(self, journal: Journal | None, jobs: list[Job[_T]]) -> dict[Job[_T], Outcome[_T]]:
        if journal is None or not journal.stage.target.resume:
            return {}
        recalled = self._pool.map(lambda job: journal.recall(job, self._jobs_device), jobs)
        outcomes = {job: outcome for job, outcome in zip(jobs, recalled, strict=True) if outcome}
        self._resumed += len(outcomes)
        return outcomes

    def _start(self, job: Job[_T], cluster: Cluster | None, here: bool) -> Future[Outcome[_T]]:
        if cluster:
            return cluster.submit(job, self._jobs_device)
        device = self.device if here and self._jobs_device else self._jobs_device
        return self._started.pop(job, None) or self._pool.submit(self._execute, job, device)

    def _execute(self, job: Job[_T], device: str | None) -> Outcome[_T]:
        frugal = not self.budget.fits(job.need + job.prefers)
        with self.budget.admit(job.need if frugal else job.need + job.prefers):
            outcome = execute(job, device, self.ledger, self._stop, frugal=frugal)
            if self._is_tight:  # What an idle thread keeps would be on top of what the budget counts.
                release_buffers(threading.get_ident())
                return_freed_memory()
        self.ledger.update(outcome.hashed)
        return outcome
