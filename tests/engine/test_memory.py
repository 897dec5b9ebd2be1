"""A refusal for lack of memory comes before the work, and names a size under which the whole command runs."""

import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import regraft
from regraft import RegraftError
from regraft.engine.memory import Budget, lack_of_free_memory
from regraft.options import parse_size
from support import saes, tiny, vocabs
from support.cli import named_size, run

COMMANDS = {
    "diff": lambda at, **more: regraft.diff(at.base, at.tuned, **more),
    "compare": lambda at, **more: regraft.compare(at.base, at.tuned, text=at.text, **more),
    "exact": lambda at, **more: regraft.extract(at.base, at.tuned, at.out, exact=True, **more),
    "budget": lambda at, **more: regraft.extract(at.base, at.tuned, at.out, budget="100KB", **more),
    "text": lambda at, **more: regraft.extract(at.base, at.tuned, at.out, rank=1, text=at.text, **more),
    "quantize": lambda at, **more: regraft.quantize(at.base, at.out, to="fp8", text=at.text, **more),
    "merge": lambda at, **more: regraft.merge([at.base, at.tuned], at.out, text=[at.text] * 2, trials=1, **more),
    "moe": lambda at, **more: regraft.moe(at.mixture, at.out, **more),
    "prune": lambda at, **more: regraft.prune(at.base, at.out, layers=1, text=at.text, **more),
    "transplant": lambda at, **more: regraft.transplant(*at.pair, at.out, text=at.prose, force=True, **more),
    "audit": lambda at, **more: regraft.audit(*at.pair, at.grafted, text=at.prose, **more),
    "scan": lambda at, **more: regraft.sae_scan(at.base, at.sae, at.out, text=at.text, **more),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    pair = vocabs.pair(tmp_path_factory.mktemp("pair"))
    regraft.transplant(*pair, folder / "grafted", method="mean")
    experts = [{"source_model": str(folder / name), "text": str(folder / "text.jsonl")} for name in ("base", "tuned")]
    return SimpleNamespace(
        base=saes.model_in(folder / "base"),
        tuned=saes.model_in(folder / "tuned", tiny.plant(tiny.build(), "q_proj")),
        mixture={"base_model": str(folder / "base"), "experts": experts},
        text=tiny.write_rows(folder / "text.jsonl", tiny.sentences(120)),
        sae=saes.saelens(folder / "sae"),
        pair=pair,
        prose=vocabs.prose(folder / "prose"),
        grafted=folder / "grafted",
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_no_later_step_refuses_the_first_size_that_is_named(name, inputs, out):
    inputs.out = out
    with pytest.raises(RegraftError, match="Run it with --memory") as refusal:
        COMMANDS[name](inputs, memory="1MB")
    assert not list(out.parent.iterdir())
    result = COMMANDS[name](inputs, memory=named_size(refusal.value))
    assert "of memory" not in result.model_dump_json()


# The child's own count, since the one that `wait4` gives starts from this process's.
MEASURED = """
import atexit, pathlib, regraft.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
regraft.cli.main()
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two models whose embeddings take 400 MB each, which is more than any estimate has to spare."""
    folder, rows, width = tmp_path_factory.mktemp("large"), 50_000, 2048
    for name, words in (("base", rows - 50), ("donor", rows)):
        model = tiny.build(hidden_size=width, head_dim=8, num_hidden_layers=1, tie_word_embeddings=True)
        tiny.save(tiny.tokenizer(words), tiny.save(model, folder / name))
        tiny.edit_json(folder / name / "config.json", vocab_size=rows)
        table = torch.rand(rows, width, generator=torch.Generator().manual_seed(words))
        tiny.edit_tensors(folder / name, lambda tensors, table=table: tensors | {vocabs.EMBEDDING: table})
    yield folder
    shutil.rmtree(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    "line",
    [
        "merge donor --base base --method ties --set density=0.5 --files-from donor",
        "transplant base donor --method nearest",
    ],
    ids=["merge", "transplant"],
)
def test_the_process_stays_within_the_size_that_is_named(line, large, device, monkeypatch):
    monkeypatch.chdir(large)
    device = device if device == "cuda" else "cpu"  # A simulated one does not reach another process.
    words = [*line.split(), "-o", "out", "--overwrite", "--device", device, "--workers", "4", "--memory"]
    size = named_size(run(*words, "1MB", status=2).stderr)
    status = subprocess.run([sys.executable, "-c", MEASURED, *words, size], capture_output=True, text=True, check=True)
    assert 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", status.stdout)[1]) <= parse_size(size, "--memory")


@pytest.mark.parametrize("name", ["compare", "text", "scan"])
def test_a_model_is_refused_when_too_little_is_free(name, inputs, out, monkeypatch):
    inputs.out, memory = out, psutil.virtual_memory()._replace(available=1_000_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(RegraftError, match=r"would not fit: that needs .* of memory, and 1(\.0+)? MB is free\.$"):
        COMMANDS[name](inputs)


def test_what_torch_holds_unused_counts_as_free_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10_000_000, 90_000_000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 50_000_000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 30_000_000)
    assert lack_of_free_memory(30_000_000, "cuda") is None
    assert re.fullmatch(r"30(\.0)? MB of the GPU's is free. Use --device cpu.", lack_of_free_memory(30_000_001, "cuda"))


@pytest.mark.parametrize(
    ("is_built", "device", "size"), [(False, "cpu", 520e6), (True, "cpu", 870e6), (True, "cuda", 1570e6)]
)
def test_cudas_libraries_count_against_the_memory(is_built, device, size, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    (budget := Budget(None)).count_torch(device)
    assert budget.taken == size


def test_work_that_generates_nothing_does_not_load_the_kernel_for_it(inputs, out):
    code = "import sys, regraft; base, tuned, text, out = sys.argv[1:]; regraft.extract(base, tuned, out); "
    code += "regraft.compare(base, tuned, text=text); assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, inputs.base, inputs.tuned, inputs.text, out], check=True)
