"""Several files from one run, and what lies beside them."""

import re

import gguf
import numpy as np
import pytest
import torch
import yaml

import regraft
from regraft import RegraftError
from regraft.fitting import teachers
from regraft.formats.receipt import read_receipt
from regraft.quantizing import rounding
from support import ggufs, tiny, vocabs
from support.cli import run
from support.fits import watch_splits
from support.weights import WIDE

ROWS = [{"text": " ".join(vocabs.OLD_WORDS[at : at + 30])} for at in range(16)]
FITTING = {"text": ROWS, "no_self": True}


@pytest.fixture
def model(tmp_path):
    return ggufs.save(ggufs.build("llama3"), tmp_path / "model")


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def assert_same_weights(first, second):
    torch.testing.assert_close(ggufs.read(first)[2], ggufs.read(second)[2], atol=0, rtol=0)


@pytest.mark.parametrize("fitting", [{}, FITTING], ids=["plain", "fitted"])
def test_each_rung_is_what_a_run_of_its_own_writes(fitting, model, tmp_path, out):
    result = regraft.quantize(model, out, to=["q4_0", "Q8_0", "Q4_0"], name="my-model", **fitting)
    assert [file.file for file in result.files] == ["my-model-Q4_0.gguf", "my-model-Q8_0.gguf"]
    assert names_in(out) >= {"my-model-Q4_0.gguf", "my-model-Q8_0.gguf", "Modelfile", "README.md"}
    assert (out / "Modelfile").read_text().startswith("FROM ./my-model-Q4_0.gguf\n")
    for file in result.files:
        alone = regraft.quantize(model, tmp_path / file.label, to=file.label, **fitting)
        assert_same_weights(out / file.file, tmp_path / file.label / "model.gguf")
        assert (file.tensors, file.error, file.fit) == (alone.tensors, alone.error, alone.fit)
        assert file.size == (out / file.file).stat().st_size
        assert ggufs.read(out / file.file)[0]["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{file.label}"]
    assert (result.to, result.tensors, result.fit) == ("Q4_0", result.files[0].tensors, result.files[0].fit)
    assert regraft.verify(out, [model]).ok
    assert regraft.verify(out).size == result.size


def test_a_rung_under_4_bits_is_distilled_as_it_would_be_alone(tmp_path, out):
    model = ggufs.save(ggufs.build("llama3", **WIDE), tmp_path / "model")
    second = regraft.quantize(model, out, to=["Q3_K_S", "Q2_K"], **FITTING).files[1]
    assert second.fit.final.name == "scales"
    regraft.quantize(model, tmp_path / "alone", to="Q2_K", **FITTING)
    assert_same_weights(out / second.file, tmp_path / "alone" / "model.gguf")


def test_the_summary_the_card_and_the_page_have_each_files_figures(model, tmp_path, out, monkeypatch):
    predicted, save = [], teachers.save_predictions
    monkeypatch.setattr(teachers, "save_predictions", lambda *given: predicted.append(1) or save(*given))
    text = tiny.write_rows(tmp_path / "chats.jsonl", ROWS)
    printed = run("quantize", model, "--to", "Q8_0", "--to", "Q4_0", "--text", text, "--max-tokens", 600, "-o", out)
    result = regraft.QuantizeResult(**tiny.read_json(out / "regraft.json")["result"])
    assert result.fit.texts[0].source == "chats.jsonl"
    assert result.fit.texts[1].source.startswith("self")
    assert len(predicted) == 2
    run("report", out)
    card, page, chart = ((out / name).read_text() for name in ("README.md", "report.html", "kl_by_size.svg"))
    for file in result.files:
        line = next(line for line in printed.stdout.splitlines() if f"{file.label} on chats.jsonl" in line)
        assert f"{file.fit.final.scores[0].top1_agreement:.1%}" in line
        assert f"| {file.bits_per_weight:.2f} | {file.fit.final.divergence:.3g} |" in card
        assert f">{file.label}</text>" in page
        assert f">{file.label}</text>" in chart
    assert "chats" not in card
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-generation"


def test_an_interrupted_ladder_goes_on(model, tmp_path, out, monkeypatch):
    options, solved, solve = {"to": ["Q4_0", "Q5_0"], **FITTING}, [], rounding.Gptq.solve
    monkeypatch.setattr(rounding.Gptq, "solve", lambda *given: solved.append(1) or solve(*given))
    whole = regraft.quantize(model, tmp_path / "whole", **options)
    layers = len(solved)

    def interrupted(*given):
        if len(solved) == 2 * layers - 2:
            raise KeyboardInterrupt
        return solved.append(1) or solve(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounding.Gptq, "solve", interrupted)
        regraft.quantize(model, out, **options)
    assert regraft.quantize(model, out, resume=True, **options).files == whole.files
    assert len(solved) == 2 * layers
    for name in ("model-Q4_0.gguf", "model-Q5_0.gguf", "imatrix.gguf"):
        assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_dry_run_has_one_cost(model, out):
    one, three = (
        regraft.quantize(model, out, to=types, text="self", dry_run=True)
        for types in ("Q4_0", ["Q4_0", "Q5_0", "Q8_0"])
    )
    assert one.fit.cost.scratch < three.fit.cost.scratch < 3 * one.fit.cost.scratch
    assert not out.exists()


def test_budgets_repeat_and_take_bits(model, tmp_path, out):
    result = regraft.quantize(model, out, to="Q8_0", budget=["6bpw", "90 kB"], name="a", **FITTING)
    _, in_bits, in_bytes = result.files
    assert [file.file for file in result.files] == ["a-Q8_0.gguf", "a-6bpw.gguf", "a-90KB.gguf"]
    assert 5.8 < in_bits.bits_per_weight <= 6
    assert 87_000 < (out / in_bytes.file).stat().st_size <= 90_000
    reasons = " ".join(entry.reason for entry in read_receipt(out, "").account)
    assert all(re.search(rf"{one.name} as [^.]*{one.type}", reasons) for file in result.files for one in file.tensors)
    renamed = regraft.quantize(model, tmp_path / "renamed", budget=90_000, name="b" * 96, **FITTING)
    assert renamed.tensors == in_bytes.tensors


def test_a_split_file_is_read_as_the_whole(model, tmp_path, out):
    regraft.quantize(model, tmp_path / "whole", to="Q8_0")
    result = regraft.quantize(model, out, to="Q8_0", name="big", shard_size="40KB")
    parts = result.files[0].parts
    assert parts == [f"big-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    read = [ggufs.read(out / part) for part in parts]
    assert [fields["split.no"] for fields, *_ in read] == [0, 1, 2]
    joined = {name: tensor for *_, tensors in read for name, tensor in tensors.items()}
    torch.testing.assert_close(joined, ggufs.read(tmp_path / "whole")[2], atol=0, rtol=0)
    assert regraft.diff(out, tmp_path / "whole").relation == "same"
    assert "A split GGUF needs Ollama 0.30" in (out / "README.md").read_text()


@pytest.mark.parametrize("name", ["llama3", "mixtral", "gpt2"])
def test_the_imatrix_has_the_squares_of_each_layers_inputs(name, tmp_path, out, monkeypatch):
    original, splits, seen = ggufs.build(name), watch_splits(monkeypatch), {}
    regraft.quantize(ggufs.save(original, tmp_path / "model"), out, to="Q4_0", **FITTING)
    assert regraft.inspect(out).parameters  # The folder still stands for its model.
    layer = original.transformer.h[1] if name == "gpt2" else original.model.layers[1]
    watched = {"gpt2": "mlp.c_proj", "llama3": "mlp.down_proj", "mixtral": "mlp.experts"}[name]
    layer.get_submodule(watched).register_forward_pre_hook(lambda _, given: seen.setdefault("calls", []).append(given))
    with torch.no_grad():
        for example in splits[0].fitting:
            original(torch.tensor([example.ids["input_ids"]]))
    inputs = torch.cat([given[0].flatten(0, -2) for given in seen["calls"]])
    sent, output = torch.ones(1, len(inputs)), "blk.1.ffn_down.weight"
    if name == "mixtral":
        chosen, output = torch.cat([given[1] for given in seen["calls"]]), "blk.1.ffn_up_exps.weight"
        sent = torch.stack([(chosen == expert).any(1) for expert in range(original.config.num_local_experts)]).float()
    _, _, matrix = ggufs.read(out / "imatrix.gguf")
    np.testing.assert_allclose(matrix[f"{output}.counts"][:, 0], sent.sum(1), atol=3 * (name == "mixtral"))
    wanted = sent @ inputs.square()
    assert (matrix[f"{output}.in_sum2"] - wanted).norm() < 0.03 * wanted.norm()
    rounded = {key for key, kind in ggufs.read(out)[1].items() if kind != "F32" and key.startswith("blk.")}
    assert rounded <= {key.removesuffix(".in_sum2") for key in matrix}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": ["Q8_0", "fp8"]}, "goes with no other --to"),
        ({"budget": "3.5"}, "3.5GB or 3.5bpw"),
        ({"budget": "0bpw"}, "more than 0bpw"),
        ({"budget": "5bpw", "no_self": True}, "needs --text"),
        ({"to": "Q8_0", "name": "../up"}, "goes into the files' names"),
        ({"to": "Q8_0", "name": "with-mtp"}, "'mtp-' in its name"),
        ({"to": ["Q8_0", "Q4_0"], "name": "mine-q4_0"}, "leave Q4_0 out"),
    ],
)
def test_refusals(options, message, model, out):
    with pytest.raises(RegraftError, match=message):
        regraft.quantize(model, out, **options)
