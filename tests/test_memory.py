"""A refusal for lack of memory comes before the work, and names a size under which the whole command runs."""

import re
from types import SimpleNamespace

import psutil
import pytest
import saes
import tiny
import torch
import vocabs

import regraft
from regraft import RegraftError
from regraft.models.running.footprint import require_free

COMMANDS = {
    "diff": lambda at, **more: regraft.diff(at.base, at.tuned, **more),
    "compare": lambda at, **more: regraft.compare(at.base, at.tuned, text=at.text, **more),
    "exact": lambda at, **more: regraft.extract(at.base, at.tuned, at.out, exact=True, **more),
    "budget": lambda at, **more: regraft.extract(at.base, at.tuned, at.out, budget="100KB", **more),
    "text": lambda at, **more: regraft.extract(at.base, at.tuned, at.out, rank=1, text=at.text, **more),
    "transplant": lambda at, **more: regraft.transplant(*at.pair, at.out, text=at.prose, force=True, **more),
    "audit": lambda at, **more: regraft.audit(*at.pair, at.grafted, text=at.prose, **more),
    "scan": lambda at, **more: regraft.sae_scan(at.base, at.sae, at.out, text=at.text, **more),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    pair = vocabs.pair(tmp_path_factory.mktemp("pair"))
    regraft.transplant(*pair, folder / "grafted", method="mean")
    return SimpleNamespace(
        base=saes.model_in(folder / "base"),
        tuned=saes.model_in(folder / "tuned", tiny.plant(tiny.build(), "q_proj")),
        text=tiny.write_rows(folder / "text.jsonl", tiny.sentences(120)),
        sae=saes.saelens(folder / "sae"),
        pair=pair,
        prose=vocabs.prose(folder / "prose"),
        grafted=folder / "grafted",
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_the_first_size_that_is_named_is_enough(name, inputs, out):
    inputs.out = out
    with pytest.raises(RegraftError, match="Run it with --memory") as refusal:
        COMMANDS[name](inputs, memory="1MB")
    assert not list(out.parent.iterdir())
    result = COMMANDS[name](inputs, memory=re.search(r"with --memory (\S+)\.", str(refusal.value))[1])
    assert "of memory" not in result.model_dump_json()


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
    runner = SimpleNamespace(device="cuda")
    require_free(runner, "model", 30_000_000)
    with pytest.raises(RegraftError, match=r"and 30(\.0)? MB of the GPU's is free\. Use --device cpu\.$"):
        require_free(runner, "model", 30_000_001)
