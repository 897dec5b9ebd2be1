"""`regraft prune` as a whole: what it says, and what it promises."""

import pytest

import regraft
from regraft import RegraftError
from regraft.formats.receipt import read_receipt
from regraft.pruning.request import parse_amount
from support import tiny, vocabs
from support.cli import run
from support.fits import stock_kl, watch_splits
from support.pruned import prune


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prune") / "whole"
    settings = {"num_hidden_layers": 3, "intermediate_size": 32, "initializer_range": 0.1}
    return vocabs.model_with(vocabs.byte_level(), folder, "mixtral", **settings)


@pytest.fixture(autouse=True)
def short_general_text(tmp_path, monkeypatch):
    (tmp_path / "general.txt").write_text("\n\n".join(vocabs.WORDS[at] + " is a word." for at in range(12)))
    monkeypatch.setattr("regraft.pruning.general.files", lambda _: tmp_path)


ALL = {"experts": 3, "layers": 2, "vocabulary": 300}


def test_the_terminal_the_page_the_card_and_the_receipt(whole, tmp_path, out):
    text = vocabs.prose(tmp_path / "prose.jsonl")
    arguments = ["prune", whole, *(f"--{part}={count}" for part, count in ALL.items()), "--text", text, "-o", out]
    planned = regraft.prune(whole, out, **ALL, text=text, dry_run=True)
    assert not out.exists() and "would write" in run(*arguments, "--dry-run").stdout
    shown = run(*arguments)
    assert shown.stderr.count("takes about") == 1
    for part in ("2 of 3 layers, 3 of 4 experts, 300 of", "on general text", "whole, as Q", "prose.jsonl", "top-1"):
        assert part in shown.stdout
    receipt = read_receipt(out, "out")
    assert receipt.result["size"] == pytest.approx(planned.size, rel=0.01)
    assert {entry.action for entry in receipt.account} >= {"dropped", "rebuilt", "fitted"}
    assert regraft.verify(out).ok and tiny.load(out).config.num_local_experts == 3
    assert "| general text |" in (out / "README.md").read_text()
    regraft.report(out)
    assert (out / "report.html").read_text().count("<h2>Pruning against quantizing</h2>") == 1


def test_keeping_everything_changes_no_weight(whole, tmp_path, out):
    result = prune(whole, out, experts=4, layers="100%", vocabulary=1.0)
    tiny.assert_same_bits(whole, out)
    assert (out / "config.json").read_bytes() == (whole / "config.json").read_bytes()
    assert result.fit.final.divergence < 1e-7


def test_the_quantization_beside_it_is_the_one_that_quantize_writes(tmp_path, out, monkeypatch):
    folder = vocabs.model_with(vocabs.byte_level(), tmp_path / "dense", intermediate_size=32, initializer_range=0.2)
    splits = watch_splits(monkeypatch)
    quantized = prune(folder, out, layers=1).quantized
    written = regraft.quantize(folder, tmp_path / "gguf", to=quantized.type)
    regraft.merge([tmp_path / "gguf/model.gguf"] * 2, tmp_path / "decoded", dtype="fp32")
    wanted = stock_kl(tiny.load(folder), tiny.load(tmp_path / "decoded"), splits[0].held_out)
    assert (quantized.type, quantized.size) == ("Q8_0", sum(tensor.size for tensor in written.tensors))
    assert quantized.scores[0].divergence == pytest.approx(wanted, rel=0.01)


def test_a_run_that_is_interrupted_goes_on_to_the_same_weights(whole, tmp_path, out, monkeypatch):
    prune(whole, tmp_path / "straight", **ALL, text="self")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("regraft.pruning.prune.fit", lambda *_, **__: tiny.ctrl_c())
        prune(whole, out, **ALL, text="self")
    monkeypatch.setattr("regraft.pruning.search.scores_on", None)
    monkeypatch.setattr("regraft.pruning.expert_search.saliencies", None)
    prune(whole, out, **ALL, text="self", resume=True)
    tiny.assert_same_bits(out, tmp_path / "straight")


@pytest.mark.parametrize(("typed", "wanted"), [(24, 24), ("24", 24), ("75%", 24), (0.75, 24), ("0.7", 24), (1.0, 32)])
def test_an_amount_is_a_count_or_a_share(typed, wanted):
    assert parse_amount(typed, "--experts").among(range(8, 33, 8), "") == wanted


@pytest.mark.parametrize("options", [{}, {"layers": "half"}, {"layers": -2}, {"layers": 1.5}, {"layers": True}])
def test_anything_else_is_refused(options, out):
    with pytest.raises(RegraftError, match="what to keep"):
        regraft.prune("absent", out, **options)
