"""An output is whole or absent, costs the user no file, and can be checked against its receipt."""

import errno
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import regraft
from regraft import RegraftError
from regraft.checkpoint.staging import Stage, Target, staged
from regraft.formats.container import Slot
from support import tiny


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


class TestTargets:
    @pytest.mark.parametrize("spelling", ["base", "link", "base/../base", ".", "base/inside", "link/inside", "adapter"])
    def test_an_input_is_never_written(self, spelling, base, adapter, tmp_path):
        (tmp_path / "link").symlink_to(base)
        before = tiny.snapshot(tmp_path)
        with pytest.raises(RegraftError, match="the input"):
            regraft.apply(base, adapter, tmp_path / spelling, overwrite=True)
        assert tiny.snapshot(tmp_path) == before

    def test_a_folder_that_an_inputs_links_point_into(self, base, adapter, out, tmp_path):
        regraft.apply(base, adapter, out)
        (base / "model.safetensors").unlink()
        (base / "model.safetensors").symlink_to(out / "model.safetensors")
        with pytest.raises(RegraftError, match="holds the input"):
            regraft.apply(base, adapter, out, overwrite=True)

    def test_only_an_earlier_output_is_overwritten(self, base, adapter, out):
        out.mkdir()
        regraft.apply(base, adapter, out)
        with pytest.raises(RegraftError, match="Pass --overwrite"):
            regraft.apply(base, adapter, out)
        (out / "regraft.json").rename(out / "thesis.txt")
        with pytest.raises(RegraftError, match="not a regraft output"):
            regraft.apply(base, adapter, out, overwrite=True)
        with pytest.raises(RegraftError, match="is a file"):
            regraft.apply(base, adapter, out / "thesis.txt", overwrite=True)

    def test_nothing_of_the_old_output_is_left(self, base, adapter, out):
        regraft.apply(base, adapter, out)
        regraft.apply(base, adapter, out, scale=0, shard_size="30KB", overwrite=True)
        assert not (out / "model.safetensors").exists()
        tiny.assert_same_outputs(tiny.load(out), tiny.load(base))

    def test_two_runs_cannot_share_a_target(self, base, adapter, out):
        with staged(Target.checked(out, [], overwrite=False)) as stage:
            with pytest.raises(RegraftError, match="Another regraft run"):
                regraft.apply(base, adapter, out)
            assert stage.output.is_dir()


class TestTheUsersFilesInAnOutput:
    THEIRS = (".git/HEAD", ".git/objects/ab/cd", "evals.csv", "1_Pooling/notes.txt", "mine.safetensors", "README.md")

    @pytest.fixture
    def theirs(self, base, adapter, out):
        (base / "1_Pooling").mkdir()
        (base / "1_Pooling/config.json").write_text("{}")
        regraft.apply(base, adapter, out)
        for name in self.THEIRS:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_text(name)
        (out / "link").symlink_to("nowhere")
        (out / "empty").mkdir()

    def assert_kept(self, out):
        assert [(out / name).read_text() for name in self.THEIRS] == list(self.THEIRS)
        assert ((out / "link").readlink().name, (out / "empty").is_dir()) == ("nowhere", True)

    @pytest.mark.parametrize("has_hard_links", [True, False])
    def test_they_are_kept(self, has_hard_links, theirs, base, adapter, out, monkeypatch):
        def unsupported(*_):
            raise OSError(errno.EPERM, "Operation not permitted")

        if not has_hard_links:
            monkeypatch.setattr(Path, "hardlink_to", unsupported)
        shutil.rmtree(base / "1_Pooling")
        result = regraft.apply(base, adapter, out, scale=0, shard_size="30KB", overwrite=True)
        self.assert_kept(out)
        assert not (out / "model.safetensors").exists()
        assert names_in(out / "1_Pooling") == ["notes.txt"]
        tiny.assert_same_outputs(tiny.load(out), tiny.load(base))
        assert "evals.csv" in " ".join(result.notes)
        assert "evals.csv" not in (out / "regraft.json").read_text()

    @pytest.mark.parametrize("dry_run", [False, True])
    def test_one_that_the_output_would_replace_is_refused(self, dry_run, theirs, base, tuned, out):
        before = tiny.snapshot(out)
        with pytest.raises(RegraftError, match=r"would replace README\.md"):
            regraft.merge([base, tuned], out, overwrite=True, dry_run=dry_run)
        assert tiny.snapshot(out) == before

    def test_a_receipt_that_lists_nothing_readable_is_refused(self, theirs, base, adapter, out):
        (out / "regraft.json").write_text("{")
        with pytest.raises(RegraftError, match="cannot tell its own files"):
            regraft.apply(base, adapter, out, overwrite=True)

    @pytest.mark.parametrize("renames", range(4))
    def test_a_death_at_any_step_loses_none(self, renames, theirs, base, adapter, out, monkeypatch):
        """A process that is killed clears nothing up."""
        rename, left = Path.rename, iter(range(renames))

        def dying(path, place):
            if next(left, None) is None:
                patch.setattr(Stage, "clear", lambda *_, **__: None)
                raise KeyboardInterrupt
            return rename(path, place)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "rename", dying)
            regraft.apply(base, adapter, out, scale=2, overwrite=True)
        assert out.exists() == (renames != 1)
        if out.exists():
            self.assert_kept(out)
            assert all(fault.endswith("is not in the receipt.") for fault in regraft.verify(out).faults)
        regraft.apply(base, adapter, out, scale=2, overwrite=True, resume=True)
        self.assert_kept(out)
        assert names_in(out.parent) == ["adapter", "base", "out"]


class TestInterruptions:
    @pytest.mark.parametrize(
        ("failure", "raised"),
        [(OSError(errno.ENOSPC, "No space left on device"), RegraftError), (KeyboardInterrupt(), KeyboardInterrupt)],
    )
    def test_a_failure_half_way_leaves_the_previous_output(self, failure, raised, base, adapter, out, monkeypatch):
        regraft.apply(base, adapter, out)
        before, write, calls = tiny.snapshot(out), Slot.write, iter(range(10))

        def failing(*arguments):
            if next(calls, None) is None:
                raise failure
            write(*arguments)

        monkeypatch.setattr(Slot, "write", failing)
        with pytest.raises(raised, match="the disk is full" if raised is RegraftError else None):
            regraft.apply(base, adapter, out, scale=2, overwrite=True)
        assert tiny.snapshot(out) == before
        if raised is KeyboardInterrupt:  # Any finished jobs are kept for --resume, until the next run.
            monkeypatch.setattr(Slot, "write", write)
            regraft.apply(base, adapter, out, overwrite=True)
        assert names_in(out.parent) == ["adapter", "base", "out"]

    def test_too_little_space_is_found_before_writing(self, base, adapter, out, monkeypatch):
        usage = shutil.disk_usage(base)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(RegraftError, match="its disk has 1 KB free"):
            regraft.apply(base, adapter, out)

    def test_kill_9_half_way(self, base, adapter, out):
        script = (
            "import os, signal, sys, regraft; from regraft.formats.container import Slot; "
            "Slot.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL); regraft.apply(*sys.argv[1:])"
        )
        assert subprocess.run([sys.executable, "-c", script, base, adapter, out]).returncode == -9
        assert names_in(out.parent) == [".out.regraft-staging", "adapter", "base"]
        regraft.apply(base, adapter, out)
        assert names_in(out.parent) == ["adapter", "base", "out"]
        assert regraft.verify(out).ok

    def test_a_death_between_the_two_renames_loses_nothing(self, base, adapter, out):
        regraft.apply(base, adapter, out)
        before = tiny.snapshot(out)
        (out.parent / ".out.regraft-staging").mkdir()
        out.rename(out.parent / ".out.regraft-staging" / "previous")
        with pytest.raises(RegraftError, match="already exists"):
            regraft.apply(base, adapter, out)
        assert tiny.snapshot(out) == before

    def test_an_input_that_changes_under_the_run(self, base, adapter, out, monkeypatch):
        write = Slot.write
        monkeypatch.setattr(Slot, "write", lambda *args: (write(*args), (base / "model.safetensors").touch()))
        with pytest.raises(RegraftError, match="changed while it was being read"):
            regraft.apply(base, adapter, out, workers=1)
        assert not out.exists()


class TestRepeatability:
    @pytest.fixture
    def wide(self, tmp_path):
        """Large enough for several blocks, the compiled loop, and BLAS to use threads if it is allowed to."""
        settings = {"hidden_size": 1024, "intermediate_size": 1536, "num_hidden_layers": 1}
        base = tiny.save(tiny.build(**settings).bfloat16(), tmp_path / "base")
        return base, tiny.save(tiny.plant(tiny.build(**settings), "mlp", rank=8).bfloat16(), tmp_path / "tuned")

    def test_any_number_of_workers_and_threads_gives_the_same_bytes(self, wide, tmp_path):
        base, tuned = wide
        threads, written = torch.get_num_threads(), []
        try:
            for workers in (1, 3):
                torch.set_num_threads(workers)
                adapter, merged = tmp_path / f"adapter{workers}", tmp_path / f"merged{workers}"
                assert regraft.extract(base, tuned, adapter, workers=workers).rank == 8
                regraft.apply(base, adapter, merged, workers=workers)
                assert torch.get_num_threads() == workers
                written.append([next(folder.glob("*.safetensors")).read_bytes() for folder in (adapter, merged)])
        finally:
            torch.set_num_threads(threads)
        assert written[0] == written[1]

    def test_a_difference_too_large_to_keep_gives_the_same_bytes(self, wide, tmp_path, monkeypatch):
        regraft.extract(*wide, tmp_path / "kept")
        monkeypatch.setattr("regraft.delta.difference.KEPT_ELEMENTS", 0)
        regraft.extract(*wide, tmp_path / "streamed")
        torch.testing.assert_close(*(tiny.tensors_in(tmp_path / name) for name in ("kept", "streamed")), atol=0, rtol=0)

    def test_torchs_default_dtype_has_no_effect(self, wide, tmp_path):
        regraft.extract(*wide, tmp_path / "usual", exact=True)
        torch.set_default_dtype(torch.bfloat16)
        try:
            regraft.extract(*wide, tmp_path / "other", exact=True, workers=1)
        finally:
            torch.set_default_dtype(torch.float32)
        assert (
            tiny.read_json(tmp_path / "usual/regraft.json")["files"]
            == tiny.read_json(tmp_path / "other/regraft.json")["files"]
        )

    def test_the_callers_random_state_is_left_alone(self, base, tuned, out):
        state = torch.get_rng_state()
        regraft.extract(base, tuned, out)
        assert torch.get_rng_state().equal(state)

    def test_a_gpu_agrees_with_the_cpu(self, wide, gpu, tmp_path):
        on_gpu, on_cpu = (regraft.extract(*wide, tmp_path / device, device=device) for device in (gpu, "cpu"))
        assert (on_gpu.rank, on_gpu.error) == (on_cpu.rank, pytest.approx(on_cpu.error, rel=1e-3))


class TestVerify:
    @pytest.fixture
    def merged(self, base, adapter, out):
        regraft.apply(base, adapter, out)
        return out

    @pytest.mark.parametrize(
        ("damage", "fault"),
        [
            (lambda out: tiny.edit_tensors(out, lambda own: own["lm_head.weight"][3, 3].neg_()), "in lm_head.weight"),
            (lambda out: tiny.edit_tensors(out, lambda own: own["lm_head.weight"].fill_(torch.nan)), "in lm_head"),
            (lambda out: (out / "model.safetensors").write_bytes(bytes(4)), "model.safetensors is truncated"),
            (lambda out: (out / "model.safetensors").unlink(), "model.safetensors is missing"),
            (lambda out: tiny.edit_json(out / "config.json", eos_token_id=5), "config.json has changed"),
            (lambda out: (out / "pytorch_model.bin").touch(), "pytorch_model.bin is not in the receipt"),
        ],
    )
    def test_damage_is_named(self, damage, fault, merged):
        damage(merged)
        result = regraft.verify(merged)
        assert not result.ok
        assert len(result.faults) == 1
        assert fault in result.faults[0]

    def test_a_copy_needs_nothing_but_itself(self, merged, base, adapter, tmp_path):
        moved = shutil.copytree(merged, tmp_path / "moved")
        for folder in (merged, base, adapter):
            shutil.rmtree(folder)
        (moved / "report.html").touch()
        (moved / ".DS_Store").touch()
        assert regraft.verify(moved).ok

    def test_inputs_in_any_order(self, merged, base, adapter, tuned):
        assert regraft.verify(merged, [adapter, base]).inputs == {str(adapter): "adapter", str(base): "base"}
        (fault,) = regraft.verify(merged, [tuned]).faults
        assert "is not the base input" in fault
        assert "q_proj" in fault

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"version": 99}, "Upgrade regraft"),
            ({"files": 3}, "files: Input should be"),
            ({"files": {"../base/config.json": {"size": 1, "digest": "00"}}}, "not inside its folder"),
        ],
    )
    def test_a_receipt_that_cannot_be_trusted(self, fields, message, merged):
        tiny.edit_json(merged / "regraft.json", **fields)
        with pytest.raises(RegraftError, match=message):
            regraft.verify(merged)

    def test_a_folder_without_a_receipt(self, base):
        with pytest.raises(RegraftError, match=r"has no regraft\.json"):
            regraft.verify(base)
