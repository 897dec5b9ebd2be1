"""Jobs as Ray tasks. Ray places and retries them; the workers read and write shared storage themselves."""

import logging
import os
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft import wording
from regraft.engine import devices
from regraft.engine.job import Job, Outcome, execute
from regraft.errors import RegraftError, refuse_if
from regraft.tensors.value import File
from regraft.version import __version__

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise RegraftError("--ray needs Ray. Install it with: pip install 'regraft[ray]'") from None

_RETRIES = 5


class Cluster:
    def __init__(self, address: str, workers: int) -> None:
        """`workers` counts only for a cluster that is started here."""
        self._is_ours = not ray.is_initialized()
        if self._is_ours:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            # Jobs pass each other no data, so the least store that Ray allows is enough.
            local: dict[str, Any] = {
                "num_cpus": workers,
                "include_dashboard": False,
                "object_store_memory": 100_000_000,
            }
            try:
                ray.init(
                    address, logging_level=logging.ERROR, log_to_driver=False, **local if address == "local" else {}
                )
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise RegraftError(f"No Ray cluster answers at {address}: {error}") from error
        self._cpu_task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run)
        # A process keeps to the GPU that it first used, so each task needs a new one. Ray takes that only from here.
        self._gpu_task = ray.remote(num_cpus=1, num_gpus=1, max_calls=1, max_retries=_RETRIES)(_run_on_gpu)
        self._largest = self.most_memory
        self._pending: list[Any] = []
        self._seen: set[File] = set()

    @property
    def has_gpu(self) -> bool:
        return any(node["Resources"].get("GPU") for node in self._nodes())

    @property
    def most_memory(self) -> int:
        return int(max(node["Resources"].get("memory", 0) for node in self._nodes()))

    def require_visible(self, files: Iterable[File]) -> None:
        """Every node that can run a job must see these files as this process does."""
        if not (unseen := set(files) - self._seen):
            return
        expected = {str(file.path): (file.size, file.modified) for file in unseen}
        nodes, look = self._nodes(), ray.remote(num_cpus=0)(_look)
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        answers = [look.options(scheduling_strategy=place).remote(expected) for place in places]
        problems = []
        for node, answer in zip(nodes, answers, strict=True):
            try:
                version, absent = ray.get(answer)
            except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
                continue  # It has left the cluster.
            except ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                problems.append(f"{node['NodeName']} cannot run regraft ({cause}). Install it there.")
                continue
            if version != __version__:
                problems.append(f"{node['NodeName']} has regraft {version}, not {__version__}.")
            if absent:
                problems.append(
                    f"{node['NodeName']} cannot see {wording.listing(absent, 3)}. Use storage that all share."
                )
        refuse_if(problems, "The Ray cluster cannot do this work")
        self._seen |= unseen

    def submit(self, job: Job[Any], device: str | None) -> Future[Outcome[Any]]:
        function = self._gpu_task if device == "cuda" else self._cpu_task
        task = function.options(memory=min(job.need + job.prefers, self._largest)).remote(job, device)
        self._pending.append(task)
        future: Future[Outcome[Any]] = Future()

        def settle(done: Future[Outcome[Any] | Exception]) -> None:
            if not future.set_running_or_notify_cancel():
                return
            answer = done.exception() or done.result()
            if isinstance(answer, Outcome):
                future.set_result(answer)
            elif isinstance(answer, ray.exceptions.RayError) and not isinstance(answer, ray.exceptions.RayTaskError):
                future.set_exception(RegraftError(f"Ray gave up on a job: {answer}"))
            else:
                future.set_exception(answer)

        task.future().add_done_callback(settle)
        return future

    def end_round(self) -> None:
        """Withdraw the tasks that are left, and wait until none can write."""
        if left := ray.wait(self._pending, num_returns=len(self._pending), timeout=0)[1] if self._pending else []:
            for task in left:
                ray.cancel(task)
            ray.wait(left, num_returns=len(left), timeout=30)
        self._pending.clear()

    def close(self) -> None:
        if self._is_ours:
            ray.shutdown()

    def _nodes(self) -> list[dict[str, Any]]:
        if nodes := [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]:
            return nodes
        raise RegraftError("The Ray cluster has no node with a CPU to run jobs on.")


def _run(job: Job[Any], device: str | None) -> Outcome[Any] | Exception:
    try:
        outcome = execute(job, device)
    except (RegraftError, OSError) as error:
        return error  # Raised, it would reach the user inside Ray's traceback.
    return replace(outcome, node=ray.get_runtime_context().get_node_id()[:8])


def _run_on_gpu(job: Job[Any], device: str | None) -> Outcome[Any] | Exception:
    with devices.full_precision():
        return _run(job, device)


def _look(expected: dict[str, tuple[int, int]]) -> tuple[str, list[str]]:
    def is_there(path: Path, size: int, modified: int) -> bool:
        return path.is_file() and File.at(path, "") == File(path, "", size, modified)

    return __version__, sorted(name for name, status in expected.items() if not is_there(Path(name), *status))
