"""What every fit gets from the engine, through each command that fits."""

import re
from contextlib import nullcontext

import pytest
import torch

import regraft
from regraft import RegraftError
from regraft.engine import progress
from regraft.fitting import side_by_side, text, verdicts
from regraft.fitting.results import TextScore
from regraft.models.running import model as running_model
from regraft.models.running import parking, products
from regraft.models.running.examples import tokens_in
from regraft.quantizing.rounding import Gptq
from support import tiny
from support.cli import named_size, run
from support.fits import sequences, stock_kl, watch_splits
from support.skills import WORDS, make_family

COMMANDS = ["merge", "extract", "quantize"]


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("llamas"))


def fit(command, family, out, text=None, **options):
    text = family.texts[0] if text is None else text
    if command == "merge":
        return family.merge(out, text=[text, family.texts[1]], trials=1, base_text="none", **options)
    if command == "extract":
        return regraft.extract(family.base, family.parents[0], out, rank=1, text=text, **options)
    return regraft.quantize(family.parents[0], out, to="w4a16", text=text, **options)


def loaded(command, family, out):
    return tiny.in_peft(tiny.load(family.base), out) if command == "extract" else tiny.load(out)


@pytest.mark.parametrize("command", COMMANDS)
def test_repeats_fall_on_one_side_and_the_figure_is_that_of_stock_transformers(command, llamas, out, monkeypatch):
    splits, lines = watch_splits(monkeypatch), tiny.sentences(32, words=WORDS[0], length=10)
    report = fit(command, llamas, out, [{"text": line} for line in lines * 3]).fit
    held_out, fitting = splits[0].held_out, splits[0].fitting
    assert (len(held_out), len(fitting), sequences(held_out) & sequences(fitting)) == (8, 72, set())
    wanted = stock_kl(tiny.load(llamas.parents[0]), loaded(command, llamas, out), held_out)
    assert report.final.scores[0].divergence == pytest.approx(wanted, rel=2e-3)
    assert report.final.divergence < report.steps[0].divergence


def test_a_fit_and_compare_give_one_figure_for_the_same_answers(llamas, out, monkeypatch):
    splits, lines = watch_splits(monkeypatch), tiny.sentences(32, words=WORDS[0], length=6)
    rows = {line: {"prompt": line, "answer": " w5 w6 </s>"} for line in lines}
    report = fit("merge", llamas, out, list(rows.values())).fit
    held_out = [rows[tiny.tokenizer().decode(example.ids["input_ids"][1:7])] for example in splits[0].held_out]
    (compared,) = regraft.compare(llamas.parents[0], out, text=held_out).rows
    assert report.final.scores[0].divergence == pytest.approx(compared.kl.value, rel=1e-4)


@pytest.mark.parametrize("count", [8, 40, 4000])
def test_enough_is_held_out_however_much_text_there_is(count):
    class Model:
        def examples(self, passages):
            return [text.Example({"input_ids": [0] * 300}, passage=at) for at, _ in enumerate(passages)]

    split = text.split(Model(), [text.Passage.of(str(at)) for at in range(count)], "it")
    assert len(split.held_out) >= min(count // 4, 8)
    assert tokens_in(split.held_out) <= 3000
    assert split.validation and len(split.held_out) + len(split.fitting) == count


@pytest.mark.parametrize("command", COMMANDS)
def test_resume_generates_and_solves_nothing_again(command, llamas, out, tmp_path, monkeypatch):
    fit(command, llamas, tmp_path / "fresh", "self", max_tokens=900)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("regraft.workspace.write", tiny.ctrl_c)
        fit(command, llamas, out, "self", max_tokens=900)
    for name in ("text.written_by", "side_by_side.SideBySide.together", "distill.train", "fit.scores_on"):
        monkeypatch.setattr(f"regraft.fitting.{name}", None)
    fit(command, llamas, out, "self", max_tokens=900, resume=True)
    tiny.assert_same_bits(out, tmp_path / "fresh")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("in_bf16", [False, True])
def test_the_least_memory_gives_the_same_weights(command, in_bf16, llamas, out, tmp_path, monkeypatch):
    """Every model streams, every paused pass waits on disk, and each block runs again for its gradients."""
    monkeypatch.setattr(products, "multiplies_bf16", lambda _: in_bf16)
    monkeypatch.setattr(running_model, "NARROWEST_FOR_BF16", 0)
    roomy = fit(command, llamas, tmp_path / "roomy", "self", max_tokens=900).fit
    monkeypatch.setattr("regraft.engine.runner.Runner.has_memory", lambda *_: False)
    monkeypatch.setattr(side_by_side, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(parking, "_SMALLEST", 64)
    assert fit(command, llamas, out, "self", max_tokens=900).fit == roomy
    tiny.assert_same_bits(out, tmp_path / "roomy")
    assert roomy.final.divergence < roomy.steps[0].divergence


@pytest.mark.parametrize("command", COMMANDS)
def test_the_cost_comes_first_and_too_little_memory_is_refused_before_any_work(command, llamas, out, monkeypatch):
    monkeypatch.setattr("regraft.fitting.teachers.sample_text", None)
    cost = fit(command, llamas, out, dry_run=True).fit.cost
    assert cost.steps and cost.seconds > 0 and cost.memory > 5e8
    with pytest.raises(RegraftError, match="Run it with --memory") as refusal:
        fit(command, llamas, out, memory="600MB")
    fit(command, llamas, out, dry_run=True, memory=named_size(refusal.value))


def test_the_terminal_gives_the_cost_and_each_text_has_its_figures(llamas, out):
    shown = run("quantize", llamas.base, "--to", "fp8", "--text", llamas.texts[0], "--text", llamas.texts[1], "-o", out)
    assert re.match(r"The fit \(rounding by GPTQ\) takes about .* of memory and .* of scratch disk", shown.stderr)
    assert all(part in shown.stdout for part in ("first.jsonl", "second.jsonl", "99th percentile", "top-1"))


def test_most_of_the_bar_is_left_when_gptq_reaches_its_first_layer(llamas, out, monkeypatch):
    shown, before_layers, solve = [], [], Gptq.solve
    monkeypatch.setattr(progress.Display, "track_time", lambda *_: nullcontext(lambda _, done: shown.append(done)))
    monkeypatch.setattr(Gptq, "solve", lambda *given: before_layers.append(shown[-1]) or solve(*given))
    regraft.quantize(llamas.base, out, to="w4a16", text=llamas.texts[0], no_self=True)
    _, _, start, swept, *_ = shown
    assert start < swept <= before_layers[0] < start + 0.2 * (shown[-1] - start)


@pytest.mark.parametrize(
    ("passages", "interval", "exact", "wanted"),
    [
        (4, (0.0, 0.01), None, "unclear"),
        (12, (0.0, 0.01), None, "kept"),
        (12, (0.05, 0.2), None, "unclear"),
        (12, (0.2, 0.3), None, "lost"),
        (12, (0.0, 0.01), (0.0, 0.3), "lost"),
        (12, (0.0, 0.01), (0.3, 0.9), "unclear"),
    ],
)
def test_a_verdict_needs_its_interval_on_one_side(passages, interval, exact, wanted):
    score = TextScore(
        divergence=sum(interval) / 2, interval=interval, exact=exact and sum(exact) / 2, exact_interval=exact
    )
    verdict, evidence = verdicts.verdict_on(score, passages, 1.0, 0.1, "KL")
    assert (verdict, " to " in evidence) == (wanted, True)


def test_slices_that_leave_layers_out_are_repaired(tmp_path, out):
    model = tiny.build(num_hidden_layers=4, initializer_range=0.1)
    deep, lines = tiny.save(tiny.tokenizer(), tiny.save(model, tmp_path / "deep")), tiny.sentences(200, words=WORDS[0])
    recipe = {"merge_method": "passthrough"}
    recipe["slices"] = [{"sources": [{"model": str(deep), "layer_range": run}]} for run in ([0, 2], [3, 4])]
    report = regraft.merge(recipe, out, text=[[{"text": line} for line in lines]], fit="layers", trials=1).fit
    regraft.merge(recipe, tmp_path / "cut")
    ids = torch.tensor(
        tiny.tokenizer()(["<s> " + line for line in tiny.sentences(16, words=WORDS[0], seed=9)]).input_ids
    )
    examples = [text.Example({"input_ids": row}) for row in ids.tolist()]
    repaired, cut = (stock_kl(model, tiny.load(folder), examples) for folder in (out, tmp_path / "cut"))
    assert (report.final.name, repaired < 0.7 * cut) == ("layers", True)
