"""What every command gets from its workspace, and the values that the engine treats specially."""

import errno
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import regraft
from regraft import RegraftError
from regraft.checkpoint import sidefiles
from regraft.engine.job import Job
from regraft.engine.measuring import measured
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan
from regraft.formats.container import Slot
from regraft.formats.receipt import Entry
from regraft.results import Result
from regraft.tensors.derived import Resident, part_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Measured, Tiled, Value
from regraft.workspace import Workspace
from support import tiny
from support.cli import run

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def copy(model, out, keep=lambda name: True, rename=str, midway=lambda: None):
    with Workspace("copy", {}) as work:
        checkpoint = work.load(work.open_model("model", model))
        work.set_output(out)
        midway()
        tensors = {rename(name): value for name, value in checkpoint.tensors.items() if keep(name)}
        entries = [Entry(tensor=name, action="copied") for name in tensors]
        work.publish(Plan.for_model(tensors, checkpoint.files, 10**9), entries, Result(), {})


class TestAccount:
    def test_a_tensor_that_is_not_in_it_stops_the_run(self, base, out):
        with pytest.raises(RegraftError, match=r"what would become of model\.norm\.weight"):
            copy(base, out, keep=lambda name: name != "model.norm.weight")
        assert not out.exists()

    def test_a_renamed_tensor_is_listed_under_what_it_became(self, base, out):
        copy(base, out, rename=str.upper)
        account = tiny.read_json(out / "regraft.json")["account"]
        assert {entry["tensor"]: entry["sources"] for entry in account} == {
            name.upper(): [name] for name in tiny.tensors_in(base)
        }


class TestSideFiles:
    @pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json", "tokenizer_config.json"])
    @pytest.mark.parametrize(
        ("damage", "cause"),
        [(lambda _: "", "is empty"), (lambda text: text[:-9], "not valid JSON"), (lambda _: LFS_POINTER, "LFS")],
    )
    def test_a_damaged_one_is_refused_by_every_command(self, file, damage, cause, base, tuned, adapter, out):
        tiny.save(tiny.tokenizer(), base)
        (base / file).write_text(damage((base / file).read_text()))
        for command in (
            lambda: regraft.apply(base, adapter, out),
            lambda: regraft.merge([tuned, base], out),
            lambda: regraft.extract(base, tuned, out),
            lambda: regraft.adapter_bind(base, adapter, out),
            lambda: regraft.diff(tuned, base),
            lambda: regraft.compare(base, tuned),
            lambda: regraft.inspect(base),
            lambda: regraft.transplant(tuned, base, out),
        ):
            with pytest.raises(RegraftError, match=f"{file}.* {cause}"):
                command()
        assert not out.exists()

    def test_one_that_changes_during_the_run_is_refused(self, base, out):
        with pytest.raises(RegraftError, match=r"generation_config\.json .* changed while"):
            copy(base, out, midway=lambda: tiny.edit_json(base / "generation_config.json", temperature=2))
        assert not out.exists()

    @pytest.mark.parametrize("template", [["x"], 3, [{"name": "default"}]])
    def test_a_malformed_chat_template(self, template, base, tuned, out):
        tiny.edit_json(tiny.save(tiny.tokenizer(), base) / "tokenizer_config.json", chat_template=template)
        with pytest.raises(RegraftError, match=r"chat_template in tokenizer_config\.json .* must be a string"):
            regraft.merge([base, tuned], out)

    def test_infinity_is_equal_however_it_is_spelt(self, base, tuned, out):
        tiny.edit_json(base / "config.json", time_step_limit=[0.0, float("inf")], cap=float("inf"))
        spelt = {"__float__": "Infinity"}
        tiny.edit_json(tuned / "config.json", time_step_limit=[0.0, spelt], cap=spelt)
        assert not regraft.merge([base, tuned], out).warnings
        assert not regraft.diff(base, tuned).sides.config
        tiny.edit_json(tuned / "config.json", cap={"__float__": "-Infinity"})
        assert [change.field for change in regraft.diff(base, tuned).sides.config] == ["cap"]


class TestQuickRefusals:
    def test_more_layers_than_the_weights_could_hold(self, base, tuned):
        tiny.edit_json(base / "config.json", num_hidden_layers=2_000_000)
        with pytest.raises(RegraftError, match="num_hidden_layers 2,000,000, and its weights have only 21 tensors"):
            regraft.diff(base, tuned)

    def test_too_many_workers(self, base, tuned, out):
        assert "at most 4,096" in run("merge", base, tuned, "-o", out, "--workers", 10**9, status=2).stderr

    def test_a_full_temporary_folder(self, base, tuned, monkeypatch):
        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(sidefiles, "write_file", full)
        with pytest.raises(RegraftError, match=r"temporary folder .* No space left on device"):
            regraft.diff(base, tuned)

    @pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
    @pytest.mark.parametrize("options", [[], ["--json"]])
    def test_printing_to_a_full_disk(self, options, base):
        with open("/dev/full", "w") as full:  # noqa: PTH123
            command = [sys.executable, "-m", "regraft", "inspect", base, *options]
            done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        message = "error: regraft inspect finished, but its result could not be printed: No space left on device.\n"
        assert (done.returncode, done.stderr) == (2, message)

    @pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
    def test_a_path_that_is_not_utf8(self, base, tuned, out):
        odd = base.rename(base.with_name(os.fsdecode(b"caf\xe9")))
        assert "is not valid UTF-8" in run("merge", odd, tuned, "-o", out, "--json", status=2).stderr
        assert not out.exists()
        run("merge", odd, tuned, "-o", out)
        assert "is whole" in run("verify", out, odd).stdout

    @pytest.mark.parametrize("path", [r"C:\models\x", "C:/models/x", r"models\x", r"\\server\share\x"])
    def test_a_windows_path_is_no_hub_id(self, path):
        with pytest.raises(RegraftError, match="does not exist"):
            regraft.inspect(path)


def test_a_mark_of_direction_is_escaped(base):
    tiny.edit_tensors(base, lambda tensors: tensors | {"a\u202eb": torch.ones(1)})
    for printed in (run("inspect", base).stdout, as_json := run("inspect", base, "--json").stdout):
        assert "\u202e" not in printed
        assert r"a\u202eb" in printed
    assert "a\u202eb" in [tensor["name"] for tensor in json.loads(as_json)["tensors"]]


def test_overwriting_needs_no_is_mount(base, tuned, out, monkeypatch):
    """Python 3.11 raises this on Windows."""
    monkeypatch.setattr("pathlib.Path.is_mount", lambda _: pytest.fail("NotImplementedError"))
    for _ in range(2):
        regraft.merge([base, tuned], out, overwrite=True)


def test_products_keep_their_precision_and_the_callers_choice_comes_back():
    torch.set_float32_matmul_precision("high")
    try:
        with Runner(1) as runner:
            runner.use_torch("cpu")
            assert runner.run("", [Job(lambda _: torch.backends.cuda.matmul.fp32_precision, (), 0)]) == ["ieee"]
            assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("lost_writes", [1, 1000])
def test_what_other_machines_wrote_is_read_back(lost_writes, base, tuned, out, monkeypatch):
    regraft.merge([base, tuned], expected := out.with_name("expected"))
    write, losses = Slot.write, iter(range(lost_writes))
    monkeypatch.setattr(Runner, "is_distributed", True)
    monkeypatch.setattr(Slot, "write", lambda *given: write(*given) if next(losses, None) is None else None)
    if lost_writes > 1:
        with pytest.raises(RegraftError, match="does not read back"):
            regraft.merge([base, tuned], out)
    else:
        regraft.merge([base, tuned], out)
        tiny.assert_same_bits(out, expected)
        assert regraft.verify(out).ok


@dataclass(frozen=True)
class Counting(Tiled):
    size: int
    tiles_together: int
    as_array: bool

    tile = property(lambda self: self.size)
    segment = property(lambda self: self.size * self.tiles_together)

    def compute(self, reader, span):
        assert span.start % self.size == 0
        assert span.stop % self.size == 0 or span.stop == self.spec.numel
        assert span.start // self.segment == (span.stop - 1) // self.segment
        return (np.arange if self.as_array else torch.arange)(span.start, span.stop)


@given(st.integers(1, 9), st.integers(1, 4), st.booleans(), st.lists(st.integers(0, 50), min_size=2, max_size=2))
def test_any_span_of_a_tiled_value(size, together, as_array, ends):
    value, span = Counting(Spec("int64", (50,)), size, together, as_array), range(*sorted(ends))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regraft.tensors.value.BLOCK_ELEMENTS", 6)  # Some tiles are then larger than a block.
        assert value.read(Reader(), span).tolist() == list(span)
        assert value.read_raw(Reader(), span).view(np.int64).tolist() == list(span)


@dataclass(frozen=True)
class Centred(Measured):
    source: Value

    def measure(self, reader):
        return float(reader.whole(self.source).mean())

    def read(self, reader, span):
        return self.source.read(reader, span) - self.statistics_for(reader)


def test_a_value_reads_the_same_with_or_without_the_measuring_round():
    numbers = Resident.of(torch.arange(8.0) ** 2)
    half = part_of(Centred(numbers.spec, numbers), 0, [4])
    outer = Centred(half.spec, half)
    with Runner(1) as runner:
        ready = measured(runner, {"outer": outer})["outer"]
    assert (ready.source.whole.statistics, ready.statistics) == (17.5, -14.0)
    for value in (outer, ready):
        assert Reader().whole(value).tolist() == [-3.5, -2.5, 0.5, 5.5]
