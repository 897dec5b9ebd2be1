"""The same bytes whatever the workers, the memory, the cluster or the interruptions."""

import contextlib
import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import regraft
from regraft import RegraftError
from regraft.engine import memory
from regraft.engine.job import Job, execute
from regraft.engine.journal import Journal
from regraft.engine.runner import Runner
from regraft.formats.container import Slot
from support import ggufs, tiny
from support.cli import named_size

LARGE = {"hidden_size": 256, "intermediate_size": 4500, "num_hidden_layers": 2}
DARE = {"method": "dare_ties", "parameters": ["density=0.4"]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Their larger tensors have several blocks."""
    folder = tmp_path_factory.mktemp("large")
    tiny.save(tiny.build(**LARGE).bfloat16(), folder / "base")
    for seed, name in enumerate("ab"):
        tiny.save(tiny.plant(tiny.build(**LARGE), "_proj", size=0.002, seed=seed).bfloat16(), folder / name)
    regraft.extract(folder / "base", folder / "a", folder / "lora")
    return folder


@pytest.fixture(scope="module")
def operations(models):
    return {
        "merge": partial(regraft.merge, [models / "a", models / "b"], base=models / "base", **DARE),
        "extract": partial(regraft.extract, models / "base", models / "a"),
        "apply": partial(regraft.apply, models / "base", models / "lora"),
    }


@pytest.fixture(scope="module")
def expected(operations, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    for name, operation in operations.items():
        operation(folder / name, workers=1)
    return folder


def execution_of(folder):
    return tiny.read_json(folder / "regraft.json")["execution"]


def most_at_once(runner, holds=0):
    running, seen = set(), []

    def work(reader, number):
        running.add(number)
        time.sleep(0.02)
        seen.append(len(running))
        running.remove(number)

    runner.run("", [Job(work, (number,), 0, holds=holds) for number in range(8)])
    return max(seen)


every_operation = pytest.mark.parametrize("name", ["merge", "extract", "apply"])


class TestMemory:
    @every_operation
    def test_the_size_that_a_refusal_names_gives_the_same_bytes(self, name, operations, expected, out):
        with pytest.raises(RegraftError, match="Run it with --memory") as refusal:
            operations[name](out, memory="100MB")
        assert not list(out.parent.iterdir())
        operations[name](out, workers=2, memory=named_size(refusal.value))
        tiny.assert_same_bits(out, expected / name)

    def test_a_difference_that_is_not_kept_gives_the_same_bytes(
        self, operations, expected, base, tuned, out, monkeypatch
    ):
        regraft.extract(base, tuned, out.with_name("roomy"), exact=True)
        monkeypatch.setattr("regraft.engine.runner.execute", lambda *given, frugal: execute(*given, frugal=True))
        regraft.extract(base, tuned, out.with_name("tight"), exact=True)
        tiny.assert_same_bits(out.with_name("tight"), out.with_name("roomy"))
        operations["extract"](out)
        tiny.assert_same_bits(out, expected / "extract")

    def test_jobs_are_admitted_by_their_need(self):
        with Runner(4, "450MB") as runner:
            assert most_at_once(runner, holds=100_000_000) == 2

    @pytest.mark.parametrize(
        ("line", "file"), [("0::/pod/job", "pod/memory.max"), ("7:memory:/job", "memory/job/memory.limit_in_bytes")]
    )
    def test_the_default_is_the_containers_limit(self, tmp_path, line, file):
        for name, content in (("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "1234567\n")):
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(content)
        assert memory.machine_memory(tmp_path) == 1234567


class TestDevices:
    @pytest.mark.parametrize(
        "error",
        [
            torch.OutOfMemoryError("CUDA out of memory."),
            NotImplementedError("The operator aten::linalg_eigh is not implemented for the MPS device."),
            TypeError("Cannot convert a MPS Tensor to float64 dtype"),
        ],
    )
    def test_a_job_that_is_beyond_the_device_runs_on_the_cpu(self, error):
        def work(reader):
            if reader.device != "cpu":
                raise error
            return "done"

        with Runner(1) as runner:
            runner._jobs_device = "cuda"
            assert runner.run("", [Job(work, (), 0)]) == ["done"]
            assert runner.execution.retried_on_cpu == 1

    def test_another_error_is_not_hidden_by_a_retry(self):
        def work(reader):
            return 1 / (reader.device == "cpu")

        with pytest.raises(ZeroDivisionError), Runner(1) as runner:
            runner._jobs_device = "cuda"
            runner.run("", [Job(work, (), 0)])

    def test_running_out_of_memory_between_jobs_is_a_plain_error(self):
        with pytest.raises(RegraftError, match=r"cuda ran out of memory\. Use --device cpu"), Runner(1) as runner:
            runner.device = "cuda"
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def test_jobs_take_turns_on_mps(self):
        with Runner(4) as runner:
            runner._jobs_device = "mps"
            assert most_at_once(runner) == 1

    def test_masks_are_the_same_on_a_gpu(self, operations, gpu, out):
        for device in (gpu, "cpu"):
            operations["merge"](out.with_name(device), device=device)
        torch.testing.assert_close(tiny.tensors_in(out.with_name(gpu)), tiny.tensors_in(out.with_name("cpu")))


class TestResume:
    @every_operation
    def test_finished_jobs_are_not_repeated(self, name, operations, expected, out, monkeypatch):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("regraft.checkpoint.staging.Stage.publish", tiny.ctrl_c)
            operations[name](out)
        assert not out.exists()
        monkeypatch.setattr(Slot, "write", lambda *_: pytest.fail("a finished job ran again"))
        operations[name](out, resume=True)
        tiny.assert_same_bits(out, expected / name)
        assert execution_of(out)["resumed"]
        assert regraft.verify(out).ok
        assert list(out.parent.iterdir()) == [out]

    @pytest.mark.parametrize("change", ["option", "input", "staged bytes"])
    def test_what_has_changed_is_done_again(self, change, base, tuned, out, monkeypatch, tmp_path):
        record = Journal.record
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Journal, "record", lambda *given: tiny.ctrl_c(record(*given)))
            regraft.merge([base, tuned], out, workers=1)
        if change == "input":
            tiny.save(tiny.build(seed=5), tuned)
        if change == "staged bytes":
            (file,) = tmp_path.glob(".out*/*/model.safetensors")
            file.write_bytes(bytes(file.stat().st_size))
        weights = [1, 3] if change == "option" else None
        regraft.merge([base, tuned], out, weights=weights, resume=True)
        regraft.merge([base, tuned], tmp_path / "fresh", weights=weights)
        tiny.assert_same_bits(out, tmp_path / "fresh")

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
    def test_kill_9_at_20_random_moments(self, models, operations, out):
        operations["merge"](expected := out.with_name("expected"), device="cpu")
        # Each run is a fork of one process that has done its imports, so that every kill lands in the work.
        script = """if True:
            import os, sys, regraft.commands.merge, regraft.merging.kernels.task_vectors, regraft.merging.kernels.top_k
            for line in sys.stdin:
                if not (child := os.fork()):
                    print(os.getpid(), flush=True)
                    regraft.merge(["a", "b"], sys.argv[1], base="base", method="dare_ties",
                                  parameters=["density=0.4"], device="cpu", resume=True)
                    os._exit(0)
                print(os.waitpid(child, 0)[1], flush=True)
        """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": models}
        with subprocess.Popen([sys.executable, "-c", script, out], **pipes) as parent:

            def kill(child):
                with contextlib.suppress(ProcessLookupError):  # It has just finished.
                    os.kill(child, signal.SIGKILL)

            def run(kill_after=None):
                print(file=parent.stdin, flush=True)
                child, start = int(parent.stdout.readline()), time.monotonic()
                timer = threading.Timer(kill_after or 600, kill, [child])
                timer.start()
                status = int(parent.stdout.readline())
                timer.cancel()
                return status, time.monotonic() - start

            chooser, kills, (_, seconds) = random.Random(0), 0, run()
            while kills < 20:
                shutil.rmtree(out)
                status, taken = run(chooser.uniform(0.05, 1) * seconds)
                assert status in (0, signal.SIGKILL)
                kills, seconds = kills + bool(status), seconds if status else taken
                assert not out.exists() or regraft.verify(out).ok
                assert run()[0] == 0
                tiny.assert_same_bits(out, expected)
                assert not list(out.parent.glob(".*"))
            parent.stdin.close()


def test_a_full_disk_leaves_the_previous_output_whole(base, tuned, out, monkeypatch):
    regraft.merge([base, tuned], out)
    before = tiny.snapshot(out)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Slot, "write", full)
    with pytest.raises(RegraftError, match="the disk is full"):
        regraft.merge([base, tuned], out, weights=[1, 2], overwrite=True)
    assert tiny.snapshot(out) == before
    assert not list(out.parent.glob(".*"))


class TestRay:
    @pytest.fixture(scope="class")
    @classmethod
    def address(cls):
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 100_000_000}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
        ray.init(cluster.address, log_to_driver=False)
        assert len(ray.nodes()) == 2
        yield cluster.address
        ray.shutdown()
        cluster.shutdown()

    @every_operation
    def test_two_nodes_give_the_same_bytes(self, name, address, operations, expected, out):
        operations[name](out, ray=address)
        tiny.assert_same_bits(out, expected / name)
        assert execution_of(out)["nodes"]
        assert regraft.verify(out).ok

    @pytest.mark.parametrize("command", ["merge", "quantize"])
    def test_a_fit_generates_and_solves_on_the_nodes(self, command, address, tmp_path, out, monkeypatch):
        first, second = (ggufs.save(ggufs.build("mixtral", seed=seed), tmp_path / str(seed)) for seed in (0, 1))
        fitting = partial(regraft.quantize, first, to="Q4_0", text="self", max_tokens=900)
        if command == "merge":
            fitting = partial(regraft.merge, [first, second], text=["self"] * 2, max_tokens=900, fit="layers", trials=1)
        wanted = fitting(output=tmp_path / "here").fit
        for on_the_driver in ("models.running.generation.decode", "fitting.hessians.Hessian.add"):
            monkeypatch.setattr(f"regraft.{on_the_driver}", None)
        given = fitting(output=out, ray=address).fit
        assert given.texts[0].tokens == wanted.texts[0].tokens
        assert given.final.divergence == pytest.approx(wanted.final.divergence, rel=0.02)
        assert given.final.name in ("layers", "gptq")
        assert len(execution_of(out)["nodes"]) == 2

    def test_a_worker_is_killed_in_mid_run(self, address, models, out, tmp_path):
        marker = tmp_path / "killed"

        @regraft.merge_method(elementwise=True)
        def fragile(models):
            if os.getpid() != driver and not marker.exists() and len(models[0]) > 1_000_000:
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return (models[0] + models[1]) / 2

        driver, pair = os.getpid(), [models / "a", models / "b"]
        regraft.merge(pair, out, method="fragile", ray=address)
        regraft.merge(pair, tmp_path / "here", method="fragile")
        assert marker.exists()
        assert execution_of(out)["nodes"]
        tiny.assert_same_bits(out, tmp_path / "here")

    @pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
    def test_a_path_that_workers_cannot_see(self, address, base, out):
        with (base / "model.safetensors").open("rb") as file:
            private = f"/proc/self/fd/{file.fileno()}"
            with pytest.raises(RegraftError, match=f"cannot see {private}"):
                regraft.merge([private, private], out, ray=address)

    def test_a_bad_value_reads_as_it_does_here(self, address, tmp_path, out):
        save_file({"w": torch.full((4,), torch.nan)}, tmp_path / "nan.safetensors")
        with pytest.raises(RegraftError, match=r"^w in .* holds NaN"):
            regraft.merge([tmp_path / "nan.safetensors"] * 2, out, ray=address)
